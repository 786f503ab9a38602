"""Tiny models with random weights, saved by releases. They must open with the same outputs."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_near

from spirula import Agent, Classifier, FewShotModel, LanguageModel, Policy, SignalModel, load

FOLDERS = sorted((Path(__file__).parent / "released").glob("*/*/"))


def outputs(model):
    def waves(*shape):
        return (
            torch.arange(torch.Size(shape).numel())
            .float()
            .square()
            .mul(0.37)
            .remainder(6)
            .sin()
            .view(shape)
        )

    if isinstance(model, FewShotModel):
        vectors = model.embed(waves(4, *model.example_shape).abs())[None]
        return model.answer(vectors[:, 2:], model.remember(vectors[:, :2], torch.tensor([[1, 0]])))
    if isinstance(model, Classifier):
        return model.logits(waves(2, 11, model.inputs), torch.tensor([11, 6]))
    if isinstance(model, LanguageModel):
        return model(torch.tensor([[3, 1, 4, 1, 5, 0, 2, 6]]))
    if isinstance(model, Policy):
        agent, actions = Agent(model), []
        for step, reward in enumerate(waves(9).tolist()):
            actions += agent.act(step % 3).tolist()
            agent.observe(reward, step == 4)
        return torch.tensor(actions)
    if isinstance(model, SignalModel):  # 0.2.0's moved at first, until they had settled in silence
        return model(torch.cat([torch.zeros(1, 20_000, 2), waves(1, 12, 2)], dim=1))[:, -12:]
    return model(waves(1, 12, model.in_channels))


@pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)
def test_a_released_model_opens(folder):
    expected = json.loads((folder / "outputs.json").read_text())
    assert_near(outputs(load(folder)), torch.tensor(expected), 1e-4)


def test_a_released_signal_model_starts_where_it_used_to_settle():
    folder = Path(__file__).parent / "released/v1/signal"
    y = load(folder)(torch.zeros(1, 50, 2))
    assert (y == y[:, :1]).all()

"""Tiny models with random weights, saved by releases. They must open with the same outputs."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_near

from spirula import Agent, Classifier, FewShotModel, LanguageModel, Policy, load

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
    return model(waves(1, 12, model.in_channels))


@pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}"
)
def test_a_released_model_opens(folder):
    expected = json.loads((folder / "outputs.json").read_text())
    assert_near(outputs(load(folder)), torch.tensor(expected), 1e-4)

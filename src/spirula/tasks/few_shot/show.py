"""What `inspect` shows of a few-shot model: a matcher's attention, or another model's scores."""

import numpy as np
import torch
from matplotlib.axes import Axes

from spirula.models import FewShotModel
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel
from spirula.tasks.few_shot.episodes import pick_examples
from spirula.tasks.few_shot.reading import embed_all, read_for
from spirula.tasks.few_shot.use import evaluate_fewshot
from spirula.tasks.pictures import Panel, Scene


@torch.no_grad()
def show_episode(
    model: FewShotModel | InContextModel, data: Location | None, split: Location | None = None
) -> Scene:
    """SNAIL's input for a two-shot episode in class order, with a query of each class after it."""
    if isinstance(model, InContextModel):
        return Scene([] if data is None else [_scores(model, data, split)])
    if data is None:
        centres = torch.randn(
            model.ways, 1, model.features, generator=(random := torch.Generator().manual_seed(0))
        )
        vectors = (
            centres + torch.randn(model.ways, 3, model.features, generator=random) / 2
        ) / 1.25**0.5
    else:
        classes = read_for(model, data, split, 3)
        chosen = np.random.default_rng(0).permutation(len(classes.names))[: model.ways]
        picks = pick_examples(np.random.default_rng(0), classes.counts, chosen, 3)
        vectors = embed_all(model, classes.examples[picks.ravel()]).cpu().unflatten(0, picks.shape)
    labels = torch.arange(len(vectors)).repeat_interleave(2)
    support = model.tokens(vectors[:, :2].flatten(0, 1), labels)
    return Scene(tokens=torch.cat([support, model.tokens(vectors[:, 2])])[None])


def _scores(model: InContextModel, data: Location, split: Location | None) -> Panel:
    figures = evaluate_fewshot(model, data, episodes=500, split=split)
    name, title = ("rmse", "RMSE") if "rmse" in figures else ("accuracy", "Accuracy")
    scores = {"model": figures[name], **figures["baselines"]}

    def panel(axes: Axes) -> None:
        axes.barh(list(scores), list(scores.values()))
        axes.invert_yaxis()
        axes.set_title(f"{title} on 500 episodes, {figures['shots']}-shot")

    return panel

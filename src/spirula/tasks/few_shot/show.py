"""What `inspect` shows a few-shot model's attention on."""

import numpy as np
import torch

from spirula.models import FewShotModel
from spirula.models.folder import Location
from spirula.tasks.few_shot.episodes import pick_examples
from spirula.tasks.few_shot.use import embed_all, read_for
from spirula.tasks.pictures import Scene


@torch.no_grad()
def show_episode(
    model: FewShotModel, data: Location | None, split: Location | None = None
) -> Scene:
    """SNAIL's input for a two-shot episode in class order, with a query of each class after it."""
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

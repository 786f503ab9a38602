"""Training queries a second: one pool and shared prefixes, beside the paper's one query an episode.

Both train the embedding and the paper's stack, in float32, on Spirula's blocks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from common import print_machine, print_target, side_by_side

from spirula import SNAIL, FewShotModel
from spirula.models import ConvEmbedding
from spirula.tasks.few_shot.episodes import draw_episodes

EPISODES, PER_CLASS = 16, 15


def compare(ways: int, shots: int) -> None:
    model = FewShotModel(ConvEmbedding(1), SNAIL(64 + ways, ways, ways * 5 + 1), (1, 28, 28))
    classes, size = 2 * ways, shots + PER_CLASS
    images, random = torch.rand(classes * size, 1, 28, 28), np.random.default_rng(0)
    drawn = draw_episodes(random, np.full(classes, size), EPISODES, ways, shots, PER_CLASS)
    support, labels, queries, answers = map(torch.from_numpy, drawn)

    def pooled() -> None:
        vectors = model.embed(images)
        logits = model.answer(vectors[queries], model.remember(vectors[support], labels))
        F.cross_entropy(logits.flatten(0, 1), answers.flatten()).backward()

    def one_each() -> None:
        picks = torch.cat([support, queries[:, :1]], dim=1)
        vectors = model.embed(images[picks.flatten()]).unflatten(0, picks.shape)
        tokens = model.tokens(vectors[:, :-1], labels), model.tokens(vectors[:, -1:])
        F.cross_entropy(model.snail(torch.cat(tokens, dim=1))[:, -1], answers[:, 0]).backward()

    times = side_by_side({"pooled": pooled, "one": one_each})
    many, few = answers.numel() / times["pooled"], EPISODES / times["one"]
    print_target(
        f"{ways}-way {shots}-shot, {many:.0f} against {few:.0f}; lead", many / few, least=10
    )


if __name__ == "__main__":
    print_machine()
    for ways in (5, 20):
        for shots in (1, 5):
            compare(ways, shots)

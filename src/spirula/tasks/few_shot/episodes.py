"""Few-shot episodes: which examples they hold, and how images are varied for training."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

_TILT, _STRETCH, _SHIFT = 0.18, 0.18, 0.18  # the largest; a shift of 1 is half the image


class Episodes(NamedTuple):
    """Indices of examples, each (episodes, count), and their labels."""

    support: Indices
    labels: Indices
    queries: Indices
    answers: Indices


def pick_examples(
    random: np.random.Generator, counts: Indices, classes: Indices, size: int
) -> Indices:
    """(*classes.shape, size): different examples of each class. Examples are in class order."""
    picks = np.zeros((*classes.shape, size), np.int64)
    # Floyd's sampling, whose cost does not grow with the size of a class.
    for slot in range(size):
        top = counts[classes] - size + slot
        pick = random.integers(top + 1)
        picks[..., slot] = np.where((picks[..., :slot] == pick[..., None]).any(-1), top, pick)
    starts = np.cumsum(counts) - counts
    return np.asarray(starts[classes, None] + random.permuted(picks, axis=-1))


def draw_episodes(
    random: np.random.Generator, counts: Indices, episodes: int, ways: int, shots: int, queries: int
) -> Episodes:
    """Each has `shots` examples of `ways` classes in random order, and `queries` more of each."""
    classes = np.stack([random.choice(len(counts), ways, replace=False) for _ in range(episodes)])
    return episodes_of(random, counts, classes, shots, queries)


def episodes_of(
    random: np.random.Generator, counts: Indices, classes: Indices, shots: int, queries: int
) -> Episodes:
    """An episode for each row of `classes` (episodes, ways)."""
    episodes, ways = classes.shape
    picks = pick_examples(random, counts, classes, shots + queries)
    order = random.permuted(np.tile(np.arange(ways * shots), (episodes, 1)), axis=1)
    support = np.take_along_axis(picks[..., :shots].reshape(episodes, -1), order, axis=1)
    answers = np.tile(np.arange(ways * queries) // queries, (episodes, 1))
    return Episodes(support, order // shots, picks[..., shots:].reshape(episodes, -1), answers)


def split_rows(
    random: np.random.Generator, counts: Indices, tasks: Indices, shots: int, queries: int
) -> tuple[Indices, Indices]:
    """For each of `tasks`, `shots` rows at random and `queries` others. Rows are in task order.

    Queries repeat only in a task that has too few rows.
    """
    examples = pick_examples(random, counts, tasks, shots)
    starts, others = (np.cumsum(counts) - counts)[tasks, None], counts[tasks, None] - shots
    strides = np.maximum(1, others // queries)
    asked = starts + (random.integers(others) + strides * np.arange(queries)) % others
    # These count the rows that are no examples, so step over each example below them.
    below = np.sort(examples, axis=1) - np.arange(shots)
    return examples, asked + (below[:, None] <= asked[..., None]).sum(2)


def distort(images: Tensor, poses: Tensor, strength: float) -> Tensor:
    """Put each image (count, channels, size, size) in its pose, and warp it a little at random."""
    noise = (torch.rand(len(images), 2, 3) * 2 - 1) * strength
    warp = torch.eye(2, 3) + noise * torch.tensor(
        [[_STRETCH, _TILT, _SHIFT], [_TILT, _STRETCH, _SHIFT]]
    )
    angle, mirror = poses % 4 * (math.pi / 2), 1 - 2 * (poses // 4)
    pose = torch.stack([angle.cos() * mirror, -angle.sin(), angle.sin() * mirror, angle.cos()], 1)
    affine = (pose.view(-1, 2, 2) @ warp).to(images, non_blocking=True)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def contrastive_loss(vectors: Tensor, sharpness: float) -> Tensor:
    """Each of `vectors` (2 * classes, features) must find its neighbour, which has its class.

    The logits are cosines times `sharpness`.
    """
    first, second = F.normalize(vectors.float(), dim=1).unflatten(0, (-1, 2)).unbind(1)
    logits = first @ second.T * sharpness
    answers = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, answers) + F.cross_entropy(logits.T, answers)) / 2

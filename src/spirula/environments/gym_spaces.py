"""Gymnasium's spaces in a policy's terms."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from spirula.environments.base import Array
from spirula.errors import SpirulaError, require
from spirula.models.spaces import Image, Layout, ObservationKind, Spaces

_PIXEL_RANGES = {(0, 1), (-1, 1), (0, 255), (0, 65535)}
_SMALLEST_SIDE, _MOST_OBLONG = 16, 4  # of an array that could as well be a table of readings


def describe(name: str, environment: Any) -> Spaces:
    """What the environment shows and takes. `name` is for messages."""
    kinds, seen = require("gymnasium", "gym").spaces, environment.observation_space
    if not all(map(_has_fixed_size, _leaves(seen))):
        raise SpirulaError(
            f"{name} observes {seen}, which has no fixed size. Wrap it with "
            "gymnasium.wrappers.TransformObservation."
        )
    kind: ObservationKind
    image = _largest_image(seen)
    if isinstance(seen, kinds.Box):
        kind, shape = "image" if image else "vector", seen.shape
    elif isinstance(seen, kinds.Discrete) and seen.start == 0:
        kind, shape = "index", (int(seen.n),)
    else:
        kind, shape = "structured", (int(kinds.flatdim(seen)),)

    layout, parts = _layout(name, environment.action_space), list(_leaves(environment.action_space))
    choices = [count for part in parts for count in _counts(part)]
    boxes = [part for part in parts if isinstance(part, kinds.Box)]
    low, high, *ends = np.concatenate([np.zeros((4, 0)), *map(_ranges, boxes)], axis=1).tolist()
    actions = {"low": low, "high": high, "ends": ends, "choices": choices, "layout": layout}
    return Spaces(kind, shape, sum(choices) + len(low), image=image or (), **actions)


def read(spaces: Spaces, observation: Any, space: Any) -> Any:
    """A copy of one observation, for `stack`. Only one with parts needs Gymnasium's `space`."""
    if spaces.kind != "structured" or _is_multi_discrete(space):
        return np.array(observation)
    if space is None:
        raise SpirulaError("This policy's observations have parts: pass the observation_space.")
    import gymnasium  # it is there if its space is, and `require` is slow for every step

    return gymnasium.spaces.flatten(space, observation)


def _is_multi_discrete(space: Any) -> bool:
    return hasattr(space, "nvec")


def _one_hot(space: Any, observations: list[Any]) -> Array:
    """What Gymnasium's `flatten` gives for a MultiDiscrete, for all rows at once."""
    counts = space.nvec.ravel()
    if any(np.shape(one) != space.shape for one in observations):
        raise SpirulaError(f"An observation must have the shape {space.shape} of {space}.")
    picks = (np.array(observations, np.int64) - space.start).reshape(len(observations), -1)
    if not ((picks >= 0) & (picks < counts)).all():
        raise SpirulaError(f"An observation lies outside its space, {space}.")
    flags = np.zeros((len(picks), counts.sum()))
    np.put_along_axis(flags, picks + (counts.cumsum() - counts), 1, axis=1)
    return flags


def stack(spaces: Spaces, observations: list[Any], space: Any) -> Array:
    """(rows, size), as a policy takes them, from what `read` gave."""
    given = _one_hot(space, observations) if _is_multi_discrete(space) else observations
    values: Array = np.array(given, np.float64 if spaces.kind != "image" else np.float32)
    if spaces.kind == "index":
        if values.size != len(values) or not ((values >= 0) & (values < spaces.size)).all():
            raise SpirulaError(f"An observation must be a number from 0 to {spaces.size - 1}.")
        values = values.reshape(-1, 1) == np.arange(spaces.size)
    # The same pixels with their axes in another order would be scrambled in silence.
    is_turned = values.ndim - 1 == len(spaces.shape) and values.shape[1:] != spaces.shape
    if values.size != len(values) * spaces.size or (is_turned and spaces.kind == "image"):
        raise SpirulaError(
            f"Expected observations of shape {spaces.shape}, not {values.shape[1:]}."
        )
    values = values.reshape(len(values), spaces.size)
    return values.astype(np.result_type(values, np.float32), copy=False)


def _leaves(space: Any) -> Iterator[Any]:
    """The spaces within any Dict and Tuple, in the order in which Gymnasium flattens them."""
    kinds = require("gymnasium", "gym").spaces
    if isinstance(space, kinds.Dict | kinds.Tuple):
        for part in space.values() if isinstance(space, kinds.Dict) else space:
            yield from _leaves(part)
    else:
        yield space


def _has_fixed_size(space: Any) -> bool:
    try:
        return bool(space.is_np_flattenable)
    except NotImplementedError:  # a user's own kind of space
        return False


def _largest_image(seen: Any) -> Image | None:
    kinds, start, images = require("gymnasium", "gym").spaces, 0, []
    for part in _leaves(seen):
        if isinstance(part, kinds.Box) and (image := _as_image(part, start)):
            images.append(image)
        start += int(kinds.flatdim(part))
    return max(images, key=lambda image: image.stop - image.start, default=None)


def _as_image(box: Any, start: int) -> Image | None:
    """Rows and columns are the two neighbouring axes whose shorter one is longest."""
    shape = box.shape
    if len(shape) < 2 or 0 in shape:
        return None
    low, high = float(box.low.min()), float(box.high.max())
    if box.dtype == np.uint8 and len(shape) > 2 and shape[-1] <= 4:
        axis = len(shape) - 3  # bytes with a few channels last are an image at any size
    else:
        axis = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
        short, long = sorted(shape[axis : axis + 2])
        if box.dtype == np.uint8 and len(shape) > 2:
            is_picture = short > 4
        else:
            is_picture = short >= _SMALLEST_SIDE and long <= _MOST_OBLONG * short
        if not is_picture or (box.dtype != np.uint8 and (low, high) not in _PIXEL_RANGES):
            return None
    leading, trailing = math.prod(shape[:axis]), math.prod(shape[axis + 2 :])
    return Image(start, leading, shape[axis], shape[axis + 1], trailing, high or 1.0)


def _layout(name: str, space: Any) -> Layout:
    kinds = require("gymnasium", "gym").spaces
    if isinstance(space, kinds.Dict) and len(space):
        return ["dict", list(space), [_layout(name, part) for part in space.values()]]
    if isinstance(space, kinds.Tuple) and len(space):
        return ["tuple", [_layout(name, part) for part in space]]
    if isinstance(space, kinds.Discrete):
        return ["choice", int(space.start)]
    if isinstance(space, kinds.MultiDiscrete | kinds.MultiBinary):
        starts = np.ravel(getattr(space, "start", 0)).tolist()
        return ["choices", list(space.shape), space.dtype.name, starts]
    if isinstance(space, kinds.Box) and space.low.size:
        return ["numbers", list(space.shape), space.dtype.name]
    raise SpirulaError(
        f"{name} takes actions from {space}. They can be Discrete, MultiDiscrete, MultiBinary or "
        "Box, alone or in a Dict or Tuple. Wrap it with gymnasium.wrappers.TransformAction."
    )


def _counts(space: Any) -> list[int]:
    """How many options each of the space's choices has."""
    kinds = require("gymnasium", "gym").spaces
    if isinstance(space, kinds.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, kinds.Box):
        return []
    return list(np.ravel(space.n if isinstance(space, kinds.Discrete) else space.nvec).tolist())


def _ranges(box: Any) -> Array:
    """(4, numbers): the lower and upper bounds, and what a policy's -1 and 1 stand for."""
    low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
    # People write "no bound" as the type's largest number, or as a huge one on both sides.
    huge = min(1e18, float(np.finfo(box.dtype).max)) if box.dtype.kind == "f" else 2**31 - 1
    is_free = (low <= -1e9) & (high >= 1e9)
    has_low, has_high = (low > -huge) & ~is_free, (high < huge) & ~is_free
    centre = np.clip(0, np.where(has_low, low + 1, -np.inf), np.where(has_high, high - 1, np.inf))
    ends = np.where(has_low & has_high, [low, high], [centre - 1, centre + 1])
    return np.array([low, high, *ends])

"""The filters' recurrence in one launch. A program keeps a few channels' state in registers.

A tile's place p holds w from `order - p` steps ago, as the state does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spirula.ops.gpu.launch import dense, launch
from spirula.ops.reference.masks import last_true

_TILE_VALUES = 1024


@triton.jit
def load_filters(
    b: tl.tensor, a: tl.tensor, places: tl.tensor, lanes: tl.tensor, channels: int,
    ORDER: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    is_tile = (places < ORDER) & (lanes < channels)
    direct = tl.load(b + lanes * (ORDER + 1), lanes < channels, 0.0)
    forward = tl.load(b + lanes * (ORDER + 1) + ORDER - places, is_tile, 0.0)
    return is_tile, direct, forward, tl.load(a + lanes * ORDER + ORDER - 1 - places, is_tile, 0.0)


@triton.jit
def advance(
    x: tl.tensor, past: tl.tensor, direct: tl.tensor, forward: tl.tensor, feedback: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One step's w and y."""
    new = x.to(tl.float64) - tl.sum(feedback * past, 0, keep_dims=True)
    return new, direct * new + tl.sum(forward * past, 0, keep_dims=True)


@triton.jit
def _begin(
    b: tl.tensor, a: tl.tensor, lengths: tl.tensor, time: int, channels: int,
    ORDER: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    tiles, places = tl.cdiv(channels, LANES), tl.arange(0, SIZE)[:, None]
    row = (tl.program_id(0) // tiles).to(tl.int64)
    lanes = tl.program_id(0) % tiles * LANES + tl.arange(0, LANES)[None, :]
    length = time
    if lengths is not None:
        length = tl.load(lengths + row).to(tl.int32)
    is_tile, direct, forward, feedback = load_filters(b, a, places, lanes, channels, ORDER)
    return row, places, lanes, is_tile, length, direct, forward, feedback


@triton.jit
def _recur(
    x: tl.tensor, b: tl.tensor, a: tl.tensor, state: tl.tensor, lengths: tl.tensor,
    reset: tl.tensor, y: tl.tensor, final: tl.tensor, w: tl.tensor, time: int, channels: int,
    ORDER: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Write y and the final state or, for backward, every step's w."""
    row, places, lanes, is_tile, length, direct, forward, feedback = _begin(
        b, a, lengths, time, channels, ORDER, SIZE, LANES
    )
    tile = (row * ORDER + places) * channels + lanes
    past, is_lane = tl.load(state + tile, is_tile, 0.0), lanes < channels
    following = tl.broadcast_to(tl.minimum(places + 1, SIZE - 1), (SIZE, LANES))
    for t in range(length):
        at = (row * time + t) * channels + lanes
        if reset is not None:
            past = tl.where(tl.load(reset + row * time + t), 0.0, past)
        new, output = advance(tl.load(x + at, is_lane, 0.0), past, direct, forward, feedback)
        if w is None:
            tl.store(y + at, output, is_lane)
        else:
            tl.store(w + (row * (ORDER + time) + ORDER + t) * channels + lanes, new, is_lane)
        past = tl.where(
            places == ORDER - 1, new, tl.where(is_tile, tl.gather(past, following, 0), 0.0)
        )
    if w is None:
        tl.store(final + tile, past, is_tile)


@triton.jit
def _recur_backward(
    dy: tl.tensor, b: tl.tensor, a: tl.tensor, dfinal: tl.tensor, lengths: tl.tensor,
    rests: tl.tensor, w: tl.tensor, dx: tl.tensor, db: tl.tensor, da: tl.tensor, dstate: tl.tensor,
    time: int, channels: int, ORDER: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """`rests` (batch, time) is each step's latest reset, or -1. db and da are for each row."""
    row, places, lanes, is_tile, length, direct, forward, feedback = _begin(
        b, a, lengths, time, channels, ORDER, SIZE, LANES
    )
    tile = (row * ORDER + places) * channels + lanes
    dpast, is_lane = tl.load(dfinal + tile, is_tile, 0.0), lanes < channels
    preceding = tl.broadcast_to(tl.maximum(places - 1, 0), (SIZE, LANES))
    ddirect = tl.zeros((1, LANES), tl.float64)
    dforward, dfeedback = tl.zeros((SIZE, LANES), tl.float64), tl.zeros((SIZE, LANES), tl.float64)
    for back in range(length):
        t, is_seen = length - 1 - back, is_tile
        at, window = (
            (row * time + t) * channels + lanes,
            w + (row * (ORDER + time) + t) * channels + lanes,
        )
        if rests is not None:
            rest = tl.load(rests + row * time + t)
            is_seen = is_tile & ((rest < 0) | (t + places >= rest + ORDER))
        past = tl.load(window + places * channels, is_seen, 0.0)
        gradient = tl.load(dy + at, is_lane, 0.0).to(tl.float64)
        dnew = direct * gradient + tl.sum(
            tl.where(places == ORDER - 1, dpast, 0.0), 0, keep_dims=True
        )
        tl.store(dx + at, dnew, is_lane)
        ddirect += gradient * tl.load(window + ORDER * channels, is_lane, 0.0)
        dforward, dfeedback = dforward + gradient * past, dfeedback - dnew * past
        dpast = tl.where(places > 0, tl.gather(dpast, preceding, 0), 0.0)
        dpast = tl.where(is_seen, dpast + forward * gradient - feedback * dnew, 0.0)
    tl.store(dstate + tile, dpast, is_tile)
    tl.store(db + (row * channels + lanes) * (ORDER + 1), ddirect, is_lane)
    tl.store(db + (row * channels + lanes) * (ORDER + 1) + ORDER - places, dforward, is_tile)
    tl.store(da + (row * channels + lanes) * ORDER + ORDER - 1 - places, dfeedback, is_tile)


def _run(kernel: object, x: Tensor, b: Tensor, a: Tensor, *rest: Tensor | None) -> None:
    (batch, time, channels), size = x.shape, triton.next_power_of_2(a.shape[1])
    lanes = max(1, min(32, _TILE_VALUES // size))
    launch(
        *(
            kernel,
            batch * triton.cdiv(channels, lanes),
            *map(dense, (x, b, a, *rest)),
            time,
            channels,
        ),
        ORDER=a.shape[1],
        SIZE=size,
        LANES=lanes,
        num_warps=max(1, min(16, size * lanes // 128)),
    )


def forward(
    x: Tensor, b: Tensor, a: Tensor, state: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    y = (x.new_empty if lengths is None else x.new_zeros)(x.shape)
    final = state.new_empty(state.shape)
    _run(_recur, x, b, a, state, lengths, reset, y, final, None)
    return y, final


def backward(
    dy: Tensor, dfinal: Tensor, x: Tensor, b: Tensor, a: Tensor, state: Tensor,
    lengths: Tensor | None, reset: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    w = torch.cat([state, state.new_empty(x.shape)], dim=1).contiguous()
    _run(_recur, x, b, a, state, lengths, reset, None, None, w)
    dx, dstate = x.new_zeros(x.shape), state.new_empty(state.shape)
    db, da = (part.new_empty(len(x), *part.shape) for part in (b, a))
    rests = None if reset is None else last_true(reset)
    _run(_recur_backward, dy, b, a, dfinal, lengths, rests, w, dx, db, da, dstate)
    return dx, db.sum(0), da.sum(0), dstate

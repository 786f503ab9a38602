"""The inner loop of every matrix product: a tile of the result that stays in registers."""

from collections.abc import Callable, Sequence

from spirula.ops.codegen.control import tiles, variable
from spirula.ops.codegen.processor import HOST
from spirula.ops.codegen.values import Index, Value


def tile_shape(vectors: int) -> tuple[int, int]:
    """(rows, vectors) of the best tile for a result whose rows are this many vectors wide."""
    across = min(vectors, HOST.registers // 8)
    return (8 if across <= HOST.registers // 16 else 6), across


def product_tile(
    start: Sequence[Sequence[Value]],
    depth: Index,
    left: Callable[[int, Index], Value],
    right: Callable[[Index, int], Value],
    unroll: int = 1,
) -> list[list[Value]]:
    """start[i][j] plus the sum over k of the scalar left(i, k) times the vector right(k, j).

    `unroll` terms go in each turn of the loop, if `depth` is known when the kernel is built.
    """
    sums = [[variable(value, "sum") for value in row] for row in start]
    unroll = unroll if isinstance(depth, int) else 1
    for first, count in tiles(depth, unroll, name="k"):
        for k in (first + offset for offset in range(count if isinstance(count, int) else 0)):
            factors = [right(k, j) for j in range(len(sums[0]))]
            for i, row in enumerate(sums):
                scalar = left(i, k).broadcast(factors[0].type.lanes)
                for total, factor in zip(row, factors, strict=True):
                    total += scalar * factor
    return [[total.get() for total in row] for row in sums]

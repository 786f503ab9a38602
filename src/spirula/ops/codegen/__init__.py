"""Kernels written as Python that builds loops over vectors, with their sizes fixed.

A kernel's Python runs once for each set of its arguments, and records what the machine will do.
So Python's own `for` unrolls and its `if` specialises, while `loop` and `when` act at run time.
LLVM compiles the record in milliseconds, and the result is cached on disk.

    @kernel
    def row_sums(dtype: Type, width: int) -> None:
        x, y, rows = pointer(dtype, "x"), pointer(dtype, "y"), integer("rows")
        for row in loop(rows):
            total = variable(constant(0, dtype.vector()))
            for column, count in tiles(width, dtype.vector().lanes):
                total += x.load(row * width + column, count=count)
            y[row] = total.get().sum()

    row_sums(FLOAT32, 100)(x, y, len(x))

Memory is addressed flat, by element, and no bound is checked.
"""

from spirula.ops.codegen.control import (
    Lanes,
    Variable,
    call_address,
    integer,
    local,
    loop,
    named,
    otherwise,
    pointer,
    scalar,
    tiles,
    variable,
    when,
)
from spirula.ops.codegen.kernel import Kernel, kernel
from spirula.ops.codegen.processor import HOST, Processor
from spirula.ops.codegen.products import product_tile, tile_shape
from spirula.ops.codegen.values import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    UINT8,
    Index,
    Operand,
    Pointer,
    Type,
    Value,
    constant,
    fused_multiply_add,
    lane_numbers,
    maximum,
    minimum,
    shuffle,
    transpose,
    type_of,
    where,
)

__all__ = [
    "BOOL",
    "FLOAT32",
    "FLOAT64",
    "HOST",
    "INT16",
    "INT32",
    "INT64",
    "UINT8",
    "Index",
    "Kernel",
    "Lanes",
    "Operand",
    "Pointer",
    "Processor",
    "Type",
    "Value",
    "Variable",
    "call_address",
    "constant",
    "fused_multiply_add",
    "integer",
    "kernel",
    "lane_numbers",
    "local",
    "loop",
    "maximum",
    "minimum",
    "named",
    "otherwise",
    "pointer",
    "product_tile",
    "scalar",
    "shuffle",
    "tile_shape",
    "tiles",
    "transpose",
    "type_of",
    "variable",
    "when",
    "where",
]

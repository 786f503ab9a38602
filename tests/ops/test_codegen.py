"""The kernel builder, its functions of vectors, and its cache."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near

from spirula.ops import codegen
from spirula.ops.codegen import (
    FLOAT32,
    FLOAT64,
    INT64,
    activations,
    constant,
    integer,
    jit,
    kernel,
    local,
    loop,
    otherwise,
    pointer,
    product_tile,
    scalar,
    tiles,
    transpose,
    type_of,
    variable,
    when,
)


@kernel
def elementwise(function, dtype):
    x, y, size = pointer(dtype), pointer(dtype), integer()
    for at, count in tiles(size, dtype.vector().lanes):
        y.store(at, function(x.load(at, count=count)), count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "plain"),
    [
        *[(name, getattr(torch, name)) for name in ("exp", "expm1", "tanh", "sigmoid", "log")],
        ("softplus", lambda x: F.softplus(x, threshold=50)),
        ("gelu", lambda x: x * torch.special.erfc(-x * 0.5**0.5) / 2),
    ],
)
def test_functions_are_right_to_rounding(name, plain, dtype):
    x = torch.cat([torch.linspace(-9, 9, 2000), torch.logspace(-20, 1.6, 200)]).to(dtype)
    x = torch.cat([x.abs() if name == "log" else x, x.new_tensor([torch.nan])])
    y = torch.full((len(x) + 1,), 7, dtype=dtype)
    elementwise(getattr(activations, name), type_of(dtype))(x, y, len(x))
    assert y[-2].isnan()
    assert y[-1] == 7
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(y[:-2].double(), plain(x[:-1].double()), rtol=tolerance, atol=0)


def test_control_flow_and_calls():
    @kernel
    def add_to():
        total, amount = pointer(FLOAT64), scalar(FLOAT64)
        total[0] = total[0] + amount

    @kernel
    def alternate():
        result, count, gain = pointer(FLOAT64), integer(), scalar(FLOAT32)
        squares, evens = local(INT64, 16), variable(0)
        for i in loop(count - 1, -1, -1):
            squares[i] = i * i
            with when((i % 2).equals(0)):
                evens += squares[i]
            with otherwise():
                add_to()(result, gain.to(FLOAT64))
        result[1] = evens.get().to(FLOAT64)

    result = torch.zeros(2, dtype=torch.float64)
    alternate()(result, 7, 0.5)
    assert result.tolist() == [1.5, 56]
    for wrong in [(result, 7), (result, "7", 0.5)]:
        with pytest.raises(TypeError):
            alternate()(*wrong)


def test_products_and_transposes():
    lanes = FLOAT32.vector().lanes

    @kernel
    def transposed_product():
        a, b, c = (pointer(FLOAT32) for _ in range(3))
        start = [[constant(0, FLOAT32.vector())]] * lanes
        rows = product_tile(start, 7, lambda i, k: a[i * 7 + k], lambda k, _: b.load(k * lanes), 2)
        for i, column in enumerate(transpose([row[0] for row in rows])):
            c.store(i * lanes, column)

    a, b, c = torch.randn(lanes, 7), torch.randn(7, lanes), torch.empty(lanes, lanes)
    transposed_product()(a, b, c)
    assert_near(c, (a @ b).T, 1e-6)


def test_types_never_convert_in_silence():
    with pytest.raises(TypeError, match="Convert it"):
        codegen.Kernel("mixed", lambda: scalar(FLOAT32) + scalar(FLOAT64))


def test_a_damaged_or_unwritable_cache_only_compiles_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SPIRULA_CACHE_DIR", str(tmp_path))
    text = "define void @nothing_0() { ret void }"
    code = jit._object_code("nothing_0", text)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:100], whole[:50] + b"?" + whole[51:]):
        path.write_bytes(damaged)
        assert jit._object_code("nothing_0", text) == code
        assert path.read_bytes() == whole
    monkeypatch.setenv("SPIRULA_CACHE_DIR", str(path / "under a file"))
    assert jit._object_code("nothing_0", text) == code

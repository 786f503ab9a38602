"""Layers under the rest of PyTorch: types, compilers, transforms and devices."""

import pytest
import torch
from helpers import assert_near, random_masks, trained, unstable_rtf
from torch import func, nn

from spirula import (
    RTF,
    AttentionBlock,
    CausalConv1d,
    Classifier,
    LanguageModel,
    Sequential,
    SignalModel,
    Stream,
    TCBlock,
)

LAYERS = {
    "stable": lambda: trained(RTF(4, 3, 8, num_a=2)),
    "montel": lambda: trained(RTF(4, 3, 12, constraint="montel")),
    "unstable": lambda: unstable_rtf(4, 3, 12),
    "snail": lambda: Sequential(
        TCBlock(4, 3, 2),
        AttentionBlock(8, 2, 2),
        AttentionBlock(10, 2, 2, window=3),
        CausalConv1d(12, 4),
    ),
    "signal": lambda: trained(SignalModel(4, 4, width=3, blocks=1, state_size=2, trunc_len=12)),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]()


class EveryWay(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths=None, reset=None):
        y, state = self.layer.chunk(x, self.layer.init_state(x.shape[0]), lengths, reset)
        return torch.cat(
            [self.layer(x, lengths, reset), y, self.layer.step(x[:, 0], state)[0][:, None]], 1
        )


def with_gradients(call, model, x, *masks):
    x = x.clone().requires_grad_()
    y = call(x, *masks)
    gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
    return torch.cat([part.flatten() for part in (y, *gradients)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types(layer, dtype):
    layer, x = layer.to(dtype), torch.randn(2, 10, 4, dtype=dtype)
    y, streamed = EveryWay(layer)(x), Stream(layer, 2).chunk(x)
    y.sum().backward()
    assert y.dtype == streamed.dtype == dtype
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    expected = EveryWay(layer.double())(x.double())
    assert_near(y, expected, 4 * torch.finfo(dtype).eps + 1e-12)
    assert_near(streamed, expected[:, :10], 4 * torch.finfo(dtype).eps + 1e-12)


def test_autocast_leaves_filters_at_full_precision():
    model, x = EveryWay(LAYERS["stable"]()), torch.randn(2, 10, 4)
    with torch.autocast("cpu", torch.bfloat16):
        full, half = model(x), model(x.bfloat16())
    assert torch.equal(full, model(x))
    assert torch.equal(half, model(x.bfloat16()))


def test_strided_input(layer):
    x = torch.randn(4, 20, 2).permute(2, 1, 0)[:, ::2]
    assert_near(EveryWay(layer)(x), EveryWay(layer)(x.contiguous()), 1e-6)


def test_compile_traces_one_graph(layer):
    torch.compiler.reset()
    model, x, masks = EveryWay(layer), torch.randn(2, 10, 4), random_masks(2, 10, True, True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(
        with_gradients(compiled, model, x, *masks), with_gradients(model, model, x, *masks), 1e-5
    )


def test_inductor_with_changing_lengths():
    torch.compiler.reset()
    layer = trained(RTF(4, 3, 16, bidirectional=True))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for time in (9, 14):
        x = torch.randn(2, time, 4)
        assert_near(with_gradients(compiled, layer, x), with_gradients(layer, layer, x), 1e-5)


def test_export_needs_only_torch(layer):
    model, x = EveryWay(layer), torch.randn(2, 10, 4)
    program = torch.export.export(model, (torch.zeros_like(x),))
    assert not any("spirula" in str(node.target) for node in program.graph.nodes)
    assert_near(program.module()(x), model(x), 1e-5)


def test_export_with_any_batch_and_length():
    layer, x = trained(RTF(4, 3, 32)), torch.randn(3, 17, 4)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("time", min=2, max=30)},)
    program = torch.export.export(layer, (torch.randn(2, 10, 4),), dynamic_shapes=shapes)
    assert_near(program.module()(x), layer(x), 1e-5)


def test_func_transforms(layer):
    model, x = EveryWay(layer.double()), torch.randn(3, 10, 4).double()
    weights = dict(model.named_parameters())

    def loss(weights, row):
        return func.functional_call(model, weights, row[None]).sin().sum()

    each = func.vmap(func.grad(loss), (None, 0))(weights, x)
    expected = torch.autograd.grad(model(x).sin().sum(), list(weights.values()))
    for name, gradient in zip(weights, expected, strict=True):
        assert gradient.norm() > 0
        assert_near(each[name].sum(0), gradient, 1e-8)
    tangent = torch.randn_like(x)
    difference = (model(x + 1e-6 * tangent) - model(x - 1e-6 * tangent)) / 2e-6
    assert_near(func.jvp(model, (x,), (tangent,))[1], difference, 1e-6)


def test_second_and_batched_derivatives(layer):
    model = EveryWay(layer.double())
    names, weights = zip(*model.named_parameters(), strict=True)

    def call(x, *weights):
        return func.functional_call(model, dict(zip(names, weights, strict=True)), x)

    inputs = torch.randn(1, 3, 4, dtype=torch.float64, requires_grad=True), *weights
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_another_device_takes_the_reference(layer):
    y = EveryWay(layer.to("meta"))(torch.empty(2, 10, 4, device="meta"))
    assert (y.shape, y.device.type) == ((2, 21, 4), "meta")


@pytest.mark.parametrize("kind", ["classifier", "language"])
def test_the_stacks_compile_export_and_take_half_types(kind):
    sizes = {"width": 6, "blocks": 1, "state_size": 2}
    if kind == "language":
        model, x = trained(LanguageModel(9, **sizes)), torch.randint(9, (2, 20))
    else:
        model, x = trained(Classifier(2, "abc", **sizes)), torch.randn(2, 20, 2)
    torch.compiler.reset()
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        y = function(x, torch.tensor([20, 7]))
        gradients = torch.autograd.grad(y.square().sum(), list(model.parameters()))
        results.append(torch.cat([part.flatten() for part in (y, *gradients)]))
    assert_near(*results, 1e-5)
    expected = model.eval()(x)
    assert_near(torch.export.export(model, (x,)).module()(x), expected, 1e-4)
    half = model.bfloat16()(x.bfloat16() if x.is_floating_point() else x)
    assert half.dtype == torch.bfloat16
    assert_near(half, expected, 0.05)

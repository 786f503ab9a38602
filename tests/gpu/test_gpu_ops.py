"""The Triton kernels and the plain torch path against the references.

They run on a GPU if there is one, and otherwise on the CPU, the kernels in Triton's interpreter.
"""

import importlib.util

import pytest
import torch
from helpers import against_the_reference, assert_near, random_masks, trained

from spirula import RTF, SNAIL, Classifier, LanguageModel, SpirulaError, backend, ops
from spirula.ops import dispatch
from spirula.ops.gpu import verified
from spirula.ops.portable import convolution as by_fft

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
NEEDS_TRITON = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
BACKENDS = pytest.mark.parametrize("name", ["torch", pytest.param("triton", marks=NEEDS_TRITON)])
TOLERANCE = {torch.float32: 1e-5 if HAS_GPU else 1e-6, torch.float16: 3e-3, torch.bfloat16: 1e-2}
CONVOLUTIONS = [
    ((1, 1, 1), 2, False, torch.float16),
    ((3, 97, 5), 1, True, torch.bfloat16),
    ((2, 40, 35), 2, True, torch.float32),
]
if HAS_GPU:  # the interpreter is too slow for these
    SHAPES = (20, 300, 35), (2, 1100, 2), (9, 4096, 80), (2, 4099, 130), (1, 65_536, 16)
    CONVOLUTIONS += [
        (shape, 1 + i % 2, i % 3 == 0, dtype)
        for dtype in TOLERANCE
        for i, shape in enumerate(SHAPES, dtype.itemsize // 2)
    ]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def masks(*given):
    return [None if mask is None else mask.to(DEVICE) for mask in random_masks(*given)]


@BACKENDS
@pytest.mark.parametrize(("shape", "directions", "padded", "dtype"), CONVOLUTIONS)
def test_convolve(name, shape, directions, padded, dtype):
    tensors = randn(*shape, dtype=dtype), randn(directions, shape[2], shape[1]) / shape[1] ** 0.5
    given = masks(*shape[:2], padded, False)
    against_the_reference(name, ops.convolve, tensors, *given, tolerance=TOLERANCE[dtype])


@BACKENDS
def test_convolve_in_three_levels_and_in_parts(name, monkeypatch):
    monkeypatch.setattr(by_fft, "WORK_VALUES", 1)
    if name == "triton":
        monkeypatch.setattr("spirula.ops.gpu.convolution.WORK_BYTES", 1)
        monkeypatch.setattr("spirula.ops.gpu.convolution._FEWEST_ROWS", 1)
        for size, value in {"FIRST": 2, "MIDDLE": 2, "LAST": 16, "LANES": 16}.items():
            monkeypatch.setattr(f"spirula.ops.gpu.transform.{size}", value)
    against_the_reference(name, ops.convolve, (randn(2, 50, 17), randn(2, 17, 50)), tolerance=1e-5)


@BACKENDS
@pytest.mark.filterwarnings("ignore:overflow")  # the interpreter's, in products that are masked
@pytest.mark.parametrize(
    ("loudness", "dtype", "tolerance"), [(1e30, torch.float32, 1e-4), (1e3, torch.bfloat16, 1e-2)]
)
def test_a_quiet_start_is_exact_on_its_own_scale(name, loudness, dtype, tolerance, monkeypatch):
    if name == "triton":  # so that the rows make two groups
        monkeypatch.setattr("spirula.ops.gpu.convolution._FEWEST_ROWS", 2)
    x, taps = randn(3, 60, 2), randn(1, 2, 60, dtype=torch.float64)
    x[1, 20:] *= loudness
    x[2, 40:] *= loudness

    def start(x, taps):
        return ops.convolve(x, taps)[:, :20]

    results = []
    for each in (name, "reference"):
        inputs = x.to(dtype).requires_grad_(), taps.clone().requires_grad_()
        with backend(each):
            y = start(*inputs)
        results.append([y, *torch.autograd.grad(y.float().square().sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, tolerance)


@BACKENDS
def test_every_prefix_of_a_growing_output_obeys_the_law(name):
    x, taps = (
        randn(1, 256, 4) + 3,
        (0.995 ** torch.arange(256.0).double()).repeat(1, 4, 1).to(DEVICE),
    )
    with backend("reference"):
        expected = ops.convolve(x.double(), taps)
    with backend(name):
        error = ops.convolve(x, taps) - expected
    assert (error.square().sum(2).cumsum(1) <= 1e-8 * expected.square().sum(2).cumsum(1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("shared", "order", "period"), [(3, 1, 2), (1, 20, 300), (3, 70, 72)])
@NEEDS_TRITON
def test_folded_kernel(shared, order, period, dtype):
    a, b, h0 = (randn(*shape, dtype=torch.float64) for shape in ((shared, order), (3, order), (3,)))
    tensors, tolerance = (a / (2 * order), b, h0), 1e-6 if dtype == torch.float32 else 1e-12
    against_the_reference(
        "triton", ops.folded_kernel, tensors, period, period - 1, dtype, tolerance=tolerance
    )


@BACKENDS
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
def test_a_late_nan_stays_late(name, directions, padded):
    x = randn(3, 60, 3)
    x[0, 30, 1], x[0, 50, 1], x[1, 0, 2], x[2, 59, 0] = torch.nan, torch.nan, torch.inf, -torch.inf
    lengths = torch.tensor([55, 0, 40], device=DEVICE) if padded else None
    against_the_reference(
        name, ops.convolve, (x, randn(directions, 3, 60)), lengths, tolerance=1e-5
    )


@BACKENDS
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e30])
@pytest.mark.parametrize("order", [1, 5, 64, 150])
def test_stable_denominator(name, order, scale):
    tensors = scale * randn(2, order, dtype=torch.float64), randn(2, dtype=torch.float64)
    against_the_reference(name, ops.stable_denominator, tensors, 6.1, tolerance=1e-9)


@BACKENDS
@pytest.mark.parametrize(("padded", "resets"), [(0, 0), (1, 0), (1, 1)])
@pytest.mark.parametrize(("time", "channels", "order"), [(1, 35, 1), (9, 3, 16), (70, 2, 3)])
def test_recur(name, time, channels, order, padded, resets):
    b, a = trained(RTF(channels, order, 32)).coefficients()
    x, state = (randn(2, size, channels, dtype=torch.float64) for size in (time, order))
    tensors = x, b.detach().to(DEVICE), a.detach()[:, 1:].to(DEVICE), state
    against_the_reference(name, ops.recur, tensors, *masks(2, time, padded, resets), tolerance=1e-9)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("resets", [False, True])
def test_snail_on_fused_attention(window, resets):
    model = SNAIL(3, 2, 8, "tc(3) attention(6, 10, 2)", window=window).to(DEVICE)
    given = masks(3, 40, True, resets)
    against_the_reference("torch", model, [randn(3, 40, 3)], *given, tolerance=1e-4)


@BACKENDS
def test_a_layer_compiles_and_takes_autocast(name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), trained(RTF(3, 4, 40))).to(DEVICE)
    x, compiler = randn(2, 40, 2), "inductor" if HAS_GPU else "aot_eager"

    def gradients(function):
        y = function(x)
        found = torch.autograd.grad(y.float().square().sum(), list(model.parameters()))
        return y, torch.cat([gradient.flatten() for gradient in found])

    with backend("reference"):
        expected = gradients(model)[1]
    with backend(name):
        torch.compiler.reset()
        assert_near(
            gradients(torch.compile(model, fullgraph=True, backend=compiler))[1], expected, 1e-4
        )
        with torch.autocast(DEVICE, torch.bfloat16):
            y, found = gradients(model)
    assert y.dtype == torch.bfloat16
    assert_near(found, expected, 0.05)


@pytest.mark.parametrize("constraint", ["stable", "montel", "none"])
def test_training_waits_for_the_device_only_to_check_for_blur(constraint, monkeypatch):
    """A GPU raises when the host waits. Without one, tensors that hold no values do.

    Only the plain torch path makes that check on the host.
    """
    monkeypatch.setattr("spirula.ops.blur.is_blurred", lambda *_: False)
    device = "cuda" if HAS_GPU else "meta"
    sizes = {"width": 16, "blocks": 1, "dropout": 0.1, "constraint": constraint}
    classifier, language = (
        Classifier(2, "ab", **sizes).to(device),
        LanguageModel(**sizes).to(device),
    )
    snail, x = (
        SNAIL(2, 2, 8, "tc(3) attention(8, 8)").to(device),
        torch.zeros(2, 50, 2, device=device),
    )
    for name in ("auto", "triton")[: 1 + HAS_GPU]:
        for mode in ("default", "error"):  # the first round compiles
            try:
                if HAS_GPU:
                    torch.cuda.set_sync_debug_mode(mode)
                with backend(name):
                    outputs = (
                        classifier.logits(x, torch.tensor([9, 50])),
                        language(x[..., 0].long()),
                        snail(x),
                    )
                    sum(y.sum() for y in outputs).backward()
            finally:
                if HAS_GPU:
                    torch.cuda.set_sync_debug_mode("default")
    assert all(w.grad is not None for m in (classifier, language, snail) for w in m.parameters())


def test_a_back_end_that_is_not_available_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SpirulaError, match=r"[Tt]riton"), backend("triton"):
        RTF(1, 1, 4)(torch.zeros(1, 4, 1))


def test_automatic_choice_keeps_to_what_was_seen(monkeypatch):
    monkeypatch.setattr(verified, "SEEN", {(9, 0): {"folded_kernel": lambda size: size[1] < 99}})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9 - device.index, 0))
    assert verified.is_verified("folded_kernel", torch.device("cuda:0"), (8, 64))
    assert not verified.is_verified("folded_kernel", torch.device("cuda:1"), (8, 64))
    assert not verified.is_verified("folded_kernel", torch.device("cuda:0"), (8, 4096))
    assert not verified.is_verified("recur", torch.device("cuda:0"), (8, 64))
    unknown = torch.empty(1, 1, 1, device="meta")
    assert dispatch.choose("convolve", [unknown], True) is dispatch.Route.TORCH

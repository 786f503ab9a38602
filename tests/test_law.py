"""The law, for every layer and model: any split into chunks and steps is one `forward`."""

import itertools

import pytest
import torch
from helpers import (
    TOLERANCE,
    assert_near,
    fitted_bank,
    plant_model,
    random_masks,
    trained,
    unstable_rtf,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from spirula import (
    RTF,
    SNAIL,
    AttentionBlock,
    CausalConv1d,
    Classifier,
    DenseBlock,
    LanguageModel,
    Sequential,
    SignalModel,
    Stream,
    TCBlock,
)
from spirula.layers import RunningMean, ShortConv
from spirula.layers.state import leaves


def sharp(attention):
    attention.project.weight.data *= 4
    return attention


def classifier(inputs, **options):
    sizes = {"width": 6, "blocks": 2, "state_size": 3, "trunc_len": 20}
    model = trained(Classifier(inputs, "abc", **sizes, bidirectional=False, **options))
    model(inputs_for(model, 4, 30))  # batch norms get statistics
    return model.eval()


def inputs_for(model, *shape, dtype=torch.float32):
    if model.in_channels is None:
        return torch.randint(TOKENS, shape)
    return torch.randn(*shape, model.in_channels, dtype=dtype)


TOKENS = 7
MODELS = {
    "stable": lambda: trained(RTF(5, 6, 33)),
    "shared": lambda: trained(RTF(18, 3, 64, num_a=3)),
    "high order": lambda: trained(RTF(2, 70, 71)),
    "montel": lambda: trained(RTF(3, 4, 16, constraint="montel")),
    "none": lambda: RTF.from_coefficients(*trained(RTF(3, 2, 9)).coefficients(), 9),
    "unstable": unstable_rtf,
    "stack": lambda: trained(
        Sequential(nn.Linear(2, 6), RTF(6, 4, 20), nn.LayerNorm(6), nn.Tanh(), RTF(6, 2, 50))
    ),
    "conv": lambda: CausalConv1d(3, 70, 2, kernel_size=3),
    "dense": lambda: DenseBlock(3, 17, 5),
    "tc": lambda: TCBlock(3, 20, 4),
    "attention": lambda: sharp(AttentionBlock(3, 4, 19)),
    "window": lambda: sharp(AttentionBlock(3, 4, 6, heads=2, window=5)),
    "snail": lambda: SNAIL(3, 2, 6, "mlp(4) tc(3) attention(4, 2) tc(2) attention(2, 2)"),
    "snail on rtf": lambda: trained(SNAIL(3, 2, 6, "tc(3) attention(4, 2)", temporal="rtf")),
    "short": lambda: ShortConv(19),
    "mean": lambda: RunningMean(11),
    "classifier": lambda: classifier(3, norm="batch"),
    "classifier with norms after": lambda: classifier(2, frame=2, norm="layer", prenorm=False),
    "classifier on a bank": lambda: fitted_bank(causal=True),
    "classifier of tokens": lambda: classifier(TOKENS, tokens=True),
    "language": lambda: trained(LanguageModel(TOKENS, width=6, blocks=2, state_size=3, context=20)),
    "plant": plant_model,
    "signal": lambda: trained(
        SignalModel(2, 3, width=4, blocks=2, members=2, state_size=4, trunc_len=24)
    ),
}


def in_pieces(model, x, cuts, lengths, reset):
    state, outputs = model.init_state(len(x)), []
    for start, stop in itertools.pairwise(cuts):
        part = None if reset is None else reset[:, start:stop]
        if stop - start == 1 and lengths is None:
            y, state = model.step(x[:, start], state, None if part is None else part[:, 0])
            outputs.append(y[:, None])
        else:
            left = None if lengths is None else (lengths - start).clamp(0, stop - start)
            y, state = model.chunk(x[:, start:stop], state, left, part)
            outputs.append(y)
    return torch.cat(outputs, dim=1), state


def segments_alone(model, x, lengths, reset):
    """Each row without its padding, and each stretch after a reset, as a sequence of its own."""
    rows = []
    for row, signal in enumerate(x):
        length = len(signal) if lengths is None else int(lengths[row])
        starts = [] if reset is None else reset[row, :length].nonzero()[:, 0].tolist()
        pieces = [model(signal[None, a:b])[0] for a, b in itertools.pairwise([0, *starts, length])]
        rows.append(nn.functional.pad(torch.cat(pieces), (0, 0, 0, len(signal) - length)))
    return torch.stack(rows)


def example(model, dtype, time, padded, resets):
    x = inputs_for(model, 3, time, dtype=dtype)
    lengths, reset = random_masks(3, time, padded, resets)
    if padded:
        x[torch.arange(time) >= lengths[:, None]] = torch.nan if model.in_channels else -1
    return x.requires_grad_(x.is_floating_point()), lengths, reset


def assert_same_function(model, x, expected, *others):
    weights = torch.randn_like(expected)
    inputs = [value for value in (x, *model.parameters()) if value.requires_grad]

    def gradients(y):
        found = torch.autograd.grad(y, inputs, weights, materialize_grads=True)
        return found[0], torch.cat([gradient.flatten() for gradient in found[1:] or found])

    wanted = expected, *gradients(expected)
    for y in others:
        for actual, right in zip((y, *gradients(y)), wanted, strict=True):
            assert_near(actual, right, TOLERANCE[y.dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=10)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 1, 2, 7, 16]), min_size=1, max_size=5).filter(any),
    padded=st.booleans(),
    resets=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_law(name, dtype, sizes, padded, resets, seed):
    torch.manual_seed(seed)
    model, cuts = MODELS[name]().to(dtype), [0, *itertools.accumulate(sizes)]
    x, *masks = example(model, dtype, cuts[-1], padded, resets)
    split, state = in_pieces(model, x, cuts, *masks)
    assert_same_function(model, x, model(x, *masks), split, segments_alone(model, x, *masks))
    whole = model.chunk(x, model.init_state(3), *masks)[1]
    for actual, expected in zip(leaves(state), leaves(whole), strict=True):
        assert_near(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_is_forward(name, dtype):
    model = MODELS[name]().to(dtype)
    x, reset = inputs_for(model, 3, 80, dtype=dtype), torch.zeros(3, 80).bool()
    reset[1, 30] = True
    stream = Stream(model, 3)
    outputs = [stream.chunk(x[:, :29]), stream.chunk(x[:, :0]), stream.step(x[:, 29])[:, None]]
    stream.reset([1])
    outputs += [stream.step(x[:, t])[:, None] for t in range(30, 70)] + [stream.chunk(x[:, 70:])]
    assert_near(torch.cat(outputs, dim=1), model(x, reset=reset), TOLERANCE[dtype])


@pytest.mark.parametrize("name", MODELS)
def test_a_branch_is_a_step_for_each_alternative(name):
    model = MODELS[name]().double()
    x, alternatives = inputs_for(model, 2, 3, 9, dtype=torch.float64)
    state = model.chunk(x, model.init_state(3), torch.tensor([9, 0, 4]))[1]
    steps = [model.step(alternative, state)[0] for alternative in alternatives.unbind(1)]
    assert_near(model.branch(alternatives, state), torch.stack(steps, dim=1), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("order", [2, 16, 200])
def test_far_past_the_training_length(order, dtype):
    model = trained(RTF(20, order, 256)).to(dtype)
    x, *masks = example(model, dtype, 20_011, False, False)
    assert_same_function(model, x, model(x), in_pieces(model, x, [0, 1, 9000, 20_011], *masks)[0])


@pytest.mark.parametrize(("padded", "resets"), [(1, 0), (0, 1), (1, 1)])
def test_bidirectional_rows_and_segments_stand_alone(padded, resets):
    model = trained(RTF(4, 5, 31, bidirectional=True)).double()
    x, *masks = example(model, torch.float64, 50, padded, resets)
    assert_same_function(model, x, model(x, *masks), segments_alone(model, x, *masks))

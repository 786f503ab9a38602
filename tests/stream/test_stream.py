import pytest
import torch
from helpers import assert_near, trained, unstable_rtf

from spirula import RTF, Stream


@pytest.mark.parametrize("trunc_len", [6, 64, 66, 600, 5001])
def test_unstable_channels_stream_exactly_across_resets(trunc_len):
    layer, time = unstable_rtf(trunc_len=trunc_len).double(), 3 * trunc_len
    x, reset = torch.randn(2, time, 5).double(), torch.zeros(2, time, dtype=torch.bool)
    reset[0, ::trunc_len] = reset[1, trunc_len // 3 :: trunc_len] = True
    cuts = (reset.any(0) | (torch.rand(time) < 0.02)).nonzero()[:, 0].tolist()
    stream, outputs = Stream(layer, 2), []
    for start, stop in zip(cuts, [*cuts[1:], time], strict=True):
        stream.reset(reset[:, start])
        outputs.append(stream.chunk(x[:, start:stop]))
    assert_near(torch.cat(outputs, dim=1), layer(x, reset=reset), 1e-9)


def test_a_stream_is_a_frozen_copy_in_evaluation_mode():
    layer, x = trained(RTF(3, 4, 16, dropout=0.5)), torch.randn(1, 500, 3, requires_grad=True)
    stream = Stream(layer)
    assert layer.training
    expected = layer.eval()(x)
    layer.numerator.data.zero_()
    first = stream.chunk(x)
    stream.reset()
    second = torch.stack([stream.step(x[:, t]) for t in range(500)], dim=1)
    assert not first.requires_grad
    assert_near(first, expected, 1e-5)
    assert_near(second, expected, 1e-5)

"""What each kernel around the filters gains: a whole model's step, with plain torch in its place.

A kernel that gains under 10% on every model is not worth keeping.
"""

from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from common import print_machine, print_row, run_benchmark, side_by_side
from torch import Tensor, nn

from spirula import SNAIL, Classifier, LanguageModel, ops
from spirula.models.embeddings import ConvEmbedding
from spirula.ops.reference import snail, stepwise


def short_convolution(x: Tensor, taps: Tensor, bias: Tensor, _: None) -> Tensor:
    weight, padding = taps.flip(0).T[:, None, None], (0, len(taps) - 1)
    y = F.conv2d(x.mT[:, :, None], weight, bias, padding=padding, groups=x.shape[2])
    return y[:, :, 0, : x.shape[1]].mT


PLAIN: dict[str, Callable[..., object]] = {
    "linear": F.linear,
    "mix": lambda *given, gelu: stepwise.mix(*given, gelu),
    "short_convolution": short_convolution,
    "append_gated": snail.append_gated,
    "pooled_convolution": lambda x, w: stepwise.pooled_convolution(w, x).permute(0, 3, 1, 2),
    "block_stack": lambda *_: None,  # the blocks then run op by op
}


def compare(name: str, model: nn.Module, inputs: list[Tensor], kernels: list[str]) -> None:
    def step() -> None:
        model.zero_grad()
        getattr(model, "logits", model)(*inputs).square().mean().backward()

    without = {kernel: mock.patch.object(ops, kernel, PLAIN[kernel])(step) for kernel in kernels}
    times = side_by_side({"": step, **without}, 0.08, rounds=4)
    for kernel in kernels:
        print_row(
            [f"`{kernel}`", name, f"{times[''] * 1e3:.1f}", f"{times[kernel] / times['']:.2f}x"]
        )


def main() -> None:
    print_machine()
    print_row(["op", "model", "ms", "without the kernel"], header=True)
    text = LanguageModel(width=128, blocks=4, state_size=16, context=256)
    compare("text", text, [torch.randint(256, (16, 256))], ["linear", "mix", "short_convolution"])
    ragged = [torch.randn(16, 256, 1), torch.randint(200, 257, (16,))]
    sizes = {"state_size": 16, "trunc_len": 256}
    compare("classifier", Classifier(1, "01", **sizes), ragged, ["block_stack"])
    stack = "linear(32) tc(32) tc(32) attention(32, 32)"
    agent = SNAIL(12, 4, 100, stack, temporal="rtf", state_size=2)
    compare("agent", agent, [torch.randn(64, 100, 12)], ["append_gated"])
    compare("drawings", ConvEmbedding(1), [torch.rand(160, 1, 28, 28)], ["pooled_convolution"])


if __name__ == "__main__":
    run_benchmark(main)

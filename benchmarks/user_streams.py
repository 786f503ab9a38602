"""Users' own models of 10,000 parameters: `Stream` beside eager torch, and beside onnxruntime."""

import io
import warnings
from collections.abc import Callable

import onnxruntime
import torch
import torch.nn.functional as F
from common import print_machine, print_row, print_target, run_benchmark, side_by_side
from torch import Tensor, nn

from spirula import Stream

BLOCK, CALLS = 64, 32


class Recurrent(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.head(self.lstm(x)[0])

    def rest(self) -> list[Tensor]:
        return list(torch.zeros(2, 1, 1, self.lstm.hidden_size))

    def advance(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        y, after = self.lstm(x, state)
        return x + self.head(y), *after


class Dilated(nn.Module):
    def __init__(self, width: int = 20, layers: int = 8) -> None:
        super().__init__()
        self.enter, self.head = nn.Linear(1, width), nn.Linear(width, 1)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, dilation=2**i) for i in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x).mT
        for conv in self.convs:
            x = x + conv(F.pad(x, (2 * conv.dilation[0], 0))).tanh()
        return self.head(x.mT)

    def rest(self) -> list[Tensor]:
        return [torch.zeros(1, conv.in_channels, 2 * conv.dilation[0]) for conv in self.convs]

    def advance(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        x, after = self.enter(x).transpose(1, 2), []
        for conv, past in zip(self.convs, state, strict=True):
            joined = torch.cat([past, x], dim=2)
            after.append(joined[:, :, -2 * conv.dilation[0] :])
            x = x + conv(joined).tanh()
        return self.head(x.transpose(1, 2)), *after


class Stateful(nn.Module):
    """The second definition, with its state passed in and out, that torch's export needs."""

    def __init__(self, model: Recurrent | Dilated) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.model.advance(*inputs)


def eager(model: Recurrent | Dilated) -> Callable[[Tensor], Tensor]:
    state = model.rest()

    def advance(x: Tensor) -> Tensor:
        y, *state[:] = model.advance(x, *state)
        return y

    return advance


def on_onnxruntime(model: Recurrent | Dilated, x: Tensor) -> Callable[[Tensor], Tensor]:
    options, file = onnxruntime.SessionOptions(), io.BytesIO()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Stateful(model).eval(), (x, *model.rest()), file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    names, state = [slot.name for slot in session.get_inputs()], [s.numpy() for s in model.rest()]

    def advance(x: Tensor) -> Tensor:
        y, *state[:] = session.run(None, dict(zip(names, [x.numpy(), *state], strict=True)))
        return y

    return advance


def main() -> None:
    torch.set_num_threads(1)
    print_machine()
    print_row(["model", "parameters", "block", "Spirula, us", "eager torch", "onnxruntime"], True)
    leads: dict[int, list[float]] = {1: [], BLOCK: []}
    for model in (Recurrent().eval(), Dilated().eval()):
        for block in leads:
            x = torch.randn(1, block, 1)
            runs = {
                "ours": Stream(model).chunk,
                "eager": eager(model),
                "onnx": on_onnxruntime(model, x),
            }
            with torch.inference_mode():
                expected = model(torch.cat([x, x], dim=1))[:, block:]
                for run in runs.values():
                    torch.testing.assert_close(torch.as_tensor([run(x), run(x)][1]), expected)
                calls = {k: lambda f=f, x=x: [f(x) for _ in range(CALLS)] for k, f in runs.items()}
                times = side_by_side(calls)
            ratios = [times[peer] / times["ours"] for peer in ("eager", "onnx")]
            leads[block].append(ratios[block > 1])
            count, own = sum(w.numel() for w in model.parameters()), times["ours"] / CALLS * 1e6
            print_row(
                [type(model).__name__, count, block, f"{own:.1f}", *(f"{r:.1f}x" for r in ratios)]
            )
    print()
    print_target("Least lead of a step over eager torch", min(leads[1]), least=10)
    print_target("Least lead of a block over onnxruntime", min(leads[BLOCK]), least=2)


if __name__ == "__main__":
    run_benchmark(main)

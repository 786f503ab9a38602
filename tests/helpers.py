"""What many tests share."""

import json

import numpy as np
import torch

from spirula import RTF, SignalModel, ops
from spirula.models.plant import Plant

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}


def assert_near(actual, expected, tolerance):
    """Relative L2 error, the measure that the law uses."""
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert error <= tolerance * size + 1e-12, f"error {error:.3g} against a norm of {size:.3g}"


def against_the_reference(backend, op, tensors, *rest, tolerance):
    """Outputs and gradients, with NaN in the same places. Returns the first output."""
    results = []
    for name in (backend, "reference"):
        inputs = [tensor.clone().requires_grad_() for tensor in tensors]
        with ops.backend(name):
            outputs = op(*inputs, *rest)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        weights = [torch.randn(output.shape).to(output) for output in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, inputs, weights)])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name() or backend == "torch"
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual.isnan(), expected.isnan())
        assert_near(actual.nan_to_num(), expected.nan_to_num(), tolerance)
    return results[0][0]


def random_masks(batch, time, padded, resets):
    lengths = torch.randint(time + 1, (batch,)) if padded else None
    return lengths, torch.rand(batch, time) < 3 / (time + 3) if resets else None


def trained(model):
    """Weights as after training: slow poles at the edge of the budget. Zeros hide most faults."""
    for layer in model.modules():
        if isinstance(layer, RTF):
            decay = 0.5 ** torch.arange(layer.state_size).clamp(max=8)
            layer.numerator.data.normal_(std=0.1)
            layer.denominator.data.normal_(std=0.3 if layer.constraint == "none" else 3).mul_(decay)
            if layer.constraint == "stable":
                layer.budget.data.fill_(1.0)
    return model


def unstable_rtf(channels=5, order=4, trunc_len=80):
    """Channel 0 has a pole at 2, channel 1 a pair just outside the circle; the rest are mild."""
    layer = trained(RTF(channels, order, trunc_len, constraint="none"))
    layer.denominator.data[:2] = 0
    layer.denominator.data[0, 0] = -2.0
    layer.denominator.data[1, :2] = torch.tensor([-1.2, 1.03])
    return layer


def spirula(line):
    """Run a command, and return its exit status."""
    from spirula.cli import main  # the GPU tests run where its libraries may be missing

    return main(line.split())


def printed_json(capsys, line):
    capsys.readouterr()
    assert spirula(f"{line} --json") == 0
    return json.loads(capsys.readouterr().out)


def plant_model():
    """A signal model with a dead time, curves, friction, a spring, an integrator and a network."""
    plant = Plant(2, 2, 2, has_loop=True, has_curves=True)
    plant.response.a[:], plant.loop.a[:] = [torch.tensor([-1.5, 0.7])] * 2
    plant.response.b.normal_(std=0.1)
    plant.loop.c[:], plant.error[:], plant.level[0] = torch.tensor([1.0, 0.2]), 0.1, 0.4
    curves = [0.01, -0.01, 0, 0, 1, 0.4, 1.5], [0, 0, -0.03, 0.01, 3, 0, 9]
    plant.loop.curve[:] = torch.tensor(curves).T
    sizes = {"width": 4, "blocks": 1, "state_size": 2, "trunc_len": 24}
    model = SignalModel(2, 2, **sizes, plant=plant, dead_time=[3, 0], integrators=[1])
    model.networks[0][-1].bias.data.zero_()
    return trained(model)


class _Runs(list):
    reader = None


def read_runs(data, inputs=(), targets=(), form=None, **options):
    """A record's runs as (time, inputs + targets) arrays, in a list that has their `reader`."""
    from spirula.data.records.reader import Form, Reader
    from spirula.data.records.sources import find_parts

    runs = _Runs()
    runs.reader = Reader(find_parts(data, inputs, targets), form or Form(), **options)
    runs += [np.concatenate(list(run.blocks)) for run in runs.reader.runs() if not run.is_gap]
    runs.reader.report()
    return runs


class LivePipe:
    """A pipe on which one line arrives at a time."""

    def __init__(self, text):
        self.unread = text.encode().splitlines(keepends=True)

    def read1(self, _):
        return self.unread.pop(0) if self.unread else b""


def fitted_bank(inputs=2, **options):
    """A narrow bank, fitted to three classes of tones."""
    from spirula.tasks import fit_classifier

    random, labels = np.random.default_rng(0), np.arange(18) % 3
    phases = np.arange(40)[:, None] * (0.2 + 0.5 * labels[:, None, None])
    x = np.sin(phases + random.uniform(0, 6, (18, 1, inputs))) + random.normal(0, 0.3, phases.shape)
    return fit_classifier(x, labels, method="bank", width=32, quiet=True, **options)

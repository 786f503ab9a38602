import numpy as np
import torch
import torch.nn.functional as F

from spirula import load
from spirula.data.writers import write_blocks
from spirula.training import processes
from spirula.training.runner import Metric, fitting, train


def fit_sign(options):
    with fitting(options):
        train(SignTask(options.data), options)
        return load(options.out)


def evaluate_sign(model, data, margin=0.0):
    x = _read(data)
    x = x[x[:, 0].abs() >= margin]
    return {"count": len(x), "accuracy": ((model(x) > 0) == (x > 0)).float().mean().item()}


def run_sign(model, data, out, overwrite=False):
    signs = model(_read(data)).sign().numpy(force=True)
    return write_blocks(out, ["sign"], [signs], overwrite=overwrite, source=data)


def _read(data):
    return torch.from_numpy(np.loadtxt(data, np.float32, ndmin=2))


class SignTask:
    """It starts wrong, learns, and is then taught the opposite: its best weights are midway."""

    metric = Metric("accuracy", better="higher")
    default_steps, validations, fingerprint = 40, 40, "none"

    def __init__(self, data):
        self.data, self.x, self.model = data, _read(data), torch.nn.Linear(1, 1, bias=False)
        self.model.weight.data.fill_(-1)

    def optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.5)

    def schedule(self, done):
        return 1

    def losses(self, step):
        x = processes.own_batch(self.x)
        wanted = (x > 0) == (step.done < 0.5)
        yield processes.mean(F.softplus(self.model(x) * (1 - 2 * wanted.float())))

    def validate(self):
        return evaluate_sign(self.model, self.data)

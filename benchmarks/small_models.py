"""A whole training step of small signal models, beside the time that their arithmetic needs.

A step is the loss, its gradients and SOAP's update, with the bases' refreshes averaged in.
"""

import numpy as np
import torch
import tyro
from common import print_machine, print_row, print_target, run_benchmark, side_by_side
from torch import nn

from spirula import RTF, Sequential, ops
from spirula.models import Block
from spirula.training.soap import SOAP

BLOCKS, STEPS = 6, 20  # SOAP takes new bases once in so many steps
Case = tuple[str, int, int, int, int, bool]  # activation, batch, length, width, order, slow poles


def product_rate() -> float:
    """Multiplications a second in a large float32 product: the better of torch's and Spirula's."""
    a = torch.randn(1536, 1536)
    times = side_by_side({"torch": lambda: a @ a, "ours": lambda: ops.linear(a, a)})
    return len(a) ** 3 / min(times.values())


def draw_cases(seed: int, count: int) -> list[Case]:
    random, cases = np.random.default_rng(seed), []
    for index in range(count):
        lowest, highest = np.log([1, 4096, 8, 2]), np.log([8, 16384, 64, 32])
        batch, steps, width, order = map(round, np.exp(random.uniform(lowest, highest)))
        cases.append(
            (("glu", "tanh")[index % 2], batch, steps // batch, width, order, index % 4 > 1)
        )
    return cases


def time_step(case: Case) -> list[float]:
    """Seconds on one thread, and on two."""
    activation, batch, length, width, order, is_slow = case
    banks = [RTF(width, order, length) for _ in range(BLOCKS)]
    for bank in banks if is_slow else ():
        bank.start_with_long_memory()
    blocks = (Block(bank, gelu=False, activation=activation) for bank in banks)
    model = Sequential(nn.Linear(1, width), *blocks, nn.Linear(width, 1))
    optimizer, (x, y) = (
        SOAP([{"params": model.parameters()}], 1e-5),
        torch.randn(2, batch, length, 1),
    )

    def steps(threads: int) -> None:
        torch.set_num_threads(threads)
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()

    times = side_by_side({"one": lambda: steps(1), "two": lambda: steps(2)}, 0.1, rounds=4)
    return [seconds / STEPS for seconds in times.values()]


def main(seed: int = 1, cases: int = 6) -> None:
    """Args:
    seed, cases: which other models are drawn, and how many. The kernels were tuned on none of them.
    """
    print_machine()
    torch.set_num_threads(1)
    rate, ratios = product_rate(), []
    print(f"A large matrix product on one thread: {2 * rate / 1e9:.0f} GFLOP/s\n")
    titles = "block", "batch, length", "width", "order", "poles", "one thread, ms"
    print_row([*titles, "over its arithmetic", "two threads, ms", "gain"], header=True)
    for case in (
        ("glu", 8, 512, 16, 16, False),
        ("glu", 8, 512, 16, 16, True),
        *draw_cases(seed, cases),
    ):
        activation, batch, length, width, order, is_slow = case
        arithmetic = 3 * BLOCKS * batch * length * width * (2 * width + 2 * order + 1) / rate
        one, two = time_step(case)
        ratios.append((one / arithmetic, one / two))
        cells = activation, f"{batch}, {length}", width, order, "slow" if is_slow else "fresh"
        figures = (
            f"{one * 1e3:.2f}",
            f"{one / arithmetic:.1f}x",
            f"{two * 1e3:.2f}",
            f"{one / two:.2f}x",
        )
        print_row([*cells, *figures])
    print()
    print_target("The first row, over its arithmetic", ratios[0][0], most=3)
    print_target("The first row's gain from a second thread", ratios[0][1], least=1.5)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))

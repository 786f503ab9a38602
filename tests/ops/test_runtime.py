import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from helpers import assert_near, random_masks, trained

from spirula import RTF
from spirula.ops.cpu import runtime


def everything(layer, x, *masks):
    x = x.clone().requires_grad_()
    y = layer(x, *masks)
    z, (state,) = layer.chunk(x, layer.init_state(len(x)), *masks)
    loss = y.square().sum() + z.sin().sum() + state.sum()
    return y, z, state, *torch.autograd.grad(loss, [x, *layer.parameters()])


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize(("batch", "channels", "num_a"), [(1, 5, 1), (7, 3, 3), (4, 96, 3)])
def test_threads_do_not_change_results(threads, monkeypatch, count, openmp, batch, channels, num_a):
    layer = trained(RTF(channels, 70, 300, num_a=num_a)).double()
    arguments = torch.randn(batch, 333, channels).double(), *random_masks(batch, 333, batch > 1, 1)
    threads(1)
    expected = everything(layer, *arguments)
    threads(count)
    monkeypatch.setattr(runtime, "_CYCLES_PER_THREAD", 1)
    if not openmp:
        monkeypatch.setattr(runtime, "_openmp", None)
    for actual, alone in zip(everything(layer, *arguments), expected, strict=True):
        assert_near(actual, alone, 1e-9)
    assert torch.get_num_threads() == count


@pytest.mark.parametrize("count", [1, 2, 3])
def test_work_follows_the_thread_count(threads, count):
    threads(count)
    seen = set()

    def work(_):
        seen.add(threading.get_ident())
        time.sleep(0.2)

    runtime.run(work, runtime.split(64, runtime.threads_for(1e12)))
    assert len(seen) == count


def test_an_error_in_a_thread_reaches_the_caller(threads):
    threads(2)
    with pytest.raises(ZeroDivisionError):
        runtime.run(lambda job: 1 / job, [1, 0])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_workers_survive(threads):
    threads(2)
    layer, x = trained(RTF(32, 8, 1024)).requires_grad_(False), torch.randn(2, 16, 1024, 32)
    expected = [layer(batch) for batch in x]
    loader = torch.utils.data.DataLoader(
        x, None, collate_fn=layer, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    for actual, wanted in zip(loader, expected, strict=True):
        assert_near(actual, wanted, 1e-6)


def test_a_new_process_loads_kernels_from_disk():
    RTF(2, 2, 8)(torch.randn(1, 8, 2))
    program = (
        "import torch, spirula; spirula.RTF(2, 2, 8)(torch.randn(1, 8, 2));"
        "stats = spirula.ops.cpu.convolution._convolve.stats;"
        "print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "0"]


def test_an_output_is_reused_only_after_its_last_view(monkeypatch):
    monkeypatch.setattr(runtime, "spare", {})
    monkeypatch.setattr(runtime, "_MOST_SPARE", 3 << 22)
    shape = (1 << 20,)
    view = runtime.output(shape, torch.float32).fill_(1).numpy()[5:]
    address = view.ctypes.data - 20
    assert runtime.output(shape, torch.float32, zeroed=True).data_ptr() != address
    assert view.all()
    del view
    again = runtime.output(shape, torch.float32, zeroed=True)
    assert again.data_ptr() == address
    assert not again.any()
    many = [runtime.output(shape, torch.float32) for _ in range(9)]
    del many
    assert len(runtime.spare) == 3

import ctypes
import subprocess
import sys
import threading

import pytest
import torch
from helpers import assert_near, random_masks, trained

from spirula import RTF, AttentionBlock, TCBlock
from spirula.layers import ShortConv
from spirula.models.block import Block
from spirula.ops.codegen import call_address, integer, kernel
from spirula.ops.cpu import threads as launcher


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
    monkeypatch.setattr(launcher, "_CYCLES_PER_THREAD", 1)
    if not openmp:
        monkeypatch.setattr(launcher, "_openmp", None)
    for actual, alone in zip(everything(layer, *arguments), expected, strict=True):
        assert_near(actual, alone, 1e-9)
    assert torch.get_num_threads() == count


@kernel
def call_back():
    call_address(integer("function"), integer("job"))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("openmp", [True, False])
def test_each_job_runs_once_and_the_first_on_the_caller(threads, monkeypatch, count, openmp):
    threads(count)
    if not openmp:
        monkeypatch.setattr(launcher, "_openmp", None)
    seen, meeting = [], threading.Barrier(count, timeout=60)

    @ctypes.CFUNCTYPE(None, ctypes.c_int64)
    def work(job):
        seen.append((job, threading.get_ident()))
        meeting.wait()

    address = ctypes.cast(work, ctypes.c_void_p).value
    launcher.launch(call_back(), [address], [[job] for job in range(6)])
    assert sorted(job for job, _ in seen) == list(range(6))
    assert (0, threading.get_ident()) in seen
    assert len({thread for _, thread in seen}) == count == launcher.threads_for(1e12)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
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
        "import torch, spirula; from spirula.ops.codegen import jit; del jit._Compiler.compile;"
        "spirula.RTF(2, 2, 8)(torch.randn(1, 8, 2))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("time", [5, 40_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda: RTF(32, 4, 64),
        lambda: Block(RTF(32, 4, 64), norm="batch"),
        lambda: Block(RTF(32, 4, 64), gelu=False),
        lambda: ShortConv(32),
        lambda: TCBlock(32, 4, 3),
        lambda: AttentionBlock(32, 2, 2, window=4),
    ],
)
def test_every_tensor_can_still_be_resized_and_freed(make, time):
    layer, x = make(), torch.randn(1, time, 32, requires_grad=True)
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy := torch.ones_like(y))
    for tensor in (x, y, dy, *gradients, *layer.parameters()):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().nbytes() == 0

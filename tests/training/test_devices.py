"""The choice of device and precision, and the limits of memory. No test here needs a GPU."""

from types import SimpleNamespace

import accelerate
import pytest
import torch
from fits import arguments, write_data

from spirula import SpirulaError
from spirula.cli import main
from spirula.tasks import stacks
from spirula.tasks.text.fit import TextTask
from spirula.training import processes
from spirula.training.devices import choose_device, mixed_precision

CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _apple_silicon(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.mark.usefixtures("_apple_silicon")
def test_a_mac_trains_on_its_cpu_and_its_gpu_is_refused(capsys, tmp_path):
    assert choose_device("auto") == torch.device("cpu")
    assert main(arguments("text", "model", "--steps", "1")) == 0
    assert main(arguments("text", "other", "--device", "mps:0")) == 1
    assert "no float64" in capsys.readouterr().err
    assert not (tmp_path / "other").exists()


def test_auto_is_cuda_where_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda *_, device: torch.ones(1))
    assert choose_device("auto") == CUDA


def test_a_signal_is_fitted_on_the_cpu_even_beside_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert main(arguments("signal", "model", "--steps", "1")) == 0


def test_the_process_group_follows_the_device(monkeypatch):
    asked = []
    monkeypatch.setattr(accelerate, "PartialState", lambda cpu: asked.append(cpu))
    processes.join(CUDA)
    assert not asked
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    assert main(arguments("text", "model", "--steps", "1", "--device", "cpu")) == 0
    processes.join(CUDA)
    assert asked == [True, False]
    with pytest.raises(SpirulaError, match="cannot share cuda:1"):
        processes.join(torch.device("cuda:1"))


@pytest.mark.parametrize(("capability", "is_on"), [((7, 5), False), ((8, 0), True), ((9, 0), True)])
def test_auto_precision_is_bfloat16_only_where_it_is_native(capability, is_on, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "autocast", lambda *_, enabled: enabled)
    found = [mixed_precision(CUDA, name) for name in ("auto", "float32", "bfloat16")]
    assert found == [is_on, False, True]


def test_a_step_is_sized_against_its_own_devices_memory(monkeypatch):
    gpu = SimpleNamespace(total_memory=2**30)
    monkeypatch.setattr(stacks, "choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    with pytest.raises(SpirulaError, match=r"take 2\.0 GiB, and the GPU has 1\.0 GiB"):
        stacks.check_step_size(0, 2**29, "cuda")
    gpu.total_memory = 2**50
    stacks.check_step_size(0, 2**45, "cuda")
    with pytest.raises(SpirulaError, match="this machine's memory"):
        stacks.check_step_size(0, 2**45, "cpu")


def run_out_of_gpu_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    ("fault", "place"),
    [(run_out_of_gpu_memory, "The GPU"), (lambda *_: torch.empty(2**58), "This machine")],
)
def test_running_out_of_memory_gets_a_message(fault, place, monkeypatch, capsys):
    losses = TextTask.losses
    monkeypatch.setattr(TextTask, "losses", fault)
    assert main(arguments("text", "model")) == 1
    assert capsys.readouterr().err.startswith(f"spirula: {place} ran out of memory.")
    monkeypatch.setattr(TextTask, "losses", losses)
    assert main(arguments("text", "model", "--batch-size", "2", "--steps", "1")) == 0


@pytest.mark.parametrize("stack", ["tc(100000000)", "tc(999999999)tc(999999999)", "mlp(3000000)"])
@pytest.mark.parametrize("name", ["fewshot", "policy"])
def test_a_stack_that_cannot_fit_is_refused_before_it_is_built(name, stack, capsys):
    assert main(arguments(name, "model", "--stack", stack)) == 1
    assert "a smaller" in (error := capsys.readouterr().err)
    assert "ran out" not in error

"""Exported C in real hosts. `make hosts` installs them, and runs this file."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import c_programs
import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_near, spirula, trained
from modules import FUSED, Of, amplifier
from torch import nn
from walkthroughs import follow

from spirula import LanguageModel, export_c, export_lv2, load, save

EXAMPLES = Path(__file__).parents[2] / "examples" / "c"
GIVEN = os.environ.get("MODEL") and Path(os.environ["MODEL"]).resolve()


def shell(command, check=True):
    settings = os.environ | {"LV2_PATH": str(Path.cwd())}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=settings)
    assert not check or not done.returncode, done.stderr
    return done


@pytest.fixture
def amp(tmp_path, monkeypatch):
    """A saved model, exported, with input.raw and its right output."""
    monkeypatch.chdir(tmp_path)
    save(model := load(GIVEN) if GIVEN else amplifier(), "amp")
    assert spirula("export amp --out model.c") == 0
    x = 0.3 * torch.sin(torch.arange(6000.0) ** 1.3 / 200)[None, :, None]
    x.numpy().tofile("input.raw")
    return model, x.flatten().numpy(), model(x).detach().flatten()


def test_lv2(amp):
    model, x, _ = amp
    assert spirula("export amp --out amp.lv2") == 0
    shell("make -C amp.lv2")
    soundfile.write("in.wav", x, model.sample_rate, "FLOAT")
    shell("lv2apply -i in.wav -o host.wav urn:spirula:amp")
    assert spirula("run amp in.wav --out run.wav") == 0
    hosted, ran = (soundfile.read(name)[0] for name in ("host.wav", "run.wav"))
    late = abs(model.delay)  # run keeps the recording's alignment, and a plug-in has no need to
    pair = (
        (hosted[: len(x) - late], ran[late:])
        if model.delay > 0
        else (hosted[late:], ran[: len(x) - late])
    )
    assert_near(*pair, 1e-4)
    imported = set(shell("nm -Du amp.lv2/amp.so | awk '$1 == \"U\" {print $2}'").stdout.split())
    allowed = "calloc", "free", "fprintf", "stderr", "mem", "__stack_chk", "__fprintf_chk"
    assert all(name.startswith(allowed) for name in imported)

    soundfile.write("slow.wav", x, model.sample_rate // 2, "FLOAT")
    refused = shell("lv2apply -i slow.wav -o wrong.wav urn:spirula:amp", check=False)
    assert refused.returncode
    assert f"runs only at {model.sample_rate} Hz" in refused.stderr


def test_lv2_recovers_and_has_knobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Of(
        lambda m, x, knob: (x * 1e3).cumsum(1) * knob[:, None] * m.gain,
        gain=nn.Parameter(torch.tensor(1e-3)),
    )
    export_lv2(model, "sum.lv2", example=(torch.randn(1, 9, 2), torch.rand(1, 1)), sample_rate=8000)
    shell("make -C sum.lv2")
    x = np.full((300, 2), 1e-3, np.float32)
    x[50, 0], x[100, 1] = np.nan, 3e38  # the second overflows inside the model
    soundfile.write("in.wav", x, 8000, "FLOAT")
    shell("lv2apply -c in_1 0.5 -i in.wav -o out.wav urn:spirula:sum")
    y = soundfile.read("out.wav")[0]
    assert_near(y[:100], np.nan_to_num(x[:100]).cumsum(0) / 2, 1e-5)
    assert_near(y[100:], np.arange(200.0)[:, None].repeat(2, 1) / 2000, 1e-5)


@pytest.mark.parametrize("block", [32, 1])
def test_cortex_m4f(amp, block):
    shutil.copytree(EXAMPLES / "cortex_m4f", ".", dirs_exist_ok=True)
    done = shell(f"make -s run BLOCK={block}")
    assert "warning" not in done.stderr
    assert_near(np.fromfile("output.raw", np.float32), amp[2], 1e-4)
    assert not re.findall(r"__aeabi_(?:d|\w+2d)\w*", shell("arm-none-eabi-nm firmware.elf").stdout)
    flash, *variables = map(int, shell("arm-none-eabi-size model.o").stdout.split()[6:9])
    assert variables == [0, 0]
    state, stack = c_programs.stated("model.h", "STATE_BYTES"), c_programs.stack_bytes("model.su")
    assert stack <= c_programs.stated("model.h", "STACK_BYTES")
    print(f"\nCortex-M4F, {block} a call: {flash} bytes of flash, {state} of state, ", end="")
    print(f"{stack} of stack, {(done.stdout + done.stderr).strip()}")


def test_the_walkthroughs_reach_their_hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("rig", "--steps 100")
    assert "tank_process" in shell("arm-none-eabi-nm tank.o").stdout
    follow("amplifier", "--steps 100")
    hosted, ran = (soundfile.read(f"test-{name}.wav")[0] for name in ("plugin", "model"))
    latency = load("amp").delay
    assert_near(hosted[:-latency], ran[latency:], 1e-4)


def test_webassembly(amp):
    shutil.copytree(EXAMPLES / "wasm", ".", dirs_exist_ok=True)
    shell("make && node run.mjs input.raw output.raw")
    assert_near(np.fromfile("output.raw", np.float32), amp[2], 1e-4)


def test_ctypes(amp):
    shell("cc -O3 -march=native -shared -fPIC model.c -o model.so -lm")
    shell(f"{sys.executable} -S {EXAMPLES / 'run_ctypes.py'} model.so < input.raw > output.raw")
    assert_near(np.fromfile("output.raw", np.float32), amp[2], 1e-4)


@pytest.mark.parametrize("name", [*FUSED, "language"])
def test_every_compiler(name, tmp_path):
    if name == "language":
        model, x = trained(LanguageModel(11, width=8, blocks=2)), torch.randint(11, (1, 400))
    else:
        model, x = FUSED[name](), torch.randn(1, 400, 4)
    export_c(model.eval(), tmp_path / "model.c", example=x)
    for command in (
        "gcc -std=c99 -O3 -march=native -fstack-usage",
        "clang -std=c99 -O2 -march=native -fstack-usage",
        "clang -std=c99 -DSPIRULA_PLAIN",
        "g++ -x c++ -std=c++11 -O1",
        "clang++ -x c++ -std=c++20",
    ):
        (y,) = c_programs.run(tmp_path, [x], compiler=command.split())
        assert_near(y, model(x)[0], 1e-4)
        for usage in tmp_path.glob("*model.su"):
            stated = c_programs.stated(tmp_path / "model.h", "STACK_BYTES")
            assert c_programs.stack_bytes(usage) <= stated

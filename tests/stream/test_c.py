"""Exported C, compiled and run. `make hosts` adds more compilers, and real hosts."""

import ctypes
import shutil
import subprocess

import c_programs
import numpy as np
import pytest
import torch
from c_programs import STRICT, build
from helpers import assert_near, plant_model, spirula, trained
from modules import FUSED, Of, Pedal, amplifier, pedal_inputs
from test_export import MODELS
from torch import nn

from spirula import (
    RTF,
    AttentionBlock,
    Classifier,
    LanguageModel,
    SignalModel,
    SpirulaError,
    export_c,
    export_lv2,
    load,
    save,
)

PLAIN, VECTORS, WIDEST = ["-DSPIRULA_PLAIN"], [], ["-march=native"]


def check(model, inputs, folder, flags, sanitisers=()):
    note = export_c(model.eval(), folder / "model.c", example=tuple(inputs))
    outputs, expected = (
        c_programs.run(folder, inputs, "-std=c99", *flags, *sanitisers),
        model(*inputs),
    )
    for y, right in zip(outputs, expected if len(outputs) > 1 else [expected], strict=True):
        assert_near(y, right[0].reshape(y.shape), 1e-4)
    return note


@pytest.fixture(scope="session")
def sanitisers(tmp_path_factory):
    return c_programs.sanitisers(tmp_path_factory.mktemp("sanitisers"))


def library(model, folder, **options):
    """A function of (x, y, frames) on arrays, with a state of its own."""
    export_c(model, folder / "model.c", **options)
    build(
        "-O2", "-march=native", "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm", cwd=folder
    )
    code = ctypes.CDLL(str(folder / "model.so"))
    state = ctypes.create_string_buffer(code.model_state_size())
    return lambda x, y, frames: code.model_process(
        state, x.ctypes, y.ctypes, ctypes.c_size_t(frames)
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [("signal", WIDEST), ("snail", PLAIN), ("classifier", VECTORS), ("layer", WIDEST)],
)
def test_a_built_in_model(name, flags, tmp_path, sanitisers):
    check(MODELS[name](), [torch.randn(1, 400, 5)], tmp_path, flags, sanitisers)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *(
            ("activations", VECTORS),
            ("arithmetic", PLAIN),
            ("channels", WIDEST),
            ("norms", VECTORS),
        ),
        *(
            ("lstm", WIDEST),
            ("gru, time first", PLAIN),
            ("groups", VECTORS),
            ("snail blocks", WIDEST),
        ),
    ],
)
def test_a_users_module(name, flags, tmp_path, sanitisers):
    check(FUSED[name](), [torch.randn(1, 400, 4)], tmp_path, flags, sanitisers)


def test_a_plant_with_feedback(tmp_path, sanitisers):
    check(plant_model(), [torch.randn(1, 400, 2)], tmp_path, VECTORS, sanitisers)


def test_knobs_and_two_outputs(tmp_path, sanitisers):
    check(Pedal(), pedal_inputs(1, 400), tmp_path, VECTORS, sanitisers)


def test_token_ids(tmp_path, sanitisers):
    model = trained(LanguageModel(11, width=8, blocks=1))
    check(model, [torch.randint(11, (1, 400))], tmp_path, VECTORS, sanitisers)


def test_a_default_policy_exports_without_a_flag(tmp_path):
    assert spirula(f"fit policy mdp --episodes 3 --steps 1 --out {tmp_path}/policy") == 0
    assert spirula(f"export {tmp_path}/policy --out {tmp_path}/policy.onnx") == 0
    assert spirula(f"export {tmp_path}/policy --out {tmp_path}/model.c") == 0
    policy = load(tmp_path / "policy")
    x = torch.randn(1, policy.actor.seq_len, policy.actor.in_channels)
    assert_near(c_programs.run(tmp_path, [x])[0], policy.actor(x)[0], 1e-4)
    assert len(policy.token_names()) == policy.actor.in_channels
    assert '"last choice[0] == 4; 0 at first"' in (tmp_path / "model.h").read_text()


def test_ten_million_samples_in_float32(tmp_path):
    model = amplifier()
    process = library(model, tmp_path)
    assert "float32 throughout" in (tmp_path / "model.h").read_text()
    assert "double" not in (tmp_path / "model.c").read_text()
    x = 0.2 + 0.3 * torch.randn(100_000).numpy()
    for _ in range(100):
        process(x, y := np.empty_like(x), len(x))
    expected = model.double()(torch.from_numpy(np.tile(x, 2)).double()[None, :, None])
    assert_near(y, expected[0, len(x) :, 0], 1e-5)


def test_silence_reaches_zero_without_a_denormal_number(tmp_path):
    process = library(RTF.from_coefficients([1], [1, -0.99], 64).float(), tmp_path)
    x = np.eye(1, 12_000, dtype=np.float32)[0]
    process(x, x, len(x))
    assert x[3000] == pytest.approx(0.99**3000, rel=1e-3)
    assert x[-1] == 0
    assert not ((x != 0) & (abs(x) < np.finfo(x.dtype).tiny)).any()


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 3), (3, 1)])
def test_in_place(inputs, outputs, tmp_path):
    model = nn.Sequential(nn.Linear(inputs, outputs), trained(RTF(outputs, 2, 32)))
    x, memory = torch.randn(1, 100, inputs), np.zeros(300, np.float32)
    memory[: x.numel()] = x.flatten()
    library(model, tmp_path)(memory, memory, 100)
    assert_near(memory[: 100 * outputs], model(x).flatten(), 1e-4)


def test_what_float32_cannot_hold_is_wider_and_said_to_be(tmp_path):
    note = check(MODELS["clustered poles"]().float(), [torch.randn(1, 400, 5)], tmp_path, WIDEST)
    assert "but for filter_0" in note
    assert "but for filter_0" in (tmp_path / "model.h").read_text()
    model = Of(
        lambda m, x: ((x.double() * m.gain + 1e6).tanh() + 1e6 + x.double() - 1e6).float(),
        gain=nn.Parameter(torch.ones(4)),
    )
    (folder := tmp_path / "wide").mkdir()
    assert "computes in double" in check(model, [torch.randn(1, 400, 4)], folder, VECTORS)


@pytest.mark.parametrize("language", ["c", "c++"])
def test_two_exports_link_and_names_stay_text(language, tmp_path):
    if language == "c++" and not shutil.which("c++"):
        pytest.skip("This machine has no C++ compiler.")
    labels = ['*/ #error "\\', "кот\n??/", "%s\x001"]
    export_c(Classifier(1, labels, width=2, blocks=1, bidirectional=False), tmp_path / "2 pets.c")
    export_c(SignalModel(1, 1, blocks=1, inputs=["u"], time_step=0.002), tmp_path / "my-rig.c")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "2 pets.h"\n#include "my-rig.h"\n'
        "static model_2_pets_state pets;\nstatic my_rig_state rig;\n"
        "int main(void) {\n"
        "    const char *labels[] = MODEL_2_PETS_OUTPUT_NAMES, *names[] = MY_RIG_INPUT_NAMES;\n"
        "    model_2_pets_reset(&pets), my_rig_reset(&rig);\n"
        '    printf("%s|%s|%s|%s|%d", labels[0], labels[1], labels[2], names[0],\n'
        "           MY_RIG_SAMPLE_RATE);\n"
        "    return 0;\n}\n"
    )
    standard = "-std=c99" if language == "c" else "-std=c++11"
    sources = "main.c", "2 pets.c", "my-rig.c"
    build("-x", language, standard, *STRICT, *sources, "-o", "main", "-lm", cwd=tmp_path)
    printed = subprocess.check_output([tmp_path / "main"]).decode()
    assert printed == f"{labels[0]}|{labels[1]}|%s|u|500"


@pytest.mark.parametrize(
    ("export", "name", "make", "reason"),
    [
        (export_c, "m.c", lambda: AttentionBlock(2, 2, 2), "without a window"),
        (export_c, "m.c", lambda: nn.Sequential(RTF(2, 2, 8), nn.Hardshrink()), "has no C form"),
        (export_c, 'a"b.c', lambda: RTF(2, 2, 8), "Cannot name C"),
        (export_c, "m.h", lambda: RTF(2, 2, 8), "must end in .c"),
        (export_lv2, "m.lv2", lambda: RTF(2, 2, 8), "must know its sample rate"),
    ],
)
def test_a_refusal_gives_the_reason_and_leaves_nothing(export, name, make, reason, tmp_path):
    with pytest.raises(SpirulaError, match=reason):
        export(make(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_the_command_replaces_nothing_unasked(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(SignalModel(1, 1, blocks=1, sample_rate=48000), "amp")
    (tmp_path / "amp.h").write_text("mine")
    assert spirula("export amp --out amp.c") != 0
    assert (tmp_path / "amp.h").read_text() == "mine"
    assert not (tmp_path / "amp.c").exists()
    assert spirula("export amp --out amp.c --overwrite") == 0
    assert "amp.c and amp.h. It is float32 throughout." in capsys.readouterr().out
    assert spirula("export amp --out amp.lv2 --sample-rate 44100") != 0
    assert spirula("export amp --out amp.lv2") == 0
    files = {"Makefile", "manifest.ttl", "lv2-plugin.c", "amp.c", "amp.h"}
    assert {path.name for path in (tmp_path / "amp.lv2").iterdir()} == files
    assert spirula("export amp --out amp.lv2") != 0

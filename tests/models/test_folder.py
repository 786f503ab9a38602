import copy
import json
from pathlib import Path

import pytest
import torch
from helpers import trained, unstable_rtf
from torch import nn

from spirula import (
    RTF,
    SNAIL,
    AttentionBlock,
    CausalConv1d,
    DenseBlock,
    Sequential,
    SignalModel,
    SpirulaError,
    TCBlock,
    load,
    save,
)
from spirula.models.blueprint import build
from spirula.models.folder import _name_of

MODELS = {
    "layer": lambda: trained(RTF(5, 3, 9, num_a=1, bidirectional=True, ceiling=9)).double(),
    "unstable": unstable_rtf,
    "blocks": lambda: Sequential(
        CausalConv1d(5, 2, 3, kernel_size=3),
        DenseBlock(2, 2, 2),
        TCBlock(4, 5, 1),
        AttentionBlock(7, 2, 4, heads=2, window=3),
    ),
    "snail": lambda: trained(SNAIL(5, 2, 9, "tc(2) attention(2, 3)", temporal="rtf", window=4)),
    "signal": lambda: trained(SignalModel(5, 2, inputs=["a"], targets=["b", "c"])),
    "stack": lambda: Sequential(
        nn.Linear(5, 4, bias=False),
        nn.Sequential(nn.LayerNorm(4), nn.GELU("tanh"), nn.Dropout(0.3), nn.RMSNorm(4)),
        Sequential(trained(RTF(4, 2, 8, constraint="montel")), nn.LeakyReLU(0.3), nn.GLU()),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_round_trip(name, tmp_path):
    model, x = MODELS[name]().eval(), torch.randn(2, 12, 5)
    save(model, tmp_path / "model")
    loaded = load(str(tmp_path / "model"))
    assert torch.equal(loaded(x), model(x))
    assert repr(loaded) == repr(model)
    assert all(weight.requires_grad for weight in loaded.parameters())


def test_nothing_is_overwritten_unasked(tmp_path):
    old, new = RTF(2, 1, 4), RTF(3, 1, 4)
    save(old, tmp_path)
    with pytest.raises(SpirulaError, match="already exists"):
        save(new, tmp_path)
    assert load(tmp_path).d_model == 2
    save(new, tmp_path, overwrite=True)
    assert load(tmp_path).d_model == 3
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("renames", [0, 1])
def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch, renames):
    old, replace, allowed = RTF(2, 1, 4), Path.replace, iter(range(renames))
    save(old, tmp_path)

    def interrupted(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(RTF(3, 1, 4), tmp_path, overwrite=True)
    assert torch.equal(load(tmp_path).direct, old.direct)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(format_version=2), "format version 2"),
        (lambda c: c.pop("model"), "damaged"),
        (lambda c: c.update(weights="other"), "damaged"),
        (lambda c: c["model"].update(type="os.system"), "edited"),
        (lambda c: c["model"]["arguments"].update(d_model=10**9), "edited"),
        (lambda c: c["model"]["arguments"].update(trunc_len=6), "edited"),
    ],
)
def test_an_edited_config_is_refused(tmp_path, edit, message):
    save(RTF(2, 1, 4), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    edit(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpirulaError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_refused(tmp_path, pattern):
    save(RTF(2, 1, 4), tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SpirulaError, match="damaged"):
        load(tmp_path)


def test_a_model_with_a_new_part_is_saved_as_external(tmp_path):
    model, x = SNAIL(2, 2, 4, "tc(2)"), torch.randn(1, 9, 2)
    model.network[1] = nn.Linear(6, 9)
    save(model, tmp_path)
    with pytest.raises(SpirulaError, match="your own SNAIL"):
        load(tmp_path)
    assert torch.equal(load(tmp_path, external=model)(x), model(x))


def test_tied_weights_of_an_external_model_stay_tied(tmp_path):
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    model.b.weight = model.a.weight
    save(copy.deepcopy(model).double(), tmp_path)
    loaded = load(tmp_path, external=model)
    assert loaded.b.weight is loaded.a.weight
    assert (loaded.a.weight.dtype, model.a.weight.dtype) == (torch.float64, torch.float32)


@pytest.mark.parametrize(
    "blueprint", [{"type": "os.system"}, {"type": "torch.Linear", "arguments": {"device": "cpu"}}]
)
def test_only_listed_classes_and_arguments_are_built(blueprint):
    with pytest.raises(SpirulaError, match=r"no module type|takes no device"):
        build(blueprint)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RTF", {"d_model": 2, "state_size": 1, "trunc_len": 10**12}),
        ("RTF", {"d_model": 10**15, "state_size": 1, "trunc_len": 4}),
        ("SignalModel", {"in_channels": 1, "out_channels": 1, "blocks": 999, "members": 999}),
        ("Classifier", {"inputs": 1, "labels": "ab", "blocks": 10**9}),
        ("LanguageModel", {"vocabulary": 10**30}),
        ("SNAIL", {"in_channels": 1, "out_channels": 1, "seq_len": 9, "stack": "tc(1)" * 10**5}),
    ],
)
def test_absurd_sizes_are_refused_even_under_the_right_hash(kind, arguments, tmp_path):
    save(RTF(2, 1, 4), tmp_path)
    blueprint, weights = {"type": kind, "arguments": arguments}, next(tmp_path.glob("weights*"))
    weights.rename(tmp_path / (name := _name_of(blueprint, weights.read_bytes())))
    config = {"format_version": 1, "weights": name, "model": blueprint}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SpirulaError, match="cannot be loaded"):
        load(tmp_path)


def test_tied_weights_stay_tied(tmp_path):
    rtf, first, last = RTF(3, 2, 8), torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    last.weight = first.weight
    save(model := Sequential(first, rtf, rtf, last), tmp_path)
    loaded, x = load(tmp_path), torch.randn(1, 9, 3)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert loaded[0].weight is loaded[3].weight
    assert torch.equal(loaded(x), model(x))

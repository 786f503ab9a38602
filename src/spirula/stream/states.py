"""A stream's state on disk: the arrays that its graph declares, in a safetensors file."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
import torch
from torch import Tensor, nn

from spirula.compiler.graph import Attention, Graph, State
from spirula.compiler.tracing import Trace
from spirula.errors import SpirulaError
from spirula.files import atomic_path, system_errors
from spirula.models import SignalModel
from spirula.models.folder import Location
from spirula.stream import states_v1

FORMAT_VERSION = 2


class Identity:
    """A model's weights, whose hash ties a saved state to that model. It is hashed lazily."""

    def __init__(self, model: nn.Module, description: str) -> None:
        values = model.state_dict().values()
        self.weights = [x.to("cpu", copy=True) for x in values if isinstance(x, Tensor)]
        self.description = description
        self.upgrade = model.upgrade if isinstance(model, SignalModel) else None

    def digest(self, prefix: str = "") -> str:
        digest = hashlib.sha256(prefix.encode())
        for value in self.weights:
            digest.update(
                value.to(torch.complex128 if value.is_complex() else torch.float64)
                .numpy()
                .tobytes()
            )
        return digest.hexdigest()


def save(
    path: Location, state: State, batch_size: int, identity: Identity, overwrite: bool
) -> None:
    arrays = {name: np.ascontiguousarray(values) for name, values in state.items()}
    facts = {
        "format_version": str(FORMAT_VERSION),
        "rows": str(batch_size),
        "weights": identity.digest(),
    }
    with atomic_path(Path(path), overwrite) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, facts))


def load(path: Location, trace: Trace, identity: Identity, on_cpu: bool) -> tuple[State, int]:
    """The state and its batch size."""
    try:
        with system_errors("read", path), safetensors.safe_open(path, "np") as file:
            facts, names = file.metadata() or {}, file.keys()
            state = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise SpirulaError(f"{path} is damaged: {error}") from error
    if (version := facts.get("format_version", "1")) not in ("1", str(FORMAT_VERSION)):
        raise SpirulaError(f"{path} has format version {version}. Upgrade Spirula.")
    try:
        if version == "1" and facts["model"] == identity.digest(identity.description):
            state, rows = states_v1.migrate(state, trace, on_cpu)
        elif version == "1" and (upgrade := identity.upgrade):
            if not upgrade.applies(facts["model"], identity.weights):
                raise ValueError
            state, rows = states_v1.migrate(state, trace, on_cpu)
            state = {
                name: state[name] - shift for name, shift in zip(state, upgrade.shifts, strict=True)
            }
        elif facts["weights"] == identity.digest():
            rows = int(facts["rows"])
        else:
            raise ValueError
        _check(state, trace.graph, rows)
    except (IndexError, KeyError, StopIteration, ValueError):
        raise SpirulaError(f"{path} is not a state of this model.") from None
    return state, rows


def _check(state: State, graph: Graph, rows: int) -> None:
    """The compiled loops check no bounds, so every size and count must be right."""
    if rows < 1 or state.keys() != graph.layout.keys():
        raise ValueError
    for name, (shape, _) in graph.layout.items():
        sizes = zip(state[name].shape, (rows, *shape), strict=True)
        if any(wanted is not None and size != wanted for size, wanted in sizes):
            raise ValueError
    for node in graph.names:
        if isinstance(node, Attention):
            own = graph.part_of(state, node)
            if not ((own["count"] >= 0) & (own["count"] <= own["history"].shape[1])).all():
                raise ValueError

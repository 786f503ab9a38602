"""The step of the SOAP optimiser. `reference/soap.py` defines it."""

from collections.abc import Sequence

from torch import Tensor

from spirula.ops.cpu import soap as kernels
from spirula.ops.dispatch import is_on_cpu
from spirula.ops.reference import soap as reference
from spirula.ops.reference.soap import SoapBatch


class SoapStep:
    """Moves weights and their state in place. Small ops cost by the call, so it takes them all.

    It remembers which states suit the kernel, so that it need not check them at every step.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[list[Tensor], list[int] | None]] = {}

    def __call__(self, batches: Sequence[SoapBatch]) -> None:
        if batches and is_on_cpu(*(batch.gradients[0] for batch in batches)):
            known, self._known, described = self._known, {}, []
            for batch in batches:
                key = tuple(map(id, batch.state.values()))  # the entry keeps them alive
                entry = known.get(key) or ([*batch.state.values()], kernels.describe(batch))
                self._known[key] = entry
                described.append((batch, entry[1]))
            batches = kernels.step(described)
        for batch in batches:
            reference.soap_step(batch)

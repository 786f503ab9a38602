"""The step of the SOAP optimiser. `reference/soap.py` defines it."""

from collections.abc import Iterable

from spirula.ops.cpu import soap as kernels
from spirula.ops.dispatch import Route, choose
from spirula.ops.reference import soap as reference
from spirula.ops.reference.soap import SoapBatch


def soap_step(batches: Iterable[SoapBatch]) -> None:
    """Move the weights and their state, in place. Small ops cost by the call, so pass them all."""
    small = []
    for batch in batches:
        tensors = batch.weights[0], batch.gradients[0], batch.state["mean"]
        if choose("soap_step", tensors) is Route.NUMBA and kernels.suits(batch):
            small.append(batch)
        else:
            reference.soap_step(batch)
    if small:
        kernels.step(small)

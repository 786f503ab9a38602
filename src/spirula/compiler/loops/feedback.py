"""The loop of a filter with a nonlinear feedback."""

from spirula.compiler.graph import Array, Feedback, State
from spirula.compiler.loops.machine import Routine, View
from spirula.ops.codegen import FLOAT64, Kernel, integer, kernel, pointer
from spirula.ops.cpu.feedback import advance


class FeedbackRoutine(Routine[Feedback]):
    def kernel(self) -> Kernel:
        return _feedback(self.x, self.y, self.node.a.shape[1])

    def weights(self, node: Feedback) -> dict[str, Array]:
        return {"a": node.a.copy(), "c": node.c.copy(), "curve": node.curve.copy()}

    def pack(self, state: State) -> State:
        return {"echo": state["echo"].copy()}

    def unpack(self, own: State) -> State:
        return self.pack(own)


@kernel
def _feedback(source: View, target: View, order: int) -> None:
    """A filter in a loop with a curve, such as a spring's or friction's."""
    x, y = pointer(source.type, "x"), pointer(target.type, "y")
    a, c, curve, echo = (pointer(FLOAT64, name) for name in ("a", "c", "curve", "echo"))
    advance(
        lambda t, j: x[t * source.pitch + j].to(FLOAT64),
        lambda t, j, v: y.store(t * target.pitch + j, v.to(target.type)),
        *(a, c, curve, echo, integer("steps"), source.width, order),
    )

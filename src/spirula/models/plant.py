"""A transfer function, with or without a nonlinear feedback from each output to itself."""

from torch import Tensor

from spirula.errors import check_count
from spirula.layers import Composite, Layer, Through
from spirula.layers.fixed import FeedbackLoop, FixedFilter, Wide, fixed


class Plant(Composite, Wide):
    """v = B/A x + C/A f(v), from x (batch, time, inputs) to v (batch, time, outputs).

    Args:
        order: of the filters.
        has_loop: whether there is a term in f, the curve of a spring or of friction.

    Attributes:
        response: B/A, with a channel for each input and, within that, each output.
        loop: C/A and f, for each output. Without it the plant is linear.
        level: the outputs at rest, where x and v are zero. It is for the caller to add.
        error: the spread of what the plant left unexplained. A network adds to v in these units.
    """

    in_channels: int
    out_channels: int

    def __init__(
        self, in_channels: int, out_channels: int, order: int, has_loop: bool = False
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.order, self.has_loop = order, has_loop
        self.response = FixedFilter(in_channels * out_channels, order)
        self.loop = FeedbackLoop(out_channels, order) if has_loop else None
        self.level, self.error = fixed(out_channels), fixed(out_channels)

    def parts(self) -> list[Layer]:
        return [self.response, self.loop] if self.loop else [self.response]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        paths = through(self.response, x.repeat_interleave(self.out_channels, dim=2))
        first, *others = paths.split(self.out_channels, dim=2)  # type: ignore[no-untyped-call]
        v: Tensor = sum(others, first)
        return through(self.loop, v) if self.loop else v

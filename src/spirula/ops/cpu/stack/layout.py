"""How a fused stack lays out its values: (time, channels), with the channels in whole vectors."""

from typing import NamedTuple

from spirula.ops.codegen import Index, Type


class Layout(NamedTuple):
    """Lanes past `width` hold nothing of use, and never reach the others."""

    dtype: Type
    width: int

    @property
    def lanes(self) -> int:
        return min(self.dtype.vector().lanes, max(2, 1 << (self.width - 1).bit_length()))

    @property
    def pitch(self) -> int:
        return -(-self.width // self.lanes) * self.lanes

    def real(self, column: Index) -> "Index | None":
        """The mask for a vector at this column of a row that has no spare lanes."""
        return None if self.width == self.pitch else self.width - column

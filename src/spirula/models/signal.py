"""A model of a dynamic system: measured inputs in, measured outputs out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spirula.errors import check_count
from spirula.layers import RTF, Composite, Layer, Sequential, Through
from spirula.models.block import MOST_BLOCKS, Activation, Block
from spirula.models.inputs import Scaling


class SignalModel(Composite):
    """Residual RTF blocks between two linear maps, in the data's own units.

    It averages `members` such networks. At rest, it has seen inputs at their training mean.
    `inputs` and `targets` name the columns; `sample_rate` is set for a model of audio.
    """

    in_channels: int
    out_channels: int
    shares: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        width: int = 16,
        blocks: int = 6,
        state_size: int = 16,
        trunc_len: int = 512,
        ceiling: float = 6.0,
        activation: Activation = "glu",
        members: int = 1,
        inputs: Sequence[str] = (),
        targets: Sequence[str] = (),
        sample_rate: int | None = None,
    ) -> None:
        super().__init__()
        self.inputs, self.targets, self.sample_rate = list(inputs), list(targets), sample_rate
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.width, self.blocks = (
            check_count("width", width),
            check_count("blocks", blocks, most=MOST_BLOCKS),
        )
        self.state_size, self.trunc_len, self.ceiling = state_size, trunc_len, ceiling
        self.activation = activation
        self.input_scaling = Scaling(self.in_channels)
        self.target_scaling = Scaling(self.out_channels)
        self.members = check_count("members", members, most=MOST_BLOCKS // blocks)
        self.networks = nn.ModuleList(self._make_network() for _ in range(members))
        self.register_buffer("shares", torch.full((members,), 1 / members))

    def _make_network(self) -> Sequential:
        sizes = self.width, self.state_size, self.trunc_len
        return Sequential(
            nn.Linear(self.in_channels, self.width),
            *(
                Block(RTF(*sizes, ceiling=self.ceiling), gelu=False, activation=self.activation)
                for _ in range(self.blocks)
            ),
            nn.Linear(self.width, self.out_channels),
        )

    def parts(self) -> list[Layer]:
        return [network for network in self.networks if isinstance(network, Layer)]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        scaled = self.input_scaling(x).to(self.shares.dtype)
        first, *others = (
            through(part, scaled) * self.shares[i] for i, part in enumerate(self.parts())
        )
        return self.target_scaling.undo(sum(others, first)).to(x.dtype)

"""A model of a dynamic system: measured inputs in, measured outputs out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF, CausalConv1d, Composite, Layer, Sequential, Through
from spirula.layers.fixed import FixedFilter
from spirula.models import signal_upgrade
from spirula.models.block import MOST_BLOCKS, Activation, Block
from spirula.models.inputs import Scaling
from spirula.models.plant import Plant


class SignalModel(Composite):
    """A model of a dynamic system, in the data's own units. `spirula.tasks.fit_signal` trains one.

    It maps (batch, time, in_channels) to (batch, time, out_channels). Its network is a stack of
    residual RTF blocks between two linear layers. It starts in equilibrium: while the inputs stay
    at `input_scaling.mean`, no output moves.

    Args:
        in_channels: The number of inputs.
        out_channels: The number of outputs.
        width: The number of channels in each block.
        blocks: The number of residual blocks.
        state_size: The order of the filters.
        trunc_len: The filters' `trunc_len`, as in `RTF`.
        ceiling: The limit on the filters' sharpness, as in `RTF`.
        activation: "glu" or "tanh", as in `Block`.
        members: The number of networks that are averaged. With 0, the model is only its plant.
        plant: A fitted transfer function, whose outputs the networks read and then correct.
        dead_time: For each input, the number of samples by which it is delayed at the start.
        integrators: The indices of the outputs that pass through a running sum at the end.
        baseline: The best linear model of the same data. Only evaluation runs it, for comparison.
        inputs: The names of the input columns.
        targets: The names of the output columns.
        time: The name of the time column.
        sample_rate: The sample rate in hertz, for a model of audio.
        time_step: The seconds between samples, if the data gave them.
        delay: The number of samples by which the targets were moved to line up with the inputs.
        missing: The values that marked gaps in the data, for each input and then each target.

    Example:
        >>> import torch
        >>> from spirula import SignalModel
        >>> SignalModel(2, 1, blocks=2, state_size=4)(torch.randn(3, 500, 2)).shape
        torch.Size([3, 500, 1])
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
        plant: Plant | None = None,
        dead_time: Sequence[int] = (),
        integrators: Sequence[int] = (),
        baseline: "SignalModel | None" = None,
        inputs: Sequence[str] = (),
        targets: Sequence[str] = (),
        time: str | None = None,
        sample_rate: int | None = None,
        time_step: float | None = None,
        delay: int = 0,
        missing: Sequence[Sequence[float | str]] = (),
    ) -> None:
        super().__init__()
        self.inputs, self.targets, self.time = list(inputs), list(targets), time
        self.sample_rate, self.time_step = sample_rate, time_step
        self.delay, self.missing = delay, [list(markers) for markers in missing]
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.width = check_count("width", width)
        self.blocks = check_count("blocks", blocks, most=MOST_BLOCKS)
        self.state_size, self.trunc_len, self.ceiling = state_size, trunc_len, ceiling
        self.activation = activation
        self.members = check_count(
            "members", members, 0 if plant else 1, most=MOST_BLOCKS // blocks
        )
        self.dead_time, self.integrators = list(dead_time), list(integrators)
        if len(self.dead_time) not in (0, in_channels):
            raise SpirulaError(f"dead_time needs a number for each of the {in_channels} inputs.")
        self.input_scaling = Scaling(self.in_channels)
        self.target_scaling = Scaling(self.out_channels)
        features = self.in_channels + (self.out_channels if plant else 0)
        self.networks = nn.ModuleList(self._make_network(features) for _ in range(members))
        self.plant, self.baseline = plant, baseline
        self.register_buffer("shares", torch.full((members,), 1 / max(1, members)))
        self.delays = nn.ModuleDict(
            {str(place): _delay(rows) for place, rows in enumerate(self.dead_time) if rows}
        )
        self.integrator = self._make_integrator() if self.integrators else None
        self.upgrade: signal_upgrade.Upgrade | None = None

    def _make_network(self, features: int) -> Sequential:
        """No bias reaches a filter, so that zero is each filter's resting state."""
        sizes = self.width, self.state_size, self.trunc_len
        filters = (RTF(*sizes, ceiling=self.ceiling) for _ in range(self.blocks))
        return Sequential(
            nn.Linear(features, self.width, bias=False),
            *(Block(rtf, gelu=False, activation=self.activation, rests=True) for rtf in filters),
            nn.Linear(self.width, self.out_channels),
        )

    def _make_integrator(self) -> FixedFilter:
        sums = FixedFilter(self.out_channels, 1)
        sums.b[:, 0].fill_(1)
        for place in self.integrators:
            sums.a[place].fill_(-1)
        return sums

    @property
    def integrates(self) -> bool:
        """Whether some outputs are only known up to the value that they started from."""
        return bool(self.integrators)

    @property
    def is_linear(self) -> bool:
        """Whether the model is only a linear transfer function, with no network."""
        return self.plant is not None and self.plant.is_linear and not self.members

    @property
    def target_mean(self) -> Tensor:
        """The mean of the training targets, of shape (out_channels,). For audio, it is zero."""
        return self.target_scaling.mean

    def parts(self) -> list[Layer]:
        listed = *self.delays.values(), self.plant, *self.networks, self.integrator
        return [part for part in listed if isinstance(part, Layer)]

    def features(self, x: Tensor, through: Through = lambda part, x: part(x)) -> Tensor:
        """Return the networks' input: the scaled, delayed inputs and any plant's outputs.

        :meta private:
        """
        x = self.input_scaling(x)
        if self.delays:
            columns = list(x.split(1, dim=2))
            for place, delay in self.delays.items():
                assert isinstance(delay, Layer)
                columns[int(place)] = through(delay, columns[int(place)])
            x = torch.cat(columns, dim=2)
        return torch.cat([x, through(self.plant, x)], dim=2) if self.plant else x

    def flow(self, x: Tensor, through: Through) -> Tensor:
        features = self.features(x, through)
        narrow = features.to(self.shares.dtype)
        terms = [
            through(network, narrow) * share
            for network, share in zip(self.networks, self.shares, strict=True)
            if isinstance(network, Layer)
        ]
        if self.plant:
            terms = [
                self.plant.level + features[:, :, self.in_channels :],
                *(t * self.plant.error for t in terms),
            ]
        y = sum(terms[1:], terms[0])
        if self.integrator:
            y = through(self.integrator, y)
        return self.target_scaling.undo(y).to(x.dtype)

    def _check_stepwise(self, purpose: str) -> None:
        """The baseline is the one layer that `flow` does not go through, and it never calls it."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        is_released = f"{prefix}networks.0.0.bias" in state_dict
        self.upgrade = signal_upgrade.convert(self, state_dict, prefix) if is_released else None
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _delay(rows: int) -> CausalConv1d:
    delay = CausalConv1d(1, 1, rows).requires_grad_(False)
    delay.weight[..., 0].fill_(1)
    delay.weight[..., 1].zero_()
    delay.bias.zero_()
    return delay

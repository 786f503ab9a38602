"""The options of `fit policy`, which are also its flags."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from tyro.conf import Positional, arg

from spirula.errors import (
    check_between,
    check_choice,
    check_count,
    check_number,
)
from spirula.training.options import Optimizer, Settings, Training

_KNOWN_TASK = {"passes": 1, "discount": 1.0, "learning_rate": 0.004}
PRESETS: dict[str | None, Settings] = {
    "bandit": {
        **{"stack": "tc(32) mlp(64)", "critic_stack": "linear(16) tc(8) mlp(16)", **_KNOWN_TASK},
        **{"state_size": 1, "gae_lambda": 0.5, "entropy": 0.05},
    },
    "mdp": {
        **{"stack": "attention(16, 16) mlp(48)", "critic_stack": "linear(16) tc(8)", **_KNOWN_TASK},
        **{"state_size": 2, "gae_lambda": 0.85, "entropy": 0.03},
    },
    None: {
        **{"stack": "linear(32) tc(32) tc(32) attention(32, 32)", "state_size": 2, "passes": 4},
        **{"discount": 0.99, "gae_lambda": 0.95, "entropy": 0.01, "learning_rate": 0.002},
    },
}


@dataclass
class FitPolicy(Training):
    """Learn to act, and to adapt to a new task within a trial.

    By default a run takes 1,000 steps of about 12,800 environment steps on bandit and mdp: 13
    million in all. On Gymnasium it takes 200 steps of 16 to 512 trials: about 800,000 in all, fewer
    if trials end early, and more if they last over 256 steps. The progress line counts them.
    """

    environment: Annotated[Positional[Any], arg(constructor=str)]
    """bandit, mdp, a Gymnasium id, or module:id. From Python, also an environment or its maker."""
    pulls: int | None = None
    """bandit: steps in a trial. By default 100."""
    arms: int | None = None
    """bandit: by default 5."""
    episodes: int | None = None
    """Episodes of one task in a trial. By default 10 for mdp, and 1 for Gymnasium."""
    horizon: int | None = None
    """Gymnasium: the most steps in a trial. By default its time limit, or 1,000 an episode."""
    stack: str | None = None
    """The actor's blocks, such as "linear(32) tc(32) tc(32) attention(32, 32)"."""
    critic_stack: str | None = None
    """The critic's. On Gymnasium, the default is the actor's at half the sizes."""
    temporal: Literal["tc", "rtf"] = "rtf"
    """What the stacks' tc() blocks are made of."""
    state_size: int | None = None
    """The order of their RTF filters."""
    window: int | None = None
    """How many steps attention sees. By default, the whole trial."""
    blind_critic: bool = False
    """bandit and mdp: do not show the critic the hidden task. The actor never sees it."""
    trials: int | None = None
    """Trials played in each step of training, shared among all processes."""
    passes: int | None = None
    """Times that each trial is learned from."""
    minibatches: int = 4
    """Updates in a pass."""
    optimizer: Optimizer = "soap"
    """soap needs far fewer trials."""
    learning_rate: float | None = None
    """The highest rate, reached after the warm-up."""
    discount: float | None = None
    """By default 1 for bandit and mdp, and 0.99 for Gymnasium."""
    gae_lambda: float | None = None
    """Lower trusts the critic more, and the rewards that followed less."""
    clip: float = 0.2
    """How far PPO lets an action's probability move, relatively."""
    entropy: float | None = None
    """The bonus for staying undecided. It falls to zero over the run."""

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.environment if self.environment in PRESETS else None)

    def check(self) -> None:
        super().check()
        check_count("passes", self.passes)
        check_count("minibatches", self.minibatches, most=self.trials or 16)
        check_count("trials", 2 if self.trials is None else self.trials, 2)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        for name in ("learning_rate", "clip"):
            check_number(name, getattr(self, name), 0)
        for name in ("discount", "gae_lambda", "entropy"):
            check_between(name, getattr(self, name), 0, 1)

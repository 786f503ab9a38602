"""The options of `fit policy`, which are also its flags. `recipe.py` has their defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from tyro.conf import Positional, arg

from spirula.errors import check_between, check_choice, check_count, check_number
from spirula.training.options import Optimizer, Training


@dataclass
class FitPolicy(Training):
    """Train an agent with memory by proximal policy optimisation (PPO).

    A default run takes about 1.6 million environment steps on Gymnasium, and 13 million on bandit
    and mdp.
    """

    everyday = ("episodes", "horizon", "pulls", "arms")

    environment: Annotated[Positional[Any], arg(constructor=str)]
    """The environment: bandit, mdp, a Gymnasium id, or module:name for one of your own. In Python,
    it may also be an environment, or a function that returns one."""
    pulls: int | None = None
    """The number of steps in a trial of bandit. The default is 100."""
    arms: int | None = None
    """The number of arms in bandit. The default is 5."""
    episodes: int | None = None
    """The number of episodes of one task in a trial, for which the agent's memory lasts. The
    default is 10 for mdp, and 1 for Gymnasium."""
    horizon: int | None = None
    """The most steps in a trial of a Gymnasium environment. The default is its time limit or, if
    it has none, 1,000 steps an episode."""
    stack: str | None = None
    """The actor's blocks, from among tally, sum, tc, attention, linear and mlp, as in
    "linear(32) tc(32) tc(32) attention(32, 32)". The default depends on the environment."""
    critic_stack: str | None = None
    """The critic's blocks. On Gymnasium, the default is the actor's at half the width."""
    temporal: Literal["tc", "rtf"] = "rtf"
    """Whether a tc block is made of dilated convolutions (tc) or of RTF filters (rtf)."""
    state_size: int | None = None
    """The order of the RTF filters, in each tc block that gives none of its own."""
    window: int | None = None
    """The number of steps that an attention block sees. The default is the whole trial."""
    blind_critic: bool = False
    """On bandit and mdp, learn from sampled rewards alone. Otherwise the critic and the advantage
    estimates use the hidden task, which lowers their noise. The actor never sees it."""
    trials: int | None = None
    """The number of trials that each training step plays, shared among all processes. The default
    is from 16 to 512: about 4,096 environment steps on Gymnasium, and 12,800 on bandit and mdp."""
    passes: int | None = None
    """The number of PPO epochs on each batch of trials. The default is 2 on Gymnasium, else 1."""
    minibatches: int = 4
    """The number of gradient updates in each of those epochs."""
    optimizer: Optimizer = "soap"
    """The optimiser. SOAP needs far fewer trials than AdamW."""
    learning_rate: float | None = None
    """The peak learning rate. It is reached after a short warm-up, and then falls to zero."""
    discount: float | None = None
    """The discount factor, gamma. The default is 0.99 on Gymnasium, and 1 on bandit and mdp."""
    gae_lambda: float | None = None
    """The lambda of generalised advantage estimation. A lower one has less noise, and relies more
    on the critic. On Gymnasium the default is 0.9, or 0.6 if rewards are frequent and erratic."""
    clip: float = 0.2
    """PPO's clipping range for the ratio of an action's new probability to its old one."""
    entropy: float | None = None
    """The weight of the entropy bonus at the start. It falls to zero over the run."""
    entropy_floor: float | None = None
    """The share of the largest possible entropy of discrete actions below which the bonus is
    raised. It falls to zero over the run. The default is 0.6 on Gymnasium, and 0 turns it off."""

    def check(self) -> None:
        super().check()
        check_count("passes", 1 if self.passes is None else self.passes)
        check_count("minibatches", self.minibatches, most=self.trials or 16)
        check_count("trials", 2 if self.trials is None else self.trials, 2)
        check_choice("optimizer", self.optimizer, get_args(Optimizer))
        check_number("clip", self.clip, 0)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 0)
        for name in ("discount", "gae_lambda", "entropy", "entropy_floor"):
            if (value := getattr(self, name)) is not None:
                check_between(name, value, 0, 1)

"""The policy job's record, and its flags for the commands on a saved model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spirula.files import free_name
from spirula.tasks.jobs import Command, Eval, Figures, Job
from spirula.tasks.policy.options import FitPolicy


@dataclass(kw_only=True)
class EvalPolicy(Eval):
    trials: int | None = None
    """The number of trials to play. The default is 10,000, or 100 on Gymnasium."""
    episodes: int | None = None
    """The number of episodes in a trial. The default is that of training."""
    pulls: int | None = None
    """The number of steps in a trial of bandit. The default is that of training."""
    arms: int | None = None
    """The number of arms in bandit, which must be that of training."""
    horizon: int | None = None
    """The most steps in a trial of a Gymnasium environment. The default is that of training."""
    seed: int | None = None
    """The seed from which the trials are drawn. The default is 0."""
    sample: bool = False
    """Sample each action from the policy. Otherwise the agent takes the likeliest action."""
    out: Path | None = None
    """The file for a plot of the regret or, on Gymnasium, of the reward so far. The default is
    MODEL-regret.png, or the next free name."""

    def call(self, evaluate: Callable[..., Figures], model: Any) -> Figures:
        flags, usual = self.own_flags(), Path(f"{self.model.resolve().name}-regret.png")
        plot = flags.pop("out", usual if self.overwrite else free_name(usual))
        return evaluate(model, self.data, plot=plot, overwrite=self.overwrite, **flags)

    def summarise(self, figures: Figures) -> str:
        lines = [f"Mean return of {figures['trials']} trials, with its 95% interval"]
        for name, player in {"agent": figures, **figures["baselines"]}.items():
            lines.append(f"{name:<16}{player['return']:>10.4g} +- {player['interval']:.2g}")
        if len(episodes := figures["by_episode"]) > 1:
            first, last = episodes[0], episodes[-1]
            lines.append(f"The agent's first episode: {first:.4g}; its last: {last:.4g}")
        return "\n".join([*lines, f"Plot: {figures['plot']}"])


JOB = Job(
    name="policy",
    model="Policy",
    fit=Command(FitPolicy, "fit.fit_policy"),
    eval=Command(EvalPolicy, "use.evaluate_policy"),
    run="In Python, spirula.Agent runs it.",
    layer="actor",
)

"""Where agents act: the SNAIL paper's tasks, vectorised, and any Gymnasium environment."""

from spirula.environments.bandit import Bandit
from spirula.environments.base import Dice, Environment, play
from spirula.environments.gym import Gym
from spirula.environments.mdp import TabularMDP
from spirula.errors import SpirulaError

__all__ = [
    "Bandit",
    "Dice",
    "Environment",
    "Gym",
    "TabularMDP",
    "make_environment",
    "play",
    "sizes_of",
]


def sizes_of(name: str) -> tuple[str, ...]:
    """The options that size this environment."""
    return {"bandit": ("pulls", "arms"), "mdp": ("episodes",)}.get(name, ("episodes", "horizon"))


def make_environment(name: str, **sizes: int | None) -> Environment:
    given = {option: size for option, size in sizes.items() if size is not None}
    for option in sorted(given.keys() - sizes_of(name)):
        raise SpirulaError(
            f"{option} does not apply to {name}, only {' and '.join(sizes_of(name))}."
        )
    if name == "bandit":
        return Bandit(**given)
    return TabularMDP(**given) if name == "mdp" else Gym(name, **given)

"""Where agents act: the SNAIL paper's tasks, vectorised, and any Gymnasium environment."""

from spirula.environments.bandit import Bandit
from spirula.environments.base import Environment, ShardedRNG, play
from spirula.environments.gym import Gym
from spirula.environments.mdp import TabularMDP
from spirula.environments.sources import Source, name_of
from spirula.errors import SpirulaError

__all__ = [
    "Bandit",
    "Environment",
    "Gym",
    "ShardedRNG",
    "Source",
    "TabularMDP",
    "make_environment",
    "name_of",
    "play",
    "sizes_of",
]


def sizes_of(source: Source) -> tuple[str, ...]:
    """The options that size this environment."""
    built_in = {"bandit": ("pulls", "arms"), "mdp": ("episodes",)}
    return built_in.get(name_of(source), ("episodes", "horizon"))


def make_environment(source: Source, **sizes: int | None) -> Environment:
    """`source` is "bandit", "mdp", or whatever `Gym` takes. Sizes that are None are left out."""
    name = name_of(source)
    given = {option: size for option, size in sizes.items() if size is not None}
    for option in sorted(given.keys() - sizes_of(name)):
        raise SpirulaError(
            f"{option} does not apply to {name}, only {' and '.join(sizes_of(name))}."
        )
    if name == "bandit":
        return Bandit(**given)
    return TabularMDP(**given) if name == "mdp" else Gym(source, **given)

"""The ways to name or give a Gymnasium environment, each as functions that make fresh copies."""

import copy
import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from spirula.errors import SpirulaError, require

Source = Any  # an id, an environment, a vector of them, or a function that returns any of these
Maker = Callable[[], Any]

_STEPS_COMPARED = 200
_ASK_FOR_FUNCTION = "Pass a function that makes a new one each time."


def name_of(source: Source) -> str:
    """For messages and saved models. It is the same in every process, so a run can resume."""
    if isinstance(source, str):
        return source
    while isinstance(source, partial):
        source = source.func
    inner = source if isinstance(source, type) else getattr(source, "unwrapped", source)
    known = getattr(getattr(inner, "spec", None), "id", None) or getattr(source, "id", None)
    name = known if isinstance(known, str) else getattr(inner, "__name__", type(inner).__name__)
    # These would be taken for Spirula's own environments.
    return f"{name}()" if name in ("bandit", "mdp") else name


def makers_of(source: Source) -> list[Maker]:
    """One function, or one for each member of a vector environment."""
    gymnasium = require("gymnasium", "gym")
    if isinstance(source, str):
        return _from_id(source)
    if isinstance(source, gymnasium.envs.registration.EnvSpec):
        return [partial(gymnasium.make, source, disable_env_checker=True)]
    if isinstance(source, gymnasium.vector.VectorEnv):
        return _from_vector(source)
    if isinstance(source, gymnasium.Env):
        _check_copies(source)
        return [partial(_copy, source)]
    if callable(source):
        return _from_function(source)
    raise SpirulaError(
        "An environment is bandit, mdp, a Gymnasium id, a gymnasium.Env or a function that returns "
        f"one, not a {type(source).__module__}.{type(source).__name__}."
    )


def _from_function(make: Maker) -> list[Maker]:
    first = make()
    if not isinstance(first, require("gymnasium", "gym").Env):
        return makers_of(first)
    second = make()
    if second.unwrapped is first.unwrapped:  # as from `lambda: environment`
        return makers_of(first)
    unused = [first, second]
    return [lambda: unused.pop() if unused else make()]


def _from_id(name: str) -> list[Maker]:
    """`id`, `module:id` or `module:function`, where the module may be the path of a file."""
    gymnasium, (place, _, known) = require("gymnasium", "gym"), name.rpartition(":")
    path = Path(place)
    is_path = path.suffix == ".py" or path.name != place
    folder, module_name = (path.parent, path.stem) if is_path else (Path(), place)
    if module_name.startswith("."):
        raise SpirulaError(f"There is no module {place!r}. Write module:id, or path/to/file.py:id.")
    if known.startswith("popgym-") and importlib.util.find_spec("popgym"):
        importlib.import_module("popgym")

    @contextmanager
    def importing() -> Iterator[None]:
        """A console script does not look in the working folder, as `python -m` does."""
        added = [str(folder.resolve())] if place else []
        sys.path[:0] = added
        try:
            yield
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            is_absent = isinstance(error, ModuleNotFoundError)
            if is_absent and f"{module_name}.".startswith(f"{error.name}."):
                raise SpirulaError(
                    f"There is no module {module_name!r} in {added[0]}, and none is installed."
                ) from error
            raise SpirulaError(f"{name} needs a package that is not installed: {error}") from error
        except gymnasium.error.Error as error:
            raise SpirulaError(
                f"There is no environment {name!r}: {error} Name bandit, mdp or a Gymnasium id; "
                "write module:id if a module registers it."
            ) from error
        finally:
            for entry in added:
                sys.path.remove(entry)

    with importing():
        module = importlib.import_module(module_name) if place else None
    is_id = any(known in (spec.id, spec.name) for spec in gymnasium.registry.values())
    found = None if is_id else getattr(module, known, None)
    if found is not None and not callable(found):
        return makers_of(found)
    make = found or partial(gymnasium.make, known, disable_env_checker=True)
    return _from_function(lambda: importing()(make)())


def _from_vector(vector: Any) -> list[Maker]:
    """Its members are made again, as each trial needs its own seed and its own resets."""
    gymnasium = require("gymnasium", "gym")
    if vector is not vector.unwrapped:
        raise SpirulaError(
            f"Spirula steps each copy itself, so {type(vector).__name__} would be skipped. "
            "Wrap a single environment, and pass that."
        )
    if members := getattr(vector, "envs", None) or getattr(vector, "env_fns", None):
        return [maker for member in members for maker in makers_of(member)]
    if vector.spec is None or vector.spec.entry_point is None:
        raise SpirulaError(
            f"{name_of(vector)} exists only as a vector environment, and Spirula steps each copy "
            "itself. Pass a single environment."
        )
    vector_only = "num_envs", "vectorization_mode"
    options = {key: value for key, value in vector.spec.kwargs.items() if key not in vector_only}
    return [partial(gymnasium.make, vector.spec.id, disable_env_checker=True, **options)]


def _copy(environment: Any) -> Any:
    try:
        twin = _independent(environment, {})
    except Exception as error:  # each kind of handle refuses in its own way
        raise SpirulaError(
            f"{name_of(environment)} cannot be copied: {error}. {_ASK_FOR_FUNCTION}"
        ) from error
    if isinstance(environment.unwrapped, require("gymnasium", "gym").utils.EzPickle):
        # Such a copy is built afresh, and would lack whatever was set on the original since.
        for name, value in vars(environment.unwrapped).items():
            with suppress(Exception):
                memo = {id(environment.unwrapped): twin.unwrapped}
                vars(twin.unwrapped)[name] = _independent(value, memo)
    return twin


def _independent(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy. Generators that `reset` does not seed would draw alike in every copy."""
    twin = copy.deepcopy(value, memo)
    for part in memo.values():
        if isinstance(part, np.random.BitGenerator):
            part.state = type(part)().state
        elif isinstance(part, random.Random):
            part.seed()
    return twin


def _check_copies(environment: Any) -> None:
    """A wrapper's function may hold on to the original, which a copy would then read."""
    twin = _copy(environment)
    is_same = require("gymnasium.utils.env_checker", "gym").data_equivalence
    expected = _episode(environment)
    is_repeatable = is_same(_episode(environment), expected, exact=True)
    if is_repeatable and not is_same(_episode(twin), expected, exact=True):
        raise SpirulaError(
            f"A copy of {name_of(environment)} does not act as it does. {_ASK_FOR_FUNCTION}"
        )
    twin.close()


def _episode(environment: Any) -> tuple[Any, ...]:
    actions = copy.deepcopy(environment.action_space)
    actions.seed(0)
    steps = [copy.deepcopy(first_observation(environment, 0)[0])]
    for _ in range(_STEPS_COMPARED):
        observation, reward, terminated, truncated, _ = take_step(environment, actions.sample())
        steps.append((copy.deepcopy(observation), np.array(reward)))
        if terminated or truncated:
            break
    return tuple(steps)


def first_observation(environment: Any, seed: int) -> Any:
    """Reset the environment, for an observation and its info. The older interface is refused."""
    try:
        result = environment.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        result = None
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict):
        raise SpirulaError(
            f"The reset of {name_of(environment)} must take seed and options, and return "
            "(observation, info), as Gymnasium's does."
        )
    return result


def take_step(environment: Any, action: Any) -> Any:
    """The observation, the reward, whether the episode was terminated or truncated, and info."""
    if len(result := environment.step(action)) != 5:
        raise SpirulaError(
            f"The step of {name_of(environment)} must return (observation, reward, terminated, "
            "truncated, info), as Gymnasium's does."
        )
    return result

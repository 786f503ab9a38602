"""Whatever a Gymnasium user brings: its spaces, and the ways to name or give it."""

import sys
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from helpers import assert_near, printed_json, spirula
from test_policy import Toy, rng

from spirula import Agent, SpirulaError, load, save
from spirula.environments import Gym, play
from spirula.environments.base import play_randomly
from spirula.models.spaces import Spaces
from spirula.tasks import FitPolicy, evaluate_policy, fit_policy
from spirula.tasks.policy.agent import Actor
from spirula.tasks.policy.fit import PolicyTask
from spirula.tasks.policy.rollouts import roll_out

Box, Discrete, LARGEST = spaces.Box, spaces.Discrete, np.finfo(np.float32).max
QUICK = {"stack": "linear(8)", "trials": 8, "steps": 1, "quiet": True, "optimizer": "adamw"}


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def task_for(source, tmp_path):
    task = PolicyTask(Gym(source, horizon=4), FitPolicy("toy", out=tmp_path, **QUICK))
    task.model.actor.network[-1].weight.data.normal_(std=3)
    return task


class Echo(gymnasium.Env):
    """It shows an action, and pays for the share of it that is repeated."""

    def __init__(self, acted=None, pay=1.0):
        self.observation_space = self.action_space = acted or Discrete(2)
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        given, shown = (spaces.flatten(self.action_space, part) for part in (action, self.shown))
        self.shown = self.observation_space.sample()
        return self.shown, self.pay * (given == shown).mean(), False, False, {}


def short(**options):
    return wrappers.TimeLimit(Echo(**options), 3)


ACTIONS = {
    "several choices": spaces.MultiDiscrete([2, 3]),
    "a grid of choices": spaces.MultiDiscrete([[2, 1], [4, 3]], np.int8, start=[[-1, 5], [0, 2]]),
    "buttons": spaces.MultiBinary([2, 3]),
    "narrow doubles": Box(-0.1, 0.1, (3,), np.float64),
    "halves": Box(-0.1, 0.3, (2,), np.float16),
    "one number": Box(1, 2, ()),
    "whole numbers": Box(-2, 200, (2,), np.int16),
    "flags": Box(0, 1, (2,), bool),
    "parts": spaces.Dict(
        gear=Discrete(3, start=1),
        pedals=Box(0, 0.1, (2,), np.float64),
        more=spaces.Tuple([spaces.MultiBinary(2), Box(5, np.inf, (1,))]),
    ),
}


@pytest.mark.parametrize("name", ACTIONS)
@pytest.mark.filterwarnings("ignore:.*Casting input")
def test_actions_are_in_their_space_and_keep_their_likelihood(name, tmp_path):
    task = task_for(partial(Toy, Box(0, 1, (2,)), ACTIONS[name]), tmp_path)  # Toy checks each
    policy = task.model
    rollout = roll_out(Actor(policy, 8), task.environment, rng(8), rng(8, 1), False)
    logs = policy.likelihood(policy.actor(rollout.tokens[:, :-1]), rollout.actions)[0]
    assert_near(logs, rollout.log_probabilities, 1e-4)
    save(policy, tmp_path)
    agent, seen = Agent(tmp_path, sample=True, seed=0), set()
    for observation in np.random.default_rng(0).random((20, 2)):
        action = agent.act(observation)
        assert ACTIONS[name].contains(action)
        agent.observe(1.0)
        seen.add(repr(action))
    assert len(seen) > 1


def test_it_learns_several_choices_at_once(tmp_path):
    acted = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary(2)])
    make, settings = partial(short, acted=acted), {"steps": 25, "trials": 32, "learning_rate": 0.02}
    policy = fit_policy(FitPolicy(make, out=tmp_path, discount=0, **QUICK | settings))
    result = evaluate_policy(policy, make, trials=50)
    assert result["return"] > 2.9
    assert result["baselines"]["random"]["return"] < 2


@pytest.mark.parametrize(
    ("box", "ends"),
    [
        (Box(-LARGEST, LARGEST, (1,)), (-1, 1)),
        (Box(np.finfo(float).min, np.finfo(float).max, (1,), np.float64), (-1, 1)),
        (Box(-65504, 65504, (1,), np.float16), (-1, 1)),
        (Box(-1e10, 1e10, (1,)), (-1, 1)),
        (Box(-np.inf, np.inf, (1,), np.int32), (-1, 1)),
        (Box(0, LARGEST, (1,)), (0, 2)),
        (Box(-np.inf, -5, (1,)), (-7, -5)),
        (Box(2e9, 6e9, (1,), np.float64), (2e9, 6e9)),
    ],
)
def test_a_huge_bound_is_no_bound(box, ends):
    described = Gym(partial(Toy, Discrete(2), box)).spaces
    assert np.ravel(described.for_environment(np.array([[-1.0], [1.0]]))).tolist() == list(ends)


@pytest.mark.parametrize(
    ("box", "order"),
    [
        (pixels(9, 12, 3), (2, 0, 1)),
        (pixels(3, 9, 12), (0, 1, 2)),
        (pixels(16, 20), (0, 1)),
        (pixels(4, 9, 12, 3), (0, 3, 1, 2)),
        (pixels(4, 3, 9, 12), (0, 1, 2, 3)),
        (pixels(16, 20, 12), (2, 0, 1)),
        (Box(0, 1, (3, 16, 20)), (0, 1, 2)),
        (Box(0, 65535, (16, 20, 1), np.uint16), (2, 0, 1)),
    ],
)
@pytest.mark.parametrize("has_parts", [False, True])
def test_the_embedding_sees_the_picture(box, order, has_parts, tmp_path):
    seen = spaces.Dict(a=Discrete(3), eye=box, speed=Box(0, 1, (2,))) if has_parts else box
    save(task_for(partial(Toy, seen, Discrete(2)), tmp_path).model, tmp_path)
    agent, given = Agent(tmp_path, observation_space=seen), []
    agent.policy.embedding.register_forward_pre_hook(lambda _, inputs: given.extend(inputs))
    agent.act(observation := seen.sample())
    picture = (observation["eye"] if has_parts else observation).transpose(order) / box.high.max()
    assert_near(given[0][0], picture.reshape(-1, *picture.shape[-2:]), 1e-6)


@pytest.mark.parametrize(
    "box", [pixels(128), pixels(4, 128), pixels(3, 3), Box(-50, 50, (30, 20)), Box(0, 1, (4, 5, 6))]
)
def test_a_table_of_readings_is_no_picture(box):
    assert Gym(partial(Toy, box, Discrete(2))).spaces.kind == "vector"


def test_a_picture_with_its_axes_in_another_order_is_refused(tmp_path):
    agent = Agent(task_for(partial(Toy, pixels(9, 12, 3), Discrete(2)), tmp_path).model)
    with pytest.raises(SpirulaError, match=r"\(9, 12, 3\), not \(3, 9, 12\)"):
        agent.act(np.zeros((3, 9, 12)))


@pytest.mark.parametrize("written", ["config.json", "checkpoint.safetensors"])
def test_a_policy_that_took_a_picture_for_a_vector_still_does(written, tmp_path, monkeypatch):
    """Version 0.2.0 saved such policies. They also scaled actions to the largest bounds."""
    make = partial(Toy, pixels(3, 6, 6), Box(-1e10, 1e10, (1,)))
    before = Spaces("vector", (3, 6, 6), 1, low=[-1e10], high=[1e10], action_shape=[1])
    options = partial(FitPolicy, make, out=tmp_path, horizon=3, **QUICK | {"steps": 3})
    validate = PolicyTask.validate

    def stop_once_written(task):
        if (tmp_path / written).exists():
            raise KeyboardInterrupt
        return validate(task)

    with monkeypatch.context() as patch:
        patch.setattr("spirula.environments.gym.describe", lambda *_: before)
        patch.setattr(PolicyTask, "validate", stop_once_written)
        with pytest.raises(KeyboardInterrupt):
            fit_policy(options())
    assert fit_policy(options(resume=True)).embedding is None
    taken = []

    def recording():
        return wrappers.TransformAction(make(), lambda action: taken.append(action) or action, None)

    evaluate_policy(tmp_path, recording, trials=2)
    assert (abs(taken[-1]) > 1e3) == (written == "config.json")  # the other had not trained


gymnasium.register("Echo-v0", Echo, max_episode_steps=3)
SOURCES = {
    "object": short,
    "made": lambda: gymnasium.make("Echo-v0"),
    "function": lambda: short,
    "the same object each time": lambda: partial(lambda made: made, short()),
    "spec": lambda: gymnasium.spec("Echo-v0"),
    "vector": lambda: gymnasium.make_vec("Echo-v0", 2),
    "function of a vector": lambda: partial(gymnasium.vector.SyncVectorEnv, [short]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_an_environment_from_python_is_as_good_as_its_id(name, tmp_path):
    results = []
    for index, source in enumerate([SOURCES[name](), "Echo-v0"]):
        policy = fit_policy(FitPolicy(source, out=tmp_path / str(index), **QUICK))
        results.append(evaluate_policy(policy, source, trials=20, sample=True))
    assert results[0] == results[1]
    assert "0x" not in load(tmp_path / "0").environment  # or a run could not resume


def random_returns(source, rows=16):
    world = Gym(source, horizon=6)
    return play(world, rng(rows), lambda: play_randomly(world, rng(rows, 1))).rewards.sum(1)


def test_every_member_of_a_vector_environment_is_played():
    members = [partial(short, pay=pay) for pay in (1, -1)]
    assert {1, -1} <= set(np.sign(random_returns(gymnasium.vector.SyncVectorEnv(members))))


def test_a_vector_environment_of_its_own_kind_keeps_its_options():
    vector = gymnasium.make_vec("CartPole-v1", 2, sutton_barto_reward=True, max_episode_steps=7)
    assert Gym(vector).horizon == 7
    assert (random_returns(vector) <= 0).all()


def test_copies_keep_what_was_set_on_the_original():
    class Rebuilt(Echo, gymnasium.utils.EzPickle):
        def __init__(self):
            Echo.__init__(self)
            gymnasium.utils.EzPickle.__init__(self)
            self.handle = threading.Lock()

    (environment := Rebuilt()).pay = -1
    assert random_returns(environment).mean() < 0


def test_copies_draw_their_own_numbers():
    class Unseeded(Echo):
        def step(self, action):
            return 0, np.array([self.noise.normal()]), False, False, {}

    (environment := Unseeded()).noise = np.random.default_rng()
    assert len(set(random_returns(environment))) == 16


def test_an_observation_is_read_before_its_buffer_is_used_again():
    shared = np.zeros(1, np.float32)

    def into_shared(observation):
        shared[:] = observation
        return shared

    box = Box(0, 1, (1,))
    world = Gym(lambda: wrappers.TransformObservation(Toy(box, Discrete(2)), into_shared, box))
    assert len(np.unique(world.start(rng(4)))) == 4


def uncopyable():
    (environment := Echo()).handle = threading.Lock()
    return environment


def reading_the_original():
    inner = Echo()
    return wrappers.TransformReward(inner, lambda reward: reward + inner.shown)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (uncopyable, "cannot be copied"),
        (reading_the_original, "does not act as it does"),
        (lambda: wrappers.vector.ClipReward(gymnasium.make_vec("Echo-v0"), 0), "would be skipped"),
        (lambda: type("Old", (Echo,), {"reset": lambda self: 0}), "must take seed"),
        (lambda: type("Old", (Echo,), {"step": lambda *_: (0, 0, False, {})}), "truncated"),
        (lambda: 5, "not a builtins.int"),
    ],
)
def test_what_cannot_be_played_rightly_is_refused(source, message):
    with pytest.raises(SpirulaError, match=message):
        random_returns(source())


@pytest.fixture
def _modules(tmp_path, monkeypatch):
    (tmp_path / "worlds").mkdir()
    (tmp_path / "worlds" / "own_part.py").write_text("from test_environments import short")
    for path in ("own.py", "worlds/own_too.py"):
        (tmp_path / path).write_text(
            "import gymnasium\nfrom test_environments import short\nmade = short()\n"
            "gymnasium.register('lab/Own-v0', short)\n"
            "gymnasium.register('Late-v0', 'own_part:short')"
        )
    (tmp_path / "own_needy.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in [name for name in sys.modules if name.startswith(("own", "worlds"))]:
        del sys.modules[name]
    for name in ("lab/Own-v0", "Late-v0"):
        gymnasium.registry.pop(name, None)


@pytest.mark.usefixtures("_modules")
@pytest.mark.parametrize(
    "name",
    [
        *("own:lab/Own-v0", "own:short", "own:made", "./own:lab/Own-v0", "own.py:lab/Own-v0"),
        *("worlds.own_too:lab/Own-v0", "worlds/own_too.py:Late-v0"),
    ],
)
def test_a_module_in_the_working_folder(name, capsys):
    before = sys.path.copy()
    assert spirula(f"fit policy {name} --out m --steps 1 --trials 8 --stack linear(8) --quiet") == 0
    assert 0 < printed_json(capsys, f"eval m {name} --trials 8")["return"] <= 3
    assert sys.path == before


@pytest.mark.usefixtures("_modules")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.inner:Own-v0", "no module 'absent.inner'"),
        (".own:Own-v0", "no module '.own'"),
        ("own_needy:Own-v0", "not installed: No module named 'no_such_package'"),
        ("own:Other-v0", "no environment 'own:Other-v0'"),
    ],
)
def test_a_name_that_finds_nothing_says_why(name, message):
    with pytest.raises(SpirulaError, match=message):
        Gym(name)


def test_an_embedding_of_another_precision(tmp_path):
    encoder = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 9), torch.nn.Flatten()).double()
    make = partial(Toy, pixels(3, 9, 9), Discrete(2))
    policy = fit_policy(FitPolicy(make, out=tmp_path, horizon=3, **QUICK), encoder)
    assert Agent(policy).act(np.zeros((3, 9, 9))) in (0, 1)

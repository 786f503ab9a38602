from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_near, printed_json, spirula, trained

from spirula import Agent, SpirulaError, load, save
from spirula.environments import Bandit, Gym, ShardedRNG, TabularMDP, make_environment, play
from spirula.environments.gym_spaces import describe, read, stack
from spirula.models import SNAIL
from spirula.tasks import FitPolicy, evaluate_policy, fit_policy
from spirula.tasks.policy.agent import Actor
from spirula.tasks.policy.fit import PolicyTask
from spirula.tasks.policy.recipe import Survey, default_trials, with_defaults
from spirula.tasks.policy.rollouts import advantages, roll_out

SMALL = "--stack linear(8)tc(8)mlp(8) --quiet"


class Toy(gymnasium.Env):
    """Any spaces, with a reward of 1 a step, that ends by chance."""

    def __init__(self, seen, acted, reward=1.0):
        self.observation_space, self.action_space, self.reward = seen, acted, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (
            self.observation_space.sample(),
            self.reward,
            self.np_random.random() < 0.2,
            False,
            {},
        )


TOYS = {
    "Parts": (
        spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Box(0, 9, (2,))),
        spaces.Discrete(3, start=-1),
    ),
    "Pixels": (spaces.Box(0, 255, (9, 12, 3), np.uint8), spaces.Box(2, 3, (2, 2))),
    "Words": (spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2)),
    "Typing": (spaces.Discrete(2), spaces.Text(2)),
    "Broken": (spaces.Discrete(2), spaces.Discrete(2), np.nan),
}
for name, given in TOYS.items():
    gymnasium.register(f"{name}-v0", lambda given=given: Toy(*given), max_episode_steps=6)
gymnasium.register("Absent-v0", "no_such_module:Environment")


def rng(rows, seed=0):
    return ShardedRNG(np.random.default_rng(seed), rows, slice(None))


def untrained(name, temporal="rtf", **sizes):
    stack = "linear(8) tc(4) attention(4, 4)"
    options = FitPolicy(name, out=Path(), stack=stack, temporal=temporal, trials=8, **sizes)
    task = PolicyTask(make_environment(name, **sizes), options)
    trained(task.model).actor.network[-1].weight.data.normal_()
    return task


@pytest.mark.parametrize("temporal", ["tc", "rtf"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("bandit", {}), ("mdp", {"episodes": 3}), ("Parts-v0", {"episodes": 2}), ("Pixels-v0", {})],
)
def test_an_update_recomputes_the_rollouts_log_probabilities(name, sizes, temporal):
    task = untrained(name, temporal, **sizes)
    policy, rollout = (
        task.model,
        roll_out(Actor(task.model, 8), task.environment, rng(8), rng(8, 1), task.informed),
    )
    outputs = policy.actor(policy.embed(rollout.tokens[:, :-1]))
    assert_near(policy.likelihood(outputs, rollout.actions)[0], rollout.log_probabilities, 1e-4)
    assert rollout.log_probabilities.std() > 0.1


def test_the_actor_never_sees_the_hidden_task():
    task = untrained("bandit")
    informed, blind = (
        roll_out(Actor(task.model, 8), Bandit(), rng(8), rng(8, 1), told) for told in (True, False)
    )
    assert torch.equal(informed.tokens, blind.tokens)


def test_a_rollout_asks_for_the_hidden_task_once_a_step():
    task, bandit = untrained("bandit"), Bandit(10)
    with mock.patch.object(bandit, "gaps", wraps=bandit.gaps) as gaps:
        roll_out(Actor(task.model, 8), bandit, rng(8), rng(8, 1), True)
    assert gaps.call_count == 11  # and once for the state after the last action


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])  # the second is elsewhere, so it gets a copy
def test_an_actor_that_is_kept_plays_as_a_new_one(device):
    task = untrained("Pixels-v0")
    kept = Actor(task.model, 8, torch.device(device))
    assert (kept.policy is task.model) == (device == "cpu")
    roll_out(kept, task.environment, rng(8, 2), rng(8, 3), False)
    for weight in task.model.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    kept.update()
    actual, expected = (
        roll_out(actor, task.environment, rng(8), rng(8, 1), False)
        for actor in (kept, Actor(task.model, 8))
    )
    assert_near(actual.actions, expected.actions, 1e-6)


def test_steps_are_those_of_gymnasiums_same_step_auto_reset():
    ours, actions = Gym("CartPole-v1", episodes=2), np.ones(3, np.int64)
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    theirs = gymnasium.make_vec("CartPole-v1", 3, "sync", mode)
    first, is_first = ours.start(rng(3)), np.ones(3, bool)
    assert (first == theirs.reset(seed=ours._seeds)[0]).all()
    while is_first.any():
        outcome, (seen, reward, terminated, truncated, _) = ours.step(actions), theirs.step(actions)
        assert (outcome.ended == terminated | truncated)[is_first].all()
        assert (outcome.reward == reward)[is_first].all()
        # The next episode starts at once, and on the same task.
        assert (outcome.observation == np.where(outcome.ended[:, None], first, seen))[
            is_first
        ].all()
        is_first &= ~outcome.ended


def test_only_a_truncated_trial_is_bootstrapped():
    task = untrained("Parts-v0")
    rollout = roll_out(Actor(task.model, 40), task.environment, rng(40), rng(40, 1), False)
    assert rollout.cut.any() and not rollout.cut[rollout.lengths < 6].any()  # noqa: PT018
    gains = advantages(rollout, torch.full((40, 7), 10.0), 0.5, 1.0)
    for gain, length, cut in zip(gains, rollout.lengths.tolist(), rollout.cut, strict=True):
        expected = sum(0.5**t for t in range(length)) + 0.5**length * 10 * cut - 10
        assert gain[0] == pytest.approx(float(expected))
        assert not gain[length:].any()


@pytest.mark.parametrize(
    ("world", "expected", "slack"),
    [
        (Bandit(100, 5), {"random": 50.0, "thompson": 74.7, "ucb1": 78.0}, 1.0),
        # The best of five rewards averages 2.163, and planning adds a little.
        (TabularMDP(10), {"random": 100.0, "psrl": 138.0, "value_iteration": 216.3}, 6.0),
    ],
)
def test_baselines_score_as_published_or_as_theory_says(world, expected, slack):
    for name, baseline in world.baselines().items():
        played = play(world, rng(2000), lambda baseline=baseline: baseline(world, rng(2000, 1)))
        assert played.rewards.sum(1).mean() == pytest.approx(expected[name], abs=slack)


def test_it_learns_a_bandit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert spirula(f"fit policy bandit --pulls 10 --arms 3 --steps 50 --out agent {SMALL}") == 0
    result = printed_json(capsys, "eval agent bandit --trials 3000")
    assert result["return"] - result["interval"] > result["baselines"]["thompson"]["return"]
    assert spirula("eval agent bandit --trials 10 --pulls 20 --sample") == 0
    assert "thompson" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "agent-regret.png",
        "agent-regret-2.png",
    }
    assert spirula("inspect agent") == 0
    for line, message in [
        ("eval agent mdp", "other observations or actions"),
        ("eval agent bandit --out agent.png", "already exists"),
        ("run agent x --out y.csv", "spirula.Agent"),
    ]:
        assert spirula(line) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Parts-v0", "Pixels-v0", "Pendulum-v1"])
def test_an_agent_acts_as_the_batch_does(name, tmp_path):
    save(untrained(name, episodes=2).model, tmp_path)
    world, environment = Gym(name, 2, 12), gymnasium.make(name)
    played = play(world, rng(1), Actor(load(tmp_path), 1).start)
    agent = Agent(tmp_path, observation_space=environment.observation_space)
    for _ in range(2):
        observation = environment.reset(seed=world._seeds[0])[0]
        for expected, ended in zip(played.rewards[0], played.ended[0], strict=True):
            observation, reward, *_ = environment.step(agent.act(observation))
            agent.observe(reward, ended)
            assert reward == pytest.approx(expected, 1e-4)
            if ended:
                break
        agent.reset()
    with pytest.raises(SpirulaError, match="act"):
        agent.observe(0.0)
    agent.act(observation)
    with pytest.raises(SpirulaError, match="observe"):
        agent.act(observation)


def test_an_image_encoder_of_ones_own_is_trained(tmp_path):
    encoder = torch.nn.Sequential(
        torch.nn.Conv2d(3, 2, 9), torch.nn.BatchNorm2d(2), torch.nn.Flatten()
    )
    before, options = (
        encoder[0].weight.clone(),
        FitPolicy("Pixels-v0", out=tmp_path, steps=2, trials=8),
    )
    policy = fit_policy(options, encoder)
    assert not torch.equal(policy.embedding[0].weight, before)
    assert evaluate_policy(policy, "Pixels-v0", trials=4)["return"] >= 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Nowhere-v0", "Name bandit, mdp or a Gymnasium id"),
        ("Absent-v0", "not installed"),
        ("Words-v0", "TransformObservation"),
        ("Typing-v0", "TransformAction"),
        ("Broken-v0", "reward nan"),
        ("mdp --arms 3", "arms does not apply to mdp"),
        ("Pixels-v0 --stack tally(4)", "Discrete action space"),
        ("bandit --stack tally(0)", "width of tally"),
        ("bandit --entropy-floor 2", "entropy_floor must be"),
        ("bandit --arms 1", "arms must be"),
        ("bandit --pulls 1000000000", "at most 1,000,000"),
        ("bandit --trials 1000000000", "GiB"),
    ],
)
def test_bad_input(line, message, tmp_path, capsys):
    assert spirula(f"fit policy {line} --out {tmp_path}/m") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "m").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert spirula(f"fit policy CartPole-v1 --out {tmp_path}/m") == 1
    assert '"gym" extra' in capsys.readouterr().err


def test_the_progress_line_counts_environment_steps(tmp_path, capsys):
    flags = "--arms 2 --pulls 50 --trials 8 --stack linear(2) --critic-stack linear(2) --steps 3"
    assert spirula(f"fit policy bandit {flags} --out {tmp_path}/counted") == 0
    assert "environment steps 1,200" in capsys.readouterr().err


class Doors(gymnasium.Env):
    """Each step opens two of four doors, and to try a closed one is an error."""

    action_space, max_episode_length = spaces.Discrete(4), 5

    def __init__(self, place):
        self.place, self.observation_space = place, spaces.MultiBinary(4)
        if place == "observation":
            self.observation_space = spaces.Dict(action_mask=self.observation_space)
        if place == "method":
            self.action_masks = lambda: self.open

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = self.np_random.permutation(np.array([0, 0, 1, 1], np.int8))
        holder = {"action_mask": self.open}
        info = holder if self.place == "info" else {}
        return holder if self.place == "observation" else self.open, info

    def step(self, action):
        assert self.open[action]
        observation, info = self.reset()
        return observation, float(action), False, False, info


@pytest.mark.parametrize("place", ["info", "method", "observation"])
def test_masked_actions_are_never_taken(place, tmp_path):
    sizes = {"stack": "linear(8)", "steps": 2, "trials": 8, "passes": 1, "quiet": True}
    policy = fit_policy(FitPolicy(lambda: Doors(place), out=tmp_path / "doors", **sizes))
    assert evaluate_policy(policy, lambda: Doors(place), trials=8)["baselines"]["random"]
    if place == "info":
        for door in range(4):
            agent = Agent(policy, sample=True, observation_space=spaces.MultiBinary(4))
            assert agent.act(np.ones(4), np.arange(4) == door) == door
        with pytest.raises(SpirulaError, match="each of 4 options"):
            Agent(policy, observation_space=spaces.MultiBinary(4)).act(np.ones(4), [1, 0])


class Cards(Doors):
    """Only the open door with the highest number pays, and the doors are not observed."""

    def reset(self, *, seed=None, options=None):
        return np.zeros(4, np.int8), super().reset(seed=seed)[1]

    def step(self, action):
        is_right = action == self.open.nonzero()[0][-1]
        observation, _, *rest = super().step(action)
        return observation, float(is_right), *rest


def test_it_learns_under_masks():
    """Door 3 is right when it is open, but 2 and 1 must be ranked too, for when it is not."""
    sizes = {"stack": "linear(8)", "steps": 12, "trials": 32, "learning_rate": 0.03, "quiet": True}
    policy = fit_policy(lambda: Cards("info"), **sizes)
    result = evaluate_policy(policy, lambda: Cards("info"), trials=32)
    assert result["return"] == 5 > 3 > result["baselines"]["random"]["return"]


def tallying(name, stack="tally(4)", **sizes):
    task = PolicyTask(make_environment(name, **sizes), FitPolicy(name, stack=stack, trials=8))
    task.model.actor.leave.weight.data.normal_()
    return task, roll_out(Actor(task.model, 8), task.environment, rng(8), rng(8, 1), False)


@pytest.mark.parametrize("stack", ["tally(4)", "sum(2) Tally(4)"])
def test_a_tally_streams_what_it_trains_and_is_saved(stack, tmp_path):
    task, rollout = tallying("mdp", stack, episodes=3)
    save(task.model, tmp_path)
    outputs = load(tmp_path).actor(rollout.tokens[:, :-1])
    assert_near(task.model.likelihood(outputs, rollout.actions)[0], rollout.log_probabilities, 1e-4)
    assert rollout.log_probabilities.std() > 0.05


def test_a_tally_treats_all_actions_alike():
    task, rollout = tallying("bandit", pulls=12, arms=3)
    renamed = task.model.actor(rollout.tokens[..., [2, 0, 1, 5, 3, 4, 6, 7]])
    assert_near(renamed, task.model.actor(rollout.tokens)[..., [2, 0, 1]], 1e-5)


def test_a_sum_counts_and_then_keeps_its_size():
    block, x = SNAIL(1, 1, 10, "sum(1)").network[0], torch.ones(1, 50, 1)
    sums = block(x)[0, :, 1]
    assert_near(sums / sums[0], torch.arange(1.0, 51).clamp(max=10), 1e-5)


def test_a_tally_beats_thompson_sampling_within_seconds(tmp_path):
    policy = fit_policy("bandit", pulls=20, steps=40, trials=64, quiet=True, out=tmp_path / "agent")
    result = evaluate_policy(policy, "bandit", trials=1000)
    assert result["regret"] + result["regret_interval"] < result["baselines"]["thompson"]["regret"]
    assert spirula(f"inspect {tmp_path}/agent --out {tmp_path}/agent.png") == 0


@pytest.mark.parametrize(
    ("rewards", "smoothing"),
    [
        (np.random.default_rng(0).random((8, 40)) < 0.1, 0.6),
        (np.sin(np.arange(320).reshape(8, 40) / 5), 0.9),
        (np.tile(np.arange(40) == 39, (8, 1)) - 0.01, 0.9),
        (np.ones((8, 40)), 0.9),
    ],
    ids=["erratic", "smooth", "at the goal", "constant"],
)
def test_defaults_follow_from_random_play(rewards, smoothing):
    world, random = Gym("CartPole-v1"), Survey(np.zeros(0), rewards * 1.0, np.full(8, 40))
    options = with_defaults(FitPolicy("CartPole-v1", passes=7), world, random)
    assert (options.gae_lambda, options.passes) == (smoothing, 7)
    assert ("tally" in options.stack) == (smoothing == 0.6)
    assert default_trials(world, random) == 96
    assert default_trials(world, random._replace(lengths=np.arange(8) + 30)) == 16


def test_the_entropy_bonus_rises_only_below_the_floor():
    task = untrained("Parts-v0")
    rollout = roll_out(Actor(task.model, 8), task.environment, rng(8), rng(8, 1), False)
    undecided, certain = (
        rollout._replace(log_probabilities=torch.full_like(rollout.rewards, value))
        for value in (-np.log(3), -0.01)
    )
    assert task._entropy_bonus(undecided, 0) == pytest.approx(task.options.entropy)
    assert task._entropy_bonus(certain, 0) > 10 * task.options.entropy
    assert task._entropy_bonus(certain, 1) == 0


def test_multi_discrete_observations_are_flattened_as_gymnasium_does():
    space = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]], seed=0)
    known, seen = describe("toy", Toy(space, spaces.Discrete(2))), [space.sample() for _ in "abc"]
    found = stack(known, [read(known, one, space) for one in seen], space)
    assert (found == [spaces.flatten(space, one) for one in seen]).all()
    for wrong, message in ((seen[0] + 9, "outside"), (seen[0].ravel(), "shape")):
        with pytest.raises(SpirulaError, match=message):
            stack(known, [read(known, wrong, space)], space)

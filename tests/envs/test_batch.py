import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.envs.episodes import episode_seed
from deadreckon.nn.history import recent_observations

from support.rollouts import roll, same, saved
from support.tiny_envs import Drip, Unseeded, Wordy


def test_an_ending_step_keeps_its_true_observation_and_the_next_episode_begins_at_once():
    with dr.Envs("support.tiny_envs:Corridor-v0", 2) as envs:
        envs.step([6, 6])
        envs.step(torch.tensor([6, 6]))
        step = envs.step(np.array([6, 5]))
        assert step.next_observation.tolist() == [3, 2]
        assert (step.returns, step.lengths) == ([1.0, 0.1], [3, 3])
        assert envs.observation.tolist() == [0, 0]
        assert envs.timestep.first.all()


def test_a_time_limit_truncates_and_does_not_terminate():
    with dr.Envs("support.tiny_envs:Truncated-v0") as envs:
        step = envs.step([0])
    assert (step.terminated.tolist(), step.truncated.tolist()) == ([False], [True])


def test_starts_differ_by_seed_and_copy_but_not_by_the_number_of_copies():
    starts = [dr.Envs("CartPole-v1", n, seed=s).observation for n, s in [(3, 0), (2, 0), (3, 1)]]
    assert np.array_equal(starts[0][:2], starts[1])
    assert len(np.unique(np.concatenate([starts[0], starts[2]]), axis=0)) == 6


def test_training_validation_and_test_never_share_a_seed():
    splits = "train", "validation", "test"
    assert len({episode_seed(split, 0, n) for split in splits for n in range(500)}) == 1500


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize(
    ("name", "module", "steps"),
    [
        ("CartPole-v1", "gymnasium", 60),
        ("Pendulum-v1", "gymnasium", 210),
        ("FrozenLake-v1", "gymnasium", 30),
        ("LunarLander-v3", "Box2D", 150),
        ("Hopper-v5", "mujoco", 50),
        ("ALE/Breakout-v5", "ale_py", 30),
        ("support.tiny_envs:Flash-v0", "gymnasium", 5),
    ],
)
def test_environments_resume_in_the_middle_of_an_episode(name, module, steps):
    pytest.importorskip(module)
    with dr.Envs(name, seed=3) as original, dr.Envs(name, seed=3) as restored:
        roll(original, steps)
        restored.load_state_dict(saved(original))
        assert same(roll(restored, steps, seed=1), roll(original, steps, seed=1))


class Counter(Unseeded):
    """Cannot be played again, but saves itself."""

    total = 0

    def step(self, action):
        self.total += 1
        observation, _, *rest = super().step(action)
        return observation, self.total, *rest

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
def test_an_environment_with_its_own_state_resumes_by_that_with_its_time_limit():
    original, restored = (dr.Envs(lambda: gym.wrappers.TimeLimit(Counter(), 5)) for _ in "ab")
    roll(original, 8)
    restored.load_state_dict(saved(original))
    assert same(restored.observation, original.observation)
    assert [step.returns for step in roll(restored, 2)] == [[], [6 + 7 + 8 + 9 + 10]]


class Instructed(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"instruction": "open the door"}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"instruction": "close it"} if self.total == 2 else {}


def test_an_environment_with_its_own_state_resumes_with_its_latest_instruction():
    original, restored = dr.Envs(Instructed), dr.Envs(Instructed)
    roll(original, 3)
    restored.load_state_dict(saved(original))
    assert restored.timestep.instruction == original.timestep.instruction == ["close it"]


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize("steps", [0, 3, 60])
def test_a_wrapper_that_counts_its_resets_resumes_in_any_episode(steps):
    def make():
        return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))

    original, restored = dr.Envs(make), dr.Envs(make)
    roll(original, steps)
    restored.load_state_dict(saved(original))
    assert same(roll(restored, 5, seed=1), roll(original, 5, seed=1))


def test_a_leaky_environment_resumes_its_first_episode_in_a_new_instance(monkeypatch):
    monkeypatch.setattr("deadreckon.envs.families._LEAKY", (Drip.__module__,))
    made = []

    def make():
        made.append(Drip())
        return made[-1]

    envs = dr.Envs(make)
    assert len(made) == 1
    envs.load_state_dict(saved(envs))
    assert len(made) == 2


class Moody(Drip):
    def step(self, action):
        raise KeyError(action)


@pytest.mark.parametrize("changed", [Unseeded, Moody, lambda: Drip(terminates=True)])
def test_an_episode_that_does_not_repeat_is_restarted_with_a_warning(changed):
    original, restored = dr.Envs(Unseeded, 2), dr.Envs(changed, 2)
    roll(original, 3)
    with pytest.warns(dr.InexactResumeWarning, match="2 of 2 environments"):
        restored.load_state_dict(saved(original))
    assert restored.timestep.first.all()


def test_replay_does_not_join_a_restarted_episode_to_the_lost_one():
    envs, replay = dr.Envs(Unseeded), dr.Replay(20)
    for step in roll(envs, 3):
        replay.add(*step.for_replay)
    with pytest.warns(dr.InexactResumeWarning):
        envs.load_state_dict(saved(envs))
    replay.add(*envs.step([0]).for_replay)
    lost = replay.windows(np.array([0]), 10)
    assert (lost.length[0], lost.terminated[0]) == (3, False)


def test_the_frames_that_a_policy_remembers_are_those_that_replay_stacks():
    envs, replay, memory, seen = dr.Envs("CartPole-v1"), dr.Replay(200), None, []
    for number in range(80):
        seen.append(memory := recent_observations(*envs.timestep[:2], memory, 3))
        replay.add(*envs.step([number % 3 % 2]).for_replay)
    acted = replay.previous(np.array(replay.rows))
    assert (acted < 0).sum() > 2
    assert np.array_equal(replay.observations(acted[acted >= 0], 3), np.concatenate(seen))


class Narrow(Drip):
    action_space = gym.spaces.Discrete(1)


@pytest.mark.parametrize(
    ("last", "message"),
    [(Wordy, "Text.* is not supported"), (Narrow, "spaces differ")],
)
def test_environments_made_before_a_failure_are_closed(last, message):
    kinds, closed = iter([Drip, Drip, last]), []

    def make():
        env = next(kinds)()
        env.close = lambda: closed.append(env)
        return env

    with pytest.raises(dr.InputError, match=message):
        dr.Envs(make, 3)
    assert len(closed) == 3


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(2), 0, False, False, {}), r"shape \(2,\), and its space says \(1,\)"),
        ((np.full(1, np.nan), 0, False, False, {}), "observation is not finite"),
        ((np.zeros(1), np.inf, False, False, {}), "reward of inf"),
        ((np.zeros(1), 0, False, {}), "expected 5, got 4"),
        ((np.zeros(1), 0, False, False, {"action_mask": [1]}), "each of 2 actions"),
    ],
)
def test_an_environment_that_breaks_its_contract_is_told_how(result, message):
    env = Drip()
    env.step = lambda action: result
    with pytest.raises(dr.RunError, match=message):
        dr.Envs(lambda: env).step([0])


def test_misuse_is_refused():
    with pytest.raises(dr.InputError, match="Did you mean 'CartPole-v1'"):
        dr.Envs("Cartpol-v1")
    with pytest.raises(dr.InputError, match="or a function that makes one"):
        dr.Envs(gym.make("CartPole-v1"))
    with dr.Envs(Drip, 2) as envs:
        with pytest.raises(dr.InputError, match="one action for each of 2"):
            envs.step([0])
        with pytest.raises(dr.InputError, match="were 1 environments, not 2"):
            envs.load_state_dict(dr.Envs(Drip).state_dict())
    with pytest.raises(dr.InputError, match="closed"):
        envs.step([0, 0])

import copy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import deadreckon as dr
from deadreckon.envs import batched
from deadreckon.run import codec

from support import simulators
from support.equal import assert_same
from support.own_code import Walk, train
from support.simulators import Alone, Counting, Disabled, NoFinal, SameStep, Tensors

pytestmark = pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")

TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))
CONVENTIONS = [Counting, Disabled, SameStep, Tensors, NoFinal]
RESUMABLE = [*CONVENTIONS, simulators.Saving, simulators.GlobalStream, simulators.Wrapped]
RESUMABLE += [simulators.SeededWhenMade, simulators.Ageing]


def roll(envs, count, seed=0):
    rng = np.random.default_rng(seed)
    return [envs.step(rng.integers(2, size=len(envs))) for _ in range(count)]


def arrays(step):
    return dr.nested.to_numpy(step[:10])


@pytest.mark.parametrize("simulator", CONVENTIONS)
def test_every_convention_gives_the_true_transitions_and_returns(simulator):
    with dr.Envs(simulator) as envs:
        steps = roll(envs, 40)
    assert torch.is_tensor(steps[0].observation) == issubclass(simulator, Tensors)
    rows, scores, episodes = np.arange(8), np.zeros(8), 0
    for step in steps:
        seen, action, reward, following, terminated, truncated, first, *_, valid = arrays(step)
        valid = np.ones(8, bool) if valid is None else valid
        ended = seen[:, 1] + 1 == 3 + rows % 4
        assert (seen[:, 0] == rows).all()
        assert (reward == action).all()
        assert (terminated == ended & (rows % 2 == 0)).all()
        assert (truncated == ended & (rows % 2 == 1)).all()
        assert (first == (seen[:, 1] == 0))[valid].all()
        # Where the last observation is lost, the one before stands in, and never the next start.
        assert (following[:, 1] == seen[:, 1] + ~(ended & (simulator is NoFinal))).all()
        scores += reward * valid
        assert step.finished == np.flatnonzero(ended & valid).tolist()
        assert step.returns == scores[step.finished].tolist()
        assert step.lengths == (3 + rows % 4)[step.finished].tolist()
        scores[step.finished], episodes = 0, episodes + len(step.finished)
    assert episodes > 50


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_gymnasiums_own_vectors_keep_their_wrappers_masks_and_last_observations(kind, mode):
    def taxis():
        env = gym.make_vec(TAXI, 3, kind, {"autoreset_mode": mode}, max_episode_steps=5)
        return gym.wrappers.vector.TransformReward(env, lambda reward: 2 * reward)

    rules = gym.make(TAXI).unwrapped
    with dr.Envs(taxis) as envs:
        for _ in range(20):
            step = envs.step(envs.timestep.legal.argmax(1))
            for row in range(3) if step.valid is None else np.flatnonzero(step.valid):
                (_, state, reward, _), *_ = rules.P[step.observation[row]][step.action[row]]
                assert (step.next_observation[row], step.reward[row]) == (state, 2 * reward)
                assert (step.next_legal[row] == rules.action_mask(state)).all()


@pytest.mark.parametrize("simulator", RESUMABLE)
@pytest.mark.parametrize("before", [0, 4, 23, 130])
def test_it_resumes_exactly_across_calls_and_resets_of_all_rows(simulator, before, monkeypatch):
    monkeypatch.setattr(batched, "_LEAST_STEPS", 10)
    with dr.Envs(simulator, seed=3) as original, dr.Envs(simulator, seed=3) as restored:
        roll(original, before)
        if issubclass(simulator, Counting):
            original.call("set_level", 5.0)
        roll(original, 3)
        codec.encode(state := original.state_dict(), "envs")
        restored.load_state_dict(copy.deepcopy(state))
        for ours, theirs in zip(roll(original, 40), roll(restored, 40), strict=True):
            assert_same(arrays(ours), arrays(theirs))
            assert ours.returns == theirs.returns


def test_a_simulator_that_does_not_repeat_itself_restarts_and_says_so():
    class Unseeded(Counting):
        def reset(self, *, seed=None):
            return super().reset(seed=np.random.SeedSequence())

    with dr.Envs(Unseeded) as original, dr.Envs(Unseeded) as restored:
        roll(original, 2)
        with pytest.warns(dr.InexactResumeWarning, match="8 of 8 environments"):
            restored.load_state_dict(original.state_dict())
        assert restored.timestep.first.all()


def spoiled(base, field, change):
    class Spoiled(base):
        def step(self, action):
            result = [*super().step(action)]
            result[field] = change(result[field])
            return tuple(result)

    return Spoiled


def in_row_5(value, array):
    array = array * 1.0
    array[5] = value
    return array


@pytest.mark.parametrize("base", [Counting, Tensors])
@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        (0, partial(in_row_5, np.nan), "observation in row 5 is not finite"),
        (0, lambda seen: seen[:, :2], r"observation has shape \(8, 2\)"),
        (0, lambda seen: seen[:7], r"observation has shape \(7, 3\)"),
        (1, partial(in_row_5, np.inf), "reward in row 5 is not finite"),
        (1, lambda reward: reward.sum(), r"reward has shape \(\)"),
        (1, lambda reward: ["high"] * 8, "reward must be numbers"),
        (2, partial(in_row_5, 0.5), "terminated in row 5 is 0.5"),
        (3, lambda flags: flags[:3], r"truncated has shape \(3,\)"),
        (4, lambda info: None, "info is None"),
        (4, lambda info: {"action_mask": in_row_5(0, np.ones((8, 2)))}, "no action in row 5"),
    ],
)
def test_a_wrong_result_is_named_with_its_field_and_row(base, field, change, message):
    with dr.Envs(spoiled(base, field, change)) as envs, pytest.raises(dr.RunError, match=message):
        roll(envs, 1)


@pytest.mark.parametrize(("field", "name"), [(0, "observation"), (1, "reward")])
def test_a_tensor_on_another_device_is_named(field, name):
    elsewhere = spoiled(Tensors, field, lambda tensor: tensor.to("meta"))
    with dr.Envs(elsewhere) as envs, pytest.raises(dr.RunError, match=f"{name} is on meta"):
        roll(envs, 1)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "dqn", "muzero"])
@pytest.mark.parametrize("simulator", [Counting, NoFinal, Alone, simulators.Ageing])
def test_a_run_makes_two_instances_at_most_and_resumes_exactly(agent, simulator):
    Counting.made, settings = 0, {"eval_every": 80, "lr_updates": 100}
    whole = train(agent, simulator, folder="whole", steps=320, **settings)
    assert Counting.made == (1 if simulator is Alone else 2)
    assert whole.config.envs == 8
    train(agent, simulator, steps=160, **settings)
    assert not train(agent, simulator, steps=320, **settings).summary["inexact"]
    last = [dr.load_policy(run, step="last").module.state_dict() for run in ("whole", "run")]
    assert_same(*last)


def test_lending_the_only_simulator_to_a_validation_changes_nothing():
    for simulator in Alone, Tensors:
        train("ppo", simulator, folder=simulator.__name__, steps=320, eval_every=40)
    weights = [Path(name, "policy/weights.safetensors") for name in ("Alone", "Tensors")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_a_simulator_that_is_seeded_when_made_resumes_and_scores_the_same_each_time():
    go = partial(train, "ppo", simulators.SeededWhenMade, eval_every=80)
    whole, _, resumed = go(folder="whole", steps=320), go(steps=160), go(steps=320)
    assert resumed.summary == whole.summary
    assert dr.read_metrics("run")[-1] == dr.read_metrics("whole")[-1]
    assert dr.evaluate("run").score == whole.score != whole.summary["validation_score"]


def test_a_damaged_chunk_of_actions_restarts_the_rows_and_is_named_as_the_cause():
    train("ppo", Tensors, steps=160, save_every=40)
    chunk = next(p for p in Path("run/checkpoints/160").iterdir() if p.stat().st_nlink > 1)
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    with pytest.warns(dr.InexactResumeWarning, match="actions .* their file was damaged"):
        assert train("ppo", Tensors, steps=320, save_every=40).summary["inexact"]


def test_a_curriculum_on_the_only_simulator_counts_once_and_leaves_scores_alone():
    levels = []

    def harder(trainer):
        trainer.envs.call("raise_level")
        levels.append(trainer.envs.call("level"))

    result = train("ppo", Alone, steps=400, eval_every=40, callback=harder)
    assert levels == [*range(2, 2 + len(levels))]
    assert len(levels) > 2
    assert result.score == dr.evaluate("run").score


def test_validations_on_the_only_simulator_leave_whole_episodes_if_it_cannot_return(caplog):
    class Noisy(Alone):
        def observe(self):
            return super().observe() + np.float32(np.random.default_rng().random(3) * 1e-5)

    train("ppo", Noisy, steps=400, eval_every=16, log_every=8)
    rows = dr.read_metrics("run")
    assert max(row.get("episode/length", 0) for row in rows) >= 5
    assert 3 <= sum("eval/score" in row for row in rows) <= 6
    assert caplog.text.count("restarts all rows") == 1


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_smoke_run_learns_on_many_rows_and_can_be_repeated(agent):
    go = partial(dr.train_agent, agent, env=partial(Tensors, 256), smoke=True, folder="run")
    assert go().config.steps > 10 * 256
    assert any("loss" in name for row in dr.read_metrics("run") for name in row)
    assert go().already_finished


def test_another_count_than_a_registered_vector_environments_makes_single_copies():
    with dr.Envs(gym.make_vec("CartPole-v1", 4, max_episode_steps=2), 6) as envs:
        assert roll(envs, 2)[-1].lengths == [2] * 6


def test_ppo_learns_on_many_rows_with_sizes_that_follow_them():
    result = dr.train_agent("ppo", env=partial(Tensors, 512), folder="run", steps=40_000)
    assert result.config.rollout_size >= 8 * 512
    assert result.config.batch_size > 256
    assert (result.score, result.summary["episodes"]) == (4.5, 512)


def test_validation_covers_every_task():
    def tasks():
        return gym.vector.SyncVectorEnv([partial(Walk, 2, pay) for pay in range(5)])

    scores = []
    result = train(
        "dqn", tasks, eval_every=40, callback=lambda t: scores.append(t.metrics["eval/score"])
    )
    assert scores == [4, 4]
    assert result.score == 4


def test_another_count_than_the_simulators_is_refused():
    with pytest.raises(dr.InputError, match="has 8 environments, and 3 were asked for"):
        train("ppo", lambda: Counting(), envs=3)
    assert not Path("run").exists()

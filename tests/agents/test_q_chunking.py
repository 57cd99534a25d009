import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr

from support.logs import Fork, recorded, without

ENV = "support.logs:Fork"
QUIET = {"video": False, "eval_every": 0, "test_episodes": 60}
SMALL = {"critic": (32, 32), "batch_size": 64, "candidates": 6, "lr": 5e-3, **QUIET}
PRACTICE = {"steps": 1_200, "warmup": 400, "envs": 8, "updates_per_step": 0.4, **SMALL}


def imitate(folder, agent="diffusion-policy", **more):
    head = {"width": 32, "layers": 1, "sampling_steps": 4, "temperature": 1}
    settings = {"steps": 600, "chunk": 4, "history": 1, "demonstrations": 40, "batch_size": 64}
    return dr.train_agent(agent, folder=folder, head=head, lr=1e-2, **settings | QUIET | more)


def expert(env):
    return env.expert_action()


@pytest.fixture(scope="module")
def undecided(tmp_path_factory):
    """A policy that goes either way, and knows no environment."""
    home = tmp_path_factory.mktemp("undecided")
    return str(
        imitate(home / "run", data=recorded(str(home / "d.hdf5"), Fork(), 40, expert)).folder
    )


def improved(pretrained, folder="run", **settings):
    return dr.train_agent("q-chunking", pretrained=pretrained, folder=folder, **settings)


@pytest.mark.slow
def test_it_starts_as_the_imitation_policy_and_learns_from_success_whatever_is_paid(undecided):
    before = dr.evaluate(undecided, env=ENV, trust=True).score
    assert 0.25 < before < 0.75
    start = improved(undecided, "start", env=ENV, **PRACTICE | {"steps": 8})
    assert start.score == pytest.approx(before, abs=0.2)
    after = improved(undecided, env=ENV, **PRACTICE)
    assert after.summary["success_rate"] > 0.95
    assert dr.evaluate("run", candidates=1).score > before + 0.2  # The head has moved too.
    assert after.policy.predict_actions(np.zeros(1)).shape == (4, 1)


def test_the_head_and_the_spread_wait_for_young_critics(undecided):
    first = dr.load_policy(undecided).module.network.head.state_dict()
    early = improved(undecided, env=ENV, **PRACTICE | {"steps": 480, "lr_updates": 20_000})
    module = early.policy.module
    assert all(weight.equal(first[k]) for k, weight in module.network.head.state_dict().items())
    assert module.maturity == pytest.approx(32 / 4_000)


@pytest.mark.slow
def test_it_learns_from_rewards_where_there_is_no_success(undecided):
    result = improved(undecided, env=ENV, env_kwargs={"says": False}, **PRACTICE)
    before = dr.evaluate(undecided, env=ENV, env_kwargs={"says": False}, trust=True)
    assert result.score > 8 > before.score


@pytest.mark.slow
def test_it_learns_in_rounds_from_recorded_rollouts(undecided, cli):
    flags = "--env", ENV, "--episodes", 30, "--failures", "--out"
    assert cli("data", "collect", undecided, *flags, "first.hdf5").status == 0
    first = improved(undecided, "first", data=["first.hdf5"], steps=300, **SMALL)
    assert "critic expects" in first.summary["measure"]
    assert dr.evaluate("first").score == first.score
    assert cli("data", "collect", "first", *flags, "second.hdf5").status == 0
    assert np.mean([episode.success for episode in dr.demos.read("second.hdf5")]) > 0.9

    both = {"data": ["first.hdf5", "second.hdf5"], "env": ENV, "lr_updates": 20, **SMALL}
    assert improved("first", "whole", steps=20, **both).score > 0.9
    improved("first", "halves", steps=10, **both)
    improved("first", "halves", steps=20, **both)
    whole, halves = (Path(run, "policy/weights.safetensors") for run in ("whole", "halves"))
    assert whole.read_bytes() == halves.read_bytes()


@pytest.mark.slow
def test_bc_which_always_went_one_way_is_turned_by_its_other_gaussians():
    def mostly_wrong(env):
        env.side = env.side if env.steps else env.np_random.choice([-1, 1], p=[0.75, 0.25])
        return env.expert_action()

    data = recorded("d.hdf5", Fork(), 40, mostly_wrong)
    assert imitate("bc", "bc", data=data, env=ENV).score == 0
    assert improved("bc", **PRACTICE).score == 1


@pytest.mark.parametrize(
    ("change", "env", "message"),
    [
        (without("success", "reward"), None, "neither success labels nor rewards"),
        (without("success"), ENV, "reports success, and .* has no success labels"),
        (lambda e: e | {"success": False}, None, "None of the 6 episodes .* succeeded"),
        (lambda e: e | {"action": 50 * e["action"]}, ENV, "as if in different units"),
        (lambda e: e | {"action": 8 * e["action"]}, ENV, "far outside the environment's"),
    ],
)
def test_rollouts_that_teach_nothing_are_refused(undecided, change, env, message):
    data = recorded("d.hdf5", Fork(), 6, expert, change)
    with pytest.raises(dr.InputError, match=message):
        improved(undecided, data=data, env=env, **SMALL)
    assert not Path("run").exists()


@pytest.mark.parametrize("agent", ["act", "ppo"])
def test_a_policy_that_cannot_sample_chunks_is_refused_with_the_heads_that_can(agent, cli):
    dr.train_agent(agent, smoke=True, video=False, folder="first")
    ended = cli("train", "q-chunking", "--pretrained", "first")
    assert (ended.status, "the heads diffusion and mixture" in ended.err) == (2, True)


def test_it_needs_a_policy_and_somewhere_to_learn(undecided, cli):
    assert "--pretrained" in cli("train", "q-chunking").err
    assert "Give an --env" in cli("train", "q-chunking", "--pretrained", undecided).err


def test_the_data_that_a_strangers_policy_names_is_opened_only_with_trust(undecided):
    record = Path(shutil.copytree(Path(undecided, "policy"), "theirs"), "policy.json")
    stored = json.loads(record.read_text())
    stored["config"] |= {"env": "data", "data": [str(Path("absent.hdf5").absolute())]}
    record.write_text(json.dumps(stored))
    with pytest.raises(dr.InputError, match=r"asks to read .*absent\.hdf5.*--trust"):
        improved("theirs")
    with pytest.raises(dr.InputError, match=r"absent\.hdf5 does not exist"):
        improved("theirs", trust=True)
    assert improved("theirs", env=ENV, **PRACTICE | {"steps": 8, "test_episodes": 1}).policy


class Terse(Fork):
    """It speaks of success only when there is one."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {name: flag for name, flag in info.items() if flag}


def test_success_counts_where_failure_goes_unsaid(undecided):
    for seed in range(3):
        brief = PRACTICE | {"steps": 8, "test_episodes": 1, "seed": seed}
        assert improved(undecided, f"{seed}", env=Terse, **brief).policy.module.by_success
    data = recorded("d.hdf5", Terse(), 8, expert)
    assert {episode.success for episode in dr.demos.read("d.hdf5")} == {True, None}
    assert improved(undecided, data=data, steps=2, **SMALL).policy.module.by_success


def test_it_acts_with_another_horizon_and_its_features_are_not_taken_for_logs(undecided):
    improved(undecided, env=ENV, **PRACTICE | {"steps": 8, "test_episodes": 1})
    assert dr.load_policy("run", execute=1).act(np.zeros(1)).shape == (1,)
    with pytest.raises(dr.InputError, match="no replay to read"):
        dr.demos.read("run")

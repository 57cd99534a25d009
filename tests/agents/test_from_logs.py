"""Data sets as a source for reinforcement learning: in the batches of an agent, and alone."""

import ast
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.iql import agent, recipe

from support.logs import Aim, Lock, recorded, without

QUIET = {"video": False, "eval_every": 0, "random_episodes": 0, "test_episodes": 20}
SMALL = {"hidden": (32, 32), "batch_size": 64, **QUIET}
WEIGHTS = "policy/weights.safetensors"


def expert(env):
    return env.expert_action()


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"prioritised": True, "graphs": True}])
def test_one_demonstration_shows_dqn_a_reward_that_it_would_never_find(more):
    settings = {"env": Lock, "warmup": 100, "target_every": 20, "lr": 3e-3}
    settings |= {"discount": 0.9, "return_steps": 1, "steps": 8_000, **SMALL, **more}
    data = recorded("one.hdf5", Lock(), 1, expert)
    assert dr.train_agent("dqn", data=data, folder="with", **settings).score == 1
    if not more:
        assert dr.train_agent("dqn", folder="without", **settings).score == 0


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_each_part_of_a_batch_has_its_share_of_whole_transitions_from_the_logs(share):
    def marked(episode):
        return episode | {"reward": 100 + episode["state"][:, 0]}

    data, xqc = recorded("logs.hdf5", Aim(), 50, change=marked), find_recipe("xqc")
    settings = {"env": Aim, "data": data, "data_share": share}
    trainer = xqc.build(xqc.configure(settings, smoke=True), torch.device("cpu"))
    for step in range(2, 60, 2):
        trainer.advance(step)
    batch = trainer.agent.sample(trainer.source)
    trainer.close()
    is_logged, seen = batch.reward > 50, batch.observation.flatten()
    assert is_logged.view(-1, 4).float().mean(1).tolist() == [share] * 8
    own = -(4 * batch.action[:, 0] - 3 * seen).abs()
    torch.testing.assert_close(batch.reward, torch.where(is_logged, 100 + seen, own))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xqc", "iql"])
def test_a_run_on_data_goes_on_exactly_and_refuses_other_data(name):
    settings = {"env": Aim, "data": recorded("logs.hdf5", Aim(), 30), "smoke": True, "video": False}
    dr.train_agent(name, folder="whole", **settings)
    dr.train_agent(name, folder="halves", steps=120, **settings)
    dr.train_agent(name, folder="halves", steps=240, **settings)
    assert Path("halves", WEIGHTS).read_bytes() == Path("whole", WEIGHTS).read_bytes()
    Path("logs.hdf5").unlink()
    recorded("logs.hdf5", Aim(), 30, change=lambda each: each | {"reward": each["reward"] + 1})
    with pytest.raises(dr.InputError, match="The data has changed"):
        dr.train_agent(name, folder="halves", steps=300, **settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("reward"), "needs rewards, and .* has none in 5 episodes"),
        (without("action"), "needs actions"),
        (lambda e: e | {"reward": np.ones((1, 2))}, "must be one number for each step"),
        (lambda e: e | {"action": 57 * e["action"]}, "far outside the environment's Box"),
        (lambda e: e | {"action": e["action"].repeat(2, 1)}, r"action has shape \(1, 2\)"),
        (lambda e: without("state", "final")(e) | {"joints": e["state"]}, "lacks .*'state'"),
    ],
)
@pytest.mark.parametrize("name", ["sac", "iql"])
def test_unfit_data_is_refused_before_there_is_a_folder(name, change, message):
    data = recorded("logs.hdf5", Aim(), 5, change=change)
    with pytest.raises(dr.InputError, match=message):
        dr.train_agent(name, env=Aim, data=data, folder="run", smoke=True)
    assert not Path("run").exists()


def test_the_masks_that_were_recorded_reach_the_targets():
    env, dqn = "support.stored_envs:MaskedLamps-v0", find_recipe("dqn")
    data = recorded("logs.hdf5", gym.make(env), 3, lambda env: env.unwrapped.legal.argmax())
    trainer = dqn.build(dqn.configure({"env": env, "data": data}, smoke=True), torch.device("cpu"))
    trainer.close()
    first, (episode, *_) = next(trainer.source.logs.host.episodes()), dr.demos.read("logs.hdf5")
    assert not episode.read("legal").all()
    assert (first.notes["next_illegal"][:-1] == ~episode.read("legal")[1:]).all()


@pytest.mark.slow
def test_iql_finds_the_best_of_random_actions_without_an_environment_and_goes_on_in_one():
    data = recorded("logs.hdf5", Aim(), 600, lambda env: 0.9 * env.action_space.sample())
    offline = dr.train_agent("iql", data=data, steps=1_000, lr=5e-3, **SMALL)
    assert "critic expects" in offline.summary["measure"]
    assert dr.evaluate(offline.folder).score == offline.score
    assert (before := dr.evaluate(offline.folder, env=Aim).score) > -0.3  # Random play has -2.2.

    more = {"pretrained": str(offline.folder), "env": Aim, "warmup": 40, "batch_size": 64, **QUIET}
    online = dr.train_agent("iql", steps=48, **more)
    assert (online.config.online, online.config.data) == (True, offline.config.data)
    assert online.score == pytest.approx(before, abs=0.03)


@pytest.mark.slow
def test_iql_joins_the_good_parts_of_episodes_that_bc_would_copy_whole(cli):
    def careless(env):
        return env.expert_action() if env.np_random.random() < 0.7 else env.action_space.sample()

    flags = "--data", *recorded("logs.hdf5", Lock(), 200, careless), "--env", "support.logs:Lock"
    assert np.mean([each.read("reward").sum() for each in dr.demos.read("logs.hdf5")]) < 0.15
    small = "--steps", 600, "--hidden", 32, 32, "--lr", 0.005, "--no-video"
    assert "Score 1 " in cli("train", "iql", *flags, *small).out
    first = Path("runs/iql/support.logs-Lock/seed-0")
    assert cli("train", "iql", "--pretrained", first, "--steps", 8, "--no-video").status == 0
    assert dr.read_config(first.with_name("seed-0-round-2"))["online"]


@pytest.mark.parametrize("module", [agent, recipe])
def test_iql_uses_public_names_alone(module):
    public = {f"deadreckon{end}": end for end in ("", ".agents", ".config", ".nn")}
    nodes = ast.walk(ast.parse(Path(module.__file__).read_text()))
    ours = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.startswith("deadreckon")]
    assert ours
    for node in (node for node in ours if node.module != recipe.__name__):
        home = getattr(dr, public[node.module][1:], dr)
        assert {name.name for name in node.names} <= set(home.__all__)


@pytest.mark.parametrize(
    ("actions", "chunk"),
    [
        (lambda rng: rng.integers(2, size=60), 1),
        (lambda rng: rng.normal(size=(60, 2)), 1),
        (lambda rng: np.sin(rng.random(2) * 6 + np.arange(60)[:, None] / 8), 16),
    ],
)
def test_the_chunk_of_bc_suits_the_data(actions, chunk):
    rng = np.random.default_rng(0)
    episodes = [{"state": rng.random((60, 3)), "action": actions(rng)} for _ in range(5)]
    dr.demos.write("logs.hdf5", episodes)
    for _ in range(2):
        result = dr.train_agent("bc", data=["logs.hdf5"], smoke=True, video=False)
        assert result.config.chunk == chunk


class Parts(Aim):
    """Its keys are not in the order of the alphabet, as a file's are."""

    observation_space = gym.spaces.Dict(
        [("z", Aim.observation_space), ("a", gym.spaces.Tuple([gym.spaces.MultiBinary(1)]))]
    )

    def reset(self, **options):
        return {"z": super().reset(**options)[0], "a": (self.np_random.integers(2, size=1),)}, {}

    def step(self, action):
        seen, *rest = super().step(action)
        return {"z": seen, "a": (np.zeros(1, int),)}, *rest


def test_a_policy_from_data_alone_means_the_same_in_the_environment():
    first = dr.train_agent("iql", data=recorded("logs.hdf5", Parts(), 40), steps=50, **SMALL)
    online = dr.train_agent("iql", pretrained=str(first.folder), env=Parts, steps=8, **QUIET)
    seen = {"z": np.array([0.9]), "a": (np.array([0]),)}
    before, after = (each.policy.analyse(seen) for each in (first, online))
    assert (after.action, after.value) == (before.action, before.value)


def test_a_policy_from_data_in_other_units_is_kept_out_of_the_environment():
    data = recorded("logs.hdf5", Aim(), 20, change=lambda e: e | {"action": 57 * e["action"]})
    folder = dr.train_agent("iql", data=data, steps=2, **SMALL).folder
    with pytest.raises(dr.InputError, match="Check the units"):
        dr.evaluate(folder, env=Aim)
    with pytest.raises(dr.InputError, match="Check the units"):
        dr.train_agent("iql", pretrained=str(folder), env=Aim)


def test_demonstrations_that_do_not_say_how_they_ended_keep_their_only_reward():
    bare = without("final", "terminated", "truncated")
    data, iql = recorded("logs.hdf5", Lock(), 2, expert, bare), find_recipe("iql")
    trainer = iql.build(iql.configure({"env": Lock, "data": data}), torch.device("cpu"))
    assert [each.reward.sum() for each in trainer.source.host.episodes()] == [1, 1]


def test_logs_that_never_pay_are_refused():
    data = recorded("logs.hdf5", Lock(), 3)
    with pytest.raises(dr.InputError, match="no success to learn from"):
        dr.train_agent("iql", data=data)


def test_iql_says_what_it_cannot_take_from_its_data(caplog):
    steps = {"state": np.arange(6), "action": np.arange(6) % 2, "reward": np.arange(6.0)}
    dr.demos.write("told.hdf5", [steps | {"instruction": text} for text in ("left", "right")])
    dr.train_agent("iql", data="told.hdf5", smoke=True, folder="run")
    assert "does not read instructions ('left', 'right')" in caplog.text
    assert "that the data spans: Discrete(6)" in caplog.text

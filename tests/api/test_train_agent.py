"""Training, scoring and loading from Python."""

import dataclasses
import json
import shutil
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.dqn.recipe import DQN
from deadreckon.run.folder import checkpoint_steps

from support import toy_agent
from support.own_code import Encoder, Walk, make_walk, train, walk
from support.processes import Process
from support.stored_runs import FORMATS

WEIGHTS = "policy/weights.safetensors"


def weights(policy):
    return torch.cat([each.float().ravel() for each in policy.module.state_dict().values()])


def validation_scores(folder):
    rows = dr.read_metrics(folder)
    return {row["step"]: row["eval/score"] for row in rows if "eval/score" in row}


@pytest.mark.slow
def test_python_and_the_command_line_make_the_same_run(cli):
    flags = "--smoke", "--no-video", "--search.simulations", 3, "--dir", "typed"
    assert cli("train", "muzero", *flags).status == 0
    result = dr.train_agent("muzero", smoke=True, video=False, search={"simulations": 3})
    assert result.folder == Path("runs/smoke/muzero/CartPole-v1/seed-0").absolute()
    for name in (WEIGHTS, "config.json", "metrics.jsonl", "summary.json"):
        assert (result.folder / name).read_bytes() == Path("typed", name).read_bytes()
    assert result.summary == json.loads(Path("typed/summary.json").read_text())
    assert result.interval[0] < result.score < result.interval[1]
    again = dr.evaluate(result.folder)
    assert (again.score, again.interval) == (result.score, result.interval)
    assert result.policy.act(np.zeros(4)) in (0, 1)


CELL = """
import deadreckon as dr
from support import own_code

class Encoder(own_code.Encoder):
    pass

result = own_code.train(env=lambda: own_code.Walk(), encoder=Encoder, steps=steps)
action = result.policy.act([0, 0])
"""


def test_a_notebook_cell_can_be_run_again_in_any_thread_and_leaves_the_session_as_it_was():
    torch.set_num_threads(2)
    scope, stream = {"steps": 80}, torch.get_rng_state()
    exec(CELL, scope)
    first = scope["result"]
    exec(CELL, scope)
    assert (scope["result"].already_finished, scope["result"].score) == (True, first.score)
    thread = threading.Thread(target=exec, args=(CELL, scope := {"steps": 120}))
    thread.start()
    thread.join()
    assert (scope["result"].summary["steps"], scope["result"].summary["inexact"]) == (120, [])
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stepz": 5}, "Did you mean 'steps'"),
        ({"agent": "muzero", "simulations": 5}, "Did you mean 'search.simulations'"),
        ({"agent": "muzero", "search": {"simulation": 5}}, "Did you mean 'search.simulations'"),
        ({"model": Encoder}, "Unknown setting 'model'"),
        ({"agent": dr.agents.DQN}, "goes in learner="),
        (
            {"env": lambda: "CartPole-v1"},
            "must return a gymnasium.Env or a game, and returned 'CartPole",
        ),
        ({"env": lambda: None}, "returned None"),
        ({"env": lambda size: Walk()}, "missing 1 required positional argument: 'size'"),
        ({"env": 3}, "env must be text"),
        ({"env": gym.Env}, "has no observation_space"),
        ({"env": "support.own_code:nothing"}, "Cannot load the env"),
        ({"env": partial(lambda env: env, Walk())}, "already in use"),
        ({"env_kwargs": {"lenght": 3}}, "lenght"),
        ({"env_kwargs": {"pay": np.ones(2)}}, "must be a JSON object"),
        ({"wrappers": [print]}, "The wrapper builtins:print must return"),
        ({"pretrained": "nowhere"}, "does not exist"),
        ({"pretrained": FORMATS / "v1/sac"}, "this agent's family"),
        ({"pretrained": FORMATS / "v1/dqn"}, "does not fit"),
    ],
)
def test_bad_input_gets_one_message_before_a_folder_exists(settings, message):
    with pytest.raises(dr.InputError, match=message):
        train(**settings)
    assert not list(Path().iterdir())


def test_the_best_policy_is_the_one_that_validated_best_and_any_kept_step_loads(cli):
    pays = [1]

    class Peaking(Walk):
        def reset(self, *, seed=None, options=None):
            self.pay = pays[-1] if seed % 4 == 1 else 1  # Validation has seeds of its own.
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + (self.pay == 1) * action * observation[0], *rest

    shorter = train(env=Peaking, steps=120, eval_every=0, folder="shorter")

    def set_next_pay(trainer):
        pays.append({40: 3, 80: 3, 120: 2}.get(trainer.step, 0))

    train(env=Peaking, steps=240, eval_every=40, eval_episodes=1, callback=set_next_pay)
    assert [*validation_scores("run").values()][1:] == [12, 12, 8, 0, 0]
    assert "Best policy: step 120" in cli("show", "run").out
    for step in ("best", 120):
        assert torch.equal(weights(dr.load_policy("run", step=step)), weights(shorter.policy))
        assert dr.evaluate("run", step=step, env=Peaking).score == shorter.score
    assert not torch.equal(weights(dr.load_policy("run")), weights(shorter.policy))
    with pytest.raises(dr.InputError, match=r"no checkpoint of step 50. It has kept \[40, 80"):
        dr.load_policy("run", step=50)
    with pytest.raises(dr.InputError, match="not 'newest'"):
        dr.load_policy("run", step="newest")


@pytest.mark.parametrize("agent", ["sac", "efficientzero"])
def test_the_last_checkpoint_holds_the_last_policy(agent):
    result = dr.train_agent(agent, smoke=True, video=False, steps=120)
    last, earlier = (weights(dr.load_policy(result.folder, step=step)) for step in (120, 80))
    assert torch.equal(last, weights(result.policy))
    assert not torch.equal(last, earlier)


def test_a_run_too_short_to_validate_has_a_best_policy_unless_validation_is_off():
    assert torch.equal(weights(train().policy), weights(dr.load_policy("run", step="best")))
    train(folder="off", eval_every=0)
    with pytest.raises(dr.InputError, match="eval_every=0"):
        dr.load_policy("off", step="best")


def test_a_best_policy_is_measured_again_when_validation_changes():
    endless = partial(Walk, length=1000)
    train(env=endless, eval_every=40, episode_limit=30)
    train(env=endless, steps=120, episode_limit=5)
    best = json.loads(Path("run/best/policy.json").read_text())
    assert (best["step"], best["validation_score"]) == (120, 5)


def test_a_finished_run_is_scored_again_when_its_test_changes():
    before = weights(train(env=partial(Walk, 9)).policy)
    result = train(env=partial(Walk, 9), test_episodes=5, episode_limit=2)
    assert (result.already_finished, result.summary["episodes"], result.score) == (False, 5, 2)
    assert torch.equal(weights(result.policy), before)


def test_settings_change_how_a_policy_acts_but_not_what_its_weights_mean(cli):
    train("muzero", "CartPole-v1")
    for policy, visits in [
        (dr.load_policy("run"), 4),
        (dr.load_policy("run", settings={"search.simulations": 40}), 40),
        (dr.load_policy("run", search={"simulations": 9}), 9),
        (dr.load_policy("run", settings={"search": {"simulations": 7}}, search={}), 7),
    ]:
        assert policy.analyse(np.zeros(4)).visits.sum() == visits
    typed = cli("eval", "run", "--step", "best", "--search.simulations", 1, "--json").out
    assert (
        json.loads(typed.splitlines()[-1])["score"]
        == dr.evaluate("run", search={"simulations": 1}).score
    )
    with pytest.raises(dr.InputError, match=r"model\.value_limit was null"):
        dr.load_policy("run", settings={"model.value_limit": 3})


def test_a_policy_is_scored_in_another_environment_if_its_spaces_fit(cli):
    train(env=make_walk, env_kwargs={"length": 3})
    assert dr.evaluate("run").score == 3
    assert dr.evaluate("run", env_kwargs={"length": 7}, episodes=2).score == 7
    assert dr.evaluate("run", env=lambda: Walk(pay=2)).score == 8
    assert "Score 4 " in cli("eval", "run", "--env", "support.own_code:Walk").out
    for other in ("CartPole-v1", walk(action_space=gym.spaces.Discrete(3))):
        with pytest.raises(dr.InputError, match="The policy observes"):
            dr.evaluate("run", env=other)


SCRIPT = """
from support import own_code

class Mine(own_code.Encoder):
    pass

own_code.train(env=lambda: own_code.Walk(), encoder=Mine)
"""


def test_a_run_says_which_object_must_be_passed_again(cli):
    Path("script.py").write_text(SCRIPT)
    Process("script.py").succeed()
    with pytest.raises(dr.InputError, match=r"encoder was __main__:Mine.*as encoder= in Python"):
        dr.load_policy("run")
    with pytest.raises(dr.InputError, match=r"env was <lambda>.*as env= in Python"):
        dr.evaluate("run", encoder=Encoder)
    assert "--encoder module:name" in cli("eval", "run").err
    again = "--encoder", "support.own_code:Encoder", "--env", "support.own_code:Walk"
    assert cli("eval", "run", *again).status == 0
    with pytest.raises(dr.InputError, match="do not fit encoder"):
        dr.load_policy("run", encoder=lambda space: torch.nn.Linear(2, 8))
    mine = type("Mine", (Encoder,), {})
    assert train(env=lambda: Walk(), encoder=mine, steps=120).summary["inexact"] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "os:mkdir", "env_kwargs": {"path": "made"}},
        {"env": "support.own_code:Walk", "env_kwargs": {"pay": "text"}},
        {"encoder": "builtins:print"},
        {"learner": "builtins:print"},
        {"wrappers": ["builtins:print"]},
    ],
    ids=str,
)
def test_someone_elses_run_calls_nothing_without_consent(cli, monkeypatch, settings):
    monkeypatch.setenv("DEADRECKON_CACHE", "cache")
    shutil.copytree(FORMATS / "v1/dqn", "theirs")
    Path("theirs/config.json").write_text(json.dumps(dr.read_config("theirs") | settings))
    record = json.loads(Path("theirs/policy/policy.json").read_text())
    record["config"] |= settings
    Path("theirs/policy/policy.json").write_text(json.dumps(record))
    commands = [("resume", "theirs"), ("train", "dqn", "--dir", "theirs"), ("eval", "theirs")]
    for command in commands[: 2 if "learner" in settings else 3]:
        assert "--trust" in cli(*command).err
    assert not Path("made").exists()


def test_neither_a_result_nor_an_object_of_the_same_name_vouches_for_a_folders_code(monkeypatch):
    monkeypatch.setenv("DEADRECKON_CACHE", "cache")
    train(env=lambda: Walk())
    for path in ("run/config.json", "run/policy/policy.json"):
        Path(path).write_text(Path(path).read_text().replace("<lambda>", "theirs:local"))

    def local():
        return Walk()

    record = Path("run/policy/policy.json")
    record.write_text(record.read_text().replace('"encoder": null', '"encoder": "theirs:Encoder"'))
    with pytest.raises(dr.InputError, match="trust=True"):
        _ = train(env=local).policy
    with pytest.raises(dr.InputError, match="call 'theirs:local'"):
        dr.evaluate("run", encoder=None)


@pytest.mark.slow
def test_a_smoke_run_does_not_pass_for_the_real_one(cli):
    smoke = dr.train_agent("dqn", smoke=True, video=False)
    brief = {"steps": 16, "test_episodes": 1, "random_episodes": 0, "video": False}
    real = dr.train_agent("dqn", **brief)
    assert real.folder == Path("runs/dqn/CartPole-v1/seed-0").absolute() != smoke.folder
    assert real.config.warmup > smoke.config.warmup
    assert "holds a smoke run" in cli("train", "dqn", "--dir", smoke.folder).err
    assert (
        "holds a smoke run" in cli("sweep", "dqn", "--seeds", 0, "--dir", smoke.folder.parent).err
    )
    dr.train_agent("dqn", smoke=True, steps=280)
    with pytest.raises(dr.InputError, match="has trained on since"):
        _ = smoke.policy
    assert cli("resume", smoke.folder).status == 0
    assert dr.read_config(smoke.folder)["steps"] == 280


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_the_type_of_a_multidiscrete_space_is_kept(agent):
    space = gym.spaces.MultiDiscrete([3, 4], dtype=np.int8)
    env = walk(action_space=space)
    result = train(agent, env)
    assert result.policy.act([0, 0]).dtype == np.int8
    assert dr.evaluate("run", env=env).score == result.score


def test_a_smoke_run_in_the_real_folder_is_not_taken_for_the_real_run(cli):
    dr.train_agent("dqn", smoke=True, video=False, folder="runs/dqn/CartPole-v1/seed-0")
    assert "holds a smoke run" in cli("train", "dqn").err


def test_a_smoke_run_can_be_repeated_after_the_smoke_values_have_changed(monkeypatch):
    first = dr.train_agent("dqn", smoke=True, video=False)
    monkeypatch.setitem(DQN.smoke, "lr_updates", 7)
    assert dr.train_agent("dqn", smoke=True, video=False).summary == first.summary


@pytest.mark.slow
def test_a_run_keeps_its_settings_when_the_defaults_improve(cli, monkeypatch):
    tuned = {"steps": 80, "warmup": 16, "test_episodes": 2, "lr": 0.01, "video": False}
    tuned |= {"lr_updates": 30, "epsilon_steps": 50}
    monkeypatch.setitem(DQN.tuned, "CartPole-v1", tuned)
    whole = dr.train_agent("dqn", steps=160, folder="whole")
    dr.train_agent("dqn")
    monkeypatch.setitem(DQN.tuned, "CartPole-v1", tuned | {"lr": 0.5, "hidden": (3,)})
    assert "already finished" in cli("train", "dqn").out
    assert "keeps its own settings: lr=0.01, hidden=[128, 128]" in cli("train", "dqn").out
    assert torch.equal(weights(dr.train_agent("dqn", steps=160).policy), weights(whole.policy))
    assert "lr was 0.01 and is now 0.5" in cli("train", "dqn", "--lr", 0.5).err
    assert dr.train_agent("dqn", fresh=True).config.lr == 0.5
    sweep = cli("sweep", "dqn", "--seeds", 0, "--dir", "runs/dqn/CartPole-v1", "--dry-run")
    assert "1 finished" in sweep.out


@dataclasses.dataclass(frozen=True)
class Improved(toy_agent.ToyConfig):
    momentum: float = 0.9


def test_a_setting_that_a_run_lacks_behaves_as_in_its_release(monkeypatch):
    dr.train_agent("support.toy_agent:TOY", steps=3, folder="old")
    improved = dataclasses.replace(toy_agent.TOY, defaults=Improved(), formerly={"momentum": 0.0})
    monkeypatch.setattr(toy_agent, "TOY", improved)
    for folder, momentum in [("old", 0), ("new", 0.9)]:
        result = dr.train_agent("support.toy_agent:TOY", steps=3, folder=folder)
        assert result.config.momentum == momentum
    with pytest.raises(dr.InputError, match="momentum was not set and is now"):
        dr.train_agent("support.toy_agent:TOY", momentum=0.9, folder="old")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "settings"),
    [("dqn", {"hidden": (5,)}), ("sac", {"hidden": (5,)}), ("muzero", {"model.value_limit": 9})],
)
def test_a_run_starts_from_the_network_of_another_and_then_needs_it_no_more(agent, settings):
    env = "Pendulum-v1" if agent == "sac" else "CartPole-v1"
    source = train(agent, env, folder="source", **settings).policy
    warm = train(agent, env, pretrained="source", seed=1, steps=40)  # All of it is warm-up.
    assert all(map(torch.equal, warm.policy.module.parameters(), source.module.parameters()))
    whole = train(agent, env, pretrained="source", seed=1, folder="whole")
    shutil.rmtree("source")
    assert torch.equal(weights(train(agent, env).policy), weights(whole.policy))
    assert not all(map(torch.equal, whole.policy.module.parameters(), source.module.parameters()))


def test_a_stored_actor_without_critics_acts_has_no_value_and_can_start_a_run():
    stored = dr.load_policy(FORMATS / "v1/sac")
    assert stored.analyse([1, 0, 0]).value is None
    warm = train("sac", "Pendulum-v1", pretrained=FORMATS / "v1/sac", steps=40)
    assert warm.policy.act([1, 0, 0]) == stored.act([1, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "sac", "muzero", "sampled-muzero"])
def test_an_analysis_explains_the_action_that_is_then_taken(agent):
    continuous = agent.startswith("sa")
    env = walk(
        action_space=gym.spaces.Box(2, 3, (1,)) if continuous else gym.spaces.Discrete(3, start=4)
    )
    quick = {"steps": 800, "lr": 0.02, "discount": 0, "frame_stack": 2}
    policy = train(agent, partial(env, pay=2.0), **quick).policy
    legal = None if continuous else [1, 0, 1]
    for observation in np.random.default_rng(0).uniform(-1, 1, (3, 2)):
        found = policy.analyse(observation, legal=legal)
        assert found.action == policy.act(observation, legal=legal)
        assert found.value == pytest.approx(2, abs=0.5)
        if agent != "sac":
            assert found.probabilities.sum() == pytest.approx(1)
            assert found.action in found.actions
        if not continuous:
            assert (found.probabilities[1], np.isnan(found.q_values[1])) == (0, True)


@pytest.mark.slow
def test_a_planner_with_other_weights_or_sampling_claims_no_calibration():
    folder = dr.train_agent("procedure", smoke=True).folder
    assert dr.load_policy(folder, conformal={"level": 0.5}).calibration.videos > 0
    for change in ({"step": checkpoint_steps(folder)[-2]}, {"sampling": {"prior": 3}}):
        assert dr.load_policy(folder, **change).calibration.videos == 0


def test_a_resume_that_switches_graphs_on_says_that_it_is_inexact(cli):
    train()
    with pytest.warns(dr.InexactResumeWarning, match="graphs was false and is now true"):
        assert train(steps=100, graphs=True).summary["inexact"]
    assert "A resume was inexact: graphs was false" in cli("show", "run").out

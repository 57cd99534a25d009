"""Environments in the forms in which people have them."""

import importlib
import json
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.envs.actions import DiscreteActions, dimensions

from support.own_code import Copy, Walk, crash, train, walk
from support.processes import Process
from support.rollouts import roll, same, saved


@pytest.mark.slow
def test_arguments_reach_an_id_or_a_factory_and_can_be_swept(cli):
    flags = "dqn", "--smoke", "--no-video", "--steps", 44, "--env", "support.own_code:Walk"
    assert cli("train", *flags, "--env-kwargs", '{"length": 2}', "--dir", "a").status == 0
    assert dr.evaluate("a").score == 2
    assert "must be a JSON object" in cli("train", *flags, "--env-kwargs", "length=2").err
    train(env="FrozenLake-v1", env_kwargs={"is_slippery": False, "max_episode_steps": 3})
    resolved = dr.read_config("run")["env_resolved"]
    assert resolved["kwargs"] == {"map_name": "4x4", "is_slippery": False}
    assert resolved["wrappers"] == [{"class": "TimeLimit", "max_episode_steps": 3}]

    sweep = "sweep", *flags, "--seeds", 0, "--env-kwargs", '{"pay": 2}', "--dir", "s"
    assert cli(*sweep, "--grid", "env_kwargs.length=1,3").status == 0
    assert [dr.evaluate(f"s/env_kwargs.length={n}/seed-0").score for n in (1, 3)] == [2, 6]
    whole = "sweep", *flags, "--seeds", 0, "--dir", "t", "--dry-run"
    assert "2 runs" in cli(*whole, "--grid", 'env-kwargs={"pay":1,"length":2},{"pay":3}').out


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize("steps", [80, 120])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kwargs": {"pay": 2}}, "kwargs.pay was 1 and is now 2"),
        ({"max_episode_steps": 2}, "TimeL"),
    ],
)
def test_a_changed_registration_is_another_run(cli, steps, change, message):
    gym.register("Changing-v0", Walk, kwargs={"pay": 1})
    train(env="Changing-v0", folder="runs/seed-0")
    gym.register("Changing-v0", Walk, **{"kwargs": {"pay": 1}} | change)
    with pytest.raises(dr.InputError, match=message):
        train(env="Changing-v0", folder="runs/seed-0", steps=steps)
    if steps == 80:
        again = "--seeds", 0, "--dir", "runs", "--smoke", "--steps", 80, "--dry-run"
        assert message in cli("sweep", "dqn", *again).err


def test_an_edited_lambda_is_noticed():
    train(env=lambda: Walk(pay=1))
    with pytest.raises(dr.InputError, match="pay was 1 and is now 2"):
        train(env=lambda: Walk(pay=2))
    with pytest.raises(dr.InputError, match="pay was 1 and is now 2"):
        train(env=lambda: Walk(pay=2), test_episodes=9)
    with pytest.raises(dr.InputError, match="must return"):
        train(env=lambda: 3)
    Path("run/summary.json").unlink()
    with pytest.raises(dr.InputError, match="CartPoleEnv"):
        train(env=lambda: gym.make("CartPole-v1"), steps=120)
    with pytest.raises(dr.InputError, match="length was 4 and is now 5"):
        train(env=lambda: Walk(5, pay=1), steps=120)


def test_an_argument_that_a_few_steps_do_not_show_makes_a_resume_inexact():
    train(env=lambda: Walk(400))
    with pytest.warns(dr.InexactResumeWarning, match="length was 400 and is now 500"):
        assert "length was 400" in train(env=lambda: Walk(500), steps=120).summary["inexact"][0]


NAMESAKES = """
import gymnasium as gym
from support.own_code import Walk

class Taxi(Walk): ...
class Namesake(Walk): ...

gym.register("Namesake-v0", Namesake, kwargs={"pay": 7})
"""


@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_a_class_is_not_mistaken_for_an_id_of_the_same_name(monkeypatch):
    Path("namesakes.py").write_text(NAMESAKES)
    monkeypatch.syspath_prepend(Path.cwd())
    namesake = importlib.import_module("namesakes").Namesake
    for number, (env, score) in enumerate(
        [("namesakes:Taxi", 4), (namesake, 4), ("namesakes:Namesake", 28)]
    ):
        assert train(env=env, folder=str(number)).score == dr.evaluate(str(number)).score == score


def test_a_secret_argument_stays_out_of_the_policy():
    def make(api_key):
        return Walk()

    train(env=partial(make, api_key="hush"), folder="a")
    train(env=make, env_kwargs={"api_key": "hush"}, folder="b")
    for path in ("a/config.json", "a/summary.json", "a/policy/policy.json", "b/policy/policy.json"):
        assert "hush" not in Path(path).read_text()


def test_wrappers_apply_in_order_in_training_and_evaluation(cli):
    double = partial(wrappers.TransformReward, func=lambda reward: 2 * reward)
    result = train(wrappers=[double, lambda env: wrappers.ClipReward(env, 0, 1.5)])
    assert {row["episode/return"] for row in dr.read_metrics("run")} == {result.score} == {6}
    flags = "--env", "FrozenLake-v1", "--wrappers", "gymnasium.wrappers:FlattenObservation"
    assert cli("train", "dqn", "--smoke", "--no-video", *flags, "--dir", "flat").status == 0
    assert dr.load_policy("flat").observation_space.shape == (16,)
    assert cli("eval", "flat").status == 0


def test_an_environment_object_is_copied_and_left_alone():
    env = Walk(3)
    assert train(env=env).score == 3
    assert not hasattr(env, "t")


class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(0)

    def observation(self, observation):
        return observation + self.rng.normal()


class Saving(Walk):
    def state_dict(self):
        return {"t": self.t, "rng": self.np_random.bit_generator.state}

    def load_state_dict(self, state):
        self.t, self.np_random.bit_generator.state = state["t"], state["rng"]


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize("inner", [Walk, Saving])
@pytest.mark.parametrize(
    "wrapper",
    [
        partial(wrappers.FrameStackObservation, stack_size=3),
        partial(wrappers.DelayObservation, delay=2),
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.RecordEpisodeStatistics,
        Noisy,
    ],
)
def test_what_a_wrapper_remembers_survives_a_resume(inner, wrapper):
    original, restored = (dr.Envs(lambda: wrapper(inner(5)), 2) for _ in "ab")
    roll(original, 13)
    restored.load_state_dict(saved(original))
    a, b = ([step.for_replay for step in roll(envs, 9)] for envs in (original, restored))
    assert same(a, b)


class Counting(gym.vector.VectorEnv):
    """Natively vectorised. Each copy counts to 3, and spends the next step on its reset."""

    def __init__(self, num_envs=2):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = (
            spaces.Discrete(4),
            Walk.action_space,
        )
        self.observation_space = spaces.MultiDiscrete([4] * num_envs)

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(self.num_envs, int)
        return self.count, {}

    def step(self, actions):
        self.count = (self.count + 1) % 4
        ended = self.count == 3
        return self.count, 1.0 * (self.count > 0), ended, ended & False, {"at": self.count}


class Counter(Walk):
    observation_space, observe, info = spaces.Discrete(4), lambda s: s.t, lambda s: {"at": s.t}


def sync(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([partial(Counter, 3)] * 2, autoreset_mode=mode)


@pytest.mark.parametrize(
    "make",
    [
        sync,
        lambda: gym.vector.AsyncVectorEnv([partial(Counter, 3)] * 2),
        Counting,
        lambda: Counting(),
        *(lambda m=m: wrappers.vector.ClipReward(sync(m), 0, 1) for m in AutoresetMode),
    ],
)
@pytest.mark.parametrize("as_factory", [True, False])
def test_every_valid_step_of_a_vector_environment_is_a_real_transition(make, as_factory):
    with dr.Envs(make, 2) if as_factory else dr.Envs(make()) as envs:
        steps = [envs.step([0, 1]) for _ in range(9)]
    steps = [step for step in steps if step.valid is None][:7]
    assert [step.observation[1] for step in steps] == [0, 1, 2, 0, 1, 2, 0]
    assert [step.next_observation[1] for step in steps] == [1, 2, 3, 1, 2, 3, 1]
    assert [step.info[1]["at"] for step in steps] == [1, 2, 3, 1, 2, 3, 1]
    assert [score for step in steps for score in step.returns] == [3] * 4


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "sync"])
def test_a_vector_environment_sets_the_number_of_copies_and_resumes_exactly(mode):
    make = partial(gym.make_vec, "CartPole-v1", 3, mode, max_episode_steps=9)
    quick = {"warmup": 30, "test_episodes": 4, "video": False, "hidden": (8,), "env": make}
    quick |= {"lr_updates": 20, "epsilon_steps": 50}
    whole = dr.train_agent("dqn", steps=120, folder="whole", **quick)
    dr.train_agent("dqn", steps=66, folder="run", **quick)
    assert dr.train_agent("dqn", steps=120, folder="run", **quick).summary == whole.summary
    a, b = (Path(run, "policy/weights.safetensors").read_bytes() for run in ("whole", "run"))
    assert (whole.config.envs, whole.summary["mean_length"] <= 9, a == b) == (3, True, True)


def test_the_copies_of_a_vector_environment_may_differ():
    envs = SyncVectorEnv([partial(Walk, pay=pay) for pay in (1, 2, 3)])
    assert dr.Envs(envs).step([0, 0, 0]).reward.tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", [None, "sync"])
def test_what_was_set_on_a_vector_environment_stays(mode):
    envs = gym.make_vec("CartPole-v1", 2, mode)
    envs.set_attr("force_mag", 500.0) if mode else setattr(envs, "force_mag", 500.0)
    assert (dr.Envs(envs).step([1, 1]).next_observation[:, 1] > 5).all()


def masked(where, space):
    """Allows one value of each dimension, which changes at every step, and raises on any other."""

    class Masked(Walk):
        action_space = space
        if where == "observation":
            width = sum(dimensions(space))
            observation_space = spaces.Dict(action_mask=spaces.MultiBinary(width))

        def mask(self):
            return [np.arange(size) == self.t % size for size in dimensions(space)]

        def observe(self):
            flat = np.concatenate(self.mask())
            return {"action_mask": flat} if where == "observation" else super().observe()

        def info(self):
            parts = tuple(self.mask())
            return {"action_mask": parts if len(parts) > 1 else parts[0]} if where == "info" else {}

        def step(self, action):
            allowed = [part.argmax() for part in self.mask()]
            assert np.ravel(action - getattr(space, "start", 0)).tolist() == allowed
            return super().step(action)

    if where == "method":
        Masked.action_masks = lambda self: np.concatenate(self.mask()).tolist()
    return lambda: wrappers.TimeLimit(Masked(), 9)


@pytest.mark.parametrize("agent", ["dqn", "efficientzero"])
@pytest.mark.parametrize(
    ("where", "space"),
    [
        ("method", spaces.Discrete(3, start=2)),
        ("observation", spaces.Discrete(3)),
        ("info", spaces.MultiDiscrete([3, 2], start=[-1, 4])),
        ("method", spaces.MultiDiscrete([[7, 8], [3, 2]])),
        ("observation", spaces.MultiBinary(9)),
    ],
    ids=str,
)
def test_no_action_is_illegal_wherever_the_mask_is(agent, where, space):
    result = train(agent, masked(where, space))
    assert result.score == 4
    if where == "observation":
        env = masked(where, space)()
        observation, _ = env.reset()
        for _ in range(4):
            observation, *_ = env.step(result.policy.act(observation))


@pytest.mark.parametrize(
    ("mask", "message"), [([0, 0], "allows no action"), ([0, -np.inf], "a flag for each of 2")]
)
def test_a_mask_that_cannot_be_meant_is_refused(mask, message):
    with pytest.raises(dr.RunError, match=message):
        dr.Envs(walk(action_masks=lambda self: mask))


@given(st.lists(st.integers(1, 7), min_size=1, max_size=5), st.integers(0, 99))
def test_numbering_actions_loses_none_and_keeps_their_masks(sizes, seed):
    rng = np.random.default_rng(seed)
    space = spaces.MultiDiscrete(sizes, start=rng.integers(-3, 3, len(sizes)), seed=seed)
    coding, actions = DiscreteActions(space), np.array([space.sample() for _ in range(8)])
    index = coding.from_env(torch.tensor(actions))
    assert np.array_equal(coding.to_env(index), actions)
    mask = rng.random((8, sum(sizes))) < 0.8
    places = actions - space.start + np.cumsum(sizes) - sizes
    allowed = np.take_along_axis(mask, places, 1).all(1)
    assert np.array_equal(coding.legal(torch.tensor(mask)).gather(1, index).all(1), allowed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "space", "least"),
    [
        ("dqn", spaces.MultiDiscrete([3, 2]), 1),
        ("dqn", spaces.MultiBinary(9), 0.9),
        ("gumbel-muzero", spaces.MultiBinary(2), 1),
        ("gumbel-muzero", spaces.MultiDiscrete([7, 7, 7]), 0.3),  # Guessing earns 0.14.
    ],
    ids=str,
)
def test_several_discrete_actions_are_learned(agent, space, least):
    settings = {"steps": 4800, "envs": 16, "updates_per_step": 1 / 16, "replay_size": 9600}
    settings |= {"batch_size": 128, "lr": 0.01, "return_steps": 1, "test_episodes": 30}
    settings |= {"epsilon_steps": 4800} if agent == "dqn" else {"unroll": 1, "model.value_limit": 1}
    if space.shape == (3,):
        settings |= {"consistency_weight": 0, "search.simulations": 16, "model.move_scale": 1.5}
        settings |= {"search.value_scale": 0.1}
    settings |= {"eval_every": 0, "save_every": 4800}
    assert train(agent, partial(Copy, space), **settings).score >= least


BOX, NOTHING = spaces.Box(0, 9, (1,)), spaces.Box(0, 1, (0,))


@pytest.mark.parametrize("agent", ["dqn", "muzero"])
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (BOX, 3.0),
        (spaces.Box(0, 9, ()), np.ones(1)),
        (spaces.Box(0, 9, (2,)), torch.ones(1, 2, requires_grad=True)),
        (spaces.Discrete(3), np.array([2])),
        (spaces.Dict(a=BOX, b=NOTHING, c=spaces.Dict()), {"a": [1], "b": [], "c": {}}),
        (spaces.Dict({2: BOX, (1, 2): BOX, "a/b": BOX}), {2: [1], (1, 2): [2], "a/b": [3]}),
        (spaces.Tuple([BOX, spaces.Text(9)]), ([1], "go left")),
    ],
    ids=str,
)
def test_an_observation_in_any_usual_form_trains_and_the_loaded_policy_takes_it(
    agent, space, observation
):
    env = walk(observation_space=space, observe=lambda self: observation)
    train(agent, env, steps=44)
    assert train(agent, env, steps=48).summary["inexact"] == []
    assert dr.load_policy("run").act(observation) in (0, 1)


def test_an_agent_reads_the_text_in_its_observations():
    class Told(Copy):
        def reset(self, **options):
            self.observation_space = spaces.Dict(mission=spaces.Text(30))
            side, info = super().reset(**options)
            return {"mission": ["red on blue", "blue on red"][side]}, info

        def step(self, action):
            return {"mission": ""}, *super().step(action)[1:]

    def make():
        env = Told(spaces.Discrete(2))
        env.reset()
        return env

    policy = train(env=make, steps=400, lr=0.01).policy
    assert [policy.act({"mission": text}) for text in ("Red on blue.", "blue on red")] == [0, 1]


@pytest.mark.parametrize(
    "methods",
    [
        {"step": lambda self, action: (np.zeros(2), 0, False, {})},
        {"reset": lambda self, seed, options: np.zeros(3)},
        {"reset": lambda self: np.zeros(2)},
    ],
)
def test_gyms_old_interface_is_named_even_inside_a_wrapper(methods):
    with pytest.raises(dr.RunError, match="old interface") as raised:
        dr.Envs(
            lambda: wrappers.ClipReward(wrappers.FlattenObservation(walk(**methods)()), 0, 1)
        ).step([0])
    assert ".py" not in str(raised.value)


@pytest.mark.parametrize("workers", [0, 1])
def test_info_is_passed_on_from_the_step_that_ended_an_episode(workers):
    env = walk(info=lambda self: {"t": self.t, "lock": threading.Lock()})
    with dr.Envs(partial(env, 2), workers=workers) as envs:
        assert [envs.step([0]).info[0]["t"] for _ in range(3)] == [1, 2, 1]


@pytest.mark.parametrize(
    ("info", "rate"),
    [
        (lambda self: {"is_success": np.float32(self.t == 4)}, 1),
        (lambda self: {"success": np.array([True, False])}, 0),
        (lambda self: {"success": {"grasp": True, "task": torch.tensor(True)}}, 1),
        (lambda self: {}, None),
    ],
)
def test_success_rates_are_logged_where_the_environment_reports_success(info, rate):
    result = train(env=walk(info=info), eval_every=80)
    last = dr.read_metrics("run")[-1]
    found = last.get("episode/success_rate"), last.get("eval/success_rate")
    assert [*found, result.summary.get("success_rate")] == [rate] * 3


@pytest.mark.parametrize(("eval_every", "most"), [(0, 2), (40, 4)])
def test_an_evaluation_opens_no_more_copies_than_training(eval_every, most):
    alive = []

    class Counted(Walk):
        def __init__(self):
            super().__init__()
            alive.append(alive[-1] + 1 if alive else 1)

        def close(self):
            alive.append(alive[-1] - 1)

    train(env=Counted, eval_every=eval_every, eval_episodes=9, test_episodes=9, video=True)
    assert (max(alive), alive[-1]) == (most, 0)


def test_a_tuned_number_of_evaluation_copies_yields_to_the_envs_that_are_asked_for():
    configure, game = find_recipe("muzero").configure, {"env": "Atari100k/Pong"}
    assert (configure(game).eval_envs, configure(game | {"envs": 2}).eval_envs) == (32, None)


def test_a_rig_that_exists_once_trains_without_validation_and_is_scored(caplog):
    rig = Walk()
    assert train(env=lambda: rig, envs=1, eval_every=40).score == 4
    assert "No validation score" in caplog.text


def drawing(render, fps=30):
    return walk(metadata={"render_modes": ["rgb_array"], "render_fps": fps}, render=render)


@pytest.mark.parametrize(
    ("env", "filmed"),
    [
        (drawing(lambda self: np.zeros((20 + 30 * self.t, 40, 3), np.uint8), np.float32(20)), True),
        (lambda: gym.make("CartPole-v1"), True),
        (drawing(lambda self: np.zeros((9, 9, 3), np.uint8), "fast"), False),
        (drawing(lambda self: 1 / 0), False),
        (drawing(lambda self: None), False),
    ],
)
def test_a_video_is_made_if_it_can_be_and_never_costs_the_result(env, filmed, caplog):
    result = train(env=env, video=True)
    assert result.policy is not None
    assert bool(list(Path("run").glob("media/*.mp4"))) == filmed == ("No " not in caplog.text)


CRASHING = """
from support.own_code import crash, train, walk
train(env=walk(metadata={"render_modes": ["rgb_array"]}, render=crash), video=True)
"""


def test_a_renderer_that_kills_the_process_leaves_the_policy_and_the_summary():
    Path("script.py").write_text(CRASHING)
    assert Process("script.py").wait().status < 0
    assert json.loads(Path("run/summary.json").read_text())["score"] == 4
    assert dr.load_policy("run").act([0, 0]) in (0, 1)


def test_an_opponent_that_crashes_costs_only_its_own_games(monkeypatch, caplog):
    pyspiel = pytest.importorskip("pyspiel")
    monkeypatch.setattr(pyspiel, "MCTSBot", crash)
    summary = train("muzero", "OpenSpiel/tic_tac_toe", eval_every=0).summary
    assert ("against_random" in summary, "against_mcts" in summary) == (True, False)
    assert "No games against mcts" in caplog.text

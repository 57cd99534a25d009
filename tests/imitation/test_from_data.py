"""What lifelong and video-action make of demonstrations, and of the observations that follow."""

from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.lifelong.tasks import load_tasks
from deadreckon.data import demos
from deadreckon.data.demos.gathering import expert_demonstrations
from deadreckon.data.demos.splits import digest, divide
from deadreckon.envs.experts import expert_of, record
from deadreckon.envs.making import EnvMaker
from deadreckon.imitation import live
from deadreckon.imitation.corpus import load_corpus
from deadreckon.imitation.examples import Examples
from deadreckon.imitation.policy import ChunkPolicy

from support.demonstrations import lerobot, robomimic

AGENTS = {
    "lifelong": {"steps": 4, "model.hidden": 8, "model.channels": 4, "checks": 1},
    "video-action": {
        "steps": 1,
        "lr_updates": 1,
        "sampling_steps": 1,
        "chunk": 2,
        "execute": 1,
        "model.width": 32,
        "model.layers": 1,
        "model.channels": 4,
        "model.image_size": 16,
    },
}
STEPS = np.arange(4.0)[:, None]
SKY = np.broadcast_to(np.arange(0, 240, 15, dtype=np.uint8)[:, None, None], (16, 16, 3))


class Table(gym.Env):
    """It shows `frame`, and asks for something else after two steps."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, frame=SKY, joint=0.5):
        self.seen = {"front": frame, "joint": np.float32([joint])}
        high = 255 if frame.dtype == np.uint8 else 1
        front = gym.spaces.Box(0, high, frame.shape, frame.dtype)
        self.observation_space = gym.spaces.Dict(front=front, joint=gym.spaces.Box(-99, 99, (1,)))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.seen, {"instruction": "reach"}

    def step(self, action):
        self.time += 1
        info = {"success": self.time == 4} | ({"instruction": "lift"} if self.time == 2 else {})
        return self.seen, 0.0, self.time == 4, False, info

    def expert_action(self):
        return np.float32([self.time / 4])


ENVS = {
    "Upright": {},
    "Flipped": {"frame": SKY[::-1]},
    "Floats": {"frame": np.float32(SKY / 255).transpose(2, 0, 1)},
    "Degrees": {"joint": 29},
}
for _name, _options in ENVS.items():
    gym.register(f"Table{_name}-v0", Table, disable_env_checker=True, kwargs=_options)


def write(frame=SKY, libero=False, **more):
    episode = {"front": np.stack([frame] * 4), "joint": STEPS / 4, "action": np.cos(STEPS)}
    demos.write("demos.hdf5", [episode | more] * 4)
    if libero:
        with h5py.File("demos.hdf5", "a") as file:
            file["data"].attrs["macros_image_convention"] = "opengl"
    return "demos.hdf5"


def configure(agent, data, env=None, **settings):
    if env:
        settings["env"] = [f"Table{env}-v0"] if agent == "lifelong" else f"Table{env}-v0"
    return find_recipe(agent).configure({**AGENTS[agent], "data": [str(data)], **settings})


def untrained(agent, data, env=None, **settings):
    """The policy that a run would start with, and its training episodes."""
    config = configure(agent, data, env, **settings)
    run = find_recipe(agent).build(config, torch.device("cpu"))
    return run.policy, run.corpus.train


def inputs_of(episodes, *asked):
    return [*load_corpus(configure("video-action", "any", inputs=asked), episodes).inputs]


@pytest.fixture(scope="module", params=AGENTS)
def run(request, tmp_path_factory):
    """A run on LIBERO's kind of data, whose frames are stored upside down."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("trained"))
        patch.setattr("deadreckon.agents.lifelong.results.heat_map", lambda _: None)
        settings = {"data": [write(SKY[::-1], libero=True)], "video": False, "batch_size": 2}
        dr.train_agent(request.param, folder="run", **AGENTS[request.param], **settings)
        return Path("run").absolute()


def encoded(run, observation):
    """What a saved policy's network is given when it acts on `observation`."""
    policy, seen = dr.load_policy(run), []
    convert = policy.module.as_trained
    policy.module.as_trained = lambda batch: seen.append(convert(batch)) or seen[0]
    policy.act(observation)
    return seen[0]["front"][0, -1]


@pytest.mark.parametrize(
    "form",
    [np.array, np.float32, lambda frame: frame / 255, lambda frame: frame.transpose(2, 0, 1) / 255],
)
def test_act_takes_an_image_in_any_usual_form_and_turns_it_as_training_did(run, form):
    assert np.array_equal(encoded(run, {"front": form(SKY[::-1]), "joint": [0.5]}), SKY)


def test_scoring_in_an_upright_environment_does_not_turn_its_frames_over(monkeypatch):
    gym.register("TableDeclared-v0", type("Declared", (Table,), {"metadata": {"upright": True}}))
    settings = {"data": [write(SKY[::-1], libero=True)], "video": False, "batch_size": 2}
    dr.train_agent("video-action", folder="run", **AGENTS["video-action"], **settings)
    seen, convert = [], ChunkPolicy.as_trained
    monkeypatch.setattr(
        ChunkPolicy, "as_trained", lambda *given: seen.append(convert(*given)) or seen[-1]
    )
    dr.evaluate("run", env="TableDeclared-v0", episodes=1)
    assert np.array_equal(seen[0]["front"][0, -1], SKY)


def test_act_refuses_an_image_that_is_already_normalised(run):
    with pytest.raises(dr.InputError, match="'front' cannot be used: its pixels run from -1"):
        dr.load_policy(run).act({"front": SKY / 128 - 1, "joint": [0.5]})


def test_an_observation_far_outside_training_warns_once_by_name(run, caplog):
    policy = dr.load_policy(run)
    policy.act({"front": SKY, "joint": [1.5]})
    assert not caplog.text
    for _ in range(2):
        policy.act({"front": SKY, "joint": [29]})
    assert caplog.text.count("'joint' is far outside its range in training") == 1


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("libero", "env", "turns", "warning"),
    [
        (True, "Flipped", True, None),
        (True, "Upright", False, None),
        (False, "Floats", False, None),
        (False, "Flipped", False, "'front' looks upside down"),
        (False, "Degrees", False, "'joint' is far outside"),
    ],
)
def test_an_environment_is_compared_with_the_data_before_training(
    agent, libero, env, turns, warning, caplog
):
    policy, _ = untrained(agent, write(SKY[::-1] if libero else SKY, libero), env)
    assert ("front" in policy.upside_down) == turns
    found = [text for text in caplog.messages if "looks" in text or "outside" in text]
    assert [warning in text for text in found] == [True] * bool(warning)
    if not warning:
        seen = dr.nested.stack([gym.make(f"Table{env}-v0").reset()[0]])
        assert np.array_equal(policy.as_trained({"front": seen["front"][None]})["front"][0, 0], SKY)


@pytest.mark.parametrize(
    ("libero", "down", "across", "how"),
    [
        (False, 1, 1, None),
        (False, 1, -1, "mirrored"),
        (False, -1, -1, "upside down"),
        (True, -1, 1, None),
        (True, -1, -1, "mirrored"),
    ],
)
def test_a_mirrored_camera_is_noticed_too(libero, down, across, how, caplog):
    corner = SKY // 2 + SKY.swapaxes(0, 1) // 2
    episodes = demos.read(write(corner[::-1] if libero else corner, libero))
    start = {"front": corner[::down, ::across]}
    live.upside_down(episodes, {"front": episodes.fields["front"]}, start, upright=False)
    found = [text for text in caplog.messages if "looks" in text]
    assert [f"looks {how} against" in text for text in found] == [True] * bool(how)


def test_an_experts_own_camera_is_a_camera_in_any_layout():
    (episode,) = expert_demonstrations(EnvMaker("TableFloats-v0"), 1)
    assert np.array_equal(episode.read("front", 0), SKY)


def test_labels_are_no_inputs_unless_they_are_asked_for(caplog):
    names = "observation.state", "observation.is_first", "is_last", "discount", "expert_gain"
    found = demos.read(lerobot("set", [dict.fromkeys(names, STEPS) | {"action": -STEPS}]))
    assert inputs_of(found) == ["state"]
    assert caplog.messages[0] == "Inputs: state [1]."
    assert caplog.messages[1].count("(it is a label)") == 4
    assert inputs_of(found, "discount") == ["discount"]


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("other", "differs"), [("Red on blue.", False), ("blue on red", True), ("blue_on_red", True)]
)
def test_instructions_that_differ_only_in_their_order_are_told_apart(agent, other, differs):
    policy, _ = untrained(agent, write(instruction=["red on blue", other] * 2))
    assert torch.equal(*policy.instructions(["red on blue", other])) != differs


def test_an_input_that_equals_the_action_is_named_whatever_it_is_called(caplog):
    inputs_of(demos.read(write(command=np.cos(STEPS))))
    assert "'command' equals the action" in caplog.text


@pytest.mark.parametrize("agent", AGENTS)
def test_an_older_run_keeps_its_inputs_and_their_scale(agent):
    more = {"datagen_info/target": STEPS * [1e3, 1], "depth": np.zeros((4, 16, 16), np.float32)}
    data = write(grey=np.stack([SKY[..., 0]] * 4), instruction=[*"aabb"], **more)
    policy, _ = untrained(agent, data)
    assert ([*policy.state], [*policy.views]) == (["joint"], ["depth", "front", "grey"])

    policy, _ = untrained(agent, data, kept=("data as stored", "unchecked data"))
    assert list(policy.state) == ["datagen_info.target", "depth", "grey", "joint"]
    assert list(policy.instructions.numbers) == ["a"]
    widest, other = policy.state["datagen_info.target"].scale
    assert other == pytest.approx(widest / 100)


def test_each_step_is_taught_with_the_instruction_that_it_had():
    env = gym.make("TableUpright-v0")
    demos.write("told.hdf5", record(env, expert_of(env, ""), 3, seed=0))
    for agent in AGENTS:
        policy, train = untrained(agent, "told.hdf5")
        assert policy.taught == ["reach", "lift"]
        told = Examples(policy, train)[np.arange(4)].instruction
        assert np.array_equal(told, policy.instructions(["reach", "reach", "lift", "lift"]))


def masked(**masks):
    with h5py.File(robomimic("lift.hdf5", lengths=[3] * 8), "a") as file:
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{n}" for n in numbers], "S")
    return "lift.hdf5"


def numbers(episodes):
    return sorted(int(episode.name.removeprefix("demo_")) for episode in episodes)


@pytest.mark.parametrize(
    ("masks", "parts"),
    [
        ({"train": [0, 1], "valid": [2], "test": [3, 4]}, [[0, 1], [2], [3, 4]]),
        ({"train": [0, 1, 2], "valid": [5, 6, 7], "better": [3]}, [[0, 1, 2], [6], [5, 7]]),
        ({"valid": [0, 1]}, [[2, 3, 4, 5, 6, 7], [1], [0]]),
    ],
)
def test_a_data_sets_own_splits_are_kept_whatever_the_seed(masks, parts):
    found = demos.read(masked(**masks))
    for seed in 0, 1:
        assert [*map(numbers, divide(found, [0.8, 0.1, 0.1], seed, digest))] == parts
    for agent in AGENTS:
        assert numbers(untrained(agent, "lift.hdf5")[1]) == parts[0]


def test_a_part_that_the_data_set_lacks_comes_out_of_training():
    found = demos.read(masked(train=[0, 1, 2], valid=[7]))
    train, validation, test = map(numbers, divide(found, [0.8, 0.1, 0.1], 0, digest))
    assert (sorted(train + validation), len(validation), test) == ([0, 1, 2], 1, [7])


def test_with_an_environment_lifelong_still_trains_only_on_the_training_split():
    data = masked(train=[1, 2], valid=[3])
    assert numbers(load_tasks(configure("lifelong", data, "Upright", inputs=["front"])).train) == [
        1,
        2,
    ]

import ctypes.util
import importlib.util
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from deadreckon.data import demos
from deadreckon.data.demos.recorded_env import recorded_env
from deadreckon.envs.making import EnvMaker, make_env

needs_robosuite = pytest.mark.skipif(
    not importlib.util.find_spec("robosuite"), reason="needs robosuite"
)


def raw(task, episodes):
    """A file as robosuite's own recorder writes it, from (states, model) pairs."""
    with h5py.File("raw.hdf5", "w") as file:
        data = file.create_group("data")
        info = json.dumps({"env_name": task, "robots": ["Panda"]} if task else {})
        data.attrs.update(env=task, env_info=info, repository_version="1.5.1")
        for number, (states, model) in enumerate(episodes, 1):
            demo = data.create_group(f"demo_{number}")
            demo["states"], demo["actions"] = states, np.ones((len(states), 7))
            demo.attrs["model_file"] = model


def test_a_raw_file_says_how_to_get_its_observations():
    raw("Lift", [(np.zeros((2, 32)), "")])
    assert "deadreckon data convert raw.hdf5" in demos.read("raw.hdf5").notes[0]
    assert recorded_env(["raw.hdf5"]) is None
    demos.write("own.hdf5", [{"states": np.zeros((2, 32))}])
    assert demos.read("own.hdf5").notes == []


@pytest.mark.slow
@needs_robosuite
@pytest.mark.parametrize("cameras", [{}, {"agentview": [32, 40]}], ids=["numbers", "pictures"])
def test_rebuilt_observations_are_those_that_were_seen(cli, cameras):
    """The door's place differs in each episode, and is in the model and not in the states."""
    if cameras and not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    episodes, seen = [], []
    arguments = {"all_fields": True, "cameras": cameras}
    with make_env(EnvMaker("robosuite/Door", arguments)) as env:
        sim = env.unwrapped._world.sim
        for seed in 1, 2:
            seen.append([env.reset(seed=seed)[0]])
            states = [sim.get_state().flatten()]
            for _ in range(2):
                seen[-1].append(env.step(np.full(7, 0.5))[0])
                states.append(sim.get_state().flatten())
            # No file that a model names is opened.
            episodes.append((states, sim.model.get_xml().replace(' file="', ' file="/absent')))
    raw("Door", episodes)
    flags = ["--cameras", *cameras, "--size", 32, 40] if cameras else []
    ended = cli("data", "convert", "raw.hdf5", "new.hdf5", *flags)
    assert ended.status == 0, ended.err
    found = demos.read("new.hdf5")
    assert (found.notes, found[0].fps) == ([], 20)
    assert set(found.fields) == {*seen[0][0], "action"} - {"robot0_joint_acc"}
    for episode, steps in zip(found, seen, strict=True):
        for name in found.fields.keys() - {"action"}:
            error = np.abs(episode.read(name) - np.array([step[name] for step in steps], float))
            assert error.mean() < 1 if name.endswith("image") else error.max() < 0.003, name
    assert np.abs(found[0].read("object", 0) - found[1].read("object", 0))[:3].max() > 0.005
    assert recorded_env(["new.hdf5"])[1].get("cameras", {}) == cameras


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ("", "", "names no environment"),
        ("mine:Lift", "", "not one of robosuite's own tasks"),
        ("Wipe", "", "more than the recorded states"),
        pytest.param("Lift", "<mujoco/>", "this scene's has 32 numbers", marks=needs_robosuite),
        pytest.param("Lift", "<mujoco", "is not XML", marks=needs_robosuite),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_with_the_cause(cli, task, model, message):
    raw(task, [(np.zeros((2, 9)), model)])
    ended = cli("data", "convert", "raw.hdf5", "new.hdf5")
    assert (ended.status, list(Path().iterdir())) == (2, [Path("raw.hdf5")])
    assert message in ended.err

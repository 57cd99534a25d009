import importlib.util
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.data import demos
from deadreckon.data.demos.recorded_env import recorded_env
from deadreckon.envs.making import EnvMaker, make_env

from support.demonstrations import robomimic, sample

needs_robosuite = pytest.mark.skipif(
    not importlib.util.find_spec("robosuite"), reason="needs robosuite"
)
FLAT = {"type": "OSC_POSE", "kp": 150, "damping": 1, "control_delta": True, "interpolation": None}
ARM = {**FLAT, "input_ref_frame": "world", "gripper": {"type": "GRIP"}}
COMPOSITE = {"type": "BASIC", "body_parts": {"right": ARM}}
DISPLAY = {"has_renderer": True, "use_camera_obs": True, "camera_names": ["agentview"]}


def file(path="data.hdf5", name="Lift", version=None, **options):
    stored = {"env_name": name, "type": 1, "env_kwargs": {"robots": ["Panda"], **options}}
    stored |= {"env_version": version} if version else {}
    return str(robomimic(path, env_args=json.dumps(stored)))


def built(path):
    name, arguments = recorded_env([path])
    return make_env(EnvMaker(name, json.loads(json.dumps(arguments))))


def test_data_that_names_no_environment_gives_none():
    demos.write("ours.hdf5", [{"state": np.ones((3, 2))}])
    assert recorded_env(["ours.hdf5", str(robomimic("bare.hdf5")), str(sample("minari"))]) is None


def test_our_own_recordings_name_their_id():
    demos.write("ours.hdf5", [{"state": np.ones((3, 2))}], env="robosuite/Can-pixels")
    assert recorded_env(["ours.hdf5"]) == ("robosuite/Can-pixels", {})


def test_only_what_describes_the_simulation_is_passed_on(caplog):
    others = {"placement_initializer": "mine:Sampler", "xml_file": "scene.xml", "task": "Door"}
    path = file(version="1.5.1", controller_configs=COMPOSITE, **DISPLAY, **others)
    arguments = {"robots": ["Panda"], "controller_configs": COMPOSITE, "all_fields": True}
    assert recorded_env([path]) == ("robosuite/Lift", arguments)
    assert all(key in caplog.text for key in others)
    assert not any(key in caplog.text for key in DISPLAY)


def test_cameras_are_those_that_have_frames_at_their_size():
    with h5py.File(file(**DISPLAY), "r+") as root:
        for demo in root["data"].values():
            demo.move("obs/front", "obs/sideview_image")
    name, arguments = recorded_env(["data.hdf5"])
    assert (name, arguments["cameras"]) == ("robosuite/Lift-pixels", {"sideview": [16, 20]})


def test_files_must_agree():
    Path("all").mkdir()
    file("all/a.hdf5", control_freq=20)
    file("all/b.hdf5", control_freq=20, **DISPLAY)
    robomimic("all/c.hdf5")
    assert recorded_env(["all"])[0] == "robosuite/Lift"
    with pytest.raises(InputError, match=r"a\.hdf5 and slow\.hdf5 .*control_freq"):
        recorded_env(["all", file("slow.hdf5", control_freq=10)])
    with pytest.raises(InputError, match="robosuite/Lift and robosuite/Door"):
        recorded_env(["all", file(name="Door")])


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ('{"env_name": "Hopper-v5", "type": 2}', "'Hopper-v5', which is not one of robosuite's"),
        ('{"env_name": "mine:Lift"}', "not one of robosuite's"),
        ('{"env_name": ["Lift"]}', "not one of robosuite's"),
        ('{"env_name": "Lift", "env_kwargs": [1]}', "env_kwargs must be a JSON object"),
        ('{"env_name": "Lift", "env_kwargs": {"controller_configs": "a/b.json"}}', "plain names"),
        ('{"env_name": "Lift", "env_kwargs": {"robots": ["mine:Arm"]}}', "plain names"),
        ('{"env_name": "Lift", "env_kwargs": {"table_friction": [NaN]}}', "only numbers"),
        ('{"env_name": ', "env_args must be a JSON object"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_cause(stored, cause):
    with pytest.raises(InputError, match=rf"data\.hdf5.*{cause}"):
        recorded_env([str(robomimic("data.hdf5", env_args=stored))])


@pytest.mark.slow
@needs_robosuite
def test_a_new_file_decides_the_robot_the_controller_and_the_rate():
    arm = {**ARM, "type": "OSC_POSITION", "output_max": [0.05] * 3, "output_min": [-0.05] * 3}
    controller = {"type": "BASIC", "body_parts": {"right": arm}}
    options = {"robots": ["UR5e"], "controller_configs": controller, "control_freq": 10}
    with built(file(version="1.5.1", **options, **DISPLAY)) as env:
        env.reset(seed=0)
        seen, *_ = env.step(np.zeros(4))
        assert (env.action_space.shape, seen["robot0_joint_pos"].shape) == ((4,), (6,))
        assert env.unwrapped._world.sim.data.time == pytest.approx(0.1)
        assert env.metadata["render_fps"] == 10
    assert seen["object"][-3:] == pytest.approx(seen["object"][:3] - seen["robot0_eef_pos"], 1e-4)


@pytest.mark.slow
@needs_robosuite
def test_an_old_file_keeps_absolute_actions_and_the_old_sign_of_the_cubes_offset():
    with built(file(controller_configs={**FLAT, "control_delta": False})) as env:
        env.reset(seed=0)
        target = np.array([0, 0.1, 1.05, *[np.pi / 2**0.5] * 2, 0, -1], np.float32)
        assert target in env.action_space
        first, *_, seen = (env.step(target)[0] for _ in range(20))
    assert seen["robot0_eef_pos"] == pytest.approx(target[:3], abs=0.01)
    assert first["robot0_eef_vel_lin"][1] > 0.1
    assert seen["object"][-3:] == pytest.approx(seen["robot0_eef_pos"] - seen["object"][:3], 1e-4)


@needs_robosuite
def test_an_old_file_has_an_objects_pose_before_its_pose_in_the_hand():
    with built(file(name="PickPlaceCan", version="1.4.1", controller_configs=FLAT)) as env:
        seen, _ = env.reset(seed=0)
    distance = np.linalg.norm(seen["object"][:3] - seen["robot0_eef_pos"])
    assert seen["object"][2] == pytest.approx(0.86, abs=0.02)  # It stands in the bin.
    assert np.linalg.norm(seen["object"][7:10]) == pytest.approx(distance, abs=1e-4)

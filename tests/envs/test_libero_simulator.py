"""Against the real LIBERO, where it is installed as docs/suites.md says."""

import gc
import importlib.util
import multiprocessing
import sys
from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.envs.libero_suites import SUITES, tasks
from deadreckon.envs.libero_tasks import _load_libero, _read_states
from deadreckon.envs.making import make_env

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libero"), reason="needs LIBERO: see docs/suites.md"
)

TASK = tasks("spatial")[4]  # Its drawer starts open, which takes a draw before the furniture's.
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (3, 7)).astype(np.float32)
ACTIONS[:, 6] = 1  # The gripper closes.


@pytest.fixture(scope="module", autouse=True)
def _make_way_for_the_stand_in():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "libero"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def env():
    with make_env(TASK.env) as env:
        yield env


def files_of(task):
    folder = _load_libero()[0].get_libero_path
    scene = Path(folder("bddl_files"), SUITES[task.suite], f"{task.name}.bddl")
    return scene, Path(folder("init_states"), SUITES[task.suite], f"{task.name}.pruned_init")


def play(env, state):
    env.set_wrapper_attr("initial_state", state)
    return [env.reset()[0], *(env.step(action)[0] for action in ACTIONS)]


def test_every_task_has_its_scene_and_50_initial_states():
    for task in (task for suite in SUITES for task in tasks(suite)):
        scene, states = files_of(task)
        assert scene.is_file()
        assert len(_read_states(states)) == 50


def test_an_episode_after_another_is_that_of_liberos_own_evaluation(env):
    from robosuite.utils.transform_utils import quat2axisangle

    play(env, 1)
    ours = play(env, 7)
    scene, states = files_of(TASK)
    theirs = _load_libero()[1].OffScreenRenderEnv(bddl_file_name=str(scene))
    # Each hard reset lists the drawer's sampler once more, which shifts the furniture's draws.
    theirs.env.object_property_initializers.clear()
    np.random.seed(7)
    theirs.reset()
    theirs.set_init_state(_read_states(states)[7])
    steps = [theirs.step(action)[0] for action in [*np.zeros((5, 7)), *ACTIONS.astype(float)]]
    theirs.close()
    for seen, raw in zip(ours, steps[4:], strict=True):
        assert seen in env.observation_space
        assert np.array_equal(seen["agentview_rgb"], raw["agentview_image"][::-1])
        assert np.array_equal(seen["eye_in_hand_rgb"], raw["robot0_eye_in_hand_image"][::-1])
        assert np.array_equal(seen["joint_states"], np.float32(raw["robot0_joint_pos"]))
        assert np.array_equal(seen["gripper_states"], np.float32(raw["robot0_gripper_qpos"]))
        pose = [*raw["robot0_eef_pos"], *quat2axisangle(raw["robot0_eef_quat"])]
        assert seen["ee_states"] == pytest.approx(pose, abs=1e-6)


def test_a_hand_that_goes_down_appears_lower_in_the_picture(env):
    env.set_wrapper_attr("initial_state", 0)
    before = env.reset()[0]["agentview_rgb"].astype(int)
    rows = []
    for _ in range(2):
        for _ in range(4):
            seen = env.step(np.float32([0, 0, -1, 0, 0, 0, 0]))[0]["agentview_rgb"]
        rows.append(np.nonzero(np.abs(seen - before).max(-1) > 60)[0].mean())
    assert rows[0] < rows[1] < 64
    assert np.array_equal(env.unwrapped.render(), seen)


def test_turning_the_stove_on_succeeds_and_neither_its_flame_nor_a_closed_copy_leaves_a_trace(env):
    expected = play(env, 0)
    with make_env("LIBERO/goal_7") as stove:
        first, _ = stove.reset(seed=0)
        assert stove.step(ACTIONS[0])[1:3] == (0, False)
        stove.unwrapped._simulator.world.sim.data.set_joint_qpos("flat_stove_1_button", 1.0)
        _, reward, terminated, _, info = stove.step(ACTIONS[0])
        assert (reward, terminated, info["success"]) == (1, True, True)
        np.testing.assert_equal(stove.reset(seed=0)[0], first)
    env.step(ACTIONS[0])
    del stove
    gc.collect()
    np.testing.assert_equal(play(env, 0), expected)


def test_envs_resume_exactly_in_another_process(monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    with dr.Envs(TASK.env, seed=3) as envs:
        envs.step(ACTIONS[:1])
        state = envs.state_dict()
        envs.step(ACTIONS[1:2])
        expected = envs.observation
    with dr.Envs(TASK.env, seed=3, workers=1) as envs:
        envs.load_state_dict(state)
        envs.step(ACTIONS[1:2])
        np.testing.assert_equal(envs.observation, expected)


def test_the_recipe_learns_a_task_and_its_policy_takes_liberos_own_observations():
    task, rng = tasks("spatial")[0], np.random.default_rng(0)
    with make_env(task.env) as ours:
        steps = [ours.reset(seed=0)[0], *(ours.step(action)[0] for action in ACTIONS)]
    episodes = [dr.nested.stack(steps) | {"action": rng.uniform(-1, 1, (4, 7))} for _ in range(2)]
    Path("sets", task.demonstrations).parent.mkdir(parents=True)
    dr.demos.write(Path("sets", task.demonstrations), episodes)
    brief = {"steps": 4, "batch_size": 2, "checks": 1, "episode_limit": 2, "video": False}
    brief |= {"test_episodes": 2, "validation_episodes": 1, "model.language": "words"}
    suite = {"suite": "libero_spatial", "data": "sets", "tasks": 1}
    result = dr.train_agent("lifelong", folder="run", **suite, **brief)
    assert result.summary["measure"] == "success rate over 2 unseen episodes of 1 task"

    theirs = _load_libero()[1].OffScreenRenderEnv(bddl_file_name=str(files_of(task)[0]))
    raw = theirs.reset()
    theirs.close()
    seen = {
        "agentview_rgb": raw["agentview_image"][::-1],
        "eye_in_hand_rgb": raw["robot0_eye_in_hand_image"][::-1],
        "joint_states": raw["robot0_joint_pos"],
        "gripper_states": raw["robot0_gripper_qpos"],
    }
    assert np.array_equal(dr.load_policy("run").act(raw), dr.load_policy("run").act(seen))

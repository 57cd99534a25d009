import gc
import json
import multiprocessing
import pickle
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from deadreckon import Envs, InputError
from deadreckon.data import demos
from deadreckon.envs.libero_suites import SUITES, TASK_ORDERS, tasks
from deadreckon.envs.making import EnvMaker, make_env

from support import demonstrations

TASK = tasks("long")[3]
STATES = np.array([[0, n / 100 - 0.2, 0, 1] for n in range(50)])
STATES_FILE = Path(f"init/libero_10/{TASK.name}.pruned_init")
FORWARD = np.array([1, 0, 0, 0, 0, 0, -1], np.float32)


@pytest.fixture
def libero(monkeypatch):
    """The stand-in, set up with one task."""
    monkeypatch.syspath_prepend(Path(demonstrations.__file__).with_name("stand_ins"))
    monkeypatch.setenv("LIBERO_CONFIG_PATH", str(Path.cwd()))
    Path("config.yaml").write_text("bddl_files: scenes\ninit_states: init")
    for file in STATES_FILE, Path(f"scenes/libero_10/{TASK.name}.bddl"):
        file.parent.mkdir(parents=True)
        file.touch()
    torch.save(STATES, "new.zip")
    # The published files were pickled under NumPy 1, whose modules had other names.
    with zipfile.ZipFile("new.zip") as new, zipfile.ZipFile(STATES_FILE, "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "libero"]:
        del sys.modules[name]


def test_the_tasks_and_their_orders_are_the_published_ones(public_data):
    published = json.loads((public_data / "libero_instructions/libero_tasks.json").read_text())
    for suite, folder in SUITES.items():
        theirs = [(task["name"], task["instruction"]) for task in published["suites"][folder]]
        assert [(task.name, task.instruction) for task in tasks(suite)] == theirs
    assert [list(order) for order in TASK_ORDERS] == published["task_orders"]


def test_an_order_rearranges_tasks_that_keep_their_ids_and_files():
    assert [len(tasks(suite)) for suite in SUITES] == [10, 10, 10, 10, 90]
    first = tasks("goal", order=3)[0]
    assert first.env == "LIBERO/goal_7"
    assert first.demonstrations == "libero_goal/turn_on_the_stove_demo.hdf5"
    for suite, order, cause in ("goal", 21, "0 to 20"), ("90", 1, "only"), ("gaol", 0, "'goal'"):
        with pytest.raises(InputError, match=cause):
            tasks(suite, order)


def test_frames_are_as_the_reader_gives_those_that_libero_stored(libero):
    with make_env(TASK.env) as env:
        seen, _ = env.reset(seed=0)
        assert seen in env.observation_space
        raw = env.unwrapped._raw
    with h5py.File(demonstrations.libero("task.hdf5", TASK.instruction), "r+") as file:
        for demo in file["data"].values():
            steps = len(demo["actions"])
            demo["obs/agentview_rgb"] = [raw["agentview_image"]] * steps
            demo["obs/eye_in_hand_rgb"] = [raw["robot0_eye_in_hand_image"]] * steps
    for camera in "agentview_rgb", "eye_in_hand_rgb":
        assert np.array_equal(seen[camera], demos.read("task.hdf5")[0].read(camera, [0])[0])
    assert seen["agentview_rgb"].shape == (128, 128, 3)
    assert (seen["agentview_rgb"][0] == 255).all()


def test_fixed_states_can_be_played_in_order_and_have_settled(libero):
    with make_env(TASK.env) as env:
        for number in 0, 1, 19, 49:
            env.set_wrapper_attr("initial_state", number)
            (seen, info), (again, _) = env.reset(seed=1), env.reset(seed=2)
            assert info == {"instruction": TASK.instruction, "initial_state": number}
            assert seen["joint_states"][:4] == pytest.approx(STATES[number] - [0, 0, 0, 0.05])
            assert seen["ee_ori"] == pytest.approx([np.pi + STATES[number, 1], 0, 0])
            assert np.array_equal(seen["agentview_rgb"], again["agentview_rgb"])
        for number in 50, -1, 1.0:
            env.set_wrapper_attr("initial_state", number)
            with pytest.raises(InputError, match="from 0 to 49"):
                env.reset()


def test_a_reset_forgets_the_last_episode_and_draws_only_what_it_returns(libero):
    with make_env(EnvMaker(TASK.env, {"initial_state": 3})) as env:
        first, _ = env.reset()
        env.step(FORWARD)
        world = env.unwrapped._simulator.world
        builds, frames = world.builds, world.sim.frames
        again, _ = env.reset()
        assert (world.builds, world.sim.frames) == (builds, frames + 2)
    np.testing.assert_equal(again, first)


def test_a_copy_that_is_closed_or_dropped_leaves_the_frames_of_another_alone(libero):
    closed, dropped, env = (make_env(TASK.env) for _ in range(3))
    with env:
        env.reset(seed=0)
        closed.close()
        env.step(FORWARD)
        del closed, dropped
        gc.collect()
        assert env.step(FORWARD)[0]["agentview_rgb"].all()


@pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="needs fork")
def test_a_worker_that_would_wait_for_its_parents_drawing_threads_is_refused(libero, monkeypatch):
    make_env(TASK.env).close()
    monkeypatch.delenv("LP_NUM_THREADS", raising=False)
    with pytest.raises(InputError, match="forked after OpenGL had started"):
        Envs(TASK.env, workers=1)
    monkeypatch.setenv("LP_NUM_THREADS", "0")
    with Envs(TASK.env, workers=1) as envs:
        assert envs.observation["agentview_rgb"].all()


def test_the_first_import_asks_nothing(libero, capsys):
    Path("config.yaml").unlink()
    keyboard = sys.stdin  # pytest's, which raises an error if it is read.
    make_env(TASK.env).close()
    assert Path("config.yaml").exists()
    assert (sys.stdin, capsys.readouterr().out) == (keyboard, "")


def test_the_seed_alone_picks_a_start_and_leaves_the_global_generator_alone(libero):
    np.random.seed(0)
    with make_env(TASK.env) as env:
        starts = [env.reset(seed=seed) for seed in (0, 1, 2, 0)]
    assert len({info["initial_state"] for _, info in starts}) == 3
    assert all(np.array_equal(value, starts[3][0][key]) for key, value in starts[0][0].items())
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_an_episode_ends_on_success_or_after_600_steps_beside_another_copy(libero):
    with make_env(TASK.env) as env, make_env(EnvMaker(TASK.env, {"pixels": 8})) as idle:
        env.reset(seed=0)
        idle.reset(seed=0)
        *_, before, last = (env.step(0.95 * FORWARD) for _ in range(11))
        assert (*before[1:3], before[4]["success"]) == (0, False, False)
        assert (*last[1:3], last[4]["success"]) == (1, True, True)
        assert last[0]["agentview_rgb"].all()
        assert [idle.step(0 * FORWARD)[3] for _ in range(600)].index(True) == 599
        env.close()


def test_what_is_missing_or_damaged_is_named(libero):
    with pytest.raises(InputError, match=r"libero_goal.*bddl does not exist"):
        make_env("LIBERO/goal_0")
    Path(f"scenes/libero_10/{TASK.name}.bddl").write_text("bowl.msh")
    with pytest.raises(InputError, match=r"cannot build its scene .*bowl\.msh"):
        make_env(TASK.env)
    STATES_FILE.write_bytes(pickle.dumps(Path("not an array"), protocol=2))
    with pytest.raises(InputError, match="not an array of LIBERO's initial states"):
        make_env(TASK.env)
    with pytest.raises(InputError, match="pixels must be"):
        make_env(EnvMaker(TASK.env, {"pixels": 0}))


def test_without_libero_the_message_says_where_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "libero", None)
    with pytest.raises(InputError, match="needs the libero package"):
        make_env("LIBERO/90_89")

import ctypes.util
import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.envs.experts import expert_of, record
from deadreckon.envs.making import EnvMaker, make_env
from deadreckon.envs.robosuite_tasks import TASKS
from deadreckon.envs.robosuite_world import load_robosuite

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("robosuite"), reason="needs robosuite")


def play(env, seed, steps=4):
    actions = np.random.default_rng(seed).uniform(-1, 1, (steps, *env.action_space.shape))
    seen = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)]
    assert all(observation in env.observation_space for observation in seen)
    return {key: np.array([observation[key] for observation in seen]) for key in seen[0]}


def same(one, other):
    return all(np.array_equal(one[key], other[key]) for key in one)


@pytest.fixture(scope="module")
def lift():
    with make_env("robosuite/Lift") as env:
        yield env


@pytest.mark.slow
def test_lift_has_robomimics_fields_and_horizon(lift):
    shapes = {key: space.shape for key, space in lift.observation_space.items()}
    hand = {"robot0_eef_pos": (3,), "robot0_eef_quat": (4,), "robot0_gripper_qpos": (2,)}
    assert shapes == {"object": (10,), **hand}
    assert (lift.action_space.shape, lift.spec.max_episode_steps) == ((7,), 400)


def test_the_expert_lifts_the_cube_and_success_ends_the_episode(lift):
    for episode in record(lift, expert_of(lift, ""), 4, seed=0, failures=True):
        assert episode["reward"].sum() == episode["reward"][-1] == 1
        assert len(episode["reward"]) < 50
        assert episode["object"][-1, 2] > 0.83


def test_an_episode_depends_on_neither_the_copy_nor_the_episodes_before(lift):
    next(record(lift, expert_of(lift, ""), 1, seed=0))
    with make_env("robosuite/Lift") as fresh:
        assert same(play(fresh, 1), play(lift, 1))
    assert not same(play(lift, 1, steps=0), play(lift, 2, steps=0))
    assert not same(lift.reset()[0], lift.reset()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("Square", 7), ("TwoArmLift", 14)])
def test_other_tasks_repeat_too_and_have_no_expert(name, width):
    with make_env(f"robosuite/{name}") as env:
        first, other, again = (play(env, seed) for seed in (0, 1, 0))
        assert same(first, again)
        assert not same(first, other)
        assert env.action_space.shape == (width,)
        with pytest.raises(InputError, match="robosuite/Lift"):
            expert_of(env, name)


def test_a_choice_among_objects_ignores_the_order_of_a_set(lift):
    generator, chosen = lift.unwrapped._world.rng, []
    for names in ["Can", "Milk"], ["Milk", "Can"]:
        lift.reset(seed=0)
        chosen.append(generator.choice(names))
    assert chosen[0] == chosen[1]


def test_every_task_of_robosuites_has_an_id():
    assert set(TASKS) == set(load_robosuite().ALL_ENVIRONMENTS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"robots": "Pandas"}, "Did you mean 'Panda'"),
        ({"controller_configs": {"type": "OSC_POS"}}, "Did you mean 'OSC_POSE'"),
        ({"controller_configs": "BASIC"}, "must be a dict"),
        ({"controller_configs": [None, None]}, "2 controller_configs for 1 robots"),
        ({"control_freq": 0}, "from 1 to 500"),
        ({"hard_reset": True}, "cannot be set"),
        ({"cameras": {"agentviw": [84, 84]}}, "Did you mean 'agentview'"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        make_env(EnvMaker("robosuite/Lift", arguments))


PICTURES = """
import os, sys
import numpy as np
from deadreckon.envs.making import EnvMaker
from deadreckon.errors import InputError

sizes = {"agentview": [48, 64], "robot0_eye_in_hand": [42, 42]}
with EnvMaker("robosuite/Lift-pixels", {"cameras": sizes}).make(render=True) as env:
    try:
        seen, _ = env.reset(seed=0)
    except InputError:
        sys.exit(77)
    assert seen in env.observation_space and "object" not in seen
    assert env.render().shape == (192, 192, 3)
    from robosuite.utils.binding_utils import MjRenderContextOffscreen
    sim = env.unwrapped._world.sim
    sim.model._model.vis.quality.offsamples = 4
    context = MjRenderContextOffscreen(sim, device_id=-1)
    for name, (height, width) in sizes.items():
        theirs = sim.render(camera_name=name, height=height, width=width)[::-1]
        assert np.abs(seen[f"{name}_image"] - theirs.astype(int)).mean() < 3, name
    sys.stdout.flush()
    os._exit(0)  # robosuite's context cannot be freed once OpenGL has shut down.
"""


@pytest.mark.slow
def test_frames_are_robosuites_own_turned_upright_and_nothing_is_printed():
    # In a process of its own, since the first use of OpenGL decides its backend for good.
    backends = [name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)]
    if sys.platform != "linux" or not backends:
        pytest.skip("needs OSMesa or EGL")
    variables = {**os.environ, "MUJOCO_GL": backends[0], "PYOPENGL_PLATFORM": backends[0]}
    variables["LP_NUM_THREADS"] = "0"  # Mesa would draw on every core.
    command = sys.executable, "-c", PICTURES
    ended = subprocess.run(command, env=variables, capture_output=True, text=True)
    if ended.returncode == 77:
        pytest.skip("OpenGL does not start here")
    assert ended.returncode == 0, ended.stderr
    assert not ended.stdout
    assert "robosuite" not in ended.stderr

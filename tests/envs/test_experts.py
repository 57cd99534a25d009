import ctypes.util
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.envs.experts import expert_of, named_fields, record
from deadreckon.envs.making import make_env


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("MetaWorld/push", "metaworld"),
        ("MetaWorld/stick-push", "metaworld"),
        ("BabyAI/PickupLoc", "minigrid"),
        ("BabyAI/PutNextS5N2Carrying", "minigrid"),
    ],
)
def test_an_expert_succeeds_from_starts_that_the_seed_alone_decides(name, package, capsys):
    pytest.importorskip(package)
    with make_env(name) as env:
        first, other, again = (
            next(record(env, expert_of(env, name), 1, seed=seed, failures=True))
            for seed in (0, 1, 0)
        )
    assert min(first["reward"][-1], other["reward"][-1]) > 0
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["action"], other["action"])
    assert capsys.readouterr().out == ""


def test_every_babyai_level_is_there_whatever_its_version():
    pytest.importorskip("minigrid")
    make_env("BabyAI/Unlock").close()
    theirs = {spec.id for spec in gym.registry.values() if spec.name.startswith("BabyAI-")}
    ours = {spec.kwargs["level"] for spec in gym.registry.values() if spec.namespace == "BabyAI"}
    assert ours == theirs


def test_skipping_the_shaped_reward_changes_no_observation_and_no_success():
    pytest.importorskip("metaworld")
    with make_env("MetaWorld/push-wall") as env:
        episode = next(record(env, expert_of(env, ""), 1, seed=0))
        del env.unwrapped._world.touching_object, env.unwrapped._world._gripper_caging_reward
        whole = next(record(env, expert_of(env, ""), 1, seed=0))
    assert np.array_equal(episode["state"], whole["state"])


def test_meta_world_draws_what_moves():
    pytest.importorskip("metaworld")
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    with make_env("MetaWorld/reach-pixels") as env:
        frames = next(record(env, expert_of(env, ""), 1, seed=0, limit=8, failures=True))["image"]
    assert frames.shape == (8, 64, 64, 3)
    assert (frames[0] != frames[-1]).any()


def test_without_open_gl_a_run_trains_and_says_why_it_has_no_video(cli, monkeypatch, caplog):
    pytest.importorskip("metaworld")
    for name in "MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    ended = cli("train", "lifelong", "--smoke", "--tasks", 1, "--steps", 4)
    assert (ended.status, "Video" in ended.out) == (0, False)
    assert "libosmesa6" in caplog.text


def test_recording_gives_up_on_a_policy_that_always_fails():
    with make_env("support.demonstrations:Left-v0") as env:
        with pytest.raises(InputError, match="in a row failed"):
            next(record(env, lambda _: np.zeros(2), 1, seed=0, limit=1))
        assert len(list(record(env, lambda _: np.zeros(2), 2, seed=0, failures=True))) == 2


def test_an_observation_named_like_the_action_is_refused_instead_of_overwritten():
    env = make_env("support.demonstrations:Left-v0")
    space = gym.spaces.Dict(action=env.observation_space)
    renamed = gym.wrappers.TransformObservation(env, lambda seen: {"action": seen}, space)
    with pytest.raises(InputError, match="cannot be recorded as 'action'"):
        next(record(renamed, expert_of(env, ""), 1, seed=0))


def test_nested_observations_get_dotted_names():
    assert named_fields(3) == {"state": 3}
    assert named_fields({"arm": (1, {"tip": 2})}) == {"arm.0": 1, "arm.1.tip": 2}


DRAWS_THEN_TRAINS = """
from deadreckon.envs.making import make_env
make_env("MetaWorld/reach-pixels").reset(seed=0)
import torch
torch.optim.AdamW(torch.nn.Linear(1, 1).parameters())
"""


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
@pytest.mark.parametrize("chosen", [False, True])
def test_an_optimizer_can_be_made_after_drawing_without_a_screen(chosen, monkeypatch):
    pytest.importorskip("metaworld")
    if chosen:
        monkeypatch.setenv("MUJOCO_GL", "osmesa")
    assert subprocess.run([sys.executable, "-c", DRAWS_THEN_TRAINS]).returncode == 0


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("deadreckon.envs.meta_world:MetaWorld/push", "metaworld"),
        ("deadreckon.envs.babyai:BabyAI/PickupLoc", "minigrid"),
    ],
)
def test_gymnasium_makes_a_built_in_task_from_its_module_and_id(name, package):
    pytest.importorskip(package)
    with gym.make(name) as env:
        assert env.has_wrapper_attr("expert_action")

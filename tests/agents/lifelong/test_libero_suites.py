"""LIBERO's policy and protocol, on the stand-in for its simulator."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.data import demos
from deadreckon.envs.libero_suites import tasks
from deadreckon.envs.libero_tasks import Libero
from deadreckon.nn.temporal import CausalTransformer

from support import demonstrations
from support.lifelong import assert_resumes_exactly, matrix, run, settings

TASKS = tasks("goal", order=3)[:2]
SUITE = {"suite": "libero_goal", "data": ["sets"], "libero_order": 3, "tasks": 2}
SMALL = {"model.language": "words", "model.hidden": 8, "model.layers": 1, "model.history": 2}
SMALL |= {"vision.size": 16, "batch_size": 2, "checks": 1, "episode_limit": 2, "video": False}


@pytest.fixture
def libero(monkeypatch):
    """The stand-in with two tasks, each with two demonstrations of three steps."""
    monkeypatch.syspath_prepend(Path(demonstrations.__file__).with_name("stand_ins"))
    monkeypatch.setenv("LIBERO_CONFIG_PATH", str(Path.cwd()))
    Path("config.yaml").write_text("bddl_files: .\ninit_states: .")
    for folder in "libero_goal", "sets/libero_goal":
        Path(folder).mkdir(parents=True)
    frames, rng = np.zeros((3, 128, 128, 3), np.uint8), np.random.default_rng(0)
    frames[:, 64:] = 255  # The sky, upside down as LIBERO stores it.
    widths = {"joint_states": 7, "gripper_states": 2, "ee_pos": 3, "action": 7}
    episode = {name: rng.uniform(-1, 1, (3, width)) for name, width in widths.items()}
    episode |= {"agentview_rgb": frames, "eye_in_hand_rgb": frames // 2}
    for task in TASKS:
        Path(f"libero_goal/{task.name}.bddl").touch()
        torch.save(np.zeros((50, 4)), f"libero_goal/{task.name}.pruned_init")
        demos.write(path := Path("sets", task.demonstrations), [episode] * 2)
        with h5py.File(path, "a") as file:
            problem = json.dumps({"language_instruction": "worded another way"})
            file["data"].attrs.update(problem_info=problem, macros_image_convention="opengl")
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "libero"]:
        del sys.modules[name]


def test_the_preset_has_liberos_policy_and_protocol(libero):
    config = LIFELONG.configure(SUITE)
    assert (config.model.language, config.test_episodes, config.episode_limit) == ("bert", 20, 600)
    assert LIFELONG.length(config) == np.ceil(50 * 8 / 32)  # The reader drops each first action.
    config = LIFELONG.configure(SUITE | {"model.language": "words"})
    policy = LIFELONG.build(config, torch.device("cpu")).policy
    shapes = [field.shape for field in policy.inputs.values()]
    assert shapes == [(128, 128, 3), (128, 128, 3), (7,), (2,)]
    assert (config.history, policy.upside_down) == (10, set())
    assert policy.network.cameras.cells[1] == 128  # ResNet-18, cut after its second stage.
    assert [layer.out_features for layer in policy.network.tokens] == [64] * 5
    assert policy.network.head.layer.in_features == 1_024


@pytest.mark.slow
def test_frames_that_show_no_way_up_are_not_turned_twice(libero):
    with h5py.File(Path("sets", TASKS[0].demonstrations), "a") as file:
        for episode in file["data"].values():
            episode["obs/agentview_rgb"][:] = 128
    config = LIFELONG.configure(SUITE | SMALL | {"tasks": 1})
    assert not LIFELONG.build(config, torch.device("cpu")).policy.upside_down


def test_a_folder_that_is_named_like_a_suite_does_not_bring_the_preset():
    assert LIFELONG.configure({"data": ["libero_goal"]}).model == LIFELONG.defaults.model


@pytest.mark.slow
def test_a_suite_is_learned_in_order_and_tested_on_the_first_fixed_states(libero, monkeypatch, cli):
    starts, reset = [], Libero.reset

    def watched(env, **options):
        starts.append(env.initial_state)
        return reset(env, **options)

    monkeypatch.setattr(Libero, "reset", watched)
    values = SUITE | SMALL | {"steps": 8, "test_episodes": 3, "validation_episodes": 2}
    run("whole", values | {"save_every": 6})
    validation, test = [49, 48] * 2, [0, 1, 2]
    expected = validation + test + validation + test * 2
    assert [n for n in starts if n is not None][: len(expected)] == expected
    texts = [task.instruction for task in TASKS]
    assert matrix("whole")["tasks"] == dr.load_policy("whole").instructions == texts
    assert_resumes_exactly(6, values)
    assert cli("eval", "whole", "--episodes", 1).status == 0
    assert "only 50 initial states" in cli("eval", "whole", "--episodes", 51).err


def test_resnet_t_remembers_a_cue():
    model = {"model.temporal": "resnet-t", "model.history": 3, "model.layers": 1}
    values = settings("Recall", steps=80, test_episodes=20, lr=5e-3) | {"model.hidden": 16}
    assert run("run", values | model)["score"] == 1


def test_a_token_sees_its_own_frame_and_no_later_one():
    model, tokens = CausalTransformer(8, 3, 2).eval(), torch.randn(1, 3, 2, 8)
    changed = tokens.clone()
    changed[0, 1, 1, 0] += 1
    moved = (model(tokens) - model(changed)).abs().amax(-1)[0] > 0
    assert moved.tolist() == [[False, False], [True, True], [True, True]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --data"),
        ("--data sets/libero_goal", "has no open_the_middle_drawer_of_the_cabinet_demo.hdf5"),
        ("--data sets --env CartPole-v1", "has its own environments"),
        ("--data sets --libero-order 3 --order 1", "takes the place of --order"),
        ("--data sets --test-episodes 40", "has 50 initial states"),
        ("--data sets --batch-size 0", "batch_size must be at least 1"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(cli, flags, message):
    ended = cli("train", "lifelong", "--suite", "libero_goal", *flags.split())
    assert (ended.status, Path("runs").exists()) == (2, False)
    assert message in ended.err

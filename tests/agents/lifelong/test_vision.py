"""Cameras: their encoders, their shapes, augmentation, and renamed fields."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.data import demos
from deadreckon.envs.step import TimeStep

from support.backbones import tiny_backbone
from support.demonstrations import robomimic, shown
from support.lifelong import QUICK, assert_resumes_exactly, run, settings

SMALL = QUICK | {"batch_size": 4, "steps": 8, "model.hidden": 8, "ewc.examples": 2}
HOOKED = []


class Normed(nn.Module):
    """It has running statistics, and a layer that it never uses."""

    def __init__(self, space):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        width = np.prod(space["front"].shape)
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(width, 8), nn.BatchNorm1d(8))

    def forward(self, observation):
        return self.layers(observation["front"] / 255)


def speckle(pictures):
    HOOKED.append(pictures.shape)
    return pictures ^ torch.randint_like(pictures, 8)


def two_tasks(height=16, width=24, channels=3):
    rng = np.random.default_rng(0)
    for name in "ab":
        frames = rng.integers(256, size=(3, 4, height, width, channels), dtype=np.uint8)
        episodes = [{"front": each, "action": rng.normal(size=(4, 2))} for each in frames]
        demos.write(f"{name}.hdf5", episodes)
    return SMALL | {"data": ["a.hdf5", "b.hdf5"]}


def started(values):
    return LIFELONG.build(LIFELONG.configure(values), torch.device("cpu"))


@pytest.mark.slow
def test_a_backbone_learns_where_to_look_from_random_crops():
    vision = {"vision.backbone": "small", "vision.crop": 0.875, "augment.jitter": 0.1}
    values = settings("Look", steps=120, batch_size=16, test_episodes=20, lr=5e-3)
    assert run("run", values | vision)["score"] == 1


@pytest.mark.parametrize(("kept", "shape"), [((), (16, 32, 3)), (("square cameras",), (32, 32, 1))])
def test_cameras_keep_their_aspect_ratio_and_an_older_run_keeps_its_squares(kept, shape):
    run("run", two_tasks(32, 64, channels=1) | {"model.image_size": 32, "kept": kept})
    policy = dr.load_policy("run")
    assert policy.input_sizes["front"] == shape
    assert policy.act({"front": np.zeros((32, 64, 1), np.uint8)}, instruction="a").shape == (2,)


def test_augmentation_is_for_training_alone_and_resumes_exactly():
    augment = {"shift": 2, "jitter": 0.2, "hook": speckle}
    values = two_tasks() | {"augment": augment, "vision.crop": 0.75, "method": "ewc"}
    HOOKED.clear()
    run("whole", values | {"save_every": 1, "keep": 8})
    assert [shape[1:] for shape in HOOKED] == [(1, 12, 18, 3)] * 8
    assert_resumes_exactly(3, values)


@pytest.mark.parametrize("method", ["agem", "ewc", "packnet"])
def test_an_own_encoder_with_batch_norm_and_an_unused_layer_suits_every_method(method):
    trainer = started(two_tasks() | {"encoder": Normed, "method": method})
    frames = np.random.default_rng(1).integers(256, size=(5, 16, 24, 3), dtype=np.uint8)
    timestep, actions = TimeStep({"front": frames}, np.ones(5, bool), None, ["a"] * 5), []
    for step in range(1, 9):
        trainer.advance(step)
        if step % 4 == 0:
            actions.append(trainer.policy.eval().for_task(0).act(timestep, None, None)[0])
            trainer.policy.train()
    assert np.array_equal(*actions) == (method == "packnet")
    assert trainer.policy.network.own.own.module.layers[2].num_batches_tracked >= 2


@pytest.mark.parametrize(("method", "fine_tune"), [("packnet", False), ("ewc", True)])
def test_a_pretrained_backbone_is_steered_and_trains_only_if_asked(method, fine_tune):
    pytest.importorskip("transformers")
    folder = tiny_backbone(Path("backbone").absolute(), "vit")
    vision = {"vision.backbone": str(folder), "vision.fine_tune": fine_tune}
    values = two_tasks() | vision | {"method": method, "head.kind": "act", "head.width": 32}
    (before,) = started(values).policy.network.cameras.backbones
    run("run", values)
    policy = dr.load_policy("run")
    (after,) = policy.module.network.cameras.backbones
    pairs = zip(before.model.parameters(), after.model.parameters(), strict=True)
    assert all(torch.equal(*pair) for pair in pairs if pair[0].ndim > 2) != fine_tune
    picture = torch.rand(1, 3, 16, 24)
    assert not torch.equal(after(picture, torch.zeros(1, 64)), after(picture, torch.ones(1, 64)))
    assert policy.act({"front": np.zeros((16, 24, 3), np.uint8)}, instruction="a").shape == (2,)


def test_a_field_is_renamed_to_fit_the_environment():
    path, env = shown("Look", 3)
    episodes = [{"img": e.read("seen"), "action": e.read("action")} for e in demos.read(path)]
    demos.write("named.hdf5", episodes)
    values = SMALL | {"data": ["named.hdf5"], "env": [env]}
    for renames in [], ["img=seen"]:  # A lone camera can only be the environment's.
        assert list(started(values | {"rename": renames}).policy.inputs) == ["seen"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rename a=b", "give --data"),
        ("--data a.hdf5 --rename frnt=top", "Did you mean 'front'"),
        (
            "--method packnet --vision.backbone a/b --vision.fine-tune",
            "would prune a pretrained backbone",
        ),
    ],
)
def test_bad_settings_are_explained(cli, flags, message):
    robomimic("a.hdf5")
    ended = cli("train", "lifelong", *flags.split())
    assert (ended.status, message in ended.err) == (2, True)

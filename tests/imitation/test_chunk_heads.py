import gymnasium as gym
import numpy as np
import pytest
import torch

from deadreckon.config.imitation import HeadConfig, VisionConfig
from deadreckon.data.demos import Field
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.heads import HEADS
from deadreckon.imitation.vision import (
    Cameras,
    Features,
    FeatureSizes,
    adamw_with_backbones,
    shrunk,
)

from support.backbones import tiny_backbone


def trained(chunks_of, updates=300, joints=1, **settings):
    """A head for chunks of three steps, and its answers to the two features -1 and 1."""
    torch.manual_seed(0)
    config = HeadConfig(width=32, layers=2, **settings)
    head = HEADS[config.kind](config, FeatureSizes(1), (3, joints))
    optimizer = torch.optim.Adam(head.parameters(), 3e-3, fused=True)
    cue = torch.tensor([[-1.0], [1.0]]).repeat(32, 1)
    for _ in range(updates):
        optimizer.zero_grad()
        sum(head.loss(Features(cue), chunks_of(cue)).values()).mean().backward()
        optimizer.step()
    with torch.no_grad():
        return cue, head.eval()(Features(cue), torch.randn(64, 3, joints))[..., 0]


@pytest.mark.parametrize(
    "settings", [{"kind": "mixture"}, {}, {"denoiser": "unet", "draws": 1}, {"kind": "act"}]
)
def test_a_head_learns_a_chunk_that_depends_on_its_features(settings):
    ramp = torch.tensor([-1.0, 0.3, 1.0])
    cue, found = trained(lambda cue: (cue * ramp)[..., None], 120, **settings)
    assert (found - cue * ramp).abs().mean() < 0.15


def test_a_chunk_with_more_numbers_than_the_denoiser_is_wide_comes_out_free_of_noise():
    cue, found = trained(lambda cue: cue[..., None].expand(-1, 3, 44), 120, joints=44)
    assert (found - cue).abs().mean() < 0.1


@pytest.mark.parametrize("kind", ["mixture", "diffusion"])
def test_two_ways_of_doing_a_thing_are_not_averaged_or_mixed(kind):
    _, found = trained(lambda cue: torch.randn(len(cue), 1, 1).sign().expand(-1, 3, 1), kind=kind)
    assert found.mean(1).abs().median() > 0.8
    assert kind == "mixture" or 0.2 < (found[:, 0] > 0).float().mean() < 0.8


def test_only_the_actions_that_follow_the_state_are_relative_and_all_are_clipped():
    torch.manual_seed(0)
    state = torch.randn(500, 3) * torch.tensor([1, 100, 0.01])
    actions = torch.randn(500, 4, 3) * torch.tensor([0.001, 1, 0])
    actions[..., 0] += state[:, 2:]
    chunks = Chunks(gym.spaces.Box(-np.inf, np.inf, (3,)), 4, 3)
    chunks.fit(actions, state, actions.view(-1, 1, 3), relative=True)
    assert chunks.follows.nonzero().tolist() == [[2, 0]]
    encoded = chunks.encode(actions, state)
    assert encoded.std(0)[:, :2].numpy() == pytest.approx(1, abs=0.01)
    assert torch.allclose(chunks.decode(encoded, state), actions, atol=1e-6)
    assert torch.equal(chunks.decode(encoded + 1e4, state)[0, 0], actions.amax((0, 1)))


def test_cameras_are_shrunk_at_their_own_aspect_ratio():
    shapes = {"wide": (480, 640, 3), "tall": (200, 100, 1), "small": (32, 48, 4)}
    fields = shrunk({name: Field(shape, "uint8") for name, shape in shapes.items()}, 96)
    assert [field.shape for field in fields.values()] == [(72, 96, 3), (96, 48, 3), (32, 48, 3)]


def test_resnet18_has_the_weights_of_the_published_one():
    cameras = Cameras(VisionConfig("resnet18"), [(32, 32, 3)], history=1)
    assert sum(weight.numel() for weight in cameras.backbones.parameters()) == 11_689_512 - 513_000


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip"])
@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_pretrained_backbone_takes_any_camera_and_moves_only_if_fine_tuned(kind, fine_tune):
    config = VisionConfig(str(tiny_backbone("backbone", kind)), fine_tune, crop=1, keypoints=4)
    cameras = Cameras(config, [(24, 40, 3), (32, 32, 3)], history=2).train()
    before = {name: value.clone() for name, value in cameras.state_dict().items()}
    optimizer = adamw_with_backbones(cameras, 0.1, 0.0)
    pictures = [torch.randint(256, (3, 2, *size, 3)).byte() for size in ((24, 40), (32, 32))]
    vector, _ = cameras(pictures)
    assert vector.shape == (3, 2 * 2 * 4 * 2)
    vector.square().sum().backward()
    optimizer.step()
    moved = {
        name: (value - before[name]).abs().max() for name, value in cameras.state_dict().items()
    }
    furthest = max(gap for name, gap in moved.items() if name.startswith("backbones"))
    assert furthest == pytest.approx(0.001 * fine_tune, rel=0.01)
    assert moved["keypoints.0.heat.weight"] > 0.01

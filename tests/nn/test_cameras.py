import pytest
import torch

from deadreckon.config.imitation import VisionConfig, shrunk
from deadreckon.nn.cameras import CameraEncoder

from support.backbones import tiny_backbone
from support.bars import write
from support.imitation import trainer


def test_cameras_are_shrunk_at_their_own_aspect_ratio():
    sizes = [shrunk(*size, 96) for size in ((480, 640), (200, 100), (32, 48))]
    assert sizes == [(72, 96), (96, 48), (32, 48)]


def test_resnet18_has_the_weights_of_the_published_one():
    cameras = CameraEncoder(VisionConfig("resnet18"), {"top": (32, 32)}, history=1)
    assert sum(weight.numel() for weight in cameras.backbones.parameters()) == 11_689_512 - 513_000


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip"])
@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_pretrained_backbone_takes_any_camera_and_moves_only_if_fine_tuned(kind, fine_tune):
    vision = {"backbone": str(tiny_backbone("backbone", kind)), "fine_tune": fine_tune, "crop": 1}
    data = write(
        "a.hdf5", size=(24, 40), more=lambda n: {"up": torch.full((8, 32, 32, 3), n).byte().numpy()}
    )
    run = trainer("bc", data=data, vision=vision, lr=0.1, weight_decay=0)
    cameras = run.agent.network.cameras
    before = {name: value.clone() for name, value in cameras.state_dict().items()}
    run.advance(1)
    moved = {
        name: (value - before[name]).abs().max() for name, value in cameras.state_dict().items()
    }
    furthest = max(gap for name, gap in moved.items() if name.startswith("backbones"))
    assert furthest == pytest.approx(0.001 * fine_tune, rel=0.01)
    assert moved["keypoints.0.heat.weight"] > 0.01


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_processor_with_bfloat16_trains_the_backbones_in_it(has_bfloat16, monkeypatch):
    monkeypatch.setattr("deadreckon.runtime.devices.processor_has_bfloat16", lambda: has_bfloat16)
    run, seen = trainer("diffusion-policy", data=write("a.hdf5"), batch_size=16), []
    network = run.agent.network
    for layer in network.cameras.backbones[0].stem[0], network.head.features_in:
        layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    run.advance(1)
    assert seen == [torch.bfloat16 if has_bfloat16 else torch.float32, torch.float32]

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from deadreckon import InputError
from deadreckon.nn.vision import VisionEncoder

from support.backbones import tiny_backbone

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 24, 32, 3), np.uint8)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.mark.parametrize("kind", ["resnet", "vit", "mae", "clip"])
def test_features_depend_on_the_frame_alone(kind):
    tiny_backbone("model", kind)
    before, one = torch.get_rng_state(), VisionEncoder("model")
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(1)  # Which would show in any layer that the file lacks.
    other, features = VisionEncoder("model"), one(FRAMES)
    assert features.shape == (3, one.width) == (3, 16)
    torch.testing.assert_close(other(torch.from_numpy(FRAMES[1:2])), features[1:2])
    assert not torch.allclose(features[0], features[1])
    assert one.matches(other.fingerprint)


def test_frames_get_the_models_own_preprocessing_whatever_their_size():
    tiny_backbone("model")
    before = VisionEncoder("model")
    edit("model/preprocessor_config.json", image_mean=[0, 0.5, 1], image_std=[0.5, 0.25, 0.5])
    encoder = VisionEncoder("model")
    red = [np.full((*size, 3), [255, 0, 0], np.uint8) for size in [(3, 40), (50, 9)]]
    expected = torch.tensor([2.0, -2, -2])[:, None, None].expand(2, 3, 16, 16)
    torch.testing.assert_close(encoder.preprocess(red), expected)
    assert not encoder.matches(before.fingerprint)


def test_it_can_be_fine_tuned():
    encoder = VisionEncoder(tiny_backbone("model")).train()
    encoder(FRAMES).square().sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())


@pytest.mark.parametrize("frames", [FRAMES / 255, FRAMES.transpose(0, 3, 1, 2), FRAMES[0]])
def test_frames_of_another_form_are_refused(frames):
    with pytest.raises(InputError, match=r"must be uint8 \[height, width, 3\]"):
        VisionEncoder(tiny_backbone("model"))(frames)


def test_a_models_own_code_never_runs():
    tiny_backbone("model")
    Path("model/own.py").write_text("open('ran', 'w').close()")
    edit("model/config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match="Cannot load the vision encoder 'model'"):
        VisionEncoder("model")
    assert not Path("ran").exists()


def test_missing_or_damaged_weights_are_not_replaced_by_random_ones():
    file = Path(tiny_backbone("model"), "model.safetensors")
    weights = safetensors.torch.load(file.read_bytes())
    del weights["embedder.embedder.convolution.weight"]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"no weights for embedder\.embedder\.convolution"):
        VisionEncoder("model")
    file.write_bytes(b"damaged")
    with pytest.raises(InputError, match="Cannot load"):
        VisionEncoder("model")
    with pytest.raises(InputError, match=r"no folder \./moved"):
        VisionEncoder("./moved")


@pytest.mark.download
def test_the_default_tells_patterns_apart_whatever_their_brightness():
    stripes = np.broadcast_to((np.arange(224) // 16 % 2)[:, None, None], (224, 224, 3))
    frames = np.uint8([stripes * 255, stripes * 120, (stripes ^ stripes.swapaxes(0, 1)) * 255])
    bright, dim, checks = VisionEncoder()(frames)
    assert len(bright) == 384
    assert torch.dist(bright, dim) < torch.dist(bright, checks)

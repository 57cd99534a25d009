import pytest
import torch

from deadreckon import InputError
from deadreckon.config.imitation import AugmentConfig
from deadreckon.nn.crops import Augmentation, centre_crop


def coordinates(count=200, height=20, width=30):
    """Two frames each, in which a pixel holds its row, its column and its frame's number."""
    axes = torch.meshgrid(torch.arange(2), torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([axes[1], axes[2], axes[0]], dim=-1).byte().expand(count, -1, -1, -1, -1)


def test_a_crop_is_a_whole_piece_from_anywhere_and_the_same_for_a_window():
    torch.manual_seed(0)
    crops = Augmentation(AugmentConfig(), crop=0.8)(coordinates())
    corners = crops[:, 0, 0, 0, :2].tolist()
    for crop, (top, left) in zip(crops, corners, strict=True):
        assert torch.equal(crop, coordinates()[0, :, top : top + 16, left : left + 24])
    assert [set(axis) for axis in zip(*corners, strict=True)] == [set(range(5)), set(range(7))]
    assert centre_crop(coordinates(), 0.8)[0, 0, 0, 0].tolist() == [2, 3, 0]


def test_a_shift_keeps_the_size_and_repeats_the_edge():
    torch.manual_seed(0)
    moved = Augmentation(AugmentConfig(shift=2))(coordinates())
    shifts = moved[:, 0, 10, 0, 0].int() - 10
    assert set(shifts.tolist()) == {-2, -1, 0, 1, 2}
    assert (moved[:, 1, :, 0, 0] == (torch.arange(20) + shifts[:, None]).clamp(0, 19)).all()


def test_jitter_keeps_grey_grey_and_changes_a_window_alike():
    torch.manual_seed(0)
    changed = Augmentation(AugmentConfig(jitter=0.3))(torch.full((99, 2, 4, 4, 3), 100).byte())
    assert (changed == changed[:, :1, :1, :1, :1]).all()
    assert 70 <= changed.min() < 80
    assert 120 < changed.max() <= 130


def test_a_hook_runs_last_and_must_keep_the_form():
    cropped = Augmentation(AugmentConfig(hook="torch:zeros_like"), crop=0.5)(coordinates(3))
    assert (cropped.shape[2:4], cropped.max()) == ((10, 15), 0)
    with pytest.raises(InputError, match=r"augment\.hook .* must return the like, not float32"):
        Augmentation(AugmentConfig(hook="torch:sigmoid"))(coordinates(3))

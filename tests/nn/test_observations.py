import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.nn.observations import Features


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def batch(space, *counts):
    if not counts:
        return space.sample()
    return dr.nested.stack([batch(space, *counts[1:]) for _ in range(counts[0])])


def test_bounded_numbers_fill_the_unit_range_and_others_are_squashed():
    space = spaces.Box(np.float32([2, -np.inf, -3e38, 5]), np.float32([6, np.inf, 3e38, 5]))
    e = np.e - 1
    found = Features(space)(torch.tensor([[2, -e, 0, 5], [5, e, e, 5]]))
    assert found.numpy() == pytest.approx(
        np.array([[-1, -1, 0, np.log(6)], [0.5, 1, 1, np.log(6)]])
    )


def test_categories_become_one_hot_in_the_order_of_their_space():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 2], start=[0, 4])])
    found = Features(space)((torch.tensor([1]), torch.tensor([[0, 5]])))
    assert found.tolist() == [[0, 0, 1, 1, 0, 0, 1]]


def test_a_stack_of_categories_keeps_each_apart():
    assert Features(spaces.Discrete(2), 2)(torch.tensor([[1, 0]])).tolist() == [[0, 1, 1, 0]]


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize(
    ("space", "width"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), 1024),
        (pixels(84, 84), 3136),
        (pixels(3, 64, 64), 1024),
        (pixels(4, 64, 64, 3), 1024),
        (pixels(210, 160, 3), 64 * 10 * 7),
        (pixels(28, 28, 1), 32 * 12 * 12),
        (spaces.Dict(eye=pixels(5, 7), ear=spaces.Dict(eye=pixels(5, 5, 3))), 16 * (15 + 9)),
    ],
)
def test_images_of_any_layout_go_through_convolutions_one_by_one(space, width, stack):
    space.seed(0)
    features, frames = Features(space, stack), dr.nested.to_device(batch(space, 2, stack), "cpu")
    found = features(frames)
    assert found.shape == (2, features.width) == (2, width)
    assert torch.allclose(found[1:], features(dr.nested.take(frames, slice(1, 2))), atol=1e-5)
    assert 0 < found.max() < 3


def test_channels_first_and_last_are_the_same_image():
    first, last = Features(pixels(3, 9, 8), 2), Features(pixels(9, 8, 3), 2)
    last.load_state_dict(first.state_dict())
    frames = torch.tensor(batch(pixels(3, 9, 8), 4, 2))
    assert torch.equal(first(frames), last(frames.movedim(2, -1)))


@pytest.mark.parametrize("space", [pixels(128), pixels(3, 3, 2), spaces.Box(0, 1, (8, 8))])
def test_bytes_that_are_no_image_and_tables_of_floats_need_no_weights(space):
    features = Features(space)
    assert features.width == np.prod(space.shape)
    assert not list(features.parameters())


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict()])
def test_a_space_without_arrays_is_refused(space):
    with pytest.raises(dr.InputError, match="Cannot make network inputs"):
        Features(space)


@pytest.mark.parametrize("stack", [1, 2])
def test_a_rare_code_in_a_small_grid_stands_out_from_the_code_beside_it(stack):
    space, grids = spaces.Box(0, 255, (3, 3, 1), np.uint8), torch.ones(100, 3, 3, 1).byte()
    grids[:50, 0, 0], grids[0, 0, 0], grids[1, 0, 0] = 10, 5, 6
    apart = []
    for symbols in False, True:
        features = Features(space, stack, normalise=True, symbols=symbols)
        features.update(grids)
        five, six = features(torch.stack([grids[:2]] * stack, 1))
        assert len(five) == features.width
        apart.append((five - six).abs().max())
    assert apart[0] < 0.3
    assert apart[1] > 3

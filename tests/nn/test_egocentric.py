import numpy as np
import pytest
import torch

from deadreckon.nn.egocentric import Egocentric

SIDE = 9  # Bands, along each axis of a view.


def views(grid, count=2):
    """[count, bands, planes, bands], without the weights."""
    layer = Egocentric(*grid.shape, count)
    features = layer(grid[None])[0]
    assert len(features) == layer.width
    found = features[: count * len(grid) * SIDE**2].view(count, SIDE, len(grid), SIDE)
    return (found / layer.weights).round()


def band(offset):
    return 4 + np.sign(offset) * (0, 1, 2, 3, 3, 4)[min(5, abs(offset))]


@pytest.mark.parametrize("seed", range(10))
def test_a_view_counts_every_object_in_its_band_around_each_lone_one(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(2, 14, 2).tolist()
    grid = torch.tensor(rng.random((5, rows, columns)) < 0.3).float()
    grid[:, 0, :2] = 1
    centres = {plane: rng.integers((rows, columns)) for plane in sorted(rng.choice(5, 3, False))}
    for plane, (row, column) in centres.items():
        grid[plane] = 0
        grid[plane, row, column] = 1

    wanted = torch.zeros(2, SIDE, 5, SIDE)
    for view, (row, column) in zip(wanted, centres.values(), strict=False):
        for plane, y, x in grid.nonzero().tolist():
            view[band(y - row), plane, band(x - column)] += 1
    torch.testing.assert_close(views(grid), wanted)


def test_a_grid_with_no_lone_object_has_empty_views_and_is_still_seen():
    grids = torch.zeros(2, 1, 4, 4)
    grids[0, 0, 0], grids[1, 0, 1] = 1, 1
    assert not views(grids[0]).any()
    assert not torch.equal(*Egocentric(1, 4, 4, 2)(grids))

import pytest
import torch

from deadreckon.nn.boards import Columns


@pytest.mark.parametrize(("rows", "columns", "lines"), [(6, 7, 69), (5, 4, 17), (2, 3, 2)])
def test_a_mirrored_board_gives_its_columns_the_same_features(rows, columns, lines):
    torch.manual_seed(0)
    layer, boards = Columns((2, rows, columns), 6, 2, 8), torch.randn(3, 2, rows, columns)
    assert layer.through.shape == (rows * columns, lines)
    features = layer(boards)
    assert features.shape == (3, columns, 8)
    torch.testing.assert_close(layer(boards.flip(3)), features.flip(1), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(layer(boards.flip(2)), features, atol=1e-2)


@pytest.mark.parametrize(("rounds", "reached"), [(1, 4), (2, 7)])
def test_each_round_carries_a_stone_three_columns_further(rounds, reached):
    torch.manual_seed(0)
    boards = torch.randn(1, 2, 6, 9).repeat(2, 1, 1, 1)
    boards[1, :, 0, 0] += 5
    before, after = Columns((2, 6, 9), 16, rounds, 16)(boards)
    changed = (before - after).abs().amax(1) > 1e-5
    assert changed.tolist() == [column < reached for column in range(9)]

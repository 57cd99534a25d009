import gymnasium as gym
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.muzero.config import ModelConfig, MuZeroConfig
from deadreckon.agents.muzero.networks import build_networks


def line_features(board):
    dr.seed_all(0)
    space = gym.spaces.Box(0, 1, board.shape)
    config = MuZeroConfig(model=ModelConfig(lines=True, channels=5))
    first = build_networks(config, {}, space).representation[:2]
    return first(board[None, None]).view(2, len(board), 5)


def test_a_column_is_read_as_a_row_is_and_apart_from_the_others():
    board = torch.rand(4, 4, 6, generator=torch.Generator().manual_seed(0))
    features = line_features(board)
    torch.testing.assert_close(line_features(board.transpose(0, 1)), features.flip(0))
    board[1, 2] += 1
    assert (line_features(board) != features).any(-1).nonzero().tolist() == [[0, 1], [1, 2]]


def test_lines_need_a_square_board():
    with pytest.raises(dr.InputError, match="not one of 5 by 4"):
        line_features(torch.zeros(5, 4, 6))

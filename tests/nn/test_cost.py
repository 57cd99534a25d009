import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import deadreckon as dr

from support.equal import assert_same


def test_counting_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout())
    model[0].bias.requires_grad = False
    prune.l1_unstructured(model[0], "weight", 0.5)
    before = copy.deepcopy(model.state_dict())
    assert dr.model_cost(model, torch.ones(4, 3)) == (30, 25, 2 * 4 * 3 * 5)
    assert_same(model.state_dict(), before)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("model", "multiplies"),
    [
        (nn.LSTM(8, 4, num_layers=2), 14 * 16 * (8 + 4 + 4 + 4)),
        (nn.GRU(8, 4), 14 * 12 * (8 + 4)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 14 * (4 * 64 + 2 * 128 + 2 * 56)),
        (nn.Conv1d(7, 3, 2), 2 * 7 * 3 * 7 * 2),
    ],
)
def test_fused_layers_are_counted_like_any_other(model, multiplies):
    assert dr.model_cost(model, torch.ones(2, 7, 8)).flops == 2 * multiplies

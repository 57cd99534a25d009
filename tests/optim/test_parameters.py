import pytest
import torch
from torch import nn

import deadreckon as dr


class Zoo(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.conv, self.deconv = nn.Conv1d(2, 2, 3), nn.ConvTranspose2d(2, 2, 3)
        self.gru, self.lstm = nn.GRU(2, 2), nn.LSTM(2, 2, num_layers=2)
        self.attention = nn.MultiheadAttention(4, 2, add_bias_kv=True)
        self.norms = nn.ModuleList(
            [nn.GroupNorm(1, 2), nn.RMSNorm(2), nn.LayerNorm((2, 2), bias=False)]
        )
        self.head, self.words = nn.Linear(4, 9, bias=False), nn.Embedding(9, 4)
        self.pos_emb, self.mixing = nn.Parameter(torch.ones(1, 3, 4)), nn.Parameter(torch.eye(2))
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.fixed = nn.Linear(2, 2).requires_grad_(False)
        if tied:
            self.head.weight = self.words.weight


@pytest.mark.parametrize("tied", [False, True])
def test_adamw_has_each_trainable_parameter_once_and_decays_only_matrices(tied):
    model = Zoo(tied)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    optimizer = dr.adamw(model, lr=3e-4, weight_decay=0.1)
    decayed, spared = ([names[id(p)] for p in group["params"]] for group in optimizer.param_groups)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
    assert sorted(decayed + spared) == sorted(n for n in names.values() if "fixed" not in n)
    assert set(decayed) == {
        *("conv.weight", "deconv.weight", "mixing", "gru.weight_ih_l0", "gru.weight_hh_l0"),
        *(f"lstm.weight_{side}_l{layer}" for side in ("ih", "hh") for layer in (0, 1)),
        *("attention.in_proj_weight", "attention.out_proj.weight"),
        *([] if tied else ["head.weight"]),
    }
    assert optimizer.defaults["fused"]


def test_adamw_refuses_a_model_with_nothing_to_train():
    with pytest.raises(dr.InputError, match="no trainable"):
        dr.adamw(nn.ReLU())


def test_frozen_takes_a_generator_nests_and_restores_each_flag_after_an_exception():
    model = nn.Linear(2, 2)
    model.bias.requires_grad = False

    def fail_inside():
        with dr.frozen(model.parameters()):
            with dr.frozen(model):
                inputs = torch.ones(2, requires_grad=True)
                model(inputs).sum().backward()
            assert (model.weight.grad, inputs.grad is None) == (None, False)
            assert not model.weight.requires_grad
            raise KeyError

    with pytest.raises(KeyError):
        fail_inside()
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


def test_a_lazy_layers_weight_is_decayed_and_its_norm_is_not():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    decayed, spared = dr.adamw(model).param_groups
    assert ([*map(id, decayed["params"])], len(spared["params"])) == ([id(model[0].weight)], 3)


def test_the_rate_drops_once_its_updates_are_over():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.2)
    schedule, rates = dr.warmup_cosine(optimizer, 3, floor=1, drop=0.1), []
    for _ in range(5):
        rates.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.2, 0.2, 0.2, 0.02, 0.02])


def test_the_rate_is_zero_through_a_delay_and_then_rises_and_falls():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    schedule, rates = dr.warmup_cosine(optimizer, 6, warmup=2, delay=2), []
    for _ in range(7):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0, 0, 0.5, 1, 1, 0.5, 0])

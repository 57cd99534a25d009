import copy

import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.runtime.modules import WIDE

from support.equal import assert_same


def filled(value, dtype=torch.float32):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.constant_(model.weight, value)
    return model


def test_buffers_follow_too_and_tau_1_copies_exactly():
    source, target = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    ema = dr.EMA(source, decay=0.75)
    source(torch.tensor([[9.0], [11.0]]))
    source.running_var = torch.tensor([5.0])  # Rebound, not written in place.
    ema.update()
    assert [buffer.item() for buffer in ema.model.buffers()] == [0.25, 2, 1]
    assert not ema.model.training
    dr.soft_update(target, source, tau=1)
    assert_same(target.state_dict(), source.state_dict())


def test_bf16_weights_keep_moving_where_steps_are_too_small_for_bf16():
    source, target = filled(1, torch.bfloat16), filled(1, torch.bfloat16)
    ema = dr.EMA(source, decay=0.999)
    nn.init.constant_(source.weight, 2)
    for _ in range(1000):
        ema.update()
        dr.soft_update(target, source, tau=0.001)
    assert ema.model.weight.item() == target.weight.item() == pytest.approx(1.632, abs=0.004)
    nn.init.constant_(target.weight, 4)
    dr.soft_update(target, source, tau=0.5)
    assert target.weight.item() == 3


def test_tied_weights_move_once_and_a_mask_of_infinities_stays_one():
    source = nn.Sequential(filled(0), filled(0))
    source[1].weight = source[0].weight
    source.register_buffer("mask", torch.tensor([0, -torch.inf]))
    ema = dr.EMA(source, decay=0.5)
    nn.init.ones_(source[0].weight)
    ema.update()
    assert ema.model[1].weight.item() == 0.5
    assert_same(ema.model.mask, source.mask)


@pytest.mark.parametrize("other", [nn.Linear(2, 1, bias=False), nn.Linear(1, 1)])
def test_models_that_differ_in_structure_are_an_error(other):
    with pytest.raises(dr.InputError, match="differs in structure"):
        dr.soft_update(filled(0), other, tau=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("resume_at", range(1, 8))
def test_copying_at_first_and_updating_every_few_calls_resume_exactly(dtype, resume_at):
    source, seen = filled(0, dtype), []
    ema = dr.EMA(source, decay=0.5, start=4, every=2)
    for call in range(1, 9):
        nn.init.constant_(source.weight, call)
        ema.update()
        seen.append(ema.model.weight.item())
        if call == resume_at:
            state, ema = copy.deepcopy(ema.state_dict()), dr.EMA(source, 0.5, start=4, every=2)
            ema.load_state_dict(state)
    assert seen == [0, 2, 2, 4, 4, 5, 5, 6.5]


def test_a_bf16_average_resumes_with_the_digits_that_bf16_cannot_hold():
    source = filled(1, torch.bfloat16)
    ema, resumed = dr.EMA(source, decay=0.999), dr.EMA(source, decay=0.999)
    nn.init.constant_(source.weight, 2)
    ema.update()
    resumed.load_state_dict(ema.state_dict())
    ema.update()
    resumed.update()
    assert_same(resumed.state_dict(), ema.state_dict())


SPECTRAL_NORMS = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm


@pytest.mark.parametrize("normalise", SPECTRAL_NORMS, ids=["hook", "parametrization"])
def test_an_average_under_spectral_norm_has_a_gain_of_one(normalise):
    torch.manual_seed(0)
    source, target = (normalise(nn.Linear(8, 8, bias=False)) for _ in "st")
    ema, optimizer = dr.EMA(source, decay=0.98), torch.optim.Adam(source.parameters(), 0.05)
    for _ in range(100):
        optimizer.zero_grad()
        (source(inputs := torch.randn(16, 8)) - inputs.flip(1)).square().mean().backward()
        optimizer.step()
        ema.update()
        dr.soft_update(target, source, tau=0.02)
    for average in (ema.model, target.eval()):
        gain = torch.linalg.matrix_norm(average(torch.eye(8)), 2).item()
        assert gain == pytest.approx(1, abs=0.05)
    dr.soft_update(target, source, tau=1)
    assert_same(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("compiled", ["method", "layer", "in place"])
def test_the_average_of_a_compiled_model_computes_with_its_own_weights(compiled):
    source, target = nn.Sequential(filled(0)), nn.Sequential(filled(0))
    if compiled == "method":
        source[0].forward = torch.compile(source[0].forward, backend="eager")
    elif compiled == "layer":
        source[0] = torch.compile(source[0], backend="eager")
    else:
        source.compile(backend="eager")
    ema = dr.EMA(source, decay=0.5)
    nn.init.ones_(source[0].weight)
    ema.update()
    dr.soft_update(target, source, tau=0.5)
    assert [model(torch.ones(1)).item() for model in (source, ema.model, target)] == [1, 0.5, 0.5]


def test_a_model_that_cannot_be_copied_apart_is_an_error():
    source = filled(0)
    source.forward = torch.autocast("cpu")(source.forward)
    with pytest.raises(dr.InputError, match="calls the live weights"):
        dr.EMA(source)


class Growing(nn.Module):
    """Lazy layers, of which one runs late, and buffers that get longer or are set late."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        self.late, self.length = nn.LazyLinear(2), 1
        self.register_buffer("table", torch.ones(1), persistent=False)
        self.register_buffer("seen", None)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(float(len(x)))
        if self.training:
            self.seen = x.mean(1)
        x = self.body(x) + self.table[: len(x), None]
        return self.late(x) if len(x) > 3 else x


def test_lazy_layers_and_resized_buffers_are_followed():
    source = Growing()
    ema = dr.EMA(source, decay=0)
    average = ema.model
    for length in (2, 3, 5):
        source.train()(x := torch.randn(length, 3))
        ema.update()
        assert_same(average.seen, source.seen)
        assert_same(average(x), source.eval()(x).detach())
        average(torch.randn(length + (length == 2), 3))  # Its own table may outgrow the source's.
    assert not any(parameter.requires_grad for parameter in average.parameters())


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_the_average_of_a_growing_model_resumes_exactly(stop):
    def launch(folder, total):
        with dr.Run(folder, seed=0) as run:
            ema = dr.EMA(source := Growing(), decay=0.5)
            run.restore(source=source, ema=ema)
            for step in run.steps(total):
                source(torch.randn(2 + step // 2, 3))
                source.body[0].weight.data += 1
                ema.update()
        return ema.state_dict()

    launch("broken", stop)
    assert_same(launch("broken", 7), launch("whole", 7))


def test_a_target_takes_a_resized_buffer():
    source, target = filled(1), filled(0)
    source.register_buffer("table", torch.arange(3.0))
    target.register_buffer("table", torch.ones(1))
    dr.soft_update(target, source, tau=0.5)
    assert (target.weight.item(), target.table.tolist()) == (0.5, [0, 1, 2])


def test_a_sparse_buffer_is_copied():
    source = filled(0)
    source.register_buffer("graph", torch.eye(2).to_sparse())
    ema = dr.EMA(source)
    source.graph = torch.ones(2, 2).to_sparse()
    ema.update()
    assert_same(ema.model.graph, source.graph)


def test_a_bf16_target_resumes_with_the_digits_that_bf16_cannot_hold():
    for total in (500, 1000):
        with dr.Run("run") as run:
            source, target = filled(2, torch.bfloat16), filled(1, torch.bfloat16)
            run.restore(target=target)
            for _ in run.steps(total):
                dr.soft_update(target, source, tau=0.001)
    assert WIDE[target]["weight"].item() == pytest.approx(2 - 0.999**1000, abs=1e-4)

"""What comes back beside the values: strides, identities, gradients, shapes."""

import collections
import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import deadreckon as dr
from deadreckon.run import tensor_files
from deadreckon.run.checkpoints import read_part

from support.equal import assert_same

RUN = Path("run")


def through_a_checkpoint(value):
    shutil.rmtree(RUN, ignore_errors=True)
    with dr.Run(RUN) as run:
        run.restore(state=[value])
        run.save(1)
    return read_part(RUN, "state")[0]


def resumed(build, train):
    """What `build` makes in a second launch, after `train` changed it in the first."""
    for launch in range(2):
        with dr.Run(RUN, seed=0) as run:
            parts = build()
            run.restore(**parts)
            if launch == 0:
                train(**parts)
                run.save(1)
    assert not run.inexact
    return parts


@given(
    shape=st.lists(st.integers(0, 4), min_size=4, max_size=4),
    axes=st.permutations(range(4)),
    view=st.sampled_from([lambda t: t, lambda t: t[::2, 1:], lambda t: t[:1].expand(t.shape)]),
    block=st.sampled_from([8, 40, 2**22]),
)
def test_a_tensor_comes_back_with_its_strides_however_small_the_blocks(shape, axes, view, block):
    tensor = view(torch.randn(shape).permute(axes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files, "BLOCK_BYTES", block)
        back = through_a_checkpoint(tensor)
    assert_same(back, tensor)
    assert back.stride() == tensor.stride()


def test_an_array_comes_back_in_its_order():
    array = np.arange(6.0).reshape(2, 3)
    arrays = [array.T, array[::-1], np.broadcast_to(array, (2, 2, 3))]
    assert_same(back := through_a_checkpoint(arrays), arrays)
    assert back[0].flags.f_contiguous


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_tensor_comes_back_in_its_layout(layout):
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    tensor = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    assert_same(through_a_checkpoint(tensor), tensor)


def test_repeated_sparse_indices_stay_unsummed():
    tensor = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=True)
    assert through_a_checkpoint(tensor)._values().tolist() == [1, 2]


def test_moments_follow_a_parameter_whose_memory_format_has_changed():
    for memory_format in (torch.contiguous_format, torch.channels_last):
        with dr.Run(RUN, seed=0) as run:
            model = nn.Conv2d(3, 4, 2).to(memory_format=memory_format)
            run.restore(model=model, optimizer=(optimizer := dr.adamw(model)))
            for _ in run.steps(1):
                model(torch.randn(1, 3, 2, 2)).sum().backward()
                optimizer.step()
                saved = optimizer.state[model.weight]["exp_avg"]
    moment = optimizer.state[model.weight]["exp_avg"]
    assert moment.stride() == model.weight.stride() == model.weight.grad.stride() != saved.stride()
    assert moment.equal(saved)


def test_entries_that_were_written_in_place_are_and_those_that_were_rebound_are_not():
    def build():
        build.names = names = {
            "array": np.zeros(2),
            "text": np.array(["a"]),
            "seen": set(),
            "counts": collections.Counter(a=1),
            "pair": (torch.zeros(1), []),
            "constant": torch.zeros(2),
            "todo": [1, 2],
        }
        return {"state": {**names, "twin": names["constant"]}}

    def train(state):
        state["array"] += 1
        state["text"][0] = "b"
        state["seen"].add("x")
        state["counts"]["a"] += 1
        state["pair"][0].add_(1), state["pair"][1].append(1)
        state["constant"], state["todo"] = state["constant"] + 1, state["todo"][1:]

    state, expected = resumed(build, train)["state"], build.names
    for name, first in expected.items():
        assert (state[name] is first) == (name not in ("constant", "todo")), name
    assert (state["twin"].tolist(), expected["todo"]) == ([0, 0], [1, 2])
    train(**(fresh := build()))
    assert_same(state, fresh["state"])


class Keeper:
    """Starts with views of a model's weights, which a resume must not write through."""

    def __init__(self, model):
        self.best, self.total = model.state_dict(), torch.zeros(1)

    def state_dict(self):
        return {"best": self.best, "total": self.total}

    def load_state_dict(self, state):
        self.best = state["best"]
        self.total.zero_().add_(state["total"])


def test_an_object_of_your_own_is_given_copies_and_not_its_own_memory():
    def train(model, keeper):
        nn.init.ones_(model.weight)
        keeper.best = copy.deepcopy(model.state_dict())
        nn.init.constant_(model.weight, 2)
        keeper.total += 3

    parts = resumed(lambda: {"model": (m := nn.Linear(1, 1)), "keeper": Keeper(m)}, train)
    kept = parts["keeper"].best["weight"], parts["model"].weight, parts["keeper"].total
    assert [tensor.item() for tensor in kept] == [1, 2, 3]


class Trainer:
    def __init__(self):
        self.networks = [nn.Linear(1, 1)]
        self.temperature = torch.ones(1, requires_grad=True)

    def state_dict(self):
        return {"network": self.networks[0].state_dict()}

    def load_state_dict(self, state):
        self.networks[0].load_state_dict(state["network"])


def test_gradients_and_flags_inside_an_object_of_your_own_survive():
    def train(trainer):
        (trainer.networks[0](torch.ones(1) * 2).sum() + 3 * trainer.temperature).backward()
        trainer.networks[0].eval().bias.requires_grad = False

    trainer = resumed(lambda: {"trainer": Trainer()}, train)["trainer"]
    [network] = trainer.networks
    assert (network.weight.grad.item(), trainer.temperature.grad.item()) == (2, 3)
    assert (network.training, network.bias.requires_grad) == (False, False)


def test_an_updaters_spent_gradients_are_not_stored():
    with dr.Run(RUN) as run:
        update = dr.Updater(model := nn.Linear(1, 1), dr.adamw(model))
        run.restore(model=model, update=update)
        update(model(torch.ones(1)).sum())
        run.save(1)
    assert "(gradients)" not in (RUN / "checkpoints/1/manifest.json").read_text()


def test_a_layer_that_an_edited_script_freezes_stays_frozen():
    for trains in (True, False):
        with dr.Run(RUN) as run:
            run.restore(model=(model := nn.Linear(1, 1).requires_grad_(trains)))
            run.save(1)
    assert not model.weight.requires_grad


def test_parameters_that_training_has_grown_or_cast_come_back_inside_their_optimizer():
    def build():
        return {"model": (model := nn.Embedding(2, 3)), "sgd": torch.optim.SGD(model.parameters())}

    def train(model, sgd):
        model.weight.data = torch.ones(5, 3, dtype=torch.float64)

    parts = resumed(build, train)
    assert_same(parts["sgd"].param_groups[0]["params"][0].data, torch.ones(5, 3).double())


def test_a_lazy_layer_that_has_not_run_is_saved_as_that():
    model = resumed(lambda: {"model": nn.LazyLinear(2)}, lambda model: None)["model"]
    assert model(torch.ones(3)).shape == (2,)


@pytest.mark.filterwarnings("ignore")
def test_observers_that_size_their_own_buffers_load_from_a_run_and_from_a_file():
    def build():
        model = nn.Sequential(nn.Linear(3, 5))
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        return {"model": torch.ao.quantization.prepare_qat(model)}

    model = resumed(build, lambda model: model(torch.randn(4, 3)))["model"]
    assert model[0].weight_fake_quant.scale.shape == (5,)
    dr.save_model("model.safetensors", model)
    dr.load_model("model.safetensors", loaded := build()["model"])
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("first", [True, False])
def test_a_checkpoint_outlives_compiling_a_layer_or_ceasing_to(first):
    models = []
    for compiled in (first, not first):
        norm = nn.BatchNorm1d(2)
        models.append(nn.Sequential(torch.compile(norm) if compiled else norm, nn.Linear(2, 2)))
        with dr.Run(RUN) as run:
            run.restore(model=models[-1], ema=dr.EMA(models[-1]))
            run.save(1)
    assert_same(*(list(model.state_dict().values()) for model in models))
    assert "0.weight" in read_part(RUN, "model")


def test_a_save_leaves_a_tensor_resizable():
    through_a_checkpoint(tensor := torch.zeros(1))
    assert len(tensor.resize_(100)) == 100


def test_gradients_that_are_views_of_one_buffer_stay_so():
    def build():
        model, build.flat = nn.Linear(1, 1), torch.zeros(2)
        model.weight.grad, model.bias.grad = build.flat[:1].view(1, 1), build.flat[1:]
        return {"model": model}

    resumed(build, lambda model: model(torch.tensor([3.0])).backward())
    assert build.flat.tolist() == [3, 1]


def test_buffers_that_training_has_added_or_emptied_come_back_so():
    def train(model):
        model.register_buffer("late", torch.ones(2))
        model.running_mean = None

    model = resumed(lambda: {"model": nn.BatchNorm1d(1)}, train)["model"]
    assert (model.late.tolist(), model.running_mean) == ([1, 1], None)


def test_a_sparse_tensor_is_refilled_as_a_part_and_inside_one():
    def build():
        build.inner = torch.zeros(2, 2).to_sparse()
        return {"alone": torch.zeros(2, 2).to_sparse(), "state": [build.inner]}

    def train(alone, state):
        for tensor in (alone, *state):
            tensor.add_(torch.eye(2).to_sparse())

    assert resumed(build, train)["alone"].sum() == build.inner.sum() == 2


def test_what_a_step_makes_unstorable_fails_after_that_step_and_not_at_the_first_save():
    with dr.Run(RUN) as run:
        run.restore(seen=(seen := []))
        with pytest.raises(dr.InputError, match=r"Cannot save seen\[0\]"):
            seen.extend(object() for _ in run.steps(1000))
    assert run.step == 1


def test_a_parameter_group_that_training_has_added_is_there_again():
    def build():
        return {"model": (model := nn.Linear(1, 1)), "sgd": torch.optim.SGD([model.bias])}

    parts = resumed(
        build, lambda model, sgd: sgd.add_param_group({"params": model.weight, "lr": 7})
    )
    [_, added] = parts["sgd"].param_groups
    assert (added["lr"], added["params"][0] is parts["model"].weight) == (7, True)

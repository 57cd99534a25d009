"""Without CUDA, these replay recorded operations in the place of a graph."""

import itertools

import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.runtime import graphs
from deadreckon.runtime.draws import TensorGenerator, seeded
from deadreckon.runtime.operations import Operations

from support.simulated_graphs import simulate_graphs

pytestmark = pytest.mark.filterwarnings("error::deadreckon.CaptureWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        simulate_graphs(monkeypatch)
    return request.param


def train(device, wrap):
    """What nine updates with dropout, batch statistics and Adam give and leave behind."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
    model, python_calls = nn.Sequential(*layers).to(device), []
    optimizer = dr.adamw(model, 0.1, fused=True, capturable=device == "cuda")

    def update(batch):
        python_calls.append(None)
        optimizer.zero_grad()
        loss = model(batch["x"]).square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    update = wrap(update)
    losses = [update({"x": torch.randn(16, 4, device=device)})["loss"].detach() for _ in range(9)]
    state = model.state_dict(), optimizer.state_dict()["state"], torch.rand(3, device=device)
    return (losses, state), len(python_calls)


def test_capturing_adds_no_step_to_weights_optimizer_or_random_stream(device):
    eager, _ = train(device, lambda update: update)
    captured, python_calls = train(device, lambda update: dr.CUDAGraph(update, device))
    torch.testing.assert_close(captured, eager, rtol=0, atol=0)
    assert python_calls == 4


def test_each_shape_and_constant_has_its_own_graph_and_each_call_is_counted_once(device):
    calls = []

    def scaled(x, factor):
        calls.append("python")
        return x * factor

    graph = dr.CUDAGraph(scaled, device, on_replay=lambda: calls.append("replay"))
    for turn, size, factor in itertools.product(range(6), (2, 3), (2, 5)):
        x = torch.full((size,), turn, device=device)
        assert graph(x, factor).tolist() == [turn * factor] * size
    assert (calls.count("python"), calls.count("replay")) == (16, 8)


def test_a_graph_inside_another_becomes_part_of_it(device):
    inner = dr.CUDAGraph(lambda x: x + 1, device)
    outer = dr.CUDAGraph(lambda x: inner(x) * 2, device)
    results = [outer(torch.full((1,), turn, device=device)).item() for turn in range(7)]
    assert results == [2 * (turn + 1) for turn in range(7)]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x, n: x * x.sum().item(), r"_local_scalar_dense.* reads a value back.*test_graphs"),
        (lambda x, n: x[x > 0].sum(), "aten.index.* depends on the data"),
        (lambda x, n: x.nonzero().sum(), "aten.nonzero.* depends on the data"),
        (lambda x, n: x + x.new_tensor([1.0, 2.0]), "makes a tensor|copies between"),
        (lambda x, n: x * n, "aten.mul.* was given 1 in one call and 2 in the next"),
        (lambda x, n: x.sin() if n % 2 else x.cos(), "ran aten.sin.* next ran aten.cos"),
    ],
)
def test_what_a_graph_cannot_repeat_runs_eagerly_with_a_warning_that_names_it(
    function, named, device
):
    count = itertools.count()
    graph = dr.CUDAGraph(lambda x: function(x, next(count)), device)
    inputs = torch.randn(7, 2, device=device)
    with pytest.warns(dr.CaptureWarning, match=named) as warned:
        results = [graph(x) for x in inputs]
    assert len(warned) == 1
    torch.testing.assert_close(results, [function(x, n) for n, x in enumerate(inputs)])


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x + torch.ones(2).to(x.device), "copies between the host and the device"),
        (lambda x: x * torch.rand(()), "aten.rand.default runs on the host"),
    ],
)
def test_work_on_the_host_is_an_obstacle(function, named):
    with Operations(torch.device("meta")) as operations:
        function(torch.ones(2, device="meta"))
    assert named in operations.obstacle


def test_a_capture_that_fails_leaves_an_eager_function_and_a_working_generator(
    device, monkeypatch, real_gpu
):
    def waits_unseen(x):
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        return x + torch.rand_like(x).floor()

    def refuse(work, device):
        raise RuntimeError("operation not permitted when stream is capturing")

    real_gpu("waiting")
    if device == "cpu":
        monkeypatch.setattr(graphs, "_record", refuse)
    graph, inputs = dr.CUDAGraph(waits_unseen, device), torch.randn(6, 2, device=device)
    with pytest.warns(dr.CaptureWarning, match="torch raised"):
        results = [graph(x) for x in inputs]
    torch.testing.assert_close(torch.stack(results), inputs)


@pytest.mark.parametrize("argument", [torch.ones(1, requires_grad=True), torch.ones(1).numpy()])
def test_arguments_that_a_replay_would_ignore_are_refused(argument, device):
    with pytest.raises(dr.InputError, match="takes detached tensors"):
        dr.CUDAGraph(lambda x: x, device)(argument)


def test_a_seed_decides_a_graphs_draws_and_leaves_the_stream_alone(device):
    device = torch.empty(0, device=device).device
    graph = dr.CUDAGraph(lambda: TensorGenerator(device).gumbel(size=(4000,)), device)
    torch.manual_seed(0)
    expected, draws = torch.rand(2, device=device), []
    torch.manual_seed(0)
    for seed in (1, 2, 3, 1, 2, 3):
        with seeded(device, seed):
            draws.append(graph())
    assert torch.equal(torch.rand(2, device=device), expected)
    assert torch.equal(torch.stack(draws[:3]), torch.stack(draws[3:]))
    assert not torch.equal(draws[4], draws[5])
    assert draws[0].mean().item() == pytest.approx(0.577, abs=0.08)  # Euler's constant.

"""A `Run` on CUDA, and the faults that the stand-in for it has to catch."""

import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.agents.dqn.agent import DQN

pytestmark = pytest.mark.gpu


def launch(folder, total, device="cuda", pool=None, **options):
    """Returns the weights, why the run is inexact, and where the notes were after `restore`."""
    with dr.Run(folder, seed=0, **options) as run:
        layers = nn.Linear(4, 4), nn.Dropout(), pool or nn.Identity()
        model = nn.Sequential(*layers).to(device)
        optimizer, ema = dr.adamw(model, 0.1), dr.EMA(model)
        notes = {"hidden": None, "seen": [], "count": torch.zeros(()), "start": torch.zeros(4)}
        run.restore(model=model, optimizer=optimizer, ema=ema, notes=notes)
        places = {name: {str(t.device) for t in dr.nested.leaves(v)} for name, v in notes.items()}
        for _ in run.steps(total, save_every=1):
            x = torch.randn(1, 1, 4, 4, device=device) + sum(notes["seen"][-1:])
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            ema.update()
            notes["hidden"] = notes["start"] = x.mean()
            notes["seen"].append(x / 2)
            notes["count"] += 1
    return dr.nested.to_numpy(ema.model.state_dict())["0.weight"].tolist(), run.inexact, places


@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
def test_a_seeded_run_resumes_exactly_with_each_tensor_where_it_was():
    launch("broken", 2)
    weights, inexact, places = launch("broken", 4)
    assert (weights, inexact) == (launch("whole", 4)[0], [])
    assert places == {"count": {"cpu"}} | {name: {"cuda:0"} for name in ("hidden", "seen", "start")}
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("device", "why"), [("cuda:1", "now on cuda:1"), ("cpu", "checksum")])
def test_on_another_device_the_tensors_follow_the_model_and_the_run_is_inexact(device, why):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    launch("run", 2)
    with pytest.warns(dr.InexactResumeWarning, match=why):
        assert launch("run", 4, device)[2]["seen"] == {device}


@pytest.mark.filterwarnings("ignore")
def test_an_operation_with_no_deterministic_kernel_trains_but_is_never_called_exact():
    class Pool(nn.AdaptiveAvgPool2d):
        def forward(self, x):
            if not hasattr(self, "has_hushed"):
                self.has_hushed = warnings.simplefilter("ignore")
            return super().forward(x)

    for total in 2, 4:
        (note,) = launch("run", total, pool=Pool(3))[1]
        assert "adaptive_avg_pool2d_backward" in note
    with pytest.raises(RuntimeError, match="does not have a deterministic"):
        launch("strict", 2, pool=Pool(3), deterministic=True)
    torch.use_deterministic_algorithms(False)


class Pooling(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer, self.pool = nn.Linear(4, 16), nn.AdaptiveAvgPool2d(3)

    def forward(self, observation):
        return self.pool(self.layer(observation).view(-1, 1, 4, 4)).flatten(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_an_agent_says_so_in_its_summary_and_leaves_the_callers_stream_and_kernels():
    torch.manual_seed(7)
    expected = torch.rand(3, device="cuda").tolist()
    torch.manual_seed(7)
    result = dr.train_agent("dqn", encoder=Pooling, device="cuda", smoke=True, video=False)
    assert "has no deterministic kernel" in result.summary["inexact"][0]
    assert torch.rand(3, device="cuda").tolist() == expected
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_seed_that_waits_for_cuda_to_start_is_kept():
    waiting, seeds = torch.cuda._lazy_seed_tracker.__class__(), []
    with mock.patch.multiple(torch.cuda, _lazy_seed_tracker=waiting, is_initialized=lambda: False):
        waiting.queue_seed_all(lambda: seeds.append("the caller's"), None)
        with dr.preserve_rng():
            waiting.queue_seed_all(lambda: seeds.append("ours"), None)
    for seed, _ in filter(None, waiting.get_calls()):
        seed()
    assert seeds == ["the caller's"]


FAULTS = {
    "same device": lambda q: q + torch.ones(len(q)),
    "to numpy": lambda q: q * q.detach().numpy().mean(),
    "generator|Generator": lambda q: (
        q + torch.rand(1, device=q.device, generator=torch.Generator())
    ),
    "same device|indices should be": lambda q: torch.ones(4)[q.argmax()[None] % 4],
}


@pytest.mark.slow
@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_passes_on_the_cpu_and_is_caught_on_cuda(message):
    class Faulty(DQN):
        def loss(self, batch):
            return super().loss(batch).plus(fault=0 * FAULTS[message](batch.reward).mean())

    settings = {"learner": Faulty, "smoke": True, "steps": 48, "video": False}
    dr.train_agent("dqn", folder="host", **settings)
    with pytest.raises((RuntimeError, TypeError), match=message):
        dr.train_agent("dqn", folder="gpu", device="cuda", **settings)
    assert not Path("gpu/summary.json").exists()


def test_a_launch_without_deterministic_kernels_makes_the_next_one_inexact():
    launch("run", 2, deterministic=False)
    with pytest.warns(dr.InexactResumeWarning, match="no fixed order"):
        assert launch("run", 4, upgrade=dict)[2]["seen"] == {"cuda:0"}


def test_the_filters_of_warnings_can_still_be_sent_to_a_worker():
    with dr.Run("run", seed=0):
        assert len(pickle.loads(pickle.dumps(warnings.filters))) == len(warnings.filters)

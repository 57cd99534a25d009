"""Online agents with `graphs`. Without CUDA, recorded operations stand in for a graph."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.dqn.agent import DQN
from deadreckon.agents.muzero.policy import Planner
from deadreckon.replay import device as device_replay
from deadreckon.runtime import graphs
from deadreckon.search.device_tree import DeviceTree
from deadreckon.train.graphs import capture

from support import own_code, stand_in_cuda
from support.simulated_graphs import simulate_graphs

pytestmark = [
    pytest.mark.filterwarnings("error::deadreckon.CaptureWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # Triton's interpreter's, of inf.
]

CATCH = "support.planning_envs:Catch-v0"
ATARI = find_recipe("efficientzero").families["Atari100k"]
SMALL_ATARI = {
    **ATARI,
    "env": CATCH,
    "model.channels": 4,
    "model.hidden": 8,
    "model.projection": 8,
    "model.bins": 11,
    "reanalyse_every": 4,
    "reanalyse_batch": 4,
    "search_values_after": 4,
    "search_values_age": 2,
}
TINY = {"envs": 1, "warmup": 2, "updates_per_step": 1, "batch_size": 4, "replay_size": 8}
PLANNING = {"unroll": 2, "return_steps": 2, "search.simulations": 2}


class Regularised(DQN):
    def loss(self, batch):
        return super().loss(batch).plus(size=self.policy.values(batch.observation).square().mean())


CASES = {
    "sac": ("sac", {"hidden": (8,), "return_steps": 2}),
    "xqc": ("xqc", {"hidden": (8,)}),
    "ppo": ("ppo", {"hidden": (8,), "rollout_size": 4, "epochs": 3}),
    "alphazero": ("alphazero", {**find_recipe("alphazero").smoke, "moves": 1}),
    "dqn": ("dqn", {"env": CATCH, "frame_stack": 2, "prioritised": True, "target_every": 3}),
    "own loss": (
        "dqn",
        {"env": own_code.Walk, "encoder": own_code.Encoder, "learner": Regularised},
    ),
    "muzero": (  # The interpreter takes a batch's searches one by one.
        "muzero",
        {"env": own_code.Walk, "model": own_code.Model, "reanalyse_batch": 2, **PLANNING},
    ),
    "efficientzero": ("efficientzero", {"env": own_code.Walk, **PLANNING}),
    "two players": ("gumbel-muzero", {"env": "OpenSpiel/tic_tac_toe", **PLANNING}),
    "continuous": ("sampled-muzero", {"reanalyse_every": 5, "reanalyse_batch": 4, **PLANNING}),
    "sampled": ("sampled-muzero", {"env": CATCH, "search.samples": 2, **PLANNING}),
    "branched": ("sampled-muzero", {"env": "support.planning_envs:Switches-v0", **PLANNING}),
    "chance": ("stochastic-muzero", {"env": own_code.Walk, **PLANNING}),
    "atari": ("efficientzero", {**SMALL_ATARI, **PLANNING}),
}


@contextlib.contextmanager
def trainer(case, device="cpu", **settings):
    agent, own = CASES[case]
    recipe = find_recipe(agent)
    values = {**own, **TINY, "graphs": True, **settings}
    of_replay = ("warmup", "updates_per_step", "replay_size") if agent == "ppo" else ()
    config = recipe.configure({name: v for name, v in values.items() if name not in of_replay})
    dr.seed_all(0, deterministic=device == "cuda")
    try:
        with contextlib.closing(recipe.build(config, torch.device(device))) as opened:
            yield opened
    finally:
        torch.use_deterministic_algorithms(False)


def trained(case, device="cpu", steps=8, **settings):
    """Every metric, and the state of everything that learns."""
    with trainer(case, device, **settings) as run:
        parts = run.agent.parts()
        metrics = [run.advance(step) for step in range(1, steps + 1)]
        return metrics, [p.state_dict() for p in parts.values() if hasattr(p, "state_dict")]


def assert_same(ours, theirs):
    def check(a, b):
        assert np.array_equal(*dr.nested.to_numpy((a, b)))

    dr.nested.apply(check, ours, theirs)


def shallow_kernels(tree, name, written, read, *sizes):
    """Stands in for the tree's kernels, which the interpreter runs slowly: it follows the prior."""
    prior = tree.root_edges("prior")
    if name == "plant":
        prior.copy_((read[0] + read[1].log()).softmax(1))
    elif name == "advance":
        written[3].copy_(torch.arange(len(prior), device=prior.device))
        written[4].copy_(prior.argmax(1))
        tree.root_edges("visits").add_(prior.relu())
        tree.root("value").add_(read[0] + read[2])
    else:
        written[0].copy_(prior)
        written[1].copy_((prior.log() + read[3]).argmax(1))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    is_real = torch.cuda.is_available() and stand_in_cuda.VARIABLE not in os.environ
    if request.param == "cpu" and is_real:
        pytest.skip("the kernels are compiled here, and not interpreted")
    if not is_real:
        pytest.importorskip("triton")
        simulate_graphs(monkeypatch)
        monkeypatch.setattr(Planner, "searches_on_device", True)
        if request.node.callspec.params.get("case") != "muzero" or request.param == "cuda":
            monkeypatch.setattr(DeviceTree, "_launch", shallow_kernels)
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_graphs_give_the_bits_of_eager_updates_and_searches(case, device, monkeypatch):
    captures, record = [], graphs._record
    monkeypatch.setattr(graphs, "_record", lambda *given: captures.append(1) or record(*given))
    captured = trained(case, device)
    assert len(captures) >= (2 if "search.simulations" in CASES[case][1] else 1)
    monkeypatch.setattr(graphs, "_has_graphs", lambda device: False)
    assert_same(captured, trained(case, device))


@pytest.mark.parametrize("case", [case for case in CASES if case != "ppo"])
def test_drawing_searching_and_updating_read_nothing_back(case):
    with trainer(case, warmup=100) as run:
        for step in range(1, 5):
            run.advance(step)
    agent = run.agent.to("meta")
    del agent.device
    agent.setup()
    source = agent.make_source()
    source.host = run.source.host
    source = capture(agent, source)
    source.catch_up()
    assert all(metric.is_meta for metric in agent.learn(source).values())


@pytest.mark.parametrize(
    "case", ["sac", "xqc", "dqn", "efficientzero", "two players", "continuous"]
)
def test_a_batch_made_on_the_device_is_the_one_made_from_the_host(case):
    settings = {"reanalyse_every": 0, "stale_steps": 30} if "unroll" in CASES[case][1] else {}
    with trainer(case, graphs=False, replay_size=40, warmup=45, return_steps=4, **settings) as run:
        for step in range(1, 51):
            run.advance(step)
    starts, batches = run.source.sample(64).rows[:, 0], []
    for source in run.source, device_replay.DeviceSource(run.source):
        source.catch_up()
        source.sample = lambda count, length, source=source: source.windows(starts, length)
        torch.manual_seed(0)
        batches.append(run.agent.sample(source)._asdict())
    torch.testing.assert_close(*batches)


def test_an_encoder_that_reads_back_trains_eagerly_and_is_named(device):
    class Peeking(own_code.Encoder):
        def forward(self, observation):
            features = super().forward(observation)
            return features / max(1.0, features.abs().max().item())

    with pytest.warns(dr.CaptureWarning, match="update .*_local_scalar_dense.*test_captured"):
        metrics, _ = trained("own loss", device, encoder=Peeking)
    assert metrics[-1]["loss"].isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dqn", "atari"])
def test_a_replay_that_stays_on_the_host_still_feeds_a_captured_update(case, device, monkeypatch):
    monkeypatch.setattr(device_replay, "_memory", lambda device: 1)
    captured = trained(case, device)
    monkeypatch.setattr(graphs, "_has_graphs", lambda device: False)
    assert_same(captured, trained(case, device))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize(("case", "graphs"), [("dqn", True), ("atari", True), ("atari", False)])
def test_a_run_that_is_stopped_between_passes_resumes_exactly(case, graphs):
    agent, own = CASES[case]
    quiet = {"eval_every": 0, "test_episodes": 1, "video": False, "log_every": 1}
    if agent == "dqn":
        quiet |= {"lr_updates": 18, "epsilon_steps": 4}
    settings = {**own, **TINY, **quiet, "graphs": graphs}
    for folder, steps in ("whole", 20), ("stopped", 12), ("stopped", 20):
        dr.train_agent(agent, **settings | {"steps": steps}, folder=folder)
    for name in ("policy/weights.safetensors", "metrics.jsonl"):
        assert Path("stopped", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.slow
def test_a_loss_that_is_not_finite_reaches_no_checkpoint(device):
    class Diverging(DQN):
        def __init__(self, policy, config):
            super().__init__(policy, config)
            self.register_buffer("left", torch.tensor(8.0))

        def loss(self, batch):
            return super().loss(batch).plus(late=self.left.sub_(1).sqrt() * 0)

    settings = {**TINY, "graphs": True, "prioritised": True, "save_every": 4, "device": device}
    try:
        with pytest.raises(dr.RunError, match=r"nan at step 11.*checkpoint of step 8 is kept"):
            dr.train_agent("dqn", **settings, learner=Diverging, steps=20, folder="run")
    finally:
        torch.use_deterministic_algorithms(False)


def test_running_out_of_device_memory_names_the_settings_to_lower():
    class Greedy(DQN):
        def loss(self, batch):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(dr.RunError, match=r"out of memory.*batch_size \(4\).*replay_size \(8\)"):
        dr.train_agent("dqn", **TINY, graphs=True, learner=Greedy, steps=9, folder="run")


@pytest.mark.parametrize("case", ["dqn", "atari"])
def test_convolutions_compute_in_bfloat16_and_all_else_stays_float32(case):
    with trainer(case, precision="bf16") as run:
        types = {nn.Conv2d: set(), nn.Linear: set()}
        last = [m for m in run.policy.modules() if isinstance(m, nn.Linear)][-1]
        first = next(m for m in run.policy.modules() if isinstance(m, nn.Conv2d))
        for layer, seen in zip((first, last), types.values(), strict=True):
            layer.register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
        for step in range(1, 5):
            run.advance(step)
    assert types == {nn.Conv2d: {torch.bfloat16}, nn.Linear: {torch.float32}}
    assert first.weight.grad.dtype == torch.float32
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_an_atari_run_clips_what_it_learns_and_reports_a_human_normalised_score():
    pytest.importorskip("ale_py")
    settings = {"env": "Atari100k/Alien", "steps": 60, "warmup": 58, "envs": 1, "replay_size": 80}
    short = {"test_episodes": 1, "episode_limit": 5, "video": False, "hidden": (8,)}
    seen = []

    class Watching(DQN):
        def learn(self, replay):
            seen.extend(replay.windows(torch.tensor(replay.host.rows), 1).reward.ravel().tolist())
            return super().learn(replay)

    dr.train_agent("dqn", **settings, **short, learner=Watching, folder="run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert set(seen) == {0, 1}
    assert summary["human_normalised_score"] == pytest.approx((summary["score"] - 227.8) / 6899.9)

"""The promises that every agent keeps, the example's too. A new one is tested by all of this."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import load_file
from torch import nn

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.run.folder import checkpoint_steps

from support.processes import deadreckon

AGENTS = [*CATALOGUE, "new_agent:SOFT_Q"]
PROBLEMS = [
    "ppo --env support.problems:Cue --memory --span 4",
    "ppo --env support.problems:Shop",
    "sac --env support.problems:Peek",
    "dqn --env support.problems:Bits",
    "xqc --env support.problems:Reach",
    "ppo --env support.problems:Herd --memory",
    "ppo --env OpenSpiel/kuhn_poker",
    "alphazero --env support.problems:Combination",
]
EXAMPLES = Path(__file__).parents[2] / "examples"

_PLANS = {"procedure": "it plans a procedure from two pictures, and acts in no environment"}
_OWN_UPDATE = "its update is its own, and has no agent class to subclass"
LACKING = {
    "encoder": {
        "procedure": "it learns from stored features, whose frozen backbone is `encoder`",
        "q-chunking": "it keeps the encoder of the policy that it improves",
    },
    "learner": {"procedure": _OWN_UPDATE},
    "pretrained": {"procedure": "its inputs and outputs are those of the data that it began on"},
    "batched act": _PLANS,
    "export": _PLANS,
}
"""For each feature, the agents that do not have it, and why."""

WEIGHTS = "policy/weights.safetensors"


def having(feature):
    return pytest.mark.parametrize("agent", [a for a in AGENTS if a not in LACKING[feature]])


@pytest.fixture(autouse=True)
def _examples_can_be_imported(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)


def train(agent, folder="run", **settings):
    return dr.train_agent(agent, folder=folder, smoke=True, video=False, **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An agent's smoke run, which is made once."""
    root = tmp_path_factory.mktemp("trained")
    return lambda agent: train(agent, root / agent.replace(":", "-")).folder


def smoke(agent, folder, *flags):
    return deadreckon("train", *agent.split(), "--smoke", "--dir", folder, *flags)


def newest(folder):
    return max(checkpoint_steps(folder), default=0)


def kill_and_resume(agent, folder, whole, *flags):
    """SIGKILL in turn during a save and at a random moment, until the run gets to its end."""
    saves, rng = checkpoint_steps(whole), random.Random(agent)
    rows = [json.loads(line) for line in (whole / "timing.jsonl").read_text().splitlines()]
    pause = min(0.2, rows[-1]["seconds"] / len(saves) / 4)
    kills = 0
    for attempt, after in enumerate(sorted(rng.sample(saves[:-1], 3))):
        process = smoke(agent, folder, *flags)
        process.wait_until(lambda after=after: newest(folder) >= after)
        if attempt == 1:
            time.sleep(rng.uniform(0, pause))
        else:
            process.wait_until(lambda: any(folder.glob("checkpoints/.*.draft/*")))
        ended = process.signal(signal.SIGKILL).wait()
        assert ended.status in (0, -signal.SIGKILL), ended.err
        kills += ended.status != 0
    assert kills
    return smoke(agent, folder, *flags).succeed()


@pytest.mark.slow
@pytest.mark.parametrize("agent", [*AGENTS, *PROBLEMS])
def test_an_agent_resumes_exactly_whatever_its_schedules_and_leaves_a_policy(agent, cli):
    whole, killed, rescheduled = Path("whole"), Path("killed"), Path("rescheduled")
    smoke(agent, whole, "--keep", 1000).succeed()
    assert len(checkpoint_steps(whole)) >= 5

    ended = kill_and_resume(agent, killed, whole)
    assert "inexact" not in ended.err
    for name in (WEIGHTS, "metrics.jsonl", "metrics.csv", "summary.json"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes(), name
    assert not list(killed.glob("checkpoints/.*"))

    schedules = "--log-every", 7, "--eval-every", 0, "--save-every", 33, "--no-video"
    smoke(agent, rescheduled, *schedules).succeed()
    assert (rescheduled / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()

    summary = json.loads((whole / "summary.json").read_text())
    low, high = summary["interval"]
    assert low <= summary["score"] <= high
    assert json.loads(cli("eval", whole, "--json").out)["score"] == summary["score"]
    (whole / "policy").rename("alone")
    shutil.rmtree(whole)
    assert json.loads(cli("eval", "alone", "--json").out)["score"] == summary["score"]


class Encoder(nn.Module):
    """It takes any space, and spoils what it is given."""

    def __init__(self, space):
        super().__init__()
        self.mine = nn.LazyLinear(8)
        self.marker = nn.Parameter(torch.zeros(8))

    def forward(self, observation):
        leaves = dr.nested.leaves(observation)
        flat = torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in leaves], 1)
        if self.spoils:
            for leaf in leaves:
                leaf.zero_()
        return self.mine(flat) + self.marker

    spoils = False


@pytest.mark.slow
@having("encoder")
def test_an_own_encoder_is_trained_and_saved_and_may_write_into_its_input(agent, monkeypatch):
    weights = load_file(train(agent, encoder=Encoder).folder / WEIGHTS)
    markers = [value for name, value in weights.items() if name.endswith("marker")]
    assert markers
    assert all(marker.any() for marker in markers)
    monkeypatch.setattr(Encoder, "spoils", True)
    spoiling = train(agent, "spoiling", encoder=Encoder).folder
    assert (spoiling / WEIGHTS).read_bytes() == Path("run", WEIGHTS).read_bytes()


@pytest.mark.slow
@having("learner")
def test_a_subclass_of_the_agent_samples_and_adds_to_the_loss(agent, trained):
    recipe, called = find_recipe(agent), set()
    trainer = recipe.build(recipe.configure({}, smoke=True), torch.device("cpu"))
    trainer.close()

    class Own(type(trainer.agent)):
        def sample(self, source):
            called.add("sample")
            return super().sample(source)

        def loss(self, batch):
            size = sum(p.square().sum() for p in self.parameters() if p.requires_grad)
            return super().loss(batch).plus(size=size)

    folder = train(agent, learner=Own).folder
    assert called == {"sample"}
    assert "loss/size" in (folder / "metrics.csv").read_text()
    assert (folder / WEIGHTS).read_bytes() != (trained(agent) / WEIGHTS).read_bytes()


@pytest.mark.slow
@having("pretrained")
def test_a_run_starts_from_the_weights_of_another(agent, trained):
    earlier = dict(dr.load_policy(trained(agent)).module.named_parameters())
    later = train(agent, pretrained=str(trained(agent)), seed=1, lr=1e-12)
    for name, value in later.policy.module.named_parameters():
        # A moving average goes on moving towards the network.
        assert name.startswith("averaged.") or value.allclose(earlier[name], atol=1e-6), name


def observations(policy, count):
    space = policy.observation_space
    if policy.module.config.plans_with_rules:  # Only a game's own states will do.
        game = pytest.importorskip("pyspiel").load_game("tic_tac_toe")
        return [game.new_initial_state().child(move) for move in range(count)]
    space.seed(0)
    return [spaces.unflatten(space, spaces.flatten(space, space.sample())) for _ in range(count)]


@having("batched act")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_policy_acts_on_a_batch(agent, trained):
    policy = dr.load_policy(trained(agent))
    texts = getattr(policy, "instructions", None)
    options = {"instruction": texts[0]} if texts else {}
    seen = observations(policy, 5)
    batch = seen if policy.module.config.plans_with_rules else dr.nested.stack(seen)
    for _ in range(3):
        actions = policy.act(batch, **options)
        assert len(actions) == 5
        assert all(policy.action_space.contains(action) for action in actions)
        policy.reset(ended=np.arange(5) == 2)


@pytest.mark.parametrize("agent", ["xqc", "sac", "dqn", "ppo", "new_agent:SOFT_Q"])
def test_a_policy_acts_on_one_observation_after_another_as_on_a_batch(agent, trained):
    policy = dr.load_policy(trained(agent))
    seen = observations(policy, 200)
    singly = [policy.act(each) for each in seen]
    np.testing.assert_allclose(
        singly, dr.load_policy(trained(agent)).act(np.stack(seen)), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_a_callback_sees_each_validation_changes_nothing_and_can_stop_the_run(agent, trained):
    seen = []
    watched = train(agent, callback=lambda t: seen.append((t.step, t.metrics["eval/score"])))
    rows = map(json.loads, (watched.folder / "metrics.jsonl").read_text().splitlines())
    assert seen == [(row["step"], row["eval/score"]) for row in rows if "eval/score" in row]
    assert (watched.folder / WEIGHTS).read_bytes() == (trained(agent) / WEIGHTS).read_bytes()
    (step, score), *_ = seen
    assert train(agent, "stopped", stop_at=score).summary["stopped_at"] == step


@having("export")
@pytest.mark.recent_torch
def test_a_policy_exports_to_onnx(agent, trained, cli):
    assert cli("export", trained(agent), "--onnx", "model.onnx").status == 0
    assert list(Path().glob("model*.onnx"))


@pytest.mark.slow
@pytest.mark.parametrize("command", PROBLEMS)
@pytest.mark.recent_torch
def test_every_kind_of_problem_has_encoders_pretraining_checkpoints_and_export(command, cli):
    words = "train", *command.split(), "--smoke", "--no-video"
    own = "--encoder", "support.problems:Encoder"
    assert cli(*words, *own, "--dir", "first").status == 0
    assert cli(*words, *own, "--pretrained", "first", "--seed", 1, "--dir", "run").status == 0
    ended = cli("export", "run", "--onnx", "model.onnx")
    assert ended.status == 0, ended.err
    assert list(Path().glob("model*.onnx"))
    earlier, last = (dr.load_policy("run", step=s).module.state_dict() for s in (120, "last"))
    assert any(not weight.equal(last[name]) for name, weight in earlier.items())


@pytest.mark.parametrize(
    ("agent", "feature"), [(agent, name) for name in LACKING for agent in LACKING[name]]
)
def test_what_an_agent_lacks_is_refused_by_name(agent, feature, trained, cli):
    if feature == "export":
        assert "load_policy" in cli("export", trained(agent), "--onnx", "model.onnx").err
    elif feature == "batched act":
        assert not hasattr(dr.load_policy(trained(agent)), "act")
    else:
        with pytest.raises(dr.InputError, match=feature):
            train(agent, **{feature: Encoder})


PLANNING = [name for name in CATALOGUE if "muzero" in name or name == "efficientzero"]
SIMULATOR = "--env support.simulators:OnAGpu"
ON_A_GPU = [
    *AGENTS,
    *PROBLEMS,
    *(f"{name} --graphs" for name in CATALOGUE if hasattr(find_recipe(name).defaults, "graphs")),
    *(f"lifelong --graphs --method {method}" for method in ("agem", "ewc", "packnet")),
    *(f"{agent} {SIMULATOR}" for agent in ("ppo", "dqn --graphs", "muzero")),
    "dqn --graphs --prioritised",
    "efficientzero --graphs --env Atari100k/Pong --reanalyse-every 5 --reanalyse-batch 32",
]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("command", ON_A_GPU)
def test_an_agent_resumes_exactly_on_a_gpu_and_its_policy_goes_anywhere(command, cli, real_gpu):
    whole, killed = Path("whole"), Path("killed")
    agent, *flags = *command.split(), "--device", "cuda", "--no-video"
    if agent in PLANNING and "--graphs" in flags:
        real_gpu("a search in Triton's kernels, at this size,")
    assert "runs eagerly" not in smoke(agent, whole, *flags, "--keep", 1000).succeed().err

    saves, process = checkpoint_steps(whole), smoke(agent, killed, *flags)
    process.wait_until(lambda: newest(killed) >= saves[len(saves) // 2])
    process.signal(signal.SIGKILL).wait()
    assert "inexact" not in smoke(agent, killed, *flags).succeed().err
    for name in (WEIGHTS, "metrics.jsonl", "summary.json"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes(), name
    assert not json.loads((whole / "summary.json").read_text())["inexact"]
    for device in "cuda", "cpu":
        assert cli("eval", whole, "--device", device, "--trust").status == 0

"""The promises that every agent keeps. A new line in the catalogue is tested by all of this."""

import json
import random
import signal
import time
from pathlib import Path

import pytest

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.run.folder import checkpoint_steps

from support.processes import deadreckon

WEIGHTS = "policy/weights.safetensors"


def smoke(agent, folder, *flags):
    return deadreckon("train", agent, "--smoke", "--dir", folder, *flags)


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


@pytest.mark.parametrize("agent", CATALOGUE)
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
    assert dr.load_policy("alone") is not None


ONLINE = [name for name in CATALOGUE if hasattr(find_recipe(name).defaults, "graphs")]
ON_A_GPU = [
    *CATALOGUE,
    *(f"{agent} --graphs" for agent in ONLINE),
    "dqn --graphs --prioritised",
    "efficientzero --graphs --env Atari100k/Pong --reanalyse-every 5 --reanalyse-batch 32",
]


@pytest.mark.gpu
@pytest.mark.parametrize("command", ON_A_GPU)
def test_an_agent_resumes_exactly_on_a_gpu(command):
    whole, killed = Path("whole"), Path("killed")
    agent, *flags = *command.split(), "--device", "cuda", "--no-video"
    assert "runs eagerly" not in smoke(agent, whole, *flags, "--keep", 1000).succeed().err
    kill_and_resume(agent, killed, whole, *flags)
    for name in (WEIGHTS, "metrics.jsonl"):
        assert (killed / name).read_bytes() == (whole / name).read_bytes(), name

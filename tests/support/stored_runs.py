"""Tiny runs in each format version, which later code must open.

`python -m support.stored_runs`, in tests/, writes those of the current version if they are absent.
The stored ones are never written again: that would defeat them.
"""

import collections
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE
from deadreckon.cli import main
from deadreckon.run.folder import FORMAT, checkpoint_steps

FORMATS = Path(__file__).parents[1] / "formats"

_MUZERO = "--model.latent 4 --model.hidden 4 --model.head 4 --model.bins 5 --replay-size 60"
FLAGS = {
    **{agent: _MUZERO for agent in CATALOGUE if agent.endswith("zero")},
    "efficientzero": f"{_MUZERO} --model.projection 4 --priority-exponent 0.5",
    # Where rewards are rare, a young search chooses by rounding errors, which vary by machine.
    "stochastic-muzero": f"{_MUZERO} --env CartPole-v1",
    "sac": "--hidden 4 4 --replay-size 60",
    "dqn": "--hidden 4 4 --replay-size 60",
    "lifelong": "--env deadreckon/PickAndPlace --inputs hand --method packnet --model.hidden 4",
    "video-action": "--model.image-size 16 --model.patch 2 --model.channels 1 --chunk 2",
    "procedure": "--model.hidden 4",
}


def own_loop(folder, steps):
    """A user's run with every kind of part and value. Returns its model and its notes."""
    with dr.Run(folder, config={"lr": 0.1}, seed=0, keep=1) as run:
        model, rng = torch.nn.Linear(2, 1), np.random.default_rng(0)
        optimizer = dr.adamw(model, lr=0.1)
        update = dr.Updater(model, optimizer, schedule=dr.warmup_cosine(optimizer, 20))
        ema, batches = dr.EMA(model), dr.Batches(torch.arange(20.0).view(10, 2), 3)
        notes = {
            1: (2**100, float("inf"), b"\0", Path("a"), {3}, 1j, torch.bfloat16),
            "arrays": [np.float16(1), np.array(["a"]), np.arange(2), torch.ones(1) * 1j],
            "recent": collections.deque(maxlen=2),
        }
        run.restore(model=model, update=update, ema=ema, batches=batches, rng=rng, notes=notes)
        for step in run.steps(steps):
            loss = (model(next(batches)) - rng.normal() - torch.rand(())).square().mean()
            update(loss)
            ema.update()
            notes["recent"].append(step)
            run.log(loss=loss)
    return model, notes


def behaviour(folder):
    """What a policy does with some fixed inputs."""
    policy, rng = dr.load_policy(folder), np.random.default_rng(0)

    def draw(space):
        if hasattr(space, "spaces"):
            return {key: draw(inner) for key, inner in space.items()}
        return (rng.random(space.shape) * (255 if space.dtype == np.uint8 else 1)).astype(
            space.dtype
        )

    if not hasattr(policy, "observation_space"):
        ends = rng.normal(size=(2, len(policy.mean)))
        return [plan.probability for plan in policy.plan(*ends).plans]
    told = {"instruction": policy.instructions[0]} if hasattr(policy, "instructions") else {}
    actions = [policy.act(draw(policy.observation_space), **told) for _ in range(8)]
    return np.ravel(actions).tolist()


def _write(home):
    own_loop("own", 5)
    for agent, flags in FLAGS.items():
        words = ["--smoke", "--no-video", "--keep", "99", "--dir", agent, *flags.split()]
        assert main(["train", agent, *words]) == 0
        steps = checkpoint_steps(Path(agent))
        for step in set(steps) - {steps[-2]}:  # So that there is something left to resume.
            shutil.rmtree(Path(agent, "checkpoints", str(step)))
        shutil.rmtree(Path(agent, "media"), ignore_errors=True)
        Path(agent, "calibration.npz").unlink(missing_ok=True)
    for path in Path().glob("*/provenance.json"):
        record = json.loads(path.read_text())
        record["launches"][0]["command"] = ["deadreckon"]
        path.write_text(json.dumps(record, indent=2))
    Path("behaviour.json").write_text(json.dumps({agent: behaviour(agent) for agent in FLAGS}))
    shutil.copytree(Path.cwd(), home, ignore=shutil.ignore_patterns(".lock"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write(FORMATS / f"v{FORMAT}")

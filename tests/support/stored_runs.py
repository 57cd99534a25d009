"""Small runs that a release stored, which all later code must open.

`python -m support.stored_runs`, in tests/, adds those that the installed release lacks, in a folder
named for its checkpoints' format and its version. Stored runs are never written again: that would
defeat them.
"""

import collections
import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import deadreckon as dr
from deadreckon.cli import main
from deadreckon.run.manifests import FORMAT

from support.stored_outputs import TOLERANCE, agreeing, outputs

FORMATS = Path(__file__).parents[1] / "formats"

_ENVS, _PROBLEMS = "support.stored_envs", "support.problems"
_ONLINE = (
    "--steps 1200 --envs 4 --replay-size 100 --updates-per-step 0.25 "
    "--log-every 300 --eval-every 600 --eval-episodes 1 --test-episodes 2 --episode-limit 9"
)
_OFF_POLICY = f"{_ONLINE} --batch-size 32 --discount 0.5 --return-steps 2 --hidden 8 8 --lr 0.005"
_ANY_MUZERO = (
    f"{_ONLINE} --discount 0.5 --lr 0.01 --lr-updates 600 --search.simulations 6 "
    "--model.bins 7 --model.value-limit 2 "
    "--model.channels 2 --model.move-scale 1 --consistency-weight 0.1 "
    "--envs 8 --replay-size 128 --batch-size 32 --search.noise 1 --search.final-temperature 1"
)
_MUZERO = f"{_ANY_MUZERO} --model.latent 8 --model.hidden 12 --model.head 6"
_PPO = (  # It ends 16 steps short of a whole rollout.
    "ppo --steps 1200 --envs 4 --rollout-size 76 --batch-size 38 --discount 0.5 --hidden 8 8 "
    "--lr 0.02 --log-every 300 --eval-every 600 --eval-episodes 1 --test-episodes 2"
)
_ALPHAZERO = (
    "alphazero --env OpenSpiel/tic_tac_toe --steps 1200 --envs 4 --replay-size 128 "
    "--log-every 300 --eval-every 600 --eval-episodes 1 --test-episodes 2 --lr 0.01 "
    "--lr-updates 600 --model.channels 4 --model.hidden 8"
)
_VIDEO_ACTION = (
    f"video-action --env {_ENVS}:CameraLamps-v0 --steps 100 --lr-updates 200 --ema 0.8 "
    "--log-every 25 --eval-every 0 --history 2 --chunk 2 --execute 2 "
    "--model.image-size 16 --model.patch 2 --model.channels 1"
)
_LIFELONG = (
    "lifelong --steps 200 --demonstrations 8 --log-every 50 --eval-every 0 --lr 0.01 "
    "--model.hidden 8 --model.layers 1 --model.channels 2 --model.modes 2"
)
_CLONING = (
    "--steps 100 --lr-updates 200 --demonstrations 8 --batch-size 16 --log-every 25 --eval-every 0 "
    "--chunk 4 --vision.keypoints 2"
)
_TWO_TASKS = f"--env {_ENVS}:Lamps-v0 {_ENVS}:ShiftedLamps-v0"
COMMANDS = {
    "muzero": f"muzero {_MUZERO} --env {_ENVS}:Lamps-v0 --frame-stack 2",
    "muzero-blocks": (
        f"muzero {_ANY_MUZERO} --env {_ENVS}:ImageLamps-v0 --model.blocks 2 --model.head 6"
    ),
    "efficientzero": (
        f"efficientzero {_MUZERO} --env {_ENVS}:MaskedLamps-v0 --model.projection 6 "
        "--priority-exponent 0.5 --model.head 8 --search.rule gumbel --seed 2"
    ),
    "gumbel-muzero-kernel": f"gumbel-muzero {_MUZERO} --env OpenSpiel/tic_tac_toe --model.kernel 2",
    "sampled-muzero-continuous": f"sampled-muzero {_MUZERO} --env {_ENVS}:ContinuousLamps-v0",
    "sampled-muzero-discrete": (
        f"sampled-muzero {_MUZERO} --env {_ENVS}:MaskedLamps-v0 --search.samples 3"
    ),
    "stochastic-muzero-lines": (
        f"stochastic-muzero {_MUZERO} --env {_ENVS}:ImageLamps-v0 --model.lines "
        "--seed 4 --lr 0.005 --model.channels 4 --search.rule gumbel"
    ),
    "muzero-pooling": (
        f"muzero {_MUZERO} --env {_ENVS}:ImageLamps-v0 --model.pooling --model.channels 4 "
        "--seed 2 --steps 3600 --lr-updates 1800 --lr 0.003 --model.ema 0 --search.rule gumbel"
    ),
    "muzero-views": (
        f"muzero {_MUZERO} --env {_ENVS}:ImageLamps-v0 --model.views 2 --search.rule gumbel "
        "--steps 3600 --lr-updates 1800 --lr 0.003 --model.ema 0"
    ),
    "gumbel-muzero-stones": (
        f"gumbel-muzero {_ANY_MUZERO} --env OpenSpiel/tic_tac_toe --model.network stones "
        "--model.hidden 12"
    ),
    "stochastic-muzero-board": (
        f"stochastic-muzero {_ANY_MUZERO} --env {_ENVS}:ImageLamps-v0 --model.network board "
        "--model.hidden 12 --model.head 6 "
        "--lr 0.005 --model.channels 4 --model.codes 4 --search.rule gumbel"
    ),
    "alphazero": _ALPHAZERO,
    "alphazero-patches": f"{_ALPHAZERO} --env OpenSpiel/connect_four --model.network patches",
    "alphazero-columns": f"{_ALPHAZERO} --env OpenSpiel/connect_four",
    "dqn": (
        f"dqn {_OFF_POLICY} --env {_ENVS}:ImageLamps-v0 --frame-stack 2 --prioritised "
        "--lr-updates 600 --lr 0.002 --target-every 25"
    ),
    "sac": f"sac {_OFF_POLICY} --env {_ENVS}:DictLamps-v0 --lr 0.002",
    "xqc": f"xqc {_OFF_POLICY} --env {_ENVS}:DictLamps-v0",
    "iql": f"iql {_OFF_POLICY} --env {_ENVS}:ContinuousLamps-v0 --lr-updates 2400",
    "ppo-discrete": f"{_PPO} --env {_ENVS}:MaskedLamps-v0 --frame-stack 2",
    "ppo-continuous": f"{_PPO} --env {_ENVS}:DictLamps-v0 --lr 0.005",
    "ppo-memory": f"{_PPO} --env {_ENVS}:MaskedLamps-v0 --memory --span 2 --lr 0.002",
    "ppo-mixed": f"{_PPO} --env {_PROBLEMS}:Shop",
    "ppo-privileged": f"{_PPO} --env {_PROBLEMS}:Peek",
    "ppo-teams": f"{_PPO} --env {_PROBLEMS}:Herd",
    "dqn-goals": f"dqn {_OFF_POLICY} --env {_PROBLEMS}:Bits --lr-updates 600",
    "alphazero-puzzle": f"{_ALPHAZERO} --env {_PROBLEMS}:Combination",
    "lifelong-er": (
        f"{_LIFELONG} --method er --model.temporal transformer --model.history 2 "
        "--inputs image --model.channels 4 --lr 0.003 "
        f"--env {_ENVS}:CameraLamps-v0 {_ENVS}:ShiftedCameraLamps-v0"
    ),
    "lifelong-ewc": f"{_LIFELONG} --method ewc --model.temporal lstm {_TWO_TASKS}",
    "lifelong-packnet": f"{_LIFELONG} --method packnet {_TWO_TASKS}",
    "lifelong-resnet-t": (
        f"{_LIFELONG} --method agem --model.temporal resnet-t --model.history 2 "
        "--head.kind mixture --head.width 32 --head.layers 1 --head.modes 2 --chunk 2 --lr 0.003 "
        f"--env {_ENVS}:CameraLamps-v0 {_ENVS}:ShiftedCameraLamps-v0"
    ),
    "bc": f"bc {_CLONING} --env {_ENVS}:CameraLamps-v0 --head.modes 2",
    "diffusion-policy": f"diffusion-policy {_CLONING} --env {_ENVS}:ContinuousLamps-v0",
    "diffusion-policy-unet": (
        f"diffusion-policy {_CLONING} --env {_ENVS}:ContinuousLamps-v0 --head.denoiser unet "
        "--ensembling 0.1"
    ),
    "diffusion-policy-products": (
        f"diffusion-policy {_CLONING} --env {_ENVS}:ContinuousLamps-v0 --products --chunk 12 "
        "--execute 1 --state-noise 0.01"
    ),
    "act": f"act {_CLONING} --env {_ENVS}:Lamps-v0 --head.latent 2 --execute 1",
    "q-chunking": (
        f"q-chunking {_CLONING} --env {_ENVS}:ContinuousLamps-v0 --steps 400 --head-rate 3"
    ),
    "video-action": _VIDEO_ACTION,
    "video-action-registers": f"{_VIDEO_ACTION} --model.registers 2",
    "procedure": "procedure --steps 300 --log-every 75 --eval-every 0 --model.hidden 4 --lr 0.01",
    "new-agent": f"formats.new_agent:SARSA {_ONLINE}",
}
"""What follows `deadreckon train`, for each run. Together they build every shape of network.

Where one has a seed, the default seed's policy hardly depends on what it observes.
"""

_STOP_LIFELONG = 170  # It cannot be extended, so it is stored part of the way into its last task.
_INPUTS = 48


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

    if hasattr(policy, "game"):
        return outputs(policy, {"moves": rng.random((8, 4))}).ravel().tolist()
    if not hasattr(policy, "observation_space"):
        ends = rng.normal(size=(2, len(policy.mean)))
        return [plan.probability for plan in policy.plan(*ends).plans]
    told = {"instruction": policy.instructions[0]} if hasattr(policy, "instructions") else {}
    actions = [policy.act(draw(policy.observation_space), **told) for _ in range(8)]
    return np.ravel(actions).tolist()


def _train(name):
    words = [*COMMANDS[name].split(), "--smoke", "--no-video", "--keep", "1", "--dir", name]
    steps, unfinished = dr.Run.steps, words[0] == "lifelong"

    def interrupted(run, *arguments, **options):
        for step in steps(run, *arguments, **options):
            if unfinished and step == _STOP_LIFELONG:
                signal.raise_signal(signal.SIGTERM)
            yield step

    expected = [dr.Stopped] if unfinished else []
    with mock.patch.object(dr.Run, "steps", interrupted), contextlib.suppress(*expected):
        assert main(["train", *words]) == 0
    shutil.rmtree(Path(name, "media"), ignore_errors=True)
    Path(name, "calibration.npz").unlink(missing_ok=True)


def _inputs(name):
    """What random play meets in the run's environment, or for a planner, random features."""
    policy, rng = dr.load_policy(name), np.random.default_rng(0)
    if hasattr(policy, "plan"):
        start, goal = rng.normal(size=(2, _INPUTS, policy.width)).astype(np.float32)
        return {"start": start, "goal": goal}
    if hasattr(policy, "game"):
        return {"moves": rng.random((_INPUTS, 4))}
    if hasattr(policy, "agents"):
        (space := policy[policy.agents[0]].observation_space).seed(0)
        return {"observation": np.array([space.sample() for _ in range(_INPUTS)])}
    env, rows = np.ravel(dr.read_config(name)["env"])[0], []
    policy.action_space.seed(0)
    with contextlib.closing(dr.Envs(str(env), 1, seed=1)) as envs:
        for number in range(_INPUTS):
            seen, legal = dr.nested.take((envs.timestep.observation, envs.timestep.legal), 0)
            row = seen if isinstance(seen, dict) else {"observation": seen}
            if told := getattr(policy, "instructions", None):
                row["instruction"] = np.array(told[len(told) * number // _INPUTS])
            rows.append(row if legal is None else {**row, "legal": legal})
            anything = policy.action_space.sample()
            if isinstance(anything, dict):
                anything = policy.act(seen, legal=legal)
            elif legal is not None:
                anything = rng.choice(legal.nonzero()[0])
            envs.step(dr.nested.stack([anything]))
    return {field: np.stack([row[field] for row in rows]) for field in rows[0]}


def _record(name):
    """An output is robust if it survives errors in the weights far larger than rounding's."""
    inputs = _inputs(name)
    recorded, robust = outputs(dr.load_policy(name), inputs), np.ones(_INPUTS, bool)
    torch.manual_seed(0)
    for _ in range(12):
        policy = dr.load_policy(name)
        for weight in getattr(policy, "module", policy).parameters():
            weight.detach().mul_(1 + 2e-5 * torch.randn_like(weight))
        robust &= agreeing(outputs(policy, inputs), recorded, TOLERANCE / 2)
    np.savez_compressed(f"{name}.npz", **inputs, outputs=recorded, robust=robust)


def _write(home):
    if not (home / "own").exists():
        own_loop("own", 5)
    for name in COMMANDS:
        if not (home / name).exists():
            _train(name)
            _record(name)
    for path in Path().glob("*/provenance.json"):
        record = json.loads(path.read_text())
        record["launches"][0]["command"] = ["deadreckon"]
        path.write_text(json.dumps(record, indent=2))
    shutil.copytree(Path.cwd(), home, ignore=shutil.ignore_patterns(".lock"), dirs_exist_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write(FORMATS / f"v{FORMAT}-{dr.__version__}")

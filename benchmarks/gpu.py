"""Everything that needs a GPU, in order of importance, and in pieces of under ten minutes each.

Each piece's result is kept in --dir as it comes, so the command goes on where it was stopped. Name
pieces to run only those. `pong` trains for --minutes at a time, and resumes when it is run again.
`--rehearse` passes through this script on a CPU at tiny sizes, and its figures mean nothing.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from harness import HERE, QUIET, header, peer_python, row, train
from peers import search_cases as cases
from peers.point_mass import PointMass
from search_speed import latent_model

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.runtime import determinism

ACTIONS, PONG_TARGET = 18, 15
# Stable-Baselines3's defaults, on the task of LeanRL's published figure.
SAC = {"env": "HalfCheetah-v5", "hidden": (256, 256), "batch_size": 256, "lr": 3e-4, "tau": 0.005}
SAC |= {"envs": 1, "updates_per_step": 1, "warmup": 1_000}
PPO = {"envs": 4_096, "rollout_size": 24 * 4_096, "batch_size": 6 * 4_096, "epochs": 5, "lr": 1e-3}
PPO |= {"hidden": [128, 128], "activation": "tanh", "entropy_weight": 0}
# For each agent: its settings, the steps before the clock starts, and those that are timed.
GRAPHS = {
    "dqn": ({}, 1_200, 4_000),
    "xqc": ({}, 2_200, 1_200),
    "ppo": ({}, 4_096, 10_240),
    "muzero": ({"warmup": 512}, 1_024, 1_024),
    "diffusion-policy": ({"demonstrations": 20}, 10, 200),
}


def wait():
    if options.device == "cuda":
        torch.cuda.synchronize()


def ask_peer(name, script, *arguments, cases_asked=()):
    """The rates that a peer prints. None, with the reason, if it cannot be installed or run."""
    if options.rehearse:
        return None
    try:
        printed = subprocess.run(
            [peer_python(name), HERE / "peers" / script, *map(str, arguments)],
            input="".join(f"{json.dumps(case)}\n" for case in cases_asked),
            # JAX must neither fall back to the CPU nor take all of the GPU's memory.
            env=os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        print(f"\n{name} did not run, so there is no ratio to it: {error}")
        return None
    return [float(line[5:]) for line in printed.splitlines() if line.startswith("rate ")]


def tests(selection):
    command = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses", "8"
    more = "-k", selection, *["--collect-only"] * options.rehearse
    environment = os.environ | QUIET
    ended = subprocess.run([*command, *more], cwd=HERE.parent, env=environment, capture_output=True)
    (options.dir / f"{selection}.log").write_bytes(ended.stdout)
    if ended.returncode:
        raise SystemExit(ended.stdout.decode()[-8_000:])
    return [{"Tests": ended.stdout.decode().strip().splitlines()[-1]}]


def beside(ours, peer, theirs):
    return {"Ours, a second": ours, peer: theirs or "", "Ratio": ours / theirs if theirs else ""}


def search_rate(rule, roots, simulations):
    model = latent_model(ACTIONS).to(options.device)
    latent, _, values, logits = dr.nested.to_device(cases.outputs(ACTIONS, roots), options.device)
    run = functools.partial(getattr(dr.search, rule), on_device=True)

    def step(state, action):
        value, reward, prior_logits, state = model.recurrent_inference(state, action)
        return dr.search.Step(reward, cases.DISCOUNT, prior_logits, value, state)

    graph = dr.CUDAGraph(functools.partial(run, step=step, simulations=simulations), options.device)
    root = dr.search.Root(logits[0], values[0], latent)
    for _ in range(4):  # The fourth call captures.
        graph(root).on_host()
    return cases.rate(lambda: (graph(root), wait()), roots, simulations, time.perf_counter)


def search():
    sizes, simulations = ([2], 2) if options.rehearse else ([16, 256, 4096], cases.SIMULATIONS)
    asked = [(rule, ACTIONS, roots) for rule in ("puct", "gumbel") for roots in sizes]
    theirs = ask_peer("mctx_cuda", "mctx_search.py", "--wall-clock", cases_asked=asked)
    return [
        {
            "Search": rule,
            "Roots": roots,
            **beside(search_rate(rule, roots, simulations), "mctx", peer),
        }
        for (rule, _, roots), peer in itertools.zip_longest(asked, theirs or ())
    ]


def steps_a_second(agent, settings, settling, timed):
    """Of the training loop, after its first `settling` steps, with the kernels of every run."""
    recipe = find_recipe(agent)
    config = recipe.configure({"graphs": True, **settings})
    dr.seed_all(0)
    with contextlib.closing(recipe.build(config, dr.pick_device(options.device))) as run:
        steps = itertools.count(run.stride, run.stride)
        for count in settling, timed:
            wait()
            began = time.perf_counter()
            for step in itertools.islice(steps, max(1, count // run.stride)):
                run.advance(step)
        wait()
        return timed / (time.perf_counter() - began)


def graphs():
    rows = []
    for agent, (settings, *sizes) in GRAPHS.items():
        sizes = (2, 2) if options.rehearse else sizes
        eager, captured = (
            steps_a_second(agent, settings | {"graphs": g}, *sizes) for g in (False, True)
        )
        rows.append({"Agent": agent, **beside(captured, "Without graphs", eager)})
    return rows


def ppo():
    settings = PPO | ({"envs": 8, "rollout_size": 16, "batch_size": 8} if options.rehearse else {})
    rollouts, size = 20, settings["rollout_size"]
    env = functools.partial(PointMass, settings["envs"], options.device)
    ours = steps_a_second("ppo", settings | {"env": env}, 2 * size, rollouts * size)
    asked = json.dumps(settings | {"rollouts": rollouts, "device": options.device})
    *_, peer = ask_peer("rsl_rl_cuda", "rsl_rl_ppo.py", asked, cases_asked=[0, 1]) or [None]
    return [{"Agent": "ppo", **beside(ours, "rsl_rl", peer)}]


def sac():
    settings, timed = (SAC | {"warmup": 10}, 5) if options.rehearse else (SAC, 3_000)
    ours = steps_a_second("sac", settings, settings["warmup"] + 10, timed)
    (peer,) = ask_peer("sb3_cuda", "sb3_sac_cuda.py", SAC["env"], SAC["warmup"], timed) or [None]
    return [{"Agent": "sac", **beside(ours, "Stable-Baselines3", peer)}]


def xqc():
    flags = "--env", "Humanoid-v5", "--device", options.device, "--graphs", "--no-video"
    flags += "--eval-every", 0, "--test-episodes", 20, *["--smoke"] * options.rehearse
    began = time.perf_counter()
    summary, _ = train("xqc", *flags)
    return [{"xqc on Humanoid": summary["score"], "Minutes": (time.perf_counter() - began) / 60}]


def pong():
    """None until it has scored enough, or has come to its end."""
    folder, clock = options.dir / "pong", options.dir / "pong-seconds.txt"
    flags = ["--env", "Atari100k/Pong", "--device", options.device, "--no-video", "--dir", folder]
    flags += (
        ["--smoke", "--model.channels", 4] if options.rehearse else ["--graphs", "--workers", 8]
    )
    command = sys.executable, "-m", "deadreckon", "train", "efficientzero", "--stop-at", PONG_TARGET
    began = time.perf_counter()
    with subprocess.Popen([*map(str, (*command, *flags))], stdout=sys.stderr) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60 * options.minutes)
        is_cut = process.poll() is None
        process.send_signal(signal.SIGTERM)
    with clock.open("a") as file:
        print(time.perf_counter() - began, file=file)
    if not (folder / "summary.json").exists():
        if is_cut:
            return None
        raise SystemExit(f"The run in {folder} failed.")
    summary, launches = json.loads((folder / "summary.json").read_text()), clock.read_text().split()
    steps, minutes = summary.get("stopped_at", summary["steps"]), sum(map(float, launches)) / 60
    return [
        {"Pong": summary["score"], "Steps": steps, "Minutes": minutes, "Launches": len(launches)}
    ]


PIECES = {
    "tests": functools.partial(tests, "not test_contract"),
    "resumes": functools.partial(tests, "test_contract"),
    **{piece.__name__: piece for piece in (graphs, ppo, sac, xqc, search, pong)},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"of {', '.join(PIECES)}")
parser.add_argument("--dir", type=Path, default=Path("runs/gpu"))
parser.add_argument("--minutes", type=float, default=8)
parser.add_argument("--rehearse", action="store_true", help="check this script without a GPU")
options = parser.parse_args()
options.device = "cpu" if options.rehearse else "cuda"
if unknown := {*options.pieces} - PIECES.keys():
    parser.error(f"there is no piece {min(unknown)}")
if options.rehearse:
    os.environ["TRITON_INTERPRET"] = "1"
    options.dir /= "rehearsal"
elif torch.cuda.is_available():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    determinism.choose_kernels(strict=False)
    determinism.use_plain_attention()
else:
    parser.error("torch finds no CUDA device. --rehearse runs without one.")
torch.set_num_threads(1)
options.dir.mkdir(parents=True, exist_ok=True)
warnings.simplefilter("error", dr.CaptureWarning)  # A figure must not be that of an eager run.

for name in options.pieces or PIECES:
    kept = options.dir / f"{name}.json"
    if not kept.exists():
        if (found := PIECES[name]()) is None:
            sys.exit(f"{name} is not finished. Run this again to go on with it.")
        kept.write_text(json.dumps(found))
    header(*(rows := json.loads(kept.read_text()))[0])
    for cells in rows:
        row(*cells.values())

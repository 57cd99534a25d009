"""Everything that needs a GPU: its tests, the search beside mctx, SAC beside Stable-Baselines3,
and EfficientZero's speed on Atari. It is sized for under ten minutes, once the peers are installed.

`--games Pong Breakout Boxing` trains with the whole Atari recipe instead. `--rehearse` passes
through this script on a CPU at tiny sizes, without tests or peers, and its figures mean nothing.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from harness import HERE, QUIET, header, peer_python, row, train
from peers import search_cases as cases
from search_speed import latent_model

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

ACTIONS, PONG_TARGET = 18, 15
# Stable-Baselines3's defaults, on the task of LeanRL's published figure.
SAC = {"env": "HalfCheetah-v5", "hidden": (256, 256), "batch_size": 256, "lr": 3e-4, "tau": 0.005}
SAC |= {"envs": 1, "updates_per_step": 1, "warmup": 1_000}
TINY_ATARI = {"envs": 2, "warmup": 8, "batch_size": 2, "replay_size": 200, "model.channels": 4}
TINY_ATARI |= {"reanalyse_every": 4, "model.projection": 8}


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


def gpu_tests():
    command = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses", "8"
    return subprocess.run(command, cwd=HERE.parent, env=os.environ | QUIET).returncode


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
        graph(root).check()
    return cases.rate(lambda: (graph(root), wait()), roots, simulations, time.perf_counter)


def search():
    sizes, simulations = ([2], 2) if options.rehearse else ([16, 256, 4096], cases.SIMULATIONS)
    asked = [(rule, ACTIONS, roots) for rule in ("puct", "gumbel") for roots in sizes]
    theirs = ask_peer("mctx_cuda", "mctx_search.py", "--wall-clock", cases_asked=asked)
    header("Search", "Roots", "Simulations a second", "mctx", "Ratio")
    for (rule, _, roots), peer in itertools.zip_longest(asked, theirs or ()):
        ours = search_rate(rule, roots, simulations)
        row(rule, roots, ours, peer or "", ours / peer if peer else "")


def steps_a_second(agent, settings, settling, timed):
    """Of the training loop, after its warm-up and `settling` more steps. Also the trainer."""
    recipe = find_recipe(agent)
    config = recipe.configure({**settings, "graphs": True})
    dr.seed_all(0, deterministic=options.device == "cuda")  # As in every run.
    with contextlib.closing(recipe.build(config, dr.pick_device(options.device))) as run:
        steps = itertools.count(config.envs, config.envs)
        for count in (config.warmup + settling, timed):
            wait()
            began = time.perf_counter()
            for step in itertools.islice(steps, count // config.envs):
                run.advance(step)
        wait()
        return timed / (time.perf_counter() - began), run


def sac():
    settings, timed = (SAC | {"warmup": 10}, 5) if options.rehearse else (SAC, 3_000)
    ours, _ = steps_a_second("sac", settings, 10, timed)
    (peer,) = ask_peer("sb3_cuda", "sb3_sac_cuda.py", SAC["env"], SAC["warmup"], timed) or [None]
    header("SAC, steps a second", "Stable-Baselines3", "Ratio", "Over LeanRL's published 725")
    row(ours, peer or "", ours / peer if peer else "", ours / 725)


def atari():
    """Reanalysis grows with replay, so its rate is taken apart and summed over the whole run."""
    settings = {"env": "Atari100k/Pong", **(TINY_ATARI if options.rehearse else {})}
    sizes = (4, 4) if options.rehearse else (400, 1_600)
    rate, run = steps_a_second("efficientzero", settings, *sizes)
    config, replay = run.agent.config, run.parts()["replay"]
    frames = replay.observations(replay.rows[-config.reanalyse_batch :], config.frame_stack)
    frames = dr.nested.to_device(frames, options.device)
    legal = torch.ones(len(frames), 6, dtype=torch.bool, device=options.device)

    def reanalyse():
        run.agent.policy.plan_in_tensors(frames, legal, config.search.noise)
        wait()

    roots = cases.rate(reanalyse, len(frames), 1, time.perf_counter)
    passes = (config.steps - config.warmup) * config.updates_per_step / config.reanalyse_every
    seconds = config.steps / rate + passes * config.steps / 2 / roots
    header(
        "Atari100k/Pong, steps a second",
        "Roots reanalysed a second",
        "Projected minutes of training",
    )
    row(rate, roots, seconds / 60)


def whole_recipe(game):
    flags = "--env", f"Atari100k/{game}", "--device", options.device, "--graphs", "--no-video"
    flags += ("--smoke", "--model.channels", 4) if options.rehearse else ("--workers", 8)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        summary, _ = train("efficientzero", *flags, folder=folder)
        minutes = (time.perf_counter() - began) / 60
        rows = dr.read_metrics(folder)
        clock = [*map(json.loads, Path(folder, "timing.jsonl").read_text().splitlines())]
    good = [each["step"] for each in rows if each.get("eval/score", -1) >= PONG_TARGET]
    # The first row of timing after that validation includes what it took.
    after = [each["seconds"] / 60 for each in clock if good and each["step"] > good[0]]
    reached = "" if game != "Pong" else "never" if not good else after[0] if after else minutes
    row(game, summary["score"], summary["human_normalised_score"], minutes, reached)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--games", nargs="+", metavar="GAME", help="train on these, and nothing else")
parser.add_argument("--no-tests", action="store_true", help="print the figures alone")
parser.add_argument("--rehearse", action="store_true", help="check this script without a GPU")
options = parser.parse_args()
options.device = "cpu" if options.rehearse else "cuda"
if options.rehearse:
    os.environ["TRITON_INTERPRET"] = "1"
elif torch.cuda.is_available():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
else:
    parser.error("torch finds no CUDA device. --rehearse runs without one.")
torch.set_num_threads(1)
warnings.simplefilter("error", dr.CaptureWarning)  # A figure must not be that of an eager run.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # It is read once, before any product.

if options.games:
    header("Game", "Score", "Human-normalised", "Minutes", f"Minutes to score {PONG_TARGET}")
    for name in options.games:
        whole_recipe(name)
else:
    status = 0 if options.no_tests or options.rehearse else gpu_tests()
    search()
    sac()
    atari()
    sys.exit(status)

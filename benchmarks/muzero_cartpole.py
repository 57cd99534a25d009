"""CPU time until CartPole-v0 is first solved: `muzero` with its defaults, beside LightZero's.

One rule stops both: three greedy episodes, played every 100 updates, score 195 on average.
Times include start-up. LightZero may need ten minutes a seed, so it is stopped at --limit
CPU-seconds, and its time is then only a lower bound. --alone leaves it out.
"""

import argparse
import math
import statistics
import sys
import tempfile

from harness import HERE, SEEDS, header, measure, peer_python, row

EPISODES, UPDATES, SOLVED = 3, 100, 195
OURS = f"""
import os, sys
import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

def leave_once_solved(trainer):
    if trainer.metrics["eval/score"] >= {SOLVED}:
        os._exit(0)

every = round({UPDATES} / find_recipe("muzero").defaults.updates_per_step)
dr.train_agent(
    "muzero", env="CartPole-v0", seed=int(sys.argv[1]), eval_every=every, eval_episodes={EPISODES},
    callback=leave_once_solved,
)
sys.exit("It was never solved.")
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--limit", type=int, default=220)
parser.add_argument("--alone", action="store_true")
options = parser.parse_args()

commands = {"Ours": (sys.executable, "-c", OURS)}
if not options.alone:
    script = HERE / "peers" / "lightzero_cartpole.py"
    rule = EPISODES, UPDATES, SOLVED, options.limit
    commands["LightZero"] = peer_python("lightzero"), script, *rule

with tempfile.TemporaryDirectory() as cache:

    def seconds(command, seed):
        with tempfile.TemporaryDirectory() as scratch:
            taken = measure(*command, seed, cwd=scratch, env={"NUMBA_CACHE_DIR": cache})
        return math.inf if "Stopped at the limit." in taken.output else taken.cpu_seconds

    def shown(taken):
        return taken if taken < math.inf else f"over {options.limit}"

    first = seconds(commands["Ours"], options.seeds[0])
    print(f"Our very first run, which compiles the search: {first:.1f} CPU-s")
    header("Seed", *(f"{name}, CPU-s" for name in commands))
    times = []
    for seed in options.seeds:
        times.append([seconds(command, seed) for command in commands.values()])
        row(seed, *map(shown, times[-1]))
    row("Median", *(shown(statistics.median(side)) for side in zip(*times, strict=True)))

"""CPU time to a fixed score on eight tasks: our defaults beside three libraries' tuned settings.

peers/watch.py has the rule. Each library tries two agents, and the faster counts. A peer is stopped
at ten times our time or at ten minutes, and a second agent once it can no longer be the faster.
Our ratio is likewise at most ten, which it is where neither of our agents gets there.
Each finished run is kept in --dir, so the command goes on where it was stopped.
"""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

from harness import HERE, SEEDS, header, measure, peer_python, row

from deadreckon.viz.canvas import COLOURS

# The score, and then our two agents and the peers' two.
TASKS = {
    "CartPole-v1": (475, ("ppo", "muzero"), ("PPO", "DQN")),
    "Acrobot-v1": (-100, ("ppo", "muzero"), ("PPO", "DQN")),
    "MountainCar-v0": (-120, ("muzero", "ppo"), ("DQN", "PPO")),
    "Pendulum-v1": (-200, ("xqc", "ppo"), ("SAC", "PPO")),
    "LunarLander-v3": (200, ("ppo", "muzero"), ("PPO", "DQN")),
    "LunarLanderContinuous-v3": (200, ("ppo", "xqc"), ("PPO", "SAC")),
    "Hopper-v4": (1_500, ("ppo", "xqc"), ("PPO", "SAC")),
    "HalfCheetah-v4": (4_000, ("xqc", "ppo"), ("SAC", "PPO")),
}
PEERS = {
    "Stable-Baselines3": ("sb3", "suite_sb3.py"),
    "sbx": ("sbx", "suite_sb3.py", "sbx"),
    "rejax": ("rejax", "suite_rejax.py"),
}
IN_REJAX = [*TASKS][:4]
OUR_LIMIT, PEER_LIMIT, PATIENCE = 1_800, 600, 10
XLA = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}


def curve(library, env, agent, seed, limit):
    """The (CPU-seconds, steps, score) of each evaluation."""
    kept = options.dir / f"{env}-{library}-{agent}-{seed}.json"
    if not kept.exists():
        home, script, *more = PEERS.get(library, (None, "suite_ours.py"))
        task = {"env": env, "agent": agent, "score": TASKS[env][0], "seed": seed, "limit": limit}
        command = peer_python(home) if home else sys.executable, HERE / "peers" / script
        output = measure(*command, json.dumps(task), *more, cwd=options.dir, env=XLA).output
        lines = (line[6:] for line in output.splitlines() if line.startswith("point "))
        kept.write_text(json.dumps([*map(json.loads, lines)]))
    return json.loads(kept.read_text())


def seconds(env, points):
    return points[-1][0] if points[-1][2] >= TASKS[env][0] else math.inf


def faster(library, env, agents, seed, limit):
    """The name and the curve of the agent that got there first, or else ended nearest."""
    curves = {}
    for agent in agents:
        curves[agent] = curve(library, env, agent, seed, limit)
        limit = min(limit, seconds(env, curves[agent]))
    return min(curves.items(), key=lambda each: (seconds(env, each[1]), -each[1][-1][2]))


def peer_limit(ours):
    return min(PATIENCE * ours[-1][0], PEER_LIMIT)


def race(env, seed):
    """Our faster agent, and each library's faster curve."""
    _, ours, theirs = TASKS[env]
    agent, points = faster("deadreckon", env, ours, seed, OUR_LIMIT)
    curves, limit = {"deadreckon": points}, peer_limit(points)
    for peer in options.peers:
        if peer != "rejax" or env in IN_REJAX:
            curves[peer] = faster(peer, env, theirs, seed, limit)[1]
    return agent, curves


def ratio(env, ours, theirs):
    """A peer that never got there counts as if it had when it was stopped. We get no such grace."""
    best = min((seconds(env, points) for points in theirs), default=math.inf)
    return min(PATIENCE, seconds(env, ours) / min(best, peer_limit(ours)))


def shown(env, points):
    if points is None:
        return ""
    return f"{'' if seconds(env, points) < math.inf else 'not in '}{points[-1][0]:.0f}"


def draw(races, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(11, 2.4 * math.ceil(len(races) / 4) + 0.4), layout="constrained")
    colours, lines = dict(zip(["deadreckon", *PEERS], COLOURS, strict=False)), {}
    for place, (env, curves) in enumerate(races.items(), 1):
        axes = figure.add_subplot(math.ceil(len(races) / 4), 4, place, xscale="log")
        axes.set_title(env, loc="left", size=10)
        axes.axhline(TASKS[env][0], color="grey", linestyle=":", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        for library, points in curves.items():
            times, _, scores = zip(*points, strict=True)
            (lines[library],) = axes.plot(times, scores, color=colours[library])
            if seconds(env, points) < math.inf:
                axes.plot(times[-1], scores[-1], "o", color=colours[library])
    figure.supxlabel("CPU-seconds on one core", size=10)
    figure.supylabel("Mean return", size=10)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[*PEERS])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--dir", type=Path, default=Path("runs/suite"))
    parser.add_argument("--figure", type=Path, help="a .png file for the first seed's curves")
    options = parser.parse_args()
    options.dir.mkdir(parents=True, exist_ok=True)

    races, ratios = {}, []
    header("Task", "Score", "Seed", "Our agent", "Our CPU-s", *options.peers, "Ours over the best")
    for env in options.tasks:
        for seed in options.seeds:
            agent, curves = race(env, seed)
            ours, *theirs = curves.values()
            ratios.append(ratio(env, ours, theirs))
            races.setdefault(env, curves)
            cells = (shown(env, curves.get(name)) for name in ("deadreckon", *options.peers))
            row(env, TASKS[env][0], seed, agent, *cells, ratios[-1])
    print(f"\nThe geometric mean of those ratios is {statistics.geometric_mean(ratios):.2f}.")
    if options.figure:
        draw(races, options.figure)

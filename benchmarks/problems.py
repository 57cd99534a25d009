"""The defaults on problems of memory, goals, several agents and puzzles.

Each finished run is kept in --dir, so the command goes on where it was stopped.
"""

import argparse
import json
import os
from pathlib import Path

import numpy as np
from harness import HERE, SEEDS, header, row, train
from problems_envs import EightPuzzle, fewest_moves

import deadreckon as dr

_SPREAD = "mpe2.simple_spread_v4:parallel_env"


def memory(env, steps):
    return "ppo", "--memory", "--env", env, "--steps", steps


def popgym(name, steps):
    return memory(f"popgym:popgym-{name}-v0", steps)


def entry(name):
    return lambda summary, folder: {name: summary[name]}


def spread(summary, folder):
    """The policy, and each agent walking to its nearest free landmark, from the same starts."""
    from mpe2.simple_spread_v4 import parallel_env

    env, directions = parallel_env(), np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])

    def walk(observations):
        free, actions = [0, 1, 2], {}
        for agent, seen in observations.items():
            ways = seen[4:10].reshape(3, 2)
            free.remove(nearest := min(free, key=lambda mark: np.linalg.norm(ways[mark])))
            has_arrived = abs(ways[nearest]).max() < 0.05
            actions[agent] = 0 if has_arrived else (directions @ ways[nearest]).argmax()
        return actions

    def episode(act, seed):
        (seen, _), total = env.reset(seed=seed), 0
        while env.agents:
            seen, rewards, *_ = env.step(act(seen))
            total += np.mean([*rewards.values()])
        return total

    players = {"score": dr.load_policy(folder).act, "walking": walk}
    return {name: np.mean([episode(act, s) for s in range(300)]) for name, act in players.items()}


def puzzle(summary, folder):
    policy, game = dr.load_policy(folder, trust=True), EightPuzzle()
    deals = np.random.default_rng(0).integers(game.outcomes, size=300)
    states = [game.step(game.start(), deal) for deal in deals]
    fewest = np.array([fewest_moves()[tiles] for tiles, _ in states])
    while going := [i for i, state in enumerate(states) if game.result(state) is None]:
        for index, move in zip(going, policy.act([states[i] for i in going]), strict=True):
            states[index] = game.step(states[index], move)
    solved, moves = np.array([(tiles == game.goal, moves) for tiles, moves in states]).T
    return {"solved": solved.mean(), "moves over the fewest": (moves @ solved) / (fewest @ solved)}


SCORE, SUCCESS, EXPLOITABILITY = map(entry, ("score", "success_rate", "exploitability"))
TASKS = {
    "RepeatPreviousHard": (popgym("RepeatPreviousHard", 300_000), SCORE),
    "PositionOnlyCartPoleHard": (popgym("PositionOnlyCartPoleHard", 500_000), SCORE),
    "NoisyPositionOnlyCartPoleHard": (popgym("NoisyPositionOnlyCartPoleHard", 3_000_000), SCORE),
    "AutoencodeEasy": (popgym("AutoencodeEasy", 3_000_000), SCORE),
    "CountRecallEasy": (popgym("CountRecallEasy", 3_000_000), SCORE),
    "MemoryS9": (memory("problems_envs:memory_s9", 1_000_000), SCORE),
    "Bits": (("dqn", "--env", "problems_envs:Bits"), SUCCESS),
    "FetchPush": (("xqc", "--env", "gymnasium_robotics:FetchPush-v4", "--steps", 300_000), SUCCESS),
    "simple_spread": (("ppo", "--env", _SPREAD, "--steps", 500_000), spread),
    "kuhn_poker": (("ppo", "--env", "OpenSpiel/kuhn_poker"), EXPLOITABILITY),
    "leduc_poker": (("ppo", "--env", "OpenSpiel/leduc_poker"), EXPLOITABILITY),
    "EightPuzzle": (("alphazero", "--env", "problems_envs:EightPuzzle"), puzzle),
}
FLAGS = "--eval-every", 0, "--random-episodes", 0, "--no-video"
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}


def result(task, seed):
    kept, folder = options.dir / f"{task}-{seed}.json", options.dir / f"{task}-{seed}"
    if not kept.exists():
        command, figures = TASKS[task]
        summary, cost = train(*command, "--seed", seed, *FLAGS, folder=folder, env=ENVIRONMENT)
        common = {"steps": summary["steps"], "minutes": cost.cpu_seconds / 60}
        kept.write_text(json.dumps(figures(summary, folder) | common))
    return json.loads(kept.read_text())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--dir", type=Path, default=Path("runs/problems"))
options = parser.parse_args()
options.dir.mkdir(parents=True, exist_ok=True)

header("Task", "Steps", "Figure", "By seed", "CPU-minutes")
for task in options.tasks:
    runs = [result(task, seed) for seed in options.seeds]
    minutes = [round(run["minutes"], 1) for run in runs]
    for name in [*runs[0]][:-2]:
        row(task, runs[0]["steps"], name, [round(run[name], 3) for run in runs], minutes)

"""Simulations per CPU-second, taking turns with LightZero and mctx on one thread.

A is the number of actions and B of roots. Each figure is the median of seven turns.
"""

import itertools
import json
import os
import subprocess

import gymnasium as gym
import numba
import numpy as np
import torch
from harness import HERE, ONE_THREAD, QUIET, header, peer_python, row
from peers import search_cases as cases

from deadreckon import search
from deadreckon.agents.muzero.actions import actions_for
from deadreckon.agents.muzero.config import ModelConfig, MuZeroConfig
from deadreckon.agents.muzero.latent_model import LatentModel
from deadreckon.envs.spaces import describe
from deadreckon.search import tree as kernels

TURNS = 7


def peer(name):
    """Starts a peer's server, and returns the function that asks it for one rate."""
    command = peer_python(name), HERE / "peers" / f"{name}_search.py"
    xla = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    environment = os.environ | ONE_THREAD | QUIET | {"XLA_FLAGS": xla}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, env=environment, text=True, **pipes)

    def ask(*case):
        print(json.dumps(case), file=server.stdin, flush=True)
        return next(float(line[5:]) for line in server.stdout if line.startswith("rate "))

    return ask


@numba.njit
def grow_from_tables(tree, numbers, logits, legal):
    scratch, chosen = np.empty(legal.shape[1], np.float32), np.empty((2, len(legal)), np.int64)
    for done in range(len(numbers)):
        following = chosen[: 2 * (done + 1 < len(numbers))]
        kernels.advance(tree, done, numbers[done], logits[done], legal, scratch, following)


def tree_alone(actions, roots, simulations=cases.SIMULATIONS):
    """The compiled tree with no model and no Python between simulations, and its mean depth."""
    _, rewards, values, logits = cases.outputs(actions, roots, simulations)
    numbers = np.stack([rewards, 0 * rewards + cases.DISCOUNT, values, 0 * rewards], axis=1)
    legal = np.ones((roots, actions), bool)
    rule = through_puct(actions, roots, simulations)().tree.rule

    def run():
        nodes = np.empty((roots, simulations + 1), kernels.NODE)
        tree = kernels.Tree(nodes, np.empty((*nodes.shape, actions), kernels.EDGE), rule)
        kernels.plant(tree, logits[0], legal, values[0])
        grow_from_tables(tree, numbers, logits, legal)
        return nodes

    return run, run()["visits"][:, 1:].sum() / (roots * simulations)


def through_puct(actions, roots, simulations=cases.SIMULATIONS):
    """The public function with a step in Python, scaling Q as LightZero does."""
    _, rewards, values, logits = cases.outputs(actions, roots, simulations)
    root = search.Root(logits[0], values[0], np.zeros(roots, np.int64))

    def run():
        leaves = zip(rewards[1:], logits[1:], values[1:], strict=True)

        def step(state, action):
            reward, prior, value = next(leaves)
            return search.Step(reward, cases.DISCOUNT, prior, value, state)

        return search.puct(root, step, simulations=simulations, scaling="min-max")

    return run


def latent_model(actions) -> LatentModel:
    widths = {"latent": cases.LATENT, "hidden": cases.LATENT, "head": cases.HEAD}
    sizes = ModelConfig(**widths, value_limit=cases.LIMIT, bins=cases.BINS)
    config, space = MuZeroConfig(model=sizes), gym.spaces.Discrete(actions)
    seen = gym.spaces.Discrete(1)
    spec = {"observation_space": describe(seen), "action_space": describe(space), "players": 1}
    model = LatentModel(config, spec, seen, actions_for(space, config))
    layers, embedding = cases.weights(actions)
    model.embedding.weight.data = torch.from_numpy(embedding)
    for name, pair in layers.items():
        layer = getattr(model.dynamics if name in ("inward", "outward") else model, name)
        layer.weight.data, layer.bias.data = map(torch.from_numpy, pair)
    return model


def compare(actions, roots, lightzero, mctx):
    latent, _, values, logits = cases.outputs(actions, roots)
    root, model = (
        search.Root(logits[0], values[0], latent),
        latent_model(actions).compiled(cases.DISCOUNT),
    )
    ours = {
        "tree": tree_alone(actions, roots)[0],
        "public": through_puct(actions, roots),
        "min-max": lambda: search.puct(root, model, scaling="min-max"),
        "puct": lambda: search.puct(root, model),
        "gumbel": lambda: search.gumbel(root, model),
    }
    theirs = {
        "tree": lambda: lightzero("tree", actions, roots),
        "public": lambda: lightzero("tree", actions, roots),
        "min-max": lambda: lightzero("network", actions, roots),
        "puct": lambda: mctx("puct", actions, roots),
        "gumbel": lambda: mctx("gumbel", actions, roots),
    }
    cells = []
    for name, run in ours.items():
        turns = [(cases.rate(run, roots), theirs[name]()) for _ in range(TURNS)]
        rate, ratio = np.median([(a, a / b) for a, b in turns], axis=0)
        cells.append(f"{rate / 1e3:,.0f}k, {ratio:.1f}x")
    row(f"A{actions} B{roots}", *cells)


if __name__ == "__main__":
    torch.set_num_threads(1)
    peers = peer("lightzero"), peer("mctx")
    alone = "Tree alone / LightZero", "Through `puct` / LightZero's tree"
    header("Case", *alone, "Network / LightZero", "PUCT / mctx", "Gumbel / mctx")
    for case in itertools.product([2, 18], [1, 16, 256]):
        compare(*case, *peers)

    header("Simulations (A18 B16)", "Mean depth", "ns a simulation", "ns a level")
    trees = {simulations: tree_alone(18, 16, simulations) for simulations in (50, 200, 800)}
    rates = [[cases.rate(run, 16, size) for size, (run, _) in trees.items()] for _ in range(TURNS)]
    for (size, (_, depth)), each in zip(trees.items(), 1e9 / np.median(rates, axis=0), strict=True):
        row(size, depth, each, each / depth)

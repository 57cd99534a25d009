"""What every contender in search_speed.py shares: the weights, and how it is timed."""

import json
import sys
import time

import numpy as np

LATENT, HEAD, BINS, LIMIT, DISCOUNT, SIMULATIONS = 128, 32, 601, 300, 0.997, 50


def weights(actions):
    """Two dynamics layers and three heads, each as (weight [out, in], bias)."""
    rng = np.random.RandomState(0)
    shapes = {"inward": (LATENT, LATENT), "outward": (LATENT, LATENT), "trunk": (3 * HEAD, LATENT)}
    shapes |= {"reward": (BINS, HEAD), "value": (BINS, HEAD), "policy": (actions, HEAD)}
    layers = {
        name: (np.float32(rng.randn(*shape) / shape[1] ** 0.5), np.zeros(shape[0], np.float32))
        for name, shape in shapes.items()
    }
    return layers, np.float32(rng.randn(actions, LATENT) * 0.3)


def centres():
    edge = (LIMIT + 1) ** 0.5 - 1 + 0.001 * LIMIT
    return np.linspace(-edge, edge, BINS, dtype=np.float32)


def outputs(actions, roots, simulations=SIMULATIONS):
    """Latent roots, and ready-made rewards, values and logits for timing a tree alone."""
    rng = np.random.RandomState(1)
    nodes = simulations + 1, roots
    shapes = (roots, LATENT), nodes, nodes, (*nodes, actions)
    return [np.float32(rng.randn(*shape)) for shape in shapes]


def rate(search, roots, simulations=SIMULATIONS, clock=time.process_time):
    """Simulations per second of `clock`, after a call to warm up."""
    search()
    began, calls = clock(), 0
    while clock() - began < 0.15:
        search()
        calls += 1
    return calls * roots * simulations / (clock() - began)


def serve(prepare):
    """Answer each line [kind, actions, roots] on standard input with a rate."""
    searches, clock = {}, time.perf_counter if "--wall-clock" in sys.argv else time.process_time
    for line in sys.stdin:
        case = tuple(json.loads(line))
        if case not in searches:
            searches[case] = prepare(*case)
        print("rate", rate(searches[case], case[2], clock=clock), flush=True)

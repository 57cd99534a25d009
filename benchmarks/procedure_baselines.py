"""What the procedure planner is compared with, and a check of conformal sets on random splits."""

import numpy as np
import torch
from torch import nn

import deadreckon as dr
from deadreckon.agents.procedure.conformal import Calibration


def transition_matrix(plans, actions):
    counts = np.full((actions, actions), 0.1)
    np.add.at(counts, (plans[:, :-1], plans[:, 1:]), 1)
    return counts / counts.sum(1, keepdims=True)


def mlp_and_viterbi(train, test, actions, seed):
    """Plans [N, T]: an MLP names both ends, and the likeliest chain of transitions joins them."""
    torch.manual_seed(seed)
    known, new = (torch.tensor(np.hstack([w.start, w.goal])).flatten(1) for w in (train, test))
    known, new = ((x - known.mean(0)) / known.std(0) for x in (known, new))
    net = nn.Sequential(
        nn.Linear(known.shape[1], 256), nn.ReLU(), nn.Dropout(0.5), nn.Linear(256, 2 * actions)
    )
    optimizer = dr.adamw(net, 1e-3, 0.1)
    batches = dr.Batches((known, torch.tensor(train.plan[:, [0, -1]])), 64, seed=seed)
    for _ in range(400):
        inputs, ends = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs).view(-1, actions), ends.flatten()).backward()
        optimizer.step()
    first, last = net.eval()(new).view(-1, 2, actions).argmax(-1).numpy().T

    links = np.log(transition_matrix(train.plan, actions))
    best, came_from = links[first], []
    for _ in range(train.plan.shape[1] - 2):
        paths = best[:, :, None] + links
        best = paths.max(1)
        came_from.append(paths.argmax(1))
    path = [last]
    for origin in reversed(came_from):
        path.append(origin[np.arange(len(last)), path[-1]])
    return np.stack([first, *reversed(path)], axis=1)


def plan_frequencies(plans, actions):
    """[A] * T: half each plan's share in training, and half a Markov chain for unseen plans."""
    chain = np.bincount(plans[:, 0], minlength=actions) + 0.1
    for _ in range(plans.shape[1] - 1):
        chain = chain[..., None] * transition_matrix(plans, actions)
    shares = chain / chain.sum()
    np.add.at(shares, tuple(plans.T), 1 / len(plans))
    return shares / 2


def random_splits(scores, video, sizes, level=0.9, strict=False, splits=500):
    """Calibrate on a random half of the videos, and measure the other half, many times.

    `sizes(floors)` gives set sizes [N, splits]. Returns the mean coverage, its standard deviation
    between splits, and the mean size.
    """
    floors, left_out = [], []
    for seed in range(splits):
        used, _ = dr.split(video, [0.5, 0.5], seed=seed, groups=video)
        floors.append(Calibration(scores[used, None], video[used]).floors(level, strict)[0])
        left_out.append(~np.isin(np.arange(len(video)), used))
    floors, left_out = np.array(floors), np.array(left_out).T
    coverage = (np.exp(-scores)[:, None] >= floors).mean(0, where=left_out)
    return coverage.mean(), coverage.std(), sizes(floors).mean(where=left_out)


def at_least(probabilities, floors):
    """How many of `probabilities` reach each of `floors`."""
    return np.searchsorted(np.sort(-probabilities.ravel()), -floors, side="right")

"""Checkpoints as flat tables of leaves, to compare what a release stored with what is restored."""

import collections
import math
import re
from collections.abc import Mapping

import numpy as np
import torch

import deadreckon as dr
from deadreckon.compat.configs import IMITATING
from deadreckon.run.checkpoints import Checkpoints

from support.equal import assert_same

_VIDEO_HEAD = "cameras$|places|times|register|summarise|levels|present|frame|action|norm"
_VIDEO_HEAD += r"|blocks\.\d+\.[a-z]"
RENAMED = {
    r"policy/(?=values\.)": "model/policy.",
    r"model/(?=critics\.(?!state|twins))": "model/policy.",
    r"networks/(?=model\.|averaged\.)": "model/policy.",
    r"networks/project\.": "model/projector.",
    r"networks/anticipate\.": "model/predictor.",
    r"networks/encode\.": "model/chance_encoder.",
    r"explore": "collector/rng",
    r"carried/memory": "collector/carry",
    r"rollout/notes": "rollout/extras",
    r"(trained/network\.|ema/model/)encoder\.(?=cameras)": r"\1",
    r"((policy|trained)/network\.|ema/model/|record/best/)head\.mixture\.": r"\1head.",
    rf"network/(?={_VIDEO_HEAD})": "trained/network.head.",
    rf"ema/model/(?={_VIDEO_HEAD})": "ema/model/head.",
    "network/": "trained/network.",
}
"""Patterns for the start of a stored leaf's path, with what stands there today."""

DROPPED = {
    r"learn/|symmetries/|priorities/rng": "these draws are torch's",
    "replay/ring/notes/squashed": "it follows from the action",
    "replay/ring/notes/illegal": "each mask has moved to the step before, as a test checks",
    r"\(run\)/notes/\w+/carried": "that part is now the collector",
    "(record/data|data/digest)$": "config.json has the fingerprint of the data",
    r"updater/schedule/(?!last_epoch)": "the rest of a schedule follows from the config",
    r"policy/action_normaliser\.": "`chunks` holds its numbers, as the recorded outputs show",
}
"""Patterns for the start of the paths that are no longer kept, each with the reason."""

# These describe the machine, the release and the time of a save, and so are meant to differ.
_OF_THE_LAUNCH = r"\(run\)/(conditions|inexact|place|metrics/seconds)\b|driver/schema"


def read_checkpoint(run):
    """The newest one's step, and its leaves by path, such as "policy/layers.0.weight"."""
    checkpoint = Checkpoints(run, keep=None).load()
    states = dict(checkpoint.states)
    replay = "features" if "features" in states else "replay"
    if ring := states.get(replay, {}).get("ring"):  # Where its chunks begin does not matter.
        chunks, held = ring["chunks"], np.s_[-dr.read_config(run)["replay_size"] :]
        columns = {name: np.concatenate([each[name] for each in chunks]) for name in chunks[0]}
        stop = ring["first"] + len(columns["previous"])
        rows = {"stop": stop} | {name: column[held] for name, column in columns.items()}
        states[replay] = {**states[replay], "ring": rows}
    if dr.read_config(run).get("agent") in IMITATING:  # An item is now a step's whole batch.
        epoch, start = states["batches"]["place"]
        states["batches"] = {"drawn": epoch * states["batches"]["items"] + start}
    if dr.read_config(run).get("agent") == "video-action":
        states["updater"] = _by_name(states)
    return checkpoint.step, dict(_leaves(states, ()))


def _by_name(states):
    """The updater, with each weight's moments under that weight's name instead of its number."""
    network, optimizer = states["ema"]["model"], states["updater"]["optimizer"]
    spared = [name for name in network if network[name].ndim < 2 or "token" in name]
    names = [name for name in network if name not in spared] + spared
    moments = {names[n].removeprefix("head."): each for n, each in optimizer["state"].items()}
    return {**states["updater"], "optimizer": {**optimizer, "state": moments}}


def as_of_today(stored, unused=()):
    """The stored leaves that must be kept, under the paths that they have now."""
    kept = {}
    for path, leaf in stored.items():
        if not any(re.match(pattern, path) for pattern in (_OF_THE_LAUNCH, *DROPPED, *unused)):
            assert _renamed(path) not in kept, f"two leaves are renamed to {_renamed(path)}"
            kept[_renamed(path)] = leaf
    return kept


def differing(stored, now):
    """The paths of the stored leaves that `now` lacks, or holds another value for."""
    return [
        path for path, leaf in stored.items() if path not in now or not _same(path, leaf, now[path])
    ]


def _leaves(state, path):
    if isinstance(state, Mapping | list | tuple | collections.deque) and state:
        for key, inner in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _leaves(inner, (*path, str(key)))
    else:
        # Replay's arrays map their files, which the next save removes.
        yield "/".join(path), state.copy() if isinstance(state, np.ndarray) else state


def _renamed(path):
    for pattern, replacement in RENAMED.items():
        if found := re.match(pattern, path):
            return found.expand(replacement) + path[found.end() :]
    return path


def _same(path, stored, now):
    if path.endswith("/lr"):  # A schedule works it out anew.
        return math.isclose(stored, now, rel_tol=1e-6)
    if isinstance(stored, np.ndarray) and isinstance(now, torch.Tensor):
        now = now.numpy()
    if isinstance(stored, int | float) and isinstance(now, torch.Tensor) and now.ndim == 0:
        # A rate or a counter may have become a tensor, which holds a float to its own precision.
        if not now.is_floating_point():
            return now.item() == stored
        stored = torch.tensor(stored, dtype=now.dtype)
    try:
        assert_same(stored, now)
    except AssertionError:
        return False
    return True

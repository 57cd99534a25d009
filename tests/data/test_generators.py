"""Data that draws from generators other than the global ones."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import deadreckon as dr

NAMED = {}  # Where no search of a data set's attributes leads.


def jitter(rng, value):
    return value + rng.random()


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        stream = torch.Generator().manual_seed(0)
        self.steps = {"jitter": [functools.partial(jitter, random.Random(0))]}
        self.noise = lambda: torch.rand(1, generator=stream).item()

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([self.steps["jitter"][0](index), self.noise(), NAMED["rng"].random()])


class Shuffled:
    def __iter__(self):
        return iter(NAMED["rng"].permutation(10).tolist())


SOURCES = {
    "Batches": lambda data, workers: dr.Batches(data, 3, workers=workers),
    "Cycle": lambda data, workers: dr.Cycle(
        DataLoader(data, 3, sampler=Shuffled(), num_workers=workers), seed=0
    ),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_data_sets_own_generators_and_those_that_are_parts_resume_exactly(source, workers):
    def launch(folder, crash=None):
        rng = NAMED["rng"] = np.random.default_rng(0)
        with contextlib.suppress(InterruptedError), dr.Run(folder, seed=0) as run:
            batches, seen = source(ConcatDataset([Noisy(), Noisy()]), workers), []
            run.restore(batches=batches, seen=seen, rng=rng)
            for step in run.steps(8, save_every=3):
                if step == crash:
                    raise InterruptedError
                seen += [rng.random(), *next(batches).flatten().tolist()]
        return seen, run.inexact

    launch("broken", crash=7)
    seen, inexact = launch("broken")
    assert (seen, inexact) == (launch("whole")[0], [])
    assert workers or len(set(seen)) == len(seen)


def test_workers_that_are_not_forked_cannot_seed_a_global_generator_and_say_so():
    loader = DataLoader(Noisy(), num_workers=1, multiprocessing_context="spawn")
    (cycle := dr.Cycle(loader)).also_seed([np.random.default_rng(0)])
    with pytest.warns(dr.InexactResumeWarning, match="not forked"):
        cycle.load_state_dict(cycle.state_dict())

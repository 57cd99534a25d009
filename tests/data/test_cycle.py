import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

import deadreckon as dr

from support.equal import assert_same


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(7).tolist())


class SelfSeeded(Noisy):
    def __init__(self):
        self.numpy, self.python = np.random.default_rng(0), random.Random(0)
        self.torch = torch.Generator()

    def __getitem__(self, index):
        noise = torch.rand(1, generator=self.torch).item()
        return torch.tensor([index, self.python.random(), self.numpy.random(), noise])


LOADERS = {
    "own generators": lambda: DataLoader(Subset(SelfSeeded(), range(7)), 3, shuffle=True),
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 3, shuffle=True, num_workers=2),
    "generator": lambda: DataLoader(Noisy(), 3, shuffle=True, generator=torch.Generator()),
    "sampler": lambda: DataLoader(Noisy(), 3, sampler=DistributedSampler(Noisy(), 1, 0)),
    "stream": lambda: DataLoader(Stream(), 3),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_loader_is_reshuffled_each_epoch_and_resumes_anywhere_with_its_augmentations(make):
    cycle, states, batches = dr.Cycle(make()), [], []
    before = torch.get_rng_state()
    for _ in range(6):
        states.append(cycle.state_dict())
        batches.append(next(cycle))
    assert_same(torch.get_rng_state(), before)
    first, second = (torch.cat(epoch)[:, 0].tolist() for epoch in (batches[:3], batches[3:]))
    assert (sorted(first), sorted(second), cycle.epoch) == (list(range(7)), list(range(7)), 1)
    assert first != second
    assert len(torch.cat(batches)[:, 1:].unique()) == 14 * 3
    for place in (1, 3, 5):
        torch.rand(1)
        (resumed := dr.Cycle(make())).load_state_dict(states[place])
        assert_same(list(itertools.islice(resumed, 6 - place)), batches[place:])


def test_the_order_follows_the_loaders_generator_or_else_the_global_seed():
    def order(everything, own=None):
        dr.seed_all(everything)
        generator = own and torch.Generator().manual_seed(own)
        return next(dr.Cycle(DataLoader(range(20), 20, shuffle=True, generator=generator))).tolist()

    assert order(0) == order(0) != order(1)
    assert order(0, own=1) == order(1, own=1) != order(0, own=2)


def test_persistent_workers_are_called_inexact():
    cycle = dr.Cycle(DataLoader(Noisy(), num_workers=1, persistent_workers=True))
    with pytest.warns(dr.InexactResumeWarning, match="persistent workers"):
        cycle.load_state_dict(cycle.state_dict())


def test_what_cannot_be_cycled_is_an_error_and_not_a_hang():
    with pytest.raises(dr.InputError, match="cannot start again"):
        dr.Cycle(iter([1]))
    with pytest.raises(dr.InputError, match="no batch"):
        next(dr.Cycle([]))
    (shrunk := dr.Cycle([1])).load_state_dict({"epoch": 0, "taken": 3})
    with pytest.raises(dr.InputError, match="now has only 1"):
        next(shrunk)

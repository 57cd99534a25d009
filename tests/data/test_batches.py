import os
import random
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import deadreckon as dr

from support.equal import assert_same


def on_rank(rank, world, *arguments, **options):
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world)):
        return dr.Batches(*arguments, **options)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.booleans(), st.integers(0, 9))
def test_across_ranks_an_epoch_has_no_item_doubled_or_skipped(count, size, world, drop_last, seed):
    assume(count >= world * (size if drop_last else 1))
    options = {"seed": seed, "drop_last": drop_last}
    shards = [on_rank(rank, world, np.arange(count), size, **options) for rank in range(world)]
    for epoch in (1, 2, 3):
        batches = [next(shard).tolist() for shard in shards for _ in range(shard.per_epoch)]
        items = [item for batch in batches for item in batch]
        assert all(batches)
        assert len(set(items)) == len(items) == count - drop_last * (count % (size * world))
        assert {shard.epoch for shard in shards} == {epoch}


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 40))
def test_the_stream_continues_from_any_saved_place(count, size, consumed):
    whole, resumed = (dr.Batches({"x": torch.arange(count)}, size, seed=3) for _ in range(2))
    list(islice(whole, consumed))
    resumed.load_state_dict(whole.state_dict())
    assert_same(list(islice(resumed, 12)), list(islice(whole, 12)))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 4))
def test_a_change_of_world_size_finishes_the_epoch_where_it_stood(before, after, consumed):
    old, new = ([on_rank(r, n, np.arange(48), 2) for r in range(n)] for n in (before, after))
    items = [item for shard in old for batch in islice(shard, consumed) for item in batch.tolist()]
    for shard in new:
        shard.load_state_dict(old[0].state_dict())
        while shard.epoch == 0:
            items += next(shard).tolist()
    assert sorted(items) == list(range(48))


def test_each_epoch_and_each_seed_has_its_own_order():
    orders = [b.tolist() for s in (0, 1) for b in islice(dr.Batches(np.arange(20), 20, seed=s), 2)]
    assert len(set(map(tuple, orders))) == 4
    assert next(dr.Batches(np.arange(3), 3, shuffle=False)).tolist() == [0, 1, 2]


class Augmented:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()])


def test_augmentation_is_the_same_with_workers_and_after_a_resume_and_disturbs_no_stream():
    dr.seed_all(0)
    alone = list(islice(dr.Batches(Augmented(), 3), 9))
    with_workers, resumed = (dr.Batches(Augmented(), 3, workers=2) for _ in range(2))
    head = list(islice(with_workers, 4))
    resumed.load_state_dict(with_workers.state_dict())
    assert_same(head + list(islice(resumed, 5)), alone)
    assert len(torch.cat(alone).unique(dim=0)) == 21
    after = Augmented()[0]
    dr.seed_all(0)
    assert_same(after, Augmented()[0])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        (torch.zeros(0, 2), {}, "empty"),
        (torch.zeros(3), {"drop_last": True}, "fewer than one batch"),
        ((torch.zeros(3), np.zeros(4)), {}, "different lengths"),
        (([1, 2], [3, 4]), {}, "must be an array"),
        (iter(range(9)), {}, r"needs len\(\)"),
    ],
)
def test_data_that_can_give_no_batch_is_an_error_and_not_a_hang(data, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.Batches(data, 4, **options)

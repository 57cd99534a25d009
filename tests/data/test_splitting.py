import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import deadreckon as dr


@given(st.lists(st.sampled_from("abcdefgh"), min_size=3), st.integers(0, 99))
def test_a_split_repeats_covers_every_item_and_keeps_groups_whole(groups, seed):
    assume(len(set(groups)) >= 3)
    parts, again = (dr.split(groups, [0.9, 0.05, 0.05], seed=seed, groups=groups) for _ in "12")
    assert [part.tolist() for part in parts] == [part.tolist() for part in again]
    assert sorted(np.concatenate(parts)) == list(range(len(groups)))
    assert all(len(part) for part in parts)
    assert sum(len({groups[index] for index in part}) for part in parts) == len(set(groups))


def test_sizes_follow_the_fractions_and_members_the_seed():
    first = dr.split((np.ones(100), np.ones(100)), [0.7, 0.2, 0.1])
    second = dr.split(100, [0.7, 0.2, 0.1], seed=1)
    assert [len(part) for part in first] == [70, 20, 10]
    assert first[2].tolist() != second[2].tolist()


@pytest.mark.parametrize(("items", "fractions"), [(9, [0.5, 0.4]), (1, [0.5, 0.5]), (9, [2, -1])])
def test_an_impossible_split_is_refused(items, fractions):
    with pytest.raises(dr.InputError):
        dr.split(items, fractions)

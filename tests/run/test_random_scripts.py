"""Random scripts, each killed at a random point. DEADRECKON_TEST_FUZZ=50 runs 2,000 of them."""

import collections
import os

import pytest

from support.random_scripts import outcome


@pytest.mark.slow
def test_a_killed_script_ends_like_an_unbroken_one_or_says_why_not(tmp_path):
    count, outcomes = 40 * int(os.environ.get("DEADRECKON_TEST_FUZZ", "1")), collections.Counter()
    for seed in range(count):
        found = outcome(seed, tmp_path / str(seed))
        assert found in ("exact", "flagged", "refused"), seed
        outcomes[found] += 1
    print(dict(outcomes))
    assert outcomes["exact"] > 0.7 * count

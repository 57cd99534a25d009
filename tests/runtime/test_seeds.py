import random

import numpy as np
import pytest
import torch

import deadreckon as dr


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_a_seed_repeats_all_three_streams_and_another_changes_each():
    seen = []
    for seed in (2**40, 2**40, 2**41):
        dr.seed_all(seed)
        seen.append(draws())
    assert seen[0] == seen[1]
    assert not set(seen[0]) & set(seen[2])


def test_ranks_share_their_streams_until_asked_to_differ(monkeypatch):
    def on(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        dr.seed_all(0, **options)
        return draws()

    assert on(0) == on(1)
    assert not set(on(0, per_rank=True)) & set(on(1, per_rank=True))


def test_preserve_rng_hides_a_blocks_draws():
    dr.seed_all(0)
    with dr.preserve_rng():
        inside = draws()
    assert draws() == inside


def test_the_deterministic_switch_reaches_torch():
    dr.seed_all(0, deterministic=True)
    switched = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    assert switched


@pytest.mark.parametrize("seed", [-1, 0.5, "1", 2**64])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(dr.InputError, match="whole number"):
        dr.seed_all(seed)


@pytest.mark.gpu
def test_the_cuda_stream_resumes():
    def launch(folder, total):
        with dr.Run(folder, seed=0) as run:
            run.restore()
            return [torch.rand(1, device="cuda").item() for _ in run.steps(total)]

    assert launch("broken", 2) + launch("broken", 4) == launch("whole", 4)

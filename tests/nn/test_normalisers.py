import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.nn.observations import Features


@given(st.lists(st.integers(1, 9), min_size=2, max_size=6), st.integers(-20, 20))
def test_batches_of_any_size_and_unit_give_the_statistics_of_them_all(sizes, power):
    rng, normalise = np.random.default_rng(0), dr.ObservationNormaliser((2, 3))
    batches = [10.0 ** (power / 2) * rng.normal(3, 1, (size, 2, 3)) for size in sizes]
    for batch in batches:
        normalise.update(batch)
    seen = np.concatenate(batches)
    wanted = (seen - seen.mean(0)) / seen.std(0)
    np.testing.assert_allclose(normalise(torch.tensor(seen)), wanted, atol=1e-3)


def test_it_starts_as_the_identity_and_zeroes_a_number_that_never_varies():
    normalise, batch = dr.ObservationNormaliser(2), torch.tensor([[0.1, 1], [0.1, 3]])
    assert torch.equal(normalise(batch), batch)
    for _ in range(50):
        normalise.update(np.array([[0.1, 1], [0.1, 3]]))  # float64, which float32 rounds.
    assert normalise(batch + torch.tensor([7, 0])).tolist() == [[0, -1], [0, 1]]


@pytest.mark.parametrize(
    ("batch", "cause"),
    [([[1, np.nan]], "not finite"), ([1, 2], "Expected a batch"), (np.zeros((0, 2)), "Expected")],
)
def test_a_bad_batch_of_observations_is_refused_and_changes_nothing(batch, cause):
    normalise = dr.ObservationNormaliser(2)
    with pytest.raises(dr.InputError, match=cause):
        normalise.update(batch)
    assert normalise.count == 0


def test_declared_bounds_change_no_feature_and_outliers_stay_in_order():
    seen = np.float32(np.random.default_rng(0).normal(size=(50, 1)))
    probes, found = torch.tensor([[0.0], [1], [1e3], [1e6]]), []
    for bound in (5, 1e3, np.inf):
        features = Features(spaces.Box(-bound, bound, (1,)), normalise=True)
        features.update(seen)
        found.append(features(probes).ravel().tolist())
    assert found[0] == found[1] == found[2] == sorted(set(found[0]))
    assert found[0][-1] < 100


def scale_after(rewards, terminated=False, discount=0.9):
    normalise = dr.ReturnNormaliser(discount)
    for reward in rewards:
        normalise.update(reward, terminated)
    return normalise.scale


def test_the_scale_is_a_typical_return_though_rewards_are_all_alike_or_rare():
    assert scale_after([0] * 5) == 1
    assert scale_after([-3] * 1000) == pytest.approx(30, rel=0.02)
    assert scale_after([-3] * 1000, terminated=True) == pytest.approx(3)
    assert scale_after([0] * 999 + [7], terminated=True) == pytest.approx(7, rel=1e-3)


def test_no_return_so_far_is_more_than_ten_times_the_scale():
    assert scale_after([1] * 5000 + [200], terminated=True) == pytest.approx(20)


@pytest.mark.parametrize(
    ("reward", "terminated", "cause"),
    [([1, np.inf], [0, 0], "not finite"), ([1], [0], "each of 2"), ([1, 1], [0], "each of 2")],
)
def test_a_bad_step_of_rewards_is_refused_and_changes_nothing(reward, terminated, cause):
    normalise = dr.ReturnNormaliser()
    normalise.update([2, 2], [False, False])
    with pytest.raises(dr.InputError, match=cause):
        normalise.update(reward, terminated)
    assert normalise.scale == 2


def test_both_resume_exactly_as_parts_of_a_run():
    def train(folder, steps):
        observations, returns = dr.ObservationNormaliser(3), dr.ReturnNormaliser()
        with dr.Run(folder, seed=0) as run:
            run.restore(observations=observations, returns=returns)
            for _ in run.steps(steps, save_every=2):
                observations.update(torch.randn(4, 3))
                returns.update(torch.randn(4), torch.rand(4) < 0.2)
        return observations(torch.ones(3)).tolist(), returns(1.0)

    assert train("parts", 4) != train("whole", 8) == train("parts", 8)


def test_an_average_that_shares_the_normaliser_never_lags_behind_it():
    model = torch.nn.Sequential(dr.ObservationNormaliser(1), torch.nn.Linear(1, 1))
    average, batch = dr.EMA(model, share=(dr.ObservationNormaliser,)), torch.tensor([[5.0], [9]])
    model[0].update(batch)
    average.update()
    assert torch.equal(average.model(batch), model(batch))
    assert average.model[1] is not model[1]


@pytest.mark.parametrize(("origin", "spread"), [(5.3e6, 0.1), (48.137, 1e-6), (1.7e9, 30)])
def test_doubles_far_from_zero_keep_the_differences_that_float32_would_lose(origin, spread):
    rng, normalise = np.random.default_rng(0), dr.ObservationNormaliser(1)
    for _ in range(100):
        normalise.update(origin + spread * rng.normal(size=(4, 1)))
    steps = normalise(torch.tensor(origin + spread * np.linspace(-1, 1, 9))[:, None]).diff(dim=0)
    assert steps.dtype == torch.float32
    assert 0.08 < steps.min() <= steps.max() < 0.3

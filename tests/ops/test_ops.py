import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon import ops
from deadreckon.ops.support import project


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("visits", "temperature"),
    [([10, 40], 0), ([10, 40], 0.005), (np.float32([300, 500]), 0.05), (torch.tensor([0, 1]), 9)],
)
def test_a_cold_selection_takes_the_most_visited_without_overflow(visits, temperature, rng):
    action, entropy = ops.select_action(visits, temperature, rng)
    assert (action, entropy) == (1, pytest.approx(0, abs=1e-3))


def test_a_batch_is_drawn_in_proportion_to_powers_of_its_visits(rng):
    action, entropy = ops.select_action(np.tile([1, 0, 3], (20_000, 1)), 0.5, rng)
    assert np.bincount(action) / 20_000 == pytest.approx([0.1, 0, 0.9], abs=0.01)
    assert entropy == pytest.approx(-0.1 * math.log(0.1) - 0.9 * math.log(0.9))


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_visits_means_uniform_over_the_legal_actions(temperature, rng):
    action, _ = ops.select_action(np.zeros((4000, 3)), temperature, rng, legal=[0, 1, 1])
    assert np.bincount(action) / 4000 == pytest.approx([0, 0.5, 0.5], abs=0.03)


def test_visits_may_be_a_tensor_of_a_type_that_numpy_lacks():
    assert ops.select_action(torch.tensor([1, 5, 2], dtype=torch.bfloat16), 0)[0] == 1


def test_impossible_selections_are_refused(rng):
    for visits, options in [([1, -1], {}), ([1, math.nan], {}), ([1, 1], {"legal": [0, 0]})]:
        with pytest.raises(dr.InputError):
            ops.select_action(visits, 1, rng, **options)


def test_entropy_is_in_nats_with_a_finite_gradient_at_zero():
    assert ops.entropy([3] * 4) == pytest.approx(1.386, abs=1e-3) == ops.max_entropy(4)
    certain = torch.tensor([1.0, 0.0], requires_grad=True)
    ops.entropy(certain).backward()
    assert certain.grad.isfinite().all()


def test_negative_cosine_works_on_the_last_axis_and_on_zero_vectors():
    x, zero = torch.randn(2, 5, 8), torch.zeros(8, requires_grad=True)
    torch.testing.assert_close(ops.negative_cosine(x, x), -torch.ones(2, 5))
    ops.negative_cosine(zero, x).sum().backward()
    assert zero.grad.isfinite().all()
    assert ops.negative_cosine(zero, zero) == 0


def test_padding_gives_true_lengths_and_leaves_its_input():
    discrete = [[4, 5], [6], []]
    padded, lengths = ops.pad_actions(discrete, fill=-1)
    assert (padded.tolist(), lengths.tolist()) == ([[4, 5], [6, -1], [-1, -1]], [2, 1, 0])
    assert (padded.dtype, discrete) == (np.int64, [[4, 5], [6], []])
    padded, lengths = ops.pad_actions([np.ones((2, 3), np.float32), torch.ones(1, 3)], width=4)
    assert (padded.shape, padded.dtype, padded.sum()) == ((2, 4, 3), np.float32, 9)


@pytest.mark.parametrize("shape", [(3,), (3, 4, 4)])
def test_stacks_slide_one_frame_for_each_unrolled_step(shape):
    frames = torch.randn(2, 2 + 3, *shape)
    root, targets = ops.stack_observations(frames, stack=2)
    assert torch.equal(root, torch.cat([frames[:, 0], frames[:, 1]], 1))
    assert targets.shape == (2, 3, 6, *shape[1:])
    assert torch.equal(targets[:, 2], torch.cat([frames[:, 3], frames[:, 4]], 1))


@given(st.floats(-300, 300, width=32), st.integers(2, 601), st.booleans())
def test_two_hot_and_scaling_give_back_any_scalar_in_range(number, bins, unbiased):
    value, support = torch.tensor(number), ops.Support(300, bins, unbiased=unbiased)
    weights = support.encode(value)
    assert weights.sum() == pytest.approx(1, abs=1e-4)
    assert (weights > 1e-4).sum() <= 2
    assert support.decode(weights) == pytest.approx(number, rel=1e-4, abs=1e-4)
    assert ops.unscale_value(ops.scale_value(value)) == pytest.approx(number, rel=1e-5, abs=1e-9)


def test_scaling_is_the_published_formula_and_the_support_clips():
    assert ops.scale_value(torch.tensor([-8.0, 99.0])).tolist() == pytest.approx([-2.008, 9.099])
    support = ops.Support(10, 5)
    assert support.decode(support.encode(torch.tensor(1e6))) == pytest.approx(10)


@pytest.mark.parametrize(("unbiased", "worth"), [(False, 15), (True, 33)])
def test_only_an_unbiased_support_values_a_gamble_at_its_mean(unbiased, worth):
    support = ops.Support(300, 41, unbiased=unbiased)
    gamble = support.encode(torch.tensor([0.0, 0, 100])).mean(0)
    assert support.decode(gamble) == pytest.approx(worth, abs=0.5)
    assert support.decode(support.encode(torch.tensor(-1e6))) == pytest.approx(-300)


def test_top_k_takes_indices_or_one_hot_and_ignores_batching():
    scores = torch.tensor([[3.0, 2, 1], [1, 2, 3], [0, 0, 0], [1, 3, 2]])
    labels = torch.tensor([0, 1, 2, 0])
    for given_labels in (labels, torch.eye(3)[labels]):
        assert [ops.top_k_accuracy(scores, given_labels, k) for k in (1, 2, 9)] == [0.25, 0.5, 1]
    assert sum(ops.top_k_accuracy(s, y, 2) for s, y in zip(scores, labels, strict=True)) == 2


def test_n_step_returns_stop_where_told_and_discount_the_bootstrap():
    rewards = np.array([[1.0, 2, 4]] * 3)
    returns = ops.n_step_returns(rewards, np.array([3, 1, 0]), np.array([8.0, 8, 8]), 0.5)
    assert returns.tolist() == [4, 5, 8]


def test_gae_bootstraps_through_truncation_but_carries_nothing_across_an_episodes_end():
    # Three environments, whose second step goes on, is truncated, and terminates.
    rewards, values, next_values = (
        np.repeat(np.float32(each)[:, None], 3, 1) for each in ([1, 2, 3], [2, 4, 1], [4, 12, 4])
    )
    terminated, truncated = np.zeros((2, 3, 3), bool)
    truncated[1, 1] = terminated[1, 2] = True
    found = ops.generalised_advantages(
        rewards, values, next_values, terminated, truncated, 0.5, 0.5
    )
    # The TD errors are 1, 4 and 4, except for -2 at the termination. Each step passes on a quarter.
    assert found.T.tolist() == [[2.25, 5, 4], [2, 4, 4], [0.5, -2, 4]]


@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
def test_gae_is_the_weighted_mean_of_n_step_advantages(gae_lambda):
    rewards, values = np.random.default_rng(0).normal(size=(2, 7))
    rewards, never = rewards[:-1], np.zeros(6, bool)
    n_step = [
        sum(0.9**k * rewards[k] for k in range(n)) + 0.9**n * values[n] - values[0]
        for n in range(1, 7)
    ]
    weights = [*((1 - gae_lambda) * gae_lambda**k for k in range(5)), gae_lambda**5]
    found = ops.generalised_advantages(
        rewards, values[:-1], values[1:], never, never, 0.9, gae_lambda
    )
    assert found[0] == pytest.approx(np.dot(weights, n_step), abs=1e-6)


def test_gae_refuses_arrays_that_would_broadcast():
    flat, column = np.zeros(3), np.zeros((3, 1))
    with pytest.raises(dr.InputError, match="one shape"):
        ops.generalised_advantages(flat, column, column, flat, flat, 0.9, 0.9)


@given(st.integers(2, 60), st.integers(0, 2**32))
def test_a_projection_onto_atoms_keeps_the_mass_and_the_mean_of_what_is_clipped(atoms, seed):
    draws = torch.rand(2, 5, atoms, generator=torch.Generator().manual_seed(seed))
    probabilities, values = draws[0].softmax(1), 8 * draws[1] - 3
    found = project(probabilities, values, -2, 4)
    assert found.min() >= -1e-7
    np.testing.assert_allclose(found.sum(1), 1, atol=1e-5)
    wanted = (probabilities * values.clamp(-2, 4)).sum(1)
    np.testing.assert_allclose(found @ torch.linspace(-2, 4, atoms), wanted, atol=1e-5)

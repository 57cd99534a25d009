import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deadreckon.agents.procedure.distribution import PlanDistribution, Pooling, transition_prior


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(2, 4), st.integers(2, 4))
def test_every_answer_agrees_with_listing_all_plans(seed, samples, horizon, actions):
    rng = np.random.default_rng(seed)
    votes = rng.dirichlet(np.ones(actions) / 2, (samples, horizon))
    links = rng.uniform(0.1, 3, (actions, actions))
    plans = np.array(list(itertools.product(range(actions), repeat=horizon)))
    listed = votes[:, range(horizon), plans].prod(-1).sum(0)
    listed *= links[plans[:, :-1], plans[:, 1:]].prod(1)
    listed /= listed.sum()
    order, distribution = np.argsort(-listed), PlanDistribution(votes, links)

    assert [distribution.probability(plan) for plan in plans] == pytest.approx(listed)
    np.testing.assert_allclose(distribution.marginals, [np.bincount(c, listed) for c in plans.T])
    for count in (1, 3, 1000):
        assert distribution.best(count).plans.tolist() == plans[order[:count]].tolist()
    floor = listed[order[2:4]].mean()
    assert distribution.count(floor) == len(distribution.best(1000, floor).plans) == 3


def test_a_set_too_large_to_list_is_still_sized():
    votes = np.random.default_rng(0).dirichlet(np.ones(30), (1, 4))
    listed = np.einsum("a,b,c,d->abcd", *votes[0])
    distribution, floor = PlanDistribution(votes, np.ones((30, 30))), np.quantile(listed, 0.7)
    assert distribution.count(floor) == pytest.approx(0.3 * 30**4, rel=0.02)
    assert distribution.count(0) == 30**4


def test_the_prior_settles_what_the_votes_leave_open():
    undecided, counts = np.full((1, 3, 3), 1 / 3), np.array([[0, 0, 9], [0, 0, 0], [0, 9, 0]])
    undecided[0, 0] = [1, 0, 0]
    assert Pooling(counts, 1, 1)(undecided).best(1).plans.tolist() == [[0, 2, 1]]
    assert Pooling(counts, 1, 0)(undecided).best(9).probabilities == pytest.approx(1 / 9)


@pytest.mark.parametrize("prior", [0, 0.7, 1])
def test_sparse_counts_give_what_the_whole_matrix_would(prior):
    rng = np.random.default_rng(0)
    counts, votes = rng.poisson(0.2, (12, 12)) * 4.5, rng.dirichlet(np.ones(12), (2, 4))
    sparse = Pooling(counts, 1, prior)(votes)
    dense = PlanDistribution(votes, transition_prior(counts) ** prior)
    np.testing.assert_allclose(sparse.marginals, dense.marginals)
    np.testing.assert_allclose(sparse.best(50).probabilities, dense.best(50).probabilities)


def test_chains_keep_their_shares_in_probabilities_samples_and_conditionals():
    rng = np.random.default_rng(0)
    votes, links = rng.dirichlet(np.ones(3), (2, 3)), rng.uniform(0.1, 3, (3, 3))
    chains = np.einsum("na,nb,nc,ab,bc->nabc", *votes.swapaxes(0, 1), links, links)
    listed = 0.8 * chains[0] / chains[0].sum() + 0.2 * chains[1] / chains[1].sum()
    mixture = PlanDistribution(votes, links, np.array([0.8, 0.2]))
    assert mixture.best(27).probabilities == pytest.approx(np.sort(listed.ravel())[::-1])
    drawn = np.bincount(mixture.sample(rng.random((40_000, 4))) @ [9, 3, 1], minlength=27)
    assert drawn / 40_000 == pytest.approx(listed.ravel(), abs=0.006)
    given = mixture.given(np.array([-1, 2, -1]))
    assert given.marginals[0] == pytest.approx(listed[:, 2].sum(1) / listed[:, 2].sum())


def test_the_best_of_half_a_billion_nearly_equal_plans_is_viterbis():
    rng = np.random.default_rng(0)
    votes, links = rng.dirichlet(np.full(778, 5), (1, 3)), rng.uniform(0.5, 2, (778, 778))
    best = votes[0, 0]
    for step in votes[0, 1:]:
        best = (best[:, None] * links).max(0) * step
    total = (votes[0, 0] @ links * votes[0, 1]) @ links @ votes[0, 2]
    assert PlanDistribution(votes, links).best(1).probabilities == pytest.approx(
        [best.max() / total]
    )

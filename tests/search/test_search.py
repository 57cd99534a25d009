import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon import search
from deadreckon.search import tree as kernels

from support.table_models import CASES, ROOTS, tables

ANSWERS = json.loads(Path(__file__).with_name("mctx_answers.json").read_text())
BOTH = pytest.mark.parametrize("run", [search.puct, search.gumbel], ids=["puct", "gumbel"])


def table_model(t):
    def step(state, action):
        after = t["next"][state, action]
        edge = t["reward"][state, action], t["discount"][state, action]
        return search.Step(*edge, t["logits"][after], t["value"][after], after)

    first = t["next"][:ROOTS, 0] * 0
    states = first + (torch.arange(ROOTS).to(first) if torch.is_tensor(first) else np.arange(ROOTS))
    return search.Root(t["logits"][states], t["value"][states], states), step


@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("number", range(len(CASES)))
def test_without_noise_it_equals_mctx_with_masks_two_players_and_endings(number, device):
    case, expected = CASES[number], ANSWERS[number]
    t = tables(**case) if device == "numpy" else dr.nested.to_device(tables(**case), device)
    run = getattr(search, case["rule"])
    found = run(*table_model(t), simulations=case["simulations"], legal=t["legal"])
    assert found.visits.tolist() == expected["visits"]
    np.testing.assert_allclose(found.policy, expected["policy"], atol=2e-5)
    np.testing.assert_allclose(found.value, expected["value"], atol=2e-5)
    assert expected["action"] in (None, found.action.tolist())


@BOTH
@given(st.integers(1, 9), st.integers(1, 20), st.sampled_from([0, 0.25, 1]), st.integers(0, 999))
def test_no_illegal_action_is_visited_or_returned_however_the_prior_craves_it(
    run, actions, simulations, noise, seed
):
    t, rng = tables(actions, 0.9), np.random.default_rng(seed)
    t["logits"][:ROOTS] = np.where(t["legal"], rng.choice([-np.inf, -1e4, 0], actions), 1e4)
    found = run(*table_model(t), simulations=simulations, legal=t["legal"], noise=noise, rng=rng)
    assert t["legal"][np.arange(ROOTS), found.action].all()
    assert not found.visits[~t["legal"]].any()
    assert not found.policy[~t["legal"]].any()
    assert (found.visits.sum(1) == simulations).all()
    np.testing.assert_allclose(found.policy.sum(1), 1, atol=1e-5)


@BOTH
def test_noise_changes_the_search_and_comes_from_the_generator_alone(run):
    model = table_model(tables(20, 0.9))
    a, b, c = (run(*model, noise=0.5, rng=np.random.default_rng(seed)).visits for seed in (0, 0, 1))
    assert (a == b).all()
    assert (a != c).any()


def test_gumbel_does_not_blow_up_a_difference_below_the_least_spread():
    zeros = np.zeros((1, 2))
    root = search.Root(zeros, zeros[:, 0], zeros)

    def step(state, action):
        return search.Step(action / 1000, 0, zeros, 0, state)

    for least_spread, share in (1e-8, 1), (0.01, 0.1):
        [policy] = search.gumbel(root, step, simulations=2, least_spread=least_spread).policy
        assert np.log(policy[1] / policy[0]) == pytest.approx(5.1 * share, rel=1e-4)


def nim(piles, take):
    """A real simulator, on Python objects: take 1 to 3, and whoever takes the last one wins."""
    assert all(pile["left"] > count for pile, count in zip(piles, take, strict=True))
    left = np.array([pile["left"] for pile in piles]) - take - 1
    zeros, legal = np.zeros((len(left), 3)), left[:, None] > np.arange(3)
    piles = [{"left": count} for count in left]
    return search.Step(left == 0, -1.0 * (left > 0), zeros, zeros[:, 0], piles, legal=legal)


@pytest.mark.parametrize("scaling", ["siblings", "min-max", "gumbel"])
def test_a_simulator_with_masks_below_the_root_finds_the_winning_move(scaling):
    root = search.Root(np.zeros((3, 3)), np.zeros(3), [{"left": n} for n in (5, 6, 7)])
    options = {} if scaling == "gumbel" else {"scaling": scaling}
    found = (search.puct if options else search.gumbel)(root, nim, simulations=600, **options)
    assert (found.action + 1).tolist() == [1, 2, 3]


@BOTH
def test_an_ending_with_a_random_reward_is_averaged(run):
    rng, zeros = np.random.default_rng(0), np.zeros((50, 2))

    def pull(state, arm):
        return search.Step(rng.random(50) < 0.3 + 0.4 * arm, np.float32(0), zeros, 0, state)

    found = run(search.Root(zeros, zeros[:, 0], zeros), pull, simulations=200)
    assert found.q[:, 1].mean() == pytest.approx(0.7, abs=0.1)
    assert found.action.mean() > 0.8


def gamble(state, action):
    """Action 0 pays 1.5 for sure. Action 1 leads to a draw that pays 10 with odds of 1 in 5."""
    drawing = (state == 0) & (action == 1)
    reward = np.where(state == 0, 1.5 * (action == 0), 10.0 * (action == 1))
    return search.Step(
        reward, 1.0 * drawing, np.log([[0.8, 0.2]]), [3.0], state + 1, chance=drawing
    )


@BOTH
def test_chance_nodes_average_over_their_odds_instead_of_choosing(run):
    root = search.Root(np.zeros((1, 2)), np.zeros(1), np.zeros(1, int))
    found = run(root, gamble, simulations=400)
    assert found.q[0] == pytest.approx([1.5, 2.0], abs=0.05)
    assert found.action == 1


@BOTH
def test_sampled_actions_reach_the_model_and_the_best_one_is_returned(run):
    candidates = torch.linspace(-1, 1, 9).view(1, 9, 1).repeat(2, 1, 2)
    logits, goals = torch.zeros(2, 9), {"goal": torch.tensor([[0.5, 0.5], [-0.75, -0.75]])}

    def step(state, action):
        reward = -(action - state["goal"]).norm(dim=1)
        return search.Step(reward, 0, logits, torch.zeros(2), state, actions=candidates)

    found = run(search.Root(logits, -torch.ones(2), goals, candidates), step, simulations=2000)
    assert found.action.tolist() == goals["goal"].tolist()


def test_nothing_compiles_again_for_other_sizes_types_or_rules():
    for actions, run in [(2, search.puct), (7, search.gumbel), (1, search.puct)]:
        t = tables(actions, 0.9)
        t["logits"] = np.asfortranarray(t["logits"], np.float64)
        run(*table_model(t), simulations=actions, legal=t["legal"].astype(int))
    entries = kernels.plant, kernels.advance, kernels.finish_gumbel
    assert [len(entry.signatures) for entry in entries] == [1, 1, 1]


@BOTH
@pytest.mark.parametrize(
    ("in_root", "in_step", "options", "message"),
    [
        ({}, {}, {"simulations": 0}, "at least one simulation"),
        ({}, {}, {"legal": np.eye(ROOTS, 3)}, "Root 3 has no legal action"),
        ({}, {}, {"legal": np.ones((ROOTS, 4))}, "legal has shape"),
        ({}, {}, {"noise": 0.25}, "needs rng"),
        ({"prior_logits": np.zeros(3)}, {}, {}, "must be .roots, actions"),
        ({"value": np.zeros((ROOTS, 1))}, {}, {}, "Root.value has shape"),
        ({"value": np.full(ROOTS, np.nan)}, {}, {}, "root is not finite"),
        ({"state": np.zeros(9, int)}, {}, {}, "one row for each root"),
        ({}, {"prior_logits": np.zeros((ROOTS, 2))}, {}, "Step.prior_logits has shape"),
        ({}, {"prior_logits": np.full((ROOTS, 3), np.inf)}, {}, "not finite"),
        ({}, {"reward": np.full(ROOTS, np.nan)}, {}, "not finite"),
        ({}, {"state": np.zeros(1, int)}, {}, "Step.state has shape"),
        ({}, {"state": np.zeros(ROOTS)}, {}, "Step.state is float64"),
        ({}, {"legal": np.zeros((ROOTS, 3)), "discount": 1}, {}, "no legal action"),
    ],
)
def test_bad_input_is_named_before_compiled_code_can_misread_it(
    run, in_root, in_step, options, message
):
    root, step = table_model(tables(3, 0.9))
    with pytest.raises(dr.InputError, match=message):
        run(root._replace(**in_root), lambda s, a: step(s, a)._replace(**in_step), **options)


def test_the_picture_shows_each_root_action_with_its_q_and_visits():
    root = search.Root(np.zeros((1, 3)), np.zeros(1), [{"left": 6}])
    found = search.puct(root, nim, simulations=80)
    names = ["one", "$two$", "three"]
    shown = [text.get_text() for text in search.draw(found, names=names, most=80).axes[0].texts]
    pairs = set(itertools.pairwise(shown))
    for name, q, visits in zip(names, found.q[0], found.visits[0], strict=True):
        assert not visits or (str(visits), f"{name}: {q:.3g}") in pairs

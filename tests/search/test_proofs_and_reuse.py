"""The solver against minimax, and reuse against the tree that it came from."""

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.search import Root, Step, Subtrees, gumbel, puct

WIDTH, DEPTH = 3, 4
SIZE = (WIDTH ** (DEPTH + 1) - 1) // (WIDTH - 1)
RULES = pytest.mark.parametrize("search", [puct, gumbel])


class RandomGame:
    """A random tree of positions, with early endings, repeated turns and a misleading network."""

    def __init__(self, seed, chance=0.0):
        rng = np.random.default_rng(seed)
        self.over = (rng.random(SIZE) < 0.15) | (np.arange(SIZE) * WIDTH + 1 >= SIZE)
        self.over[: WIDTH + 1] = False
        self.reward = rng.integers(-1, 2, SIZE) * self.over
        self.discount = np.where(self.over, 0, rng.choice([-1, -1, 1], SIZE))
        self.legal = rng.random((SIZE, WIDTH)) < 0.8
        self.legal[:, 0] = True
        self.chance = (rng.random(SIZE) < chance) & (np.arange(SIZE) > WIDTH)
        self.logits, self.guess = rng.normal(0, 0.3, (SIZE, WIDTH)), rng.uniform(-0.3, 0.3, SIZE)
        self.asked = []

    def step(self, state, action):
        self.asked.append(new := state * WIDTH + 1 + action)
        numbers = self.reward, self.discount, self.logits, self.guess
        return Step(*(each[new] for each in numbers), new, self.legal[new], self.chance[new])

    def search(self, rule, states, **options):
        root = Root(self.logits[states], self.guess[states], states)
        return rule(root, self.step, legal=self.legal[states], **options)

    def q(self, state, action):
        new = state * WIDTH + 1 + action
        return self.reward[new] if self.over[new] else self.discount[new] * self.value(new)

    def value(self, state):
        moves = np.flatnonzero(self.legal[state])
        q = [self.q(state, move) for move in moves]
        odds = np.exp(self.logits[state, moves])
        return np.average(q, weights=odds) if self.chance[state] else max(q)


@RULES
@pytest.mark.parametrize("chance", [0, 0.3])
def test_with_enough_simulations_the_solver_plays_as_minimax_does(search, chance):
    for seed in range(25):
        game, states = RandomGame(seed, chance), np.arange(WIDTH + 1)
        found = game.search(search, states, simulations=300, solve=True)
        for state in states:
            best = game.value(state)
            assert game.q(state, found.action[state]) == pytest.approx(best, abs=1e-6)
            assert found.value[state] == pytest.approx(best, abs=1e-6)


def nim(left, action):
    left = left - action - 1
    flat = np.zeros((len(left), 3))
    return Step(left == 0, -1.0 * (left > 0), flat, flat[:, 0], left, left[:, None] > np.arange(3))


@RULES
def test_a_proof_outweighs_the_prior_and_the_noise(search):
    root = Root(np.tile([0.0, 1, 1], (20, 1)), np.zeros(20), np.full(20, 5))
    options = {"noise": 0.5, "rng": np.random.default_rng(0), "simulations": 60}
    found = search(root, nim, solve=True, **options)
    assert (found.action == 0).all()
    assert (found.policy == [1, 0, 0]).all()
    assert (found.value == 1).all()
    assert (search(root, nim, **options).value < 1).all()


def test_a_winner_hurries_and_a_loser_holds_out():
    def corridor(state, action):
        """The first move chooses one of 3, 1 or 2 further steps, and the result is the root's."""
        result, left = state
        left = np.where(left < 0, np.array([3, 1, 2])[action], left - 1)
        flat, only = np.zeros((2, 3)), np.tile([True, False, False], (2, 1))
        return Step(result * (left == 0), 1.0 * (left > 0), flat, flat[:, 0], (result, left), only)

    root = Root(np.zeros((2, 3)), np.zeros(2), (np.array([1, -1]), np.array([-1, -1])))
    assert gumbel(root, corridor, simulations=24, solve=True).action.tolist() == [1, 0]


def test_the_solver_refuses_returns_that_a_win_does_not_bound():
    def generous(left, action):
        return nim(left, action)._replace(reward=5.0 * (left - action == 1))

    with pytest.raises(dr.InputError, match="from -1 to 1"):
        puct(Root(np.zeros((1, 3)), np.zeros(1), np.array([3])), generous, solve=True)


@RULES
@pytest.mark.parametrize("solve", [False, True])
def test_a_reused_position_is_not_evaluated_again(search, solve):
    for seed in range(10):
        game, trees, states = RandomGame(seed), Subtrees(), np.zeros(2, int)
        first = game.search(search, states, simulations=20, solve=solve, reuse=trees)
        assert (
            first.visits == game.search(search, states, simulations=20, solve=solve).visits
        ).all()
        before, game.asked = {asked[0] for asked in game.asked}, []
        trees.descend([first.action[0], -1])
        states = 1 + first.action
        found = game.search(search, states, simulations=10, solve=solve, reuse=trees)
        again = [asked[0] for asked in game.asked if asked[0] in before]
        assert solve or game.over[again].all()
        assert (found.visits.sum(1) == 10).all()
        fresh = game.search(search, states, simulations=10, solve=solve)
        assert (found.q[1] == fresh.q[1]).all()  # Its tree was dropped.


@RULES
def test_proofs_stay_true_through_a_game_of_reused_and_trimmed_trees(search):
    proofs = 0
    for seed in range(40):
        game, trees, states = RandomGame(seed), Subtrees(), np.zeros(1, int)
        for simulations in (60, 3, 8, 1):
            found = game.search(search, states, simulations=simulations, solve=True, reuse=trees)
            if abs(found.value[0]) == 1:
                assert game.value(states[0]) == game.q(states[0], found.action[0]) == found.value[0]
                proofs += 1
            trees.descend(found.action)
            if game.over[states := states * WIDTH + 1 + found.action].all():
                break
    assert proofs > 40


def test_reuse_refuses_to_guess_which_position_a_tree_is_of():
    game, trees, states = RandomGame(0), Subtrees(), np.zeros(2, int)
    game.search(puct, states, reuse=trees)
    with pytest.raises(dr.InputError, match="Call descend"):
        game.search(puct, states, reuse=trees)
    with pytest.raises(dr.InputError, match="2 whole numbers"):
        trees.descend([0])
    trees.descend([0, 0])
    with pytest.raises(dr.InputError, match="roots and actions"):
        game.search(puct, states[:1], reuse=trees)

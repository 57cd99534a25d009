import math

import numpy as np
import pytest
import torch

from deadreckon.envs.making import EnvMaker
from deadreckon.games import Positions, lookahead
from deadreckon.games.batches import OneByOne, Packed
from deadreckon.games.loading import rules_of
from deadreckon.games.lookahead import look_ahead

from support.own_games import Again, Pile, Wager

CPU = torch.device("cpu")


def solved(game, state, depth):
    """Player 0's result, the moves until then, and the moves worth playing. None if it is open."""
    if (result := game.result(state)) is not None or not depth:
        return result, 0, set(game.legal(state))
    side, ranks = 1 - 2 * game.player(state), {}
    for move in game.legal(state):
        result, delay, _ = solved(game, game.step(state, move), depth - 1)
        if result is not None:
            ranks[move] = side * result, -side * result * (delay + 1)
    best = max(ranks.values(), default=(0, 0))
    if best[0] == 1 or len(ranks) == len(game.legal(state)):
        return side * best[0], abs(best[1]), {move for move in ranks if ranks[move] == best}
    return None, 0, {move for move in game.legal(state) if ranks.get(move, (0,))[0] > -1}


def assert_agrees(game, states, found, depth):
    for state, legal, result in zip(states, found.legal, found.result, strict=True):
        wanted, _, moves = solved(game, state, depth)
        assert (None if np.isnan(result) else result) == wanted, state
        assert set(np.flatnonzero(legal)) == moves, state


@pytest.mark.parametrize("depth", range(5))
@pytest.mark.parametrize("game", [Pile(), Again(), "tic_tac_toe", "connect_four"])
def test_it_agrees_with_plain_minimax(game, depth):
    rules = EnvMaker(f"OpenSpiel/{game}").rules() if isinstance(game, str) else rules_of(game)
    rng, batches = np.random.default_rng(depth), (Packed if rules.batched else OneByOne)(rules, CPU)
    states = [rules.opening(rng.integers(rules.longest), rng) for _ in range(30)]
    found = look_ahead(batches.step, batches.positions(states), depth)
    assert_agrees(rules.game, states, found, depth)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_narrow_endgames_are_solved_and_openings_are_left_open(device, monkeypatch):
    monkeypatch.setattr(lookahead, "_LINES_AT_ONCE", 7_000)
    rules, rng = EnvMaker("OpenSpiel/connect_four").rules(), np.random.default_rng(0)
    batches, states = Packed(rules, torch.device(device)), []
    while len(states) < 30:
        state = rules.game.start()
        while state.move_number() < 34 and not rules.over(state):
            state = state.child(rng.choice([*solved(rules.game, state, 2)[2]]))
        if not rules.over(state):
            states.append(state)
    found = look_ahead(batches.step, batches.positions(states), 0, 1_000)
    assert_agrees(rules.game, states, found, math.inf)
    start = look_ahead(batches.step, batches.positions([rules.game.start()]), 2, 1_000)
    assert np.isnan(start.result).all()
    assert start.legal.all()


def test_it_ends_where_positions_recur():
    def step(state, moves):
        return positions((state + moves) % 2)

    def positions(state):
        return Positions(state, np.ones((len(state), 2), bool), state, np.full(len(state), np.nan))

    assert np.isnan(look_ahead(step, positions(np.arange(2)), 2, 10**9).result).all()


def test_nothing_is_decided_through_chance():
    batches = OneByOne(rules_of(Wager()), CPU)
    found = look_ahead(batches.step, batches.positions([(), (0,)]), 3)
    assert np.isnan(found.result).all()
    np.testing.assert_allclose(found.legal, [[1, 1, 1], [0.2, 0.8, 0]])

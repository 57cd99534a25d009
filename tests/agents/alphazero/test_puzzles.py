"""Games for one, games that do not end or that end at once, and games that hide something."""

from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.games.checks import checked_rules, hides_information
from deadreckon.games.loading import rules_of

from support.own_games import Again, Pile, Wager, zoo_tic_tac_toe
from support.problems import Coin, Combination

QUICK = {"eval_every": 0, "video": False, "warmup": 512, "envs": 32, "model.hidden": 32}


def train(game, steps, agent="alphazero", **settings):
    return dr.train_agent(agent, env=game, steps=steps, folder="run", settings=QUICK | settings)


class SolvedOrNot(Combination):
    def result(self, state):
        return 1 if state[0] == 0 else 0 if state[1] == 20 else None


class Endless(Combination):
    def result(self, state):
        return 7 if state[0] == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize(("game", "score"), [(Combination, -300), (SolvedOrNot, 1), (Endless, 7)])
def test_a_puzzle_is_solved_in_the_fewest_moves_and_scored_by_its_result(game, score):
    result = train(game, 12_000, **{"search.simulations": 8})
    assert result.score == pytest.approx(score, rel=0.15)
    assert result.summary["measure"] == "mean result of 100 games"
    for moves in (0, 8):
        states = [(dial, moves) for dial in range(1, 12) if dial != 6]
        assert result.policy.act(states).tolist() == [0] * 5 + [1] * 5
    if game is Combination:
        assert result.policy.analyse((4, 8)).value == pytest.approx(-1_200, abs=150)
        assert result.summary["random_score"] < -600


@pytest.mark.slow
def test_one_of_open_spiel_for_one_player_is_a_puzzle():
    assert train("OpenSpiel/catch", 6_000, test_episodes=20).score == 1


@pytest.mark.slow
def test_other_agents_take_a_puzzle_as_an_environment():
    settings = {"rollout_size": 256, "batch_size": 64, "eval_every": 0, "video": False}
    result = dr.train_agent("ppo", env=Combination, steps=8_000, folder="run", **settings)
    assert result.score > -450


def test_a_second_player_that_random_play_never_met_is_named():
    class Rare(Pile):
        def player(self, state):
            return int(state[0] == 50)

    rules = checked_rules(Rare())
    with pytest.raises(dr.InputError, match="players = 2"):
        rules.move((51, 0), 0, np.random.default_rng(0))


class Tag(dr.games.Game):
    """Step either way on a ring of five, or wait. Landing on the other wins, which none allows."""

    actions = 3

    def start(self):
        return 2, 0

    def player(self, state):
        return state[1]

    def legal(self, state):
        return range(3)

    def step(self, state, action):
        return (state[0] + action - 1) % 5, 1 - state[1]

    def result(self, state):
        return None if state[0] else 2 * state[1] - 1

    def observe(self, state):
        return np.eye(5)[state[0]]


class Dealt(Pile):
    """A die deals the stones, and may deal none."""

    outcomes = 6

    def start(self):
        return None, dr.games.CHANCE

    def legal(self, state):
        return range(6) if state[0] is None else super().legal(state)

    def step(self, state, action):
        return (action, 0) if state[0] is None else super().step(state, action)

    def result(self, state):
        return None if state[0] is None else super().result(state)

    def observe(self, state):
        return super().observe((state[0] or 0, 0))


@pytest.mark.slow
def test_a_game_that_good_play_never_ends_is_a_draw():
    settings = {"test_episodes": 2, "mcts_simulations": 30, "search.simulations": 4}
    tally = train(Tag, 3_000, **settings).summary["against_mcts"]
    assert tally["draws"] > tally["losses"] == 0


@pytest.mark.parametrize("game", ["Tag", "Dealt"])
@pytest.mark.parametrize(
    ("agent", "opponent"), [("alphazero", ""), ("gumbel-muzero", ""), ("dqn", ""), ("ppo", "@self")]
)
def test_every_agent_gets_to_a_score_in_such_games(game, agent, opponent, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    env = f"test_puzzles:{game}{opponent}"
    assert -1 <= dr.train_agent(agent, env=env, smoke=True, video=False).score <= 1


class Cards(dr.games.Game):
    """Each gets one of 50 cards, and sees only its own. Both then bet or not."""

    actions, outcomes = 2, 50

    def start(self):
        return ()

    def player(self, state):
        return dr.games.CHANCE if len(state) < 2 else len(state) - 2

    def legal(self, state):
        return range(50 if len(state) < 2 else 2)

    def step(self, state, action):
        return *state, action

    def result(self, state):
        return None if len(state) < 4 else np.sign(state[0] - state[1]) * state[2] * state[3]

    def observe(self, state):
        return [state[len(state) % 2], *state[2:3], 0][:2] if len(state) > 1 else [0, 0]


class OpenCards(Cards):
    def observe(self, state):
        return [*state, 0, 0, 0, 0][:4]


class Fog(Combination):
    def observe(self, state):
        return [state[0] == 0]


@pytest.mark.parametrize("game", [Coin, Cards, Fog, "OpenSpiel/blackjack"])
def test_a_search_is_refused_what_a_player_could_not_see_and_ppo_is_not(game):
    with pytest.raises(dr.InputError, match=r"hides information.*Use ppo"):
        train(game, 1_000)
    assert not Path("run").exists()
    assert dr.train_agent("ppo", env=game, smoke=True, video=False).summary["steps"]


@pytest.mark.parametrize(
    "game", [Pile, Again, Wager, Tag, Dealt, OpenCards, Combination, zoo_tic_tac_toe]
)
def test_an_open_game_hides_nothing(game):
    assert not hides_information(rules_of(game()))

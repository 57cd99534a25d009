import functools
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch

import deadreckon as dr
from deadreckon.envs.making import EnvMaker, make_env
from deadreckon.games.bots import bot
from deadreckon.games.loading import rules_of
from deadreckon.games.matches import climb_ladder
from deadreckon.games.symmetries import symmetries_of

from support.own_games import Again, Pile, Wager, best_moves, zoo_tic_tac_toe


def pile_with(**methods):
    return type("Broken", (Pile,), methods)


def in_place(self, state, action):
    state[:] = Pile.step(self, state, action)
    return state


def counting(self, state, action):
    state[2].append(action)
    return [*Pile.step(self, state, action), state[2]]


def batched(error=0, **methods):
    def step_batch(self, packed, actions):
        stones, player = packed[:, 0] - actions - 1, 1 - packed[:, 1]
        result = torch.where(stones == 0, 2.0 * player - 1, torch.nan)
        legal = torch.arange(3) < stones[:, None] + error
        return dr.games.Positions(torch.stack([stones, player], 1), legal, player.byte(), result)

    right = {
        "pack": lambda self, states: torch.tensor(states),
        "step_batch": step_batch,
        "observe_batch": lambda self, packed: torch.eye(11)[packed[:, 0]],
    }
    return pile_with(**right | methods)


_STARTS = itertools.cycle([9, 10])
FAULTS = {
    "changes the state that it was given": pile_with(start=lambda self: [10, 0], step=in_place),
    "step that changes the state": pile_with(start=lambda self: [10, 0, []], step=counting),
    "set `outcomes`": type("Dice", (Wager,), {"legal": lambda self, moves: range(3 + len(moves))}),
    "no legal move before its end": pile_with(legal=lambda self, state: [0] * (state[0] > 4)),
    "never ends": pile_with(step=lambda self, state, action: (state[0], 1 - state[1])),
    "starts differently each time": pile_with(start=lambda self: (next(_STARTS), 0)),
    "is over at its start": pile_with(result=lambda self, state: 0),
    "a number as its result, not False": pile_with(result=lambda self, state: state[0] == 0),
    "player 0, player 1 or CHANCE, not 2": pile_with(player=lambda self, state: state[1] + 1),
    "different moves from 0 to 2": pile_with(legal=lambda self, state: [True, True, False]),
    "observations of the shapes": pile_with(observe=lambda self, state: np.ones(state[0] + 1)),
    "finite numbers": pile_with(observe=lambda self, state: [np.nan]),
    "its number of moves as `actions`": pile_with(actions=None),
    "ZeroDivisionError.*test_own_games.py, line": pile_with(step=lambda self, state, move: 1 / 0),
    "step_batch that gives another legal": batched(error=1),
    "gives another observation": batched(observe_batch=lambda self, packed: packed),
    "needs a pack too": batched(pack=Pile.pack),
    "needs observe_batch too": batched(observe_batch=Pile.observe_batch),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_of_a_game_is_named_before_there_is_a_folder(fault, tmp_path):
    with pytest.raises(dr.InputError, match=fault):
        dr.train_agent("alphazero", env=FAULTS[fault], smoke=True, folder="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_batched_step_gives_the_weights_that_the_plain_one_does(tmp_path):
    for folder, game in {"plain": Pile, "batched": batched()}.items():
        settings = {"smoke": True, "video": False, "search": {"lookahead": 2}}
        dr.train_agent("alphazero", env=game, folder=folder, **settings)
    one, other = (tmp_path / run / "policy/weights.safetensors" for run in ("plain", "batched"))
    assert one.read_bytes() == other.read_bytes()


def test_a_symmetry_that_does_not_hold_is_refused():
    false = pile_with(symmetries=lambda self, seen, policy: [(seen, policy[::-1])])
    with pytest.raises(dr.InputError, match="Symmetry 1 of Broken does not hold"):
        dr.train_agent("alphazero", env=false, smoke=True, folder="run")


@pytest.mark.parametrize(("kind", "reason"), [(Pile, "starts from"), (Wager, "has chance")])
def test_a_symmetry_that_cannot_be_checked_is_warned_of(kind, reason, caplog):
    methods = {"symmetries": lambda self, seen, policy: [(seen[::-1], policy)]}
    if kind is Wager:
        methods["observe"] = lambda self, moves: [len(moves)] * 2
    rules = rules_of(type("Turned", (kind,), methods)())
    symmetries_of(rules.game, rules.observation_space.shape)
    assert reason in caplog.text


def test_chance_may_have_more_outcomes_than_the_players_have_moves():
    class Die(Wager):
        outcomes, odds = 6, dr.games.Game.odds

        def legal(self, moves):
            return range(6 if moves else 3)

        def result(self, moves):
            return (1 if moves[1] <= 2 * moves[0] else -1) if len(moves) == 2 else None

    dr.train_agent("alphazero", env=Die, smoke=True, folder="run", search={"simulations": 600})
    assert dr.load_policy("run", env=Die).act(()) == 2


@pytest.mark.parametrize(
    ("name", "count"),
    [("tic_tac_toe", 8), ("connect_four", 2), ("hex(board_size=5)", 2), ("mancala", 1)],
)
def test_the_symmetries_of_openspiels_games_are_found(name, count):
    rules = EnvMaker(f"OpenSpiel/{name}").rules()
    assert len(symmetries_of(rules.game, rules.observation_space.shape).action) == count


def test_in_self_play_the_other_side_passes_when_a_player_moves_again():
    env = EnvMaker(lambda: Again(4), opponent="self").make()
    seed = next(seed for seed in range(99) if env.reset(seed=seed)[0][4])
    env.reset(seed=seed)
    _, reward, ended, _, info = env.step(2)
    assert (reward, ended, info["action_mask"].tolist()) == (0, False, [True, False, False])
    assert env.step(0)[1:3] == (0, False)
    assert env.step(0)[1:3] == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "gumbel-muzero"])
def test_agents_without_the_rules_learn_a_game_in_which_a_player_moves_again(agent):
    game, brief = Again(7), {"steps": 3_000, "eval_every": 0, "test_episodes": 2, "video": False}
    dr.train_agent(agent, env=game, folder="run", **brief)
    policy = dr.load_policy("run")
    for state in itertools.product(range(1, 6), (0, 1)):
        seen, legal = dr.games.observe(game, state)
        assert policy.act(seen, legal=legal) in best_moves(game, state), state


def test_mcts_in_python_finds_the_best_moves_and_weighs_chance():
    rng = np.random.default_rng(0)
    for game in (Pile(), Again()):
        states = [*itertools.product(range(1, 8), (0, 1))]
        for state, move in zip(states, bot(rules_of(game), 500)(states, rng), strict=True):
            assert move in best_moves(game, state)
    assert bot(rules_of(Wager()), 500)([()], rng) == [1]


def test_a_game_of_pettingzoo_agrees_with_openspiels_even_when_states_are_revisited():
    zoo, spiel = rules_of(zoo_tic_tac_toe()).game, EnvMaker("OpenSpiel/tic_tac_toe").rules().game
    rng, open_pairs = np.random.default_rng(0), [(zoo.start(), spiel.start())]
    results = set()
    for _ in range(600):
        ours, theirs = open_pairs[-1 - rng.integers(min(3, len(open_pairs)))]
        assert (zoo.legal(ours), zoo.player(ours)) == (spiel.legal(theirs), spiel.player(theirs))
        move = int(rng.choice(zoo.legal(ours)))
        ours, theirs = zoo.step(ours, move), spiel.step(theirs, move)
        assert zoo.result(ours) == spiel.result(theirs)
        results.add(zoo.result(ours))
        if zoo.result(ours) is None:
            open_pairs.append((ours, theirs))
        else:
            del open_pairs[rng.integers(1, len(open_pairs)) :]
    assert results == {None, -1, 0, 1}


def test_simultaneous_moves_in_pettingzoo_are_refused():
    for kind in ("aec", "parallel"):
        with pytest.raises(dr.InputError, match="simultaneous moves"):
            make_env(functools.partial(pettingzoo.make, kind, "classic/rps-v2"))


def test_a_gymnasium_environment_whose_players_take_turns_is_refused():
    class Turns(gym.Wrapper):
        moves = 0

        def step(self, action):
            self.moves += 1
            return *self.env.step(action)[:4], {"to_play": self.moves % 2}

    with pytest.raises(dr.InputError, match="to_play changes"):
        dr.train_agent("muzero", env=lambda: Turns(gym.make("CartPole-v1")), smoke=True)


def test_the_ladder_is_climbed_as_far_as_each_opponent_is_mastered():
    rules, rng = rules_of(Pile(13)), np.random.default_rng(0)

    def perfect(states, rng):
        return [min(best_moves(rules.game, state)) for state in states]

    assert 0.3 < climb_ladder(rules, bot(rules, 0), 100, 40, rng) < 0.7
    assert 2.3 < climb_ladder(rules, perfect, 100, 40, rng) <= 3


@pytest.mark.slow
def test_muzero_climbs_the_ladder_without_a_trace_in_its_weights_and_the_report_draws_it(cli):
    for folder, every in {"run": 40, "quiet": 0}.items():
        flags = {"smoke": True, "video": False, "eval_every": every, "folder": folder}
        dr.train_agent("gumbel-muzero", env=Pile, **flags)
    one, other = (Path(run, "policy/weights.safetensors") for run in ("run", "quiet"))
    assert one.read_bytes() == other.read_bytes()
    assert cli("report", "run", "--out", "page.html").status == 0
    assert "eval/ladder" in Path("page.html").read_text()


@pytest.mark.parametrize("shown", [2, 1_000])
def test_a_hidden_coin_is_found_among_any_number_of_cards_that_are_shown(shown):
    class Guess(Wager):
        actions, outcomes, odds = 2, 2 * shown, dr.games.Game.odds

        def player(self, moves):
            return 0 if moves else dr.games.CHANCE

        def legal(self, moves):
            return range(2 if moves else self.outcomes)

        def result(self, moves):
            return float(moves[0] % 2 == moves[1]) if len(moves) == 2 else None

        def observe(self, moves):
            return [moves[0] // 2 / shown if moves else -1]

    with pytest.raises(dr.InputError, match="hides information"):
        dr.train_agent("alphazero", env=Guess, smoke=True)

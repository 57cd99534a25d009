import numpy as np
import pyspiel
import pytest

import deadreckon as dr
from deadreckon.envs.making import make_env


def random_play(envs, rng, steps):
    return [
        envs.step(np.array([rng.choice(np.flatnonzero(mask)) for mask in envs.situation.legal]))
        for _ in range(steps)
    ]


def test_in_self_play_a_win_is_paid_to_the_player_who_moved():
    taken = random_play(dr.Envs("OpenSpiel/tic_tac_toe@self", 4), np.random.default_rng(0), 60)
    assert {float(reward) for step in taken for reward in step.reward[step.terminated]} == {0, 1}
    assert not any(step.reward[~step.terminated].any() for step in taken)


def test_against_an_opponent_both_sides_are_played_and_mcts_beats_random_moves():
    envs = dr.Envs("OpenSpiel/tic_tac_toe@mcts", 12)
    assert set(envs.situation.legal.sum(1)) == {8, 9}
    returns = [r for step in random_play(envs, np.random.default_rng(0), 8) for r in step.returns]
    assert max(returns) <= 0
    assert np.mean(returns) < -0.5


@pytest.mark.parametrize("name", ["2048", "connect_four", "connect_four@self", "tic_tac_toe@mcts"])
@pytest.mark.filterwarnings("error")
def test_a_game_resumes_in_the_middle(name):
    whole, resumed = (dr.Envs(f"OpenSpiel/{name}", 2) for _ in range(2))
    random_play(whole, np.random.default_rng(0), 7)
    resumed.load_state_dict(whole.state_dict())
    a, b = (random_play(envs, np.random.default_rng(1), 9)[-1] for envs in (whole, resumed))
    assert (a.next_observation == b.next_observation).all()


def test_an_illegal_move_is_refused():
    env = make_env("OpenSpiel/tic_tac_toe")
    env.reset(seed=0)
    with pytest.raises(dr.InputError, match="not among the legal"):
        env.step(9)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kuhn_poker", "hides information"),
        ("goofspiel", "simultaneous"),
        ("hearts", "more than two"),
        ("dots_and_boxes", "twice in a row"),
        ("tictactoe", "Did you mean 'tic_tac_toe'"),
        ("tic_tac_toe@mtcs", "Did you mean 'mcts'"),
    ],
)
def test_kinds_of_game_that_we_do_not_support_are_refused(name, message):
    with pytest.raises(dr.InputError, match=message):
        make_env(f"OpenSpiel/{name}")


def test_a_saved_policy_plays_from_openspiel_states(cli):
    cli("train", "dqn", "--smoke", "--env", "OpenSpiel/tic_tac_toe", "--no-video", "--dir", "run")
    policy, state = dr.load_policy("run"), pyspiel.load_game("tic_tac_toe").new_initial_state()
    while not state.is_terminal():
        action = policy.act(state)
        assert action in state.legal_actions()
        state.apply_action(action)

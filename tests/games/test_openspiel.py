import numpy as np
import pyspiel
import pytest
import torch

import deadreckon as dr
from deadreckon.envs.making import EnvMaker, make_env


def random_play(envs, rng, steps):
    return [
        envs.step(np.array([rng.choice(np.flatnonzero(mask)) for mask in envs.timestep.legal]))
        for _ in range(steps)
    ]


def test_in_self_play_a_win_is_paid_to_the_player_who_moved():
    taken = random_play(dr.Envs("OpenSpiel/tic_tac_toe@self", 4), np.random.default_rng(0), 60)
    assert {float(reward) for step in taken for reward in step.reward[step.terminated]} == {0, 1}
    assert not any(step.reward[~step.terminated].any() for step in taken)


def test_against_an_opponent_both_sides_are_played_and_mcts_beats_random_moves():
    envs = dr.Envs("OpenSpiel/tic_tac_toe@mcts", 12)
    assert set(envs.timestep.legal.sum(1)) == {8, 9}
    returns = [r for step in random_play(envs, np.random.default_rng(0), 8) for r in step.returns]
    assert max(returns) <= 0
    assert np.mean(returns) < -0.5


@pytest.mark.parametrize(
    "name", ["2048", "connect_four", "dots_and_boxes@self", "tic_tac_toe@mcts"]
)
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_batched_connect_four_agrees_with_openspiels_move_by_move(device):
    game, rng = EnvMaker("OpenSpiel/connect_four").rules().game, np.random.default_rng(0)
    states, results = [game.start() for _ in range(1500)], set()
    packed = dr.nested.to_device(game.pack(states), device)
    while states:
        moves = [rng.choice(state.legal_actions()) for state in states]
        found = game.step_batch(packed, torch.tensor(moves, device=device))
        states = [*map(pyspiel.State.child, states, moves)]
        wanted = [state.returns()[0] if state.is_terminal() else np.nan for state in states]
        np.testing.assert_array_equal(found.result.cpu(), wanted)
        results |= {result for result in wanted if not np.isnan(result)}
        going = np.flatnonzero(np.isnan(wanted))
        states, found = [states[index] for index in going], dr.nested.take(found, going)
        answers = dr.nested.to_numpy((game.observe_batch(found.state), found.legal, found.player))
        for state, seen, legal, player in zip(states, *answers, strict=True):
            assert seen.ravel().tolist() == state.observation_tensor()
            assert (legal.tolist(), player) == (state.legal_actions_mask(), state.current_player())
        packed = found.state
    assert results == {-1, 0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("tic_tac_toe", 3), ("hex(board_size=5)", 5)])
@pytest.mark.parametrize("agent", ["gumbel-muzero", "dqn", "alphazero"])
def test_convolutions_run_across_a_board_and_never_across_its_planes(agent, name, side):
    blocks = {} if agent == "dqn" else {"model": {"blocks": 1}}
    dr.train_agent(agent, env=f"OpenSpiel/{name}", smoke=True, video=False, folder="run", **blocks)
    policy, sides = dr.load_policy("run"), set()
    for layer in policy.module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: sides.add(inputs[0].shape[2:]))
    policy.act(pyspiel.load_game(name).new_initial_state())
    assert sides == (set() if agent == "dqn" else {(side, side)})

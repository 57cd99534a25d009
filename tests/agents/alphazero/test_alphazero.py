import itertools
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyspiel
import pytest
import torch

import deadreckon as dr

from support.own_games import Again, Pile, Wager, best_moves


def train(env, folder="run", **settings):
    dr.train_agent("alphazero", env=env, folder=folder, **{"video": False, **settings})
    return dr.load_policy(folder, env=env)


@pytest.mark.slow
@pytest.mark.parametrize("game", [Pile(14), Again(14)])
def test_the_network_alone_learns_the_best_move_and_the_winner_of_every_position(game):
    policy = train(game, steps=12_000, eval_every=0, test_episodes=2)
    states = [*itertools.product(range(1, 11), (0, 1))]
    seen, legal = dr.nested.to_device(
        dr.nested.stack([dr.games.observe(game, state) for state in states]), "cpu"
    )
    logits, win = policy.module.network(seen)
    moves = logits.masked_fill(~legal, -np.inf).argmax(1).tolist()
    for state, move, logit in zip(states, moves, win.tolist(), strict=True):
        assert move in best_moves(game, state), state
        assert (logit > 0) == (policy.analyse(state).value > 0), state


def test_the_search_proves_a_win_that_an_untrained_network_knows_nothing_of():
    policy = train(Pile, smoke=True, warmup=10**6, search={"simulations": 200})
    for stones in (5, 6, 7):
        found = policy.analyse((stones, 1))
        assert (found.action + 1, found.value) == (stones % 4, pytest.approx(1))
    assert policy.analyse((4, 0)).value == pytest.approx(-1)


@pytest.mark.parametrize("rule", ["puct", "gumbel"])
def test_looking_ahead_wins_by_the_shortest_way_with_hardly_any_search(rule):
    search = {"simulations": 1, "lookahead": 5, "rule": rule}
    policy = train(Pile, smoke=True, warmup=10**6, search=search)
    for stones in (1, 2, 3, 5, 6, 7, 9, 10):
        found = policy.analyse((stones, 0))
        assert (found.action + 1, found.value) == (stones % 4, 1)
    assert policy.analyse((8, 1)).value == -1


@pytest.mark.slow
def test_the_search_weighs_chance_by_its_odds():
    found = train(Wager, smoke=True, search={"simulations": 400}).analyse(())
    assert found.action == 1
    assert found.q_values[1] == pytest.approx(0.6, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "OpenSpiel/python_tic_tac_toe",
        "OpenSpiel/mancala",
        "OpenSpiel/connect_four",
        "OpenSpiel/pig(winscore=10)",
        "support.own_games:zoo_tic_tac_toe",
        "support.own_games:spiel_tic_tac_toe",
    ],
)
def test_a_game_from_anywhere_trains_resumes_exactly_and_is_scored(env):
    train(env, "whole", smoke=True, steps=160, eval_every=0)
    train(env, smoke=True, steps=96, eval_every=0)
    policy = train(env, smoke=True, steps=160, eval_every=0)
    for name in ("policy/weights.safetensors", "summary.json"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()
    summary = json.loads(Path("run/summary.json").read_text())
    assert sum(summary["against_mcts"].values()) == summary["episodes"]
    assert policy.act(start := policy.game.start()) in policy.game.legal(start)


class Doubting(dr.agents.AlphaZero):
    def loss(self, batch):
        return (
            super()
            .loss(batch)
            .plus(doubt=self.policy.network(batch.observation)[1].square().mean())
        )


def test_it_takes_a_users_encoder_and_loss():
    def encoder(space):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(space.shape[0], 7))

    dr.train_agent(
        "alphazero", env=Pile, encoder=encoder, learner=Doubting, smoke=True, folder="run"
    )
    assert dr.read_metrics("run")[-1]["loss/doubt"] > 0
    assert dr.load_policy("run", encoder=encoder).module.network.features.width == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "model", "kind"),
    [
        ("tic_tac_toe", {}, "tower"),
        ("tic_tac_toe", {"network": "patches"}, "patches"),
        ("connect_four(rows=5,columns=6)", {}, "columns"),
    ],
)
@pytest.mark.recent_torch
def test_the_exported_network_gives_the_same_prior(cli, game, model, kind):
    policy = train(f"OpenSpiel/{game}", smoke=True, model=model)
    assert policy.module.network.kind == kind
    assert cli("export", "run", "--onnx", "net.onnx").status == 0
    seen = dr.games.observe(policy.game, policy.game.start().child(4))[0][None]
    (logits,) = onnxruntime.InferenceSession("net.onnx").run(
        ["prior_logits"], {"observation": seen}
    )
    wanted = policy.module.network(torch.from_numpy(seen))[0].detach()
    np.testing.assert_allclose(logits, wanted, atol=1e-5)


def test_a_game_that_someone_elses_folder_names_is_not_called_unasked(monkeypatch):
    train(Pile, smoke=True)
    monkeypatch.setenv("DEADRECKON_CACHE", "another-user")
    with pytest.raises(dr.InputError, match="If you trust it"):
        dr.load_policy("run")
    assert dr.load_policy("run", trust=True).act((1, 0)) == 0


@pytest.mark.slow
def test_muzero_scores_a_game_of_openspiel_that_is_written_in_python(cli):
    flags = "--env", "OpenSpiel/python_tic_tac_toe", "--smoke", "--no-video", "--dir", "run"
    assert cli("train", "muzero", *flags).status == 0
    assert sum(json.loads(Path("run/summary.json").read_text())["against_mcts"].values())


def test_a_policy_refuses_what_is_no_state_of_its_game():
    policy = train("OpenSpiel/tic_tac_toe", smoke=True)
    ended = policy.game.start()
    for move in (0, 3, 1, 4, 2):
        ended.apply_action(move)
    for state, message in [
        (np.zeros((4, 3, 3)), "takes a state of tic_tac_toe"),
        (pyspiel.load_game("hex").new_initial_state(), "another game|takes a state"),
        (ended, "it has ended"),
    ]:
        with pytest.raises(dr.InputError, match=message):
            policy.act(state)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPole-v1", "needs the rules of a game"),
        ("--env OpenSpiel/tic_tac_toe@mcts", "leave out the @OPPONENT"),
        ("--env OpenSpiel/kuhn_poker", "hides information"),
        ("--env OpenSpiel/mancala --model.network tower", "needs a board"),
        ("--frame-stack 2", "takes no frame_stack"),
    ],
)
def test_what_it_cannot_play_is_refused(cli, flags, message):
    ended = cli("train", "alphazero", *flags.split(), "--dir", "run")
    assert (ended.status, message in ended.err, Path("run").exists()) == (2, True, False)

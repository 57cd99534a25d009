import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms.exploitability import exploitability

import deadreckon as dr
from deadreckon.agents.ppo.recipe import PPO
from deadreckon.games.exploitability import exploitability as ours

from support.own_games import Pile, best_moves
from support.problems import Coin, Herd

QUICK = {"eval_every": 0, "video": False, "random_episodes": 0, "test_episodes": 20}
SMALL = {"rollout_size": 256, "batch_size": 64, "lr": 0.01, **QUICK}


def smoke(env, agent="ppo", **settings):
    return dr.train_agent(agent, env=env, smoke=True, folder="run", **settings)


def rollouts(env, steps, **settings):
    """Each team's, from one copy."""
    config = PPO.configure({"env": env, "envs": 1, **settings})
    trainer = PPO.build(config, torch.device("cpu"))
    for step in range(1, steps + 1):
        trainer.advance(step)
    trainer.close()
    return [rollout.drain() for rollout in trainer.source]


def test_each_seat_has_its_own_steps_from_when_it_joins_until_it_leaves():
    sheep, dog = rollouts(Herd, 8)
    assert sheep.valid.sum(0).tolist() == [4, 8, 6]
    assert dog.valid is None
    for seat, length in enumerate([2, 4, 3]):
        own = dr.nested.take(sheep, np.s_[: 2 * length, seat])
        assert own.first.nonzero().ravel().tolist() == [0, length]
        ends = own.truncated if seat else own.terminated
        assert ends.nonzero().ravel().tolist() == [length - 1, 2 * length - 1]
        assert not (own.terminated if seat else own.truncated).any()
        assert own.reward.equal((own.action == own.observation).float())
        assert own.next_observation[: length - 1].equal(own.observation[1:length])


def test_in_turns_a_reward_goes_to_the_last_move_of_the_agent_that_earned_it():
    (steps,) = rollouts(Coin, 40)
    assert steps.valid is None or steps.valid.all()
    hider, guesser = steps.action.T
    won = (1 + guesser) * (hider == guesser)
    assert steps.reward.equal(torch.stack([-won, won], 1).float())
    assert steps.observation.tolist() == [[0, 1]] * 20
    assert (steps.first & steps.terminated).all()


@pytest.mark.slow
def test_teams_with_different_spaces_learn_and_are_loaded_and_exported_apart(cli):
    result = dr.train_agent("ppo", env=Herd, steps=6_000, folder="run", log_info=["cost"], **SMALL)
    returns = result.summary["returns"]
    assert returns == {"sheep_0": 2, "sheep_1": 4, "sheep_2": 3, "dog": pytest.approx(4, abs=0.3)}
    assert result.score == pytest.approx(np.mean([*returns.values()]))
    assert result.summary["info/cost"] == 8

    env, policy = Herd(), result.policy
    seen, _ = env.reset(seed=0)
    while env.agents:
        seen, rewards, *_ = env.step(policy.act({agent: seen[agent] for agent in env.agents}))
        assert min(rewards.values()) > 0.8
    assert policy.act(3, agent="sheep_2") == policy["sheep_0"].act(3) == 3
    with pytest.raises(dr.InputError, match="agent="):
        policy.act(3)
    with pytest.raises(dr.InputError, match="sheep_0"):
        policy.act(3, agent="shep_0")
    if torch.__version__ >= "2.13":
        assert "model_team_1.onnx" in cli("export", "run", "--onnx", "model.onnx").out


@pytest.mark.slow
def test_rivals_learn_to_mix_their_moves_and_are_scored_against_random_play():
    sizes = {"rollout_size": 512, "batch_size": 512, "kl_weight": 5, "entropy_weight": 0.2}
    result = dr.train_agent("ppo", env=Coin, steps=60_000, folder="run", **QUICK | sizes)
    assert "against random play" in result.summary["measure"]
    assert not (result.folder / "best").exists()
    for seen, agent in enumerate(Coin.possible_agents):
        moves = [result.policy.act(seen, agent=agent) for _ in range(300)]
        assert 0.15 < np.mean(moves) < 0.55


@pytest.mark.slow
def test_the_exploitability_is_that_of_the_loaded_policy():
    result = dr.train_agent("ppo", env="OpenSpiel/kuhn_poker", steps=20_000, folder="run", **SMALL)
    game = pyspiel.load_game("kuhn_poker")
    table = spiel_policy.TabularPolicy(game)
    table.action_probability_array[:] = [
        result.policy.analyse(state).probabilities for state in table.states
    ]
    assert result.summary["exploitability"] == pytest.approx(exploitability(game, table), abs=1e-5)
    assert result.summary["exploitability"] < 0.2  # That of random play is 0.46.


@pytest.mark.parametrize(
    ("game", "expected"), [("matrix_rps", 0), ("leduc_poker", 2.3736), ("gin_rummy", None)]
)
def test_the_exploitability_of_random_play(game, expected):
    found = ours(pyspiel.load_game(game), lambda seen, legal: legal / legal.sum(1, keepdims=True))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("game", "is_solvable"),
    [
        ("kuhn_poker(players=3)", True),
        ("goofspiel(num_cards=3)", True),
        ("python_kuhn_poker", True),
        ("matrix_pd", False),
        ("tiny_hanabi", False),
        ("hearts", False),
    ],
)
def test_open_spiel_games_of_every_kind_train_and_their_states_get_legal_moves(game, is_solvable):
    result = smoke(f"OpenSpiel/{game}", video=False)
    assert ("exploitability" in result.summary) == is_solvable
    state = pyspiel.load_game(game).new_initial_state()
    while not state.is_terminal():
        if state.is_chance_node():
            state.apply_action(state.legal_actions()[0])
        elif state.is_simultaneous_node():
            state.apply_actions([*result.policy.act(state).values()])
        else:
            move = result.policy.act(state)
            assert move in state.legal_actions()
            state.apply_action(move)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "mpe2.simple_speaker_listener_v4:parallel_env",
        "mpe2.simple_speaker_listener_v4:env",
        lambda: pettingzoo.make("aec", "classic/rps-v2"),
    ],
)
def test_petting_zoo_environments_give_the_same_run_in_workers(env):
    here = smoke(env, video=isinstance(env, str))
    assert isinstance(env, str) == any(here.folder.glob("media/*.mp4"))
    there = dr.train_agent("ppo", env=env, smoke=True, folder="there", workers=2, video=False)
    assert dr.read_metrics(there.folder) == dr.read_metrics(here.folder)


def test_an_instance_is_copied_and_a_callback_reaches_each_copy():
    result = smoke(Herd(), callback=lambda trainer: trainer.envs.call("set_pay", 0.0), video=False)
    rows = [row for row in dr.read_metrics(result.folder) if "episode/return" in row]
    assert rows[0]["episode/return"] > 0 == rows[-1]["episode/return"]


@pytest.mark.slow
def test_a_game_for_two_is_learned_by_playing_itself_and_enters_the_arena(cli):
    env = "support.own_games:Pile@self"
    result = dr.train_agent("ppo", env=env, steps=20_000, folder="run", **QUICK)
    game = Pile()
    for state in [(10, 0), (7, 1), (6, 0), (5, 1), (3, 0)]:
        seen, legal = dr.games.observe(game, state)
        assert result.policy.act(seen, legal=legal) in best_moves(game, state)
    ended = cli("arena", "run", "random", "--games", 4)
    assert ended.status == 0, ended.err


@pytest.mark.parametrize("agent", ["dqn", "muzero", "alphazero"])
@pytest.mark.parametrize("env", [Herd, "OpenSpiel/leduc_poker", "OpenSpiel/matrix_rps"])
def test_the_other_agents_name_ppo(agent, env):
    with pytest.raises(dr.InputError, match="Use ppo"):
        smoke(env, agent)


def test_what_a_game_of_several_cannot_take_is_refused():
    with pytest.raises(dr.InputError, match="in the function that makes it"):
        smoke(Herd, wrappers=["gymnasium.wrappers:FlattenObservation"])
    with pytest.raises(dr.InputError, match="opponent"):
        smoke("OpenSpiel/kuhn_poker@mcts")

    class Broken(Herd):
        def observe(self):
            return super().observe() | {"dog": np.zeros(2)}

    with pytest.raises((dr.InputError, dr.RunError), match=r"agent dog.*shape"):
        smoke(Broken)

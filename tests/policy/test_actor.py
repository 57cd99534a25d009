import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.envs.making import make_env

from support.fresh_policies import fresh_policy


def test_a_copied_policy_folder_acts_alone_and_scales_as_the_original_did():
    observations = spaces.Box(np.float32([0, -50]), np.float32([4, 0]))
    original = fresh_policy("run/policy", "sac", observations, spaces.Box(10, 30, (2,)))
    shutil.copytree("run/policy", "elsewhere")
    shutil.rmtree("run")
    policy = dr.load_policy("elsewhere")
    assert policy.act([3, -40]) == pytest.approx(original(torch.tensor([[3.0, -40]]))[0].tolist())
    with pytest.raises(dr.InputError, match=r"shape \(3,\)"):
        policy.act([1, 2, 3])


def test_a_policy_plays_legal_moves_from_openspiel_states():
    pyspiel = pytest.importorskip("pyspiel")
    env = make_env("OpenSpiel/tic_tac_toe")
    fresh_policy("policy", "dqn", env.observation_space, env.action_space)
    policy, state = dr.load_policy("policy"), pyspiel.load_game("tic_tac_toe").new_initial_state()
    assert [policy.act(state, legal=np.arange(9) == cell) for cell in (2, 7)] == [2, 7]
    while not state.is_terminal():
        action = policy.act(state)
        assert action in state.legal_actions()
        state.apply_action(action)
    with pytest.raises(dr.InputError, match="No player is to move"):
        policy.act(state)
    with pytest.raises(dr.InputError, match="another game"):
        policy.act(pyspiel.load_game("connect_four").new_initial_state())

import pickle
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
    mean = original(torch.tensor([[3.0, -40]]))[0, :2]
    assert policy.act([3, -40]) == pytest.approx((20 + 10 * mean.tanh()).tolist())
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


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize(
    ("agent", "actions"),
    [
        ("dqn", spaces.Discrete(5, start=2)),
        ("dqn", spaces.MultiDiscrete([3, 2])),
        ("ppo", spaces.Discrete(3)),
        ("ppo", spaces.Box(-1, 3, (2, 2), np.float64)),
        ("sac", spaces.Box(10, 30, (3,))),
    ],
    ids=str,
)
def test_one_observation_gets_the_action_that_it_gets_in_a_batch(agent, actions, normalise):
    seen = spaces.Box(np.array([0, -np.inf, -1]), np.array([9, np.inf, 1]), dtype=np.float64)
    module = fresh_policy("policy", agent, seen, actions, normalise_observations=normalise)
    for weights in module.parameters():
        weights.data.add_(torch.randn_like(weights), alpha=0.3)
    dr.save_model("policy/weights.safetensors", module)
    policy, batch = dr.load_policy("policy"), np.random.default_rng(0).normal(0, 9, (40, 3))
    alone = [policy.act(row) for row in batch]
    assert all(map(actions.contains, alone))
    assert len(np.unique(alone)) > 1
    for other in policy, pickle.loads(pickle.dumps(policy)):
        np.testing.assert_allclose(alone, other.act(batch), atol=1e-3)


def test_a_change_to_the_module_shows_in_the_next_action():
    fresh_policy("policy", "dqn", spaces.Box(0, 1, (2,)), spaces.Discrete(2))
    policy, seen = dr.load_policy("policy"), np.float32([0.3, 0.7])
    before = policy.act(seen)
    policy.module.values.register_forward_hook(lambda module, inputs, q: -q)
    assert policy.act(seen) == 1 - before

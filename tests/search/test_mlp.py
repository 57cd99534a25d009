import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon import search
from deadreckon.agents.muzero.config import ModelConfig, MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.recipes import MUZERO
from deadreckon.envs.spaces import describe
from deadreckon.search import mlp

ODD = ModelConfig(latent=19, hidden=33, head=7, bins=50, unbiased=False)


@torch.no_grad()
def random_model(config, actions, roots):
    torch.manual_seed(0)
    spaces = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(actions)
    spec = dict(zip(("observation_space", "action_space"), map(describe, spaces), strict=True))
    model = Planner(MuZeroConfig(model=config, unroll=3), {**spec, "players": 1}).model
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    value, _, logits, state = model.initial_inference(torch.randn(roots, 3))
    return model, search.Root(logits, value, model.latent(state))


def in_torch(model, discount):
    def step(state, action):
        value, reward, logits, state = model.recurrent_inference(state, action)
        return search.Step(reward, discount, logits, value, state)

    return step


@pytest.mark.parametrize("run", [search.puct, search.gumbel])
@pytest.mark.parametrize(
    ("config", "actions", "roots", "discount"), [(ModelConfig(), 2, 1, 0.99), (ODD, 21, 19, -1.0)]
)
def test_the_compiled_model_searches_like_the_torch_one(run, config, actions, roots, discount):
    model, root = random_model(config, actions, roots)
    legal = np.broadcast_to(np.arange(actions) != 3, (roots, actions))
    fast = run(root, model.compiled(discount), simulations=30, legal=legal)
    general = run(root, in_torch(model, discount), simulations=30, legal=legal)
    assert (fast.visits == general.visits).all()
    np.testing.assert_allclose(fast.q, general.q, atol=1e-4, rtol=1e-4)
    assert len(mlp._grow.signatures) == 1


def test_it_reads_the_weights_as_they_are_now_and_notices_nan():
    model, root = random_model(ODD, 3, 2)
    compiled = model.compiled(0.9)
    before = search.puct(root, compiled).value
    model.reward.bias.data[-1] += 5
    assert (search.puct(root, compiled).value > before + 1).all()
    model.dynamics.inward.bias.data[0] = torch.nan
    with pytest.raises(dr.InputError, match="not finite"):
        search.puct(root, compiled)


def test_a_roots_result_does_not_depend_on_threads_or_neighbours():
    model, root = random_model(ODD, 5, 130)
    threads, found = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        found.append(search.puct(root, model.compiled(0.9)).q)
    torch.set_num_threads(threads)
    assert (found[0] == found[1]).all()
    alone = search.puct(dr.nested.take(root, slice(77, 78)), model.compiled(0.9))
    assert (alone.q[0] == found[0][77]).all()


def test_layers_that_do_not_fit_the_roots_are_refused():
    (model, _), (_, root) = random_model(ODD, 3, 2), random_model(ODD, 4, 2)
    with pytest.raises(dr.InputError, match="action layer"):
        search.puct(root, model.compiled(0.9))


@pytest.mark.parametrize(
    "values",
    [
        {"model.codes": 3},
        {"model.codes": 3, "search.chance_baseline": False},
        {"model.value_prefix": True, "unroll": 3},
    ],
)
def test_chance_and_the_value_prefix_are_compiled_as_in_the_agents_general_path(values):
    config = MUZERO.configure({"search.simulations": 40, **values})
    spaces = {"observation_space": describe(gym.spaces.Box(-1, 1, (3,)))}
    spec = {**spaces, "action_space": describe(gym.spaces.Discrete(2)), "players": 1}
    torch.manual_seed(0)
    planner, states = (
        Planner(config, spec),
        torch.tensor(np.random.default_rng(0).normal(size=(5, 3))).float(),
    )
    for parameter in planner.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    fast = planner.plan(states, None, None)
    planner.searched.compilable = False
    general = planner.plan(states, None, None)
    assert (fast.policy == general.policy).all()
    np.testing.assert_allclose(fast.value, general.value, rtol=1e-3, atol=1e-3)


def digest():
    """Every bit that some searches find, in models whose sizes do and do not fill SIMD lanes."""
    found = []
    for config in (ModelConfig(), ODD, ModelConfig(latent=128, bins=601, value_prefix=True)):
        model, root = random_model(config, 4, 5)
        found.append(search.gumbel(root, model.compiled(0.99), simulations=10).q)
    return np.array(found).tobytes().hex()


@pytest.mark.slow
def test_the_process_that_compiles_finds_the_same_bits_as_one_that_loads_its_cache(tmp_path):
    command = sys.executable, "-c", "import test_mlp; print(test_mlp.digest())"
    settings = {"cwd": Path(__file__).parent, "env": os.environ | {"NUMBA_CACHE_DIR": tmp_path}}
    compiling = subprocess.check_output(command, **settings)
    assert list(tmp_path.rglob("mlp._grow*.nbc"))
    assert subprocess.check_output(command, **settings) == compiling

"""Policy folders with random weights, for tests of what happens after training."""

from pathlib import Path

import torch

from deadreckon.agents.catalogue import find_recipe
from deadreckon.envs.spaces import describe
from deadreckon.policy.saved import save_policy
from deadreckon.run.config import plain_config


def fresh_policy(folder, agent, observations, actions, **settings):
    """Save one, and return the module that was saved."""
    recipe = find_recipe(agent)
    config = recipe.configure(settings, smoke=True)
    spec = {"observation_space": describe(observations), "action_space": describe(actions)}
    spec["players"] = 1
    torch.manual_seed(0)
    module = recipe.policy(config, spec)
    save_policy(Path(folder), module, {"agent": agent, **plain_config(config)}, spec)
    return module

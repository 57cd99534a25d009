"""Training an online agent in the test's own process, with the agent itself at hand."""

import contextlib

import torch

from deadreckon.runtime.seeds import seed_all

_QUICK = {"envs": 8, "warmup": 80, "hidden": (32,), "batch_size": 64, "lr": 1e-2}


def learn(recipe, env, updates, **settings):
    """The agent, its last metrics and its validation score after `updates`, one for each stride."""
    if isinstance(env, str) and "-" not in env:
        env = f"support.tiny_envs:{env}-v0"
    config = recipe.configure({**_QUICK, "env": env, "updates_per_step": 1 / 8, **settings})
    seed_all(config.seed)
    with contextlib.closing(recipe.build(config, torch.device("cpu"))) as trainer:
        for step in range(8, config.warmup + 8 * updates + 1, 8):
            metrics = trainer.advance(step)
        return trainer.agent, metrics, trainer.validate()["score"]

"""Trainers of the imitation agents, and a simulated arm whose demonstrations they learn from."""

import numpy as np
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

FIVE = "bc", "diffusion-policy", "act", "lifelong", "video-action"


def trainer(agent, smoke=True, **values):
    recipe = find_recipe(agent)
    values = {"demonstrations": None, **values} if "data" in values else values
    return recipe.build(recipe.configure(values, smoke=smoke), torch.device("cpu"))


def reaching(count=12, length=12, seed=0, camera=None, **more):
    """Two joints that follow their targets toward a goal, which is part of the state."""
    rng, episodes = np.random.default_rng(seed), []
    for _ in range(count):
        start, goal = rng.uniform(-1, 1, (2, 2))
        path = np.float32(goal + (start - goal) * 0.8 ** np.arange(length + 1)[:, None])
        episode = {"joints": path[:-1], "goal": np.float32([goal] * length), "action": path[1:]}
        if camera:
            episode[camera] = rng.integers(256, size=(length, 16, 16, 3), dtype=np.uint8)
        episodes.append(episode | more)
    return episodes


def saved(path, episodes, **options):
    dr.demos.write(path, episodes, **options)
    return str(path)


def train(agent, folder="run", **values):
    """A smoke run on all of its data."""
    values = {"demonstrations": None, "video": False, "eval_every": 0, **values}
    if agent == "video-action":
        values = {"model.image_size": 16, "model.patch": 8, **values}
    return dr.train_agent(agent, folder=folder, smoke=True, **values)

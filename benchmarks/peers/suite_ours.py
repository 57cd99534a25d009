"""A default run of ours on a task of the suite, which validates only as `Watch` does."""

import tempfile

import numpy as np
import torch
from watch import Watch

import deadreckon as dr
from deadreckon.envs.step import TimeStep
from deadreckon.train.online import OnlineTrainer

watch, advance = Watch(), OnlineTrainer.advance


def watched(trainer, step):
    def act(seen):
        timestep = TimeStep(torch.from_numpy(seen), torch.ones(len(seen), dtype=torch.bool))
        with torch.no_grad():
            return trainer.policy.act(timestep, None, np.random.default_rng(0))[0]

    values = advance(trainer, step)
    watch(act, step, step >= trainer.total)
    return values


OnlineTrainer.advance, task = watched, watch.task
settings = {"env": task["env"], "seed": task["seed"], "eval_every": 0, "video": False}
dr.train_agent(task["agent"], folder=tempfile.mkdtemp(dir="."), test_episodes=1, **settings)

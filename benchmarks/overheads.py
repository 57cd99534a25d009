"""What `Envs` adds to an environment's step, beside SyncVectorEnv, and what `policy.act` takes."""

import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from harness import header, interleaved, row

import deadreckon as dr

STEPS, CALLS = 8_192, 2_000


def repeated(function, arguments):
    for argument in arguments:
        function(argument)


torch.set_num_threads(1)
header("Environment", "Copies", "Steps a CPU-second", "SyncVectorEnv's", "Cost, as a ratio")
for name in "CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4":
    for count in 1, 8, 256:
        theirs, ours = gym.make_vec(name, count, "sync"), dr.Envs(name, count)
        theirs.reset(seed=0)
        theirs.action_space.seed(0)
        actions = [theirs.action_space.sample() for _ in range(STEPS // count)]
        sides = {"ours": ours, "theirs": theirs}
        seconds = interleaved({k: partial(repeated, v.step, actions) for k, v in sides.items()}, 7)
        rates = [round(STEPS / taken) for taken in seconds.values()]
        row(name, count, *rates, seconds["ours"] / seconds["theirs"])

header("Agent", "Microseconds for one `act`, with two layers of 64")
for agent in "ppo", "dqn", "sac":
    with tempfile.TemporaryDirectory() as folder:
        policy = dr.train_agent(
            agent, folder=folder, smoke=True, hidden=(64, 64), video=False
        ).policy
    observations = np.random.default_rng(0).normal(size=(CALLS, *policy.observation_space.shape))
    work = partial(repeated, policy.act, list(observations.astype(np.float32)))
    row(agent, 1e6 * interleaved({agent: work}, 7)[agent] / CALLS)

"""Random play in `Envs`, to compare one set of environments with another."""

import copy

import numpy as np

import deadreckon as dr
from deadreckon.run import codec


def roll(envs, steps, seed=0):
    """The transitions of `steps` random actions, which `seed` decides."""
    space = copy.deepcopy(envs.action_space)
    space.seed(seed)
    return [envs.step([space.sample() for _ in range(len(envs))]) for _ in range(steps)]


def same(first, second):
    return all(dr.nested.leaves(dr.nested.apply(np.array_equal, first, second)))


def saved(part):
    """A state as it comes back from a checkpoint."""
    return copy.deepcopy(codec.decode(codec.encode(part.state_dict(), "part")))

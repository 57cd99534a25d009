"""Small problems that no package supplies."""

import collections
import functools
import math

import gymnasium as gym
import numpy as np

import deadreckon as dr


class Bits(gym.Env):
    """Flip one bit at a time until all are as the goal has them (Andrychowicz et al., 2017)."""

    def __init__(self, count=30):
        bits, self._max_episode_steps = gym.spaces.MultiBinary(count), count
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict(dict.fromkeys(names, bits))
        self.action_space = gym.spaces.Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(
            2, size=(2, self.action_space.n), dtype="i1"
        )
        self._left = self._max_episode_steps
        return self._seen(), {}

    def step(self, action):
        self._bits[action] ^= 1
        self._left -= 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        return self._seen(), reward, reward == 0, not self._left, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def _seen(self):
        bits = self._bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self._goal}


class EightPuzzle(dr.games.Game):
    """A state is the tiles, with 0 for the gap, and the moves so far. The result is minus those."""

    actions, outcomes, limit = 4, math.factorial(9) // 2, 80
    goal = tuple(range(9))

    def start(self):
        return None, 0

    def player(self, state):
        return dr.games.CHANCE if state[0] is None else 0

    def legal(self, state):
        return range(self.outcomes) if state[0] is None else _SLIDES[state[0].index(0)]

    def step(self, state, action):
        tiles, moves = state
        return (solvable()[action], 0) if tiles is None else (_slid(tiles, action), moves + 1)

    def result(self, state):
        return -state[1] if state[0] == self.goal or state[1] == self.limit else None

    def observe(self, state):
        return _ONE_HOT[list(state[0] or self.goal)].ravel()


_ONE_HOT, _OFFSETS = np.eye(9, dtype=np.float32), (-3, 3, -1, 1)
_SLIDES = [np.flatnonzero([g > 2, g < 6, g % 3 > 0, g % 3 < 2]).tolist() for g in range(9)]


def _slid(tiles, action):
    gap, after = tiles.index(0), [*tiles]
    after[gap], after[gap + _OFFSETS[action]] = tiles[gap + _OFFSETS[action]], 0
    return tuple(after)


@functools.cache
def fewest_moves():
    """For each solvable position, by breadth-first search. The agent never sees these."""
    found, frontier = {EightPuzzle.goal: 0}, collections.deque([EightPuzzle.goal])
    while frontier:
        tiles = frontier.popleft()
        for action in _SLIDES[tiles.index(0)]:
            if (after := _slid(tiles, action)) not in found:
                found[after] = found[tiles] + 1
                frontier.append(after)
    return found


@functools.cache
def solvable():
    return sorted(fewest_moves())


def memory_s9():
    """The cue is seen only from the start, through a view of 3x3 cells."""
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-MemoryS9-v0", agent_view_size=3))

"""One small task as a batched simulator, in each of the conventions that simulators have.

Row i counts its steps, and its episodes last 3 + i % 4 of them. Even rows are then terminated, and
odd ones truncated. An observation is (row, steps so far, a random number), and a step pays the
action, which is 0 or 1, times the `level`.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import deadreckon as dr


class Counting:
    """It declares nothing. As in EnvPool, a row spends the step after its end on the reset."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (3,))
    single_action_space = spaces.Discrete(2)
    made = 0

    def __init__(self, num_envs=8):
        Counting.made += 1
        self.num_envs, self.level, self.closed = num_envs, 1.0, False
        self.rows = np.arange(num_envs)
        self.lengths, self.t = 3 + self.rows % 4, np.zeros(num_envs, int)

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t[(options or {}).get("reset_mask", np.s_[:])] = 0
        return self.observe(), {}

    def step(self, action):
        resetting = self.t == self.lengths
        observation, reward, terminated, truncated = self.advance(action)
        self.t[resetting] = observation[resetting, 1] = reward[resetting] = 0
        return observation, reward, terminated, truncated, {"cost": reward / 2}

    def raise_level(self):
        self.level += 1

    def close(self):
        self.closed = True

    def observe(self):
        return np.stack([self.rows, self.t, self.rng.random(self.num_envs)], 1).astype(np.float32)

    def advance(self, action):
        self.t += 1
        ended, even = self.t == self.lengths, self.rows % 2 == 0
        return self.observe(), self.level * np.asarray(action), ended & even, ended & ~even


class Disabled(Counting):
    """It is reset by a mask."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012

    def step(self, action):
        assert (self.t < self.lengths).all()
        return *self.advance(action), {}


class SameStep(Counting):
    """Gymnasium's form: an object array of final observations, with flags."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def step(self, action):
        final, reward, terminated, truncated = self.advance(action)
        ended, observation = terminated | truncated, final.copy()
        self.t[ended] = observation[ended, 1] = 0
        return observation, reward, terminated, truncated, self.info(final, ended)

    def info(self, final, ended):
        kept = np.full(self.num_envs, None)
        for row in np.flatnonzero(ended):
            kept[row] = final[row]
        return {"final_obs": kept, "_final_obs": ended} if ended.any() else {}


class Tensors(SameStep):
    """ManiSkill's form: tensors, which it reuses, and the final observations of all rows."""

    metadata = {}  # noqa: RUF012

    def reset(self, **options):
        self.buffer = torch.from_numpy(super().reset(**options)[0])
        return self.buffer, {}

    def step(self, action):
        observation, *rest, info = super().step(action.numpy().copy())
        action.zero_()
        return self.buffer.copy_(torch.from_numpy(observation)), *map(torch.tensor, rest), info

    def info(self, final, ended):
        return {"final_observation": torch.tensor(final), "_final_observation": torch.tensor(ended)}


class NoFinal(Tensors):
    """Isaac Lab's form: the final observation is lost."""

    def info(self, final, ended):
        return {"log": {"Episode_Reward/alive": torch.tensor(1.0)}}


class Saving(Tensors):
    def state_dict(self):
        return {"t": self.t.copy(), "rng": self.rng.bit_generator.state, "level": self.level}

    def load_state_dict(self, state):
        self.t, self.level = state["t"].copy(), state["level"]
        self.rng.bit_generator.state = state["rng"]


class GlobalStream(Tensors):
    """It ignores its seed, and draws from torch's global stream."""

    def observe(self):
        return np.stack([self.rows, self.t, torch.rand(self.num_envs)], 1).astype(np.float32)


class SeededWhenMade(Counting):
    """As in EnvPool, `reset` ignores its seed."""

    def __init__(self, num_envs=8):
        super().__init__(num_envs)
        self.rng = np.random.default_rng(42)

    def reset(self, *, seed=None):
        return super().reset()

    def observe(self):
        self.noise = self.rng.random(self.num_envs)
        return np.stack([self.rows, self.t, self.noise], 1).astype(np.float32)

    def advance(self, action):
        observation, reward, *flags = super().advance(action)
        return observation, reward + self.noise, *flags


class Ageing(Tensors, torch.nn.Module):
    """A torch module, whose rewards follow a count of all the steps that it has ever taken."""

    def __init__(self, num_envs=8):
        torch.nn.Module.__init__(self)
        super().__init__(num_envs)
        self.age = 0

    def advance(self, action):
        self.age += 1
        return super().advance(action * (1 + self.age / 10))


class Alone(Tensors):
    """There can be only one at a time."""

    open = None

    def __init__(self, num_envs=8):
        if Alone.open and not Alone.open.closed:
            raise RuntimeError("A simulation context already exists.")
        super().__init__(num_envs)
        Alone.open = self


class Wrapped(gym.vector.VectorWrapper):
    """Gymnasium's own CartPoles, under a wrapper that has a state."""

    def __init__(self, num_envs=8):
        super().__init__(gym.make_vec("CartPole-v1", num_envs, "vector_entry_point"))
        self.steps = 0

    def step(self, actions):
        observation, reward, *rest = super().step(actions)
        self.steps += 1
        return observation, reward * (1 + self.steps % 3), *rest


class OnAGpu(Tensors):
    def reset(self, **options):
        return dr.nested.to_device(super().reset(**options), "cuda")

    def step(self, action):
        assert action.is_cuda
        return dr.nested.to_device(super().step(action.cpu()), "cuda")

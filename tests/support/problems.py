"""Small problems of memory, goals, mixed actions, several agents and puzzles, with known answers.

Runs in tests/formats replay some of them, so those must not change.
"""

import gymnasium as gym
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

import deadreckon as dr


class Encoder(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.LazyLinear(8)

    def forward(self, observation):
        leaves = dr.nested.leaves(observation)
        return self.layer(torch.cat([x.reshape(x.shape[0], -1).float() for x in leaves], 1))


class Cue(gym.Env):
    """The first observation is 1 or 2, and the last is 3. Naming the first one there earns 1."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def __init__(self, wait=5):
        self.wait = wait

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return 1 + self.cue, {}

    def step(self, action):
        self.steps += 1
        over = self.steps > self.wait
        return 3 * (self.steps == self.wait), float(over and action == self.cue), over, False, {}


class Shop(gym.Env):
    """Pick the item that is wanted, or the next if it is out of stock, and name its price."""

    observation_space = spaces.Dict(wanted=spaces.Discrete(3), price=spaces.Box(2, 4, (1,)))
    action_space = spaces.Dict(
        item=spaces.Discrete(3, start=1),
        terms=spaces.Tuple([spaces.Box(2, 4, (1,)), spaces.MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        wanted, gone, eighths = self.np_random.integers([3, 3, 9])
        self.seen = {"wanted": wanted, "price": np.float32([2.5 + eighths / 8])}
        self.stock = (np.arange(3) != gone).astype(np.int8)
        return self.seen, {"action_mask": {"item": self.stock}}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.stock[action["item"] - 1]
        (price, switches), wanted = action["terms"], self.seen["wanted"]
        right = action["item"] - 1 == (wanted + 1 - self.stock[wanted]) % 3
        reward = int(right) + (switches.tolist() == [1, 0]) - abs(price - self.seen["price"]).item()
        return self.seen, reward, True, False, {}


class Peek(gym.Env):
    """The action is to match the policy's number. Only the critic sees the bonus on top."""

    observation_space = spaces.Dict(policy=spaces.Box(-1, 1, (1,)), critic=spaces.Box(0, 4, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        goal, bonus = self.np_random.integers([[-4], [0]], 5).astype(np.float32)
        self.seen = {"policy": goal / 8, "critic": bonus}
        return self.seen, {}

    def step(self, action):
        reward = self.seen["critic"] - abs(action - self.seen["policy"])
        return self.seen, reward.item(), True, False, {}


class Bits(gym.Env):
    """Flip one bit at a time, until all are as the goal has them. Its reward takes no batch."""

    def __init__(self, count=4):
        names, self.count = ("observation", "achieved_goal", "desired_goal"), count
        self.observation_space = spaces.Dict(dict.fromkeys(names, spaces.MultiBinary(count)))
        self.action_space = spaces.Discrete(count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.steps = self.np_random.integers(2, size=(2, self.count)), 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, not reward, self.steps == self.count, {"success": not reward}

    def compute_reward(self, achieved, desired, info):
        return 0.0 if np.array_equal(achieved, desired) else -1.0

    def observe(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}


class Reach(gym.Env):
    """Move to a goal and stay there, as in Gymnasium-Robotics."""

    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), spaces.Box(-9, 9, (3,)))
    )
    action_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.steps = self.np_random.integers(-8, 9, (2, 3)) / 8, 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.steps = self.place + action / 4, self.steps + 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, self.steps == 20, {"is_success": not reward}

    def compute_reward(self, achieved, desired, info):
        return (abs(achieved - desired).max(-1) < 0.1) - 1.0

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}


class Herd(pettingzoo.ParallelEnv):
    """Each agent earns 1 for repeating what it sees, and a dog earns less the further it is off.

    Sheep 0 leaves after two steps, sheep 2 joins after one, and time is up after four.
    """

    metadata, render_mode = {"name": "herd"}, None
    possible_agents = ("sheep_0", "dog", "sheep_1", "sheep_2")
    pay = 1.0

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,)) if agent == "dog" else spaces.Discrete(3, start=1)

    action_space = observation_space

    def set_pay(self, pay):
        self.pay = pay

    def reset(self, seed=None, options=None):
        self.rng, self.steps = np.random.default_rng(seed), 0
        self.agents = [*self.possible_agents[:3]]
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert {*actions} == {*self.agents}
        rewards = {
            a: self.pay * (1 - min(1, abs(actions[a] - self.seen[a]).item())) for a in actions
        }
        self.steps += 1
        self.agents += ["sheep_2"] * (self.steps == 1)
        seen, truncated = self.observe(), dict.fromkeys(self.agents, self.steps == 4)
        terminated = {agent: agent == "sheep_0" and self.steps == 2 for agent in self.agents}
        self.agents = [a for a in self.agents if not (terminated[a] or truncated[a])]
        return seen, rewards, terminated, truncated, {agent: {"cost": 2} for agent in seen}

    def observe(self):
        drawn = zip(self.agents, self.rng.integers(1, 4, len(self.agents)), strict=True)
        self.seen = {agent: np.float32([n / 4]) if agent == "dog" else n for agent, n in drawn}
        return self.seen


class Coin(pettingzoo.AECEnv):
    """One hides a coin, and the other guesses where. A coin that is found in hand 1 pays double.

    So both should take hand 0 two times in three.
    """

    metadata, render_mode = {"name": "coin"}, None
    possible_agents = ("hider", "guesser")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.hand = [*self.possible_agents], "hider", None
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.possible_agents.index(agent)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        elif self.hand is None:
            self.hand, self.agent_selection = action, "guesser"
        else:
            won = (1 + action) * (action == self.hand)
            self.rewards = {"hider": -won, "guesser": won}
            self.terminations, self.agent_selection = dict.fromkeys(self.agents, True), "hider"


class Combination(dr.games.Game):
    """Turn a dial of 12 to 0, up or down, from where chance leaves it. Each move costs 100.

    A state is the dial and the moves so far, which the observation leaves out.
    """

    actions, outcomes = 2, 12

    def start(self):
        return None, 0

    def player(self, state):
        return dr.games.CHANCE if state[0] is None else 0

    def legal(self, state):
        return range(12 if state[0] is None else 2)

    def step(self, state, action):
        dial, moves = state
        return (action, 0) if dial is None else ((dial + 2 * action - 1) % 12, moves + 1)

    def result(self, state):
        return -100 * state[1] if state[0] == 0 or state[1] == 20 else None

    def observe(self, state):
        return [dial == state[0] for dial in range(12)]

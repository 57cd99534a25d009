"""One rule for every library: the CPU time until its greedy policy reaches a score.

The time includes start-up and compilation, and leaves out these evaluations. They come whenever
it has grown by a seventh. Each prints a line of JSON, and the last ends the process.
"""

import json
import os
import sys
import time

import gymnasium as gym
import numpy as np

EPISODES, CONFIRMING, GROWTH = 5, 20, 8 / 7


class Watch:
    """The command line has the task as JSON: its env, agent, score, seed and limit in seconds."""

    def __init__(self):
        self.task = json.loads(sys.argv[1])
        self._left_out, self._due, self._played = 0.0, 0.0, 0

    def __call__(self, act, steps, is_last=False):
        """Call it often. `act` takes a batch of observations, and gives the actions."""
        if (seconds := time.process_time() - self._left_out) < self._due and not is_last:
            return
        goal, score = self.task["score"], self._play(act, EPISODES)
        if score >= goal:  # The first of many tries to pass is apt to be a lucky one.
            score = self._play(act, CONFIRMING)
        print("point", json.dumps([seconds, int(steps), score]), flush=True)
        if score >= goal or seconds >= self.task["limit"]:
            os._exit(0)
        self._left_out = time.process_time() - seconds
        self._due = min(GROWTH * seconds, self.task["limit"])

    def _play(self, act, episodes):
        envs = [gym.make(self.task["env"]) for _ in range(episodes)]
        first, self._played = 10**6 + self._played, self._played + episodes
        seen = np.float32([env.reset(seed=first + i)[0] for i, env in enumerate(envs)])
        total, playing = 0.0, dict(enumerate(envs))
        while playing:
            actions = np.asarray(act(seen))
            for row, env in [*playing.items()]:
                seen[row], reward, terminated, truncated, _ = env.step(actions[row])
                total += float(reward)
                if terminated or truncated:
                    playing.pop(row).close()
        return total / episodes

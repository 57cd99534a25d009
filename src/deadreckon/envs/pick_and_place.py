"""A manipulation task that needs no simulator."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

_SIDE, _VIDEO_SIDE = 32, 160
_SPEED = 0.16  # The table runs from -1 to 1.
_REACH = 0.14  # How near the hand must be to hold the block, and the block to be on the goal.
_TABLE, _GOAL, _BLOCK = (235, 230, 220), (60, 180, 90), (220, 60, 50)
_OPEN, _CLOSED = (70, 150, 250), (20, 30, 110)


class PickAndPlace(gym.Env):
    """Carry the red block to the green goal, and let go. That pays 1 and ends the episode.

    An action is the hand's velocity in x and y, and its grip, which closes above 0. The "hand"
    is its place and whether it is closed. Only the "image" shows the block and the goal.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (3,))
        image = spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
        self.observation_space = spaces.Dict({"hand": spaces.Box(-1, 1, (3,)), "image": image})

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nested, Record]:
        super().reset(seed=seed)
        while True:
            self._hand, self._block, self._goal = self.np_random.uniform(-0.75, 0.75, (3, 2))
            if np.linalg.norm(self._block - self._goal) > 4 * _REACH:
                break
        self._closed = False
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Nested, float, bool, bool, Record]:
        *velocity, grip = np.clip(action, -1, 1)
        self._closed = bool(grip > 0)
        moved = np.clip(self._hand + _SPEED * np.array(velocity), -0.9, 0.9)
        if self._closed and _near(self._hand, self._block):
            self._block = self._block + moved - self._hand
        self._hand = moved
        success = not self._closed and _near(self._block, self._goal)
        return self._observation(), float(success), success, False, {"success": success}

    def expert_action(self) -> np.ndarray:
        """Its hand shakes, as a person's does, so the present does not settle the future."""
        holding = _near(self._hand, self._block)
        way = (self._goal - self._block if holding else self._block - self._hand) / _SPEED
        velocity = 0.7 * way / max(1.0, float(np.linalg.norm(way)))
        grip = 1 if holding and not _near(self._block, self._goal, 0.6) else -1
        shaken = velocity + self.np_random.normal(0, 0.2, 2)
        return np.array([*shaken, grip], np.float32).clip(-1, 1)

    def render(self) -> Any:
        return self._picture(_VIDEO_SIDE)

    def _observation(self) -> dict[str, np.ndarray]:
        hand = np.array([*self._hand, self._closed], np.float32)
        return {"hand": hand, "image": self._picture(_SIDE)}

    def _picture(self, side: int) -> np.ndarray:
        """Edges are soft, so that a picture shows places more finely than its pixels."""
        axis = (np.arange(side) + 0.5) * 2 / side - 1
        points = np.stack(np.meshgrid(axis, axis))
        goal, block, hand = (
            points - place[:, None, None] for place in (self._goal, self._block, self._hand)
        )
        picture = np.full((side, side, 3), _TABLE, float)
        for outside, colour in (
            (np.hypot(*goal) - 0.22, _GOAL),
            (np.abs(block).max(0) - 0.11, _BLOCK),
            (np.abs(np.hypot(*hand) - 0.17) - 0.045, _CLOSED if self._closed else _OPEN),
        ):
            picture += (0.5 - outside * side / 2).clip(0, 1)[..., None] * (colour - picture)
        return picture.round().astype(np.uint8)


def _near(a: np.ndarray, b: np.ndarray, share: float = 1) -> bool:
    return bool(np.linalg.norm(a - b) < share * _REACH)

"""Push-T (Florence et al., 2021), with the physics and pictures of Diffusion Policy's data."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from deadreckon.errors import require
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
pymunk, shapely, pygame = (require(name, "pusht") for name in ("pymunk", "shapely", "pygame"))

_TABLE, _PICTURE = 512, 96  # Pixels a side.
_CORNERS = (5, 5), (506, 5), (506, 506), (5, 506)
_BAR = (-60, 0), (60, 0), (60, 30), (-60, 30)
_STEM = (-15, 30), (15, 30), (15, 120), (-15, 120)
_GOAL = (256, 256), math.pi / 4
_RADIUS = 15
_TICK, _TICKS = 0.01, 10  # Seconds in a step of the physics, and how many an action lasts.
_STIFFNESS, _DAMPING = 100, 20  # Of the controller that draws the pusher to its target.
_SUCCESS_COVERAGE = 0.95

Points = Sequence[tuple[float, float]]


class PushT(gym.Env):
    """A round pusher must bring a T-shaped block onto its goal. An action is the pusher's target.

    The reward is the share of the goal that the block covers, over 0.95, and 1 is success. The
    state is the pusher's x and y, and the block's x, y and angle. With `pixels`, an observation is
    a picture and the pusher's position, so the block must be seen.
    """

    metadata: ClassVar = {  # type: ignore[misc]
        "render_modes": ["rgb_array"],
        "render_fps": 10,
        "score": "best_reward",
        "recorded_as": {"pixels": ["img", "image"], "agent_pos": ["state[:2]"]},
    }

    def __init__(self, pixels: bool = False, render_mode: str | None = None) -> None:
        self.render_mode, self._pixels = render_mode, pixels
        self._goal = _shape(_outline(*_GOAL))
        self.action_space = spaces.Box(0, _TABLE, (2,))
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,))
        if pixels:
            picture = spaces.Box(0, 255, (_PICTURE, _PICTURE, 3), np.uint8)
            position = spaces.Box(-np.inf, np.inf, (2,))
            self.observation_space = spaces.Dict({"agent_pos": position, "pixels": picture})

    def reset(
        self, *, seed: int | None = None, options: Record | None = None
    ) -> tuple[Nested, Record]:
        """`options["state"]` sets the start, in the terms of an observation."""
        super().reset(seed=seed)
        self._build()
        if options and "state" in options:
            state = [float(number) for number in options["state"]]
            self._block.angle = state[4]
            self._pusher.position, self._block.position = state[:2], state[2:4]
        else:
            draw = self.np_random
            self._pusher.position = [int(draw.integers(50, 450)) for _ in "xy"]
            # As in the benchmark, the block turns about its centre of mass after it is placed.
            self._block.position = [int(draw.integers(100, 400)) for _ in "xy"]
            self._block.angle = draw.uniform(-math.pi, math.pi)
        self._world.step(_TICK)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Nested, float, bool, bool, Record]:
        pusher, target = self._pusher, pymunk.Vec2d(*map(float, action))
        for _ in range(_TICKS):
            pull = _STIFFNESS * (target - pusher.position) - _DAMPING * pusher.velocity
            pusher.velocity += pull * _TICK
            self._world.step(_TICK)
        block = _shape(_outline(self._block.position, self._block.angle))
        coverage = block.intersection(self._goal).area / self._goal.area
        info = {"success": coverage > _SUCCESS_COVERAGE, "coverage": coverage}
        reward = min(1.0, coverage / _SUCCESS_COVERAGE)
        return self._observation(), reward, info["success"], False, info

    def render(self) -> Any:
        return self._draw()[..., :3].copy()

    def _draw(self) -> np.ndarray:
        """With a fourth, unused channel, as pygame draws and torch resizes that layout fastest."""
        canvas = np.full((_TABLE, _TABLE, 4), 255, np.uint8)
        surface = pygame.image.frombuffer(canvas, (_TABLE, _TABLE), "RGBX")
        for part in _outline(*_GOAL):
            pygame.draw.polygon(surface, "lightgreen", _rounded(part))
        _draw_edges(surface, "lightgray", _CORNERS)
        (centre,) = _rounded([self._pusher.position])
        pygame.draw.circle(surface, "royalblue", centre, _RADIUS)
        pygame.draw.circle(surface, (78, 126, 255), centre, _RADIUS - 4)
        for part in _outline(self._block.position, self._block.angle):
            pygame.draw.polygon(surface, (143, 163, 184), _rounded(part))
            _draw_edges(surface, "lightslategray", _rounded(part))
        return canvas

    def _build(self) -> None:
        """A new world for each episode, since an old one remembers its contacts."""
        self._world = world = pymunk.Space()
        world.damping = 0  # The block stops as soon as nothing pushes it.
        for ends in itertools.pairwise([*_CORNERS, _CORNERS[0]]):
            world.add(pymunk.Segment(world.static_body, *ends, radius=2))
        self._pusher = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        world.add(self._pusher, pymunk.Circle(self._pusher, _RADIUS))
        # The benchmark counts the bar's moment twice, and the stem's not at all.
        self._block = pymunk.Body(1, 2 * pymunk.moment_for_poly(1, _BAR))
        bar, stem = pymunk.Poly(self._block, _BAR), pymunk.Poly(self._block, _STEM)
        self._block.center_of_gravity = (bar.center_of_gravity + stem.center_of_gravity) / 2
        world.add(self._block, bar, stem)

    def _observation(self) -> Nested:
        block = *self._block.position, self._block.angle % math.tau
        state = np.array([*self._pusher.position, *block], np.float32)
        if not self._pixels:
            return state
        # Without antialiasing, as the data's pictures were shrunk.
        full = torch.from_numpy(self._draw()).permute(2, 0, 1)[None]
        small = torch.nn.functional.interpolate(full, _PICTURE, mode="bilinear")
        return {
            "agent_pos": state[:2],
            "pixels": small[0, :3].permute(1, 2, 0).contiguous().numpy(),
        }


def _outline(position: tuple[float, float], angle: float) -> list[Points]:
    """The corners of the block's two rectangles, on the table."""
    return [[pymunk.Vec2d(*at).rotated(angle) + position for at in part] for part in (_BAR, _STEM)]


def _shape(outline: list[Points]) -> Any:
    bar, stem = outline
    return shapely.Polygon([*bar[:3], stem[1], stem[2], stem[3], stem[0], bar[3]])


def _rounded(points: Points) -> Points:
    return [(round(x), round(y)) for x, y in points]


def _draw_edges(surface: Any, colour: str, corners: Points) -> None:
    pygame.draw.lines(surface, colour, True, corners, 5)
    for corner in corners:
        pygame.draw.circle(surface, colour, corner, 2)

"""BabyAI's levels as arrays and an instruction, with the bot that solves them.

Importing this module registers `BabyAI/LEVEL` and `BabyAI/LEVEL-pixels`.
"""

import contextlib
import io
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from deadreckon.errors import require
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record

_BOT = require("minigrid.utils.baby_ai_bot", "robots").BabyAIBot
_VIEW, _ACTIONS = 7, 7
_TILE, _VIDEO_TILE = 8, 16


class BabyAI(gym.Env):
    """One level. Each episode's own instruction is in `info["instruction"]` after a reset.

    An observation is the "grid" ahead, as [7, 7, (object, colour, state)], or with `pixels` an
    "image" of it; and the "last_action", one-hot, without which an agent turns to and fro.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

    def __init__(self, level: str, pixels: bool = False, render_mode: str | None = None) -> None:
        self.render_mode, self._pixels = render_mode, pixels
        self._level: Any = gym.make(level, disable_env_checker=True).unwrapped
        side = _VIEW * (_TILE if pixels else 1)
        view = {"image" if pixels else "grid": spaces.Box(0, 255, (side, side, 3), np.uint8)}
        self.observation_space = spaces.Dict({**view, "last_action": spaces.Box(0, 1, (_ACTIONS,))})
        self.action_space = spaces.Discrete(_ACTIONS)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nested, Record]:
        super().reset(seed=seed)
        with contextlib.redirect_stdout(io.StringIO()):  # It reports each layout that it rejects.
            raw, _ = self._level.reset(seed=seed)
        self._bot: Any = None
        self._last_action: int | None = None
        return self._observation(raw), {"instruction": raw["mission"]}

    def step(self, action: int) -> tuple[Nested, float, bool, bool, Record]:
        self._last_action = int(action)
        raw, reward, terminated, truncated, _ = self._level.step(self._last_action)
        return self._observation(raw), reward, terminated, truncated, {"success": reward > 0}

    def expert_action(self) -> int:
        """The bot keeps a plan, so ask it once at every step of the episode."""
        if self._bot is None:
            self._bot = _BOT(self._level)
            if self._last_action is None and self._level.carrying:
                del self._bot.stack[-2:]  # Its plan begins by fetching what it already holds.
        return int(self._bot.replan(self._last_action))

    def render(self) -> Any:
        return self._level.get_frame(tile_size=_VIDEO_TILE)

    def _observation(self, raw: Record) -> dict[str, np.ndarray]:
        last = (np.arange(_ACTIONS) == self._last_action).astype(np.float32)
        if self._pixels:
            image = self._level.get_frame(tile_size=_TILE, agent_pov=True)
            return {"image": image, "last_action": last}
        return {"grid": raw["image"], "last_action": last}


for _spec in [spec for spec in gym.registry.values() if spec.name.startswith("BabyAI-")]:
    _name, _entry = _spec.name.replace("BabyAI-", "BabyAI/"), f"{__name__}:BabyAI"
    gym.register(_name, _entry, kwargs={"level": _spec.id})
    gym.register(f"{_name}-pixels", _entry, kwargs={"level": _spec.id, "pixels": True})

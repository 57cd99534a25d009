"""Atari: ALE/GAME with the usual preprocessing, and Atari100k/GAME with EfficientZero's.

In the benchmark of Kaiser et al. (2020), an episode here is a whole game with its raw rewards, so
every return that is logged is a real score, and a resume can play it again. Life-loss endings and
reward clipping are only in what is learned.
"""

from types import ModuleType
from typing import TYPE_CHECKING, Any, SupportsFloat

import gymnasium as gym

from deadreckon.envs.atari_scores import NAMESPACE, SCALES
from deadreckon.errors import InputError, require

if TYPE_CHECKING:
    from deadreckon.envs.step import Step

LONGEST_GAME, LONGEST_TRAINING_GAME = 27_000, 3_000  # In steps, of four frames each.
LIFE_LOST = "atari100k/life_lost"
"""The entry of each step's info that says whether it cost a life."""

_SIDE = 96


def make_ale_game(name: str, /, **options: Any) -> gym.Env:
    _load_ale()
    if options.get("obs_type") == "ram":  # There are no frames to preprocess.
        return gym.make(name, **options)
    console = gym.make(name, **{"frameskip": 1, **options})
    return _preprocessed(console, grayscale_obs=options.get("obs_type") != "rgb")


def make_100k_game(game: str, **options: object) -> gym.Env:
    """`options` go to the Arcade Learning Environment."""
    ale = _load_ale()
    if options.get("obs_type", "rgb") != "rgb":
        raise InputError(
            f"The benchmark observes frames in colour. For obs_type, use ALE/{game}-v5."
        )
    rom = gym.spec(f"ALE/{game}-v5").kwargs["game"]
    console = ale.AtariEnv(rom, **{"frameskip": 1, "repeat_action_probability": 0.0, **options})
    return _Lives(_preprocessed(console, screen_size=_SIDE, grayscale_obs=False))


def for_learning(step: "Step") -> "Step":
    """In these games, rewards become their signs and a lost life ends the episode. In tensors."""
    if not step.info or LIFE_LOST not in step.info[0]:
        return step
    lost = step.terminated.new_tensor([info.get(LIFE_LOST, False) for info in step.info])
    return step._replace(reward=step.reward.sign(), terminated=step.terminated | lost)


def _load_ale() -> ModuleType:
    ale, _ = require("ale_py", "atari"), require("cv2", "atari")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # Or each copy prints a banner.
    return ale


def _preprocessed(console: gym.Env, **options: Any) -> gym.Env:
    """The wrapper skips the frames itself, since it has to see the last two of them."""
    env = gym.wrappers.AtariPreprocessing(console, **options)
    env.metadata = {**console.metadata, "render_fps": 60 // env.frame_skip}
    return env


class _Lives(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return observation, info

    def step(self, action: int) -> tuple[object, SupportsFloat, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        lost, self._lives = info["lives"] < self._lives, info["lives"]
        return observation, reward, terminated, truncated, {**info, LIFE_LOST: lost}


for _id in SCALES:
    _game = {"game": _id.removeprefix(f"{NAMESPACE}/")}
    gym.register(_id, f"{__name__}:make_100k_game", max_episode_steps=LONGEST_GAME, kwargs=_game)

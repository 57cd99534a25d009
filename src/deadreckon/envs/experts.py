"""Recording whole episodes from a scripted expert, or from any other way of acting."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import gymnasium as gym
import numpy as np

from deadreckon.envs.episodes import Episodes
from deadreckon.errors import InputError
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested

_PATIENCE = 100  # Failures in a row, after which more tries are pointless.


def named_fields(observation: Nested, name: str = "") -> dict[str, np.ndarray]:
    """An observation under the names that demonstrations use: "state", or keys joined by dots."""
    if not isinstance(observation, Mapping | tuple):
        return {name or "state": observation}
    items = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
    prefix = f"{name}." if name else ""
    return {k: v for key, item in items for k, v in named_fields(item, f"{prefix}{key}").items()}


def expert_of(env: gym.Env, name: str) -> Callable[[Episodes], Nested]:
    """The expert of an environment that has an `expert_action()` method."""
    if not env.has_wrapper_attr("expert_action"):
        raise InputError(
            f"{name} has no scripted expert. MetaWorld/TASK, BabyAI/LEVEL and robosuite/Lift have "
            "one, and so has an environment of your own with an expert_action() method."
        )
    return lambda _: env.get_wrapper_attr("expert_action")()


def record(
    env: gym.Env,
    act: Callable[[Episodes], Nested],
    episodes: int,
    *,
    seed: int,
    limit: int = 10_000,
    failures: bool = False,
) -> Iterator[dict[str, Nested]]:
    """Yield episodes as `demos.write` takes them, from starts that no evaluation uses.

    Unless `failures` is set, one that reports its success and has none is played anew.
    """
    player, kept, in_a_row = Episodes(env, "train", (seed,)), 0, 0
    if taken := named_fields(player.observation).keys() & {"action", "reward", "instruction"}:
        raise InputError(f"An observation cannot be recorded as {min(taken)!r}. Rename that key.")
    for attempt in itertools.count():
        if kept == episodes:
            return
        if attempt:
            player.begin()
        episode = _play(player, act, limit)
        in_a_row = in_a_row + 1 if player.success is False and not failures else 0
        if in_a_row == _PATIENCE:
            raise InputError(
                f"{_PATIENCE} episodes in a row failed. To record them anyway, add --failures."
            )
        if not in_a_row:
            kept += 1
            yield episode


def _play(player: Episodes, act: Callable[[Episodes], Nested], limit: int) -> dict[str, Nested]:
    steps: list[dict[str, Nested]] = []
    texts, terminated, truncated = [], False, False
    while len(steps) < limit and not (terminated or truncated):
        texts.append(player.instruction)
        seen, action = named_fields(player.observation), act(player)
        if player.legal is not None and "action_mask" not in seen:
            seen = {"legal": player.legal, **seen}
        reward, terminated, truncated = player.step(action)
        if isinstance(action, Mapping | tuple):
            action = np.hstack([*map(np.ravel, nested.leaves(action))])
        steps.append({**seen, "action": np.asarray(action), "reward": np.float32(reward)})
    return {
        "instruction": texts if len(set(texts)) > 1 else texts[0],
        "final": named_fields(player.observation),
        "terminated": bool(terminated),
        "truncated": not terminated,
        **({} if player.success is None else {"success": player.success}),
        **nested.stack(steps),
    }

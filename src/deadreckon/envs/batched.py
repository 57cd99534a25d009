"""A batched simulator, stepped as it is, in any of the three ways of resetting a row.

Few simulators can save their state, or seed one row's episode. So all rows are reset together from
a derived seed every few episodes, the actions since are kept, and a resume plays them again.
EnvPool takes its seed only when it is made, so there the actions are kept from the very start.
"""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from deadreckon.envs.episodes import Call, Split, episode_seed, with_calls
from deadreckon.envs.faults import at_fault
from deadreckon.envs.global_draws import GlobalDraws
from deadreckon.envs.infos import Infos
from deadreckon.envs.instances import Instance
from deadreckon.envs.simulator import Simulator
from deadreckon.envs.step import EpisodeProgress, Step, TimeStep
from deadreckon.envs.wrapper_state import LastingState, saves_itself
from deadreckon.errors import InexactResumeWarning, InputError, RunError
from deadreckon.run.codec import Sealed
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

T = TypeVar("T")

# All rows are reset once there have been this many steps, and each has finished this many episodes.
_LEAST_STEPS, _LEAST_EPISODES = 1_000, 4
_LARGEST_LOG = 2**30  # Bytes of actions, at which all rows are reset in any case.
_FINAL = "final_obs", "final_observation"
_CANNOT_RETURN = (
    "The simulator has only one instance, and does not repeat its episodes. So each validation "
    "restarts all rows, and waits until each has finished two episodes."
)
_log = logging.getLogger("deadreckon")


class Batched:
    """In evaluation, each row plays one episode. After that, its steps are not `valid`."""

    timestep: TimeStep
    _actions: "_ActionLog"
    _episodes: np.ndarray  # How many each row has finished since all were reset.
    _resetting: np.ndarray  # The rows that will spend the next step on their reset.
    _previous: Nested  # The last transitions, for those rows to repeat.

    def __init__(self, instance: Instance, split: Split, keys: tuple[int, ...]) -> None:
        self._instance, self._simulator = instance, (simulator := Simulator(instance.env))
        self.observation_space = simulator.observation_space
        self.action_space, self.count = simulator.action_space, simulator.count
        self.rows = [*range(self.count)]
        self._split, self._keys, self._draws = split, keys, GlobalDraws()
        self._saves_itself = saves_itself(instance.env)
        self._keeps_actions = split == "train" and not self._saves_itself
        self._calls_made = self._seed = self._steps = 0
        self._returns_after_lending = True
        self._lasting = instance.lasting or self._examine(instance)
        self._lasting.load_state_dict(self._lasting.initial)
        self._ignores_seeds = instance.ignores_seeds
        # If it ignores seeds, a number of extra resets makes each seed and split start elsewhere.
        for _ in range(episode_seed(split, *keys) % 32 * self._ignores_seeds):
            self._isolated(simulator.reset)
        self._reset(0)

    @property
    def can_spare(self) -> bool:
        """If lending it would restart all rows, that waits until each has finished episodes."""
        is_free = self._saves_itself or (self._returns_after_lending and not self._call_times)
        has_played = self._episodes.min() >= 2 or self._steps >= 10 * _LEAST_STEPS
        return is_free or has_played or not self._instance.only

    @contextlib.contextmanager
    def lent(self, calls: Sequence[Call]) -> Iterator[None]:
        """Let someone else use the simulator, and then return to this moment if that can be done.

        A call cannot be taken back, so the episodes since one cannot be played again.
        """
        state, lasting = copy.deepcopy((self.state_dict(), self._lasting.state_dict()))
        try:
            yield
        finally:
            tries = self._saves_itself or (self._returns_after_lending and not state["call_times"])
            if not (tries and self._returns_to(state, calls)):
                if tries:
                    _log.warning(_CANNOT_RETURN)
                    self._returns_after_lending = False
                self._lasting.load_state_dict(lasting)
                self._reset(state["number"] + 1)

    def begin(self, episodes: range) -> None:
        self._reset(episodes.start // self.count)

    def step(self, action: Nested) -> Step:
        simulator, before, resetting = self._simulator, self.timestep, self._resetting
        action = self._as_action(action)
        if self._keeps_actions:
            self._actions.append(action)
        self._steps += 1
        seen, reward, terminated, truncated, info = self._isolated(simulator.step, action)
        ended = terminated | truncated
        mode = self._mode(info, ended, reward)
        final, own_info, first = seen, info, resetting
        legal = final_legal = simulator.masks(seen, info, ended & (mode != AutoresetMode.SAME_STEP))
        if mode == AutoresetMode.NEXT_STEP:
            self._resetting = ended = ended & ~resetting
        elif (first := ended).any() and mode == AutoresetMode.SAME_STEP:
            own_info = info.before_reset(ended)
            final, final_legal = self._final(seen, legal, info, own_info, ended)
        elif ended.any():
            reset = partial(simulator.reset, options={"reset_mask": simulator.native(ended)})
            fresh, info = self._isolated(reset, stream=1)
            seen = nested.where(ended, fresh, seen)
            legal = _where(ended, simulator.masks(seen, info, ~ended), legal)

        counted = ~resetting if self._split == "train" else self._episodes == 0
        results = self._count(reward, ended & counted, own_info, counted)
        self.timestep = self._timestep(seen, first, legal)
        outcome = simulator.native((reward.astype(np.float32), terminated, truncated))
        transition = before.observation, action, outcome[0], final, *outcome[1:]
        if self._previous is not None:
            transition = nested.where(resetting, self._previous, transition)
        valid = None if counted.all() else counted
        rest = before.first, before.legal, *simulator.native((final_legal, valid))
        step = Step(*transition, *rest)._replace(info=own_info, **results)
        self._previous = step.for_replay if self._resetting.any() else None
        if self._keeps_actions and self._is_reset_due():
            self._reset(self._number + 1)
            step = step._replace(truncated=step.truncated | ~step.terminated)
        return step

    def progress(self) -> list[EpisodeProgress]:
        success = np.where(self._said, self._success, None)  # type: ignore[call-overload]
        return [*map(EpisodeProgress, self._scores.tolist(), self._lengths.tolist(), success)]

    def call(self, call: Call) -> object:
        work = partial(self._simulator.call, call)
        found = self._draws.isolate(work, (*self._keys, self._calls_made), watch=True)
        self._calls_made += 1
        self._call_times.append(self._steps)
        return found

    def inspect(self, function: Callable[[gym.Env], T]) -> T:
        return function(self._simulator.env)

    def frame(self) -> object:
        return self._simulator.frame()

    def state_dict(self) -> StateDict:
        state = {
            "number": self._number,
            "steps": self._steps,
            "global_draws": self._draws.used,
            "returns_after_lending": self._returns_after_lending,
            "call_times": [*self._call_times],
            "timestep": self.timestep[:3],
            "counts": {name: getattr(self, f"_{name}") for name in _COUNTS},
        }
        if not self._saves_itself:
            return state | {"actions": self._actions.chunks(), "lasting": self._before_reset}
        own = self._simulator.call(Call("state_dict", (), {}))
        lasting = self._lasting.state_dict()
        return state | {"own": own, "lasting": lasting, "previous": self._previous}

    def restore(self, state: StateDict, calls: Sequence[Call]) -> int:
        """Returns how many rows could not return to where they were, and restarted."""
        if "counts" in state and (count := len(state["counts"]["scores"])) != self.count:
            raise InputError(f"There were {count} environments, not {self.count}.")
        self._draws.used = state.get("global_draws", [])
        self._returns_after_lending = state.get("returns_after_lending", True)
        if self._returns_to(state, calls):
            return 0
        if not all(state.get("actions", ())):
            why = "the simulator's actions cannot be played again, since their file was damaged"
            warnings.warn(InexactResumeWarning(why), stacklevel=2)
        self._catch_up(calls)
        self._reset(state.get("number", 0) + 1)
        return self.count

    def close(self) -> None:
        """The simulator is its maker's to close."""

    def _examine(self, instance: Instance) -> LastingState:
        """Find out whether it ignores seeds: new instances start alike, and two resets do not."""
        reset = partial(self._simulator.reset, seed=0)
        with warnings.catch_warnings(action="ignore"):  # EnvPool says that it ignores them.
            first = nested.to_numpy(self._isolated(reset)[0])
            instance.lasting = LastingState(instance.env)
            again = nested.to_numpy(self._isolated(reset)[0])
        start, instance.start = first if instance.start is None else instance.start, first
        instance.ignores_seeds = _are_close(first, start) and not _are_close(first, again)
        return instance.lasting

    def _returns_to(self, state: StateDict, calls: Sequence[Call]) -> bool:
        with contextlib.suppress(RunError):  # A row that has gone another way may refuse actions.
            if self._saves_itself and "own" in state:
                self._load(state, calls)
                return True
            return "actions" in state and self._repeats(state, calls)
        return False

    def _reset(self, number: int) -> None:
        """Start every row anew."""
        self._number, self._steps, self._previous = number, 0, None
        self._actions = _ActionLog(self.action_space)
        self._call_times: list[int] = []
        self._before_reset = {} if self._saves_itself else self._lasting.state_dict()
        self._seed = episode_seed(self._split, *self._keys, number)
        seed = {} if self._ignores_seeds else {"seed": self._seed}
        seen, info = self._isolated(partial(self._simulator.reset, **seed))
        self._scores = np.zeros(self.count)
        self._lengths, self._episodes = np.zeros((2, self.count), np.int64)
        self._success, self._said, self._resetting = np.zeros((3, self.count), bool)
        legal = self._simulator.masks(seen, info, self._resetting)
        self.timestep = self._timestep(seen, ~self._resetting, legal)

    def _timestep(self, seen: Nested, first: np.ndarray, legal: np.ndarray | None) -> TimeStep:
        return TimeStep(seen, *self._simulator.native((first, legal)))

    def _isolated(self, function: Callable[..., T], *arguments: object, stream: int = 0) -> T:
        call, watch = partial(function, *arguments), self._steps < 4 or self._steps % 64 == 0
        if not (watch or self._draws.used):
            return call()
        return self._draws.isolate(call, (self._seed, self._steps, stream), watch)

    def _as_action(self, action: Nested) -> Nested:
        """A copy, with the space's type."""
        action, dtype = self._simulator.native(action), self.action_space.dtype
        return action if dtype is None else nested.as_type(action, dtype)

    def _mode(self, info: Infos, ended: np.ndarray, reward: np.ndarray) -> AutoresetMode:
        """The declared one, or else what simulators of this kind do."""
        simulator = self._simulator
        if simulator.declared_mode:
            return simulator.declared_mode
        if simulator.device is not None or (ended.any() and any(map(info.column, _FINAL))):
            return AutoresetMode.SAME_STEP
        if (odd := self._resetting & (ended | (reward != 0))).any():
            raise at_fault(
                f"Row {odd.argmax()} went on right after its episode's end, where Gymnasium spends "
                "a step on the reset. Declare how it resets, in metadata['autoreset_mode']."
            )
        return AutoresetMode.NEXT_STEP

    def _final(
        self, seen: Nested, legal: Nested, info: Infos, own_info: Infos, ended: np.ndarray
    ) -> tuple[Nested, Nested]:
        """The observations and masks from before the reset of the `ended` rows."""
        simulator, before = self._simulator, self.timestep
        if not (kept := next(filter(None, map(info.column, _FINAL)), None)):
            # It is lost. The last one that is known stands in, for the value after a truncation.
            last_legal = nested.to_numpy(before.legal)
            return nested.where(ended, before.observation, seen), _where(ended, last_legal, legal)
        final = simulator.observations(kept.values, "final observation", ended)
        final = nested.where(ended, final, seen)
        if legal is None:
            return final, None
        # What is not in the final info or observation is of the next episode.
        has_own = own_info is not info and own_info.column("action_mask")
        in_observation = isinstance(final, dict) and "action_mask" in final
        if has_own or in_observation:
            own = simulator.masks(final, own_info if has_own else Infos({}, self.count), ended)
            return final, _where(ended, own, legal)
        return final, _where(ended, None, legal)

    def _count(
        self, reward: np.ndarray, ended: np.ndarray, info: Infos, counted: np.ndarray
    ) -> dict[str, Any]:
        """Add a step to the episodes of the `counted` rows. Returns the results of those ended."""
        self._scores = self._scores + reward * counted
        self._lengths, self._episodes = self._lengths + counted, self._episodes + ended
        success, said = self._simulator.successes(info)
        self._success = np.where(said & counted, success, self._success)
        self._said = self._said | (said & counted)
        rows = np.flatnonzero(ended)
        results = {
            "finished": rows.tolist(),
            "returns": self._scores[rows].tolist(),
            "lengths": self._lengths[rows].tolist(),
            "successes": self._success[rows][self._said[rows]].tolist(),
        }
        if self._split == "train":
            self._scores[rows] = self._lengths[rows] = self._said[rows] = 0
        return results

    def _is_reset_due(self) -> bool:
        has_played = self._steps >= _LEAST_STEPS and self._episodes.min() >= _LEAST_EPISODES
        return self._actions.size > _LARGEST_LOG or (has_played and not self._ignores_seeds)

    def _catch_up(self, calls: Sequence[Call]) -> None:
        for call in calls[self._calls_made :]:
            self.call(call)
        self._calls_made = len(calls)

    def _load(self, state: StateDict, calls: Sequence[Call]) -> None:
        simulator = self._simulator
        self._catch_up(calls)
        self._reset(state["number"])
        own = state["own"]
        # A checkpoint's tensors come back on the CPU.
        if simulator.device and simulator.device.type != "cpu":
            own = nested.apply(lambda leaf: _to_device(leaf, simulator.device), own)
        self._lasting.load_state_dict(state["lasting"])
        simulator.call(Call("load_state_dict", (own,), {}))
        self._steps, self._call_times = state["steps"], [*state["call_times"]]
        self.timestep = TimeStep(*simulator.native(state["timestep"]))
        self._previous = simulator.native(state["previous"])
        for name in _COUNTS:
            setattr(self, f"_{name}", state["counts"][name].copy())

    def _repeats(self, state: StateDict, calls: Sequence[Call]) -> bool:
        times = state["call_times"]
        self._catch_up(calls[: len(calls) - len(times)])
        if not self._ignores_seeds:
            self._lasting.load_state_dict(state["lasting"])
            self._reset(state["number"])
        elif self._steps or state["number"]:
            return False
        actions = self._actions.read(state["actions"])
        for event in with_calls(actions, calls[len(calls) - len(times) :], times):
            self.call(event) if isinstance(event, Call) else self.step(event)
        now = self._number, self._steps, self.timestep.observation, self._scores
        saved = state["number"], state["steps"], state["timestep"][0], state["counts"]["scores"]
        return all(nested.leaves(nested.apply(np.array_equal, *nested.to_numpy((now, saved)))))


_COUNTS = "scores", "lengths", "episodes", "success", "said", "resetting"


class _ActionLog:
    """The actions since the last reset of all rows. A checkpoint writes only those that are new."""

    def __init__(self, space: gym.Space) -> None:
        self._like, self._sealed, self._new = space.sample(), list[Sealed](), list[Nested]()
        self._small, self.size = None, 0
        if isinstance(space, gym.spaces.Discrete):
            self._small = np.min_scalar_type(-abs(int(space.start)) - int(space.n))

    def append(self, action: Nested) -> None:
        action = nested.to_numpy(action)
        self._new.append(action if self._small is None else action.astype(self._small))
        self.size += sum(leaf.nbytes for leaf in nested.leaves(self._new[-1]))

    def chunks(self) -> list[Sealed]:
        if self._new:
            leaves = nested.leaves(nested.stack(self._new))
            self._sealed.append(Sealed({str(number): leaf for number, leaf in enumerate(leaves)}))
            self._new = []
        return [*self._sealed]

    def read(self, chunks: Sequence[Sealed]) -> Iterator[Nested]:
        for chunk in chunks:
            for leaves in zip(*(chunk[str(number)] for number in range(len(chunk))), strict=True):
                yield nested.like(self._like, leaves)


def _are_close(a: Nested, b: Nested) -> bool:
    return all(nested.leaves(nested.apply(partial(np.allclose, atol=1e-4), a, b)))


def _to_device(leaf: object, device: torch.device | None) -> object:
    is_generator_state = (
        isinstance(leaf, torch.Tensor) and leaf.dtype == torch.uint8 and leaf.ndim == 1
    )
    return leaf.to(device) if isinstance(leaf, torch.Tensor) and not is_generator_state else leaf


def _where(rows: np.ndarray, these: np.ndarray | None, rest: np.ndarray | None) -> Nested:
    """Masks, of which None allows everything."""
    if these is None and rest is None:
        return None
    return np.where(rows[:, None], True if these is None else these, True if rest is None else rest)

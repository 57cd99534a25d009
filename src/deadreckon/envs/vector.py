"""`Envs`: N environments stepped as one, which join a checkpoint like any model."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any, Self, TypeVar

import gymnasium as gym
import numpy as np

from deadreckon.envs.batched import Batched
from deadreckon.envs.copies import Copies
from deadreckon.envs.episodes import Call, Split
from deadreckon.envs.instances import borrowed
from deadreckon.envs.making import EnvSource, maker_of
from deadreckon.envs.step import EpisodeProgress, Step, TimeStep
from deadreckon.errors import InexactResumeWarning, InputError
from deadreckon.run import codec
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.nested import Nested
from deadreckon.types import StateDict

T = TypeVar("T")


class Envs:
    """N rows of an environment, which resume in the middle of their episodes.

    The rows are copies of an ordinary environment, or those of a batched simulator. Results are
    NumPy arrays, or tensors on its device if the simulator gives those. A simulator may spend a
    step on resetting a row, which then repeats its last transition and is false in `step.valid`.

    Args:
        env: A Gymnasium id, `module:id`, a vector environment, or a function that makes an
            environment of either kind.
        count: How many rows. The default is 1, or as many as a vector environment has.
        workers: Processes to spread copies over. The results are the same as with none, except
            that `info` lacks what cannot be pickled.
        split: Validation and test episodes have seeds that training never sees. Each row plays one
            of them at a time, from `begin`.
        render: Make copies that can draw a `frame`.
    """

    def __init__(
        self,
        env: EnvSource,
        count: int | None = None,
        *,
        seed: int = 0,
        workers: int = 0,
        split: Split = "train",
        render: bool = False,
    ) -> None:
        if count is not None and count < 1:
            raise InputError(f"There must be at least one environment, not {count}.")
        maker, self._rank = maker_of(env), ranks.rank()
        maker.num_envs = maker.num_envs or count
        keys = (seed, self._rank) if split == "train" else (seed,)
        self._calls: list[Call] = []
        self._rows: Copies | Batched
        with contextlib.ExitStack() as closing:
            size, holder = (count, self._aside) if split == "train" else (None, None)
            instance = None if workers else closing.enter_context(borrowed(maker, size, holder))
            if instance is None:
                count = count or getattr(maker.source, "num_envs", 1)
                self._rows = Copies(maker, count, split, keys, workers, render)
            else:
                self._rows = Batched(instance, split, keys)
            closing.callback(self._rows.close)
            self._closing: contextlib.ExitStack | None = closing.pop_all()
        self.is_batched = instance is not None
        self.observation_space: gym.Space = self._rows.observation_space
        self.action_space: gym.Space = self._rows.action_space

    def __len__(self) -> int:
        return self._rows.count

    @property
    def timestep(self) -> TimeStep:
        """What to act on next."""
        return self._rows.timestep

    @property
    def observation(self) -> Nested:
        """The observations to act on next, [N, ...]."""
        return self._rows.timestep.observation

    def step(self, action: Nested) -> Step:
        """Take one action in each row: an array or tensor [N, ...]."""
        rows = self._open()
        action, count = np.array(action) if type(action) is list else action, len(rows.rows)
        for leaf in [action] if type(action) is np.ndarray else nested.leaves(action):
            if getattr(leaf, "shape", ())[:1] != (count,):
                raise InputError(f"There must be one action for each of {count} environments.")
        return rows.step(action)

    def call(self, name: str, *arguments: object, **keywords: object) -> Any:
        """Call a method of each environment, or read an attribute. A resume makes the call again.

        Returns a list with each copy's result, or what a batched simulator itself returns.
        """
        codec.encode((arguments, keywords), f"the arguments of {name}")  # A save must not fail.
        call = copy.deepcopy(Call(name, arguments, keywords))
        found = self._open().call(copy.deepcopy(call))
        self._calls.append(call)
        return found

    def begin(self, episodes: range) -> None:
        """Start the evaluation episodes of these numbers, one in each row."""
        self._open().begin(episodes)

    @property
    def rows(self) -> list[int]:
        """Those in `timestep`. In evaluation, a copy leaves once its episode is over."""
        return self._rows.rows

    @property
    def can_spare(self) -> bool:
        """False while an evaluation would have to borrow the simulator, and cut episodes short."""
        return not isinstance(self._rows, Batched) or self._rows.can_spare

    def progress(self) -> list[EpisodeProgress]:
        """Where each row's episode stands."""
        return self._open().progress()

    def inspect(self, function: Callable[[gym.Env], T]) -> T:
        """`function(env)` for the first copy, in its own process, or for the simulator."""
        return self._open().inspect(function)

    def frame(self) -> object:
        """A picture of the first row."""
        return self._open().frame()

    def state_dict(self) -> StateDict:
        calls = [*map(tuple, self._calls)]
        return {"rank": self._rank, "calls": calls, **self._open().state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        calls = [Call(*call) for call in state.get("calls", ())]
        if state["rank"] != self._rank:
            # The job has grown, and this rank has no past of its own to return to.
            for name, arguments, keywords in calls[len(self._calls) :]:
                self.call(name, *arguments, **keywords)
            return
        self._calls = calls
        if lost := self._open().restore(state, copy.deepcopy(calls)):
            message = (
                f"{lost} of {len(self)} environments did not repeat their episodes, and restarted"
            )
            warnings.warn(InexactResumeWarning(message), stacklevel=2)

    def close(self) -> None:
        closing, self._closing = self._closing, None
        if closing:
            closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Copies | Batched:
        if self._closing is None:
            raise InputError("These environments are closed.")
        return self._rows

    def _aside(self) -> contextlib.AbstractContextManager[None]:
        assert isinstance(self._rows, Batched)
        return self._rows.lent(copy.deepcopy(self._calls))

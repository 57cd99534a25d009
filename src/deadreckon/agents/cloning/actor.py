"""A saved policy on a robot: batches, the data's own names, and replanning in the background."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.agents.cloning.policy import ChunkPolicy
from deadreckon.arrays import host
from deadreckon.envs.batch import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation.execution import Background
from deadreckon.imitation.keys import Keys, check_one_size
from deadreckon.policy.actor import Actor
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class ChunkActor(Actor):
    """`act` follows a chunk of actions for a few steps, and then predicts another."""

    module: ChunkPolicy

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        names = saved.spec["names"]
        self._keys = Keys(saved.module.inputs, names, saved.spec["renames"])
        self._background: Background | None = None
        self.action_names: list[str] | None = names.get("action")
        """The name of each number of an action, if the data gave them."""
        self.instructions = list(saved.module.instructions.numbers)
        """The instructions of its demonstrations."""
        super().__init__(saved, seed)

    def reset(self, ended: ArrayLike | None = None) -> None:
        """Forget the episode so far. In a batch, `ended` has a flag for each one to forget."""
        if ended is None or self._memory is None:
            self._memory, self._begun = None, np.zeros(0, bool)
        elif (flags := host(ended)).shape != self._begun.shape or flags.dtype != bool:
            raise InputError(f"reset takes a boolean for each of the {len(self._begun)} episodes.")
        else:
            self._begun = self._begun & ~flags

    def act(
        self,
        observation: Nested,
        *,
        legal: ArrayLike | None = None,
        instruction: str | Sequence[str] | None = None,
    ) -> Nested:
        """The action for one observation, or the actions [B, ...] for a batch of episodes.

        A batch has one more axis in front, or is a list of dicts. `legal` then has that axis too,
        and `instruction` may be a list.
        """
        inputs, is_batch = self._inputs(observation)
        count = len(next(iter(inputs.values())))
        if self._memory is None:
            self._begun = np.zeros(count, bool)
        elif count != len(self._begun):
            raise InputError(
                f"The batch had {len(self._begun)} episodes, and now {count}. Call reset."
            )
        else:
            for name, recent in self._memory[0].items():
                check_one_size(name, recent.shape[2:], inputs[name].shape[1:])
        if legal is None and self.module.chunks.is_discrete:
            legal = self._legal_in(observation)
        if legal is not None:
            legal = np.stack([*map(self._mask, host(legal) if is_batch else [legal])])
        timestep = TimeStep(inputs, ~self._begun, legal, self._texts(instruction, count))
        actions, self._memory = self.module.act(timestep, self._memory, self._rng, self._background)
        self._begun = np.ones(count, bool)
        return actions if is_batch else self._for_env(actions[0])

    def predict_actions(self, observation: Nested, *, instruction: str | None = None) -> np.ndarray:
        """A whole chunk [chunk, ...]. It leaves the episode alone.

        `observation` is one, or a batch of the most recent, oldest first.
        """
        policy, (inputs, _) = self.module, self._inputs(observation)
        count = len(next(iter(inputs.values())))
        recent = nested.take(inputs, np.arange(count - policy.config.history, count).clip(0)[None])
        vectors = policy.instruction_vectors(policy.or_default(self._texts(instruction, 1), 1))
        chunk = policy.predict(policy.as_trained(recent), vectors, self._rng)
        return policy.chunks.as_actions(chunk[0])

    def named(self, action: ArrayLike) -> dict[str, float]:
        """One action by the names of the robot's joints, as LeRobot's robots take it."""
        if self.action_names is None:
            raise InputError("The demonstrations did not name the numbers of their actions.")
        if (values := host(action)).shape != (count := len(self.action_names),):
            raise InputError(f"named takes one action of {count} numbers, not {values.shape}.")
        return dict(zip(self.action_names, values.tolist(), strict=True))

    @contextlib.contextmanager
    def replanning_in_background(self) -> Iterator[None]:
        """Within this, another thread predicts the next chunk while `act` goes on with the last.

        `act` waits only at a new episode or instruction, and if a chunk runs out before the next.
        """
        execution = self.module.execution
        if execution.execute == execution.shape[0]:
            raise InputError("Replanning in the background needs execute to be below chunk.")
        with ThreadPoolExecutor(1, "replanning") as worker:
            self._background = Background(execution, worker)
            try:
                yield
            finally:
                self._background = None

    def _inputs(self, observation: Nested) -> tuple[dict[str, np.ndarray], bool]:
        inputs, is_batch = self._keys.batch_of(observation)
        for row in range(len(next(iter(inputs.values())))):
            self.module.ranges.check(nested.take(inputs, row))
        return inputs, is_batch

    def _legal_in(self, observation: Nested) -> ArrayLike | None:
        if isinstance(observation, Mapping):
            return observation.get("action_mask")
        masks = [*map(self._legal_in, observation)] if isinstance(observation, list) else []
        if all(mask is None for mask in masks):
            return None
        anything = np.ones(self.module.chunks.shape[1], bool)
        return np.stack([anything if mask is None else self._mask(mask) for mask in masks])

    def _texts(self, instruction: str | Sequence[str] | None, count: int) -> list[str] | None:
        if instruction is None:
            return None
        texts: list = (
            [*instruction] if isinstance(instruction, list | tuple) else [instruction] * count
        )
        if len(texts) != count:
            raise InputError(f"There are {len(texts)} instructions for {count} episodes.")
        for text in texts if self.module.needs_instruction else ():
            if text is None:
                raise InputError("This policy needs an instruction for every episode of a batch.")
            self.module.instructions.check(text)
        return texts

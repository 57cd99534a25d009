"""A saved policy on a robot: batches, the data's own names, and replanning in the background."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.agents.cloning.policy import ChunkPolicy
from deadreckon.arrays import host
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation.execution import Background
from deadreckon.imitation.keys import Keys, check_one_size
from deadreckon.policy.loaded import LoadedPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class ChunkActor(LoadedPolicy):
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

    def _act(self, timestep: TimeStep) -> tuple[Nested, Nested]:
        if self._carry is not None:
            for name, recent in self._carry[0].items():
                check_one_size(name, recent.shape[2:], timestep.observation[name].shape[1:])
        self._check_instructions(timestep.instruction)
        return self.module.act(timestep, self._carry, self._rng, background=self._background)

    def predict_actions(self, observation: Nested, *, instruction: str | None = None) -> np.ndarray:
        """A whole chunk [chunk, ...]. It leaves the episode alone.

        `observation` is one, or a batch of the most recent, oldest first.
        """
        policy, (inputs, count, _) = self.module, self._inputs(observation)
        texts = None if instruction is None else [instruction]
        self._check_instructions(texts)
        recent = nested.take(inputs, np.arange(count - policy.config.history, count).clip(0)[None])
        vectors = policy.instruction_vectors(policy.or_default(texts, 1))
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

    def _inputs(self, observation: Nested) -> tuple[dict[str, np.ndarray], int, bool]:
        inputs, is_batch = self._keys.batch_of(observation)
        for row in range(count := len(next(iter(inputs.values())))):
            self.module.ranges.check(nested.take(inputs, row))
        return inputs, count, is_batch

    def _legal_in(self, observation: Nested) -> ArrayLike | None:
        if not isinstance(observation, list):
            return super()._legal_in(observation)
        masks = [*map(super()._legal_in, observation)]
        if all(mask is None for mask in masks):
            return None
        anything = np.ones(self.module.chunks.shape[1], bool)
        return np.stack(
            [anything if mask is None else self._masks(mask, None)[0] for mask in masks]
        )

    def _check_instructions(self, texts: Sequence[str | None] | None) -> None:
        for text in texts if texts and self.module.needs_instruction else ():
            if text is None:
                raise InputError("This policy needs an instruction for every episode of a batch.")
            self.module.instructions.check(text)

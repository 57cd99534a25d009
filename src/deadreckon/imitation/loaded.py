"""A saved imitation policy on a robot: the data's own names, and replanning in the background."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.arrays import host
from deadreckon.data.demos import Field, resize
from deadreckon.data.demos.cameras import picture_shape
from deadreckon.data.demos.channels import View
from deadreckon.envs import spaces
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError, unknown
from deadreckon.imitation import live, world
from deadreckon.imitation.execution import Background
from deadreckon.imitation.keys import Keys, check_one_size
from deadreckon.imitation.network import box_of
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.policy.loaded import LoadedPolicy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


def deploy(saved: SavedPolicy, seed: int = 0) -> "LoadedChunkPolicy":
    predicts_frames = saved.module.network.head.predicts_frames
    return (LoadedWorldModel if predicts_frames else LoadedChunkPolicy)(saved, seed)


class LoadedChunkPolicy(LoadedPolicy):
    """`act` follows a chunk of actions for a few steps, and then predicts another.

    Attributes:
        fps: The steps a second of its demonstrations, at which to call `act`, if they said.
        names: For each input and for "action", the name of each number, if the data gave them.
        input_sizes: The shape of each input as the network and its ONNX model take it.
        instructions: Those of its demonstrations.
        tasks: The names of the tasks that it learned one after another, if it did.
    """

    _module: ChunkPolicy

    def __init__(self, saved: SavedPolicy, seed: int = 0) -> None:
        policy, spec = saved.module, saved.spec
        self._whole: ChunkPolicy = policy
        self._background: Background | None = None
        self.fps: float | None = spec["fps"]
        self.names: dict[str, list[str]] = spec["names"]
        self.input_sizes = {name: field.shape for name, field in policy.sized.items()}
        self.instructions: list[str] = policy.taught or [""]
        self.tasks: list[str] = [task["name"] for task in spec.get("tasks", ())]
        any_aspect = not policy.config.keeps_aspect
        self._keys = Keys(policy.inputs, self.names, spec["renames"], policy.turned, any_aspect)
        super().__init__(saved, seed)

    def reset(self, ended: ArrayLike | None = None, *, task: str | None = None) -> None:
        """Forget the episode so far. In a batch, `ended` has a flag for each one to forget.

        PackNet needs the `task` where the instruction does not tell it.
        """
        if task is not None and task not in self.tasks:
            raise unknown("task", task, self.tasks)
        if task is not None:
            self._module = self._whole.for_task(self.tasks.index(task))
        elif ended is None:
            self._module = self._whole
        super().reset(ended)

    def predict_actions(self, observation: Nested, *, instruction: str | None = None) -> np.ndarray:
        """A whole chunk [chunk, ...]. It leaves the episode alone.

        `observation` is one, or a batch or a list of the most recent, oldest first.
        """
        self._module.require_actions()
        chunk = self._module.predict(*self._present(observation, instruction), self._rng)
        return self._module.chunks.as_actions(chunk[0])

    def named(self, action: ArrayLike) -> dict[str, float]:
        """One action by the names of the robot's joints, as LeRobot's robots take it."""
        if (names := self.names.get("action")) is None:
            raise InputError("The demonstrations did not name the numbers of their actions.")
        if (values := host(action)).shape != (len(names),):
            raise InputError(f"named takes one action of {len(names)} numbers, not {values.shape}.")
        return dict(zip(names, values.tolist(), strict=True))

    @contextlib.contextmanager
    def replanning_in_background(self) -> Iterator[None]:
        """Within this, another thread predicts the next chunk while `act` goes on with the last.

        `act` waits only at a new episode or instruction, and if a chunk runs out before the next.
        """
        execution = self._module.execution
        if execution.execute == execution.shape[0]:
            raise InputError(
                "Replanning in the background needs a chunk of actions (see --head.kind), and "
                "execute to be below chunk."
            )
        with ThreadPoolExecutor(1, "replanning") as worker:
            self._background = Background(execution, worker)
            try:
                yield
            finally:
                self._background = None

    def _act(self, timestep: TimeStep) -> tuple[Nested, Nested]:
        for name, newest in timestep.observation.items() if self._carry else ():
            check_one_size(name, self._carry[0][name].shape[2:], newest.shape[1:])
        self._check_instructions(timestep.instruction)
        policy, background = self._module, self._background
        actions, carry = policy.act(timestep, self._carry, self._rng, background=background)
        policy.require_sound(carry[0])
        return actions, carry

    def _present(
        self, observation: Nested, text: str | None
    ) -> tuple[dict[str, np.ndarray], Sequence[str]]:
        """A batch of one window, and its instruction."""
        if isinstance(observation, list) and not observation:
            raise InputError("The list of recent observations is empty.")
        policy, (inputs, count, _) = self._module, self._inputs(observation)
        self._check_instructions(texts := None if text is None else [text])
        recent = nested.take(inputs, np.arange(count - policy.config.history, count).clip(0)[None])
        policy.require_sound(recent)
        return policy.as_trained(recent), policy.or_default(texts, 1)

    def _inputs(self, observation: Nested) -> tuple[dict[str, np.ndarray], int, bool]:
        (inputs, is_batch), policy = self._keys.batch_of(observation), self._whole
        if self._carry is None and (profiles := policy.spec.get("profiles")):
            # LIBERO's frames come upside down from its own environment, and upright from ours.
            turned = live.looks_upside_down(profiles, inputs)
            if turned is not None and turned != bool(policy.upside_down):
                for each in policy, self._module:
                    each.upside_down = frozenset(profiles if turned else ())
                inputs = self._keys.batch_of(observation)[0]
        policy.ranges.check(inputs)
        return inputs, len(next(iter(inputs.values()))), is_batch

    def _legal_in(self, observation: Nested) -> ArrayLike | None:
        if not isinstance(observation, list):
            return super()._legal_in(observation)
        masks = [*map(super()._legal_in, observation)]
        if all(mask is None for mask in masks):
            return None
        anything = np.ones(self._module.chunks.shape[1], bool)
        return np.stack([anything if m is None else self._masks(m, None)[0] for m in masks])

    def _check_instructions(self, texts: Sequence[str | None] | None) -> None:
        for text in texts if texts and self._module.listens else ():
            if text is None:
                raise InputError("This policy needs an instruction for every episode of a batch.")
            self._module.instructions.check(text)


class LoadedWorldModel(LoadedChunkPolicy):
    """A policy whose head also predicts video. These methods leave the episode alone.

    Frames come as uint8 [height, width, 3] in a dict by camera, and show the moment after a whole
    chunk, the same way up as observations.
    """

    def predict_video(
        self, observation: Nested, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future frames, under the actions that the demonstrators would take."""
        return self._frames(observation, instruction, None)

    def forward_dynamics(
        self, observation: Nested, actions: ArrayLike, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future that `actions` [chunk, ...] lead to."""
        self._module.require_actions()
        shape = self._module.chunks.shape[0], *(self.action_space.shape or ())
        space = box_of(Field(shape, "float32"))
        given = spaces.as_arrays(space, nested.to_numpy(actions), "chunk of actions")
        return self._frames(observation, instruction, given[None])

    def inverse_dynamics(
        self, observation: Nested, future: Nested, *, instruction: str | None = None
    ) -> np.ndarray:
        """The chunk that leads to `future`: frames by camera, or the frame of the only one."""
        policy, future = self._module, nested.to_numpy(future)
        policy.require_actions()
        present, given = self._present(observation, instruction), {}
        future = future if isinstance(future, Mapping) else {next(iter(policy.views)): future}
        for name in policy.views:
            frame, shape = np.asarray(future.get(name)), policy.sized[name].shape
            # A predicted frame may be narrower than anything that is taken for a camera.
            if not (frame.dtype == np.uint8 and frame.shape == shape):
                if not picture_shape(frame.shape):
                    raise InputError(
                        f"The future needs {name!r}, as uint8 [height, width, channels]."
                    )
                frame = resize(View(name).of(live.pictures(frame[None], name)), shape[:2])[0]
            given[name] = policy.turned(name, frame[None])
        chunk = world.inverse_dynamics(policy, *present, self._rng, given)
        return policy.chunks.as_actions(chunk[0])

    def _frames(
        self, observation: Nested, text: str | None, actions: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        policy = self._module
        frames = world.predict_frames(policy, *self._present(observation, text), self._rng, actions)
        return {name: policy.turned(name, each)[0] for name, each in frames.items()}

"""A saved video-action model, and its four uses."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.agents.video_action.policy import Modality, WorldPolicy
from deadreckon.data.demos import Field
from deadreckon.data.demos.cameras import picture_shape
from deadreckon.envs import spaces
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation import live
from deadreckon.imitation.actor import ImitationActor
from deadreckon.imitation.datasets import box_of
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested


class WorldActor(ImitationActor):
    """`act` follows a chunk of actions for a few steps, and then plans again.

    The other methods leave the episode alone. Their `observation` is one, or a list of the most
    recent, oldest first. Frames come as uint8 [height, width, 3] in a dict by camera, and show the
    moment after a whole chunk, the same way up as observations.
    """

    module: WorldPolicy

    def _act(self, timestep: TimeStep) -> tuple[Nested, Nested]:
        self._require_actions()
        return super()._act(timestep)

    def predict_actions(self, observation: Nested, *, instruction: str | None = None) -> np.ndarray:
        """A whole chunk [chunk, ...], as the policy would plan it."""
        self._require_actions()
        return self._sample("actions", observation, None, instruction)

    def predict_video(
        self, observation: Nested, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future frames, under the actions that the demonstrators would take."""
        return self._sample("frame", observation, None, instruction)

    def forward_dynamics(
        self, observation: Nested, actions: ArrayLike, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future that `actions` [chunk, ...] lead to."""
        self._require_actions()
        chunk = box_of(Field((self.module.config.chunk, *self.module.action_shape), "float32"))
        given = spaces.as_arrays(chunk, nested.to_numpy(actions), "chunk of actions")
        return self._sample("frame", observation, given[None], instruction)

    def inverse_dynamics(
        self, observation: Nested, future: Nested, *, instruction: str | None = None
    ) -> np.ndarray:
        """The chunk that leads to `future`: frames by camera, or the frame of the only one."""
        self._require_actions()
        cameras, future = self.module.images, nested.to_numpy(future)
        future = future if isinstance(future, Mapping) else {cameras[0]: future}
        given, sizes = {}, self.module.framing.sizes
        for name in cameras:
            frame = np.asarray(future.get(name))
            # A predicted frame may be narrower than anything that is taken for a camera.
            is_predicted = frame.dtype == np.uint8 and frame.shape == (*sizes[name], 3)
            if not (is_predicted or picture_shape(frame.shape)):
                raise InputError(f"The future needs {name!r}, as uint8 [height, width, channels].")
            frames = frame[None] if is_predicted else live.pictures(frame[None], name)
            given[name] = self.module.framing.fit(name, self.module.turned(name, frames))
        return self._sample("actions", observation, given, instruction)

    def _sample(
        self, wanted: Modality, observation: Nested, given: Nested, text: str | None
    ) -> Nested:
        policy = self.module
        recent = observation if isinstance(observation, list) else [observation]
        policy.instructions.check(text)
        if not recent:
            raise InputError("The list of recent observations is empty.")
        padded = (recent[:1] * policy.config.history + recent)[-policy.config.history :]
        steps = [self._arrays(nested.to_numpy(o)) for o in padded]
        history = nested.take(policy.fit_inputs(nested.stack(steps)), None)
        present = policy.present(history, None if text is None else [text])
        sampled = policy.sample(wanted, present, self._rng, given)
        if wanted == "frame":
            sampled = {name: policy.turned(name, frames) for name, frames in sampled.items()}
        return nested.take(sampled, 0)

    def _require_actions(self) -> None:
        if not self.module.acts:
            raise InputError(
                "This model saw only video, so it knows no actions. Fine-tune it on "
                "demonstrations with --pretrained."
            )

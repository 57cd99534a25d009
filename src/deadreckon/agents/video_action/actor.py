"""A saved video-action model, and its four uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deadreckon.agents.video_action.policy import Modality, Present, WorldPolicy
from deadreckon.data.demos import Field
from deadreckon.envs import spaces
from deadreckon.errors import InputError
from deadreckon.imitation.datasets import box_of
from deadreckon.policy.actor import Actor
from deadreckon.runtime import nested


class WorldActor(Actor):
    """`act` follows a chunk of actions for a few steps, and then plans again.

    The other methods leave the episode alone. Their `observation` is one, or a list of the most
    recent, oldest first. Frames come as uint8 [side, side, 3] in a dict by camera, and show the
    moment after a whole chunk.
    """

    module: WorldPolicy

    def act(self, observation: Any, *, legal: Any = None, instruction: str | None = None) -> Any:
        self._require_actions()
        self.module.instructions.check(instruction)
        return super().act(observation, legal=legal, instruction=instruction)

    def predict_actions(self, observation: Any, *, instruction: str | None = None) -> np.ndarray:
        """A whole chunk [chunk, ...], as the policy would plan it."""
        self._require_actions()
        return self._sample("actions", observation, None, instruction)

    def predict_video(
        self, observation: Any, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future, as the demonstrators would bring it about."""
        return self._sample("frame", observation, None, instruction)

    def forward_dynamics(
        self, observation: Any, actions: Any, *, instruction: str | None = None
    ) -> dict[str, np.ndarray]:
        """The future that `actions` [chunk, ...] lead to."""
        self._require_actions()
        chunk = box_of(Field((self.module.config.chunk, *self.module.actions.shape), "float32"))
        given = spaces.as_arrays(chunk, nested.to_numpy(actions), "chunk of actions")
        return self._sample("frame", observation, given[None], instruction)

    def inverse_dynamics(
        self, observation: Any, future: Any, *, instruction: str | None = None
    ) -> np.ndarray:
        """The chunk that leads to `future`: frames by camera, or the frame of the only one."""
        self._require_actions()
        cameras, future = self.module.cameras, nested.to_numpy(future)
        future = future if isinstance(future, Mapping) else {cameras[0]: future}
        given = {}
        for name in cameras:
            frame = np.asarray(future.get(name))
            if not Field(frame.shape, frame.dtype.name).is_image:
                raise InputError(f"The future needs {name!r}, as uint8 [height, width, channels].")
            given[name] = self.module.fit_frames(frame[None])
        return self._sample("actions", observation, given, instruction)

    def _sample(self, wanted: Modality, observation: Any, given: Any, told: str | None) -> Any:
        policy, recent = (
            self.module,
            observation if isinstance(observation, list) else [observation],
        )
        policy.instructions.check(told)
        if not recent:
            raise InputError("The list of recent observations is empty.")
        padded = (recent[:1] * policy.config.history + recent)[-policy.config.history :]
        steps = [spaces.as_arrays(self.observation_space, nested.to_numpy(o)) for o in padded]
        present = Present(
            seen=nested.take(policy.fit_inputs(nested.stack(steps)), None),
            instruction=policy.told(None if told is None else [told], 1),
            has_state=np.ones(1, bool),
        )
        return nested.take(policy.sample(wanted, present, self._rng, given), 0)

    def _require_actions(self) -> None:
        if not self.module.acts:
            raise InputError(
                "This model saw only video, so it knows no actions. Fine-tune it on "
                "demonstrations with --pretrained."
            )

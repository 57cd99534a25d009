"""The network in the data's own terms: frames and actions in, frames and actions out.

What is diffused is change. A future frame is its difference from the newest one, and an action
that follows the robot's state, such as a joint target, is its difference from that state.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Generic, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from deadreckon import diffusion
from deadreckon.agents.video_action.config import LEVELS, VideoActionConfig
from deadreckon.agents.video_action.framing import Framing
from deadreckon.agents.video_action.latents import Vae
from deadreckon.agents.video_action.network import Context, Network, Sizes
from deadreckon.data.demos import Field
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation.execution import Execution
from deadreckon.imitation.policy import A, ImitationPolicy
from deadreckon.nn.history import recent_observations
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec

Modality = Literal["actions", "frame"]


class Present(NamedTuple, Generic[A]):
    """What the model is conditioned on."""

    observation: dict[str, A]  # [B, history, ...] each. Cameras are uint8 [height, width, 3].
    instruction: A  # [B, width]
    has_state: A  # [B]: False for plain video.


class WorldPolicy(ImitationPolicy):
    follows_state: Tensor

    def __init__(self, config: VideoActionConfig, spec: Spec) -> None:
        taught = [str(text) for text in spec["tasks"]]  # Plain video may have had others.
        super().__init__(config, spec, config.model.language, taught, lambda field: field.is_image)
        self.config = config
        self.framing = Framing(config, {name: self.inputs[name] for name in self.images})
        self.vae = Vae(config.model.vae) if config.model.vae else None
        channels, stride = (self.vae.channels, self.vae.stride) if self.vae else (3, 1)
        if config.model.shape.patch % stride:
            raise InputError(
                f"model.patch must be a multiple of {stride}, the pixels to a latent of that VAE."
            )
        self.acts: bool = spec["acts"]
        """False if it was trained on video alone. Its one action is then a placeholder."""
        shapes = {name: self.inputs[name].shape for name in self.state}
        self.anchor = next((name for name in shapes if shapes[name] == self.action_shape), None)
        """The state that has the shape of an action."""
        self.register_buffer("follows_state", torch.zeros(self.action_shape))
        state, action = sum(map(math.prod, shapes.values())), math.prod(self.action_shape)
        cropped = {name: Field((*size, 3), "uint8") for name, size in self.framing.cropped.items()}
        layout = self.inputs | cropped, self.images, self.framing.canvas
        self.network = Network(
            config, Sizes(*layout, state, self.instructions.width, action, channels, stride)
        )
        self.diffusion = diffusion.Diffusion(diffusion.cosine_schedule(LEVELS))
        self.execution = Execution((config.chunk, action), config.execute, config.ensembling)

    def observe(self, present: Present[Tensor], newest: Tensor, network: Network) -> Context:
        """`present` has its cameras cropped, and `newest` is `encode_newest` of it."""
        known = present.has_state[:, None].float()
        state = [values * known for values in self.normalised_state(present.observation)]
        if network.keypoints:
            seen = network.keypoints(self._pictures(present.observation))
        else:
            assert network.encoder
            seen = network.encoder(present.observation)
        return network.observe(seen, newest, torch.cat([*state, known], dim=1), present.instruction)

    def encode_actions(self, present: Present[Tensor], actions: Tensor) -> Tensor:
        """Actions [B, chunk, ...] as they are diffused."""
        change = self.action_normaliser(actions) - self._held(present)
        return change.reshape(*change.shape[:2], -1)

    def encode_frames(self, frames: Mapping[str, Tensor]) -> Tensor:
        """Each camera's cropped frame [B, height, width, 3] as an image: [B, cameras, ...]."""
        pictures = self._pictures(frames)
        return self.vae.encode(pictures) if self.vae else pictures

    def encode_newest(self, observation: Mapping[str, Tensor]) -> Tensor:
        return self.encode_frames({name: observation[name][:, -1] for name in self.images})

    def sample(
        self, wanted: Modality, inputs: Present[A], rng: Rng, given: Nested = None
    ) -> Nested:
        """Actions, or frames by camera, in NumPy. The other modality is `given`, or else hidden."""
        sampled = self._denoise(wanted, inputs, rng, given)
        return self._bounded(sampled) if wanted == "actions" else sampled

    @torch.inference_mode()
    def _denoise(
        self, wanted: Modality, inputs: Present[A], rng: Rng, given: Nested = None
    ) -> Nested:
        whole, given = nested.to_device((inputs, given), self.device)
        present = whole._replace(observation=self.framing.centred(whole.observation))
        newest = self.encode_newest(present.observation)
        shapes = {"actions": (len(newest), *self.execution.shape), "frame": newest.shape}
        other = "frame" if wanted == "actions" else "actions"
        noise = rng.standard_normal(shapes[wanted], np.float32)
        start: dict[str, Tensor] = {wanted: nested.to_device(noise, self.device)}
        if given is None:  # The network ignores a modality at the highest noise level.
            start[other] = torch.zeros(shapes[other], device=self.device)
        elif other == "frame":
            start[other] = self.encode_frames(self.framing.centred(given)) - newest
        else:
            start[other] = self.encode_actions(present, given)
        context = self.observe(present, newest, self.network)
        change = diffusion.sample(
            self.diffusion,
            lambda noisy, level: self.network(context, noisy, level),
            start,
            steps=self.config.sampling_steps,
            held={other: LEVELS if given is None else 0},
        )[wanted]
        if not change.isfinite().all():
            raise FloatingPointError(f"The model's {wanted} are not finite.")
        if wanted == "actions":
            change = change.view(*change.shape[:2], *self.action_shape)
            return self.action_normaliser.undo(change + self._held(present)).numpy(force=True)
        pictures = self.vae.decode(newest + change) if self.vae else newest + change
        canvases = (pictures.clamp(0, 1).movedim(-3, -1) * 255).round().byte()
        now = {name: whole.observation[name][:, -1] for name in self.images}
        return nested.to_numpy(self.framing.pasted(canvases, now))

    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool = False
    ) -> tuple[np.ndarray, Nested]:
        """The carry is the recent inputs and the plan."""
        earlier, plan = carry or (None, None)
        timestep = nested.to_numpy(timestep)
        fitted = self.fit_inputs(timestep.observation)
        recent = recent_observations(fitted, timestep.first, earlier, self.config.history)

        def predict(rows: np.ndarray) -> np.ndarray:
            present = nested.take(self.present(recent, timestep.instruction), rows)
            return self._denoise("actions", present, of_rows(rng, rows)).reshape(
                -1, *self.execution.shape
            )

        actions, plan = self.execution.step(plan, timestep.first, predict, self.followed(timestep))
        return self._bounded(actions.reshape(-1, *self.action_shape)), (recent, plan)

    def fit_inputs(self, observations: Nested) -> dict[str, np.ndarray]:
        """A batch of an environment's observations, named and sized as training saw them."""
        observation = self.as_recorded(observations)
        return observation | {
            name: self.framing.fit(name, observation[name]) for name in self.images
        }

    def present(self, recent: dict[str, np.ndarray], texts: Sequence[str] | None) -> Present:
        """What live episodes are conditioned on, given their recent observations."""
        count = len(recent[self.images[0]])
        instruction = self.instructions(self.or_default(texts, count)).numpy(force=True)
        return Present(recent, instruction, np.ones(count, bool))

    def _bounded(self, actions: np.ndarray) -> np.ndarray:
        assert isinstance(self.actions, gym.spaces.Box)
        return actions.clip(self.actions.low, self.actions.high).astype(self.actions.dtype)

    def _pictures(self, frames: Mapping[str, Tensor]) -> Tensor:
        canvases = [self.framing.on_canvas(frames[name]) for name in self.images]
        return torch.stack(canvases, dim=1).movedim(-1, -3) / 255

    def _held(self, present: Present[Tensor]) -> Tensor | int:
        if self.anchor is None:
            return 0
        return self.action_normaliser(present.observation[self.anchor][:, -1:]) * self.follows_state

"""The network in the data's own terms: frames and actions in, frames and actions out.

What is diffused is change. A future frame is its difference from the newest one, and an action
that follows the robot's state, such as a joint target, is its difference from that state.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import diffusion
from deadreckon.agents.video_action.config import LEVELS, VideoActionConfig
from deadreckon.agents.video_action.network import Context, Network, Widths
from deadreckon.data import demos
from deadreckon.data.demos.views import coloured
from deadreckon.envs import spaces
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.errors import InputError
from deadreckon.imitation.datasets import matched
from deadreckon.models.instructions import Instructions
from deadreckon.runtime import nested

Modality = Literal["actions", "frame"]


class Present(NamedTuple):
    """What the model is conditioned on."""

    seen: dict[str, Any]  # [B, history, ...] for each input. Cameras are uint8 [side, side, 3].
    instruction: Any  # [B, width]
    has_state: Any  # [B]: False for plain video.


class WorldPolicy(nn.Module):
    follows_state: Tensor

    def __init__(self, config: VideoActionConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        self.config, self.side = config, config.model.shape.image_size
        self.inputs = {
            name: demos.Field(tuple(shape), kind) for name, (shape, kind) in spec["inputs"].items()
        }
        self.cameras = [name for name, field in self.inputs.items() if field.is_image]
        self.state = [name for name in self.inputs if name not in self.cameras]
        self.actions = cast(gym.spaces.Box, spaces.rebuild(spec["action_space"]))
        self.acts: bool = spec["acts"]
        """False if it was trained on video alone. Its one action is then a placeholder."""
        self.tasks = [str(text) for text in spec["tasks"]]
        """The instructions of the demonstrations. Plain video may have had others."""
        self.anchor = next(
            (name for name in self.state if self.inputs[name].shape == self.actions.shape), None
        )
        """The state that has the shape of an action."""

        self.normalisers = nn.ModuleList(demos.Normaliser(self.inputs[n].shape) for n in self.state)
        self.action_normaliser = demos.Normaliser(self.actions.shape)
        self.register_buffer("follows_state", torch.zeros(self.actions.shape))
        self.instructions = Instructions(config.model.language, **spec["instructions"])
        widths = Widths(
            cameras=len(self.cameras),
            state=sum(math.prod(self.inputs[name].shape) for name in self.state),
            language=self.instructions.width,
            action=math.prod(self.actions.shape),
        )
        self.network = Network(config.model.shape, widths, config.history, config.chunk)
        self.diffusion = diffusion.Diffusion(diffusion.cosine_schedule(LEVELS))

    @property
    def device(self) -> torch.device:
        return self.follows_state.device

    def observe(self, present: Present, network: Network) -> Context:
        known = present.has_state[:, None].float()
        state = [
            normaliser(present.seen[name]).flatten(1) * known
            for name, normaliser in zip(self.state, self.normalisers, strict=True)
        ]
        frames = self._pictures(present.seen)
        return network.observe(frames, torch.cat([*state, known], dim=1), present.instruction)

    def encode_actions(self, present: Present, actions: Tensor) -> Tensor:
        """Actions [B, chunk, ...] as they are diffused."""
        change = self.action_normaliser(actions) - self._held(present)
        return change.reshape(*change.shape[:2], -1)

    def encode_frame(self, present: Present, future: Mapping[str, Tensor]) -> Tensor:
        """Each camera's future frame [B, side, side, 3] as it is diffused."""
        return self._pictures(future) - self._pictures(present.seen)[:, :, -1]

    @torch.inference_mode()
    def sample(
        self, wanted: Modality, present: Present, rng: np.random.Generator, given: Any = None
    ) -> Any:
        """Actions, or frames by camera, in NumPy. The other modality is `given`, or else hidden."""
        present, given = nested.to_device((present, given), self.device)
        count, side = len(present.has_state), self.side
        shapes = {
            "actions": (count, self.config.chunk, math.prod(self.actions.shape)),
            "frame": (count, len(self.cameras), 3, side, side),
        }
        other = "frame" if wanted == "actions" else "actions"
        noise = rng.standard_normal(shapes[wanted], np.float32)
        start: dict[str, Tensor] = {wanted: nested.to_device(noise, self.device)}
        if given is None:  # The network is blind to a modality at the top level.
            start[other] = torch.zeros(shapes[other], device=self.device)
        else:
            encode: Any = self.encode_frame if other == "frame" else self.encode_actions
            start[other] = encode(present, given)
        context = self.observe(present, self.network)
        change = diffusion.sample(
            self.diffusion,
            lambda noisy, level: self.network(context, noisy, level),
            start,
            steps=self.config.sampling_steps,
            held={other: LEVELS if given is None else 0},
        )[wanted]
        if not change.isfinite().all():
            raise FloatingPointError(f"The model's {wanted} are not finite.")
        return (self._actions if wanted == "actions" else self._frames)(present, change)

    def act(self, timestep: TimeStep, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        """Receding horizon. Memory is the recent inputs, a chunk, and how much of it is used."""
        config, count = self.config, len(timestep.first)
        blank = np.zeros((count, config.chunk, *self.actions.shape), self.actions.dtype)
        earlier, chunks, used = memory or (None, blank, np.full(count, config.execute))
        fitted = TimeStep(self.fit_inputs(timestep.observation), timestep.first)
        seen = recent_observations(fitted, earlier, config.history)
        due = timestep.first | (used >= config.execute)
        chunks, used = chunks.copy(), np.where(due, 0, used)
        if due.any():
            present = Present(seen, self.told(timestep.instruction, count), np.ones(count, bool))
            chunks[due] = self.sample("actions", nested.take(present, np.flatnonzero(due)), rng)
        return chunks[np.arange(count), used], (seen, chunks, used + 1)

    def fit_inputs(self, observations: Any) -> dict[str, np.ndarray]:
        """A batch of an environment's observations, named and sized as training saw them."""
        seen = matched(observations, self.inputs)
        return seen | {name: self.fit_frames(seen[name]) for name in self.cameras}

    def fit_frames(self, frames: np.ndarray) -> np.ndarray:
        frames, size = coloured(frames), (self.side, self.side)
        return frames if frames.shape[1:3] == size else demos.resize(frames, size)

    def told(self, texts: Any, count: int) -> Tensor:
        """The vectors of `count` instructions. A policy that was taught only one needs none."""
        taught = self.tasks
        if texts is None and len(taught) > 1 and self.instructions.encoder != "none":
            raise InputError(f"This policy needs an instruction, such as {taught[0]!r}.")
        return self.instructions(texts if texts and taught else [*taught, ""][:1] * count)

    def _pictures(self, frames: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([frames[name] for name in self.cameras], dim=1).movedim(-1, -3) / 255

    def _held(self, present: Present) -> Tensor | int:
        if self.anchor is None:
            return 0
        return self.action_normaliser(present.seen[self.anchor][:, -1:]) * self.follows_state

    def _actions(self, present: Present, change: Tensor) -> np.ndarray:
        normal = change.view(*change.shape[:2], *self.actions.shape) + self._held(present)
        actions = self.action_normaliser.undo(normal).numpy(force=True)
        return actions.clip(self.actions.low, self.actions.high).astype(self.actions.dtype)

    def _frames(self, present: Present, change: Tensor) -> dict[str, np.ndarray]:
        pictures = (self._pictures(present.seen)[:, :, -1] + change).clamp(0, 1).movedim(-3, -1)
        frames = (pictures * 255).round().byte().numpy(force=True)
        return dict(zip(self.cameras, frames.swapaxes(0, 1), strict=True))

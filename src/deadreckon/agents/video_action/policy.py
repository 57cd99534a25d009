"""The video head behind an encoder of the present: keypoints, state and the instruction."""

from collections.abc import Mapping, Sequence

import gymnasium as gym
import torch
from torch import Tensor

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.imitation.examples import HAS_STATE
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes
from deadreckon.imitation.heads.video import SUMMARY, VideoHead
from deadreckon.imitation.network import ChunkNetwork, InputsEncoder, Shapes
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.nn.backbones import SharedKeypoints
from deadreckon.nn.cameras import CameraEncoder
from deadreckon.nn.inputs import WORDS, JoinedLinear
from deadreckon.nn.vae import Vae


class WorldPolicy(ChunkPolicy):
    config: VideoActionConfig
    normalised_to = "unit"

    def build_network(self, shapes: Shapes) -> ChunkNetwork:
        name = self.config.model.vae
        self.vae = Vae(name) if name else None
        return WorldNetwork(self.config, shapes, self.vae)


class WorldNetwork(ChunkNetwork):
    head: VideoHead

    def __init__(self, config: VideoActionConfig, shapes: Shapes, vae: Vae | None) -> None:
        super().__init__()
        shape, self._cameras = config.shape, [*shapes.frames]
        self.own = self.cameras = self.keypoints = None
        if config.encoder:
            self.own = InputsEncoder(config.encoder, shapes.inputs, config.history)
            seen = {"(own)": self.own.width}
        elif config.vision.backbone:
            self.cameras = CameraEncoder(config.vision, shapes.frames, config.history)
            seen = self.cameras.widths
        else:
            self.keypoints = SharedKeypoints(3 * config.history, shape.channels, shape.image_size)
            seen = dict.fromkeys(self._cameras, self.keypoints.width)
        state = {name: config.history * size for name, size in shapes.state.items()}
        self.sight = JoinedLinear(seen, shape.width)
        self.state = JoinedLinear(state | {HAS_STATE: 1}, shape.width)
        self.language = JoinedLinear({WORDS: shapes.language}, shape.width, bias=False)
        sizes = FeatureSizes({SUMMARY: shape.width}, frames=shapes.frames)
        chunk = config.chunk_length, gym.spaces.flatdim(shapes.actions)
        self.head = VideoHead(config.head, sizes, chunk, config.model.registers, vae)

    def forward(
        self, observation: Mapping[str, Tensor], state: Sequence[Tensor], instruction: Tensor
    ) -> Conditioning:
        if self.keypoints:
            canvas = self.head.on_canvas([observation[name] for name in self._cameras])
            seen = self.keypoints(canvas)
        elif self.cameras:
            seen = torch.cat(self.cameras(observation)[0], dim=1)
        else:
            assert self.own
            seen = self.own(observation)
        known = observation.get(HAS_STATE, torch.ones_like(instruction[:, :1])).float()
        numbers = torch.cat([*(field.flatten(1) * known for field in state), known], dim=1)
        summary = self.sight(seen) + self.state(numbers) + self.language(instruction)
        return Conditioning(summary[:, None])

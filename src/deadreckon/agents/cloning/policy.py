"""The network in the data's own terms: recent observations in, a chunk of actions out."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.agents.cloning.network import Network
from deadreckon.data import demos
from deadreckon.data.demos.views import coloured
from deadreckon.envs.step import TimeStep
from deadreckon.imitation.augmentation import centre_crop
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.datasets import matched
from deadreckon.imitation.execution import Background, Execution
from deadreckon.imitation.policy import ImitationPolicy
from deadreckon.imitation.vision import Features, shrunk
from deadreckon.nn.history import recent_observations
from deadreckon.policy.base import Export
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec


class ChunkPolicy(ImitationPolicy):
    def __init__(self, config: CloningConfig, spec: Spec) -> None:
        taught = spec["instructions"]["known"]
        super().__init__(config, spec, config.language, taught, lambda field: field.is_image)
        self.action_field = demos.Field(self.action_shape, "float32")
        self.sized = shrunk(self.inputs, config.vision.longest_side)
        """The inputs as the network takes them, before the crop."""
        state = sum(math.prod(self.inputs[name].shape) for name in self.state)
        self.chunks = Chunks(self.actions, config.chunk, state)
        execute = config.execute or max(1, config.chunk // 2)
        self.execution = Execution(self.chunks.shape, execute, config.ensembling)
        language = self.instructions.width if self.needs_instruction else 0
        self.network = Network(config, self.sized, language, self.chunks.shape)

    def forward(
        self, observation: Mapping[str, Tensor], instruction: Tensor, noise: Tensor | None
    ) -> Tensor:
        """A chunk [B, T, A] in the actions' units, from sized inputs [B, history, ...]."""
        crops = {n: centre_crop(observation[n], self.config.vision.crop) for n in self.images}
        features = self.encode({**observation, **crops}, instruction, self.network)
        return self.chunks.decode(
            self.network.head(features, noise), self.newest_state(observation)
        )

    def encode(
        self, observation: Mapping[str, Tensor], instruction: Tensor, network: Network
    ) -> Features:
        state = torch.cat([instruction[:, :0], *self.normalised_state(observation)], dim=1)
        return network.encode(observation, state, instruction)

    def newest_state(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Every number of it, in its own units: [B, S]."""
        count = next(iter(observation.values())).shape[0]
        parts = [observation[name][:, -1].reshape(count, -1).float() for name in self.state]
        return torch.cat(parts, dim=1) if parts else torch.zeros(count, 0, device=self.device)

    @torch.inference_mode()
    def predict(
        self, observation: dict[str, np.ndarray], instruction: Tensor, rng: Rng
    ) -> np.ndarray:
        """`forward` for arrays, with noise from `rng`."""
        shape = len(instruction), *self.chunks.shape
        noise = rng.standard_normal(shape, np.float32) if self.network.head.samples else None
        chunk = self(*nested.to_device((observation, instruction, noise), self.device))
        if not chunk.isfinite().all():
            raise FloatingPointError("The policy's actions are not finite.")
        return chunk.numpy(force=True)

    def act(
        self,
        timestep: TimeStep,
        carry: Nested,
        rng: Rng,
        sample: bool = False,
        background: Background | None = None,
    ) -> tuple[np.ndarray, Nested]:
        """The carry is the recent observations, as they came, and the plan."""
        earlier, plan = carry or (None, None)
        timestep = nested.to_numpy(timestep)
        seen = matched(timestep.observation, self.inputs)
        recent = recent_observations(seen, timestep.first, earlier, self.config.history)
        texts = self.or_default(timestep.instruction, len(timestep.first))

        def predict(rows: np.ndarray) -> np.ndarray:
            instruction = self.instruction_vectors([texts[row] for row in rows])
            return self.predict(
                self.as_trained(nested.take(recent, rows)), instruction, of_rows(rng, rows)
            )

        execution = background or self.execution
        vectors, plan = execution.step(plan, timestep.first, predict, self.followed(timestep))
        return self.chunks.as_actions(vectors, timestep.legal), (recent, plan)

    def instruction_vectors(self, texts: Sequence[str]) -> Tensor:
        if self.needs_instruction:
            return self.instructions(texts)
        return self.instructions.table[:1].expand(len(texts), -1)

    def as_trained(self, recent: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Live inputs [B, history, ...], with their cameras as training saw them."""
        steps = self.as_recorded({n: v.reshape(-1, *v.shape[2:]) for n, v in recent.items()})
        for name in self.images:
            frames, size = coloured(steps[name]), self.sized[name].shape[:2]
            steps[name] = frames if frames.shape[1:3] == size else demos.resize(frames, size)
        return {n: v.reshape(-1, self.config.history, *v.shape[1:]) for n, v in steps.items()}

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """One pass from recent observations to a chunk, with all of its denoising."""
        newest = matched(nested.to_numpy(timestep.observation), self.inputs)
        history = [
            {n: np.roll(v, k, 0) for n, v in newest.items()} for k in range(self.config.history)
        ]
        recent = nested.apply(lambda leaf: leaf.swapaxes(0, 1), nested.stack(history))
        inputs: dict[str, Nested] = {
            "observation": nested.to_device(self.as_trained(recent), "cpu")
        }
        count, table = len(next(iter(newest.values()))), self.instructions.table
        if self.needs_instruction:
            inputs["instruction"] = torch.arange(count) % len(table)
        if self.network.head.samples:
            seeded = torch.Generator().manual_seed(0)
            inputs["noise"] = torch.randn(count, *self.chunks.shape, generator=seeded)

        def chunk(*arguments: Nested) -> dict[str, Nested]:
            given = dict(zip(inputs, arguments, strict=True))
            rows = next(iter(given["observation"].values())).shape[0]
            number = given.get("instruction", torch.zeros(rows, dtype=torch.long))
            return {"actions": self(given["observation"], table[number], given.get("noise"))}

        return {"": Export(chunk, inputs)}

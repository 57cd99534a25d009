"""The policy with each kind of head: one action at a time, or a chunk of them."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.policy import Imitator, Rng
from deadreckon.data import demos
from deadreckon.envs.step import TimeStep
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.examples import Batch
from deadreckon.imitation.execution import Execution
from deadreckon.imitation.heads import Head
from deadreckon.imitation.vision import Features
from deadreckon.nn.heads import CategoricalHead, MixtureHead
from deadreckon.runtime import nested
from deadreckon.runtime.draws import of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec

_SAMPLE = 10_000  # Windows that the statistics of chunks are taken from.


def new_policy(config: LifelongConfig, spec: Spec) -> Imitator:
    return (StepImitator if config.head.kind == "step" else ChunkImitator)(config, spec)


class StepImitator(Imitator):
    """It takes the likeliest action, or the mean of a mixture's heaviest mode."""

    def __init__(self, config: LifelongConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        if config.model.temporal == "resnet-t":  # It is causal, so each frame is an example.
            self.earlier_actions = self.history - 1

    def forward(self, batch: Batch[Tensor], rng: Rng = None) -> Tensor:
        features = self._encode_windows(self._centred(batch.observation), batch.instruction)
        return self.network.head(features.vector[:, -1])

    def losses(self, batch: Batch[Tensor]) -> Tensor:
        """The negative log-likelihood of the demonstrated action."""
        head = cast(CategoricalHead | MixtureHead, self.network.head)
        vectors = self._encode_windows(batch.observation, batch.instruction).vector
        log_probs = head.log_prob(vectors.flatten(0, 1), self.target(batch.actions.flatten(0, 1)))
        return -log_probs.unflatten(0, vectors.shape[:2]).mean(1)

    def _act(
        self, timestep: TimeStep, instruction: Tensor, carry: Nested, rng: Rng
    ) -> tuple[np.ndarray, Nested]:
        (vector, _), carry = self._encode_step(timestep, instruction, carry)
        if isinstance(self.actions, Discrete):
            choice = self.network.head(vector, nested.to_device(timestep.legal, self.device))
            return choice.numpy(force=True) + self.actions.start, carry
        return self.denormalised(self.network.head(vector).view(-1, *self.action_shape)), carry


class ChunkImitator(Imitator):
    """It predicts a chunk of actions, carries out some of them, and predicts again."""

    def __init__(self, config: LifelongConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        state = sum(math.prod(self.inputs[name].shape) for name in self.state)
        self.chunks = Chunks(self.actions, config.chunk_length, state)
        execute = config.execute or max(1, config.chunk_length // 2)
        self._execution = Execution(self.chunks.shape, execute, config.ensembling)

    def fit_chunks(self, episodes: Sequence[demos.Episode]) -> None:
        offsets = dict.fromkeys(self.state, range(1)) | {"action": range(self.chunks.shape[0])}
        windows = demos.Windows(episodes, offsets)
        places = np.arange(0, len(windows), 1 + len(windows) // _SAMPLE)
        every = np.concatenate([episode.read("action") for episode in episodes])[:, None]
        sample, every = nested.to_device((windows[places].values, every), "cpu")
        self.chunks.fit(sample["action"], self._state(sample), every, self.config.relative)

    def forward(self, batch: Batch[Tensor], rng: Rng = None) -> Tensor:
        features = self._encode_newest(self._centred(batch.observation), batch.instruction)
        first = self._predict(features, self._state(batch.observation), rng)[:, 0]
        if self.chunks.is_discrete:
            return first.argmax(1)
        return self.target(first.view(-1, *self.action_shape))

    def losses(self, batch: Batch[Tensor]) -> Tensor:
        chunk = self.chunks.encode(batch.actions, self._state(batch.observation))
        terms = self._head.loss(self._encode_newest(batch.observation, batch.instruction), chunk)
        return torch.stack([*terms.values()]).sum(0)

    def _act(
        self, timestep: TimeStep, instruction: Tensor, carry: Nested, rng: Rng
    ) -> tuple[np.ndarray, Nested]:
        recent, plan = carry or (None, None)
        features, recent = self._encode_step(timestep, instruction, recent)
        state = self._state(
            {name: values[:, None] for name, values in timestep.observation.items()}
        )

        def predict(rows: np.ndarray) -> np.ndarray:
            chunks = self._predict(
                nested.take(features, rows), state[rows], rng and of_rows(rng, rows)
            )
            if not chunks.isfinite().all():
                raise FloatingPointError("The policy's actions are not finite.")
            return chunks.numpy(force=True)

        vectors, plan = self._execution.step(plan, timestep.first, predict, self.followed(timestep))
        return self.chunks.as_actions(vectors, timestep.legal), (recent, plan)

    @property
    def _head(self) -> Head:
        return cast(Head, self.network.head)

    def _encode_newest(self, observation: Mapping[str, Tensor], numbers: Tensor) -> Features:
        vectors, cells = self._encode_windows(observation, numbers)
        return Features(vectors[:, -1], cells)

    def _predict(self, features: Features, state: Tensor, rng: Rng) -> Tensor:
        """Chunks [B, T, A] in the actions' units."""
        shape, noise = (len(state), *self.chunks.shape), None
        if self._head.samples:
            drawn = rng.standard_normal(shape, np.float32) if rng else np.zeros(shape, np.float32)
            noise = nested.to_device(drawn, self.device)
        return self.chunks.decode(self._head(features, noise), state)

    def _state(self, windows: Mapping[str, Tensor]) -> Tensor:
        """Every number of the newest state, in its own units: [B, S]."""
        count = len(next(iter(windows.values())))
        parts = [windows[name][:, -1].reshape(count, -1).float() for name in self.state]
        return torch.cat(parts, dim=1) if parts else torch.zeros(count, 0, device=self.device)

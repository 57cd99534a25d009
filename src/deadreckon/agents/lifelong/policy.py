"""The policy of many tasks. With PackNet, each task has its own share of the weights."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.agents.lifelong.network import ENCODED, GatedNetwork, ResNetT, TemporalNetwork
from deadreckon.data.demos import Field
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation.network import Shapes
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.optim.packing import Packing
from deadreckon.policy.base import Export
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.types import Spec


class LifelongPolicy(ChunkPolicy):
    config: LifelongConfig
    network: TemporalNetwork
    normalised_to = "unit"

    def __init__(self, config: LifelongConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.tasks = spec["tasks"]
        self.packing = Packing(self.network) if config.method == "packnet" else None
        self._restricted: dict[int, ChunkPolicy] = {}

    def build_network(self, shapes: Shapes) -> TemporalNetwork:
        kind = ResNetT if self.config.model.temporal == "resnet-t" else GatedNetwork
        return kind(self.config, shapes)

    def is_state(self, field: Field) -> bool:
        """A small grid of symbols has an encoder of its own."""
        return not (field.dtype == "uint8" and len(field.shape) == 3)

    def for_task(self, task: int) -> ChunkPolicy:
        """With PackNet, that is a copy without later weights."""
        if self.packing is None:
            return self
        memo: dict[int, object] = {id(self.packing): None, id(self._restricted): {}}
        memo |= {id(weights): weights for weights in self.packing.unowned(self.network)}
        restricted = copy.deepcopy(self, memo)
        self.packing.restrict(restricted.network, task)
        return restricted

    def predict(
        self, observation: Mapping[str, np.ndarray], texts: Sequence[str], rng: Rng
    ) -> np.ndarray:
        if self.packing is None:
            return super().predict(observation, texts, rng)
        return self._restricted_to(texts).predict(observation, texts, rng)

    def or_default(self, texts: Sequence[str] | None, count: int) -> Sequence[str]:
        """PackNet needs an instruction even without language, as that picks the task's mask."""
        if texts is None and self.packing is not None and len(self.taught) > 1:
            raise InputError(f"This policy needs an instruction, such as {self.taught[0]!r}.")
        return super().or_default(texts, count)

    @torch.inference_mode()
    def to_remember(
        self, seen: dict[str, np.ndarray], texts: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """A policy that predicts at every step encodes each picture only once."""
        if self.chunks.shape[0] > 1 or self.config.history == 1 or self.network.head.attends:
            return seen
        sized = self.as_trained(nested.take(seen, np.s_[:, None]))
        newest = self.centred(nested.to_device(sized, self.device))
        network = self.network if self.packing is None else self._restricted_to(texts).network
        assert isinstance(network, TemporalNetwork)
        encoded = network.each_frame(newest, self.normalised(newest), self.vectors_of(texts))
        return seen | {ENCODED: encoded.vector[:, 0].numpy(force=True)}

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """With PackNet, a model for each task, by its number."""
        if self.packing is None:
            return super().exports(timestep)
        policies = [*map(self.for_task, range(len(self.tasks)))]
        self.exported = torch.nn.ModuleList(policies)  # Tracing finds weights only in children.
        return {f".{n}": each.exports(timestep)[""] for n, each in enumerate(policies)}

    def _restricted_to(self, texts: Sequence[str]) -> ChunkPolicy:
        assert self.packing is not None
        known = self.instructions.numbers
        numbers = {known.get(text.strip()) for text in texts}
        fitting = [n for n, task in enumerate(self.tasks) if numbers <= set(task["instructions"])]
        if len(fitting) != 1:
            which = f"{len(fitting)} were" if fitting else "none was"
            raise InputError(
                f"PackNet must know the task, and {which} taught by {texts[0]!r}. Name it with "
                f"reset(task=...), such as {self.tasks[min(fitting, default=0)]['name']!r}."
            )
        if fitting[0] not in self._restricted:
            self._restricted[fitting[0]] = self.for_task(fitting[0])
        return self._restricted[fitting[0]]

"""Training: augment a batch, minimise the head's loss, and average the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from deadreckon.agents.cloning.config import CloningConfig
from deadreckon.agents.cloning.policy import ChunkPolicy
from deadreckon.imitation.augmentation import Augmentation
from deadreckon.imitation.examples import Batch
from deadreckon.imitation.vision import adamw_with_backbones
from deadreckon.optim.averaging import EMA
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.train.agent import Agent, Loss
from deadreckon.types import StateDict, Values


class Cloning(Agent[ChunkPolicy, CloningConfig, Batch[Tensor]]):
    """It trains `network`. The policy keeps the moving average of that, and acts with it."""

    def __init__(self, policy: ChunkPolicy, config: CloningConfig) -> None:
        super().__init__(policy, config)
        self.network = policy.network
        # The average forgets its start within a tenth of a short run.
        decay = min(config.ema, max(0, 1 - 20 / config.lr_updates))
        self.ema = EMA(self.network, decay, start=config.lr_updates // 10)
        policy.network = self.ema.model
        self._augment = Augmentation(config.augment, config.vision.crop)

    def setup(self) -> None:
        config, updates = self.config, self.config.lr_updates
        optimizer = adamw_with_backbones(self, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, updates, warmup=updates // 40, floor=0.01)
        self.updater = Updater(
            self, optimizer, clip=config.clip, schedule=schedule, precision=config.precision
        )

    def loss(self, batch: Batch[Tensor]) -> Loss:
        """The head's own terms. The batch is already augmented."""
        policy = self.policy
        chunk = policy.chunks.encode(batch.actions, policy.newest_state(batch.observation))
        instruction = policy.instructions.table[batch.instruction]
        with self.updater.autocast():
            features = policy.encode(batch.observation, instruction, self.network)
            terms = self.network.head.loss(features, chunk)
        zero = torch.zeros((), device=chunk.device)
        return Loss(zero).plus(**{name: term.float().mean() for name, term in terms.items()})

    def sample(self, source: Batch[Tensor]) -> Batch[Tensor]:
        """The loader's batch, augmented."""
        seen = source.observation
        pictures = {name: self._augment(seen[name]) for name in self.policy.images}
        return source._replace(observation=seen | pictures | self._noisy_state(seen))

    def learn(self, source: Batch[Tensor]) -> Values:
        loss = self.update(self.sample(source))
        self.ema.update()
        return {name: value.detach() for name, value in loss.metrics.items()}

    def parts(self) -> StateDict:
        trained = {name: part for name, part in self.named_children() if name != "policy"}
        return {"trained": torch.nn.ModuleDict(trained), "updater": self.updater, "ema": self.ema}

    def _noisy_state(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All the steps of a window move alike, which keeps their velocity."""
        noisy = {}
        for name, normaliser in self.policy.state.items():
            if self.config.state_noise and (state := observation[name]).is_floating_point():
                deviation = self.config.state_noise * 2 * normaliser.scale
                noisy[name] = state + deviation * torch.randn_like(state[:, :1])
        return noisy

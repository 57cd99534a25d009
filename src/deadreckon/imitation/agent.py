"""Training: augment a batch, minimise the head's loss, and average the weights."""

import torch
from torch import Tensor, nn

from deadreckon.config.imitation import ImitationConfig, SingleTaskConfig
from deadreckon.imitation.examples import ChunkExamples
from deadreckon.imitation.heads.base import Target
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.nn.backbones import PretrainedBackbone, ResNet
from deadreckon.nn.crops import Augmentation
from deadreckon.nn.precision import compute_in
from deadreckon.optim.averaging import EMA
from deadreckon.optim.parameters import adamw, frozen
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.train.agent import Agent, Loss
from deadreckon.types import StateDict, Values

_FINE_TUNING = 0.01  # Of the learning rate, for a pretrained backbone.


class Cloning(Agent[ChunkPolicy, ImitationConfig, ChunkExamples[Tensor]]):
    """It trains `network`. If there is an `ema`, the policy acts with that moving average."""

    def __init__(self, policy: ChunkPolicy, config: ImitationConfig) -> None:
        super().__init__(policy, config)
        self.network, self.ema = policy.network, None
        if isinstance(config, SingleTaskConfig):
            # The average forgets its start within a tenth of a short run.
            decay = min(config.ema, max(0, 1 - 20 / config.lr_updates))
            self.ema = EMA(self.network, decay, start=config.lr_updates // 10)
            policy.network = self.ema.model
        if config.precision == "mixed":  # On a GPU, the updater sees to it.
            parts, kinds = self.network.modules(), ResNet | PretrainedBackbone
            compute_in("auto", *(part for part in parts if isinstance(part, kinds)))
        self._augment = Augmentation(config.augment, config.vision.crop)

    def setup(self) -> None:
        assert isinstance(self.config, SingleTaskConfig)
        self.start_schedule(self.config.lr_updates, self.config.lr_updates // 40, floor=0.01)

    def start_schedule(self, updates: int, warmup: int, floor: float) -> None:
        """A new AdamW. A pretrained backbone has a lower rate, as a full one would wipe it out."""
        config = self.config
        pretrained = (m for m in self.network.modules() if isinstance(m, PretrainedBackbone))
        tuned = [p for part in pretrained for p in part.model.parameters() if p.requires_grad]
        with frozen(*tuned):
            optimizer = adamw(self, config.lr, config.weight_decay)
        if tuned:
            slow = {"lr": config.lr * _FINE_TUNING, "weight_decay": 0.0}
            optimizer.add_param_group({"params": tuned, **slow})
        schedule = warmup_cosine(optimizer, updates, warmup, floor)
        self.updater = Updater(
            self, optimizer, clip=config.clip, schedule=schedule, precision=config.precision
        )

    def sample(self, source: ChunkExamples[Tensor]) -> ChunkExamples[Tensor]:
        """The loader's batch, augmented. A window's steps change alike, so that nothing moves."""
        seen, future = dict(source.observation), {}
        for name in self.policy.views:
            if name in source.future:
                frames = self._augment(torch.cat([seen[name], source.future[name][:, None]], dim=1))
                seen[name], future[name] = frames[:, :-1], frames[:, -1]
            else:
                seen[name] = self._augment(seen[name])
        for name, normaliser in self.policy.state.items():
            if self.config.state_noise and seen[name].is_floating_point():
                deviation = self.config.state_noise * 2 * normaliser.scale
                seen[name] = seen[name] + deviation * torch.randn_like(seen[name][:, :1])
        return source._replace(observation=seen, future=future)

    def loss(self, batch: ChunkExamples[Tensor]) -> Loss:
        """The head's own terms. The batch is already augmented."""
        policy, steps = self.policy, self.network.supervised
        state = policy.state_of(batch.observation)[:, -steps:].flatten(0, 1)
        actions, weight = (
            x.unflatten(1, (steps, -1)).flatten(0, 1) for x in (batch.actions, batch.weight)
        )
        chunk = policy.chunks.encode(actions, state)
        target = Target(chunk, weight, [*batch.future.values()], batch.has_future)
        with self.updater.autocast():
            features = policy.encode(batch.observation, batch.instruction, self.network)
            terms = self.network.head.loss(features, target)
        zero = torch.zeros((), device=chunk.device)
        return Loss(zero).plus(**{name: term.float() for name, term in terms.items()})

    def learn(self, source: ChunkExamples[Tensor]) -> Values:
        loss = self.update(self.sample(source))
        if self.ema:
            self.ema.update()
        return {name: value.detach() for name, value in loss.metrics.items()}

    def parts(self) -> StateDict:
        trained = {name: part for name, part in self.named_children() if name != "policy"}
        return {"trained": nn.ModuleDict(trained), "updater": self.updater, "ema": self.ema}

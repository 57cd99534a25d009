"""MuZero's training: collect by noisy search, then fit the unrolled model to what happened."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deadreckon import ops
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.targets import bootstrap_rows, make_targets
from deadreckon.data.replay import Replay
from deadreckon.envs.batch import Situation
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.online import Online
from deadreckon.train.protocols import Decision, Values


def experiment(config: MuZeroConfig, device: torch.device) -> Online:
    return Online(config, device, MuZero)


class MuZero:
    def __init__(self, config: MuZeroConfig, spec: Mapping[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = Planner(config, spec).to(device)
        self._model = self.policy.model
        optimizer = adamw(self._model, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, config.lr_updates, floor=0.1)
        self._update = Updater(self._model, optimizer, clip=config.clip, schedule=schedule)
        self._rng = generator(config.seed, "muzero", ranks.rank())

    def parts(self) -> dict[str, Any]:
        return {"policy": self.policy, "updater": self._update, "learn": self._rng}

    def explore(
        self, situation: Situation, memory: Any, rng: np.random.Generator, step: int
    ) -> Decision:
        search = self._config.search
        temperatures = search.temperature, search.final_temperature
        temperature = float(np.interp(step, (0, search.temperature_steps), temperatures))
        found = self.policy.plan(situation, rng, search.noise, temperature)
        return Decision(
            action=found.action + self.policy.first_action,
            notes={"policy": found.policy},
            metrics={
                "search/value": float(found.value.mean()),
                "search/entropy": float(ops.entropy(found.policy).mean()),
            },
        )

    def learn(self, replay: Replay) -> Values:
        config, model, unroll = self._config, self._model, self._config.unroll
        windows = replay.sample(config.batch_size, unroll + config.return_steps)
        with torch.no_grad():
            later = self._represent(replay, windows.rows[:, 1 : unroll + 1])
            far = self._represent(replay, bootstrap_rows(windows, unroll))
            bootstrap = model.scalar(model.predict(far).value).cpu().numpy()
        targets = make_targets(windows, bootstrap, config.discount)
        # After the end every action leads nowhere, so the model is shown all of them there.
        anything = self._rng.integers(self.policy.actions, size=targets.reward.shape)
        taken = windows.action[:, :unroll] - self.policy.first_action
        actions = np.where(targets.acted[:, :-1], taken, anything)

        root = self._represent(replay, windows.rows[:, 0])
        losses = self._losses(root, later, *nested.to_device((actions, targets), self._device))
        self._update(
            losses["loss/reward"]
            + losses["loss/policy"]
            + config.value_weight * losses["loss/value"]
            + config.consistency_weight * losses["loss/consistency"]
        )
        return {**losses, "grad_norm": self._update.grad_norm}

    def _represent(self, replay: Replay, rows: np.ndarray) -> torch.Tensor:
        observations = nested.to_device(replay.observations(rows.ravel()), self._device)
        return self._model.represent(observations).unflatten(0, rows.shape)

    def _losses(
        self, root: torch.Tensor, later: torch.Tensor, actions: torch.Tensor, targets: Any
    ) -> dict[str, torch.Tensor]:
        model, path = self._model, [root]
        for action in actions.unbind(1):
            path.append(model.imagine(path[-1], action))
        states = torch.stack(path, dim=1)
        predicted = model.predict(states)  # Once for all steps, which is far cheaper than for each.
        reward, value = model.support.encode(targets.reward), model.support.encode(targets.value)
        distance = 1 + ops.negative_cosine(states[:, 1:], later)
        return {
            "loss/reward": _cross_entropy(predicted.reward[:, 1:], reward, targets.known[:, :-1]),
            "loss/value": _cross_entropy(predicted.value, value, targets.known),
            "loss/policy": _cross_entropy(predicted.policy, targets.policy, targets.acted),
            "loss/consistency": (distance * targets.acted[:, :-1]).mean(),
        }


def _cross_entropy(logits: torch.Tensor, target: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    weights = target * (mask / -mask.numel()).unsqueeze(-1)
    return (logits.log_softmax(-1) * weights).sum()

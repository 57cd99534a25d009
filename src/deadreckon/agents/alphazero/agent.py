"""AlphaZero's learning (Silver et al., 2018), on Gumbel's policies (Danihelka et al., 2022)."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import value_of
from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.games.symmetries import Symmetries, symmetries_of
from deadreckon.optim.tensor_schedule import TensorCosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.learner import Learner
from deadreckon.train.loss import Loss
from deadreckon.types import StateDict, Values

_FINAL_RATE = 0.05  # As a share of the first.
_ILLEGAL = -1e4


class Batch(NamedTuple):
    """Positions from self-play, with their targets."""

    observation: Tensor  # [B, ...], whose last plane or number is the player to move.
    legal: Tensor  # [B, A]
    policy: Tensor  # [B, A]: the search's improved policy.
    value: Tensor  # [B], from -1 to 1, for the player to move.


class AlphaZero(Learner[AlphaZeroPolicy, AlphaZeroConfig, Batch]):
    """`policy.network` gives the logits of the moves, and that of a win."""

    def __init__(self, policy: AlphaZeroPolicy, config: AlphaZeroConfig) -> None:
        super().__init__(policy, config)
        self._rng = generator(config.seed, "symmetries", ranks.rank())

    def loss(self, batch: Batch) -> Loss:
        """The cross-entropies of the policy and of the value."""
        logits, win = self.policy.network(batch.observation)
        log_prior = logits.masked_fill(~batch.legal, _ILLEGAL).log_softmax(1)
        policy = -(batch.policy * log_prior).sum(1).mean()
        value = functional.binary_cross_entropy_with_logits(win, (batch.value + 1) / 2)
        error = (value_of(win.detach()) - batch.value).abs().mean()
        metrics = {"loss/policy": policy, "loss/value": value, "value_error": error}
        return Loss(policy + self.config.value_weight * value, metrics)

    def learn(self, replay: Replay) -> Values:
        return self.update(self.sample(replay)).metrics

    def sample(self, replay: Replay) -> Batch:
        config = self.config
        # Past this many moves, what is left of a lambda return's weight is under a twentieth.
        horizon = min(int(3 / max(1 - config.td_lambda, 1e-3)), self.policy.rules.longest)
        windows = replay.sample(config.batch_size, horizon)
        observation = replay.observations(windows.rows[:, 0])
        flat = observation.reshape(len(observation), -1)
        legal, policy = _first(windows, "legal", "policy")
        value = (1 - 2 * flat[:, -1]) * _lambda_returns(windows, config.td_lambda)
        if config.symmetries:
            cells, actions = self.symmetries
            drawn = self._rng.integers(len(actions), size=len(observation))
            observation = np.take_along_axis(flat, cells[drawn], 1).reshape(observation.shape)
            legal, policy = (np.take_along_axis(x, actions[drawn], 1) for x in (legal, policy))
        for features in self._features:
            features.update(observation)
        return Batch(*nested.to_device((observation, legal, policy, value), self.device))

    @functools.cached_property
    def symmetries(self) -> Symmetries:
        rules = self.policy.rules
        return symmetries_of(rules.game, rules.observation_space.shape)

    def parts(self) -> StateDict:
        return {"model": self, "updater": self.updater, "symmetries": self._rng}

    def _make_updater(self) -> Updater:
        config, fused = self.config, self.device.type in ("cpu", "cuda")
        optimizer = torch.optim.AdamW(
            self.parameters(), config.lr, weight_decay=config.weight_decay, fused=fused
        )
        updates = config.lr_updates or max(1, config.updates_by(config.steps))
        schedule = TensorCosine(optimizer, updates, _FINAL_RATE)
        return Updater(self, optimizer, clip=config.max_grad_norm, schedule=schedule)


def _first(windows: Windows, *notes: str) -> list[np.ndarray]:
    return [windows.notes[name][:, 0] for name in notes]


def _lambda_returns(windows: Windows, decay: float) -> np.ndarray:
    """TD(lambda) returns for player 0, over the search values and then the game's result."""
    values, last = windows.notes["value"], (np.arange(len(windows.length)), windows.length - 1)
    tail = np.where(windows.terminated, windows.reward[last], values[last])
    along = values @ ((1 - decay) * decay ** np.arange(values.shape[1]))
    return (along + decay**windows.length * tail).clip(-1, 1).astype(np.float32)

"""AlphaZero's learning (Silver et al., 2018), on Gumbel's policies (Danihelka et al., 2022)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import TENTHS
from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.arrays import host
from deadreckon.envs.step import Step
from deadreckon.games.base import CHANCE
from deadreckon.games.symmetries import symmetries_of
from deadreckon.ops.sequences import discount_powers
from deadreckon.optim.parameters import AdamW, can_fuse
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.train.agent import Loss, OffPolicyAgent

_FINAL_RATE = 0.05  # As a share of the first.
_ILLEGAL = -1e4
_TRIALS, _HURRY = 16, 3


class SearchTargets(NamedTuple):
    """Positions from self-play, with their targets."""

    observation: Tensor  # [B, ...], whose last plane or number is the player to move.
    legal: Tensor  # [B, A]
    policy: Tensor  # [B, A]: the search's improved policy.
    value: Tensor  # [B], for the player to move: from -1 to 1, or in a puzzle from 0 to 1.


class AlphaZero(OffPolicyAgent[AlphaZeroPolicy, AlphaZeroConfig, SearchTargets]):
    """`policy.network` gives the logits of the moves, and that of a win."""

    def setup(self) -> None:
        config, rules, fused = self.config, self.policy.rules, can_fuse(self.parameters())
        rate = config.lr or (6e-3 if self.policy.network.kind == "columns" else 3e-3)
        optimizer = AdamW(self.parameters(), rate, weight_decay=config.weight_decay, fused=fused)
        updates = config.lr_updates or config.all_updates
        schedule = warmup_cosine(optimizer, updates, floor=_FINAL_RATE)
        self.updater = Updater(self, optimizer, clip=config.max_grad_norm, schedule=schedule)
        if config.symmetries:
            found = symmetries_of(rules.game, rules.observation_space.shape)
            self.symmetries = nested.to_device(found, self.device)
        if (results := self.policy.network.results) and not results.extremes.isfinite().all():
            rng, game = np.random.default_rng(0), rules.game
            after = (game.step(*step) for _ in range(_TRIALS) for step in rules.random_moves(rng))
            if all(rules.over(state) or game.player(state) != CHANCE for state in after):
                results.discount.fill_(1 - _HURRY / max(100, rules.longest))
            results.update(np.array([rules.play_out(game.start(), rng) for _ in range(_TRIALS)]))

    def observe(self, step: Step) -> None:
        super().observe(step)
        if self.policy.network.results:
            self.policy.network.add_results(host(step.reward[step.terminated]))

    def sample(self, source: ReplaySource) -> SearchTargets:
        config = self.config
        # Past this many moves, what is left of a lambda return's weight is under a twentieth.
        horizon = min(int(3 / max(1 - config.td_lambda, 1e-3)), self.policy.rules.longest)
        window = source.sample(config.batch_size, horizon)
        observation = source.observations(window.rows[:, 0])[:, 0]
        flat = observation.flatten(1)
        legal, policy = window.extras["legal"][:, 0], window.extras["policy"][:, 0]
        if results := self.policy.network.results:
            values, reward = results(window.extras["value"]), results(window.reward)
            value = _lambda_returns(window, values, reward, config.td_lambda, results.discount)
            value = value.clamp(0, 1)
        else:
            value = _lambda_returns(window, window.extras["value"], window.reward, config.td_lambda)
            value = (1 - 2 * flat[:, -1]) * value.clamp(-1, 1)
        if config.symmetries:
            drawn = torch.randint(len(self.symmetries[0]), (len(flat),), device=self.device)
            cells, actions = (each.index_select(0, drawn) for each in self.symmetries)
            observation = flat.gather(1, cells).view_as(observation)
            legal, policy = legal.gather(1, actions), policy.gather(1, actions)
        return SearchTargets(observation, legal, policy, value)

    def loss(self, batch: SearchTargets) -> Loss:
        """The cross-entropies of the policy and of the value, or in a puzzle the value's error."""
        network = self.policy.network
        logits, win = network(batch.observation)
        log_prior = logits.masked_fill(~batch.legal, _ILLEGAL).log_softmax(1)
        policy = -(batch.policy * log_prior).sum(1).mean()
        if network.results:
            value = functional.smooth_l1_loss(win, TENTHS * batch.value)
        else:
            value = functional.binary_cross_entropy_with_logits(win, (batch.value + 1) / 2)
        error = (network.value_of(win.detach()) - batch.value).abs().mean()
        metrics = {"loss/policy": policy, "loss/value": value, "value_error": error}
        return Loss(policy + self.config.value_weight * value, metrics)


def _lambda_returns(
    window: Window, values: Tensor, reward: Tensor, decay: float, discount: Tensor | None = None
) -> Tensor:
    """TD(lambda) returns for player 0, over the search's values and then the game's result."""
    times, length = torch.arange(values.shape[1], device=values.device), window.length[:, None]
    if discount is not None:
        values, reward = (each * discount**times * (times < length) for each in (values, reward))
    tail = reward.where(window.terminated[:, None], values).gather(1, length - 1)[:, 0]
    powers = discount_powers(decay, len(times) + 1, values.device)
    return (1 - decay) * (values @ powers[:-1]) + powers[window.length] * tail

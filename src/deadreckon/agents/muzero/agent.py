"""MuZero's training: collect by noisy search, then fit the unrolled model to what happened."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import ops
from deadreckon.agents.muzero import diagnostics
from deadreckon.agents.muzero.chance import encoded_codes, nearest_codes
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.holding import HeldActions
from deadreckon.agents.muzero.model import Unrolled, cross_entropy
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.reanalysis import Reanalysis
from deadreckon.agents.muzero.targets import (
    Targets,
    mixed_with_uniform,
    n_step_targets,
    return_horizons,
    running_sums,
    traced_targets,
)
from deadreckon.envs.step import Step, TimeStep
from deadreckon.errors import InputError
from deadreckon.nn import mlp
from deadreckon.nn.augmentation import augment
from deadreckon.optim.parameters import adamw, can_fuse
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.source import ReplaySource, Window
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, TensorGenerator
from deadreckon.runtime.nested import Nested
from deadreckon.train.agent import Decision, Loss, OffPolicyAgent
from deadreckon.train.trainer import Outcome
from deadreckon.types import Values

_DIAGNOSED_WINDOWS = 512


class Unroll(NamedTuple):
    """B windows of K steps. State 0 starts a window, and action k leads on from state k."""

    observation: Nested  # [B, stack, ...], of state 0.
    next_observations: Nested  # [B * K, stack, ...], of the states after it, window by window.
    action: Tensor  # [B, K, ...]
    policy: Tensor  # [B, K + 1, W]: the search's, in each state.
    candidates: Tensor | None  # [B, K + 1, W, ...]: the actions that those are of, if sampled.
    weight: Tensor  # [B, 1]: the correction for prioritised replay.
    reward: Tensor  # [B, K]
    value: Tensor  # [B, K + 1]: the n-step return of each state.
    acted: Tensor  # [B, K + 1]: whether a real step was taken from the state.
    known: Tensor  # [B, K + 1]: whether its value, and the next reward, are known.


class MuZero(OffPolicyAgent[Planner, MuZeroConfig, Unroll]):
    """Every member of the family. `policy.model` is the planning model."""

    plays_itself = True

    def __init__(self, policy: Planner, config: MuZeroConfig) -> None:
        super().__init__(policy, config)
        latent, width, codes = policy.model.latent_size, config.model.projection, config.model.codes
        # SimSiam's two heads, for the consistency loss.
        heads = policy.model.consistency_heads(width) if width else (nn.Identity(), nn.Identity())
        self.projector, self.predictor = heads
        # Stochastic MuZero's encoder: a transition's chance code, from its two latent states.
        encodes = codes and config.model.code_choice == "encoder"
        self.chance_encoder = mlp([2 * latent, config.model.hidden, codes]) if encodes else None
        self._reanalysis = Reanalysis(policy, config) if config.reanalyses_in_bulk else None
        holds = config.hold and policy.discount > 0  # Not where two take turns.
        self._holds = HeldActions(policy.actions, config) if holds else None
        self._augments = bool(config.shift or config.intensity)
        if self._augments and len(policy.observation_space.shape or ()) < 2:
            raise InputError(f"shift and intensity need images, not {policy.observation_space}.")

    def setup(self) -> None:
        config = self.config
        optimizer: torch.optim.Optimizer
        updates = config.lr_updates or config.all_updates
        if config.optimizer == "sgd":
            fused = can_fuse(self.parameters())
            optimizer = torch.optim.SGD(
                self.parameters(), config.lr, 0.9, weight_decay=config.weight_decay, fused=fused
            )
            schedule = warmup_cosine(optimizer, updates, updates // 100, 1, config.lr_drop)
        else:
            optimizer = adamw(self, config.lr, config.weight_decay)
            schedule = warmup_cosine(optimizer, updates, floor=0.1, drop=config.lr_drop)
        self.updater = Updater(self, optimizer, clip=config.clip, schedule=schedule)

    @torch.no_grad()
    def sample(self, source: ReplaySource) -> Unroll:
        config, states = self.config, self.config.unroll + 1
        windows = source.sample(config.batch_size, config.unroll + config.return_steps)
        rows = windows.rows[:, :states]

        def frames(rows: Tensor) -> Nested:
            return source.observations(rows.flatten(), config.frame_stack)

        horizons = return_horizons(
            source.stop - rows[:, 0], config.return_steps, config.stale_steps
        )
        targets = self._targets(windows, horizons, frames)

        extras = nested.take(windows.extras, np.s_[:, :states])
        search = extras["policy"], extras.get("candidates")
        if self._reanalysis:
            stored = self._reanalysis[rows]
            search = nested.where(
                stored.searched & targets.acted, (stored.policy, stored.candidates), search
            )
            value = torch.where(stored.trusted & targets.acted, stored.search_value, targets.value)
            targets = targets._replace(value=value)
        elif count := round((config.reanalyse or 0) * len(rows)):
            # Shapes are fixed, so states past a window's end are searched too, and then ignored.
            acted = targets.acted[:count].flatten()
            legal = (
                extras["legal"][:count].flatten(0, 1) | ~acted[:, None]
                if "legal" in extras
                else None
            )
            plan = self.policy.plan(frames(rows[:count]), legal, None, config.search.noise)
            search = nested.apply(
                lambda old, new: torch.cat([new.unflatten(0, (count, states)), old[count:]]),
                search,
                (plan.policy, plan.candidates),
            )
        # Past the end the state is absorbing, so the model is trained on random actions there.
        random = self.policy.actions.random(TensorGenerator(self.device), (len(rows), states - 1))
        action = nested.where(targets.acted[:, :-1], extras["move"][:, :-1], random)

        observations = [frames(rows[:, 0]), frames(rows[:, 1:])]
        if self._augments:
            observations = [augment(each, config.shift, config.intensity) for each in observations]
        weight = windows.weight.clamp(min=config.least_weight)[:, None]
        return Unroll(observations[0], observations[1], action, *search, weight, *targets)

    def unroll(self, batch: Unroll) -> tuple[Unrolled, Tensor]:
        """The model's predictions, and the latent states [B, K, L] that were really reached."""
        model, width = self.policy.model, self.policy.actions.policy_width
        codes = range(width, width + self.config.model.codes)
        with torch.no_grad():
            states = model.state(batch.next_observations)
        observed = model.latent(states).unflatten(0, batch.reward.shape)

        def chance(root: Tensor) -> Tensor:
            if self.chance_encoder is not None:
                return encoded_codes(self.chance_encoder, root, observed)
            return nearest_codes(model, batch.observation, batch.action, states, codes)

        predicted = model.unroll(batch.observation, batch.action, chance if codes else None)
        return predicted, observed

    def loss(self, batch: Unroll) -> Loss:
        """Reward, value, policy and consistency losses, as means over the unrolled steps."""
        config, model = self.config, self.policy.model
        predicted, observed = self.unroll(batch)
        acted, known = (mask * batch.weight / mask.numel() for mask in (batch.acted, batch.known))
        reward = running_sums(batch.reward) if model.value_prefix else batch.reward
        log_probs = self.policy.actions.log_prob(predicted.policy_logits, batch.candidates)
        with torch.no_grad():
            observed = self.projector(observed)
        distance = 1 + ops.negative_cosine(
            self.predictor(self.projector(predicted.latent)), observed
        )
        policy = batch.policy
        if config.uniform_mix and batch.candidates is None:
            policy = mixed_with_uniform(policy, config.uniform_mix)
        losses = {
            "reward": model.scalar_loss(predicted.reward, reward, known[:, :-1]),
            "value": model.scalar_loss(predicted.value, batch.value, known),
            "policy": cross_entropy(log_probs, policy, acted),
            "consistency": (distance * acted[:, :-1]).sum(),
        }
        metrics = {}
        if predicted.chance:
            (value, logits, codes), real = predicted.chance, batch.acted[:, :-1]
            codes, after_reward = codes.detach(), self.policy.discount * batch.value[:, 1:]
            losses["afterstate"] = model.scalar_loss(value, after_reward, known[:, :-1])
            losses["chance"] = cross_entropy(logits.log_softmax(-1), codes, acted[:, :-1])
            metrics["model/chance_accuracy"] = (_agree(logits, codes) * real).sum() / real.sum()
            shares = (codes * real[..., None]).sum((0, 1)) / real.sum()
            metrics["model/codes_used"] = ops.entropy(shares).exp()
        weights = {"value": config.value_weight, "consistency": config.consistency_weight}
        if config.entropy_weight:
            entropy = ops.entropy(log_probs.softmax(-1))
            losses["entropy"], weights["entropy"] = -(entropy * acted).sum(), config.entropy_weight
        total = torch.stack([weights.get(name, 1) * loss for name, loss in losses.items()]).sum()

        with torch.no_grad():
            first = model.scalar(torch.stack([predicted.value[:, 0], predicted.reward[:, 0]]))
            errors = (first - torch.stack([batch.value[:, 0], reward[:, 0]])).abs()
            metrics["model/value_error"], metrics["model/reward_error"] = errors.mean(1)
            metrics["model/policy_accuracy"] = _agree(log_probs[:, 0], batch.policy[:, 0]).mean()
            metrics["model/policy_entropy"] = ops.entropy(log_probs[:, 0].softmax(-1)).mean()
        metrics |= {f"loss/{name}": loss for name, loss in losses.items()}
        return Loss(total, metrics, model.scale.inverse(errors[0]))

    def update(self, batch: Unroll) -> Loss:
        loss = super().update(batch)
        if self.policy.ema:
            self.policy.ema.update()
        return loss

    def learn(self, source: ReplaySource) -> Values:
        reanalysed = (
            self._reanalysis.catch_up(source, self.updater.updates) if self._reanalysis else {}
        )
        return {**reanalysed, **super().learn(source)}

    def explore(self, timestep: TimeStep, carry: Nested, rng: Rng, step: int) -> Decision:
        config, search, actions = self.config, self.config.search, self.policy.actions
        temperatures = search.temperature, search.final_temperature
        cooling = search.temperature_steps or config.steps / 2
        temperature = float(np.interp(step, (0, cooling), temperatures))
        (frames, carry), legal = self.policy.frames(timestep, carry), actions.legal(timestep.legal)
        plan = self.policy.plan(frames, legal, rng, search.noise, temperature)
        action = plan.action
        if not actions.discrete:
            # Some rows take the sampled action unshrunk, so that the model keeps seeing those.
            least = min(max(temperature, search.shrink), 1)
            kept = torch.linspace(least, 1, len(action), device=self.device)
            action = self.policy.shrunk(plan, kept[:, None])
        if self._holds:
            chosen, first, mask = nested.to_numpy((action, timestep.first, legal))
            held = self._holds.replace(chosen, first, mask, rng, step)
            action = nested.to_device(held, self.device)
        extras: dict[str, Nested] = {
            "move": action,
            "policy": plan.policy,
            "candidates": plan.candidates,
        }
        if (config.reanalyse or self._reanalysis) and actions.discrete:
            everything = np.ones((len(action), actions.policy_width), bool)
            extras["legal"] = everything if legal is None else legal
        return Decision(
            actions.to_env(action),
            carry,
            {name: extra for name, extra in extras.items() if extra is not None},
            {"search/value": plan.value.mean(), "search/entropy": ops.entropy(plan.policy).mean()},
        )

    def observe(self, step: Step) -> None:
        super().observe(step)
        if self._holds:
            self._holds.observe(*nested.to_numpy((step.reward, step.terminated)))

    def diagnose(self, source: ReplaySource, outcome: Outcome) -> Outcome:
        def sample() -> Unroll:
            source.catch_up()
            if self._reanalysis:
                self._reanalysis.catch_up(source, self.updater.updates)
            count = -(-_DIAGNOSED_WINDOWS // self.config.batch_size)
            return nested.concatenate([self.sample(source) for _ in range(count)])

        limit = self.config.model.value_limit if self.policy.model.binned else None
        if limit and (warning := diagnostics.clipping_warning(sample(), limit)):
            outcome = outcome.warning(warning)
        pictures = diagnostics.chance_pictures(self, sample) if self.config.model.codes else {}
        return dataclasses.replace(outcome, media={**outcome.media, **pictures})

    def _targets(
        self, windows: Window, horizons: Tensor, frames: Callable[[Tensor], Nested]
    ) -> Targets:
        """V-trace targets, or n-step returns. `frames` gives the observations at some rows."""
        policy, rows, states = self.policy, windows.rows, self.config.unroll + 1
        if exponent := self.config.trace_exponent:
            value, _, logits, _ = policy.model.initial_inference(frames(rows))
            logits = logits.unflatten(0, rows.shape)[:, :-1]
            traces = (exponent * policy.actions.log_odds(logits, windows.extras["move"])).exp()
            return traced_targets(
                windows, horizons, value.view_as(rows), traces, policy.discount, states
            )
        ends = rows.gather(1, horizons[:, None] + torch.arange(states, device=self.device))
        if self._reanalysis:
            bootstrap = self._reanalysis[ends].value
        else:
            bootstrap = policy.model.initial_inference(frames(ends)).value.view_as(ends)
        return n_step_targets(windows, horizons, bootstrap, policy.discount)


def _agree(a: Tensor, b: Tensor) -> Tensor:
    return (a.argmax(-1) == b.argmax(-1)).float()

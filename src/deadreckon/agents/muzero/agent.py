"""MuZero's training: collect by noisy search, then fit the unrolled model to what happened."""

from collections.abc import Callable
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon import ops
from deadreckon.agents.muzero.chance import encoded_codes, nearest_codes
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.holding import HeldActions
from deadreckon.agents.muzero.model import Unrolled, cross_entropy, mlp
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.reanalysis import Reanalysis
from deadreckon.agents.muzero.targets import (
    Targets,
    bootstrap_rows,
    make_targets,
    mixed_with_uniform,
    return_horizons,
    running_sums,
    tensor_horizons,
    tensor_targets,
    traced_targets,
)
from deadreckon.envs.batch import TimeStep, Transition
from deadreckon.envs.history import recent_observations
from deadreckon.errors import InputError
from deadreckon.models.augmentation import augment
from deadreckon.optim.parameters import adamw
from deadreckon.optim.tensor_schedule import TensorCosine
from deadreckon.optim.tensor_warmup import TensorWarmup
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.device import TensorReplay, TensorWindows
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.draws import TensorGenerator
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.loss import Loss
from deadreckon.train.off_policy import OffPolicyAgent
from deadreckon.train.protocols import Decision
from deadreckon.types import StateDict, Values


class Batch(NamedTuple):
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


class MuZero(OffPolicyAgent[Planner, MuZeroConfig, Batch]):
    """Every member of the family. `policy.model` is the planning model."""

    _part = "networks"
    _stored_as = MappingProxyType(
        {
            "policy.model.": "model.",
            "policy.averaged.": "averaged.",
            "projector.": "project.",
            "predictor.": "anticipate.",
            "chance_encoder.": "encode.",
        }
    )

    def __init__(self, policy: Planner, config: MuZeroConfig) -> None:
        super().__init__(policy, config)
        latent, width, codes = policy.model.latent_size, config.model.projection, config.model.codes
        # SimSiam's two heads, for the consistency loss.
        heads = policy.model.consistency_heads(width) if width else (nn.Identity(), nn.Identity())
        self.projector, self.predictor = heads
        # Stochastic MuZero's encoder: a transition's chance code, from its two latent states.
        encodes = codes and config.model.code_choice == "encoder"
        self.chance_encoder = mlp(2 * latent, config.model.hidden, codes) if encodes else None
        self._window += config.unroll
        self._rng = generator(config.seed, "muzero", ranks.rank())
        if config.priority_exponent:
            self._priorities = self._new_priorities(
                config.priority_exponent, config.priority_correction
            )
        self._reanalysis = Reanalysis(policy, config) if config.reanalyses_in_bulk else None
        holds = config.hold and policy.discount > 0  # Not where two take turns.
        self._holds = HeldActions(policy.actions, config) if holds else None
        self._augments = bool(config.shift or config.intensity)
        if self._augments and len(policy.observation_space.shape or ()) < 2:
            raise InputError(f"shift and intensity need images, not {policy.observation_space}.")
        self._batches_in_tensors |= any(
            (self._reanalysis, self._augments, config.least_weight, config.trace_exponent)
        )

    def unroll(self, batch: Batch) -> tuple[Unrolled, Tensor]:
        """The model's predictions, and the latent states [B, K, L] that were really reached."""
        model, shape = self.policy.model, batch.reward.shape
        with torch.no_grad():
            states = model.state(batch.next_observations)
        observed = model.latent(states).unflatten(0, shape)

        def chance(root: Tensor) -> Tensor:
            if self.chance_encoder is not None:
                return encoded_codes(self.chance_encoder, root, observed)
            return self._nearest_codes(batch, states).unflatten(0, shape)

        stochastic = self.config.model.codes
        predicted = model.unroll(batch.observation, batch.action, chance if stochastic else None)
        return predicted, observed

    def loss(self, batch: Batch) -> Loss:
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
        return Loss(
            total,
            metrics | {f"loss/{k}": loss for k, loss in losses.items()},
            model.scale.inverse(errors[0]),
        )

    def update(self, batch: Batch) -> Loss:
        loss = super().update(batch)
        if self.policy.ema:
            self.policy.ema.update()
        return loss

    def explore(
        self, timestep: TimeStep, memory: Nested, rng: np.random.Generator, step: int
    ) -> Decision:
        config, search, actions = self.config, self.config.search, self.policy.actions
        temperatures = search.temperature, search.final_temperature
        cooling = search.temperature_steps or config.steps / 2
        temperature = float(np.interp(step, (0, cooling), temperatures))
        frames = recent_observations(timestep, memory, config.frame_stack)
        legal = actions.legal(timestep.legal)
        plan = self.policy.plan(frames, legal, rng, search.noise, temperature)
        # Some environments take the sampled action unshrunk, so that the model keeps seeing those.
        kept = np.linspace(np.clip(temperature, search.shrink, 1), 1, len(plan.action))
        action = self.policy.shrunk(plan, kept[:, None])
        if self._holds:
            action = self._holds.replace(action, timestep.first, legal, rng, step)
        notes = {"move": action, "policy": plan.policy, "candidates": plan.candidates}
        if (self.config.reanalyse or self._reanalysis) and actions.discrete:
            everything = np.ones((len(plan.value), actions.policy_width), bool)
            notes["legal"] = everything if legal is None else legal
        return Decision(
            action=actions.to_env(action),
            memory=frames,
            notes={name: note for name, note in notes.items() if note is not None},
            metrics={
                "search/value": float(plan.value.mean()),
                "search/entropy": float(ops.entropy(plan.policy).mean()),
            },
        )

    def observe(self, transition: Transition) -> None:
        super().observe(transition)
        if self._holds:
            self._holds.observe(transition.reward, transition.terminated)

    def parts(self) -> StateDict:
        optional = {
            "priorities": self._priorities,
            "reanalysis": self._reanalysis,
            "holds": self._holds,
        }
        present = {name: part for name, part in optional.items() if part is not None}
        return {**super().parts(), "learn": self._rng, **present}

    @torch.no_grad()
    def _nearest_codes(self, batch: Batch, reached: Nested) -> Tensor:
        """[B * K, codes], from the real states [B * K, ...] after each step."""
        model, first = self.policy.model, self.policy.actions.policy_width

        def preceding(root: Tensor, following: Tensor) -> Tensor:
            path = following.unflatten(0, batch.reward.shape)
            return torch.cat([root[:, None], path[:, :-1]], dim=1).flatten(0, 1)

        before = nested.apply(preceding, model.state(batch.observation), reached)
        codes = range(first, first + self.config.model.codes)
        return nearest_codes(model, before, batch.action.flatten(), model.latent(reached), codes)

    def _make_updater(self) -> Updater:
        config = self.config
        optimizer: torch.optim.Optimizer
        updates = config.lr_updates or max(1, config.updates_by(config.steps))
        if config.optimizer == "sgd":
            fused = self.device.type in ("cpu", "cuda")
            optimizer = torch.optim.SGD(
                self.parameters(), config.lr, 0.9, weight_decay=config.weight_decay, fused=fused
            )
            schedule: TensorCosine = TensorWarmup(optimizer, updates // 100)
        else:
            optimizer = adamw(self, config.lr, config.weight_decay)
            schedule = TensorCosine(optimizer, updates, floor=0.1)
        return Updater(self, optimizer, clip=config.clip, schedule=schedule)

    def _before_batch(self, replay: TensorReplay) -> Values:
        return self._reanalysis.catch_up(replay, self.updater.updates) if self._reanalysis else {}

    @torch.no_grad()
    def _batch(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Batch:
        config, unroll, rows = self.config, self.config.unroll, windows.rows

        def frames(rows: np.ndarray) -> Nested:
            return replay.observations(rows.ravel(), config.frame_stack)

        horizons = return_horizons(
            replay.rows.stop - rows[:, 0], config.return_steps, config.stale_steps
        )
        ends = nested.to_device(frames(bootstrap_rows(windows, unroll, horizons)), self.device)
        bootstrap = self.policy.model.initial_inference(ends).value.numpy(force=True)
        targets = make_targets(
            windows, horizons, bootstrap.reshape(len(rows), -1), self.policy.discount
        )

        notes = {name: note[:, : unroll + 1] for name, note in windows.notes.items()}
        # Reanalysis: the first windows' policy targets come from a search with today's model.
        chosen = np.nonzero(targets.acted[: round((config.reanalyse or 0) * len(rows))])
        if len(chosen[0]):
            legal = notes["legal"][chosen] if "legal" in notes else None
            plan = self.policy.plan(frames(rows[chosen]), legal, self._rng, config.search.noise)
            notes["policy"][chosen] = plan.policy
            if plan.candidates is not None:
                notes["candidates"][chosen] = plan.candidates
        # Past the end the state is absorbing, so the model is trained on random actions there.
        action, ended = notes["move"][:, :-1], ~targets.acted[:, :-1]
        action[ended] = self.policy.actions.random(self._rng, (ended.sum(),))

        observations = frames(rows[:, 0]), frames(rows[:, 1 : unroll + 1])
        search = notes["policy"], notes.get("candidates")
        arrays = *observations, action, *search, np.float32(weights[:, None]), *targets
        return Batch(*nested.to_device(arrays, self.device))

    @torch.no_grad()
    def _tensor_batch(self, replay: TensorReplay, starts: Tensor, weights: Tensor) -> Batch:
        config, states = self.config, self.config.unroll + 1
        windows = replay.windows(starts, self._window)
        rows = windows.rows[:, :states]

        def frames(rows: Tensor) -> Nested:
            return replay.observations(rows.flatten(), config.frame_stack)

        horizons = tensor_horizons(replay.stop - starts, config.return_steps, config.stale_steps)
        targets = self._targets(windows, horizons, frames)

        notes = nested.take(windows.notes, np.s_[:, :states])
        search = notes["policy"], notes.get("candidates")
        if self._reanalysis:
            stored = self._reanalysis[rows]
            search = _where(
                stored.searched & targets.acted, (stored.policy, stored.candidates), search
            )
            value = torch.where(stored.trusted & targets.acted, stored.search_value, targets.value)
            targets = targets._replace(value=value)
        elif count := round((config.reanalyse or 0) * len(rows)):
            # Shapes are fixed, so states past a window's end are searched too, and then ignored.
            acted = targets.acted[:count].flatten()
            legal = (
                notes["legal"][:count].flatten(0, 1) | ~acted[:, None] if "legal" in notes else None
            )
            plan = self.policy.plan_in_tensors(frames(rows[:count]), legal, config.search.noise)
            search = nested.apply(
                lambda old, new: torch.cat([new.unflatten(0, (count, states)), old[count:]]),
                search,
                (plan.policy, plan.candidates),
            )
        random = self.policy.actions.random(TensorGenerator(self.device), (len(rows), states - 1))
        action = _where(targets.acted[:, :-1], notes["move"][:, :-1], random)

        observations = [frames(rows[:, 0]), frames(rows[:, 1:])]
        if self._augments:
            observations = [augment(each, config.shift, config.intensity) for each in observations]
        weight = weights.clamp(min=config.least_weight)[:, None]
        return Batch(observations[0], observations[1], action, *search, weight, *targets)

    def _targets(
        self, windows: TensorWindows, horizons: Tensor, frames: Callable[[Tensor], Nested]
    ) -> Targets[Tensor]:
        """V-trace targets, or n-step returns. `frames` gives the observations at some rows."""
        policy, rows, states = self.policy, windows.rows, self.config.unroll + 1
        if exponent := self.config.trace_exponent:
            value, _, logits, _ = policy.model.initial_inference(frames(rows))
            logits = logits.unflatten(0, rows.shape)[:, :-1]
            traces = (exponent * policy.actions.log_odds(logits, windows.notes["move"])).exp()
            return traced_targets(
                windows, horizons, value.view_as(rows), traces, policy.discount, states
            )
        ends = rows.gather(1, horizons[:, None] + torch.arange(states, device=self.device))
        if self._reanalysis:
            bootstrap = self._reanalysis[ends].value
        else:
            bootstrap = policy.model.initial_inference(frames(ends)).value.view_as(ends)
        return tensor_targets(windows, horizons, bootstrap, policy.discount)


def _where(mask: Tensor, chosen: Nested, otherwise: Nested) -> Nested:
    """`torch.where` for nested tensors whose first axes are the mask's."""

    def choose(a: Tensor, b: Tensor) -> Tensor:
        return torch.where(mask.view(*mask.shape, *[1] * (a.ndim - mask.ndim)), a, b)

    return nested.apply(choose, chosen, otherwise)


def _agree(a: Tensor, b: Tensor) -> Tensor:
    return (a.argmax(-1) == b.argmax(-1)).float()

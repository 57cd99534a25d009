"""MuZero's training: collect by noisy search, then fit the unrolled model to what happened."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deadreckon import ops
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.losses import Batch, Fit, Objective
from deadreckon.agents.muzero.moves import Choices
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.targets import bootstrap_rows, make_targets, return_horizons
from deadreckon.envs.batch import TimeStep
from deadreckon.optim.parameters import adamw
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.optim.updater import Updater
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.priorities import Priorities
from deadreckon.runtime import nested, ranks
from deadreckon.runtime.seeds import generator
from deadreckon.train.protocols import Decision, Values


class MuZero:
    def __init__(self, config: MuZeroConfig, spec: Mapping[str, Any], device: torch.device) -> None:
        self._config, self._device = config, device
        self.policy = Planner(config, spec).to(device)
        self._objective = Objective(config, self.policy).to(device)  # It holds the model too.
        optimizer = adamw(self._objective, config.lr, config.weight_decay)
        schedule = warmup_cosine(optimizer, config.lr_updates, floor=0.1)
        self._update = Updater(self._objective, optimizer, clip=config.clip, schedule=schedule)
        self._rng = generator(config.seed, "muzero", ranks.rank())
        self._priorities = (
            Priorities(config.priority_exponent, seed=config.seed)
            if config.priority_exponent
            else None
        )

    def parts(self) -> dict[str, Any]:
        parts = {"networks": self._objective, "updater": self._update, "learn": self._rng}
        return parts | ({"priorities": self._priorities} if self._priorities else {})

    def explore(
        self, timestep: TimeStep, memory: Any, rng: np.random.Generator, step: int
    ) -> Decision:
        search = self._config.search
        temperatures = search.temperature, search.final_temperature
        temperature = float(np.interp(step, (0, search.temperature_steps), temperatures))
        state, memory = self.policy.perceive(timestep, memory)
        plan = self.policy.plan(state, timestep.legal, rng, search.noise, temperature)
        notes = {"move": plan.move, "policy": plan.policy, "candidates": plan.candidates}
        if self._config.reanalyse and isinstance(moves := self.policy.moves, Choices):
            everything = np.ones((len(state), moves.policy_width), bool)
            notes["legal"] = everything if timestep.legal is None else timestep.legal
        return Decision(
            action=self.policy.moves.to_env(plan.move),
            memory=memory,
            notes={name: note for name, note in notes.items() if note is not None},
            metrics={
                "search/value": float(plan.value.mean()),
                "search/entropy": float(ops.entropy(plan.policy).mean()),
            },
        )

    def learn(self, replay: Replay) -> Values:
        size, steps = self._config.batch_size, self._config.unroll + self._config.return_steps
        if self._priorities:
            windows, weights = self._priorities.sample(replay, size, steps)
        else:
            windows, weights = replay.sample(size, steps), np.ones(size)
        fit = self.fit(replay, windows, weights)
        self._update(fit.loss)
        if self._priorities:
            self._priorities.update(windows.rows[:, 0], fit.value_error.cpu().numpy())
        return {**fit.metrics, "grad_norm": self._update.grad_norm}

    def fit(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Fit:
        """How well the model explains some windows."""
        config, model, unroll = self._config, self.policy.model, self._config.unroll
        ages = replay.rows.stop - windows.rows[:, 0]
        horizons = return_horizons(ages, config.return_steps, config.stale_steps)
        root = self._represent(replay, windows.rows[:, 0])
        with torch.no_grad():
            rows = windows.rows[:, 1 : unroll + 1], bootstrap_rows(windows, unroll, horizons)
            later, far = self._represent(replay, np.hstack(rows)).split([unroll, unroll + 1], dim=1)
            observed = torch.cat([root[:, None], later], dim=1)
            bootstrap = model.scalar(model.predict(far).value).cpu().numpy()
        targets = make_targets(windows, horizons, bootstrap, self.policy.discount)
        notes = {name: note[:, : unroll + 1] for name, note in windows.notes.items()}
        self._reanalyse(notes, observed, targets.acted)
        # After the end every move leads nowhere, so the model is shown all of them there.
        moves, ended = notes["move"][:, :-1], ~targets.acted[:, :-1]
        moves[ended] = self.policy.moves.random(self._rng, (ended.sum(),))
        arrays = (
            moves,
            notes["policy"],
            notes.get("candidates"),
            targets,
            np.float32(weights[:, None]),
        )
        return self._objective(root, Batch(observed, *nested.to_device(arrays, self._device)))

    def _represent(self, replay: Replay, rows: np.ndarray) -> torch.Tensor:
        frames = replay.observations(rows.ravel(), self._config.frame_stack)
        return self.policy.model.represent(nested.to_device(frames, self._device)).unflatten(
            0, rows.shape
        )

    def _reanalyse(self, notes: dict[str, Any], states: torch.Tensor, acted: np.ndarray) -> None:
        """Replace the first windows' policy targets with what the search finds now."""
        chosen = np.nonzero(acted[: round(self._config.reanalyse * len(acted))])
        if len(chosen[0]):
            legal = notes["legal"][chosen] if "legal" in notes else None
            plan = self.policy.plan(states[chosen], legal, self._rng, self._config.search.noise)
            notes["policy"][chosen] = plan.policy
            if plan.candidates is not None:
                notes["candidates"][chosen] = plan.candidates

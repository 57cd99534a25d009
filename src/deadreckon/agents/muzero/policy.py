"""Acting by search in the learned model."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from deadreckon import search
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import Model
from deadreckon.agents.muzero.moves import moves_for
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.history import recent_observations
from deadreckon.runtime import nested
from deadreckon.train.online import spaces_of


class Plan(NamedTuple):
    move: np.ndarray  # [B, ...]
    policy: np.ndarray  # [B, W], over the root's edges.
    value: np.ndarray  # [B]
    candidates: np.ndarray | None  # [B, W, ...]: the move on each edge, if they were sampled.


class _Prefix(NamedTuple):
    """What a node carries for the sake of the value prefix."""

    memory: tuple[torch.Tensor, torch.Tensor]
    total: torch.Tensor  # [B]
    steps: torch.Tensor  # [B], since the last reset.


class Planner(nn.Module):
    def __init__(self, config: MuZeroConfig, spec: Mapping[str, Any]) -> None:
        super().__init__()
        observations, actions = spaces_of(spec)
        self._config = config
        self.moves = moves_for(actions, config.search.samples, config.env)
        self.model = Model(config.model, observations, self.moves, config.frame_stack)
        self.discount = config.discount * (-1 if spec["players"] == 2 else 1)
        """Negative where two take turns: what is good for the next to move is bad for this one."""

    def act(self, timestep: TimeStep, memory: Any, rng: np.random.Generator) -> tuple[Any, Any]:
        state, memory = self.perceive(timestep, memory)
        return self.moves.to_env(self.plan(state, timestep.legal, rng).move), memory

    @torch.no_grad()
    def perceive(self, timestep: TimeStep, memory: Any) -> tuple[torch.Tensor, Any]:
        """The latent state, and the frames to remember."""
        frames = recent_observations(timestep, memory, self._config.frame_stack)
        device = self.model.trunk.weight.device
        return self.model.represent(nested.to_device(frames, device)), frames

    @torch.no_grad()
    def plan(
        self,
        state: torch.Tensor,
        legal: np.ndarray | None,
        rng: np.random.Generator,
        noise: float = 0,
        temperature: float = 0,
    ) -> Plan:
        """Search from latent states [B, latent]."""
        model, settings, codes = self.model, self._config.search, self._config.model.codes
        predicted = model.predict(state)
        logits, legal, candidates = self.moves.propose(predicted.policy, legal, rng)
        width = logits.shape[1] - codes
        if codes:
            legal = np.ones((len(state), width), bool) if legal is None else legal
            legal = np.concatenate([legal, np.zeros((len(state), codes), bool)], axis=1)
        value = model.scalar(predicted.value)
        root = search.Root(logits, value, state, candidates)
        step: Any
        if model.compilable and state.is_cpu:
            step = model.compiled(self.discount, self._config.unroll)
        else:
            root = root._replace(state=(state, self._no_prefix(predicted.memory, value)))
            step = partial(self._step, rng)
        run: Any = partial(search.puct, scaling=settings.scaling, temperature=temperature)
        if settings.rule == "gumbel":
            run = partial(
                search.gumbel, considered=settings.considered, value_scale=settings.value_scale
            )
        found = run(root, step, simulations=settings.simulations, legal=legal, noise=noise, rng=rng)
        return Plan(found.action, found.policy[:, :width], found.value, nested.to_numpy(candidates))

    def _step(self, rng: np.random.Generator, node: Any, move: torch.Tensor) -> search.Step:
        model, (state, prefix) = self.model, node
        state = model.imagine(state, move)
        predicted = model.predict(state, prefix and prefix.memory)
        reward, value = model.scalar(torch.stack([predicted.reward, predicted.value]))
        if prefix:
            reward, prefix = reward - prefix.total, self._carry(prefix, predicted.memory, reward)
        logits, legal, moves = self.moves.propose(predicted.policy, None, rng)
        step = search.Step(
            reward, self.discount, logits, value, (state, prefix), legal, None, moves
        )
        if not self._config.model.codes:
            return step
        # The agent's move earns the expected reward and leads to an afterstate. Only chance's move
        # there takes a time step.
        actions = self.moves.policy_width
        chance, ours = move < actions, torch.arange(logits.shape[1], device=move.device) < actions
        discount, legal = torch.where(chance, 1.0, self.discount), ours != chance[:, None]
        return step._replace(reward=reward * chance, discount=discount, legal=legal, chance=chance)

    def _no_prefix(self, memory: Any, like: torch.Tensor) -> _Prefix | None:
        return memory and nested.apply(torch.zeros_like, _Prefix(memory, like, like))

    def _carry(self, before: _Prefix, memory: Any, total: torch.Tensor) -> _Prefix:
        """The LSTM was trained for as many steps as the unroll, so then it starts over."""
        steps = (before.steps + 1) % self._config.unroll
        keep = steps > 0
        return _Prefix((memory[0] * keep[:, None], memory[1] * keep[:, None]), total * keep, steps)

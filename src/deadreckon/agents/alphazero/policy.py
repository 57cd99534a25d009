"""A tree search whose steps are the game's own moves, and whose leaves a network judges."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.evaluations import Evaluations
from deadreckon.agents.alphazero.network import Network, value_of
from deadreckon.agents.alphazero.rules import rules_for
from deadreckon.arrays import host
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Positions
from deadreckon.games.rules import Rules
from deadreckon.policy.actor import Analysis
from deadreckon.policy.export import Graph
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Array, Nested
from deadreckon.search import Found, Root, Step, Subtrees, gumbel, puct
from deadreckon.train.environment import spaces_of
from deadreckon.types import Spec


class _Node(NamedTuple):
    """What the search keeps of a position."""

    state: Nested
    side: np.ndarray  # 1 if its value is player 0's, and -1 if it is player 1's.


class Planner(nn.Module):
    def __init__(self, config: AlphaZeroConfig, spec: Spec) -> None:
        super().__init__()
        self._config, self._spaces = config, spaces_of(spec)
        self.network = Network(config, self._spaces[0], spec["action_space"]["n"])

    @functools.cached_property
    def rules(self) -> Rules:
        rules, (observations, actions) = rules_for(self._config), self._spaces
        if (rules.observation_space.shape, rules.action_space) != (observations.shape, actions):
            raise InputError(f"This policy was trained on another game than {self._config.env}.")
        return rules

    def choose(self, states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
        """The best move in each state."""
        return self.search(states, rng).action

    def analyse(self, states: Sequence[object], rng: np.random.Generator) -> Analysis:
        found, count = self.search(states, rng), self.rules.game.actions
        return Analysis(
            action=found.action,
            value=searched_value(found),
            actions=np.tile(np.arange(count), (len(states), 1)),
            probabilities=found.policy[:, :count],
            q_values=np.where(_judged(found), found.q, np.nan)[:, :count],
            visits=found.visits[:, :count],
        )

    def search(self, states: Sequence[object], rng: np.random.Generator) -> Found:
        """As well as it can."""
        settings = self._config.search
        if settings.rule == "gumbel":
            return self.gumbel(states, rng, settings.simulations)
        root, legal = self._root(states, rng, known := Evaluations(self.network))
        return puct(
            root,
            functools.partial(self._step, rng, known),
            simulations=settings.simulations,
            legal=legal,
            exploration=settings.exploration,
            solve=True,
        )

    def gumbel(
        self,
        states: Sequence[object],
        rng: np.random.Generator,
        simulations: int,
        noise: float = 0.0,
        trees: Subtrees | None = None,
        known: Evaluations | None = None,
    ) -> Found:
        known = known or Evaluations(self.network)
        settings, (root, legal) = self._config.search, self._root(states, rng, known)
        return gumbel(
            root,
            functools.partial(self._step, rng, known),
            simulations=simulations,
            legal=legal,
            considered=settings.considered,
            noise=noise,
            rng=rng,
            value_scale=settings.value_scale,
            least_spread=settings.least_spread,
            solve=True,
            reuse=trees,
        )

    def graphs(self, observation: Tensor) -> dict[str, Graph]:
        """For export: the network alone, as the rules are the host's to supply."""

        def predict(observation: Tensor) -> dict[str, Tensor]:
            logits, win = self.network(observation)
            return {"prior_logits": logits, "value": value_of(win)}

        return {"": Graph(predict, {"observation": observation})}

    @property
    def _device(self) -> torch.device:
        return next(self.network.heads.parameters()).device

    def _root(
        self, states: Sequence[object], rng: np.random.Generator, known: Evaluations
    ) -> tuple[Root, np.ndarray]:
        positions = self.rules.positions(states, rng)
        if self.rules.batched:
            packed = nested.to_device(self.rules.game.pack(states), self._device)
            positions = positions._replace(state=packed)
        return Root(*self._judge(positions, known)), host(positions.legal) > 0

    def _step(
        self, rng: np.random.Generator, known: Evaluations, parent: _Node, action: Array
    ) -> Step:
        if self.rules.batched:
            positions = self.rules.game.step_batch(parent.state, torch.as_tensor(action))
        else:
            positions = self.rules.step_each(parent.state, host(action), rng)
        logits, value, node = self._judge(positions, known)
        result, legal = host(positions.result), host(positions.legal)
        going, chance = np.isnan(result), None
        if not self.rules.batched and (chance := positions.player[:, 0] == CHANCE).any():
            logits[chance] = np.log(legal[chance].clip(1e-30))
        reward = np.where(going, 0, result) * parent.side
        return Step(reward, going * parent.side * node.side, logits, value, node, legal > 0, chance)

    def _judge(
        self, positions: Positions, known: Evaluations
    ) -> tuple[np.ndarray, np.ndarray, _Node]:
        seen = torch.as_tensor(positions.observation, dtype=torch.float32, device=self._device)
        player = host(positions.player).reshape(len(seen), -1)[:, -1].astype(np.float32)
        turn = torch.as_tensor(player, device=seen.device).view(-1, *[1] * (seen.ndim - 1))
        seen = torch.cat([seen, turn.expand_as(seen[:, :1])], 1)
        logits = np.zeros((len(seen), self.rules.width), np.float32)  # Chance may have more moves.
        value = np.zeros(len(seen), np.float32)
        if len(going := np.flatnonzero(np.isnan(host(positions.result)))):
            found = known(seen[going])
            logits[going, : self.rules.game.actions], value[going] = found[:, :-1], found[:, -1]
        return logits, value, _Node(positions.state, 1 - 2 * player)


def searched_value(found: Found) -> np.ndarray:
    """Of the improved policy. The root's own mean also counts the bad moves that were tried."""
    weights = (found.policy + 1e-30) * _judged(found)
    total = weights.sum(1)
    return np.divide((weights * found.q).sum(1), total, out=found.value.copy(), where=total > 0)


def _judged(found: Found) -> np.ndarray:
    """A proof may settle a move that no simulation has visited."""
    return found.tree.edges["child"][:, 0] > 0

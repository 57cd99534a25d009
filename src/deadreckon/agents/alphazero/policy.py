"""A tree search whose steps are the game's own moves, and whose leaves a network evaluates."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.network import EvaluationCache, PolicyValueNetwork
from deadreckon.agents.alphazero.puzzles import find_clock
from deadreckon.agents.alphazero.rules import rules_for
from deadreckon.arrays import host
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.games.base import CHANCE, Positions
from deadreckon.games.batches import OneByOne, Packed
from deadreckon.games.lookahead import look_ahead
from deadreckon.games.rules import Rules
from deadreckon.ops import select_action
from deadreckon.policy.base import Analysis, Export, Policy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng
from deadreckon.runtime.nested import Array, Nested
from deadreckon.search import Found, Root, Step, Subtrees, gumbel, puct
from deadreckon.types import Spec

# The lines of play that looking ahead may try. Each limit costs about as much as the network does.
_LINES_A_LEAF = 100
_LINES_A_SIMULATION = 40  # At one depth below the root.


class _Node(NamedTuple):
    """What the search keeps of a position."""

    state: Nested
    side: np.ndarray  # 1 if its value is player 0's, and -1 if it is player 1's.


class AlphaZeroPolicy(Policy):
    """Its observations are the game's own states, in a list."""

    config: AlphaZeroConfig

    def __init__(self, config: AlphaZeroConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.network = PolicyValueNetwork(config, spec)

    @functools.cached_property
    def rules(self) -> Rules:
        rules, ours = rules_for(self.config), (self.observation_space.shape, self.action_space)
        if (rules.observation_space.shape, rules.action_space) != ours:
            raise InputError(f"This policy was trained on another game than {self.config.env}.")
        return rules

    @functools.cached_property
    def clock(self) -> Callable[[object], float] | None:
        """In a puzzle, the network sees this of a state in the place of the player to move."""
        return self.network.results and find_clock(self.rules)

    def worth(self, value: Nested) -> Nested:
        """A search's values in the units of the game's results."""
        return self.network.results.inverse(value) if self.network.results else value

    def act(
        self, timestep: TimeStep, carry: Nested, rng: Rng, sample: bool = False
    ) -> tuple[np.ndarray, None]:
        """With `sample`, the move is drawn from the search's improved policy."""
        found = self.search(timestep.observation, rng)
        return select_action(found.policy, 1, rng)[0] if sample else found.action, None

    def analyse(self, timestep: TimeStep, carry: Nested, rng: Rng) -> Analysis:
        states = timestep.observation
        found, count = self.search(states, rng), self.rules.game.actions
        return Analysis(
            action=found.action,
            value=self.worth(searched_value(found)),
            actions=np.tile(np.arange(count), (len(states), 1)),
            probabilities=found.policy[:, :count],
            q_values=np.where(_expanded(found), self.worth(found.q), np.nan)[:, :count],
            visits=found.visits[:, :count],
        )

    def search(self, states: Sequence[object], rng: np.random.Generator) -> Found:
        """The full search of a finished policy: `search.simulations` simulations and no noise."""
        settings, cache, depth = self.config.search, EvaluationCache(self.network), self._lookahead
        width = _LINES_A_SIMULATION * settings.simulations if depth and self.rules.batched else 0
        root, legal, exact = self._root(states, rng, cache, width)
        step = functools.partial(self._step, rng, cache, depth)
        rule = functools.partial(puct, exploration=settings.exploration)
        found = (self._gumbel if settings.rule == "gumbel" else rule)(
            root, step, simulations=settings.simulations, legal=legal, solve=not self.clock
        )
        decided = ~np.isnan(exact)
        found.value[decided], found.q[decided] = exact[decided], (exact[:, None] * legal)[decided]
        return found

    def search_quickly(
        self,
        states: Sequence[object],
        rng: np.random.Generator,
        noise: float = 0.0,
        trees: Subtrees | None = None,
        cache: EvaluationCache | None = None,
    ) -> Found:
        """Gumbel's search with few simulations, for self-play and validation."""
        cache = cache or EvaluationCache(self.network)
        root, legal, _ = self._root(states, rng, cache)
        return self._gumbel(
            root,
            functools.partial(self._step, rng, cache, max(0, self._lookahead - 1)),
            simulations=self.config.search.self_play_simulations,
            legal=legal,
            noise=noise,
            rng=rng,
            solve=not self.clock,  # No result of a puzzle is known to be the best.
            reuse=trees,
        )

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """The network alone, as the rules are the host's to supply."""

        def predict(observation: Tensor) -> dict[str, Tensor]:
            logits, win = self.network(observation)
            return {"prior_logits": logits, "value": self.worth(self.network.value_of(win))}

        return {"": Export(predict, {"observation": timestep.observation})}

    @property
    def _gumbel(self) -> Callable[..., Found]:
        settings = self.config.search
        return functools.partial(
            gumbel,
            considered=settings.considered,
            value_scale=settings.value_scale,
            least_spread=settings.least_spread,
        )

    @property
    def _batches(self) -> OneByOne:
        device = next(self.network.heads.parameters()).device
        return (Packed if self.rules.batched and not self.clock else OneByOne)(self.rules, device)

    @property
    def _lookahead(self) -> int:
        if (given := 0 if self.clock else self.config.search.lookahead) is not None:
            return given
        cheap = (depth for depth in (2, 1) if self.rules.width**depth <= _LINES_A_LEAF)
        return next(cheap, 0) if self.rules.batched else 0

    def _root(
        self,
        states: Sequence[object],
        rng: np.random.Generator,
        cache: EvaluationCache,
        width: int = 0,
    ) -> tuple[Root, np.ndarray, np.ndarray]:
        """With the moves that are left after looking ahead, and the values that it made exact."""
        positions = self._batches.positions(states)
        root = Root(*self._evaluate(positions, rng, cache))
        ahead = look_ahead(self._batches.step, positions, self._lookahead, width)
        return root, host(ahead.legal) > 0, ahead.result * root.state.side

    def _step(
        self,
        rng: np.random.Generator,
        cache: EvaluationCache,
        depth: int,
        parent: _Node,
        action: Array,
    ) -> Step:
        batches = self._batches
        positions = look_ahead(batches.step, batches.step(parent.state, host(action)), depth)
        logits, value, node = self._evaluate(positions, rng, cache)
        legal, ongoing = host(positions.legal), np.isnan(positions.result)
        if (chance := positions.player == CHANCE).any():
            logits[chance] = np.log(legal[chance].clip(1e-30))
        result, discount = positions.result, ongoing * parent.side * node.side
        if results := self.network.results:
            result, discount = results(result), discount * results.discount.item()
        reward = np.where(ongoing, 0, result) * parent.side
        return Step(reward, discount, logits, value, node, legal > 0, chance)

    def _evaluate(
        self, positions: Positions, rng: np.random.Generator, cache: EvaluationCache
    ) -> tuple[np.ndarray, np.ndarray, _Node]:
        logits = np.zeros(positions.legal.shape, np.float32)  # Chance may have more moves.
        value, side = np.zeros(len(logits), np.float32), np.ones(len(logits), np.float32)
        if len(ongoing := np.flatnonzero(np.isnan(positions.result))):
            observation, player = self._batches.observe(
                going := nested.take(positions, ongoing), rng
            )
            last = [*map(self.clock, going.state)] if self.clock else player
            turn = observation.new_tensor(last).view(-1, *[1] * (observation.ndim - 1))
            found = cache(torch.cat([observation, turn.expand_as(observation[:, :1])], 1))
            logits[ongoing, : self.rules.game.actions], value[ongoing] = found[:, :-1], found[:, -1]
            side[ongoing] = 1 - 2 * player
        return logits, value, _Node(positions.state, side)


def searched_value(found: Found) -> np.ndarray:
    """Of the improved policy. The root's own mean also counts the bad moves that were tried."""
    weights = (found.policy + 1e-30) * _expanded(found)
    total = weights.sum(1)
    return np.divide((weights * found.q).sum(1), total, out=found.value.copy(), where=total > 0)


def _expanded(found: Found) -> np.ndarray:
    """The root's moves that have a child node. The solver may add one that has no visits."""
    return found.tree.edges["child"][:, 0] > 0

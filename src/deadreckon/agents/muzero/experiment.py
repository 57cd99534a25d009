"""What the MuZero family adds to an online experiment: self-play, and pictures of chance."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from deadreckon import viz
from deadreckon.agents.muzero.agent import Batch, MuZero
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.games.base import Board
from deadreckon.games.bots import usual_simulations
from deadreckon.games.matches import climb_ladder, tally
from deadreckon.policy.player import rules_for_two, timestep_of
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.environment import maker_for
from deadreckon.train.media import optional
from deadreckon.train.off_policy import build_agent
from deadreckon.train.online import Online
from deadreckon.train.protocols import Outcome
from deadreckon.train.rollouts import run_episodes
from deadreckon.types import Spec, Values

_WINDOWS = 512  # Of replay, that are looked at when a run ends.


class MuZeroExperiment(Online):
    """In a game for two, the agent trains against itself, and is scored against the opponent."""

    _config: MuZeroConfig
    agent: MuZero
    _plays_itself = True

    def __init__(self, config: MuZeroConfig, device: torch.device) -> None:
        super().__init__(config, device, functools.partial(build_agent, MuZero, Planner))

    def evaluate(self) -> Values:
        config, values = self._config, dict(super().evaluate())
        if self._inspected.players == 2 and not config.wrappers and config.frame_stack == 1:
            with optional("ladder of opponents"):
                values["ladder"] = self._ladder_score()
        return values

    def conclude(self, folder: Path) -> Outcome:
        outcome = super().conclude(folder)
        if self._config.model.value_limit and self.policy.model.binned:
            outcome = self._warn_of_clipping(outcome, self._config.model.value_limit)
        games = self._games() if self._inspected.players == 2 else {}
        pictures = self._chance_pictures() if self._config.model.codes else {}
        metrics, media = {**outcome.metrics, **games}, {**outcome.media, **pictures}
        return dataclasses.replace(outcome, metrics=metrics, media=media)

    def _more_spec(self) -> Spec:
        board = isinstance(self._inspected.observation_space, Board)
        layout = {"board": True} if board and self._config.model.declared_layout else {}
        return {"players": self._inspected.players, **layout}

    def _warn_of_clipping(self, outcome: Outcome, limit: float) -> Outcome:
        batch = self._sample_batch()
        sizes = torch.maximum(batch.value[:, :-1].abs(), batch.reward.abs())[batch.acted[:, :-1]]
        # Rounding may carry a target just past a bound that no return passes.
        if not (share := float((sizes > 1.0001 * limit).float().mean())):
            return outcome
        return outcome.warning(
            f"model.value_limit is {limit:g}, and clips {share:.1%} of the targets, which reach "
            f"{float(sizes.max()):.4g}. The agent cannot tell those returns apart. Raise it, or "
            "leave it out, and the range follows the returns."
        )

    def _sample_batch(self) -> Batch:
        count = -(-_WINDOWS // self._config.batch_size)
        return nested.concatenate([self.agent.sample(self._replay) for _ in range(count)])

    def _ladder_score(self) -> float:
        rules, config = rules_for_two(self._maker), self._config

        def player(states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
            return self.policy.act(timestep_of(rules.game, states), None, rng)[0]

        rng = generator(config.seed, "ladder")
        return climb_ladder(rules, player, usual_simulations(rules), config.eval_episodes, rng)

    def _games(self) -> Values:
        config, tallies = self._config, {}
        for opponent in ("random", "mcts"):
            with optional(f"games against {opponent}"):
                returns = run_episodes(
                    self.policy,
                    maker_for(config, opponent),
                    config.test_episodes,
                    split="test",
                    seed=config.seed,
                    limit=config.episode_limit,
                    copies=config.eval_envs or config.envs,
                    # OpenSpiel's bot can crash its process, so it gets one of its own.
                    workers=max(config.workers, opponent == "mcts"),
                ).returns
                tallies[f"against_{opponent}"] = tally(returns)
        return tallies

    def _chance_pictures(self) -> Values:
        @functools.cache
        @torch.no_grad()
        def steps() -> tuple[torch.Tensor, torch.Tensor]:
            """The chance logits and the codes of some real steps."""
            batch = self._sample_batch()
            chance = self.agent.unroll(batch)[0].chance
            assert chance
            return nested.take((chance.chance_logits, chance.codes), batch.acted[:, :-1])

        return {
            "chance/mean_softmax": lambda: viz.mean_softmax(steps()[0]),
            "chance/top_k": lambda: viz.top_k_curve(*steps()),
            "chance/agreement": lambda: viz.argmax_agreement(*steps()),
            "chance/codes_used": lambda: viz.argmax_histogram(steps()[1]),
        }

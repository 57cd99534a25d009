"""What the MuZero family adds to an online experiment: self-play, and pictures of chance."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import torch

from deadreckon import viz
from deadreckon.agents.muzero.agent import MuZero
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.games import openspiel
from deadreckon.runtime import nested
from deadreckon.train.environment import maker_for
from deadreckon.train.media import optional
from deadreckon.train.off_policy import build_agent
from deadreckon.train.online import Online
from deadreckon.train.protocols import Outcome
from deadreckon.train.rollouts import run_episodes
from deadreckon.types import Spec, Values

_CHANCE_WINDOWS = 512


class MuZeroExperiment(Online):
    """In a game for two, the agent trains against itself, and is scored against the opponent."""

    _config: MuZeroConfig
    agent: MuZero

    def __init__(self, config: MuZeroConfig, device: torch.device) -> None:
        self._players = openspiel.players(config.env)
        self_play = openspiel.against(config.env, "self") if self._players == 2 else None
        super().__init__(config, device, self._build, train_env=self_play)
        self.spec = {**self.spec, "players": self._players}

    def conclude(self, folder: Path) -> Outcome:
        outcome = super().conclude(folder)
        games = self._games() if self._players == 2 else {}
        pictures = self._chance_pictures() if self._config.model.codes else {}
        metrics, media = {**outcome.metrics, **games}, {**outcome.media, **pictures}
        return dataclasses.replace(outcome, metrics=metrics, media=media)

    def _build(self, config: MuZeroConfig, spec: Spec, device: torch.device) -> MuZero:
        return build_agent(MuZero, Planner, config, {**spec, "players": self._players}, device)

    def _games(self) -> Values:
        config, tally = self._config, {}
        for opponent in ("random", "mcts"):
            with optional(f"games against {opponent}"):
                returns = run_episodes(
                    self.policy,
                    maker_for(config, openspiel.against(config.env, opponent)),
                    config.test_episodes,
                    split="test",
                    seed=config.seed,
                    limit=config.episode_limit,
                    copies=config.eval_envs or config.envs,
                    # OpenSpiel's bot can crash its process, so it gets one of its own.
                    workers=max(config.workers, opponent == "mcts"),
                ).returns
                results = {"wins": returns > 0, "draws": returns == 0, "losses": returns < 0}
                tally[f"against_{opponent}"] = {k: int(np.sum(v)) for k, v in results.items()}
        return tally

    def _chance_pictures(self) -> Values:
        @functools.cache
        @torch.no_grad()
        def steps() -> tuple[torch.Tensor, torch.Tensor]:
            """The chance logits and the codes of some real steps."""
            count = -(-_CHANCE_WINDOWS // self._config.batch_size)
            batch = nested.concatenate([self.agent.sample(self._replay) for _ in range(count)])
            chance = self.agent.unroll(batch)[0].chance
            assert chance
            return nested.take((chance.chance_logits, chance.codes), batch.acted[:, :-1])

        return {
            "chance/mean_softmax": lambda: viz.mean_softmax(steps()[0]),
            "chance/top_k": lambda: viz.top_k_curve(*steps()),
            "chance/agreement": lambda: viz.argmax_agreement(*steps()),
            "chance/codes_used": lambda: viz.argmax_histogram(steps()[1]),
        }

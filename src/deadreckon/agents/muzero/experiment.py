"""What the MuZero family adds to an online experiment: self-play, and pictures of chance."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deadreckon import viz
from deadreckon.agents.muzero.agent import MuZero
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.games import openspiel
from deadreckon.train.evaluation import play
from deadreckon.train.online import Online
from deadreckon.train.protocols import Outcome, Values


class MuZeroExperiment(Online):
    """In a game for two, the agent trains against itself, and is scored against the opponent."""

    _config: MuZeroConfig

    def __init__(self, config: MuZeroConfig, device: torch.device) -> None:
        self._players = openspiel.players(config.env)
        self_play = openspiel.against(config.env, "self") if self._players == 2 else None
        super().__init__(config, device, self._build, train_env=self_play)
        self.spec: Any = {**self.spec, "players": self._players}

    def conclude(self, folder: Path) -> Outcome:
        outcome = super().conclude(folder)
        games = self._games() if self._players == 2 else {}
        pictures = self._chance_pictures() if self._config.model.codes else {}
        metrics, media = {**outcome.metrics, **games}, {**outcome.media, **pictures}
        return dataclasses.replace(outcome, metrics=metrics, media=media)

    def _build(self, config: MuZeroConfig, spec: Mapping[str, Any], device: torch.device) -> MuZero:
        self._muzero = MuZero(config, {**spec, "players": self._players}, device)
        return self._muzero

    def _games(self) -> Values:
        config, tally = self._config, {}
        starts: Any = {"split": "test", "seed": config.seed, "limit": config.episode_limit}
        starts["workers"] = config.workers
        for opponent in ("random", "mcts"):
            env = openspiel.against(config.env, opponent)
            signs = np.sign(play(self.policy, env, config.test_episodes, **starts).returns)
            results = {"wins": 1, "draws": 0, "losses": -1}
            tally[f"against_{opponent}"] = {k: int((signs == v).sum()) for k, v in results.items()}
        return tally

    @torch.no_grad()
    def _chance_pictures(self) -> Values:
        config = self._config
        windows = self._replay.sample(512, config.unroll + config.return_steps)
        fit = self._muzero.fit(self._replay, windows, np.ones(512))
        assert fit.chance is not None
        logits, codes = fit.chance
        return {
            "chance/mean_softmax": viz.mean_softmax(logits),
            "chance/top_k": viz.top_k_curve(logits, codes),
            "chance/agreement": viz.argmax_agreement(logits, codes),
            "chance/codes_used": viz.argmax_histogram(codes),
        }

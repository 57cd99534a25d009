"""A run of AlphaZero: self-play, then the updates owed. Its score is from games against MCTS."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from deadreckon.agents.alphazero.agent import AlphaZero
from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.agents.alphazero.rules import rules_for
from deadreckon.agents.alphazero.self_play import SelfPlay
from deadreckon.envs import spaces
from deadreckon.games.bots import bot, usual_simulations
from deadreckon.games.environment import drawn
from deadreckon.games.matches import against_bot, climb_ladder, play_match, points, tally
from deadreckon.policy.saved import SavedPolicy
from deadreckon.replay.buffer import Replay, check_fits
from deadreckon.run.media import Video
from deadreckon.runtime.seeds import generator
from deadreckon.stats import success_interval
from deadreckon.train.environment import inspect_env, maker_for
from deadreckon.train.learner import build_learner
from deadreckon.train.protocols import Outcome
from deadreckon.train.rl import naming_what_to_lower
from deadreckon.types import StateDict, Values

_log = logging.getLogger("deadreckon")


class AlphaZeroExperiment:
    """Steps are moves of self-play."""

    def __init__(self, config: AlphaZeroConfig, device: torch.device) -> None:
        rules, self._config = rules_for(config), config
        self.env_resolved = inspect_env(maker_for(config)).arguments
        self.total, self.stride = config.steps, config.envs * config.moves
        self.spec = {
            "observation_space": spaces.describe(rules.observation_space),
            "action_space": spaces.describe(rules.action_space),
        }
        check_fits(config.replay_size, np.zeros(rules.observation_space.shape, np.float32))
        self.agent = build_learner(AlphaZero, AlphaZeroPolicy, config, self.spec, device)
        self.policy = self.agent.policy
        self.policy.rules = rules
        if config.symmetries:
            _ = self.agent.symmetries  # A false one is refused before there is a folder.
        if not config.updates_by(math.ceil(self.total / self.stride) * self.stride):
            _log.warning("Nothing will be learned: the warm-up takes %d steps.", config.warmup)
        self._games = SelfPlay(self.policy, config)
        self._replay = Replay(config.replay_size, seed=config.seed)

    def parts(self) -> StateDict:
        return {**self.agent.parts(), "games": self._games, "replay": self._replay}

    def advance(self, step: int) -> Values:
        config = self._config
        with naming_what_to_lower(config):
            values = dict(self._games.play(self._replay))
            for _ in range(config.updates_by(step) - config.updates_by(step - self.stride)):
                values |= self.agent.learn(self._replay)
        return values

    def evaluate(self) -> Values:
        config, policy = self._config, self.policy

        def player(states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
            return policy.search_quickly(states, rng).action

        strongest, rng = _opponent_simulations(policy, config), generator(config.seed, "validation")
        return {"score": climb_ladder(policy.rules, player, strongest, config.eval_episodes, rng)}

    def conclude(self, folder: Path) -> Outcome:
        return _evaluate(self.policy, self._config)

    def close(self) -> None:
        """Nothing is held open."""


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With the run's own games and seed, this repeats its final score."""
    config = dataclasses.replace(
        saved.config,
        test_episodes=episodes or saved.config.test_episodes,
        seed=saved.config.seed if seed is None else seed,
        video=video,
    )
    return _evaluate(saved.module, config)


def _evaluate(policy: AlphaZeroPolicy, config: AlphaZeroConfig) -> Outcome:
    rules, rng, games = policy.rules, generator(config.seed, "test"), config.test_episodes
    simulations = _opponent_simulations(policy, config)
    starts = [rules.start(rng) for _ in range(games)]
    shown = starts[:1]
    results = play_match(rules, (policy.choose, bot(rules, simulations)), starts, rng, shown)
    metrics = {"episodes": games, "against_mcts": tally(results)}
    if count := min(games, config.random_episodes):
        metrics["against_random"] = tally(against_bot(rules, policy.choose, 0, count, rng))

    def video() -> Video:
        return Video(np.stack([drawn(rules.game.render(state)) for state in shown]), fps=1)

    return Outcome(
        score=points(results),
        interval=success_interval(points(results) * games, games),
        measure=f"share of the points in {games} game{'s' * (games > 1)} "
        f"against MCTS with {simulations:,} simulations",
        metrics=metrics,
        media={"episode": video} if config.video else {},
    )


def _opponent_simulations(policy: AlphaZeroPolicy, config: AlphaZeroConfig) -> int:
    return config.mcts_simulations or usual_simulations(policy.rules)

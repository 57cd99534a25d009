"""AlphaZero's trainer: it collects by self-play, and is scored against MCTS or by its results."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from deadreckon.agents.alphazero.agent import AlphaZero
from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.agents.alphazero.policy import AlphaZeroPolicy
from deadreckon.agents.alphazero.rules import rules_for
from deadreckon.agents.alphazero.self_play import SelfPlay
from deadreckon.envs import spaces
from deadreckon.envs.vector import Envs
from deadreckon.errors import InputError
from deadreckon.games.bots import Player, bot, usual_simulations
from deadreckon.games.environment import drawn
from deadreckon.games.matches import against_bot, climb_ladder, play_match, points, tally
from deadreckon.games.rules import Rules
from deadreckon.policy.player import moves_of
from deadreckon.policy.saved import SavedPolicy
from deadreckon.run.media import Video
from deadreckon.runtime.seeds import generator
from deadreckon.stats import mean_interval, success_interval
from deadreckon.train.environment import inspect_env, maker_for
from deadreckon.train.evaluation import for_testing
from deadreckon.train.online import OnlineTrainer
from deadreckon.train.trainer import Outcome
from deadreckon.types import Spec, StateDict, Values


class SelfPlayTrainer(OnlineTrainer):
    """Steps are moves, which are made on the game's own states and not in environments."""

    config: AlphaZeroConfig

    def __init__(self, config: AlphaZeroConfig, device: torch.device) -> None:
        super().__init__(config, device, AlphaZeroPolicy, AlphaZero)

    @property
    def envs(self) -> Envs:
        raise InputError("alphazero plays by the rules of its game, and has no environments.")

    def validate(self) -> Values:
        config, rules = self.config, self.policy.rules
        rng = generator(config.seed, "validation")
        if rules.players == 1:
            return {"score": _alone(rules, self._quick_moves, config.eval_episodes, rng).score}
        strongest = _opponent_simulations(self.policy, config)
        return {
            "score": climb_ladder(rules, self._quick_moves, strongest, config.eval_episodes, rng)
        }

    def revalidate(self) -> Outcome:
        config, rng = self.config, generator(self.config.seed, "revalidation")
        games, simulations = 2 * config.eval_episodes, _opponent_simulations(self.policy, config)
        if self.policy.rules.players == 1:
            return _alone(self.policy.rules, self._quick_moves, games, rng)
        share = points(against_bot(self.policy.rules, self._quick_moves, simulations, games, rng))
        return Outcome(share, success_interval(share * games, games), "share of the points")

    def test(self, folder: Path) -> Outcome:
        return _evaluate(self.policy, self.config)

    def _open(self, plays_itself: bool) -> Spec:
        rules = rules_for(self.config)
        self.env_resolved = inspect_env(maker_for(self.config), self.config).arguments
        return {
            "observation_space": spaces.describe(rules.observation_space),
            "action_space": spaces.describe(rules.action_space),
            "players": rules.players,
        }

    def _make_collector(self) -> SelfPlay:
        return SelfPlay(self.policy, self.config)

    def _collecting_parts(self) -> StateDict:
        return {"games": self.collector}

    def _collect(self, step: int) -> Values:
        return self.collector.play(self._keep)

    def _quick_moves(self, states: Sequence[object], rng: np.random.Generator) -> np.ndarray:
        return self.policy.search_quickly(states, rng).action


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With the run's own games and seed, this repeats its final score."""
    return _evaluate(saved.module, for_testing(saved.config, episodes, seed, video), saved.sample)


def _evaluate(policy: AlphaZeroPolicy, config: AlphaZeroConfig, sample: bool = False) -> Outcome:
    player = partial(moves_of, policy, policy.rules.game, sample=sample)
    rules, rng, games = policy.rules, generator(config.seed, "test"), config.test_episodes
    shown: list[object] = []
    random_games = min(games, config.random_episodes)
    if rules.players == 1:
        outcome = _alone(rules, player, games, rng, shown)
        if random_games:
            random = _alone(rules, bot(rules, 0), random_games, generator(config.seed, "test"))
            outcome = outcome.with_metrics(random_score=random.score)
    else:
        simulations = _opponent_simulations(policy, config)
        results = against_bot(rules, player, simulations, games, rng, shown)
        outcome = Outcome(
            score=points(results),
            interval=success_interval(points(results) * games, games),
            measure=f"share of the points in {games} game{'s' * (games > 1)} "
            f"against MCTS with {simulations:,} simulations",
            metrics={"episodes": games, "against_mcts": tally(results)},
        )
        if random_games:
            random_results = against_bot(rules, player, 0, random_games, rng)
            outcome = outcome.with_metrics(against_random=tally(random_results))

    def video() -> Video:
        return Video(np.stack([drawn(rules.game.render(state)) for state in shown]), fps=1)

    return replace(outcome, media={"episode": video}) if config.video else outcome


def _alone(
    rules: Rules, player: Player, games: int, rng: np.random.Generator, shown: list | None = None
) -> Outcome:
    results = play_match(rules, [player], [rules.start(rng) for _ in range(games)], rng, shown)
    return Outcome(
        score=float(results.mean()),
        interval=mean_interval(results) if games > 1 else None,
        measure=f"mean result of {games} game{'s' * (games > 1)}",
        metrics={"episodes": games},
    )


def _opponent_simulations(policy: AlphaZeroPolicy, config: AlphaZeroConfig) -> int:
    return config.mcts_simulations or usual_simulations(policy.rules)

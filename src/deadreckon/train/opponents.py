"""How a policy that has trained against itself does against bots."""

from functools import partial

from deadreckon.config.training import RLConfig
from deadreckon.games.bots import usual_simulations
from deadreckon.games.matches import climb_ladder, tally
from deadreckon.policy.base import Policy
from deadreckon.policy.player import moves_of, rules_for_two
from deadreckon.runtime.seeds import generator
from deadreckon.train.environment import maker_for
from deadreckon.train.episodes import run_episodes
from deadreckon.train.media import optional
from deadreckon.types import Values


def ladder_score(policy: Policy, config: RLConfig) -> Values:
    """It needs a policy that judges a position on its own."""
    if not config.wrappers and config.frame_stack == 1:
        with optional("ladder of opponents"):
            rules, rng = rules_for_two(maker_for(config)), generator(config.seed, "ladder")
            player, strongest = partial(moves_of, policy, rules.game), usual_simulations(rules)
            return {"ladder": climb_ladder(rules, player, strongest, config.eval_episodes, rng)}
    return {}


def against_bots(policy: Policy, config: RLConfig) -> Values:
    tallies = {}
    for opponent in ("random", "mcts"):
        with optional(f"games against {opponent}"):
            played = run_episodes(
                policy,
                maker_for(config, opponent),
                config.test_episodes,
                split="test",
                seed=config.seed,
                limit=config.episode_limit,
                copies=config.eval_envs or config.envs,
                # OpenSpiel's bot can crash its process, so it gets one of its own.
                workers=max(config.workers, opponent == "mcts"),
            )
            tallies[f"against_{opponent}"] = tally(played.returns)
    return tallies

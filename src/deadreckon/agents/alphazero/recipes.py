"""AlphaZero in the catalogue."""

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.training import OFF_POLICY_SMOKE
from deadreckon.types import Settings

_IN_A_PUZZLE = {
    "eval_episodes": 64,
    "test_episodes": 100,
    "search.least_spread": 0.02,
    # With no opponent to refute it, a value that is too high keeps itself up, and puts off the end.
    "td_lambda": 0.95,
}


def _paced(steps: int) -> Settings:
    """Replay is short, as old positions bear the targets of a weaker player."""
    return {
        "envs": 512 if steps >= 500_000 else 256,
        "replay_size": max(10_000, steps // 4),
        "eval_every": max(1, steps // 5),
        "save_every": min(20_000, max(1, steps // 5)),
    }


ALPHAZERO = Recipe(
    summary="Self-play with a search that follows the true rules. For games and puzzles.",
    defaults=AlphaZeroConfig(),
    trainer=lazy("deadreckon.agents.alphazero.trainer:SelfPlayTrainer"),
    policy=lazy("deadreckon.agents.alphazero.policy:AlphaZeroPolicy"),
    evaluate=lazy("deadreckon.agents.alphazero.trainer:evaluate_saved"),
    deploy=lazy("deadreckon.agents.alphazero.loaded:LoadedPlayer"),
    length=lazy("deadreckon.agents.alphazero.rules:usual_steps"),
    paced=_paced,
    for_env=lambda facts: _IN_A_PUZZLE if facts.get("players") == 1 else {},
    smoke={
        **OFF_POLICY_SMOKE,
        "moves": 2,
        "batch_size": 16,
        "lr_updates": 100,
        "mcts_simulations": 10,
        "model": {"blocks": 1, "channels": 8, "hidden": 16},
        "search": {"simulations": 8, "self_play_simulations": 4},
    },
)

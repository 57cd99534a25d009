"""AlphaZero in the catalogue."""

from deadreckon.agents.alphazero.config import AlphaZeroConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.training import ONLINE_SMOKE
from deadreckon.types import Settings


def _paced(steps: int) -> Settings:
    """Replay is short, as old positions bear the targets of a weaker player."""
    return {
        "envs": 512 if steps >= 500_000 else 256,
        "replay_size": max(10_000, steps // 4),
        "eval_every": max(1, steps // 5),
        "save_every": min(20_000, max(1, steps // 5)),
    }


ALPHAZERO = Recipe(
    summary="Self-play with a search that follows the true rules. For games for two.",
    defaults=AlphaZeroConfig(),
    experiment=lazy("deadreckon.agents.alphazero.experiment:AlphaZeroExperiment"),
    policy=lazy("deadreckon.agents.alphazero.policy:AlphaZeroPolicy"),
    policy_in={"": "model.policy."},
    assess=lazy("deadreckon.agents.alphazero.experiment:evaluate_saved"),
    deploy=lazy("deadreckon.agents.alphazero.actor:GameActor"),
    length=lazy("deadreckon.agents.alphazero.rules:usual_steps"),
    paced=_paced,
    smoke={
        **ONLINE_SMOKE,
        "moves": 2,
        "batch_size": 16,
        "lr_updates": 100,
        "mcts_simulations": 10,
        "model": {"blocks": 1, "channels": 8, "hidden": 16},
        "search": {"simulations": 8, "self_play_simulations": 4},
    },
)

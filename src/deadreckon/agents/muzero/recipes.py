"""The MuZero family in the catalogue: one agent, and the choices that make each member."""

import math
from collections.abc import Mapping

from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import override
from deadreckon.config.training import ATARI_100K, OFF_POLICY_SMOKE
from deadreckon.types import Settings


def _paced(steps: int) -> Settings:
    """A short run updates more often, so that it still makes enough updates to learn."""
    return {
        "updates_per_step": min(0.5, max(0.04, round(17.8 / steps**0.5, 3))),
        "log_every": math.ceil(steps / 100),
        "eval_every": math.ceil(steps / 10),
        "save_every": min(20_000, math.ceil(steps / 10)),
    }


def _budget(steps: int, envs: int, updates: int) -> Settings:
    warmup = 1_000
    return {
        "steps": steps,
        "envs": envs,
        "warmup": warmup,
        "replay_size": min(steps, 200_000),
        "updates_per_step": updates / (steps - warmup),
        "search.temperature_steps": steps * 2 // 3,
        "eval_every": steps // 3,
    }


_GUMBEL = {"search.rule": "gumbel", "search.noise": 1.0, "search.simulations": 8}
# The papers' way to learn, from which the recipes for two players and for Atari start.
_PLAIN = {
    "normalise_observations": False,
    "trace_exponent": 0.0,
    "hold": 0.0,
    "uniform_mix": 0.0,
    "reanalyse_every": 0,
    "model.ema": 0.0,
    "model.unbiased": False,
    "search.value_scale": 0.1,
    "lr": 3e-3,
}
_PAPER = {
    **_PLAIN,
    "unroll": 5,
    "return_steps": 10,
    "model.code_choice": "encoder",
    "search.scaling": "min-max",
    "search.shrink": 1.0,
    "search.chance_baseline": False,
}
_NO_CONSISTENCY = {"consistency_weight": 0.0}
_WIDE = {"model.latent": 128, "model.hidden": 128, "model.head": 64}
_BOARD = {
    **_PLAIN,
    "search.simulations": 16,
    "discount": 1.0,
    "consistency_weight": 1.0,
    "unroll": 2,
    "batch_size": 192,
    "model.value_limit": 1.0,
    "model.bins": 3,
    "test_episodes": 200,
    "eval_episodes": 50,
}
# A value is that of the play in replay. So replay is short, and the play nearly greedy: random
# openings do the exploring.
_FRESH = {"replay_size": 30_000, "search.noise": 0.7}
_TIC_TAC_TOE = {
    **_BOARD,
    **_WIDE,
    **_budget(600_000, 128, 16_000),
    **_FRESH,
    "return_steps": 1,
    "model.move_scale": 1.5,
    "search.value_scale": 0.05,
}
_CONNECT_FOUR = {
    **_BOARD,
    **_budget(800_000, 256, 25_000),
    "replay_size": 150_000,
    "batch_size": 128,
    "unroll": 1,  # The model's state is the board, so one step teaches it all.
    "return_steps": 3,
    "value_weight": 2.0,
    "consistency_weight": 20.0,  # One wrong cell hardly changes a board's cosine similarity.
    "model.network": "stones",
    "model.channels": 12,
    "model.hidden": 192,
    "search.least_spread": 0.5,
}
# Chance does the exploring, so the play is nearly greedy and returns need no correction.
_2048 = {
    **_GUMBEL,
    "steps": 800_000,
    "envs": 128,
    "updates_per_step": 0.015,
    "batch_size": 128,
    "replay_size": 50_000,
    "reanalyse_every": 0,
    "discount": 0.997,
    "unroll": 1,
    "return_steps": 5,
    "trace_exponent": 0.0,
    "uniform_mix": 0.0,
    "consistency_weight": 20.0,  # One wrong cell hardly changes a board's cosine similarity.
    "model.network": "board",
    "model.channels": 96,
    "model.head": 64,
    "model.move_scale": 0.5,
    "search.simulations": 12,
    "search.value_scale": 0.1,
    "search.noise": 0.1,
}
# Random steps seldom carry a paddle far enough. Short holds do, and so does a nearly greedy search
# in the newest weights, whose errors change from update to update but agree along a path.
_MINATAR = {
    **_WIDE,
    **_GUMBEL,
    "steps": 500_000,
    "updates_per_step": 0.06,
    "replay_size": 300_000,
    "discount": 0.97,
    "batch_size": 64,
    "lr": 1e-3,
    "unroll": 2,
    "return_steps": 4,
    "priority_exponent": 0.5,
    "consistency_weight": 0.5,
    "hold": 0.04,
    "hold_steps": 350_000,
    "least_hold": 0.0,
    "longest_hold": 10,
    "uniform_mix": 0.05,
    "model.ema": 0.0,
    "model.views": 2,
    "search.simulations": 6,
    "search.value_scale": 0.1,
    "search.noise": 0.2,
}
_ATARI = {
    "model.network": "residual",
    "model.blocks": 1,
    "model.channels": 32,
    "frame_stack": 4,
    "envs": 8,
    "replay_size": 120_000,
    "updates_per_step": 0.25,
    "batch_size": 64,
    "lr": 1e-3,
}
# The network and the recipe of EfficientZero V2. docs/agents/muzero.md has our departures.
_EFFICIENTZERO_ATARI = {
    **_PLAIN,
    **_GUMBEL,
    "envs": 8,
    "unroll": 5,
    "search.simulations": 16,
    "model.head": 32,
    "model.network": "efficientzero",
    "model.blocks": 1,
    "model.channels": 64,
    "model.hidden": 512,
    "model.projection": 1_024,
    "model.bins": 601,
    "model.value_limit": 58_705.0,  # Scaled, it is 300, so that bins lie on whole numbers.
    "precision": "mixed",
    "search.considered": 4,
    "search.least_spread": 0.01,
    "discount": 0.997**4,
    "return_steps": 5,
    "reanalyse_every": 200,
    "search_values_after": 30_000,
    "shift": 4,
    "intensity": 0.05,
    "priority_exponent": 1.0,
    "priority_correction": 1.0,
    "least_weight": 0.1,
    "batch_size": 256,
    "updates_per_step": 120_000 / 98_000,
    "optimizer": "sgd",
    "lr": 0.2,
    "lr_updates": 100_000,
    "lr_drop": 0.1,
    "value_weight": 0.5,
    "consistency_weight": 5.0,
}
_GAMES_OF_18_ACTIONS = (
    *("Alien", "BankHeist", "BattleZone", "Boxing", "ChopperCommand", "Frostbite", "Hero"),
    *("Jamesbond", "Kangaroo", "Krull", "PrivateEye", "RoadRunner", "Seaquest"),
)
_EFFICIENTZERO_GAMES: dict[str, Settings] = {
    **{f"Atari100k/{game}": {"search.considered": 8} for game in _GAMES_OF_18_ACTIONS},
    "Atari100k/Freeway": {"search.considered": 2, "search.simulations": 4},  # It has 3.
}
_SMOKE = {
    **OFF_POLICY_SMOKE,
    "batch_size": 8,
    "unroll": 2,
    "return_steps": 3,
    "updates_per_step": 0.1,
    "search.simulations": 4,
    # Fixed, so that an extended run ends as an unbroken one does.
    "lr_updates": 25_000,
    "hold_steps": 400,
    "search.temperature_steps": 50_000,
}


def _member(
    summary: str, choices: Settings, tuned: Mapping[str, Settings], atari_100k: Settings = _ATARI
) -> Recipe:
    return Recipe(
        summary=summary,
        defaults=override(MuZeroConfig(), {**_paced(MuZeroConfig.steps), **choices}),
        agent="deadreckon.agents.muzero.agent:MuZero",
        policy=lazy("deadreckon.agents.muzero.policy:Planner"),
        # Of the papers, only EfficientZero's has a consistency loss.
        presets={"paper": _PAPER | ({} if "model.value_prefix" in choices else _NO_CONSISTENCY)},
        paced=_paced,
        tuned=tuned,
        families={
            "OpenSpiel": {"hold": 0.0},
            "MinAtar": _MINATAR,
            "ALE": _ATARI,
            "Atari100k": {**ATARI_100K, **atari_100k},
        },
        smoke=_SMOKE,
    )


MUZERO = _member(
    "Plans by tree search in a learned model. For discrete actions.",
    {},
    {"OpenSpiel/2048": _2048},
)
EFFICIENTZERO = _member(
    "MuZero with a value prefix and a consistency loss. For Atari 100k, the recipe of its V2.",
    {"model.value_prefix": True},
    _EFFICIENTZERO_GAMES,
    _EFFICIENTZERO_ATARI,
)
GUMBEL_MUZERO = _member(
    "MuZero that improves with very few simulations, by sequential halving.",
    _GUMBEL,
    {
        "OpenSpiel/tic_tac_toe": _TIC_TAC_TOE,
        "OpenSpiel/connect_four": _CONNECT_FOUR,
    },
)
SAMPLED_MUZERO = _member(
    "MuZero for continuous or very many actions, which it samples at each node.",
    {
        **_GUMBEL,
        "env": "Pendulum-v1",
        "replay_size": 100_000,
        "search.samples": 6,
        "search.simulations": 6,
    },
    {},
)
STOCHASTIC_MUZERO = _member(
    "MuZero for environments with chance, whose outcomes it learns and searches over.",
    {
        **_GUMBEL,
        "env": "OpenSpiel/2048",
        "model.codes": 4,
        # Where the codes miss part of an outcome, the next action leaks it, and a longer unroll
        # would credit that action with the effect of chance.
        "unroll": 1,
        "batch_size": 256,
        # Telling actions apart through the noise takes many tries of each, with short returns.
        "replay_size": 150_000,
        "uniform_mix": 0.1,
        "trace_exponent": 1.0,
        "return_steps": 3,
        "search.simulations": 12,
    },
    {"OpenSpiel/2048": {**_2048, "model.codes": 16}},
)

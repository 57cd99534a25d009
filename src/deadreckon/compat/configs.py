"""Stored settings as today's: each that was added since gets the value that behaves as before."""

import copy

from deadreckon.types import Record, Settings

MUZERO = "muzero", "efficientzero", "gumbel-muzero", "sampled-muzero", "stochastic-muzero"
CLONING = "bc", "diffusion-policy", "act"
IMITATING = *CLONING, "lifelong", "video-action"
ACTING = *MUZERO, "alphazero", "sac", "dqn", "ppo"

_EVERY: Record = {"callback": None, "stop_at": None, "early_evals": 0}
_ACTING: Record = {
    **dict.fromkeys(["eval_env", "encoder", "learner", "pretrained"]),
    "eval_env_kwargs": {},
    "log_info": [],
    "env_kwargs": {},
    "wrappers": [],
    "random_episodes": 20,
    "eval_envs": 50,
    "normalise_observations": False,
    "precision": "fp32",
    "graphs": False,
}
_OFF_POLICY: Record = {"return_steps": 1, "clip_rewards": False}
_MUZERO: Record = {
    **dict.fromkeys(["preset", "hold_steps", "search_values_after", "model.factory"]),
    **dict.fromkeys(["trace_exponent", "hold", "uniform_mix", "intensity", "model.ema"], 0.0),
    **dict.fromkeys(["model.pooling", "model.unbiased", "model.declared_layout"], False),
    "reanalyse_every": 0,
    "reanalyse_batch": 1_024,
    "search_values_age": 5_000,
    "longest_hold": 50,
    "shift": 0,
    "priority_correction": 0.4,
    "least_weight": 0.0,
    "optimizer": "adamw",
    "entropy_weight": 0.0,
    "model.network": "latent",
    "model.code_choice": "encoder",
    "search.shrink": 1.0,
    "search.least_spread": 1e-8,
    "search.chance_baseline": False,
}
_CAMERAS: Record = {
    **dict.fromkeys(["encoder", "ensembling", "vision.backbone", "augment.hook"]),
    "rename": [],
    "disk_cache": 10_000,
    "augment.shift": 0,
    "augment.jitter": 0.0,
    "vision.fine_tune": False,
    "vision.crop": 1.0,
    "vision.keypoints": 32,
}
_LIFELONG: Record = {
    **dict.fromkeys(["chunk", "execute", "vision.size", "head.draws"]),
    "libero_order": 0,
    "relative": True,
    "vision.stages": 4,
    "head.kind": "step",
    "head.width": 256,
    "head.layers": 3,
    "head.modes": 5,
    "head.denoiser": "mlp",
    "head.sampling_steps": 10,
    "head.temperature": 0.7,
    "head.latent": 32,
    "head.kl_weight": 10.0,
    "packnet.reserve": 0.0,
    "packnet.reinitialise": False,
}
_VIDEO_ACTION: Record = {
    "shuffle_buffer": 0,
    "model.keep_aspect": False,
    "model.registers": 0,
    "model.vae": None,
}
_PROCEDURE: Record = {
    "encoder": None,
    "context": 0,
    "keep_overruns": True,
    "model.kind": "diffusion",
    "model.dropout": 0.4,
    "augment.narrow": 0.0,
}
_ADDED: dict[str, Settings] = {
    **dict.fromkeys(MUZERO, _ACTING | _OFF_POLICY | _MUZERO),
    **dict.fromkeys(["sac", "dqn"], _ACTING | _OFF_POLICY | {"normalise_returns": False}),
    **dict.fromkeys(CLONING, {"products": False, "state_noise": 0.0}),  # noqa: RUF024
    "alphazero": _ACTING | _OFF_POLICY | {"model.network": None, "search.lookahead": None},
    "ppo": _ACTING | {"activation": "tanh"},
    "lifelong": _CAMERAS | _LIFELONG,
    "video-action": _CAMERAS | _VIDEO_ACTION,
    "procedure": _PROCEDURE,
}

_ONE_STACK: Record = {
    **dict.fromkeys(["pretrained", "learner", "vision.size"]),
    **{name: [] for name in ("wrappers", "select", "weight")},
    "env_kwargs": {},
    "holdout": True,
    "clean": False,
    "relative": True,
    "limit_jumps": False,
    "state_noise": 0.0,
    "shuffle_buffer": 0,
    "vision.stages": 4,
}
_ALL_HEADS: Record = {
    "head.least_deviation": None,
    "head.sample": False,
    "head.patch": 16,
    "head.frame_weight": 0.5,
}
_LIFELONG_2: Record = {
    "lr_warmup": 0.05,
    "lr_floor": 0.0,
    "memory_windows": None,
    "ewc.per_example": True,
}

# The settings of MuZero's model that each network ignored, and the values that stand for "unset".
_UNSET = {
    "latent": 64,
    "hidden": 128,
    "head": 48,
    "channels": 16,
    "move_scale": 1.0,
    "blocks": 0,
    "kernel": 0,
    "lines": False,
    "pooling": False,
    "value_prefix": False,
}
_USED = {
    "mlp": _UNSET.keys() - {"blocks"},
    "residual": {"blocks", "channels", "head", "move_scale", "value_prefix"},
    "efficientzero": {"blocks", "channels", "hidden", "head", "value_prefix"},
    "board": {"channels", "hidden", "head", "move_scale"},
    "stones": {"channels", "hidden", "move_scale"},
    "custom": set[str](),
}


def to_schema_1(agent: str, stored: Record) -> Record:
    config = copy.deepcopy(stored)
    of_ones_own = {"eval_envs": 50} if "eval_episodes" in config and "envs" in config else {}
    _add(config, {**_EVERY, **_ADDED.get(agent, of_ones_own)})
    config["kept"] = _kept(agent, config)
    config["smoke"] = config.get("keep") == 6 and config.get("save_every") in range(41)
    if agent in MUZERO and isinstance(config["model"], dict):
        _choose_network(config, config["model"])
    if agent == "lifelong" and config.get("method") != "packnet":  # They did nothing there.
        config["packnet"] |= {"reserve": 0.25, "reinitialise": True}
    if _resolved(config).get("class") == "_FirstOf":  # That stood in for a batched simulator.
        del config["env_resolved"]
        config["workers"] = 0
    return config


def to_schema_2(agent: str, stored: Record) -> Record:
    """The imitation agents came to share one stack, and a processor's bfloat16 came into use."""
    config = copy.deepcopy(stored)
    if agent in IMITATING:
        _add(config, _ONE_STACK | (_ALL_HEADS if agent != "video-action" else {"labelling": 0}))
        config["kept"] = [*config.get("kept", ()), "unchecked data"]
    if agent == "lifelong":
        _add(config, {"cache": 64, **_LIFELONG_2})
    if agent in ("lifelong", "procedure"):
        _add(config, {"precision": "fp32"})
    if "envs" in config and "eval_episodes" in config:
        _add(config, {"precision": "fp32", "stop_when_solved": False})
    if config.get("precision") == "mixed" and config.get("device") == "cpu":
        config["precision"] = "fp32"
    return config


def to_schema_3(agent: str, stored: Record) -> Record:
    config = copy.deepcopy(stored)
    if agent in MUZERO:
        _add(config, {"model.views": 0, "least_hold": 0.0, "lr_drop": 1.0})
    if agent == "alphazero":
        _add(config, {"model.rounds": 0})
    if agent in ("dqn", "sac", "xqc"):
        _add(config, {"hindsight": 0.0, "data": [], "data_share": 0.5})
    if agent == "ppo":
        _add(config, {"memory": False, "span": 128, "momentum": 0.9, "kl_weight": 0.0})
    if "envs" in config and "eval_episodes" in config:
        _add(config, {"privileged": False, "symbols": False})
        if _resolved(config).get("class", "Game") == "Game":
            config["kept"] = [*config.get("kept", ()), "games for two"]
    return config


def _add(config: Record, settings: Settings) -> None:
    for name, value in settings.items():
        group, _, last = name.rpartition(".")
        if isinstance(home := config.setdefault(group, {}) if group else config, dict):
            home.setdefault(last, copy.copy(value))


def _kept(agent: str, config: Record) -> list[str]:
    """The ways of earlier releases that no setting chooses, and that the weights depend on."""
    kept = []
    if agent in ("lifelong", "video-action") and config.pop("legacy_data", True):
        kept.append("data as stored")
    if agent == "lifelong" and config.pop("legacy_cameras", True):
        kept.append("square cameras")
    resolved = _resolved(config)
    unknown = resolved.get("class") == "_FirstOf" or (
        not resolved and ":" in str(config.get("env"))
    )
    if "envs" in config and (unknown or "Normalize" in str(resolved.get("wrappers"))):
        kept.append("normalising wrappers")
    return kept


def _resolved(config: Record) -> Record:
    return resolved if isinstance(resolved := config.get("env_resolved"), dict) else {}


def _choose_network(config: Record, model: Record) -> None:
    """Some settings used to overrule others. What won is now the choice, and the rest is unset."""
    network, encoder = model["network"], config["encoder"]
    parts = [encoder, *map(model.get, ("blocks", "kernel", "lines", "value_prefix"))]
    altered = config["wrappers"], config.get("frame_stack", 1) != 1, not model["declared_layout"]
    learning = model.get("codes"), config.get("consistency_weight") == 0
    if model["factory"]:
        network = "custom"
    elif network == "latent" or any(
        {"board": parts, "stones": [*parts, *altered, *learning]}.get(network, [])
    ):
        network = "residual" if model.get("blocks") and not encoder else "mlp"
    used = set(_USED.get(network, _UNSET))
    if model.get("codes") and model["code_choice"] == "encoder":
        used.add("hidden")
    first_layers = [name for name in ("lines", "kernel", "pooling") if model.get(name)]
    used -= set(first_layers if encoder else first_layers[1:])
    model |= {"network": network} | {k: v for k, v in _UNSET.items() if k not in used}

"""A toolkit and agents for decision-making research whose runs resume bit for bit.

Each name is imported on first use, so `import deadreckon` loads no numerical library.
"""

import importlib
import os
from typing import TYPE_CHECKING

import wrapt

from deadreckon.envs.registration import register
from deadreckon.version import __version__

if "DEADRECKON_VERIFY" in os.environ:  # In case the command has dropped verify's PYTHONPATH.
    importlib.import_module("deadreckon.verify.guard").install()

# cuBLAS repeats its results only with this, which torch reads at its first product on a GPU.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

wrapt.register_post_import_hook(register, "gymnasium")  # Whichever is imported first.

_MODULES = {
    "agents": "agents",
    "config": "config",
    "demos": "data.demos",
    "diffusion": "diffusion",
    "games": "games",
    "nested": "runtime.nested",
    "nn": "nn",
    "ops": "ops",
    "ranks": "runtime.ranks",
    "search": "search",
    "stats": "stats",
    "viz": "viz",
}
_HOMES = {
    "api": ["evaluate", "load_policy", "train_agent"],
    "data.batches": ["Batches"],
    "data.cycle": ["Cycle"],
    "replay.buffer": ["Replay"],
    "data.splitting": ["split"],
    "envs.vector": ["Envs"],
    "errors": ["CaptureWarning", "InexactResumeWarning", "InputError", "RunError", "Stopped"],
    "nn.cost": ["model_cost"],
    "nn.language": ["embed_tasks"],
    "nn.normalisers": ["ObservationNormaliser", "ReturnNormaliser"],
    "optim.averaging": ["EMA", "soft_update"],
    "optim.parameters": ["adamw", "frozen"],
    "optim.schedules": ["warmup_cosine"],
    "optim.updater": ["Updater"],
    "run.config": ["config_hash", "plain_config"],
    "run.folder": ["numbered_folder", "read_config"],
    "run.journal": ["read_metrics"],
    "run.media": ["Histogram", "Image", "Video"],
    "run.run": ["Run"],
    "run.trackers": ["TensorBoard", "WandB"],
    "run.weights": ["import_weights", "load_model", "save_model"],
    "runtime.devices": ["pick_device", "pick_precision"],
    "runtime.graphs": ["CUDAGraph"],
    "runtime.seeds": ["preserve_rng", "seed_all"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted([*_MODULES, *_HOME_OF])

if TYPE_CHECKING:
    from deadreckon import agents, config, diffusion, games, nn, ops, search, stats, viz
    from deadreckon.api import evaluate, load_policy, train_agent
    from deadreckon.data import demos
    from deadreckon.data.batches import Batches
    from deadreckon.data.cycle import Cycle
    from deadreckon.data.splitting import split
    from deadreckon.envs.vector import Envs
    from deadreckon.errors import (
        CaptureWarning,
        InexactResumeWarning,
        InputError,
        RunError,
        Stopped,
    )
    from deadreckon.nn.cost import model_cost
    from deadreckon.nn.language import embed_tasks
    from deadreckon.nn.normalisers import ObservationNormaliser, ReturnNormaliser
    from deadreckon.optim.averaging import EMA, soft_update
    from deadreckon.optim.parameters import adamw, frozen
    from deadreckon.optim.schedules import warmup_cosine
    from deadreckon.optim.updater import Updater
    from deadreckon.replay.buffer import Replay
    from deadreckon.run.config import config_hash, plain_config
    from deadreckon.run.folder import numbered_folder, read_config
    from deadreckon.run.journal import read_metrics
    from deadreckon.run.media import Histogram, Image, Video
    from deadreckon.run.run import Run
    from deadreckon.run.trackers import TensorBoard, WandB
    from deadreckon.run.weights import import_weights, load_model, save_model
    from deadreckon.runtime import nested, ranks
    from deadreckon.runtime.devices import pick_device, pick_precision
    from deadreckon.runtime.graphs import CUDAGraph
    from deadreckon.runtime.seeds import preserve_rng, seed_all
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            value = importlib.import_module(f"deadreckon.{_MODULES[name]}")
        elif name in _HOME_OF:
            value = getattr(importlib.import_module(f"deadreckon.{_HOME_OF[name]}"), name)
        else:
            raise AttributeError(f"module 'deadreckon' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__

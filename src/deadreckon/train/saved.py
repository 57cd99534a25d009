"""The policy/ folder, which works without the rest of its run.

policy.json           the agent's name, its config, and what it observes and does
weights.safetensors   as `save_model` writes it
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.run.weights import load_model, save_model
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.train import hub
from deadreckon.train.recipe import Recipe
from deadreckon.train.settings import check_ranges, override

FORMAT = 1


@dataclass(frozen=True)
class SavedPolicy:
    agent: str
    recipe: Recipe
    config: Any
    spec: Mapping[str, Any]
    module: Any  # With the trained weights, in evaluation mode.
    folder: Path


def save_policy(
    folder: Path, module: nn.Module, config: Mapping[str, Any], spec: Mapping[str, Any]
) -> None:
    """`config` is the run's, with the agent's name. A kill leaves the earlier policy whole."""
    save_model(folder / "weights.safetensors", module)
    settings = {key: value for key, value in config.items() if key not in ("agent", "wandb")}
    record = {"format": FORMAT, "agent": config["agent"], "config": settings, "spec": spec}
    files.write_json(folder / "policy.json", record)


def read_policy(path: Path, find: Callable[[str], Recipe], device: torch.device) -> SavedPolicy:
    """Load a policy folder, the one in a run, or the one that hf://OWNER/NAME names.

    `find` gives the recipe for an agent's name.
    """
    path = hub.download_policy(path) if hub.is_on_hub(path) else path
    folder = path if (path / "policy.json").exists() else path / "policy"
    if not (folder / "policy.json").exists():
        why = "does not exist" if not path.exists() else "has no policy.json or policy/policy.json"
        advice = " A run writes its policy along with its first checkpoint."
        raise InputError(f"{path} {why}.{hub.hub_advice(path) or advice}")
    match record := files.read_json(folder / "policy.json"):
        case {"format": int(version)}:
            files.check_format(version, FORMAT, folder)
    match record:
        case {"format": int(), "agent": str(agent), "config": dict(values), "spec": dict(spec)}:
            recipe = find(agent)
        case _:
            raise InputError(f"{folder / 'policy.json'} does not describe a deadreckon policy.")
    config = override(recipe.defaults, values)
    check_ranges(config)
    with preserve_rng():  # Building draws weights that are about to be replaced.
        module = recipe.policy(config, spec)
    load_model(folder / "weights.safetensors", module)
    return SavedPolicy(agent, recipe, config, spec, module.to(device).eval(), folder)


def read_pretrained(path: Path, agent: str, recipe: Recipe) -> SavedPolicy:
    """The policy that a new run of `agent` is to start from."""

    def only(found: str) -> Recipe:
        if found != agent:
            raise InputError(f"--pretrained takes a {agent} run, and this one is {found!r}.")
        return recipe

    return read_policy(path, only, torch.device("cpu"))

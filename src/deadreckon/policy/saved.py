"""The policy/ folder, which works without the rest of its run.

policy.json           the agent's name, its config, and what it observes and does
weights.safetensors   as `save_model` writes it
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deadreckon import files
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import check_ranges, override
from deadreckon.errors import InputError, blaming
from deadreckon.policy import hub
from deadreckon.run.weights import load_model, save_model
from deadreckon.runtime.modules import check_fit
from deadreckon.runtime.seeds import preserve_rng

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
    path = hub.download_policy(path) if files.is_on_hub(path) else path
    folder = path if (path / "policy.json").exists() else path / "policy"
    if not (folder / "policy.json").exists():
        why = "does not exist" if not path.exists() else "has no policy.json or policy/policy.json"
        advice = " A run writes its policy along with its first checkpoint."
        raise InputError(f"{path} {why}.{hub.hub_advice(path) or advice}")
    files.check_inside(
        hub.repository_of(folder) or path, [folder, *(folder / n for n in hub.FILES)]
    )
    match record := files.read_json(folder / "policy.json"):
        case {"format": version}:
            files.check_format(version, FORMAT, folder)
    match record:
        case {"format": _, "agent": str(agent), "config": dict(values), "spec": dict(spec)}:
            recipe = find(agent)
        case _:
            raise InputError(f"{folder / 'policy.json'} does not describe a deadreckon policy.")
    weights = load_model(folder / "weights.safetensors").weights
    with blaming(folder / "policy.json"):
        config = override(recipe.defaults, values)
        check_ranges(config)
        config.check()
        # Building draws weights that are about to be replaced.
        with preserve_rng(), _no_larger_than(weights):
            module = recipe.policy(config, spec)
        check_fit(module.state_dict(), weights, f"The weights in {folder} do not fit policy.json")
        module.load_state_dict(weights)
    return SavedPolicy(agent, recipe, config, spec, module.to(device).eval(), folder)


def read_pretrained(path: Path, agent: str, recipe: Recipe) -> SavedPolicy:
    """The policy that a new run of `agent` is to start from."""

    def only(found: str) -> Recipe:
        if found != agent:
            raise InputError(f"--pretrained takes a {agent} run, and this one is {found!r}.")
        return recipe

    return read_policy(path, only, torch.device("cpu"))


@contextlib.contextmanager
def _no_larger_than(weights: Mapping[str, Any]) -> Iterator[None]:
    """Stops a few bytes of JSON from building a model that fills the memory.

    A parameter is registered before it is filled in, and until then takes no room.
    """
    tensors, thread = list(filter(torch.is_tensor, weights.values())), threading.get_ident()
    numbers, count = 4 * sum(tensor.numel() for tensor in tensors) + 10**6, 4 * len(tensors) + 100

    def tally(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal numbers, count
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            numbers, count = numbers - parameter.numel(), count - 1
            if min(numbers, count) < 0:
                raise InputError("policy.json asks for a far larger model than the weights hold.")

    with nn.modules.module.register_module_parameter_registration_hook(tally):
        yield

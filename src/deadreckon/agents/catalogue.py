"""Every agent by name, and the policies that they saved."""

import pkgutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deadreckon import files
from deadreckon.errors import InputError, unknown
from deadreckon.train.recipe import Recipe

if TYPE_CHECKING:
    import torch

    from deadreckon.train.saved import SavedPolicy

CATALOGUE = {
    "muzero": "deadreckon.agents.muzero.recipes:MUZERO",
    "efficientzero": "deadreckon.agents.muzero.recipes:EFFICIENTZERO",
    "gumbel-muzero": "deadreckon.agents.muzero.recipes:GUMBEL_MUZERO",
    "sampled-muzero": "deadreckon.agents.muzero.recipes:SAMPLED_MUZERO",
    "stochastic-muzero": "deadreckon.agents.muzero.recipes:STOCHASTIC_MUZERO",
    "sac": "deadreckon.agents.offpolicy.recipes:SAC",
    "dqn": "deadreckon.agents.offpolicy.recipes:DQN",
    "lifelong": "deadreckon.agents.lifelong.recipes:LIFELONG",
    "video-action": "deadreckon.agents.video_action.recipes:VIDEO_ACTION",
    "procedure": "deadreckon.agents.procedure.recipes:PROCEDURE",
}


def find_recipe(name: str) -> Recipe:
    """The recipe of a built-in agent, or of one that is named as "package.module:name"."""
    if name not in CATALOGUE and ":" not in name:
        raise unknown("agent", name, CATALOGUE)
    try:
        recipe = pkgutil.resolve_name(CATALOGUE.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the agent {name!r}: {error}.") from error
    if not isinstance(recipe, Recipe):
        raise InputError(f"{name} is a {type(recipe).__name__}, and an agent must be a Recipe.")
    return recipe


def load_policy(
    path: files.PathLike, *, device: "str | torch.device" = "cpu", seed: int = 0
) -> Any:
    """The policy of a run, or of a policy/ folder on its own.

        policy = load_policy("runs/muzero/CartPole-v1/seed-0")
        policy.reset()
        action = policy.act(observation)

    Loading imports nothing that the folder names. For an agent from another package, import its
    module first.
    """
    saved = open_policy(path, device)
    return saved.recipe.deploy(saved, seed=seed)


def open_policy(path: files.PathLike, device: "str | torch.device") -> "SavedPolicy":
    from deadreckon.runtime.devices import pick_device
    from deadreckon.train.saved import read_policy

    return read_policy(Path(path), known_recipe, pick_device(device))


def known_recipe(name: str) -> Recipe:
    """Like `find_recipe`, for a name that came from a file, which may not trigger an import."""
    module, colon, _ = name.partition(":")
    if colon and module not in sys.modules:
        raise InputError(
            f"This folder's agent is defined in the module {module!r}. If you trust it, import it "
            f"first, or on the command line add: --import {module}"
        )
    return find_recipe(name)

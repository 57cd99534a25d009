"""Every agent by name, and the policies that they saved."""

import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deadreckon import files, imports
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import ENCODER
from deadreckon.errors import InputError, blaming, unknown
from deadreckon.policy import trust as consent

if TYPE_CHECKING:
    import torch

    from deadreckon.policy.saved import SavedPolicy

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
    if name not in CATALOGUE:
        imports.make_importable(name.partition(":")[0])
    try:
        recipe = pkgutil.resolve_name(CATALOGUE.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Cannot load the agent {name!r}: {error}.") from error
    if not isinstance(recipe, Recipe):
        raise InputError(f"{name} is a {type(recipe).__name__}, and an agent must be a Recipe.")
    return recipe


def load_policy(
    path: files.PathLike,
    *,
    device: "str | torch.device" = "cpu",
    seed: int = 0,
    trust: bool = False,
) -> Any:
    """The policy of a run, or of a policy/ folder on its own.

        policy = load_policy("runs/muzero/CartPole-v1/seed-0")
        policy.reset()
        action = policy.act(observation)

    Someone else's policy may name an agent in another package, or a text model of its own. Those
    are loaded only with `trust`.
    """
    saved = open_policy(path, device, trust=trust)
    with blaming(saved.folder / "policy.json"):
        return saved.recipe.deploy(saved, seed=seed)


def open_policy(
    path: files.PathLike,
    device: "str | torch.device" = "cpu",
    *,
    trust: bool = False,
    using: Collection[str] = (ENCODER,),
) -> "SavedPolicy":
    """`using` holds the marks of the settings that the caller will act on."""
    from deadreckon.policy.saved import read_policy
    from deadreckon.runtime.devices import pick_device

    def find(agent: str) -> Recipe:
        if not trust:
            consent.require(consent.of_agent(agent), Path(path))
        return find_recipe(agent)

    saved = read_policy(Path(path), find, pick_device(device))
    if not trust:
        consent.require(consent.of_config(saved.config, using), Path(path))
    return saved

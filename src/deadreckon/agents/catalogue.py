"""Every agent by name, and the policies that they saved."""

import functools
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon import files, imports
from deadreckon.config.recipe import Recipe
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError, unknown
from deadreckon.policy.trust import TO_ACT, reach_of, reach_of_agent, require_trust
from deadreckon.types import Settings

if TYPE_CHECKING:
    import torch

    from deadreckon.policy.saved import SavedPolicy, Step

CATALOGUE = {
    "muzero": "deadreckon.agents.muzero.recipes:MUZERO",
    "efficientzero": "deadreckon.agents.muzero.recipes:EFFICIENTZERO",
    "gumbel-muzero": "deadreckon.agents.muzero.recipes:GUMBEL_MUZERO",
    "sampled-muzero": "deadreckon.agents.muzero.recipes:SAMPLED_MUZERO",
    "stochastic-muzero": "deadreckon.agents.muzero.recipes:STOCHASTIC_MUZERO",
    "alphazero": "deadreckon.agents.alphazero.recipes:ALPHAZERO",
    "xqc": "deadreckon.agents.sac.recipe:XQC",
    "sac": "deadreckon.agents.sac.recipe:SAC",
    "dqn": "deadreckon.agents.dqn.recipe:DQN",
    "ppo": "deadreckon.agents.ppo.recipe:PPO",
    "iql": "deadreckon.agents.iql.recipe:IQL",
    "bc": "deadreckon.agents.cloning:BC",
    "diffusion-policy": "deadreckon.agents.cloning:DIFFUSION_POLICY",
    "act": "deadreckon.agents.cloning:ACT",
    "q-chunking": "deadreckon.agents.q_chunking.recipe:Q_CHUNKING",
    "lifelong": "deadreckon.agents.lifelong.recipes:LIFELONG",
    "video-action": "deadreckon.agents.video_action.recipes:VIDEO_ACTION",
    "procedure": "deadreckon.agents.procedure.recipes:PROCEDURE",
}


def find_recipe(name: str) -> Recipe:
    """The recipe of a built-in agent, or of one that is named as "package.module:name"."""
    if not isinstance(name, str):
        raise InputError(
            f"Name the agent, such as 'sac' or 'module:recipe', instead of passing {name!r:.60}. "
            "A subclass of an agent goes in learner=."
        )
    if name in CATALOGUE:
        return pkgutil.resolve_name(CATALOGUE[name])
    if ":" not in name:
        raise unknown("agent", name, CATALOGUE)
    if not isinstance(recipe := imports.resolve(name, "agent"), Recipe):
        raise InputError(f"{name} is a {type(recipe).__name__}, and an agent must be a Recipe.")
    return recipe


def stored_recipe(name: str, folder: files.PathLike, trust: bool) -> Recipe:
    """The recipe that `folder` names, whose module is imported only with consent."""
    if not trust:
        require_trust(reach_of_agent(name), Path(folder))
    return find_recipe(name)


def open_policy(
    path: files.PathLike,
    device: "str | torch.device" = "cpu",
    *,
    trust: bool = False,
    using: Collection[str] = TO_ACT,
    step: "Step" = None,
    settings: Settings | None = None,
) -> "SavedPolicy":
    """`using` holds the marks of the settings that the caller will act on."""
    from deadreckon.policy.saved import read_policy
    from deadreckon.runtime.devices import pick_device

    def approve(config: TrainConfig, typed: Collection[str]) -> None:
        if not trust:
            require_trust(reach_of(config, using, but=typed), Path(path))

    find = functools.partial(stored_recipe, folder=path, trust=trust)
    return read_policy(
        Path(path), find, pick_device(device), step=step, settings=settings, approve=approve
    )

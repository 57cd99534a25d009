"""The policy/ folder, which works without the rest of its run.

policy.json           the agent's name, its config, and what it observes and does
weights.safetensors   as `save_model` writes it

A run's best/ folder is one too. So is last/, which a run has if it handed over an earlier policy.
"""

import contextlib
import numbers
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from deadreckon import compat, files
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import (
    ENCODER,
    NETWORK,
    OBJECT,
    check_ranges,
    dotted,
    marked,
    names_of,
    override,
)
from deadreckon.config.training import RLConfig, TrainConfig
from deadreckon.errors import InputError, blaming
from deadreckon.imports import Reference, is_lost, same_object
from deadreckon.policy import hub
from deadreckon.policy.paths import with_paths, without_paths
from deadreckon.policy.teams import build_policy
from deadreckon.redaction import REDACTED
from deadreckon.run.checkpoints import read_part
from deadreckon.run.config import differences, flatten, plain_config
from deadreckon.run.weights import load_model, save_model
from deadreckon.runtime.modules import check_fit
from deadreckon.runtime.seeds import preserve_rng
from deadreckon.types import Record, Settings, Spec, StateDict

FORMAT = 1

Step = int | Literal["best", "last"] | None


@dataclass(frozen=True)
class SavedPolicy:
    agent: str
    recipe: Recipe
    config: Any  # Of the recipe's own class.
    spec: Spec
    module: Any  # The recipe's policy, with the trained weights, in evaluation mode.
    folder: Path
    changed: Collection[str] = ()  # The settings that were changed at loading, and perhaps "step".
    sample: bool = False  # Whether it is to draw its actions.

    def sampling(self, sample: bool) -> "SavedPolicy":
        if sample and not getattr(self.module, "can_sample", False):
            raise InputError(
                f"This {self.agent} policy has no distribution to draw its actions from."
            )
        return replace(self, sample=sample)


def save_policy(
    folder: Path, module: nn.Module, config: Settings, spec: Spec, **about: object
) -> None:
    """`config` is the run's, with the agent's name. A kill leaves the earlier policy whole."""
    save_model(folder / "weights.safetensors", module)
    settings = {key: value for key, value in config.items() if key not in ("agent", "wandb")}
    if arguments := settings.get("env_kwargs"):  # Whoever evaluates it may need no key.
        settings["env_kwargs"] = {k: v for k, v in arguments.items() if v != REDACTED}
    record = {"format": FORMAT, "agent": config["agent"], "config": settings, "spec": spec}
    files.write_json(folder / "policy.json", without_paths(record | about))


def find_policy(path: Path, step: Step = None) -> tuple[Path, Record]:
    """A policy folder and its policy.json, from that folder, its run, or hf://OWNER/NAME."""
    path = hub.download_policy(path) if files.is_on_hub(path) else path
    folder = path if (path / "policy.json").exists() else path / "policy"
    if not (folder / "policy.json").exists():
        why = "does not exist" if not path.exists() else "has no policy.json or policy/policy.json"
        advice = " A run writes its policy along with its first checkpoint."
        raise InputError(f"{path} {why}.{hub.hub_advice(path) or advice}")
    if step == "last" and (path / "last" / "policy.json").exists():
        folder = path / "last"
    if step == "best" and not (folder := path / "best").joinpath("policy.json").exists():
        raise InputError(
            f"{path} has no best/ policy. A run keeps one if it validates while it trains, which "
            "eval_every=0 turns off. lifelong and procedure keep none."
        )
    files.check_inside(
        hub.repository_of(folder) or path, [folder, *(folder / n for n in hub.FILES)]
    )
    match record := files.read_json(folder / "policy.json"):
        case {"format": version}:
            files.check_format(version, FORMAT, folder)
    match record:
        case {"step": earlier} if step == "last":
            raise InputError(f"{folder} is the policy of step {earlier}. The last is in its run.")
        case {"format": _, "agent": str(), "config": dict(), "spec": dict()}:
            config = compat.upgrade_config(record["agent"], record["config"])
            return folder, with_paths(record | {"config": config}, folder)
    raise InputError(f"{folder / 'policy.json'} does not describe a deadreckon policy.")


def read_policy(
    path: Path,
    find: Callable[[str], Recipe],
    device: torch.device,
    *,
    step: Step = None,
    settings: Settings | None = None,
    approve: Callable[[TrainConfig, Collection[str]], object] = lambda config, typed: None,
) -> SavedPolicy:
    """Load the policy that `find_policy` finds, with some `settings` changed.

    `find` gives the recipe for an agent's name. `approve` sees the config, and the names that were
    changed, before anything that it names is used.
    """
    if not (step in (None, "best", "last") or isinstance(step, numbers.Integral)):
        raise InputError(f"step must be a checkpoint's step, 'best' or 'last', not {step!r}.")
    folder, record = find_policy(path, step)
    recipe, (weights, spec) = find(record["agent"]), read_weights(folder, record)
    if isinstance(step, numbers.Integral):
        weights |= _from_checkpoint(path, int(step), recipe, record, weights)
    with blaming(folder / "policy.json"):
        typed = dotted(recipe.defaults, settings or {})
        config = _changed(recipe.restore(record["config"]), typed)
        check_ranges(config)
        config.check()
        approve(config, typed)
        own_code = marked(config, ENCODER).keys() & marked(config, OBJECT).keys()
        # Building draws weights that are about to be replaced.
        with preserve_rng(), contextlib.nullcontext() if own_code else _no_larger_than(weights):
            module = build_policy(recipe.policy, config, spec)
        culprit = ", ".join(own_code) or "policy.json"
        fill(module, weights, spec, f"The weights in {folder} do not fit {culprit}")
    changed = [*typed, *["step"] * isinstance(step, numbers.Integral)]
    module = module.to(device).eval()
    return SavedPolicy(record["agent"], recipe, config, spec, module, folder, changed)


def read_weights(folder: Path, record: Record) -> tuple[StateDict, Spec]:
    """With the spec that goes with them."""
    weights = load_model(folder / "weights.safetensors").weights
    with blaming(folder / "policy.json"):
        spec, weights = compat.upgrade_policy(record, weights)
    return weights, spec


def fill(module: nn.Module, weights: StateDict, spec: Spec, what: str) -> None:
    """Load a policy's weights. Those that its spec calls untrained stay as they are."""
    own, untrained = module.state_dict(), tuple(spec.get("untrained", ()))
    weights = {name: value for name, value in own.items() if name.startswith(untrained)} | weights
    check_fit(own, weights, what)
    module.load_state_dict(weights)


def _changed(stored: TrainConfig, typed: Settings) -> TrainConfig:
    config = override(stored, typed)
    fixed = names_of(stored, NETWORK)
    for change in differences(plain_config(stored), plain_config(config), names_of(stored, OBJECT)):
        if any(change.startswith((f"{name} ", f"{name}.")) for name in fixed):
            raise InputError(f"The weights were trained for other settings: {change}.")
    if isinstance(stored, RLConfig) and isinstance(config, RLConfig):
        again = (
            stored.env
            and is_lost(stored.env)
            and (isinstance(config.env, Reference) or ":" in config.env)
        )
        if not (again or same_object(stored.env, config.env)):  # The arguments were for another.
            config = override(override(stored, {"env_kwargs": {}}), typed)
        names = {name.partition(".")[0] for name in typed}
        if names & {"env", "env_kwargs"} and not names & {"eval_env", "eval_env_kwargs"}:
            return override(config, {"eval_env": None, "eval_env_kwargs": {}})  # As was asked for.
    return config


def _from_checkpoint(
    run: Path, step: int, recipe: Recipe, record: Record, latest: StateDict
) -> StateDict:
    """The policy's weights at `step`. Those that training never changes are left out."""
    parts = {start.partition(".")[0] for start in recipe.policy_in.values()}
    upgrade = partial(compat.upgrade_checkpoint, {"agent": record["agent"], **record["config"]})
    saved = flatten({part: read_part(run, part, step, upgrade) for part in parts})
    weights: StateDict = {}
    for start, there in sorted(recipe.policy_in.items()):  # So that the longest start wins.
        names = (name for name in latest if name.startswith(start))
        weights |= {name: saved.get(there + name.removeprefix(start)) for name in names}
    if lacking := [name for name, weight in weights.items() if weight is None]:
        raise InputError(f"The checkpoint has no {lacking[0]!r} where its recipe's policy_in says.")
    return weights


@contextlib.contextmanager
def _no_larger_than(weights: StateDict) -> Iterator[None]:
    """Stops a few bytes of JSON from building a model that fills the memory.

    A parameter is registered before it is filled in, and until then takes no room.
    """
    tensors, thread = list(filter(torch.is_tensor, weights.values())), threading.get_ident()
    elements, count = 4 * sum(tensor.numel() for tensor in tensors) + 10**6, 4 * len(tensors) + 100

    def tally(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal elements, count
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            elements, count = elements - parameter.numel(), count - 1
            if min(elements, count) < 0:
                raise InputError("policy.json asks for a far larger model than the weights hold.")

    with nn.modules.module.register_module_parameter_registration_hook(tally):
        yield

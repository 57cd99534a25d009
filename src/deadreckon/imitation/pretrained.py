"""Fine-tuning: what a new policy takes over from an earlier one, whose data may differ."""

import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from deadreckon.config.imitation import ImitationConfig, SingleTaskConfig
from deadreckon.config.recipe import Recipe
from deadreckon.config.settings import ENCODER, marked, network_settings
from deadreckon.config.training import BUILT_IN, AlreadyLoaded
from deadreckon.data.demos.joints import OTHER_UNIT
from deadreckon.errors import InputError
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.imports import same_object
from deadreckon.nn.inputs import transfer
from deadreckon.policy.saved import find_policy, read_policy
from deadreckon.run.config import flatten
from deadreckon.types import Record

INHERITED = "inputs", "asked", "renames", "flags", "names", "ranges", "trained_on"
"""What an earlier policy's spec decides about the corpus. A run keeps a copy for its resumes."""

_FITS, _SLIVER = 3, 20  # New data may spread this many times as far as the old, or as little.
_log = logging.getLogger("deadreckon")


def resumed_run(config: ImitationConfig) -> Path | None:
    """The folder of a resumed run whose own policy, with all that it took over, is read instead."""
    source = config.pretrained
    return source.run if isinstance(source, AlreadyLoaded) and source.has_policy else None


def read_earlier(config: ImitationConfig, kind: type[ChunkPolicy]) -> ChunkPolicy | None:
    """The policy that a run fine-tunes."""
    if not (source := config.pretrained):
        return None
    path = resumed_run(config) or Path(source)
    theirs = flatten(find_policy(path)[1]["config"])
    learned_elsewhere = theirs.get("data") or theirs.get("env") not in (None, BUILT_IN)
    is_new = not isinstance(source, AlreadyLoaded) and isinstance(config, SingleTaskConfig)
    if is_new and learned_elsewhere and not (config.data or config.env):
        raise InputError(f"Give --data or --env, for the policy in {source} to learn from.")
    for name, ours in network_settings(config).items():
        if ours != (was := theirs.get(name)) and not same_object(was, ours):
            raise InputError(
                f"The pretrained policy in {source} does not fit: it has {name} {was!r}, and this "
                f"run {ours!r}."
            )
    recipe, encoders = Recipe("", config, kind), marked(config, ENCODER)
    return read_policy(path, lambda _: recipe, torch.device("cpu"), settings=encoders).module


def inherit(spec: Record, earlier: ChunkPolicy) -> None:
    """Add to a new policy's `spec` what still holds of the earlier data."""
    theirs = earlier.spec
    spec["inherited"] = {name: theirs[name] for name in INHERITED if name in theirs}
    spec["asked"] |= theirs.get("asked", False)
    spec["flags"] = sorted({*spec["flags"], *theirs.get("flags", ())})
    spec["listens"] = earlier.listens
    if (fps := spec["fps"]) and (was := theirs["fps"]) and round(was) != round(fps):
        message = "The pretrained policy acted %g times a second, and the data has %g."
        _log.warning(message, was, fps)
    for name, new in spec["ranges"].items():
        old = theirs.get("ranges", {}).get(name, ())
        if np.shape(old) != np.shape(new) or spec["names"].get(name) != theirs["names"].get(name):
            continue
        smaller, larger = sorted([np.abs(old).max(), np.abs(new).max()])
        if larger <= OTHER_UNIT * smaller:
            widest = np.minimum(old[0], new[0]), np.maximum(old[1], new[1])
            spec["ranges"][name] = np.array(widest).tolist()
            if angles := earlier.angles.get(name):
                found = spec["angles"].get(name, angles)
                spec["angles"][name] = np.where(angles.period, angles, found).tolist()


def chunks_of(earlier: ChunkPolicy | None, policy: ChunkPolicy) -> Chunks | None:
    """The earlier policy's, if they are of the same robot."""

    def robot(of: ChunkPolicy) -> object:
        state = {name: _layout(of, name)[:2] for name in of.state}
        return of.spec["acts"], of.chunks.shape, of.spec["names"].get("action"), [*state.items()]

    return earlier.chunks if earlier and robot(earlier) == robot(policy) else None


def keep_scales(old: Chunks, new: Chunks) -> None:
    """An action that keeps its scale may also still go as far as it could."""
    kept = _keep_statistics(old, new, (old.follows == new.follows).all(0)).any(0)
    new.low = new.low.where(~kept | old.low.isinf(), new.low.minimum(old.low))
    new.high = new.high.where(~kept | old.high.isinf(), new.high.maximum(old.high))
    new.reach = new.reach.where(~kept | old.reach.isinf(), new.reach.maximum(old.reach))


def take_weights(earlier: ChunkPolicy, policy: ChunkPolicy) -> None:
    """With the statistics of the state that they were trained on."""
    was, vae = (getattr(each.network.head, "vae", None) for each in (earlier, policy))
    if vae and was and vae.fingerprint() != was.fingerprint():
        raise InputError(
            f"The VAE {vae.name} has changed since {policy.config.pretrained} was trained."
        )
    for name in policy.state.keys() & earlier.state.keys():
        if _layout(earlier, name) == _layout(policy, name):
            _keep_statistics(earlier.state[name], policy.state[name])
    if fresh := transfer(earlier.network, policy.network, _former_cameras(earlier, policy)):
        _log.warning("The pretrained policy had other data, so these start afresh: %s.", fresh)


def _former_cameras(earlier: ChunkPolicy, policy: ChunkPolicy) -> dict[str, str]:
    """A new name stands for one that has gone if it contains it, or if only those two are left."""
    gone, former = [name for name in earlier.views if name not in policy.views], {}
    added = [name for name in policy.views if name not in earlier.views]
    for name in [*added]:
        if len(alike := [old for old in gone if old in name or name in old]) == 1:
            former[added.pop(added.index(name))] = gone.pop(gone.index(alike[0]))
    if len(added) == len(gone) == 1:
        former[added.pop()] = gone.pop()
    for new, old in former.items():
        _log.warning("The camera %r takes the weights of the pretrained policy's %r.", new, old)
    if gone:
        _log.warning("The data lacks the pretrained policy's cameras %s. See --rename.", gone)
    return former


def _layout(policy: ChunkPolicy, field: str) -> tuple[object, ...]:
    """What the statistics of a field of the state are about."""
    spec = policy.spec
    return policy.inputs[field].shape, spec["names"].get(field), spec["angles"].get(field)


def _keep_statistics(
    old: torch.nn.Module, new: torch.nn.Module, may: Tensor | bool = True
) -> Tensor:
    """Trained weights suit the `centre` and `scale` that they had. Says which were kept."""
    was, unit = old.get_buffer("centre"), old.get_buffer("scale")
    centre, scale = new.get_buffer("centre"), new.get_buffer("scale")
    fits = (scale <= _FITS * unit) & ((centre - was).abs() <= _FITS * unit) & may
    fits &= (_SLIVER * scale >= unit).any()  # Or else all of it is in a far larger unit.
    centre.copy_(was.where(fits, centre))
    scale.copy_(unit.where(fits, scale))
    return fits

"""Starting from the weights of an earlier run, perhaps of another robot."""

import logging
from pathlib import Path

import torch

from deadreckon.agents.video_action.config import VideoActionConfig
from deadreckon.agents.video_action.network import Network
from deadreckon.agents.video_action.policy import WorldPolicy
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.errors import InputError, blaming
from deadreckon.imports import same_object
from deadreckon.policy.saved import SavedPolicy, find_policy, read_policy
from deadreckon.runtime.modules import check_fit

_log = logging.getLogger("deadreckon")


def read_earlier(config: VideoActionConfig, source: str) -> SavedPolicy:
    """Its encoders must be those of `config`, so nothing that only the folder names is loaded."""
    folder, record = find_policy(Path(source))
    if (agent := record["agent"]) != "video-action":
        raise InputError(f"--pretrained takes a video-action run, and this one is {agent!r}.")
    with blaming(folder / "policy.json"):
        earlier = VIDEO_ACTION.restore(record["config"])
    for name, theirs, ours in (
        ("model.vae", earlier.model.vae, config.model.vae),
        ("vision.backbone", earlier.vision.backbone, config.vision.backbone),
        ("encoder", earlier.encoder, config.encoder),
    ):
        if theirs != ours and not (name == "encoder" and same_object(theirs, ours)):
            raise InputError(
                f"{source} was trained with {name} {theirs!r}, and this run has {ours!r}. Give it "
                "the same."
            )
    own = {"encoder": config.encoder}  # It may be an object that has no name to import.
    return read_policy(Path(source), lambda _: VIDEO_ACTION, torch.device("cpu"), settings=own)


def continue_from(old: WorldPolicy, new: WorldPolicy, source: str) -> None:
    """Another robot has other actions, state or cameras, and the layers for those start afresh."""
    if old.vae and new.vae and old.vae.fingerprint() != new.vae.fingerprint():
        raise InputError(f"The VAE {new.vae.name} has changed since {source} was trained.")
    theirs, ours = old.network.state_dict(), new.network.state_dict()
    part = {key: key.partition(".")[0] for key in ours}
    misfits = [key for key in ours if key not in theirs or ours[key].shape != theirs[key].shape]
    fresh = [name for name in Network.BOUND_TO_DATA if name in map(part.get, misfits)]
    # An encoder may have a backbone for each camera, and keeps those that both runs have.
    weights = {key: each for key, each in theirs.items() if key in ours or not _of_encoder(key)}
    weights |= {key: ours[key] for key in ours if part[key] in fresh}
    weights |= {key: ours[key] for key in filter(_of_encoder, misfits)}
    check_fit(ours, weights, f"The model in {source} differs in size, history or chunk")
    new.network.load_state_dict(weights)
    if fresh := fresh + ["a part of the encoder"] * any(map(_of_encoder, misfits)):
        _log.warning("The data differs from that of %s, so these start afresh: %s.", source, fresh)


def _of_encoder(key: str) -> bool:
    return key.startswith("encoder.")

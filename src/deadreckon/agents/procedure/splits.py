"""Which videos train, validate, calibrate and test. A video's windows always stay together."""

import dataclasses
import hashlib
import itertools

import numpy as np
import torch

from deadreckon.agents.procedure.config import ProcedureConfig
from deadreckon.agents.procedure.extraction import with_features
from deadreckon.data import procedures
from deadreckon.data.procedures import PlanWindows, Procedures
from deadreckon.data.procedures.synthetic import synthetic
from deadreckon.data.splitting import split
from deadreckon.errors import InputError
from deadreckon.fingerprints import FORMER, hashed, sketch
from deadreckon.nn.vision import DEFAULT_BACKBONE, VisionEncoder
from deadreckon.runtime import nested
from deadreckon.types import Record

_MOST_CONTEXT = 6
_ENCODING = 0.01  # How much of the features another device may compute differently.


@dataclasses.dataclass(frozen=True)
class Splits:
    train: PlanWindows
    validation: PlanWindows
    calibration: PlanWindows  # Empty unless the data marks such videos.
    test: PlanWindows
    videos: np.ndarray  # Their names.
    spec: Record
    fingerprint: Record


def load_splits(config: ProcedureConfig, device: torch.device | str = "cpu") -> Splits:
    """`device` is where video files are encoded."""
    path, raw = config.data, bool(config.encoder)
    if raw and path is None:
        raise InputError("An encoder needs --data, a folder with steps.csv and video files.")
    data = synthetic() if path is None else procedures.read(path, rate=config.rate, raw=raw)
    if config.keep_overruns:
        data = dataclasses.replace(data, overruns=None)
    roles = np.array([video.split or "train" for video in data.videos], dtype=object)
    # The test videos do not depend on the seed, so that runs can be compared.
    held_out = ("test", config.test_share, 0), ("validation", config.validation_share, config.seed)
    for role, share, seed in held_out:
        pool = np.flatnonzero(roles == "train")
        if role not in roles and len(pool) > 1:
            roles[pool[split(pool, [1 - share, share], seed=seed)[1]]] = role
    for role in ("train", "test"):
        if role not in roles:
            raise InputError(f"{path} needs a video to {role} on, and its {len(roles)} leave none.")

    encoding: Record = {}
    if data.videos[0].file:
        encoder = VisionEncoder(config.encoder or DEFAULT_BACKBONE).to(device)
        encoding = {"encoder": encoder.name, "fingerprint": encoder.fingerprint}
        data = with_features(data, encoder, config.rate)
    context = _default_context(data, roles) if config.context is None else config.context
    windows = procedures.windows_of(data, config.horizon, context)
    spec = {
        "actions": data.actions,
        "tasks": data.tasks,
        "width": windows.start.shape[-1],
        "context": context,
        **encoding,
    }
    train, validation, calibration, test = (
        nested.take(windows, roles[windows.video] == role)
        for role in ("train", "validation", "calibration", "test")
    )
    if not (len(train) and len(test)):
        raise InputError(f"{path} has no video left to train on, or none to test on.")
    names, fingerprint = np.array([v.name for v in data.videos]), _fingerprint(data, windows, roles)
    return Splits(train, validation, calibration, test, names, spec, fingerprint)


def _fingerprint(data: Procedures, windows: PlanWindows, roles: np.ndarray) -> Record:
    """Features that are extracted here may round differently on another machine."""
    labels, former = (data.actions, data.tasks, roles.tolist()), hashlib.sha256()
    for array in nested.leaves(windows):
        former.update(np.ascontiguousarray(array).data)
    former.update(repr(labels).encode())
    features = windows.start, windows.goal
    return {
        "steps": hashed([labels, windows.plan, windows.task, windows.video]),
        "features": sketch(features, _ENCODING) if data.videos[0].file else hashed(features),
        FORMER: former.hexdigest(),
    }


def _default_context(data: Procedures, roles: np.ndarray) -> int:
    """At most half a typical step, or the rows would show the middle that is to be planned."""
    if data.layout != "steps.csv":
        return 0
    seen = itertools.compress(data.videos, np.isin(roles, ["train", "validation"]))
    typical = np.median([step.end - step.start for video in seen for step in video.steps])
    return min(_MOST_CONTEXT, int(typical // 2))

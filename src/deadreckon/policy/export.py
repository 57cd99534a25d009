"""A feed-forward policy as an ONNX model, which is checked before it is written."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from deadreckon import __version__, files
from deadreckon.envs.batch import TimeStep
from deadreckon.envs.spaces import as_arrays, rebuild
from deadreckon.errors import InputError, RunError, require
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator

OPSET = 18
CHECKED_OBSERVATIONS = 256

_VAST = 1e30
_TOLERANCE = 1e-4  # Of the largest action.
_TIES = 2  # Discrete actions that may differ, because rounding decides between near-equal values.


@dataclass(frozen=True)
class Exported:
    inputs: dict[str, str]  # Each one's type and shape, such as "float32 [batch, 4]".
    action: str
    agreeing: int  # Of CHECKED_OBSERVATIONS.


def export_onnx(saved: SavedPolicy, path: Path) -> Exported:
    """Write a model from raw observations to actions, if it acts as the policy does."""
    if not getattr(saved.module, "feed_forward", False):
        raise InputError(
            f"This {saved.agent} policy is not feed-forward: it searches, samples, remembers or "
            "follows instructions, and our ONNX models are one pass from observation to action. "
            "Use load_policy instead."
        )
    onnx, runtime, _ = (require(name, "onnx") for name in ("onnx", "onnxruntime", "onnxscript"))
    space = rebuild(saved.spec["observation_space"])
    space.seed(0)
    _drop_vast_bounds(space)
    batch = nested.stack([as_arrays(space, space.sample()) for _ in range(CHECKED_OBSERVATIONS)])
    inputs = dict(zip(_names(space, "observation"), nested.leaves(batch), strict=True))
    model = _convert(_Flat(saved.module, batch), inputs)
    about = {key: json.dumps(saved.spec[key]) for key in ("observation_space", "action_space")}
    onnx.helper.set_model_props(model, {"agent": saved.agent, "deadreckon": __version__, **about})
    content = model.SerializeToString()

    timestep = TimeStep(observation=batch, first=np.ones(CHECKED_OBSERVATIONS, bool))
    wanted = np.asarray(saved.module.act(timestep, None, generator(0, "export"))[0])
    runtime.disable_telemetry_events()
    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        # A batch of one as well, which tracing is apt to get wrong.
        parts = (nested.take(inputs, rows) for rows in (slice(1), slice(1, None)))
        actions = np.concatenate([session.run(None, part)[0] for part in parts])
    except Exception as error:
        raise RunError(
            f"onnxruntime cannot run the model, so it was not written: {error}"
        ) from error
    agreeing = _count_agreeing(actions, wanted)
    if agreeing < CHECKED_OBSERVATIONS - (0 if wanted.dtype.kind == "f" else _TIES):
        raise RunError(
            f"The ONNX model acts as the policy does on only {agreeing} of {CHECKED_OBSERVATIONS} "
            "observations, so it was not written."
        )
    with files.replacing(path) as scratch:
        scratch.write_bytes(content)
    return Exported({name: _kind(leaf) for name, leaf in inputs.items()}, _kind(actions), agreeing)


class _Flat(nn.Module):
    """The policy, taking the arrays of a nested observation one by one."""

    def __init__(self, policy: nn.Module, example: Any) -> None:
        super().__init__()
        self.policy, self._shape = policy, nested.apply(lambda _: 0, example)

    def forward(self, *arrays: torch.Tensor) -> torch.Tensor:
        remaining = iter(arrays)
        return self.policy(nested.apply(lambda _: next(remaining), self._shape))


def _convert(module: nn.Module, inputs: dict[str, np.ndarray]) -> Any:
    example = tuple(torch.tensor(leaf[:2]) for leaf in inputs.values())
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                module.eval(),
                example,
                input_names=list(inputs),
                output_names=["action"],
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"torch cannot convert this policy to ONNX: {cause}") from error
    assert program
    model = program.model_proto
    # The exporter's notes include stack traces, with the paths of this machine.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that we do not use."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def _drop_vast_bounds(space: spaces.Space) -> None:
    """Many environments write the largest float for no bound, and draws up to that overflow."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            _drop_vast_bounds(inner)
    elif isinstance(space, spaces.Box):
        space.bounded_below &= space.low > -_VAST
        space.bounded_above &= space.high < _VAST


def _names(space: spaces.Space, name: str) -> list[str]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [name]
    inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [leaf for key, item in inner for leaf in _names(item, f"{name}.{key}")]


def _count_agreeing(actions: np.ndarray, wanted: np.ndarray) -> int:
    if actions.shape != wanted.shape:
        return 0
    allowed = _TOLERANCE * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
    return int((np.abs(actions - wanted) <= allowed).reshape(len(wanted), -1).all(1).sum())


def _kind(array: np.ndarray) -> str:
    return f"{array.dtype} [{', '.join(['batch', *map(str, array.shape[1:])])}]"

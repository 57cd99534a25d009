"""A policy's networks as ONNX models, which are checked before they are written."""

import contextlib
import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from deadreckon import files
from deadreckon.envs.actions import dimensions
from deadreckon.envs.spaces import actor_space, as_arrays, spaces_of
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError, RunError, require
from deadreckon.policy.base import Export, Policy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.version import __version__

if TYPE_CHECKING:
    import onnx

OPSET = 18
CHECKED_ROWS = 256

_READ_ONLY_SHAPES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}"
_VAST = 1e30
_TOLERANCE = 1e-4  # Of an output's largest value.
_TIES = 2  # Discrete actions that may differ, because rounding decides between near-equal values.


@dataclass(frozen=True)
class Exported:
    path: Path
    inputs: dict[str, str]  # Each one's type and shape, such as "float32 [batch, 4]".
    outputs: dict[str, str]
    agreeing: int  # Of CHECKED_ROWS.


@torch.no_grad()
def export_onnx(saved: SavedPolicy, path: Path) -> list[Exported]:
    """Write a model for each of the policy's `exports`, or for each of its teams'."""
    if not isinstance(saved.module, Policy):
        raise InputError(f"{saved.agent} has no policy that acts, to export. Use load_policy.")
    policies: Any = saved.module.members if "teams" in saved.spec else [saved.module]
    exports = {
        f"_team_{number}" * (len(policies) > 1) + suffix: (policy, export)
        for number, policy in enumerate(policies)
        for suffix, export in policy.exports(_random_timestep(policy)).items()
    }
    onnx, _ = [require(name, "onnx") for name in ("onnx", "onnxruntime")]

    checked = []
    for suffix, (policy, export) in exports.items():
        about = {name: json.dumps(value) for name, value in policy.metadata().items()}
        about |= {"agent": saved.agent, "deadreckon": __version__}
        inputs = _named(export.inputs)
        outputs = _named(export.function(*export.inputs.values()))
        module = _Flat(policy, export).eval()
        try:
            model = _traced(module, inputs, list(outputs))
            agreeing = _check(model.SerializeToString(), inputs, outputs, export)
        except Exception:  # Whatever a trace cannot follow, torch's compiler may.
            model = _compiled(module, inputs, list(outputs))
            agreeing = _check(model.SerializeToString(), inputs, outputs, export)
        onnx.helper.set_model_props(model, about)
        file, content = path.with_stem(path.stem + suffix), model.SerializeToString()
        checked.append((Exported(file, _kinds(inputs), _kinds(outputs), agreeing), content))
    for exported, content in checked:
        with files.replacing(exported.path) as scratch:
            scratch.write_bytes(content)
    return [exported for exported, _ in checked]


def _random_timestep(policy: Policy) -> TimeStep:
    """CHECKED_ROWS rows, with masks if the policy was trained with them."""
    (space, actions), rng = spaces_of(policy.spec), generator(0, "export")
    space = actor_space(space, policy.spec)
    space.seed(0)
    _drop_vast_bounds(space)
    seen = nested.stack([as_arrays(space, space.sample()) for _ in range(CHECKED_ROWS)])
    in_observation, legal = isinstance(seen, dict) and "action_mask" in seen, None
    if (sizes := dimensions(actions)) and (in_observation or policy.spec.get("masked")):
        scores = [rng.random((CHECKED_ROWS, size)) for size in sizes]
        legal = np.concatenate([each >= each.mean(1, keepdims=True) for each in scores], 1)
        if in_observation and seen["action_mask"][0].size == sum(sizes):
            like = seen["action_mask"]
            seen["action_mask"] = legal.reshape(like.shape).astype(like.dtype)
    return nested.to_device(TimeStep(seen, rng.random(CHECKED_ROWS) < 0.3, legal), "cpu")


class _Flat(nn.Module):
    """An export that takes and gives its nested tensors one by one."""

    def __init__(self, policy: nn.Module, export: Export) -> None:
        super().__init__()
        self.policy, self._function = policy, export.function
        self._structure = nested.apply(lambda _: 0, tuple(export.inputs.values()))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = nested.like(self._structure, tensors)
        # Each is a copy, as ONNX cannot give one tensor two names.
        return tuple(leaf.clone() for leaf in nested.leaves(self._function(*arguments)))


def _traced(
    module: nn.Module, inputs: dict[str, np.ndarray], outputs: list[str]
) -> "onnx.ModelProto":
    """By recording one call, which spares the ten seconds that torch's compiler takes to load.

    It raises if a user's code read a tensor, as the record holds only the branch that was taken.
    """
    with _unprinted(), warnings.catch_warnings(record=True, action="ignore") as reads:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        torch.onnx.export(
            module,
            tuple(torch.tensor(leaf[:2]) for leaf in inputs.values()),
            content := io.BytesIO(),  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)},
            opset_version=OPSET,
            dynamo=False,
        )
    if theirs := [read for read in reads or () if not read.filename.startswith(_READ_ONLY_SHAPES)]:
        raise RunError(str(theirs[0].message))
    return require("onnx", "onnx").load_from_string(content.getvalue())


def _compiled(
    module: nn.Module, inputs: dict[str, np.ndarray], outputs: list[str]
) -> "onnx.ModelProto":
    require("onnxscript", "onnx")
    example = tuple(torch.tensor(leaf[:2]) for leaf in inputs.values())
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                example,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        old = " Export is tested with torch 2.13." if torch.__version__ < "2.13" else ""
        raise RunError(f"torch cannot convert this policy to ONNX: {cause}{old}") from error
    assert program
    model = program.model_proto
    # The exporter's notes include stack traces, with the paths of this machine.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    return model


def _check(
    content: bytes, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray], export: Export
) -> int:
    """The rows on which onnxruntime gives `outputs`. Raises if they are too few."""
    runtime = require("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # What goes wrong is raised too.
    try:
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        # A batch of one as well, which tracing is apt to get wrong.
        parts = (nested.take(inputs, rows) for rows in (slice(1), slice(1, None)))
        found = nested.concatenate([session.run(None, part) for part in parts])
    except Exception as error:
        raise RunError(
            f"onnxruntime cannot run the model, so it was not written: {error}"
        ) from error
    # A value may be 0 but for the rounding of far larger terms. An action has its own units.
    floors = {"action": 0, **dict.fromkeys(["value", "reward"], max(1, export.largest_value / 100))}
    least = [floors.get(name.partition(".")[0], 1) for name in outputs]
    agreeing = int(np.all([*map(_agrees, least, found, outputs.values())], axis=0).sum())
    exact = all(wanted.dtype.kind == "f" for wanted in outputs.values())
    if agreeing < CHECKED_ROWS - (0 if exact else _TIES):
        raise RunError(
            f"The ONNX model agrees with the policy on only {agreeing} of {CHECKED_ROWS} random "
            "inputs, so it was not written."
        )
    return agreeing


@contextlib.contextmanager
def _unprinted() -> Iterator[None]:
    """A trace that fails prints its whole graph, from C++."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "wb") as real, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 1)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that we do not use."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


def _drop_vast_bounds(space: spaces.Space) -> None:
    """Many environments write the largest float for no bound, and draws up to that overflow."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for inner in space.values() if isinstance(space, spaces.Dict) else space:
            _drop_vast_bounds(inner)
    elif isinstance(space, spaces.Box):
        space.bounded_below &= space.low > -_VAST
        space.bounded_above &= space.high < _VAST


def _named(tree: Nested, name: str = "") -> dict[str, np.ndarray]:
    """Each array, under the keys that lead to it, joined by dots."""
    tree = tree._asdict() if hasattr(tree, "_asdict") else tree
    if not isinstance(tree, Mapping | tuple):
        return {name[1:]: nested.to_numpy(tree)}
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {k: v for key, item in items for k, v in _named(item, f"{name}.{key}").items()}


def _agrees(floor: float, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if found.shape != wanted.shape:
        return np.zeros(len(wanted), bool)
    allowed = (
        _TOLERANCE * max(np.abs(wanted).max(initial=0), floor) if wanted.dtype.kind == "f" else 0
    )
    return (np.abs(found - wanted.astype(float)) <= allowed).reshape(len(wanted), -1).all(1)


def _kinds(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    return {
        name: f"{array.dtype} [{', '.join(['batch', *map(str, array.shape[1:])])}]"
        for name, array in arrays.items()
    }

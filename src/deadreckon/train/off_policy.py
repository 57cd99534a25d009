"""What SAC, DQN and MuZero share: a network, an update that sees only tensors, and replay."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.config.training import OffPolicyConfig
from deadreckon.envs.batch import Transition
from deadreckon.errors import InputError
from deadreckon.models.normalisers import ReturnNormaliser, ReturnScale
from deadreckon.replay.buffer import Replay, Windows
from deadreckon.replay.device import (
    DevicePriorities,
    DeviceReplay,
    TensorReplay,
    to_device_if_it_fits,
)
from deadreckon.replay.priorities import Priorities
from deadreckon.runtime import nested
from deadreckon.runtime.graphs import CUDAGraph
from deadreckon.runtime.modules import check_fit
from deadreckon.train.learner import Learner, build_learner
from deadreckon.train.loss import Loss
from deadreckon.types import Spec, StateDict, Values

Network = TypeVar("Network", bound=nn.Module)
Config = TypeVar("Config", bound=OffPolicyConfig)
Batch = TypeVar("Batch")


class OffPolicyAgent(Learner[Network, Config, Batch]):
    """An agent that learns from replay.

    Batches are made in NumPy, which is fastest for small networks on a CPU, or in tensors. With
    `config.graphs` they are made on the device, in one CUDA graph with the update.
    """

    _part: ClassVar[str]
    """The name of the checkpoint's part that holds the weights."""
    _stored_as: ClassVar[Mapping[str, str]]
    """How the names of weights begin here, and how they begin in that part."""

    def __init__(self, policy: Network, config: Config) -> None:
        super().__init__(policy, config)
        scale = next((x for x in policy.modules() if isinstance(x, ReturnScale) and x.size), None)
        self._returns = scale and ReturnNormaliser(config.discount, scale)
        self._window = config.return_steps  # The steps of replay that one example needs.
        self._priorities: Priorities | None = None
        self._batches_in_tensors = config.graphs
        self._tensor_replay: TensorReplay | None = None

    def observe(self, transition: Transition) -> None:
        """Add a step to the normalisers' statistics."""
        for features in self._features:
            features.update(transition.observation)
        if self._returns:
            self._returns.update(transition.reward, transition.terminated)

    def learn(self, replay: Replay) -> Values:
        """Sample one batch, and update on it."""
        if not self._batches_in_tensors:
            windows, weights = self._draw(replay)
            return self._record(windows, self.update(self._batch(replay, windows, weights)))
        tensors, metrics = self._catch_up(replay)
        if isinstance(tensors, DeviceReplay):
            return {**metrics, **self._graph()}
        windows, batch = self._upload_batch(tensors)
        update = self._graph if self.config.graphs else self.update
        return {**metrics, **self._record(windows, update(batch))}

    def sample(self, replay: Replay) -> Batch:
        """A batch for `update`, with its targets, as tensors on the agent's device."""
        if not self._batches_in_tensors:
            return self._batch(replay, *self._draw(replay))
        tensors, _ = self._catch_up(replay)
        if isinstance(tensors, DeviceReplay):
            return self._tensor_batch(tensors, *self._draw_on_device(tensors))
        return self._upload_batch(tensors)[1]

    def parts(self) -> StateDict:
        parts = {self._part: _Renamed(self, self._stored_as), "updater": self.updater}
        return {**parts, "returns": self._returns} if self._returns else parts

    @abc.abstractmethod
    def _batch(self, replay: Replay, windows: Windows, weights: np.ndarray) -> Batch: ...

    @abc.abstractmethod
    def _tensor_batch(self, replay: TensorReplay, starts: Tensor, weights: Tensor) -> Batch:
        """`_batch` for the windows at `starts`, with fixed shapes and without reading back."""

    def _encode_actions(self, action: np.ndarray) -> np.ndarray:
        """The environment's actions [B, ...], as `_tensor_batch` is to find them."""
        return action

    def _before_batch(self, replay: TensorReplay) -> Values:
        """Work that does not belong in every update, and so in no graph. Returns its metrics."""
        return {}

    def _count_replayed_update(self) -> None:
        """Advance the counters that `update` keeps in Python, which a graph does not run."""
        self.updater.updates += 1

    def _new_priorities(self, exponent: float, correction: float) -> Priorities:
        kind = DevicePriorities if self.config.graphs else Priorities
        return kind(exponent, correction, seed=self.config.seed)

    def _draw(self, replay: Replay) -> tuple[Windows, np.ndarray]:
        size = self.config.batch_size
        if self._priorities:
            return self._priorities.sample(replay, size, self._window)
        return replay.sample(size, self._window), np.ones(size, np.float32)

    def _record(self, windows: Windows, loss: Loss) -> Values:
        if self._priorities and loss.errors is not None:
            self._priorities.update(windows.rows[:, 0], loss.errors.numpy(force=True))
        return loss.metrics

    def _catch_up(self, replay: Replay) -> tuple[TensorReplay, Values]:
        if not len(replay):
            raise InputError("Cannot sample from an empty replay. Add a step first.")
        if self._tensor_replay is None or self._tensor_replay.host is not replay:
            place = to_device_if_it_fits if self.config.graphs else TensorReplay
            self._tensor_replay = place(replay, self.device, self._encode_actions)
            self._graph = self._capture(self._tensor_replay)
        tensors = self._tensor_replay
        tensors.catch_up()
        if isinstance(tensors, DeviceReplay) and isinstance(self._priorities, DevicePriorities):
            self._priorities.catch_up_with(tensors)
        return tensors, self._before_batch(tensors)

    def _upload_batch(self, replay: TensorReplay) -> tuple[Windows, Batch]:
        windows, weights = self._draw(replay.host)
        drawn = nested.to_device((windows.rows[:, 0], np.float32(weights)), self.device)
        return windows, self._tensor_batch(replay, *drawn)

    def _draw_on_device(self, replay: DeviceReplay) -> tuple[Tensor, Tensor]:
        size = self.config.batch_size
        if isinstance(self._priorities, DevicePriorities):
            return self._priorities.draw(replay, size)
        return replay.draw(size), torch.ones(size, device=self.device)

    def _capture(self, replay: TensorReplay) -> CUDAGraph:
        """A graph of all of `learn`, or of `update` alone if replay is on the host."""

        def update(batch: Batch) -> Loss:
            with _capturable(self.updater.optimizer, self.device):
                return self.update(batch)

        def learn(replay: DeviceReplay) -> Values:
            starts, weights = self._draw_on_device(replay)
            loss = update(self._tensor_batch(replay, starts, weights))
            if isinstance(self._priorities, DevicePriorities) and loss.errors is not None:
                self._priorities.record(starts, loss.errors)
            return loss.metrics

        work = functools.partial(learn, replay) if isinstance(replay, DeviceReplay) else update
        name = f"{type(self).__name__}'s update"
        return CUDAGraph(work, self.device, name=name, on_replay=self._count_replayed_update)


Agent = TypeVar("Agent", bound=OffPolicyAgent)


def build_agent(
    base: type[Agent],
    network: Callable[[Config, Spec], nn.Module],
    config: Config,
    spec: Spec,
    device: torch.device,
) -> Agent:
    """`build_learner`, on a device that suits `config.graphs`."""
    if config.graphs and device.type == "mps":
        raise InputError("graphs needs a CUDA device, and mps is none.")
    if config.graphs and device.type == "cuda":
        # Deterministic algorithms would add a kernel to fill each new tensor, which none reads.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return build_learner(base, network, config, spec, device)


@contextlib.contextmanager
def _capturable(optimizer: torch.optim.Optimizer, device: torch.device) -> Iterator[None]:
    """Fused Adam needs only this flag to be captured. A checkpoint must not take it to a CPU."""
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    groups = [g for g in optimizer.param_groups if capturing and g.get("capturable") is False]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


class _Renamed:
    """A module as a part of a checkpoint, whose keys outlive the names of its attributes."""

    def __init__(self, module: nn.Module, stored_as: Mapping[str, str]) -> None:
        self._module, self._stored_as = module, stored_as

    def state_dict(self) -> StateDict:
        return {self._key(name): value for name, value in self._module.state_dict().items()}

    def load_state_dict(self, state: StateDict) -> None:
        check_fit(self.state_dict(), state, "its networks have changed")
        current = self._module.state_dict()
        current.update({name: state[self._key(name)] for name in current})
        self._module.load_state_dict(current)

    def _key(self, name: str) -> str:
        start = next((start for start in self._stored_as if name.startswith(start)), None)
        return name if start is None else self._stored_as[start] + name.removeprefix(start)

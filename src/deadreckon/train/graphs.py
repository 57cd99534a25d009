"""`--graphs`: any agent's `sample` and `update` as CUDA graphs."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from deadreckon.errors import CaptureWarning, InputError
from deadreckon.optim.averaging import EMA
from deadreckon.replay.device import DeviceSource, to_device_if_it_fits
from deadreckon.replay.mixture import Mixture
from deadreckon.replay.source import ReplaySource
from deadreckon.runtime.graphs import CUDAGraph
from deadreckon.train.agent import Agent, Loss


def check_device(device: torch.device) -> None:
    if device.type == "mps":
        raise InputError("graphs needs a CUDA device, and mps is none.")


def capture(agent: Agent, source: Any) -> Any:
    """Put graphs in the place of the two methods. Returns the source to go on with.

    Call it before the first update of a launch, once any checkpoint is loaded.
    """
    for member in getattr(agent, "members", [agent]):
        vars(member)["update"] = _CapturedUpdate(member)
    if isinstance(source, ReplaySource):
        source = to_device_if_it_fits(source)
    replays = [source]
    if isinstance(source, Mixture):
        source = source.mapped(to_device_if_it_fits)
        replays = [source.own, source.logs]
    on_device = all(isinstance(each, DeviceSource) for each in replays)
    # Relabelling asks the environment for rewards, which a graph cannot.
    if on_device and not getattr(agent, "hindsight", None):
        sample, name = agent.sample, f"{type(agent).__name__}'s sample"
        graph = CUDAGraph(lambda: sample(source), agent.device, name=name)
        vars(agent)["sample"] = lambda _: graph()
    return source


class _CapturedUpdate:
    """A replay runs no Python, so this advances the counters that `update` would have.

    An agent that makes itself a new `Updater` gets a new graph.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self._update, self._device = agent, agent.update, agent.device
        self._name = f"{type(agent).__name__}'s update"
        self._begin()

    def __call__(self, batch: object) -> Loss:
        if self._updaters != self._agent.updaters:
            self._begin()
        with self._schedules_aside():
            return self.graph(batch)

    def _begin(self) -> None:
        self._updaters = self._agent.updaters
        held = (each for module in self._agent.modules() for each in vars(module).values())
        self._counters: list[tuple[Any, str]] = [(each, "updates") for each in self._updaters]
        self._counters += [(each, "calls") for each in held if isinstance(each, EMA)]
        self._increments: list[int] = []
        self.graph = CUDAGraph(self._run, self._device, name=self._name, on_replay=self._count)

    @contextlib.contextmanager
    def _schedules_aside(self) -> Iterator[None]:
        """Schedules compute in Python. They step outside the graph, and write into a tensor."""
        aside = [(each, each.schedule, each.updates) for each in self._updaters if each.schedule]
        for updater, _, _ in aside:
            updater.schedule = None
            for group in updater.optimizer.param_groups:
                # Only a fused optimizer reads its rate from the device without waiting for it.
                device = self._device if group.get("fused") else torch.device("cpu")
                dtype = torch.float64 if device.type == "cpu" else torch.float32
                group["lr"] = torch.as_tensor(group["lr"], dtype=dtype, device=device)
        try:
            yield
        finally:
            for updater, schedule, before in aside:
                updater.schedule = schedule
                for _ in range(updater.updates - before):
                    schedule.step()

    def _run(self, batch: object) -> Loss:
        before = [getattr(*counter) for counter in self._counters]
        with self._capturable():
            loss = self._update(batch)
        self._increments = [getattr(*c) - n for c, n in zip(self._counters, before, strict=True)]
        for (part, _), moved in zip(self._counters, self._increments, strict=True):
            varies = isinstance(part, EMA) and (part.every > 1 or part.calls <= part.start)
            if moved and varies and not self.graph.eager:
                self.graph.eager, why = True, "it updates an EMA with `every` or `start`"
                message = f"{self._name} cannot be a CUDA graph, and runs eagerly: {why}."
                warnings.warn(CaptureWarning(message), stacklevel=1)
        return loss

    def _count(self) -> None:
        for (part, name), increment in zip(self._counters, self._increments, strict=True):
            setattr(part, name, getattr(part, name) + increment)

    @contextlib.contextmanager
    def _capturable(self) -> Iterator[None]:
        """Fused Adam needs only this flag. A checkpoint must not take it to a CPU."""
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        every = (group for updater in self._updaters for group in updater.optimizer.param_groups)
        groups = [group for group in every if capturing and group.get("capturable") is False]
        for group in groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in groups:
                group["capturable"] = False

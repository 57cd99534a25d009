"""A network in the data's own terms: recent observations in, a chunk of actions out."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from deadreckon.compat.demonstrations import normaliser_for
from deadreckon.config.imitation import ImitationConfig
from deadreckon.data.demos import Episode, Field, resize, views
from deadreckon.data.demos.channels import View
from deadreckon.data.demos.cleaning import LONGEST_GLITCH
from deadreckon.data.demos.episodes import Column
from deadreckon.data.demos.joints import Angles, wrapped
from deadreckon.envs import spaces
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.imitation import live
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.execution import Background, Execution
from deadreckon.imitation.heads.base import Conditioning
from deadreckon.imitation.keys import matched
from deadreckon.imitation.network import ChunkNetwork, Shapes, StackedNetwork, space_of
from deadreckon.nn.crops import centre_crop, cropped_side
from deadreckon.nn.history import recent_observations
from deadreckon.nn.instructions import Instructions
from deadreckon.policy.base import Export, Policy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.types import Record, Spec

A = TypeVar("A", np.ndarray, Tensor)  # A batch is read as arrays, and then moved to a device.


class ChunkPolicy(Policy):
    """Inputs, an encoder and a head. A single action is a chunk of one.

    Attributes:
        inputs: The fields that it observes, as the data has them.
        doubles: Those that stay in float64 until they are normalised, such as a map's coordinates.
        views: Each camera, and which channels of which input it shows.
        sized: The state and the cameras, as the network takes them before the crop.
        taught: The instructions of its demonstrations.
        upside_down: The inputs whose live frames come upside down.
    """

    config: ImitationConfig
    can_sample = False
    normalised_to: Literal["unit", "range"] = "range"

    def __init__(self, config: ImitationConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.inputs = {name: Field(tuple(s), dtype) for name, (s, dtype) in spec["inputs"].items()}
        self.views = {name: View(*view) for name, view in spec["views"].items()}
        self.angles = {name: Angles(*each) for name, each in spec["angles"].items()}
        self.sized = self._sized()
        numbers = {n: f for n, f in self.sized.items() if n not in self.views and self.is_state(f)}
        self.state = {name: normaliser_for(config)(field.shape) for name, field in numbers.items()}
        self.doubles = [name for name, field in numbers.items() if field.dtype == "float64"]
        for name in self.doubles:
            self.state[name].double()
        self.normalisers = nn.ModuleList(self.state.values())
        self.ranges = live.Ranges(spec.get("ranges", {}), self.inputs)
        self.upside_down = frozenset(spec.get("upside_down", ()))

        self.instructions = Instructions(config.language, **spec["instructions"])
        self.taught: list[str] = spec["taught"]
        self.needs_instruction = len(self.taught) > 1 and config.language != "none"
        self.listens = self.needs_instruction or spec.get("listens", False)
        """Whether an instruction changes what it does. A pretrained policy may know several."""

        widths = {name: math.prod(field.shape) for name, field in numbers.items()}
        steps, angles = config.chunk_length, self.angles.get("action")
        self.chunks = Chunks(self.action_space, steps, sum(widths.values()), angles)
        execute, period = config.execute or max(1, steps // 2), angles and np.array(angles.period)
        self.execution = Execution(self.chunks.shape, execute, config.ensembling, period)
        seen = self.sized | {name: self._cropped(self.sized[name]) for name in self.views}
        frames = {name: seen[name].shape[:2] for name in self.views}
        shapes = Shapes(
            seen, frames, widths, self.instructions.width, self.listens, self.action_space
        )
        self.network = self.build_network(shapes)

    def build_network(self, shapes: Shapes) -> ChunkNetwork:
        return StackedNetwork(self.config, shapes)  # type: ignore[arg-type]

    def is_state(self, field: Field) -> bool:
        """Of an input that is no camera: whether it is numbers, to be normalised."""
        return True

    def for_task(self, task: int) -> "ChunkPolicy":
        """The policy for one of the tasks that it learned one after another."""
        return self

    @property
    def device(self) -> torch.device:
        return self.instructions.table.device

    def forward(
        self, observation: Mapping[str, Tensor], instruction: Tensor, noise: Tensor | None
    ) -> Tensor:
        """A chunk [B, T, A] in the actions' units, from `sized` inputs [B, history, ...]."""
        observation = self.centred(observation)
        state, features = self.state_of(observation)[:, -1], self.encode(observation, instruction)
        return self.decode(self.chunk_for(features, noise), state)

    def chunk_for(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        return self.network.head(features, noise)

    @property
    def noise_shape(self) -> tuple[int, ...] | None:
        """Of the standard normal numbers that one chunk takes, if it takes any."""
        return self.network.head.noise_shape if self.network.head.samples else None

    def encode(
        self,
        observation: Mapping[str, Tensor],
        instruction: Tensor,
        network: ChunkNetwork | None = None,
    ) -> Conditioning:
        """Of cropped inputs. The `network` that is being trained gives a row for each loss."""
        state = self.normalised(observation)
        vectors, cells, _ = (network or self.network)(observation, state, instruction)
        frames = [observation[name][:, -1] for name in self.views]
        return Conditioning(vectors.flatten(0, 1) if network else vectors[:, -1], cells, frames)

    def normalised(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        """Each field of the state, as [B, history, numbers]."""
        fields = (normalise(observation[name]) for name, normalise in self.state.items())
        return [values.reshape(*values.shape[:2], -1) for values in fields]

    def decode(self, chunk: Tensor, state: Tensor) -> Tensor:
        """A head's answer as actions that are safe to send from this `state`."""
        return self._safe(self.chunks.decode(chunk, state), state)

    def centred(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`sized` inputs as the network takes them: with the centre crop, and angles unwrapped."""
        ready = dict(observation)
        for name in self.views.keys() & ready.keys():
            ready[name] = centre_crop(ready[name], self.config.vision.crop)
        for name in self.angles.keys() & ready.keys():
            period, _, start = torch.tensor(self.angles[name], device=ready[name].device)
            ready[name] = wrapped(ready[name], start, period)
        return ready

    def state_of(self, observation: Mapping[str, Tensor]) -> Tensor:
        """Every number of the state, in its own units: [B, history, S]."""
        leaf = next(iter(observation.values()))
        parts = [observation[name].reshape(*leaf.shape[:2], -1).float() for name in self.state]
        return torch.cat(parts, 2) if parts else torch.zeros(*leaf.shape[:2], 0, device=leaf.device)

    @torch.inference_mode()
    def predict(
        self, observation: Mapping[str, np.ndarray], texts: Sequence[str], rng: Rng
    ) -> np.ndarray:
        """`forward` for arrays, with noise from `rng`."""
        shape = self.noise_shape
        noise = rng.standard_normal((len(texts), *shape), np.float32) if shape else None
        given = observation, self.vectors_of(texts), noise
        if not (chunk := self(*nested.to_device(given, self.device))).isfinite().all():
            raise FloatingPointError("The policy's actions are not finite.")
        return chunk.numpy(force=True)

    def act(
        self,
        timestep: TimeStep,
        carry: Nested,
        rng: Rng,
        sample: bool = False,
        background: Background | None = None,
    ) -> tuple[np.ndarray, Nested]:
        """The carry is the recent observations, the plan, and how long a glitch has lasted."""
        self.require_actions()
        earlier, plan, lasted = carry or (None, None, np.zeros(len(timestep.first), int))
        timestep = nested.to_numpy(timestep)
        texts = self.or_default(timestep.instruction, len(timestep.first))
        seen = matched(timestep.observation, self.inputs)
        if earlier:  # A new episode has no reading to fall back on.
            lasted = np.where(timestep.first, LONGEST_GLITCH, lasted)
            seen, lasted = self.ranges.without_glitches(seen, earlier, lasted)
        seen = self.to_remember(seen, texts)
        recent = recent_observations(seen, timestep.first, earlier, self.config.history)

        def predict(rows: np.ndarray) -> np.ndarray:
            inputs = self.as_trained(nested.take(recent, rows))
            return self.predict(inputs, [texts[row] for row in rows], of_rows(rng, rows))

        execution, followed = background or self.execution, texts if self.listens else None
        vectors, plan = execution.step(plan, timestep.first, predict, followed)
        if self.execution.shape[0] > 1 and self.state:  # The robot has moved since it was planned.
            now = {name: seen[name][:, None] for name in self.state}
            now, step = nested.to_device((now, vectors[:, None]), self.device)
            vectors = self._safe(step.float(), self.state_of(now)[:, 0])[:, 0].numpy(force=True)
        return self.chunks.as_actions(vectors, timestep.legal), (recent, plan, lasted)

    def to_remember(
        self, seen: dict[str, np.ndarray], texts: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """What the history keeps of a batch of observations. Further keys reach the network."""
        return seen

    def require_actions(self) -> None:
        if not self.spec["acts"]:
            raise InputError(
                "This model saw only video, so it knows no actions. Fine-tune it on "
                "demonstrations with --pretrained."
            )

    def require_sound(self, recent: Mapping[str, np.ndarray]) -> None:
        """No command is safe if its joint's newest reading is a sentinel, or in other units."""
        if not (self.config.limit_jumps and self.state):
            return
        state = self.state_of(nested.to_device({n: recent[n] for n in self.state}, self.device))
        if len(faults := self.chunks.faults(state[:, -1]).nonzero()):
            row, number = faults[0].tolist()
            reading = state[row, -1] @ self.chunks.targets[:, number]
            raise InputError(
                f"The joint of action {number} reads {reading:.5g}, far beyond all in training, so "
                "no command for it is safe. Check the sensor and its units."
            )

    def or_default(self, texts: Sequence[str] | None, count: int) -> Sequence[str]:
        """The instructions of `count` episodes. A policy that was taught only one needs none."""
        if texts is None and self.needs_instruction:
            raise InputError(
                f"This policy needs an instruction, such as instruction={self.taught[0]!r}."
            )
        return texts or (self.taught or [""])[:1] * count

    def vectors_of(self, texts: Sequence[str]) -> Tensor:
        return self.instructions(texts if self.listens else (self.taught or [""])[:1] * len(texts))

    def as_trained(self, recent: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Live inputs [B, history, ...] as `sized` ones."""
        shown = {view.field for view in self.views.values()}
        ready = {name: values for name, values in recent.items() if name not in shown}
        for name, view in self.views.items():
            values, size = recent[view.field], self.sized[name].shape[:2]
            frames = values.reshape(-1, *values.shape[2:])
            if self.inputs[view.field].is_image:
                frames = self.turned(view.field, live.pictures(frames, view.field))
            frames = view.of(frames)
            frames = frames if frames.shape[1:3] == size else resize(frames, size)
            ready[name] = frames.reshape(*values.shape[:2], *frames.shape[1:])
        return ready

    def as_seen(self, episode: Episode) -> Episode:
        """With a field for each camera, and angles unwrapped."""
        columns, mapped = episode.columns, dict[str, Column]()
        for name, view in self.views.items():
            if not views.recorded(episode, view.field):
                mapped[name] = views.Blank(episode.source, self.sized[name])
            elif view != View(name) or columns[name].field.shape[2:] != (3,):
                mapped[name] = views.Mapped(columns[view.field], view.of)
        for name, angles in self.angles.items():
            if views.recorded(episode, name):
                mapped[name] = views.Mapped(columns[name], angles.unwrapped)
        return views.with_columns(episode, mapped)

    def turned(self, camera: str, frames: np.ndarray) -> np.ndarray:
        """Live frames [N, H, W, C] the way up that training saw them, and the reverse."""
        return np.ascontiguousarray(frames[:, ::-1]) if camera in self.upside_down else frames

    def exports(self, timestep: TimeStep) -> dict[str, Export]:
        """One pass from recent observations to a chunk, with all of its denoising."""
        self.require_actions()
        newest = matched(nested.to_numpy(timestep.observation), self.inputs)
        steps = range(self.config.history)
        recent = {n: np.stack([np.roll(v, k, 0) for k in steps], 1) for n, v in newest.items()}
        inputs = {"observation": nested.to_device(self.as_trained(recent), "cpu")}
        count, table = len(timestep.first), self.vectors_of(self.taught or [""])
        if len(table) > 1 and self.listens:
            inputs["instruction"] = torch.arange(count) % len(table)
        if self.noise_shape:
            seeded = torch.Generator().manual_seed(0)
            inputs["noise"] = torch.randn(count, *self.noise_shape, generator=seeded)

        def chunk(*arguments: Nested) -> dict[str, Nested]:
            given = dict(zip(inputs, arguments, strict=True))
            rows = next(iter(given["observation"].values())).shape[0]
            number = given.get("instruction", torch.zeros(rows, dtype=torch.long))
            return {"actions": self(given["observation"], table[number], given.get("noise"))}

        return {"": Export(chunk, inputs)}

    def metadata(self) -> Record:
        return super().metadata() | {
            "observation_space": spaces.describe(space_of(self.sized)),
            "cameras": {name: view._asdict() for name, view in self.views.items()},
            **{name: self.spec[name] for name in ("fps", "names")},
            "instructions": self.taught,
            "execute": self.execution.execute,
        }

    def _safe(self, vectors: Tensor, state: Tensor) -> Tensor:
        if self.config.limit_jumps and not self.chunks.is_discrete:
            vectors = self.chunks.within_reach(vectors, state)
        return self.chunks.as_recorded(vectors)

    def _sized(self) -> dict[str, Field]:
        sized = {}
        for name, field in self.inputs.items():
            shown = {camera: view for camera, view in self.views.items() if view.field == name}
            for camera, view in shown.items():
                _, height, width, channels = view.of(np.zeros((1, *field.shape), field.dtype)).shape
                sized[camera] = Field((*self.config.camera_size(height, width), channels), "uint8")
            sized |= {} if shown else {name: field}
        return sized

    def _cropped(self, camera: Field) -> Field:
        *sides, channels = camera.shape
        crop = self.config.vision.crop
        return Field((*(cropped_side(side, crop) for side in sides), channels), "uint8")

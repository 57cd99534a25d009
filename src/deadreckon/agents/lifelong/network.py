"""Networks that encode each frame alone, steered by the instruction, and then model time.

The order in which layers are made is that of PackNet's masks and of an optimizer's state.
"""

import abc
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from deadreckon.agents.lifelong.config import LifelongConfig
from deadreckon.imitation.heads import build_head
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head
from deadreckon.imitation.network import CONDITION, ChunkNetwork, InputsEncoder, Shapes
from deadreckon.nn.cameras import CameraEncoder
from deadreckon.nn.film import FilmEncoder
from deadreckon.nn.inputs import WORDS, JoinedLinear, PerInput
from deadreckon.nn.temporal import TEMPORAL, CausalTransformer

ENCODED = "(encoded)"
"""The key of an observation for frames [B, history, F] that have been through `each_frame`."""

_SYMBOLS = 12
_TRUNK = 16  # The width of the MLP before the step head, in tokens' widths: 1,024 for LIBERO's 64.


class TemporalNetwork(ChunkNetwork):
    def __init__(self, config: LifelongConfig, shapes: Shapes) -> None:
        super().__init__()
        self._config, self._shapes, vision = config, shapes, config.vision
        self.language = JoinedLinear({WORDS: shapes.language}, CONDITION)
        nn.init.normal_(self.language.weight, std=0.5)  # Its input has a length of about 1.
        self.own = InputsEncoder(config.encoder, shapes.inputs) if config.encoder else None
        has_backbone = vision.backbone and shapes.frames and not self.own
        self.cameras = CameraEncoder(vision, shapes.frames, 1, CONDITION) if has_backbone else None
        self._widths = {"(own)": self.own.width} if self.own else dict(shapes.state)
        self._widths |= (self.cameras.widths if self.cameras else {}) | {"(instruction)": CONDITION}

    def forward(
        self, observation: Mapping[str, Tensor], state: Sequence[Tensor], instruction: Tensor
    ) -> Conditioning:
        frames, cells = observation.get(ENCODED), None
        if frames is None:
            frames, cells, _ = self.each_frame(observation, state, instruction)
        return Conditioning(self.summarise(frames, instruction), cells)

    def each_frame(
        self, observation: Mapping[str, Tensor], state: Sequence[Tensor], instruction: Tensor
    ) -> Conditioning:
        """Vectors [B, history, F], and the cells of the newest frame."""
        frames = {name: values.flatten(0, 1) for name, values in observation.items()}
        windows, cells = next(iter(observation.values())).shape[:2], None
        condition = self.language(instruction).repeat_interleave(windows[1], dim=0)
        vectors = [self.own(frames)] if self.own else [field.flatten(0, 1) for field in state]
        if self.cameras:
            alone = {name: frames[name][:, None] for name in self.cameras.names}
            points, cells = self.cameras(alone, condition, self.head.attends)
            vectors += points
        encoders = zip(self.pictures.names, self.pictures, strict=True)
        pictures = [encoder(frames[name], condition) for name, encoder in encoders]
        joined = self.join([*vectors, condition], pictures).unflatten(0, windows)
        return Conditioning(joined, None if cells is None else cells.unflatten(0, windows)[:, -1])

    @abc.abstractmethod
    def join(self, vectors: list[Tensor], pictures: list[Tensor]) -> Tensor:
        """One vector for each frame, from one for each of `_widths` and of `pictures`."""

    @abc.abstractmethod
    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        """What the head reads, [B, supervised, F], from [B, history, ...]."""

    def _add_pictures(self) -> None:
        """Encoders of the grids of symbols, and of the cameras that have no backbone."""
        model, inputs = self._config.model, self._shapes.inputs
        names = [] if self.own else [name for name in inputs if name not in self._widths]
        self.pictures = PerInput(names)
        for name in names:
            field, symbols = inputs[name], 0 if name in self._shapes.frames else _SYMBOLS
            self.pictures.append(
                FilmEncoder(field.shape, CONDITION, model.hidden, model.channels, symbols)
            )

    def _new_head(self, width: int) -> Head:
        config, shapes = self._config, self._shapes
        cells = self.cameras.cells if self.cameras else ()
        sizes = FeatureSizes({"(time)": width}, cells, shapes.frames)
        return build_head(config.full_head, sizes, config.chunk_length, shapes.actions)


class GatedNetwork(TemporalNetwork):
    """The instruction embedding gates the hidden units, so that tasks overlap less."""

    def __init__(self, config: LifelongConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        model = config.model
        self.state = JoinedLinear(self._widths, model.hidden)
        self._add_pictures()
        self.gates = JoinedLinear({WORDS: shapes.language}, 2 * model.hidden)
        nn.init.normal_(self.gates.weight)
        nn.init.constant_(self.gates.bias, 0.2)
        self.temporal = TEMPORAL[model.temporal](model.hidden, config.history, model.layers)
        # A chunk head adds features to tokens or noise of unit size, which would drown them.
        norm = nn.Identity if config.head.kind == "step" else nn.LayerNorm
        self.norm = norm(model.hidden, elementwise_affine=False)
        self.head = self._new_head(model.hidden)

    def join(self, vectors: list[Tensor], pictures: list[Tensor]) -> Tensor:
        return sum(pictures, self.state(torch.cat(vectors, dim=1))).relu()

    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        before, after = self.gates(instruction).relu().chunk(2, dim=1)
        return self.norm(self.temporal(frames * before[:, None]) * after)[:, None]


class ResNetT(TemporalNetwork):
    """LIBERO's (Liu et al., 2023): a transformer over a token for each input of each frame.

    The head reads the instruction's token. A chunk head brings its own MLP.
    """

    def __init__(self, config: LifelongConfig, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        model, width = config.model, config.model.hidden
        layers = (nn.Linear(inputs, width) for inputs in self._widths.values())
        self.tokens = PerInput([*self._widths], layers)
        self._add_pictures()
        self.temporal = CausalTransformer(width, config.history, model.layers)
        self.trunk = nn.Sequential()
        if config.head.kind == "step":
            self.supervised = config.history  # It is causal, so each frame is an example.
            width *= _TRUNK
            self.trunk.extend([nn.Linear(model.hidden, width), nn.ReLU()])
            self.trunk.extend([nn.Linear(width, width), nn.ReLU()])
        self.head = self._new_head(width)

    def join(self, vectors: list[Tensor], pictures: list[Tensor]) -> Tensor:
        tokens = (layer(vector) for layer, vector in zip(self.tokens, vectors, strict=True))
        return torch.cat([*pictures, *tokens], dim=1)

    def summarise(self, frames: Tensor, instruction: Tensor) -> Tensor:
        tokens = frames.unflatten(2, (-1, self._config.model.hidden))
        return self.trunk(self.temporal(tokens)[:, -self.supervised :, -1])

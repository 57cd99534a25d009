"""An imitation policy that draws several chunks, and lets its critics choose."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.agents.q_chunking.recipe import QChunkingConfig
from deadreckon.imitation.heads.base import Conditioning
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.nn.blocks import mlp, zeroed
from deadreckon.nn.normalisers import ReturnScale
from deadreckon.types import Spec


class _QNetwork(nn.Module):
    """A state's part of the first layer is worked out once for all of its candidates."""

    def __init__(self, features: int, actions: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.state, self.chunk = nn.Linear(features, hidden[0]), nn.Linear(actions, hidden[0])
        self.rest = nn.Sequential(nn.LayerNorm(hidden[0]), nn.ReLU(), *mlp([*hidden, 1]))
        zeroed(self.rest[-1])

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        return self.rest(self.state(features)[:, None] + self.chunk(chunks.flatten(2)))[..., 0]


class ChunkCritics(nn.Module):
    """Two Q networks of the `steps` of a chunk that are executed, and a state's value.

    Outputs are logits of discounted success, or else returns in the units of `scale`.
    """

    def __init__(self, features: int, steps: int, actions: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.steps, self.state = steps, mlp([features, *hidden, 1])
        self.twins = nn.ModuleList(_QNetwork(features, steps * actions, hidden) for _ in range(2))

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        """Outputs [2, B, N] for the chunks [B, N, T, A]."""
        return torch.stack([twin(features, chunks[:, :, : self.steps]) for twin in self.twins])


class BestOfN(ChunkPolicy):
    config: QChunkingConfig
    maturity: Tensor  # From 0 to 1, as the critics learn. They misjudge unusual chunks at first.

    def __init__(self, config: QChunkingConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        features, actions = sum(self.network.head.sizes.vector.values()), self.chunks.shape[1]
        steps = spec.get("scored_steps", self.execution.execute)  # `execute` may change.
        self.critics = ChunkCritics(features, steps, actions, config.critic)
        self.scale, self.by_success = ReturnScale(), spec["by_success"]
        self.register_buffer("maturity", torch.zeros(()))

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.config.candidates, *self.network.head.noise_shape

    def chunk_for(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        """The first candidate is the imitation policy's own. Both critics must prefer another."""
        assert noise is not None
        head, count = self.network.head, self.config.candidates
        spread = 1 + (self.config.spread - 1) * self.maturity
        noise = torch.cat([noise[:, :1], spread * noise[:, 1:]], 1)
        many = Conditioning(features.vector[:, None].expand(-1, count, -1).flatten(0, 1))
        chunks = head(many, noise.flatten(0, 1)).view(-1, count, *self.chunks.shape)
        if not head.samples:
            chunks = torch.cat([head(features, None)[:, None], chunks[:, 1:]], 1)
        q = self.critics(features.vector, chunks)
        best = (q - q[..., :1]).amin(0).argmax(1)
        return chunks.gather(1, best.view(-1, 1, 1, 1).expand(-1, 1, *self.chunks.shape))[:, 0]

    def value(self, output: Tensor) -> Tensor:
        """What an output of the critics stands for."""
        return output.sigmoid() if self.by_success else self.scale(output)

    def error(self, output: Tensor, value: Tensor) -> Tensor:
        """The loss of each output, which is least where it stands for `value`."""
        if not self.by_success:
            return (output - self.scale.inverse(value)).square()
        wanted = value.clamp(0, 1).expand_as(output)
        return functional.binary_cross_entropy_with_logits(output, wanted, reduction="none")

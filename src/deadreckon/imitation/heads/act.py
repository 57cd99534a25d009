"""ACT (Zhao et al., 2023): a transformer that is trained as a conditional VAE's decoder."""

import torch
from torch import Tensor, nn

from deadreckon.config.imitation import ATTENTION_WIDTH, HeadConfig
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Head, Target
from deadreckon.nn.inputs import JoinedLinear


class ACTHead(Head):
    """The encoder's tokens are the latent, the feature vector, and the cells of the cameras' maps.

    The decoder has one layer, since the paper's code reads only the first of its seven. In
    training, a second encoder infers the latent from the true chunk. In acting, the latent is 0.
    """

    attends = True

    def __init__(self, config: HeadConfig, sizes: FeatureSizes, shape: tuple[int, int]) -> None:
        super().__init__(config, sizes, shape)
        width, (steps, actions) = config.width, shape
        self.vector_in = JoinedLinear(sizes.vector, width)
        cells, channels = sizes.cells or (0, 0)
        self.cells_in = nn.Linear(channels, width) if cells else None
        self.latent_in = nn.Linear(config.latent, width)
        self.token_positions = _positions(2 + cells, width)
        self.encoder = _encoder(width, config.layers)
        self.query_positions = _positions(steps, width)
        self.decoder = _layer(nn.TransformerDecoderLayer, width)
        self.chunk_out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, actions))

        self.chunk_in = nn.Linear(actions, width)
        self.chunk_positions = _positions(1 + steps, width)
        self.posterior = _encoder(width, 1)
        self.latent_out = nn.Linear(width, 2 * config.latent)
        # At first the latent is pure noise, which would teach the decoder to ignore its tokens.
        for weights in self.latent_in.weight, *self.latent_out.parameters():
            nn.init.zeros_(weights)

    def forward(self, features: Conditioning, noise: Tensor | None) -> Tensor:
        latent = features.vector.new_zeros(features.vector.shape[0], self.config.latent)
        return self._decode(features, latent)

    def loss(self, features: Conditioning, target: Target) -> dict[str, Tensor]:
        chunk, weight = target.chunk, target.weight[..., None]
        # The KL term would otherwise collapse the observation's features.
        observation = self.vector_in(features.vector).detach()
        tokens = torch.cat([observation[:, None], self.chunk_in(chunk) * weight], dim=1)
        summary = self.posterior(tokens + self.chunk_positions)[:, 0]
        mean, log_variance = self.latent_out(summary).chunk(2, dim=1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        l1 = ((self._decode(features, latent) - chunk).abs() * weight).mean()
        return {"l1": l1, "kl": self.config.kl_weight * kl}

    def _decode(self, features: Conditioning, latent: Tensor) -> Tensor:
        tokens = torch.stack([self.latent_in(latent), self.vector_in(features.vector)], dim=1)
        if self.cells_in:
            tokens = torch.cat([tokens, self.cells_in(features.cells)], dim=1)
        memory = self.encoder(tokens + self.token_positions)
        queries = self.query_positions.expand(latent.shape[0], -1, -1)
        return self.chunk_out(self.decoder(queries, memory))


def _positions(count: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(count, width) * 0.5)


def _encoder(width: int, layers: int) -> nn.Module:
    blocks = (_layer(nn.TransformerEncoderLayer, width) for _ in range(layers))
    return nn.Sequential(*blocks, nn.LayerNorm(width))


def _layer(kind: type[nn.Module], width: int) -> nn.Module:
    heads = width // ATTENTION_WIDTH
    return kind(width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True)

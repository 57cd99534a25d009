"""Three ways from features to a chunk of actions [B, T, A], whose numbers are normalised."""

from deadreckon.imitation.heads.act import ACTHead
from deadreckon.imitation.heads.base import Head
from deadreckon.imitation.heads.diffusion import DiffusionHead
from deadreckon.imitation.heads.mixture import ChunkMixtureHead

HEADS: dict[str, type[Head]] = {
    "mixture": ChunkMixtureHead,
    "diffusion": DiffusionHead,
    "act": ACTHead,
}

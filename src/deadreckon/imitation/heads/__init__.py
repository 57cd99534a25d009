"""The ways from features to a chunk of actions [B, T, A], whose numbers are normalised."""

import gymnasium as gym

from deadreckon.config.imitation import HeadConfig
from deadreckon.imitation.heads.act import ACTHead
from deadreckon.imitation.heads.base import FeatureSizes, Head
from deadreckon.imitation.heads.diffusion import DiffusionHead
from deadreckon.imitation.heads.mixture import CategoricalHead, MixtureHead
from deadreckon.imitation.heads.video import VideoHead

HEADS: dict[str, type[Head]] = {
    "step": MixtureHead,
    "mixture": MixtureHead,
    "diffusion": DiffusionHead,
    "act": ACTHead,
    "video": VideoHead,
}


def build_head(config: HeadConfig, sizes: FeatureSizes, steps: int, actions: gym.Space) -> Head:
    is_choice = config.kind == "step" and isinstance(actions, gym.spaces.Discrete)
    kind = CategoricalHead if is_choice else HEADS[config.kind]
    return kind(config, sizes, (steps, gym.spaces.flatdim(actions)))

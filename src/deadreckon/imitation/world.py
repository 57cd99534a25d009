"""A policy with the video head as a world model, on `sized` arrays [B, history, ...]."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from deadreckon.imitation.heads.base import Conditioning
from deadreckon.imitation.heads.video import VideoHead
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng

Arrays = Mapping[str, np.ndarray]


@torch.inference_mode()
def predict_frames(
    policy: ChunkPolicy,
    observation: Arrays,
    texts: Sequence[str],
    rng: Rng,
    actions: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each camera's frame after the `actions`, or after those that the demonstrators would take.

    Outside the crop, it shows the present.
    """
    head, features, state = _present(policy, observation, texts)
    chunk = None if actions is None else policy.chunks.encode(_tensors(policy, actions), state)
    noise = rng.standard_normal(head.images(features.frames).shape, np.float32)
    images = head.sample("frame", features, _tensors(policy, noise), chunk)
    if not images.isfinite().all():
        raise FloatingPointError("The model's frames are not finite.")
    whole = _tensors(policy, {name: observation[name][:, -1].copy() for name in policy.views})
    crops, canvases = policy.centred(whole).values(), head.frames(images).unbind(1)
    for crop, canvas in zip(crops, canvases, strict=True):
        crop.copy_(canvas[:, : crop.shape[1], : crop.shape[2]])
    return nested.to_numpy(whole)


@torch.inference_mode()
def inverse_dynamics(
    policy: ChunkPolicy, observation: Arrays, texts: Sequence[str], rng: Rng, future: Arrays
) -> np.ndarray:
    """The chunks [B, T, A] that lead to each camera's `future` frame."""
    head, features, state = _present(policy, observation, texts)
    images = head.images([*policy.centred(_tensors(policy, future)).values()])
    noise = _tensors(policy, rng.standard_normal((len(texts), *head.shape), np.float32))
    return policy.decode(head.sample("actions", features, noise, images), state).numpy(force=True)


def _present(
    policy: ChunkPolicy, observation: Arrays, texts: Sequence[str]
) -> tuple[VideoHead, Conditioning, Tensor]:
    seen, head = policy.centred(_tensors(policy, observation)), policy.network.head
    assert isinstance(head, VideoHead)
    return head, policy.encode(seen, policy.vectors_of(texts)), policy.state_of(seen)[:, -1]


def _tensors(policy: ChunkPolicy, arrays: nested.Nested) -> nested.Nested:
    return nested.to_device(arrays, policy.device)

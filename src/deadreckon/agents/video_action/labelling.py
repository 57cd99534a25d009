"""Actions for plain video, by an inverse-dynamics model of the demonstrations (Baker et al., 2022).

Telling what was done from the frames around a step takes far fewer demonstrations than deciding
what to do. It holds only for video of the same robot through the same cameras.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon.data.demos import Episode, Windows, views
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.nn.backbones import SharedKeypoints
from deadreckon.optim.parameters import AdamW
from deadreckon.optim.schedules import warmup_cosine
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import derive_seed, generator, preserve_rng

_AROUND = -1, 0, 1, 2  # An action shows in the frames after it, and its start in those before.
_BATCH, _CHANNELS, _WIDTH, _LR = 32, 8, 128, 5e-3


class InverseDynamics(nn.Module):
    """From the keypoints of each frame alone, to the normalised state and action of a step."""

    def __init__(self, policy: ChunkPolicy, outputs: int) -> None:
        super().__init__()
        cameras = [SharedKeypoints(3, _CHANNELS, max(policy.sized[n].shape)) for n in policy.views]
        self.keypoints = nn.ModuleList(cameras)
        seen = len(_AROUND) * sum(camera.width for camera in cameras)
        self.direct = nn.Linear(seen, outputs)
        self.rest = nn.Sequential(nn.Linear(seen, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, outputs))

    def forward(self, cameras: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.keypoints, cameras, strict=True)
        points = torch.cat([find(frames[:, :, None]) for find, frames in pairs], dim=1)
        return self.direct(points) + self.rest(points)


def with_actions(policy: ChunkPolicy, episodes: Sequence[Episode], updates: int) -> list[Episode]:
    """`episodes`, where each video that has every camera is given actions, and the state."""
    shown = [policy.as_seen(each) for each in episodes if each.has_actions]
    fields = {name: shown[0].columns[name].field for name in [*policy.state, "action"]}
    rng, device = generator(policy.config.seed, "labelling"), policy.device

    def windows(episodes: Sequence[Episode], *more: str) -> Windows:
        offsets = dict.fromkeys(policy.views, _AROUND) | dict.fromkeys(more, (0,))
        sizes = {name: policy.sized[name].shape[:2] for name in policy.views}
        return Windows(episodes, offsets, image_size=sizes, memory=policy.config.cache * 10**6)

    def numbers(values: nested.Nested) -> Tensor:
        return torch.cat([values[name].flatten(1).float() for name in fields], dim=1)

    known = windows(shown, *fields)
    sample = numbers(nested.to_device(known[rng.integers(len(known), size=1024)].values, device))
    centre, scale = sample.mean(0), sample.std(0).clamp(min=1e-6)
    with preserve_rng():  # Every rank and every resume must arrive at the same labels.
        torch.manual_seed(derive_seed(policy.config.seed, "labelling"))
        model = InverseDynamics(policy, len(centre)).to(device)
        optimizer = AdamW(model.parameters(), _LR)
        schedule = warmup_cosine(optimizer, updates, updates // 20, 0.01)
        for _ in range(updates):
            batch = nested.to_device(known[rng.integers(len(known), size=_BATCH)].values, device)
            guess = model([batch[name] for name in policy.views])
            loss = functional.smooth_l1_loss(guess, (numbers(batch) - centre) / scale, beta=0.02)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    @torch.no_grad()
    def labelled(video: Episode) -> Episode:
        steps, parts = windows([policy.as_seen(video)]), []
        for some in np.array_split(np.arange(len(video)), -(-len(video) // _BATCH)):
            frames = nested.to_device(steps[some].values, device)
            parts.append(model([frames[name] for name in policy.views]) * scale + centre)
        sizes = [int(np.prod(field.shape)) for field in fields.values()]
        guesses, columns = torch.cat(parts).split(sizes, dim=1), {}
        for (name, field), guess in zip(fields.items(), guesses, strict=True):
            if not views.recorded(video, name):
                values = guess.numpy(force=True).reshape(-1, *field.shape).astype(field.dtype)
                columns[name] = views.InMemory(video.source, values)
        return views.with_columns(video, columns)

    def is_fit(episode: Episode) -> bool:
        cameras = (views.recorded(episode, view.field) for view in policy.views.values())
        return not episode.has_actions and all(cameras)

    return [labelled(each) if is_fit(each) else each for each in episodes]

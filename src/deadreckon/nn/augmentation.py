"""Random shifts and changes of intensity, as in DrQ (Kostrikov et al., 2021)."""

import torch
from torch import Tensor

from deadreckon.nn.observations import image_axes


def augment(stacks: Tensor, shift: int, intensity: float) -> Tensor:
    """Stacks of images [B, stack, ...] as floats in the same units. A stack changes as a whole.

    Args:
        shift: The furthest that one moves, in pixels, each way. Its edges repeat to fill the gap.
        intensity: It is multiplied by 1 + intensity * a normal draw clipped to [-2, 2].
    """
    batch, device = len(stacks), stacks.device
    _, height, width, channels = image_axes(stacks.shape[2:])
    frames = stacks.reshape(batch, -1, height, width, channels)
    if shift:
        down, across = torch.randint(-shift, shift + 1, (2, batch, 1), device=device)
        rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
        columns = (torch.arange(width, device=device) + across).clamp(0, width - 1)
        each = torch.arange(batch, device=device)[:, None, None]
        # This leaves the stack beside the channels in memory, where convolutions want it.
        frames = frames[each, :, rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2, 4)
    noise = torch.randn(batch, 1, 1, 1, 1, device=device).clamp(-2, 2)
    return (frames * (1 + intensity * noise)).reshape(stacks.shape)

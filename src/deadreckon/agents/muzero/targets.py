"""What the unrolled model should predict along a window of real experience.

State 0 starts the window, and step k leads from state k to state k + 1. K is the unroll.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deadreckon.ops.sequences import discount_powers
from deadreckon.replay.source import Window


class Targets(NamedTuple):
    reward: Tensor  # [B, K], of each step.
    value: Tensor  # [B, K + 1], of each state, for the player to move there.
    acted: Tensor  # [B, K + 1]: whether a real step was taken from the state.
    known: Tensor  # [B, K + 1]: whether its value, and the next reward, are known.


def return_horizons(ages: Tensor, longest: int, stale: int) -> Tensor:
    """Each window's n-step horizon. It shrinks with age, as old steps are further off-policy."""
    lost = ages * longest // stale if stale else torch.zeros_like(ages)
    return (longest - lost).clamp(min=1)


def n_step_targets(
    windows: Window, horizons: Tensor, bootstrap: Tensor, discount: float
) -> Targets:
    """Targets from windows of K + N steps, and the values [B, K + 1] at which their returns end.

    Past termination, the episode stays for ever in a state of no reward, and the model learns
    that. Past truncation nothing is known: returns bootstrap there, and later states are masked.
    A negative discount flips the sign of every other reward, as two players need.
    """
    states, horizon, device = bootstrap.shape[1], horizons[:, None], bootstrap.device
    longest = windows.reward.shape[1] - states + 1
    remaining = windows.length[:, None] - torch.arange(states, device=device)
    terminated, steps = windows.terminated[:, None], remaining.clamp(min=0).minimum(horizon)
    powers = discount_powers(discount, longest + 1, device)
    counted = torch.arange(longest, device=device) < steps[..., None]
    rewards = (windows.reward.unfold(1, longest, 1) * counted * powers[:-1]).sum(-1)
    value = rewards + powers[steps] * bootstrap.masked_fill(terminated & (remaining <= horizon), 0)
    acted = remaining > 0
    return Targets(windows.reward[:, : states - 1], value, acted, known=acted | terminated)


def traced_targets(
    windows: Window,
    horizons: Tensor,
    values: Tensor,
    traces: Tensor,
    discount: float,
    states: int,
) -> Targets:
    """V-trace targets, from the value [B, T + 1] of each state and the trace [B, T] of each step.

    A state's target is its own value plus the TD errors that follow, each times the discounts and
    the traces up to it. With traces of 1, that sum is the n-step return.
    """
    length, terminated = windows.length[:, None], windows.terminated[:, None]
    place = torch.arange(values.shape[1], device=values.device)
    values = values.masked_fill(terminated & (place >= length), 0)
    errors = (windows.reward + discount * values[:, 1:] - values[:, :-1]) * (place[:-1] < length)
    ahead = errors.shape[1] - states + 1
    traces = traces.unfold(1, ahead, 1) * (place[:ahead] < horizons[:, None, None])
    errors, decays = errors.unfold(1, ahead, 1) * traces, discount * traces
    total = errors[..., -1]
    for step in reversed(range(ahead - 1)):
        total = errors[..., step].addcmul(decays[..., step], total)
    acted = place[:states] < length
    reward = windows.reward[:, : states - 1]
    return Targets(reward, values[:, :states] + total, acted, known=acted | terminated)


def mixed_with_uniform(policy: Tensor, share: float) -> Tensor:
    """Spread a `share` of each policy [..., W] evenly. What has no weight may be illegal."""
    possible = (policy > 0).float()
    return policy.lerp(possible / possible.sum(-1, keepdim=True).clamp(min=1), share)


def running_sums(rewards: Tensor) -> Tensor:
    """The value prefix [B, K]. Deterministic algorithms refuse a cumsum of floats on CUDA."""
    if rewards.is_cpu:
        return rewards.cumsum(1)
    return rewards[:, None].expand(-1, rewards.shape[1], -1).tril().sum(-1)

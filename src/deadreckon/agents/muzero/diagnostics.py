"""What a finished run says of its model: whether values were clipped, and pictures of chance."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from deadreckon import viz
from deadreckon.runtime import nested
from deadreckon.types import Values

if TYPE_CHECKING:
    from deadreckon.agents.muzero.agent import MuZero, Unroll


def clipping_warning(batch: "Unroll", limit: float) -> str | None:
    sizes = torch.maximum(batch.value[:, :-1].abs(), batch.reward.abs())[batch.acted[:, :-1]]
    # Rounding may carry a target just past a bound that no return passes.
    if not (share := float((sizes > 1.0001 * limit).float().mean())):
        return None
    return (
        f"model.value_limit is {limit:g}, and clips {share:.1%} of the targets, which reach "
        f"{float(sizes.max()):.4g}. The agent cannot tell those returns apart. Raise it, or "
        "leave it out, and the range follows the returns."
    )


def chance_pictures(agent: "MuZero", sample: Callable[[], "Unroll"]) -> Values:
    @functools.cache
    @torch.no_grad()
    def steps() -> tuple[torch.Tensor, torch.Tensor]:
        """The chance logits and the codes of some real steps."""
        chance = agent.unroll(batch := sample())[0].chance
        assert chance
        return nested.take((chance.chance_logits, chance.codes), batch.acted[:, :-1])

    return {
        "chance/mean_softmax": lambda: viz.mean_softmax(steps()[0]),
        "chance/top_k": lambda: viz.top_k_curve(*steps()),
        "chance/agreement": lambda: viz.argmax_agreement(*steps()),
        "chance/codes_used": lambda: viz.argmax_histogram(steps()[1]),
    }

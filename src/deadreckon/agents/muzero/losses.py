"""The unrolled loss, and the networks that exist only for its sake."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from deadreckon import ops
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.targets import Targets


class Batch(NamedTuple):
    """B windows of K steps."""

    observed: Tensor  # [B, K + 1, latent]: the real states, without a gradient.
    moves: Tensor  # [B, K, ...]
    policy: Tensor  # [B, K + 1, W]: the search's, in each state.
    candidates: Tensor | None  # [B, K + 1, W, ...], if moves are sampled.
    targets: Targets
    weight: Tensor  # [B, 1], of each window.


class Fit(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]
    value_error: Tensor  # [B], in the first state.
    chance: tuple[Tensor, Tensor] | None  # Logits and codes [steps, codes] of the real steps.


class Objective(nn.Module):
    def __init__(self, config: MuZeroConfig, planner: Planner) -> None:
        super().__init__()
        self._config, self._moves, self.model = config, planner.moves, planner.model
        latent, width, codes = self.model.latent, config.model.projection, config.model.codes
        self.project = _mlp(latent, width, width) if width else nn.Identity()
        self.anticipate = _mlp(width, width, width) if width else nn.Identity()
        # Names what chance did, from the states before and after.
        self.encode = _mlp(2 * latent, config.model.hidden, codes) if codes else None

    def forward(self, root: Tensor, batch: Batch) -> Fit:
        config, model, targets = self._config, self.model, batch.targets
        codes = None if self.encode is None else self._codes(self.encode, batch)
        states, afterstates = self._unroll(root, batch.moves, codes)
        first, rest = model.predict(root[:, None]), model.predict(states)
        # The afterstate predicts the reward. Past chance's move, the codes would learn to carry it,
        # and the search, which visits the likeliest codes, would misjudge what an action earns.
        after = rest if codes is None else model.predict(torch.stack(afterstates, dim=1))
        value = torch.cat([first.value, rest.value], dim=1)
        policy = torch.cat([first.policy, rest.policy], dim=1)[..., : self._moves.policy_width]
        acted, known = (
            mask * batch.weight / mask.numel() for mask in (targets.acted, targets.known)
        )

        reward = targets.reward.cumsum(1) if config.model.value_prefix else targets.reward
        logs = self._moves.log_probability(policy, batch.candidates)
        with torch.no_grad():
            observed = self.project(batch.observed[:, 1:])
        distance = 1 + ops.negative_cosine(self.anticipate(self.project(states)), observed)
        losses = {
            "reward": self._scalar_loss(after.reward, reward, known[:, :-1]),
            "value": self._scalar_loss(value, targets.value, known),
            "policy": _cross_entropy(logs, batch.policy, acted),
            "consistency": (distance * acted[:, :-1]).sum(),
        }
        metrics, chance = {}, None
        if codes is not None:
            logits, real = after.policy[..., self._moves.policy_width :], targets.acted[:, :-1]
            losses["afterstate"] = self._scalar_loss(
                after.value, targets.value[:, :-1] - reward, known[:, :-1]
            )
            losses["chance"] = _cross_entropy(logits.log_softmax(-1), codes.detach(), acted[:, :-1])
            chance = logits.detach()[real], codes.detach()[real]
            metrics["model/chance_accuracy"] = _agreement(*chance)

        weights = {"value": config.value_weight, "consistency": config.consistency_weight}
        total = torch.stack([weights.get(name, 1) * loss for name, loss in losses.items()]).sum()
        with torch.no_grad():
            said = model.scalar(torch.stack([value[:, 0], after.reward[:, 0]]))
            errors = (said - torch.stack([targets.value[:, 0], reward[:, 0]])).abs()
            metrics["model/value_error"], metrics["model/reward_error"] = errors.mean(1)
            metrics["model/policy_accuracy"] = _agreement(logs[:, 0], batch.policy[:, 0])
            metrics["model/policy_entropy"] = ops.entropy(logs[:, 0].softmax(-1)).mean()
        metrics |= {f"loss/{name}": loss for name, loss in losses.items()}
        return Fit(total, metrics, errors[0], chance)

    def _codes(self, encode: nn.Module, batch: Batch) -> Tensor:
        """One-hot [B, K, codes], through which the other losses' gradients pass to the encoder."""
        step = torch.cat([batch.observed[:, :-1], batch.observed[:, 1:]], dim=-1)
        return functional.gumbel_softmax(encode(step), hard=True)

    def _unroll(
        self, state: Tensor, moves: Tensor, codes: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The states after each step [B, K, latent], and any afterstates on the way."""
        model, states, afterstates = self.model, [], []
        for step, move in enumerate(model.embedding(moves).unbind(1)):
            state = model.dynamics(state, move)
            if codes is not None:
                afterstates.append(state)
                outcomes = model.embedding.weight[self._moves.policy_width :]
                state = model.dynamics(state, codes[:, step] @ outcomes)
            states.append(state)
        return torch.stack(states, dim=1), afterstates

    def _scalar_loss(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _cross_entropy(logits.log_softmax(-1), self.model.support.encode(target), weight)


def _cross_entropy(logs: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return -(logs * (target * weight.unsqueeze(-1))).sum()


def _agreement(a: Tensor, b: Tensor) -> Tensor:
    return (a.argmax(-1) == b.argmax(-1)).float().mean()


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)

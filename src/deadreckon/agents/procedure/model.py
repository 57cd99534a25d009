"""Projected diffusion: a task classifier, and a denoiser of one-hot plans.

PDPP denoises a table whose task and observation columns are overwritten after every step. Here
those enter as a context that is computed once, and only the steps are noised.
"""

import torch
from torch import Tensor, nn

from deadreckon.agents.procedure.config import ModelConfig
from deadreckon.diffusion import Diffusion, cosine_schedule, sample

HEIGHT = 2.5
"""The scale of a one-hot step. At 1, noise would drown it in all but the last denoising steps."""

_LEAST_VARIANCE = 0.01  # Keeps the evidence of a clean step finite.


class Denoiser(nn.Module):
    def __init__(
        self, config: ModelConfig, width: int, rows: int, horizon: int, actions: int, tasks: int
    ) -> None:
        super().__init__()
        hidden, self.horizon, self.actions = config.hidden, horizon, actions
        self.diffusion = Diffusion(cosine_schedule(config.levels), predicts="clean")
        self.classifier = _mlp(2 * rows * width, hidden, tasks)
        self.ends = nn.ModuleList(_mlp(rows * width, hidden, hidden) for _ in ("start", "goal"))
        self.task = nn.Embedding(tasks, hidden)
        self.read = nn.Linear(horizon * actions, hidden)
        self.blocks = nn.ModuleList(_mlp(hidden, hidden, hidden) for _ in range(config.blocks))
        self.write = nn.Sequential(nn.ReLU(), nn.Linear(hidden, horizon * actions))
        nn.init.normal_(self.task.weight, std=0.1)

    def observe(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Task logits [B, K] and a context [B, H], from start and goal [B, 2, rows, width]."""
        start, goal = (net(ends[:, i].flatten(1)) for i, net in enumerate(self.ends))
        return self.classifier(ends.flatten(1)), start + goal

    def encode(self, plan: Tensor) -> Tensor:
        """Steps [..., T] as the data [..., T, A] that is noised."""
        return HEIGHT * nn.functional.one_hot(plan, self.actions).float()

    def forward(self, noisy: Tensor, level: Tensor, context: Tensor) -> Tensor:
        """Logits [B, T, A] of the clean steps, each of which has its own noise level [B, T].

        What a noisy one-hot says about its own step is known in closed form. The network adds
        only what the context and the other steps say.
        """
        signal, spread = self.diffusion.scales(level, noisy)
        evidence = noisy * (HEIGHT * signal / spread.square().clamp(min=_LEAST_VARIANCE))
        hidden = context + self.read(HEIGHT * softmax(evidence).flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return evidence + self.write(hidden).view_as(noisy)

    def vote(
        self, context: Tensor, tasks: Tensor, known: Tensor, noise: Tensor, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Votes [B, N, T, A] and sampled plans [B, N, T], one for each of `noise` [N, T, A].

        `tasks` [B, K] are probabilities, and `known` [B, T] are actions, or -1 if not known.
        """
        count = len(noise)
        # Stratified sampling of the task, so that the classifier's uncertainty reaches the plans.
        quantiles = (torch.arange(count, device=tasks.device) + 0.5) / count
        drawn = (tasks.cumsum(-1)[:, None, :-1] < quantiles[:, None]).sum(-1)
        context = (context[:, None] + self.task(drawn)).flatten(0, 1)
        known = known.repeat_interleave(count, dim=0)
        given = known >= 0
        fixed, estimates = self.encode(known[given]), []

        def project(plans: Tensor) -> Tensor:
            return plans.index_put_((given,), fixed)

        def denoise(noisy: Tensor, level: Tensor) -> Tensor:
            estimates.append(softmax(self(noisy, level[:, None] * ~given, context)))
            return HEIGHT * estimates[-1]

        noise = noise.repeat(len(tasks), 1, 1)
        plans = sample(self.diffusion, denoise, noise, steps=steps, project=project).argmax(-1)
        # Votes are an early estimate, which has picked a mode but is not yet overconfident.
        votes = estimates[steps // 4].index_put_((given,), fixed / HEIGHT)
        return votes.unflatten(0, (-1, count)), plans.unflatten(0, (-1, count))


def softmax(logits: Tensor) -> Tensor:
    """With a floor, because a CPU multiplies subnormal numbers many times slower than others."""
    return (logits - logits.detach().amax(-1, keepdim=True)).clamp_(min=-30).softmax(-1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

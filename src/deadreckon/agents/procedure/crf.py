"""A linear-chain conditional random field over the steps of a plan.

p(plan | start, goal, task) is proportional to prod_t votes[t, a_t] * prod_t links[a_t, a_t+1].
The votes are the unary potentials, and the links the pairwise ones. The links are counted, and the
votes are learned with the links in the likelihood. So the network learns only what the features add
to the usual order of steps.
"""

import torch
from torch import Tensor, nn

from deadreckon.agents.procedure.config import ModelConfig
from deadreckon.agents.procedure.model import softmax

_POOLS = 4  # Weighted means over the rows of an observation.
_POOL_GAIN = 10  # Their weights are few and must move far, so they learn this much faster.


class CRF(nn.Module):
    frequencies: Tensor  # [K, A]: the log probability of each action in each task.

    def __init__(
        self, config: ModelConfig, width: int, rows: int, horizon: int, actions: int, tasks: int
    ) -> None:
        super().__init__()
        hidden, pooled = config.hidden, 2 * _POOLS * config.hidden
        self.horizon, self.actions = horizon, actions
        self.row = nn.Linear(width, hidden)
        # Each pool begins as a bell around its own part of the rows.
        distance = (torch.arange(rows) - torch.linspace(0, rows - 1, _POOLS)[:, None]) / rows
        self.positions = nn.Parameter(-(_POOLS * distance).square().repeat(2, 1, 1) / _POOL_GAIN)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = nn.Linear(pooled, tasks)
        self.direct = nn.Linear(pooled, horizon * actions)
        self.read = nn.Linear(pooled, hidden)
        self.task = nn.Embedding(tasks, hidden)
        self.write = nn.Linear(hidden, horizon * actions)
        self.register_buffer("frequencies", torch.zeros(tasks, actions))
        nn.init.normal_(self.task.weight, std=0.1)

    def fit(self, task: Tensor, plan: Tensor) -> None:
        """Count how often each task [N] has each action [N, T]."""
        counts = torch.full_like(self.frequencies, self.horizon / self.actions)
        counts.index_put_((task[:, None], plan), counts.new_ones(()), accumulate=True)
        self.frequencies.copy_((counts / counts.sum(1, keepdim=True)).log())

    def observe(self, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Task logits [B, K] and a context [B, C], from start and goal [B, 2, rows, width].

        All rows share one layer and are then pooled, so more rows need no more data.
        """
        pools = (_POOL_GAIN * self.positions).softmax(-1)
        context = self.dropout((pools @ self.row(ends).relu()).flatten(1))
        return self.classifier(context), context

    def forward(self, context: Tensor, task: Tensor) -> Tensor:
        """Logits [B, N, T, A] of the votes, under each of N tasks [B, N]."""
        # The hidden layer lets the middle steps depend on start, goal and task together.
        joint = self.write((self.read(context)[:, None] + self.task(task)).relu())
        logits = (self.direct(context)[:, None] + joint).unflatten(-1, (self.horizon, -1))
        return logits + self.frequencies[task][:, :, None]


def log_likelihood(logits: Tensor, links: Tensor, plan: Tensor) -> Tensor:
    """[B], of plans [B, T] under votes [B, T, A] and links [A, A], by the forward algorithm."""
    votes = logits.log_softmax(-1)
    score = votes.gather(-1, plan[..., None]).sum((1, 2))
    score = score + links[plan[:, :-1], plan[:, 1:]].log().sum(1)
    forward = votes[:, 0]
    for step in votes.unbind(1)[1:]:
        forward = forward.logsumexp(-1, keepdim=True) + (softmax(forward) @ links).log() + step
    return score - forward.logsumexp(-1)

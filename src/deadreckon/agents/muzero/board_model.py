"""A planning model for square boards whose pieces move along rows and columns.

Its state is the board itself, so the consistency loss teaches it the rules cell by cell, and the
same heads evaluate predicted boards and real ones. The value is invariant to rotation and
reflection.
"""

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.muzero.actions import Actions
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import (
    Afterstates,
    Chance,
    Model,
    NetworkOutput,
    Unrolled,
    value_range,
)
from deadreckon.agents.muzero.networks import Planes, zero_layer
from deadreckon.runtime.nested import Nested
from deadreckon.types import Spec


class BoardModel(Model):
    """States are boards [B, side, side, depth]. Each of chance's codes adds a pattern to one."""

    def __init__(
        self, config: MuZeroConfig, spec: Spec, observations: gym.Space, actions: Actions
    ) -> None:
        super().__init__()
        size, self._width = config.model, actions.policy_width
        self.planes = Planes(observations, config.frame_stack)
        side, depth = self.planes.square_side(), self.planes.channels
        self.latent_size = side * side * depth
        self.embedding = actions.embedding(2 * size.hidden, 0, size.move_scale)
        self.dynamics = _Slide(side, depth, size.hidden)
        self.patterns = nn.Embedding(size.codes, self.latent_size) if size.codes else None
        if self.patterns:
            nn.init.normal_(self.patterns.weight, std=0.01)
        self.trunk = _Trunk(side, depth, size.channels, size.head)
        self.reward = nn.Sequential(
            _head_layer(size.hidden, size.head), zero_layer(size.head, size.bins)
        )
        # A state and an afterstate have value heads of their own, as their boards may look alike.
        self.value = zero_layer(size.head, size.bins)
        self.afterstate_value = zero_layer(size.head, size.bins) if size.codes else None
        self.policy = zero_layer(2 * side * size.channels, self._width + size.codes)
        self.support, self.scale = value_range(size)

    def state(self, observation: Nested) -> Tensor:
        return self.planes(observation).permute(0, 2, 3, 1)

    def initial_inference(self, observation: Nested) -> NetworkOutput:
        board = self.state(observation)
        pooled, spatial = self.trunk(board)
        return NetworkOutput(self.scalar(self.value(pooled)), None, self.policy(spatial), board)

    def recurrent_inference(self, state: Tensor, action: Tensor) -> NetworkOutput:
        if self.patterns is None or self.afterstate_value is None:
            board, reward = self._move(state, action)
            pooled, spatial = self.trunk(board)
            value = self.value(pooled)
        else:
            ours = action < self._width
            moved, reward = self._move(state, action.clamp(max=self._width - 1))
            added = self.patterns((action - self._width).clamp(min=0)).view_as(state)
            board = torch.where(ours[:, None, None, None], moved, state + added)
            pooled, spatial = self.trunk(board)
            value = self.afterstate_value(pooled).where(ours[:, None], self.value(pooled))
        return NetworkOutput(self.scalar(value), self.scalar(reward), self.policy(spatial), board)

    def outcomes(self, state: Tensor, action: Tensor, codes: range) -> Tensor:
        assert self.patterns
        return self._move(state, action)[0].flatten(1)[:, None] + self.patterns.weight

    def unroll(self, observation: Nested, actions: Tensor, chance: Chance | None) -> Unrolled:
        boards, afterstates, rewards = [self.state(observation)], [], []
        codes = chance(boards[0].flatten(1)) if chance else None
        for step, action in enumerate(actions.unbind(1)):
            board, reward = self._move(boards[-1], action)
            if self.patterns and codes is not None:
                afterstates.append(board)
                board = board + (codes[:, step] @ self.patterns.weight).view_as(board)
            boards.append(board)
            rewards.append(reward)
        path = torch.stack(boards + afterstates, dim=1)
        pooled, spatial = self.trunk(path)
        states, logits, after = len(boards), self.policy(spatial), None
        if self.afterstate_value and codes is not None:
            value = self.afterstate_value(pooled[:, states:])
            after = Afterstates(value, logits[:, states:, self._width :], codes)
        return Unrolled(
            self.value(pooled[:, :states]),
            torch.stack(rewards, dim=1),
            logits[:, :states, : self._width],
            path[:, 1:states].flatten(2),
            after,
        )

    def _move(self, board: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The board after the agent's action, and the logits of its reward."""
        board, events = self.dynamics(board, self.embedding(action))
        return board, self.reward(events)


class _Trunk(nn.Module):
    """Reads each row and column with the same weights."""

    def __init__(self, side: int, depth: int, channels: int, head: int) -> None:
        super().__init__()
        self.read, self._rings = _line_reader(side, depth, channels), (side + 1) // 2
        self.combine = _head_layer(self._rings * channels, head)

    def forward(self, board: Tensor) -> tuple[Tensor, Tensor]:
        """Features that are invariant to the eight symmetries, and others for each line."""
        lines = _lines(board)
        forward = self.read(lines.flatten(-2)).relu_()
        either_way = (forward + self.read(lines.flip(-2).flatten(-2)).relu_()).sum(-3)
        rings = (either_way + either_way.flip(-2))[..., : self._rings, :]
        return self.combine(rings.flatten(-2)), forward.flatten(-3)


class _Slide(nn.Module):
    """Changes each cell by a mix of the cells in its row and column, as they are or transformed.

    A network reads each line and the action, and chooses the mix. It says only where things go, so
    what it learns of common pieces holds for rare ones.
    """

    def __init__(self, side: int, depth: int, hidden: int) -> None:
        super().__init__()
        self.read, self.think = _line_reader(side, depth, hidden), nn.Linear(hidden, hidden)
        self.mix = zero_layer(hidden, side * 2 * side)
        self.transform = nn.Linear(depth, depth, bias=False)

    def forward(self, board: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next board, and features of what happened. Half of `action` is for the rows."""
        lines = _lines(board)
        hidden = self.read(lines.flatten(3)) + action.unflatten(1, (2, 1, -1))
        hidden = self.think(hidden.relu_()).relu_()
        mix = self.mix(hidden).unflatten(3, (board.shape[1], -1))
        rows, columns = (mix @ torch.cat([lines, self.transform(lines)], dim=3)).unbind(1)
        # An error grows with each predicted move, and would overflow deep in a search.
        limit = board.detach().abs().amax((1, 2, 3), keepdim=True).clamp(min=2)
        return (board + rows + columns.transpose(1, 2)).clamp(-limit, limit), hidden.sum((1, 2))


def _lines(board: Tensor) -> Tensor:
    """Its rows and its columns, [..., 2, side, side, depth]."""
    return torch.stack([board, board.transpose(-3, -2)], dim=-4)


def _line_reader(side: int, depth: int, features: int) -> nn.Linear:
    """Only about one plane of each cell is set, so the weights start larger than usual."""
    layer = nn.Linear(side * depth, features)
    nn.init.normal_(layer.weight, std=side**-0.5)
    return layer


def _head_layer(inputs: int, outputs: int) -> nn.Module:
    """Its inputs are sums of positive features. Without the norm, nearly all of its units die."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())

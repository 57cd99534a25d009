"""A planning model for games for two, in which a move changes the board near where it is played.

Its state is the board itself, and the consistency loss alone teaches it what a move does. So it
evaluates a predicted board as it does a real one, however deep in a search.
"""

from typing import NamedTuple

import gymnasium as gym
import torch
from torch import Tensor, nn

from deadreckon.agents.muzero.actions import Actions
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.model import Chance, Model, NetworkOutput, Unrolled, value_range
from deadreckon.agents.muzero.networks import zero_layer
from deadreckon.errors import InputError
from deadreckon.games.base import Board
from deadreckon.nn.boards import Lines, with_signs
from deadreckon.types import Spec

_EDITS = 16  # Features of a cell that decide how it changes.


class StonesState(NamedTuple):
    planes: Tensor  # [B, planes, rows, columns]
    turn: Tensor  # [B, 1, 1, 1]: the player to move.
    going: Tensor  # [B]: the probability that the game goes on. Any reward ends it.


class StonesModel(Model):
    def __init__(
        self, config: MuZeroConfig, spec: Spec, observations: gym.Space, actions: Actions
    ) -> None:
        super().__init__()
        size = config.model
        if not isinstance(observations, Board):
            raise InputError("model.network stones needs the board of a game for two.")
        planes, rows, columns = observations.shape[0] - 1, *observations.shape[1:]
        self.latent_size = planes * rows * columns
        self.embedding = actions.embedding(rows * columns * _EDITS, 0, 0.1 * size.move_scale)
        self.around = nn.Conv2d(2 * planes, _EDITS, 3, padding=1)
        self.edit = zero_layer(_EDITS, planes)
        lines = Lines(2 * planes, rows, columns, size.channels)
        layers = nn.Linear(lines.width, size.hidden), nn.Linear(size.hidden, size.hidden)
        self.trunk = nn.Sequential(lines, layers[0], nn.ReLU(), layers[1], nn.ReLU())
        widths = size.bins, size.bins, actions.policy_width
        self.reward, self.value, self.policy = (zero_layer(size.hidden, width) for width in widths)
        self.support, self.scale = value_range(size)

    def state(self, observation: Tensor) -> StonesState:
        board = observation.reshape(-1, *observation.shape[-3:]).float()
        return StonesState(board[:, :-1], board[:, -1:, :1, :1], torch.ones_like(board[:, 0, 0, 0]))

    def latent(self, state: StonesState) -> Tensor:
        return state.planes.flatten(1)

    def initial_inference(self, observation: Tensor) -> NetworkOutput:
        features = self._features(state := self.state(observation))
        return NetworkOutput(self.scalar(self.value(features)), None, self.policy(features), state)

    def recurrent_inference(self, state: StonesState, action: Tensor) -> NetworkOutput:
        features = self._features(after := self._move(state, action))
        reward, value = self.scalar(torch.stack([self.reward(features), self.value(features)]))
        after = after._replace(going=state.going * (1 - reward.abs()).clamp(min=0))
        return NetworkOutput(
            state.going * value, state.going * reward, self.policy(features), after
        )

    def unroll(self, observation: Tensor, actions: Tensor, chance: Chance | None) -> Unrolled:
        path = [self.state(observation)]
        for action in actions.unbind(1):
            path.append(self._move(path[-1], action))
        features = torch.stack([*map(self._features, path)], 1)
        latents = torch.stack([*map(self.latent, path[1:])], 1)
        reward = self.reward(features[:, 1:])
        return Unrolled(self.value(features), reward, self.policy(features), latents)

    def _features(self, state: StonesState) -> Tensor:
        return self.trunk(with_signs(state.planes.detach(), state.turn))

    def _move(self, state: StonesState, action: Tensor) -> StonesState:
        planes, turn, going = state
        cells = self.around(with_signs(planes, turn)).permute(0, 2, 3, 1)
        change = self.edit((cells + self.embedding(action).view(cells.shape)).relu_())
        # An error grows with each predicted move, and would overflow deep in a search.
        return StonesState((planes + change.permute(0, 3, 1, 2)).clamp(-1e3, 1e3), 1 - turn, going)

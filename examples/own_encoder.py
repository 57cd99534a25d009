"""Your own observation encoder. The same class works for sac, dqn and the MuZero family.

Or, from this folder: deadreckon train sac --encoder own_encoder:FourierFeatures
"""

import torch
from torch import nn

import deadreckon as dr


class FourierFeatures(nn.Module):
    """From raw observations [B, ...] to features [B, F]."""

    def __init__(self, observation_space):
        super().__init__()
        self.register_buffer("high", torch.tensor(observation_space.high))
        self.frequencies = nn.Linear(observation_space.shape[0], 16)

    def forward(self, observation):
        angles = self.frequencies(observation / self.high)
        return torch.cat([angles.sin(), angles.cos(), observation / self.high], dim=1)


if __name__ == "__main__":
    result = dr.train_agent(
        "sac", env="Pendulum-v1", encoder=FourierFeatures, folder="runs/fourier"
    )
    print(result.score, result.interval)

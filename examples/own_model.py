"""Your own planning model, for any member of the MuZero family: here the dynamics are a GRU.

Or, from this folder: deadreckon train gumbel-muzero --model own_model:Recurrent
"""

from torch import nn

import deadreckon as dr

WIDTH, BINS = 64, 41


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


class Recurrent(nn.Module):
    """Values and rewards may be one number each, or as here logits over any number of bins."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.encoder, self.norm = mlp(observation_space.shape[0], WIDTH), nn.LayerNorm(WIDTH)
        self.action, self.dynamics = nn.Embedding(action_space.n, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.value, self.reward = mlp(WIDTH, BINS), mlp(WIDTH, BINS)
        self.policy = mlp(WIDTH, action_space.n)

    def initial_inference(self, observation):
        return self.predict(self.encoder(observation))

    def recurrent_inference(self, state, action):
        return self.predict(self.dynamics(self.action(action), state))

    def predict(self, state):
        state = self.norm(state)
        heads = self.value(state), self.reward(state), self.policy(state)
        return dr.agents.NetworkOutput(*heads, state)


if __name__ == "__main__":
    result = dr.train_agent("gumbel-muzero", model=Recurrent, search={"simulations": 4})
    print(result.score)

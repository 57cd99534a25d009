"""MuZero's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from typing import Annotated

from deadreckon.train.config import OnlineConfig
from deadreckon.train.settings import Count, NonNegative, Positive, Range, Share


@dataclass(frozen=True)
class ModelConfig:
    """The representation, dynamics and prediction networks."""

    # Numbers in a latent state.
    latent: Count = 64
    # Width of the hidden layers of representation and dynamics.
    hidden: Count = 64
    # Width of the hidden layer of each head: reward, value and policy.
    head: Count = 32
    # The largest return, in either direction, that the model can predict.
    value_limit: Positive = 400.0
    # Bins that values and rewards are spread over.
    bins: Annotated[int, Range(2)] = 41


@dataclass(frozen=True)
class SearchConfig:
    """The tree search behind every action."""

    # Nodes added to the tree for each action taken.
    simulations: Count = 25
    # The share of Dirichlet noise in the root's prior, while collecting.
    noise: Share = 0.25
    # Of the draw from the visit counts, at the start of collecting.
    temperature: NonNegative = 1.0
    # The temperature that it falls to.
    final_temperature: NonNegative = 0.25
    # Environment steps over which it falls.
    temperature_steps: Count = 50_000


@dataclass(frozen=True)
class MuZeroConfig(OnlineConfig):
    # Of future rewards, for each step.
    discount: Share = 0.997
    # Steps that the model is unrolled for in training.
    unroll: Count = 5
    # Real rewards in a value target, before the network's own estimate takes over.
    return_steps: Count = 30
    # Windows in an update.
    batch_size: Count = 128
    # AdamW's peak learning rate.
    lr: Positive = 3e-3
    # Updates over which the learning rate falls to a tenth of that.
    lr_updates: Count = 25_000
    # AdamW's weight decay.
    weight_decay: NonNegative = 1e-4
    # The largest gradient norm.
    clip: Positive = 5.0
    # Weight of the value loss. Those of reward and policy weigh 1.
    value_weight: NonNegative = 1.0
    # Weight of the loss that pulls predicted latent states towards observed ones.
    consistency_weight: NonNegative = 2.0
    model: ModelConfig = ModelConfig()
    search: SearchConfig = SearchConfig()

"""The settings of the MuZero family, whose members are choices among them.

The comment above a field is its help on the command line.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    NETWORK,
    OBJECT,
    Count,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import OffPolicyConfig
from deadreckon.errors import InputError


@dataclass(frozen=True)
class ModelConfig:
    """The representation, dynamics and prediction networks."""

    # Numbers in an MLP's latent state.
    latent: Count = 64
    # Width of the hidden layers of an MLP's representation and dynamics.
    hidden: Count = 64
    # Width of the hidden layer of each head: reward, value and policy.
    head: Count = 32
    # The largest return, in either direction, that the model can predict.
    value_limit: Positive = 400.0
    # Bins that values and rewards are spread over.
    bins: Annotated[int, Range(2)] = 41
    # Residual blocks of a convolutional model, for images and boards. 0 is an MLP.
    blocks: Natural = 0
    # For boards: an MLP's first layer becomes a convolution of this side. 0 keeps it dense.
    kernel: Natural = 0
    # For square boards: that layer instead reads each row and each column, with the same weights.
    lines: bool = False
    # Channels of those convolutions, or features of each line.
    channels: Count = 16
    # The deviation of a discrete action's first embedding. At 1 or more, the embedding gates the
    # dynamics' hidden units, which suits games where actions do very different things.
    move_scale: Positive = 0.3
    # Predict the sum of rewards so far with an LSTM, as EfficientZero does, instead of each one.
    value_prefix: bool = False
    # Width of the SimSiam heads before the consistency loss. 0 compares latent states directly.
    projection: Natural = 0
    # Chance outcomes to learn after each action, as Stochastic MuZero does. 0 assumes none.
    codes: Natural = 0
    # Your own model, as module:name. It is called with the observation and the action space.
    factory: Annotated[str | None, ENCODER, OBJECT] = None


@dataclass(frozen=True)
class SearchConfig:
    """The tree search behind every action."""

    # PUCT trains the policy towards the visits. Gumbel needs far fewer simulations.
    rule: Literal["puct", "gumbel"] = "puct"
    # Nodes added to the tree for each action taken.
    simulations: Count = 25
    # Actions drawn from the policy at each node, as Sampled MuZero does. 0 considers all.
    samples: Natural = 0
    # While collecting: PUCT's share of Dirichlet noise, or the scale of Gumbel's.
    noise: Share = 0.25
    # PUCT scales Q among a node's children, or over the whole tree.
    scaling: Literal["siblings", "min-max"] = "min-max"
    # PUCT draws its action from the visits at this temperature, at the start of collecting.
    temperature: NonNegative = 1.0
    # The temperature that it falls to.
    final_temperature: NonNegative = 0.25
    # Environment steps over which it falls.
    temperature_steps: Count = 50_000
    # Root actions that enter Gumbel's sequential halving.
    considered: Count = 16
    # Gumbel's weight of Q against the prior.
    value_scale: Positive = 0.1


@dataclass(frozen=True)
class MuZeroConfig(OffPolicyConfig):
    # The discount of future rewards, for each step.
    discount: Share = 0.997
    # Steps that the model is unrolled for in training.
    unroll: Count = 5
    # Real rewards in a value target, before the network's own estimate takes over.
    return_steps: Count = 30
    # The n-step horizon shrinks with a sample's age, and reaches 1 after this many environment
    # steps. 0 keeps it whole.
    stale_steps: Natural = 0
    # The share of each batch whose policy targets come from a new search.
    reanalyse: Share = 0.0
    # Replay draws by value error to this power. 0 draws uniformly.
    priority_exponent: Share = 0.0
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
    # Weight of the loss that pulls predicted latent states towards observed ones. More makes the
    # dynamics finer, but erases rewards that depend on the action and not on where it leads.
    consistency_weight: NonNegative = 2.0
    model: Annotated[ModelConfig, NETWORK] = ModelConfig()
    search: SearchConfig = SearchConfig()

    def check(self) -> None:
        super().check()
        if self.model.codes and (self.model.value_prefix or self.search.samples):
            raise InputError("model.codes goes with neither model.value_prefix nor search.samples.")
        if self.model.factory and self.encoder:
            raise InputError("Choose encoder or model. Your own model does its own encoding.")
        if sum(map(bool, (self.model.blocks, self.model.kernel, self.model.lines))) > 1:
            raise InputError("Choose one of model.blocks, model.kernel and model.lines.")

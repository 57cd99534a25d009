"""The settings of the MuZero family, whose members are choices among them.

The comment above a field is its help on the command line.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    FREE,
    NETWORK,
    OBJECT,
    Count,
    Formerly,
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
    hidden: Count = 128
    # Width of the hidden layer of each head: reward, value and policy.
    head: Count = 48
    # The largest return, in either direction, that the model can predict. By default, the range
    # follows the returns seen so far.
    value_limit: Positive | None = None
    # Bins that values and rewards are spread over.
    bins: Annotated[int, Range(2)] = 63
    # Decode a value as the mean of its bins. Without this, the mean is taken on MuZero's
    # square-root scale, which undervalues a small chance of a large return.
    unbiased: Annotated[bool, Formerly(False)] = True
    # Residual blocks of a convolutional model, for images and boards. 0 is an MLP.
    blocks: Natural = 0
    # For boards: an MLP's first layer becomes a convolution of this side. 0 keeps it dense.
    kernel: Natural = 0
    # For square boards: an MLP's first layer reads each row and each column, with shared weights.
    lines: bool = False
    # For small images: two convolutions with max pooling come before the MLP, so that what is
    # learned in one place holds nearby. blocks, kernel and lines each override it.
    pooling: bool = False
    # Channels of the convolutions, or with lines the features of each row and column.
    channels: Count = 16
    # The deviation of a discrete action's first embedding. At 1 or more, the embedding gates the
    # dynamics' hidden units, so that an action can do different things in different states.
    move_scale: Positive = 1.0
    # Predict the sum of rewards so far with an LSTM, as EfficientZero does, instead of each one.
    value_prefix: bool = False
    # Width of the SimSiam heads before the consistency loss. 0 compares latent states directly.
    projection: Natural = 0
    # Chance outcomes to learn after each action, as Stochastic MuZero does. 0 assumes none.
    codes: Natural = 0
    # How a real step gets its chance code: the one whose prediction came nearest, or as in the
    # paper from an encoder, which may collapse to a single code.
    code_choice: Annotated[Literal["nearest", "encoder"], Formerly("encoder")] = "nearest"
    # efficientzero is that paper's network, for images. It takes channels, blocks, head and
    # projection from here, and hidden is the width of its LSTM. board is for square boards whose
    # pieces move along rows and columns, and stones for games for two in which stones are placed.
    # They take hidden and channels, and give way to latent if one of its parts is chosen.
    network: Literal["latent", "efficientzero", "board", "stones"] = "latent"
    # Read a game's board as planes, rows and columns. Otherwise its sizes decide, as for images.
    declared_layout: Annotated[bool, Formerly(False)] = True
    # Searches use a moving average of the weights, which keeps this share at each update.
    ema: Annotated[Share, Formerly(0.0)] = 0.98
    # Your own model, as module:name. It is called with the observation and the action space.
    factory: Annotated[str | None, ENCODER, OBJECT] = None


@dataclass(frozen=True)
class SearchConfig:
    """The tree search behind every action."""

    # The search rule. PUCT's policy target is the visit counts. Gumbel's is its improved policy,
    # and needs far fewer simulations.
    rule: Literal["puct", "gumbel"] = "puct"
    # Nodes added to the tree for each action taken.
    simulations: Count = 16
    # Actions drawn from the policy at each node, as Sampled MuZero does. 0 considers all.
    samples: Natural = 0
    # While collecting: PUCT's share of Dirichlet noise, or the scale of Gumbel's.
    noise: Share = 0.25
    # PUCT scales Q among a node's children, or over the whole tree.
    scaling: Literal["siblings", "min-max"] = "siblings"
    # PUCT draws its action from the visits at this temperature, at the start of collecting.
    temperature: NonNegative = 1.0
    # PUCT's temperature once it has finished falling.
    final_temperature: NonNegative = 0.25
    # Environment steps over which the temperature falls. The default is half of the run's.
    temperature_steps: Count | None = None
    # With continuous actions, evaluation acts this share of the way from the policy's mean to the
    # search's choice. While collecting, each environment has a share of its own, from this or the
    # temperature up to 1.
    shrink: Annotated[Share, Formerly(1.0)] = 0.25
    # Root actions that enter Gumbel's sequential halving.
    considered: Count = 16
    # Gumbel's weight of Q against the prior.
    value_scale: Positive = 0.06
    # Gumbel scales Q to [0, 1] as if actions differed by at least this, so as not to chase noise.
    least_spread: Positive = 1e-8
    # With model.codes: an afterstate's value is a baseline for its outcomes, so that a search which
    # has visited only some of them is not biased by which ones.
    chance_baseline: Annotated[bool, Formerly(False)] = True


@dataclass(frozen=True)
class MuZeroConfig(OffPolicyConfig):
    # Environment steps to train for, on each rank. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 400_000
    # Environments stepped side by side.
    envs: Count = 32
    # Environment steps that replay holds.
    replay_size: Annotated[int, Range(2)] = 50_000
    # Windows of replay in an update.
    batch_size: Count = 128
    # The discount of future rewards, for each step.
    discount: Share = 0.995
    # Steps that the model is unrolled for in training.
    unroll: Count = 3
    # Real rewards in a value target, before the network's own estimate takes over.
    return_steps: Count = 5
    # The n-step horizon shrinks with a sample's age, and reaches 1 after this many environment
    # steps. 0 keeps it whole.
    stale_steps: Natural = 0
    # V-trace: a return counts each step by how likely today's policy is to take its action, as a
    # share of the likeliest action's probability, to this power. 0 counts all steps alike.
    trace_exponent: Annotated[NonNegative, Formerly(0.0)] = 0.5
    # Exploration: the share of steps that repeat one random action, just after the warm-up.
    hold: Annotated[Share, Formerly(0.0)] = 0.15
    # Environment steps over which --hold falls to 0. The default is all of the run's.
    hold_steps: Count | None = None
    # The most steps that one action is held for.
    longest_hold: Count = 50
    # The share of a policy target that is spread evenly over the actions that have any weight.
    uniform_mix: Annotated[Share, Formerly(0.0)] = 0.04
    # The share of each batch whose policy targets come from a new search. 0 turns reanalysis off.
    reanalyse: Share | None = None
    # Updates between passes that reanalyse all of replay, in place of --reanalyse. If neither is
    # set, a pass comes whenever the batches since the last add up to twice the size of replay.
    reanalyse_every: Annotated[Natural | None, Formerly(0)] = None
    # The states that a pass of reanalysis searches at once.
    reanalyse_batch: Annotated[Count, FREE] = 1_024
    # After so many updates, the values from reanalysis replace n-step returns as value targets.
    search_values_after: Natural | None = None
    # This many of the newest environment steps keep their n-step returns even then.
    search_values_age: Natural = 5_000
    # Augmentation: shift each stack of images by up to so many pixels.
    shift: Natural = 0
    # Augmentation: the deviation of a random factor on each stack's brightness.
    intensity: Annotated[float, Range(0, 0.5)] = 0.0
    # Replay draws by value error to this power. 0 draws uniformly.
    priority_exponent: Share = 0.0
    # The exponent of the importance weights that undo the bias of priorities, from 0 to 1.
    priority_correction: Share = 0.4
    # The smallest importance weight, where the largest in a batch is 1.
    least_weight: Share = 0.0
    # sgd has a momentum of 0.9, and a constant rate after a warm-up of 1% of lr_updates.
    optimizer: Literal["adamw", "sgd"] = "adamw"
    # The peak learning rate.
    lr: Positive = 2e-3
    # Updates over which AdamW's learning rate falls to a tenth. The default is all of the run's.
    lr_updates: Count | None = None
    # The optimizer's weight decay.
    weight_decay: NonNegative = 1e-4
    # The largest gradient norm.
    clip: Positive = 5.0
    # Weight of the value loss. Those of reward and policy weigh 1.
    value_weight: NonNegative = 1.0
    # Weight of the loss that pulls predicted latent states towards observed ones. More makes the
    # dynamics finer, but erases rewards that depend on the action and not on where it leads.
    consistency_weight: NonNegative = 2.0
    # Weight of a bonus for the policy's entropy.
    entropy_weight: NonNegative = 0.0
    # The representation, dynamics and prediction networks.
    model: Annotated[ModelConfig, NETWORK] = ModelConfig()
    # The tree search behind every action.
    search: SearchConfig = SearchConfig()

    @property
    def reanalyses_in_bulk(self) -> bool:
        return self.reanalyse is None if self.reanalyse_every is None else self.reanalyse_every > 0

    @property
    def network(self) -> str:
        """`model.network`, or latent if the other settings do not fit board or stones."""
        model = self.model
        parts = self.encoder, model.blocks, model.kernel, model.lines, model.value_prefix
        altered = self.wrappers, self.frame_stack > 1, not model.declared_layout
        unfit = {
            "board": parts,
            "stones": (*parts, *altered, model.codes, not self.consistency_weight),
        }
        return "latent" if any(unfit.get(model.network, ())) else model.network

    def check(self) -> None:
        super().check()
        if self.model.codes and (self.model.value_prefix or self.search.samples):
            raise InputError("model.codes goes with neither model.value_prefix nor search.samples.")
        if self.model.factory and self.encoder:
            raise InputError("Choose encoder or model. Your own model does its own encoding.")
        if self.reanalyse and self.reanalyse_every:
            raise InputError(
                f"reanalyse is {self.reanalyse}. For reanalyse_every, add --reanalyse 0."
            )
        if self.search_values_after is not None and not self.reanalyses_in_bulk:
            raise InputError("search_values_after needs reanalyse_every, whose values it uses.")
        if self.model.network == "efficientzero" and not self.model.factory:
            self._check_efficientzero()
        if sum(map(bool, (self.model.blocks, self.model.kernel, self.model.lines))) > 1:
            raise InputError("Choose one of model.blocks, model.kernel and model.lines.")

    def _check_efficientzero(self) -> None:
        model = self.model
        if self.encoder or model.codes or model.kernel or model.lines or not model.value_prefix:
            raise InputError(
                "model.network efficientzero needs model.value_prefix, and takes no encoder, "
                "model.codes, model.kernel or model.lines. For those, choose model.network latent."
            )
        if self.batch_size < 2:
            raise InputError("model.network efficientzero needs a batch_size of at least 2.")

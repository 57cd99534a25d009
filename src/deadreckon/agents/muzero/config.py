"""The settings of the MuZero family, whose members are choices among them.

The comment above a field is its help on the command line.
"""

import operator
from dataclasses import dataclass
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    FREE,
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
from deadreckon.types import Settings


@dataclass(frozen=True)
class ModelConfig:
    """The representation, dynamics and prediction networks."""

    # mlp has a flat latent state. residual is convolutional, for images and boards. efficientzero
    # is that paper's network, for images. board is for square boards whose pieces move along rows
    # and columns, and stones for games for two in which stones are placed. custom is your factory.
    # Each takes only some of the settings below. If you leave this out, those choose it.
    network: Literal["mlp", "residual", "efficientzero", "board", "stones", "custom"] = "mlp"
    # Numbers in an MLP's latent state.
    latent: Count = 64
    # Width of the hidden layers of the representation and dynamics, or of efficientzero's LSTM.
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
    unbiased: bool = True
    # Residual blocks, in the residual and efficientzero networks.
    blocks: Natural = 0
    # For boards: an MLP's first layer becomes a convolution of this side. 0 keeps it dense.
    kernel: Natural = 0
    # For square boards: an MLP's first layer reads each row and each column, with shared weights.
    lines: bool = False
    # For small images: two convolutions with max pooling come before the MLP, so that what is
    # learned in one place holds nearby.
    pooling: bool = False
    # For grids with a plane for each kind of object: an MLP also sees the surroundings of so many
    # objects that are alone in their planes, such as the player.
    views: Natural = 0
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
    code_choice: Literal["nearest", "encoder"] = "nearest"
    # Read a game's board as planes, rows and columns. Otherwise its sizes decide, as for images.
    declared_layout: bool = True
    # Searches use a moving average of the weights, which keeps this share at each update.
    ema: Share = 0.98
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
    shrink: Share = 0.25
    # Root actions that enter Gumbel's sequential halving.
    considered: Count = 16
    # Gumbel's weight of Q against the prior.
    value_scale: Positive = 0.06
    # Gumbel scales Q to [0, 1] as if actions differed by at least this, so as not to chase noise.
    least_spread: Positive = 1e-8
    # With model.codes: an afterstate's value is a baseline for its outcomes, so that a search which
    # has visited only some of them is not biased by which ones.
    chance_baseline: bool = True


@dataclass(frozen=True)
class MuZeroConfig(OffPolicyConfig):
    # paper turns off what our defaults add to the papers' way of learning, and takes their unroll
    # and returns. Your other settings still apply.
    preset: Literal["paper"] | None = None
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
    trace_exponent: NonNegative = 0.5
    # Exploration: the share of steps that repeat one random action, just after the warm-up.
    hold: Share = 0.15
    # Environment steps over which --hold would fall to 0. The default is all of the run's.
    hold_steps: Count | None = None
    # The share at which it stops falling. Once replay has no mistake left, the model forgets them.
    least_hold: Share = 0.05
    # The most steps that one action is held for.
    longest_hold: Count = 50
    # The share of a policy target that is spread evenly over the actions that have any weight.
    uniform_mix: Share = 0.04
    # The share of each batch whose policy targets come from a new search. 0 turns reanalysis off.
    reanalyse: Share | None = None
    # Updates between passes that reanalyse all of replay, in place of --reanalyse. If neither is
    # set, a pass comes whenever the batches since the last add up to twice the size of replay.
    reanalyse_every: Natural | None = None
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
    # After those updates, the learning rate is multiplied by this.
    lr_drop: Share = 1.0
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
    def priorities(self) -> tuple[float, float] | None:
        return (
            (self.priority_exponent, self.priority_correction) if self.priority_exponent else None
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return *super().sizes, "unroll", *["reanalyse_batch"] * self.reanalyses_in_bulk

    def following(self, typed: Settings) -> Settings:
        """A default never overrules a choice: the network is one that takes what was `typed`."""
        network: str = self.model.network
        if "model.network" not in typed:
            chosen = typed.keys() - _SIZES
            fitting = (n for n in (network, *_GENERAL) if not chosen & self._unfit(n).keys())
            network = next(fitting, network)
        values: dict[str, object] = {"model.network": network, **self._unfit(network)}
        if any(self._value(name) for name in _FIRST_LAYERS if name in typed):
            values |= {name: _default(name) for name in _FIRST_LAYERS}
        values.pop("model.codes", None)  # They make the agent what it is.
        return {**super().following(typed), **values}

    def check(self) -> None:
        super().check()
        if self.model.codes and (self.model.value_prefix or self.search.samples):
            raise InputError("model.codes goes with neither model.value_prefix nor search.samples.")
        if self.reanalyse and self.reanalyse_every:
            raise InputError(
                f"reanalyse is {self.reanalyse}. For reanalyse_every, add --reanalyse 0."
            )
        if self.search_values_after is not None and not self.reanalyses_in_bulk:
            raise InputError("search_values_after needs reanalyse_every, whose values it uses.")
        if self.clip_rewards:
            raise InputError("clip_rewards is for sac and dqn. The MuZero family scales rewards.")
        self._check_network()

    def _check_network(self) -> None:
        network = self.model.network
        if unfit := [f"{name}={self._value(name)}" for name in self._unfit(network)]:
            raise InputError(
                f"model.network {network} does not go with {', '.join(unfit)}. Change that, or "
                "choose another model.network."
            )
        if len(first := [name for name in _FIRST_LAYERS if self._value(name)]) > 1:
            raise InputError(f"Choose one of {' and '.join(first)}: each is the first layer.")
        if network == "efficientzero" and self.batch_size < 2:
            raise InputError("model.network efficientzero needs a batch_size of at least 2.")

    def _unfit(self, network: str) -> dict[str, object]:
        """The settings that `network` cannot go with as they are, each with a value that it can."""
        taken = set(_TAKES[network])
        if self.model.codes and self.model.code_choice == "encoder":
            taken.add("model.hidden")  # The chance encoder's.
        others = sorted({name for names in _TAKES.values() for name in names} - taken)
        if network == "stones":  # Its state is the game's own board.
            others += ["wrappers", "frame_stack", "model.declared_layout"]
        unfit = {name: _default(name) for name in others if self._value(name) != _default(name)}
        return unfit | {k: v for k, v in _NEEDS.get(network, {}).items() if not self._value(k)}

    def _value(self, name: str) -> object:
        return operator.attrgetter(name)(self)


def _default(name: str) -> object:
    return operator.attrgetter(name)(MuZeroConfig)


_FIRST_LAYERS = "encoder", "model.kernel", "model.lines", "model.pooling", "model.views"
_HEADS = "model.head", "model.move_scale", "model.value_prefix", "model.codes"
_TAKES = {
    "mlp": ("model.latent", "model.hidden", "model.channels", *_FIRST_LAYERS, *_HEADS),
    "residual": ("model.blocks", "model.channels", *_HEADS),
    "efficientzero": (
        *("model.blocks", "model.channels", "model.hidden", "model.head", "model.value_prefix"),
    ),
    "board": ("model.channels", "model.hidden", "model.head", "model.move_scale", "model.codes"),
    "stones": ("model.channels", "model.hidden", "model.move_scale"),
    "custom": ("model.factory", "model.codes"),
}
"""Each network's own settings. All take those that are not listed here, such as `model.bins`."""
_NEEDS: dict[str, dict[str, object]] = {
    "residual": {"model.blocks": 1},
    "efficientzero": {"model.value_prefix": True},
    "stones": {"consistency_weight": 20.0},
    "custom": {"model.factory": None},
}
_GENERAL = "mlp", "residual", "custom"
_SIZES = {"model.latent", "model.hidden", "model.head", "model.channels", "model.move_scale"}

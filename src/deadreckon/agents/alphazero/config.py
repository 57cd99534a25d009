"""The settings of AlphaZero. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from deadreckon.config.settings import FREE, NETWORK, Count, Natural, NonNegative, Positive, Share
from deadreckon.config.training import OffPolicyConfig
from deadreckon.errors import InputError
from deadreckon.types import Settings


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # How a board is read: by a tower of convolutions, or by one layer of 4x4 patches and then dense
    # blocks, which is faster. The default is the tower where each move is a cell of the board, a
    # network for columns where each is a column, and otherwise patches.
    network: Literal["tower", "patches"] | None = None
    # For columns: rounds in which the cells hear from the lines of four through them. With 0, such
    # a board is read by patches.
    rounds: Natural = 2
    # Residual blocks: convolutional in a tower, and otherwise dense. The default is 2, or 1 for
    # columns.
    blocks: Natural | None = None
    # Features of each cell or patch. The default is 32 in a tower, 12 for columns, 64 for patches.
    channels: Count | None = None
    # The width of the dense layers. The default is 192, or 128 for columns.
    hidden: Count | None = None


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    # Simulations for each move of a finished policy.
    simulations: Count = 400
    # The search rule of a finished policy. Self-play always uses Gumbel's.
    rule: Literal["gumbel", "puct"] = "puct"
    # The depth of an exhaustive search from each new position, which finds quick wins and losses
    # without the network. Self-play goes one less deep. The default is up to 2 in a game with a
    # batched step, and otherwise 0.
    lookahead: Natural | None = None
    # PUCT's weight of the prior against Q.
    exploration: Positive = 2.5
    # Simulations for each move in self-play and in validation.
    self_play_simulations: Count = 16
    # Root actions that enter Gumbel's sequential halving.
    considered: Count = 8
    # Gumbel's weight of Q against the prior.
    value_scale: Positive = 0.1
    # Gumbel scales Q to [0, 1] as if moves differed by at least this, so as not to chase noise.
    least_spread: Positive = 0.5


@dataclass(frozen=True, kw_only=True)
class AlphaZeroConfig(OffPolicyConfig):
    plans_with_rules: ClassVar[bool] = True

    # A game or puzzle: OpenSpiel/NAME, or module:name for a Game or a PettingZoo environment.
    env: str = "OpenSpiel/tic_tac_toe"
    # Moves of self-play, on each rank. The default follows the size of the game.
    steps: Annotated[Count, FREE] = 600_000
    # Steps between rows of metrics, each the mean since the last.
    log_every: Annotated[Count, FREE] = 4_096
    # Games played side by side. A long run has twice as many.
    envs: Count = 256
    # Moves in each game between one round of updates and the next. Their searches share subtrees.
    moves: Count = 4
    # Games of self-play begin with up to so many random moves.
    opening: Natural = 20
    # Games against each opponent in an evaluation during training.
    eval_episodes: Annotated[Count, FREE] = 8
    # Games against MCTS, or of a puzzle, behind the final score.
    test_episodes: Annotated[Count, FREE] = 40
    # Simulations of the MCTS opponent. The default is 1,000, or 100 for a game in Python.
    mcts_simulations: Annotated[Count | None, FREE] = None
    # Moves before the first update.
    warmup: Natural = 2_048
    # Updates for each move.
    updates_per_step: Positive = 1 / 32
    # Positions in an update.
    batch_size: Count = 256
    # It must be 1: a win is worth the same whenever it comes.
    discount: Share = 1.0
    # TD(lambda) for value targets: 0 is the search's value, and 1 is the game's result.
    td_lambda: Share = 0.8
    # Turn and mirror each batch in the ways that the game allows.
    symmetries: bool = True
    # The weight of the value's cross-entropy beside the policy's.
    value_weight: NonNegative = 2.0
    # AdamW's learning rate at the start. The default is 0.003, or 0.006 for columns.
    lr: Positive | None = None  # type: ignore[assignment]
    # Updates over which the learning rate falls to a twentieth. The default is all of the run's.
    lr_updates: Count | None = None
    # AdamW's weight decay.
    weight_decay: NonNegative = 0.05
    # The largest gradient norm.
    max_grad_norm: Positive = 2.0
    # The network that predicts moves and values.
    model: Annotated[ModelConfig, NETWORK] = ModelConfig()
    # The tree search behind every action.
    search: SearchConfig = SearchConfig()

    @property
    def stride(self) -> int:
        return self.envs * self.moves

    def for_many_envs(self, typed: Settings) -> Settings:
        """Its defaults are for hundreds of games already."""
        return {}

    def check(self) -> None:
        super().check()
        lacks = "frame_stack", "wrappers", "workers", "return_steps", "clip_rewards", "log_info"
        usual = {name: getattr(OffPolicyConfig, name) for name in (*lacks, "eval_env")}
        for name, only in {**usual, "discount": 1, "eval_env_kwargs": {}}.items():
            if getattr(self, name) != only:
                raise InputError(
                    f"alphazero plays by the game's own rules and states, so it takes no {name}."
                )

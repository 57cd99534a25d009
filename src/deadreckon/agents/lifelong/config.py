"""Lifelong imitation's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    FREE,
    LOCATION,
    Count,
    Formerly,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
)
from deadreckon.config.training import TrainConfig
from deadreckon.errors import InputError

Method = Literal["sequential", "multitask", "er", "agem", "ewc", "packnet"]


@dataclass(frozen=True)
class ModelConfig:
    """The policy's network."""

    # words, one-hot, none, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # The temporal model, which turns the features of recent frames into one vector.
    temporal: Literal["mlp", "lstm", "transformer"] = "mlp"
    # Frames that the policy sees. The default is 1 for the MLP, and otherwise 5.
    history: Count | None = None
    # Layers of the temporal model.
    layers: Count = 2
    # Width of each hidden layer.
    hidden: Count = 256
    # Channels of the image encoders.
    channels: Count = 32
    # If any camera has a longer side, all are resized to a square of this side.
    image_size: Annotated[int, Range(16)] = 64
    # Gaussians in the mixture over continuous actions.
    modes: Count = 5

    @property
    def frames(self) -> int:
        return self.history or (1 if self.temporal == "mlp" else 5)


@dataclass(frozen=True)
class EwcConfig:
    """Elastic weight consolidation."""

    # Weight of the quadratic penalty on moving weights that earlier tasks rely on.
    strength: NonNegative = 100.0
    # The factor by which earlier Fisher information decays at each new task.
    decay: Share = 1.0
    # Steps at the end of each task that estimate the Fisher information.
    steps: Count = 10
    # Examples in each of those steps.
    examples: Count = 25


@dataclass(frozen=True)
class PackNetConfig:
    """PackNet."""

    # The share of the free weights that each task gives up to later ones. The paper's is 0.75.
    # The default leaves every task the same number.
    prune: Fraction | None = None
    # The share of a task's steps that come after pruning.
    retrain: Fraction = 0.65


@dataclass(frozen=True)
class LifelongConfig(TrainConfig):
    # Built-in tasks, whose demonstrations are collected on first use.
    suite: Literal["cw10", "babyai"] = "cw10"
    # The continual-learning method that protects earlier tasks.
    method: Method = "er"
    # Your own demonstrations, in place of a suite: files or folders in any format that we read.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # Environments to score --data in, as id or module:id: one for all tasks, or one for each.
    # Without --data, each is a task that its own scripted expert demonstrates.
    env: tuple[str, ...] | None = None
    # How --data is divided into tasks. auto goes by instruction if there is only one data set.
    task_by: Literal["auto", "source", "instruction"] = "auto"
    # The fields to observe. The default is all but labels, such as is_last, and depth maps.
    inputs: tuple[str, ...] = ()
    # Use the data as runs of the first release do: labels are inputs too, cameras stay as stored,
    # and later instructions and the data's own splits are ignored.
    legacy_data: Annotated[bool, Formerly(True)] = False
    # The tasks to learn, by their numbers from 0, in this order.
    order: tuple[Natural, ...] = ()
    # Shuffle the order of the tasks with this seed.
    order_seed: Natural | None = None
    # Learn only this many tasks, from the start of the order.
    tasks: Count | None = None
    # Training episodes for each task. The default is the suite's own number, or all of --data.
    demonstrations: Count | None = None
    # A lifelong run, or its policy/ folder, whose weights and normalisation to start from.
    pretrained: Annotated[str | None, LOCATION] = None
    # Updates in all, shared evenly among the tasks.
    steps: Count = 10_000
    # Windows in an update. er and agem draw as many again from memory.
    batch_size: Count = 64
    # AdamW's peak learning rate. It rises and falls anew for each task.
    lr: Positive = 3e-3
    # AdamW's weight decay.
    weight_decay: NonNegative = 1e-4
    # The largest gradient norm.
    clip: Positive = 1.0
    # Episodes that er and agem remember, shared evenly among the earlier tasks.
    memory: Count = 150
    # Validations while a task is learned. The best of them is the checkpoint that is kept.
    checks: Count = 2
    # Episodes for each task in a validation.
    validation_episodes: Count = 3
    # Episodes that test each task just after it is learned, and at the end.
    test_episodes: Count = 10
    # How many of those are run again after each task in between.
    retest_episodes: Count = 3
    # An episode that has not succeeded after this many steps has failed.
    episode_limit: Count = 200
    # Megabytes of decoded video to keep in the user's cache folder, for data too large for memory.
    disk_cache: Annotated[Natural, FREE] = 10_000
    # Processes that load batches ahead, for data that is too large to keep in memory.
    workers: Annotated[Natural, FREE] = 0
    # Steps between extra validations on all tasks so far. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 0
    model: ModelConfig = ModelConfig()
    ewc: EwcConfig = EwcConfig()
    packnet: PackNetConfig = PackNetConfig()

    @property
    def subject(self) -> str:
        """Where the tasks come from, and the method."""
        stems = [Path(path).absolute().stem for path in self.data]
        first, *more = stems or self.env or [self.suite]
        return f"{first}-and-{len(more)}-more-{self.method}" if more else f"{first}-{self.method}"

    def check(self) -> None:
        if (self.data or self.env) and self.suite != LifelongConfig.suite:
            raise InputError("--data and --env take the place of --suite. Give one or the other.")
        if len(set(self.order)) < len(self.order):
            raise InputError(f"The order {list(self.order)} names a task twice.")
        if self.model.temporal == "transformer" and self.model.hidden % 4:
            raise InputError("model.hidden must be a multiple of 4, the transformer's heads.")

"""Lifelong imitation's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from deadreckon.config.imitation import HeadConfig, ImitationConfig, shrunk
from deadreckon.config.settings import (
    ENCODER,
    FREE,
    NETWORK,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Range,
    Share,
)
from deadreckon.errors import InputError

Temporal = Literal["mlp", "lstm", "transformer", "memory", "resnet-t"]
Method = Literal["sequential", "multitask", "er", "agem", "ewc", "packnet"]
Suite = Literal["cw10", "babyai", "libero_spatial", "libero_object", "libero_goal", "libero_long"]
LIBERO_STARTS = 50  # The fixed initial states of each task.


@dataclass(frozen=True)
class ModelConfig:
    """The policy's network."""

    # words, one-hot, none, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # The temporal model, which turns the features of recent frames into one vector. resnet-t is
    # LIBERO's transformer, which has a token for each input of each frame.
    temporal: Annotated[Temporal, NETWORK] = "mlp"
    # Frames that the policy sees. The default is 1 for the MLP, 10 for resnet-t, and otherwise 5.
    history: Annotated[Count | None, NETWORK] = None
    # Layers of the temporal model.
    layers: Annotated[Count, NETWORK] = 2
    # Width of each hidden layer.
    hidden: Annotated[Count, NETWORK] = 256
    # Channels of the encoders of symbols, and of cameras if there is no --vision.backbone.
    channels: Annotated[Count, NETWORK] = 32
    # The default of --vision.size, if there is no --vision.backbone.
    image_size: Annotated[int, Range(16), NETWORK] = 64
    # Gaussians in the step head's mixture over continuous actions.
    modes: Annotated[Count, NETWORK] = 5


@dataclass(frozen=True)
class EwcConfig:
    """Elastic weight consolidation."""

    # Weight of the quadratic penalty on moving weights that earlier tasks rely on.
    strength: NonNegative = 100.0
    # The factor by which earlier Fisher information decays at each new task.
    decay: Share = 1.0
    # Steps at the end of each task that estimate the Fisher information.
    steps: Count = 10
    # Examples in each step that estimates the Fisher information.
    examples: Count = 25
    # Square each example's gradient. LIBERO squares a batch's mean, which is near 0 at an optimum.
    per_example: bool = True


@dataclass(frozen=True)
class PackNetConfig:
    """PackNet."""

    # The share of the free weights that each task gives up to later ones. The paper's is 0.75.
    # By default, the tasks get equal numbers, apart from the reserve.
    prune: Fraction | None = None
    # Without --packnet.prune: the share of the weights that the last task gets on top of its own.
    # It is left those that no earlier task wanted, and many of them belong to dead units.
    reserve: Annotated[float, Range(0, 0.9)] = 0.25
    # Give the free weights new random values before each task. In the paper they stay at zero,
    # where a unit that has lost all of its weights gets no gradient.
    reinitialise: bool = True
    # The share of a task's steps that come after pruning.
    retrain: Fraction = 0.65


@dataclass(frozen=True, kw_only=True)
class LifelongConfig(ImitationConfig):
    shares: ClassVar[tuple[float, float, float]] = 0.8, 0.1, 0.1

    # Built-in tasks. cw10 and babyai collect their demonstrations on first use. A LIBERO suite
    # reads them from the folder in --data, and brings LIBERO's policy and protocol as defaults.
    suite: Suite = "cw10"
    # The continual-learning method that protects earlier tasks.
    method: Method = "er"
    # Environments to score --data in, as id or module:id: one for all tasks, or one for each.
    # Without --data, each is a task that its own scripted expert demonstrates.
    env: tuple[str, ...] | None = None  # type: ignore[assignment]
    # How --data is divided into tasks. auto goes by instruction if there is only one data set.
    task_by: Literal["auto", "source", "instruction"] = "auto"
    # The tasks to learn, by their numbers from 0, in this order.
    order: tuple[Natural, ...] = ()
    # Shuffle the order of the tasks with this seed.
    order_seed: Natural | None = None
    # For a LIBERO suite: which of its published task orders to follow.
    libero_order: Annotated[int, Range(0, 20)] = 0
    # Learn only this many tasks, from the start of the order.
    tasks: Count | None = None
    # Updates in all, shared evenly among the tasks. For a LIBERO suite, the default is 50 epochs.
    steps: Count = 10_000
    # The share of each task's updates over which the learning rate rises, anew for each task.
    lr_warmup: Share = 0.05
    # The share of its peak that the learning rate then falls to.
    lr_floor: Share = 0.0
    # Episodes that er and agem remember, shared evenly among the earlier tasks.
    memory: Count = 150
    # In place of --memory: remember this many windows of each earlier task, as LIBERO does.
    memory_windows: Count | None = None
    # Validations while a task is learned. The best of them is the checkpoint that is kept.
    checks: Count = 2
    # Episodes for each task in a validation.
    validation_episodes: Count = 3
    # Episodes that test each task just after it is learned, and at the end.
    test_episodes: Count = 10
    # Episodes that test each earlier task again after a new one, to measure forgetting.
    retest_episodes: Count = 3
    # Steps between extra validations on all tasks so far. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 0
    # The policy's network.
    model: ModelConfig = ModelConfig()
    # The part of the network that turns features into actions.
    head: HeadConfig = HeadConfig(kind="step")
    # For --method ewc: elastic weight consolidation.
    ewc: EwcConfig = EwcConfig()
    # For --method packnet: how the weights are shared out among the tasks.
    packnet: PackNetConfig = PackNetConfig()

    @property
    def libero(self) -> str | None:
        """The LIBERO suite, such as "goal", if the tasks are one."""
        return self.suite.removeprefix("libero_") if self.suite.startswith("libero_") else None

    @property
    def history(self) -> int:
        return self.model.history or {"mlp": 1, "resnet-t": 10}.get(self.model.temporal, 5)

    @property
    def language(self) -> str:
        return self.model.language

    @property
    def full_head(self) -> HeadConfig:
        return replace(self.head, modes=self.model.modes) if self.head.kind == "step" else self.head

    @property
    def keeps_aspect(self) -> bool:
        return "square cameras" not in self.kept

    def camera_size(self, height: int, width: int) -> tuple[int, int]:
        vision = self.vision
        side = vision.longest_side if vision.backbone else vision.size or self.model.image_size
        return shrunk(height, width, side)

    @property
    def subject(self) -> str:
        """Where the tasks come from, and the method."""
        if self.libero:
            return f"LIBERO/{self.libero}-{self.method}"
        stems = [Path(path).absolute().stem for path in self.data]
        first, *more = stems or self.env or [self.suite]
        return f"{first}-and-{len(more)}-more-{self.method}" if more else f"{first}-{self.method}"

    def check(self) -> None:
        super().check()
        self._check_tasks()
        if self.shuffle_buffer:
            raise InputError(
                "lifelong draws from its tasks by a schedule, and has no shuffle_buffer."
            )
        if self.method == "packnet" and self.vision.fine_tune:
            raise InputError(
                "packnet would prune a pretrained backbone. Use --vision.no-fine-tune."
            )
        if self.model.temporal == "transformer" and self.model.hidden % 4:
            raise InputError("model.hidden must be a multiple of 4, the transformer's heads.")

    def _check_tasks(self) -> None:
        if self.libero:
            self._check_libero()
        elif (self.data or self.env) and self.suite != LifelongConfig.suite:
            raise InputError("--data and --env take the place of --suite. Give one or the other.")
        elif self.libero_order:
            raise InputError("--libero-order is for a LIBERO --suite. See --order.")
        if len(set(self.order)) < len(self.order):
            raise InputError(f"The order {list(self.order)} names a task twice.")

    def _check_libero(self) -> None:
        if not self.data:
            raise InputError(f"--suite {self.suite} needs --data: the folder of its HDF5 files.")
        if self.env:
            raise InputError(f"--suite {self.suite} has its own environments. Leave out --env.")
        if self.libero_order and (self.order or self.order_seed is not None):
            raise InputError("--libero-order takes the place of --order and --order-seed.")
        if self.test_episodes + self.validation_episodes > LIBERO_STARTS:
            raise InputError(
                f"A LIBERO task has {LIBERO_STARTS} initial states, which {self.test_episodes} "
                f"test and {self.validation_episodes} validation episodes would have to share."
            )

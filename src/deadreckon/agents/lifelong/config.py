"""Lifelong imitation's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from deadreckon.config.imitation import AugmentConfig, HeadConfig, VisionConfig
from deadreckon.config.settings import (
    ENCODER,
    FREE,
    LOCATION,
    NETWORK,
    OBJECT,
    Count,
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
Suite = Literal["cw10", "babyai", "libero_spatial", "libero_object", "libero_goal", "libero_long"]
HeadKind = Literal["step", "mixture", "diffusion", "act"]
LIBERO_STARTS = 50  # The fixed initial states of each task.


@dataclass(frozen=True)
class ModelConfig:
    """The policy's network."""

    # words, one-hot, none, or a text model for embed_tasks: bert, clip, a name or a folder.
    language: Annotated[str, ENCODER] = "words"
    # The temporal model, which turns the features of recent frames into one vector. resnet-t is
    # LIBERO's transformer, which has a token for each input of each frame.
    temporal: Literal["mlp", "lstm", "transformer", "resnet-t"] = "mlp"
    # Frames that the policy sees. The default is 1 for the MLP, 10 for resnet-t, and otherwise 5.
    history: Count | None = None
    # Layers of the temporal model.
    layers: Count = 2
    # Width of each hidden layer.
    hidden: Count = 256
    # Channels of the encoders of symbols, and of cameras if there is no --vision.backbone.
    channels: Count = 32
    # The default of --vision.size, if there is no --vision.backbone.
    image_size: Annotated[int, Range(16)] = 64
    # Gaussians in the step head's mixture over continuous actions.
    modes: Count = 5

    @property
    def frames(self) -> int:
        return self.history or {"mlp": 1, "resnet-t": 10}.get(self.temporal, 5)


@dataclass(frozen=True)
class LifelongHeadConfig(HeadConfig):
    """The part of the network that turns features into actions."""

    # step predicts one action, and takes none of this group's other settings. The others predict a
    # chunk: with a Gaussian mixture, Diffusion Policy's denoiser, or ACT's transformer.
    kind: Annotated[HeadKind, NETWORK] = "step"  # type: ignore[assignment]


@dataclass(frozen=True)
class LifelongVisionConfig(VisionConfig):
    """The encoder of each camera, which the instruction steers through FiLM."""

    # small or resnet18, which train from scratch, or the name or folder of a pretrained backbone on
    # Hugging Face. Without one, a few convolutions and a linear layer encode each camera.
    backbone: Annotated[str | None, ENCODER] = None  # type: ignore[assignment]
    # A camera is shrunk until its longer side fits this, and keeps its aspect ratio. The default
    # is --model.image-size with no backbone, 96 for the small one, and 224 for the others.
    size: Annotated[int | None, Range(16), NETWORK] = None
    # The share of each side that the encoder sees: a random crop in training, and then the centre.
    crop: Annotated[float, Range(0.5, 1), NETWORK] = 1.0
    # How many of resnet18's four stages to keep.
    stages: Annotated[int, Range(1, 4), NETWORK] = 4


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


@dataclass(frozen=True)
class LifelongConfig(TrainConfig):
    # Built-in tasks. cw10 and babyai collect their demonstrations on first use. A LIBERO suite
    # reads them from the folder in --data, and brings LIBERO's policy and protocol as defaults.
    suite: Suite = "cw10"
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
    # New names for the fields of --data, as OLD=NEW. OLD may be a slice, or several fields joined
    # by a plus: img=pixels 'state[:2]=agent_pos'.
    rename: Annotated[tuple[str, ...], NETWORK] = ()
    # The tasks to learn, by their numbers from 0, in this order.
    order: tuple[Natural, ...] = ()
    # Shuffle the order of the tasks with this seed.
    order_seed: Natural | None = None
    # For a LIBERO suite: which of its published task orders to follow.
    libero_order: Annotated[int, Range(0, 20)] = 0
    # Learn only this many tasks, from the start of the order.
    tasks: Count | None = None
    # Training episodes for each task. The default is the suite's own number, or all of --data.
    demonstrations: Count | None = None
    # A lifelong run, or its policy/ folder, whose weights and normalisation to start from.
    pretrained: Annotated[str | None, LOCATION] = None
    # Your own encoder of one step's inputs, as module:name. It is called with their space.
    encoder: Annotated[str | None, ENCODER, OBJECT, NETWORK] = None
    # Actions that a chunk head predicts at once. The default is 16.
    chunk: Annotated[Count | None, NETWORK] = None
    # Steps until a chunk head predicts again. The default is half a chunk.
    execute: Count | None = None
    # Temporal ensembling: act on the mean of all the chunks that cover a step, of which the i-th
    # oldest weighs exp(-ensembling * i). Without it, a new chunk replaces the old one.
    ensembling: NonNegative | None = None
    # A chunk head learns targets, such as joint positions, relative to the state that they follow.
    relative: Annotated[bool, NETWORK] = True
    # Updates in all, shared evenly among the tasks. For a LIBERO suite, the default is 50 epochs.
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
    # Episodes that test each earlier task again after a new one, to measure forgetting.
    retest_episodes: Count = 3
    # An episode that has not succeeded after this many steps has failed.
    episode_limit: Count = 200
    # Megabytes of decoded video to keep in the user's cache folder, for data too large for memory.
    disk_cache: Annotated[Natural, FREE] = 10_000
    # Processes that load batches ahead, for data that is too large to keep in memory.
    workers: Annotated[Natural, FREE] = 0
    # Steps between extra validations on all tasks so far. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 0
    # The policy's network.
    model: ModelConfig = ModelConfig()
    # The part of the network that turns features into actions.
    head: LifelongHeadConfig = LifelongHeadConfig()
    # How each camera is resized, cropped and encoded.
    vision: LifelongVisionConfig = LifelongVisionConfig()
    # Random changes to pictures in training.
    augment: AugmentConfig = AugmentConfig()
    # For --method ewc: elastic weight consolidation.
    ewc: EwcConfig = EwcConfig()
    # For --method packnet: how the weights are shared out among the tasks.
    packnet: PackNetConfig = PackNetConfig()

    @property
    def libero(self) -> str | None:
        """The LIBERO suite, such as "goal", if the tasks are one."""
        return self.suite.removeprefix("libero_") if self.suite.startswith("libero_") else None

    @property
    def chunk_length(self) -> int:
        return 1 if self.head.kind == "step" else self.chunk or 16

    @property
    def camera_side(self) -> int:
        vision = self.vision
        return vision.longest_side if vision.backbone else vision.size or self.model.image_size

    @property
    def subject(self) -> str:
        """Where the tasks come from, and the method."""
        if self.libero:
            return f"LIBERO/{self.libero}-{self.method}"
        stems = [Path(path).absolute().stem for path in self.data]
        first, *more = stems or self.env or [self.suite]
        return f"{first}-and-{len(more)}-more-{self.method}" if more else f"{first}-{self.method}"

    def check(self) -> None:
        self._check_tasks()
        self._check_head()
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
        if self.rename and not self.data:
            raise InputError("--rename changes the fields of --data, so give --data.")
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

    def _check_head(self) -> None:
        self.head.check()
        if self.head.kind == "step":
            for name in "chunk", "execute", "ensembling":
                if getattr(self, name) is not None:
                    raise InputError(f"--{name} needs --head.kind mixture, diffusion or act.")
            return
        if (self.execute or 0) > (chunk := self.chunk_length):
            raise InputError(f"execute is {self.execute}, and a chunk has only {chunk}.")
        if self.ensembling is not None and (self.execute or 1) == chunk:
            raise InputError("ensembling needs chunks that overlap: execute must be below chunk.")

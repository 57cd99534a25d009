"""The procedure planner's settings. The comment above a field is its help on the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from deadreckon.config.settings import (
    ENCODER,
    FREE,
    LOCATION,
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


@dataclass(frozen=True)
class ModelConfig:
    """The task classifier and the model of plans."""

    # A conditional random field, or projected diffusion as in PDPP.
    kind: Literal["crf", "diffusion"] = "crf"
    # Width of each hidden layer.
    hidden: Count = 128
    # The share of the CRF's pooled features that dropout zeroes.
    dropout: Annotated[float, Range(0, 0.9)] = 0.4
    # Residual blocks in the denoiser.
    blocks: Natural = 1
    # Noise levels of the cosine schedule.
    levels: Annotated[int, Range(1, 10_000)] = 200


@dataclass(frozen=True)
class AugmentConfig:
    """Augmentation of training features, which are often cleaner than those of new videos."""

    # Gaussian noise, in standard deviations of each feature.
    noise: NonNegative = 1.0
    # The largest weight with which another observation is mixed into each, as in mixup.
    blend: Share = 0.6
    # The share of windows cut down to one row or three, so that single pictures can be planned.
    narrow: Share = 0.15


@dataclass(frozen=True)
class SamplingConfig:
    """How plans get their probabilities."""

    # Plans sampled for each start and goal, for the mode metrics and for diffusion's vote.
    samples: Count = 32
    # Diffusion's denoising steps for each sampled plan.
    steps: Count = 10
    # The exponent of the prior on which step follows which. The default is fitted on validation.
    prior: Annotated[float, Range(0, 4)] | None = None


@dataclass(frozen=True)
class ConformalConfig:
    """The sets that should hold the true plan."""

    # The coverage: how often a set should hold the true plan.
    level: Fraction = 0.9
    # Widen the sets until coverage is guaranteed even if each video's windows all fail together.
    strict: bool = False


@dataclass(frozen=True)
class ProcedureConfig(TrainConfig):
    # A folder with steps.csv, CrossTask, COIN or NIV. The default is a small synthetic data set.
    data: Annotated[str | None, LOCATION] = None
    # The Hugging Face name or folder of the model that turns video files into features. The
    # default is facebook/dinov2-small, unless the data has features already.
    encoder: Annotated[str | None, ENCODER] = None
    # Steps in a plan, the first and the last included.
    horizon: Annotated[int, Range(2, 32)] = 3
    # Feature rows in one unit of steps.csv's times, such as 30 for seconds at 30 rows a second.
    # With video files, the frames to take from each second.
    rate: Positive = 1.0
    # Rows seen on each side of the three at the start and at the goal. The default for
    # steps.csv is half the median step, up to 6. Otherwise it is 0, as in published results.
    context: Annotated[int, Range(0, 100)] | None = None
    # Keep the videos of CrossTask and COIN whose steps overrun their features. PDPP drops them.
    keep_overruns: bool = False
    # The share of videos held out for the score, if the data marks none as test.
    test_share: Fraction = 0.3
    # The share of training videos held out to validate, if the data marks none as validation.
    validation_share: Annotated[float, Range(0, 0.9)] = 0.1
    # Updates to train for. A larger value extends a finished run.
    steps: Annotated[Count, FREE] = 1_000
    # Updates between rows of metrics, each the mean since the last.
    log_every: Annotated[Count, FREE] = 100
    # Updates between evaluations on validation videos. 0 turns them off.
    eval_every: Annotated[Natural, FREE] = 250
    # Updates between checkpoints.
    save_every: Annotated[Count, FREE] = 250
    # Windows in a batch, on each rank.
    batch_size: Count = 64
    # Batches in an update.
    accumulate: Count = 1
    # AdamW's learning rate.
    lr: Positive = 2e-3
    # AdamW's weight decay.
    weight_decay: NonNegative = 0.3
    # auto makes large products in bfloat16 while training, on a processor that has it.
    precision: Literal["auto", "fp32"] = "auto"
    # Decay of the moving average of the weights, which the planner uses.
    ema: Share = 0.99
    # Updates for which that average is a plain copy.
    ema_start: Natural = 100
    # The task classifier and the model of plans.
    model: ModelConfig = ModelConfig()
    # Random changes to the training features, which are often cleaner than those of new videos.
    augment: AugmentConfig = AugmentConfig()
    # How plans get their probabilities.
    sampling: SamplingConfig = SamplingConfig()
    # The conformal sets, which should hold the true plan.
    conformal: ConformalConfig = ConformalConfig()

    def __post_init__(self) -> None:
        # A folder is stored in full, so that the policy finds it from anywhere.
        if self.encoder and Path(self.encoder).is_dir():
            object.__setattr__(self, "encoder", str(Path(self.encoder).resolve()))

    @property
    def subject(self) -> str:
        if self.data is None:
            return f"synthetic-T{self.horizon}"
        path = Path(self.data).resolve()
        return f"{path.parent.name if path.stem.lower() == 'steps' else path.name}-T{self.horizon}"

    def check(self) -> None:
        if self.sampling.steps > self.model.levels:
            raise InputError(f"sampling.steps cannot exceed model.levels, {self.model.levels}.")

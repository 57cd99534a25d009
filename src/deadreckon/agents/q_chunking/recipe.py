"""Q-chunking's settings, and its entry in the catalogue. The comment above a field is its help."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from deadreckon.config.imitation import SINGLE_TASK_SMOKE, CloningConfig
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import (
    FREE,
    HIDDEN,
    LOCATION,
    NETWORK,
    Count,
    Natural,
    NonNegative,
    Positive,
    Range,
    Share,
    override,
)
from deadreckon.errors import InputError
from deadreckon.types import Record, Settings

_SAMPLING = "diffusion", "mixture"
_OF_THE_POLICY = "head", "vision", "execute", "ensembling", "limit_jumps", "episode_limit"
_OF_THE_ENV = "data", "env", "env_kwargs", "wrappers"
_FROM_DATA = {"steps": 5_000, "log_every": 200, "eval_every": 2_500, "save_every": 2_500}


@dataclass(frozen=True, kw_only=True)
class QChunkingConfig(CloningConfig):
    keeps_every_step: ClassVar[bool] = True  # The policy's own pauses are to be learned from.

    # The run of bc, diffusion-policy or q-chunking to improve, its policy folder, or
    # hf://OWNER/NAME. It decides the network, and by default the environment.
    pretrained: Annotated[str | None, LOCATION] = None
    # Recorded rollouts to learn from, failures too. The environment then only gives the score.
    data: Annotated[tuple[str, ...], LOCATION] = ()
    # Environment steps to practise for, or with --data updates. A larger value extends a run.
    steps: Annotated[Count, FREE] = 200_000
    # What to learn from. auto takes success wherever the environment or the data reports it.
    reward: Literal["auto", "success", "environment"] = "auto"
    # Environments stepped side by side.
    envs: Count = 32
    # Processes to spread them over, for slow simulators. It changes no result.
    workers: Annotated[Natural, FREE] = 0
    # Environment steps before the first update.
    warmup: Natural = 10_000
    # Updates for each environment step.
    updates_per_step: Positive = 0.1
    # The replay buffer's capacity, in environment steps.
    replay_size: Annotated[int, Range(2)] = 220_000
    # Chunks that the policy draws to choose from.
    candidates: Count = 16
    # Scales the noise of all but the first, which is drawn as the imitation policy would. In
    # practice, the scale rises from 1 as the critics learn.
    spread: Positive = 1.4
    # The width of each hidden layer of the critics.
    critic: Annotated[tuple[Count, ...], NETWORK] = (256, 256, 256)
    # The discount of future success, for each chunk that is executed.
    discount: Share = 0.93
    # A target mixes the returns after 1 to so many chunks.
    return_chunks: Count = 3
    # Which expectile of its chunks' Q values a state's value is. 0.5 is their mean.
    expectile: Annotated[float, Range(0, 1, exclusive=True)] = 0.7
    # The critics' peak learning rate.
    lr: Positive = 1e-3
    # The policy's head imitates the chunks that did well, at this share of that rate. With 0 it
    # stays as it is.
    head_rate: NonNegative = 0.3
    # A chunk is imitated with the weight exp(greed * advantage), in deviations of the advantage.
    greed: NonNegative = 1.0
    # Updates over which the learning rates fall to a tenth. The default is all of the run's.
    lr_updates: Count | None = None  # type: ignore[assignment]
    # A smoke run that is given no policy makes a random one.
    untrained: Annotated[bool, HIDDEN] = False

    @property
    def task(self) -> str | None:
        return self.env if self.pretrained else super().task

    @property
    def stride(self) -> int:
        return 1 if self.data else self.envs

    def updates_by(self, step: int) -> int:
        return step if self.data else int(max(0, step - self.warmup) * self.updates_per_step)

    def following(self, typed: Settings) -> Settings:
        return {**super().following(typed), **(_FROM_DATA if self.data else {})}

    def inherited(self, pretrained: Record, typed: Settings) -> Settings:
        earlier = _config_of(pretrained)
        found = {name: pretrained["config"][name] for name in _OF_THE_POLICY} | {"untrained": False}
        if typed.get("env", earlier.env) != earlier.env:
            return found
        if maker := lazy("deadreckon.imitation.corpus:maker_for")(earlier):
            found |= {"env": maker.source, "env_kwargs": maker.kwargs}
        return found | {"wrappers": pretrained["config"]["wrappers"]}

    def read_to_inherit(self, pretrained: Record, typed: Settings) -> tuple[str, ...]:
        earlier = _config_of(pretrained)
        same_env = typed.get("env", earlier.env) == earlier.env
        return earlier.data if same_env and earlier.env_follows_data else ()

    def check(self) -> None:
        super().check()
        if not (self.pretrained or self.untrained):
            raise InputError(
                "q-chunking improves a trained policy. Name a run of diffusion-policy or bc with "
                "--pretrained."
            )
        if self.encoder and not self.pretrained:
            raise InputError(
                "q-chunking trains no encoder. Give yours to the policy that it improves."
            )
        if not (self.task or self.data):
            raise InputError("Give an --env to practise in, or recorded rollouts as --data.")


def _config_of(pretrained: Record) -> CloningConfig:
    """The settings of its environment. Raises unless it is a policy that can sample chunks."""
    before = pretrained["config"]
    if "octaves" not in before or before["head"]["kind"] not in _SAMPLING:
        head = f" with the head {before['head']['kind']}" if "octaves" in before else ""
        raise InputError(
            f"q-chunking chooses among a policy's samples, and cannot draw them from this one "
            f"of {pretrained['agent']}{head}. It can from the heads {' and '.join(_SAMPLING)}, "
            "which diffusion-policy and bc train."
        )
    return override(CloningConfig(), {name: before[name] for name in _OF_THE_ENV})


Q_CHUNKING = Recipe(
    summary="Improves an imitation policy by practice, or from rollouts with success labels.",
    defaults=QChunkingConfig(
        batch_size=256,
        ema=0.99,
        log_every=2_000,
        eval_every=50_000,
        save_every=25_000,
        eval_episodes=20,
    ),
    trainer=lazy("deadreckon.agents.q_chunking.trainer:PracticeTrainer"),
    policy=lazy("deadreckon.agents.q_chunking.policy:BestOfN"),
    evaluate=lazy("deadreckon.agents.q_chunking.trainer:evaluate_saved"),
    deploy=lazy("deadreckon.imitation.loaded:deploy"),
    smoke={
        **SINGLE_TASK_SMOKE,
        "steps": 120,
        "log_every": 10,
        "eval_every": 60,
        "save_every": 20,
        "envs": 2,
        "warmup": 20,
        "updates_per_step": 0.25,
        "replay_size": 80,
        "candidates": 3,
        "critic": (32, 32),
        "untrained": True,
        "chunk": 4,
        "head.width": 32,
        "head.layers": 1,
        "head.sampling_steps": 2,
    },
)

"""The settings of SAC and XQC, and their recipes. The comment above a field is its help."""

from dataclasses import dataclass
from typing import Annotated

from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import NETWORK, Count, Positive, Range, Share
from deadreckon.config.training import OFF_POLICY_SMOKE, TransitionsConfig, discount_within
from deadreckon.errors import InputError
from deadreckon.types import Record, Settings


@dataclass(frozen=True)
class SoftConfig(TransitionsConfig):
    # A Gymnasium id, module:factory, or module:id for one that importing your module registers.
    env: str = "Pendulum-v1"
    # Environments stepped side by side.
    envs: Count = 4
    # Environment steps that replay holds.
    replay_size: Count = 300_000
    # Transitions in an update.
    batch_size: Count = 256
    # Polyak averaging: the share of the way that the target critics move in each update.
    tau: Share = 0.01
    # The entropy bonus's first weight, against normalised returns. It is learned from there.
    temperature: Positive = 0.2
    # The entropy that the temperature steers to, in nats for each action scaled to [-1, 1].
    target_entropy: float = -1.0


@dataclass(frozen=True)
class SACConfig(SoftConfig):
    # Learn values in units of the typical return so far. Scores stay in the reward's own units.
    normalise_returns: Annotated[bool, NETWORK] = True
    # The width of each hidden layer.
    hidden: Annotated[tuple[Count, ...], NETWORK] = (256, 256)


@dataclass(frozen=True)
class XQCConfig(SoftConfig):
    # The width of each hidden layer of a critic. The default is three layers, of 96 to 224 by the
    # size of an observation and an action.
    hidden: Annotated[tuple[Count, ...] | None, NETWORK] = None
    # The same for the actor. The default is the critics', up to 128.
    actor_hidden: Annotated[tuple[Count, ...] | None, NETWORK] = None
    # The values that a critic spreads its distribution of the return over.
    atoms: Annotated[int, Range(2), NETWORK] = 48
    # Steps of the critics in an update, which also takes one step of the actor.
    critic_steps: Count = 2
    # Transitions in each of those steps.
    batch_size: Annotated[int, Range(2)] = 256
    # Adam's learning rate at the start. The default is from 0.004 for a small observation and
    # action, to 0.0006 for a large one.
    lr: Positive | None = None  # type: ignore[assignment]
    # Updates over which the learning rate falls to a tenth. The default is all of the run's.
    lr_updates: Count | None = None
    # Replay takes the newest of so many uniform draws, to make up for how often the oldest steps
    # have been seen. 1 draws uniformly.
    recency: Count = 2

    def for_many_envs(self, typed: Settings) -> Settings:
        """As many updates as ever, on more steps, which are cheap where there are so many rows."""
        if (rate := _UPDATES_A_STRIDE / self.envs) >= self.updates_per_step:
            return {}
        steps = self.steps if "steps" in typed else round(_USUAL_UPDATES / rate)
        least = {"replay_size": 1_000, "warmup": 8}
        return {
            **{name: max(getattr(self, name), rows * self.envs) for name, rows in least.items()},
            **{name: max(1, steps // 10) for name in ("eval_every", "save_every")},
            "steps": steps,
            "log_every": max(self.log_every, steps // 500),
            "updates_per_step": min(self.updates_per_step, max(rate, _USUAL_UPDATES / steps)),
        }

    def check(self) -> None:
        super().check()
        if self.clip_rewards:
            raise InputError("clip_rewards is for sac and dqn. xqc's critics follow any scale.")


_USUAL_UPDATES, _UPDATES_A_STRIDE = 25_000, 4


def _paced(steps: int) -> Settings:
    """A short run updates more often, so that it still makes enough updates to learn."""
    return {"updates_per_step": min(0.5, max(0.25, round(12_500 / steps, 3)))}


def _for_env(facts: Record) -> Settings:
    return {"discount": discount_within(facts, SoftConfig.discount)} if "goals" in facts else {}


SAC = Recipe(
    summary="Soft actor-critic. For continuous actions.",
    defaults=SACConfig(),
    paced=_paced,
    for_env=_for_env,
    policy=lazy("deadreckon.agents.sac.agent:SACPolicy"),
    agent="deadreckon.agents.sac.agent:SAC",
    tuned={
        # It has no score at which it counts as solved, so the defaults would train for minutes.
        "Pendulum-v1": {
            "hidden": (64, 64),
            "batch_size": 128,
            "steps": 9_600,
            "envs": 16,
            "warmup": 1_600,
            "eval_every": 4_800,
            "updates_per_step": 0.25,
            "lr": 8e-3,
            "discount": 0.97,
            "return_steps": 2,
            "tau": 0.1,
        },
    },
    smoke={**OFF_POLICY_SMOKE, "batch_size": 16, "hidden": (32, 32)},
)
XQC = Recipe(
    summary="SAC with normalised, categorical critics. The first choice for continuous actions.",
    defaults=XQCConfig(
        warmup=2_000,
        eval_every=10_000,
        save_every=10_000,
        return_steps=2,
        tau=0.03,
        temperature=0.01,
        target_entropy=-0.5,
    ),
    paced=lambda steps: {"warmup": min(2_000, steps // 10)},
    for_env=_for_env,
    policy=lazy("deadreckon.agents.sac.xqc:XQCPolicy"),
    agent="deadreckon.agents.sac.xqc:XQC",
    smoke={**OFF_POLICY_SMOKE, "batch_size": 16, "hidden": (32, 32), "lr_updates": 25_000},
)

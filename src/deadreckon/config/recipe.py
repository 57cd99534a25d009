"""An agent as the catalogue sees it: its settings, and how to build it when the time comes."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from deadreckon.config.settings import (
    FREE,
    OBJECT,
    RESOLVED,
    check_ranges,
    dotted,
    names_of,
    override,
)
from deadreckon.config.training import OfflineConfig, RLConfig, TrainConfig
from deadreckon.errors import InputError
from deadreckon.imports import same_object
from deadreckon.run.config import flatten, plain_config
from deadreckon.runtime.capacity import keep_freed_memory
from deadreckon.types import Record, Settings, Spec

if TYPE_CHECKING:
    from torch import device, nn

    from deadreckon.train.agent import Agent
    from deadreckon.train.trainer import Outcome, Trainer

_SMOKE_ENVS = 16
_IN_STEPS = (
    "steps",
    "log_every",
    "eval_every",
    "save_every",
    "warmup",
    "replay_size",
    "rollout_size",
)


def lazy(target: str) -> Callable[..., Any]:
    """The function at "module:name", imported when first called, so that `list` needs no torch."""
    return lambda *args, **keywords: pkgutil.resolve_name(target)(*args, **keywords)


@dataclass(frozen=True)
class Recipe:
    """Everything that the command line needs in order to offer an agent.

    Attributes:
        summary: One line, for `deadreckon list`.
        defaults: The config, with values that suit a task we have never seen.
        policy: (config, spec) -> the untrained `Policy`, which saved weights go into.
        agent: The `Agent` that trains it by acting, or that class's "module:name".
        trainer: In place of `agent`, to learn otherwise: (config, device) -> a `Trainer`.
        tuned: For a config's `subject`, the values that replace the defaults.
        families: The same for every id in a namespace, such as "ALE". `tuned` overrides them.
        presets: The same for each value of the setting `preset`. They override `tuned`.
        paced: (steps) -> the defaults that follow a run's length. Tuned values override them.
        length: (config) -> the steps of a new run, if they follow its environment.
        for_env: (facts) -> the defaults for such an environment. The facts may have its "limit" on
            an episode, that it has "goals", and a game's "players" and "teams".
        for_data: (config, typed) -> the defaults for a new run's data, where none are `tuned`.
        smoke: Values for a run of seconds that passes through every phase and saves five times.
        evaluate: (saved policy, episodes=, seed=, video=) -> the outcome that `eval` prints.
        deploy: (saved policy, seed=) -> what `load_policy` returns.
        extendable: Whether a larger `steps` continues a run, rather than describing another.
        policy_in: Where a checkpoint has the policy's weights. Each key begins the names of some
            weights. Its value begins their names in the checkpoint, with the part's name first.
        formerly: For each setting that you add later, the value for the runs that lack it.
    """

    summary: str
    defaults: TrainConfig
    policy: Callable[[Any, Spec], "nn.Module"]
    agent: "type[Agent] | str | None" = None
    trainer: Callable[[Any, "device"], "Trainer"] | None = None
    tuned: Mapping[str, Settings] = field(default_factory=dict)
    families: Mapping[str, Settings] = field(default_factory=dict)
    presets: Mapping[str, Settings] = field(default_factory=dict)
    smoke: Settings = field(default_factory=dict)
    evaluate: Callable[..., "Outcome"] = field(
        default=lazy("deadreckon.train.evaluation:evaluate_saved")
    )
    deploy: Callable[..., Any] = field(default=lazy("deadreckon.policy.loaded:LoadedPolicy"))
    extendable: bool = True
    policy_in: Mapping[str, str] = field(default_factory=lambda: {"": "model.policy."})
    paced: Callable[[int], Settings] = field(default=lambda steps: {})
    length: Callable[[Any], int] | None = None
    formerly: Settings = field(default_factory=dict)
    for_env: Callable[[Record], Settings] | None = None
    for_data: Callable[[Any, Settings], Settings] | None = None

    def build(self, config: TrainConfig, device: "device") -> "Trainer":
        keep_freed_memory()
        if self.trainer:
            return self.trainer(config, device)
        if self.agent is None:
            raise InputError("A recipe needs an agent, or else a trainer.")
        agent = pkgutil.resolve_name(self.agent) if isinstance(self.agent, str) else self.agent
        acts = not isinstance(config, OfflineConfig) or config.online
        trainer = "online:OnlineTrainer" if acts else "from_logs:LogTrainer"
        return lazy(f"deadreckon.train.{trainer}")(config, device, self.policy, agent)

    def configure(self, values: Settings, *, smoke: bool = False) -> TrainConfig:
        """The defaults, those tuned for the subject, a preset's, smoke's, and then `values`.

        Last come the defaults that follow from all of these.
        """
        typed = dotted(self.defaults, values)
        subject = override(self.defaults, typed).subject
        steps = override(self.base(subject, smoke=smoke), typed).steps
        defaults = override(self.defaults, self.paced(max(1, steps)))
        config = replace(self, defaults=defaults).base(subject)
        config = override(config, self.presets.get(str(typed.get("preset")), {}))
        if isinstance(config, RLConfig) and (smoke or "envs" in typed):
            config = replace(config, eval_envs=None)  # A tuned value may not exceed those.
        shrunk = self.smoke_for(typed.get("envs")) if smoke else {}
        config = override(override(config, shrunk), typed)
        check_ranges(config)
        fixed = {**dotted(config, shrunk), **typed}
        return override(
            config, {k: v for k, v in config.following(fixed).items() if k not in fixed}
        )

    def smoke_for(self, envs: object) -> Settings:
        """With many environments, each still takes a few steps, in no more updates."""
        if (factor := envs // _SMOKE_ENVS if type(envs) is int else 0) < 2:
            return self.smoke
        factors = dict.fromkeys(_IN_STEPS, factor) | {"updates_per_step": 1 / factor}
        factors |= {"batch_size": factor} if "rollout_size" in self.smoke else {}
        return {k: v * factors[k] if k in factors else v for k, v in self.smoke.items()}

    def restore(self, stored: Settings) -> Any:
        """A config as it was stored."""
        settings = {name: value for name, value in stored.items() if name != "agent"}
        return override(override(self.defaults, self.formerly), settings)

    def may_change(self, before: Settings, now: Settings) -> list[str]:
        """The settings in which two launches of one run may differ.

        One that the earlier launch did not store counts as having had its former value.
        """
        free = [n for n in names_of(self.defaults, FREE) if n != "steps" or self.extendable]
        if RESOLVED not in before or RESOLVED not in now:
            free.append(RESOLVED)
        former = flatten(plain_config(self.restore({})))
        before, now = flatten(before), flatten(now)
        objects = ["env", *names_of(self.defaults, OBJECT)]
        free += [name for name in objects if same_object(before.get(name), now.get(name))]
        unset = former.keys() - before.keys()
        return free + [key for key in unset if now.get(key) == former[key]]

    def base(self, subject: str, *, smoke: bool = False) -> TrainConfig:
        namespace = subject.rpartition(":")[2].partition("/")[0]
        family = override(self.defaults, self.families.get(namespace, {}))
        tuned = override(family, self.tuned.get(subject, {}))
        return override(tuned, self.smoke if smoke else {})

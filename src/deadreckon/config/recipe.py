"""An agent as the catalogue sees it: its settings, and how to build it when the time comes."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from deadreckon.config.settings import FREE, OBJECT, RESOLVED, names_of, override, restore
from deadreckon.config.training import RLConfig, TrainConfig
from deadreckon.imports import same_object
from deadreckon.run.config import flatten, plain_config
from deadreckon.types import Settings, Spec

if TYPE_CHECKING:
    from torch import device, nn

    from deadreckon.train.protocols import Experiment, Outcome


def lazy(target: str) -> Callable[..., Any]:
    """The function at "module:name", imported when first called, so that `list` needs no torch."""
    return lambda *args, **keywords: pkgutil.resolve_name(target)(*args, **keywords)


@dataclass(frozen=True)
class Recipe:
    """Everything that the command line needs in order to offer an agent.

    Attributes:
        summary: One line, for `deadreckon list`.
        defaults: The config, with values that suit a task we have never seen.
        experiment: (config, device) -> what the driver runs. It checks its inputs and writes
            nothing: the run's folder does not exist yet.
        policy: (config, spec) -> the untrained policy module that saved weights go into.
        tuned: For a config's `subject`, the values that replace the defaults.
        families: The same for every id in a namespace, such as "ALE". `tuned` overrides them.
        paced: (steps) -> the defaults that follow a run's length. Tuned values override them.
        length: (config) -> the steps of a new run, if they follow its environment.
        smoke: Values for a run of seconds that passes through every phase and saves five times.
        assess: (saved policy, episodes=, seed=, video=) -> the outcome that `eval` prints.
        deploy: (saved policy, seed=) -> what `load_policy` returns.
        extendable: Whether a larger `steps` continues a run, rather than describing another.
        policy_in: Where a checkpoint has the policy's weights. Each key begins the names of some
            weights. Its value begins their names in the checkpoint, with the part's name first.
    """

    summary: str
    defaults: TrainConfig
    experiment: Callable[[Any, "device"], "Experiment"]
    policy: Callable[[Any, Spec], "nn.Module"]
    tuned: Mapping[str, Settings] = field(default_factory=dict)
    families: Mapping[str, Settings] = field(default_factory=dict)
    smoke: Settings = field(default_factory=dict)
    assess: Callable[..., "Outcome"] = field(
        default=lazy("deadreckon.train.evaluation:evaluate_saved")
    )
    deploy: Callable[..., Any] = field(default=lazy("deadreckon.policy.actor:Actor"))
    extendable: bool = True
    policy_in: Mapping[str, str] = field(default_factory=lambda: {"": "policy."})
    paced: Callable[[int], Settings] = field(default=lambda steps: {})
    length: Callable[[Any], int] | None = None

    def configure(self, values: Settings, *, smoke: bool = False) -> TrainConfig:
        """The defaults, then the values tuned for the subject, then smoke's, then `values`."""
        subject = override(self.defaults, values).subject
        steps = override(self.base(subject, smoke=smoke), values).steps
        defaults = override(self.defaults, self.paced(max(1, steps)))
        config = replace(self, defaults=defaults).base(subject, smoke=smoke)
        if isinstance(config, RLConfig) and (smoke or "envs" in values):
            config = replace(config, eval_envs=None)  # A tuned value may not exceed those.
        return override(config, values)

    def may_change(self, before: Settings, now: Settings) -> list[str]:
        """The settings in which two launches of one run may differ.

        One that an earlier release did not store counts as having behaved as in that release.
        """
        free = [n for n in names_of(self.defaults, FREE) if n != "steps" or self.extendable]
        if RESOLVED not in before or RESOLVED not in now:
            free.append(RESOLVED)
        former = flatten(plain_config(restore(self.defaults, {})))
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

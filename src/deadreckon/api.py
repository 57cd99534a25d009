"""Training, scoring and loading agents from Python. The commands call these."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deadreckon import files
from deadreckon.agents.catalogue import find_recipe, open_policy
from deadreckon.config.recipe import Recipe, lazy
from deadreckon.config.settings import ENCODER, dotted, marked, override
from deadreckon.config.training import RLConfig, TrainConfig
from deadreckon.errors import InputError, blaming
from deadreckon.imports import Reference
from deadreckon.policy.trust import TO_EVALUATE
from deadreckon.train.launch import LaunchPlan, earlier_config, plan_launch
from deadreckon.train.results import read_summary
from deadreckon.types import Record, Settings

if TYPE_CHECKING:
    import torch

    from deadreckon.policy.saved import Step
    from deadreckon.train.trainer import Outcome

_LOADED_TEAMS = lazy("deadreckon.policy.loaded_teams:LoadedTeams")


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. The score is from test starts, with the policy that it handed over."""

    score: float
    interval: tuple[float, float] | None  # 95%, over episodes.
    folder: Path
    summary: Record = dataclasses.field(repr=False)
    config: TrainConfig = dataclasses.field(repr=False)
    already_finished: bool = dataclasses.field(repr=False)
    _trust: bool = dataclasses.field(repr=False)

    @functools.cached_property
    def policy(self) -> Any:
        """The policy that earned the score, as `load_policy` gives it."""
        if (read_summary(self.folder) or {}).get("steps") != self.summary["steps"]:
            raise InputError(f"{self.folder} has trained on since. Use load_policy, with a step.")
        own = marked(self.config, ENCODER)
        if isinstance(self.config, RLConfig) and self.config.plans_with_rules:
            own |= {"env": self.config.env, "env_kwargs": self.config.env_kwargs}
        return load_policy(self.folder, trust=self._trust, settings=own)


def train_agent(
    agent: str,
    *,
    folder: files.PathLike | None = None,
    smoke: bool | None = False,
    fresh: bool = False,
    trust: bool = False,
    settings: Settings | None = None,
    **more: object,
) -> Result:
    """Train an agent to the end and score it. Calling it again resumes.

        result = train_agent("sac", env=make_env, encoder=MyEncoder, steps=50_000)

    Args:
        agent: A name from `deadreckon list`, or "module:recipe".
        folder: The default is runs/AGENT/ENV/seed-N, or with `smoke` runs/smoke/AGENT/ENV/seed-N.
        smoke: Shrink the run to seconds, to see that everything works. False refuses the folder
            of a smoke run, and None goes on with whichever kind is there.
        fresh: Start in the next free numbered folder instead of resuming.
        trust: Let someone else's run import the modules, and read the paths, that it names.
        settings: Any of the agent's, by name. A group is a dict: {"search": {"simulations": 50}}.
        more: The same, as keywords. `env`, `eval_env`, `wrappers`, `encoder`, `model`, `learner`
            and `callback` also take Python objects. An existing run keeps its own value for each
            setting that is not given.
    """
    recipe, settings = find_recipe(agent), _merged(settings, more)
    plan = functools.partial(plan_launch, agent, smoke=smoke, fresh=fresh, trust=trust)
    launch = plan(recipe, settings, folder)

    from deadreckon.runtime import ranks
    from deadreckon.train.driver import train

    with _own_globals():
        rows, facts = _first_look(launch, recipe, fresh, "envs" in settings)
        if (suited := recipe.for_env and recipe.for_env(facts)) or rows:
            own = dataclasses.replace(recipe, defaults=override(recipe.defaults, suited or {}))
            launch = plan(own, {**settings, "envs": rows} if rows else settings, folder)
        if launch.note and ranks.is_main():
            print(launch.note, flush=True)
        trained = train(
            agent, recipe, launch.config, launch.folder, fresh=fresh, smoke=launch.smoke
        )
    summary = trained.summary
    interval = tuple(summary["interval"]) if summary.get("interval") else None
    with blaming(trained.folder / "summary.json"):
        score = float(summary["score"])
    config, where = launch.config, trained.folder.absolute()
    result = Result(score, interval, where, summary, config, trained.already, trust)
    if trained.already and any(isinstance(v, Reference) for v in marked(config, ENCODER).values()):
        _ = result.policy  # This raises if the network has been edited since.
    return result


def evaluate(
    path: files.PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    step: "Step" = None,
    sample: bool = False,
    video: files.PathLike | None = None,
    plot: files.PathLike | None = None,
    device: "str | torch.device" = "cpu",
    trust: bool = False,
    settings: Settings | None = None,
    **more: object,
) -> "Outcome":
    """Score a saved policy on test starts. With no options, that repeats the run's final score.

        evaluate("runs/mine", env=harder_env, episodes=50).score

    Args:
        seed: Picks the starts. The default is the run's.
        video: A file that ends in .mp4 or .gif, for one episode.
        plot: A .png file for predicted against recorded actions, if the score is an error on data.
        step, sample, trust, settings, more: As for `load_policy`. `env` may be another environment,
            and `data` other demonstrations.
    """
    import torch

    from deadreckon.run.media import Video, write_media
    from deadreckon.train.fingerprint import check_environment
    from deadreckon.train.media import made
    from deadreckon.viz.writing import check_video_path, write_video

    if episodes is not None and not (hasattr(episodes, "__index__") and episodes >= 1):
        raise InputError(f"episodes must be a whole number from 1, not {episodes!r}.")
    if seed is not None and not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if video:
        check_video_path(Path(video))
    if plot and Path(plot).suffix != ".png":
        raise InputError(f"A plot's file must end in .png, and {plot} does not.")
    changes = _merged(settings, more)
    saved = open_policy(path, device, trust=trust, using=TO_EVALUATE, step=step, settings=changes)
    saved = saved.sampling(sample)
    with _own_globals():
        torch.set_num_threads(saved.config.threads)
        check_environment(saved, dotted(saved.config, changes))
        shown = bool(video or plot)
        outcome = saved.recipe.evaluate(saved, episodes=episodes, seed=seed, video=shown)
        wanted = {n: m for n, m in outcome.media.items() if (plot if n == "actions" else video)}
        media = dict(made(wanted))
    if plot and "actions" in media:
        write_media(Path(plot).parent, Path(plot).stem, media["actions"])
    clips = [item for item in media.values() if isinstance(item, Video)]
    if video and clips:
        write_video(video, clips[0].frames, clips[0].fps)
    return dataclasses.replace(outcome, media=media)


def load_policy(
    path: files.PathLike,
    *,
    device: "str | torch.device" = "cpu",
    seed: int = 0,
    trust: bool = False,
    step: "Step" = None,
    sample: bool = False,
    settings: Settings | None = None,
    **more: object,
) -> Any:
    """The policy of a run, or of a policy/ folder on its own.

        policy = load_policy("runs/mine", step="best")
        policy.reset()
        action = policy.act(observation)

    Args:
        trust: Let someone else's policy use the code or the text model that it names.
        step: "best" for the best by validation score, "last", or the step of a checkpoint that
            the run has kept. The default is the policy that the run handed over.
        sample: Draw the actions, instead of taking the most probable.
        settings: Changes to how it acts, such as {"search.simulations": 400}.
        more: Further settings. An `encoder` or `model` that cannot be imported goes here.
    """
    saved = open_policy(path, device, trust=trust, step=step, settings=_merged(settings, more))
    with blaming(saved.folder / "policy.json"):
        deploy = _LOADED_TEAMS if "teams" in saved.spec else saved.recipe.deploy
        return deploy(saved.sampling(sample), seed=seed)


def _merged(settings: Settings | None, keywords: Settings) -> Settings:
    """Keywords win, but a group that is given both ways keeps the settings of both."""
    merged = dict(settings or {})
    for name, value in keywords.items():
        group = merged.get(name)
        both = isinstance(group, dict) and isinstance(value, dict)
        merged[name] = _merged(group, value) if both else value
    return merged


def _first_look(
    launch: LaunchPlan, recipe: Recipe, fresh: bool, has_rows: bool
) -> tuple[int | None, Record]:
    """What decides a new run's defaults: a batched simulator's rows, and an environment's facts."""
    from deadreckon.train.environment import first_look, inspect_env, maker_for

    config = launch.config
    if not (isinstance(config, RLConfig) and config.env) or (
        not fresh and earlier_config(launch.folder)
    ):
        return None, {}
    if not (config.workers or has_rows):
        return first_look(config)
    return None, inspect_env(maker_for(config), config).facts if recipe.for_env else {}


@contextlib.contextmanager
def _own_globals() -> Iterator[None]:
    """Leave the caller's threads, random streams and choice of kernels as they were.

    Any batched simulator that is made in the block is closed at its end.
    """
    import torch

    from deadreckon.envs.instances import reusing_simulators
    from deadreckon.runtime.determinism import keeping_kernels
    from deadreckon.runtime.seeds import preserve_rng

    threads = torch.get_num_threads()
    try:
        with preserve_rng(), keeping_kernels(), torch.enable_grad(), reusing_simulators():
            yield
    finally:
        torch.set_num_threads(threads)

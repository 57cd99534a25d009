"""Scoring a policy by its mean return, beside random play and beside its own sampled actions."""

import contextlib
import dataclasses
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from deadreckon.arrays import host
from deadreckon.config.recipe import lazy
from deadreckon.config.training import RLConfig
from deadreckon.envs.actions import DISCRETE
from deadreckon.envs.atari_scores import SCALES, human_normalised
from deadreckon.envs.episodes import Split
from deadreckon.envs.making import EnvMaker
from deadreckon.envs.seats import RETURN
from deadreckon.envs.spaces import actor_space, describe, simple_spaces, spaces_of
from deadreckon.envs.step import TimeStep
from deadreckon.errors import InputError
from deadreckon.games.exploitability import exploitability
from deadreckon.games.tables import Spiel
from deadreckon.nn.distributions import Categorical, Mixed, is_mixed
from deadreckon.policy.base import Policy
from deadreckon.policy.saved import SavedPolicy
from deadreckon.policy.teams import Teams
from deadreckon.runtime import nested
from deadreckon.runtime.draws import Rng, of_rows
from deadreckon.runtime.nested import Nested
from deadreckon.runtime.seeds import generator
from deadreckon.stats import mean_interval
from deadreckon.train.environment import evaluation_maker, inspect_env
from deadreckon.train.episodes import record_video, run_episodes
from deadreckon.train.trainer import Outcome, revalidation_seed
from deadreckon.types import Record, Spec


def evaluate(policy: Any, config: RLConfig, split: Split, sample: bool = False) -> Outcome:
    """On validation or test starts, with the environment, episodes and seed that `config` has."""
    options: dict[str, Any] = {"seed": config.seed, "limit": config.episode_limit}
    options |= {"workers": config.workers, "sample": sample}
    env, wanted = evaluation_maker(config), getattr(config, _EPISODES[split])
    spec, copies = getattr(policy, "spec", {}), config.eval_envs or config.envs
    agents = [agent for team in spec.get("teams", ()) for agent in team["agents"]]
    measure = "return" if not agents else "return of the agents"
    if spec.get("interests") == "opposed":  # Among themselves, they always average the same.
        env.opponent, measure = "random", "return against random play"
    logged = [*config.log_info, *(RETURN + agent for agent in agents)]
    found = run_episodes(
        policy, env, wanted, split=split, copies=copies, log_info=logged, **options
    )
    score, count, cut = float(found.returns.mean()), len(found.returns), int(found.cut.sum())
    metrics: Record = {
        "episodes": count,
        "mean_length": float(found.lengths.mean()),
        "episodes_cut": cut,
    }
    if found.reports_success:
        metrics["success_rate"] = float(found.successes.mean())
    if env.source in SCALES:
        metrics["human_normalised_score"] = human_normalised(str(env.source), score)
    for name in config.log_info:
        if not np.isnan(sums := found.info[name]).all():
            metrics[f"info/{name}"] = float(np.nansum(sums) / count)
    if agents and not env.opponent:
        metrics["returns"] = {agent: float(found.info[RETURN + agent].mean()) for agent in agents}
    if "samples" in spec and isinstance(policy, Teams) and split == "test":
        metrics |= _exploitability(policy, env)
    outcome = Outcome(
        score=score,
        interval=mean_interval(found.returns) if count > 1 else None,
        measure=f"mean {measure} over {count} episode{'s' * (count > 1)}"
        + " with sampled actions" * sample,
        metrics=metrics,
        media={"episode": partial(record_video, policy, env, **options)} if config.video else {},
    )
    if not cut or config.episode_limit:
        return outcome
    return outcome.warning(
        f"{cut} of {count} episodes did not end, and were cut after {found.lengths.max():,} steps. "
        "episode_limit sets another limit."
    )


_EPISODES = {"validation": "eval_episodes", "test": "test_episodes"}


@torch.no_grad()
def _exploitability(policy: Teams, env: EnvMaker) -> Record:
    def probabilities(seen: np.ndarray, legal: np.ndarray) -> np.ndarray:
        timestep = TimeStep(seen, np.ones(len(seen), bool), legal).to(policy.device)
        output = member.choose(timestep, None, generator(0, "unused"), False)[0].output
        return host(output.softmax(1))

    with contextlib.closing(env.make()) as seats:
        table, (member, *_) = seats.table, policy.members  # type: ignore[attr-defined]
    if not (isinstance(table, Spiel) and member.is_reactive and hasattr(member, "distribution")):
        return {}
    found = exploitability(table.source, probabilities)
    return {} if found is None else {"exploitability": found}


def always_scores(policy: Any, config: RLConfig, score: float) -> bool:
    """Whether it earns just that in `test_episodes` more validation episodes, which start apart.

    Then the score is the environment's ceiling, and not only what this policy happens to repeat.
    """
    options: dict[str, Any] = {"limit": config.episode_limit, "workers": config.workers}
    options |= {"seed": revalidation_seed(config.seed), "copies": config.eval_envs or config.envs}
    env = evaluation_maker(config)
    found = run_episodes(policy, env, config.test_episodes, split="validation", **options)
    return len({*found.starts}) > 1 and bool((found.returns == score).all())


def beside_baselines(outcome: Outcome, policy: Policy, config: RLConfig) -> Outcome:
    """Add the scores of random play and of sampled actions, on the first test starts.

    It warns if sampling is clearly better, or else if random play is as good.
    """
    if not (episodes := min(config.test_episodes, config.random_episodes)):
        return outcome
    brief = dataclasses.replace(config, test_episodes=episodes)
    random = evaluate(RandomPolicy(policy.action_space, policy.spec), brief, "test")
    outcome = outcome.with_metrics(random_score=random.score)
    if policy.can_sample and hasattr(policy, "distribution"):
        sampled = evaluate(policy, brief, "test", sample=True)
        outcome = outcome.with_metrics(sampled_score=sampled.score)
        if sampled.is_clearly_above(outcome):
            return outcome.warning(
                f"The policy does better when it samples its actions: {sampled.score:.4g} against "
                f"{outcome.score:.4g}, where random play scores {random.score:.4g}. Load or "
                "evaluate it with sample=True, or --sample."
            )
    is_mixed_game = policy.spec.get("interests") == "mixed"  # Some gain what others lose.
    if is_mixed_game or outcome.score > (random.interval or [random.score])[-1]:
        return outcome
    return outcome.warning(
        f"The policy is no better than random play, within the noise: {outcome.score:.4g} against "
        f"{random.score:.4g}. Train for more steps, or check the rewards."
    )


class RandomPolicy:
    """Draws uniformly among the legal actions."""

    device = torch.device("cpu")

    def __init__(self, space: gym.Space, spec: Spec | None = None) -> None:
        self._space, self.spec = space, spec or {}
        kind = Categorical if isinstance(space, DISCRETE) else is_mixed(space) and Mixed
        self._distribution = kind and kind(space)

    def act(self, timestep: TimeStep, carry: Nested, rng: Rng) -> tuple[Nested, None]:
        count, space = len(timestep.first), self._space
        if known := self._distribution:
            return known.to_env(known.uniform(count, timestep.legal, rng, self.device)), None
        if isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
            size, bounded = (count, *space.shape), space.bounded_below & space.bounded_above
            low, high = (
                np.where(bounded, bound, 0).astype(float) for bound in (space.low, space.high)
            )
            drawn = np.where(bounded, low + rng.random(size) * (high - low), rng.normal(size=size))
            return drawn.clip(space.low, space.high).astype(space.dtype), None
        actions = []
        for row in range(count):
            space.seed(int(of_rows(rng, [row]).integers(2**31)))
            actions.append(space.sample())
        return nested.stack(actions), None


def evaluate_saved(
    saved: SavedPolicy, *, episodes: int | None, seed: int | None, video: bool
) -> Outcome:
    """With the run's own episodes and seed, this repeats its final score."""
    if not saved.config.env:
        return lazy("deadreckon.train.from_logs:estimate_saved")(saved)
    config = for_testing(saved.config, episodes, seed, video)
    check_same_spaces(saved.spec, config)
    return evaluate(saved.module, config, "test", saved.sample)


def for_testing(config: Any, episodes: int | None, seed: int | None, video: bool) -> Any:
    return dataclasses.replace(
        config,
        test_episodes=episodes or config.test_episodes,
        seed=config.seed if seed is None else seed,
        video=video,
    )


def check_same_spaces(spec: Spec, config: RLConfig) -> None:
    """Refuse an environment for evaluation that the policy's networks do not fit."""
    (observations, actions), env = spaces_of(spec), evaluation_maker(config)
    found = inspect_env(env, config)
    ours, theirs = (actor_space(each, spec) for each in (observations, found.observation_space))
    if is_guessed := "from_data" in spec:
        fits = _within(actions, found.action_space) and _covers(ours, theirs)
    else:
        is_same = _layout(found.action_space, bounds=True) == _layout(actions, bounds=True)
        fits = is_same and _layout(ours) == _layout(theirs)
    if not fits:
        advice = " Its spaces are those that its data showed. Check the units, or train with --env."
        raise InputError(
            f"The policy observes {observations} and acts in {actions}, but {env.source} has "
            f"{found.observation_space} and {found.action_space}.{advice * is_guessed}"
        )


def _within(taken: gym.Space, space: gym.Space) -> bool:
    """Whether an environment's actions include those of a data set, but for some overshoot."""
    if isinstance(taken, gym.spaces.Box):
        if not (isinstance(space, gym.spaces.Box) and taken.shape == space.shape):
            return False
        width = space.high.astype(float) - space.low
        return bool(((taken.low >= space.low - width) & (taken.high <= space.high + width)).all())
    least, count = getattr(taken, "start", 0), getattr(taken, "n", getattr(taken, "nvec", 0))
    return not isinstance(space, gym.spaces.Box) and least + count - 1 in space


def _covers(seen: gym.Space, space: gym.Space) -> bool:
    """Whether a network for a data set's observations can take all of an environment's."""
    ours, theirs = ({str(path): part for path, part in simple_spaces(s)} for s in (seen, space))

    def takes(own: Any, other: Any) -> bool:
        if isinstance(own, gym.spaces.Discrete):
            return isinstance(other, gym.spaces.Discrete) and _within(other, own)
        return own.shape == other.shape

    return ours.keys() == theirs.keys() and all(takes(ours[path], theirs[path]) for path in ours)


def _layout(space: gym.Space, bounds: bool = False) -> object:
    """What a network depends on. The types of integers may differ, and a Box's bounds."""
    if isinstance(space, gym.spaces.Dict):
        return {str(key): _layout(inner, bounds) for key, inner in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return [_layout(inner, bounds) for inner in space]
    if isinstance(space, gym.spaces.Box):
        return space if bounds else (space.shape, space.dtype == np.uint8)
    return describe(space, types=False)

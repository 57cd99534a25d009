"""A policy's score in an environment, or its error on demonstrations, beside baselines."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from deadreckon import stats
from deadreckon.data.demos import Episode
from deadreckon.envs.episodes import Split
from deadreckon.imitation.examples import Examples
from deadreckon.imitation.flags import selected
from deadreckon.imitation.policy import ChunkPolicy
from deadreckon.runtime import nested
from deadreckon.runtime.seeds import generator
from deadreckon.train.episodes import Played
from deadreckon.train.trainer import Outcome
from deadreckon.types import Record
from deadreckon.viz.canvas import COLOURS
from deadreckon.wording import BASELINES, baseline_errors

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WINDOWS = {"validation": 256, "test": 2_048}
"""About how many are scored, in all the episodes together."""

BATCH = 64
_DRAWN_STEPS, _DRAWN_JOINTS = 600, 48


@dataclass(frozen=True)
class Scores:
    """One for each episode."""

    values: Sequence[float]
    name: str  # Such as "success rate".
    of: str = ""  # Which episodes they are, such as "unseen ".
    metrics: Record = field(default_factory=dict)
    squares: Sequence[np.ndarray] = ()  # [T, A]: the errors of actions, for each episode.

    @property
    def interval(self) -> tuple[float, float] | None:
        values = self.values
        if self.name == "success rate":
            return stats.success_interval(round(sum(values)), len(values))
        if len(values) < 2:
            return None
        low, high = stats.mean_interval(values)
        return max(0.0, low) if self.name.endswith("error") else low, high

    def outcome(self, **media: Callable[[], object]) -> Outcome:
        count, score = len(self.values), fmean(self.values)
        measure = f"{self.name} over {count} {self.of}episode{'s' * (count > 1)}"
        outcome = Outcome(score, self.interval, measure, self.metrics, media)
        if self.of == "training ":
            warning = "No episode was held out, so the error on new ones is higher."
            outcome = outcome.warning(warning)
        errors = baseline_errors(self.metrics)
        better = [f"{name} ({error:.4g})" for name, error in errors.items() if error < score]
        if not better or self.name != "action error":
            return outcome
        return outcome.warning(
            f"The policy's error ({score:.4g}) is above that of {' and of '.join(better)}, a "
            "baseline that learns nothing. Record more episodes, or check the inputs."
        )


def of_rollouts(played: Played) -> Scores:
    """By what the metadata "score" names, or else by success, or else by the return."""
    metrics = {"mean_return": played.returns.mean(), "mean_length": played.lengths.mean()}
    metrics |= {"success_rate": played.successes.mean()} if played.reports_success else {}
    if played.successes.any():
        metrics["steps_to_success"] = played.lengths[played.successes].mean()
    values, name = played.returns, "mean return"
    if played.scored_by == "best_reward":
        values, name = played.best_rewards, "mean best reward"
    elif played.reports_success:
        values, name = played.successes, "success rate"
    metrics = {key: float(value) for key, value in metrics.items()}
    return Scores(values.astype(float).tolist(), name, metrics=metrics)


def scored_steps(episode: Episode, chunk: int, most: int) -> np.ndarray:
    """Evenly spaced steps whose chunks end within the episode, or its first if there is none."""
    whole = max(1, len(episode) - chunk + 1)
    return np.arange(0, whole, -(-whole // max(1, most)))


def action_errors(
    policy: ChunkPolicy, episodes: Sequence[Episode], split: Split, seed: int, of: str = "unseen "
) -> Scores:
    """The mean squared error of whole chunks, in the actions' own units.

    For discrete actions, it is the share that are wrong. Only the steps that `select` picks count.
    """
    chunk, rng = policy.chunks.shape[0], generator(seed, "errors")
    errors: dict[str, list[np.ndarray]] = defaultdict(list)  # [T, A] for each episode.
    for episode in episodes:
        steps = scored_steps(episode, chunk, WINDOWS[split] // len(episodes))
        counts = np.append(selected(policy.config, episode), [False] * chunk)  # Padding does not.
        if not counts[: len(episode)].all():
            steps = np.flatnonzero(counts)[:: -(-counts.sum() // len(steps))]
        weights = counts[steps[:, None] + np.arange(chunk), None]
        taken, answers = _answers(policy, episode, steps, rng)
        for name, answer in answers.items():
            squares = (np.square(_gaps(policy, answer, taken)) * weights).sum(0)
            errors[name].append(squares / np.where(weights.any(0), weights.sum(0), np.nan))
    means = {name: np.nanmean(each, (1, 2)) for name, each in errors.items()}
    metrics: Record = {key: fmean(means[n]) for n, key in BASELINES.items() if n in means}
    if split == "test":
        joints, shown = _joints(policy), np.isfinite(errors["policy"]).any((0, 2))
        by_joint = {name: np.nanmean(each, 1).mean(0) for name, each in errors.items()}
        metrics["error_by_joint"] = {
            joint: {name: float(each[number]) for name, each in by_joint.items()}
            for number, joint in enumerate(joints)
        }
        metrics["error_by_step"] = {
            name: np.nanmean(np.array(each)[:, shown], (0, 2)).tolist()
            for name, each in errors.items()
        }
    return Scores(means["policy"].tolist(), "action error", of, metrics, errors["policy"])


def draw_actions(policy: ChunkPolicy, episode: Episode, seed: int) -> "Figure":
    """For each joint, the recorded actions, and the chunks that the policy would have followed."""
    from matplotlib.figure import Figure

    every, length = policy.execution.execute, min(len(episode), _DRAWN_STEPS)
    starts = np.arange(0, length, every)
    taken, answers = _answers(policy, episode, starts, generator(seed, "drawing"))
    joints = _joints(policy)[:_DRAWN_JOINTS]
    columns = 1 + len(joints) // 8
    rows = -(-len(joints) // columns)
    figure = Figure(figsize=(6 * columns**0.7, 0.8 + 1.3 * rows), layout="constrained")
    figure.suptitle(f"Episode {episode.name}", parse_math=False)
    for number, joint in enumerate(joints):
        axes = figure.add_subplot(rows, columns, number + 1)
        lines = {"Recorded": taken, "Predicted": answers["policy"]}
        for (label, chunks), colour in zip(lines.items(), COLOURS, strict=False):
            axes.plot(chunks[:, :every, number].ravel()[:length], label=label, color=colour, lw=1)
        axes.set_title(joint, loc="left", size=9, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Step", size=10)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower right", ncols=2)
    return figure


def _answers(
    policy: ChunkPolicy, episode: Episode, steps: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The recorded chunks [N, T, A] at these steps, and those of the policy and the baselines."""
    chunks, parts = policy.chunks, []
    for batch, texts in Examples(policy, [episode]).batches(steps, BATCH):
        state = policy.state_of(nested.to_device(batch.observation, policy.device))[:, -1]
        guesses = {"mean_chunk": policy.decode(0 * chunks.centre, state)}
        if not chunks.is_discrete:
            guesses["holding_still"] = chunks.as_recorded(chunks.holding_still(state))
        answers = {"policy": policy.predict(batch.observation, texts, rng)}
        answers = nested.apply(chunks.as_actions, answers | nested.to_numpy(guesses))
        taken = batch.actions
        if "action" in policy.angles:
            taken = nested.to_numpy(chunks.as_recorded(nested.to_device(taken, policy.device)))
        parts.append((taken, answers))
    shape = len(steps), chunks.shape[0], -1
    return nested.apply(lambda each: each.reshape(shape).astype(float), nested.concatenate(parts))


def _gaps(policy: ChunkPolicy, answer: np.ndarray, taken: np.ndarray) -> np.ndarray:
    if policy.chunks.is_discrete:
        return (answer != taken).astype(float)
    return nested.to_numpy(policy.chunks.shortest(nested.to_device(answer - taken, policy.device)))


def _joints(policy: ChunkPolicy) -> list[str]:
    count = 1 if policy.chunks.is_discrete else policy.chunks.shape[1]
    names = policy.spec["names"].get("action", ())
    return [*names] if len({*names}) == count else [f"action[{n}]" for n in range(count)]

"""Everything that a report says, before it is a page, a table or a figure."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from deadreckon.envs.atari_scores import SCALES
from deadreckon.errors import InputError, unknown
from deadreckon.report import scores
from deadreckon.report.grouping import FOLDER, Group, differing, group_runs
from deadreckon.report.runs import Skipped, StoredRun, read_runs
from deadreckon.report.scores import FEWEST_SEEDS, MOST_COMPARED, Ranking
from deadreckon.report.validation import VALIDATION, Merit, merits_of
from deadreckon.wording import counted, label, some

_RELIABLE_SEEDS = 10


@dataclass(frozen=True)
class Section:
    """The runs on one environment."""

    environment: str  # Empty where the runs name none.
    groups: list[Group]
    scores: dict[StoredRun, float]  # Of the runs that have one. It may be NaN.
    measure: str
    lower_is_better: bool
    metric: str | None  # The learning curve to show first.
    ranking: Ranking  # A standing for each group.
    notes: list[str]

    @property
    def runs(self) -> list[StoredRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def title(self) -> str:
        """Such as "dqn on CartPole-v1"."""
        agent, *others = {run.agent for run in self.runs}
        return " on ".join(filter(None, [None if others else agent, self.environment])) or "Runs"

    @property
    def other_results(self) -> list[dict[str, float]]:
        """For each group."""
        return [scores.other_results(group.runs) for group in self.groups]

    @property
    def pruned(self) -> list[str]:
        """The labels of the settings that a sweep gave up on."""
        return [group.label for group in self.groups if all(run.pruned for run in group.runs)]

    @property
    def differing(self) -> list[str]:
        return differing([group.settings for group in self.groups])


@dataclass(frozen=True)
class Overall:
    """The settings that were scored on every environment."""

    ranking: Ranking
    notes: list[str]


@dataclass(frozen=True)
class Study:
    sections: list[Section]
    overall: Overall | None
    skipped: list[Skipped]


def build_study(
    folders: Sequence[Path],
    *,
    metric: str | None = None,
    ignore: Collection[str] = (),
    free: Mapping[str | None, Collection[str]] | None = None,
    scales: Mapping[str, tuple[float, float]] | None = None,
) -> Study:
    """Read, group and compare the runs under `folders`. `group_runs` explains two arguments."""
    runs, skipped = read_runs(folders)
    if not runs:
        reasons = "".join(f"\n  {label(one.name)}: {label(one.reason, 500)}" for one in skipped)
        raise InputError(f"Found no run to report on.{reasons}")
    names = {name for run in runs for name in [*run.series, *(run.summary or ())]}
    if metric is not None and metric not in names:
        raise unknown("metric", metric, sorted(map(label, names)))
    by_environment: dict[str, list[Group]] = {}
    for group in group_runs(runs, ignore, free or {}):
        by_environment.setdefault(group.environment, []).append(group)
    sections = [_section(name, groups, metric) for name, groups in by_environment.items()]
    for section in sections if ignore else ():
        section.notes.append(f"Runs are pooled whatever their {some(ignore)}, as asked.")
    if (
        scales is None
        and metric in (None, "score")
        and all(s.environment in SCALES for s in sections)
    ):
        overall = _overall(sections, SCALES)
        if overall:
            overall.notes.insert(0, "Scores are human-normalised: random play is 0, and a human 1.")
    else:
        overall = _overall(sections, scales)
    if scales is not None and not overall:
        raise InputError("Nothing to normalise: no setting has scores on several environments.")
    return Study(sections, overall, skipped)


def _section(environment: str, groups: list[Group], metric: str | None) -> Section:
    runs = [run for group in groups for run in group.runs]
    guess = scores.scoring_metric([run for run in runs if not run.summary])
    finals = {run: final for run in runs if (final := scores.final_score(run, metric, guess))}
    values = {run: value for run, (value, _) in finals.items()}
    measures = list(dict.fromkeys(measure for _, measure in finals.values()))
    is_error = any(scores.is_error(run, measure) for run, (_, measure) in finals.items())
    # Leaving out a run that diverged would flatter its setting.
    finite = [value for value in values.values() if math.isfinite(value)]
    worst = (max if is_error else min)(finite, default=math.nan)
    usable = {run: x if math.isfinite(x) else worst for run, x in values.items() if finite}
    merits, notes = merits_of(groups)
    ranking = scores.rank(
        [(g.label, {environment: [usable[r] for r in g.runs if r in usable]}) for g in groups],
        merits,
        lower_is_better=[environment] * is_error,
    )
    notes += [*_notes_on_seeds(ranking), *_notes_on_runs(runs, values), *_notes_on_groups(groups)]
    if not metric and guess and VALIDATION.search(guess) and any(merits) and len(groups) > 1:
        notes.append("No test metric was logged, so the best setting's score is partly luck.")
    if len(measures) > 1:
        notes.insert(
            0, f"These scores are not one measure, so compare with care: {some(measures)}."
        )
    is_logged = any(metric in run.series for run in runs)
    first = metric if is_logged else scores.main_curve(runs)
    return Section(
        environment, groups, values, " or ".join(measures), is_error, first, ranking, notes
    )


def _notes_on_seeds(ranking: Ranking) -> Iterator[str]:
    scored = [standing for standing in ranking.standings if standing.scores]
    if few := [one.label for one in scored if len(one.scores) < FEWEST_SEEDS]:
        yield f"Too few seeds for an interval, which takes {FEWEST_SEEDS}: {some(few)}."
    if any(FEWEST_SEEDS <= len(one.scores) < _RELIABLE_SEEDS for one in scored):
        yield f"With under {_RELIABLE_SEEDS} seeds, bootstrap intervals tend to be too narrow."
    if len(scored) > MOST_COMPARED:
        yield f"Only the first {MOST_COMPARED} settings are compared in pairs."


def _notes_on_runs(runs: list[StoredRun], values: Mapping[StoredRun, float]) -> Iterator[str]:
    kinds = {
        "Unfinished, so in the curves but not in the scores": lambda r: r.status == "unfinished",
        "Pruned by a sweep, so in the curves but not in the scores": lambda r: r.pruned,
        "Without a score": lambda r: not r.is_partial and r not in values,
        "Counted as the worst run here, for a score that is not finite": lambda r: math.isnan(
            values.get(r, 0)
        ),
        "Logged values that are not finite": lambda r: any(
            series.first_not_finite is not None for series in r.series.values()
        ),
        "Damaged lines of metrics.jsonl were passed over": lambda r: r.damaged_lines,
        "Resumed under other conditions, so not exactly repeatable": lambda r: r.inexact,
    }
    for saying, applies in kinds.items():
        if names := [run.name for run in runs if applies(run)]:
            yield f"{saying}: {some(names)}."


def _notes_on_groups(groups: list[Group]) -> Iterator[str]:
    def varies(group: Group, attribute: str) -> bool:
        return len({getattr(r, attribute) for r in group.runs if not r.is_partial}) > 1

    def is_own(group: Group) -> bool:
        return group.runs[0].agent is None

    if uneven := [group.label for group in groups if is_own(group) and varies(group, "step")]:
        yield f"Seeds are scored at different steps, so some may be unfinished: {some(uneven)}."
    elif len(set((ends := {g.label: g.runs[0].step for g in groups if is_own(g)}).values())) > 1:
        reached = some([f"{name} at {step:,}" for name, step in ends.items()])
        yield f"Settings are scored at different steps, so some may be unfinished: {reached}."
    if mixed := [group.label for group in groups if varies(group, "commit")]:
        yield f"Seeds were run from different code: {some(mixed)}."
    if any(FOLDER in group.settings for group in groups):
        yield "Runs that store no settings, or repeat a seed, are told apart by their folders."
    elif len(groups) >= FEWEST_SEEDS and all(len(g.runs) == 1 and is_own(g) for g in groups):
        for name in differing([group.settings for group in groups]):
            texts = {value for g in groups if isinstance(value := g.settings.get(name), str)}
            if len(texts) == len(groups):
                yield f"Every run has its own {name}. To pool the seeds, add: --ignore {name}"


def _overall(
    sections: list[Section], scales: Mapping[str, tuple[float, float]] | None
) -> Overall | None:
    named = [section for section in sections if section.environment]
    if len(named) < 2:
        return None
    found: dict[str, dict[str, list[float]]] = {}
    for section in named:
        if scales is not None and section.environment not in scales:
            raise InputError(f"The file of scales has no entry for {section.environment!r}.")
        low, high = scales[section.environment] if scales else (0, 1)
        for one in section.ranking.standings:
            if scaled := [(score - low) / (high - low) for score in one.scores]:
                found.setdefault(one.label, {})[section.environment] = scaled
    complete = {name: each for name, each in found.items() if len(each) == len(named)}
    if len(complete) < (1 if scales else 2):
        return None
    notes = []
    if not scales:
        notes.append(
            f"The {counted(len(named), 'environment')} have scales of their own, so their scores "
            "are not averaged. --normalise FILE puts them on one."
        )
    elif any(len(set(map(len, each.values()))) > 1 for each in complete.values()):
        notes.append("An environment with more seeds weighs more in the interquartile mean.")
    if partial := [name for name in found if name not in complete]:
        notes.append(f"Left out for lack of a score on every environment: {some(partial)}.")
    if len(complete) > MOST_COMPARED:
        notes.append(f"Only the first {MOST_COMPARED} settings are compared in pairs.")
    merits = _merits_overall(named, list(complete))
    if any(merits) and len(merits) > 1:
        notes.append("Settings are ranked by their mean place on validation in each environment.")
    errors = [section.environment for section in named if section.lower_is_better]
    errors = [name for name in errors if not scales or scales[name][0] < scales[name][1]]
    ranking = scores.rank(
        [*complete.items()], merits, one_scale=bool(scales), lower_is_better=errors
    )
    return Overall(ranking, notes)


def _merits_overall(sections: list[Section], labels: list[str]) -> list[Merit | None]:
    places: dict[str, list[int]] = {name: [] for name in labels}
    for section in sections:
        for one in section.ranking.standings:
            if one.merit and one.label in places:
                places[one.label].append(one.merit.place)
    totals = {name: sum(each) for name, each in places.items() if len(each) == len(sections)}
    order = sorted(totals.values())
    return [Merit(order.index(totals[n]) + 1, None) if n in totals else None for n in labels]

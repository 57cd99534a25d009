"""Proving that a script resumes exactly, by running a stretch of it with and without a stop.

Each launch writes a trace (see `probe`). Two unbroken launches show what repeats at all, and the
resumed one is held to that.
"""

import dataclasses
import functools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from deadreckon.errors import InputError
from deadreckon.run.folder import SCRATCH_VARIABLE
from deadreckon.run.journal import read_metrics, to_line
from deadreckon.run.run import OBSERVER_VARIABLE
from deadreckon.types import Record
from deadreckon.verify import guard
from deadreckon.wording import some

PLAN_VARIABLE = "DEADRECKON_VERIFY"
STATEFUL, GENERATOR, LOADER, VALUE = "stateful", "generator", "loader", "value"  # Of variables.

_STREAMS = {name.lower(): f"{name}'s" for name in ("Python", "NumPy", "torch", "CUDA", "MPS")}
_listed = functools.partial(some, limit=4)
_Moment = tuple[int, str]  # How many passes of the loop have begun, and "begin" or "end".


@dataclasses.dataclass(frozen=True)
class Itinerary:
    """What one launch is to do, in passes of its loop."""

    trace: str
    done: int  # By earlier launches.
    pause: int  # Where every launch saves, and the broken one resumes.
    last: int


@dataclasses.dataclass(frozen=True)
class Verdict:
    exact: bool
    lines: list[str]


@dataclasses.dataclass
class _Launch:
    traces: list[dict[_Moment, Record]]  # For each rank.
    status: int
    output: str

    @property
    def passes(self) -> int:
        ends = ([count for count, event in trace if event == "end"] for trace in self.traces)
        return min((max(counts, default=0) for counts in ends), default=0)

    @property
    def final(self) -> Record:
        return self.traces[0][self.passes, "end"]

    def failure(self) -> str:
        tail = "\n".join(f"    {line}" for line in self.output.strip().splitlines()[-15:])
        return f"It exited with status {self.status}{', after this:' if tail else '.'}\n{tail}"


def verify(command: Sequence[str], passes: int, tell: Callable[[str], None]) -> Verdict:
    """Run `command` for `passes` of its loop in scratch folders, and `tell` of each launch."""
    with tempfile.TemporaryDirectory(prefix="deadreckon-verify-") as scratch:

        def launch(name: str, done: int = 0, last: int | None = None) -> _Launch:
            home = Path(tempfile.mkdtemp(dir=scratch)).resolve()
            stop = done or last
            runs = home.with_name(f"stopped-{stop}") if stop else home / "runs"
            tell(f"Running it {name}.")
            plan = Itinerary(str(home / "trace"), done, _pause(passes), last or passes)
            return _launch(command, plan, runs)

        def stop_and_resume(where: str, pause: int) -> Verdict:
            stopped = launch(f"up to {where}", last=pause)
            if lines := _unrepeatable(first, stopped, pause):
                return Verdict(False, lines)
            return _compare_resumed(
                first, second, stopped, launch("on from there, in a new process", pause)
            )

        first = launch("unbroken")
        _check_usable(first, passes)
        if first.passes < passes:  # The script is shorter, so the pause must come sooner.
            passes = first.passes
            first = launch(f"unbroken, for the {passes} steps that it has")
        second, pause = launch("unbroken again"), _pause(passes)
        if lines := _unrepeatable(first, second):
            return Verdict(False, lines)
        verdict = stop_and_resume("a stop", pause)
        ends = [count for (count, _), record in first.traces[0].items() if record.get("ends_loop")]
        if verdict.exact and ends and ends[0] not in (pause, passes):
            # The code between two loops goes wrong in ways of its own.
            at_the_end = stop_and_resume("the end of its first loop", ends[0])
            return verdict if at_the_end.exact else at_the_end
        return verdict


def _pause(passes: int) -> int:
    """A prime near the middle, so that the stop falls inside any period of the loop's own."""
    primes = (n for n in range(passes // 2, 1, -1) if all(n % k for k in range(2, int(n**0.5) + 1)))
    return next(primes, 1)


def _launch(command: Sequence[str], plan: Itinerary, runs: Path) -> _Launch:
    variables = {PLAN_VARIABLE: json.dumps(dataclasses.asdict(plan)), SCRATCH_VARIABLE: str(runs)}
    variables[OBSERVER_VARIABLE] = "deadreckon.verify.probe:Probe"
    log, site = Path(plan.trace).with_name("log"), Path(plan.trace).with_name("site")
    site.mkdir()
    shutil.copy(guard.__file__, site / "sitecustomize.py")
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    try:
        # A file, because a worker that outlives the script would hold a pipe open.
        with log.open("wb") as file:
            status = subprocess.call(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
    except OSError as error:
        raise InputError(f"Cannot run {command[0]}: {error.strerror}.") from error
    traces: list[dict[_Moment, Record]] = []
    while (path := Path(f"{plan.trace}-{len(traces)}")).exists():
        whole = path.read_text().split("\n")[:-1]
        traces.append({(r["count"], r["event"]): r for r in map(json.loads, whole)})
    return _Launch(traces, status, log.read_text(errors="replace"))


def _check_usable(launch: _Launch, passes: int) -> None:
    # The code after a finished loop may well fail, because the run is not where it looks.
    cut_short = launch.passes < passes and not (launch.passes and launch.final["ends_loop"])
    if launch.status and cut_short:
        raise InputError(f"The command failed after {launch.passes} steps. {launch.failure()}")
    if launch.passes < 2:
        raise InputError(
            f"The command ended after {launch.passes} steps of a deadreckon Run, and verify needs "
            "two. It follows run.steps(), or else each call of run.save(step)."
        )


def _unrepeatable(first: _Launch, second: _Launch, passes: int | None = None) -> list[str]:
    """What to say if two launches from the start differ."""
    opening = "Not repeatable: two unbroken runs differ"
    for rank, moment, a, b in _moments(first, second):
        if where := _differing_parts(a, b):
            cause = _why_unrepeatable(first.traces[rank], second.traces[rank], moment)
            return [f"{opening} {_when(a, rank, first)}, in {where}.", f"Likely cause: {cause}"]
    if second.passes < (passes or first.passes):
        return [
            f"Not repeatable: a second run ended after {second.passes} steps. {second.failure()}"
        ]
    unseeded = _unseeded(first.traces[0], second.traces[0])
    if passes is None and unseeded and (logged := _differing_logs(first, second)):
        name = min(logged, key=logged.__getitem__)
        where = f"at step {logged[name]}, in the logged {name}"
        return [f"{opening} {where}.", f"Likely cause: {unseeded}"]
    return []


def _compare_resumed(
    first: _Launch, second: _Launch, stopped: _Launch, resumed: _Launch
) -> Verdict:
    stop = stopped.final
    opening = f"Not exact: resumed after step {stop['step']}, the run"
    if resumed.passes and resumed.final["folder"] != stop["folder"]:
        cause = "each launch opens another folder, as with fresh=True or a time in its name."
        return Verdict(False, [f"{opening} starts over.", f"Likely cause: {cause}"])
    varying = _differing_logs(first, second)
    found = _first_difference(first, second, resumed, varying)
    if found is None and resumed.passes < first.passes:
        return Verdict(False, [f"{opening} ends too soon. {resumed.failure()}"])
    if found is not None:
        rank, moment, where = found
        cause = _why_inexact(first, second, resumed, rank, moment)
        return Verdict(False, [f"{opening} first differs {where}.", f"Likely cause: {cause}"])
    if inexact := resumed.final["inexact"]:
        return Verdict(False, [f"{opening} says that it is inexact: {'; '.join(inexact)}."])
    trace, final = first.traces[0], first.final
    lines = [
        f"Exact: stopped after step {stop['step']} and resumed in a new process, the run matches "
        f"an unbroken one up to step {final['step']}."
    ]
    # An optimizer with an empty state, such as plain SGD, has nothing that more steps would test.
    stateful = [name for name, leaves in final["parts"].items() if not _is_stateless(name, leaves)]
    if idle := [n for n in stateful if not _differing(r["parts"][n] for r in trace.values())]:
        lines.append(f"Untested, since they never changed: {_listed(idle)}. Try more --steps.")
    if varying:
        lines.append(f"Not compared, since they vary as timings do: the logged {_listed(varying)}.")
    if lost := _lost_variables(first, second, resumed, 0, (first.passes, "end"), VALUE):
        lines.append(f"Not restored, though no part depends on them so far: {_listed(lost)}.")
    return Verdict(True, lines)


def _is_stateless(name: str, leaves: Mapping[str, str]) -> bool:
    return f"{name}.state" in leaves and f"{name}.param_groups[0].lr" in leaves


def _first_difference(
    first: _Launch, second: _Launch, resumed: _Launch, varying: Iterable[str]
) -> tuple[int, _Moment, str] | None:
    """Its rank, its moment, and a phrase that says when and in what."""
    logged = _differing_logs(first, resumed) if resumed.passes >= first.passes else {}
    logged = {name: step for name, step in logged.items() if name not in varying}
    name = min(logged, key=logged.__getitem__, default=None)
    for rank, moment, a, b in _moments(first, resumed):
        if name and logged[name] < a["step"]:
            break
        again = second.traces[rank][moment]["streams"]
        streams = [n for n, s in a["streams"].items() if again.get(n) == s != b["streams"].get(n)]
        where = _differing_parts(a, b)
        if a["step"] != b["step"]:
            where = f"its step, which is {b['step']}"
        elif streams and not where:
            where = f"{_STREAMS[streams[0]]} global random stream"
        if where:
            return rank, moment, f"{_when(a, rank, first)}, in {where}"
    end = first.passes, "end"
    if name:
        return 0, end, f"at step {logged[name]}, in the logged {name}"
    for rank in range(len(first.traces)):
        if lost := _lost_variables(first, second, resumed, rank, end, STATEFUL, GENERATOR):
            return rank, end, f"in {_listed(lost)}, as seen {_when(first.final, rank, first)}"
    return None


def _why_unrepeatable(a: Mapping[_Moment, Record], b: Mapping[_Moment, Record], at: _Moment) -> str:
    ours, theirs = (next(iter(trace.values())).get("variables", {}) for trace in (a, b))
    generators = [n for n, v in ours.items() if v[0] == GENERATOR and v != theirs.get(n)]
    if generators:
        return f"the random generator {_listed(generators)} has no seed."
    if at[1] == "begin":
        return (
            "it is built from unseeded random numbers. Pass seed= to Run, and build it after that."
        )
    if unseeded := _unseeded(a, b):
        return unseeded
    if "cuda" in a[at]["streams"]:
        return (
            "some GPU kernels add in no fixed order. Pass deterministic=True to Run, to see which."
        )
    return (
        "the step reads something that no seed fixes: the clock, the order of a set of strings or "
        "of a folder's files, a generator made without a seed, or threads that race."
    )


def _unseeded(a: Mapping[_Moment, Record], b: Mapping[_Moment, Record]) -> str | None:
    """A sentence on the first global stream that is drawn from, and starts out different."""
    start = next(iter(a))
    for name, owner in _STREAMS.items():
        drawn = _differing(record["streams"].get(name) for record in a.values())
        if drawn and a[start]["streams"].get(name) != b[start]["streams"].get(name):
            return f"it draws from {owner} global random stream, unseeded. Pass seed= to Run."
    return None


def _why_inexact(first: _Launch, second: _Launch, resumed: _Launch, rank: int, at: _Moment) -> str:
    start, record = next(iter(resumed.traces[rank].items()))
    if inexact := resumed.traces[rank][max(resumed.traces[rank])].get("inexact"):
        return f"{'; '.join(inexact)}."
    if at[1] == "begin" and _differing_parts(first.traces[rank][at], record):
        return "its load_state_dict does not put back all that its state_dict gives."

    def lost(*kinds: str) -> list[str]:
        return _lost_variables(first, second, resumed, rank, start, *kinds)

    if names := lost(STATEFUL, GENERATOR):
        return f"{_listed(names)} changes in the loop, and is not named in run.restore()."
    variables = record.get("variables", {})
    causes = [
        f"the DataLoader {name} starts its epoch again. Take its batches from dr.Cycle({name}), "
        "and name that in run.restore()"
        for name, (kind, _) in variables.items()
        if kind == LOADER and not any(f"{n}.taken" in part for n, part in record["parts"].items())
    ][:1]
    if names := lost(VALUE):
        causes.append(
            f"{_listed(names)} changes in the loop, and no checkpoint holds it. Keep it in a dict "
            "that is named in run.restore(), or add it to its owner's state_dict"
        )
    unknown = (
        "something that the step depends on is not named in run.restore(): an iterator, a cache, "
        "a variable in another function or module, or a count from the launch's first step"
    )
    return f"{'. Or else '.join(causes) or unknown}."


def _lost_variables(
    first: _Launch, second: _Launch, resumed: _Launch, rank: int, at: _Moment, *kinds: str
) -> list[str]:
    """Those that change in the loop, and alike in unbroken runs, but differ in the resumed one."""
    if rank >= len(resumed.traces) or at not in resumed.traces[rank]:
        return []
    a, b, c = (x.traces[rank][at].get("variables", {}) for x in (first, second, resumed))
    initial = next(iter(first.traces[rank].values())).get("variables", {})
    return [
        name
        for name, value in a.items()
        if value[0] in kinds and initial.get(name) != value == b.get(name) != c.get(name, value)
    ]


def _moments(a: _Launch, b: _Launch) -> list[tuple[int, _Moment, Record, Record]]:
    """The records that both launches have, in order of time and then of rank."""
    pairs = enumerate(zip(a.traces, b.traces, strict=False))
    both = [(rank, at, x[at], y[at]) for rank, (x, y) in pairs for at in x.keys() & y.keys()]
    return sorted(both, key=lambda each: (each[1], each[0]))


def _differing_parts(a: Record, b: Record) -> str:
    """Such as "part 'model' (model.0.weight)", or an empty text."""
    firsts = {}
    for name, ours in a["parts"].items():
        theirs = b["parts"].get(name, {})
        if paths := [path for path in ours | theirs if ours.get(path) != theirs.get(path)]:
            firsts[name] = paths[0]
    return _listed([f"part {n!r}" + f" ({path})" * (path != n) for n, path in firsts.items()])


def _differing_logs(a: _Launch, b: _Launch) -> dict[str, int]:
    """For each logged name whose values differ, the first step at which they do."""
    ours, theirs = ({r["step"]: r for r in read_metrics(x.final["folder"])} for x in (a, b))
    found: dict[str, int] = {}
    for step in sorted(ours | theirs):
        x, y = ours.get(step, {}), theirs.get(step, {})
        for name in x | y:
            if name != "step" and to_line({name: x.get(name)}) != to_line({name: y.get(name)}):
                found.setdefault(name, step)
    return found


def _differing(values: Iterable[object]) -> bool:
    first, *rest = values
    return any(value != first for value in rest)


def _when(record: Record, rank: int, launch: _Launch) -> str:
    moment = f"{'before' if record['event'] == 'begin' else 'at'} step {record['step']}"
    return f"{moment} on rank {rank}" if len(launch.traces) > 1 else moment

import contextlib
import io
import itertools
import json
import shlex
import signal
import statistics
import sys
from pathlib import Path

import optuna
import pytest

from deadreckon.cli import main
from deadreckon.run.config import plain_config
from deadreckon.run.folder import checkpoint_steps, read_config, read_provenance
from deadreckon.run.journal import read_metrics
from deadreckon.sweep import local
from deadreckon.sweep.job import Ending
from deadreckon.sweep.study import OptunaStudy
from deadreckon.sweep.tether import turn

from support.processes import deadreckon

HILL = "support.hill_agent:HILL"
SEARCH = "sweep", HILL, "--jobs", 1
RANGE = "--grid", "x=0..1"


class InThisProcess:
    """Trains as a sweep's process does, without the seconds that starting one takes."""

    def __init__(self, job):
        self.job, said = job, io.StringIO()
        Path("settings.json").write_text(json.dumps(plain_config(job.config)))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said):
            status = main(
                ["train", job.agent, "--config", "settings.json", "--dir", str(job.folder)]
            )
        self._ending = Ending(job, "failed" if status else "finished", said.getvalue())

    def ending(self):
        return self._ending

    stop = kill = ending  # It has ended by the time that it is made.


@pytest.fixture
def search(cli, monkeypatch):
    monkeypatch.setattr(local, "Training", InThisProcess)
    monkeypatch.setattr(local, "POLL_SECONDS", 0)
    return lambda trials, *words, to="out": cli(*SEARCH, "--trials", trials, "--dir", to, *words)


def stored(folder):
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{folder}/trials.db")
    return [(t.params, t.state.name, t.value, t.intermediate_values) for t in study.trials]


def states(folder):
    return [state for _, state, _, _ in stored(folder)]


def best_line(ended):
    return next(line for line in ended.out.splitlines() if line.startswith("Best"))


@pytest.mark.slow
def test_a_killed_search_ends_like_an_unbroken_one_and_a_pruned_run_stops_early(search, cli):
    whole = search(7, *RANGE, to="whole")
    assert states("whole") == ["COMPLETE"] * 6 + ["PRUNED"]
    *_, killed, pruned = (Path(f"slow-{params['x']}") for params, *_ in stored("whole"))
    search(5, *RANGE)
    killed.touch()
    pruned.touch()

    command = *SEARCH, "--trials", 7, "--dir", "out", *RANGE
    sweep, run = deadreckon(*command), Path("out/trial-5/seed-0")
    assert sweep.wait_until((run / "best").exists), sweep.wait()
    assert "is locked" in cli(*command).err
    sweep.signal(signal.SIGKILL).wait()
    with turn(run):
        assert 20 <= checkpoint_steps(run)[-1] < 80
    killed.unlink()

    ended = deadreckon(*command).succeed()
    assert "5 ended, 2 to do" in ended.out
    assert stored("out") == stored("whole")
    assert best_line(ended) == best_line(whole)
    assert len(read_provenance(run)["launches"]) == 2
    assert read_metrics(run) == read_metrics("whole/trial-5/seed-0")

    run = Path("out/trial-6/seed-0")
    assert 20 <= checkpoint_steps(run)[-1] < 80
    shown = cli("show", run).out
    assert "Pruned by its sweep" in shown
    assert "To continue" not in shown
    for folder in ("out", "whole"):  # In one of them, the run had finished before it was judged.
        [section] = json.loads(cli("report", folder, "--json").out)["environments"]
        runs = [run for setting in section["settings"] for run in setting["runs"]]
        assert [run["score"] for run in runs if run["status"] != "finished"] == [None]
        assert {run["status"] for run in runs} == {"finished", "pruned"}

    pruned.unlink()
    assert cli("resume", run).status == 0
    assert "Finished" in cli("show", run).out


@pytest.mark.slow
@pytest.mark.parametrize("inverted", [False, True])
def test_the_best_trial_is_that_on_validation_and_pruning_spares_the_good(search, cli, inverted):
    ended = search(8, *RANGE, *["--inverted"] * inverted)
    misses = [abs(params["x"] - 0.3) for params, *_ in stored("out")]
    best = misses.index(min(misses))
    assert best_line(ended).startswith(f"Best on validation: trial-{best}, x=")
    assert f"Validation score {(1 - misses[best]) * (-1 if inverted else 1):.4g}." in ended.out
    assert "PRUNED" in states("out")
    for number, state in list(enumerate(states("out")))[5:]:
        finished = itertools.compress(misses, (s == "COMPLETE" for s in states("out")[:number]))
        assert (state == "PRUNED") == (misses[number] > statistics.median(finished))
    assert f"Best on validation: {best_line(ended).split()[-1]}." in cli("report", "out").out


@pytest.mark.slow
def test_a_search_that_breaks_off_at_each_write_draws_the_trials_of_an_unbroken_one(
    search, monkeypatch
):
    words = *RANGE, "width=1..40:log", "--steps", 2, "--eval-every", 1
    search(12, *words, to="whole")  # Past the ten trials that Optuna draws at random.
    search(10, *words)

    def then_interrupt(write):
        def interrupted(*arguments):
            write(*arguments)
            raise KeyboardInterrupt

        return interrupted

    for name in ("ask", "tell"):
        monkeypatch.setattr(OptunaStudy, name, then_interrupt(getattr(OptunaStudy, name)))
    assert [search(12, *words).status for _ in range(5)] == [75, 75, 75, 75, 0]
    assert stored("out") == stored("whole")


def test_listed_values_are_each_tried_once_over_all_seeds_and_the_last_command_works(search, cli):
    words = "--grid", "x=0.1,0.4", "note=it's $HOME", "--seeds", 0, 2, "--steps", 10, "--jobs", 2
    ended = search(9, *words)
    assert "allow only 2 different trials" in ended.out
    assert "No trial can be pruned" in ended.out
    scores = {params["x"]: value for params, _, value, _ in stored("out")}
    assert scores == pytest.approx({"0.1": 1.8, "0.4": 1.9})

    [command] = [line for line in ended.out.splitlines() if line.startswith("  deadreckon")]
    assert cli(*shlex.split(command)[1:]).status == 0
    configs = [read_config(path.parent) for path in Path("out-best").rglob("provenance.json")]
    assert sorted(config["seed"] for config in configs) == [1, 3, 4, 5, 6]
    assert {(c["x"], c["note"], c["steps"]) for c in configs} == {(0.4, "it's $HOME", 10)}


def test_trials_that_diverge_or_cannot_start_are_named_and_end_no_other(search):
    ended = search(4, "--grid", "x=0.3,0.9", "width=1,100", "--diverges-above", 0.5, "--steps", 2)
    assert ended.status == 0
    assert "2 finished, 2 failed" in ended.out
    assert "which is not finite" in ended.out
    assert "width times x must be at most 50" in ended.out


def test_a_run_without_validation_is_never_chosen_on_its_test_score(search):
    ended = search(1, *RANGE, "--no-validates", "--steps", 2)
    assert ended.status == 1
    assert "no finite validation score" in ended.out
    assert "Best" not in ended.out


@pytest.mark.parametrize(("kills", "state"), [(1, "COMPLETE"), (2, "FAIL")])
def test_a_run_that_is_killed_gets_one_more_try(search, monkeypatch, kills, state):
    left = iter(range(kills))

    def ending(self):
        killed = Ending(self.job, "failed", "Killed.", killed=True)
        return self._ending if next(left, None) is None else killed

    monkeypatch.setattr(InThisProcess, "ending", ending)
    search(1, *RANGE, "--steps", 2)
    assert states("out") == [state]


def test_another_search_is_refused_in_the_folder_of_one(search):
    search(1, *RANGE, "--steps", 2)
    for words, cause in {
        "--grid x=0..0.5 --steps 2": 'x was "0.0..1.0" and is now "0.0..0.5"',
        "--grid x=0..1 --steps 4": "steps was 2 and is now 4",
        "--grid x=0..1 --steps 2 --seeds 1": "seeds was [0] and is now [1]",
    }.items():
        assert cause in search(2, *words.split()).err
    assert search(2, "--grid", "x=0.0..1e0", "--steps", 2, "--keep", 1).status == 0
    assert len(stored("out")) == 2
    Path("out/trials.db").write_text("something else")
    assert "trials.db is damaged" in search(2, *RANGE, "--steps", 2).err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs something to search"),
        ("--grid lr=1e-2..1e-4", "must rise"),
        ("--grid lr=0..1:log", "starts above 0"),
        ("--grid lr=0.1..1:ln", "Only :log"),
        ("--grid discount=0.9..1.5", "discount must be between 0 and 1, not 1.5"),
        ("--grid lr=0.1..1 search.simulations=0..8", "search.simulations must be at least"),
        ("--grid search.simulations=1.5..8", "must be a whole number"),
        ("--grid simulations=2..8", "Did you mean 'search.simulations'"),
        ("--grid replay_size=4..1000", "replay_size must be at least"),
        ("--grid lr=0.1..1 --lr 0.5", "sets it too"),
        ("--grid lr=0.1..1 --eval-every 0", "eval_every cannot be 0"),
        ("--grid env=CartPole-v1,Acrobot-v1", "different environments"),
        ("--grid lr=0.1..1 --cluster local", "runs on one machine"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, words, cause):
    ended = cli("sweep", "muzero", "--trials", 3, "--dir", "out", *words.split())
    assert ended.status == 2
    assert cause in ended.err
    assert not Path("out").exists()


def test_a_range_needs_trials_and_trials_need_their_extra(cli, monkeypatch):
    assert "Add --trials N" in cli(*SEARCH, "--dir", "out", *RANGE).err
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "'.[tune]'" in cli(*SEARCH, "--dir", "out", "--trials", 2, *RANGE).err

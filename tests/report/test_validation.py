import csv
import json
from pathlib import Path

import pytest

from support.written_runs import agent_run, own_run


def run(folder, test, validation, seed=0, summary=None, **settings):
    """As an earlier release stored it, unless `summary` adds what today's does."""
    folder = agent_run(folder, test, seed=seed, **settings)
    row = {"step": 40, "loss": 1} | ({} if validation is None else {"eval/score": validation})
    (folder / "metrics.jsonl").write_text(json.dumps(row) + "\n")
    if summary:
        (folder / "summary.json").write_text(json.dumps({"steps": 40, "score": test} | summary))
    return folder


def ranks(part):
    return {one["setting"]: one["rank"] for one in part["settings"]}


@pytest.fixture
def report(cli):
    return lambda *words: json.loads(cli("report", "runs", "--json", *words).out)


def test_settings_are_ordered_and_picked_for_comparison_on_validation(report, cli):
    for lr in range(14):
        run(f"runs/{lr}", 100 - lr, lr, lr=lr)
    [section] = report("--csv", "t.csv")["environments"]
    assert ranks(section) == {f"lr={lr}": 14 - lr for lr in range(14)}
    assert {pair["setting"] for pair in section["improvement"]} == {f"lr={n}" for n in range(2, 14)}
    *_, last = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (last["rank"], float(last["validation"]), float(last["iqm"])) == ("1", 13, 87)
    lines = cli("report", "runs").out.splitlines()
    assert lines[2].split()[:4] == ["lr=13", "1", "13", "87"]
    assert "  Best on validation: lr=13." in lines
    assert "Best on validation: <b>lr=13</b>" in Path("report.html").read_text()


@pytest.mark.parametrize("summary", [{"lower_is_better": True}, {"measure": "action error"}])
def test_the_lowest_error_is_first(report, summary):
    for lr in (1, 2):
        run(f"runs/{lr}", 3 - lr, lr, summary=summary, lr=lr)
    assert ranks(report()["environments"][0]) == {"lr=1": 1, "lr=2": 2}


def test_a_setting_is_ranked_only_if_every_seed_has_a_validation_score(report):
    run("runs/new", 1, 0, summary={"validation_score": 5}, lr=1)
    (best := run("runs/short", 2, None, lr=2) / "best").mkdir()
    (best / "policy.json").write_text(json.dumps({"validation_score": 4}))
    run("runs/without", 9, None, lr=3)
    run("runs/lucky", 9, 9, lr=4)
    run("runs/unfinished", None, 9, seed=1, lr=4)
    [section] = report()["environments"]
    assert ranks(section) == {"lr=1": 1, "lr=2": 2, "lr=3": None, "lr=4": None}
    assert any("for every seed: lr=3, lr=4." in note for note in section["notes"])


@pytest.mark.parametrize(
    ("metric", "places"),
    [
        ("val/acc", [2, 1]),
        ("valid_loss", [1, 2]),
        ("eval/return", [None] * 2),
        ("value_loss", [None] * 2),
    ],
)
def test_an_own_loop_is_ranked_only_on_a_metric_that_is_named_as_validation(report, metric, places):
    for lr in (1, 2):
        own_run(f"runs/{lr}", [{"step": 1, "test/acc": 0.5, metric: lr}], lr=lr)
    [section] = report()["environments"]
    assert list(ranks(section).values()) == places
    assert (metric if places[0] else "Settings are not ranked") in section["notes"][0]


def test_across_environments_settings_are_ranked_by_their_places_on_validation(report):
    for env, scores in {"A-v0": (1, 2), "B-v0": (1, 2), "C-v0": (900, 0)}.items():
        for lr, score in enumerate(scores):
            run(f"runs/{env}/{lr}", 5 - lr, score, env=env, lr=lr)
    assert ranks(report()["overall"]) == {"lr=0": 2, "lr=1": 1}

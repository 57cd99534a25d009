import csv
import json
import math
import shutil
from pathlib import Path

import pytest

from deadreckon import stats
from deadreckon.agents.catalogue import find_recipe
from deadreckon.compat import SCHEMA, upgrade_config
from deadreckon.run.config import plain_config

from support.logs import Lock, recorded
from support.own_code import Walk, train
from support.written_runs import agent_run, own_run, seeds

LOW, HIGH = [1, 2, 3, 4, 50], [3, 6, 7, 8, 9]
ROWS = [{"step": 1, "score": 1.0}]


@pytest.fixture
def report(cli):
    def run(*words):
        ended = cli("report", *words, "--json")
        assert ended.status == 0, ended.err
        return json.loads(ended.out[ended.out.index("{") :])

    return run


def counts(section):
    return {one["setting"]: one["count"] for one in section["settings"]}


def says(part, words):
    return any(words in note for note in part["notes"])


def test_seeds_are_pooled_and_settings_compared_alike_in_json_csv_and_the_terminal(report, cli):
    seeds("runs/a", LOW, lr=0.01)
    seeds("runs/b", HIGH, lr=0.002)
    [section] = report("runs", "runs/a", "--csv", "t.csv")["environments"]
    assert not Path("report.html").exists()
    high, low = section["settings"]
    assert (high["setting"], high["config"], high["iqm"]) == ("lr=0.002", {"lr": 0.002}, 7)
    assert (low["count"], low["iqm"]) == (5, 3)
    assert low["interval"] == list(stats.interquartile_interval(LOW))
    forth, back = section["improvement"]
    assert (forth["setting"], forth["probability"]) == ("lr=0.002", pytest.approx(0.74))
    assert forth["interval"] == list(stats.improvement_interval(HIGH, LOW))
    assert back["interval"] == pytest.approx([1 - end for end in reversed(forth["interval"])])

    row = list(csv.DictReader(Path("t.csv").read_text().splitlines()))[1]
    wanted = {"iqm": 3, "low": low["interval"][0], "mean": 12, "median": 3, "config.lr": 0.01}
    assert {name: float(row[name]) for name in wanted} == wanted
    [line] = [line for line in cli("report", "runs").out.splitlines() if "  lr=0.01 " in line]
    assert "3 (1.333 to" in line
    assert "0.26 (" in line


def test_two_seeds_get_no_interval_and_the_report_says_so(report, cli):
    seeds("runs/a", [1, 2], lr=1)
    seeds("runs/b", HIGH, lr=2)
    [section] = report("runs")["environments"]
    assert [one["interval"] is None for one in section["settings"]] == [True, False]
    assert section["improvement"][0]["interval"] is None
    assert says(section, "Too few seeds for an interval, which takes 3: lr=1.")
    assert "1.5 (too few seeds)" in cli("report", "runs").out
    assert "too few seeds" in Path("report.html").read_text()


def test_an_unfinished_run_has_no_score_and_one_that_diverged_has_the_worst(report):
    seeds("runs", [1, 2, 3, None, math.nan])
    [section] = report("runs")["environments"]
    assert (counts(section), section["settings"][0]["iqm"]) == ({"muzero": 4}, 1.5)
    assert says(section, "not in the scores: seed-3.")
    assert says(section, "not finite: seed-4.")


@pytest.mark.parametrize(
    "name", ["test_accuracy", "accuracy/test", "test/loss", "test_f1", "eval_loss"]
)
def test_runs_are_scored_on_the_test_metric_and_ranked_on_validation(report, name):
    for lr, validation, test in (1, 0.9, 0.5), (2, 0.8, 0.6):
        row = {"step": 1, "latest_accuracy": 1.0, "val_accuracy": validation, name: test}
        own_run(f"runs/{lr}", [row], lr=lr)
    [section] = report("runs")["environments"]
    assert section["measure"] == f"last logged {name}"
    assert [(one["rank"], one["iqm"]) for one in section["settings"]] == [(1, 0.5), (2, 0.6)]
    assert section["improvement"][0]["probability"] == ("loss" in name)


def test_environments_are_averaged_only_on_a_scale_that_the_user_gives(report, cli):
    for env, size, tuned in (("Big-v0", 100, 64), ("Small-v0", 1, 8)):
        seeds(f"runs/{env}/a", [size * s for s in LOW], env=env, lr=1, batch=tuned)
        seeds(f"runs/{env}/b", [size * s for s in HIGH], env=env, lr=2, batch=tuned)
    seeds("runs/alone", HIGH, env="Big-v0", lr=3, batch=64)
    plain = report("runs")
    assert [section["settings"][0]["iqm"] for section in plain["environments"]] == [300, 3]
    assert [one["iqm"] for one in plain["overall"]["settings"]] == [None, None]
    assert plain["overall"]["improvement"][1]["probability"] == pytest.approx(0.74)
    assert says(plain["overall"], "not averaged")
    assert says(plain["overall"], "every environment: lr=3")

    Path("scales.yaml").write_text("Big-v0: [0, 1e3]\nSmall-v0: [0, 10]\n")
    overall = report("runs", "--normalise", "scales.yaml", "--out", "page.html")["overall"]
    assert [one["iqm"] for one in overall["settings"]] == pytest.approx([0.3, 0.7])
    for text, cause in {"Big-v0: [0, 1]": "'Small-v0'", "Big-v0: [1, 1]": "two different"}.items():
        Path("scales.yaml").write_text(text)
        assert cause in cli("report", "runs", "--normalise", "scales.yaml").err


@pytest.mark.parametrize("key", ["env_id", "task.name", "args.dataset", "level"])
def test_own_runs_on_different_environments_are_never_pooled(report, key):
    for seed, name in enumerate("AABB"):
        own_run(f"runs/{seed}", ROWS, seed=seed, **{key: name})
    sections = report("runs")["environments"]
    assert [count for section in sections for count in counts(section).values()] == [2, 2]


def test_lists_of_data_sets_are_environments_too(report):
    for number, data in enumerate([[], ["a.h5"], ["a.h5", "b.h5"]]):
        agent_run(f"runs/{number}", 1, env=None, suite="cw10", data=data)
    names = [section["environment"] for section in report("runs")["environments"]]
    assert names == ["a.h5", "a.h5 + b.h5", "cw10"]


def test_liberos_suites_in_one_folder_are_different_environments(report):
    for suite in "libero_goal", "libero_long":
        agent_run(f"runs/{suite}", 1, env=None, suite=suite, data=["sets"])
    names = [section["environment"] for section in report("runs")["environments"]]
    assert names == ["sets / libero_goal", "sets / libero_long"]


def test_settings_that_change_no_result_split_no_seeds_and_a_longer_run_does(report):
    agent_run("runs/0", 1, seed=0)
    agent_run("runs/1", 1, seed=1, threads=8, device="cuda", log_every=1)
    agent_run("runs/2", None, seed=2, steps=80)
    assert counts(report("runs")["environments"][0]) == {"steps=40": 2, "steps=80": 0}


def handwritten_run(folder, seed, **settings):
    """With only the settings that mark a run as an agent's, as an older release may have had."""
    driver = {"agent": "sac", "steps": 1, "save_every": 1, "wandb": {"job_type": None}}
    folder = own_run(folder, ROWS, seed=seed, env="Lake-v1", **driver | settings)
    (folder / "summary.json").write_text(json.dumps({"steps": 1, "score": seed}))


def test_what_the_driver_records_about_the_environment_separates_and_names_nothing(report):
    for seed in range(3):
        resolved = {"env_id": f"Lake-v{seed}", "kwargs": {"task": "swim", "size": seed}}
        handwritten_run(f"runs/{seed}", seed, env_resolved=resolved)
    handwritten_run("runs/older", 3)
    [section] = report("runs")["environments"]
    assert (section["environment"], counts(section)) == ("Lake-v1", {"sac": 4})


@pytest.mark.parametrize(
    ("changed", "label"),
    [
        ({"env_kwargs": {"size": None}}, "env_kwargs.size=null"),
        ({"wrappers": ["mine:Clip"]}, 'wrappers=["mine:Clip"]'),
        ({"encoder": "mine:Net"}, "encoder=mine:Net"),
        ({"learner": "mine:Loss"}, "learner=mine:Loss"),
        ({"pretrained": "runs/old"}, "pretrained=runs/old"),
        ({"model": {"width": 8, "factory": "mine:Model"}}, "model.factory=mine:Model"),
    ],
)
def test_a_run_that_lacks_a_setting_is_pooled_with_those_that_leave_it_empty(
    report, changed, label
):
    empty = {"env_kwargs": {}, "wrappers": [], "model": {"width": 8, "factory": None}}
    empty |= dict.fromkeys(["encoder", "learner", "pretrained"])
    handwritten_run("runs/older", 0, model={"width": 8})
    handwritten_run("runs/newer", 1, **empty)
    handwritten_run("runs/changed", 2, **empty | changed)
    assert counts(report("runs")["environments"][0]) == {"sac": 2, label: 1}


@pytest.mark.parametrize(
    ("name", "values"),
    [("slippery", [0.5, 1.5]), ("task", "ab"), ("env_id", "ab"), ("seed", [0, 1])],
)
def test_an_environments_arguments_are_settings_and_never_its_name(report, name, values):
    for value in values:
        for seed in range(2):
            handwritten_run(f"runs/{value}/{seed}", seed, env_kwargs={name: value})
    [section] = report("runs")["environments"]
    assert section["environment"] == "Lake-v1"
    assert counts(section) == {f"env_kwargs.{name}={value}": 2 for value in values}


def test_a_users_own_loop_is_labelled_as_that_or_by_the_setting_that_it_lacks(report):
    agent_run("runs/agent", 1, env="Maze")
    own_run("runs/mine", ROWS, env="Maze")
    assert counts(report("runs")["environments"][0]) == {"own loop": 1, "muzero": 1}
    own_run("runs/dropout", ROWS, env="Maze", dropout=0.1)
    labels = counts(report("runs")["environments"][0])
    assert labels.keys() == {"without dropout", "dropout=0.1", "muzero"}


def test_alphazero_runs_scored_against_different_opponents_are_not_pooled(report):
    for seed, simulations in enumerate([10, 1000]):
        agent_run(f"runs/{seed}", 1, seed=seed, agent="alphazero", mcts_simulations=simulations)
    [section] = report("runs")["environments"]
    assert counts(section) == {"mcts_simulations=10": 1, "mcts_simulations=1000": 1}


def test_a_repeated_seed_is_never_counted_as_another_seed(report):
    seeds("runs/before", LOW)
    seeds("runs/after", HIGH)
    shutil.copytree("runs/after/seed-0", "runs/after/seed-0-2")
    [section] = report("runs")["environments"]
    assert counts(section) == {"after": 5, "after/seed-0-2": 1, "before": 5}


def test_runs_without_a_config_are_pooled_only_with_their_folders_other_seeds(report):
    for name, seed in {"pong-1": 1, "pong-2": 2, "qbert-3": 3, "env4": 4, "env5": 5}.items():
        own_run(f"runs/{name}", ROWS, seed=seed)
    [section] = report("runs")["environments"]
    assert counts(section) == {"env4": 1, "env5": 1, "pong": 2, "qbert": 1}


def test_a_name_of_its_own_for_each_run_is_noticed_and_can_be_ignored(report):
    for seed in range(3):
        own_run(f"runs/{seed}", ROWS, seed=seed, run_name=f"run-{seed}")
    assert says(report("runs")["environments"][0], "--ignore run_name")
    assert counts(report("runs", "--ignore", "run_name")["environments"][0]) == {"all runs": 3}


def test_a_label_names_enough_settings_to_tell_runs_apart(report):
    for number in range(3):
        many = {f"long_setting_{index}": number // 2 for index in range(6)}
        agent_run(f"runs/{number}", 1, z=number % 2, **many)
    agent_run("runs/other", 1, agent="mine:AGENT")
    labels = list(counts(report("runs")["environments"][0]))
    assert len(labels) == 4
    assert labels[0] == "mine:AGENT"
    assert all(label.startswith("muzero, ") and label.count("=") == 3 for label in labels[1:])


def test_another_metric_can_be_the_score(report):
    seeds("runs", LOW)
    [section] = report("runs", "--metric", "loss")["environments"]
    assert section["measure"] == "last logged loss"
    assert section["settings"][0]["iqm"] == pytest.approx(1 / 40)


def test_a_familys_own_results_are_summarised_and_can_be_the_score(report):
    for folder, value in zip(seeds("runs", LOW), HIGH, strict=True):
        summary = {"steps": 40, "score": 1, "nbt": value, "by_task": {"a": 1}}
        summary |= {"test_episodes": 100, "episode_limit": None}  # Settings, and not results.
        (folder / "summary.json").write_text(json.dumps(summary))
    [section] = report("runs", "--metric", "nbt", "--out", "page.html")["environments"]
    [setting] = section["settings"]
    assert (section["measure"], setting["iqm"], setting["others"]) == ("final nbt", 7, {"nbt": 7})
    assert "<code>nbt</code>" in Path("page.html").read_text()


def test_damaged_and_foreign_folders_are_skipped_with_the_reason_and_left_untouched(report, cli):
    damage = {
        "config.json": ("{", "config.json is not valid JSON"),
        "summary.json": ("[]", "does not hold named results"),
        "provenance.json": ('{"format": 99, "launches": []}', "Upgrade deadreckon"),
        "metrics.jsonl": ("garbage\n", "No line of metrics.jsonl"),
    }
    for name, (content, _) in damage.items():
        (agent_run(f"runs/{name}", 1) / name).write_text(content)
    (agent_run("runs/emptied", 1) / "metrics.jsonl").unlink()
    (agent_run("runs/good", 1) / "timing.jsonl").write_text("garbage")
    Path("runs/photos/2020/june").mkdir(parents=True)
    Path("runs/loop").symlink_to(".")
    Path("notes.txt").touch()
    before = {path: path.lstat().st_mtime_ns for path in Path("runs").rglob("*")}

    found = report("runs", "absent", "notes.txt")
    reasons = {one["name"]: one["reason"] for one in found["skipped"]}
    wanted = {name: reason for name, (_, reason) in damage.items()}
    wanted |= {"emptied": "Cannot read metrics.jsonl", "photos": "holds no deadreckon run"}
    wanted |= {"absent": "does not exist", "notes.txt": "not a folder"}
    assert reasons.keys() == wanted.keys()
    assert all(wanted[name] in reasons[name] for name in wanted), reasons
    assert counts(found["environments"][0]) == {"muzero": 1}
    assert "Skipped photos: It holds no" in cli("report", "runs").out
    page = Path("report.html").read_text()
    assert "Upgrade deadreckon" in page
    assert str(Path.cwd()) not in page
    assert before == {path: path.lstat().st_mtime_ns for path in Path("runs").rglob("*")}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent", "Found no run to report on.\n  absent: It does not exist."),
        ("run --metric los", "Did you mean 'loss'"),
        ("run --plot lo*z", "Unknown metric 'lo*z'"),
        ("run --ignore treads", "Did you mean 'threads'"),
        ("run --out run/config.json", "ends in .html"),
        ("run --csv run/metrics.csv", "belongs to a run"),
        ("run --figures report.html", "takes a folder"),
        ("run", "report.html exists, and is not a report"),
    ],
)
def test_a_mistake_is_named_and_overwrites_nothing(cli, words, cause):
    agent_run("run", 1)
    Path("report.html").write_text("mine")
    ended = cli("report", *words.split(), *["--json"] * (words != "run"))
    assert (ended.status, ended.out) == (2, "")
    assert cause in ended.err
    assert Path("report.html").read_text() == "mine"


def test_own_loops_are_scored_by_the_mean_pooled_as_asked_and_uneven_lengths_noted(report):
    for seed, (lr, step) in enumerate([(0.1, 100), (0.1, 100), (0.2, 10)]):
        rows = [{"step": step, "eval/return_std": 1.0, "eval/return_mean": 7.0}]
        own_run(f"runs/{seed}", rows, seed=seed, lr=lr, data_path=f"job-{seed}/cifar")
    [section] = report("runs", "--ignore", "data_path")["environments"]
    assert counts(section) == {"lr=0.1": 2, "lr=0.2": 1}
    assert {setting["iqm"] for setting in section["settings"]} == {7}
    assert says(section, "Settings are scored at different steps")


@pytest.mark.parametrize("agent", ["dqn", "sac", "muzero", "efficientzero", "procedure"])
def test_a_stored_run_is_pooled_with_one_of_today_that_behaves_alike(agent, report):
    stored = json.loads((Path(__file__).parents[1] / f"formats/v1/{agent}/config.json").read_text())
    today = plain_config(find_recipe(agent).restore(upgrade_config(agent, stored)))
    today["schema"] = SCHEMA
    changed = {"context": 2} if agent == "procedure" else {"precision": "bf16"}
    for seed, config in enumerate([stored, today, today | changed]):
        config = config | {"agent": agent, "seed": seed, "steps": 40}
        (agent_run(f"runs/{seed}", 1, seed=seed) / "config.json").write_text(json.dumps(config))
    [section] = report("runs")["environments"]
    assert sorted(counts(section).values()) == [1, 2]


def test_atari_100k_is_human_normalised_without_being_asked(report):
    seeds("runs/pong", [14.6] * 3, env="Atari100k/Pong")
    seeds("runs/boxing", [24.1] * 3, env="Atari100k/Boxing")
    overall = report("runs")["overall"]
    assert overall["settings"][0]["iqm"] == pytest.approx(1.5)
    assert says(overall, "human-normalised")


def test_environments_of_one_name_are_told_apart_by_what_they_were_made_with(report):
    for seed, pay in enumerate([1.0, 1.0, 5.0]):
        train(env=lambda pay=pay: Walk(pay=pay), seed=seed, folder=f"runs/{seed}")
    found = {
        each["environment"]: [*counts(each).values()] for each in report("runs")["environments"]
    }
    assert found == {"<lambda> (pay=1.0)": [2], "<lambda> (pay=5.0)": [1]}
    assert len(report("runs", "--ignore", "env_resolved")["environments"]) == 1


def test_runs_with_and_without_data_are_rivals_in_their_environment(report):
    train(env=Lock, folder="runs/alone")
    train(env=Lock, folder="runs/shown", data=recorded("one.hdf5", Lock(), 1, Lock.expert_action))
    [section] = report("runs")["environments"]
    assert len(section["settings"]) == 2

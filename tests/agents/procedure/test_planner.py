"""Training, planning and calibration together, from the command line and from Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.procedure.agent import ProcedureAgent
from deadreckon.agents.procedure.recipes import PROCEDURE
from deadreckon.agents.procedure.splits import load_splits
from deadreckon.agents.procedure.trainer import ProcedureTrainer
from deadreckon.cli import main

from support.procedures import write_steps

TINY = "train", "procedure", "--smoke", "--steps", 10, "--dir", "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("procedure")
    flags = "--steps 300 --batch-size 64 --model.hidden 64 --sampling.samples 8 --eval-every 0"
    assert main(["train", "procedure", *flags.split(), "--dir", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def planner(run):
    return dr.load_policy(run)


@pytest.fixture(scope="module")
def held(run):
    with np.load(run / "calibration.npz") as archive:
        return dict(archive)


def summary(folder="run"):
    return json.loads((Path(folder) / "summary.json").read_text())


@pytest.mark.slow
def test_it_learns_the_synthetic_procedures_and_says_that_they_are(run):
    result = summary(run)
    assert result["score"] > 0.65  # The commonest plan is right 12% of the time.
    assert result["task_accuracy"] > 0.85
    assert result["coverage"] == pytest.approx(0.9, abs=0.03)
    assert 1 < result["set_size"] < 6
    assert result["synthetic"]
    assert "synthetic" in result["measure"]


def test_the_export_lets_another_tool_make_the_same_sets(run, planner, held):
    assert f"over {len(held['plan'])} windows" in summary(run)["measure"]
    threshold = dr.stats.conformal_threshold(held["plan_score"], 0.1)
    inside = []
    for i in np.argsort(held["plan_score"])[::8]:
        found = planner.plan(held["start"][i], held["goal"][i])
        truth = held["actions"][held["plan"][i]].tolist()
        inside.append(truth in found.sets.plans)
        assert inside[-1] or held["plan_score"][i] > threshold
        assert inside[-1] == (tuple(truth) in dict(found.sets.plans.plans()))
        assert len(found.sets.plans.plans()) == found.sets.plans.size
        assert found.plans[0].steps in found.sets.plans
        best = [next(iter(members.values())) for members in found.sets.steps]
        assert best == pytest.approx(held["step_probabilities"][i].max(1), rel=1e-3)
    assert 0.85 < np.mean(inside) < 1


def test_a_higher_level_gives_larger_sets_and_then_everything(planner, held):
    ends = held["start"][2], held["goal"][2]
    low, high = (planner.plan(*ends, level=level).sets.plans for level in (0.5, 0.98))
    smaller, larger = dict(low.plans()), dict(high.plans())
    assert smaller.keys() < larger.keys()
    assert smaller == pytest.approx({steps: larger[steps] for steps in smaller}, rel=1e-12)
    with pytest.warns(UserWarning, match="need 999 calibration videos, and there are 90"):
        sets = planner.plan(*ends, level=0.999).sets
    assert (sets.plans.full, sets.plans.size) == (True, len(planner.actions) ** 3)
    assert all(len(members) == len(planner.actions) for members in sets.steps)


def test_known_steps_are_kept_and_steer_the_rest(planner):
    blank = planner.mean  # Features that say nothing.
    for known, middle in [({0: "stir", -1: "serve"}, "fry"), ({0: "stir", 2: "serve"}, "drain")]:
        task = "make pancakes" if middle == "fry" else "make noodles"
        found = planner.plan(blank, blank, top=100, task=task, known=known)
        assert found.plans[0].steps == ("stir", middle, "serve")
        assert {plan.steps[::2] for plan in found.plans} == {("stir", "serve")}
        assert sum(plan.probability for plan in found.plans) == pytest.approx(1)
        assert found.sets is None


def test_the_command_answers_as_python_does_from_the_policy_alone(run, planner, held, cli):
    shutil.copytree(run / "policy", "alone")
    np.save("start.npy", held["start"][0].ravel())
    np.save("goal.npy", held["goal"][0].astype(np.float64))
    words = "plan", "alone", "--start", "start.npy", "--goal", "goal.npy"
    found, record = planner.plan(held["start"][0], held["goal"][0]), cli(*words, "--json").out
    record = json.loads(record)
    assert [(tuple(p["steps"]), p["probability"]) for p in record["plans"]] == found.plans
    assert record["sets"]["steps"] == found.sets.steps
    text = cli(*words).out
    assert f"1 * {found.plans[0].probability:.3f}  {' > '.join(found.plans[0].steps)}" in text
    assert "synthetic" in text
    assert "at least 89% of the time" in text
    example = json.loads(cli("plan", run, "--example", 1, "--json").out)
    assert example["plans"] == record["plans"]
    assert example["true_plan"] == held["actions"][held["plan"][0]].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "both --start and --goal"),
        ("--start good.npy", "both --start and --goal"),
        ("--start good.npy --goal absent.npy", "Cannot read absent.npy"),
        ("--start wide.npy --goal good.npy", "start features have shape (3, 17)"),
        ("--start good.npy --goal nan.npy", "goal features are unusable"),
        ("--example 9999", "no example 9999"),
        ("--example 1 --level 90", "between 0 and 1"),
        ("--example 1 --step 4 stir", "from 1 to 3"),
        ("--example 1 --step 1 stirr", "Did you mean 'stir'"),
        ("--example 1 --task tea", "make tea"),
    ],
)
def test_a_bad_question_is_named(run, cli, words, message):
    for name, rows in {"good": np.ones(16), "wide": np.ones((3, 17)), "nan": [np.nan]}.items():
        np.save(name, rows)
    ended = cli("plan", run, *words.split())
    assert ended.status == 2
    assert message in ended.err


def test_eval_takes_fewer_videos_and_other_noise(run, cli):
    result = json.loads(cli("eval", run, "--episodes", 12, "--seed", 5, "--json").out)
    assert "of 12 synthetic test videos" in result["measure"]


def test_a_prior_that_is_given_at_loading_replaces_the_fitted_one(run, planner):
    changed = dr.load_policy(run, settings={"sampling.prior": 0})
    assert planner.exponents[1] > 0
    assert changed.exponents.tolist() == [planner.exponents[0], 0]


def test_test_videos_change_nothing_but_the_calibration(cli):
    data = write_steps("data", split=lambda i: "test" if i >= 20 else "train")
    assert cli(*TINY, "--data", data).status == 0
    with np.load(data / "features.npz") as archive:
        changed = {name: rows + (int(name[-3:]) >= 20) for name, rows in archive.items()}
    np.savez(data / "features.npz", **changed)
    assert cli(*TINY, "--data", data, "--dir", "other").status == 0
    one, other = (dr.load_policy(name).state_dict() for name in ("run", "other"))
    assert (one.pop("_extra_state")["scores"] != other.pop("_extra_state")["scores"]).all()
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    for words in [("eval", "run"), ("resume", "run", "--steps", 20)]:
        assert "has changed since" in cli(*words).err


def test_marked_calibration_videos_are_the_only_ones_used(cli):
    data = write_steps("data", split=lambda i: ["train", "calibration", "test"][i // 10])
    assert cli(*TINY, "--data", data, "--accumulate", 2, "--validation-share", 0).status == 0
    with np.load("run/calibration.npz") as held:
        assert {int(name[-3:]) for name in held["video"]} == set(range(10, 20))
    assert summary()["guarantee"] == pytest.approx(0.9 * 10 / 11)


def test_too_few_calibration_videos_give_the_full_set_and_a_warning(cli, caplog):
    assert cli(*TINY, "--data", write_steps("data", 12), "--horizon", 5).status == 0
    assert "need 9 calibration videos, and there are 4" in caplog.text
    assert summary()["coverage"] == 1
    assert summary()["set_size"] == len(dr.load_policy("run").actions) ** 5
    assert "at least" not in cli("plan", "run", "--example", 1).out


@pytest.mark.parametrize(("videos", "split"), [(1, None), (3, lambda i: "test")])
def test_data_that_cannot_be_split_leaves_no_folder(cli, videos, split):
    ended = cli(*TINY, "--data", write_steps("data", videos, split))
    assert (ended.status, Path("run").exists()) == (2, False)
    assert "needs a video to" in ended.err


def test_a_step_is_one_update_however_many_batches_it_accumulates():
    config = PROCEDURE.configure({"data": str(write_steps("data")), "accumulate": 3}, smoke=True)
    trainer = ProcedureTrainer(config, torch.device("cpu"))
    losses, learn = [], trainer.agent.learn
    trainer.agent.learn = lambda batch: losses.append(learn(batch)) or losses[-1]
    reported = trainer.advance(1)["loss/plan"]
    parts = trainer.parts()
    assert (len(losses), parts["updater"].updates, parts["ema"].calls) == (3, 1, 1)
    assert reported == pytest.approx(np.mean([values["loss/plan"] for values in losses]))


def test_it_warns_where_new_videos_bring_new_steps_and_knows_its_data_however_typed(cli, caplog):
    Path("data").mkdir()
    rows = [
        f"v{video},{action},{4 * n},{4 * n + 3},{'test' if video < 9 else 'train'}"
        for video in range(14)
        for n, action in enumerate(["a", "b", "c", f"own-{video}"])
    ]
    Path("data/steps.csv").write_text("\n".join(["video,action,start,end,split", *rows]))
    np.savez("data/features.npz", **{f"v{video}": np.eye(20, 4) for video in range(14)})
    assert cli(*TINY, "--data", "data").status == 0
    assert "50.0% of the calibration windows have a step that no other video has" in caplog.text
    assert "too few to leave some out" in caplog.text
    assert "already finished" in cli(*TINY, "--data", "./data/").out


@pytest.mark.parametrize("kind", ["crf", "diffusion"])
def test_an_update_reads_nothing_back_from_the_device(kind):
    """On the meta device tensors have no values, so any read raises."""
    config = PROCEDURE.configure({"model.kind": kind}, smoke=True)
    trainer = ProcedureTrainer(config, torch.device("cpu"))
    batch = dr.nested.to_device(trainer.agent.prepare(next(trainer.batches)), "meta")
    metrics = ProcedureAgent(PROCEDURE.policy(config, trainer.spec).to("meta")).update(batch)
    assert metrics.keys() == {"loss/plan", "loss/task"}
    assert all(value.is_meta and not value.requires_grad for value in metrics.values())


@pytest.mark.slow
def test_diffusion_learns_and_keeps_known_steps_too(cli):
    flags = "--steps 300 --batch-size 64 --model.hidden 64 --sampling.samples 8 --eval-every 0"
    assert cli(*TINY[:2], *flags.split(), "--model.kind", "diffusion", "--dir", "run").status == 0
    assert summary()["score"] > 0.65
    planner = dr.load_policy("run")
    found = planner.plan(planner.mean, planner.mean, task="make noodles", known={0: "stir"})
    assert found.plans[0].steps == ("stir", "drain", "serve")


def test_a_single_row_gets_sets_that_were_calibrated_on_single_rows(planner, held):
    covered = [
        held["actions"][plan].tolist() in planner.plan(start, goal[1]).sets.plans
        for start, goal, plan in zip(held["start"], held["goal"], held["plan"], strict=True)
    ]
    assert 0.9 <= np.mean(covered) < 0.93


@pytest.mark.parametrize(("rate", "rows"), [(0.1, 3), (1, 7), (10, 15)])
@pytest.mark.filterwarnings("ignore:.*give the rate")
def test_the_default_context_is_half_the_median_step_up_to_six_rows(rate, rows):
    config = PROCEDURE.configure({"data": str(write_steps("data")), "rate": rate})
    with np.load("data/features.npz") as archive:
        longer = {name: features.repeat(10, axis=0) for name, features in archive.items()}
    np.savez("data/features.npz", **longer)
    assert load_splits(config).test.start.shape[1] == rows  # The median step lasts 5.


def test_a_planner_with_context_takes_three_rows_or_a_videos_features(cli):
    assert cli(*TINY, "--data", write_steps("data"), "--context", 6).status == 0
    planner, rows = dr.load_policy("run"), np.load("data/features.npz")["synthetic-000"]
    np.save("video.npy", rows)
    timed = planner.plan("0:06", 15, video="video.npy")
    assert timed.plans == planner.plan(rows[:15], rows[7:22]).plans
    assert timed.plans != planner.plan(rows[6:9], rows[13:16]).plans
    with pytest.raises(dr.InputError, match="trained on features, so it has no encoder"):
        planner.plan(*np.zeros((2, 8, 8, 3), np.uint8))

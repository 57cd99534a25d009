"""What earlier releases stored opens whole: a policy acts as it did, and a run goes on."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.compat import SCHEMA, upgrade_config
from deadreckon.config.settings import FREE, names_of
from deadreckon.run.config import flatten
from deadreckon.run.manifests import FORMAT

from support.stored_outputs import TOLERANCE, agreeing, outputs, read_recording
from support.stored_runs import FORMATS, behaviour, own_loop
from support.stored_state import as_of_today, differing, read_checkpoint

RUNS = sorted(path.parent for path in FORMATS.glob("v*/*/policy"))
RECORDED = sorted(path.with_suffix("") for path in FORMATS.glob("v*/*.npz"))
UNRECORDED = [run for run in RUNS if run not in RECORDED]
TRAINED_PARTS = "model/", "network/", "networks/", "policy/", "trained/"

# Another machine or version makes the resume inexact, and moves the last digits.
pytestmark = pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")


def each_of(runs):
    return pytest.mark.parametrize("stored", runs, ids=lambda run: f"{run.parent.name}-{run.name}")


def unfinished_copy(stored):
    """Without its summary, so that a resume has to open the checkpoint."""
    return shutil.copytree(stored, Path("run"), ignore=shutil.ignore_patterns("summary.json"))


def unused_by(run):
    """The starts of the paths that a release stored for this run, and that it has no use for."""
    config = upgrade_config(dr.read_config(run)["agent"], dr.read_config(run))
    conditions = {
        "carried/memory": config.get("frame_stack") == 1,
        "priorities/": not config.get("priority_exponent") or config.get("prioritised") is False,
        r"\(run\)/notes/resized": bool(config.get("priority_exponent")),  # Its scratch space.
        "envs/episodes": run.name == "ppo-vector",  # They were those of separate copies.
    }
    return [start for start, applies in conditions.items() if applies]


def weights_of(run):
    """The parameters of its policy, end to end."""
    policy = dr.load_policy(run, trust=True)
    return torch.nn.utils.parameters_to_vector(getattr(policy, "module", policy).parameters())


def test_every_agent_has_a_recorded_run_in_the_current_format():
    current = [run for run in RECORDED if run.parent.name.startswith(f"v{FORMAT}-")]
    assert {dr.read_config(run)["agent"] for run in current} >= set(CATALOGUE)


@each_of(RECORDED)
def test_a_stored_policy_gives_its_recorded_outputs(stored):
    inputs, recorded, robust = read_recording(stored)
    now = outputs(dr.load_policy(stored, trust=True), inputs)
    np.testing.assert_allclose(now[robust], recorded[robust], rtol=0, atol=TOLERANCE)


@each_of(RECORDED)
def test_the_recorded_outputs_depend_on_what_the_policy_observes(stored):
    """Masks, instructions and random draws stay as they were, so none of them can pass for that."""
    inputs, recorded, robust = read_recording(stored)
    moved = {name: inputs[name][::-1] for name in inputs.keys() - {"legal", "instruction"}}
    same = agreeing(outputs(dr.load_policy(stored, trust=True), inputs | moved), recorded)
    assert (robust & ~same).sum() >= len(recorded) / 4


@each_of(UNRECORDED)
def test_a_stored_policy_acts_as_it_did(stored):
    then = json.loads((stored.parent / "behaviour.json").read_text())[stored.name]
    assert behaviour(stored / "policy") == pytest.approx(then, abs=1e-4)


@each_of(RUNS)
def test_a_resume_restores_every_leaf_of_the_stored_state(stored, cli, monkeypatch):
    run, steps = unfinished_copy(stored), dr.Run.steps
    step, leaves = read_checkpoint(run)

    def save_at_once(self, total, **options):
        yield from steps(self, self.step, **options)  # Enters the loop, with no step left to take.
        shutil.rmtree(run / "checkpoints")  # So that whatever is there next came from memory.
        self.save()
        raise dr.Stopped

    monkeypatch.setattr(dr.Run, "steps", save_at_once)
    ended = cli("resume", run, "--trust")
    assert ended.status == dr.Stopped().code, ended.err
    step_now, leaves_now = read_checkpoint(run)
    assert step_now == step
    assert differing(as_of_today(leaves, unused_by(stored)), leaves_now) == []
    if (masks := leaves.get("replay/ring/notes/illegal")) is not None:
        before = leaves["replay/ring/previous"] - (leaves["replay/ring/stop"] - len(masks))
        moved = leaves_now["replay/ring/notes/next_illegal"]
        assert np.array_equal(moved[before[before >= 0]], masks[before >= 0])


@each_of(RECORDED)
def test_a_stored_run_trains_on_and_keeps_its_earlier_metrics(stored, cli):
    run, config = shutil.copytree(stored, Path("run")), dr.read_config(stored)
    reached, leaves = read_checkpoint(run)
    finished = (stored / "summary.json").exists()
    assert json.loads(cli("show", run, "--json").out)["finished"] == finished
    total = config["steps"] + 24 * finished
    ended = cli("resume", run, "--trust", "--steps", total)
    assert ended.status == 0, ended.err
    assert json.loads((run / "summary.json").read_text())["steps"] == total

    assert weights_of(run).isfinite().all()
    assert not weights_of(run).equal(weights_of(stored))
    # A policy that is a moving average would change even if the network behind it did not.
    trained = {path: leaf for path, leaf in leaves.items() if path.startswith(TRAINED_PARTS)}
    assert differing(as_of_today(trained), read_checkpoint(run)[1])

    then, now = dr.read_metrics(stored), dr.read_metrics(run)
    # A stop writes the row that is under way, and the resume completes it.
    earlier = then if finished else then[:-1]
    assert earlier
    assert now[: len(earlier)] == earlier
    assert now[-1]["step"] == total > reached
    numbers = [value for row in now for value in row.values() if isinstance(value, float)]
    assert all(map(math.isfinite, numbers))


@each_of(UNRECORDED)
def test_a_run_stored_part_way_resumes_to_the_end_that_it_reached(stored, cli):
    run = unfinished_copy(stored)
    reached, _ = read_checkpoint(run)
    shutil.rmtree(run / "policy")
    ended = cli("resume", run)
    assert ended.status == 0, ended.err
    assert weights_of(run).isfinite().all()
    then, now = dr.read_metrics(stored), dr.read_metrics(run)
    earlier = [row for row in then if row["step"] <= reached]
    assert now[: len(earlier)] == earlier
    assert [row["step"] for row in now] == [row["step"] for row in then]


@each_of([run for run in RUNS if dr.read_config(run)["agent"] in CATALOGUE])
def test_an_upgraded_config_leaves_no_setting_to_a_default_that_may_change(stored):
    agent = dr.read_config(stored)["agent"]
    upgraded, defaults = upgrade_config(agent, dr.read_config(stored)), find_recipe(agent).defaults
    free = tuple(names_of(defaults, FREE))
    lacking = flatten(dr.plain_config(defaults)).keys() - flatten(upgraded).keys()
    assert [name for name in sorted(lacking) if not name.startswith(free)] == []


def test_a_newer_schema_is_refused(cli):
    shutil.copytree(FORMATS / "v1" / "dqn", "run")
    Path("run/config.json").write_text(json.dumps(dr.read_config("run") | {"schema": SCHEMA + 1}))
    assert "Upgrade deadreckon" in cli("resume", "run").err


def test_a_run_from_before_a_setting_existed_resumes_with_its_default(cli):
    shutil.copytree(FORMATS / "v1" / "dqn", "run")
    config = dr.read_config("run")
    del config["priority_correction"]
    Path("run/config.json").write_text(json.dumps(config))
    assert "was not set" in cli("resume", "run", "--priority-correction", 0.9).err
    assert cli("resume", "run", "--steps", 260).status == 0


@pytest.mark.parametrize("stored", sorted(FORMATS.glob("v*/own")))
def test_a_stored_run_of_a_users_own_loop_goes_on_like_an_unbroken_one(stored):
    (model, notes), (whole, same) = own_loop(shutil.copytree(stored, "run"), 9), own_loop("new", 9)
    assert model.weight.allclose(whole.weight)
    assert repr(notes) == repr(same)


@pytest.mark.parametrize(
    ("pattern", "commands"),
    [
        ("provenance.json", ["show", "resume"]),
        ("checkpoints/*/manifest.json", ["resume"]),
        ("policy/policy.json", ["eval"]),
        ("policy/weights.safetensors", ["eval"]),
    ],
)
def test_a_newer_version_is_refused_by_name_and_left_alone(cli, pattern, commands):
    shutil.copytree(FORMATS / "v1" / "dqn", "run")
    Path("run/summary.json").unlink()
    path = next(Path("run").glob(pattern))
    if path.suffix == ".json":
        path.write_text(json.dumps({"format": 99}))
    else:
        safetensors.torch.save_file({}, path, {"deadreckon": '{"format": 99}'})
    content = path.read_bytes()
    for command in commands:
        assert "has format version 99" in cli(command, "run").err
    assert path.read_bytes() == content

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE
from deadreckon.run.folder import FORMAT

from support.stored_runs import FORMATS, behaviour, own_loop

RUNS = sorted(path.parent for path in FORMATS.glob("v*/*/policy"))
each_run = pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")

# Another machine or version makes the resume inexact, and moves the last digits.
pytestmark = pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")


def test_every_agent_has_a_stored_run_in_the_current_format():
    assert {run.name for run in RUNS if run.parent.name == f"v{FORMAT}"} == set(CATALOGUE)


@each_run
def test_a_stored_policy_acts_as_it_did(stored):
    then = json.loads((stored.parent / "behaviour.json").read_text())[stored.name]
    assert behaviour(stored / "policy") == pytest.approx(then, abs=1e-4)


@each_run
def test_a_stored_run_is_shown_and_resumes_to_the_end_that_it_reached(stored, cli):
    shutil.copytree(stored, "run")
    assert json.loads(cli("show", "run", "--json").out)["finished"]
    Path("run/summary.json").unlink()
    shutil.rmtree("run/policy")
    ended = cli("resume", "run")
    assert ended.status == 0, ended.err
    then, now = (dr.read_metrics(run) for run in (stored, "run"))
    assert [row["step"] for row in now] == [row["step"] for row in then]
    before, after = (
        dr.load_model(Path(run, "policy/weights.safetensors")).weights for run in (stored, "run")
    )
    tensors = [name for name in before if not name.endswith("_extra_state")]
    gaps = [(after[name].float() - before[name].float()).abs().ravel() for name in tensors]
    assert dr.nested.concatenate(gaps).quantile(0.9) < 1e-4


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

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deadreckon.run.config import plain_config
from deadreckon.sweep import local
from deadreckon.sweep.grid import cell_folder
from deadreckon.sweep.space import read_space

from support.toy_agent import TOY

SWEEP = "sweep", "support.toy_agent:TOY", "--dir", "out"


@pytest.fixture
def planned(cli, monkeypatch):
    """The config of each run that a sweep would start, by folder."""

    def plan(*flags):
        jobs = []
        monkeypatch.setattr(local, "run_here", lambda take, *_: jobs.extend(iter(take, None)))
        assert not cli(*SWEEP, *flags).err
        return {
            job.folder.relative_to(Path("out").absolute()).as_posix(): plain_config(job.config)
            for job in jobs
        }

    return plan


def test_values_take_the_type_of_their_setting():
    axes = "rate=3e-4,1", "sizes=[64,64],[8]", "fails=True,false", "note=none,no,7", "env=m:Id-v0"
    space = read_space([*axes, "wandb.job-type=a"], TOY.defaults)
    assert {name: list(axis.values.values()) for name, axis in space.items()} == {
        "rate": [0.0003, 1.0],
        "sizes": [[64, 64], [8]],
        "fails": [True, False],
        "note": [None, "no", "7"],
        "env": ["m:Id-v0"],
        "wandb.job_type": ["a"],
    }


def test_folders_stay_put_when_the_grid_is_respelled_reordered_or_widened(planned):
    first = planned("--seeds", 0, "--grid", "rate=1e-3", "sizes=[4,4]")
    wider = planned("--seeds", 1, 0, "--grid", "sizes=[2],[4, 4]", "--grid", "rate=0.5,0.001")
    assert list(first) == ["rate=0.001/sizes=4x4/seed-0"]
    assert len(wider) == 8
    assert first.items() <= wider.items()


@given(st.text(min_size=1), st.text(min_size=1))
def test_different_values_get_different_folders_inside_the_sweep(one, other):
    folders = [cell_folder({"note": value}) for value in (one, other, f"{one}/", f"{one}:")]
    assert len(set(folders)) == len({one, other, f"{one}/", f"{one}:"})
    assert all(len(folder.parts) == 1 for folder in folders)


def test_tuned_values_follow_an_environment_in_the_grid_and_yield_to_files_and_flags(planned):
    grid = "--seeds", 0, "--grid", "env=flat,steep"
    assert [config["rate"] for config in planned(*grid).values()] == [0.1, 0.5]
    Path("base.json").write_text(json.dumps({"rate": 2, "steps": 7}))
    configs = planned(*grid, "--config", "base.json", "--steps", 9).values()
    assert [(config["rate"], config["steps"]) for config in configs] == [(2, 9), (2, 9)]


def test_a_dry_run_lists_the_runs_and_writes_nothing(cli):
    ended = cli(*SWEEP, "--grid", "rate=1,2", "--dry-run")
    assert "10 runs in out" in ended.out
    assert "out/rate=2.0/seed-4" in ended.out
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--grid rat=1,2", "Did you mean 'rate'"),
        ("--grid rate=1,fast", "rate must be a number"),
        ("--grid rate=1, 2", "without spaces"),
        ("--grid rate", "NAME=VALUE"),
        ("--grid rate=0.1,1e-1", "repeats a value"),
        ("--grid rate=1 rate=2", "twice"),
        ("--grid keep=1,0", "keep must be at least 1"),
        ("--grid wandb=a", "group of settings"),
        ("--grid seed=1,2", "--seeds"),
        ("--grid rate=1,2 --rate 3", "sets it too"),
        ("--grid fails=true,false --no-fails", "sets it too"),
        ("--seed 1", "--seeds"),
        ("--seeds 1 1", "twice"),
        ("--seeds 0 -1", "seed must be"),
        ("--fresh", "another --dir"),
        ("--rat 1", "Did you mean '--rate'"),
        ("--detach", "need --cluster"),
        ("--cluster slurm --resources partiton=a", "Did you mean 'partition'"),
        ("--cluster slurm --resources timeout_min=2h", "a whole number"),
        (f"--grid steps={','.join(map(str, range(1, 2002)))}", "10,005 runs"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_anywhere_is_refused_before_any_run_starts(cli, flags, cause):
    ended = cli(*SWEEP, *flags.split())
    assert ended.status == 2
    assert cause in ended.err
    assert not Path("out").exists()

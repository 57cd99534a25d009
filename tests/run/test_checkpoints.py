import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.run.checkpoints import Checkpoints, read_part
from deadreckon.run.codec import Sealed, encode
from deadreckon.run.folder import checkpoint_steps

from support.processes import Process
from support.stored_runs import FORMATS

RUN = Path("run")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def count_to(total, folder=RUN, **options):
    """A run whose one tensor counts its steps. Returns the step that it started from."""
    with dr.Run(folder, **options) as run:
        counter = torch.zeros(1)
        start = run.restore(counter=counter)
        for step in run.steps(total, save_every=10):
            counter += 1
            assert counter == step
            run.log(counter=counter)
    return start


def test_only_the_newest_checkpoints_stay():
    count_to(45, keep=2)
    count_to(45, "all", keep=None)
    assert names(RUN / "checkpoints") == ["40", "45"]
    assert checkpoint_steps(Path("all")) == [10, 20, 30, 40, 45]


def flip(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_a_damaged_checkpoint_falls_back_loudly_and_is_kept(harm, pattern, caplog):
    count_to(30)
    journal = (RUN / "metrics.jsonl").read_bytes()
    harm(next(RUN.glob(f"checkpoints/30/{pattern}")))
    assert count_to(30) == 20
    assert "damaged" in caplog.text
    assert (RUN / "checkpoints/30.damaged").is_dir()
    assert (RUN / "metrics.jsonl").read_bytes() == journal


def test_with_no_intact_checkpoint_the_run_refuses_to_start_over():
    count_to(10)
    flip(RUN / "checkpoints/10/manifest.json")
    with pytest.raises(dr.InputError, match="No intact one"):
        count_to(20)
    assert len(dr.read_metrics(RUN)) == 10


def test_a_copied_run_resumes_where_it_is():
    count_to(20)
    shutil.copytree(RUN, "elsewhere")
    shutil.rmtree(RUN)
    assert count_to(30, "elsewhere") == 20


@pytest.mark.parametrize("links", [True, False])
def test_sealed_chunks_are_linked_or_else_written_again(links, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    store, state = Checkpoints(RUN, keep=2), [Sealed(rows=np.arange(9))]
    for step in (1, 2, 3):
        store.save(step, lambda: {"log": encode(state, "log")})
    [file] = RUN.glob("checkpoints/3/*.safetensors")
    assert file.stat().st_nlink == (2 if links else 1)
    assert store.load().states["log"][0]["rows"].tolist() == list(range(9))


def test_any_one_byte_of_a_chunk_of_format_1_is_mended(caplog):
    shutil.copytree(FORMATS / "v1" / "dqn", RUN)
    [manifest] = RUN.glob("checkpoints/*/manifest.json")
    [checksum, *_] = json.loads(manifest.read_text())["ranks"][0]["replay"]["sealed"][0]
    file, store = manifest.with_name(f"{checksum}.safetensors"), Checkpoints(RUN, keep=2)
    content, rng = file.read_bytes(), np.random.default_rng(0)
    for place in [0, -1, *rng.integers(len(content), size=20)]:
        damaged = bytearray(content)
        damaged[place] ^= int(rng.integers(1, 256))
        file.write_bytes(damaged)
        assert (store.load().step, file.read_bytes()) == (int(file.parent.name), content)
    assert "has been mended" in caplog.text
    file.write_bytes(content[::-1])
    with pytest.raises(dr.InputError, match="No intact one"):
        store.load()
    assert file.read_bytes() == content[::-1]


def test_reading_one_part_needs_only_that_parts_files():
    with dr.Run(RUN) as run:
        run.restore(kept=torch.ones(3), other=torch.zeros(3))
        run.save(1)
    other = json.loads((RUN / "checkpoints/1/manifest.json").read_text())["ranks"][0]["other"]
    flip(RUN / f"checkpoints/1/{other['tensors']}.safetensors")
    assert read_part(RUN, "kept").tolist() == [1, 1, 1]
    with pytest.raises(dr.InputError, match="part 'other' fails its checksum"):
        read_part(RUN, "other")


def test_every_kind_of_generator_and_container_joins_by_name():
    def launch(folder, total):
        parts = {
            "new": np.random.default_rng(1),
            "old": np.random.RandomState(1),
            "python": random.Random(1),
            "torch": torch.Generator().manual_seed(1),
            "best": {"score": 0},
            "draws": [],
        }
        with dr.Run(folder, seed=0) as run:
            run.restore(**parts)
            for step in run.steps(total):
                parts["best"]["score"] += step
                parts["draws"] += [parts[name].random() for name in ("new", "old", "python")]
                parts["draws"] += [torch.rand(1, generator=parts["torch"]).item()]
                parts["draws"] += [random.random(), np.random.rand(), torch.rand(1).item()]
        return parts["best"], parts["draws"]

    launch("broken", 3)
    assert launch("broken", 6) == launch("whole", 6)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": nn.Linear(2, 4)}, r"part 'model'.*'weight' has shape \(3, 2\), not \(4, 2\)"),
        ({"model": nn.Linear(2, 3, bias=False)}, "part 'model'.*'bias' is unexpected"),
        ({"model": nn.Linear(2, 3), "ema": nn.Linear(2, 3)}, "no part 'ema'"),
        ({}, "part 'model' was not passed"),
    ],
)
def test_parts_that_do_not_fit_are_named_and_nothing_is_lost(parts, message):
    with dr.Run(RUN) as run:
        run.restore(model=nn.Linear(2, 3))
        run.save(1)
        run.log(late=1.0, step=2)
    with dr.Run(RUN) as run, pytest.raises(dr.InputError, match=message):
        run.restore(**parts)
    assert dr.read_metrics(RUN) == [{"step": 2, "late": 1.0}]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (3, "in a dict"),
        ({"f": print}, r"part\.f"),
        ({"n": 10**5000}, "Cannot save part"),
        (nn.Linear(1, 1, device="meta"), r"part\.weight, which is on the meta device"),
        (torch.utils.data.DataLoader([1]), "dr.Cycle"),
    ],
    ids=["number", "function", "digits", "meta", "loader"],
)
def test_a_part_that_cannot_be_saved_fails_before_the_first_step(part, message):
    with dr.Run(RUN) as run, pytest.raises(dr.InputError, match=message):
        run.restore(part=part)


RUNS_OUT_OF_ROOM = """
import resource, signal, torch, deadreckon as dr
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
with dr.Run("run") as run:
    big = torch.zeros(100_000)
    run.restore(big=big)
    for step in run.steps(2, save_every=1):
        big += 1
        if step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
"""


def test_a_save_that_runs_out_of_room_raises_and_the_previous_checkpoint_loads():
    Path("script.py").write_text(RUNS_OUT_OF_ROOM)
    ended = Process("script.py").wait()
    assert ended.status == 1
    assert re.search(r"OSError.*checkpoints/.*safetensors", ended.err)
    assert names(RUN / "checkpoints") == ["1"]
    with dr.Run(RUN) as run:
        big = torch.zeros(100_000)
        assert run.restore(big=big) == 1
        assert (big == 1).all()


DIES_MID_COMMIT = """
import os, sys, torch, deadreckon as dr
left = int(sys.argv[1])
def die(event, arguments):
    global left
    if event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove", "shutil.rmtree"):
        left -= 1
        if left == 0:
            os.kill(os.getpid(), 9)
with dr.Run(sys.argv[2], keep=1) as run:
    counter = torch.zeros(1)
    run.restore(counter=counter)
    for step in run.steps(20, save_every=10):
        counter += 1
        run.log(counter=counter)
        if step == 20:
            sys.addaudithook(die)
    run.save()  # Replaces the checkpoint of the same step.
"""


@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_commit_loses_nothing():
    Path("script.py").write_text(DIES_MID_COMMIT)
    count_to(30, "whole")
    starts = []
    for operation in range(1, 100):
        folder = Path(f"killed-{operation}")
        ended = Process("script.py", operation, folder).wait()
        starts.append(count_to(30, folder))
        assert (folder / "metrics.jsonl").read_bytes() == Path("whole/metrics.jsonl").read_bytes()
        if ended.status != -signal.SIGKILL:
            break
    assert (ended.status, set(starts), starts) == (0, {10, 20}, sorted(starts))


FILLS_THE_DISK = """
import resource, signal, sys, torch, deadreckon as dr
with dr.Run("run") as run:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("writing", "name"),
    [
        ("run.log(note='a' * 30_000, step=1)", "metrics.jsonl"),
        ("run.restore(words=['a' * 30_000]); run.save()", "manifest.json"),
        ("dr.save_model('big.safetensors', torch.nn.Linear(99, 99))", "big.safetensors"),
    ],
)
def test_a_write_that_finds_no_room_names_its_file(writing, name):
    Path("script.py").write_text(FILLS_THE_DISK)
    last = Process("script.py", writing).wait().err.strip().splitlines()[-1]
    assert re.fullmatch(f"OSError.*{name}'", last)

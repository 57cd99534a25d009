import json
from pathlib import Path

import pytest
import torch

import deadreckon as dr

from support.processes import Process, ranks

REPORTS = """
import json, random, numpy as np, torch, deadreckon as dr
with dr.Run("run", seed=0) as run:
    model = torch.nn.Linear(64, 64)
    run.restore(model=model)
    rank = dr.ranks.rank()
    for step in run.steps(2, log_every=2):
        run.log(rank=rank)
        if step == rank == 1:
            run.save()  # Asked for by one rank alone.
    mean = dr.ranks.mean({"number": rank, "tensor": torch.tensor([rank, 2.0 * rank])})
    print(json.dumps({
        "who": [rank, dr.ranks.world_size(), dr.ranks.is_main()],
        "weight": model.weight.sum().item(),
        "draws": [random.random(), np.random.rand(), torch.rand(1).item()],
        "mean": [mean["number"], *mean["tensor"].tolist()],
    }))
"""


def test_one_process_is_the_main_rank_of_one():
    assert (dr.ranks.rank(), dr.ranks.world_size(), dr.ranks.is_main()) == (0, 1, True)
    assert dr.ranks.mean(torch.tensor(3.0)) == 3


def test_ranks_share_weights_and_a_checkpoint_but_not_streams_and_only_the_first_logs():
    Path("script.py").write_text(REPORTS)
    first, second = (json.loads(process.succeed().out) for process in ranks(2, "script.py"))
    assert (first["who"], second["who"]) == ([0, 2, True], [1, 2, False])
    assert first["weight"] == second["weight"]
    assert not set(first["draws"]) & set(second["draws"])
    assert first["mean"] == second["mean"] == [0.5, 0.5, 1.0]
    assert dr.read_metrics("run") == [{"step": 2, "rank": 0}]
    files = list(Path("run/checkpoints/1").glob("*.safetensors"))
    assert len(files) == 3  # The model once, and each rank's streams.


ONE_CANNOT_SAVE = """
import deadreckon as dr
with dr.Run("run") as run:
    state = {}
    run.restore(state=state)
    for step in run.steps(2, save_every=1):
        state["odd"] = print if step == 2 and dr.ranks.rank() == 1 else 0
"""


def test_a_checkpoint_commits_only_when_every_rank_has_written_its_part():
    Path("script.py").write_text(ONE_CANNOT_SAVE)
    for process in ranks(2, "script.py"):
        assert "Cannot save state.odd" in process.wait().err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["1"]


TRAINS = """
import torch, deadreckon as dr
from torch.nn.parallel import DistributedDataParallel
dr.ranks.connect()
world, data = dr.ranks.world_size(), torch.linspace(-1, 1, 192).view(64, 3).sin()
for way in ("bare", "wrapped", "inner"):
    dr.seed_all(0, per_rank=True)  # So that the ranks start apart.
    inner = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    model = inner if way == "bare" or world == 1 else DistributedDataParallel(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    update = dr.Updater(model, optimizer, accumulate=world, clip=0.5)
    batches = dr.Batches(data, 16 // world // world)
    while update.updates < 10:
        batch = next(batches)
        update(((inner if way == "inner" else model)(batch) - batch).square().mean())
    dr.save_model(f"{way}-{world}-{dr.ranks.rank()}", model)
"""


def test_two_ranks_stay_equal_and_match_one_process_on_the_same_global_batch():
    Path("script.py").write_text(TRAINS)
    for process in [Process("script.py"), *ranks(2, "script.py")]:
        process.succeed()
    for way in ("bare", "wrapped", "inner"):
        assert Path(f"{way}-2-0").read_bytes() == Path(f"{way}-2-1").read_bytes()
        two, one = (dr.load_model(f"{way}-{world}-0").weights for world in (2, 1))
        torch.testing.assert_close(two, one, atol=1e-6, rtol=0)


COUNTS_THREADS = """
import atexit, pathlib, deadreckon as dr
def count():
    return sum("gloo" in p.read_text() for p in pathlib.Path("/proc/self/task").glob("*/comm"))
with dr.Run("run") as run:
    for step in run.steps(9):
        if step == 2:
            break
during = count()
atexit._run_exitfuncs()
print(during, count())
"""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="lists threads as Linux does")
@pytest.mark.recent_torch  # An older one does not name its threads.
def test_ranks_save_a_break_and_leave_no_thread_that_could_abort_their_exit():
    Path("script.py").write_text(COUNTS_THREADS)
    for process in ranks(2, "script.py"):
        during, after = map(int, process.succeed().out.split())
        assert during > after == 0
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["2"]

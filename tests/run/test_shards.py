import json
from pathlib import Path

import pytest
import torch

import deadreckon as dr
from deadreckon.run.checkpoints import read_part

from support.equal import assert_same
from support.processes import Process, ranks

# Three rows do not divide between two ranks, and one row leaves a rank with none.
RESHARDS = """
import sys, torch, deadreckon as dr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
with dr.Run("run", seed=0, keep=None) as run:
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    table = {"columns": torch.zeros(2, 5), "everywhere": torch.zeros(2)}
    if dr.ranks.world_size() > 1:
        fully_shard(model, mesh=(mesh := init_device_mesh("cpu", (dr.ranks.world_size(),))))
        table["columns"] = distribute_tensor(table["columns"], mesh, [Shard(1)])
        table["everywhere"] = distribute_tensor(table["everywhere"], mesh, [Replicate()])
    optimizer = dr.adamw(model)
    if run.restore(model=model, optimizer=optimizer, table=table):
        run.save(run.step + 1)  # Exactly what was restored.
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    for tensor in table.values():
        tensor.uniform_()
    run.save(run.step + 1)
"""


@pytest.mark.slow
@pytest.mark.recent_torch
def test_shards_and_their_moments_and_gradients_come_back_at_any_world_size():
    Path("script.py").write_text(RESHARDS)
    for world in (2, 3, 1, 2):
        for process in ranks(world, "script.py"):
            process.succeed()
    for step in (1, 3, 5):
        for part in ("model", "optimizer", "table", "(gradients)"):
            assert_same(*(read_part(Path("run"), part, at) for at in (step, step + 1)))
    assert read_part(Path("run"), "table", 1)["columns"].all()
    first, second = json.loads(Path("run/checkpoints/7/manifest.json").read_text())["ranks"]
    assert [rank["model"]["shards"]["0.weight"]["offset"] for rank in (first, second)] == [
        [0, 0],
        [2, 0],
    ]


TRAINS = """
import torch, deadreckon as dr
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
world = dr.ranks.world_size()
with dr.Run(f"run-{world}", seed=0) as run:
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    if world > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    update = dr.Updater(model, torch.optim.SGD(model.parameters(), 0.3), accumulate=2, clip=0.5)
    batches = dr.Batches(torch.linspace(-1, 1, 192).view(64, 3).sin(), 8 // world)
    run.restore(model=model, update=update)
    for _ in run.steps(10):
        update((model(batch := next(batches)) - batch).square().mean())
    dr.save_model(f"model-{world}", model)
"""


@pytest.mark.recent_torch
def test_an_updater_trains_a_sharded_model_as_one_process_would_and_save_model_refuses_it():
    Path("script.py").write_text(TRAINS)
    alone, sharded = Process("script.py"), ranks(2, "script.py")
    alone.succeed()
    assert all("only a shard" in process.wait().err for process in sharded)
    one, two = (dr.load_model(f"run-{world}").weights for world in (1, 2))
    torch.testing.assert_close(two, one, atol=1e-6, rtol=0)

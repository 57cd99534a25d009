"""FSDP2: each rank saves its own shards, in the background, and any number of ranks can resume.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/sharded.py
"""

import argparse

from supervised import NoisyMoons
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import deadreckon as dr


def build():
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))


def main(args):
    device = dr.pick_device(args.device)
    with dr.Run(args.dir, config={"steps": args.steps}, seed=0, background_saves=True) as run:
        model = build().to(device)
        if dr.ranks.world_size() > 1:
            mesh = init_device_mesh(device.type, (dr.ranks.world_size(),))
            for layer in (model[0], model[3], model):
                fully_shard(layer, mesh=mesh)
        update = dr.Updater(model, dr.adamw(model, lr=0.03), accumulate=2, clip=1.0)
        batches = dr.Batches(NoisyMoons(), batch_size=8, seed=0, device=device)
        run.restore(model=model, update=update, batches=batches)

        for _ in run.steps(args.steps, save_every=25, log_every=10):
            points, labels = next(batches)
            loss = nn.functional.cross_entropy(model(points), labels)
            update(loss)
            run.log(loss=dr.ranks.mean(loss))

        if dr.ranks.is_main():
            whole = build()
            dr.load_model(run.folder, whole)  # Joins the shards of the newest checkpoint.
            dr.save_model(run.folder / "model.safetensors", whole)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/sharded")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    main(parser.parse_args())

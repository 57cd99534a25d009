"""Data-parallel training that resumes exactly, whichever rank is killed.

torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/distributed.py
"""

import argparse

from supervised import NoisyMoons
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import deadreckon as dr


def main(args):
    device = dr.pick_device(args.device)
    with dr.Run(args.dir, config={"steps": args.steps}, seed=0) as run:
        model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
        model = model.to(device)
        if dr.ranks.world_size() > 1:
            model = DistributedDataParallel(model)
        optimizer = dr.adamw(model, lr=0.03)
        schedule = dr.warmup_cosine(optimizer, total=args.steps // 2, warmup=10)
        update = dr.Updater(model, optimizer, accumulate=2, clip=1.0, schedule=schedule)
        ema = dr.EMA(model, decay=0.9)
        batches = dr.Batches(NoisyMoons(), batch_size=8, seed=0, workers=2, device=device)
        run.restore(model=model, update=update, ema=ema, batches=batches)

        for _ in run.steps(args.steps, save_every=25, log_every=10):
            points, labels = next(batches)
            with update.autocast():
                loss = nn.functional.cross_entropy(model(points), labels)
            if update(loss):
                ema.update()
            run.log(loss=dr.ranks.mean(loss))

        if dr.ranks.is_main():
            dr.save_model(run.folder / "model.safetensors", ema.model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/distributed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args())

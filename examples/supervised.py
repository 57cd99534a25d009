"""A plain PyTorch loop that survives being killed. Stop it at any moment and run it again."""

import argparse

import torch
from torch import nn

import deadreckon as dr


class NoisyMoons(torch.utils.data.Dataset):
    """Two interleaved half circles, with fresh noise each time that a point is drawn."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        label, angle = index % 2, torch.tensor(index / len(self) * torch.pi)
        point = torch.stack([angle.cos(), angle.sin()])
        point = torch.tensor([1.0, 0.5]) - point if label else point
        return point + 0.1 * torch.randn(2), label


def main(args):
    with dr.Run(args.dir, config=args, seed=0, may_change=["dir"]) as run:
        model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
        optimizer = dr.adamw(model, lr=args.lr)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.steps)
        ema = dr.EMA(model, decay=0.9)
        batches = dr.Batches(NoisyMoons(), batch_size=32, seed=0, workers=2)
        run.restore(model=model, optimizer=optimizer, schedule=schedule, ema=ema, batches=batches)

        for _ in run.steps(args.steps, save_every=25, log_every=10):
            points, labels = next(batches)
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            ema.update()
            run.log(loss=loss, accuracy=dr.ops.top_k_accuracy(ema.model(points), labels))

        dr.save_model(run.folder / "model.safetensors", ema.model, config={"width": 64})
    print(dr.read_metrics(args.dir)[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/supervised")
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--steps", type=int, default=300)
    main(parser.parse_args())

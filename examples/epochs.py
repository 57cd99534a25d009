"""Epochs over a plain DataLoader, with a schedule between them and early stopping."""

import argparse

import torch
from supervised import NoisyMoons
from torch import nn
from torch.utils.data import DataLoader

import deadreckon as dr

PATIENCE = 3  # Epochs without a better validation loss.


def main(args):
    with dr.Run(args.dir, config={"epochs": args.epochs}, seed=0) as run:
        model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
        optimizer = dr.adamw(model, lr=0.03)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(NoisyMoons(), batch_size=32, shuffle=True, num_workers=2)
        batches, per_epoch = dr.Cycle(loader, seed=0), len(loader)
        held_out, answers = next(iter(DataLoader(NoisyMoons(), batch_size=1000)))
        best = {"loss": float("inf"), "epoch": 0}
        run.restore(model=model, optimizer=optimizer, schedule=schedule, batches=batches, best=best)

        for step in run.steps(args.epochs * per_epoch, save_every=25, log_every=per_epoch):
            points, labels = next(batches)
            loss = nn.functional.cross_entropy(model.train()(points), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)

            if step % per_epoch == 0:  # The end of an epoch is part of its last step.
                epoch = step // per_epoch
                with torch.no_grad():
                    validation = nn.functional.cross_entropy(model.eval()(held_out), answers).item()
                run.log(validation=validation)
                schedule.step()
                if validation < best["loss"]:
                    best.update(loss=validation, epoch=epoch)
                    dr.save_model(run.folder / "model.safetensors", model)
                elif epoch - best["epoch"] >= PATIENCE:
                    run.stop_early()
    print(best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/epochs")
    parser.add_argument("--epochs", type=int, default=50)
    main(parser.parse_args())

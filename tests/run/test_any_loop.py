"""Loops composed of what people really write, each stopped at a random step and resumed."""

import collections
import contextlib
import os
import signal
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import deadreckon as dr

from support.equal import assert_same

FEATURES = (
    *("channels_last", "lazy", "sparse", "growing", "compiled", "spectral", "accumulating"),
    *("unfreezing", "evaluating", "statistics", "loader", "early", "background", "held", "ema"),
)
SHAPES = "flat", "epochs", "saved epochs", "zipped"
EPOCHS, PER_EPOCH = 3, 4


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.randn(2, 3, 3) + index / 10 + np.random.rand()


class Network(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.body = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 1))
        self.head = nn.LazyLinear(4) if "lazy" in features else nn.Linear(8, 4)
        self.out, self.dropout = nn.Linear(4, 4), nn.Dropout(0.2)
        if "spectral" in features:
            nn.utils.parametrizations.spectral_norm(self.out)
        if "compiled" in features:  # Wrapped as ever, but nothing is traced, which takes seconds.
            self.out = torch.compiler.disable(self.out)
        if "sparse" in features:
            self.table = nn.Embedding(5, 4, sparse=True)
            self.register_buffer("graph", torch.eye(4).to_sparse())
        self.register_buffer("memory", None)

    def forward(self, images):
        hidden = self.dropout(self.head(self.body(images).flatten(1)))
        if "sparse" in self.features:
            self.graph = self.graph + torch.eye(4).roll(1, 0).to_sparse() * hidden.mean().item() / 9
            hidden = (self.graph @ hidden.T).T + self.table(torch.randint(5, (1,)))
        if "growing" in self.features:
            seen = [hidden.detach()] if self.memory is None else [self.memory, hidden.detach()]
            self.memory = torch.cat(seen)
            hidden = hidden - self.memory.mean(0)
        return self.out(hidden)


def launch(folder, features, shape, stop_at=None, stop_by=None):
    """Everything that the script can see at its end."""
    with dr.Run(folder, seed=0, background_saves="background" in features) as run:
        model = Network(features)
        if "channels_last" in features:
            model.body.to(memory_format=torch.channels_last)
        dense = nn.ModuleList([model.body, model.head, model.out])
        optimizers = [dr.adamw(dense, lr=0.05)]
        if "sparse" in features:
            optimizers.append(torch.optim.SGD(model.table.parameters(), 0.1, momentum=0.9))
        model.body[0].requires_grad_("unfreezing" not in features)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
        data = Noisy()
        loader = DataLoader(data, 3, shuffle=True)
        batches = dr.Cycle(loader) if "loader" in features else dr.Batches(data, 3)
        origin, counts, recent = torch.zeros(4), np.zeros((2, 3)).T, collections.deque(maxlen=3)
        kept = {"counts": counts, "recent": recent, "hidden": origin, "best": None}
        named = {f"optimizer{n}": optimizer for n, optimizer in enumerate(optimizers)}
        if "ema" in features:
            named["ema"] = dr.EMA(nn.ModuleList([model.body, model.out]), decay=0.5)
        run.restore(model=model, schedule=schedule, batches=batches, kept=kept, **named)
        optimizers[0].zero_grad()

        def train(step):
            if step == stop_at and stop_by == "crash":
                raise InterruptedError
            output = model(next(batches))
            loss = (output - kept["hidden"] - 1).square().mean()
            loss.backward()
            if "accumulating" not in features or step % 3 == 0:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            if "ema" in features:
                named["ema"].update()
            if "unfreezing" in features and step == 5:
                model.requires_grad_(True)
            if "evaluating" in features and step == 6:
                model.body[1].eval()
            if "statistics" in features:
                counts[step % 3] += loss.item()
                recent.append(loss.detach())
                kept["hidden"] = origin if step % 5 == 0 else output.detach()[:, 0].mean().expand(4)
                kept["best"] = output.detach().T.requires_grad_()
            if "early" in features and step == 10:
                run.stop_early()
            run.log(loss=loss)
            if step == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

        for epoch in range(1 if shape == "flat" else EPOCHS):
            total = PER_EPOCH * (epoch + 1 if "epochs" in shape else EPOCHS)
            options = {"save_every": 2, "log_every": 3}
            if shape == "zipped":
                places = range(run.step, PER_EPOCH * (epoch + 1))
                for _, step in zip(places, run.steps(total, **options), strict=False):
                    train(step)
            elif "held" in features:
                steps = run.steps(total, **options)
                for step in steps:
                    train(step)
            else:
                for step in run.steps(total, **options):
                    train(step)
            if "epochs" in shape:
                schedule.step()
                run.log({f"noise{epoch}": torch.rand(1)})
            if shape == "saved epochs" and not run.stopped_early:
                run.save()
    states = [part.state_dict() for part in (model, schedule, *named.values())]
    flags = [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]
    best = kept["best"] is not None and (kept["best"].requires_grad, kept["best"].stride())
    journal = Path(folder, "metrics.jsonl").read_text()
    return states, flags, kept, best, origin, counts, recent, journal, run.step, run.inexact


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step", "ignore:Seems like")
@settings(max_examples=30)
@given(
    features=st.sets(st.sampled_from(FEATURES), min_size=4),
    shape=st.sampled_from(SHAPES),
    stops=st.lists(st.integers(1, EPOCHS * PER_EPOCH), min_size=1, max_size=2).map(sorted),
    stop_by=st.sampled_from(["crash", "signal"]),
)
def test_any_loop_resumes_exactly_from_any_step(features, shape, stops, stop_by):
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("error", dr.InexactResumeWarning)
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        for step in stops:
            with contextlib.suppress(InterruptedError, dr.Stopped):
                launch(broken, features, shape, step, stop_by)
        assert_same(launch(broken, features, shape), launch(whole, features, shape))

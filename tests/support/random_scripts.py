"""Random scripts of one or several loops, which can be killed between any two statements."""

import contextlib
import dataclasses
import json
import os
import random
import shutil
import signal
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import deadreckon as dr
from deadreckon import files
from deadreckon.run.checkpoints import read_part

DRAWS = "torch", "numpy", "python", "rng", "batches"
BETWEEN = (
    *(f"draw {source}" for source in DRAWS),
    *("decay", "count", "log", "evaluate", "switch", "save", "save", "save if best"),
)
ENDS = "total", "total", "total", "break", "save and break", "zip", "return"
FORMS = "plain", "plain", "held", "bar", "enumerate"
KILLS = "error", "power", "power", "signal"


class KilledError(Exception):
    pass


class Noisy(torch.utils.data.Dataset):
    def __init__(self, outer):
        self.own, self.outer = random.Random(0), outer

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + self.own.random() + self.outer() + np.random.rand()


class Bar:
    """Holds its iterable, as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        for item in self.iterable:  # noqa: UP028, since `yield from` would close it.
            yield item


@dataclasses.dataclass
class Loop:
    total: int
    last: int  # Its last step, which is before `total` if it is left.
    end: str
    form: str
    save_every: int | None
    log_every: int
    before: list[str]
    after: list[str]


@dataclasses.dataclass
class Script:
    loops: list[Loop]
    cycle: bool
    background: bool
    skips: bool  # Whether it leaves out finished loops, which breaks the contract.
    patient: bool  # Whether a part ends its loops, as a count of patience does.
    stop_at: int | None

    @classmethod
    def random(cls, rng):
        loops, step = [], 0
        for _ in range(rng.choice([1, 1, 2, 3, 4])):
            step += rng.randint(1, 5)
            end = rng.choice(ENDS)
            total = step if end == "total" else rng.choice([step, step + 2, 50])
            before, after = (rng.sample(BETWEEN, rng.choice([0, 1, 2, 4])) for _ in "ba")
            every = rng.choice([1, 2, 3, None]), rng.choice([1, 2, 3])
            loops.append(Loop(total, step, end, rng.choice(FORMS), *every, before, after))
        flags = (rng.random() < share for share in (0.5, 0.2, 0.1, 0.1))
        return cls(loops, *flags, rng.randint(1, step) if rng.random() < 0.15 else None)

    def launch(self, folder, tick):
        """Returns what it ends with, and why that is inexact. Calls `tick` between statements."""
        with dr.Run(folder, seed=0, background_saves=self.background) as run:
            rng, model = np.random.default_rng(0), torch.nn.Dropout(0.5)
            data = Noisy(lambda: rng.random())
            loader = torch.utils.data.DataLoader(data, 3, shuffle=True)
            batches = dr.Cycle(loader) if self.cycle else dr.Batches(data, 3)
            weight, state = torch.zeros(3), {"rate": 1.0, "count": 0, "best": 0.0}
            done = run.restore(weight=weight, model=model, state=state, rng=rng, batches=batches)
            draws = {
                "torch": lambda: torch.rand(1).item(),
                "numpy": np.random.rand,
                "python": random.random,
                "rng": rng.random,
                "batches": lambda: next(batches).sum().item(),
            }
            drawn = dict.fromkeys(DRAWS, 0.0)  # No part holds these.

            def between(statements, name):
                for statement in statements:
                    tick()
                    match statement.split():
                        case "draw", source:
                            drawn[source] = draws[source]()
                        case ["decay"]:
                            state["rate"] *= 0.9
                        case ["count"]:
                            state["count"] += 1
                        case ["log"]:
                            run.log({name: weight.sum() + state["count"]}, step=run.step)
                        case ["evaluate"]:
                            run.log({f"{name}/score": weight[0] * torch.rand(1)}, step=run.step)
                        case ["switch"]:
                            model.train(name.startswith("before"))
                        case ["save"]:
                            run.save()
                        case _ if weight.sum() % 1 > state["best"]:
                            state["best"] = weight.sum().item() % 1
                            run.save()
                tick()

            def train(step):
                tick()
                noise = sum(draw() for draw in draws.values()) + sum(drawn.values())
                weight.mul_(0.5).add_(model(torch.ones(3)) * noise * state["rate"])
                tick()
                weight.add_(state["count"])
                run.log(loss=weight.sum())
                if step == self.stop_at:
                    run.stop_early()

            def go_through(loop):
                steps = run.steps(loop.total, save_every=loop.save_every, log_every=loop.log_every)
                steps = Bar(steps) if loop.form == "bar" else steps
                if loop.end == "zip":
                    for _, step in zip(range(run.step, loop.last), steps, strict=False):
                        train(step)
                    return
                if loop.form == "enumerate":
                    held.append(steps := (step for _, step in enumerate(steps)))
                for step in steps:
                    train(step)
                    if step == loop.last and loop.end != "total":
                        if loop.end == "return":
                            return
                        if loop.end == "save and break":
                            run.save()
                        break

            held = []
            for number, loop in enumerate(self.loops):
                if self.skips and loop.last <= done:
                    continue
                if self.skips:
                    drawn.update(dict.fromkeys(DRAWS, 0.0))
                between(loop.before, f"before{number}")
                go_through(loop)
                between(loop.after, f"after{number}")
                if self.patient and weight.sum() % 1 > 0.7:
                    break
        saved = [read_part(Path(folder), name) for name in ("weight", "state")]
        logs = {path.name: path.read_text() for path in sorted(Path(folder).glob("metrics.*"))}
        ends = [run.step, run.stopped_early, model.training, weight.tolist(), state]
        return {"ends": ends, "saved": [saved[0].tolist(), saved[1]], **logs}, run.inexact


def outcome(seed, top):
    """Kill script number `seed` once or twice: is it then "exact", "flagged" or "refused"?

    Otherwise, returns the script and how it differs.
    """
    rng = random.Random(seed)
    script, ticks, folder, image = Script.random(rng), [], Path(top, "killed"), Path(top, "image")

    def launch(folder, tick):
        # Each wait for the disk is a moment at which the power may fail.
        in_save = mock.patch.object(
            files, "sync", side_effect=lambda _: script.background or tick(True)
        )
        with in_save, mock.patch.object(os, "fsync"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return script.launch(folder, lambda: tick(False))

    whole, inexact = launch(Path(top, "whole"), ticks.append)
    assert not inexact
    kills = [(rng.choice(KILLS), rng.randrange(len(ticks)) // (n + 1)) for n in range(2)]
    kills = kills[: rng.randint(1, 2)]
    for kill, countdown in [*kills, (None, 0)]:

        def tick(in_save, kill=kill, left=iter(range(countdown))):  # noqa: B008
            if not kill or image.exists() or next(left, None) is not None or _has_ended(folder):
                return
            if kill == "signal" and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
                signal.raise_signal(signal.SIGTERM)
            elif kill == "power" and not script.background:
                shutil.copytree(folder, image)
                if not in_save:
                    raise KilledError
            elif not in_save:
                raise KilledError

        try:
            with contextlib.suppress(KilledError, dr.Stopped):
                ended, inexact = launch(folder, tick)
                if not image.exists():
                    break
        except dr.InputError as error:
            if "called no loop" not in str(error):
                raise
            return "refused"
        if image.exists():
            shutil.rmtree(folder)
            image.rename(folder)
    whole_loops = not (script.skips or script.patient) and script.loops[-1].end == "total"
    if whole_loops and rng.random() < 0.3:  # A finished script, run again.
        ended, inexact = launch(folder, lambda _: None)
    if len(kills) > 1:  # What a resume logs before its first loop may be an evaluation's.
        ended.pop("metrics.cut.jsonl", None)
    if inexact:
        return "flagged"
    different = {key: (whole.get(key), ended.get(key)) for key in whole | ended}
    different = {key: both for key, both in different.items() if both[0] != both[1]}
    return (script, kills, different) if different else "exact"


def _has_ended(folder):
    record = folder / "provenance.json"
    return record.exists() and "ended" in json.loads(record.read_text())["launches"][-1]

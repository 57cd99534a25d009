"""deadreckon plan DIR --start FILE --goal FILE, or --video FILE --start TIME --goal TIME"""

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from deadreckon.agents.catalogue import open_policy
from deadreckon.cli.parsing import Parser, count
from deadreckon.config.settings import ENCODER, LOCATION
from deadreckon.errors import InputError
from deadreckon.types import Record
from deadreckon.wording import printable, typed

if TYPE_CHECKING:
    from deadreckon.agents.procedure.observations import Observation
    from deadreckon.agents.procedure.prediction import Prediction, Sets
    from deadreckon.policy.saved import SavedPolicy


def main(arguments: list[str]) -> None:
    parser = Parser("plan")
    add = parser.add_argument
    add("dir", type=Path, help="a run of the procedure agent, or its policy/ folder")
    add("--start", help="a picture, features as .npy or .mat, or with --video a time such as 0:03")
    add("--goal", help="the same for the goal")
    add("--video", type=Path, metavar="FILE", help="a video file, or all the features of one")
    add("--example", type=count, metavar="N", help="instead, the Nth window of the run's test data")
    add("--top", type=count, default=5, metavar="N", help="plans to rank; default: 5")
    add("--level", type=float, help="the coverage of the sets; default: the run's")
    add("--task", help="the task, if you know it")
    add("--step", nargs=2, action="append", metavar=("N", "NAME"), help="a step you know, from 1")
    parser.add_device()
    parser.add_trust()
    parser.add_json()
    options = parser.read(arguments)
    if {bool(options.start), bool(options.goal)} != {not options.example}:
        parser.error("give both --start and --goal, or try --example 1")
    if options.video and options.example:
        parser.error("--video goes with --start and --goal, not with --example")

    import torch

    from deadreckon.agents.procedure.policy import ProcedurePlanner

    using = [ENCODER, LOCATION] if options.example else [ENCODER]
    saved = open_policy(options.dir, options.device, trust=options.trust, using=using)
    if not isinstance(planner := saved.recipe.deploy(saved, seed=0), ProcedurePlanner):
        raise InputError(f"{typed(options.dir)} holds a {saved.agent} policy, not a procedure one.")
    torch.set_num_threads(saved.config.threads)
    known = {}
    for number, name in options.step or []:
        if not (number.isdecimal() and 1 <= int(number) <= planner.horizon):
            parser.error(f"--step takes a number from 1 to {planner.horizon}, not {number!r}")
        known[int(number) - 1] = name
    start, goal, about = _problem(saved, options)
    asked = {name: getattr(options, name) for name in ("top", "level", "task", "video")}
    found = planner.plan(start, goal, known=known, **asked)
    about["synthetic"] = saved.config.data is None
    if options.json:
        print(json.dumps({**about, **_record(found)}))
    else:
        print("\n".join(map(printable, _lines(found, about))))


def _problem(
    saved: "SavedPolicy", options: argparse.Namespace
) -> "tuple[Observation, Observation, Record]":
    from deadreckon.agents.procedure.trainer import saved_splits

    if not options.example:
        return options.start, options.goal, {}
    splits, index = saved_splits(saved), options.example - 1
    if index >= len(test := splits.test):
        raise InputError(f"There is no example {options.example}: the last is {len(test)}.")
    truth = [saved.module.actions[action] for action in test.plan[index]]
    about = {"video": str(splits.videos[test.video[index]]), "true_plan": truth}
    return test.start[index], test.goal[index], about


def _record(found: "Prediction") -> Record:
    record = {**vars(found), "plans": [plan._asdict() for plan in found.plans]}
    if sets := found.sets:
        members = [plan._asdict() for plan in sets.plans.plans()]
        record["sets"] = {**vars(sets), "size": sets.plans.size, "plans": members}
    return record


def _lines(found: "Prediction", about: Record) -> list[str]:
    lines = ["This planner was trained on synthetic data."] if about["synthetic"] else []
    if "video" in about:
        lines.append(f"True plan in {about['video']}: {' > '.join(about['true_plan'])}")
    lines += [f"Task: {found.task} ({found.task_probability:.2f})", ""]
    for rank, (steps, probability) in enumerate(found.plans, 1):
        mark = "*" if found.sets and steps in found.sets.plans else " "
        lines.append(f"{rank:>3} {mark} {probability:.3f}  {' > '.join(steps)}")
    no_sets = ["There are no conformal sets: they were calibrated without a given task or step."]
    return [*lines, "", *(_set_lines(found.sets) if found.sets else no_sets)]


def _set_lines(sets: "Sets") -> list[str]:
    size = f"{'all ' if sets.plans.full else ''}{sets.plans.size:,}"
    lines = [f"Sets at level {sets.level:g}", f"  Plans   {size}, marked * above"]
    for number, members in enumerate(sets.steps, 1):
        listed = ", ".join(f"{name} {probability:.2f}" for name, probability in members.items())
        lines.append(f"  Step {number:<3}{listed}")
    if not sets.plans.full:
        lines.append(
            f"If new videos are like the {sets.videos:,} used to calibrate, each set holds the "
            f"truth at least {math.floor(sets.guarantee * 100 + 1e-9)}% of the time."
        )
    return lines

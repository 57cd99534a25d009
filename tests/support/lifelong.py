"""Short lifelong runs on the tasks of `support.demonstrations`."""

import json
import shutil
from pathlib import Path

from deadreckon.agents.lifelong.recipes import LIFELONG
from deadreckon.run.folder import checkpoint_steps
from deadreckon.train.driver import train

from support.demonstrations import shown

QUICK = {"model.hidden": 32, "batch_size": 32, "lr": 2e-2, "video": False, "checks": 1}


def settings(*names, **values):
    paths, envs = zip(*map(shown, names), strict=True)
    return {**QUICK, "data": [str(path) for path in paths], "env": envs, **values}


def run(folder, values):
    return train("lifelong", LIFELONG, LIFELONG.configure(values), Path(folder)).summary


def matrix(folder):
    return json.loads(Path(folder, "matrix.json").read_text())


def assert_resumes_exactly(step, values):
    """From one of the checkpoints of the finished run in the folder "whole"."""
    folder = Path(shutil.copytree("whole", f"from-{step}"))
    (folder / "summary.json").unlink()
    for later in list((folder / "checkpoints").iterdir()):
        if int(later.name) > step:
            shutil.rmtree(later)
    assert checkpoint_steps(folder)[-1] == step
    run(folder, values)
    for name in "metrics.jsonl", "summary.json", "matrix.json", "policy/weights.safetensors":
        assert (folder / name).read_bytes() == Path("whole", name).read_bytes(), (step, name)

"""The CPU time of each command that does not train for long, beside that of loading torch.

A command that runs a network cannot take less than that import. The others should not need it.
"""

import sys
import tempfile

from harness import header, measure, row

SMALL, LARGE = "--smoke --no-video", "--hidden 1024 1024 --replay-size 1000000 --log-every 4"
UNTRAINED = "--steps 20000 --warmup 20000 --test-episodes 2 --eval-every 0 --no-video"
COMMANDS = {
    "--help": "--help",
    "list": "list",
    "train --help": "train xqc --help",
    "train, a smoke run": f"train sac {SMALL} --dir runs/small",
    "train, 20,000 steps of warm-up": f"train sac {LARGE} {UNTRAINED} --dir runs/large",
    "train, when it has finished": f"train sac {SMALL} --dir runs/small",
    "show, small": "show runs/small",
    "show, large": "show runs/large",
    "eval, 3 episodes": "eval runs/small",
    "eval, 200 episodes": "eval runs/large --episodes 200",
    "export, small": "export runs/small --onnx small.onnx",
    "export, large": "export runs/large --onnx large.onnx",
    "report": "report runs",
    "data collect, 2 episodes": "data collect runs/small --out few.hdf5 --episodes 2",
    "data collect, 200 episodes": "data collect runs/large --out many.hdf5 --episodes 200",
    "data info, 200 episodes": "data info many.hdf5",
    "data convert, 200 episodes": "data convert many.hdf5 lerobot --format lerobot",
}

with tempfile.TemporaryDirectory() as folder:
    floor = min(measure(sys.executable, "-c", "import torch").cpu_seconds for _ in range(2))
    header("Command", "CPU-s", f"Over `import torch`, which takes {floor:.1f}")
    for name, words in COMMANDS.items():
        cost = measure(sys.executable, "-m", "deadreckon", *words.split(), cwd=folder)
        row(name, round(cost.cpu_seconds, 1), round(cost.cpu_seconds / floor, 1))

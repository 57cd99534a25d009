"""What language, images and the temporal models each add, in multitask runs with no video."""

import argparse

from harness import SEEDS, header, row, train

BABYAI = "--suite babyai"
PIXELS = (
    "--env BabyAI/GoToRedBallGrey-pixels --demonstrations 800 --steps 1200 --model.layers 1 "
    "--model.channels 16 --model.hidden 128 --checks 1 --test-episodes 100"
)
TEMPORAL = "--tasks 3 --steps 1500 --model.hidden 64 --model.layers 1 --checks 1"
RUNS = {
    "babyai": BABYAI,
    "no-language": f"{BABYAI} --model.language none",
    "pixels": PIXELS,
    "blind": f"{PIXELS} --inputs last_action",
    "lstm": f"{TEMPORAL} --model.temporal lstm",
    "transformer": f"{TEMPORAL} --model.temporal transformer",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
options = parser.parse_args()

header("Run", "Seed", "Success", "By task", "CPU-s")
for seed in options.seeds:
    for name in options.runs:
        flags = "--method", "multitask", "--seed", seed, "--no-video", *RUNS[name].split()
        summary, cost = train("lifelong", *flags)
        by_task = ", ".join(f"{task} {rate:.3g}" for task, rate in summary["by_task"].items())
        row(name, seed, summary["score"], by_task, cost.cpu_seconds)

"""Our interquartile mean and probability of improvement beside rliable's, on the same scores.

Both draw the same number of resamples, from different random streams. The second table counts how
often the 95% interval holds the true value. --record FILE keeps rliable's answers for the tests.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import HERE, header, measure, peer_python, row

from deadreckon import stats

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--record", type=Path)
options = parser.parse_args()

rng = np.random.default_rng(0)
draws = {
    "5 runs, 1 task": lambda shift: rng.normal(400 + 40 * shift, 60, (5, 1)).round(1),
    "10 runs, ties at a ceiling": lambda shift: (
        rng.normal(470 + 30 * shift, 50, (10, 1)).clip(max=500).round()
    ),
    "7 against 4 runs, 3 tasks": lambda shift: rng.normal(shift / 2, 1, (4 + 3 * shift, 3)).round(
        3
    ),
    "5 runs, 6 tasks, heavy tails": lambda shift: (
        rng.lognormal(shift / 3, 1, (5, 6)) * np.arange(1, 7)
    ).round(3),
}
cases = [
    {"name": name, "scores": draw(1).tolist(), "baseline": draw(0).tolist()}
    for name, draw in draws.items()
]
with tempfile.TemporaryDirectory() as scratch:
    path = Path(scratch, "cases.json")
    path.write_text(json.dumps(cases))
    measure(peer_python("rliable"), HERE / "peers" / "rliable_answers.py", path)
    cases = json.loads(path.read_text())
if options.record:
    options.record.write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")

stats.interquartile_interval(
    [0, 1]
)  # Imports SciPy, which rliable had done before its clock began.
header("Scores", "Statistic", "Values differ by", "Our interval", "rliable's", "Its time over ours")
for case in cases:
    both = case["scores"], case["baseline"]
    for name, value, interval, tables in (
        ("iqm", stats.interquartile_mean, stats.interquartile_interval, both[:1]),
        ("improvement", stats.probability_of_improvement, stats.improvement_interval, both),
    ):
        began = time.process_time()
        ours, theirs = interval(*tables), case[name]
        ratio = f"{theirs['cpu'] / (time.process_time() - began):.0f}x"
        shown = ("{:.4g} to {:.4g}".format(*ends) for ends in (ours, theirs["interval"]))
        row(case["name"], name, f"{abs(value(*tables) - theirs['value']):.0e}", *shown, ratio)

header("Seeds", "Share of 2,000 intervals that hold the true IQM, for normal scores")
for seeds in (3, 5, 10, 20):
    samples = rng.normal(size=(2_000, seeds))
    intervals = [stats.interquartile_interval(sample, resamples=1_000) for sample in samples]
    row(seeds, f"{np.mean([low <= 0 <= high for low, high in intervals]):.2f}")

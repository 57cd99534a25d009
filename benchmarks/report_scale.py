"""`deadreckon report` on 100 runs of 100,000 rows: its time, its memory and the page's size.

The runs are synthetic: 10 settings by 10 seeds, logged at full precision, with a picture each.
Every run has one spike of one row, and the table counts those that the page still draws.
To keep writing cheap, the runs share their noise and each splices in a spike of its own.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from harness import header, measure, row

from deadreckon.run.journal import to_line

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--runs", type=int, default=100)
parser.add_argument("--rows", type=int, default=100_000)
parser.add_argument("--metrics", type=int, default=10, help="numbers in each row")
options = parser.parse_args()

rng = np.random.default_rng(0)
names = ["score", *(f"loss/part_{index}" for index in range(1, options.metrics))]
table = np.linspace(0, 1, options.rows)[:, None] + rng.normal(0, 0.1, (options.rows, len(names)))
rows = [{"step": n, **dict(zip(names, r, strict=True))} for n, r in enumerate(table.tolist(), 1)]
lines = [to_line(one).encode() for one in rows]
timing = "".join(to_line({"step": n, "seconds": n / 50}) for n in range(50, options.rows + 1, 50))

with tempfile.TemporaryDirectory() as scratch:
    for index in range(options.runs):
        setting, seed = divmod(index, 10)
        folder = Path(scratch, "runs", f"lr={setting}", f"seed-{seed}")
        (folder / "media").mkdir(parents=True)
        provenance = {"format": 1, "seed": seed, "launches": []}
        (folder / "provenance.json").write_text(json.dumps(provenance))
        (folder / "config.json").write_text(json.dumps({"env": "synthetic", "lr": setting}))
        (folder / "timing.jsonl").write_text(timing)
        at = rng.integers(options.rows - 1)
        spike = to_line(rows[at] | {"score": 50.0}).encode()
        (folder / "metrics.jsonl").write_bytes(b"".join([*lines[:at], spike, *lines[at + 1 :]]))
        noise = rng.integers(256, size=(300, 400, 3), dtype=np.uint8)
        PIL.Image.fromarray(noise).save(folder / "media" / "picture-1.png", compress_level=0)
    size = sum(path.stat().st_size for path in Path(scratch).rglob("metrics.jsonl"))
    cost = measure(sys.executable, "-m", "deadreckon", "report", "runs", cwd=scratch)
    page = Path(scratch, "report.html").read_bytes()

# The first chart is the score's, and its heights count from the top of a square of side 1000.
paths = re.findall(rb'class="run" d="M([\d ]+)', page)[: options.runs]
spikes = sum(min(map(int, path.split()[1::2])) < 100 for path in paths)
header("Runs", "Rows", "Metrics", "Journals, MB", "CPU-s", "Peak MB", "Page, MB", "Spikes drawn")
shape = options.runs, f"{options.rows:,}", options.metrics, f"{size / 1e6:,.0f}"
row(*shape, cost.cpu_seconds, cost.megabytes, len(page) / 1e6, f"{spikes} of {options.runs}")

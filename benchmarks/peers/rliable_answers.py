"""Runs beside rliable: adds its answers, and its CPU time, to the cases in a JSON file."""

import json
import sys
import time
from pathlib import Path

import numpy as np
from rliable import library, metrics


def answer(function, scores, resamples):
    np.random.seed(0)  # rliable resamples from the global stream.
    began = time.process_time()
    points, intervals = library.get_interval_estimates(
        {"": scores}, lambda *tables: np.array([function(*tables)]), reps=resamples
    )
    seconds = round(time.process_time() - began, 3)
    return {"value": points[""].item(), "interval": intervals[""].ravel().tolist(), "cpu": seconds}


path = Path(sys.argv[1])
cases = json.loads(path.read_text())
for case in cases:
    scores, baseline = np.array(case["scores"]), np.array(case["baseline"])
    case["iqm"] = answer(metrics.aggregate_iqm, scores, 20_000)
    case["improvement"] = answer(metrics.probability_of_improvement, [scores, baseline], 5_000)
path.write_text(json.dumps(cases))

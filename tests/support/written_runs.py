"""Run folders with chosen contents, written directly, because a real `Run` takes much longer."""

import json
from pathlib import Path

from deadreckon.config.training import OffPolicyConfig
from deadreckon.run.config import plain_config
from deadreckon.run.journal import to_line


def own_run(folder, rows, *, seed=0, **config):
    """A run of a user's own loop."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "provenance.json").write_text(json.dumps({"format": 1, "seed": seed, "launches": []}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "metrics.jsonl").write_text("".join(map(to_line, rows)))
    times = [{"step": row["step"], "seconds": row["step"] / 10} for row in rows[-1:]]
    (folder / "timing.jsonl").write_text("".join(map(to_line, times)))
    return folder


def agent_run(folder, score, *, seed=0, **settings):
    """A run of `deadreckon train`, which is unfinished if its score is None."""
    config = {"agent": "muzero", **plain_config(OffPolicyConfig(seed=seed, steps=40)), **settings}
    steps = (10, 20) if score is None else (10, 20, 30, 40)
    rows = [{"step": s, "loss": 1 / s, "eval/score": (score or 1) * s / 40} for s in steps]
    folder = own_run(folder, rows, **config)
    if score is not None:
        summary = plain_config({"steps": 40, "score": score, "measure": "mean return"})
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def seeds(folder, scores, **settings):
    return [
        agent_run(f"{folder}/seed-{seed}", score, seed=seed, **settings)
        for seed, score in enumerate(scores)
    ]

"""What the benchmarks share: peers in their own environments, measured commands, and tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SEEDS = [10, 11, 12]  # No default was chosen with these. Tune with 100 and above.
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
QUIET = {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "SDL_VIDEODRIVER": "dummy"}


@dataclass
class Measured:
    cpu_seconds: float
    megabytes: float  # Peak resident memory.
    output: str


def peer_python(name):
    """The interpreter of a peer's own environment, made from peers/NAME.txt on first use."""
    home = HERE.parent / ".peers" / name
    python = home / "bin" / "python"
    if not (home / ".ready").exists():
        listed = HERE / "peers" / f"{name}.txt"
        flags = ["--no-deps"] if "--no-deps" in listed.read_text() else []
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *flags, "-r", listed], check=True)
        (home / ".ready").touch()
    return python


def measure(*command, cwd=None, env=None):
    """Run a whole command on one thread, start-up included."""
    environment = os.environ | ONE_THREAD | QUIET | (env or {})
    with tempfile.TemporaryFile("w+") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, cwd=cwd, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(f"{' '.join(words)} failed:\n{output[-3000:]}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Measured(usage.ru_utime + usage.ru_stime, megabytes, output)


def train(agent, *flags, folder=None, env=None):
    """Run `deadreckon train`, and return its summary and its cost."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(folder or scratch)
        command = sys.executable, "-m", "deadreckon", "train", agent, *flags, "--dir", folder
        measured = measure(*command, env=env)
        return json.loads((folder / "summary.json").read_text()), measured


def interleaved(contenders, rounds=5, clock=time.process_time):
    """The median seconds of each named function, taken in turns so that drift hits all alike."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            began = clock()
            work()
            times[name].append(clock() - began)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells), "|")
    sys.stdout.flush()


def header(*names):
    print()
    row(*names)
    row(*["---"] * len(names))

"""How a run came about, and the conditions under which it repeats exactly."""

import datetime
import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from deadreckon.redaction import redact_command
from deadreckon.runtime import devices, ranks
from deadreckon.types import Record
from deadreckon.version import __version__

_version = functools.cache(importlib.metadata.version)  # It takes milliseconds, at every save.


def conditions() -> Record:
    """Everything outside the config that can change a result's last bit."""
    return {
        "deadreckon": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _version(name) for name in ("numpy", "numba", "gymnasium")},
        "processor": _processor(),
        "the processor's bfloat16": devices.processor_has_bfloat16(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "threads": torch.get_num_threads(),
        "world size": ranks.world_size(),
    }


@torch.no_grad()
def math_kernels(gpus: Sequence[str] = ()) -> str:
    """The checksum of a small computation.

    A math library picks its kernels by the processor and by settings such as MKL_CBWR, which no
    version number shows.
    """
    numbers = np.random.default_rng(0).random((96, 96), np.float32) - 0.5
    results = [numbers[:32] @ numbers[:, :32], np.exp(numbers)]  # Too small to use threads.
    for device in ["cpu", *(each for each in gpus[:1] if each.startswith("cuda"))]:
        with torch.autocast(torch.device(device).type, enabled=False):
            x = torch.tensor(numbers, device=device)  # A copy, since alignment picks kernels too.
            image, filters = x.view(4, 16, 12, 12), x.view(64, 16, 3, 3)
            made = x @ x, x.tanh(), x.exp(), x.softmax(1), x.sum(), torch.conv2d(image, filters)
            results += [each.cpu().numpy() for each in made]
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()[:8]


def launch() -> Record:
    """A record of this process. It holds no environment variable and no git remote."""
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": redact_command(sys.argv),
        "git": _git(),
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "conditions": conditions(),
    }


@functools.cache
def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    model = named[1] if named else platform.machine()
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"


def _git() -> Record | None:
    """The commit of the working directory, and whether tracked files differ from it."""

    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *words]
        return subprocess.run(command, capture_output=True, timeout=10, check=True).stdout

    try:
        commit = git("rev-parse", "HEAD").decode().strip()
        # The directory may be a download, and comparing files runs the filters that it sets.
        if re.search(rb"^(local|worktree)\s+filter\.", git("config", "-l", "--show-scope"), re.M):
            return {"commit": commit, "dirty": None}
        changes = git("status", "--porcelain", "-uno", "--ignore-submodules")
    except (OSError, subprocess.SubprocessError):
        return None
    return {"commit": commit, "dirty": bool(changes)}

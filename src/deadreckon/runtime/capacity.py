"""How much memory this process can have. Asking needs no torch."""

import contextlib
import math
import os
from pathlib import Path


def host_memory() -> float:
    """The machine's memory in bytes, or the limit that a container or a scheduler has set."""
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows commits memory at once, and raises by itself.
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                limits.append(int(Path(f"/sys/fs/cgroup/{level}/memory.max").read_text()))
    return min(limits)


def keep_freed_memory() -> None:
    """Or each update would hand its activations back to the system, and fault them in again.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, to 32 MB.
    """
    bytes(30 * 2**20)

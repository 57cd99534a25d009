"""OSMesa and Triton each bring an LLVM, and a process crashes if Triton's is loaded second.

torch imports Triton, if it is installed, with its first optimizer.
"""

import contextlib
import importlib
import os
import sys


def import_triton_first() -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("triton")


def prepare_if_chosen() -> None:
    """With MUJOCO_GL=osmesa, importing MuJoCo loads OSMesa."""
    if os.environ.get("MUJOCO_GL", "").lower() == "osmesa" and "mujoco" not in sys.modules:
        import_triton_first()

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import deadreckon as dr


def test_importing_loads_no_library():
    code = "import sys, deadreckon; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "gymnasium"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["deadreckon, gymnasium", "gymnasium, deadreckon"])
def test_gymnasium_makes_our_own_environment_whichever_is_imported_first(imports):
    code = f"import {imports}; print(gymnasium.make('deadreckon/PickAndPlace').action_space.shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(3,)\n"


def test_every_public_name_loads_and_type_checkers_see_the_same_ones():
    assert all(getattr(dr, name).__doc__ for name in dr.__all__)
    source = ast.parse(Path(dr.__file__).read_text())
    typed = [alias.name for node in source.body[-1].body for alias in node.names]
    assert sorted(typed) == dr.__all__


WITHOUT_POSIX = """
import os, pkgutil, signal, sys
import filelock, gymnasium, matplotlib.figure, numba, torch._dynamo  # These know their platforms.
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
for name in ("SIGUSR1", "SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE", "SIGCHLD"):
    delattr(signal, name)
for name in ("fork", "killpg", "setsid", "sched_getaffinity", "sysconf"):
    delattr(os, name)
import deadreckon.cli
for module in pkgutil.walk_packages(deadreckon.__path__, "deadreckon."):
    if not module.name.endswith(("__main__", "meta_world", "mujoco_camera", "babyai")):
        __import__(module.name)
sys.exit(deadreckon.cli.main(["train", "dqn", "--smoke", "--no-video"]))
"""


@pytest.mark.slow
def test_nothing_needs_what_windows_lacks_in_order_to_import_or_train():
    ended = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr

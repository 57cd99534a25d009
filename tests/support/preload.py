"""What the fork server does once, on behalf of every process that it starts."""

import gc
import importlib

import numba

for name in (
    *("torch._dynamo", "gymnasium", "av", "scipy.special", "matplotlib.figure", "rich.console"),
    *("deadreckon.api", "deadreckon.cli.train", "deadreckon.train.online", "support.processes"),
):
    importlib.import_module(name)

numba.njit(lambda: 0)()  # Its first call loads all of its own implementations.
gc.freeze()  # So that no fork's collector walks, and thereby copies, all that was imported.

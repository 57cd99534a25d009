"""What the fork server imports once, on behalf of every process that it starts."""

import importlib

for name in ("torch._dynamo", "numba", "gymnasium", "av", "scipy.special", "matplotlib.figure"):
    importlib.import_module(name)

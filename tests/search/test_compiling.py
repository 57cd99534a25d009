import runpy
from pathlib import Path

KERNEL = """
from deadreckon.search.tree import entry

@entry
def double(number):
    return 2 * number
"""


def compilations():
    """Of a new copy of the kernel, which finds whatever earlier ones left on the disk."""
    double = runpy.run_path("kernel.py", run_name="__main__")["double"]
    assert double(21) == 42
    return sum(double.stats.cache_misses.values())


def test_a_kernel_is_compiled_once(monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "cache")
    Path("kernel.py").write_text(KERNEL)
    assert (compilations(), compilations()) == (1, 0)

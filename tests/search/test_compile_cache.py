import runpy
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "harm",
    [lambda _: b"", lambda old: old[:99], lambda old: old[:99] + bytes(99) + old[198:]],
    ids=["emptied", "cut", "zeroed"],
)
def test_a_damaged_cache_is_compiled_again_and_then_used(suffix, harm, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "cache")
    Path("kernel.py").write_text(KERNEL)
    assert (compilations(), compilations()) == (1, 0)
    [path] = Path().rglob(f"*.{suffix}")
    path.write_bytes(harm(path.read_bytes()))
    assert (compilations(), compilations()) == (1, 0)

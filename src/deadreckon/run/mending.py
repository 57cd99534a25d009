"""Finding and undoing damage to one byte of a file.

Checkpoints of format 1 hold two sums over the 32-bit words of each chunk of replay. They say by how
much a word has changed, and which one. Nothing writes such sums now.
"""

import hashlib
from pathlib import Path

import numpy as np

from deadreckon import files

_BLOCK = 2**14  # Words at a time, which stay in the processor's cache.
_PLACES = np.arange(_BLOCK, dtype=np.uint64)


def sums_of(content: bytes | bytearray) -> list[int]:
    """The sum of the little-endian words, and of each times its place, both modulo 2**64."""
    whole, rest = divmod(len(content), 4)
    words = np.frombuffer(content, "<u4", whole)
    plain = int.from_bytes(content[len(content) - rest :], "little")
    weighted = whole * plain
    for start in range(0, whole, _BLOCK):
        block = words[start : start + _BLOCK].astype(np.uint64)
        total = int(block.sum())
        plain += total
        weighted += start * total + int(block @ _PLACES[: len(block)])
    return [plain % 2**64, weighted % 2**64]


def mend(path: Path, checksum: str, sums: list[int]) -> bool:
    """Put one word right, in place, if that gives the file its SHA-256 back."""
    content = bytearray(path.read_bytes())
    error, weighted = (
        (now - then + 2**63) % 2**64 - 2**63
        for now, then in zip(sums_of(content), sums, strict=True)
    )
    if not error or not 0 <= (start := weighted // error * 4) < len(content):
        return False
    damaged = content[start : start + 4]
    right = (int.from_bytes(damaged, "little") - error) % 256 ** len(damaged)
    content[start : start + 4] = word = right.to_bytes(len(damaged), "little")
    if hashlib.sha256(content).hexdigest() != checksum:
        return False
    with path.open("r+b") as file:
        file.seek(start)
        file.write(word)
    files.sync(path)
    return True

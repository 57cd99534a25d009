"""Telling a lack of memory from a damaged file. torch raises a RuntimeError for either."""

import contextlib
import errno
from collections.abc import Iterator

import torch


def is_lack_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that caused it, came from a failed allocation."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return refused or "allocate memory" in str(error) or is_lack_of_memory(error.__cause__)


@contextlib.contextmanager
def naming_lack_of_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_lack_of_memory(error):
            raise MemoryError(f"Ran out of memory while {doing}. No file is damaged.") from error
        raise

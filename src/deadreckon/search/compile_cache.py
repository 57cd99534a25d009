"""numba's cache of machine code, with a checksum at the end of each file.

numba trusts its files, so a damaged one would be loaded and run. Here it is compiled again.
"""

import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from numba.core.caching import IndexDataCacheFile


def enable(dispatcher: Any) -> None:
    """Keep the function's machine code on disk, if there is a folder that numba may write to."""
    with contextlib.suppress(RuntimeError):
        dispatcher.enable_caching()
        dispatcher._cache._cache_file.__class__ = _CheckedFiles


class _CheckedFiles(IndexDataCacheFile):
    def _load_index(self) -> dict:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> object:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[BinaryIO]:
        yield (content := io.BytesIO())
        # numba reads pickles, which ignore what follows them.
        with super()._open_for_write(path) as file:
            file.write(content.getvalue() + _checksum(content.getvalue()))


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")  # From 1, or four zeros would pass.


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return content[-4:] == _checksum(content[:-4])

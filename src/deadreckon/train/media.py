"""Videos and pictures of a result, whose failure must not lose the result."""

import contextlib
import logging
from collections.abc import Iterator

from deadreckon.types import Values

_log = logging.getLogger("deadreckon")


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """Turn a failure in the block into a warning, unless it means that training has diverged."""
    try:
        yield
    except FloatingPointError:
        raise
    except Exception as error:
        _log.warning("No %s: %s", what, str(error) or repr(error))


def made(media: Values) -> Iterator[tuple[str, object]]:
    """Each of an outcome's media that can be made, with its name."""
    for name, item in media.items():
        result = None
        with optional("video" if name in ("episode", "tasks") else name):
            result = item() if callable(item) else item
        if result is not None:
            yield name, result

"""What deadreckon raises and warns about, and the wording that its messages share."""

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType

from deadreckon.redaction import redact_message

RESUMABLE = 75
"""Exit status of a run that a signal stopped: EX_TEMPFAIL, which schedulers read as "try again"."""

MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(MemoryError, RuntimeError, TypeError, ValueError),
)
"""What code raises when a file has given it values of another form than it expects."""


class InputError(ValueError):
    """Something that the caller supplied is wrong. The command line exits with status 2."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_message(str(message)))  # It may quote a setting.


class RunError(RuntimeError):
    """Training cannot go on, for a known cause. The command line exits with status 1."""

    def __init__(self, message: object = "") -> None:
        super().__init__(redact_message(str(message)))  # It may quote an environment's error.


class Stopped(SystemExit):
    """A signal asked the run to stop, and it saved. Left uncaught, it exits with status 75."""

    def __init__(self) -> None:
        super().__init__(RESUMABLE)


class InexactResumeWarning(UserWarning):
    """The run continues, but may now differ from one that never stopped."""


class CaptureWarning(UserWarning):
    """A function cannot be captured as a CUDA graph. It gives the same results, more slowly."""


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Around code that acts on the contents of `source`, which could be anything."""
    try:
        yield
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(f"{source} is not as deadreckon writes it: {error!r}.") from error


@contextlib.contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Around code that writes to `path`. A full disk's error does not name the file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the near miss if there is one."""
    options = {option.lower(): option for option in known}
    if near := difflib.get_close_matches(name.lower(), options, n=1):
        return InputError(f"Unknown {kind} {name!r}. Did you mean {options[near[0]]!r}?")
    choices = f" Choose from: {', '.join(options.values())}." if 0 < len(options) <= 20 else ""
    return InputError(f"Unknown {kind} {name!r}.{choices}")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"In your clone of deadreckon, run: pip install '.[{extra}]'"
        ) from error

"""The `deadreckon` command. Each subcommand is a module here, with a `main(arguments)`."""

import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from deadreckon.errors import RESUMABLE, InputError, RunError, unknown
from deadreckon.version import __version__

_log = logging.getLogger("deadreckon")

COMMANDS = {
    "train": "Train an agent, or continue the run that the same command began",
    "resume": "Continue the run in a folder",
    "verify": "Check that a script, once stopped, resumes exactly",
    "eval": "Score a trained policy on fresh episodes",
    "show": "Say how far a run got, and with what result",
    "sweep": "Train several seeds of every setting in a grid, or search ranges",
    "report": "Compare runs, in a table and a page that works offline",
    "arena": "Let runs and bots meet in a game for two, and rate them",
    "play": "Play a game against a trained agent, in the terminal",
    "export": "Write a trained policy as an ONNX model",
    "data": "Describe, collect or convert demonstrations",
    "plan": "Rank the plans between a start and a goal, with conformal sets",
    "list": "Name the agents",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 failed, 2 bad input, 75 stopped."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"deadreckon {__version__}" if command == "--version" else _usage())
        return 0
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        with warnings.catch_warnings():
            # One line each, without the source code that raised them.
            warnings.showwarning = lambda message, *_: _log.warning("Warning: %s", message)
            return importlib.import_module(f"deadreckon.cli.{command}").main(arguments) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The reader has left.
        return 1
    except (InputError, RunError, OSError, MemoryError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return RESUMABLE


def _usage() -> str:
    rows = "\n".join(f"  {name:<8}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: deadreckon COMMAND ...\n\n{rows}\n\n"
        "Start with 'deadreckon train muzero'. Every command takes --help."
    )

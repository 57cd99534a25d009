"""How results read in a terminal."""

import os
import shlex
from pathlib import Path

from deadreckon.types import Record


def score_line(result: Record) -> str:
    """Such as "Score 493.2 (95% interval 489.1 to 497.3), the mean return over 100 episodes"."""
    line = f"Score {number(result['score'])}"
    if result.get("interval"):
        low, high = map(number, result["interval"])
        line += f" (95% interval {low} to {high})"
    line += f", the {result['measure']}." if result.get("measure") else "."
    if str(result.get("measure")).startswith("action error"):
        for name in "the mean chunk", "holding still":
            if isinstance(error := result.get(f"error_of_{name.replace(' ', '_')}"), float):
                verdict = "loses to" if error < result["score"] else "beats"
                line += f" It {verdict} {name} ({number(error)})."
    return printable(line)


def number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def printable(text: object) -> str:
    """Text from a file, with the characters that would steer a terminal spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def typed(path: Path) -> str:
    """A path as someone would type it in a shell, from the working directory."""
    short = os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
    return shlex.quote(printable(short))

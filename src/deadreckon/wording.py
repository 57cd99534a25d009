"""How numbers, lists, paths and other people's text read in a terminal, a page or a figure."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

BASELINES = {"mean_chunk": "error_of_the_mean_chunk", "holding_still": "error_of_holding_still"}
"""The predictors that learn nothing, each with the metric that has its action error."""

_BEYOND_ASCII = re.compile(r"[^ -~]")


def printable(text: object) -> str:
    """Text from a file, with the characters that would steer a terminal spelled out."""
    return _BEYOND_ASCII.sub(lambda found: repr(found[0])[1:-1], str(text))


def label(value: object, limit: int = 200) -> str:
    """Any value as one line of visible text. A long one keeps both of its ends."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
    return printable(text)


def typed(path: Path) -> str:
    """A path as someone would type it in a shell, from the working directory."""
    short = os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)
    return shlex.quote(printable(short))


def number(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"


def amount(value: float) -> str:
    """Four significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def tick(value: float) -> str:
    """A short form for an axis, such as 250k."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(things: Iterable[object], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    names = [*map(str, things)]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ("; " if any("," in name for name in names) else ", ").join(names[:limit]) + more


def baseline_errors(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Those of the `BASELINES` that `metrics` has, under names such as "holding still"."""
    found = (key for key in BASELINES.values() if isinstance(metrics.get(key), float))
    return {key.removeprefix("error_of_").replace("_", " "): metrics[key] for key in found}


def score_line(result: Mapping[str, Any]) -> str:
    """Such as "Score 493.2 (95% interval 489.1 to 497.3), the mean return over 100 episodes"."""
    line = f"Score {number(result['score'])}"
    if result.get("interval"):
        low, high = map(number, result["interval"])
        line += f" (95% interval {low} to {high})"
    line += f", the {result['measure']}." if result.get("measure") else "."
    if str(result.get("measure")).startswith("action error"):
        for name, error in baseline_errors(result).items():
            verdict = "loses to" if error < result["score"] else "beats"
            line += f" It {verdict} {name} ({number(error)})."
    return printable(line)

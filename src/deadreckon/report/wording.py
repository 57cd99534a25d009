"""How numbers and other people's text read in a page or a figure."""

import json
import re

_INVISIBLE = re.compile(r"[^ -~]")


def label(value: object, limit: int = 200) -> str:
    """Any value as one line of visible text. A long one keeps both of its ends."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
    return _INVISIBLE.sub(lambda found: repr(found[0])[1:-1], text)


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


def some(names: list[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ("; " if any("," in name for name in names) else ", ").join(names[:limit]) + more

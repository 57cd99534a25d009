"""Fields of the demonstrations under the names that an environment gives them."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from deadreckon.data.demos.episodes import Episode, fields_of
from deadreckon.data.demos.views import Concatenated, Mapped
from deadreckon.errors import InputError, unknown

_PART = re.compile(r"\s*(.+?)\s*(?:\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\])?\s*")


class Part(NamedTuple):
    """A field of the data, or a slice of its last axis."""

    field: str
    span: slice | None

    def of(self, values: np.ndarray) -> np.ndarray:
        return values if self.span is None else values[..., self.span]


def parse_renames(renames: Iterable[str]) -> list[tuple[str, list[Part]]]:
    """Each new name with its parts, from such as "img=pixels" and "pose[:3]+grip=state"."""
    parsed = []
    for text in renames:
        old, _, new = (side.strip() for side in text.rpartition("="))
        parts = [_PART.fullmatch(part) for part in old.split("+")]
        if not (new and all(parts)):
            raise InputError(f"rename takes OLD=NEW, such as 'state[:2]=agent_pos', not {text!r}.")
        parsed.append((new, [_part(*found.groups()) for found in parts if found]))
    return parsed


def applicable(renames: Iterable[str], fields: Collection[str]) -> list[str]:
    """Those whose old names are all among `fields`."""
    pairs = ((text, parse_renames([text])[0][1]) for text in renames)
    return [text for text, parts in pairs if all(part.field in fields for part in parts)]


def renamed(episodes: Sequence[Episode], renames: Iterable[str]) -> list[Episode]:
    """A field that is used whole loses its old name. One that is sliced also stays as it was."""
    parsed, fields = parse_renames(renames), fields_of(episodes)
    for part in (part for _, parts in parsed for part in parts):
        if part.field not in fields:
            raise unknown("field", part.field, fields)
        shape = fields[part.field].shape
        if part.span and not (len(shape) == 1 and range(shape[0])[part.span]):
            raise InputError(f"That slice of {part.field!r} does not fit its shape, {list(shape)}.")
    for part in (part for _, parts in parsed if len(parts) > 1 for part in parts):
        if fields[part.field].is_image:
            raise InputError(f"rename joins vectors, and {part.field!r} is a camera.")
    return [_renamed(episode, parsed) for episode in episodes] if parsed else list(episodes)


def _renamed(episode: Episode, renames: Sequence[tuple[str, list[Part]]]) -> Episode:
    old, usable = episode.columns, dict[str, list[Part]]()
    for new, parts in renames:  # Data sets may each have their own name for one thing.
        if all(part.field in old for part in parts) and usable.setdefault(new, parts) != parts:
            raise InputError(f"rename makes two fields of {episode} that are both called {new!r}.")
    moved = {part.field for parts in usable.values() for part in parts if not part.span}
    columns = {name: column for name, column in old.items() if name not in moved}
    names, turned = dict(episode.names), set(episode.turned)
    for new, parts in usable.items():
        pieces = [Mapped(old[p.field], p.of) if p.span else old[p.field] for p in parts]
        columns[new] = pieces[0] if len(pieces) == 1 else Concatenated(pieces)
        known = [episode.names.get(p.field, ())[p.span or slice(None)] for p in parts]
        names[new] = sum(known, ()) if all(known) else ()
        turned = turned | {new} if parts[0].field in episode.turned else turned - {new}
    extras = episode.extras.difference(usable)
    return dataclasses.replace(
        episode, columns=columns, names=names, turned=frozenset(turned), extras=extras
    )


def _part(field: str, start: str | None, stop: str | None) -> Part:
    ends = [end and int(end) for end in (start, stop)]
    return Part(field, slice(*ends) if start or stop else None)

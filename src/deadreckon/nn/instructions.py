"""Instructions as the vectors that a policy is conditioned on."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from deadreckon.errors import InputError, unknown
from deadreckon.nn.language import embed_tasks
from deadreckon.types import Record, Spec

_COUNTED = ("words", "one-hot", "none")  # These need no model: a vector counts tokens.
_WIDEST = 2**16
_PLACEHOLDER = "do something"  # What a text model reads where an episode has no instruction.


def describe(encoder: str, texts: Iterable[str], earlier: Spec, ordered: bool = True) -> Record:
    """What `Instructions` is built from, besides its encoder.

    The tokens of an `earlier` policy keep their places. With `ordered`, instructions that have the
    same words are told apart by tokens for where those words stand.
    """
    known = list(dict.fromkeys(texts))
    found = [token for text in known for token in _tokens(encoder, text, placed=False)]
    if ordered and encoder == "words":
        found += _telling_apart([*earlier.get("known", ()), *known])
    tokens = list(dict.fromkeys([*earlier.get("tokens", ()), *found]))
    width = len(tokens) if encoder in _COUNTED else embed_tasks([_PLACEHOLDER], encoder).shape[1]
    return {"known": known, "tokens": tokens, "width": max(1, width)}


class Instructions(nn.Module):
    """The vectors of the known instructions are saved, so acting on those needs no text model."""

    table: torch.Tensor
    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, encoder: str, known: list[str], tokens: list[str], width: int) -> None:
        super().__init__()
        if width > max(len(tokens), _WIDEST):
            raise InputError(f"No text encoder gives {width:,} numbers for an instruction.")
        self.encoder, self.width = encoder, width
        self._tokens = {token: column for column, token in enumerate(tokens)}
        self.numbers = {text: number for number, text in enumerate(known)}
        self._others: dict[str, torch.Tensor] = {}
        self.register_buffer("table", torch.zeros(len(known), width))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, earlier: "Instructions | None" = None) -> None:
        """Fill the table. A text model's vectors all point nearly one way, so they are centred."""
        raw = self._embed(list(self.numbers))
        if self.encoder not in _COUNTED:
            spread = (raw - raw.mean(0)).norm(dim=1).mean() if len(raw) > 1 else raw.norm()
            self.centre.copy_(earlier.centre if earlier else raw.mean(0))
            self.scale.copy_(earlier.scale if earlier else spread.clamp(min=1e-6))
        self.table.copy_((raw - self.centre) / self.scale)

    def forward(self, texts: Sequence[str]) -> torch.Tensor:
        return torch.stack([self._vector(text.strip()) for text in texts])

    def check(self, text: str | None) -> None:
        """For a user's instruction: warn of words that training never saw, which are ignored."""
        if not isinstance(text, str | None):
            raise InputError(f"An instruction is text, and not {text!r}.")
        words = words_of(text) if text and self.encoder == "words" else []
        if strange := [word for word in words if word not in self._tokens]:
            warnings.warn(f"The policy ignores words that it never saw: {strange}.", stacklevel=3)

    def _vector(self, text: str) -> torch.Tensor:
        if text in self.numbers:
            return self.table[self.numbers[text]]
        if text not in self._others:
            if self.encoder == "one-hot":
                raise unknown("instruction", text, self.numbers)
            if not text and self.encoder != "none":
                raise InputError("The instruction is blank.")
            self._others[text] = self._embed([text])[0]
        return (self._others[text].to(self.centre.device) - self.centre) / self.scale

    def _embed(self, texts: list[str]) -> torch.Tensor:
        if self.encoder not in _COUNTED:
            return embed_tasks([text or _PLACEHOLDER for text in texts], self.encoder)
        counts = torch.zeros(len(texts), self.width)
        for row, text in zip(counts, texts, strict=True):
            for token in _tokens(self.encoder, text):
                if token in self._tokens:
                    row[self._tokens[token]] += 1
        return nn.functional.normalize(counts, dim=1)


def words_of(text: str) -> list[str]:
    """The tokens of the bag-of-words encoder."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def _tokens(encoder: str, text: str, placed: bool = True) -> list[str]:
    if encoder == "words":
        return words_of(text) + _placed(text) * placed
    return [text] if encoder == "one-hot" else []


def _placed(text: str) -> list[str]:
    return [f"{word}@{place}" for place, word in enumerate(words_of(text))]


def _telling_apart(texts: Iterable[str]) -> list[str]:
    """A bag of words alone gives "red on blue" and "blue on red" one vector."""
    alike = defaultdict(list)
    for text in texts:
        alike[tuple(sorted(words_of(text)))].append(_placed(text))
    places = (tokens for group in alike.values() for tokens in zip(*group, strict=True))
    return [token for tokens in places if len({*tokens}) > 1 for token in tokens]

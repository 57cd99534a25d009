"""Keeping secrets out of whatever is stored, sent to a tracker or said in a message.

A secret is known by its name (`api_key`), by its place in a URL, by the prefix that its issuer
gives it, or by being the value of another secret, as when OmegaConf has filled in `${db.password}`.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

_NAME = re.compile(
    r"(.*_)?(secrets?|pass(word|wd|phrase)|credentials?|auth|authorization|cookie"
    r"|(api|access|auth|secret|private|licen[cs]e|hf|wandb|openai)_?(key|token)"
    # A language model's special tokens are ordinary settings.
    r"|(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!start_)(?<!end_)(?<!stop_)token)"
)
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s'\":]+:(?!\d+/)[^\s'\",]+(?=@)"  # A password may have a slash.
    r"|(?<=://)[^/\s'\"]+(?=@)"  # A URL's user may itself be a token.
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|(?<=[?&]sig=)[^&\s'\"]+|(?<=Signature=)[^&\s'\"]+|(?<=[?&]key=)[^&\s'\"]+"
    r"|\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,})"
)
_NAMING = re.compile(r"(?<![\w.-])([\w.-]+)(?:=|[\"']: ?(?=[\"']))")  # name=, or "name": "
_VALUE = re.compile(r"""(?<=")(\\.|[^"\\])+|(?<=')(\\.|[^'\\])+|[^\s&;,)'"]+""")
_VARIABLE = re.compile(r".*_(KEY|PASS|PAT|PWD)")  # As settings, these are seldom secret.
_ORDINARY = re.compile(r".{0,5}|[A-Za-z]{,15}|<redacted>")  # Hidden only where they are named.
_met: set[str] = set()


@functools.lru_cache(4096)
def is_secret(name: str) -> bool:
    """Whether a setting, flag or variable is named like one whose value must not be shown."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name)
    return bool(_NAME.fullmatch(words.lower()))


def redact(value: Any) -> Any:
    """Nested dicts, lists and tuples with `REDACTED` in place of every secret."""
    own = {*_named_secrets(value)}
    _met.update(own)
    return _redact(value, own | _in_variables())


def redact_message(text: str) -> str:
    """It also hides the secrets of any config so far, which an environment's error may quote."""
    return _redact_text(text, _met | _in_variables())


def redact_command(words: list[str]) -> list[str]:
    """A command line, in which a secret may also be the word after its flag."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and is_secret(before):
            word = REDACTED
        elif equals and re.fullmatch(r"[\w.+-]+", name):
            word = f"{name}={REDACTED if is_secret(name) else redact_message(value)}"
        shown.append(redact_message(word))
    return shown


def could_be(redacted: object, value: object) -> bool:
    """Whether `value` equals `redacted`, but for what was taken out of that."""
    if isinstance(redacted, str) and isinstance(value, str) and REDACTED in redacted:
        first, *_, last = redacted.split(REDACTED)
        around = value.startswith(first) and value.endswith(last)
        return around and all(part in value for part in redacted.split(REDACTED))
    return redacted in (value, REDACTED)


def _hides(name: object, value: object) -> bool:
    """A switch such as `use_auth_token=True` is no secret, and a number only as a password."""
    if not (isinstance(name, str) and is_secret(name)):
        return False
    if isinstance(value, dict | list | tuple):
        return any(_hides(name, x) for x in (value.values() if isinstance(value, dict) else value))
    if isinstance(value, int | float):
        return not isinstance(value, bool) and "pass" in name.lower()
    return isinstance(value, str | bytes) and bool(value)


def _in_variables() -> set[str]:
    values = [v for name, v in os.environ.items() if is_secret(name) or _VARIABLE.fullmatch(name)]
    return {*_named_secrets(values, is_hidden=True)}


def _named_secrets(value: object, is_hidden: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _named_secrets(item, _hides(name, item))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_secrets(item, is_hidden)
    elif is_hidden and isinstance(value, str) and not _ORDINARY.fullmatch(value):
        yield value


def _redact(value: Any, known: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {k: REDACTED if _hides(k, v) else _redact(v, known) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_redact(item, known) for item in value)
    if isinstance(value, str) and (hidden := _redact_text(value, known)) != value:
        return hidden
    return value


def _redact_text(text: str, known: Collection[str]) -> str:
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            hidden = _redact(parsed := json.loads(text), known)
            return text if hidden == parsed else json.dumps(hidden)
    for secret in sorted(known, key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", REDACTED, text)
    for naming in reversed([*_NAMING.finditer(text)]):
        start = naming.end() + text.startswith(("'", '"'), naming.end())
        if is_secret(naming[1]) and (value := _VALUE.match(text, start)):
            is_switch = value[0].lower() in ("true", "false", "none", "null")
            text = text if is_switch else text[:start] + REDACTED + text[value.end() :]
    return _IN_TEXT.sub(REDACTED, text)

"""Settings in YAML, TOML and JSON, as people type them."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path

import yaml

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.types import Json, Record

BYTES, VALUES, DEPTH = 100_000, 100_000, 20


def number(text: str) -> int | float:
    """A number as people type it, such as 010, .5, 1e-3 or 10_000. Raises ValueError."""
    try:
        return int(text, 0 if re.match("[-+]?0[xob]", text) else 10)
    except ValueError:
        return float(text)


class _Loader(yaml.SafeLoader):
    """With the numbers of YAML 1.2. To PyYAML, 1e-3 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in forms if not tag.endswith(("int", "float", "stamp"))]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DECIMAL = r"(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_NUMBER = re.compile(rf"[-+]?({_DECIMAL}|0x[\da-fA-F]+|0o[0-7]+|0b[01]+)$")
_NOT_FINITE = re.compile(r"([-+]?\.inf|\.nan)$", re.IGNORECASE)
_Loader.add_implicit_resolver("!number", _NUMBER, [*"-+.0123456789"])
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _NOT_FINITE, [*"-+."])
_Loader.add_constructor("!number", lambda loader, node: number(str(node.value)))


def read_settings(path: files.PathLike, agent: str | None = None) -> Record:
    """The settings in a file. A run's config.json also names its agent, which must be `agent`."""
    parsers: dict[str, Callable[[str], Json]]
    parsers = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": tomllib.loads, ".json": _json}
    if (parse := parsers.get(Path(path).suffix.lower())) is None:
        raise InputError(f"Cannot tell the format of {path}. End it in .yaml, .toml or .json.")
    text = files.read_text(path, BYTES)
    try:
        values = parse(text) if text.strip() else None
    except RecursionError:
        raise files.too_deep(path, DEPTH) from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"Cannot parse {path}{where}: {error.problem}.") from error
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot parse {path}: {' '.join(str(error).split())}") from error
    files.check_depth(values, path, DEPTH)
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold named settings, such as 'steps: 1000' in YAML.")
    if agent and values and values.pop("agent", agent) != agent:
        raise InputError(f"{path} is a config for another agent than {agent}.")
    return values or {}


def parse_yaml(text: str) -> Json:
    """Like `yaml.safe_load`, but it first counts what the aliases would unfold to."""
    pending, seen = [yaml.compose(text, _Loader)], 0
    while pending:
        node, seen = pending.pop(), seen + 1
        if seen + len(pending) > VALUES:
            raise ValueError(f"its aliases unfold to more than {VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            _check_distinct(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            pending += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
    try:
        return yaml.load(text, _Loader)
    except (AttributeError, LookupError) as error:  # PyYAML's answer to the likes of "!!bool x".
        raise ValueError("a value does not fit its tag") from error


def _json(text: str) -> Json:
    def table(pairs: list[tuple[str, Json]]) -> Record:
        _check_distinct(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(text, object_pairs_hook=table)


def _check_distinct(keys: Iterable[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"{key!r} is set twice")
        seen.add(key)

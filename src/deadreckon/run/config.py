"""Any config as plain JSON, so that it can be stored, hashed and compared."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import json
import math
import os
import re
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from deadreckon import files
from deadreckon.errors import InputError
from deadreckon.redaction import REDACTED, could_be, redact
from deadreckon.types import Record, Settings


def plain_config(config: object) -> Record:
    """A dataclass, dict, argparse namespace, OmegaConf, ConfigDict or absl flags as plain JSON.

    A callable keeps its name, and any other object its description. Secrets are redacted.
    """
    try:
        plain = plain_value(config)
    except RecursionError:
        raise InputError("The config contains itself, so it cannot be stored.") from None
    files.check_depth(plain, "The config", files.DEPTH // 2)
    if not isinstance(plain, dict):
        raise InputError(f"A config has named settings, and this is a {type(config).__name__}.")
    return redact(plain)


def config_hash(config: object) -> str:
    """A short digest of a config, equal across processes, sources and key orders."""
    text = json.dumps(plain_config(config), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def flatten(tree: Settings) -> Record:
    """Nested settings under joined names: {"a": {"b": 1}} becomes {"a.b": 1}."""
    flat: Record = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat |= {f"{key}.{k}": v for k, v in flatten(value).items()}
        else:
            flat[key] = value
    return flat


def is_among(key: str, names: Iterable[str]) -> bool:
    """Whether a dotted name is one of `names`, or lies in a group that is."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def refuse_redacted(settings: Settings) -> None:
    """Raise if settings that were stored are about to be used as if they were whole."""
    for name, value in flatten(plain_value(settings)).items():
        if REDACTED in str(value):
            setting = "env_kwargs" if name.startswith("env_kwargs.") else name
            raise InputError(
                f"{name} holds a secret or a local path, so it was not stored. Give {setting} "
                f"again, as --{setting.replace('_', '-')} or in Python."
            )


def differences(old: Settings, new: Settings, skip: Collection[str]) -> list[str]:
    """One phrase for each setting that differs, leaving out the names and groups in `skip`.

    A secret is never shown, and never differs.
    """
    before, after = flatten(redact(old)), flatten(redact(new))

    def shown(settings: Record, key: str) -> str:
        return json.dumps(settings[key]) if key in settings else "not set"

    return [
        f"{key} was {shown(before, key)} and is now {shown(after, key)}"
        for key in before | after
        if not could_be(before.get(key, ...), after.get(key, ...)) and not is_among(key, skip)
    ]


def plain_value(value: object) -> Any:
    """Any value as strict JSON, secrets and all. A float that is not finite becomes text."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, functools.partial):
        return plain_value({"function": value.func, "args": value.args, **value.keywords})
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = _from_library(value)
    if isinstance(value, Mapping):
        return _plain_mapping(value)
    if isinstance(value, set | frozenset):
        return sorted((plain_value(item) for item in value), key=json.dumps)
    if isinstance(value, list | tuple | range):
        return [plain_value(item) for item in value]
    if hasattr(value, "tolist"):
        return plain_value(value.tolist())
    if repr(value) == object.__repr__(value) and (settings := _attributes(value)):
        return {"type": plain_value(type(value)), **_plain_mapping(settings)}
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # Addresses differ between processes.


def _plain_mapping(mapping: Mapping) -> Record:
    plain = {}
    for key, item in mapping.items():
        name = str(plain_value(key))
        if name in plain:
            raise InputError(f"Two keys of the config both read {name!r} as text. Rename one.")
        plain[name] = plain_value(item)
    return plain


def _attributes(value: object) -> Record:
    """The public data of an object, including what its class holds."""
    public: Iterable[str] = (name for name in dir(value) if not name.startswith("_"))
    found = {name: getattr(value, name, None) for name in public}
    return {name: item for name, item in found.items() if not isinstance(item, types.MethodType)}


def _from_library(value: Any) -> object:
    """The contents of a config container. No library is imported for the sake of asking."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    if (flags := sys.modules.get("absl.flags")) and isinstance(value, flags.FlagValues):
        # absl's own flags, such as --verbosity, are not the experiment's settings.
        return {
            flag.name: flag.value
            for module, defined in value.flags_by_module_dict().items()
            for flag in defined
            if not module.startswith("absl.")
        }
    for method in ("to_dict", "model_dump", "_asdict"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value

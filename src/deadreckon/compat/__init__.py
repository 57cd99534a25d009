"""Every migration of what earlier releases stored. Nothing outside this package knows of them.

A config, a checkpoint and a policy each say which schema they follow, and one that does not say
follows schema 0. Each is upgraded in memory as it is read, and whatever is written has today's
names. A run keeps the settings that it began with.
"""

from collections.abc import Mapping
from typing import Any

from deadreckon.errors import InputError
from deadreckon.types import Record, Settings, Spec, StateDict

SCHEMA = 3
"""Raise it, and add a step to each function below, when a name that is stored changes."""


def upgrade_config(agent: str, stored: Settings) -> Record:
    """The config of a run or of a policy, with today's settings."""
    from deadreckon.compat import configs

    config = dict(stored)
    if _schema(config) < 1:
        config = configs.to_schema_1(agent, config)
    if _schema(stored) < 2:
        config = configs.to_schema_2(agent, config)
    if _schema(stored) < 3:
        config = configs.to_schema_3(agent, config)
    return config | {"schema": SCHEMA}


def upgrade_checkpoint(config: Settings, parts: Mapping[str, Any]) -> Mapping[str, Any]:
    """The states of a checkpoint's parts. `config` is the run's, as it is today."""
    from deadreckon.compat import checkpoints, configs, imitation

    schema = _schema(parts.get("driver", {}))
    if schema < 1:
        parts = checkpoints.to_schema_1(config, dict(parts))
    if schema < 2 and config["agent"] in configs.IMITATING:
        parts = imitation.upgrade_checkpoint(config, dict(parts))
    return parts


def upgrade_policy(record: Record, weights: StateDict) -> tuple[Spec, StateDict]:
    """A spec's "untrained" has the starts of the names of weights that the policy never had."""
    from deadreckon.compat import configs, imitation

    agent, spec = record["agent"], record["spec"]
    if agent == "sac" and not any(name.startswith("critics.") for name in weights):
        encoder = {f"critics.{k}": v for k, v in weights.items() if k.startswith("features.")}
        return {**spec, "untrained": ["critics."]}, weights | encoder
    if agent in configs.IMITATING and "views" not in spec:
        return imitation.upgrade_spec(record), imitation.upgrade_weights(record["config"], weights)
    return spec, weights


def upgrade_summary(summary: Record) -> Record:
    """Before a summary said which way is better, the scores that should be low were all errors."""
    return {"lower_is_better": "error" in str(summary.get("measure")), **summary}


def _schema(record: Mapping[str, Any]) -> int:
    schema = record.get("schema", 0)
    if type(schema) is not int or schema > SCHEMA:
        raise InputError(
            f"This was stored with schema {schema!r}, and this release reads up to {SCHEMA}. "
            "Upgrade deadreckon."
        )
    return schema

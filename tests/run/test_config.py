import argparse
import dataclasses
import enum
import functools
import json
import math
import subprocess
import sys
from pathlib import Path

import ml_collections
import numpy as np
import pytest
import torch
from absl import flags
from omegaconf import OmegaConf

import deadreckon as dr


@dataclasses.dataclass
class Settings:
    lr: float = 0.1
    sizes: tuple = (1, 2)


def absl_flags():
    values = flags.FlagValues()
    flags.DEFINE_float("lr", 0.5, "", flag_values=values)
    flags.DEFINE_multi_integer("sizes", [1, 2], "", flag_values=values)
    values(["program", "--lr=0.1"])
    return values


SOURCES = {
    "dataclass": Settings,
    "dict": lambda: {"sizes": [1, 2], "lr": 0.1},
    "argparse": lambda: argparse.Namespace(lr=0.1, sizes=(1, 2)),
    "omegaconf": lambda: OmegaConf.create({"lr": 0.1, "sizes": [1, "${oc.decode:'2'}"]}),
    "ml_collections": lambda: ml_collections.ConfigDict({"lr": 0.1, "sizes": (1, 2)}),
    "absl": absl_flags,
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_json_and_hash(source):
    config = SOURCES[source]()
    assert dr.plain_config({"inner": config}) == {"inner": {"lr": 0.1, "sizes": [1, 2]}}
    assert dr.config_hash(config) == dr.config_hash(Settings())
    assert dr.config_hash(config) != dr.config_hash(Settings(lr=0.2))


def test_no_value_is_dropped():
    class Schedule:
        def __init__(self):
            self.warmup = 5

    config = {
        "path": Path("a"),
        "flag": np.bool_(True),
        "array": np.eye(2, dtype=int),
        "tensor": torch.ones(1),
        "mode": enum.Enum("Mode", "FAST").FAST,
        "class": torch.nn.ReLU,
        "layer": torch.nn.LeakyReLU(0.2),
        "partial": functools.partial(math.isclose, rel_tol=0.5),
        "dtype": torch.float16,
        "limit": math.inf,
        3: None,
        "object": Schedule(),
    }
    plain = json.loads(json.dumps(dr.plain_config(config), allow_nan=False))
    assert plain.pop("object")["warmup"] == 5
    assert plain == {
        "path": "a",
        "flag": True,
        "array": [[1, 0], [0, 1]],
        "tensor": [1.0],
        "mode": "FAST",
        "class": "torch.nn.modules.activation.ReLU",
        "layer": "LeakyReLU(negative_slope=0.2)",
        "partial": {"function": "math.isclose", "args": [], "rel_tol": 0.5},
        "dtype": "torch.float16",
        "limit": "Infinity",
        "3": None,
    }


def test_the_hash_is_equal_across_processes():
    config = "{'set': set('abcde'), 'object': object(), 'function': lambda: 0}"
    code = f"import deadreckon as dr; print(dr.config_hash({config}))"
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(3)}) == 1


def test_a_config_that_cannot_be_stored_says_why():
    loop = {}
    loop["self"] = loop
    for config, message in [(loop, "itself"), ([1], "list"), ({1: 0, "1": 0}, "both read")]:
        with pytest.raises(dr.InputError, match=message):
            dr.plain_config(config)

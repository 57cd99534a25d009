"""Where the task files are, from the config file that a test writes."""

import os
from pathlib import Path

import yaml


def get_libero_path(key):
    return yaml.safe_load(Path(os.environ["LIBERO_CONFIG_PATH"], "config.yaml").read_text())[key]

"""Where the task files are, from a config file. Without one, the import asks a question."""

import os
from pathlib import Path

import yaml

config_file = Path(os.environ["LIBERO_CONFIG_PATH"], "config.yaml")
if not config_file.exists():
    assert input("A folder of your own for data sets? ") == "n"
    config_file.write_text("bddl_files: scenes\ninit_states: init")


def get_libero_path(key):
    return yaml.safe_load(config_file.read_text())[key]

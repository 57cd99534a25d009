from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.agents.muzero.recipes import MUZERO
from deadreckon.cli.flags import typed_settings


def from_file(name, content, *flags):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return MUZERO.configure(typed_settings("muzero", MUZERO.defaults, list(flags), Path(name)))


def test_flags_beat_the_file_which_beats_tuned_values_which_beat_defaults():
    tuned = MUZERO.tuned["OpenSpiel/2048"]
    config = from_file("a.yaml", "env: Acrobot-v1\nwarmup: 1\nsteps: 2", "--steps", "3")
    assert (config.lr, config.warmup, config.steps) == (MUZERO.defaults.lr, 1, 3)
    config = from_file("a.yaml", "env: Acrobot-v1\nwarmup: 1", "--env", "OpenSpiel/2048")
    assert (config.discount, config.warmup) == (tuned["discount"], 1)
    assert tuned["discount"] != MUZERO.defaults.discount


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "lr: 3e-4\r\nsteps: 1e4\r\nsearch:\r\n  simulations: 7\r\n"),
        ("a.YML", "lr: 0.0003\nsteps: 10_000\nsearch.simulations: 7"),
        ("a.toml", "lr = 3e-4\r\nsteps = 10_000\r\n[search]\r\nsimulations = 7\r\n"),
        ("a.json", '{"agent": "muzero", "lr": 3e-4, "steps": 1e4, "search": {"simulations": 7}}'),
    ],
)
def test_config_files_work_as_people_type_and_save_them(name, text, encoding):
    config = from_file(name, text.encode(encoding))
    assert (config.lr, repr(config.steps), config.search.simulations) == (3e-4, "10000", 7)


def test_yaml_has_the_same_numbers_at_any_depth_and_an_empty_group_is_empty():
    text = "seed: 010\nsearch:\nenv_kwargs:\n  a: [1e-3, 010, -.5, 0x1F, 1:30, 2024-01-02, '010']"
    config = from_file("a.yaml", text)
    assert (config.seed, config.search) == (10, MUZERO.configure({}).search)
    assert config.env_kwargs == {"a": [0.001, 10, -0.5, 31, "1:30", "2024-01-02", "010"]}


def test_a_whole_number_may_have_an_exponent_or_come_from_numpy():
    assert repr(from_file("a.yaml", "", "--steps", "1e6").steps) == "1000000"
    config = MUZERO.configure({"steps": np.int64(7), "lr": np.float32(0.5)})
    assert (repr(config.steps), repr(config.lr)) == ("7", "0.5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search: {simulation: 7}", "Did you mean 'search.simulations'"),
        ("steps: 1.5", "steps must be a whole number"),
        ("steps: yes", "steps must be a whole number"),
        ("wandb: {tags: [a, 1]}", "tags must be text, not 1"),
        ("search: 3", "group of settings"),
        ("wandb: {mode: ofline}", "Did you mean 'offline'"),
        ("agent: dqn", "another agent"),
        ("- 1", "named settings"),
        ("steps: [", "Cannot parse"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(text, message):
    with pytest.raises(dr.InputError, match=message):
        from_file("a.yaml", text)

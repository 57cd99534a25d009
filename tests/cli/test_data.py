import json
from pathlib import Path

import h5py
import pytest

from support.demonstrations import SAMPLES, libero

LEFT = "support.demonstrations:Left-v0"


@pytest.mark.parametrize("name", ["lerobot-2.1", "lerobot-3.0", "minari"])
def test_info_counts_what_is_there(cli, name):
    facts = json.loads(cli("data", "info", SAMPLES / name, "--json").out)
    assert (facts["episodes"], facts["steps"]) == (3, 18)
    assert facts["fields"]["front"] == {"shape": [32, 48, 3], "dtype": "uint8", "episodes": 3}
    assert facts["instructions"] == {"open the drawer": 2, "stack the cups": 1}


def test_info_describes_procedures_too(cli, public_data):
    assert (
        json.loads(cli("data", "info", public_data / "50salads/fold1", "--json").out)["videos"]
        == 50
    )
    assert "Videos        50" in cli("data", "info", public_data / "50salads/fold1").out


def test_info_does_not_let_an_instruction_steer_the_terminal(cli):
    out = cli("data", "info", libero("task.hdf5", "open\x1b[2J it")).out
    assert "open\\x1b[2J it: 3" in out


def test_collect_records_an_expert_and_overwrites_nothing(cli):
    command = "data", "collect", LEFT, "--episodes", 4, "--out", "new/left.hdf5"
    assert cli(*command, "--instruction", "west").status == 0
    before = Path("new/left.hdf5").read_bytes()
    facts = json.loads(cli("data", "info", "new", "--json").out)
    assert (facts["format"], facts["instructions"]) == ("robomimic", {"west": 4})
    assert "exists" in cli(*command).err
    assert Path("new/left.hdf5").read_bytes() == before


def test_collect_writes_lerobot_and_replaces_it_only_when_asked(cli):
    command = "data", "collect", LEFT, "--format", "lerobot", "--out", "left"
    assert cli(*command, "--episodes", 3).status == 0
    assert "--overwrite" in cli(*command, "--episodes", 2).err
    assert cli(*command, "--episodes", 2, "--overwrite").status == 0
    facts = json.loads(cli("data", "info", "left", "--json").out)
    assert (facts["format"], facts["fps"], facts["notes"]) == ("LeRobot 3.0", [5], [])
    assert facts["instructions"] == {"go left": 2}


@pytest.mark.parametrize("name", ["lerobot-2.1", "minari"])
def test_convert_keeps_what_info_describes(cli, name):
    assert cli("data", "convert", SAMPLES / name, "a.hdf5", "--fps", 30).status == 0
    assert cli("data", "convert", "a.hdf5", "b", "--format", "lerobot").status == 0
    assert "exists" in cli("data", "convert", "b", "b", "--format", "lerobot").err
    assert cli("data", "convert", "b", "b", "--format", "lerobot", "--overwrite").status == 0
    old, new = (json.loads(cli("data", "info", p, "--json").out) for p in (SAMPLES / name, "b"))
    assert new == old | {"format": "LeRobot 3.0", "fps": [30]}


def test_a_conversion_that_fails_halfway_leaves_nothing(cli):
    with h5py.File(libero("task.hdf5", "open it"), "r+") as file:
        file["data/demo_2/actions"][2] = float("nan")
    ended = cli("data", "convert", "task.hdf5", "new", "--format", "lerobot", "--fps", 20)
    assert (ended.status, list(Path().iterdir())) == (2, [Path("task.hdf5")])
    assert "episode demo_2: the field 'action' is nan" in ended.err


def test_collect_records_another_agents_policy_where_it_trained(cli):
    env = "support.tiny_envs:Masked-v0"  # It raises on an illegal action.
    flags = "--smoke", "--steps", 48, "--no-video", "--env", env, "--dir", "run"
    assert cli("train", "dqn", *flags).status == 0
    assert cli("data", "collect", "run", "--episodes", 2).status == 0
    facts = json.loads(cli("data", "info", "run.hdf5", "--json").out)
    assert (facts["steps"], list(facts["fields"])) == (10, ["0", "1", "legal", "action", "reward"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inf x", "Did you mean 'info'"),
        ("info absent", "absent does not exist"),
        ("collect CartPole-v1", "has no scripted expert"),
        ("collect BabyAI/GoToRedBal", "Did you mean 'BabyAI/GoToRedBall'"),
        (f"collect {LEFT} --out left.zip", "end left.zip in .hdf5"),
        (f"collect {LEFT} --episodes 0", "whole number from 1"),
        (f"collect {LEFT} --out left.hdf5 --format lerobot", "is a folder"),
        (f"collect {LEFT} --fps 0", "fps must be a positive number"),
        (f"convert {SAMPLES}/minari new", "add --format lerobot"),
        (f"convert {SAMPLES}/minari new --format lerobot", "needs a frame rate"),
        (f"convert {SAMPLES}/minari new.hdf5 --cameras agentview", "only for raw robosuite files"),
    ],
)
def test_bad_usage_is_explained_and_writes_nothing(cli, words, message):
    ended = cli("data", *words.split())
    assert (ended.status, list(Path().iterdir())) == (2, [])
    assert message in ended.err

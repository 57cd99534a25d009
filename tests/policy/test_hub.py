import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import deadreckon as dr

from support.fresh_policies import fresh_policy
from support.mock_hub import COMMIT, Hub
from support.processes import Process

pytest.importorskip("huggingface_hub")

# The client reads its address on import, so only a new process is sure to use the mock.
LOAD = """
import json, sys
import deadreckon as dr

def answer(name):
    try:
        return dr.load_policy(name).act([3.0, -40.0]).tolist()
    except dr.InputError as error:
        return str(error)

print(json.dumps([answer(name) for name in sys.argv[1:]]))
"""


@pytest.fixture
def action():
    """What the policy in run/ does. Its scaling of observations and actions has to travel too."""
    observations = spaces.Box(np.float32([0, -50]), np.float32([4, 0]))
    fresh_policy("run/policy", "sac", observations, spaces.Box(10, 30, (2,)))
    return dr.load_policy("run").act([3.0, -40.0]).tolist()


@pytest.fixture
def hub(action):
    shutil.copytree("run/policy", "zoo/seed-1")
    Path("run/policy/setup.py").write_text("raise SystemExit")
    with Hub({"me/alone": "run/policy", "me/run": "run", "me/zoo": "zoo"}) as serving:
        yield serving


def load(hub, *names, **env):
    Path("load.py").write_text(LOAD)
    return json.loads(Process("load.py", *names, env=hub.environment | env).succeed().out)


def test_a_policy_loads_by_repository_name_and_then_from_the_cache_alone(hub, action):
    names = "hf://me/alone", "hf://me/run@v1", "hf://me/zoo/seed-1"
    assert load(hub, *names) == [action] * 3
    assert f"/me/alone/resolve/{COMMIT}/weights.safetensors" in hub.requests
    assert not any("setup.py" in request for request in hub.requests)

    hub.requests.clear()
    shutil.rmtree("run")
    *cached, other = load(hub, *names, "hf://me/other", HF_HUB_OFFLINE="1")
    assert cached == [action] * 3
    assert "not in the cache" in other
    assert not hub.requests


def test_a_missing_local_path_never_reaches_the_network(hub):
    like_a_repository, mistyped = load(hub, "me/alone", "run/polcy")
    assert "write hf://me/alone" in like_a_repository
    assert "run/polcy does not exist" in mistyped
    assert "hf://" not in mistyped
    assert not hub.requests


def test_what_is_wrong_with_a_repository_is_named(hub):
    weights = Path("zoo/seed-1/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    causes = {
        "hf://me": "OWNER/NAME",
        "hf://me/zoo/../x": "OWNER/NAME",
        "hf://me/absent": "does not exist, or is private",
        "hf://me/alone@v2": "no revision 'v2'",
        "hf://me/zoo": "has no policy.json",
        "hf://me/zoo/seed-1": "fails its checksum",
    }
    for cause, message in zip(causes.values(), load(hub, *causes), strict=True):
        assert cause in message

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import deadreckon as dr
from deadreckon.agents.offpolicy.dqn import Greedy

from support.fresh_policies import fresh_policy

onnxruntime = pytest.importorskip("onnxruntime")

VECTOR = spaces.Box(np.float32([0, -np.inf]), np.float32([9, np.inf]))
MIXED = spaces.Dict(
    [
        ("pixels", spaces.Box(0, 255, (8, 8, 3), np.uint8)),
        ("arm", spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-5, 5, (2,), np.float64)])),
    ]
)


@pytest.mark.parametrize(
    ("agent", "observations", "actions", "inputs"),
    [
        ("dqn", VECTOR, spaces.Discrete(9, start=5), lambda seen: {"observation": seen}),
        (
            "sac",
            MIXED,
            spaces.Box(10, 30, (2,)),
            lambda seen: {
                "observation.pixels": seen["pixels"],
                "observation.arm.0": seen["arm"][0],
                "observation.arm.1": seen["arm"][1],
            },
        ),
    ],
    ids=["dqn", "sac"],
)
def test_onnxruntime_acts_as_the_policy_does(cli, agent, observations, actions, inputs):
    fresh_policy("policy", agent, observations, actions)
    ended = cli("export", "policy", "--onnx", "out/policy.onnx")
    assert (ended.status, ended.err) == (0, "")
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    assert b"deadreckon/" not in Path("out/policy.onnx").read_bytes()

    observations.seed(1)
    seen, policy = [observations.sample() for _ in range(30)], dr.load_policy("policy")
    wanted = np.array([policy.act(one) for one in seen])
    assert len(np.unique(wanted)) > 1
    session = onnxruntime.InferenceSession("out/policy.onnx")
    [found] = session.run(["action"], inputs(dr.nested.stack(seen)))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_model_that_acts_otherwise_is_not_written(cli, monkeypatch):
    fresh_policy("policy", "dqn", VECTOR, spaces.Discrete(9))
    monkeypatch.setattr(Greedy, "forward", lambda self, observation: observation.argmax(-1))
    Path("policy.onnx").write_text("earlier")
    ended = cli("export", "policy", "--onnx", "policy.onnx")
    assert ended.status == 1
    assert "not written" in ended.err
    assert Path("policy.onnx").read_text() == "earlier"


@pytest.mark.parametrize(("agent", "settings"), [("muzero", {}), ("dqn", {"frame_stack": 2})])
def test_a_policy_that_searches_or_remembers_is_refused(cli, agent, settings):
    fresh_policy("policy", agent, VECTOR, spaces.Discrete(2), **settings)
    ended = cli("export", "policy", "--onnx", "policy.onnx")
    assert ended.status == 2
    assert f"This {agent} policy is not feed-forward" in ended.err
    assert not Path("policy.onnx").exists()


def test_the_model_cannot_take_the_place_of_another_kind_of_file(cli):
    fresh_policy("policy", "dqn", VECTOR, spaces.Discrete(2))
    assert "ends in .onnx" in cli("export", "policy", "--onnx", "policy/weights.safetensors").err

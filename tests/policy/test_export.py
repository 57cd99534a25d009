from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import deadreckon as dr
from deadreckon.agents.dqn.agent import QNetwork

from support.fresh_policies import fresh_policy
from support.own_code import train, walk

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
@pytest.mark.recent_torch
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


@pytest.mark.recent_torch
def test_a_branch_on_the_data_is_refused_though_no_random_input_takes_it(cli, monkeypatch):
    fresh_policy("policy", "dqn", VECTOR, spaces.Discrete(9))
    forward = QNetwork.forward

    def branching(self, observation):
        return forward(self, observation / 255 if observation.max() > 200 else observation)

    monkeypatch.setattr(QNetwork, "forward", branching)
    assert cli("export", "policy", "--onnx", "policy.onnx").status == 1
    assert not Path("policy.onnx").exists()


@pytest.mark.slow
@pytest.mark.recent_torch
def test_a_model_that_acts_otherwise_is_not_written(cli, monkeypatch):
    fresh_policy("policy", "dqn", VECTOR, spaces.Discrete(9))
    forward = QNetwork.forward

    def untraceable(self, observation):
        return forward(self, observation) * (-1 if torch.onnx.is_in_onnx_export() else 1)

    monkeypatch.setattr(QNetwork, "forward", untraceable)
    Path("policy.onnx").write_text("earlier")
    ended = cli("export", "policy", "--onnx", "policy.onnx")
    assert ended.status == 1
    assert "not written" in ended.err
    assert Path("policy.onnx").read_text() == "earlier"


@pytest.mark.parametrize(
    ("agent", "actions", "settings"),
    [
        ("efficientzero", spaces.Discrete(3), {"frame_stack": 2}),
        ("sampled-muzero", spaces.Box(-1, 1, (2,)), {}),
        ("stochastic-muzero", spaces.Discrete(2), {"model.network": "board"}),
    ],
)
@pytest.mark.recent_torch
def test_onnxruntime_unrolls_a_planning_model_as_torch_does(cli, agent, actions, settings):
    seen = spaces.Box(0, 1, (3, 3, 4)) if "model.network" in settings else VECTOR
    planner = fresh_policy("policy", agent, seen, actions, **settings)
    for weights in planner.parameters():
        weights.data.add_(torch.randn_like(weights), alpha=0.1)
    dr.save_model("policy/weights.safetensors", planner)
    assert cli("export", "policy", "--onnx", "m.onnx").status == 0

    def run(file, *inputs):
        session = onnxruntime.InferenceSession(file)
        names = [each.name for each in session.get_inputs()]
        return session.run(None, dict(zip(names, inputs, strict=True)))

    observation = torch.rand(3, *[2] * ("frame_stack" in settings), *seen.shape)
    action = torch.randn(3, 2) if actions.shape else torch.arange(3)
    _, _, *state = run("m.onnx", observation.numpy())
    wanted = planner.searched.initial_inference(observation)
    for _ in range(3):
        value, reward, logits, *state = run("m.recurrent.onnx", *state, action.numpy())
        wanted = planner.searched.recurrent_inference(wanted.state, action)
        for found, each in zip((value, reward, logits), wanted, strict=False):
            assert found.std() > 0
            np.testing.assert_allclose(found, each.detach(), atol=1e-3)


@pytest.mark.parametrize("agent", ["dqn", "ppo"])
@pytest.mark.recent_torch
def test_onnxruntime_follows_masks_and_stacked_frames_through_episodes(cli, agent):
    env = walk(action_space=spaces.Discrete(4), info=lambda self: {"action_mask": [1, 1, 0, 1]})
    policy = train(agent, env, frame_stack=3, lr=0.05).policy
    assert cli("export", "run", "--onnx", "policy.onnx").status == 0
    session, rng = onnxruntime.InferenceSession("policy.onnx"), np.random.default_rng(0)
    carry, first = np.zeros((16, 3, 2), np.float32), np.ones(16, bool)
    for _ in range(10):
        seen, scores = rng.normal(size=(16, 2)).astype(np.float32), rng.random((16, 4))
        legal = scores > scores.mean(1, keepdims=True)
        inputs = {"observation": seen, "legal": legal, "first": first, "carry": carry}
        action, carry = session.run(["action", "next_carry"], inputs)
        assert action.tolist() == policy.act(seen, legal=legal).tolist()
        assert legal[np.arange(16), action].all()
        policy.reset(first := rng.random(16) < 0.2)


def test_the_model_cannot_take_the_place_of_another_kind_of_file(cli):
    fresh_policy("policy", "dqn", VECTOR, spaces.Discrete(2))
    assert "ends in .onnx" in cli("export", "policy", "--onnx", "policy/weights.safetensors").err

"""What a loaded policy sends, and what it and its export say about themselves."""

import json

import h5py
import numpy as np
import pytest

import deadreckon as dr

from support.imitation import FIVE, reaching, saved, train

NAMES = {"joints": ["pan", "lift"], "action": ["pan", "lift"]}


@pytest.mark.parametrize("agent", FIVE)
@pytest.mark.parametrize("relative", [True, False])
def test_a_command_is_never_further_from_the_state_than_a_demonstrated_one(agent, relative):
    episodes = reaching(camera="top")
    for each in episodes:  # A wrist that hardly moved, far from where it will be found.
        each["joints"], each["action"] = (each[n] * [1, 0.1] - [0, 43] for n in NAMES)
    furthest = np.abs([each["action"] - each["joints"] for each in episodes]).max((0, 1))
    train(agent, data=saved("a.hdf5", episodes, names=NAMES), relative=relative)
    policy, rng = dr.load_policy("run"), np.random.default_rng(0)
    for _ in range(10):
        seen = {"joints": [rng.uniform(-1, 1), 0], "goal": [0, 0], "top": episodes[0]["top"][0]}
        assert (np.abs(policy.act(seen) - seen["joints"]) <= furthest + 1e-5).all()
    free = dr.load_policy("run", settings={"limit_jumps": False})
    assert free.act(seen)[1] == pytest.approx(-43, abs=0.2)


@pytest.mark.slow
@pytest.mark.recent_torch
@pytest.mark.parametrize("agent", FIVE)
def test_the_policy_and_its_export_carry_the_rate_the_joints_and_the_true_sizes(agent, cli):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    episodes = reaching(top=np.full((12, 120, 160, 3), 9, np.uint8))
    train(agent, data=saved("a.hdf5", episodes, names=NAMES, fps=30), **{"vision.size": 32})
    policy = dr.load_policy("run")
    assert (policy.fps, policy.names, policy.input_sizes["top"]) == (30, NAMES, (24, 32, 3))
    assert cli("export", "run", "--onnx", "policy.onnx").status == 0
    found = {each.key: each.value for each in onnx.load("policy.onnx").metadata_props}
    assert (json.loads(found["fps"]), json.loads(found["names"])) == (30, NAMES)
    shapes = {
        each.name: each.shape for each in runtime.InferenceSession("policy.onnx").get_inputs()
    }
    assert [tuple(s[2:]) for name, s in shapes.items() if "top" in name] == [(24, 32, 3)]


@pytest.mark.parametrize("stored", ["opengl", "opencv"])
def test_liberos_own_observations_are_seen_upright_however_the_data_was_stored(stored):
    sky = np.broadcast_to(np.arange(0, 256, 8, dtype=np.uint8)[:, None, None], (32, 32, 3))
    frames = np.stack([sky[::-1] if stored == "opengl" else sky] * 12)
    episodes = [
        {"agentview_rgb": frames, "joint_states": np.ones((12, 7)), "action": e["action"]}
        for e in reaching()
    ]
    with h5py.File(saved("a.hdf5", episodes), "a") as file:
        file["data"].attrs["macros_image_convention"] = stored
    train("bc", data="a.hdf5")
    policy, seen = dr.load_policy("run"), []
    policy.module.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    policy.act({"agentview_image": sky[::-1], "robot0_joint_pos": np.ones(7), "other": 0})
    assert np.array_equal(seen[0]["agentview_rgb"][0, -1], sky)


def test_a_brief_sentinel_is_bridged_and_a_joint_that_was_pushed_is_believed():
    episodes = reaching()
    for each in episodes:
        each["joints"], each["action"] = (each[n] * [20, 0.1] - [0, 43] for n in NAMES)
    train("bc", data=saved("a.hdf5", episodes, names=NAMES))
    policy = dr.load_policy("run")

    def sent(wrist):
        return policy.act({"joints": [0, wrist], "goal": [0, 0]})[1]

    readings, expected = [-43, 65535, -999, -43, -20, -20], [-43] * 4 + [-20] * 2
    assert [*map(sent, readings)] == pytest.approx(expected, abs=0.1)
    assert [*map(sent, [4095] * 5)] == pytest.approx([-20] * 5, abs=0.1)
    for _ in "it lasts", "it comes first":
        with pytest.raises(dr.InputError, match="reads 4095"):
            sent(4095)
        policy.reset()

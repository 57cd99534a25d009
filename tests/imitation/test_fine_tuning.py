"""--pretrained, on data whose ranges, cameras or instructions differ from the first data's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr

from support.imitation import FIVE, reaching, saved, train, trainer

TRAINED = {"steps": 300, "lr_updates": 300, "batch_size": 64, "chunk": 2, "save_every": 300}


def first_chunk(folder, episode, **told):
    seen = {name: values[0] for name, values in episode.items() if name != "action"}
    return dr.load_policy(folder).predict_actions(seen, **told)


@pytest.mark.slow
@pytest.mark.parametrize("agent", FIVE)
def test_it_starts_as_the_pretrained_policy_and_outlives_it(agent, cli):
    later = reaching(seed=1, camera="top", instruction="reach")
    train(agent, "first", data=saved("a.hdf5", reaching(camera="top", instruction="reach")))
    values = {"data": saved("b.hdf5", later), "pretrained": "first"}
    train(agent, "still", **values, lr=1e-12, limit_jumps=False)
    expected = dr.load_policy("first", settings={"limit_jumps": False})
    middle = {"joints": [0, 0], "goal": [0.1, 0], "top": later[0]["top"][0]}
    assert np.allclose(
        dr.load_policy("still").predict_actions(middle), expected.predict_actions(middle), atol=1e-4
    )

    train(agent, "whole", **values)
    shutil.rmtree("first")
    shutil.copytree("whole", "cut")
    Path("cut/summary.json").unlink()
    for checkpoint in sorted(Path("cut/checkpoints").iterdir(), key=lambda p: int(p.name))[2:]:
        shutil.rmtree(checkpoint)
    assert cli("resume", "cut").status == 0
    weights = "policy/weights.safetensors"
    assert Path("cut", weights).read_bytes() == Path("whole", weights).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["bc", "diffusion-policy"])
def test_a_joint_that_stood_still_is_learned(agent):
    still = [{name: values * [1, 0] for name, values in each.items()} for each in reaching(30)]
    train(agent, "first", data=saved("a.hdf5", still), **TRAINED)
    data = saved("b.hdf5", reaching(60, seed=1))
    result = train(agent, data=data, pretrained="first", **TRAINED)
    errors = result.summary["error_by_joint"]["action[1]"]
    assert errors["policy"] < errors["holding_still"] / 5


def test_a_new_camera_starts_with_no_effect_and_a_renamed_one_keeps_its_weights(caplog):
    train("bc", "first", data=saved("a.hdf5", reaching(camera="top")))
    before = dr.load_policy("first").module.network
    episodes = [
        each | {"wrist": each["cam_top"][::-1]} for each in reaching(seed=1, camera="cam_top")
    ]
    after = trainer("bc", data=saved("b.hdf5", episodes), pretrained="first").policy.network
    assert after.cameras.names == ["cam_top", "wrist"]
    assert torch.equal(*(each.cameras.backbones[0].stem[0].weight for each in (before, after)))
    old, new = (each.head.trunk[0].columns() for each in (before, after))
    assert torch.equal(old["top"], new["cam_top"])
    assert not new["wrist"].any()
    assert "cameras.backbones.wrist" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["bc", "lifelong"])
def test_a_policy_of_one_task_learns_to_follow_instructions(agent):
    def told(text, speed):
        return [each | {"action": np.full((12, 1), speed)} for each in reaching(instruction=text)]

    budget = {"steps": 100, "batch_size": 32, "lr": 1e-2, "save_every": 100}
    budget |= {"method": "multitask"} if agent == "lifelong" else {"lr_updates": 100}
    train(agent, "first", data=saved("a.hdf5", told("cup on plate", 1.0)), **budget)
    both = told("cup on plate", 1.0) + told("plate on cup", -1.0)
    train(agent, data=saved("b.hdf5", both), pretrained="first", **budget)
    for text, speed in ("cup on plate", 1), ("plate on cup", -1):
        assert first_chunk("run", reaching(seed=5)[0], instruction=text) == pytest.approx(
            speed, abs=0.3
        )


def test_what_the_first_run_trained_on_is_not_held_out_later():
    episodes = reaching(20)
    train("bc", "first", data=saved("a.hdf5", episodes[:16]), holdout=False)
    (task,) = trainer("bc", data=saved("all.hdf5", episodes), pretrained="first").corpus.tasks
    assert {each.name for each in (*task.validation, *task.test)} <= {
        f"demo_{n}" for n in range(16, 20)
    }


@pytest.mark.slow
def test_the_networks_settings_come_from_the_pretrained_run_and_a_clash_is_named():
    data = saved("a.hdf5", reaching())
    train("act", "first", data=data, chunk=5)
    assert train("act", data=data, pretrained="first").config.chunk == 5
    with pytest.raises(dr.InputError, match="it has chunk 5, and this run 3"):
        train("act", "other", data=data, pretrained="first", chunk=3)


def test_new_data_is_brought_to_the_pretrained_policys_order_and_units():
    names = {name: ["pan", "lift"] for name in ("joints", "goal", "action")}
    train("bc", "first", data=saved("a.hdf5", reaching(), names=names))
    later = reaching(seed=1)
    other = [{name: np.degrees(each[name][:, ::-1]) for name in names} for each in later]
    data = saved("b.hdf5", other, names=dict.fromkeys(names, ("lift", "pan")))
    run = trainer("bc", data=data, pretrained="first", holdout=False)
    assert run.spec["names"] == names
    assert run.corpus.train[0].read("action") == pytest.approx(later[0]["action"], abs=1e-5)


def test_it_remembers_which_angles_wrap_and_which_fields_are_flags():
    def turning(start):
        paths = (start + np.arange(12)[:, None] + np.arange(13) + 180) % 360 - 180.0
        return [{"wrist": p[:-1, None], "action": p[1:, None], "human": np.ones(12)} for p in paths]

    train("bc", "first", data=saved("a.hdf5", turning(168)), select=["human"])
    policy = train("bc", data=saved("b.hdf5", turning(190)), pretrained="first").policy
    assert [*policy.input_sizes] == ["wrist"]
    assert abs(policy.act({"wrist": [179.5]})[0] % 360 - 180.5) < 1


def test_two_renamed_cameras_are_matched_by_their_names(caplog):
    def episodes(*cameras):
        return reaching(**dict.fromkeys(cameras, np.zeros((12, 16, 16, 3), np.uint8)))

    train("bc", "first", data=saved("a.hdf5", episodes("top", "wrist")))
    trainer("bc", data=saved("b.hdf5", episodes("cam_wrist", "overhead")), pretrained="first")
    for new, old in ("cam_wrist", "wrist"), ("overhead", "top"):
        assert f"{new!r} takes the weights of the pretrained policy's {old!r}" in caplog.text


def test_other_units_without_names_are_learned_anew_with_limits_of_their_own():
    degrees = [{name: np.degrees(values) for name, values in each.items()} for each in reaching()]
    train("bc", "first", data=saved("a.hdf5", degrees))
    data = saved("b.hdf5", reaching(seed=1))
    tuned, fresh = trainer("bc", data=data, pretrained="first"), trainer("bc", data=data)
    for name, values in fresh.policy.chunks.state_dict().items():
        assert torch.equal(values, tuned.policy.chunks.state_dict()[name]), name
    assert tuned.spec["ranges"] == fresh.spec["ranges"]

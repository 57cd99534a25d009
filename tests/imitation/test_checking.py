"""Scoring a policy on recordings, without a simulator."""

import json
from pathlib import Path

import numpy as np
import pytest

import deadreckon as dr
from deadreckon.data.demos.splits import digest

from support.imitation import FIVE, reaching, saved, train, trainer

NAMES = {"joints": ["pan", "lift"], "action": ["pan", "lift"]}


@pytest.mark.slow
@pytest.mark.parametrize("agent", FIVE)
def test_eval_on_other_data_has_each_joint_and_step_beside_the_baselines(agent, cli):
    chunk = {"head.kind": "mixture", "head.width": 32} if agent == "lifelong" else {}
    data = saved("a.hdf5", reaching(camera="top"), names=NAMES)
    train(agent, data=data, chunk=3, **chunk)
    later = reaching(4, seed=1, camera="top")
    saved("tuesday.hdf5", later, names=NAMES)
    out = cli("eval", "run", "--data", "tuesday.hdf5").out
    lines = out[out.index("Joint") :].splitlines()
    assert [line.split()[0] for line in lines if line] == [
        "Joint",
        "pan",
        "lift",
        "Step",
        "1",
        "2",
        "3",
        "Score",
        "Plot",
    ]
    assert lines[0].split() == ["Joint", "Policy", "Mean", "chunk", "Holding", "still"]
    assert Path("run-on-tuesday.png").read_bytes().startswith(b"\x89PNG")

    found = json.loads(cli("eval", "run", "--data", "tuesday.hdf5", "--json").out)
    gaps = np.square([each["action"][:10] - each["joints"][:10] for each in later])
    assert found["error_by_step"]["holding_still"][0] == pytest.approx(gaps.mean(), rel=1e-4)
    assert found["measure"] == "action error over 4 unseen episodes"
    assert found["score"] == pytest.approx(np.mean(found["error_by_step"]["policy"]))


@pytest.mark.slow
def test_a_run_that_loses_to_a_baseline_says_so_wherever_it_prints_its_score(cli):
    flags = "--data", saved("a.hdf5", reaching()), "--smoke", "--lr", 1e-9, "--dir", "run"
    for words in ("train", "diffusion-policy", *flags), ("eval", "run"), ("show", "run"):
        (line,) = (each for each in cli(*words).out.splitlines() if each.startswith("Score"))
        assert "It loses to the mean chunk" in line
    train(
        "bc",
        "good",
        data=saved("b.hdf5", reaching(60)),
        steps=300,
        lr_updates=300,
        batch_size=64,
        chunk=2,
    )
    assert "It beats holding still" in cli("eval", "good").out


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_an_episode_stay_on_one_side_of_the_split(seed, caplog):
    episodes = reaching(8)
    data = [saved("a.hdf5", episodes), saved("merged", episodes[::-1], format="lerobot", fps=10)]
    (task,) = trainer("bc", data=data, seed=seed).corpus.tasks
    parts = [
        {each.read("goal", 0).tobytes() for each in part}
        for part in (task.train, task.validation, task.test)
    ]
    assert all(parts)
    assert sum(map(len, parts)) == 8
    assert task.test[0].name in caplog.text


def test_one_flag_trains_on_everything_and_the_score_admits_it():
    result = train("bc", data=saved("a.hdf5", reaching(2)), holdout=False)
    assert [*map(len, json.loads(Path("run/split.json").read_text()).values())] == [2, 0, 0]
    assert result.summary["measure"] == "action error over 2 training episodes"


def test_other_data_is_brought_to_the_policys_joints_and_its_own_episodes_are_left_out():
    first, later = reaching(), reaching(3, seed=1)
    train("bc", data=saved("a.hdf5", first, names=NAMES), holdout=False)
    expected = dr.evaluate("run", data=saved("b.hdf5", later, names=NAMES)).score
    swapped = [each | {name: each[name][:, ::-1] for name in NAMES} for each in later]
    names = {name: joints[::-1] for name, joints in NAMES.items()}
    assert dr.evaluate("run", data=saved("c.hdf5", swapped, names=names)).score == expected
    assert dr.evaluate("run", data=saved("d.hdf5", first + later, names=NAMES)).score == expected


def test_only_training_says_how_the_episodes_were_split(caplog):
    first = reaching()
    train("bc", data=saved("a.hdf5", first))
    assert caplog.text.count("10 of 12 episodes train") == 1
    for data in "a.hdf5", saved("more.hdf5", first + reaching(3, seed=1)):
        dr.evaluate("run", data=data)
    assert caplog.text.count("episodes train") == 1


def test_data_that_the_policy_cannot_be_compared_with_is_refused():
    train("bc", data=saved("a.hdf5", reaching(), fps=30))
    with pytest.raises(dr.InputError, match="10 steps a second, and the policy's data 30"):
        dr.evaluate("run", data=saved("slow.hdf5", reaching(seed=1), fps=10))
    with pytest.raises(dr.InputError, match=r"'goal' of shape \(3,\)"):
        dr.evaluate("run", data=saved("wide.hdf5", reaching(seed=1, goal=np.ones((12, 3)))))
    with pytest.raises(dr.InputError, match=r"must end in \.png"):
        dr.evaluate("run", plot="plot.pdf")


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["diffusion-policy", "lifelong"])
def test_the_video_head_goes_on_any_agent(agent):
    head = {"head.kind": "video", "head.width": 32, "head.layers": 1, "head.sampling_steps": 2}
    episodes = reaching(camera="top")
    train(agent, data=saved("a.hdf5", episodes), chunk=2, **head)
    seen = {name: values[0] for name, values in episodes[0].items()}
    assert dr.load_policy("run").predict_video(seen)["top"].shape == (16, 16, 3)
    assert any(row.get("loss/frame") for row in dr.read_metrics("run"))


def test_a_copy_is_known_under_another_instruction_and_order_and_in_another_task_or_as_video():
    episodes = reaching(10, camera="top", instruction="pick")
    copies = [
        each | {"action": each["action"][:, ::-1], "instruction": "Pick"} for each in episodes
    ]
    data = [
        saved("a.hdf5", episodes),
        saved("b.hdf5", [*reaching(5, seed=1, camera="top"), *copies]),
    ]
    for run in (
        trainer("lifelong", data=data),
        trainer("video-action", data=data[0], videos=data[1]),
    ):
        trained = {each.read("goal", 0).tobytes() for each in run.corpus.train}
        for task in run.corpus.tasks:
            assert task.test
            assert trained.isdisjoint(
                e.read("goal", 0).tobytes() for e in [*task.validation, *task.test]
            )


def test_a_copy_with_few_distinct_actions_is_known_though_its_video_was_encoded_again():
    episodes = [e | {"action": np.sign(e["action"])} for e in reaching(camera="top")]
    train("bc", data=saved("keys.hdf5", episodes))
    copy = saved("copy", episodes, format="lerobot", fps=10)
    assert "over 2 unseen" in dr.evaluate("run", data=copy).measure


def test_episodes_that_differ_only_in_their_pictures_are_no_copies():
    episodes = [e | {"action": np.ones((1, 2))} for e in reaching(length=1, camera="top")]
    episodes = [{"top": e["top"], "action": e["action"]} for e in episodes]
    assert len({*map(digest, dr.demos.read(saved("a.hdf5", episodes)))}) == len(episodes)


def test_what_a_trained_policy_cannot_do_is_refused_with_the_cause(cli):
    policy = train("bc", data=saved("a.hdf5", episodes := reaching(camera="top"))).policy
    with pytest.raises(dr.InputError, match="only acts"):
        policy.analyse({name: episodes[0][name][0] for name in ("joints", "goal", "top")})
    assert "observes top" in cli("eval", "run", "--data", saved("blind.hdf5", reaching(seed=1))).err
    assert "Give --data or --env" in cli("train", "bc", "--pretrained", "run", "--smoke").err

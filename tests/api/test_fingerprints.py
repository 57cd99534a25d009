"""A run knows the environment and the data that it was made from."""

import json
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import deadreckon as dr
from deadreckon import fingerprints
from deadreckon.agents.catalogue import find_recipe
from deadreckon.compat import demonstrations as legacy
from deadreckon.data.demos.gathering import read_all
from deadreckon.imitation.corpus import load_corpus

from support.own_code import Walk, train, walk


def paying(payouts):
    def step(self, action):
        observation, _, *rest = Walk.step(self, action)
        return observation, payouts[action], *rest

    return walk(step=step)


@pytest.mark.parametrize("steps", [80, 120])
def test_an_environment_that_behaves_otherwise_is_another_run(steps):
    train(env=paying([1.0, 0.0]))
    assert train(env=paying([1.0, 0.0])).already_finished
    before = Path("run/config.json").read_text()
    with pytest.raises(dr.InputError, match="gives other rewards"):
        train(env=paying([0.0, 1.0]), steps=steps)
    assert Path("run/config.json").read_text() == before


def test_rounding_is_no_change():
    train(env=paying([0.3, 0.7]))
    assert train(env=paying([0.3 + 1e-7, 0.7]), steps=120).summary["inexact"] == []


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_a_policy_is_scored_in_a_changed_environment_only_on_request():
    gym.register("Edited-v0", paying([1.0, 1.0]))
    assert train(env="Edited-v0").score == dr.evaluate("run").score == 4
    gym.register("Edited-v0", paying([2.0, 2.0]))
    with pytest.raises(dr.InputError, match="Edited-v0 has changed"):
        dr.evaluate("run")
    assert dr.evaluate("run", env="Edited-v0").score == 8


@pytest.mark.filterwarnings("ignore::deadreckon.InexactResumeWarning")
@pytest.mark.parametrize("at_first", [True, False])
def test_an_environment_that_is_not_repeatable_is_not_called_changed(at_first):
    unseeded = walk(observe=lambda self: np.random.default_rng().random(2, np.float32))
    train(env=unseeded if at_first else walk())
    assert train(env=unseeded).already_finished
    assert train(env=unseeded, steps=120).summary["steps"] == 120


def write(edit=lambda episodes: None):
    rng = np.random.default_rng(0)
    episodes = [
        {"hand": rng.normal(size=(9, 2)), "action": rng.normal(size=(9, 2))} for _ in range(5)
    ]
    edit(episodes)
    dr.demos.write("demos.hdf5", episodes, overwrite=True)


def clone(steps=2):
    return dr.train_agent("bc", data="demos.hdf5", steps=steps, folder="run", batch_size=4)


def flip_an_action(episodes):
    episodes[2]["action"][4, 1] *= -1


def correct_a_state(episodes):
    episodes[3]["hand"][5, 0] += 1e-3


@pytest.mark.parametrize(
    ("edit", "named"),
    [(flip_an_action, "'action'"), (correct_a_state, "'hand'"), (list.pop, "epi")],
)
def test_one_corrected_number_is_noticed_everywhere(edit, named):
    write()
    first = clone()
    write(edit)
    for use in clone, lambda: clone(4), lambda: dr.evaluate("run"):
        with pytest.raises(dr.InputError, match=f"data has changed.*{named}"):
            use()
    write()
    assert clone().already_finished
    assert dr.evaluate("run").score == first.score


def test_a_finished_run_reads_no_data_that_is_untouched_or_gone(monkeypatch):
    write()
    clone()
    monkeypatch.setattr(dr.demos, "read", None)
    assert clone().already_finished
    Path("demos.hdf5").unlink()
    assert clone().already_finished


def test_a_run_with_only_the_former_digest_still_knows_its_data(monkeypatch):
    digests, digest = [], legacy.digest
    monkeypatch.setattr(
        legacy, "digest", lambda parts: digests.append(digest(parts)) or digests[-1]
    )
    write()
    clone()
    config, policy = (Path("run", name) for name in ("config.json", "policy/policy.json"))
    settings, record = json.loads(config.read_text()), json.loads(policy.read_text())
    del settings["fingerprint"], record["config"]["fingerprint"]
    record["spec"]["digest"] = digests[0]
    config.write_text(json.dumps(settings))
    policy.write_text(json.dumps(record))
    write(list.pop)
    for use in clone, lambda: clone(4), lambda: dr.evaluate("run"):
        with pytest.raises(dr.InputError, match="data has changed"):
            use()
    write()
    assert clone(4).summary["inexact"] == []
    assert "fingerprint" in dr.read_config("run")


def test_a_video_is_known_by_a_sample_of_its_bytes():
    def of(folder):
        config = find_recipe("video-action").configure({"data": [str(folder)], "holdout": False})
        corpus = load_corpus(config, read_all(config.data))
        corpus.add_task("clips", None, corpus.episodes)
        return corpus.fingerprint

    frames = np.random.default_rng(0).integers(0, 255, (6, 32, 32, 3), np.uint8)
    dr.viz.write_video("a/clip.mp4", frames)
    dr.viz.write_video("b/clip.mp4", frames[::-1])
    assert of(shutil.copytree("a", "copy")) == of("a")
    assert fingerprints.changes(of("a"), of("b")) == ["values of 'video'"]
    before = fingerprints.sampled(Path("a/clip.mp4"))
    os.truncate("a/clip.mp4", 10**11)  # Reading all of it would take minutes.
    assert fingerprints.sampled(Path("a/clip.mp4")) != before


@pytest.mark.parametrize(
    "damage",
    [
        lambda policy: os.truncate(policy / "weights.safetensors", 100),
        lambda policy: (policy / "policy.json").write_text("{"),
        shutil.rmtree,
    ],
)
def test_a_damaged_policy_is_written_again_from_the_checkpoint(damage):
    first, policy = train(), Path("run/policy")
    whole = {path: path.read_bytes() for path in policy.iterdir()}
    damage(policy)
    assert train().summary == first.summary
    assert {path: path.read_bytes() for path in policy.iterdir()} == whole

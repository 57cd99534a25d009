"""Flags that select steps, or weight them."""

import numpy as np
import pytest

import deadreckon as dr

from support.imitation import reaching, saved, train, trainer

MIDDLE = (np.arange(12) >= 4) & (np.arange(12) < 7)


def drawn(agent, **values):
    run = trainer(agent, holdout=False, **values)
    examples = run.examples(run.policy)
    return examples, run.draws(examples, 12_000).indices(0, 0)


@pytest.mark.parametrize("agent", ["bc", "lifelong"])
def test_only_the_selected_steps_are_drawn_and_the_flag_is_no_input(agent):
    data = saved("a.hdf5", reaching(4, helped=MIDDLE))
    examples, indices = drawn(agent, data=data, select=["helped"])
    assert set(indices % 12) == {4, 5, 6}
    assert [*examples[indices[:1]].observation] == ["goal", "joints"]


def test_the_rest_of_a_corrections_chunk_is_not_imitated():
    data = saved("a.hdf5", reaching(4, intervention=MIDDLE))
    examples, _ = drawn("bc", data=data, select=["intervention"], chunk=4)
    assert examples[np.array([5])].weight.tolist() == [[1, 1, 0, 0]]


def test_a_weight_draws_a_step_that_much_more_often_than_plain_demonstrations():
    data = [saved("a.hdf5", reaching(1)), saved("b.hdf5", reaching(1, 12, 1, intervention=MIDDLE))]
    counts = np.bincount(drawn("bc", data=data, weight=["intervention=5"])[1])
    expected = np.r_[np.ones(12), 1 + 4 * MIDDLE]
    assert counts == pytest.approx(12_000 * expected / expected.sum(), rel=0.2)


@pytest.mark.parametrize("form", ["hdf5", "lerobot"])
def test_a_success_label_counts_for_its_whole_episode(form):
    last = np.arange(12) == 11
    episodes = [each | {"success": last & bool(n % 2)} for n, each in enumerate(reaching(4))]
    data = saved("a.hdf5" if form == "hdf5" else "a", episodes, format=form, fps=10)
    examples, indices = drawn("bc", data=data, select=["success"])
    assert set(indices) == set(range(24))
    goals = examples[np.array([0, 12])].observation["goal"][:, 0]
    assert np.array_equal(goals, [each["goal"][0] for each in episodes[1::2]])


def test_corrections_outweigh_the_mistakes_around_them():
    action = np.where(MIDDLE, 1.0, -1.0)[:, None]
    episodes = [
        {"x": np.random.default_rng(n).random((12, 1)), "action": action, "intervention": MIDDLE}
        for n in range(8)
    ]
    values = {"data": saved("a.hdf5", episodes), "chunk": 1, "steps": 60, "lr_updates": 60}
    for folder, select, expected in ("all", [], -1), ("corrected", ["intervention"], 1):
        policy = train("bc", folder, select=select, batch_size=32, **values).policy
        assert policy.act({"x": [0.5]}) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"select": ["intervene"]}, "Did you mean 'intervention'"),
        ({"select": ["goal"]}, "is no flag"),
        ({"select": ["intervention"]}, "No training step is left"),
        ({"weight": ["intervention"]}, "FIELD=NUMBER"),
        ({"weight": ["intervention=-1"]}, "FIELD=NUMBER"),
    ],
)
def test_a_bad_flag_is_named(values, message):
    with pytest.raises(dr.InputError, match=message):
        trainer("bc", data=saved("a.hdf5", reaching(intervention=np.zeros(12, bool))), **values)


def test_what_is_not_selected_is_not_scored_and_sets_no_limit():
    episodes = [each | {"success": np.ones(12), "helped": MIDDLE} for each in reaching()]
    failures = [each | {"success": np.zeros(12), "action": each["action"] + 9} for each in episodes]
    result = train("bc", data=saved("a.hdf5", episodes + failures), select=["success", "helped"])
    assert result.policy.module.chunks.high.max() < 1
    later = reaching(3, seed=1, helped=MIDDLE)
    wrong = [each | {"action": each["action"] + ~MIDDLE[:, None]} for each in later]
    scores = [
        dr.evaluate("run", data=saved(f"{n}.hdf5", e)).score for n, e in enumerate([later, wrong])
    ]
    assert scores[0] == scores[1]

import copy
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.replay.priorities import Priorities
from deadreckon.replay.source import ReplaySource
from deadreckon.run import codec


class Naive:
    """Plays random episodes into a replay, and keeps all of them as plain lists.

    A state's observation is a number that no other has, which says where a row came from.
    """

    def __init__(self, envs, seed):
        self.rng, self.made = np.random.default_rng(seed), 0
        self.places = {}  # For each observation, its episode and its index in that.
        self.open = [self._begin() for _ in range(envs)]

    def _reach(self, episode):
        self.made += 1
        self.places[self.made] = episode, len(episode["states"])
        episode["states"].append(self.made)
        return episode

    def _begin(self):
        return self._reach({"states": [], "terminated": False})

    def play(self, steps, *replays):
        for _ in range(steps):
            before = np.array([episode["states"][-1] for episode in self.open])
            after = np.array([self._reach(episode)["states"][-1] for episode in self.open])
            fate = self.rng.choice(["on", "terminated", "truncated", "reset"], len(after), p=ODDS)
            for replay in replays:
                ends = fate == "terminated", fate == "truncated"
                replay.add(before, after + 7, after / 2, after, *ends, twice=after * 2)
            for index in np.flatnonzero(fate != "on"):
                self.open[index]["terminated"] = fate[index] == "terminated"
                self.open[index] = self._begin()


ODDS = [0.7, 0.1, 0.1, 0.1]
HISTORIES = {
    "envs": st.integers(1, 4),
    "spare": st.integers(0, 60),
    "added": st.integers(1, 60),
    "seed": st.integers(0, 99),
}


def filled(capacity, steps, envs=2):
    replay, naive = dr.Replay(capacity), Naive(envs, 0)
    naive.play(steps, replay)
    return replay, naive


def assert_same(first, second):
    assert all(dr.nested.leaves(dr.nested.apply(np.array_equal, first, second)))


@given(**HISTORIES, steps=st.integers(1, 5))
def test_windows_follow_their_episodes_however_often_the_replay_wrapped(
    envs, spare, added, seed, steps
):
    replay, naive = dr.Replay(2 * envs + spare), Naive(envs, seed)
    naive.play(added, replay)
    windows = replay.sample(12, steps)
    for index, seen in enumerate(replay.observations(windows.rows)):
        episode, start = naive.places[seen[0]]
        reached = np.array(episode["states"][start + 1 :][:steps])
        padding = (0, steps - len(reached))
        assert windows.length[index] == len(reached) > 0
        assert list(seen[1:]) == list(np.pad(reached, padding, "edge"))
        assert list(windows.action[index]) == list(np.pad(reached + 7, padding))
        assert list(windows.reward[index]) == list(np.pad(reached / 2, padding))
        assert list(windows.notes["twice"][index]) == list(np.pad(reached * 2, padding))
        at_end = reached[-1] == episode["states"][-1]
        assert windows.terminated[index] == (at_end and episode["terminated"])


@given(**HISTORIES, stack=st.integers(1, 4))
def test_a_stack_holds_its_own_episode_and_repeats_the_oldest_frame(
    envs, spare, added, seed, stack
):
    replay, naive = dr.Replay(2 * envs + spare), Naive(envs, seed)
    naive.play(added, replay)
    rows = np.array(replay.rows)
    held = set(replay.observations(rows))
    for frames in replay.observations(rows, stack):
        episode, index = naive.places[frames[-1]]
        past = [state for state in episode["states"][: index + 1] if state in held]
        assert list(frames) == ([past[0]] * stack + past)[-stack:]


@given(**HISTORIES, gaps=st.lists(st.integers(0, 30), min_size=1, max_size=4))
def test_a_restored_replay_goes_on_like_the_original(envs, spare, added, seed, gaps):
    capacity, naive = 2 * envs + spare, Naive(envs, seed)
    original, restored = dr.Replay(capacity, seed=1), dr.Replay(capacity, seed=1)
    for gap in gaps:
        naive.play(gap, original, restored)
        state = copy.deepcopy(codec.decode(codec.encode(restored.state_dict(), "replay")))
        restored = dr.Replay(capacity, seed=2)
        restored.load_state_dict(state)
    naive.play(added, original, restored)
    assert restored.rows == original.rows
    assert_same(restored.sample(20, 3), original.sample(20, 3))
    assert_same(*(each.observations(np.array(each.rows), 3) for each in (restored, original)))


def test_every_transition_is_drawn_equally_often():
    replay, _ = filled(40, 100)
    rows = np.array(replay.rows)
    expected = {row for row in replay.previous(rows) if row in replay.rows}
    drawn, counts = np.unique(replay.sample(1000 * len(expected)).rows[:, 0], return_counts=True)
    assert set(drawn) == expected
    assert counts == pytest.approx(1000, abs=130)


def test_each_frame_is_stored_once_and_keeps_its_type():
    replay, frames = dr.Replay(100), np.arange(11 * 9, dtype=np.uint8).reshape(11, 1, 3, 3)
    for step in range(10):
        replay.add(frames[step], [0], [0.0], frames[step + 1], [False], [False])
    assert len(replay) == 11
    stack = replay.observations(np.array([10]), stack=4)
    assert stack.dtype == np.uint8
    assert np.array_equal(stack[0], frames[7:, 0])


def files_of(step):
    return {path.stat().st_ino: path.stat().st_size for path in step.glob("*.safetensors")}


def test_a_checkpoint_writes_what_is_new_and_links_the_rest_also_after_a_resume(tmp_path):
    naive, written = Naive(50, 0), []
    for _ in range(2):
        with dr.Run("run", keep=None) as run:
            replay = dr.Replay(20_000)
            run.restore(replay=replay)
            for added in (20, 20) if run.step else (400, 20):
                before = files_of(tmp_path / "run/checkpoints" / str(run.step))
                naive.play(added, replay)
                run.save(run.step + 1)
                now = files_of(tmp_path / "run/checkpoints" / str(run.step))
                written.append(sum(size for file, size in now.items() if file not in before))
    assert max(written[1:]) < written[0] / 5


def test_a_replay_resumes_where_hard_links_are_refused(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    replay, naive = filled(64, 30)
    with dr.Run("run", keep=1) as run:
        run.restore(replay=replay)
        for _ in run.steps(12, save_every=1):
            naive.play(3, replay)
    with dr.Run("run") as run:
        run.restore(replay=(restored := dr.Replay(64)))
    assert_same(*(each.observations(np.array(each.rows)) for each in (restored, replay)))


def test_dicts_are_matched_by_key_and_tensors_are_taken():
    replay = dr.Replay(10)
    action = torch.ones(1, 2, requires_grad=True)
    replay.add({"a": [1], "b": [10]}, action, [0], {"b": [20], "a": [2]}, [False], [False])
    replay.add({"b": [20], "a": [2]}, action, [0], {"a": [3], "b": [30]}, [False], [False])
    assert_same(replay.observations(np.arange(3)), {"a": np.arange(1, 4), "b": np.r_[10, 20, 30]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [0, 0, 0]}, r"the shapes \(\(3,\), "),
        ({"action": [0.5, 1]}, "action is float64 .* began as int64"),
        ({"action": {"arm": [1, 2]}}, "action must be an array of numbers"),
        ({"observation": np.zeros((2, 4))}, r"\(2, 4\), but began as float64 \(2, 3\)"),
        ({"truncated": [False]}, "one value for every environment"),
        ({"extra": [1, 2]}, "notes/extra"),
    ],
)
def test_a_step_unlike_the_first_is_refused_and_changes_nothing(change, message):
    replay, zeros, flags = dr.Replay(10), np.zeros((2, 3)), [False, False]
    step = {"observation": zeros, "action": [0, 1], "reward": [0, 0], "next_observation": zeros}
    step |= {"terminated": flags, "truncated": flags}
    replay.add(**step)
    with pytest.raises(dr.InputError, match=message):
        replay.add(**step | change)
    assert len(replay) == 4


@pytest.mark.parametrize("each", [0, [0], [[0], [0], [0]]])
def test_a_step_without_just_one_axis_over_environments_is_refused(each):
    with pytest.raises(dr.InputError, match="environment"):
        dr.Replay(10).add(np.zeros(3), each, each, np.zeros(3), each, each)


def test_rows_that_are_gone_and_an_empty_replay_are_refused():
    with pytest.raises(dr.InputError, match="empty replay"):
        dr.Replay(10).sample(1)
    replay, _ = filled(10, 20)
    with pytest.raises(dr.InputError, match="not in the replay"):
        replay.observations(np.array([replay.rows.start - 1]))


def test_a_state_of_another_capacity_is_refused():
    with pytest.raises(dr.InputError, match="capacity was 10, not 20"):
        dr.Replay(20).load_state_dict(filled(10, 20)[0].state_dict())


def test_a_replay_beyond_memory_is_refused_with_the_figure():
    frames = np.zeros((1, 100, 100), np.uint8)
    with pytest.raises(dr.InputError, match=r"1,000,000,000,000 steps needs 10,02\d,000\.0 GB"):
        dr.Replay(10**12).add(frames, [0], [0], frames, [False], [False])


def test_an_observation_with_an_empty_array_is_stored_and_resumed(tmp_path):
    def seen(value):
        return {"empty": np.zeros((2, 0), np.float32), "position": np.full((2, 1), value)}

    for total in (20, 40):
        with dr.Run(tmp_path) as run:
            replay = dr.Replay(64)
            run.restore(replay=replay)
            for step in run.steps(total):
                replay.add(seen(step), [0, 0], [0, 0], seen(step + 1), [False] * 2, [False] * 2)
    windows = replay.windows(np.array([replay.rows.start]), 30)
    observations = replay.observations(windows.rows[0])
    assert observations["empty"].shape == (31, 0)
    assert observations["position"].ravel().tolist() == list(range(10, 41))


def damage_chunk(step, index):
    folder = Path("run/checkpoints", str(step))
    [checksum] = json.loads((folder / "manifest.json").read_text())["ranks"][0]["replay"]["sealed"][
        index
    ]
    (folder / f"{checksum}.safetensors").write_bytes(bytes(100))  # Through every link to it.


def launch(total, naive):
    with dr.Run("run") as run:
        replay, cpu = dr.Replay(400), torch.device("cpu")
        source = ReplaySource(replay, cpu, priorities=Priorities(400, cpu))
        start = run.restore(**source.parts())
        for _ in run.steps(total, save_every=1):
            naive.play(30, replay)
            source.catch_up()
            source.sample(4)
    return replay, source, start


def test_a_replay_goes_on_without_a_damaged_chunk_and_says_so():
    naive = Naive(2, 0)
    whole, *_ = launch(4, naive)
    damage_chunk(4, 1)
    with pytest.warns(dr.InexactResumeWarning, match="goes on without 50 of its rows"):
        replay, source, start = launch(4, naive)
    assert (start, replay.rows) == (4, whole.rows)
    rows = np.array(replay.rows)
    kept = replay.observations(rows) == whole.observations(rows)
    assert (~kept).sum() == 50
    for windows in (replay.sample(3000, 3), dr.nested.to_numpy(source.sample(3000, 3))):
        assert windows.length.all()
        assert replay.observations(windows.rows, stack=3).all()  # A lost row holds 0.
        assert windows.rows.min() < rows[~kept].min() < windows.rows.max()
    with pytest.warns(dr.InexactResumeWarning):
        launch(5, naive)
    with warnings.catch_warnings(action="error"):
        replay, _, start = launch(5, naive)
    assert start == 5
    assert replay.observations(replay.sample(3000, 3).rows, stack=3).all()


def test_a_damaged_chunk_that_only_the_newest_checkpoint_has_costs_no_exactness(caplog):
    launch(4, Naive(2, 0))
    damage_chunk(4, -1)
    with warnings.catch_warnings(action="error"):
        assert launch(3, None)[2] == 3
    assert "a chunk of part 'replay' is lost" in caplog.text

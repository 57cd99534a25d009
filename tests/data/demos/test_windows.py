import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon.data import demos

from support.demonstrations import SAMPLES, robomimic


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return demos.read(robomimic(tmp_path_factory.mktemp("demos") / "a.hdf5", lengths=(1, 6, 3)))


@given(st.lists(st.integers(-8, 8), min_size=1, max_size=5), st.sampled_from([0, 10**6]))
def test_a_window_stays_inside_its_episode_and_marks_its_padding(episodes, offsets, memory):
    windows = demos.Windows(episodes, {"state": offsets}, memory=memory)
    batch = windows[np.arange(len(windows))]
    places = [(n, step, len(each)) for n, each in enumerate(episodes) for step in range(len(each))]
    for index, (number, step, length) in enumerate(places):
        wanted = [step + offset for offset in offsets]
        expected = [[number, min(max(t, 0), length - 1)] for t in wanted]
        assert batch.values["state"][index].tolist() == expected
        assert batch.valid["state"][index].tolist() == [0 <= t < length for t in wanted]
        assert (batch.episode[index], batch.step[index]) == (number, step)
    assert (windows[-1].values["state"] == batch.values["state"][-1]).all()


def test_episodes_without_actions_mix_in_with_no_valid_action(episodes):
    demos.write("watched.hdf5", [{"front": np.zeros((2, 33, 17, 3), np.uint8)}])
    mixed, offsets = [*episodes, *demos.read("watched.hdf5")], {"front": [0], "action": [0, 1]}
    with pytest.raises(dr.InputError, match=r"watched.hdf5, episode demo_0: .*'front' has shape"):
        demos.Windows(mixed, offsets)
    for memory in 0, 10**6:
        batch = demos.Windows(mixed, offsets, image_size=(16, 24), memory=memory)[[1, 10]]
        assert batch.values["front"].shape == (2, 1, 16, 24, 3)
        assert batch.valid["action"].tolist() == [[True, True], [False, False]]
        assert batch.values["action"].tolist() == [[[0, -1], [1, -1]], [[0, 0], [0, 0]]]


@pytest.mark.parametrize("memory", [0, 10**6])
def test_a_later_files_wider_integers_keep_their_values(memory):
    for name, gear in ("a.hdf5", np.int8(1)), ("b.hdf5", np.int32(1000)):
        demos.write(name, [{"gear": np.full((2, 1), gear), "action": np.zeros((2, 1))}])
    windows = demos.Windows(
        [*demos.read("a.hdf5"), *demos.read("b.hdf5")], {"gear": [0]}, memory=memory
    )
    assert windows[[0, 2]].values["gear"].flatten().tolist() == [1, 1000]


def test_a_missing_camera_is_named_before_anything_is_read(episodes):
    with pytest.raises(dr.InputError, match=r"a.hdf5, episode demo_0: .*'wrist' is missing"):
        demos.Windows(episodes, {"wrist": [0]}, memory=0)


def test_every_format_loads_in_workers_after_the_parent_has_read_it(episodes):
    every = [*episodes, *demos.read(SAMPLES)]
    offsets = {"front": [-1, 0], "state": [0], "action": range(3)}
    windows = demos.Windows(every, offsets, image_size=(16, 16), memory=0)
    here = next(dr.Batches(windows, len(windows)))
    for data in windows, pickle.loads(pickle.dumps(windows)):  # As a spawned worker would get it.
        batches = dr.Batches(data, len(windows), workers=1)
        assert all(dr.nested.leaves(dr.nested.apply(torch.equal, here, next(batches))))
        batches.close()


def test_data_beyond_the_allowance_stays_on_the_disk():
    episode = {"front": np.zeros((100, 128, 128, 3), np.uint8), "action": np.zeros(100)}
    demos.write("large.hdf5", [episode] * 10)
    tracemalloc.start()
    windows = demos.Windows(demos.read("large.hdf5"), {"front": [0], "action": [0]}, memory=10**6)
    windows[np.arange(0, 1000, 100)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < episode["front"].nbytes


def test_a_normaliser_fits_only_the_episodes_given_and_travels_with_a_state_dict(episodes):
    train = episodes[1:]
    values = torch.tensor(np.concatenate([episode.read("action") for episode in train]))
    unit = demos.Normaliser([2]).fit(train, "action")
    loaded = demos.Normaliser([2])
    loaded.load_state_dict(unit.state_dict())
    assert loaded(values).mean(0).tolist() == pytest.approx([0, 0], abs=1e-6)
    assert loaded(values).std(0, correction=0).tolist() == pytest.approx([1, 1])
    assert torch.allclose(loaded.undo(unit(values)), values.float(), atol=1e-6)
    ranged = demos.Normaliser([2]).fit(train, "action", to="range")(values)
    assert (ranged.amin(0).tolist(), ranged.amax(0).tolist()) == ([-1, -1], [1, 1])


def test_a_normaliser_refuses_an_unknown_aim(episodes):
    with pytest.raises(dr.InputError, match="minmax"):
        demos.Normaliser([2]).fit(episodes, "action", to="minmax")


def test_a_constant_field_normalises_to_zero(episodes):
    constant = demos.Normaliser([2]).fit(episodes[:1], "state")
    assert constant(torch.zeros(2)).tolist() == [0, 0]

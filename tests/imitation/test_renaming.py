import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.data import demos
from deadreckon.data.demos.renaming import renamed
from deadreckon.data.demos.views import in_memory
from deadreckon.imitation.keys import Keys

from support.demonstrations import libero, robomimic


def test_fields_are_moved_sliced_joined_and_swapped_all_at_once():
    episodes = demos.read(robomimic("a.hdf5"))
    renames = "state=action", "action=state", " state[1:] + action[:-1] = both", "state[:1]=first"
    old, new = episodes[1], renamed(episodes, renames)[1]
    assert np.array_equal(new.read("action"), old.read("state"))
    assert np.array_equal(new.read("state"), old.read("action"))
    assert new.read("both").tolist() == [[step, step] for step in range(6)]
    assert new.read("first").tolist() == [[1]] * 6


@pytest.mark.parametrize("rename", ["pose[:3]+grip=hand", "grip+grip=hand", "turn+pose=hand"])
@pytest.mark.parametrize("steps", [1, [0, 1, 2]])
def test_live_fields_are_joined_as_those_of_the_data_were(rename, steps):
    shapes, rng = {"pose": (4,), "grip": (), "turn": (3, 3)}, np.random.default_rng(0)
    recorded = {name: rng.random((3, *shape), np.float32) for name, shape in shapes.items()}
    (episode,) = renamed([in_memory("set", "first", recorded, None)], [rename])
    keys = Keys({"hand": episode.fields["hand"]}, {}, [rename])
    found, is_batch = keys.batch_of({name: each[steps] for name, each in recorded.items()})
    assert is_batch == (steps != 1)
    assert np.array_equal(found["hand"], episode.read("hand", np.ravel(steps)))


def test_a_renamed_camera_is_still_known_to_have_been_turned():
    episode = renamed(demos.read(libero("a.hdf5", "lift")), ["front=top"])[0]
    assert "top" in episode.turned
    assert "front" not in episode.columns


@pytest.mark.parametrize(
    ("renames", "message"),
    [
        (["front"], "takes OLD=NEW"),
        (["front="], "takes OLD=NEW"),
        (["frnt=top"], "Did you mean 'front'"),
        (["state[5:]=x"], r"does not fit its shape, \[2\]"),
        (["state[0:0]=x"], "does not fit"),
        (["front[:2]=x"], "does not fit"),
        (["front=x", "state=x"], "two fields"),
        (["state+front=x"], "'front' is a camera"),
    ],
)
def test_a_bad_rename_is_named(renames, message):
    with pytest.raises(InputError, match=message):
        renamed(demos.read(robomimic("a.hdf5")), renames)

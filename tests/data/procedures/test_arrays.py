import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from deadreckon import InputError
from deadreckon.data.procedures.arrays import read_array, read_features

CONTENT = {
    "frames_features": np.arange(6, dtype=np.float32).reshape(2, 3),
    "columns first": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">f8"),
    "scalars": [np.int64(3), 4.5],
    "text": np.array(["ab", "c"]),
}


@pytest.mark.parametrize("protocol", [None, 2, 3, 5])
def test_a_pickled_dict_of_arrays_reads_as_it_was_saved(protocol):
    file = Path("video.npy")
    if protocol:
        file.write_bytes(pickle.dumps(CONTENT, protocol))
    else:
        np.save(file, CONTENT)
    np.testing.assert_equal(read_array(file), CONTENT)
    assert read_features(file).dtype == np.float32


def test_a_pickle_from_numpy_1_reads_too():
    old = pickle.dumps(CONTENT, 3).replace(b"numpy._core", b"numpy.core")
    Path("video.npy").write_bytes(old)
    np.testing.assert_equal(read_array(Path("video.npy")), CONTENT)


@pytest.mark.parametrize("call", [(os.mkdir, ("ran",)), (np.savetxt, ("ran", [1]))])
def test_a_pickle_that_would_run_code_is_refused(call):
    class Call:
        def __reduce__(self):
            return call

    np.save("video.npy", {"frames_features": Call()})
    with pytest.raises(InputError, match=r"Refusing video.npy: loading it would run code"):
        read_features(Path("video.npy"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("value", [CONTENT, np.zeros((9, 9))])
def test_a_file_cut_anywhere_is_named(value):
    np.save(file := Path("video.npy"), value)
    whole = file.read_bytes()
    for length in range(0, len(whole), 23):
        file.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"video\.npy"):
            read_array(file)

"""Reading NumPy and MATLAB files, pickled dicts included, without running any code in them."""

import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from deadreckon import pickles
from deadreckon.errors import InputError, require

SUFFIXES = ".npy", ".mat"


def read_array(path: Path | zipfile.Path) -> Any:
    """The array, or the dict of arrays, in a .npy file."""
    try:
        with path.open("rb") as file:
            return _read(file)
    except InputError as error:
        raise InputError(f"Refusing {path}: {error}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = getattr(error, "strerror", None) or f"it is damaged, or not NumPy's ({error})"
        raise InputError(f"Cannot read {path}: {reason}.") from error


def read_features(path: Path | zipfile.Path) -> np.ndarray:
    """Features that were saved bare, or under the key that PDPP's data sets use."""
    if isinstance(path, Path) and path.suffix.lower() == ".mat":
        return _read_mat(path)
    content = read_array(path)
    if isinstance(content, dict) and "frames_features" not in content:
        raise InputError(f"{path} holds {list(content)[:8]}, and no 'frames_features'.")
    return content["frames_features"] if isinstance(content, dict) else content


def members(path: Path) -> dict[str, zipfile.Path]:
    """The files inside a .npz file. They share one handle, since opening it reads all names."""
    try:
        archive = zipfile.Path(path)
        return {name: archive / name for name in archive.root.namelist()}
    except (OSError, NotImplementedError, ValueError, zipfile.BadZipFile) as error:
        # zipfile raises the second of those when a damaged header claims a newer zip version.
        raise InputError(f"Cannot read {path} as a .npz file: {error}.") from error


def _read_mat(path: Path) -> np.ndarray:
    """The variable named `features`, or else the only matrix, or else the only variable."""
    try:
        variables = _mat_variables(path)
    except InputError:
        raise
    except Exception as error:  # SciPy's reader raises many kinds for a damaged file.
        reason = getattr(error, "strerror", None) or f"it is damaged, or not MATLAB's ({error})"
        raise InputError(f"Cannot read {path}: {reason}.") from error
    numeric = {name: value for name, value in variables.items() if value.dtype.kind in "fiub"}
    named = [name for name in numeric if name.casefold() == "features"]
    matrices = [name for name, value in numeric.items() if value.squeeze().ndim > 1]
    if len(found := named or matrices or list(numeric)) != 1:
        raise InputError(f"{path} holds {list(variables)[:8]}. Name the right matrix 'features'.")
    return numeric[found[0]]


def _mat_variables(path: Path) -> dict[str, np.ndarray]:
    from scipy.io import matlab

    with path.open("rb") as file:
        if matlab.matfile_version(file)[0] < 2:
            return {k: np.asarray(v) for k, v in matlab.loadmat(file).items() if k[:2] != "__"}
        # Version 7.3 is HDF5 with the axes reversed. MATLAB writes no links, nor data elsewhere.
        h5py = require("h5py", "data")
        with h5py.File(file) as content:
            own = [k for k in content if isinstance(content.get(k, getlink=True), h5py.HardLink)]
            return {
                name: np.transpose(item[()])
                for name in own
                if isinstance(item := content[name], h5py.Dataset)
                and not (item.external or item.is_virtual)
            }


def _read(file: IO[bytes]) -> object:
    npy = np.lib.format
    pickled = file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX  # np.load takes these too.
    file.seek(0)
    if not pickled:
        old = npy.read_magic(file) == (1, 0)
        *_, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
        if not dtype.hasobject:
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)
    return pickles.load(file)

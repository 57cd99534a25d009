import gc
import os
import signal
import sys
from pathlib import Path

import pytest

# Its import closes every logging handler. Later on, absl's would take pytest's capture with it.
import submitit  # noqa: F401
from hypothesis import HealthCheck, settings

# Set before any test starts a process, so that those inherit them too.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
    SDL_VIDEODRIVER="dummy",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    WANDB_SILENT="true",
)

# A shell starts background jobs with Ctrl-C ignored, which every process here would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, when it is first imported.


def pytest_collection_finish():
    gc.freeze()  # No collection, and no search for an object's referrers, walks the imports again.


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("recent_torch") and torch.__version__ < "2.13":
        pytest.skip("needs a recent torch")
    if item.get_closest_marker("download") and not os.environ.get("DEADRECKON_TEST_DOWNLOADS"):
        pytest.skip("downloads a model: set DEADRECKON_TEST_DOWNLOADS=1")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """Every test works in an empty folder, and none touches the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEADRECKON_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def _a_gpu(request, monkeypatch):
    """The processes that the test starts get the stand-in too."""
    import torch

    if not request.node.get_closest_marker("gpu") or torch.cuda.is_available():
        yield
        return
    from support import stand_in_cuda

    monkeypatch.setenv(stand_in_cuda.VARIABLE, "1")
    with stand_in_cuda.installed():
        yield


@pytest.fixture
def real_gpu():
    """Call it where a test on CUDA comes to what the stand-in cannot do."""
    from support import stand_in_cuda

    return lambda why: stand_in_cuda.VARIABLE in os.environ and pytest.skip(f"{why} needs a GPU")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which are not part of the project."""
    if not os.environ.get("DEADRECKON_TEST_DATA"):
        pytest.skip("reads public data: set DEADRECKON_TEST_DATA to its folder")
    return Path(os.environ["DEADRECKON_TEST_DATA"])


@pytest.fixture
def cli(capsys):
    """Runs `deadreckon` in this process, and returns its status and output."""
    from deadreckon.cli import main

    from support.processes import Ended

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Ended(status, *capsys.readouterr())

    return run

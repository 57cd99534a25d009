import subprocess
import sys
from pathlib import Path

import pytest

import deadreckon as dr

from support.own_code import train


@pytest.mark.parametrize(
    "flags", ["ppo --hidden 2000000 2000000", "ppo --envs 10000000000", "sac --batch-size 1e12"]
)
def test_an_impossible_size_is_refused_in_one_line_before_torch_is_loaded(flags):
    code = "import sys, deadreckon.cli as c; print(c.main(), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "train", *flags.split()]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout == "2 False\n"
    assert ended.stderr.count("\n") == 1
    assert not Path("runs").exists()


def test_a_size_that_no_estimate_catches_is_refused_when_it_fails():
    with pytest.raises(dr.InputError, match="do not fit in memory"):
        train("muzero", **{"model.latent": 10**13})
    assert not Path("run").exists()

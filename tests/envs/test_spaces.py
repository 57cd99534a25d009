import json

import numpy as np
import pytest
from gymnasium import spaces

import deadreckon as dr
from deadreckon.envs.spaces import as_arrays, describe, rebuild


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])),
        spaces.Box(0, 1, (10, 10, 4), bool),
        spaces.Box(0, 255, (84, 84), np.uint8),
        spaces.Box(-1, 1, (), np.float64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 0]]),
        spaces.Dict(b=spaces.MultiBinary([2, 3]), a=spaces.Tuple([spaces.MultiBinary(2)])),
    ],
    ids=str,
)
def test_a_space_survives_json(space):
    assert rebuild(json.loads(json.dumps(describe(space), allow_nan=False))) == space


@pytest.mark.filterwarnings("error")
def test_fractions_that_an_integer_space_would_lose_are_refused():
    space = spaces.Box(0, 255, (2,), np.uint8)
    assert as_arrays(space, np.array([3.0, 200.0]), "observation").tolist() == [3, 200]
    with pytest.raises(dr.InputError, match=r"observation has values that .* uint8"):
        as_arrays(space, np.array([0.25, 0.75]), "observation")

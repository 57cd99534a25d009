import os
from pathlib import Path

import numpy as np
import pytest

from deadreckon.data import demos
from deadreckon.envs.making import make_env


@pytest.fixture
def recorded():
    path = Path(os.environ.get("DEADRECKON_TEST_DATA", "-"), "pusht/pusht_cchi_v7_replay.zarr")
    if not path.exists():
        pytest.skip("DEADRECKON_TEST_DATA does not name a folder with Push-T's demonstrations.")
    return demos.read(path)


def test_recorded_actions_lead_to_the_recorded_states_and_pictures(recorded):
    for episode in recorded[[0, 101]]:
        states, frames = episode.read("state"), episode.read("img")
        with make_env("PushT/state") as plain, make_env("PushT/pixels") as camera:
            for env in plain, camera:
                env.reset(seed=0, options={"state": states[0]})
            for step, action in enumerate(episode.read("action")[:60], 1):
                assert plain.step(action)[0] == pytest.approx(states[step], abs=0.05)
                seen = camera.step(action)[0]
                assert np.abs(seen["pixels"] - frames[step].astype(float)).mean() < 0.5


def test_the_reward_is_the_share_of_the_goal_that_is_covered():
    with make_env("PushT/state") as env:
        env.reset(seed=0, options={"state": [30, 30, 256, 256, np.pi / 4]})
        assert env.step(np.float32([30, 30]))[1:3] == (1.0, True)
        env.reset(seed=0, options={"state": [30, 30, 420, 350, 0]})
        assert env.step(np.float32([30, 30]))[1:3] == (0.0, False)
        # Turned by half a circle about the middle of the bar, only the bar covers the goal.
        bar = 256 + 30 * np.array([-np.sin(np.pi / 4), np.cos(np.pi / 4)])
        env.reset(seed=0, options={"state": [30, 30, *bar, 5 * np.pi / 4]})
        assert env.step(np.float32([30, 30]))[4]["coverage"] == pytest.approx(3600 / 6300)


def test_an_episode_depends_only_on_its_seed_and_actions():
    def play(env, seed):
        start = env.reset(seed=seed)[0]
        return np.array([env.step(start[2:4] + step)[0] for step in range(20)])

    with make_env("PushT/state") as used, make_env("PushT/state") as new:
        other = play(used, 1)
        assert np.array_equal(again := play(used, 2), play(new, 2))
        assert not np.array_equal(again, other)

import gymnasium as gym
import numpy as np
import pytest

import deadreckon as dr
from deadreckon.envs.atari import for_learning
from deadreckon.envs.atari_scores import SCALES, human_normalised
from deadreckon.envs.making import make_env
from deadreckon.envs.step import Step

from support.rollouts import roll, same, saved

pytest.importorskip("ale_py")


def test_a_game_has_colour_frames_no_sticky_actions_and_the_benchmarks_length():
    with make_env("Atari100k/Pong") as env:
        frame, before = env.reset(seed=0)
        *_, after = env.step(0)
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0
        assert env.get_wrapper_attr("_max_episode_steps") == 27_000
    assert (frame.shape, frame.dtype) == ((96, 96, 3), np.uint8)
    assert 1 <= before["episode_frame_number"] <= 30
    assert after["episode_frame_number"] - before["episode_frame_number"] == 4


def test_each_of_the_26_games_is_one_that_the_emulator_has():
    assert len(SCALES) == 26
    assert all(f"ALE/{name.partition('/')[2]}-v5" in gym.registry for name in SCALES)
    with pytest.raises(dr.InputError, match="Did you mean 'Atari100k/Qbert'"):
        make_env("Atari100k/Qbrt")


def test_learning_sees_lives_and_signs_while_the_return_is_the_whole_games_score():
    rng, steps = np.random.default_rng(0), []
    with dr.Envs("Atari100k/Qbert") as envs:
        while not (steps and steps[-1].returns):
            steps.append(envs.step(rng.integers(6, size=1)))
    raw = [step.reward.item() for step in steps]
    learned = [for_learning(Step(*dr.nested.to_device(s[:7], "cpu"), info=s.info)) for s in steps]
    assert steps[-1].returns == [sum(raw)]
    assert max(raw) >= 25
    assert [step.reward.item() for step in learned] == np.sign(raw).tolist()
    assert sum(step.terminated.item() for step in steps) == 1
    assert sum(step.terminated.item() for step in learned) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("error::deadreckon.InexactResumeWarning")
def test_a_game_resumes_exactly_after_lost_lives_and_earlier_games():
    with dr.Envs("Atari100k/Breakout") as original, dr.Envs("Atari100k/Breakout") as restored:
        roll(original, 330)
        assert original.state_dict()["episodes"][0]["number"] > 0
        restored.load_state_dict(saved(original))
        assert same(roll(restored, 60), roll(original, 60))


def test_random_play_counts_as_0_and_a_human_as_1():
    scores = [human_normalised("Atari100k/Pong", score) for score in (-20.7, 14.6, 21)]
    assert scores == pytest.approx([0, 1, 1.1813], abs=1e-4)

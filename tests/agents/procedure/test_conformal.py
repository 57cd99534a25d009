import numpy as np
import pytest

import deadreckon as dr
from deadreckon.agents.procedure.conformal import Calibration, videos_needed
from deadreckon.agents.procedure.evaluation import crossed_floors


def simulated_coverage(videos, shared, strict):
    """Scores are Gaussian, and a video's windows have `shared` of their variance in common."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(1500):
        video = np.repeat(np.arange(videos), rng.integers(5, 15, videos))
        common, own = rng.normal(size=videos)[video], rng.normal(size=len(video))
        calibration = Calibration(
            (shared**0.5 * common + (1 - shared) ** 0.5 * own)[:, None], video
        )
        covered.append(np.mean(np.exp(-rng.normal(size=100)) >= calibration.floors(0.9, strict)))
    return np.mean(covered), calibration.guarantee(0.9, strict)


@pytest.mark.parametrize("strict", [False, True])
def test_the_guarantee_holds_when_the_windows_of_a_video_all_fail_together(strict):
    coverage, guarantee = simulated_coverage(10, 1.0, strict)
    assert guarantee == pytest.approx(0.9 if strict else 0.9 * 10 / 11)
    assert guarantee <= coverage < 0.92


def test_coverage_is_at_the_level_when_they_are_loosely_related():
    assert simulated_coverage(20, 0.2, False)[0] == pytest.approx(0.9, abs=0.01)


def test_one_long_easy_video_does_not_shrink_the_sets():
    video = np.concatenate([np.zeros(1000), np.arange(1, 10)])
    scores = (video > 0)[:, None] * 5.0
    assert -np.log(Calibration(scores, video).floors(0.9)) == pytest.approx([5], abs=0.001)


@pytest.mark.parametrize(("level", "needed"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.99, 99)])
def test_many_windows_do_not_make_up_for_too_few_videos(level, needed):
    assert videos_needed(level) == needed
    few, enough = (
        Calibration(np.ones((200 * videos, 2)), np.arange(videos).repeat(200))
        for videos in (needed - 1, needed)
    )
    assert (few.floors(level) == 0).all()
    assert (enough.floors(level, strict=True) > 0).all()
    with pytest.warns(UserWarning, match=f"need {needed} calibration videos"):
        few.warn_if_too_few(level)
    with pytest.raises(dr.InputError, match="between 0 and 1"):
        enough.floors(100 * level)


def test_a_video_has_no_say_in_the_floors_that_judge_it():
    video, scores = np.arange(12).repeat(3), np.random.default_rng(0).random((36, 1))
    before = crossed_floors(Calibration(scores, video), 0.8, False)
    after = crossed_floors(Calibration(scores + 9 * (video == 4)[:, None], video), 0.8, False)
    assert (before == after)[video == 4].all()
    assert (before != after).any()

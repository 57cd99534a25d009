import numpy as np
import pytest

import deadreckon as dr
from deadreckon.agents.procedure import metrics


def test_plan_metrics_match_a_worked_example():
    true, predicted = np.array([[1, 2, 3], [4, 4, 5]]), np.array([[1, 2, 3], [4, 1, 8]])
    assert metrics.plan_metrics(predicted, true) == pytest.approx(
        {
            "success_rate": 1 / 2,
            "accuracy": 4 / 6,
            "first_accuracy": 1,
            "last_accuracy": 1 / 2,
            "iou": (1 + 1 / 4) / 2,
            "pooled_iou_256": 4 / 6,
        }
    )


def test_modes_are_the_true_plans_with_the_same_ends():
    true = np.array([[0, 1, 9], [0, 2, 9], [5, 5, 5]])
    samples = np.array([[[0, 2, 9], [0, 3, 9]], [[0, 1, 9], [0, 2, 9]], [[0, 1, 9], [0, 1, 9]]])
    expected = {"mode_precision": (1 / 2 + 1 + 0) / 3, "mode_recall": (1 / 2 + 1 + 0) / 3}
    assert metrics.mode_metrics(samples, true) == pytest.approx(expected)
    assert metrics.mode_metrics(samples[:, :1], true)["mode_recall"] == pytest.approx(1 / 3)


def test_windows_that_fail_together_count_as_one_trial():
    video = np.arange(20).repeat(10)
    together = metrics.clustered_interval(video % 2 == 0, video)
    assert together == pytest.approx(dr.stats.success_interval(10, 20), abs=0.01)
    apart = metrics.clustered_interval(np.arange(200) % 2 == 0, video)
    assert apart == pytest.approx(dr.stats.success_interval(100, 200))

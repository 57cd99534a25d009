import numpy as np
import pytest
from torch.utils.data import BatchSampler, DistributedSampler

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
            "pooled_iou_pdpp": (1 + 1 / 4) / 2,  # Each rank has one window.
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


def test_pdpps_pools_are_the_batches_that_eight_ranks_would_load():
    true = np.arange(3 * 603).reshape(-1, 3) // 20  # Neighbours share their steps, as in a video.
    predicted = true + np.random.default_rng(0).integers(0, 2, true.shape)
    pooled, sizes = [], []
    for rank in range(8):
        sampler = DistributedSampler(true, num_replicas=8, rank=rank, shuffle=False)
        for batch in BatchSampler(sampler, 32, drop_last=False):
            ours, theirs = {*predicted[batch].ravel()}, {*true[batch].ravel()}
            pooled.append(len(ours & theirs) / len(ours | theirs))
            sizes.append(len(batch))
    found = metrics.plan_metrics(predicted, true)
    assert found["pooled_iou_pdpp"] == pytest.approx(np.average(pooled, weights=sizes))
    assert found["pooled_iou_pdpp"] < found["pooled_iou_256"] - 0.01

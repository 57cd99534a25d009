import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.muzero.targets import (
    mixed_with_uniform,
    n_step_targets,
    return_horizons,
    traced_targets,
)
from deadreckon.replay.source import ReplaySource


def episode(ending):
    """An episode through states 0 to 3 with rewards 1, 2, 4, where state s is valued at 100 s."""
    replay = dr.Replay(16)
    for state, reward in enumerate([1.0, 2.0, 4.0]):
        flags = ([state == 2 and ending == kind] for kind in ("terminated", "truncated"))
        replay.add(np.array([state]), [0], [reward], np.array([state + 1]), *flags)
    return replay


def targets_of(ending, discount=0.5, horizon=2, unroll=4):
    source = ReplaySource(episode(ending), torch.device("cpu"))
    window, horizons = source.windows(torch.tensor([0]), unroll + 3), torch.tensor([horizon])
    values = 100.0 * source.observations(window.rows[0, horizon : horizon + unroll + 1]).T
    return n_step_targets(window, horizons, values, discount)


def test_after_termination_nothing_is_added_and_the_model_learns_that():
    targets = targets_of("terminated")
    assert targets.value.tolist() == [[1 + 1 + 50, 2 + 2, 4, 0, 0]]
    assert targets.reward.tolist() == [[1, 2, 4, 0]]
    assert targets.known.all()
    assert targets.acted.tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize("ending", ["truncated", "still running"])
def test_truncation_bootstraps_from_the_true_last_state_and_masks_what_follows(ending):
    targets = targets_of(ending)
    assert targets.value[0, :3].tolist() == [1 + 1 + 50, 2 + 2 + 75, 4 + 150]
    assert targets.known.tolist() == [[1, 1, 1, 0, 0]]


def test_with_two_players_each_value_is_for_the_one_to_move():
    assert targets_of("terminated", -1.0, horizon=3).value[0, :3].tolist() == [1 - 2 + 4, 2 - 4, 4]
    assert targets_of("terminated", -1.0, horizon=1).value[0, :3].tolist() == [-99, -198, 4]


def test_older_experience_trusts_fewer_of_its_rewards():
    ages = torch.tensor([0, 500, 1000, 9000])
    assert return_horizons(ages, 10, stale=1000).tolist() == [10, 5, 1, 1]
    assert return_horizons(ages, 10, stale=0).tolist() == [10] * 4


def traced(ending, traces, discount=0.5, horizon=2):
    replay = ReplaySource(episode(ending), torch.device("cpu"))
    windows = replay.windows(torch.tensor([0]), 7)
    values = 100.0 * replay.observations(windows.rows[0], 1).T
    traces = torch.tensor([[*traces, 1, 1, 1, 1.0]])
    return traced_targets(windows, torch.tensor([horizon]), values, traces, discount, states=5)


@pytest.mark.parametrize("ending", ["terminated", "truncated", "still running"])
@pytest.mark.parametrize("discount", [0.5, -1.0])
@pytest.mark.parametrize("horizon", [1, 2, 3])
def test_traces_of_one_give_the_n_step_return(ending, discount, horizon):
    ours, plain = (
        traced(ending, [1, 1, 1], discount, horizon),
        targets_of(ending, discount, horizon),
    )
    assert ours.known.tolist() == plain.known.tolist()
    assert ours.value[ours.known].tolist() == plain.value[plain.known].tolist()


def test_a_return_stops_before_an_action_that_the_policy_would_not_take():
    assert traced("terminated", [1, 0, 1]).value[0, :3].tolist() == [1 + 50, 100, 4]
    halfway = [(1 + 50 + 1 + 1 + 50) / 2, (100 + 2 + 2) / 2, 4]
    assert traced("terminated", [1, 0.5, 1]).value[0, :3].tolist() == halfway


def test_a_uniform_mix_gives_nothing_to_an_action_without_weight():
    mixed = mixed_with_uniform(torch.tensor([[0.9, 0.1, 0], [0, 0, 0]]), 0.5)
    torch.testing.assert_close(mixed, torch.tensor([[0.7, 0.3, 0], [0, 0, 0]]))

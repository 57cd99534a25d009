import gymnasium as gym
import numpy as np
import pytest

from deadreckon.agents.muzero.actions import actions_for
from deadreckon.agents.muzero.config import MuZeroConfig
from deadreckon.agents.muzero.holding import HeldActions

CONFIG = MuZeroConfig(steps=10_000, warmup=100, hold=0.2)
COUNT, SEARCHED = 64, -1


def holds(informed=True):
    held = HeldActions(actions_for(gym.spaces.Discrete(50), CONFIG), CONFIG)
    held.observe(np.arange(COUNT) * informed - 1.0, np.zeros(COUNT, bool))
    return held


def actions(held, step, first=False, legal=None):
    """[T, B], with SEARCHED where nothing was held."""
    rng, chosen = np.random.default_rng(0), np.full(COUNT, SEARCHED)
    return np.array(
        [held.replace(chosen, np.full(COUNT, first), legal, rng, step) for _ in range(600)]
    )


@pytest.mark.parametrize(("step", "share"), [(50, 1), (101, 0.2), (5_100, 0.1), (10_100, 0.05)])
def test_the_share_of_held_steps_falls_to_a_floor(step, share):
    assert (actions(holds(), step) != SEARCHED).mean() == pytest.approx(share, abs=0.02)


def test_every_step_is_held_while_rewards_say_nothing_but_not_for_ever():
    assert (actions(holds(informed=False), 4_000) != SEARCHED).all()
    assert (actions(holds(informed=False), 6_000) != SEARCHED).mean() < 0.2


def test_a_hold_lasts_many_steps_and_ends_with_its_episode():
    within, across = (actions(holds(), 50, first) for first in (False, True))
    assert (within[1:] == within[:-1]).mean() > 0.85
    assert (across[1:] == across[:-1]).mean() < 0.05


def test_an_illegal_action_is_never_held():
    legal = np.broadcast_to(np.arange(50) < 10, (COUNT, 50))
    assert actions(holds(), 50, legal=legal).max() == 9

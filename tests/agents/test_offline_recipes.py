"""What the offline agents tell the driver and the loader about themselves."""

import contextlib

import pytest
import torch

from deadreckon.agents.catalogue import find_recipe
from deadreckon.run.config import flatten

from support.demonstrations import robomimic


@contextlib.contextmanager
def started(agent, **values):
    recipe = find_recipe(agent)
    trainer = recipe.build(recipe.configure(values, smoke=True), torch.device("cpu"))
    with contextlib.closing(trainer):
        yield recipe, trainer


@pytest.mark.parametrize("agent", ["lifelong", "video-action", "procedure", "act"])
def test_policy_in_finds_every_weight_that_training_changes(agent):
    values = {
        "lifelong": {"data": [str(robomimic("a.hdf5"))], "method": "packnet"},
        "video-action": {},
        "act": {},
        "procedure": {"ema_start": 0},
    }
    with started(agent, **values[agent]) as (recipe, trainer):
        before = {name: x.clone() for name, x in tensors(trainer.policy).items()}
        for step in range(1, 21):
            trainer.advance(step)
        checkpoint = flatten({name: part.state_dict() for name, part in trainer.parts().items()})
        after = tensors(trainer.policy)
    ((start, there),) = recipe.policy_in.items()
    assert any(not torch.equal(before[name], after[name]) for name in after)
    for name, weights in after.items():
        mapped = name.startswith(start)
        found = checkpoint[there + name.removeprefix(start)] if mapped else before[name]
        assert torch.equal(found, weights), name


def tensors(policy):
    return {name: value for name, value in policy.state_dict().items() if torch.is_tensor(value)}


def test_video_action_prefers_a_high_success_rate_but_a_low_error():
    with started("video-action") as (_, trainer):
        assert not trainer.lower_is_better
    with started("video-action", data=[str(robomimic("a.hdf5"))]) as (_, trainer):
        assert trainer.lower_is_better

"""The model whose state is the board, on 2048, whose rules are known."""

import gymnasium as gym
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.muzero.actions import actions_for
from deadreckon.agents.muzero.board_model import BoardModel
from deadreckon.agents.muzero.config import ModelConfig, MuZeroConfig
from deadreckon.agents.muzero.latent_model import LatentModel


def random_model(side, codes):
    dr.seed_all(side)
    config = MuZeroConfig(model=ModelConfig(network="board", hidden=8, channels=6, codes=codes))
    actions = actions_for(gym.spaces.Discrete(3), config)
    model = BoardModel(config, {}, gym.spaces.Box(0, 1, (side, side, 7)), actions)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model, torch.rand(5, 1, side, side, 7)


@pytest.mark.parametrize("side", [3, 4, 5])
def test_a_turned_or_mirrored_board_has_the_same_value_and_another_policy(side):
    model, boards = random_model(side, codes=0)
    first = model.initial_inference(boards)
    for view in (boards.flip(2), boards.flip(3), boards.transpose(2, 3)):
        other = model.initial_inference(view)
        torch.testing.assert_close(other.value, first.value, rtol=1e-3, atol=1e-3)
        assert not torch.allclose(other.policy_logits, first.policy_logits, atol=0.01)
    shuffled = model.initial_inference(boards.roll(1, 2))
    assert not torch.allclose(shuffled.value, first.value, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("codes", [0, 4])
@torch.no_grad()
def test_training_unrolls_what_the_search_steps_through(codes):
    model, boards = random_model(4, codes)
    actions, drawn = torch.randint(3, (5, 2)), torch.randint(4, (5, 2))
    unrolled = model.unroll(boards, actions, (lambda _: torch.eye(4)[drawn]) if codes else None)
    step = model.initial_inference(boards)
    for k in range(2):
        before, step = step.state, model.recurrent_inference(step.state, actions[:, k])
        pairs = [(step.reward, model.scalar(unrolled.reward[:, k]))]
        if codes:
            outcomes = model.outcomes(before, actions[:, k], range(3, 7))
            pairs += [
                (step.value, model.scalar(unrolled.chance.value[:, k])),
                (step.policy_logits[:, 3:], unrolled.chance.chance_logits[:, k]),
                (outcomes[range(5), drawn[:, k]], unrolled.latent[:, k]),
            ]
            step = model.recurrent_inference(step.state, 3 + drawn[:, k])
        pairs += [
            (step.value, model.scalar(unrolled.value[:, k + 1])),
            (step.policy_logits[:, :3], unrolled.policy_logits[:, k + 1]),
            (model.latent(step.state), unrolled.latent[:, k]),
        ]
        for searched, trained in pairs:
            torch.testing.assert_close(searched, trained, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_imagined_boards_stay_finite_however_deep_the_search():
    model, boards = random_model(4, codes=0)
    step = model.initial_inference(boards)
    for _ in range(200):
        step = model.recurrent_inference(step.state, torch.randint(3, (5,)))
    assert step.value.isfinite().all()


@pytest.mark.slow
def test_it_learns_how_tiles_slide_and_its_codes_learn_where_new_ones_fall():
    recipe = find_recipe("stochastic-muzero")
    quick = {"steps": 4_096, "updates_per_step": 0.1, "batch_size": 48, "model.channels": 8}
    config = recipe.configure({**quick, "lr": 0.01, "model.hidden": 64, "search.simulations": 2})
    dr.seed_all(0)
    trainer = recipe.build(config, torch.device("cpu"))
    for step in range(config.envs, config.steps + 1, config.envs):
        metrics = trainer.advance(step)
    batch = trainer.agent.sample(trainer.source)
    predicted, observed = trainer.agent.unroll(batch)
    acted = batch.acted[:, 0]
    before, imagined, after = (
        boards.reshape(-1, 16, 16)[acted].argmax(-1)
        for boards in (batch.observation, predicted.latent, observed)
    )
    assert (imagined == after).float().mean() > 0.9 > 0.75 > (before == after).float().mean()
    assert metrics["model/codes_used"] > 8


@pytest.mark.parametrize(
    "parts",
    [{"model.lines": True}, {"model.blocks": 1}, {"encoder": lambda space: torch.nn.Flatten()}],
)
def test_parts_of_the_latent_network_take_its_place(parts):
    recipe = find_recipe("stochastic-muzero")
    trainer = recipe.build(recipe.configure({"envs": 1, **parts}), torch.device("cpu"))
    assert isinstance(trainer.policy.model, LatentModel)


@pytest.mark.parametrize(
    ("env", "message"),
    [("CartPole-v1", "need images or boards"), ("OpenSpiel/connect_four", "need a square board")],
)
def test_what_is_not_a_square_board_is_named(cli, env, message):
    result = cli("train", "muzero", "--env", env, "--model.network", "board", "--smoke")
    assert result.status == 2
    assert message in result.err

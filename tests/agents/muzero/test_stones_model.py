"""The model whose state is the board of a game for two, on Connect Four."""

import numpy as np
import onnxruntime
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.muzero.latent_model import LatentModel
from deadreckon.nn.boards import Lines

ENV = "OpenSpiel/connect_four"


def experiment_with(**settings):
    recipe = find_recipe("gumbel-muzero")
    dr.seed_all(0)
    config = recipe.configure({"env": ENV, "envs": 16, **settings})
    return recipe.build(config, torch.device("cpu"))


@pytest.mark.parametrize(
    ("rows", "columns", "lines"), [(6, 7, 69), (3, 3, 8), (1, 5, 2), (5, 2, 4)]
)
def test_every_line_of_a_board_is_read_once(rows, columns, lines):
    layer = Lines(2, rows, columns, 3)
    assert layer(torch.rand(5, 2, rows, columns)).shape == (5, layer.width) == (5, 3 * lines + 3)
    assert len(layer.cells.view(lines, -1).unique(dim=0)) == lines


@pytest.mark.slow
def test_it_learns_where_a_stone_falls():
    quick = {"updates_per_step": 0.15, "batch_size": 32, "model.hidden": 16, "lr": 0.01}
    trainer = experiment_with(**quick, steps=3_200, **{"search.simulations": 1})
    for step in range(16, 3_201, 16):
        trainer.advance(step)
    batch = trainer.agent.sample(trainer.source)
    predicted, observed = trainer.agent.unroll(batch)
    assert (predicted.latent.round() == observed).all(-1).float().mean() > 0.9


@torch.no_grad()
def test_nothing_is_earned_after_a_move_that_wins():
    model = experiment_with().policy.model
    model.reward.bias[-1] = model.value.bias[-1] = 30
    start, move = model.initial_inference(torch.zeros(1, 1, 4, 6, 7)), torch.tensor([3])
    won = model.recurrent_inference(start.state, move)
    later = model.recurrent_inference(won.state, move)
    assert torch.cat([won.reward, later.reward, later.value]).tolist() == pytest.approx(
        [1, 0, 0], abs=1e-3
    )


@pytest.mark.slow
@pytest.mark.recent_torch
def test_it_is_exported(cli):
    dr.train_agent("gumbel-muzero", env=ENV, smoke=True, video=False, folder="run")
    assert cli("export", "run", "--onnx", "m.onnx").status == 0
    seen = np.random.default_rng(0).random((3, 4, 6, 7), np.float32)
    (found,) = onnxruntime.InferenceSession("m.onnx").run(["policy_logits"], {"observation": seen})
    wanted = dr.load_policy("run").module.searched.initial_inference(torch.from_numpy(seen))
    np.testing.assert_allclose(found, wanted.policy_logits.detach(), atol=1e-4)


@pytest.mark.parametrize("other", [{"model.kernel": 4}, {"frame_stack": 2}, {"model.codes": 2}])
def test_settings_that_it_cannot_follow_bring_the_latent_network_back(other):
    assert isinstance(experiment_with(**other).policy.model, LatentModel)


def test_what_is_no_board_of_a_game_for_two_is_named():
    with pytest.raises(dr.InputError, match="needs the board of a game for two"):
        experiment_with(env="CartPole-v1", **{"model.network": "stones"})

"""The agent that Atari 100k gets, at a small size."""

import contextlib
import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.muzero.agent import MuZero
from deadreckon.agents.muzero.policy import Planner
from deadreckon.agents.muzero.recipes import EFFICIENTZERO
from deadreckon.agents.muzero.targets import running_sums
from deadreckon.envs import spaces
from deadreckon.nn.augmentation import augment
from deadreckon.replay.source import ReplaySource
from deadreckon.train.building import build_agent

SMALL = {
    **EFFICIENTZERO.families["Atari100k"],
    "model.channels": 16,
    "model.hidden": 16,
    "model.projection": 32,
    "model.bins": 11,
    "model.value_limit": 3.0,
    "frame_stack": 2,
    "unroll": 2,
    "env": "support.planning_envs:Catch-v0",
    "replay_size": 1_000,
    "graphs": True,
}


def new_agent(config, side=24):
    pixels, actions = gym.spaces.Box(0, 255, (side, side, 3), np.uint8), gym.spaces.Discrete(3)
    described = map(spaces.describe, (pixels, actions))
    spec = dict(zip(("observation_space", "action_space"), described, strict=True), players=1)
    dr.seed_all(0)
    return build_agent(MuZero, Planner(config, spec), config, torch.device("cpu"))


def episode(rewards, starts, weight=1.0):
    """One episode that terminates, in which action k follows state k. Draws begin at `starts`."""
    replay, rng = dr.Replay(20), np.random.default_rng(0)
    frames = rng.integers(256, size=(len(rewards) + 1, 1, 24, 24, 3), dtype=np.uint8)
    for k, reward in enumerate(rewards):
        notes = {"move": [k], "policy": np.float32([[1, 0, 0]]), "legal": [[True, False, True]]}
        replay.add(frames[k], [k], [reward], frames[k + 1], [k + 1 == len(rewards)], [0], **notes)
    source, weights = ReplaySource(replay, torch.device("cpu")), torch.full(starts.shape, weight)
    source.catch_up()
    source.sample = lambda _, length: source.windows(starts, length)._replace(weight=weights)
    return source


def test_the_network_has_the_papers_shape():
    agent = new_agent(EFFICIENTZERO.configure({"env": "Atari100k/Pong"}), side=96)
    model = agent.policy.model
    assert model.state(torch.zeros(1, 4, 96, 96, 3)).latent.shape == (1, 64 * 6 * 6)
    np.testing.assert_allclose(model.support.centres, np.arange(-300, 301), atol=5e-3)
    assert (model.prefix.input_size, model.prefix.hidden_size) == (16 * 6 * 6, 512)
    assert [layer.out_features for layer in agent.predictor[::3]] == [256, 1024]


def test_training_unrolls_what_the_search_steps_through_at_half_the_gradient_a_step():
    model = new_agent(EFFICIENTZERO.configure(SMALL)).policy.model
    for head in (model.reward, model.value, model.policy):
        torch.nn.init.normal_(head[-1].weight)
    frames, actions = torch.rand(3, 2, 24, 24, 3) * 255, torch.tensor([[0, 1], [2, 2], [1, 0]])
    unrolled, steps = model.unroll(frames, actions, None), [model.initial_inference(frames)]
    for action in actions.T:
        steps.append(model.recurrent_inference(steps[-1].state, action))
    for found, field in (model.scalar(unrolled.value), 0), (unrolled.policy_logits, 2):
        torch.testing.assert_close(found, torch.stack([step[field] for step in steps], 1))
    rewards = torch.stack([step.reward for step in steps[1:]], 1)
    torch.testing.assert_close(model.scalar(unrolled.reward), rewards.cumsum(1))
    ends, first = (unrolled.latent[:, 1], steps[2].state.latent), model.representation[0].weight
    halved, whole = (torch.autograd.grad(end.sum(), first)[0] for end in ends)
    torch.testing.assert_close(halved, whole / 4)


def test_the_loss_is_the_one_worked_out_by_hand():
    """Each head is made to give fixed odds, over the bins -1, 0 and 1 of the scaled value."""
    settings = {"model.bins": 3, "model.value_limit": 2.988, "discount": 0.5, "return_steps": 2}
    settings |= {"shift": 0, "intensity": 0, "entropy_weight": 0.005}
    agent = new_agent(EFFICIENTZERO.configure(SMALL | settings))
    model = agent.policy.model
    odds = {"reward": [0.1, 0.6, 0.3], "value": [0.2, 0.3, 0.5], "policy": [0.7, 0.2, 0.1]}
    for name, row in odds.items():
        getattr(model, name)[-1].bias.data = torch.tensor(row).log()
    source, batches = episode([1, -1, 1], torch.tensor([0]), weight=0.01), []
    agent.update = lambda batch: batches.append(batch) or agent.loss(batch)
    agent.learn(source)
    [batch] = batches

    def scaled(x):
        return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + x / 1000

    def cross_entropy(x, name):
        low, middle, high = np.log(odds[name])
        return -(1 - abs(scaled(x))) * middle - abs(scaled(x)) * (high if x > 0 else low)

    estimate = 0.687953  # The value head's mean bin is 0.3, and this scales to that.
    assert scaled(estimate) == pytest.approx(0.3, abs=1e-4)
    returns = 1 - 0.5 + 0.25 * estimate, -1 + 0.5, 1  # Only the first ends before the episode.
    searched = batch.policy[0].numpy()
    assert not searched[:, 1].any()  # It is illegal.
    assert searched[:, 2].all()  # The stored policy had nothing here, and the new search has.
    with torch.no_grad():
        state, cosines = model.initial_inference(batch.observation).state, []
        for k in range(2):
            state = model.recurrent_inference(state, torch.tensor([k])).state
            a = agent.predictor(agent.projector(state.latent[None])).ravel().numpy()
            b = (
                agent.projector(model.state(batch.next_observations[k, None]).latent[None])
                .ravel()
                .numpy()
            )
            cosines.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    sums = {
        "reward": cross_entropy(1, "reward") + cross_entropy(1 - 1, "reward"),
        "value": sum(cross_entropy(x, "value") for x in returns),
        "policy": -(searched * np.log(odds["policy"])).sum(),
        "consistency": 2 - sum(cosines),
        "entropy": 3 * sum(p * math.log(p) for p in odds["policy"]),
    }
    means = {name: 0.1 * total / 3 for name, total in sums.items()}  # At the least weight.
    loss = agent.loss(batch)
    assert {n: loss.metrics[f"loss/{n}"].item() for n in means} == pytest.approx(means, rel=1e-3)
    total = np.dot([1, 0.5, 1, 5, 0.005], [*means.values()])
    assert loss.total.item() == pytest.approx(total, rel=1e-3)
    assert loss.errors.item() == pytest.approx(estimate - returns[0], abs=1e-3)


def test_targets_stay_as_they_are_between_passes_and_old_states_come_to_take_search_values():
    settings = {"reanalyse_every": 2, "search_values_after": 2, "search_values_age": 2}
    agent = new_agent(
        EFFICIENTZERO.configure(SMALL | settings | {"batch_size": 4, "lr_updates": 1})
    )
    source, seen = episode([1, -1, 1], rows := torch.arange(3)), []
    for _ in range(3):
        passed = "reanalysis/value" in agent.learn(source)
        batch = agent.sample(source)
        seen.append((passed, batch.value[:, 0], agent._reanalysis[rows].search_value))
    assert [passed for passed, *_ in seen] == [True, False, True]
    assert torch.equal(seen[0][1], seen[1][1])
    assert [(target == searched).tolist() for _, target, searched in seen[1:]] == [
        [False, False, False],
        [True, True, False],
    ]


def test_the_value_prefix_is_the_same_sum_off_the_cpu(monkeypatch):
    rewards = torch.tensor([[1.0, -1, 2], [0, 3, 4]])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert running_sums(rewards).tolist() == [[1, 0, 2], [0, 3, 7]]


def test_sgd_warms_up_for_a_hundredth_of_its_updates():
    updater, rates = new_agent(EFFICIENTZERO.configure(SMALL | {"lr_updates": 400})).updater, []
    for _ in range(6):
        rates.append(updater.optimizer.param_groups[0]["lr"])
        updater.schedule.step()
    assert rates == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.2, 0.2])


@pytest.mark.parametrize("shape", [(9, 9, 3), (3, 9, 9), (9, 9)])
def test_augmentation_moves_and_brightens_a_stack_as_a_whole(shape):
    torch.manual_seed(0)
    stacks = torch.zeros(300, 2, *shape, dtype=torch.uint8)
    (stacks.movedim(2, -1) if shape[0] == 3 else stacks)[:, :, 4, 4] = 100
    changed = augment(stacks, 2, 0.05)
    planes = changed[:, 0].amax(1 + shape.index(3)) if 3 in shape else changed[:, 0]
    assert torch.equal(changed[:, 0], changed[:, 1])
    places = {tuple(place) for place in planes.nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(2, 7)}
    brightness = planes.sum((1, 2))
    assert [brightness.min(), brightness.max()] == pytest.approx([90, 110])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "CartPole-v1"}, "needs images"),
        (
            {"env": "CartPole-v1", "model.network": "mlp", "model.blocks": 0},
            "shift and intensity need images",
        ),
        ({"reanalyse": 0.5}, "add --reanalyse 0"),
        ({"reanalyse_every": 0}, "search_values_after needs reanalyse_every"),
        ({"model.kernel": 3}, "efficientzero does not go with model.kernel=3"),
        ({"batch_size": 1}, "at least 2"),
    ],
)
def test_settings_that_do_not_go_together_are_named(settings, message):
    with pytest.raises(dr.InputError, match=message):
        dr.train_agent("efficientzero", **SMALL | settings, folder="run")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_to_catch_from_pixels(device, real_gpu):
    real_gpu("so long a run")
    """Without the frames, the best score is -3.3. The weights and rate suit a small batch."""
    budget = {"steps": 2_240, "envs": 32, "warmup": 640, "updates_per_step": 0.2, "batch_size": 32}
    scaled = {"lr": 0.05, "lr_updates": 2_000, "shift": 1, "frame_stack": 1, "discount": 0.5}
    scaled |= {"reanalyse_every": 64, "search_values_after": 128, "search_values_age": 200}
    scaled |= {"search.simulations": 8, "eval_episodes": 16, "consistency_weight": 1.0}
    config = EFFICIENTZERO.configure(SMALL | budget | scaled)
    dr.seed_all(0)
    with contextlib.closing(EFFICIENTZERO.build(config, torch.device(device))) as trainer:
        for step in range(config.envs, config.steps + 1, config.envs):
            trainer.advance(step)
        assert trainer.validate()["score"] > 5

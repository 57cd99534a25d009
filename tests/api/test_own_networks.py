"""A user's encoder, planning model and loss."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import deadreckon as dr
from deadreckon.agents.catalogue import CATALOGUE, find_recipe
from deadreckon.config.training import RLConfig
from deadreckon.run import rows

from support.own_code import Encoder, Model, Walk, train, walk

ACTING = [name for name in CATALOGUE if isinstance(find_recipe(name).defaults, RLConfig)]
ONLINE = [name for name in ACTING if name != "iql"]  # It needs logs.
ONLINE.remove("alphazero")  # It takes games, and no environments.
Steered = walk(action_space=spaces.Box(-1, 1, (2,)))


def env_for(agent):
    return Steered if agent.startswith(("sa", "xqc")) else Walk


def assert_resumes_exactly(agent, **settings):
    train(agent, env_for(agent), steps=120, folder="whole", eval_every=0, **settings)
    train(agent, env_for(agent), steps=70, eval_every=10, **settings)
    train(agent, env_for(agent), steps=120, **settings)
    a, b = (Path(run, "policy/weights.safetensors").read_bytes() for run in ("whole", "run"))
    assert a == b


@pytest.mark.slow
@pytest.mark.parametrize("agent", ONLINE)
def test_an_encoder_trains_in_updates_alone_and_resumes_exactly(agent):
    assert_resumes_exactly(agent, encoder=Encoder, frame_stack=2)
    module = dr.load_policy("run").module
    norm = next(each for each in module.modules() if isinstance(each, nn.BatchNorm1d))
    assert (norm.weight != 1).all()
    assert norm.running_mean.any()
    assert not norm.training


def test_a_backbone_from_outside_is_copied_and_its_frozen_part_never_moves():
    frozen = nn.BatchNorm1d(2).requires_grad_(False)
    backbone = nn.Sequential(frozen, nn.Linear(2, 4))
    before = backbone[1].weight.clone()
    trained = train(encoder=lambda space: backbone).policy.module.values[0].module
    assert trained[0].num_batches_tracked == 0
    assert torch.equal(backbone[1].weight, before)
    assert not torch.equal(trained[1].weight, before)
    with pytest.raises(dr.InputError, match="do not fit encoder"):
        train(encoder=lambda space: nn.Linear(2, 9))


def test_a_subclass_is_handed_the_pretrained_network():
    source, handed = train(folder="source").policy.module.values[-1].weight, []

    class Anchored(dr.agents.DQN):
        def __init__(self, policy, config):
            super().__init__(policy, config)
            handed.append(policy.values[-1].weight.clone())

    train(learner=Anchored, pretrained="source", seed=1)
    assert torch.equal(handed[0], source)


def test_an_encoder_gets_the_raw_observations_of_its_space():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 3), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(2, start=7), spaces.Box(0, 9, (1,), np.float64)]),
    )
    raw, seen = {"image": np.full((3, 3), 200), "rest": (8, [2.5])}, []

    class Looking(nn.Module):
        def forward(self, observation):
            seen.append(observation)
            return observation["rest"][1]

    def encoder(given):
        assert given == space
        return Looking()

    train(env=walk(observation_space=space, observe=lambda self: raw), encoder=encoder)
    image, (choice, number) = seen[-1]["image"], seen[-1]["rest"]
    assert (image.dtype, image.shape[1:], image.max()) == (torch.uint8, (3, 3), 200)
    assert (choice[0].tolist(), number[0].tolist(), number.dtype) == (8, [2.5], torch.float32)


class Wrong(Model):
    def recurrent_inference(self, state, action):
        output = super().recurrent_inference(state, action)
        return output._replace(policy_logits=output.policy_logits[:, :1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": lambda space: nn.Unflatten(1, (1, 2))}, r"\[batch, F\].*shape \[7, 1, 2\]"),
        ({"encoder": lambda space: nn.Flatten(0)}, r"\[batch, F\].*shape \[14\]"),
        ({"encoder": lambda space: nn.GRU(2, 2)}, "it gave a tuple"),
        ({"encoder": lambda space: nn.Linear(5, 2)}, "cannot take a batch from Box"),
        ({"encoder": lambda: nn.Linear(2, 2)}, r"as encoder\(observation_space\)"),
        ({"encoder": lambda space: torch.relu}, "must return a torch module"),
        ({"encoder": nn.Linear(2, 2)}, "Pass a class or a function"),
        ({"encoder": "resnet"}, "module:name"),
        ({"model": Encoder}, r"as model\(observation_space, action_space\)"),
        ({"model": lambda *_: nn.Linear(2, 2)}, "initial_inference"),
        ({"model": Wrong}, r"policy_logits of shape \[7, 2\], and gave float32 of shape \[7, 1\]"),
        ({"model": Model, "encoder": Encoder}, "does not go with model.factory"),
        ({"learner": dr.agents.SAC}, "must be a subclass of MuZero"),
    ],
)
def test_a_network_that_does_not_fit_is_named_before_a_folder_exists(settings, message):
    with pytest.raises(dr.InputError, match=message):
        train("muzero", **settings)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("agent", [name for name in ONLINE if name.endswith("zero")])
def test_every_member_plans_in_a_users_model_and_resumes_exactly(agent):
    assert_resumes_exactly(agent, model=Model)


@pytest.mark.slow
def test_a_users_model_learns_to_pass_up_a_small_reward_for_a_larger_later_one():
    settings = {"steps": 1600, "envs": 8, "updates_per_step": 0.125, "lr": 0.02, "batch_size": 32}
    settings |= {"discount": 0.9, "replay_size": 1600, "search.simulations": 8}
    result = train("gumbel-muzero", "support.tiny_envs:Corridor-v0", model=Model, **settings)
    assert result.score == 1
    assert result.policy.analyse(2).q_values == pytest.approx([0.1, 1], abs=0.3)


def trainable(module):
    return [weights for weights in module.parameters() if weights.requires_grad]


def filled(agent, **settings):
    """An agent that has made a few updates, and its replay or the rollout under way."""
    recipe = find_recipe(agent)
    config = recipe.configure({"env": env_for(agent), **settings}, smoke=True)
    dr.seed_all(0)
    trainer = recipe.build(config, torch.device("cpu"))
    for step in range(2, 100, 2):
        trainer.advance(step)
    trainer.close()
    trainer.source.catch_up()
    return trainer, trainer.source


@pytest.mark.parametrize("agent", ["muzero", "stochastic-muzero"])
def test_a_users_model_gets_the_loss_and_gradients_that_ours_would(agent):
    trainer, replay = filled(agent, lr=0.05)
    ours, model = trainer.agent, trainer.agent.policy.model

    class Same(nn.Module):
        def initial_inference(self, observation):
            return self.predict(model.state(observation))

        def recurrent_inference(self, state, action):
            return self.predict(model.dynamics(state, model.embedding(action)))

        def predict(self, state):
            reward, value, policy = model.trunk(state).relu().chunk(3, 1)
            return model.value(value), model.reward(reward), model.policy(policy), state

    config = find_recipe(agent).configure({"env": Walk, "model": lambda *_: Same()}, smoke=True)
    planner = find_recipe(agent).policy(config, trainer.spec)
    planner.model.scale = model.scale
    batch, weights, found = ours.sample(replay), trainable(ours), []
    for policy in (ours.policy, planner):
        ours.policy = policy
        torch.manual_seed(0)
        loss = ours.loss(batch)
        found.append((loss.metrics, torch.autograd.grad(loss.total, weights)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "base"), [("sac", "SAC"), ("dqn", "DQN"), ("ppo", "PPO"), ("muzero", "MuZero")]
)
def test_a_subclass_adds_a_term_whose_own_weights_train_and_resume(agent, base):
    class Mine(getattr(dr.agents, base)):
        def __init__(self, policy, config):
            super().__init__(policy, config)
            self.extra = nn.Parameter(torch.ones(()))

        def loss(self, batch):
            return super().loss(batch).plus(extra=self.extra.square())

    assert_resumes_exactly(agent, learner=Mine, lr=0.01)
    whole, resumed = (
        [row["loss/extra"] for row in dr.read_metrics(run) if "loss/extra" in row]
        for run in ("whole", "run")
    )
    assert whole[0] > whole[-1] + 0.05
    assert resumed[-1] == pytest.approx(whole[-1], abs=0.02)
    assert dr.load_policy("run") is not None  # Acting needs no subclass.


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        *((name, {}) for name in ONLINE),
        ("dqn", {"prioritised": True, "env": "support.tiny_envs:Flash-v0"}),
        ("dqn", {"env": walk(action_space=spaces.MultiBinary(10))}),
        ("ppo", {"env": walk(action_space=spaces.MultiBinary(10))}),
        ("ppo", {"env": "support.tiny_envs:ContinuousFlash-v0", "frame_stack": 2}),
        ("muzero", {"env": walk(action_space=spaces.MultiBinary(10)), "encoder": Encoder}),
        ("efficientzero", {"env": "MinAtar/Breakout-v1", "model.blocks": 1}),
        ("stochastic-muzero", {"model": Model}),
    ],
)
def test_an_update_runs_on_the_meta_device_so_it_reads_nothing_back(agent, settings):
    trainer, replay = filled(agent, **settings)
    trained = trainer.agent
    batch = dr.nested.to_device(trained.sample(replay), "meta")
    on_meta = type(trained)(trained.policy, trained.config).to("meta")
    on_meta.setup()
    for _ in range(2):
        loss = on_meta.update(batch)
    assert all(value.is_meta for value in [loss.total, *loss.metrics.values()])
    assert all(weights.grad is not None for weights in trainable(on_meta.policy))


def test_metrics_are_read_only_for_a_row_and_no_checkpoint_holds_a_loss_that_is_not_finite(
    monkeypatch,
):
    monkeypatch.setattr(rows, "_is_at_hand", lambda tensor: False)  # As on a GPU.
    updates, read_after = [], set()

    class Watched(torch.Tensor):
        def tolist(self):
            read_after.add(len(updates))
            return super().tolist()

    class Mine(dr.agents.DQN):
        def loss(self, batch):
            updates.append(None)
            term = torch.tensor(np.nan if len(updates) == 25 else 0.0)
            return super().loss(batch).plus(mine=term.as_subclass(Watched))

    with pytest.raises(dr.RunError, match=r"loss/mine was nan at step 140.*step 120 is kept"):
        train(learner=Mine, steps=400, log_every=40)
    assert read_after == {10, 20, 30}

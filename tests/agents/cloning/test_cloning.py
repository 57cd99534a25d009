import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon import InputError
from deadreckon.data import demos
from deadreckon.envs.experts import expert_of, record

from support.backbones import tiny_backbone
from support.demonstrations import Reach, encode, lerobot, libero, robomimic, shown

TASKS = "support.demonstrations"
SMALL = {"head": {"width": 32, "layers": 1}, "batch_size": 32, "eval_every": 0, "video": False}


def train(agent="bc", steps=150, **settings):
    usual = SMALL | {"test_episodes": 20, "chunk": 2, "lr": 5e-3}
    return dr.train_agent(agent, folder="run", steps=steps, **usual | settings)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["bc", "diffusion-policy", "act"])
def test_each_agent_follows_the_instruction_of_its_environment(agent):
    files, (left, right) = zip(shown("Left"), shown("Right"), strict=True)
    result = train(agent, data=files, env=left)
    assert result.summary["measure"] == "success rate over 20 episodes"
    assert min(result.score, dr.evaluate("run", env=right).score) >= 0.9
    with pytest.raises(InputError, match="needs an instruction"):
        result.policy.act(np.zeros(2))
    with pytest.raises(InputError, match="needs an instruction"):
        result.policy.act(np.zeros((2, 2)), instruction=["go left", None])


def test_a_new_instruction_is_followed_at_once():
    files = [shown(name, 3)[0] for name in ("Left", "Right")]
    policy, seen = train(steps=2, data=files, chunk=8, ensembling=0.0).policy, np.zeros(2)
    left, right = (policy.predict_actions(seen, instruction=f"go {to}") for to in ("left", "right"))
    policy.act(seen, instruction="go left")
    assert policy.act(seen, instruction="go left") == pytest.approx(left[1])
    assert policy.act(seen, instruction="go right") == pytest.approx(right[0])


@pytest.mark.slow
@pytest.mark.parametrize(("task", "history"), [("Look", 1), ("Recall", 3)])
def test_choices_are_learned_from_a_camera_and_from_memory(task, history):
    result = train(env=f"{TASKS}:{task}-v0", history=history, chunk=1, demonstrations=40)
    assert result.score >= 0.9
    seen = gym.make(f"{TASKS}:{task}-v0").reset(seed=0)[0]
    assert result.policy.act(seen, legal=[False, False, True, False]) == 3


class Renamed(gym.ObservationWrapper):
    observation_space = gym.spaces.Dict(
        y=gym.spaces.Box(-9, 9, (1,)), x=gym.spaces.Box(-9, 9, (1,))
    )

    def observation(self, point):
        return {"x": point[:1], "y": point[1:]}


def test_an_environment_with_other_names_needs_a_rename_and_the_policy_takes_both():
    path, _ = shown("Left")

    def env():
        return gym.wrappers.TimeLimit(Renamed(Reach((-2, 1), "go left")), 12)

    with pytest.raises(InputError, match=r"\['state'\].*\['y', 'x'\].*--rename"):
        train(data=path, env=env)
    result = train(data=path, env=env, rename=["state[:1]=x", "state[1:]=y"])
    assert result.score >= 0.9
    by_env = result.policy.predict_actions({"x": [0.5], "y": -0.5})
    assert np.array_equal(by_env, result.policy.predict_actions({"state": [0.5, -0.5]}))


def test_products_are_of_every_pair_of_the_newest_steps_features():
    fields = {"rename": ["state[:1]=x", "state[1:]=y"], "inputs": ["x", "y"]}
    policy = train(steps=1, data=shown("Left")[0], products=True, **fields).policy.module
    state = torch.tensor([[9.0, 0.2, 9.0, 0.3]])  # Two steps of one field, and then of the other.
    found = policy.network({}, state.view(2, 1, 2, 1).unbind(), None).vector[0, 0, 12:]
    newest = state[0, 1::2]
    features = torch.cat([newest, (torch.pi * newest).sin(), (torch.pi * newest).cos()])
    assert found.allclose(torch.combinations(features, with_replacement=True).prod(1))


def test_noise_shifts_a_whole_window_by_a_share_of_the_states_range():
    shifts = []

    class Watching(dr.agents.Cloning):
        def learn(self, batch):
            self.clean = batch.observation["state"]
            return super().learn(batch)

        def loss(self, batch):
            shifts.append(batch.observation["state"] - self.clean)
            return super().loss(batch)

    path, env = shown("Left")
    train(steps=20, data=path, env=env, learner=Watching, state_noise=0.1, test_episodes=1)
    span = np.ptp(np.concatenate([each.read("state") for each in demos.read(path)]), axis=0)
    older, newer = torch.cat(shifts).unbind(1)
    assert older.allclose(newer, atol=1e-5)
    assert newer.std(0).tolist() == pytest.approx(0.1 * span, rel=0.1)


@pytest.mark.slow
def test_without_an_environment_the_score_is_an_error_on_held_out_episodes():
    result = train(data=shown("Down", 40)[0])
    assert result.summary["measure"] == "action error over 2 unseen episodes"
    assert result.score < result.summary["error_of_the_mean_chunk"] / 5
    assert dr.evaluate("run").score == result.score
    shown("Down", 41)
    with pytest.raises(InputError, match="has changed"):
        dr.evaluate("run")


@pytest.mark.slow
def test_push_t_is_scored_by_its_best_reward_with_the_fields_that_it_shows(caplog):
    path = Path(os.environ.get("DEADRECKON_TEST_DATA", "-"), "pusht/pusht_cchi_v7_replay.zarr")
    if not path.exists():
        pytest.skip("DEADRECKON_TEST_DATA does not name a folder with Push-T's demonstrations.")
    result = dr.train_agent("diffusion-policy", data=path, env="PushT/pixels", smoke=True)
    assert "Inputs: pixels [96, 96, 3], agent_pos [2]." in caplog.text
    assert result.summary["measure"] == "mean best reward over 2 episodes"
    assert result.policy.module.chunks.follows.tolist() == [[1, 0], [0, 1]]
    first = demos.read(path)[0]
    assert result.policy.act({name: first.read(name, 0) for name in ("img", "state")}).shape == (2,)


class Counting(nn.Linear):
    def __init__(self, space):
        super().__init__(int(np.prod(space["state"].shape)), 8)
        assert space["front"].shape == (2, 14, 18, 3)

    def forward(self, batch):
        assert (batch["front"].dtype, batch["front"].shape[1:]) == (torch.uint8, (2, 14, 18, 3))
        return super().forward(batch["state"].flatten(1))


class Regularised(dr.agents.Cloning):
    def __init__(self, policy, config):
        super().__init__(policy, config)
        self.extra = nn.Linear(1, 1)

    def loss(self, batch):
        return super().loss(batch).plus(extra=(self.extra.weight - 5).square().sum())


def test_an_encoder_a_loss_and_an_augmentation_of_ones_own_train_and_resume():
    seen = []

    def hook(pictures):
        seen.append(pictures.shape)
        return pictures

    own = {"encoder": Counting, "learner": Regularised, "augment": {"hook": hook}}
    own |= {"data": robomimic("a.hdf5"), "lr_updates": 40, "log_every": 10}
    train(steps=20, **own)
    train(steps=40, **own)
    assert seen == [(32, 2, 14, 18, 3)] * 40
    extra = [row["loss/extra"] for row in dr.read_metrics("run") if "loss/extra" in row]
    assert extra == sorted(set(extra), reverse=True)


def test_an_encoder_gets_the_same_types_when_it_acts_as_in_training():
    seen = set()

    class Watching(nn.Linear):
        def forward(self, batch):
            seen.add(batch.dtype)
            return super().forward(batch.flatten(1).float())

    demos.write("a.hdf5", [{"state": np.eye(3, dtype=np.uint8), "action": np.eye(3)}] * 3)
    train(steps=1, data="a.hdf5", encoder=lambda _: Watching(6, 4)).policy.act([0, 1, 0])
    assert seen == {torch.uint8}


@pytest.mark.slow
def test_a_policy_with_a_fine_tuned_backbone_loads_as_it_was_scored():
    vision = {"backbone": str(tiny_backbone(Path("backbone").absolute(), "vit")), "fine_tune": True}
    result = train("act", 5, data=robomimic("a.hdf5"), vision=vision, augment={"jitter": 0.2})
    assert dr.evaluate("run").score == result.score


def write(actions, **fields):
    demos.write("a.hdf5", [{"state": np.eye(3, 2), "action": np.array(actions), **fields}] * 3)
    return "a.hdf5"


def test_a_switch_is_learned_as_a_choice_of_two():
    assert train(steps=60, data=write([True, False, True]), chunk=1).score == 0


def test_the_error_leaves_out_the_padding_after_a_short_episode():
    result = train(steps=1, data=write([[0.0], [1.0], [5.0]]), chunk=8)
    chunk = result.policy.predict_actions([1, 0])[:3, 0]
    assert result.score == pytest.approx(np.square(chunk - [0, 1, 5]).mean())


def test_fractions_are_no_discrete_actions():
    data = write([1.0, 1.5, 2.0], seen=np.eye(3, 4))
    with pytest.raises(InputError, match=r"outside the environment's Discrete\(4"):
        train(steps=1, data=data, env=f"{TASKS}:Recall-v0")


@pytest.mark.parametrize(("size", "warns"), [(1.5, False), (57, True)])
def test_actions_that_the_environment_would_clip_away_get_a_warning(size, warns, caplog):
    train(steps=1, data=write(size * np.eye(3, 2)), env=f"{TASKS}:Left-v0", test_episodes=1)
    assert ("67% of the actions lie far outside" in caplog.text) == warns


def test_demonstrations_at_two_rates_are_refused():
    rates = [json.dumps({"env_kwargs": {"control_freq": rate}}) for rate in (10, 20)]
    files = [robomimic(f"{n}.hdf5", env_args=rate) for n, rate in enumerate(rates)]
    with pytest.raises(InputError, match=r"recorded at \[10, 20\] steps a second"):
        train(data=files)


@pytest.mark.parametrize("kind", ["mixture", "diffusion", "act"])
def test_an_update_never_waits_for_the_device(kind):
    from deadreckon.agents.catalogue import find_recipe

    recipe = find_recipe("bc")
    values = {"data": [str(robomimic("a.hdf5"))], "head.kind": kind, "augment.jitter": 0.1}
    trainer = recipe.build(recipe.configure(values, smoke=True), torch.device("cpu"))
    batch = dr.nested.to_device(next(trainer.batches), "meta")
    policy = recipe.policy(trainer.agent.config, trainer.spec).to("meta")
    agent = dr.agents.Cloning(policy, trainer.agent.config)
    agent.__dict__["updater"] = dr.Updater(agent, torch.optim.SGD(agent.network.parameters()))
    assert all(value.is_meta for value in agent.learn(batch).values())


@pytest.fixture
def arm():
    """A policy for a LeRobot arm with named joints and a camera, and two of its observations."""
    rng, joints = np.random.default_rng(0), ["elbow.pos", "wrist.pos"]
    walks = rng.normal(0, 0.1, (4, 12, 2)).cumsum(1) + rng.normal(size=(4, 1, 2))
    columns = [{"observation.state": walk[:-1], "action": walk[1:]} for walk in walks]
    folder = lerobot("arm", columns, {"observation.images.top": {}})
    frames = rng.integers(256, size=(11, 3, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    for number in range(4):
        encode(folder / f"observation.images.top-{number}.mp4", frames)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"]["action"]["names"] = joints
    info["features"]["observation.state"]["names"] = {"motors": joints}
    (folder / "meta/info.json").write_text(json.dumps(info))
    policy = train(steps=3, data=folder, chunk=4).policy
    return policy, [{"state": walks[0, step], "top": frames[step]} for step in (0, 5)]


def test_a_robot_may_use_the_names_and_the_forms_of_lerobot(arm):
    policy, (seen, _) = arm
    wanted, (elbow, wrist) = policy.predict_actions(seen), seen["state"]
    floats = torch.tensor(seen["top"]).permute(2, 0, 1) / 255
    for same in (
        {"observation.state": torch.tensor(seen["state"]), "observation.images.top": floats},
        {"wrist.pos": wrist, "elbow.pos": elbow, "top": seen["top"], "task": "wipe"},
    ):
        assert np.array_equal(policy.predict_actions(same), wanted)
    larger = seen | {"top": seen["top"].repeat(2, 0).repeat(2, 1)}
    assert policy.predict_actions(larger) == pytest.approx(wanted, abs=0.02)
    assert policy.named(policy.act(seen)) == {"elbow.pos": wanted[0, 0], "wrist.pos": wanted[0, 1]}
    for wrong, message in (
        ({"elbow.pos": elbow, "top": seen["top"]}, "lacks 'state', or its joint 'wrist.pos'"),
        (seen | {"top": seen["top"][:, :24]}, "24 high and 32 wide"),
        (larger, "call reset before you change it"),
        ([seen, larger], "Keep to one in a batch"),
        (seen | {"state": [0, np.nan]}, "not finite"),
        (seen | {"state": np.zeros(3)}, r"has shape \(3,\), not \(2,\)"),
        (seen | {"state": np.zeros((3, 2))}, "differ in their batch sizes"),
    ):
        with pytest.raises(InputError, match=message):
            policy.act(wrong)


def test_a_batch_acts_as_its_episodes_would_alone(arm):
    policy, (a, b) = arm

    def alone(*episodes):
        for episode in episodes:
            policy.reset()
            yield from map(policy.act, episode)

    wanted = np.stack([[*alone([a, b, b, a])], [*alone([b], [a, a, b])]], axis=1)
    policy.reset()
    found = [policy.act([a, b])]
    policy.reset(np.array([False, True]))
    found += [policy.act(dr.nested.stack(pair)) for pair in ([b, a], [b, a], [a, b])]
    assert np.array(found) == pytest.approx(wanted, abs=1e-5)
    with pytest.raises(InputError, match="had 2 episodes, and now 1"):
        policy.act(a)


def test_each_observation_of_a_list_brings_its_own_legal_actions():
    policy = train(steps=1, env=f"{TASKS}:Recall-v0", demonstrations=20, test_episodes=1).policy
    seen = {"seen": np.zeros(4)}
    batch = [seen | {"action_mask": mask} for mask in np.eye(4, dtype=bool)]
    assert policy.act([*batch, seen])[:4].tolist() == [1, 2, 3, 4]


def test_a_batch_of_actions_is_not_named_as_if_it_were_one(arm):
    policy, pair = arm
    with pytest.raises(InputError, match=r"one action of 2 numbers, not \(2, 2\)"):
        policy.named(policy.act(pair))


def test_an_observation_in_other_units_warns_once_and_gets_no_command(arm, caplog):
    policy, (seen, _) = arm
    policy.reset()
    for call in policy.act, policy.act, policy.predict_actions:
        with pytest.raises(InputError, match="The joint of action 0 reads 90"):
            call(seen | {"state": [90, -90]})
    assert caplog.text.count("'state' is far outside its range") == 1


def test_a_policy_still_succeeds_while_it_replans_in_the_background():
    train("diffusion-policy", env=f"{TASKS}:Left-v0", chunk=4, execute=1, demonstrations=20)
    policy, env = dr.load_policy("run", ensembling=0.1), gym.make(f"{TASKS}:Left-v0")

    def act(episode):
        if not episode.length:
            policy.reset()
        return policy.act(episode.observation)

    with policy.replanning_in_background():
        episodes = [*record(env, act, 10, seed=0, failures=True)]
    expert = [*record(env, expert_of(env, "Left"), 10, seed=0)]
    assert sum(len(each["action"]) for each in episodes) < 1.5 * sum(
        len(e["action"]) for e in expert
    )
    with pytest.raises(InputError, match="execute to be below chunk"):
        dr.load_policy("run", execute=4).replanning_in_background().__enter__()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["bc", "diffusion-policy", "act"])
@pytest.mark.recent_torch
def test_onnx_gives_the_chunk_that_the_policy_predicts(agent, cli):
    import onnxruntime

    head = SMALL["head"] | {"sampling_steps": 2}
    policy = train(agent, 3, data=robomimic("a.hdf5"), head=head, products=agent != "bc").policy
    assert cli("export", "run", "--onnx", "model.onnx").status == 0
    recent = {name: demos.read("a.hdf5")[1].read(name, [2, 3]) for name in ("state", "front")}
    given = {"observation.front": recent["front"][None]}
    given["observation.state"] = recent["state"][None].astype(np.float32)
    if agent == "diffusion-policy":
        policy._rng = np.random.default_rng(0)
        given["noise"] = np.random.default_rng(0).standard_normal((1, 2, 2), np.float32)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["actions"], given)
    assert found[0] == pytest.approx(policy.predict_actions(recent), abs=1e-3)


def test_a_policy_is_recorded_in_the_environment_that_it_trained_in(cli):
    lamps = {"env": "support.stored_envs:Lamps-v0", "env_kwargs": {"continuous": True}}
    train(steps=2, demonstrations=2, test_episodes=1, **lamps)
    assert cli("data", "collect", "run", "--episodes", 1, "--out", "again.hdf5").status == 0
    assert demos.read("again.hdf5")[0].fields["action"].shape == (2,)


SKY = np.arange(0, 240, 15, dtype=np.uint8)[:, None, None] * np.ones((20, 3), np.uint8)


class Bench(gym.Env):
    """One step, with the fields of `robomimic`."""

    metadata = {"upright": True}  # noqa: RUF012
    action_space = gym.spaces.Box(np.float32([-9, 0.5]), 9)

    def __init__(self, front=SKY, state=(1, 1)):
        self.seen = {"front": front, "state": np.float32(state)}
        self.observation_space = gym.spaces.Dict(
            front=gym.spaces.Box(0, 255, front.shape, np.uint8), state=gym.spaces.Box(-99, 99, (2,))
        )

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        assert action in self.action_space
        return self.seen, float(action[0]), True, False, {}


def test_a_policy_is_fitted_to_an_environment_that_it_meets_only_in_evaluation(caplog):
    policy = train(steps=1, data=libero("a.hdf5", "lift")).policy
    wanted = policy.act({"front": SKY[::-1], "state": [1, 1]})[0]  # As LIBERO gives its frames.
    assert dr.evaluate("run", env=Bench, episodes=1).score == wanted
    assert "far outside" not in caplog.text
    dr.evaluate("run", env=lambda: Bench(state=(57, 57)), episodes=1)
    assert "'state' is far outside its range" in caplog.text


def test_an_environment_whose_camera_has_another_shape_is_refused():
    data, tall = robomimic("a.hdf5"), lambda: Bench(SKY.swapaxes(0, 1))
    with pytest.raises(InputError, match="16 high and 20 wide"):
        train(steps=1, data=data, env=tall)
    train(steps=1, data=data, env=lambda: Bench(SKY.repeat(2, 0).repeat(2, 1)), test_episodes=1)
    with pytest.raises(InputError, match="16 high and 20 wide"):
        dr.evaluate("run", env=tall)


def test_an_environment_that_lacks_some_of_a_policys_choices_is_refused():
    train(steps=60, data=write([1, 2, 4], seen=np.eye(3, 4)), inputs=["seen"])
    env = gym.make(f"{TASKS}:Recall-v0").unwrapped
    dr.evaluate("run", env=lambda: env, episodes=1)
    env.action_space = gym.spaces.Discrete(4)
    with pytest.raises(InputError, match=r"takes Discrete\(4.* gives Discrete\(5"):
        dr.evaluate("run", env=lambda: env, episodes=1)

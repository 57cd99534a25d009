import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe
from deadreckon.agents.video_action.trainer import VideoActionTrainer
from deadreckon.data.demos.views import recorded
from deadreckon.envs.making import make_env
from deadreckon.envs.pick_and_place import PickAndPlace
from deadreckon.imitation.agent import Cloning
from deadreckon.imitation.examples import HAS_STATE
from deadreckon.run.folder import checkpoint_steps
from deadreckon.train.building import build_agent

from support import processes
from support.bars import sliding, write, write_videos

RECIPE = find_recipe("video-action")
TINY = ["--smoke", "--model.image-size", 16, "--model.patch", 8, "--chunk", 2, "--execute", 2]
WEIGHTS = "policy/weights.safetensors"


@pytest.fixture
def train(cli):
    def run(*flags, folder="run", status=0):
        ended = cli("train", "video-action", *TINY, "--dir", folder, *flags)
        assert ended.status == status, ended.err
        if status:
            assert not Path(folder).exists()
            return ended.err
        return json.loads(Path(folder, "summary.json").read_text())

    return run


@pytest.mark.slow
def test_one_model_learns_all_four_uses(train):
    budget = "--steps", 300, "--lr-updates", 300, "--batch-size", 16, "--lr", 0.005
    quiet = "--save-every", 300, "--eval-every", 0, "--history", 1, "--frame-weight", 1
    summary = train("--data", write("bars.hdf5", 80), "--demonstrations", 80, *budget, *quiet)
    actions, frames = summary["action_error"], summary["frame_error"]
    assert frames["forward_dynamics"] < frames["last_frame"] / 4
    assert frames["forward_dynamics"] < frames["wrong_actions"] / 3
    assert actions["inverse_dynamics"] < actions["policy"] / 4  # One frame hides the direction.
    assert {path.stem for path in Path("run/media").iterdir()} == {"predictions-300", "actions-300"}

    model = dr.load_policy("run")
    for speed in (-1, 1):
        seen = sliding(np.random.default_rng(5), speed=speed)["front"][3:]
        now = {"front": seen[0]}
        future = model.forward_dynamics(now, np.full((2, 1), speed))["front"]
        assert future.dtype == np.uint8
        assert future.mean() == pytest.approx(seen[2].mean(), abs=255 / 16)
        assert np.allclose(model.inverse_dynamics(now, seen[2]), speed, atol=0.4)
    assert model.predict_video([now, now])["front"].shape == (16, 16, 3)
    assert {np.sign(model.predict_actions(now)[0, 0]) for _ in range(20)} == {-1, 1}


def test_the_policy_follows_a_chunk_and_then_plans_again(train):
    train("--chunk", 4, "--execute", 3, "--history", 2)
    acting, planning = dr.load_policy("run", seed=1), dr.load_policy("run", seed=1)
    env = make_env("deadreckon/PickAndPlace")
    seen, taken = [env.reset(seed=0)[0]], []
    for _ in range(6):
        taken.append(acting.act(seen[-1]))
        seen.append(env.step(taken[-1])[0])
    planned = [planning.predict_actions(seen[: step + 1])[:3] for step in (0, 3)]
    assert np.array_equal(taken, np.concatenate(planned))
    assert {path.stem for path in Path("run/media").iterdir()} == {"episode-24", "predictions-24"}


def test_an_environment_that_never_reports_success_is_scored_by_its_return(train, monkeypatch):
    train("--steps", 1, "--no-video")
    step = PickAndPlace.step
    monkeypatch.setattr(PickAndPlace, "step", lambda env, action: (*step(env, action)[:4], {}))
    reset = PickAndPlace.reset
    monkeypatch.setattr(PickAndPlace, "reset", lambda env, **given: (reset(env, **given)[0], {}))
    assert dr.evaluate("run").measure.startswith("mean return")


def test_a_model_of_video_alone_cannot_be_scored_in_an_environment(train):
    train("--data", write_videos("clips"), "--steps", 1, "--no-video")
    with pytest.raises(dr.InputError, match="saw only video"):
        dr.evaluate("run", env="deadreckon/PickAndPlace")


def test_the_built_in_expert_succeeds_and_only_the_image_shows_the_goal():
    env = make_env("deadreckon/PickAndPlace")
    for seed in range(30):
        env.reset(seed=seed)
        ended = False
        while not ended:
            seen, _, won, cut, _ = env.step(env.unwrapped.expert_action())
            ended = won or cut
        assert won
        assert seen in env.observation_space
    before = env.reset(seed=0)[0]
    env.unwrapped._goal *= -1
    after = env.step(np.float32([0, 0, -1]))[0]
    assert np.array_equal(before["hand"], after["hand"])
    assert not np.array_equal(before["image"], after["image"])


def test_cameras_of_odd_sizes_state_instructions_and_short_episodes_train_together(train):
    def more(number):
        grey = np.full((8, 19, 33, 1), number, np.uint8)
        return {"wrist": grey, "arm": np.ones((8, 5)), "instruction": f"task {number % 2}"}

    write("a.hdf5", size=(17, 23), more=more)
    short = {"wrist": np.zeros((1, 40, 40, 4), np.uint8), "arm": np.ones((1, 5))}
    write("b.hdf5", 2, length=1, more=lambda _: short)
    summary = train("--data", "a.hdf5", "b.hdf5", "--demonstrations", 8, "--workers", 1)
    assert np.isfinite(summary["score"])
    model = dr.load_policy("run")
    seen = model.observation_space.sample()
    assert set(model.predict_video(seen, instruction="task 1")) == {"front", "wrist"}
    with pytest.raises(dr.InputError, match="needs an instruction"):
        model.act(seen)
    with pytest.raises(dr.InputError, match="future needs 'wrist'"):
        model.inverse_dynamics(seen, {"front": seen["front"]}, instruction="task 1")
    with pytest.raises(dr.InputError, match=r"chunk of actions has shape \(3, 1\)"):
        model.forward_dynamics(seen, np.zeros((3, 1)), instruction="task 1")


def trainer(**values):
    shape = {"model.image_size": 16, "model.patch": 8, "chunk": 2, "execute": 2}
    return RECIPE.build(RECIPE.configure(shape | values, smoke=True), torch.device("cpu"))


def task_of(**values):
    (task,) = VideoActionTrainer.load(RECIPE.configure(values), None).tasks
    return task


@pytest.mark.parametrize(("fps", "steps"), [(20, [0, 2, 4, 6]), (5, [0, 0, 1, 2, 2, 2, 3, 4])])
def test_video_is_brought_to_the_demonstrations_rate_and_gives_no_actions(fps, steps):
    values = {"data": [write("shown.hdf5", fps=10)], "videos": [write("other.hdf5", 7, fps=fps)]}
    # Only the last video is no copy of a demonstration.
    *_, video = (e for e in task_of(**values).train if not recorded(e, "action"))
    assert np.array_equal(
        video.read("front")[:8], dr.demos.read("other.hdf5")[6].read("front")[steps]
    )


def test_demonstrations_that_are_also_named_as_video_stay_held_out():
    values = {"data": [write("a.hdf5", 10)], "videos": ["./a.hdf5"], "demonstrations": 4}
    corpus = task_of(**values)
    assert sorted(episode.name for episode in corpus.episodes) == [f"demo_{n}" for n in range(10)]
    assert sum(recorded(episode, "action") for episode in corpus.episodes) == 4 + 2
    whole = task_of(data=["a.hdf5"])
    assert [episode.name for episode in corpus.test] == [episode.name for episode in whole.test]

    values = {"data": [write_videos("clips")], "videos": ["clips/0.mp4", "clips/1.mp4"], "chunk": 2}
    assert len(task_of(**values).episodes) == 3


def test_the_instructions_of_plain_video_are_not_the_policys():
    videos = write("told.hdf5", more=lambda number: {"instruction": f"task {number}"})
    run = trainer(data=[write("a.hdf5")], videos=[videos])
    trained_on = run.examples(run.policy)[np.zeros(1, int)].instruction
    assert np.array_equal(run.policy.vectors_of(run.policy.or_default(None, 1)), trained_on)


def test_plain_video_has_its_share_and_teaches_frames_but_not_actions():
    arm = {"arm": np.arange(8.0)[:, None].repeat(2, 1)}
    data, videos = write("a.hdf5", more=lambda _: arm), write_videos("v", 9)
    run = trainer(data=data, videos=videos, video_share=0.25)
    examples = run.examples(run.policy)
    drawn = run.draws(examples, 10_000).indices(0, 0)
    is_plain = ~examples[drawn].weight.any(1)
    assert is_plain.mean() == pytest.approx(0.25, abs=0.01)
    assert set(drawn) == set(range(len(examples)))

    plain = examples[drawn[is_plain][:64]]
    assert not plain.observation[HAS_STATE].any()
    losses = run.agent.learn(dr.nested.to_device(plain, "cpu"))
    assert losses["loss/actions"] == 0 < losses["loss/frame"]


@pytest.mark.slow
def test_labelling_recovers_the_actions_in_video_and_repeats_itself():
    rng = np.random.default_rng(1)
    unseen = [sliding(rng) for _ in range(6)]
    dr.demos.write("plain.hdf5", [{"front": each["front"]} for each in unseen])
    values = {"data": write("a.hdf5", 30), "demonstrations": 30, "videos": "plain.hdf5"}
    runs = [trainer(**values, labelling=150) for _ in range(2)]
    last = np.arange(-6 * 8, 0) + sum(map(len, runs[0].corpus.train))
    first, second = (run.examples(run.policy)[last] for run in runs)
    taken = np.concatenate([each["action"] for each in unseen])
    assert first.weight[:, 0].all()
    assert np.abs(first.actions[:, 0] - taken).mean() < 0.25 * np.abs(taken).mean()
    assert np.array_equal(first.actions, second.actions)


def test_an_update_reads_nothing_back_from_the_device():
    """On the meta device tensors have no values, so any read raises."""
    run = trainer(data=[write("a.hdf5")])
    batch = dr.nested.to_device(next(run.batches), "meta")
    policy = RECIPE.policy(run.config, run.spec)
    metrics = build_agent(Cloning, policy, run.config, torch.device("meta")).learn(batch)
    assert metrics.keys() >= {"loss/actions", "loss/frame"}
    assert all(value.is_meta and not value.requires_grad for value in metrics.values())


def test_only_actions_that_follow_the_state_are_learned_as_changes_to_it():
    rng = np.random.default_rng(0)

    def joints(_):
        state = rng.normal(size=(1, 2)).repeat(8, 0)
        return {"arm": state, "action": np.stack([state[:, 0], rng.normal(size=8)], axis=1)}

    run = trainer(data=[write("a.hdf5", 20, more=joints)], demonstrations=20)
    assert run.policy.chunks.follows.sum(0).tolist() == [1, 0]
    batch = dr.nested.to_numpy(next(run.batches))
    planned = run.policy.predict(batch.observation, [""] * 4, rng)
    assert np.allclose(planned[..., 0], batch.actions[..., 0], atol=0.02)


def test_a_model_pretrained_on_video_alone_is_fine_tuned(train, caplog):
    summary = train("--data", write_videos("clips"), folder="pre")
    assert summary["measure"].startswith("frame error")
    early = dr.load_policy("pre")
    with pytest.raises(dr.InputError, match="saw only video"):
        early.act(early.observation_space.sample())
    dr.viz.write_video("brief.mp4", np.zeros((2, 32, 32, 3), np.uint8), fps=10)
    with pytest.raises(dr.InputError, match="videos end within a chunk of 2 steps"):
        dr.evaluate("pre", data="brief.mp4")

    task = "--env", "deadreckon/PickAndPlace"
    train(*task, "--pretrained", "pre", "--history", 2, "--lr", 1e-12, "--steps", 1)
    assert "head.action_out" in caplog.text.partition("start afresh")[2]
    before, after = (dr.load_policy(run).module.network.head.blocks[0] for run in ("pre", "run"))
    assert torch.allclose(before.attend.weight, after.attend.weight)
    error = train(*task, "--pretrained", "pre", "--model.layers", 2, folder="deeper", status=2)
    assert "it has model.layers 1, and this run 2" in error


@pytest.mark.slow
def test_faults_in_the_data_are_named_before_training(train, caplog):
    write("a.hdf5")
    Path(write_videos("clips"), "1.mp4").write_bytes(b"not a video")
    assert "1.mp4" in train("--data", "a.hdf5", "--videos", "clips", status=2)
    assert "'wrist'" in train("--data", "a.hdf5", "--inputs", "wrist", status=2)
    write("two.hdf5", camera="left", more=lambda _: {"right": np.zeros((8, 16, 16, 3), np.uint8)})
    assert "has the cameras" in train("--data", "a.hdf5", "--videos", "two.hdf5", status=2)
    write("blind.hdf5", size=(4, 4))
    assert "needs a camera" in train("--data", "blind.hdf5", status=2)
    write("keys.hdf5", more=lambda _: {"action": np.zeros(8, int)})
    assert "continuous actions" in train("--data", "keys.hdf5", status=2)
    assert "takes actions" in train(
        "--data", "a.hdf5", "--env", "deadreckon/PickAndPlace", status=2
    )
    write("wide.hdf5", 1, more=lambda _: {"action": np.zeros((8, 3))})
    assert "'action' has shape" in train("--data", "a.hdf5", "wide.hdf5", status=2)
    train("--data", "a.hdf5", write("b.hdf5", 1, camera="side"))
    assert "Renamed: side=front" in caplog.text


@pytest.mark.slow
def test_two_ranks_resume_exactly(train):
    def job(folder):
        words = "-m", "deadreckon", "train", "video-action", *TINY, "--dir", folder
        return processes.ranks(2, *words, "--batch-size", 2, "--no-video")

    for rank in job("two"):
        rank.succeed()
    killed = job("killed")
    assert killed[0].wait_until(lambda: checkpoint_steps(Path("killed")))
    assert -signal.SIGKILL in [rank.signal(signal.SIGKILL).wait().status for rank in killed]
    for rank in job("killed"):
        rank.succeed()
    for name in (WEIGHTS, "metrics.jsonl"):
        assert Path("killed", name).read_bytes() == Path("two", name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("size", ["medium", "large"])
def test_the_larger_sizes_fit_together(size):
    run = trainer(data=[write("a.hdf5")], **{"model.image_size": None, "model.patch": None})
    config = RECIPE.configure({"data": ["x"], "model.size": size, "chunk": 16})
    with torch.device("meta"):
        policy = RECIPE.policy(config, run.spec)
        frames = torch.zeros(4, 2, *policy.sized["front"].shape, dtype=torch.uint8)
        told = torch.zeros(4, policy.instructions.width)
        assert policy({"front": frames}, told, torch.zeros(4, 16, 1)).shape == (4, 16, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("--precision", "bf16"), pytest.param(("--device", "cuda"), marks=pytest.mark.gpu)]
)
def test_mixed_precision_trains_close_to_full_precision(train, flags):
    train("--no-video", folder="full")
    train("--no-video", *flags)
    full, mixed = (
        np.mean([row["loss/actions"] for row in dr.read_metrics(run)]) for run in ("full", "run")
    )
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.2)


@pytest.mark.slow
def test_it_trains_straight_from_lerobot_files(train, public_data):
    summary = train("--data", public_data / "lerobot_gr1", "--demonstrations", 2, "--no-video")
    assert {"policy", "held_state", "mean_action"} < summary["action_error"].keys()
    follows = dr.load_policy("run").module.chunks.follows.any(0)
    assert follows[22:29].all()  # The right arm's actions are joint targets,
    assert not follows[7:13].any()  # and the left hand's are commands in other units.

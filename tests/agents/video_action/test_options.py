"""Encoders, latents, augmentation, aspect ratios and the order of large video."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.agents.video_action.recipes import VIDEO_ACTION
from deadreckon.compat import upgrade_config
from deadreckon.config.settings import override

from support.backbones import tiny_backbone
from support.bars import write, write_videos
from support.stored_runs import FORMATS

TINY = {
    "model.image_size": 16,
    "model.patch": 8,
    "model.width": 32,
    "model.layers": 1,
    "model.channels": 4,
    "chunk": 2,
    "execute": 1,
    "batch_size": 4,
    "sampling_steps": 2,
    "steps": 4,
    "lr_updates": 8,
    "eval_every": 0,
    "video": False,
}


def train(folder="run", **values):
    return dr.train_agent("video-action", folder=folder, **TINY | values)


def trainer(**values):
    return VIDEO_ACTION.build(VIDEO_ACTION.configure(TINY | values), torch.device("cpu"))


def weights(folder):
    return dr.load_model(Path(folder, "policy/weights.safetensors")).weights


def are_equal(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def tiny_vae(folder, kind="kl", seed=0):
    """Real architectures with random weights. Each halves a picture."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(seed)
    if kind == "kl":
        blocks = {f"{way.lower()}_block_types": [f"{way}{coder}Block2D"] * 2
                  for way, coder in (("Down", "Encoder"), ("Up", "Decoder"))}  # fmt: skip
        sizes = {"block_out_channels": (4, 4), "norm_num_groups": 2}
        model = diffusers.AutoencoderKL(**blocks, **sizes, scaling_factor=3, shift_factor=0.5)
    else:
        widths = {f"{coder}_block_out_channels": (4, 4) for coder in ("encoder", "decoder")}
        model = diffusers.AutoencoderTiny(
            **widths, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1)
        )
    model.save_pretrained(folder)
    return str(Path(folder).absolute())


def test_ensembling_averages_the_chunks_that_cover_a_step():
    train(data=write("a.hdf5"))
    acting = dr.load_policy("run", seed=1, settings={"ensembling": 0})
    planning, seen = dr.load_policy("run", seed=1), acting.observation_space.sample()
    first, second = planning.predict_actions(seen), planning.predict_actions(seen)
    assert np.allclose([acting.act(seen), acting.act(seen)], [first[0], (first[1] + second[0]) / 2])
    with pytest.raises(dr.InputError, match="chunks that overlap"):
        dr.load_policy("run", settings={"ensembling": 0, "execute": 2})


def test_renamed_fields_fit_an_environment_and_held_out_video_stays_out():
    def more(_):
        return {"pose": np.zeros((8, 5)), "action": np.zeros((8, 3))}

    values = {"env": "deadreckon/PickAndPlace", "test_episodes": 1, "episode_limit": 2}
    values |= {"data": write("a.hdf5", more=more), "inputs": ["image", "hand"]}
    result = train(rename=["front=image", "pose[:3]=hand"], **values)
    assert [*result.policy.module.inputs] == ["image", "hand"]
    with pytest.raises(dr.InputError, match="Unknown field 'back'"):
        train("other", rename=["back=image"], **values)
    clips = {"data": [write_videos("clips")], "videos": ["clips/0.mp4"], "rename": ["video=top"]}
    assert len(trainer(**clips).corpus.tasks[0].episodes) == 3


def test_each_camera_keeps_its_aspect_ratio_and_other_video_gets_bars():
    data = write("a.hdf5", size=(24, 48), more=lambda _: {"up": np.ones((8, 40, 30, 3), np.uint8)})
    model = train(data=data, video=True).policy
    seen = model.observation_space.sample()
    future = model.predict_video(seen)
    assert (future["front"].shape, future["up"].shape) == ((8, 16, 3), (16, 12, 3))
    assert model.inverse_dynamics(seen, future).shape == (2, 1)

    white = np.full((8, 32, 32, 3), 255, np.uint8)
    run = trainer(data=data, videos=write("b.hdf5", 1, more=lambda _: {"front": white}))
    frame = run.examples(run.policy)[np.array([sum(map(len, run.corpus.train)) - 1])].future[
        "front"
    ]
    assert not frame[:, :, :3].any()
    assert frame[:, :, 5:11].min() == 255


def test_the_learning_rates_schedule_is_as_long_as_the_run():
    for values in {}, {"steps": 40_000}, {"env": "MetaWorld/reach-pixels"}:
        config = VIDEO_ACTION.configure(values)
        assert config.lr_updates == config.steps


def test_a_run_from_before_these_settings_has_squares():
    stored = json.loads((FORMATS / "v1/video-action/config.json").read_text())
    former = VIDEO_ACTION.restore(upgrade_config("video-action", stored))
    former = override(former, TINY | {"data": [write("a.hdf5", size=(24, 48))], "env": None})
    policy = VIDEO_ACTION.build(former, torch.device("cpu")).policy
    assert policy.sized["front"].shape == (16, 16, 3)


def test_pretraining_carries_over_to_another_aspect_ratio_and_another_camera(caplog):
    small = {"vision.backbone": "small"}
    train("pre", data=write("a.hdf5"), **small)
    data = write("b.hdf5", size=(24, 48), more=lambda _: {"up": np.ones((8, 24, 48, 3), np.uint8)})
    before, after = weights("pre"), trainer(data=data, pretrained="pre", **small).policy
    for name in "network.head.places", "network.cameras.backbones.0.stem.0.weight":
        assert torch.equal(before[name], after.state_dict()[name])
    assert "start afresh: ['cameras.backbones.up'" in caplog.text
    with pytest.raises(dr.InputError, match=r"it has vision\.backbone 'small'"):
        trainer(data=data, pretrained="pre")


def test_augmentation_changes_the_present_and_the_future_alike():
    picture = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    data, shapes = write("still.hdf5", more=lambda _: {"front": np.stack([picture] * 8)}), []

    def hook(pictures):
        shapes.append(pictures.shape)
        return pictures.flip(3)

    augment = {"shift": 2, "jitter": 0.3, "hook": hook}
    run = trainer(data=data, augment=augment, vision={"crop": 0.8})
    batch = run.agent.sample(next(run.batches))
    assert shapes == [(4, 3, 16, 16, 3)]
    assert torch.equal(batch.future["front"], batch.observation["front"][:, -1])
    assert len(batch.future["front"].unique(dim=0)) == 4


def test_outside_the_crop_a_predicted_frame_shows_the_present():
    model = train(data=write("a.hdf5", size=(20, 20)), vision={"crop": 0.8}).policy
    seen = model.observation_space.sample()
    changed = (model.predict_video(seen)["front"] != seen["front"]).any(2)
    assert changed[2:18, 2:18].mean() > 0.9
    assert changed.sum() == changed[2:18, 2:18].sum()


def test_registers_learn_and_an_augmented_run_resumes_exactly():
    values = {"data": write("a.hdf5"), "model.registers": 3, "augment": {"shift": 1, "jitter": 0.2}}
    train("whole", **values | {"steps": 8})
    train(**values)
    early = weights("run")["network.head.register_tokens"].clone()
    train(**values | {"steps": 8})
    assert are_equal(weights("run"), weights("whole"))
    assert early.shape == (3, 32)
    assert (early != weights("run")["network.head.register_tokens"]).all()


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_pretrained_backbone_changes_only_if_it_is_fine_tuned(fine_tune):
    vision = {"backbone": str(tiny_backbone(Path("eye").absolute())), "fine_tune": fine_tune}
    values = {"data": write("a.hdf5"), "vision": vision}
    start, result = trainer(**values).policy.state_dict(), train(**values)
    backbone = {name: each for name, each in weights("run").items() if ".backbones." in name}
    assert are_equal(backbone, {name: start[name] for name in backbone}) != fine_tune
    assert dr.evaluate("run").score == result.score


def test_resnet18_takes_cameras_of_two_shapes():
    data = write("a.hdf5", size=(24, 48), more=lambda _: {"up": np.ones((8, 40, 30, 3), np.uint8)})
    run = trainer(data=data, vision={"backbone": "resnet18"}, batch_size=1)
    assert run.agent.loss(run.agent.sample(next(run.batches))).total.isfinite()


def test_an_encoder_of_ones_own_gets_raw_inputs_and_trains_in_training_mode():
    modes = []

    class Flat(nn.Module):
        def __init__(self, space):
            super().__init__()
            assert (space["front"].shape, space["arm"].shape) == ((2, 16, 16, 3), (2, 2))
            self.layer = nn.Linear(2 * 16 * 16 * 3, 5)

        def forward(self, observation):
            assert observation["front"].dtype == torch.uint8
            modes.append(self.training)
            return self.layer(observation["front"].flatten(1) / 255)

    data = write("a.hdf5", more=lambda _: {"arm": np.ones((8, 2))})
    train(data=data, encoder=Flat)
    assert sum(modes) == 4
    train("next", data=data, encoder=Flat, pretrained="run")
    with pytest.raises(dr.InputError, match="give only one"):
        train("both", data=data, encoder=Flat, vision={"backbone": "small"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kl", "tiny"])
def test_latents_are_diffused_and_the_four_uses_still_speak_pixels(kind):
    values = {"data": write("a.hdf5", size=(24, 32)), "model.vae": tiny_vae("vae", kind)}
    run = trainer(**values)
    assert run.policy.network.head.images([next(run.batches).future["front"]]).shape == (
        4,
        1,
        4,
        8,
        8,
    )
    vae, pictures = run.policy.vae, torch.rand(2, 3, 16, 16)
    latents = vae.model.encode(2 * pictures - 1, return_dict=False)[0]
    direct = vae.model.decode(latents.mode() if kind == "kl" else latents).sample
    assert torch.allclose(vae.decode(vae.encode(pictures)), (direct + 1) / 2, atol=1e-4)

    result = train(**values)
    assert dr.evaluate("run").score == result.score
    model = dr.load_policy("run", step=4)
    assert model.module.vae.fingerprint() == vae.fingerprint()
    seen = model.observation_space.sample()
    future = model.forward_dynamics(seen, model.predict_actions(seen))
    assert (future["front"].shape, future["front"].dtype) == ((12, 16, 3), np.uint8)
    assert model.inverse_dynamics(seen, future).shape == (2, 1)


def test_a_vae_needs_trust_and_must_stay_the_same(monkeypatch):
    values = {"data": write("a.hdf5"), "model.vae": tiny_vae("vae")}
    train(**values)
    train(**values | {"steps": 5})
    tiny_vae("vae", seed=1)
    with pytest.raises(dr.InputError, match="has changed since this run began"):
        train(**values | {"steps": 6})
    with pytest.raises(dr.InputError, match="has changed since"):
        train("next", pretrained="run", **values)
    monkeypatch.setenv("DEADRECKON_CACHE", str(Path("elsewhere").absolute()))
    with pytest.raises(dr.InputError, match=r"asks to read '.*vae'"):
        dr.load_policy("run")


def test_what_is_wrong_with_a_vae_is_named():
    def failure(vae, **values):
        with pytest.raises(dr.InputError) as raised:
            trainer(data="a.hdf5", **{"model.vae": vae}, **values)
        return str(raised.value)

    write("a.hdf5")
    assert "no folder ./absent" in failure("./absent")
    assert "multiple of 2" in failure(tiny_vae("vae"), **{"model.patch": 1})
    Path(shutil.copytree("vae", "unet"), "config.json").write_text(json.dumps({"_class_name": "U"}))
    assert "./unet holds U" in failure("./unet")
    next(Path("vae").glob("*.safetensors")).write_bytes(b"cut short")
    assert "Cannot load the VAE" in failure("./vae")


@pytest.mark.slow
def test_video_beyond_the_buffer_trains_alike_with_any_caches_and_workers_and_a_resume():
    rng = np.random.default_rng(0)
    for number in range(3):
        frames = rng.integers(256, size=(150, 2, 2, 3), dtype=np.uint8).repeat(16, 1).repeat(16, 2)
        dr.viz.write_video(f"clips/{number}.mp4", frames, fps=10)
    values = {"data": write("a.hdf5"), "videos": "clips", "shuffle_buffer": 256, "batch_size": 128}
    train("held", **values | {"steps": 10})
    train(**values, cache=0)
    train(**values | {"steps": 10}, cache=0, disk_cache=0, workers=1)
    assert are_equal(weights("run"), weights("held"))
    train("full", **values | {"steps": 10, "shuffle_buffer": 0})
    assert not are_equal(weights("full"), weights("held"))

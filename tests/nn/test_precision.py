"""A processor without bfloat16 emulates it, so these run anywhere."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import deadreckon as dr
from deadreckon.agents.catalogue import find_recipe

WIDE = {"hidden": (256, 256), "batch_size": 64}
LARGE = {
    "sac": WIDE,
    "xqc": WIDE,
    "dqn": WIDE,
    "ppo": {"hidden": (128, 128), "batch_size": 512, "rollout_size": 512, "envs": 16, "epochs": 1},
    "muzero": {"model.latent": 256, "model.hidden": 256, "batch_size": 64},
    "alphazero": {"model.network": "patches", "model.hidden": 256, "batch_size": 64},
    "diffusion-policy": {"head.width": 256, "batch_size": 64},
    "procedure": {"model.hidden": 256, "batch_size": 64},
}


class Products(TorchDispatchMode):
    """The shortest side of each matrix product that is made in bfloat16."""

    def __init__(self):
        super().__init__()
        self.narrow = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.endswith("mm") and result.dtype == torch.bfloat16:
            self.narrow.append(min(*args[-2].shape[-2:], *args[-1].shape[-2:]))
        return result


@pytest.fixture
def has_bfloat16(monkeypatch):
    def pretend(answer):
        monkeypatch.setattr("deadreckon.runtime.devices.processor_has_bfloat16", lambda: answer)

    pretend(True)
    return pretend


def narrow_products(agent, **settings):
    """Those up to the first update, and those of a validation."""
    recipe = find_recipe(agent)
    trainer = recipe.build(recipe.configure(settings, smoke=True), torch.device("cpu"))
    step, config = 0, trainer.policy.config
    with Products() as training:
        while not step or (hasattr(config, "updates_by") and not config.updates_by(step)):
            trainer.advance(step := step + trainer.stride)
    with Products() as validation:
        trainer.validate()
    trainer.close()
    assert {p.dtype for p in trainer.policy.parameters()} == {torch.float32}
    return training.narrow, validation.narrow


@pytest.mark.parametrize("agent", LARGE)
def test_training_alone_makes_large_products_alone_in_bfloat16(agent, has_bfloat16):
    training, validation = narrow_products(agent, **LARGE[agent])
    assert min(training) >= 64
    assert not validation


@pytest.mark.parametrize(
    ("has", "settings"), [(False, WIDE), (True, {**WIDE, "precision": "fp32"}), (True, {})]
)
def test_another_processor_or_setting_or_a_small_network_has_none(has, settings, has_bfloat16):
    has_bfloat16(has)
    assert narrow_products("sac", **settings) == ([], [])


@pytest.mark.slow
def test_a_run_goes_on_exactly_and_says_so_if_the_processor_differs(has_bfloat16):
    def train(folder, steps):
        values = {**WIDE, "steps": steps, "eval_every": 0, "video": False}
        dr.train_agent("xqc", folder=folder, smoke=True, **values)
        return load_file(f"{folder}/policy/weights.safetensors")

    whole, _ = train("whole", 56), train("cut", 48)
    torch.testing.assert_close(train("cut", 56), whole, rtol=0, atol=0)
    has_bfloat16(False)
    with pytest.warns(dr.InexactResumeWarning, match="bfloat16"):
        train("cut", 60)
    assert "bfloat16" in str(json.loads(Path("cut/summary.json").read_text())["inexact"])

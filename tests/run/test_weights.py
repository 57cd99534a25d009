import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import deadreckon as dr

from support.equal import assert_same

FILE = Path("model.safetensors")


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "more", [{}, {"config": {"width": 3}, "extras": {"masks": {0: torch.eye(2) > 0}}}]
)
def test_a_model_round_trips_with_or_without_config_and_extras(more):
    model, other = tied(), tied()
    dr.save_model(FILE, model, **more)
    saved = dr.load_model(FILE, other)
    assert_same(other.state_dict(), model.state_dict())
    assert_same([saved.config, saved.extras], [more.get("config"), more.get("extras")])
    assert "1.running_mean" in safetensors.torch.load_file(FILE)


def test_one_part_of_a_runs_checkpoint_loads_alone():
    model, other = tied(), tied()
    with dr.Run("run", config={"width": 3}) as run:
        run.restore(model=model, best={})
        run.save(1)
        assert dr.load_model("run", other).config == {"width": 3}
    assert_same(other.state_dict(), model.state_dict())
    with pytest.raises(dr.InputError, match="Choose from: model, best"):
        dr.load_model("run", other, part="ema")


def test_a_failed_save_leaves_the_earlier_file():
    dr.save_model(FILE, tied())
    before = FILE.read_bytes()
    with pytest.raises(dr.InputError, match=r"extras\.hook"):
        dr.save_model(FILE, tied(), extras={"hook": print})
    assert (FILE.read_bytes(), list(Path().iterdir())) == (before, [FILE])


def test_a_flipped_bit_or_another_model_is_refused():
    dr.save_model(FILE, nn.Linear(2, 3))
    with pytest.raises(dr.InputError, match="'weight' has shape"):
        dr.load_model(FILE, nn.Linear(3, 3))
    content = FILE.read_bytes()
    FILE.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(dr.InputError, match="damaged"):
        dr.load_model(FILE)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("key", [None, "state_dict"])
def test_pt_files_import_bare_or_wrapped_and_with_any_prefix(prefix, key):
    model, other = tied(), tied()
    state = {prefix + name: value for name, value in model.state_dict().items()}
    torch.save({key: state, "epoch": 3} if key else state, "old.pt")
    dr.import_weights("old.pt", other)
    assert_same(other.state_dict(), model.state_dict())


def test_a_layer_that_is_really_called_module_keeps_its_name():
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    torch.save(model.state_dict(), "old.pt")
    assert list(dr.import_weights("old.pt", model)) == ["module.weight", "module.bias"]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(("content", "needs"), [(MakesAFolder(), "mkdir"), (nn.ReLU(), "ReLU")])
def test_a_file_that_needs_to_run_code_is_refused_with_the_reason(content, needs):
    torch.save({"state_dict": content}, "old.pt")
    with pytest.raises(dr.InputError, match=f"run code.*{needs}"):
        dr.import_weights("old.pt")
    assert not Path("ran").exists()


def test_a_file_without_weights_says_what_it_holds():
    torch.save({"actor": {}, "step": 1}, "old.pt")
    Path("junk.pt").write_text("junk")
    for name, message in [("old.pt", "actor"), ("junk.pt", "damaged"), ("no.pt", "No such file")]:
        with pytest.raises(dr.InputError, match=message):
            dr.import_weights(name)


def test_a_lack_of_memory_is_not_called_damage(monkeypatch):
    torch.save(nn.Linear(1, 1).state_dict(), "old.pt")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MemoryError, match=r"out of memory while reading old\.pt"):
        dr.import_weights("old.pt")

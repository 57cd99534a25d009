import pytest
import torch

import deadreckon as dr


def test_auto_and_torch_devices_give_a_usable_device():
    assert torch.ones(1, device=dr.pick_device("auto")).sum() == 1
    assert dr.pick_device(torch.device("cpu")) == torch.device("cpu")


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("name", ["cuda", "cuda:1", "mps", torch.device("cuda")])
def test_an_absent_device_is_an_error_and_never_the_cpu(name):
    with pytest.raises(dr.InputError, match="not available"):
        dr.pick_device(name)


def test_a_misspelt_device_gets_a_suggestion():
    with pytest.raises(dr.InputError, match="Did you mean 'cuda'"):
        dr.pick_device("cdua")


@pytest.mark.gpu
def test_a_gpu_is_found_and_one_past_the_last_is_not():
    assert dr.pick_device("auto") == torch.device("cuda", 0)
    with pytest.raises(dr.InputError, match="this machine has"):
        dr.pick_device(f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize(("name", "dtype"), [("mixed", torch.float32), ("bf16", torch.bfloat16)])
def test_the_cpu_computes_in_the_precision_asked_for(name, dtype):
    with dr.pick_precision(name).autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == dtype


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_mixed_on_a_gpu_is_bf16_or_else_fp16_with_loss_scaling(has_bf16, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    precision = dr.pick_precision("mixed", "cuda")
    assert (precision.dtype, precision.scales_loss) == (dtype, not has_bf16)
    assert dr.pick_precision(device="cuda").dtype == torch.float32

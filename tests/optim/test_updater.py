import copy

import pytest
import torch
from torch import nn

import deadreckon as dr

from support.equal import assert_same


def build(device="cpu", **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = dr.warmup_cosine(optimizer, total=6, warmup=2)
    return model, dr.Updater(model, optimizer, schedule=schedule, **options)


def loss_of(model, batch):
    return (model(batch) - 3).square().mean()


BATCHES = torch.randn(5, 12, 3, generator=torch.Generator().manual_seed(0))


def test_accumulating_with_clipping_and_a_schedule_equals_a_plain_loop_on_large_batches():
    (model, update), (plain, parts) = build(accumulate=3, clip=4.0), build()
    for batch in BATCHES:
        assert [update(loss_of(model, part)) for part in batch.chunk(3)] == [False, False, True]
        plain.zero_grad()
        loss_of(plain, batch).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 4.0)
        parts.optimizer.step()
        parts.schedule.step()
        torch.testing.assert_close(update.grad_norm, norm)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp16_skips_steps_that_overflow_and_then_follows_fp32(device):
    model, update = build(device, precision="fp16", clip=1.0)
    exact, update_exactly = build(device, clip=1.0)
    skipped = 0
    for batch in BATCHES.to(device):
        stepped = False
        while not stepped:
            with update.autocast():
                loss = loss_of(model, batch)
            stepped = update(loss)
            skipped += not stepped
        update_exactly(loss_of(exact, batch))
    assert skipped > 0
    assert update.updates == update.schedule.last_epoch == 5
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), atol=2e-3, rtol=0)


def test_it_resumes_in_the_middle_of_accumulating():
    (model, update), (other, resumed) = build(accumulate=2), build(accumulate=2)
    for batch in BATCHES[:3]:
        update(loss_of(model, batch))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(update.state_dict()))
    assert update(loss_of(model, BATCHES[3]))
    assert resumed(loss_of(other, BATCHES[3]))
    assert_same(other.state_dict(), model.state_dict())


def test_the_schedule_rises_falls_and_stays_at_its_floor():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, rates = dr.warmup_cosine(optimizer, total=4, warmup=2, floor=0.2), []
    for _ in range(6):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])

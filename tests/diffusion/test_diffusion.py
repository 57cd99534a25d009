import pytest
import torch
from torch import nn

import deadreckon as dr
from deadreckon.diffusion import Diffusion, cosine_schedule, linear_schedule, sample

PREDICTIONS = ["clean", "noise", "velocity"]


def perfect(diffusion, mean=2.0, deviation=0.5):
    """The best possible denoiser for Gaussian data, from the textbook posterior."""

    def denoise(noisy, level):
        signal, spread = diffusion.scales(level, noisy)
        gain = signal * deviation**2 / ((signal * deviation) ** 2 + spread**2)
        clean = mean + gain * (noisy - signal * mean)
        noise = (noisy - signal * clean) / spread
        answers = {"clean": clean, "noise": noise, "velocity": signal * noise - spread * clean}
        return answers[diffusion.predicts]

    return denoise


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("schedule", [cosine_schedule, linear_schedule])
@pytest.mark.parametrize("levels", [1, 10, 1000])
def test_a_schedule_of_any_length_runs_from_clean_to_noise(schedule, levels):
    alpha_bar = Diffusion(schedule(levels)).alpha_bar
    assert len(alpha_bar) == levels + 1
    assert alpha_bar[0] == 1
    assert (alpha_bar.diff() < 0).all()
    assert alpha_bar[-1] < 0.002


def test_the_schedules_have_their_published_values():
    assert linear_schedule(1000)[[0, -1]].tolist() == pytest.approx([1e-4, 0.02], rel=0.11)
    assert Diffusion(cosine_schedule(100)).alpha_bar[50] == pytest.approx(0.4938, abs=1e-4)


@pytest.mark.parametrize("predicts", PREDICTIONS)
def test_the_training_target_implies_the_clean_data(predicts):
    diffusion, clean = Diffusion(cosine_schedule(20), predicts), torch.randn(50, 4, 3)
    noisy, level, target = diffusion.corrupt(clean, torch.randint(0, 21, (50, 4)))
    torch.testing.assert_close(diffusion.estimate(target, noisy, level), clean, atol=1e-3, rtol=0)
    assert torch.equal(noisy[level == 0], clean[level == 0])


@pytest.mark.parametrize("predicts", PREDICTIONS)
@pytest.mark.parametrize("method", ["ddim", "ddpm"])
def test_a_perfect_denoiser_samples_the_true_distribution(predicts, method):
    diffusion = Diffusion(cosine_schedule(200), predicts)
    drawn = sample(diffusion, perfect(diffusion), torch.randn(4000, 1), method=method)
    assert (drawn.mean(), drawn.std()) == pytest.approx((2, 0.5), abs=0.03)


def test_a_network_learns_two_modes_from_the_loss():
    diffusion = Diffusion(cosine_schedule(50), "velocity")
    net = nn.Sequential(nn.Linear(2, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1))
    update = dr.Updater(net, dr.adamw(net, 1e-2))

    def denoise(noisy, level):
        return net(torch.cat([noisy, level[:, None] / 12 - 2], dim=1))

    for _ in range(500):
        update(diffusion.loss(denoise, torch.randn(128, 1).sign()).mean())
    drawn = sample(diffusion, denoise, torch.randn(1000, 1), steps=25)
    assert ((drawn.abs() - 1).abs() < 0.3).float().mean() > 0.85
    assert 0.3 < (drawn > 0).float().mean() < 0.7


def test_only_ddpm_draws_noise_and_only_from_its_generator():
    diffusion, noise = Diffusion(cosine_schedule(10)), torch.randn(5, 2)
    before = torch.get_rng_state()

    def draw(method, seed):
        generator = torch.Generator().manual_seed(seed)
        return sample(diffusion, perfect(diffusion), noise, method=method, generator=generator)

    assert torch.equal(draw("ddim", 0), draw("ddim", 1))
    assert torch.equal(draw("ddpm", 0), draw("ddpm", 0))
    assert not torch.equal(draw("ddpm", 0), draw("ddpm", 1))
    assert torch.equal(torch.get_rng_state(), before)


def test_the_denoiser_only_ever_sees_projected_data():
    diffusion, seen = Diffusion(cosine_schedule(100)), []

    def denoise(noisy, level):
        seen.append((int(level[0]), noisy[:, 0].unique().tolist()))
        return noisy * 100

    def project(x):
        return x.index_fill(1, torch.tensor(0), 7)

    drawn = sample(diffusion, denoise, torch.randn(3, 2), steps=4, project=project, clip=1)
    assert seen == [(level, [7]) for level in (100, 75, 50, 25)]
    assert drawn.abs().tolist() == [[7, 1]] * 3
    diffusion.loss(denoise, torch.randn(3, 2), project=project)
    assert seen[-1][1] == [7]


def test_modalities_get_levels_of_their_own():
    clean = {"actions": torch.randn(2000, 4), "frame": torch.randn(2000, 3, 2, 2)}
    diffusion = Diffusion(cosine_schedule(10))
    levels = torch.stack(list(diffusion.corrupt(clean).level.values()))
    assert levels.unique().tolist() == list(range(1, 11))
    assert torch.corrcoef(levels.float())[0, 1].abs() < 0.1
    errors = diffusion.loss(lambda noisy, level: noisy, clean)
    assert [error.shape for error in errors.values()] == [x.shape for x in clean.values()]


@pytest.mark.parametrize("pin", [0, 10])
def test_a_held_modality_keeps_its_data_and_its_level(pin):
    start, told = {"actions": torch.randn(4, 2), "frame": torch.randn(4, 2)}, []

    def denoise(noisy, level):
        told.append([int(level[name][0]) for name in start])
        return {"actions": 2 * noisy["frame"], "frame": noisy["actions"]}

    drawn = sample(Diffusion(cosine_schedule(10)), denoise, start, steps=2, held={"frame": pin})
    assert told == [[10, pin], [5, pin]]
    assert torch.equal(drawn["frame"], start["frame"])
    torch.testing.assert_close(drawn["actions"], 2 * start["frame"])


TEN, DATA = Diffusion(cosine_schedule(10)), torch.zeros(3, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: cosine_schedule(0), "at least one level"),
        (lambda: Diffusion([0.5, 1.0]), "strictly between"),
        (lambda: Diffusion([0.5], "nois"), "Did you mean 'noise'"),
        (lambda: TEN.corrupt(DATA.long()), "floating-point"),
        (lambda: TEN.corrupt(DATA, torch.tensor([1, 2])), "leading axes"),
        (lambda: TEN.corrupt(DATA, -1), "from 0 to 10"),
        (lambda: TEN.loss(lambda x, _: x[:, :1], DATA), r"shape \(3, 1\)"),
        (lambda: sample(TEN, None, DATA, steps=11), "from 1 to the 10"),
        (lambda: sample(TEN, None, DATA, method="euler"), "ddim, ddpm"),
        (lambda: sample(TEN, None, {"frame": DATA}, held={"frames": 0}), "mean 'frame'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(dr.InputError, match=message):
        mistake()

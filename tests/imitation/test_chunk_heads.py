import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import distributions

from deadreckon.config.imitation import HeadConfig
from deadreckon.imitation.chunks import Chunks
from deadreckon.imitation.heads import HEADS
from deadreckon.imitation.heads.base import Conditioning, FeatureSizes, Target


def trained(chunks_of, updates=300, joints=1, **settings):
    """A head for chunks of three steps, and its answers to the two features -1 and 1."""
    torch.manual_seed(0)
    config = HeadConfig(width=32, layers=2, **settings)
    head = HEADS[config.kind](config, FeatureSizes({"cue": 1}), (3, joints))
    optimizer = torch.optim.Adam(head.parameters(), 3e-3, fused=True)
    cue = torch.tensor([[-1.0], [1.0]]).repeat(32, 1)
    for _ in range(updates):
        optimizer.zero_grad()
        sum(
            head.loss(Conditioning(cue), Target(chunks_of(cue), torch.ones(64, 3))).values()
        ).backward()
        optimizer.step()
    with torch.no_grad():
        return cue, head.eval()(
            Conditioning(cue), torch.randn(64, 3, joints) if head.samples else None
        )[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"kind": "mixture"}, {}, {"denoiser": "unet", "draws": 1}, {"kind": "act"}]
)
def test_a_head_learns_a_chunk_that_depends_on_its_features(settings):
    ramp = torch.tensor([-1.0, 0.3, 1.0])
    cue, found = trained(lambda cue: (cue * ramp)[..., None], 120, **settings)
    assert (found - cue * ramp).abs().mean() < 0.15


def test_a_chunk_with_more_numbers_than_the_denoiser_is_wide_comes_out_free_of_noise():
    cue, found = trained(lambda cue: cue[..., None].expand(-1, 3, 44), 120, joints=44)
    assert (found - cue).abs().mean() < 0.1


@pytest.mark.parametrize("kind", ["mixture", "diffusion"])
def test_two_ways_of_doing_a_thing_are_not_averaged_or_mixed(kind):
    _, found = trained(lambda cue: torch.randn(len(cue), 1, 1).sign().expand(-1, 3, 1), kind=kind)
    assert found.mean(1).abs().median() > 0.8
    assert kind == "mixture" or 0.2 < (found[:, 0] > 0).float().mean() < 0.8


def test_only_the_actions_that_follow_the_state_are_relative_and_all_are_clipped():
    torch.manual_seed(0)
    state = torch.randn(500, 3) * torch.tensor([1, 100, 0.01])
    actions = torch.randn(500, 4, 3) * torch.tensor([0.001, 1, 0])
    actions[..., 0] += state[:, 2:]
    chunks = Chunks(gym.spaces.Box(-np.inf, np.inf, (3,)), 4, 3)
    chunks.follows = chunks.followed(actions, state)
    chunks.fit_limits([(actions.view(-1, 3), state.repeat_interleave(4, 0))])
    chunks.fit_scale(actions, state, torch.ones(500, 4, dtype=torch.bool))
    assert chunks.follows.nonzero().tolist() == [[2, 0]]
    encoded = chunks.encode(actions, state)
    assert encoded.std(0)[:, :2].numpy() == pytest.approx(1, abs=0.01)
    assert torch.allclose(chunks.decode(encoded, state), actions, atol=1e-6)
    assert torch.equal(chunks.decode(encoded + 1e4, state)[0, 0], actions.amax((0, 1)))


def test_the_mixtures_loss_action_and_samples_match_torchs_distributions():
    torch.manual_seed(0)
    head = HEADS["step"](HeadConfig("step", modes=4, sample=True), FeatureSizes({"x": 6}), (1, 3))
    features, action = Conditioning(4 * torch.randn(5, 6)), torch.randn(5, 3)
    logits, means, raw = head.layer(features.vector).view(5, 4, 7).split([1, 3, 3], dim=-1)
    modes = distributions.Independent(distributions.Normal(means, raw.exp().log1p() + 0.5), 1)
    weights = distributions.Categorical(logits=logits[..., 0])
    mixture = distributions.MixtureSameFamily(weights, modes)
    loss = head.loss(features, Target(action[:, None], torch.ones(5, 1)))["nll"]
    assert torch.allclose(loss, -mixture.log_prob(action).mean(), atol=1e-5)
    assert torch.equal(head(features, None), means.take_along_dim(logits.argmax(1, True), 1))
    drawn = head(Conditioning(features.vector[:1].expand(20_000, -1)), torch.randn(20_000, 4))[:, 0]
    assert torch.allclose(drawn.mean(0), mixture.mean[0], atol=0.1)
    assert torch.allclose(drawn.std(0), mixture.stddev[0], rtol=0.05)


@pytest.mark.parametrize("kind", ["mixture", "diffusion", "act"])
def test_a_step_without_weight_teaches_nothing(kind):
    head = HEADS[kind](HeadConfig(kind, width=32, layers=1), FeatureSizes({"x": 1}), (3, 2))
    target = Target(torch.randn(4, 3, 2), torch.zeros(4, 3))
    terms = head.loss(Conditioning(torch.ones(4, 1)), target)
    assert [float(term.detach()) for name, term in terms.items() if name != "kl"] == pytest.approx(
        [0], abs=1e-6
    )

import torch
from torch import distributions
from torch.nn import functional

from deadreckon.nn.heads import MixtureHead


def test_the_mixtures_log_prob_and_action_match_torchs_distributions():
    torch.manual_seed(0)
    head, features, action = MixtureHead(6, 3, modes=4), torch.randn(5, 6), torch.randn(5, 3)
    logits, means, raw = head.layer(features).view(5, 4, 7).split([1, 3, 3], dim=-1)
    modes = distributions.Independent(
        distributions.Normal(means, functional.softplus(raw) + 0.5), 1
    )
    mixture = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits[..., 0]), modes
    )
    assert torch.allclose(head.log_prob(features, action), mixture.log_prob(action), atol=1e-5)
    assert torch.equal(head(features), means.take_along_dim(logits.argmax(1, True), 1)[:, 0])

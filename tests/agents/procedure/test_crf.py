import itertools

import pytest
import torch

from deadreckon.agents.procedure.crf import log_likelihood
from deadreckon.agents.procedure.distribution import PlanDistribution


def test_training_maximises_the_probability_that_planning_reports():
    torch.manual_seed(0)
    logits, links = 3 * torch.randn(1, 4, 3), torch.rand(3, 3) + 0.1
    plans = torch.tensor(list(itertools.product(range(3), repeat=4)))
    trained = log_likelihood(logits.expand(len(plans), -1, -1), links, plans).exp()
    planned = PlanDistribution(logits.softmax(-1).numpy(), links.numpy())
    assert trained.tolist() == pytest.approx(list(map(planned.probability, plans.numpy())), 1e-4)

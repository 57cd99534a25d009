"""Small random models given as tables, on which two searches can be compared. NumPy alone."""

import itertools

import numpy as np

STATES, ROOTS = 23, 4
CASES = [
    {"rule": rule, "actions": actions, "simulations": simulations, "discount": discount}
    for rule, (actions, simulations), discount in itertools.product(
        ["puct", "gumbel"], [(2, 3), (5, 24), (20, 60)], [0.97, -1.0]
    )
]


def tables(actions, discount, **_):
    """Root b is state b. A fifth of all steps end the episode, and root 0 has one legal action."""
    rng = np.random.RandomState(actions)
    edges = STATES, actions
    legal = rng.rand(ROOTS, actions) < np.linspace(0, 1, ROOTS)[:, None]
    legal[:, -1] = True
    return {
        "next": rng.randint(STATES, size=edges),
        "reward": rng.randn(*edges).astype(np.float32),
        "discount": np.where(rng.rand(*edges) < 0.2, 0, discount).astype(np.float32),
        "logits": rng.randn(*edges).astype(np.float32),
        "value": rng.randn(STATES).astype(np.float32),
        "legal": legal,
    }

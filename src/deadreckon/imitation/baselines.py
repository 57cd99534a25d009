"""The predictors that learn nothing, beside which a policy's action error is reported."""

from deadreckon.types import Values

_WORDS = {"mean_chunk": "the mean chunk", "holding_still": "holding still"}

METRICS = {name: f"error_of_{words.replace(' ', '_')}" for name, words in _WORDS.items()}
"""For each, the name of the metric that has its error."""


def errors_in(metrics: Values) -> dict[str, float]:
    """The errors that `metrics` has, by the words for each baseline."""
    errors = {words: metrics.get(METRICS[name]) for name, words in _WORDS.items()}
    return {words: error for words, error in errors.items() if isinstance(error, float)}

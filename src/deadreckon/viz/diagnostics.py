"""Plots of what a classifier, such as a chance model, predicts.

Logits are [..., C], on any device. Labels are indices [...], or one-hot or scores [..., C].
"""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from deadreckon.errors import InputError
from deadreckon.viz.canvas import new_figure
from deadreckon.viz.frames import as_array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def mean_softmax(logits: ArrayLike) -> "Figure":
    """The mean probability of each class."""
    scores = _rows(logits)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    means = (weights / weights.sum(-1, keepdims=True)).mean(0)
    return _bars(means, "Mean prediction", "Probability")


def argmax_histogram(logits: ArrayLike) -> "Figure":
    """How often each class comes first. A collapsed model has one bar."""
    scores = _rows(logits)
    counts = np.bincount(scores.argmax(-1), minlength=scores.shape[-1])
    return _bars(counts, "Most likely class", "Items")


def top_k_curve(logits: ArrayLike, labels: ArrayLike) -> "Figure":
    """Top-k accuracy for every k, beside what guessing would score."""
    scores, truth = _rows(logits), _indices(logits, labels)
    places = (np.argsort(-scores, axis=-1, kind="stable") == truth[:, None]).argmax(-1)
    k = np.arange(1, scores.shape[-1] + 1)
    accuracy = np.bincount(places, minlength=len(k)).cumsum() / len(scores)
    figure, axes = new_figure("Top-k accuracy", "k", "Accuracy")
    axes.plot(k, accuracy, marker="o" if len(k) <= 32 else "", label="Model")
    axes.plot(k, k / len(k), color="grey", linestyle=":", label="Guessing")
    axes.set_ylim(0, 1.03)
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False, loc="lower right")
    return figure


def argmax_agreement(logits: ArrayLike, labels: ArrayLike) -> "Figure":
    """Counts of the predicted class against the true one. Agreement lies on the diagonal."""
    scores, truth = _rows(logits), _indices(logits, labels)
    predicted, classes = scores.argmax(-1), scores.shape[-1]
    counts = np.bincount(truth * classes + predicted, minlength=classes**2)
    title = f"Agreement: {np.mean(predicted == truth):.1%}"
    figure, axes = new_figure(title, "Predicted class", "True class", size=(4.6, 3.8))
    figure.colorbar(axes.imshow(counts.reshape(classes, classes), cmap="Blues"), label="Items")
    axes.locator_params(integer=True)
    return figure


def _bars(heights: np.ndarray, title: str, unit: str) -> "Figure":
    figure, axes = new_figure(title, "Class", unit)
    axes.bar(np.arange(len(heights)), heights)
    axes.locator_params(axis="x", integer=True)
    return figure


def _rows(logits: ArrayLike) -> np.ndarray:
    scores = as_array(logits).astype(np.float64)
    if scores.ndim == 0 or scores.size == 0:
        raise InputError(f"Cannot plot logits of shape {scores.shape}: expected [..., classes].")
    return scores.reshape(-1, scores.shape[-1])


def _indices(logits: ArrayLike, labels: ArrayLike) -> np.ndarray:
    shape, truth = as_array(logits).shape, as_array(labels)
    if truth.shape == shape:
        truth = truth.argmax(-1)
    if truth.shape != shape[:-1] or truth.min() < 0 or truth.max() >= shape[-1]:
        raise InputError(f"Logits of shape {shape} need one label each, from 0 to {shape[-1] - 1}.")
    return truth.astype(np.int64).ravel()

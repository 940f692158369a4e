"""Recall over several classes, averaged in two ways."""

import numpy as np


def counts(scores, labels):
    predicted = scores == scores.max(axis=1, keepdims=True)
    actual = labels[:, None] == np.arange(scores.shape[1])
    return (predicted & actual).sum(axis=0), actual.sum(axis=0)


def macro(scores, labels):
    hits, totals = counts(scores, labels)
    return (hits / totals).mean()


def micro(scores, labels):
    hits, totals = counts(scores, labels)
    return hits.sum() / totals.sum()


def inputs():
    """The classes are unbalanced; on balanced ones the two averages are equal."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 60, p=[0.7, 0.2, 0.1])
    return rng.standard_normal((60, 3)) + np.array([1.0, 0, 0]), labels

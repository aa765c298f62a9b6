"""Row-wise array operations: chunking, vector products and reductions over labeled segments."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_SIZE = 1 << 15  # in rows; the temporaries of one chunk fit in the CPU cache

type Array = NDArray[Any]


def iterate_chunks(rows: Array) -> Iterator[Array]:
    """Yield consecutive views of `rows`, each with at most `CHUNK_SIZE` rows."""
    for start in range(0, len(rows), CHUNK_SIZE):
        yield rows[start : start + CHUNK_SIZE]


def subsample_rows(rows: Array, max_count: int) -> Array:
    """Return a view of at most `max_count` of the `rows`, at a constant stride."""
    return rows[:: 1 + len(rows) // max_count]


def compute_dot_products(first: Array, second: Array) -> Array:
    """Return the dot products (...) of the vectors `first` and `second` (..., D)."""
    return np.einsum("...i,...i->...", first, second)


def compute_norms(vectors: Array) -> Array:
    """Return the Euclidean norms (...) of `vectors` (..., D)."""
    return np.sqrt(compute_dot_products(vectors, vectors))


def normalize_rows(vectors: Array) -> Array:
    """Scale `vectors` (..., D) to unit length. Zero vectors stay zero."""
    return vectors / np.maximum(compute_norms(vectors), np.finfo(vectors.dtype).tiny)[..., None]


def segment_sum(labels: Array, values: Array, count: int = 0) -> Array:
    """Return the sums (L, ...) of `values` (N, ...) grouped by `labels` (N,). L is at least `count`."""
    columns = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
    sums = np.stack([np.bincount(labels, column, count) for column in columns], 1)
    return sums.reshape(len(sums), *values.shape[1:])


def segment_mean(labels: Array, values: Array, weights: Array | None = None, count: int = 0) -> Array:
    """Average `values` (N, ...) grouped by `labels` (N,), with optional `weights` (N,).

    Returns:
        (L, ...) means, where L is at least `count`. The mean of a label that does not occur is zero.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    total_weights = np.maximum(np.bincount(labels, weights, count), 1e-300)
    weighted_sums = segment_sum(labels, (values.T * weights).T, count)
    return (weighted_sums.T / total_weights).T


def segment_max(labels: Array, values: Array, count: int = 0, initial: float = 0.0) -> Array:
    """Find the maximum of `values` (N, ...) grouped by `labels` (N,).

    Returns:
        (L, ...) maxima, where L is at least `count`. `initial` is their lower bound and sets the dtype.
    """
    label_count = max(count, labels.max(initial=-1) + 1)
    maxima = np.full((label_count, *values.shape[1:]), initial)
    np.maximum.at(maxima, labels, values)
    return maxima


def segment_argmin(labels: Array, values: Array) -> Array:
    """Return the index of the first minimum of `values` (N,) for each distinct label in `labels` (N,).

    The indices are in ascending order of their labels.
    """
    negated_minima = segment_max(labels, -values.astype(float), initial=-np.inf)
    minimizers = np.flatnonzero(-values == negated_minima[labels])
    first_indices = -segment_max(labels[minimizers], -minimizers.astype(float), initial=-np.inf)
    return first_indices[np.isfinite(first_indices)].astype(int)


def find_mixed_labels(labels: Array, values: Array) -> Array:
    """Return a mask (L,) of the `labels` (N,) that occur with more than one of `values` (N,)."""
    maxima = segment_max(labels, values, initial=-np.inf)
    minima = -segment_max(labels, -values, initial=-np.inf)
    return maxima > minima


def compute_diameters(points: Array, labels: Array) -> Array:
    """Return twice the largest distance (L,) of each label's `points` (N, 3) from their mean."""
    centroids = segment_mean(labels, points)
    return 2 * segment_max(labels, compute_norms(points - centroids[labels]))


def expand_counts(counts: Array) -> tuple[Array, Array]:
    """Return each element's segment index and its offset in the segment, for segments of sizes `counts`.

    For `counts` [2, 1], the segment indices are [0, 0, 1] and the offsets are [0, 1, 0].
    """
    segment_indices = np.repeat(np.arange(len(counts)), counts)
    starts = counts.cumsum() - counts
    return segment_indices, np.arange(len(segment_indices)) - starts[segment_indices]

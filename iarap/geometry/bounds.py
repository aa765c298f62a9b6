"""Axis-aligned bounding boxes, and the normalization that fits a shape into the networks' domain.

`bounds` is always an array (2, D) of the minimum and the maximum corner.
"""

from typing import NamedTuple, Self

import numpy as np

from iarap.geometry.arrays import Array

MAX_NORMALIZED_COORDINATE = 0.8  # the largest absolute coordinate of a normalized shape, as in the paper


def compute_bounds(points: Array) -> Array:
    """Return the bounds (2, D) of `points` (N, D)."""
    return np.array([[column.min() for column in points.T], [column.max() for column in points.T]])


def compute_bounds_diagonal(bounds: Array) -> float:
    """Return the length of the diagonal of `bounds` (2, D)."""
    return float(np.linalg.norm(bounds[1] - bounds[0]))


def compute_bbox_diagonal(points: Array) -> float:
    """Return the length of the diagonal of the bounding box of `points` (N, D)."""
    return compute_bounds_diagonal(compute_bounds(points))


def pad_bounds(bounds: Array, margin: float | Array) -> Array:
    """Expand `bounds` (2, D), or a point (D,), by `margin`, which is a scalar or a broadcastable array."""
    return bounds + margin * np.array([[-1], [1]])


def has_overlap(first: Array, second: Array) -> bool:
    """Return whether the bounds `first` and `second` (2, D) intersect or touch."""
    return bool((first[0] <= second[1]).all() and (second[0] <= first[1]).all())


def is_within_bounds(points: Array, bounds: Array) -> Array:
    """Return a mask (N,) of the `points` (N, D) that lie inside `bounds` (2, D) or on their boundary."""
    return ((points >= bounds[0]) & (points <= bounds[1])).all(1)


class Normalization(NamedTuple):
    """The map `(input coordinates - centre) / scale`, which puts a shape inside [-1, 1]^3 with a margin.

    The field names are stored in model files.
    """

    centre: tuple[float, ...] = (0.0, 0.0, 0.0)
    scale: float = 1.0

    @classmethod
    def from_samples(cls, samples: Array, bounds: Array | None = None) -> Self:
        """Build the paper's normalization from uniform `samples` (N, 3) of a surface.

        It moves their centroid to the origin, and scales `bounds` (2, 3) so that the largest absolute
        coordinate is `MAX_NORMALIZED_COORDINATE`. The default `bounds` are those of the samples.
        """
        centroid = samples.mean(0, dtype=np.float64)
        bounds = compute_bounds(samples) if bounds is None else bounds
        max_coordinate = np.abs(bounds - centroid).max()
        return cls(tuple(centroid.tolist()), float(max_coordinate) / MAX_NORMALIZED_COORDINATE)

    def normalize_points(self, points: Array) -> Array:
        """Convert `points` (N, 3) from input coordinates to normalized coordinates."""
        return (points - np.asarray(self.centre)) / self.scale

    def denormalize_points(self, points: Array) -> Array:
        """Convert `points` (N, 3) from normalized coordinates to input coordinates."""
        return points * self.scale + np.asarray(self.centre)

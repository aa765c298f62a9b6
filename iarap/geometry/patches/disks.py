"""The planar template disk of all patches (section 3.1 and Figure 16 of the paper)."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np

from iarap.geometry.arrays import Array
from iarap.settings import Range

Distribution = Literal["uniform", "normal", "linear", "normal_radius"]


class Disk(NamedTuple):
    """Points (K, 2) in the unit disk, with the origin first, and their Delaunay triangles (T, 3)."""

    points: Array
    triangles: Array


@dataclass(frozen=True)
class DiskSettings:
    """The size and discretization of patches.

    Lengths are in the paper's normalized coordinates, in which the shape extends 0.8 from its centroid.
    """

    radius: Annotated[float, Range(1e-4, 1), "patch radius"] = 0.03
    density: Annotated[int, Range(1, 500), "vertices per patch; 1 gives points"] = 4
    distribution: Annotated[Distribution, "distribution of a patch's vertices (Figure 16)"] = "linear"
    projections: Annotated[int, Range(0, 50), "Newton steps that project vertices onto the level set"] = 2
    retries: Annotated[int, Range(0, 8), "maximum radius halvings of a patch too large for the surface"] = 3


def _sample_uniform_points(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    return rng.random(count), rng.random(count)


def _sample_gaussian_points(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    x, y = rng.normal(size=(2, count))
    return np.hypot(x, y), np.arctan2(y, x) / (2 * np.pi)


def _sample_normal_radius(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    return np.abs(rng.normal(size=count)), rng.random(count)


def _sample_rings(count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Distribute `count` points over equally spaced rings, in proportion to their circumferences."""
    ring_count = max(1, round(np.sqrt(count / 3 + 0.25) - 0.5))
    radii = np.arange(1, ring_count + 1)
    cumulative_counts = np.round(count * radii.cumsum() / radii.sum()).astype(int)
    point_counts = np.diff(cumulative_counts, prepend=0)
    angles = [
        (np.arange(point_count) + radius / 2) / max(point_count, 3)
        for radius, point_count in zip(radii, point_counts, strict=True)
    ]
    return np.repeat(radii, point_counts).astype(float), np.concatenate(angles)


# Each returns polar coordinates: radii (count,) of any scale, and angles (count,) in revolutions.
DISTRIBUTION_SAMPLERS = {
    "uniform": _sample_uniform_points,
    "normal": _sample_gaussian_points,
    "linear": _sample_rings,
    "normal_radius": _sample_normal_radius,
}


def sample_disk(density: int, distribution: str, rng: np.random.Generator) -> Disk:
    """Triangulate the origin and `density` - 1 points from `distribution`, scaled to a radius of 1."""
    from scipy.spatial import Delaunay

    radii, angles = DISTRIBUTION_SAMPLERS[distribution](density - 1, rng)
    complex_points = radii / radii.max() * np.exp(2j * np.pi * angles)
    points = np.vstack([[0, 0], np.stack([complex_points.real, complex_points.imag], 1)])
    return Disk(points, Delaunay(points).simplices.astype(np.int64))

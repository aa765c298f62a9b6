"""Separation of a point cloud's foreground from outliers, floaters and a distant background."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, segment_mean, subsample_rows
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal, is_within_bounds, pad_bounds
from iarap.geometry.graphs import label_components
from iarap.geometry.point_cloud.normals import fit_planes
from iarap.geometry.spatial import build_kd_tree, run_spatially_sorted_query

NEIGHBOR_COUNT = 10
MIN_MUTUAL_NEIGHBORS = 4  # a surface point is a neighbor of at least this many of its neighbors
MIN_POINTS = 10 * NEIGHBOR_COUNT
MAX_SAMPLE_COUNT = 30_000  # the number of points from which the foreground's bounds and area are estimated
MAX_SURFACE_CELLS = 70_000  # the approximate limit on the grid cells that the surface intersects
MAX_TOTAL_CELLS = 8_000_000  # the approximate limit on all grid cells

# A component other than the main one is foreground if it is large enough, near enough, and either dense or
# planar. Spacings and distances are relative to the main component's spacing and diagonal.
MIN_COMPONENT_POINTS = 3 * NEIGHBOR_COUNT
MAX_COMPONENT_DISTANCE = 1.0
MAX_DENSE_SPACING_RATIO = 2.0
MAX_PLANAR_VARIATION = 0.04  # see `_compute_surface_variation`
MAX_SPACING_RATIO = 20.0  # the limit for a planar component

MAX_SURFEL_RADIUS_RATIO = 1.25  # relative to the median; a larger surfel may consist of outliers
MIN_VOLUMETRIC_VARIATION = 0.1  # sparse points with a higher surface variation fill a volume: outliers


class Surfels(NamedTuple):
    """Oriented disks that together cover a surface."""

    points: Array  # (N, 3)
    normals: Array  # (N, 3), of either sign
    radii: Array  # (N,)
    thicknesses: Array  # (N,) the standard deviation of the neighbors along the normal


class _Components(NamedTuple):
    """The C connected components of the mutual nearest-neighbor graph of N points."""

    labels: Array  # (N,)
    sizes: Array  # (C,) point counts
    spacings: Array  # (C,) the geometric mean of the neighborhood radii
    main_label: int  # the component with the highest weight relative to its spacing

    @classmethod
    def from_edges(cls, edges: Array, weights: Array, radii: Array) -> _Components:
        """Label the components of `edges` (E, 2), given point `weights` and neighborhood `radii` (N,)."""
        labels = label_components(edges, len(weights))
        sizes = np.bincount(labels)
        spacings = np.exp(segment_mean(labels, np.log(radii)))
        is_eligible = sizes >= min(MIN_COMPONENT_POINTS, sizes.max())
        scores = np.bincount(labels, weights) / spacings * is_eligible
        return cls(labels, sizes, spacings, int(scores.argmax()))

    @property
    def is_main(self) -> Array:
        """The mask (N,) of the points of the main component."""
        return self.labels == self.main_label


def _compute_surface_variation(neighborhoods: Array, weights: Array) -> Array:
    """Return the fraction (N,) of the variance of `neighborhoods` (N, K, 3) that is normal to their planes.

    It ranges from 0 for planar points to 1/3 for isotropic points. `weights` is (N, K).
    """
    variances = fit_planes(neighborhoods, weights)[1]
    return variances[:, 0] / variances.sum(1)


def _mask_volumetric_noise(
    points: Array, weights: Array, neighbors: Array, radii: Array, is_main: Array
) -> Array:
    """Return a mask (N,) of the `points` whose `neighbors` are sparse and fill a volume.

    The criterion is a mean surface variation above `MIN_VOLUMETRIC_VARIATION`. It detects outliers that are
    numerous enough to connect to each other and to the main component `is_main` (N,).
    """
    spacings = radii / np.sqrt(weights[neighbors].mean(1))
    median_spacing = np.quantile(spacings[is_main], 0.5, weights=weights[is_main], method="inverted_cdf")
    is_sparse = spacings > MAX_DENSE_SPACING_RATIO * median_spacing
    sparse_neighbors = neighbors[is_sparse]
    variations = np.zeros(len(points))
    variations[is_sparse] = _compute_surface_variation(points[sparse_neighbors], weights[sparse_neighbors])
    return variations[neighbors].mean(1) > MIN_VOLUMETRIC_VARIATION


def _mask_foreground_components(
    points: Array, weights: Array, neighbors: Array, components: _Components
) -> Array:
    """Return a mask (C,) of the `components` that belong to the foreground.

    These are the main component, and those with at least `MIN_COMPONENT_POINTS` points that are within
    `MAX_COMPONENT_DISTANCE` of it and are either dense or planar.
    """
    labels, sizes, spacings, main_label = components
    spacing_ratios = spacings / spacings[main_label]
    is_foreground = (sizes >= MIN_COMPONENT_POINTS) & (spacing_ratios < MAX_SPACING_RATIO)

    main_bounds = compute_bounds(points[components.is_main])
    bounds = pad_bounds(main_bounds, MAX_COMPONENT_DISTANCE * compute_bounds_diagonal(main_bounds))
    is_foreground &= np.bincount(labels, ~is_within_bounds(points, bounds)) == 0

    is_sparse = (is_foreground & (spacing_ratios > MAX_DENSE_SPACING_RATIO))[labels]
    variations = _compute_surface_variation(points[neighbors[is_sparse]], weights[neighbors[is_sparse]])
    is_foreground &= segment_mean(labels[is_sparse], variations, count=len(sizes)) < MAX_PLANAR_VARIATION
    is_foreground[main_label] = True
    return is_foreground


def _classify_points(points: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Classify `points` as foreground or not, in the graph of mutual nearest neighbors.

    An outlier and a surface point are not mutual neighbors, so they belong to different components.

    Args:
        points: (N, 3) distinct positions.
        weights: (N,) the number of input points that each represents.

    Returns:
        The foreground mask (N,), the neighbor indices (N, K + 1) with each point itself first, and the radii
        (N,) of those neighborhoods.
    """
    distances, neighbors = KDTree(points, balanced_tree=False).query(points, NEIGHBOR_COUNT + 1, workers=2)
    radii = distances[:, -1]
    rows, columns = np.nonzero(distances <= radii[neighbors])
    edges = np.c_[rows, neighbors[rows, columns]]
    components = _Components.from_edges(edges, weights, radii)
    is_noise = _mask_volumetric_noise(points, weights, neighbors, radii, components.is_main)
    if is_noise[components.is_main].any():
        edges = edges[~is_noise[edges].any(1)]
        components = _Components.from_edges(edges, weights, radii)

    is_foreground = _mask_foreground_components(points, weights, neighbors, components)[components.labels]
    degrees = np.bincount(edges[:, 0], minlength=len(points))  # including each point's edge to itself
    is_foreground &= degrees > MIN_MUTUAL_NEIGHBORS
    is_foreground &= radii < MAX_SPACING_RATIO * components.spacings[components.main_label]
    return is_foreground, neighbors, radii


def _choose_grid(samples: Array) -> tuple[Array, float]:
    """Return the bounds (2, 3) and the cell size of a grid around the foreground of `samples` (N, 3)."""
    is_foreground, _, radii = _classify_points(samples, np.ones(len(samples)))
    bounds = pad_bounds(compute_bounds(samples[is_foreground]), 3 * radii[is_foreground].max())
    area = np.pi * (radii[is_foreground] ** 2).sum() / NEIGHBOR_COUNT
    volume = float(np.prod(bounds[1] - bounds[0]))
    return bounds, max(np.sqrt(area / MAX_SURFACE_CELLS), (volume / MAX_TOTAL_CELLS) ** (1 / 3))


def _compute_cell_means(points: Array, origin: Array, cell_size: float) -> tuple[Array, Array]:
    """Return the mean (M, 3) and the number (M,) of the `points` (N, 3) in each occupied grid cell."""
    keys = ((points - origin) / cell_size).astype(np.int64) @ [1 << 42, 1 << 21, 1]
    _, labels, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return segment_mean(labels, points), counts


def fit_foreground_surfels(points: Array) -> tuple[Surfels, float] | None:
    """Cover the foreground of `points` (N, 3) with at most one surfel in each cell of a grid.

    Returns:
        The surfels and the voxel size at which to reconstruct them, or None if there are fewer than
        `MIN_POINTS` points.
    """
    sample_count = min(len(points), MAX_SAMPLE_COUNT)
    sample_indices = np.random.default_rng(0).choice(len(points), sample_count, replace=False)
    samples = np.unique(points[sample_indices], axis=0)
    if len(samples) < MIN_POINTS:
        return None
    bounds, cell_size = _choose_grid(samples)
    means, counts = _compute_cell_means(points[is_within_bounds(points, bounds)], bounds[0], cell_size)
    if len(means) < MIN_POINTS:
        return None

    is_foreground, neighbors, neighborhood_radii = _classify_points(means, counts)
    neighbors = neighbors[is_foreground, 1:]
    weights = (counts * is_foreground + 1e-9)[neighbors]
    centroids, variances, normals = fit_planes(means[neighbors], weights)
    # Random points leave holes as large as their neighborhood radius. The means of cells with several points
    # are spaced more evenly, so smaller surfels cover them.
    radii = neighborhood_radii[neighbors].mean(1) * np.interp(weights.mean(1), [1, 3], [1.1, 0.7])
    heights = compute_dot_products(means[is_foreground] - centroids, normals)
    thicknesses = np.sqrt(variances[:, 0])
    centers = means[is_foreground] - heights[:, None] * normals / 2
    is_inlier = np.abs(heights) < 3 * thicknesses + 0.1 * radii
    surfels = Surfels(centers[is_inlier], normals[is_inlier], radii[is_inlier], thicknesses[is_inlier])
    return surfels, max(cell_size, float(np.quantile(radii, 0.1)) / 3)


def _mask_uncovered_points(points: Array, surfels: Surfels) -> tuple[Array, Array]:
    """Return a mask (N,) of the `points` (N, 3) not covered by `surfels`, and nearest-surfel indices (N,)."""
    distances, nearest = run_spatially_sorted_query(build_kd_tree(surfels.points).query, points)
    radii = surfels.radii[nearest]
    heights = compute_dot_products(points - surfels.points[nearest], surfels.normals[nearest])
    is_off_plane = np.abs(heights) > 3 * surfels.thicknesses[nearest] + 0.5 * radii
    return (distances > 2 * radii) | is_off_plane, nearest


def find_outliers(points: Array) -> Array:
    """Return a mask (N,) of the `points` (N, 3) that lie outside the foreground and are sparser than it.

    A sparser point has a neighborhood radius above `MAX_DENSE_SPACING_RATIO` times the foreground's median.
    """
    foreground = fit_foreground_surfels(points)
    if foreground is None:
        return np.zeros(len(points), bool)
    surfels = foreground[0]
    is_outlier, nearest_surfels = _mask_uncovered_points(points, surfels)
    is_large_surfel = surfels.radii > MAX_SURFEL_RADIUS_RATIO * np.median(surfels.radii)
    candidates = np.flatnonzero(is_outlier | is_large_surfel[nearest_surfels])

    tree = build_kd_tree(points)
    inlier_samples = subsample_rows(points[~is_outlier], MAX_SAMPLE_COUNT).copy()  # a view pins its base
    median_radius = np.median(tree.query(inlier_samples, [NEIGHBOR_COUNT + 1])[0])
    distances, neighbors = tree.query(points[candidates], NEIGHBOR_COUNT + 1)
    radii = distances[:, -1]
    is_sparsely_covered = ~is_outlier[candidates] & (radii > 2 * MAX_DENSE_SPACING_RATIO * median_radius)
    is_outlier[candidates] &= radii > MAX_DENSE_SPACING_RATIO * median_radius

    # A cluster of outliers near the surface is covered by surfels too. Unlike a sparsely sampled part of the
    # surface, it is not planar.
    sparse_indices = candidates[is_sparsely_covered]
    sparse_neighbors = neighbors[is_sparsely_covered]
    variations = _compute_surface_variation(points[sparse_neighbors], np.ones(sparse_neighbors.shape))
    surfel_indices = nearest_surfels[sparse_indices]
    surfel_variations = segment_mean(surfel_indices, variations, count=len(surfels.radii))
    is_outlier[sparse_indices] = surfel_variations[surfel_indices] > MAX_PLANAR_VARIATION
    return is_outlier

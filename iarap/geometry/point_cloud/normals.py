"""Estimation and consistent orientation of the normals of a point cloud."""

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, iterate_chunks, normalize_rows
from iarap.geometry.graphs import build_adjacency_matrix, deduplicate_edges, label_components
from iarap.geometry.spatial import build_kd_tree, run_spatially_sorted_query
from iarap.runtime.parallel import map_items_on_threads

NEIGHBOR_COUNT = 16
MAX_GRAPH_POINTS = 200_000  # normals are oriented on a random subset of this size, which orients the rest


def fit_planes(neighborhoods: Array, weights: Array | None = None) -> tuple[Array, Array, Array]:
    """Fit a plane to each group of points by principal component analysis.

    Args:
        neighborhoods: (N, K, 3) groups of points.
        weights: (N, K) weights of the points. By default they are equal.

    Returns:
        The centroids (N, 3), the ascending variances (N, 3) along the principal axes, and the unit normals
        (N, 3), of either sign.
    """
    weights = np.ones(neighborhoods.shape[:2]) if weights is None else weights
    normalized_weights = (weights / weights.sum(1, keepdims=True))[:, None]
    centroids = normalized_weights @ neighborhoods
    offsets = neighborhoods - centroids
    variances, axes = np.linalg.eigh(offsets.mT * normalized_weights @ offsets)
    return centroids[:, 0], variances.clip(0), axes[..., 0]


def estimate_missing_normals(points: Array, normals: Array) -> Array:
    """Return the unit `normals` (N, 3) of `points` (N, 3), with each zero row replaced by an estimate.

    The estimate is the normal of the plane through the point's neighbors. Its sign agrees with the nonzero
    `normals` of those neighbors.
    """
    tree = build_kd_tree(points)
    completed = normals.copy()

    def estimate_chunk_normals(indices: Array) -> None:
        neighbors = tree.query(points[indices], NEIGHBOR_COUNT)[1]
        estimates = fit_planes(points[neighbors])[2]
        is_flipped = compute_dot_products(estimates, normals[neighbors].sum(1)) < 0
        completed[indices] = np.where(is_flipped[:, None], -estimates, estimates)

    missing_indices = tree.indices[~normals.any(1)[tree.indices]]  # in spatial order
    map_items_on_threads(estimate_chunk_normals, iterate_chunks(missing_indices))
    return completed


def compute_normal_consistency(offsets: Array, first: Array, second: Array) -> Array:
    """Measure how well the unit normals `first` and `second` (E, 3) fit one circular arc.

    Unlike their dot product, the result has the correct sign across a sharp edge and through a thin wall.

    Args:
        offsets: (E, 3) the vector between the two points of each pair.

    Returns:
        (E,) values from -1 to 1, which are negative if one of the normals should be flipped.
    """
    directions = normalize_rows(offsets)
    # This is the dot product after one normal is reflected in the plane that bisects the offset.
    reflection_terms = 2 * compute_dot_products(first, directions) * compute_dot_products(second, directions)
    return compute_dot_products(first, second) - reflection_terms


def _propagate_signs(points: Array, normals: Array) -> tuple[Array, Array]:
    """Orient `normals` (N, 3) along a spanning forest of the most consistent neighbors in `points` (N, 3).

    Returns:
        The sign (N,) to multiply each normal by, and the label (N,) of its connected component.
    """
    point_count = len(points)
    neighbors = KDTree(points).query(points, NEIGHBOR_COUNT)[1][:, 1:]
    edges = deduplicate_edges(np.c_[np.arange(point_count).repeat(neighbors.shape[1]), neighbors.ravel()])[0]

    def compute_consistency(pairs: Array) -> Array:
        return compute_normal_consistency(points[pairs[:, 1]] - points[pairs[:, 0]], *normals[pairs.T])

    cost_matrix = build_adjacency_matrix(edges, point_count, 2 - np.abs(compute_consistency(edges)))
    tree_edges = np.stack(minimum_spanning_tree(cost_matrix, overwrite=True).nonzero(), 1)

    # Node i is point i with its normal, and node N + i is that point with the normal flipped. Connecting the
    # consistent nodes gives two components for each tree: its two consistent orientations.
    node_count = 2 * point_count
    consistent_edges = tree_edges + point_count * np.outer(compute_consistency(tree_edges) < 0, [0, 1])
    flipped_edges = (consistent_edges + point_count) % node_count
    labels = label_components(np.vstack([consistent_edges, flipped_edges]), node_count)
    unflipped_labels, flipped_labels = labels.reshape(2, -1)
    signs = np.where(unflipped_labels < flipped_labels, 1.0, -1.0)
    return signs, np.minimum(unflipped_labels, flipped_labels)


def _orient_normals_outward(points: Array, normals: Array, areas: Array, origin: Array) -> Array:
    """Return consistent `normals` (N, 3) that give each component a positive volume about `origin` (3,)."""
    signs, components = _propagate_signs(points, normals)
    volumes = np.bincount(components, signs * areas * compute_dot_products(normals, points - origin))
    return normals * np.where(volumes[components] < 0, -signs, signs)[:, None]


def orient_normals(points: Array, normals: Array, areas: Array) -> Array:
    """Flip normals so that neighbors are consistent and each connected component has a positive volume.

    Args:
        points: (N, 3) positions.
        normals: (N, 3) unit normals of either sign.
        areas: (N,) the surface area that each point represents.

    Returns:
        (N, 3) outward unit normals.
    """
    subset = np.random.default_rng(0).permutation(len(points))[:MAX_GRAPH_POINTS]
    subset_normals = _orient_normals_outward(points[subset], normals[subset], areas[subset], points.mean(0))
    nearest = run_spatially_sorted_query(build_kd_tree(points[subset]).query, points)[1]
    is_consistent = (
        compute_normal_consistency(points - points[subset][nearest], normals, subset_normals[nearest]) >= 0
    )
    return np.where(is_consistent[:, None], normals, -normals)

"""The inscribed medial sphere of each surface cluster, and the opposite point across the solid."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import diags_array, eye_array

from iarap.geometry.arrays import Array, compute_dot_products, normalize_rows, segment_mean
from iarap.geometry.graphs import build_adjacency_matrix
from iarap.geometry.mesh.core import compute_area_vectors
from iarap.solvers.graph.clusters import SurfaceClusters

SURFACE_RAY_COUNT = 16
CENTER_RAY_COUNT = 6
MIN_WALL_THICKNESS = 1.5  # in clusters; a sphere passes through the hidden side of anything thinner
MAX_WALL_THICKNESS = 1.5  # in clusters; a thinner wall counts as thin
MIN_THIN_FRACTION = 0.6  # of the area of a component that is a thin solid
CLUSTER_CHUNK_SIZE = 256


class MedialSpheres(NamedTuple):
    """One inscribed sphere for each cluster. Together they approximate the medial axis of the whole body."""

    centers: Array  # (C, 3)
    radii: Array  # (C,)
    normals: Array  # (C, 3) outward, at the clusters


def build_ray_directions(count: int) -> Array:
    """Return (count, 3) evenly spread unit vectors in opposite pairs, from a Fibonacci lattice."""
    indices = np.arange(count // 2) + 0.5
    heights = 1 - 2 * indices / count
    angles = indices * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    hemisphere = np.c_[radii * np.cos(angles), radii * np.sin(angles), heights]
    return np.vstack([hemisphere, -hemisphere])


def _find_escaping_rays(clusters: SurfaceClusters, origins: Array, directions: Array) -> Array:
    """Return a mask (N, D) of the rays from `origins` (N, 3) along `directions` (D, 3) that hit no face."""
    ray_directions = np.tile(directions, (len(origins), 1))
    ray_origins = origins.repeat(len(directions), 0) + 0.05 * clusters.sizes.max() * ray_directions
    hit_faces = clusters.tree.cast_rays(ray_origins, ray_directions)[0]
    return (hit_faces < 0).reshape(len(origins), len(directions))


def _orient_normals(clusters: SurfaceClusters) -> tuple[Array, Array]:
    """Orient `clusters.normals` to the side where more rays hit no face, regardless of the face winding.

    Returns:
        Smoothed outward unit normals (C, 3), and a mask (C,) of the clusters that are visible from outside.
    """
    directions = build_ray_directions(SURFACE_RAY_COUNT)
    escapes = _find_escaping_rays(clusters, clusters.centers, directions)
    cosines = clusters.normals @ directions.T
    front_counts = (escapes & (cosines > 0.1)).sum(1)
    back_counts = (escapes & (cosines < -0.1)).sum(1)

    adjacency = build_adjacency_matrix(clusters.edges, clusters.cluster_count)
    neighborhoods = adjacency + eye_array(clusters.cluster_count)
    averaging = diags_array(1 / neighborhoods.sum(1)) @ neighborhoods
    votes = front_counts - back_counts
    component_votes = segment_mean(clusters.component_labels, votes)[clusters.component_labels]
    is_inverted = averaging @ (averaging @ votes) + 0.3 * component_votes < 0
    normals = np.where(is_inverted[:, None], -clusters.normals, clusters.normals)
    is_visible = averaging @ np.maximum(front_counts, back_counts) > 0.04 * SURFACE_RAY_COUNT
    return normalize_rows(normals + averaging @ normals), is_visible


def compute_medial_spheres(clusters: SurfaceClusters) -> MedialSpheres:
    """Return the largest inscribed sphere tangent to each of `clusters`.

    The sphere tangent at p with outward normal n passes through q at the radius |p - q|² / (2 n · (p - q)).
    Clusters of other components bound it only if visible, so a sleeve gets the spheres of the arm inside it.
    The opposite side of the same component bounds it even if occluded, so an arm's spheres do not extend into
    a trunk in contact. A sheet has no interior, and gets small spheres centered on its surface.
    """
    size = clusters.sizes.max()
    normals, is_visible = _orient_normals(clusters)
    labels = clusters.component_labels
    points = clusters.centers.astype(np.float32)
    squared_norms = compute_dot_products(points, points)
    # Adding half a cluster to every distance keeps bumps of that size from shrinking the spheres.
    padded_norms = squared_norms + np.float32((size / 2) ** 2)
    normals = normals.astype(np.float32)
    heights = compute_dot_products(normals, points)
    curvatures = np.empty(clusters.cluster_count)
    for start in range(0, clusters.cluster_count, CLUSTER_CHUNK_SIZE):
        rows = slice(start, start + CLUSTER_CHUNK_SIZE)
        squared_distances = padded_norms[rows, None] + squared_norms - 2 * points[rows] @ points.T
        depths = heights[rows, None] - normals[rows] @ points.T
        is_far_side = (depths > MIN_WALL_THICKNESS * size) & (points[rows] @ normals.T < heights)
        is_bound = is_visible | ((labels[rows, None] == labels) & (is_far_side | ~is_visible[rows, None]))
        curvatures[rows] = 2 * (is_bound * depths / np.maximum(squared_distances, 1e-8)).max(1)
    radii = 1 / np.maximum(curvatures, 2)
    centers = clusters.centers - radii[:, None] * normals

    escapes = _find_escaping_rays(clusters, centers, build_ray_directions(CENTER_RAY_COUNT))
    is_outside = (escapes.sum(1) > CENTER_RAY_COUNT // 3) | (curvatures < 2)
    centers[is_outside] = clusters.centers[is_outside]
    radii[is_outside] = 0.4 * size
    return MedialSpheres(centers, radii, normals)


def find_opposite_points(clusters: SurfaceClusters, indices: Array) -> tuple[Array, Array]:
    """Cast a ray inward from each cluster at `indices` (D,).

    Returns:
        The signed distance (D,) along the normal to where it leaves the same component, or 0 if it does
        not, and the cluster (D,) there.
    """
    if not len(indices):
        return np.zeros(0), indices
    labels = clusters.component_labels
    volumes = np.bincount(labels, clusters.areas * compute_dot_products(clusters.centers, clusters.normals))
    signs = np.where(volumes < 0, 1.0, -1.0)[labels[indices]]
    normals = clusters.normals[indices]
    directions = signs[:, None] * normals
    origins = clusters.centers[indices] + 1e-5 * directions
    vertices, faces = clusters.fine.mesh
    hit_faces, distances = clusters.tree.cast_rays(origins, directions)
    corners = faces[hit_faces]
    opposite = clusters.labels[corners[:, 0]]
    is_facing = compute_dot_products(normalize_rows(compute_area_vectors(vertices[corners])), normals) < -0.2
    is_valid = (hit_faces >= 0) & is_facing & (labels[opposite] == labels[indices])
    return signs * np.where(is_valid, distances, 0), np.where(is_valid, opposite, indices)


def find_thin_walls(clusters: SurfaceClusters) -> Array:
    """Return pairs (E, 2) of opposite `clusters` closer than `MAX_WALL_THICKNESS`, on thin components.

    A component is thin if such clusters exceed `MIN_THIN_FRACTION` of its area. On other components, a short
    ray more often indicates two interpenetrating parts.
    """
    indices = np.flatnonzero(clusters.normals.any(1))
    depths, opposite = find_opposite_points(clusters, indices)
    is_thin = (depths != 0) & (np.abs(depths) < MAX_WALL_THICKNESS * clusters.sizes.max())
    labels = clusters.component_labels[indices]
    fractions = segment_mean(labels, is_thin, clusters.areas[indices], clusters.component_labels.max() + 1)
    return np.c_[indices, opposite][is_thin & (fractions[labels] > MIN_THIN_FRACTION)]

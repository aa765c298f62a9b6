"""The paper's patches on the surface, reduced to vectors that are linear in the graph's coefficients."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, vstack

from iarap.geometry.arrays import (
    Array,
    compute_dot_products,
    compute_norms,
    normalize_rows,
    segment_sum,
    subsample_rows,
)
from iarap.geometry.mesh.core import compute_area_vectors
from iarap.geometry.patches.disks import Disk, DiskSettings, sample_disk
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.deformation_graph import DeformationGraph
from iarap.solvers.graph.medial_spheres import find_opposite_points

POINT_CHUNK_SIZE = 100_000
MAX_PATCH_RADIUS = 8  # in clusters
MAX_PROJECTION = 0.5  # in radii; a vertex that moves farther has reached another part of the shape
MIN_AREA_RATIO = 0.5  # of the projected patch to the flat disk
DEPTH_STRIDE = 3  # the terms off the surface vary slowly, so only one patch in this many has them
MIN_CHORD_LENGTH = 0.05  # in clusters
ERROR_PATCH_COUNT = 256


class PatchVectors(NamedTuple):
    """Vectors on P patches, which the map transforms to `rest + matrix @ coefficients`.

    They are the first tangents (P), the second tangents (P), and for the first D patches the normals (D) and
    the chords (D) to the opposite side of the solid, scaled so that their normal component is 1.
    """

    clusters: Array  # (P,)
    rest: Array  # (2 P + 2 D, 3)
    matrix: csr_array  # (2 P + 2 D, 4 J)
    chord_weights: Array  # (D,) from 0 to 1
    mean_error: float  # Eq. 13: the mean distance of the patches from the surface
    max_error: float  # Eq. 9


def _compute_gradient_operator(disk: Disk) -> Array:
    """Return the matrix (2, K) that maps values at `disk.points` to their area-averaged gradient."""
    corners = disk.points[disk.triangles]
    opposite_edges = np.roll(corners, -2, 1) - np.roll(corners, -1, 1)
    sums = segment_sum(disk.triangles.ravel(), opposite_edges.reshape(-1, 2), len(disk.points)).T
    return np.linalg.pinv(sums @ disk.points) @ sums


def _project_disks(
    clusters: SurfaceClusters, indices: Array, disk: Disk, radii: Array, settings: DiskSettings, angles: Array
) -> Array:
    """Place a disk on the tangent plane of each cluster at `indices` (Eq. 1), and project it (Eq. 2).

    A projection that violates `MAX_PROJECTION` or `MIN_AREA_RATIO` is retried at half the radius. After
    `settings.retries` retries, the disk is left unprojected.

    Returns:
        (P, K, 3) patch vertices.
    """
    centers = clusters.centers[indices]
    normals = clusters.normals[indices]
    first = normalize_rows(np.cross(normals, np.eye(3)[np.abs(normals).argmin(1)]))
    first = np.cos(angles)[:, None] * first + np.sin(angles)[:, None] * np.cross(normals, first)
    offsets = disk.points @ np.stack([first, np.cross(normals, first)], 1)
    operator = _compute_gradient_operator(disk)
    vertices = centers[:, None] + radii[:, None, None] * offsets
    pending = np.arange(len(indices) if settings.projections else 0)
    for attempt in range(settings.retries + 1):
        if not len(pending):
            break
        sizes = radii[pending] / 2**attempt
        flat = centers[pending, None] + sizes[:, None, None] * offsets[pending]
        projected = flat.copy()
        nearest = clusters.tree.find_closest_points(flat[:, 1:].reshape(-1, 3))[2]
        projected[:, 1:] = nearest.reshape(len(pending), -1, 3)
        areas = compute_norms(np.cross(*(operator @ projected).swapaxes(0, 1))) / sizes**2
        max_displacements = compute_norms(projected - flat).max(1)
        is_valid = (max_displacements < MAX_PROJECTION * sizes) & (areas > MIN_AREA_RATIO)
        vertices[pending] = np.where(is_valid[:, None, None], projected, flat)
        pending = pending[~is_valid]
    return vertices


def _measure_patch_errors(
    clusters: SurfaceClusters, vertices: Array, disk: Disk, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the mean and maximum distance from the surface of the patches with `vertices` (P, K, 3).

    The distance is sampled at one random point of each of `disk.triangles`.
    """
    if not len(vertices):
        return 0.0, 0.0
    corners = subsample_rows(vertices, ERROR_PATCH_COUNT)[:, disk.triangles].reshape(-1, 3, 3)
    points = np.einsum("nc,nci->ni", rng.dirichlet(np.ones(3), len(corners)), corners)
    errors = clusters.tree.find_closest_points(points)[0]
    areas = compute_norms(compute_area_vectors(corners))
    return float(np.average(errors, weights=areas)), float(errors.max())


def _build_tangent_matrices(
    clusters: SurfaceClusters, graph: DeformationGraph, indices: Array, vertices: Array, operators: Array
) -> list[csr_array]:
    """Return two matrices (P, 4 J), from coefficients to the changes of `operators @ vertices`."""
    density = vertices.shape[1]
    chunk_size = POINT_CHUNK_SIZE // density
    empty = csr_array((0, 4 * graph.node_count))
    blocks = [empty], [empty]
    for start in range(0, len(indices), chunk_size):
        rows = slice(start, start + chunk_size)
        points = vertices[rows].reshape(-1, 3)
        starts = indices[rows].repeat(density)
        relative_distances = compute_norms(points - clusters.centers[starts]) / clusters.sizes[starts]
        step_count = int(relative_distances.max() + 0.5)
        point_clusters = clusters.find_nearest_clusters(points, starts, step_count)
        displacements = graph.build_displacement_matrix(points, point_clusters)
        entries = np.arange(len(points)) // density, np.arange(len(points))
        for axis, block in enumerate(blocks):
            block.append(csr_array((operators[rows, axis].ravel(), entries)) @ displacements)
    return [vstack(block, "csr") for block in blocks]


def build_patch_vectors(
    clusters: SurfaceClusters, graph: DeformationGraph, settings: DiskSettings, unit_length: float, seed: int
) -> PatchVectors:
    """Build one patch on each of `clusters` that has a nonzero normal.

    Args:
        clusters: The surface. Refined clusters get proportionally smaller patches.
        graph: The deformation graph on it.
        settings: The patches' radius, density and projection.
        unit_length: The canonical length of one unit of `settings.radius`.
        seed: Seeds the disk and its rotations.
    """
    rng = np.random.default_rng(seed)
    indices = np.flatnonzero(clusters.normals.any(1))
    has_depth = (np.arange(len(indices)) % DEPTH_STRIDE == 0) | np.isin(indices, graph.node_clusters)
    deep = indices[has_depth]
    indices = np.append(deep, indices[~has_depth])

    disk = sample_disk(settings.density, settings.distribution, rng)
    relative_radius = min(settings.radius * unit_length / clusters.sizes.max(), MAX_PATCH_RADIUS)
    angles = 2 * np.pi * rng.random(len(indices))
    vertices = _project_disks(
        clusters, indices, disk, relative_radius * clusters.sizes[indices], settings, angles
    )

    # Whitening makes the tangents orthonormal, so that a stretch by 1 + s costs s² at any radius.
    operator = _compute_gradient_operator(disk)
    tangents = operator @ vertices
    grams = tangents @ tangents.mT
    grams += 1e-12 * np.trace(grams, axis1=1, axis2=2)[:, None, None] * np.eye(2)
    operators = np.linalg.solve(
        np.linalg.cholesky(grams), np.broadcast_to(operator, (len(grams), *operator.shape))
    )
    first, second = (operators @ vertices).swapaxes(0, 1)
    matrices = _build_tangent_matrices(clusters, graph, indices, vertices, operators)

    points = clusters.centers[deep]
    normals = np.cross(first[: len(deep)], second[: len(deep)])
    matrices.append(graph.build_direction_matrix(points, deep, normals))
    depths, opposite = find_opposite_points(clusters, deep)
    chords = graph.build_displacement_matrix(points + depths[:, None] * clusters.normals[deep], opposite)
    chords -= graph.build_displacement_matrix(points, deep)
    cosines = compute_dot_products(normals, clusters.normals[deep])
    relative_depths = np.abs(depths) / clusters.sizes[deep]
    has_chord = (relative_depths > MIN_CHORD_LENGTH) & (np.abs(cosines) > 0.5)
    scales = np.divide(1, depths * cosines, out=np.zeros(len(deep)), where=has_chord)
    matrices.append(diags_array(scales) @ chords)
    chord_weights = has_chord * np.minimum(1, relative_depths) ** 2  # a short chord would be infinitely stiff

    rest = np.vstack([first, second, normals, (scales * depths)[:, None] * clusters.normals[deep]])
    errors = _measure_patch_errors(
        clusters, vertices[clusters.sizes[indices] == clusters.sizes.max()], disk, rng
    )
    return PatchVectors(indices, rest, vstack(matrices, "csr").astype(np.float32), chord_weights, *errors)

"""Mass properties and other operations on the boundary of a solid in D = 2 or 3 dimensions.

In 3D, the boundary is a `Mesh` of triangles (F, 3). In 2D it is an outline: a `Mesh` of segments (F, 2).
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import igl
import numpy as np

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, normalize_rows
from iarap.geometry.isosurface import run_marching_cubes
from iarap.geometry.mesh.core import Mesh, compute_face_areas, sample_surface


class MassProperties(NamedTuple):
    """The moments of a solid of uniform density."""

    volume: float
    centroid: Array  # (D,)
    covariance: Array  # (D, D)


def _decompose_into_simplices(mesh: Mesh) -> tuple[Array, Array]:
    """Form a simplex from each face of `mesh` and its first vertex.

    Returns:
        The faces' corners (F, D, D) relative to that vertex, and the simplices' signed volumes (F,).
    """
    corners = (mesh.vertices - mesh.vertices[0]).take(mesh.faces, 0)
    if corners.shape[1] == 2:
        return corners, np.linalg.det(corners) / 2
    return corners, compute_dot_products(np.cross(corners[:, 0], corners[:, 1]), corners[:, 2]) / 6


def compute_signed_volume(mesh: Mesh) -> float:
    """Return the volume, or the area in 2D, that `mesh` encloses. It is positive for outward normals."""
    if not len(mesh.faces):
        return 0.0
    return float(_decompose_into_simplices(mesh)[1].sum())


def compute_mass_properties(mesh: Mesh) -> MassProperties:
    """Return the exact volume, centroid and covariance of the solid in `mesh`, from signed simplices."""
    corners, volumes = _decompose_into_simplices(mesh)
    weights = volumes / volumes.sum()
    corner_sums = corners.sum(1)
    corner_count = corners.shape[1] + 1  # of a simplex
    mean = weights @ corner_sums / corner_count
    # With n corners c and their sum s, a simplex has the second moment (sum c c^T + s s^T) / (n (n + 1)).
    vectors = np.concatenate([corners, corner_sums[:, None]], 1)
    outer_product_sum = np.tensordot(vectors * weights[:, None, None], vectors, ((0, 1), (0, 1)))
    second_moment = outer_product_sum / (corner_count * (corner_count + 1))
    return MassProperties(float(volumes.sum()), mean + mesh.vertices[0], second_moment - np.outer(mean, mean))


def _compute_segment_vectors(outline: Mesh) -> Array:
    return outline.vertices[outline.faces[:, 1]] - outline.vertices[outline.faces[:, 0]]


def compute_face_measures(mesh: Mesh) -> Array:
    """Return the area (F,) of each triangle of `mesh`, or the length of each segment in 2D."""
    if mesh.faces.shape[1] == 3:
        return compute_face_areas(mesh)
    return compute_norms(_compute_segment_vectors(mesh))


def sample_boundary(mesh: Mesh, count: int, rng: np.random.Generator) -> Array:
    """Return uniform points (`count`, D) on the boundary `mesh`, in random order."""
    if mesh.faces.shape[1] == 3:
        return sample_surface(mesh, count, rng)[0]
    lengths = compute_face_measures(mesh)
    segment_indices = rng.choice(len(lengths), count, p=lengths / lengths.sum())
    starts = mesh.vertices[mesh.faces[segment_indices, 0]]
    return starts + rng.random((count, 1)) * _compute_segment_vectors(mesh)[segment_indices]


def join_loops(loops: Sequence[Array]) -> Mesh:
    """Join closed polygons `loops`, each (N, 2) with the interior on its left, into one outline."""
    starts = np.cumsum([0, *map(len, loops)])
    tails = np.arange(starts[-1])
    heads = [start + np.roll(np.arange(len(loop)), -1) for start, loop in zip(starts, loops, strict=False)]
    return Mesh(np.concatenate(loops), np.stack([tails, np.concatenate(heads)], 1))


def split_loops(outline: Mesh) -> list[Array]:
    """Split an `outline` from `join_loops` into its polygons, each (N, 2)."""
    closing_indices = np.flatnonzero(outline.faces[:, 1] <= outline.faces[:, 0])
    return np.split(outline.vertices, closing_indices + 1)[:-1]


def compute_outline_distances(outline: Mesh, points: Array) -> Array:
    """Return the signed distances (N,) of `points` (N, 2) from `outline`, negative inside.

    The sign comes from the vertex normals of the nearest segment, interpolated at the closest point.
    """
    squared_distances, segment_indices, closest_points = igl.point_mesh_squared_distance(points, *outline)
    segment_normals = normalize_rows(_compute_segment_vectors(outline))[:, ::-1] * [1, -1]
    vertex_normals = np.zeros_like(outline.vertices)
    np.add.at(vertex_normals, outline.faces, segment_normals[:, None])
    endpoints = outline.faces[segment_indices]
    weights = compute_norms(outline.vertices[endpoints] - closest_points[:, None])[:, ::-1]
    heights = np.einsum("nc,nci,ni->n", weights, vertex_normals[endpoints], points - closest_points)
    return np.sqrt(squared_distances) * np.sign(heights)


def extract_closed_zero_set(values: Array, origin: Array, spacing: float) -> Mesh:
    """Return the boundary of the negative region of a 2D or 3D grid of `values` at `origin + spacing * i`.

    The outermost layer of `values` is made positive in place, so that the boundary is closed.
    """
    from skimage.measure import find_contours

    for axis, layer_index in product(range(values.ndim), (0, -1)):
        layer = np.moveaxis(values, axis, 0)[layer_index]
        np.maximum(layer, spacing, out=layer)
    if values.ndim == 3:
        return run_marching_cubes(values, origin, spacing)
    loops = [origin + spacing * loop[:-1] for loop in find_contours(values, 0, positive_orientation="low")]
    return join_loops(loops) if loops else Mesh(np.empty((0, 2)), np.empty((0, 2), np.int64))

"""Closest-point and ray queries on a triangle mesh, and the transfer of points with their faces."""

from typing import Any

import igl
import numpy as np
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, iterate_chunks, normalize_rows
from iarap.geometry.bounds import compute_bounds
from iarap.geometry.mesh.core import (
    Mesh,
    compute_area_vectors,
    compute_max_edge_lengths,
    estimate_edge_length,
)
from iarap.geometry.mesh.mass_properties import compute_signed_volume

RAY_COUNT = 12  # per query point
MIN_EXTERIOR_MISS_FRACTION = 0.8  # a point is outside if more of its rays hit no face
MAX_GRID_RESOLUTION = 250  # in cells along the longest axis of the query points' bounds
GRID_PADDING = 3  # in cells around those bounds


class TriangleTree:
    """A bounding volume hierarchy over the faces of a mesh, for closest-point and ray queries."""

    def __init__(self, mesh: Mesh) -> None:
        vertices = np.ascontiguousarray(mesh.vertices, np.float64)
        self.mesh = Mesh(vertices, np.ascontiguousarray(mesh.faces, np.int64))
        self._tree = igl.AABB()
        if len(mesh.faces):
            self._tree.init(*self.mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        return TriangleTree, (self.mesh,)  # libigl's tree cannot be pickled

    def find_closest_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the distances (N,), face indices (N,) and closest points (N, 3) for `points` (N, 3)."""
        squared_distances, face_indices, closest_points = self._tree.squared_distance(*self.mesh, points)
        return np.sqrt(squared_distances), face_indices, closest_points

    def find_closest_vertices(self, points: Array) -> Array:
        """Return for each of `points` (N, 3) the closest vertex (N,) of its closest face."""
        if not len(points):
            return np.zeros(0, int)
        _, face_indices, closest_points = self.find_closest_points(points)
        corners = self.mesh.faces[face_indices]
        corner_distances = compute_norms(self.mesh.vertices[corners] - closest_points[:, None])
        return corners[np.arange(len(points)), corner_distances.argmin(1)]

    def cast_rays(self, origins: Array, directions: Array) -> tuple[Array, Array]:
        """Return the first face (N,) that each ray hits, or -1, and its ray parameter (N,)."""
        return self._tree.intersect_ray_first(*self.mesh, origins, directions)[:2]

    def estimate_visibility(self, origins: Array, normals: Array, rng: np.random.Generator) -> Array:
        """Return the fraction (N,) of random rays from `origins` (N, K, 3) that hit no face.

        The K rays of each row point into the hemisphere around its unit normal in `normals` (N, 3).
        """
        directions = normals[:, None] + 0.99 * normalize_rows(rng.normal(size=origins.shape))
        face_indices = self.cast_rays(origins.reshape(-1, 3), directions.reshape(-1, 3))[0]
        return (face_indices < 0).reshape(origins.shape[:2]).mean(1)

    def estimate_signs(self, points: Array, rng: np.random.Generator) -> Array:
        """Classify `points` (N, 3) as inside or outside the mesh, by casting random rays.

        Returns:
            (N,) signs: -1 inside, 1 outside, and 0 where the rays are inconclusive. They are inconclusive in
            a cavity, where every ray hits a front face, and near a hole, where some hit back faces and others
            miss.
        """
        directions = rng.normal(size=(len(points) * RAY_COUNT, 3))
        face_indices = self.cast_rays(points.repeat(RAY_COUNT, 0), directions)[0]
        alignments = compute_dot_products(
            compute_area_vectors(self.mesh.vertices[self.mesh.faces[face_indices]]), directions
        )
        orientation = np.sign(compute_signed_volume(self.mesh))
        is_back_face_hit = (face_indices >= 0) & (alignments * orientation >= 0)
        has_back_face_hit = is_back_face_hit.reshape(-1, RAY_COUNT).any(1)
        miss_fractions = (face_indices < 0).reshape(-1, RAY_COUNT).mean(1)
        is_inside = (miss_fractions == 0) & has_back_face_hit
        is_outside = miss_fractions > MIN_EXTERIOR_MISS_FRACTION
        is_outside |= (miss_fractions > 0) & ~has_back_face_hit
        return np.select([is_inside, is_outside], [-1, 1])


def _find_candidate_faces(mesh: Mesh, points: Array, cell_size: float) -> Array:
    """Return the indices of the faces of `mesh` that may be within `cell_size` of any of `points` (N, 3)."""
    lower, upper = compute_bounds(points)
    cell_size = max(cell_size, (upper - lower).max() / MAX_GRID_RESOLUTION)
    cell_counts = (((upper - lower) / cell_size).astype(int) + 1 + 2 * GRID_PADDING).astype(np.int16)

    def find_cells(positions: Array) -> Array:
        """Return the cell indices (3, N) of `positions` (N, 3), clamped to the grid."""
        return ((positions - lower) / cell_size + GRID_PADDING).clip(0, cell_counts - 1).astype(np.int16).T

    # Dilate the occupied cells by two: one for the search radius, and one for the extent of a small face.
    is_near_cell = np.zeros(cell_counts, bool)
    occupied_cells = np.unique(find_cells(points), axis=1)
    for offset in np.ndindex(5, 5, 5):
        is_near_cell[tuple(occupied_cells + np.array(offset)[:, None] - 2)] = True
    vertex_cells = np.hstack([find_cells(chunk) for chunk in iterate_chunks(mesh.vertices)])
    vertex_cells = np.ascontiguousarray(vertex_cells)
    is_near_vertex = np.concatenate(
        [is_near_cell[tuple(chunk.T)] for chunk in iterate_chunks(vertex_cells.T)]
    )

    def mask_candidates(faces: Array) -> Array:
        a, b, c = (vertex_cells.take(corner, 1) for corner in faces.T)
        min_cells = np.minimum(np.minimum(a, b), c)
        max_cells = np.maximum(np.maximum(a, b), c)
        overlaps_grid = ((max_cells > 0) & (min_cells < cell_counts[:, None] - 1)).all(0)
        is_large = (max_cells - min_cells > 1).any(0)
        return is_near_vertex.take(faces[:, 0]) | (overlaps_grid & is_large)

    return np.flatnonzero(np.concatenate([mask_candidates(faces) for faces in iterate_chunks(mesh.faces)]))


def find_faces_near_points(mesh: Mesh, points: Array, radius: float) -> Array:
    """Return a superset of the indices of the faces of `mesh` within `radius` of any of `points` (N, 3).

    The search uses a grid, which is many times faster to build than a `TriangleTree`.
    """
    large_edge_length = 2 * estimate_edge_length(mesh)
    candidates = _find_candidate_faces(mesh, points, max(radius, large_edge_length))
    faces = mesh.faces[candidates]
    max_distance = radius + large_edge_length
    distances = KDTree(points).query(mesh.vertices[faces[:, 0]], distance_upper_bound=max_distance)[0]
    edge_lengths = compute_max_edge_lengths(Mesh(mesh.vertices, faces))
    return candidates[(distances <= radius + edge_lengths) | (edge_lengths >= large_edge_length)]


def find_nearest_faces(mesh: Mesh, points: Array, radius: float) -> tuple[Array, Array]:
    """Find the nearest face with a nonzero area to each of `points` (N, 3).

    Returns:
        The face indices (N,), which are -1 where no face is within `radius`, and the distances (N,).
    """
    candidates = find_faces_near_points(mesh, points, radius)
    triangles = mesh.vertices[mesh.faces[candidates]] - points[0]
    has_area = compute_norms(compute_area_vectors(triangles)) > 0
    if not has_area.any():
        return np.full(len(points), -1), np.full(len(points), np.inf)
    soup_vertices = triangles[has_area].reshape(-1, 3)
    soup_faces = np.arange(len(soup_vertices)).reshape(-1, 3)
    squared_distances, nearest, _ = igl.point_mesh_squared_distance(
        points - points[0], soup_vertices, soup_faces
    )
    face_indices = np.where(squared_distances <= radius**2, candidates[has_area][nearest], -1)
    return face_indices, np.sqrt(squared_distances)


def compute_barycentric_coordinates(points: Array, triangles: Array) -> Array:
    """Return the barycentric coordinates (N, 3) of `points` (N, 3), clamped into `triangles` (N, 3, 3)."""
    corner_offsets = triangles - points[:, None]
    cross_products = np.cross(np.roll(corner_offsets, -1, 1), np.roll(corner_offsets, -2, 1))
    coordinates = np.einsum("nci,ni->nc", cross_products, compute_area_vectors(triangles))
    coordinates = coordinates.clip(np.finfo(float).tiny)
    return coordinates / coordinates.sum(1, keepdims=True)


def _build_triangle_frames(triangles: Array) -> Array:
    """Return frames (N, 3, 3) of `triangles` (N, 3, 3) with the rows: first edge, bitangent and normal."""
    tangents = normalize_rows(triangles[:, 1] - triangles[:, 0])
    normals = normalize_rows(compute_area_vectors(triangles))
    return np.stack([tangents, np.cross(normals, tangents), normals], 1)


def transfer_points(points: Array, rest_triangles: Array, posed_triangles: Array) -> Array:
    """Move each of `points` (N, 3) with its triangle, from `rest_triangles` to `posed_triangles` (N, 3, 3).

    A point keeps its barycentric coordinates. Its offset from the triangle rotates, but does not stretch.
    """
    barycentrics = compute_barycentric_coordinates(points, rest_triangles)
    offsets = -np.einsum("nc,nci->ni", barycentrics, rest_triangles - points[:, None])
    local_offsets = np.einsum("nai,ni->na", _build_triangle_frames(rest_triangles), offsets)
    posed_offsets = np.einsum("na,nai->ni", local_offsets, _build_triangle_frames(posed_triangles))
    return np.einsum("nc,nci->ni", barycentrics, posed_triangles) + posed_offsets

"""Decimation of meshes and points, by keeping one vertex in each cell of a grid.

Splitting the cells by connectivity keeps nearby parts separate, but takes about six times as long. It is
therefore a separate function, `decimate_mesh_by_connectivity`.
"""

import numpy as np

from iarap.geometry.arrays import Array, iterate_chunks
from iarap.geometry.bounds import compute_bounds, compute_bounds_diagonal
from iarap.geometry.mesh.core import (
    Mesh,
    compute_face_areas,
    compute_surface_bounds,
    mask_referenced_vertices,
    remove_unreferenced_vertices,
)
from iarap.geometry.mesh.remeshing import TrackedMesh, cluster_vertices, compute_grid_keys
from iarap.geometry.mesh.topology import hash_positions, mask_boundary_vertices, reindex_faces

CUBES_PER_SQUARE = 1.45  # the mean number of unit cubes that a unit square intersects
FACES_PER_SQUARE = 2.8  # the mean number of faces that remain of a unit square, on a grid of unit cubes
AREA_SAMPLE_COUNT = 100_003  # the approximate number of faces from which the total area is estimated
MAX_GRID_RESOLUTION = 100_000  # in cells along the longest axis


def downsample_points(points: Array, max_count: int) -> Array:
    """Return the indices of at most `max_count` of the surface `points` (N, 3), one in each grid cell."""
    indices = np.arange(len(points))
    if len(points) <= max_count:
        return indices
    bounds = compute_bounds(points)
    cell_size = max(compute_bounds_diagonal(bounds), 1e-300) / (8 * np.sqrt(max_count))
    while len(indices) > max_count:
        keys = hash_positions((points[indices] - bounds[0]) // cell_size)
        indices = indices[np.unique(keys, return_index=True)[1]]
        cell_size *= max(1.1, np.sqrt(len(indices) / max_count) / 2)
    return indices


def compute_decimation_indices(mesh: Mesh, target_face_count: int) -> tuple[Array, Array]:
    """Decimate `mesh` to about `target_face_count` faces, if its face count exceeds that.

    Returns:
        The indices (M,) of the vertices to keep, and the faces (F, 3), which index those M vertices.
    """
    if len(mesh.faces) <= target_face_count:
        compacted, vertex_indices = remove_unreferenced_vertices(mesh)
        return vertex_indices, compacted.faces
    stride = max(1, len(mesh.faces) // AREA_SAMPLE_COUNT)
    area = compute_face_areas(Mesh(mesh.vertices, mesh.faces[::stride])).sum() * stride
    lower, upper = compute_surface_bounds(mesh)
    min_cell_size = max((upper - lower).max() / MAX_GRID_RESOLUTION, 1e-300)
    cell_size = max(np.sqrt(FACES_PER_SQUARE * area / target_face_count), min_cell_size)
    grid_shape = ((upper - lower) / cell_size).astype(int) + 1

    def compute_cell_keys(vertices: Array) -> Array:
        cells = ((vertices.clip(lower, upper) - lower) / cell_size).astype(int)
        return np.ravel_multi_index(cells.T, grid_shape, mode="clip")

    keys = np.concatenate([compute_cell_keys(chunk) for chunk in iterate_chunks(mesh.vertices)])
    keys[~mask_referenced_vertices(mesh)] = -1
    _, representatives, labels = np.unique(keys, return_index=True, return_inverse=True)
    # The vertices of this mesh are indices instead of positions.
    index_mesh = remove_unreferenced_vertices(Mesh(representatives, reindex_faces(mesh.faces, labels)))[0]
    return index_mesh.vertices, index_mesh.faces


def decimate_mesh(mesh: Mesh, target_face_count: int) -> Mesh:
    """Decimate `mesh` to about `target_face_count` faces on a vertex subset. A closed mesh stays closed."""
    vertex_indices, faces = compute_decimation_indices(mesh, target_face_count)
    return Mesh(mesh.vertices[vertex_indices], faces)


def decimate_mesh_by_connectivity(mesh: Mesh, target_vertex_count: int) -> tuple[TrackedMesh, float]:
    """Decimate `mesh` to at most about `target_vertex_count` vertices, and also return the grid spacing.

    Seams are welded. Parts that are close but not connected stay separate.
    """
    tracked = TrackedMesh.from_mesh(mesh).select_vertices(np.flatnonzero(mask_referenced_vertices(mesh)))
    spacing = float(np.sqrt(CUBES_PER_SQUARE * compute_face_areas(mesh).sum() / target_vertex_count))
    keys = compute_grid_keys(tracked.mesh.vertices - tracked.mesh.vertices[0], spacing)
    labels = cluster_vertices(tracked.mesh.faces, keys, mask_boundary_vertices(tracked.mesh))
    return tracked.merge_vertices(labels), spacing

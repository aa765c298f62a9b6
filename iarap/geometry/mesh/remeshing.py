"""Coarsening and refinement that preserve connectivity, with index maps back to the source mesh."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from iarap.geometry.arrays import Array, compute_norms, iterate_chunks, segment_argmin, segment_mean
from iarap.geometry.graphs import (
    compute_edge_lengths,
    deduplicate_edges,
    encode_edges,
    label_components,
    list_half_edges,
)
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.topology import hash_positions

FACE_BATCH_SIZE = 1 << 22  # bounds the memory of the edge list in `cluster_vertices`
GRID_OFFSET = 0.37  # in cubes; keeps planar faces at round coordinates off the cube boundaries
MAX_CENTER_CANDIDATES = 300_000  # about this many vertices are searched for the centers of all clusters
TIE_BREAKER = np.array([1.3e-3, 0.7e-3, 0.3e-3])  # breaks ties in distance by position instead of by index

SizingFunction = Callable[[Array], Array]  # points (N, 3) -> the maximum edge length at each (N,)


def compute_grid_keys(points: Array, sizes: Array | float) -> Array:
    """Hash the grid cube that contains each point.

    Args:
        points: (N, 3) positions.
        sizes: The cubes' edge length, as a scalar or (N,). Cubes of different sizes have different keys.

    Returns:
        (N,) unsigned keys, which are equal for points in the same cube.
    """
    sizes = np.reshape(sizes, (-1, 1))
    return hash_positions((np.floor(points / sizes + GRID_OFFSET) + 0.5) * sizes)


def cluster_vertices(faces: Array, keys: Array, is_boundary: Array | None = None) -> Array:
    """Group the vertices that have the same key and are connected through vertices with that key.

    Args:
        faces: (F, 3) vertex indices.
        keys: (V,) keys, typically from `compute_grid_keys`.
        is_boundary: (V,) mask. These vertices count as connected to each other, which welds seams.

    Returns:
        (V,) cluster indices, from 0.
    """

    def find_internal_edges(chunk: Array) -> Array:
        corner_keys = keys.take(chunk)
        is_ab_internal = corner_keys[:, 0] == corner_keys[:, 1]
        is_bc_internal = corner_keys[:, 1] == corner_keys[:, 2]
        is_ac_internal = (corner_keys[:, 0] == corner_keys[:, 2]) & ~is_ab_internal
        return np.vstack([chunk[is_ab_internal, :2], chunk[is_bc_internal, 1:], chunk[is_ac_internal, ::2]])

    boundary = np.zeros(0, int) if is_boundary is None else np.flatnonzero(is_boundary)
    boundary = boundary[keys[boundary].argsort()]
    seam_edges = np.c_[boundary[1:], boundary[:-1]][np.diff(keys[boundary]) == 0]
    labels = label_components(seam_edges, len(keys))
    for start in range(0, len(faces), FACE_BATCH_SIZE):
        batch = faces[start : start + FACE_BATCH_SIZE]
        edges = np.concatenate([labels[find_internal_edges(chunk)] for chunk in iterate_chunks(batch)])
        labels = label_components(edges, labels.max() + 1)[labels]
    return labels


def _find_central_vertices(vertices: Array, labels: Array) -> Array:
    """Return the index (C,) of the vertex nearest to the mean of each cluster in `labels` (V,).

    Only a subsample of `vertices` (V, 3) is considered, which has at least one vertex of each cluster.
    """
    candidates = np.zeros(labels.max() + 1, np.int64)
    candidates[labels] = np.arange(len(labels))
    stride = 1 + len(labels) // MAX_CENTER_CANDIDATES
    candidates = np.union1d(candidates, np.arange(0, len(labels), stride))
    points = vertices[candidates]
    candidate_labels = labels[candidates]
    offsets = points - segment_mean(candidate_labels, points)[candidate_labels]
    return candidates[segment_argmin(candidate_labels, compute_norms(offsets) + offsets @ TIE_BREAKER)]


def _find_remaining_faces(faces: Array, labels: Array) -> Array:
    """Return the indices of the `faces` (F, 3) that remain when the clusters in `labels` (V,) collapse.

    A face that collapses to an edge remains only if no other face has that edge, so thin parts stay
    connected.
    """

    def count_remaining_edges(chunk: Array) -> Array:
        a, b, c = labels.take(chunk).T
        return (a != b).astype(np.int8) + (b != c) + (c != a)

    edge_counts = np.concatenate([count_remaining_edges(chunk) for chunk in iterate_chunks(faces)])
    intact_indices = np.flatnonzero(edge_counts == 3)
    collapsed_indices = np.flatnonzero(edge_counts == 2)
    intact_edges = list_half_edges(labels[faces[intact_indices]])
    collapsed_corners = labels[faces[collapsed_indices]].T
    collapsed_edges = np.stack([collapsed_corners.min(0), collapsed_corners.max(0)], 1)
    keys = encode_edges(*np.vstack([intact_edges, collapsed_edges]).T)
    first_indices = np.unique(keys, return_index=True)[1] - len(intact_edges)
    return np.concatenate([intact_indices, collapsed_indices[first_indices[first_indices >= 0]]])


def collapse_clusters(mesh: Mesh, labels: Array) -> tuple[Array, Array]:
    """Collapse each of the C clusters in `labels` (V,) to one vertex.

    Returns:
        The index (C,) of each cluster's most central vertex, and the indices of the faces that remain.
    """
    return _find_central_vertices(mesh.vertices, labels), _find_remaining_faces(mesh.faces, labels)


def _bisect_faces(
    vertices: Array, faces: Array, midpoint_indices: Array, parent_faces: Array
) -> tuple[Array, Array, Array]:
    """Split each face in two at the midpoint of its longest marked edge.

    Args:
        vertices: (V, 3) positions, including the midpoints.
        faces: (F, 3) vertex indices.
        midpoint_indices: (F, 3) the midpoint vertex of the edge that starts at each corner, or -1 if the edge
            is not marked.
        parent_faces: (F,) the original face that contains each face.

    Returns:
        The new `faces`, `midpoint_indices` and `parent_faces`.
    """
    edge_lengths = compute_norms(vertices[np.roll(faces, -1, 1)] - vertices[faces])
    first_corners = np.where(midpoint_indices >= 0, edge_lengths, -1).argmax(1)
    corner_order = (first_corners[:, None] + np.arange(3)) % 3
    a, b, c = np.take_along_axis(faces, corner_order, 1).T
    ab, bc, ca = np.take_along_axis(midpoint_indices, corner_order, 1).T
    is_split = ab >= 0
    unmarked = np.full_like(ab, -1)
    new_faces = np.vstack([faces[~is_split], np.c_[a, ab, c][is_split], np.c_[ab, b, c][is_split]])
    new_midpoint_indices = np.vstack(
        [
            midpoint_indices[~is_split],
            np.c_[unmarked, unmarked, ca][is_split],
            np.c_[unmarked, bc, unmarked][is_split],
        ]
    )
    new_parents = np.concatenate([parent_faces[~is_split], parent_faces[is_split], parent_faces[is_split]])
    return new_faces, new_midpoint_indices, new_parents


def split_long_edges(mesh: Mesh, sizing: SizingFunction) -> tuple[Mesh, Array]:
    """Halve the edges of `mesh` until none is longer than `sizing` at its midpoint.

    Returns:
        The refined mesh, in which existing vertices keep their indices, and the index (F,) of the original
        face that contains each of its faces.
    """
    vertices, faces = mesh
    parent_faces = np.arange(len(faces))
    finished_faces = []
    finished_parents = []
    while True:
        edges, edge_indices = deduplicate_edges(list_half_edges(faces))
        midpoints = vertices[edges].mean(1)
        is_long = compute_edge_lengths(vertices, edges) > sizing(midpoints)
        midpoint_indices = np.where(is_long, len(vertices) + is_long.cumsum() - 1, -1)
        midpoint_indices = midpoint_indices[edge_indices].reshape(-1, 3)
        vertices = np.vstack([vertices, midpoints[is_long]])

        has_long_edge = (midpoint_indices >= 0).any(1)
        finished_faces.append(faces[~has_long_edge])
        finished_parents.append(parent_faces[~has_long_edge])
        if not has_long_edge.any():
            return Mesh(vertices, np.concatenate(finished_faces)), np.concatenate(finished_parents)
        faces = faces[has_long_edge]
        midpoint_indices = midpoint_indices[has_long_edge]
        parent_faces = parent_faces[has_long_edge]
        for _ in range(3):  # a face has at most three marked edges
            faces, midpoint_indices, parent_faces = _bisect_faces(
                vertices, faces, midpoint_indices, parent_faces
            )


class TrackedMesh(NamedTuple):
    """A mesh with index maps to and from its source mesh. In all three maps, -1 means none."""

    mesh: Mesh
    source_vertices: Array  # (V,) the source vertex at the same position
    source_faces: Array  # (F,) the source face that contains each face
    vertex_map: Array  # (source V,) the vertex of `mesh` that represents each source vertex

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> Self:
        indices = np.arange(len(mesh.vertices), dtype=np.int32)
        return cls(mesh, indices, np.arange(len(mesh.faces), dtype=np.int32), indices)

    def gather_source_values(self, values: Array) -> Array:
        """Transfer integer `values` (V,) to the source vertices, with -1 where `vertex_map` is -1."""
        return np.append(values.astype(np.int32), np.int32(-1))[self.vertex_map]

    def find_vertex_faces(self) -> Array:
        """Return for each vertex (V,) a source face that contains it."""
        vertex_faces = np.full(len(self.mesh.vertices), -1)
        vertex_faces[self.mesh.faces] = self.source_faces[:, None]
        return vertex_faces

    def merge_vertices(self, labels: Array) -> TrackedMesh:
        """Replace the vertices of each cluster in `labels` (V,) by the most central one."""
        vertex_indices, face_indices = collapse_clusters(self.mesh, labels)
        faces = labels[self.mesh.faces[face_indices]].astype(np.int64)
        return TrackedMesh(
            Mesh(self.mesh.vertices[vertex_indices], faces),
            self.source_vertices[vertex_indices],
            self.source_faces[face_indices],
            self.gather_source_values(labels),
        )

    def select_vertices(self, indices: Array) -> TrackedMesh:
        """Keep the vertices at `indices`, in that order. They must form whole connected components."""
        new_indices = np.full(len(self.mesh.vertices), -1, np.int32)
        new_indices[indices] = np.arange(len(indices))
        is_kept = new_indices[self.mesh.faces[:, 0]] >= 0
        return TrackedMesh(
            Mesh(self.mesh.vertices[indices], new_indices[self.mesh.faces[is_kept]]),
            self.source_vertices[indices],
            self.source_faces[is_kept],
            self.gather_source_values(new_indices),
        )

    def sort_vertices(self, direction: Array) -> TrackedMesh:
        """Sort the vertices along `direction` (3,), and the faces by their vertex indices."""
        result = self.select_vertices(np.argsort(self.mesh.vertices @ direction, kind="stable"))
        faces = result.mesh.faces.astype(np.int64)
        faces = np.take_along_axis(faces, (faces.argmin(1)[:, None] + np.arange(3)) % 3, 1)
        order = np.lexsort(faces.T[::-1])
        mesh = Mesh(result.mesh.vertices, faces[order])
        return result._replace(mesh=mesh, source_faces=result.source_faces[order])

    def split_edges(self, sizing: SizingFunction) -> TrackedMesh:
        """Halve edges until none is longer than `sizing`. Existing vertices keep their indices."""
        mesh, parent_faces = split_long_edges(self.mesh, sizing)
        new_count = len(mesh.vertices) - len(self.mesh.vertices)
        source_vertices = np.append(self.source_vertices, np.full(new_count, -1))
        return TrackedMesh(mesh, source_vertices, self.source_faces[parent_faces], self.vertex_map)

    def compose_index_maps(self, derived: TrackedMesh) -> TrackedMesh:
        """Return `derived`, whose source is this mesh, with index maps to and from this mesh's source."""
        source_vertices = np.where(
            derived.source_vertices < 0, -1, self.source_vertices[derived.source_vertices]
        )
        source_faces = self.source_faces[derived.source_faces]
        return TrackedMesh(
            derived.mesh, source_vertices, source_faces, self.gather_source_values(derived.vertex_map)
        )

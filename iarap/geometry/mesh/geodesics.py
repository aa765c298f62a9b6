"""Approximate geodesic distances, as shortest paths in a graph on the vertices of a mesh.

The graph has the mesh's edges, and a straight shortcut across each pair of adjacent faces. On a mesh of
well-shaped faces, its shortest paths are a few percent longer than the geodesics.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.graphs import compute_edge_lengths, deduplicate_edges, list_half_edges
from iarap.geometry.mesh.core import Mesh


def _unfold_face_pairs(vertices: Array, shared_edges: Array, apex_pairs: Array) -> tuple[Array, Array]:
    """Unfold pairs of adjacent faces into the plane, and join their apexes with a straight segment.

    Args:
        vertices: (V, 3) positions.
        shared_edges: (N, 2) the vertex indices of the edge between the two faces.
        apex_pairs: (N, 2) the vertex of each face that is opposite to that edge.

    Returns:
        A mask (N,) of the segments that cross the shared edge, and the segments' lengths (N,).
    """
    tails, heads = vertices[shared_edges.T]
    edge_lengths = np.maximum(compute_norms(heads - tails), 1e-300)
    offsets = vertices[apex_pairs.T] - tails
    # The shared edge lies along x, and the apexes are at (x[0], y[0]) and (x[1], -y[1]).
    x = np.einsum("kni,ni->kn", offsets, heads - tails) / edge_lengths
    y = compute_norms(np.cross(offsets, heads - tails)) / edge_lengths
    scaled_intercepts = x[0] * y[1] + x[1] * y[0]  # the x-intercepts times y[0] + y[1]
    crosses_edge = (scaled_intercepts > 0) & (scaled_intercepts < edge_lengths * y.sum(0))
    return crosses_edge, np.hypot(x[0] - x[1], y.sum(0))


def _list_graph_edges(mesh: Mesh) -> tuple[Array, Array]:
    """Return the vertex pairs (E, 2) and lengths (E,) of the edges of `mesh` and of the shortcuts."""
    edges, edge_indices = deduplicate_edges(list_half_edges(mesh.faces))
    apexes = np.roll(mesh.faces, 1, 1).ravel()  # the vertex opposite to each half-edge
    order = edge_indices.argsort()
    pair_starts = np.flatnonzero(np.diff(edge_indices[order]) == 0)
    apex_pairs = np.c_[apexes[order[pair_starts]], apexes[order[pair_starts + 1]]]
    shared_edges = edges[edge_indices[order[pair_starts]]]
    is_shortcut, apex_distances = _unfold_face_pairs(mesh.vertices, shared_edges, apex_pairs)
    lengths = np.concatenate([compute_edge_lengths(mesh.vertices, edges), apex_distances[is_shortcut]])
    return np.vstack([edges, apex_pairs[is_shortcut]]), lengths


def _build_length_matrix(edges: Array, lengths: Array, vertex_count: int) -> csr_array:
    """Return the sparse matrix of `lengths` (E,), using the first occurrence of each of `edges` (E, 2)."""
    first_indices = np.unique(deduplicate_edges(edges)[1], return_index=True)[1]
    shape = (vertex_count, vertex_count)
    return csr_array((lengths[first_indices], tuple(edges[first_indices].T)), shape=shape)


def build_geodesic_graph(mesh: Mesh) -> csr_array:
    """Return an undirected graph (V, V) whose shortest paths approximate the geodesics of `mesh`."""
    edges, lengths = _list_graph_edges(mesh)
    return _build_length_matrix(edges, lengths, len(mesh.vertices))


def compute_geodesic_distances(mesh: Mesh, face_index: int, point: Array, max_distance: float) -> Array:
    """Return the geodesic distance (V,) of each vertex from `point` (3,), which lies on face `face_index`.

    Distances above `max_distance` are infinite.
    """
    edges, lengths = _list_graph_edges(mesh)
    source_index = len(mesh.vertices)
    corners = mesh.faces[face_index]
    edges = np.vstack([edges, np.c_[corners, np.full(3, source_index)]])
    lengths = np.append(lengths, compute_norms(mesh.vertices[corners] - point)) + 1e-12 * max_distance
    graph = _build_length_matrix(edges, lengths, source_index + 1)
    return dijkstra(graph, directed=False, indices=source_index, limit=max_distance)[:-1]

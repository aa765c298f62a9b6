"""Graphs as arrays (E, 2) of vertex indices, and their sparse matrices."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import coo_array, csc_array, csr_array, diags_array, sparray
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from iarap.geometry.arrays import Array, compute_norms


def list_half_edges(faces: Array) -> Array:
    """Return the directed edges (3 F, 2) of `faces` (F, 3). Row 3 f + k starts at corner k of face f."""
    return np.stack([faces, np.roll(faces, -1, 1)], 2).reshape(-1, 2)


def encode_edges(tails: Array, heads: Array) -> Array:
    """Return one int64 key for each undirected edge between the vertex indices `tails` and `heads`."""
    return np.minimum(tails, heads).astype(np.int64) << 32 | np.maximum(tails, heads)


def decode_edges(keys: Array) -> Array:
    """Return the edges (E, 2) of `keys` (E,) from `encode_edges`, with the lower index first."""
    return np.stack([keys >> 32, keys & 0xFFFFFFFF], 1)


def deduplicate_edges(edges: Array) -> tuple[Array, Array]:
    """Find the distinct undirected edges among `edges` (E, 2).

    Returns:
        The unique edges (U, 2), with the lower vertex index first, and each input edge's index (E,) in them.
    """
    keys, edge_indices = np.unique(encode_edges(*edges.T), return_inverse=True)
    return decode_edges(keys), edge_indices


def list_tree_edges(parents: Array) -> Array:
    """Return the pairs (E, 2) of child and parent in a forest whose roots have -1 in `parents` (N,)."""
    children = np.flatnonzero(parents >= 0)
    return np.c_[children, parents[children]]


def compute_edge_lengths(positions: Array, edges: Array) -> Array:
    """Return the lengths (E,) of `edges` (E, 2) between `positions` (V, 3)."""
    return compute_norms(positions.take(edges[:, 0], 0) - positions.take(edges[:, 1], 0))


def build_adjacency_matrix(edges: Array, vertex_count: int, weights: Array | None = None) -> csr_array:
    """Return the symmetric adjacency matrix (`vertex_count`, `vertex_count`) of `edges` (E, 2).

    `weights` (E,) default to 1. Those of repeated edges are summed.
    """
    values = np.ones(len(edges), np.float32) if weights is None else weights
    rows = edges.T.ravel()
    columns = edges.T[::-1].ravel()
    return csr_array((np.tile(values, 2), (rows, columns)), shape=(vertex_count, vertex_count))


def build_laplacian(edges: Array, vertex_count: int, weights: Array) -> csr_array:
    """Return the positive semidefinite Laplacian of `vertex_count` vertices, `edges` and `weights` (E,)."""
    adjacency = build_adjacency_matrix(edges, vertex_count, weights)
    return csr_array(diags_array(adjacency.sum(1)) - adjacency)


def label_components(edges: Array, vertex_count: int) -> Array:
    """Return each vertex's connected component (`vertex_count`,) under `edges` (E, 2), numbered from 0."""
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(vertex_count, vertex_count))
    return connected_components(graph, directed=False)[1]


def factorize_matrix(matrix: sparray) -> Callable[[Array], Array]:
    """Factorize the symmetric positive definite `matrix` A, and return a function that solves A x = b."""
    return splu(csc_array(matrix), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}).solve

"""Mesh connectivity: unique edges, coincident vertices, closedness and boundaries."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array, eye_array, vstack
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_norms, iterate_chunks
from iarap.geometry.graphs import (
    decode_edges,
    deduplicate_edges,
    encode_edges,
    label_components,
    list_half_edges,
)
from iarap.geometry.mesh.core import Mesh

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio
SEAM_WIDTH = 0.03  # as a fraction of an edge's length; a vertex within this distance lies on the edge
SEAM_CANDIDATE_COUNT = 6  # the number of nearest boundary edges that each boundary vertex is tested against


def iterate_unique_edges(faces: Array) -> Iterator[Array]:
    """Yield each undirected edge of `faces` (F, 3) once, in chunks (E, 2) that may be empty."""
    keys = np.empty(faces.size, np.int64)
    for key_chunk, face_chunk in zip(iterate_chunks(keys.reshape(-1, 3)), iterate_chunks(faces), strict=True):
        key_chunk[:] = encode_edges(face_chunk, np.roll(face_chunk, 1, axis=1))
    keys.sort()
    is_first = np.concatenate([[True], keys[1:] != keys[:-1]])
    for key_chunk, mask_chunk in zip(iterate_chunks(keys), iterate_chunks(is_first), strict=True):
        yield decode_edges(key_chunk[mask_chunk])


def hash_positions(points: Array) -> Array:
    """Return well-mixed 64-bit hashes (N,) of `points` (N, D), which are equal for coincident points."""
    hashes = np.zeros(len(points), np.uint64)
    for hash_chunk, point_chunk in zip(iterate_chunks(hashes), iterate_chunks(points), strict=True):
        coordinates = point_chunk.astype(np.float64) + 0.0  # adding 0.0 converts -0.0 to 0.0
        for bits in coordinates.view(np.uint64).T:
            hash_chunk ^= bits
            for _ in range(2):
                hash_chunk ^= hash_chunk >> 31
                hash_chunk *= HASH_MULTIPLIER
    return hashes


def is_closed(mesh: Mesh) -> bool:
    """Return whether `mesh` bounds a volume, so that each directed edge is canceled by its reverse.

    Edges are identified by their positions, so meshes with seams and triangle soups can be closed. Summing an
    antisymmetric hash of the edges needs no sort, and fails with a probability of about 2^-60.
    """
    hashes = hash_positions(mesh.vertices)
    checksum = 0
    for faces in iterate_chunks(mesh.faces):
        tails = hashes.take(faces)
        heads = np.roll(tails, 1, axis=1)
        checksum += int((tails * (heads >> 17) - heads * (tails >> 17)).sum())
    return checksum % 2**64 == 0


def find_first_coincident_points(points: Array) -> Array:
    """Return for each of `points` (N, 3) the index (N,) of the first point at the same position."""
    hashes = hash_positions(points)
    indices = np.arange(len(points), dtype=np.int32)
    # Detecting duplicates is several times faster than locating them.
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] == sorted_hashes[:-1]).any():
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        indices[:] = first_indices[inverse]
    return indices


def reindex_faces(faces: Array, new_indices: Array) -> Array:
    """Map `faces` (F, 3) through `new_indices` (V,), and drop the faces that then repeat a vertex."""
    chunks = []
    for chunk in iterate_chunks(faces):
        reindexed = new_indices.take(chunk)
        a, b, c = reindexed.T
        chunks.append(reindexed[(a != b) & (b != c) & (c != a)])
    return np.concatenate(chunks)


def weld_vertices(mesh: Mesh) -> Mesh:
    """Merge the coincident vertices of `mesh`, and remove the faces that become degenerate."""
    _, first_indices, new_indices = np.unique(
        hash_positions(mesh.vertices), return_index=True, return_inverse=True
    )
    return Mesh(mesh.vertices[first_indices], reindex_faces(mesh.faces, new_indices))


def mask_boundary_vertices(mesh: Mesh) -> Array:
    """Return a mask (V,) of the endpoints of the half-edges of `mesh` that have no opposite half-edge.

    Around an interior vertex, each neighbor occurs once as the next corner and once as the previous corner of
    a face, so the differences of their indices sum to zero.
    """
    corners = mesh.faces.T
    index_sums = np.zeros(len(mesh.vertices))
    for k in range(3):
        index_sums += np.bincount(
            corners[k], np.subtract(corners[k - 2], corners[k - 1], dtype=float), len(index_sums)
        )
    return index_sums != 0


def find_boundary_edges(faces: Array) -> Array:
    """Return the half-edges (E, 2) of `faces` (F, 3) that have no opposite half-edge."""
    half_edges = list_half_edges(faces)
    edges, edge_indices = deduplicate_edges(half_edges)
    net_directions = np.bincount(edge_indices, np.sign(half_edges[:, 1] - half_edges[:, 0]))
    return np.vstack([edges[net_directions > 0], edges[net_directions < 0, ::-1]])


def find_seam_pairs(mesh: Mesh) -> Array:
    """Return the vertex pairs (E, 2) across the cracks and T-junctions of `mesh`.

    The first vertex of a pair lies on a boundary edge, and the second is the nearer endpoint of that edge.
    """
    edges = find_boundary_edges(mesh.faces)
    if len(edges) < SEAM_CANDIDATE_COUNT:
        return edges[:0]
    tails, heads = mesh.vertices[edges.T]
    candidates = KDTree(tails + heads).query(2 * tails, SEAM_CANDIDATE_COUNT)[1]  # by edge midpoint
    edge_vectors = (heads - tails)[candidates]
    edge_lengths = compute_norms(edge_vectors)
    offsets = tails[:, None] - tails[candidates]
    fractions = np.einsum("nki,nki->nk", offsets, edge_vectors) / np.maximum(edge_lengths**2, 1e-300)
    distances = compute_norms(offsets - fractions.clip(0, 1)[..., None] * edge_vectors)
    vertex_indices = np.broadcast_to(edges[:, :1], candidates.shape)
    endpoint_indices = edges[candidates, (fractions > 0.5).astype(int)]
    is_seam = (distances < SEAM_WIDTH * edge_lengths) & (vertex_indices != endpoint_indices)
    return np.stack([vertex_indices, endpoint_indices], 2)[is_seam]


def build_boundary_caps(mesh: Mesh) -> tuple[Array, csr_array]:
    """Close each of the B boundary loops of `mesh` with a triangle fan around a new vertex at its mean.

    Returns:
        The new faces (F, 3), and the matrix (V + B, V) that appends the B new vertices to those of `mesh`.
    """
    edges = find_boundary_edges(mesh.faces)
    vertex_count = len(mesh.vertices)
    loop_indices = np.unique(label_components(edges, vertex_count)[edges[:, 0]], return_inverse=True)[1]
    loop_sizes = np.bincount(loop_indices)
    averaging_matrix = csr_array(
        (1 / loop_sizes[loop_indices], (loop_indices, edges[:, 0])), (len(loop_sizes), vertex_count)
    )
    cap_faces = np.c_[edges[:, ::-1], vertex_count + loop_indices]
    return cap_faces, vstack([eye_array(vertex_count), averaging_matrix], "csr")

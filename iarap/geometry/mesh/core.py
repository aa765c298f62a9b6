"""The triangle mesh and armature types, with a mesh's areas, normals and uniform surface samples."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iarap.geometry.arrays import Array, compute_norms, iterate_chunks, normalize_rows, subsample_rows
from iarap.geometry.bounds import compute_bounds

if TYPE_CHECKING:
    from scipy.sparse import csr_array

EMPTY_FACES = np.empty((0, 3), np.int32)
EDGE_LENGTH_SAMPLE_COUNT = 2000  # the number of faces from which the typical edge length is estimated


class Mesh(NamedTuple):
    """Vertices (V, 3) and the vertex indices (F, 3) of triangles."""

    vertices: Array
    faces: Array

    def transform_vertices(self, function: Callable[[Array], Array]) -> Mesh:
        """Return a mesh with the same faces and the vertices `function(vertices)`."""
        return Mesh(function(self.vertices), self.faces)


class Armature(NamedTuple):
    """The skeleton and skin weights of a rigged mesh: B bones, parents first, in the mesh's coordinates."""

    names: list[str]
    heads: Array  # (B, 3) the point that each bone rotates about
    parents: Array  # (B,) -1 for a root
    weights: csr_array  # (V, B); the row of a vertex that no bone moves is zero

    def compute_subtree_weights(self, bones: Array) -> Array:
        """Return the total weight (V,) of `bones` and of their descendants."""
        is_included = np.isin(np.arange(len(self.parents)), bones)
        for bone, parent in enumerate(self.parents):
            is_included[bone] |= parent >= 0 and is_included[parent]
        return self.weights @ is_included.astype(np.float32)


def mask_referenced_vertices(mesh: Mesh) -> Array:
    """Return a mask (V,) of the vertices of `mesh` that belong to a face."""
    is_referenced = np.zeros(len(mesh.vertices), bool)
    for faces in iterate_chunks(mesh.faces):
        is_referenced[faces.ravel()] = True
    return is_referenced


def remove_unreferenced_vertices(mesh: Mesh) -> tuple[Mesh, Array]:
    """Return `mesh` without its unreferenced vertices, and the original indices of the remaining ones."""
    is_referenced = mask_referenced_vertices(mesh)
    faces = (is_referenced.cumsum() - 1)[mesh.faces]
    return Mesh(mesh.vertices[is_referenced], faces), np.flatnonzero(is_referenced)


def compute_surface_bounds(mesh: Mesh) -> Array:
    """Return the bounds (2, 3) of the faces of `mesh`. Unreferenced vertices are ignored."""
    is_referenced = mask_referenced_vertices(mesh)
    return compute_bounds(mesh.vertices if is_referenced.all() else mesh.vertices[is_referenced])


def compute_max_edge_lengths(mesh: Mesh) -> Array:
    """Return the length (F,) of the longest edge of each face of `mesh`."""
    a, b, c = mesh.vertices.take(mesh.faces.T, 0)
    return np.maximum(np.maximum(compute_norms(b - a), compute_norms(c - b)), compute_norms(a - c))


def estimate_edge_length(mesh: Mesh) -> float:
    """Return the median of the nonzero longest-edge lengths over a subsample of the faces of `mesh`."""
    faces = subsample_rows(mesh.faces, EDGE_LENGTH_SAMPLE_COUNT)
    lengths = compute_max_edge_lengths(Mesh(mesh.vertices, faces))
    return float(np.median(lengths[lengths > 0])) if lengths.any() else 0.0


def compute_area_vectors(triangles: Array) -> Array:
    """Return the unit normal times the area (F, 3) of each of `triangles` (F, 3, 3)."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def compute_face_areas(mesh: Mesh) -> Array:
    """Return the area (F,) of each face of `mesh`."""
    triangle_chunks = (mesh.vertices.take(faces, 0) for faces in iterate_chunks(mesh.faces))
    return np.concatenate([compute_norms(compute_area_vectors(chunk)) for chunk in triangle_chunks])


def compute_vertex_area_vectors(mesh: Mesh) -> Array:
    """Return the volume gradient (V, 3) of `mesh`: a third of the area vectors' sum around each vertex."""
    corner_vectors = np.repeat(compute_area_vectors(mesh.vertices[mesh.faces]), 3, axis=0)
    sums = [np.bincount(mesh.faces.ravel(), column, len(mesh.vertices)) for column in corner_vectors.T]
    return np.stack(sums, 1) / 3


def compute_vertex_normals(mesh: Mesh) -> Array:
    """Return the area-weighted unit vertex normals (V, 3) of `mesh`."""
    return normalize_rows(compute_vertex_area_vectors(mesh))


def _sample_face_indices(mesh: Mesh, count: int, rng: np.random.Generator) -> Array:
    """Return `count` shuffled face indices of `mesh`, by stratified sampling in proportion to area."""
    cumulative_areas = compute_face_areas(mesh).cumsum()
    fractions = (np.arange(count) + 1 - rng.random(count)) / count
    return rng.permutation(np.searchsorted(cumulative_areas, fractions * cumulative_areas[-1]))


def sample_faces(mesh: Mesh, count: int, rng: np.random.Generator) -> Array:
    """Sample faces (`count`, 3) of `mesh` in proportion to their area, in random order."""
    return mesh.faces[_sample_face_indices(mesh, count, rng)]


def sample_points_on_faces(mesh: Mesh, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return uniform points (`count`, 3) on `mesh` in random order, and their face indices (`count`,)."""
    face_indices = _sample_face_indices(mesh, count, rng)
    barycentrics = rng.dirichlet([1, 1, 1], count)
    return np.einsum("nc,ncx->nx", barycentrics, mesh.vertices[mesh.faces[face_indices]]), face_indices


def sample_surface(mesh: Mesh, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return uniform points on `mesh` in random order and their faces' unit normals, each (`count`, 3)."""
    points, face_indices = sample_points_on_faces(mesh, count, rng)
    return points, normalize_rows(compute_area_vectors(mesh.vertices[mesh.faces[face_indices]]))

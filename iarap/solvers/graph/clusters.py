"""Partitioning of the surface into clusters, whose adjacency follows the mesh connectivity."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from iarap.geometry.arrays import Array, compute_norms, normalize_rows, segment_argmin, segment_sum
from iarap.geometry.graphs import build_adjacency_matrix, deduplicate_edges, label_components, list_half_edges
from iarap.geometry.mesh.core import Mesh, compute_area_vectors, compute_face_areas, compute_max_edge_lengths
from iarap.geometry.mesh.decimation import CUBES_PER_SQUARE
from iarap.geometry.mesh.queries import TriangleTree
from iarap.geometry.mesh.remeshing import (
    SizingFunction,
    TrackedMesh,
    cluster_vertices,
    collapse_clusters,
    compute_grid_keys,
)
from iarap.geometry.mesh.topology import find_seam_pairs, mask_boundary_vertices

EDGE_LENGTH = 1.0  # the longest edge of the fine mesh, in cluster sizes
MIN_CLUSTER_SIZE = 1e-3
MAX_SPLIT_FACES = 100_000
MAX_SEPARATE_COMPONENTS = 400


@dataclass(frozen=True, eq=False)
class SurfaceClusters:
    """A partition of a fine mesh, in canonical coordinates.

    A cluster is a connected part of the surface within one grid cube, so a cube can contain one cluster of a
    hand and another of the thigh that it touches.
    """

    fine: TrackedMesh
    labels: Array  # (V,) the cluster of each fine vertex
    center_vertices: Array  # (C,) the fine vertex that represents each cluster
    faces: Array  # (F, 3) cluster indices; a degenerate face stands for a single edge
    sizes: Array  # (C,) the edge length of each cluster's cube

    @property
    def cluster_count(self) -> int:
        return len(self.sizes)

    @cached_property
    def centers(self) -> Array:
        """(C, 3) positions on the surface."""
        return self.fine.mesh.vertices[self.center_vertices]

    @cached_property
    def edges(self) -> Array:
        """(E, 2) pairs of adjacent clusters."""
        edges = deduplicate_edges(list_half_edges(self.faces))[0]
        return edges[edges[:, 0] != edges[:, 1]]

    @cached_property
    def component_labels(self) -> Array:
        """(C,) the connected component of each cluster."""
        return label_components(self.edges, self.cluster_count)

    @cached_property
    def areas(self) -> Array:
        """(C,) surface areas, with a positive lower bound."""
        corner_areas = compute_face_areas(self.fine.mesh).repeat(3) / 3
        areas = np.bincount(self.labels[self.fine.mesh.faces].ravel(), corner_areas, self.cluster_count)
        return np.maximum(areas, 0.02 * self.sizes**2)

    @cached_property
    def normals(self) -> Array:
        """(C, 3) area-weighted normals at the centers, or zero where no face has an area."""
        vertices, faces = self.fine.mesh
        face_vectors = compute_area_vectors(vertices[faces])
        sums = segment_sum(faces.ravel(), face_vectors.repeat(3, 0), len(vertices))[self.center_vertices]
        return normalize_rows(sums) * (compute_norms(sums) > 1e-9 * self.sizes**2)[:, None]

    @cached_property
    def radii(self) -> Array:
        """(C,) upper bounds on the distance from a center to any point of its cluster."""
        distances = compute_norms(self.fine.mesh.vertices - self.centers[self.labels])
        return distances[segment_argmin(self.labels, -distances)] + 0.5 * self.sizes

    @cached_property
    def is_boundary(self) -> Array:
        """(C,) whether each cluster touches an open boundary of the surface."""
        return np.bincount(self.labels, mask_boundary_vertices(self.fine.mesh), self.cluster_count) > 0

    @cached_property
    def tree(self) -> TriangleTree:
        """A bounding volume hierarchy over the fine mesh."""
        return TriangleTree(self.fine.mesh)

    @cached_property
    def _neighborhoods(self) -> csr_array:
        loops = np.arange(self.cluster_count).repeat(2).reshape(-1, 2)
        return build_adjacency_matrix(np.vstack([self.edges, loops]), self.cluster_count)

    def find_nearest_clusters(self, points: Array, start_clusters: Array, step_count: int) -> Array:
        """Descend along the surface from `start_clusters` (N,) to the centers nearest to `points` (N, 3)."""
        clusters = start_clusters
        for _ in range(step_count):
            rows, neighbors = self._neighborhoods[clusters].tocoo().coords
            clusters = neighbors[segment_argmin(rows, compute_norms(self.centers[neighbors] - points[rows]))]
        return clusters


def compute_cluster_size(mesh: Mesh, cluster_count: int) -> float:
    """Return the cube size that divides `mesh` into about `cluster_count` clusters."""
    size = np.sqrt(CUBES_PER_SQUARE * compute_face_areas(mesh).sum() / cluster_count)
    return max(round(float(size), 6), MIN_CLUSTER_SIZE)


def subdivide_proxy(proxy: TrackedMesh, sizing: SizingFunction) -> TrackedMesh:
    """Split the edges of `proxy` to the cluster size given by `sizing`.

    If the estimated face count exceeds `MAX_SPLIT_FACES`, slivers are first merged by vertex clustering.
    """
    vertices, faces = proxy.mesh
    sizes = sizing(vertices)
    relative_lengths = compute_max_edge_lengths(proxy.mesh) / sizes[faces[:, 0]]
    if (relative_lengths**1.6).sum() > MAX_SPLIT_FACES:
        proxy = proxy.merge_vertices(cluster_vertices(faces, compute_grid_keys(vertices, sizes / 2)))
    return proxy.split_edges(lambda points: EDGE_LENGTH * sizing(points))


def _mask_excess_components(mesh: Mesh) -> Array:
    """Return a mask (V,) of the `mesh` vertices outside the `MAX_SEPARATE_COMPONENTS` largest components."""
    labels = label_components(list_half_edges(mesh.faces), len(mesh.vertices))
    areas = np.bincount(labels[mesh.faces[:, 0]], compute_face_areas(mesh), labels.max() + 1)
    ranks = np.argsort(-areas, kind="stable").argsort()
    return ranks[labels] >= MAX_SEPARATE_COMPONENTS


def cluster_surface(fine: TrackedMesh, sizes: Array, parent_labels: Array | None = None) -> SurfaceClusters:
    """Partition the subdivided proxy mesh `fine` into clusters.

    Args:
        fine: The result of `subdivide_proxy`.
        sizes: (V,) the cube size at each vertex.
        parent_labels: (V,) a coarser partition, whose boundaries no cluster may cross.
    """
    mesh = fine.mesh
    keys = compute_grid_keys(mesh.vertices, sizes)
    if parent_labels is not None:
        keys += parent_labels.astype(np.uint64)
    seam_faces = find_seam_pairs(mesh)[:, [0, 1, 1]]
    stitched = Mesh(mesh.vertices, np.vstack([mesh.faces, seam_faces]))
    labels = cluster_vertices(stitched.faces, keys, _mask_excess_components(stitched))
    center_vertices, face_indices = collapse_clusters(stitched, labels)
    faces = labels[stitched.faces[face_indices]].astype(np.int64)
    return SurfaceClusters(fine, labels, center_vertices, faces, sizes[center_vertices])

"""The embedded deformation graph (Sumner et al. 2007): nodes on the surface, each with an affine map."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array, sparray
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, expand_counts
from iarap.geometry.graphs import build_adjacency_matrix
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.medial_spheres import find_thin_walls
from iarap.solvers.graph.proxy import SORT_DIRECTION

SUPPORT_RATIO = 1.75  # a node's radius over the spacing of the nodes
MAX_NODES_PER_CLUSTER = 24
PAIR_CHUNK_SIZE = 1 << 21


@dataclass(frozen=True, eq=False)
class DeformationGraph:
    """Node j displaces a point x by [(x - center_j) / radius_j, 1] @ coefficients[4 j : 4 j + 4].

    A point blends the nodes of its cluster with the kernel (1 - d² / r²)³. A cluster lists only the nodes
    that the surface connects it to, so parts that are close can move apart.
    """

    centers: Array  # (J, 3)
    radii: Array  # (J,)
    node_clusters: Array  # (J,) the cluster at each node
    cluster_nodes: Array  # (C, K) the nodes of each cluster, nearest first, padded with J

    @property
    def node_count(self) -> int:
        return len(self.radii)

    @cached_property
    def _cluster_balls(self) -> Array:
        """(4, C, K): the centers and inverse squared radii of `cluster_nodes`."""
        balls = np.vstack([np.c_[self.centers, self.radii**-2], np.full(4, 1e6)]).astype(np.float32)
        return np.ascontiguousarray(balls.T[:, self.cluster_nodes])

    def evaluate_kernels(self, points: Array, clusters: Array) -> Array:
        """Return the kernel (N, K) of each of the `cluster_nodes` at `points` (N, 3) in `clusters` (N,)."""
        squared_distances = np.zeros((len(points), self.cluster_nodes.shape[1]), np.float32)
        for centers, coordinates in zip(self._cluster_balls, points.T.astype(np.float32), strict=False):
            offsets = centers.take(clusters, 0) - coordinates[:, None]
            squared_distances += offsets * offsets
        depths = np.maximum(1 - squared_distances * self._cluster_balls[3].take(clusters, 0), 0)
        return depths * depths * depths

    def compute_weights(self, points: Array, clusters: Array) -> csr_array:
        """Return the normalized blend weights (N, J) of `points` (N, 3) in `clusters` (N,)."""
        kernels = self.evaluate_kernels(points, clusters)
        kernels[:, 0] += 1e-12  # a point outside every kernel follows the nearest node of its cluster
        is_used = kernels > 0
        counts = is_used.sum(1)
        values = kernels[is_used] / kernels.sum(1, dtype=float).repeat(counts)
        nodes = self.cluster_nodes.take(clusters, 0)[is_used]
        row_starts = np.append(0, counts.cumsum()).astype(np.int32)
        return csr_array((values, nodes, row_starts), (len(points), self.node_count))

    def _assemble_matrix(self, weights: csr_array, vectors: Array, translation_factor: float) -> csr_array:
        """Return the matrix (N, 4 J) that applies each weighted node to its row of `vectors` (nnz, 3)."""
        values = np.full((weights.nnz, 4), translation_factor)
        values[:, :3] = vectors / self.radii[weights.indices, None]
        values *= weights.data[:, None]
        columns = (4 * weights.indices[:, None] + np.arange(4, dtype=np.int32)).ravel()
        return csr_array(
            (values.ravel(), columns, 4 * weights.indptr), (weights.shape[0], 4 * self.node_count)
        )

    def build_displacement_matrix(
        self, points: Array, clusters: Array, offsets: Array | float = 0.0
    ) -> csr_array:
        """Return the matrix (N, 4 J) from coefficients (4 J, 3) to the displacements of `points + offsets`.

        The blend weights are those of `points` (N, 3) in `clusters` (N,).
        """
        weights = self.compute_weights(points, clusters)
        node_counts = np.diff(weights.indptr)
        vectors = (points + offsets).repeat(node_counts, 0) - self.centers.take(weights.indices, 0)
        return self._assemble_matrix(weights, vectors, 1.0)

    def build_direction_matrix(self, points: Array, clusters: Array, directions: Array) -> csr_array:
        """Return the matrix (N, 4 J) from coefficients to the change of `directions` (N, 3) at `points`."""
        weights = self.compute_weights(points, clusters)
        return self._assemble_matrix(weights, directions.repeat(np.diff(weights.indptr), 0), 0.0)

    def compute_coefficients(self, jacobians: Array, positions: Array) -> Array:
        """Return the coefficients (4 J, 3) for the nodes' `jacobians` (J, 3, 3) and `positions` (J, 3)."""
        linear = (jacobians - np.eye(3)).mT * self.radii[:, None, None]
        return np.concatenate([linear, (positions - self.centers)[:, None]], 1).reshape(-1, 3)

    def compute_node_matrices(self, coefficients: Array) -> Array:
        """Return matrices (J, 4, 3) such that node j displaces x by [x, 1] @ matrices[j]."""
        blocks = coefficients.reshape(-1, 4, 3)
        linear = blocks[:, :3] / self.radii[:, None, None]
        return np.concatenate([linear, blocks[:, 3:] - self.centers[:, None] @ linear], 1)


def blend_displacements(weights: sparray, matrices: Array, points: Array) -> Array:
    """Return the displacements (N, 3) of `points` (N, 3) under `matrices` (J, 4, 3) with `weights` (N, J)."""
    blends = (weights @ matrices.reshape(-1, 12)).reshape(-1, 4, 3)
    return np.einsum("ni,nij->nj", points, blends[:, :3]) + blends[:, 3]


def _flood_fill_balls(
    graph: csr_array, positions: Array, starts: Array, radii: Array, margins: Array
) -> tuple[Array, Array, Array]:
    """Flood-fill `graph` from each of `starts` (S,), within a Euclidean ball of `radii` (S,) around it.

    Args:
        graph: (C, C) adjacency matrix.
        positions: (C, 3) positions of its vertices.
        starts: (S,) the vertex at the center of each ball.
        radii: (S,) the radius of each ball.
        margins: (C,) a vertex counts as inside if it is at most this far outside.

    Returns:
        For each pair found, sorted by ball: the ball (N,), the vertex (N,) and their distance (N,).
    """
    count = len(positions)
    degrees = np.diff(graph.indptr)
    chunk_size = max(1, PAIR_CHUNK_SIZE // count)
    pairs = []
    for first in range(0, len(starts), chunk_size):
        balls = np.arange(first, min(first + chunk_size, len(starts)))
        vertices = starts[balls]
        stamps = np.zeros(len(balls) * count, np.int32)
        while len(vertices):
            keys = (balls - first) * count + vertices
            unvisited = np.flatnonzero(stamps.take(keys) == 0)
            keys = keys.take(unvisited)
            stamps[keys] = unvisited + 1
            unvisited = unvisited[stamps.take(keys) == unvisited + 1]  # the last write removes duplicates
            balls = balls.take(unvisited)
            vertices = vertices.take(unvisited)
            distances = compute_norms(positions.take(vertices, 0) - positions.take(starts.take(balls), 0))
            is_inside = distances - margins.take(vertices) < radii.take(balls)
            balls = balls[is_inside]
            vertices = vertices[is_inside]
            pairs.append((balls, vertices, distances[is_inside]))
            rows, ranks = expand_counts(degrees.take(vertices))
            balls = balls.take(rows)
            vertices = graph.indices.take(graph.indptr.take(vertices).take(rows) + ranks)
    balls, vertices, distances = map(np.concatenate, zip(*pairs, strict=True))
    order = balls.argsort(kind="stable")
    return balls[order], vertices[order], distances[order]


def build_deformation_graph(
    clusters: SurfaceClusters, attachments: Array, spacings: Array
) -> DeformationGraph:
    """Build the graph, with nodes selected from `clusters` by Poisson disk sampling along the surface.

    Args:
        clusters: The surface.
        attachments: (E, 2) clusters of different components. Nodes extend only from the larger component
            to the smaller, so teeth do not couple the two lips in contact with them.
        spacings: (C,) the minimum distance between nodes at each cluster.
    """
    labels = clusters.component_labels
    ranks = np.argsort(-np.bincount(labels, clusters.areas), kind="stable").argsort()[labels]
    arcs = np.take_along_axis(attachments, ranks[attachments].argsort(1), 1)
    shape = clusters.cluster_count, clusters.cluster_count
    edges = np.vstack([clusters.edges, find_thin_walls(clusters)])
    attachment_graph = csr_array((np.ones(len(arcs)), tuple(arcs.T)), shape)
    graph = build_adjacency_matrix(edges, clusters.cluster_count) + attachment_graph
    all_clusters = np.arange(clusters.cluster_count)
    disks, members, distances = _flood_fill_balls(
        graph, clusters.centers, all_clusters, spacings, np.zeros(clusters.cluster_count)
    )
    disk_starts = np.searchsorted(disks, np.arange(clusters.cluster_count + 1))
    # Large components and small disks come first. A sweep along one axis packs equal disks evenly.
    size_classes = np.rint(2 * np.log2(spacings / spacings.max()))
    is_covered = np.zeros(clusters.cluster_count, bool)
    selected = []
    for cluster in np.lexsort((clusters.centers @ SORT_DIRECTION, size_classes, ranks)).tolist():
        if not is_covered[cluster]:
            selected.append(cluster)
            is_covered[members[disk_starts[cluster] : disk_starts[cluster + 1]]] = True
    node_clusters = np.array(selected)

    covering_radii = np.maximum.reduceat(distances + clusters.radii[members], disk_starts[:-1])
    radii = np.maximum(SUPPORT_RATIO * spacings, covering_radii)[node_clusters]
    nodes, members, distances = _flood_fill_balls(
        graph, clusters.centers, node_clusters, radii, 0.8 * clusters.radii
    )
    order = np.lexsort((distances / radii[nodes], members))
    rows, ranks = expand_counts(np.bincount(members, minlength=clusters.cluster_count))
    cluster_nodes = np.full((clusters.cluster_count, ranks.max() + 1), len(radii), np.int32)
    cluster_nodes[rows, ranks] = nodes[order]
    cluster_nodes = np.ascontiguousarray(cluster_nodes[:, :MAX_NODES_PER_CLUSTER])
    return DeformationGraph(clusters.centers[node_clusters], radii, node_clusters, cluster_nodes)


def find_creases(clusters: SurfaceClusters, outward: Array) -> Array:
    """Return a mask (C,) of the `clusters` that face another of the same component within one cluster size.

    `outward` (C, 3) are approximate outward directions.
    """
    normals = clusters.normals * np.sign(compute_dot_products(clusters.normals, outward))[:, None]
    pairs = KDTree(clusters.centers).query_pairs(clusters.sizes.max(), output_type="ndarray")
    first, second = pairs.T
    offsets = clusters.centers[second] - clusters.centers[first]
    is_facing = compute_dot_products(normals[first], offsets) > 0
    is_facing &= compute_dot_products(normals[second], offsets) < 0
    is_facing &= compute_dot_products(normals[first], normals[second]) < -0.5
    is_facing &= clusters.component_labels[first] == clusters.component_labels[second]
    return np.isin(np.arange(clusters.cluster_count), pairs[is_facing])

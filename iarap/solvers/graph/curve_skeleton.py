"""A curve skeleton: the widest paths through the medial spheres, from each extremity to the trunk."""

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_norms, segment_argmin, segment_max
from iarap.geometry.graphs import (
    build_adjacency_matrix,
    build_laplacian,
    compute_edge_lengths,
    deduplicate_edges,
    factorize_matrix,
    label_components,
    list_tree_edges,
)
from iarap.solvers.graph.attachments import compute_distance_bounds
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.medial_spheres import MedialSpheres
from iarap.solvers.graph.settings import GraphSettings

MAX_BRANCH_COUNT = 48
NEIGHBOR_COUNT = 8
CENTRALITY_SAMPLE_COUNT = 24  # clusters from which the mean distance of a root is measured
MIN_PERSISTENCE = 2.0  # of an extremity, in clusters
SMOOTHING_WIDTH = 0.35  # in local radii


class CurveSkeleton(NamedTuple):
    """A forest with one tree for each body. Parents precede their children."""

    positions: Array  # (N, 3)
    radii: Array  # (N,)
    parents: Array  # (N,) -1 at a root
    cluster_nodes: Array  # (C,) the node that each surface cluster belongs to

    @property
    def edges(self) -> Array:
        return list_tree_edges(self.parents)

    def build_graph(self) -> csr_array:
        """Return the adjacency matrix (N, N), weighted by length."""
        return build_adjacency_matrix(
            self.edges, len(self.radii), compute_edge_lengths(self.positions, self.edges) + 1e-6
        )

    def change_roots(self, roots: Array) -> CurveSkeleton:
        """Return the same forest rerooted at `roots`, which has one node index for each tree."""
        depths, parents, _ = dijkstra(
            self.build_graph(), indices=roots, min_only=True, return_predecessors=True
        )
        order = depths.argsort(kind="stable")
        ranks = order.argsort()
        parents = np.where(parents < 0, -1, ranks[parents.clip(0)])[order]
        return CurveSkeleton(self.positions[order], self.radii[order], parents, ranks[self.cluster_nodes])


def _find_path_roots(successors: Array, steps: Array) -> tuple[Array, Array]:
    """Return the fixed points (N,) of `successors` (N,), and the sum of `steps` (N,) along each path."""
    for _ in range(len(successors).bit_length()):
        steps = steps + steps[successors]
        successors = successors[successors]
    return successors, steps


def compute_persistence(edges: Array, values: Array) -> Array:
    """Return the persistence (N,) of each local maximum of `values` (N,) on the graph `edges`, else 0."""
    indices = np.arange(len(values))
    arcs = np.vstack([edges, edges[:, ::-1], np.c_[indices, indices]])
    ranks = values.argsort(kind="stable").argsort()
    highest_neighbors = arcs[segment_argmin(arcs[:, 0], -ranks[arcs[:, 1]]), 1]
    peaks = _find_path_roots(highest_neighbors, np.zeros_like(values))[0]
    persistence = np.where(peaks == indices, values, 0)
    ridges = edges[peaks[edges[:, 0]] != peaks[edges[:, 1]]]
    peak_pairs, pair_indices = deduplicate_edges(peaks[ridges])
    saddles = segment_max(pair_indices, values[ridges].min(1))
    basins = DisjointSet(np.unique(peak_pairs).tolist())
    summits = {peak: peak for peak in basins}
    for index in np.argsort(-saddles, kind="stable"):
        first, second = peak_pairs[index].tolist()
        lower, higher = sorted((summits[basins[first]], summits[basins[second]]), key=ranks.__getitem__)
        if basins.merge(first, second):
            persistence[lower] = values[lower] - saddles[index]
            summits[basins[first]] = higher
    return persistence


def _connect_coincident_spheres(clusters: SurfaceClusters, spheres: MedialSpheres, edges: Array) -> Array:
    """Return `edges` (E, 2) plus edges through the solid between `clusters` whose `spheres` nearly coincide.

    Pairs at a geodesic distance of 6 radii or more are interpenetrating parts, and are excluded.
    """
    distances, neighbors = KDTree(spheres.centers).query(
        spheres.centers, np.arange(1, min(NEIGHBOR_COUNT, clusters.cluster_count) + 1)
    )
    pairs = np.c_[np.arange(clusters.cluster_count).repeat(neighbors.shape[1]), neighbors.ravel()]
    radii = spheres.radii[pairs].min(1)
    edge_lengths = compute_edge_lengths(clusters.centers, edges) + 1e-6
    geodesics = compute_distance_bounds(edges, edge_lengths, clusters.cluster_count, pairs)
    is_coincident = (distances.ravel() < radii / 2) & (geodesics < 6 * radii) & (pairs[:, 0] != pairs[:, 1])
    return deduplicate_edges(np.vstack([edges, pairs[is_coincident]]))[0]


def _compute_edge_widths(spheres: MedialSpheres, edges: Array, size: float) -> Array:
    """Return the width (E,) of each of `edges`, from the `spheres` at its endpoints.

    It is the geometric mean of their mean radius and the radius of their intersection circle.
    """
    distances = compute_edge_lengths(spheres.centers, edges) + 1e-3 * size
    small, large = np.sort(spheres.radii[edges], 1).T
    offsets = ((distances**2 + small**2 - large**2) / (2 * distances)).clip(0)
    circle_radii = np.sqrt((small**2 - offsets**2).clip(0))
    circle_radii = np.maximum(circle_radii, np.maximum(0.25 * small, 0.3 * size))
    return np.sqrt(circle_radii * (small + large) / 2)


def _trace_branches(
    costs: csr_array,
    spheres: MedialSpheres,
    roots: Array,
    is_extremity: Array,
    protrusion: float,
    size: float,
) -> CurveSkeleton:
    """Grow a skeleton from `roots` along shortest paths in the graph `costs`.

    Each iteration connects the cluster in `is_extremity` (C,) that protrudes most beyond `protrusion` radii
    of the skeleton, until none does by at least `size`.
    """
    indices = np.arange(len(is_extremity))
    nodes = roots.tolist()
    parents = [-1] * len(nodes)
    node_indices = np.full(len(indices), -1)
    node_indices[roots] = np.arange(len(roots))
    for branch_count in range(MAX_BRANCH_COUNT + 1):
        _, predecessors, sources = dijkstra(costs, indices=nodes, min_only=True, return_predecessors=True)
        predecessors = np.where(predecessors < 0, indices, predecessors)
        step_lengths = compute_norms(spheres.centers - spheres.centers[predecessors])
        chord_lengths = compute_norms(spheres.centers - spheres.centers[sources])
        path_lengths = np.minimum(_find_path_roots(predecessors, step_lengths)[1], 1.5 * chord_lengths)
        scores = path_lengths + spheres.radii - protrusion * spheres.radii[sources]
        scores[~is_extremity | (node_indices >= 0)] = 0
        if scores.max() < size or branch_count == MAX_BRANCH_COUNT:
            break
        path = [scores.argmax()]
        while node_indices[predecessors[path[-1]]] < 0:
            path.append(predecessors[path[-1]])
        for cluster in reversed(path):
            parents.append(node_indices[predecessors[cluster]])
            node_indices[cluster] = len(nodes)
            nodes.append(cluster)
    return CurveSkeleton(
        spheres.centers[nodes], spheres.radii[nodes], np.array(parents), node_indices[sources]
    )


def _smooth_curves(skeleton: CurveSkeleton, size: float) -> CurveSkeleton:
    """Smooth the positions and radii of `skeleton` by a screened Poisson solve that anchors the leaves."""
    edges = skeleton.edges
    count = len(skeleton.radii)
    edge_lengths = compute_edge_lengths(skeleton.positions, edges) + 0.05 * size
    masses = np.bincount(edges.ravel(), edge_lengths.repeat(2), count) / 2 + 1e-6
    masses[np.bincount(edges.ravel(), minlength=count) == 1] *= 20
    conductances = (SMOOTHING_WIDTH * skeleton.radii[edges].mean(1)) ** 2 / edge_lengths
    laplacian = build_laplacian(edges, count, conductances)
    solve = factorize_matrix(laplacian + diags_array(masses))
    values = solve(masses[:, None] * np.c_[skeleton.positions, skeleton.radii])
    return skeleton._replace(positions=values[:, :3], radii=values[:, 3])


def _find_tree_medians(skeleton: CurveSkeleton) -> Array:
    """Return the node of each tree of `skeleton` with the minimum area-weighted mean distance to the others.

    It lies in the trunk.
    """
    graph = skeleton.build_graph()
    distances = np.nan_to_num(dijkstra(graph), posinf=0)
    tree_labels = label_components(skeleton.edges, len(distances))
    return segment_argmin(tree_labels, distances @ (graph.sum(1) * skeleton.radii))


def extract_curve_skeleton(
    clusters: SurfaceClusters, spheres: MedialSpheres, attachments: Array, settings: GraphSettings
) -> CurveSkeleton:
    """Extract the curve skeleton of `clusters` from their medial `spheres`.

    The cost of an edge is `length / width ** settings.centrality`. Shortest paths thus follow the medial
    axis, and avoid narrow contacts such as a hand that is fused to a hip.

    Args:
        clusters: The surface.
        spheres: Its medial spheres.
        attachments: (E, 2) clusters that connect its components.
        settings: The solver's settings.
    """
    size = clusters.sizes.max()
    surface_edges = np.vstack([clusters.edges, attachments])
    edges = _connect_coincident_spheres(clusters, spheres, surface_edges)
    medial_lengths = compute_edge_lengths(spheres.centers, edges) + 0.02 * size

    quantiles = (np.arange(CENTRALITY_SAMPLE_COUNT) + 0.5) / CENTRALITY_SAMPLE_COUNT * clusters.areas.sum()
    samples = np.searchsorted(clusters.areas.cumsum(), quantiles)
    medial_graph = build_adjacency_matrix(edges, clusters.cluster_count, medial_lengths)
    distances = dijkstra(medial_graph, indices=samples)
    mean_distances = np.minimum(distances, 10).mean(0) + 1e-6
    roots = segment_argmin(label_components(edges, clusters.cluster_count), mean_distances**2 / spheres.radii)

    mixed_lengths = medial_lengths + compute_edge_lengths(clusters.centers, edges) / 2
    mixed_graph = build_adjacency_matrix(edges, clusters.cluster_count, mixed_lengths)
    depths = dijkstra(mixed_graph, indices=roots, min_only=True)
    is_extremity = compute_persistence(surface_edges, depths + spheres.radii) > MIN_PERSISTENCE * size

    costs = medial_lengths / _compute_edge_widths(spheres, edges, size) ** settings.centrality
    cost_graph = build_adjacency_matrix(edges, clusters.cluster_count, costs)
    skeleton = _trace_branches(cost_graph, spheres, roots, is_extremity, settings.protrusion, size)
    skeleton = _smooth_curves(skeleton, size)
    return skeleton.change_roots(_find_tree_medians(skeleton))

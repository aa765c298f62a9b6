"""The solved graph as a map of all space, with its rigid components, its background and its point locator."""

from typing import NamedTuple

import igl
import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_norms, segment_max, segment_mean, subsample_rows
from iarap.geometry.graphs import build_adjacency_matrix
from iarap.geometry.mesh.core import Mesh, remove_unreferenced_vertices
from iarap.geometry.transforms.rigid import fit_rotations
from iarap.runtime.parallel import map_items_on_threads
from iarap.solvers.graph.deformation_graph import DeformationGraph, blend_displacements
from iarap.solvers.graph.precomputation import Precomputation
from iarap.solvers.graph.solver import find_detached_points

MAX_EXACT_FACES = 300_000  # for a larger mesh, the proxy decides which part a point belongs to
NEIGHBOR_COUNT = 24
POINT_CHUNK_SIZE = 1 << 13
BACKGROUND_SAMPLE_COUNT = 1000


class SurfaceMap(NamedTuple):
    """A map of space in canonical coordinates.

    Its cells are the surface clusters, followed by the cells of detached handle points and the background.
    """

    graph: DeformationGraph
    coefficients: Array  # (4 J, 3)
    cell_centers: Array  # (C, 3)


class PointLocator(NamedTuple):
    """A labeled mesh that assigns a point to a cell where the nearest cell center is ambiguous."""

    is_ambiguous: Array  # (C,)
    surface: Mesh  # around the ambiguous cells, in input coordinates
    labels: Array  # (V,) the cell of each of its vertices


def _append_nodes(
    surface_map: SurfaceMap,
    centers: Array,
    radii: Array,
    jacobians: Array,
    positions: Array,
    cells: Array,
    cell_nodes: Array,
) -> SurfaceMap:
    """Return `surface_map` with N more nodes, which have `jacobians` (N, 3, 3) and `positions` (N, 3).

    The node list of each of `cells` (M,) is replaced by its new node in `cell_nodes` (M,). These cells need
    not have a node list yet.
    """
    graph = surface_map.graph
    count = graph.node_count + len(radii)
    lists = np.full((len(surface_map.cell_centers), graph.cluster_nodes.shape[1]), count, np.int32)
    lists[: len(graph.cluster_nodes)] = np.where(
        graph.cluster_nodes < graph.node_count, graph.cluster_nodes, count
    )
    lists[cells] = count
    lists[cells, 0] = graph.node_count + cell_nodes
    added = DeformationGraph(centers, radii, np.full(len(radii), -1), lists)
    coefficients = np.vstack([surface_map.coefficients, added.compute_coefficients(jacobians, positions)])
    node_clusters = np.append(graph.node_clusters, added.node_clusters)
    graph = DeformationGraph(
        np.vstack([graph.centers, centers]), np.append(graph.radii, radii), node_clusters, lists
    )
    return SurfaceMap(graph, coefficients, surface_map.cell_centers)


def _append_cells(surface_map: SurfaceMap, centers: Array) -> tuple[SurfaceMap, Array]:
    indices = len(surface_map.cell_centers) + np.arange(len(centers))
    return surface_map._replace(cell_centers=np.vstack([surface_map.cell_centers, centers])), indices


def _blend_jacobians(data: Precomputation, coefficients: Array, clusters: Array) -> Array:
    """Return the nodes' Jacobians (N, 3, 3), blended at the centers of `clusters` (N,)."""
    weights = data.graph.compute_weights(data.clusters.centers[clusters], clusters)
    linear = data.graph.compute_node_matrices(coefficients)[:, :3].reshape(-1, 9)
    return np.eye(3) + (weights @ linear).reshape(-1, 3, 3).mT


def _project_rigid_components(
    surface_map: SurfaceMap, data: Precomputation, coefficients: Array
) -> SurfaceMap:
    """Add one node per component in `data.is_rigid`, with its best-fit rigid motion under `coefficients`."""
    clusters = data.clusters
    indices = np.flatnonzero(data.is_rigid[clusters.component_labels])
    if not len(indices):
        return surface_map
    labels = np.unique(clusters.component_labels[indices], return_inverse=True)[1]
    areas = clusters.areas[indices]
    rest = clusters.centers[indices]
    posed = rest + data.operators.cluster_matrix[indices] @ coefficients
    centers = segment_mean(labels, rest, areas)
    positions = segment_mean(labels, posed, areas)
    offsets = rest - centers[labels]
    covariances = (posed - positions[labels])[:, :, None] * offsets[:, None]
    # The Jacobians decide the rotation of a component that has too few clusters to do so.
    covariances += areas[:, None, None] * _blend_jacobians(data, coefficients, indices)
    rotations = fit_rotations(segment_mean(labels, covariances, areas))
    radii = 2 * segment_max(labels, compute_norms(offsets) + clusters.radii[indices])
    return _append_nodes(surface_map, centers, radii, rotations, positions, indices, labels)


def _add_detached_points(surface_map: SurfaceMap, data: Precomputation, coefficients: Array) -> SurfaceMap:
    """Add a cell and a node to `surface_map` for each detached handle point, to map it to its target."""
    is_detached = find_detached_points(data)
    if not is_detached.any():
        return surface_map
    points = data.points.positions[is_detached]
    clusters = data.points.clusters[is_detached]
    carriers = data.clusters.centers[clusters]
    offsets = points - carriers
    positions = points + data.graph.build_displacement_matrix(carriers, clusters, offsets) @ coefficients
    jacobians = _blend_jacobians(data, coefficients, clusters)
    surface_map, cells = _append_cells(surface_map, points)
    radii = compute_norms(offsets)
    return _append_nodes(surface_map, points, radii, jacobians, positions, cells, np.arange(len(cells)))


def _add_background(surface_map: SurfaceMap, data: Precomputation) -> SurfaceMap:
    """Add cells on `data.background`, including its points nearest the surface, with one identity node."""
    if not len(data.background.faces):
        return surface_map
    vertices, faces = data.background.transform_vertices(data.frame.canonicalize_points)
    queries = subsample_rows(data.clusters.centers, BACKGROUND_SAMPLE_COUNT)
    nearest = igl.point_mesh_squared_distance(queries, vertices, faces.astype(np.int64))[2]
    centers = np.unique(np.vstack([nearest, subsample_rows(vertices, BACKGROUND_SAMPLE_COUNT)]), axis=0)
    surface_map, cells = _append_cells(surface_map, centers)
    center = centers.mean(0, keepdims=True)
    radius = 2 * compute_norms(vertices - center).max(keepdims=True) + data.clusters.sizes.max()
    return _append_nodes(
        surface_map, center, radius, np.eye(3)[None], center, cells, np.zeros(len(cells), int)
    )


def build_surface_map(data: Precomputation, coefficients: Array) -> SurfaceMap:
    """Extend the solved `coefficients` (4 J, 3) to a `SurfaceMap`. Any background cells are last."""
    surface_map = SurfaceMap(data.graph, coefficients, data.clusters.centers)
    surface_map = _project_rigid_components(surface_map, data, coefficients)
    surface_map = _add_detached_points(surface_map, data, coefficients)
    return _add_background(surface_map, data)


def transform_vertices(data: Precomputation, surface_map: SurfaceMap, vertices: Array) -> Array:
    """Return the posed input `vertices` (V, 3). Each follows its cluster, even where two parts touch.

    A vertex without a cluster stays at rest.
    """
    graph = surface_map.graph
    matrices = graph.compute_node_matrices(surface_map.coefficients) @ (data.frame.scale * data.frame.axes)
    posed = np.empty((len(vertices), 3))

    def transform_chunk(start: int) -> None:
        rows = slice(start, start + POINT_CHUNK_SIZE)
        clusters = data.vertex_clusters[rows]
        points = data.frame.canonicalize_points(vertices[rows]) * (clusters >= 0)[:, None]
        displacements = blend_displacements(graph.compute_weights(points, clusters), matrices, points)
        posed[rows] = vertices[rows] + displacements * (clusters >= 0)[:, None]

    map_items_on_threads(transform_chunk, range(0, len(vertices), POINT_CHUNK_SIZE))
    return posed


def _find_ambiguous_cells(data: Precomputation, surface_map: SurfaceMap) -> Array:
    """Return a mask (C,) of the cells of `surface_map` that overlap a cell with different nodes.

    The center of such a cell may be the nearest center to a point of the other cell.
    """
    graph, _, centers = surface_map
    count = len(centers)
    radii = np.pad(data.clusters.radii, (0, count - data.clusters.cluster_count), "median")
    distances, neighbors = KDTree(centers).query(centers, np.arange(1, NEIGHBOR_COUNT + 1))
    cells, ranks = np.nonzero(distances < 2 * radii[:, None])
    neighbors = neighbors[cells, ranks]
    entries = np.arange(count).repeat(graph.cluster_nodes.shape[1]), graph.cluster_nodes.ravel()
    is_listed = csr_array((np.ones(graph.cluster_nodes.size), entries), (count, graph.node_count + 1))[:, :-1]
    weights = graph.compute_weights(centers, np.arange(count))
    shared_weights = weights[cells].multiply(is_listed[neighbors]).sum(1)
    return np.bincount(np.append(cells, neighbors), np.tile(shared_weights < 0.9, 2), count) > 0


def build_point_locator(data: Precomputation, surface_map: SurfaceMap, mesh: Mesh) -> PointLocator:
    """Build a `PointLocator` from the faces of `mesh` around the ambiguous cells of `surface_map`."""
    clusters = data.clusters
    is_ambiguous = _find_ambiguous_cells(data, surface_map)
    is_needed = is_ambiguous[: clusters.cluster_count].copy()
    neighbors = build_adjacency_matrix(clusters.edges, clusters.cluster_count)
    for _ in range(2):
        is_needed |= neighbors @ is_needed > 0
    if len(mesh.faces) <= MAX_EXACT_FACES:
        labels = data.vertex_clusters
    else:
        mesh = clusters.fine.mesh.transform_vertices(data.frame.decanonicalize_points)
        labels = clusters.labels
    is_needed = np.append(is_needed, False)[labels]
    surface, indices = remove_unreferenced_vertices(
        Mesh(mesh.vertices, mesh.faces[is_needed[mesh.faces].any(1)])
    )
    labels = labels[indices]
    if len(data.background.faces):
        vertices, faces = data.background
        surface = Mesh(
            np.vstack([surface.vertices, vertices]), np.vstack([surface.faces, faces + len(labels)])
        )
        labels = np.append(labels, np.full(len(vertices), len(is_ambiguous) - 1))
    return PointLocator(is_ambiguous & bool(len(surface.faces)), surface, labels)

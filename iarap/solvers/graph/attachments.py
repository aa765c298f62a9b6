"""Attachments: edges between connected components in contact, which join them into one body."""

from itertools import permutations
from typing import NamedTuple

import igl
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_norms, segment_argmin, segment_max
from iarap.geometry.graphs import (
    build_adjacency_matrix,
    compute_edge_lengths,
    deduplicate_edges,
    label_components,
)
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.handle_points import HandlePoints
from iarap.solvers.graph.medial_spheres import MedialSpheres

CONTACT_DISTANCE = 1.8  # in clusters
LANDMARK_COUNT = 24
# An attachment grows in rounds, over contacts with at least these overlaps of their medial spheres.
GROWTH_OVERLAPS = (0.4, 0.4, 0.0, 0.4, 0.4, 0.4, 0.0)
COAXIAL_OVERLAP = 0.6  # of two components that form one tube, as a hand and a cuff do
MAX_PENETRATION_TESTS = 64
SAME_HANDLE_FACTOR = 100.0  # on the strength of a contact within one moving handle


class _Contacts(NamedTuple):
    edges: Array  # (E, 2) nearby clusters of different components
    overlaps: Array  # (E,) from 1 for equal medial spheres to 0 for disjoint ones
    strengths: Array  # (E,) the evidence for an attachment


class _ComponentHandles(NamedTuple):
    has_handle: Array  # (K,) whether a handle is on each component
    has_relative_motion: Array  # (K,) whether both a moving handle and another one are


def compute_distance_bounds(edges: Array, edge_lengths: Array, count: int, pairs: Array) -> Array:
    """Return lower bounds (N,) on the graph distances of `pairs`, by the triangle inequality on landmarks.

    Args:
        edges: (E, 2) the graph.
        edge_lengths: (E,) their lengths.
        count: The number of vertices.
        pairs: (N, 2) the vertices whose distances are bounded.
    """
    landmarks = np.linspace(0, count - 1, LANDMARK_COUNT).astype(int)
    distances = dijkstra(build_adjacency_matrix(edges, count, edge_lengths), indices=landmarks).T
    distances = np.minimum(distances, 1e3).astype(np.float32, order="C")
    return np.abs(distances[pairs[:, 0]] - distances[pairs[:, 1]]).max(1)


def _find_contacts(clusters: SurfaceClusters, spheres: MedialSpheres) -> _Contacts:
    """Pair each of `clusters` with the nearest cluster of each other component within `CONTACT_DISTANCE`."""
    size = clusters.sizes.max()
    labels = clusters.component_labels
    pairs = KDTree(clusters.centers).query_pairs(CONTACT_DISTANCE * size, output_type="ndarray")
    pairs = pairs[labels[pairs[:, 0]] != labels[pairs[:, 1]]]
    pairs = np.vstack([pairs, pairs[:, ::-1]])
    groups = np.unique(pairs[:, 0] * clusters.cluster_count + labels[pairs[:, 1]], return_inverse=True)[1]
    edges = deduplicate_edges(pairs[segment_argmin(groups, compute_edge_lengths(clusters.centers, pairs))])[0]
    overlaps = (1 - compute_edge_lengths(spheres.centers, edges) / spheres.radii[edges].sum(1)).clip(0)
    proximities = 1 / (1 + (compute_edge_lengths(clusters.centers, edges) / size) ** 2)
    return _Contacts(edges, overlaps, (overlaps**2 + 0.01) * clusters.areas[edges].min(1) * proximities)


def _is_embedded(clusters: SurfaceClusters, contacts: Array, inner: int, outer: int) -> bool:
    """Return whether component `inner` is embedded in `outer`, rather than only in contact with it.

    It is if `contacts` (E, 2) include most of its clusters, if it is the smaller component and has an open
    boundary at `contacts`, or if it penetrates `outer`.
    """
    labels = clusters.component_labels
    indices = np.flatnonzero(labels == inner)
    if np.isin(indices, contacts).mean() > 0.6:
        return True
    is_smaller = clusters.areas[indices].sum() < clusters.areas[labels == outer].sum()
    if is_smaller and clusters.is_boundary[np.intersect1d(indices, contacts)].mean() > 0.1:
        return True
    vertices, faces = clusters.fine.mesh
    faces = faces[labels[clusters.labels[faces[:, 0]]] == outer]
    points = clusters.centers[indices]
    is_inside = np.abs(igl.fast_winding_number(vertices, faces, points)) > 0.5
    if not is_inside.any():
        return False
    depths = np.sqrt(igl.point_mesh_squared_distance(points[is_inside], vertices, faces)[0])
    return bool(depths.max() > 0.3 * clusters.sizes.max())


def _select_spanning_contacts(
    clusters: SurfaceClusters, contacts: _Contacts, handles: _ComponentHandles
) -> tuple[Array, Array]:
    """Select a maximum spanning forest of the components by `contacts.strengths` (Kruskal's algorithm).

    Two components that both have handles stay separate unless they are coaxial or one is embedded.

    Returns:
        The index of the strongest contact of each selected pair of components, and a mask (E,) of the
        contacts between components that stay separate.
    """
    pairs, pair_indices = deduplicate_edges(clusters.component_labels[contacts.edges])
    best_contacts = segment_argmin(pair_indices, -contacts.strengths)
    groups = DisjointSet(range(len(handles.has_handle)))
    selected = []
    test_count = 0
    for index in np.argsort(-np.bincount(pair_indices, contacts.strengths), kind="stable"):
        first, second = pairs[index].tolist()
        if groups.connected(first, second):
            continue
        members = [list(groups.subset(first)), list(groups.subset(second))]
        are_independent = handles.has_handle[[first, second]].all() or (
            all(handles.has_handle[group].any() for group in members)
            and any(handles.has_relative_motion[group].any() for group in members)
        )
        if are_independent and test_count < MAX_PENETRATION_TESTS:
            test_count += 1
            edges = contacts.edges[pair_indices == index]
            is_coaxial = np.quantile(contacts.overlaps[pair_indices == index], 0.75) > COAXIAL_OVERLAP
            orderings = permutations((first, second))
            if not (is_coaxial or any(_is_embedded(clusters, edges, *pair) for pair in orderings)):
                continue
        groups.merge(first, second)
        selected.append(best_contacts[index])
    is_separate = np.array([not groups.connected(*pair) for pair in pairs.tolist()], bool)
    return np.array(selected, int), is_separate[pair_indices]


def _find_abutting_contacts(
    clusters: SurfaceClusters, spheres: MedialSpheres, contacts: _Contacts, seeds: Array
) -> Array:
    """Return a mask (E,) of the `contacts` within one sphere diameter of their pair's entry in `seeds`."""
    pair_indices = deduplicate_edges(clusters.component_labels[contacts.edges])[1]
    pair_seeds = np.full(pair_indices.max() + 1, -1)
    pair_seeds[pair_indices[seeds]] = seeds
    seed_indices = pair_seeds[pair_indices]
    midpoints = clusters.centers[contacts.edges].mean(1)
    diameters = 2 * spheres.radii[contacts.edges].min(1)
    diameters = segment_max(pair_indices, diameters)[pair_indices]
    return (seed_indices >= 0) & (compute_norms(midpoints - midpoints[seed_indices]) < diameters)


def _grow_attachments(
    clusters: SurfaceClusters, spheres: MedialSpheres, contacts: _Contacts, seeds: Array
) -> Array:
    """Return a mask (E,) of the `contacts` that close only short cycles, by region growing from `seeds`.

    A sleeve is thus attached all along its arm, whereas a hand on a hip would close a long cycle.
    """
    size = clusters.sizes.max()
    radii = spheres.radii[contacts.edges].min(1)
    is_touching = (contacts.overlaps < 0.15) & (radii > size)
    is_touching &= ~_find_abutting_contacts(clusters, spheres, contacts, seeds)
    is_attached = np.isin(np.arange(len(radii)), seeds)
    for min_overlap in GROWTH_OVERLAPS:
        edges = np.vstack([clusters.edges, contacts.edges[is_attached]])
        edge_lengths = compute_edge_lengths(spheres.centers, edges) + 0.2 * size
        distances = compute_distance_bounds(edges, edge_lengths, clusters.cluster_count, contacts.edges)
        is_attached |= (distances < 4 * size + 2 * radii) & (contacts.overlaps >= min_overlap) & ~is_touching
    return is_attached


def _attach_floating_groups(clusters: SurfaceClusters, edges: Array, is_constrained: Array) -> Array:
    """Extend `edges` (E, 2) to connect every cluster to one in `is_constrained` (C,), nearest first."""
    while True:
        groups = label_components(np.vstack([clusters.edges, edges]), clusters.cluster_count)
        is_connected = np.isin(groups, groups[is_constrained])
        if is_connected.all() or not is_connected.any():
            return edges
        connected = np.flatnonzero(is_connected)
        floating = np.flatnonzero(~is_connected)
        distances, nearest = KDTree(clusters.centers[connected]).query(clusters.centers[floating])
        closest = segment_argmin(groups[floating], distances)
        closest = closest[distances[closest] <= 2 * distances.min()]
        edges = np.vstack([edges, np.c_[floating[closest], connected[nearest[closest]]]])


def find_attachments(
    clusters: SurfaceClusters, spheres: MedialSpheres, points: HandlePoints, is_moving: Array
) -> Array:
    """Return pairs of clusters (E, 2) of different components that move together.

    Args:
        clusters: The surface.
        spheres: Its medial spheres.
        points: The handle points. A contact is strengthened within one moving handle, and removed between
            two handles if either moves.
        is_moving: (H,) whether each handle moves.
    """
    labels = clusters.component_labels
    if not labels.any():
        return np.zeros((0, 2), int)
    cluster_handles = points.label_clusters(clusters.cluster_count)
    contacts = _find_contacts(clusters, spheres)
    first, second = cluster_handles[contacts.edges.T]
    has_two_handles = (first != second) & (first >= 0) & (second >= 0)
    is_pulled_apart = has_two_handles & (is_moving[first] | is_moving[second])
    is_moved_together = (first == second) & (first >= 0) & is_moving[first]
    contacts.strengths[is_moved_together] *= SAME_HANDLE_FACTOR
    contacts = _Contacts(*(column[~is_pulled_apart] for column in contacts))

    edges = contacts.edges
    if len(edges):
        is_on_component = np.zeros((len(is_moving), labels.max() + 1), bool)
        is_on_component[points.handle_indices, labels[points.clusters]] = True
        is_bent = (is_on_component.sum(0) > 1) & is_on_component[is_moving].any(0)
        handles = _ComponentHandles(is_on_component.any(0), is_bent)
        seeds, is_separate = _select_spanning_contacts(clusters, contacts, handles)
        edges = edges[_grow_attachments(clusters, spheres, contacts, seeds) & ~is_separate]
    return _attach_floating_groups(clusters, edges, cluster_handles >= 0)

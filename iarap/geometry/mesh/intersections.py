"""Detection and measurement of the self-intersections that a pose adds to a mesh."""

import igl
import numpy as np
from igl.predicates import find_self_intersections
from scipy.spatial import KDTree

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, normalize_rows, subsample_rows
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.graphs import encode_edges, label_components, list_half_edges
from iarap.geometry.mesh.core import (
    Mesh,
    compute_area_vectors,
    compute_max_edge_lengths,
    estimate_edge_length,
    remove_unreferenced_vertices,
)
from iarap.geometry.mesh.queries import find_faces_near_points, transfer_points
from iarap.geometry.mesh.topology import find_first_coincident_points
from iarap.geometry.spatial import build_kd_tree

MAX_EXHAUSTIVE_FACES = 20_000  # in a larger mesh, only faces that have approached another part are tested
NEIGHBOR_COUNT = 6
NEW_NEIGHBOR_DISTANCE_RATIO = 1.5  # of a neighbor's rest distance to the radius of the posed neighborhood
LARGE_FACE_EDGE_RATIO = 6  # of a face's longest edge to the typical edge length
DEGENERATE_AREA_RATIO = 1e-9  # of a face's area to the square of its longest edge
MAX_FACE_PAIRS = 2000  # intersecting pairs are subsampled to this many
# Parts that approach by less than this fraction of the diagonal, and less than two edge lengths, only touch.
CONTACT_TOLERANCE = 0.02
MAX_INTERSECTION_DRIFT = 0.05  # as a fraction of the diagonal: how far a rest intersection may move


def find_intersecting_faces(mesh: Mesh) -> Array:
    """Return the index pairs (P, 2), lower first, of the intersecting nondegenerate faces of `mesh`."""
    edge_lengths = compute_max_edge_lengths(mesh)
    areas = compute_norms(compute_area_vectors(mesh.vertices[mesh.faces]))
    valid_indices = np.flatnonzero(areas > DEGENERATE_AREA_RATIO * edge_lengths**2)
    if len(valid_indices) < 2:
        return np.empty((0, 2), int)
    vertices = np.ascontiguousarray(mesh.vertices, float)
    faces = mesh.faces[valid_indices].astype(np.int64)
    pairs = valid_indices[find_self_intersections(vertices, faces)[1].reshape(-1, 2)]
    pairs = np.unique(np.sort(pairs, 1), axis=0)  # libigl's order depends on thread scheduling
    return np.take_along_axis(pairs, edge_lengths[pairs].argsort(1), 1)


def _mask_new_neighbors(rest: Array, posed: Array) -> Array:
    """Return a mask (V,) of the vertices that are nearest neighbors in `posed` but not in `rest` (V, 3)."""
    queries = np.arange(0, len(posed), 2)
    distances, neighbors = build_kd_tree(posed).query(posed[queries], NEIGHBOR_COUNT)
    rest_distances = compute_norms(rest[neighbors] - rest[queries, None])
    is_new_neighbor = rest_distances > NEW_NEIGHBOR_DISTANCE_RATIO * distances[:, -1:]
    mask = np.zeros(len(posed), bool)
    mask[queries[is_new_neighbor.any(1)]] = True
    mask[neighbors[is_new_neighbor]] = True
    return mask


def _select_candidate_faces(rest: Mesh, posed: Array) -> Array:
    """Return the faces (M, 3) around vertices whose nearest neighbors in `posed` (V, 3) were distant at rest.

    This criterion excludes vertices that share one rigid motion. A large face can be intersected far from its
    corners, so large faces and the vertices near them are candidates too.
    """
    is_candidate = _mask_new_neighbors(rest.vertices, posed)
    edge_length = estimate_edge_length(rest)
    large_faces = rest.faces[compute_max_edge_lengths(rest) > LARGE_FACE_EDGE_RATIO * edge_length]
    if len(large_faces):
        squared_distances = igl.point_mesh_squared_distance(posed, posed, large_faces.astype(np.int64))[0]
        is_candidate |= squared_distances < edge_length**2

    def select_incident_faces() -> Array:
        a, b, c = rest.faces.T
        return rest.faces[is_candidate[a] | is_candidate[b] | is_candidate[c]]

    is_candidate[select_incident_faces()] = True  # adds the one-ring neighbors
    return select_incident_faces()


def _encode_component_pairs(components: Array, pairs: Array) -> Array:
    """Return a key (P,) for the two `components` (V,) of face `pairs` (P, 2, 3), or -1 if they are equal."""
    first, second = components[pairs[:, :, 0]].T
    return np.where(first == second, -1, encode_edges(first, second))


def _mask_rest_intersections(rest: Mesh, pairs: Array, rest_points: Array, radii: Array) -> Array:
    """Return a mask (P,) of the face `pairs` (P, 2, 3) that continue an intersection of the `rest` mesh.

    That intersection is within `radii` (P,) of both of the pair's `rest_points` (P, 2, 3). Alternatively, it
    is near one of them, and is between the same two connected components as the pair.
    """
    components = label_components(list_half_edges(rest.faces), len(rest.vertices))
    component_keys = _encode_component_pairs(components, pairs)
    spans_components = component_keys >= 0
    is_candidate = spans_components | (compute_norms(rest_points[:, 0] - rest_points[:, 1]) < 2 * radii)
    if not is_candidate.any():
        return is_candidate
    query_points = rest_points[is_candidate].reshape(-1, 3)
    nearby_faces = rest.faces[find_faces_near_points(rest, query_points, radii[is_candidate].max())]
    rest_pairs = nearby_faces[find_intersecting_faces(Mesh(rest.vertices, nearby_faces))]
    if not len(rest_pairs):
        return np.zeros_like(is_candidate)
    centroids = rest.vertices[rest_pairs[:, 0]].mean(1)
    nearest_centroids = centroids[build_kd_tree(centroids).query(rest_points.mean(1))[1]]
    is_near_both = compute_norms(rest_points - nearest_centroids[:, None]).max(1) < radii
    has_same_components = np.isin(component_keys, _encode_component_pairs(components, rest_pairs))
    return is_near_both | (spans_components & has_same_components)


def find_new_intersections(rest: Mesh, posed: Array) -> Array:
    """Return the pairs of faces (N, 2, 3) that intersect at the `posed` vertices (V, 3), but not at `rest`.

    Pairs that continue an intersection of `rest` are excluded, even if it has moved along the surface.
    """
    rest, vertex_indices = remove_unreferenced_vertices(
        Mesh(rest.vertices, find_first_coincident_points(rest.vertices)[rest.faces])
    )
    posed = posed[vertex_indices]
    faces = rest.faces if len(rest.faces) <= MAX_EXHAUSTIVE_FACES else _select_candidate_faces(rest, posed)
    pairs = faces[subsample_rows(find_intersecting_faces(Mesh(posed, faces)), MAX_FACE_PAIRS)]
    smaller_faces = pairs[:, 0]
    larger_faces = pairs[:, 1]

    # Map each intersection back to its rest position on both of its faces.
    first_points = rest.vertices[smaller_faces].mean(1)
    second_points = transfer_points(
        posed[smaller_faces].mean(1), posed[larger_faces], rest.vertices[larger_faces]
    )
    rest_points = np.stack([first_points, second_points], 1)
    rest_distances = compute_norms(second_points - first_points)

    edge_lengths = compute_max_edge_lengths(Mesh(rest.vertices, smaller_faces))
    diagonal = compute_bbox_diagonal(rest.vertices)
    is_new = rest_distances > np.minimum(2 * edge_lengths, CONTACT_TOLERANCE * diagonal)
    radii = np.minimum(2 * rest_distances, MAX_INTERSECTION_DRIFT * diagonal) + 2 * edge_lengths
    if is_new.any():
        is_new[is_new] = ~_mask_rest_intersections(rest, pairs[is_new], rest_points[is_new], radii[is_new])
    return vertex_indices[pairs[is_new]]


def _label_intersecting_parts(rest: Mesh, pairs: Array, vertex_indices: Array) -> Array:
    """Return labels (V,) that assign each of `vertex_indices` to the nearer part, 0 or 1, in `rest`.

    The parts are those that intersect in the face `pairs` (N, 2, 3), and part 0 contains the first face.
    Vertices that are not in `vertex_indices` have the label -1.
    """
    centroids = rest.vertices[pairs].mean(2)
    distances_to_first = compute_norms(centroids[:, 0] - centroids[0, 0])
    is_swapped = distances_to_first > compute_norms(centroids[:, 0] - centroids[0, 1])
    centroids[is_swapped] = centroids[is_swapped, ::-1]
    distances = [KDTree(centroids[:, part]).query(rest.vertices[vertex_indices])[0] for part in range(2)]
    labels = np.full(len(rest.vertices), -1)
    labels[vertex_indices] = distances[1] < distances[0]
    labels[pairs[0]] = [[0], [1]]
    return labels


def measure_penetration(rest: Mesh, posed: Array, pairs: Array) -> tuple[Array, float]:
    """Measure the largest intersection curve among the face `pairs` (N, 2, 3) at `posed` vertices (V, 3).

    Returns:
        One pair of its faces (2, 3), and its depth: the smaller of the distances by which one part extends to
        the two sides of the other part's surface.
    """
    centroids = posed[pairs[:, 0]].mean(1)
    spacing = 2 * np.median(compute_max_edge_lengths(Mesh(posed, pairs[:, 1])))
    curves = label_components(KDTree(centroids).query_pairs(spacing, output_type="ndarray"), len(centroids))
    is_member = curves == np.bincount(curves).argmax()
    pairs = pairs[is_member]
    center = centroids[is_member].mean(0)
    radius = 2 * compute_norms(centroids[is_member] - center).max() + spacing / 2
    nearby_indices = np.union1d(np.flatnonzero(compute_norms(posed - center) < radius), pairs)
    labels = _label_intersecting_parts(rest, pairs, nearby_indices)

    # Measure the heights of the vertices of part 0 over the faces of part 1.
    faces = rest.faces[(labels[rest.faces] == 1).any(1) & (labels[rest.faces] != 0).all(1)]
    faces = np.vstack([faces, pairs[0, 1]]).astype(np.int64)
    points = posed[np.append(np.flatnonzero(labels == 0), pairs[0, 0])]
    _, nearest_faces, nearest_points = igl.point_mesh_squared_distance(points, posed, faces)
    normals = normalize_rows(compute_area_vectors(posed[faces[nearest_faces]]))
    heights = compute_dot_products(points - nearest_points, normals)
    return pairs[0], float(max(min(heights.max(), -heights.min()), 0))

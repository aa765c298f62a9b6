"""The proxy mesh, which the solver uses instead of the input mesh.

It is welded and has a bounded face count. It contains only the posed connected components; the other
components stay at rest. Its coordinates are invariant to the input's position, orientation and scale.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from iarap.geometry.arrays import (
    Array,
    compute_diameters,
    iterate_chunks,
    segment_argmin,
    segment_mean,
    subsample_rows,
)
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.graphs import label_components, list_half_edges
from iarap.geometry.mesh.core import (
    Mesh,
    compute_max_edge_lengths,
    mask_referenced_vertices,
    sample_points_on_faces,
)
from iarap.geometry.mesh.queries import TriangleTree
from iarap.geometry.mesh.remeshing import TrackedMesh, cluster_vertices, compute_grid_keys
from iarap.geometry.mesh.topology import mask_boundary_vertices

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint


MAX_STATISTICS_SAMPLES = 500_000
SORT_DIRECTION = np.array([1.0, 0.371, 0.137])  # lies in no symmetry plane of the canonical frame
COORDINATE_STEP = 2.0**-26  # canonical coordinates are rounded to multiples of this
MAX_QUERY_POINTS = 256  # of a handle without vertices, to find its components
SURFACE_SAMPLE_COUNT = 20_000  # to measure the distances between components


class CanonicalFrame(NamedTuple):
    """A similarity transform to the principal axes of a shape, in which its bounding box has diagonal 1."""

    origin: Array  # (3,)
    axes: Array  # (3, 3) a rotation matrix, with one principal axis in each row
    scale: float

    @classmethod
    def from_points(cls, points: Array) -> Self:
        """Fit the frame to `points` (N, 3). The third moments choose the sign of each axis."""
        origin = points.mean(0)
        offsets = points - origin
        axes = np.linalg.eigh(offsets.T @ offsets)[1].T[::-1]
        coordinates = offsets @ axes.T
        moments = (coordinates * coordinates * coordinates).mean(0)
        axes = axes * np.where(moments < 0, -1.0, 1.0)[:, None]
        # The moment vanishes across a mirror plane, so handedness decides the sign of that axis.
        axes[np.abs(moments).argmin()] *= np.sign(np.linalg.det(axes))
        return cls(origin, axes, compute_bbox_diagonal(coordinates) or 1.0)

    def canonicalize_points(self, points: Array) -> Array:
        return (points - self.origin) @ (self.axes.T / self.scale)

    def decanonicalize_points(self, points: Array) -> Array:
        return points @ (self.axes * self.scale) + self.origin


def build_proxy(mesh: Mesh, max_faces: int, weld_distance: float) -> TrackedMesh:
    """Drop the unreferenced vertices of `mesh`, weld its seams, and decimate it, preserving connectivity.

    Args:
        mesh: The input mesh.
        max_faces: The approximate face count of the result, if `mesh` has more faces.
        weld_distance: Boundary vertices within this fraction of the median edge length are merged.
    """
    proxy = TrackedMesh.from_mesh(mesh)
    is_used = mask_referenced_vertices(mesh)
    if not is_used.all():
        proxy = proxy.select_vertices(np.flatnonzero(is_used))
    vertices, faces = proxy.mesh
    edge_lengths = compute_max_edge_lengths(Mesh(vertices, subsample_rows(faces, MAX_STATISTICS_SAMPLES)))
    edge_length = float(np.median(edge_lengths[edge_lengths > 0]))
    is_boundary = mask_boundary_vertices(proxy.mesh)
    if len(faces) > max_faces:
        frame = CanonicalFrame.from_points(subsample_rows(vertices, MAX_STATISTICS_SAMPLES))
        cube_size = edge_length / frame.scale * np.sqrt(len(faces) / max_faces)
        keys = [
            compute_grid_keys(frame.canonicalize_points(chunk), cube_size)
            for chunk in iterate_chunks(vertices)
        ]
        return proxy.merge_vertices(cluster_vertices(faces, np.concatenate(keys), is_boundary))
    boundary = np.flatnonzero(is_boundary)
    if not len(boundary):
        return proxy
    positions, position_indices = np.unique(vertices[boundary], axis=0, return_inverse=True)
    pairs = KDTree(positions).query_pairs(weld_distance * edge_length, output_type="ndarray")
    labels = len(positions) + np.arange(len(vertices))
    labels[boundary] = label_components(pairs, len(positions))[position_indices]
    return proxy.merge_vertices(np.unique(labels, return_inverse=True)[1])


def canonicalize_mesh(proxy: TrackedMesh, frame: CanonicalFrame) -> TrackedMesh:
    """Transform `proxy` to `frame` and sort it by position along `SORT_DIRECTION`.

    Coordinates are rounded, so a renumbered or rigidly moved copy of a mesh gives identical arrays, and
    every later tie is broken identically.
    """
    vertices = np.rint(frame.canonicalize_points(proxy.mesh.vertices) / COORDINATE_STEP) * COORDINATE_STEP
    return proxy._replace(mesh=Mesh(vertices, proxy.mesh.faces)).sort_vertices(SORT_DIRECTION)


def _find_constrained_components(
    proxy: TrackedMesh, labels: Array, constraints: Sequence[Constraint]
) -> Array:
    """Return a mask (H, K) of the connected components that each of `constraints` selects.

    `labels` (V,) are the components of the vertices of `proxy`.
    """
    is_constrained = np.zeros((len(constraints), labels.max() + 1), bool)
    queries = []
    for row, constraint in zip(is_constrained, constraints, strict=True):
        vertices = proxy.vertex_map[[] if constraint.indices is None else constraint.indices]
        row[labels[vertices[vertices >= 0]]] = True
        has_vertices = row.any()
        queries.append(
            np.empty((0, 3)) if has_vertices else subsample_rows(constraint.sources, MAX_QUERY_POINTS)
        )
    handle_indices = np.repeat(np.arange(len(queries)), list(map(len, queries)))
    closest_vertices = TriangleTree(proxy.mesh).find_closest_vertices(np.vstack(queries))
    is_constrained[handle_indices, labels[closest_vertices]] = True
    return is_constrained


def _group_nearby_components(proxy: TrackedMesh, labels: Array, distance: float) -> Array:
    """Return single-linkage group labels (K,) of the components in `labels` (V,), at about `distance`."""
    samples, faces = sample_points_on_faces(proxy.mesh, SURFACE_SAMPLE_COUNT, np.random.default_rng(0))
    points = np.vstack([proxy.mesh.vertices, samples])
    point_labels = np.append(labels, labels[proxy.mesh.faces[faces, 0]])
    cubes = np.unique(compute_grid_keys(points - points[0], distance / 3), return_inverse=True)[1]
    cube_pairs = KDTree(segment_mean(cubes, points)).query_pairs(distance, output_type="ndarray")
    count = labels.max() + 1
    edges = np.vstack([np.c_[point_labels, count + cubes], count + cube_pairs])
    return label_components(edges, count + cubes.max() + 1)[:count]


def select_foreground(
    proxy: TrackedMesh, constraints: Sequence[Constraint], max_distance: float, max_size_ratio: float
) -> Array:
    """Return a mask (V,) of the vertices of `proxy` in constrained or nearby components, except scenery.

    Args:
        proxy: The welded proxy mesh, in input coordinates.
        constraints: The handles.
        max_distance: The largest distance between attached components, relative to the posed object's size.
        max_size_ratio: A component whose diameter exceeds this multiple of the posed object's is scenery,
            such as a ground plane.
    """
    vertices = proxy.mesh.vertices
    labels = label_components(list_half_edges(proxy.mesh.faces), len(vertices))
    if not labels.any():
        return np.ones(len(vertices), bool)
    is_constrained = _find_constrained_components(proxy, labels, constraints)
    diameters = compute_diameters(vertices, labels)

    # The posed object spans the moving components. If no other handle is on these, it also spans the
    # smallest component of each handle.
    is_moving = is_constrained[[constraint.is_moving for constraint in constraints]].any(0)
    is_object = is_moving.copy()
    if not (is_constrained[:, is_moving].sum(0) > 1).any():
        handle_indices, constrained_labels = np.nonzero(is_constrained)
        smallest = segment_argmin(handle_indices, diameters[constrained_labels])
        is_object[constrained_labels[smallest]] = True
    object_points = vertices[is_object[labels]]
    object_size = compute_diameters(object_points, np.zeros(len(object_points), int))[0]

    is_candidate = diameters <= max_size_ratio * object_size
    is_seed = is_candidate & is_constrained.any(0)
    if (is_seed == is_candidate).all() or not object_size:
        return is_seed[labels]
    indices = np.flatnonzero(is_candidate[labels])
    candidates, candidate_labels = np.unique(labels[indices], return_inverse=True)
    groups = _group_nearby_components(
        proxy.select_vertices(indices), candidate_labels, max_distance * object_size
    )
    return np.isin(labels, candidates[np.isin(groups, groups[is_seed[candidates]])])

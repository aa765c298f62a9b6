"""Conversion of the user's joints and stiffness hints to marked joints and per-cluster stiffness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse.csgraph import dijkstra

from iarap.geometry.arrays import Array, compute_diameters, compute_norms, segment_mean
from iarap.geometry.graphs import build_adjacency_matrix, compute_edge_lengths
from iarap.solvers.graph.clusters import SurfaceClusters
from iarap.solvers.graph.handle_points import HandlePoints, find_selected_vertices
from iarap.solvers.graph.joints import MarkedJoints
from iarap.solvers.graph.medial_spheres import MedialSpheres
from iarap.solvers.graph.proxy import CanonicalFrame
from iarap.solvers.graph.rig import Rig
from iarap.solvers.graph.skeleton import Skeleton

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint
    from iarap.handles.hints import Hints


RIGID_STIFFNESS = 1000.0  # a component that is this stiff throughout moves rigidly
POINT_DIAMETER = 0.04  # of the distance to the next handle; a smaller handle counts as a point
POINT_RANGE = (0.2, 0.4)  # of that distance: where its stiffness starts and stops fading
POINT_STIFFNESS = 20.0
MAX_POINT_HANDLES = 64


def _find_enclosing_sphere(spheres: MedialSpheres, point: Array) -> tuple[float, float]:
    """Return the maximum depth of `point` (3,) in any of `spheres`, and the radius of that sphere."""
    depths = spheres.radii - compute_norms(spheres.centers - point)
    return float(depths.max()), float(spheres.radii[depths.argmax()])


def collect_marked_joints(
    constraints: Sequence[Constraint], hints: Hints, frame: CanonicalFrame, spheres: MedialSpheres
) -> MarkedJoints:
    """Return the marked joints on the foreground, and the handles' pivots that are joints.

    A pivot is a joint if it is inside the body, and the handle translates it by less than the radius there.
    `constraints` and `hints` are in input coordinates, and `frame` maps them to those of `spheres`.
    """
    positions = []
    bends = []
    for center, radius, bend in zip(
        hints.joint_centers, hints.joint_radii, hints.bend_directions, strict=True
    ):
        position = frame.canonicalize_points(center)
        if _find_enclosing_sphere(spheres, position)[0] > -radius / frame.scale:
            positions.append(position)
            bends.append(frame.axes @ bend)
    for constraint in constraints:
        handle = constraint.handle
        if handle.pivot is None or not handle.rotation_vector.any():
            continue
        position = frame.canonicalize_points(handle.pivot)
        depth, radius = _find_enclosing_sphere(spheres, position)
        is_new = all(compute_norms(other - position) > radius for other in positions)
        if depth > 0 and compute_norms(handle.translation) / frame.scale < radius and is_new:
            positions.append(position)
            bends.append(np.zeros(3))
    return MarkedJoints(np.reshape(positions, (-1, 3)).round(7), np.reshape(bends, (-1, 3)))


def compute_cluster_stiffness(clusters: SurfaceClusters, frame: CanonicalFrame, hints: Hints) -> Array:
    """Return the geometric mean (C,) of the `hints.stiffness` factors on each of `clusters`."""
    factors = np.ones(len(clusters.labels))
    for region, factor in hints.stiffness:
        factors[find_selected_vertices(clusters, frame, region)] = factor
    return np.exp(segment_mean(clusters.labels, np.log(factors)))


def compute_point_stiffness(clusters: SurfaceClusters, points: HandlePoints) -> Array:
    """Return stiffness factors (C,), up to `POINT_STIFFNESS`, around each point-like handle in `points`.

    A handle is point-like if its diameter is below `POINT_DIAMETER` of the distance to the nearest other
    handle. The factors prevent a spike at such a handle.
    """
    factors = np.ones(clusters.cluster_count)
    diameters = compute_diameters(points.positions, points.handle_indices)
    edge_lengths = compute_edge_lengths(clusters.centers, clusters.edges) + 1e-9
    graph = build_adjacency_matrix(clusters.edges, clusters.cluster_count, edge_lengths)
    candidates = np.intersect1d(np.flatnonzero(diameters < 2 * clusters.sizes.max()), points.handle_indices)
    for index in candidates[:MAX_POINT_HANDLES]:
        is_member = points.handle_indices == index
        distances = dijkstra(graph, indices=np.unique(points.clusters[is_member]), min_only=True)
        clearance = distances[points.clusters[~is_member]].min(initial=np.inf)
        if diameters[index] < POINT_DIAMETER * clearance < np.inf:
            exponents = np.interp(distances / clearance, POINT_RANGE, [1, 0])
            factors = np.maximum(factors, POINT_STIFFNESS**exponents)
    return factors


def find_rigid_components(
    clusters: SurfaceClusters, points: HandlePoints, stiffness: Array, max_size: float
) -> Array:
    """Return a mask (K,) of the components that move rigidly.

    Such a component has none of `points`. Either its diameter is below `max_size`, or its `stiffness` (C,) is
    at least `RIGID_STIFFNESS` throughout.
    """
    labels = clusters.component_labels
    is_rigid = compute_diameters(clusters.centers, labels) < max_size
    is_rigid |= np.bincount(labels, stiffness < RIGID_STIFFNESS) == 0
    is_rigid[labels[points.clusters]] = False
    return is_rigid


def scale_joint_stiffness(rig: Rig, clusters: SurfaceClusters, stiffness: Array) -> Skeleton:
    """Return `rig.skeleton` with each joint's stiffness scaled by a geometric mean of `stiffness` (C,).

    The mean is over the `clusters` where the joint's bone blends with its parent.
    """
    skeleton = rig.skeleton
    overlaps = rig.weights.multiply(rig.weights[:, skeleton.parents]).T
    logarithms = overlaps @ (clusters.areas * np.log(stiffness)) / (overlaps @ clusters.areas + 1e-30)
    return replace(skeleton, stiffnesses=skeleton.stiffnesses * np.exp(logarithms))

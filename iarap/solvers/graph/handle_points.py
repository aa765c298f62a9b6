"""The handles as points on the surface clusters, and finer clusters around small handles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.mesh.decimation import downsample_points
from iarap.geometry.mesh.remeshing import TrackedMesh
from iarap.geometry.spatial import build_kd_tree
from iarap.solvers.graph.clusters import SurfaceClusters, cluster_surface, subdivide_proxy
from iarap.solvers.graph.proxy import CanonicalFrame

if TYPE_CHECKING:
    from iarap.handles.constraints import Constraint
    from iarap.handles.selections import SelectedRegion

MIN_REGION_VERTICES = 8  # a region with fewer fine vertices is represented by samples of the input mesh
MAX_REGION_SAMPLES = 32
MAX_LISTED_POINTS = 2000
MAX_REFINED_REGIONS = 16
SIZE_GRADIENT = 0.15  # the growth of the cluster size with the distance from a refined region


class HandlePoints(NamedTuple):
    """The constrained points, in canonical coordinates. They depend on the selections, not on the motions."""

    positions: Array  # (N, 3)
    clusters: Array  # (N,) the cluster that carries each point
    handle_indices: Array  # (N,)
    source_indices: Array  # (N,) the row of the handle's `sources`, or -1 for a vertex of the fine mesh

    def label_clusters(self, cluster_count: int) -> Array:
        """Return the handle index (C,) of each of `cluster_count` clusters, or -1 if it has no handle."""
        labels = np.full(cluster_count, -1)
        labels[self.clusters] = self.handle_indices
        return labels

    def compute_targets(self, constraints: Sequence[Constraint], frame: CanonicalFrame) -> Array:
        """Return the canonical targets (N, 3) under `constraints`, which have the same selections."""
        targets = self.positions.copy()
        for index, constraint in enumerate(constraints):
            rows = np.flatnonzero(self.handle_indices == index)
            if constraint.handle.targets is not None:
                targets[rows] = frame.canonicalize_points(constraint.targets[self.source_indices[rows]])
            elif constraint.is_moving:
                targets[rows] = frame.canonicalize_points(
                    constraint.transform_points(frame.decanonicalize_points(targets[rows]))
                )
        return targets


def find_selected_vertices(clusters: SurfaceClusters, frame: CanonicalFrame, region: SelectedRegion) -> Array:
    """Return a mask (V,) of the vertices of `clusters.fine` inside `region`, a part of the input mesh."""
    mesh = clusters.fine.mesh
    source_vertices = clusters.fine.source_vertices
    is_selected = region.vertex_mask[source_vertices] & (source_vertices >= 0)
    vertex_faces = clusters.fine.find_vertex_faces()
    inserted = np.flatnonzero((source_vertices < 0) & np.isin(vertex_faces, region.face_indices))
    if len(inserted):
        points = frame.decanonicalize_points(mesh.vertices[inserted])
        is_selected[inserted] = region.contains_points(points, vertex_faces[inserted])
    return is_selected


def _sample_region(clusters: SurfaceClusters, is_selected: Array) -> Array:
    """Return sample vertex indices of the region `is_selected` (V,) of the fine mesh.

    They are all selected vertices of the clusters on its boundary, and the center of each interior cluster.
    """
    faces = clusters.fine.mesh.faces
    corners = is_selected[faces]
    is_partial = np.zeros(clusters.cluster_count, bool)
    is_partial[clusters.labels[faces[corners.any(1) & ~corners.all(1)]]] = True
    is_sample = is_partial[clusters.labels]
    is_sample[clusters.center_vertices] = True
    return np.flatnonzero(is_sample & is_selected)


def _locate_sources(
    clusters: SurfaceClusters, constraint: Constraint, indices: Array, points: Array
) -> Array:
    """Return the cluster (N,) of each of `constraint.sources[indices]`, or -1 for a background vertex.

    `points` (N, 3) are those sources in canonical coordinates.
    """
    vertices = clusters.tree.find_closest_vertices(points)
    if constraint.indices is not None:
        is_listed = indices < constraint.explicit_point_count
        vertices[is_listed] = clusters.fine.vertex_map[constraint.indices[indices[is_listed]]]
    return np.where(vertices < 0, -1, clusters.labels[vertices])


def locate_handles(
    clusters: SurfaceClusters, frame: CanonicalFrame, constraints: Sequence[Constraint]
) -> HandlePoints:
    """Represent each of `constraints` by a bounded number of points on `clusters`, in canonical `frame`."""
    parts = []
    for index, constraint in enumerate(constraints):
        is_region = constraint.region is not None and constraint.handle.targets is None
        is_selected = np.zeros(len(clusters.labels), bool)
        if constraint.region is not None and is_region:
            is_selected = find_selected_vertices(clusters, frame, constraint.region)
        if is_selected.sum() >= MIN_REGION_VERTICES:
            vertices = _sample_region(clusters, is_selected)
            positions = clusters.fine.mesh.vertices[vertices]
            labels = clusters.labels[vertices]
            source_indices = np.full(len(vertices), -1)
        else:
            count = MAX_REGION_SAMPLES if is_region else MAX_LISTED_POINTS
            source_indices = downsample_points(constraint.sources, count)
            positions = frame.canonicalize_points(constraint.sources[source_indices])
            labels = _locate_sources(clusters, constraint, source_indices, positions)
        columns = positions, labels, np.full(len(labels), index), source_indices
        parts.append([column[labels >= 0] for column in columns])
    return HandlePoints(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class GradedSizing:
    """A sizing function whose values are `max_size` divided by a power of two, smallest in `balls`."""

    max_size: float
    balls: tuple[tuple[float, ...], ...]  # the center, the radius and the cluster size of each

    def __call__(self, points: Array) -> Array:
        sizes = np.full(len(points), self.max_size)
        for *center, radius, size in self.balls:
            distances = (compute_norms(points - center) - radius).clip(0)
            sizes = np.minimum(sizes, size + SIZE_GRADIENT * distances)
        return self.max_size * 2 ** np.rint(np.log2(sizes / self.max_size))


def compute_graded_sizing(
    clusters: SurfaceClusters, points: HandlePoints, moving_handles: Array, resolution: float
) -> GradedSizing:
    """Choose cluster sizes that resolve the surface between each moving handle and its nearest neighbor.

    Args:
        clusters: The uniform clusters.
        points: The handles on them.
        moving_handles: The indices of the handles that move.
        resolution: The number of clusters across the radius of such a neighborhood.

    Returns:
        A sizing that at most doubles the number of clusters. It has no balls if no handle is small.
    """
    max_size = float(clusters.sizes.max())
    balls = []
    for index in np.intersect1d(moving_handles, points.handle_indices)[: 4 * MAX_REFINED_REGIONS]:
        is_member = points.handle_indices == index
        members = points.positions[is_member]
        others = subsample_rows(points.positions[~is_member], MAX_LISTED_POINTS)
        clearance = build_kd_tree(members).query(others)[0].min(initial=np.inf)
        center = members.mean(0)
        radius = max(compute_norms(members - center).max(), clearance / 10)
        radius += np.clip(clearance, radius, 5 * radius)
        balls.append([*center, radius, max(radius / resolution, max_size / 64)])
    table = np.reshape(sorted(balls, key=lambda ball: ball[4])[:MAX_REFINED_REGIONS], (-1, 5)).round(6)
    while True:
        table = table[table[:, 4] < max_size / np.sqrt(2)]
        sizing = GradedSizing(max_size, tuple(map(tuple, table)))
        if np.mean((max_size / sizing(clusters.centers)) ** 2) <= 2:
            return sizing
        table[:, 4] *= 1.1


class Refinement(NamedTuple):
    """Refined clusters, with index maps to and from the unrefined ones."""

    clusters: SurfaceClusters
    parents: Array  # (C,) the unrefined cluster that contains each
    children: Array  # for each unrefined cluster, the most central refined one


def refine_clusters(clusters: SurfaceClusters, sizing: GradedSizing) -> Refinement:
    """Subdivide `clusters` where `sizing` is below their size."""
    if not sizing.balls:
        return Refinement(clusters, np.arange(clusters.cluster_count), np.arange(clusters.cluster_count))
    old_mesh = clusters.fine.mesh
    # Tracking restarts at the fine mesh, so that each new vertex can inherit a label from its face.
    subdivided = subdivide_proxy(TrackedMesh.from_mesh(old_mesh), sizing)
    vertices, faces = subdivided.mesh
    corners = np.zeros((len(vertices), 3), int)
    corners[faces] = old_mesh.faces[subdivided.source_faces][:, None]
    nearest = compute_norms(old_mesh.vertices[corners] - vertices[:, None]).argmin(1)
    parent_labels = clusters.labels[corners[np.arange(len(vertices)), nearest]]
    refined = cluster_surface(clusters.fine.compose_index_maps(subdivided), sizing(vertices), parent_labels)
    parents = parent_labels[refined.center_vertices]
    children = refined.labels[subdivided.vertex_map[clusters.center_vertices]]
    return Refinement(refined, parents, children)

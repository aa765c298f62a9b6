"""The types of selection, and their evaluation on a shape."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from iarap.errors import InputError
from iarap.geometry.arrays import Array, compute_norms, iterate_chunks
from iarap.geometry.bounds import pad_bounds
from iarap.geometry.graphs import label_components, list_half_edges
from iarap.geometry.mesh.core import (
    Armature,
    Mesh,
    compute_area_vectors,
    mask_referenced_vertices,
    remove_unreferenced_vertices,
    sample_points_on_faces,
)
from iarap.geometry.mesh.geodesics import compute_geodesic_distances
from iarap.geometry.mesh.regions import (
    TARGET_TRIANGLE_COUNT,
    Region,
    SelectionPredicate,
    bisect_large_triangles,
    clip_triangles,
    find_faces_near_bounds,
    is_in_region,
)
from iarap.geometry.mesh.remeshing import split_long_edges
from iarap.shapes.base import Shape
from iarap.shapes.types import FieldShape, PointCloudShape

BOUNDARY_TOLERANCE = 1e-7  # as a fraction of the diagonal; a vertex this near a box or a sphere is inside
MIN_BONE_WEIGHT = 0.95  # of a selected vertex, as a fraction of the bone's largest skin weight
MIN_EDGES_PER_RADIUS = 10  # the resolution at which geodesic distances are computed
GEODESIC_NEIGHBOR_COUNT = 9  # face corners from which the geodesic distance of a point is estimated
MAX_SUGGESTED_NAMES = 10


@dataclass(frozen=True)
class PointSelection:
    """Explicit `points`, which need not lie on the shape."""

    points: Array  # (N, 3)


@dataclass(frozen=True)
class VertexSelection:
    """The vertices of a mesh, or the points of a point cloud, at `indices`."""

    indices: Array  # (N,)


@dataclass(frozen=True)
class GroupSelection:
    """The faces of the input file's group `name`."""

    name: str


@dataclass(frozen=True)
class BoneSelection:
    """The vertices that are skinned to the bone `name` of the input's armature, or to its descendants."""

    name: str


@dataclass(frozen=True)
class GeodesicSelection:
    """The surface within a geodesic `distance` of the surface point that is closest to `point`."""

    point: Array  # (3,)
    distance: float


@dataclass(frozen=True)
class ComponentSelection:
    """The connected component that is closest to `point`."""

    point: Array  # (3,)


@dataclass(frozen=True)
class DifferenceSelection:
    """The part of `base` that is in none of `subtracted`."""

    base: Selection
    subtracted: tuple[Selection, ...]


Selection = (
    Region
    | PointSelection
    | VertexSelection
    | GroupSelection
    | BoneSelection
    | GeodesicSelection
    | ComponentSelection
    | DifferenceSelection
)


def _list_operands(selection: Selection) -> list[Selection]:
    """Return the leaf operands of `selection` if it is a difference, and otherwise `[selection]`."""
    if not isinstance(selection, DifferenceSelection):
        return [selection]
    return [operand for child in (selection.base, *selection.subtracted) for operand in _list_operands(child)]


def compute_selection_fingerprint(selection: Selection) -> list[Array]:
    """Return the parameters of `selection` as arrays to hash."""
    return [np.asarray(value) for operand in _list_operands(selection) for value in vars(operand).values()]


def list_named_selections(selection: Selection) -> list[GroupSelection | BoneSelection]:
    """Return the groups and the bones that `selection` refers to."""
    return [
        operand
        for operand in _list_operands(selection)
        if isinstance(operand, GroupSelection | BoneSelection)
    ]


@dataclass(frozen=True)
class SelectedRegion:
    """The part of a mesh that a selection covers, which may include parts of faces.

    Attributes:
        mesh: The whole mesh.
        vertex_mask: (V,) true for the selected vertices.
        face_indices: The faces that may be selected, entirely or partly.
        contains_points: Maps points (N, 3) and the indices (N,) of their faces to a mask (N,).
        bounds: (2, 3) a box around the region, or None if all of `face_indices` are selected entirely.
    """

    mesh: Mesh
    vertex_mask: Array
    face_indices: Array
    contains_points: SelectionPredicate
    bounds: Array | None = None

    @cached_property
    def submeshes_with_face_indices(self) -> list[tuple[Mesh, Array]]:
        """The `submeshes`, each with the index (F,) of the face of `mesh` that each of its faces lies on."""
        vertices = self.mesh.vertices
        faces = self.mesh.faces.take(self.face_indices, 0)
        if self.bounds is None:
            return [(Mesh(vertices, faces), self.face_indices)]
        # The faces of a coarse mesh are all clipped, because their corners do not resolve the region.
        is_interior = self.vertex_mask[faces].all(1) & (len(faces) >= TARGET_TRIANGLE_COUNT)
        corners, source_faces = bisect_large_triangles(
            vertices[faces[~is_interior]], self.face_indices[~is_interior], self.bounds
        )
        corners, source_faces = clip_triangles(corners, source_faces, self.contains_points)
        interior = Mesh(vertices, faces[is_interior])
        clipped = Mesh(corners.reshape(-1, 3), np.arange(3 * len(corners)).reshape(-1, 3))
        return [(interior, self.face_indices[is_interior]), (clipped, source_faces)]

    @property
    def submeshes(self) -> list[Mesh]:
        """The selected surface: the faces that are selected entirely, then any clipped faces."""
        return [submesh for submesh, _ in self.submeshes_with_face_indices]

    def _compute_areas_and_centroid(self) -> tuple[list[float], Array | None]:
        """Return the area of each submesh, and their common centroid (3,), or None if they have no area."""
        origin = self.mesh.vertices[self.mesh.faces[0, 0]]  # keeps the precision of a shape far from zero
        moment = np.zeros(3)
        areas = []
        for submesh in self.submeshes:
            area = 0.0
            for faces in iterate_chunks(submesh.faces):
                corners = submesh.vertices.take(faces, 0) - origin
                face_areas = compute_norms(compute_area_vectors(corners))
                area += face_areas.sum()
                moment += (face_areas @ corners.reshape(-1, 9)).reshape(3, 3).mean(0)
            areas.append(area)
        centroid = origin + moment / sum(areas) if any(areas) else None
        return areas, centroid

    def sample_points(self, count: int) -> tuple[Array, Array, Array | None]:
        """Sample the selected surface uniformly at about `count` points, with a fixed seed.

        Returns:
            The points (N, 3), the indices (N,) of their faces, and the exact centroid (3,) of the surface. If
            it has no area, there are no points and the centroid is None.
        """
        areas, centroid = self._compute_areas_and_centroid()
        rng = np.random.default_rng(0)
        samples = [np.empty((0, 3))]
        sample_faces = [np.empty(0, int)]
        for (submesh, source_faces), area in zip(self.submeshes_with_face_indices, areas, strict=True):
            if area:
                points, face_indices = sample_points_on_faces(submesh, round(count * area / sum(areas)), rng)
                samples.append(points)
                sample_faces.append(source_faces[face_indices])
        return np.vstack(samples), np.concatenate(sample_faces), centroid


def _format_closest_names(name: str, candidates: Iterable[str]) -> str:
    matches = get_close_matches(name, list(candidates), n=MAX_SUGGESTED_NAMES, cutoff=0)
    return ", ".join(map(repr, matches))


def find_bones(shape: Shape, name: str) -> tuple[Armature, Array]:
    """Return the armature of `shape` and the indices of its bones called `name`, or raise InputError."""
    armature = shape.armature
    if armature is None:
        raise InputError(
            f"bone {name!r} needs a glTF file with a skin, but the shape has none. Select a region"
        )
    if name not in armature.names:
        raise InputError(
            f"the shape has no bone {name!r}. It has {_format_closest_names(name, armature.names)}"
        )
    return armature, np.flatnonzero([bone_name == name for bone_name in armature.names])


def _select_faces(mesh: Mesh, face_indices: Array, vertex_mask: Array | None = None) -> SelectedRegion:
    """Select the faces at `face_indices` entirely. `vertex_mask` (V,) defaults to their vertices."""
    face_mask = np.zeros(len(mesh.faces), bool)
    face_mask[face_indices] = True
    if vertex_mask is None:
        vertex_mask = mask_referenced_vertices(Mesh(mesh.vertices, mesh.faces[face_mask]))
    return SelectedRegion(
        mesh, vertex_mask, np.flatnonzero(face_mask), lambda _, point_faces: face_mask[point_faces]
    )


def _select_vertices(mesh: Mesh, vertex_mask: Array) -> SelectedRegion:
    """Select the vertices in `vertex_mask` (V,), and the faces whose corners are all among them."""
    return _select_faces(mesh, np.flatnonzero(vertex_mask[mesh.faces].all(1)), vertex_mask)


def _evaluate_region(region: Region, shape: Shape) -> SelectedRegion:
    margin = BOUNDARY_TOLERANCE * shape.diagonal
    bounds = pad_bounds(region.bounds, margin)
    return SelectedRegion(
        mesh=shape.mesh,
        vertex_mask=is_in_region(region, shape.mesh.vertices, margin),
        face_indices=find_faces_near_bounds(shape.mesh, bounds),
        contains_points=lambda points, _: is_in_region(region, points, margin),
        bounds=bounds,
    )


def _evaluate_geodesic_selection(selection: GeodesicSelection, shape: Shape) -> SelectedRegion:
    """Evaluate `selection` by geodesic distances on a welded, subdivided copy of nearby faces of `shape`."""
    mesh = shape.mesh
    radius = selection.distance
    center_face, center = shape.find_closest_point(selection.point)
    bounds = pad_bounds(center, radius)
    nearby_faces = find_faces_near_bounds(mesh, bounds)
    local_mesh, local_vertices = remove_unreferenced_vertices(
        Mesh(mesh.vertices, shape.welded_indices[mesh.faces[nearby_faces]])
    )

    def compute_edge_limits(points: Array) -> Array:
        return np.maximum(radius / MIN_EDGES_PER_RADIUS, compute_norms(points - center) - radius)

    fine_mesh, local_faces = split_long_edges(local_mesh, compute_edge_limits)
    source_faces = nearby_faces[local_faces]  # the face of `mesh` that each fine face lies on
    candidates = np.flatnonzero(source_faces == center_face)
    candidate_centroids = fine_mesh.vertices[fine_mesh.faces[candidates]].mean(1)
    start_face = candidates[compute_norms(candidate_centroids - center).argmin()]
    distances = compute_geodesic_distances(fine_mesh, start_face, center, 2 * radius)

    welded_mask = np.zeros(len(mesh.vertices), bool)
    welded_mask[local_vertices] = distances[: len(local_vertices)] <= radius
    is_corner_inside = distances[fine_mesh.faces] <= radius
    reached_faces = np.unique(source_faces[is_corner_inside.any(1)])
    interior_faces = np.setdiff1d(source_faces, source_faces[~is_corner_inside.all(1)])
    boundary_faces = np.setdiff1d(reached_faces, interior_faces)

    # A point on a boundary face takes its distance from the nearest fine corners on that same face. A fourth
    # coordinate, proportional to the face index, keeps the corners of other faces out of the query's range.
    face_spacing = 4 * shape.diagonal
    is_on_boundary = np.isin(source_faces, boundary_faces)
    corners = fine_mesh.faces[is_on_boundary].ravel()
    corner_faces = source_faces[is_on_boundary].repeat(3)
    tree = KDTree(np.c_[fine_mesh.vertices[corners] - center, face_spacing * corner_faces])
    corner_distances = np.append(distances[corners], np.inf)  # the last one is for a missing neighbor

    def contains_points(points: Array, face_indices: Array) -> Array:
        is_inside = np.isin(face_indices, interior_faces)
        is_undecided = np.isin(face_indices, boundary_faces)
        queries = np.c_[points[is_undecided] - center, face_spacing * face_indices[is_undecided]]
        offsets, nearest = tree.query(queries, GEODESIC_NEIGHBOR_COUNT, distance_upper_bound=face_spacing / 2)
        is_inside[is_undecided] = (offsets + corner_distances[nearest]).min(1) <= radius
        return is_inside

    return SelectedRegion(mesh, welded_mask[shape.welded_indices], reached_faces, contains_points, bounds)


def _evaluate_bone_selection(selection: BoneSelection, shape: Shape) -> SelectedRegion:
    """Select the vertices of `shape` with at least `MIN_BONE_WEIGHT` of the bone's largest skin weight.

    This excludes the vertices that are blended between the bone of `selection` and its parent.
    """
    armature, bones = find_bones(shape, selection.name)
    weights = armature.compute_subtree_weights(bones)
    if not weights.any():
        raise InputError(f"bone {selection.name!r} moves no vertex. Select a bone that has skin weights")
    return _select_vertices(shape.mesh, weights >= MIN_BONE_WEIGHT * weights.max())


def _evaluate_component_selection(selection: ComponentSelection, shape: Shape) -> SelectedRegion:
    mesh = shape.mesh
    vertex_labels = label_components(list_half_edges(shape.welded_indices[mesh.faces]), len(mesh.vertices))
    face_labels = vertex_labels[shape.welded_indices[mesh.faces[:, 0]]]
    closest_face, _ = shape.find_closest_point(selection.point)
    return _select_faces(mesh, np.flatnonzero(face_labels == face_labels[closest_face]))


def _evaluate_difference(selection: DifferenceSelection, shape: Shape) -> SelectedRegion:
    base = evaluate_selection(selection.base, shape)
    subtracted = [evaluate_selection(operand, shape) for operand in selection.subtracted]
    vertex_mask = base.vertex_mask & ~np.any([region.vertex_mask for region in subtracted], 0)

    def contains_points(points: Array, face_indices: Array) -> Array:
        is_subtracted = np.any([region.contains_points(points, face_indices) for region in subtracted], 0)
        return base.contains_points(points, face_indices) & ~is_subtracted

    bounds = shape.bounds if base.bounds is None else base.bounds
    return SelectedRegion(shape.mesh, vertex_mask, base.face_indices, contains_points, bounds)


def _evaluate_vertex_selection(selection: VertexSelection, shape: Shape) -> SelectedRegion:
    max_index = selection.indices.max()
    if max_index >= shape.vertex_count:
        raise InputError(f"vertices must be within [0, {shape.vertex_count - 1}], got {max_index}")
    vertex_mask = np.bincount(selection.indices, minlength=shape.vertex_count) > 0
    if isinstance(shape, PointCloudShape):  # each vertex of the reconstructed mesh follows its nearest point
        _, nearest_points = KDTree(shape.points, balanced_tree=False).query(shape.mesh.vertices)
        vertex_mask = vertex_mask[nearest_points]
    return _select_vertices(shape.mesh, vertex_mask)


def _evaluate_group_selection(selection: GroupSelection, shape: Shape) -> SelectedRegion:
    groups = shape.groups
    if selection.name not in groups:
        remedy = f"It has {_format_closest_names(selection.name, groups)}" if groups else "Select a box"
        raise InputError(f"the shape has no group {selection.name!r}. {remedy}")
    return _select_faces(shape.mesh, groups[selection.name])


def evaluate_selection(selection: Selection, shape: Shape) -> SelectedRegion:
    """Return the part of `shape.mesh` that `selection` covers, which may be empty.

    Raises:
        InputError: If the selection is a list of points, or names a vertex, group or bone that `shape` lacks.
    """
    match selection:
        case PointSelection():
            raise InputError(
                "points have no extent, so they cannot be used in minus or stiffness. Select a region"
            )
        case VertexSelection() | GroupSelection() if isinstance(shape, FieldShape):
            raise InputError("a field has no vertices or groups. Select a box, a sphere or points")
        case VertexSelection():
            return _evaluate_vertex_selection(selection, shape)
        case GroupSelection():
            return _evaluate_group_selection(selection, shape)
        case BoneSelection():
            return _evaluate_bone_selection(selection, shape)
        case GeodesicSelection():
            return _evaluate_geodesic_selection(selection, shape)
        case ComponentSelection():
            return _evaluate_component_selection(selection, shape)
        case DifferenceSelection():
            return _evaluate_difference(selection, shape)
        case _:
            return _evaluate_region(selection, shape)

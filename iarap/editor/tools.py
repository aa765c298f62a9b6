"""The editor's tools, which create a handle file entry from a click on the shape.

The Part tool segments the extremity under the click, such as a hand or a head. It sweeps the isolines of the
geodesic distance from a tip vertex, and cuts where their perimeter indicates a neck, such as a wrist.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.spatial import KDTree

from iarap.editor.edits import round_coordinates, round_length
from iarap.editor.handle_set import HandleSet
from iarap.geometry.arrays import Array, compute_norms, normalize_rows, segment_max, subsample_rows
from iarap.geometry.bounds import pad_bounds
from iarap.geometry.mesh.core import compute_face_areas, compute_vertex_normals
from iarap.geometry.mesh.decimation import decimate_mesh_by_connectivity
from iarap.geometry.mesh.geodesics import build_geodesic_graph
from iarap.geometry.mesh.queries import TriangleTree
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.geometry.patches.level_sets import project_to_level_sets
from iarap.handles.constraints import Handle
from iarap.handles.hints import JointHint, StiffnessHint
from iarap.handles.selections import GeodesicSelection, PointSelection
from iarap.handles.writing import HandleFileEntry
from iarap.models.fields.base import NormalizedField
from iarap.shapes.base import Shape
from iarap.shapes.types import FieldShape

TOOL_NAMES = ("part", "sphere", "box", "point", "joint", "rigid", "soft")
STIFFNESS_FACTORS = {"rigid": np.inf, "soft": 0.2}  # by tool
JOINT_RADIUS_FACTOR = 1.3  # a new joint's radius, over that of its limb
CLEARANCE_RATIO = 0.8  # the largest radius of a new handle, over its distance to the existing handles
MAX_PROJECTION_DISTANCE = 0.05  # in normalized coordinates, from a click to the level set of a field
PROJECTION_STEPS = 12

# Lengths as fractions of the diagonal.
MIN_REGION_RADIUS = 0.002  # of a new sphere, or the half extent of a new box
DEFAULT_REGION_RADIUS = 0.04
MIN_PART_LENGTH = 0.04  # geodesic, from the tip to the neck
MAX_PART_LENGTH = 0.4
SEARCH_RADIUS = 0.55  # geodesic, of the sweep from a tip
MIN_FALLBACK_RADIUS = 0.025  # geodesic, of the selection around a click that is on no extremity
DEFAULT_FALLBACK_RADIUS = 0.07
MAX_FALLBACK_RADIUS = 0.12

# Segmentation. The isoperimetric ratio of a cut is its squared perimeter over the part's area, which is 6.3
# for a hemisphere.
PROXY_VERTEX_COUNT = 15_000  # of the decimated mesh that is segmented
MAX_TIP_CANDIDATES = 12
MAX_OCCUPIED_POINTS = 50_000  # of the existing handles, which a new part must avoid
MAX_NECK_PERIMETER_RATIO = 0.85  # a neck's perimeter, over the largest perimeter before it
MIN_WIDENING_RATIO = 1.12  # the largest perimeter after a neck, over the neck's
NECK_START_TOLERANCE = 1.12  # a neck starts where the perimeter is within this factor of its minimum
# The distance after a neck, over its perimeter, in which it must not narrow further. This rejects the
# narrowing of a face below the mouth.
NECK_LOOKAHEAD_RATIO = 0.25
MAX_NECK_ISOPERIMETRIC_RATIO = 1.9
MAX_BASE_ISOPERIMETRIC_RATIO = 4.5  # for a part without a neck
MIN_ISOPERIMETRIC_GROWTH = 1.15  # the factor by which that ratio must rise after the part's base
MAX_PART_AREA_RATIO = 0.6  # the part's area, over that of the remaining body
MAX_FRAGMENT_AREA_RATIO = 0.06  # other area that a cut disconnects, such as horn tips, over the part's area
PERIMETER_SMOOTHING_KERNEL = np.exp(-(np.arange(-5, 6) ** 2) / 8)  # a Gaussian over consecutive isolines
BAND_RADIUS_FACTOR = 1.15  # the geodesic radius that encircles a limb, over half of its circumference

# Medial spheres.
RAY_COUNT = 200
MIN_RAY_HIT_FRACTION = 0.7  # with fewer hits, a point is not enclosed by the surface
MEDIAL_SPHERE_ITERATIONS = 8

# The signature of `_find_neck_level` and `_find_base_level`.
type _LevelFinder = Callable[[Array, float, float], int | None]


class SurfacePart(NamedTuple):
    """The region within a geodesic `distance` of a `point`."""

    point: Array  # (3,)
    distance: float
    neck_center: Array | None = None  # (3,) the centroid of the region's boundary, if it is an extremity


class _Cut(NamedTuple):
    """A candidate `part` for a clicked point, with its proxy vertices, perimeter and area."""

    part: SurfacePart
    vertex_mask: Array  # (V,) the proxy vertices in the part
    perimeter: float  # of the part's boundary
    area: float


def _find_neck_level(perimeters: Array, level_spacing: float, min_length: float) -> int | None:
    """Find the first neck: an isoline at which `perimeters` has decreased, and is near a local minimum.

    Args:
        perimeters: (L,) the lengths of the isolines of geodesic distance from a tip.
        level_spacing: The distance between consecutive isolines.
        min_length: The minimum distance from the tip to the neck.

    Returns:
        The index of the isoline at which the neck starts, or None if there is no neck.
    """
    is_narrow = perimeters < MAX_NECK_PERIMETER_RATIO * np.maximum.accumulate(perimeters)
    is_long_enough = level_spacing * np.arange(len(perimeters)) > min_length
    is_enclosed = perimeters**2 < MAX_NECK_ISOPERIMETRIC_RATIO * level_spacing * perimeters.cumsum()
    for level in np.flatnonzero(is_narrow & is_long_enough & is_enclosed).tolist():
        perimeter = perimeters[level]
        later_perimeters = perimeters[level:]
        is_wider = later_perimeters > MIN_WIDENING_RATIO * perimeter
        lookahead = max(int(NECK_LOOKAHEAD_RATIO * perimeter / level_spacing), int(is_wider.argmax()))
        if is_wider.any() and later_perimeters[: lookahead + 1].min() > perimeter / NECK_START_TOLERANCE:
            return level
    return None


def _find_base_level(perimeters: Array, level_spacing: float, min_length: float) -> int | None:
    """Return the index in `perimeters` at which a part without a neck widens into the body, or None.

    That is the first minimum of the isoperimetric ratio. `_find_neck_level` describes the arguments.
    """
    ratios = perimeters**2 / (level_spacing * perimeters.cumsum() + 1e-300)
    ratios[: int(min_length / level_spacing)] = np.inf
    running_minima = np.minimum.accumulate(ratios)
    has_risen = ratios > MIN_ISOPERIMETRIC_GROWTH * running_minima
    widened_levels = np.flatnonzero(has_risen & (running_minima < MAX_BASE_ISOPERIMETRIC_RATIO))
    return int(ratios[: widened_levels[0]].argmin()) if len(widened_levels) else None


def _smooth_perimeters(perimeters: Array) -> Array:
    """Smooth `perimeters` (L,), and drop the last ones, which the zero padding would bias."""
    kernel = PERIMETER_SMOOTHING_KERNEL / PERIMETER_SMOOTHING_KERNEL.sum()
    return np.convolve(perimeters, kernel)[len(kernel) // 2 : -len(kernel)]


class PartSegmenter:
    """Finds extremities and limb centers on a decimated proxy mesh of `shape`, in input coordinates."""

    def __init__(self, shape: Shape) -> None:
        proxy, self.spacing = decimate_mesh_by_connectivity(shape.mesh, PROXY_VERTEX_COUNT)
        self.mesh = proxy.split_edges(lambda points: np.full(len(points), 2 * self.spacing)).mesh
        self.diagonal = shape.diagonal
        directed_graph = build_geodesic_graph(self.mesh)
        self.graph = directed_graph.maximum(directed_graph.T)
        self.normals = compute_vertex_normals(self.mesh)
        self.vertex_tree = KDTree(self.mesh.vertices)
        self.triangle_tree = TriangleTree(self.mesh)
        self.component_labels = connected_components(self.graph)[1]
        corner_areas = compute_face_areas(self.mesh).repeat(3) / 3
        self.vertex_areas = np.bincount(self.mesh.faces.ravel(), corner_areas, len(self.mesh.vertices))
        # Occluded surfaces, such as the inside of a mouth, must not add to the perimeter of a head.
        self.vertex_areas *= self._compute_visibility_mask()

    def _compute_visibility_mask(self) -> Array:
        """Return a mask (V,) of the vertices of `mesh` that are unoccluded on either side of the surface."""
        rng = np.random.default_rng(0)
        is_visible = np.zeros(len(self.mesh.vertices), bool)
        for normals in (self.normals, -self.normals):
            is_pending = ~is_visible
            offset_vertices = self.mesh.vertices + 0.1 * self.spacing * normals
            ray_origins = offset_vertices[is_pending, None].repeat(4, 1)
            visibility = self.triangle_tree.estimate_visibility(ray_origins, normals[is_pending], rng)
            is_visible[is_pending] = visibility > 0
        return is_visible

    def _compute_geodesic_distances(self, vertex: int, limit: float = np.inf) -> Array:
        """Return the distances (V,) from `vertex`, with infinity beyond `limit` and on other components."""
        return dijkstra(self.graph, indices=vertex, limit=limit)

    def _find_tips(self, click_distances: Array) -> Array:
        """Return the indices of the tips nearest to a click, given its geodesic `click_distances` (V,).

        A tip is a local maximum of the distance from the far end of the connected component.
        """
        farthest_vertex = int(np.nan_to_num(click_distances, posinf=0).argmax())
        distances = np.nan_to_num(self._compute_geodesic_distances(farthest_vertex), posinf=0)
        vertex_indices, neighbor_indices = self.graph.tocoo().coords
        local_maxima = distances
        for _ in range(2):  # over the 2-ring
            neighbor_maxima = segment_max(vertex_indices, local_maxima[neighbor_indices], len(distances))
            local_maxima = np.maximum(local_maxima, neighbor_maxima)
        is_near = click_distances < MAX_PART_LENGTH * self.diagonal
        tips = np.flatnonzero((distances == local_maxima) & is_near)
        return tips[click_distances[tips].argsort()[:MAX_TIP_CANDIDATES]]

    def _compute_cut(self, tip: int, find_level: _LevelFinder) -> _Cut | None:
        """Return the part from the vertex `tip` to the isoline that `find_level` selects, or None."""
        distances = self._compute_geodesic_distances(tip, SEARCH_RADIUS * self.diagonal)
        level_spacing = self.spacing / 2
        vertex_indices = np.flatnonzero(np.isfinite(distances))
        vertex_levels = (distances[vertex_indices] / level_spacing).astype(int)
        level_areas = np.bincount(vertex_levels, self.vertex_areas[vertex_indices])
        perimeters = _smooth_perimeters(level_areas / level_spacing)
        level = find_level(perimeters, level_spacing, MIN_PART_LENGTH * self.diagonal)
        if level is None:
            return None

        distance = (level + 0.5) * level_spacing
        is_boundary = np.abs(distances - distance) < self.spacing
        if distance > MAX_PART_LENGTH * self.diagonal or not self.vertex_areas[is_boundary].any():
            return None
        neck_center = np.average(self.mesh.vertices[is_boundary], 0, self.vertex_areas[is_boundary])
        part = SurfacePart(self.mesh.vertices[tip], distance, neck_center)
        return _Cut(part, distances < distance, perimeters[level], level_areas[:level].sum())

    def _is_extremity(self, cut: _Cut) -> bool:
        """Return whether `cut` is the smaller side of its component, and leaves the remainder connected.

        A band around the torso fails the second condition.
        """
        component_label = self.component_labels[cut.vertex_mask.argmax()]
        is_remainder = ~cut.vertex_mask & (self.component_labels == component_label)
        remainder_labels = connected_components(self.graph[is_remainder][:, is_remainder])[1]
        areas = np.bincount(remainder_labels, self.vertex_areas[is_remainder])
        body_area = areas.max(initial=0)
        is_small = cut.area < MAX_PART_AREA_RATIO * body_area
        return bool(is_small and areas.sum() - body_area < MAX_FRAGMENT_AREA_RATIO * cut.area)

    def _find_best_cut(
        self, tips: Array, vertex: int, occupied_vertices: Array, find_level: _LevelFinder
    ) -> _Cut | None:
        """Return the extremity from one of `tips` that contains `vertex` and none of `occupied_vertices`.

        Among several, the one with the smallest product of squared perimeter and area is returned.
        """
        cuts = []
        for tip in tips:
            cut = self._compute_cut(tip, find_level)
            if cut and cut.vertex_mask[vertex] and not cut.vertex_mask[occupied_vertices].any():
                cuts.append(cut)
        cuts.sort(key=lambda cut: cut.perimeter**2 * cut.area)
        return next(filter(self._is_extremity, cuts), None)

    def _cast_rays(self, origin: Array) -> Array:
        """Cast RAY_COUNT rays from `origin` (3,), and return the offsets (H, 3) of their hits."""
        directions = normalize_rows(np.random.default_rng(0).normal(size=(RAY_COUNT // 2, 3)))
        directions = np.vstack([directions, -directions])
        face_indices, distances = self.triangle_tree.cast_rays(np.tile(origin, (RAY_COUNT, 1)), directions)
        return (distances[:, None] * directions)[face_indices >= 0]

    def find_medial_sphere(self, point: Array) -> tuple[Array, float]:
        """Return the center (3,) and the radius of the limb under a surface `point` (3,).

        If the surface there encloses no volume, the result is `point` with a default radius.
        """
        vertex = self.vertex_tree.query(point)[1]
        # The normal may point inward or outward, so the side with more hits is taken as the inside.
        candidates = self.mesh.vertices[vertex] + self.spacing / 2 * self.normals[vertex] * [[-1], [1]]
        center = max(candidates, key=lambda candidate: len(self._cast_rays(candidate)))
        for _ in range(MEDIAL_SPHERE_ITERATIONS):
            offsets = self._cast_rays(center)
            if len(offsets) < MIN_RAY_HIT_FRACTION * RAY_COUNT:
                return point, DEFAULT_FALLBACK_RADIUS * self.diagonal / np.pi
            distances = compute_norms(offsets)
            radius = float(np.median(distances))
            # Clamping keeps distant hits along the limb's axis from dominating the mean.
            clamped_offsets = offsets * np.minimum(1, 2 * radius / distances)[:, None]
            center = center + clamped_offsets.mean(0)
        return center, radius

    def _compute_fallback_radius(self, point: Array) -> float:
        """Return the geodesic radius of a band around the limb at `point` (3,), or of a patch on a torso."""
        band_radius = BAND_RADIUS_FACTOR * np.pi * self.find_medial_sphere(point)[1] / self.diagonal
        if band_radius < MAX_FALLBACK_RADIUS:
            return self.diagonal * max(band_radius, MIN_FALLBACK_RADIUS)
        return self.diagonal * DEFAULT_FALLBACK_RADIUS

    def find_part(self, point: Array, occupied_points: Array) -> SurfacePart:
        """Return the extremity, band or patch at `point` (3,) that avoids `occupied_points` (N, 3)."""
        vertex = self.vertex_tree.query(point)[1]
        occupied_vertices = self.vertex_tree.query(subsample_rows(occupied_points, MAX_OCCUPIED_POINTS))[1]
        distances = self._compute_geodesic_distances(vertex)
        nearby_vertices = np.flatnonzero(distances < DEFAULT_FALLBACK_RADIUS * self.diagonal)
        tips = np.append(self._find_tips(distances), subsample_rows(nearby_vertices, MAX_TIP_CANDIDATES))
        for find_level in (_find_neck_level, _find_base_level):
            cut = self._find_best_cut(tips, vertex, occupied_vertices, find_level)
            if cut:
                # Retry from vertices across the part: an isoline from the toes crosses the ankle obliquely,
                # while one from the sole is perpendicular to it.
                part_vertices = subsample_rows(np.flatnonzero(cut.vertex_mask), MAX_TIP_CANDIDATES)
                refined_tips = np.append(part_vertices, self.vertex_tree.query(cut.part.point)[1])
                refined_cut = self._find_best_cut(refined_tips, vertex, occupied_vertices, find_level)
                return (refined_cut or cut).part

        clearance = CLEARANCE_RATIO * distances[occupied_vertices].min(initial=np.inf)
        max_radius = max(clearance, self.spacing / 2)
        return SurfacePart(point, min(self._compute_fallback_radius(point), max_radius))


class EntryFactory:
    """Creates the entry of each tool on `shape`. Points are at rest and in input coordinates."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @cached_property
    def segmenter(self) -> PartSegmenter:
        return PartSegmenter(self.shape)

    def _round_coordinates(self, values: Array) -> Array:
        return round_coordinates(values, self.shape.diagonal)

    def _project_point_to_mesh(self, point: Array) -> Array:
        return self._round_coordinates(self.shape.find_closest_point(point)[1])

    def project_point_to_surface(self, point: Array, level: float) -> Array:
        """Project a `point` (3,) of the display mesh onto the full mesh, or onto this `level` of a field."""
        shape = self.shape
        if not isinstance(shape, FieldShape):
            return self._project_point_to_mesh(point)
        normalization = shape.normalization
        field = NormalizedField(shape.field, normalization).to(shape.field.device)
        start_points = torch.from_numpy(normalization.normalize_points(point)[None]).to(shape.field.device)
        max_step_length = MAX_PROJECTION_DISTANCE / PROJECTION_STEPS * 2
        normalized_level = level / normalization.scale
        projected_points = project_to_level_sets(
            field.evaluate_with_gradient, start_points, normalized_level, PROJECTION_STEPS, max_step_length
        )
        return self._round_coordinates(normalization.denormalize_points(projected_points[0].cpu().numpy()))

    def _compute_region_radius(self, handle_distances: Array) -> float:
        """Return the radius of a new sphere or box, given its distances (N,) to the existing handles."""
        diagonal = self.shape.diagonal
        clearance = CLEARANCE_RATIO * handle_distances.min(initial=np.inf)
        return round_length(
            np.clip(clearance, MIN_REGION_RADIUS * diagonal, DEFAULT_REGION_RADIUS * diagonal)
        )

    def _build_part_selection(self, part: SurfacePart) -> GeodesicSelection:
        return GeodesicSelection(self._round_coordinates(part.point), round_length(part.distance))

    def create_entry(self, tool: str, point: Array, level: float, handle_set: HandleSet) -> HandleFileEntry:
        """Create the entry that `tool` adds for a click at `point`.

        Args:
            tool: One of TOOL_NAMES.
            point: (3,) the clicked point of the display mesh.
            level: The displayed level set of a field. Only the Point tool uses it, and the other tools
                project `point` onto the shape's mesh.
            handle_set: The existing handles, which the region of a new handle avoids.
        """
        if tool == "point":
            return Handle("point", PointSelection(self.project_point_to_surface(point, level)[None]))
        point = self._project_point_to_mesh(point)
        if tool == "joint":
            center, limb_radius = self.segmenter.find_medial_sphere(point)
            joint_radius = round_length(JOINT_RADIUS_FACTOR * limb_radius)
            return JointHint(self._round_coordinates(center), joint_radius, "joint")
        no_points = np.empty((0, 3))
        if tool in STIFFNESS_FACTORS:
            selection = self._build_part_selection(self.segmenter.find_part(point, no_points))
            return StiffnessHint(selection, STIFFNESS_FACTORS[tool], f"{tool} part")

        occupied_points = np.vstack([no_points, *(each.sources for each in handle_set.constraints)])
        if tool == "sphere":
            radius = self._compute_region_radius(compute_norms(occupied_points - point))
            return Handle("handle", Sphere(point, radius))
        if tool == "box":
            half_extent = self._compute_region_radius(np.abs(occupied_points - point).max(1))
            return Handle("handle", Box(self._round_coordinates(pad_bounds(point, half_extent))))
        part = self.segmenter.find_part(point, occupied_points)
        pivot = None if part.neck_center is None else self._round_coordinates(part.neck_center)
        return Handle("handle", self._build_part_selection(part), pivot=pivot)

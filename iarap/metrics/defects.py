"""The defects of a pose, each with its location and cause: tears, separations, crushing and intersections."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from iarap.errors import Remedy
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.mesh.core import Mesh, compute_max_edge_lengths
from iarap.geometry.mesh.intersections import find_new_intersections, measure_penetration
from iarap.handles.constraints import Constraint
from iarap.metrics.distortion import StretchStatistics
from iarap.metrics.handle_errors import HandleResidual
from iarap.shapes.base import Shape

if TYPE_CHECKING:
    from iarap.solvers.graph.articulation import Articulation

DEFECT_KINDS = ("torn", "overstretched", "separated", "crushed", "intersecting")
# A correct pose also opens some creases and closes others, so a few torn or crushed faces are tolerated.
DEFECTIVE_FRACTION = 0.03  # of the strained area
MAX_STRETCH = 8.0  # one edge that grows by this factor is a defect
# Stretch beyond either limit is a tear. Less may be intended, as when a tentacle is doubled in length.
TEAR_FRACTION = 0.15
TEAR_STRETCH = 12.0
ADJACENT_DISTANCE = 0.03  # as a fraction of the diagonal; a nearer handle is adjacent to a tear
MAX_HANDLE_SAMPLES = 20_000


class Location(NamedTuple):
    """A point of the surface, in input coordinates."""

    rest_position: Array  # (3,)
    posed_position: Array  # (3,)

    @classmethod
    def from_vertices(cls, shape: Shape, mapped: Array, indices: Array) -> Location:
        """Return the centroid of the vertices at `indices`, in `shape` and in `mapped` (V, 3)."""
        return cls(shape.mesh.vertices[indices].mean(0), mapped[indices].mean(0))

    def round_rest_position(self, diagonal: float) -> list[float]:
        """Return the rest position, rounded to about 1e-4 times `diagonal`."""
        decimal_count = 4 - int(np.ceil(np.log10(diagonal)))
        return (self.rest_position.round(decimal_count) + 0.0).tolist()  # adding 0.0 converts -0.0 to 0.0


class Defect(NamedTuple):
    """One defect of a pose. The command line and the editor format these fields differently."""

    kind: str  # "unmet", or one of DEFECT_KINDS
    description: str  # a sentence without its final period
    locations: tuple[Location, ...]
    remedy: Remedy

    def format_message(self, diagonal: float) -> str:
        """Return the warning for the command line and the API, given the shape's bounding box `diagonal`."""
        positions = " and ".join(str(location.round_rest_position(diagonal)) for location in self.locations)
        suffix = f" near {positions}" if positions else ""
        return f"{self.description}{suffix}. {self.remedy.text}"


def describe_unmet_handle(residual: HandleResidual, is_invertible: bool, subdivision_count: int) -> Defect:
    """Return the defect for a handle whose `residual` exceeds its tolerance.

    Args:
        residual: The handle's error.
        is_invertible: Whether the map is invertible.
        subdivision_count: The number of times that the mesh has already been subdivided.
    """
    description = (
        f"Handle {residual.name!r} is off by {residual.distance:.3g}, "
        f"above its tolerance of {residual.tolerance:.3g}"
    )
    if residual.required_subdivisions:
        description += ". The mesh is too coarse to follow it"
        total_count = subdivision_count + residual.required_subdivisions
        remedy = Remedy(f"Use subdivide={total_count}.", setting="subdivide")
    elif is_invertible:
        description += ". An invertible map cannot pass a shape through itself"
        remedy = Remedy("Try the MLP, with model=mlp.", setting="model")
    else:
        remedy = Remedy("Check that the handles' targets are compatible, or increase steps.", setting="steps")
    return Defect("unmet", description, (), remedy)


def select_proxy_faces(shape: Shape, mapped: Array, max_stretch: float) -> Array:
    """Return the proxy faces (F, 3) of `shape`, except those that span parts separated in `mapped` (V, 3).

    Such a face stretches much more than `max_stretch`, the largest factor on the mesh itself.
    """
    indices, faces = shape.proxy_indices_and_faces
    if len(faces) == len(shape.mesh.faces):
        return faces
    rest_lengths = compute_max_edge_lengths(Mesh(shape.mesh.vertices[indices], faces))
    posed_lengths = compute_max_edge_lengths(Mesh(mapped[indices], faces))
    return faces[posed_lengths <= 2 * max_stretch * rest_lengths]


def _diagnose_stretch(shape: Shape, constraints: Sequence[Constraint], position: Array) -> tuple[str, str]:
    """Return the cause of the stretch at the rest `position` (3,) in terms of handles, and the remedy."""
    samples = [subsample_rows(constraint.sources, MAX_HANDLE_SAMPLES) for constraint in constraints]
    distances = np.array([compute_norms(points - position).min() for points in samples])
    names = [repr(constraints[index].handle.name) for index in distances.argsort()[:2]]
    if (distances < ADJACENT_DISTANCE * shape.diagonal).sum() > 1:
        remedy = "Increase the distance between the handles, or check that each selects only one part."
        return f"handles {names[0]} and {names[1]} are too close", remedy
    remedy = "Reduce the handles' motion, or check that each selects only one part."
    return f"handle {names[0]} stretches it too far", remedy


def _find_tear(
    shape: Shape,
    constraints: Sequence[Constraint],
    mapped: Array,
    stretch: StretchStatistics,
    articulation: Articulation | None,
) -> Defect | None:
    """Return a "torn" or "overstretched" defect at the most stretched face, or None within the limits.

    The limits on `stretch` are `MAX_STRETCH`, and a torn area of `DEFECTIVE_FRACTION` of the strained area.
    """

    def is_above_limits(max_stretch: float, max_fraction: float) -> bool:
        return stretch.max_stretch > max_stretch or stretch.torn_area > max_fraction * stretch.strained_area

    if not is_above_limits(MAX_STRETCH, DEFECTIVE_FRACTION):
        return None
    corners = shape.mesh.faces[stretch.max_stretch_face]
    location = Location.from_vertices(shape, mapped, corners)
    fused_parts = articulation.find_fused_parts(corners[0]) if articulation else None
    if fused_parts:
        cause = f"{fused_parts[0]} and {fused_parts[1]} are fused"
        remedy = "Cut the mesh there, or reduce their relative motion."
    else:
        cause, remedy = _diagnose_stretch(shape, constraints, location.rest_position)
    kind = "torn" if fused_parts or is_above_limits(TEAR_STRETCH, TEAR_FRACTION) else "overstretched"
    description = (
        f"The surface is {kind}: an edge is {stretch.max_stretch:.1f} times as long, because {cause}"
    )
    return Defect(kind, description, (location,), Remedy(remedy))


def _find_separation(articulation: Articulation | None) -> Defect | None:
    """Return a "separated" defect if attached components of `articulation` have separated, else None."""
    separation = articulation.find_separation() if articulation else None
    if not separation:
        return None
    part_names = " and ".join(dict.fromkeys(separation.part_names))
    description = (
        f"Components of {part_names} have come apart by {separation.distance:.2g}, "
        "because the handles' targets are too far apart"
    )
    location = Location(separation.rest_position, separation.posed_position)
    return Defect("separated", description, (location,), Remedy("Reduce the handles' motion."))


def _find_crushed_face(
    shape: Shape, mapped: Array, stretch: StretchStatistics, articulation: Articulation | None
) -> Defect | None:
    """Return a "crushed" defect at the most compressed face of `stretch`, or None.

    The crushed area must exceed `DEFECTIVE_FRACTION` of the strained area, and the face must not lie in a
    crease at a joint of `articulation`.
    """
    corners = shape.mesh.faces[stretch.min_area_ratio_face]
    is_crushed = stretch.crushed_area > DEFECTIVE_FRACTION * stretch.strained_area
    if not is_crushed or (articulation and articulation.find_creases(corners[:1], corners[1:2])[0]):
        return None
    location = Location.from_vertices(shape, mapped, corners)
    remedy = "Bend it less, increase the distance between the handles, or mark a joint where it should bend."
    return Defect("crushed", "The surface is crushed", (location,), Remedy(remedy))


def _find_intersection(
    shape: Shape, mapped: Array, stretch: StretchStatistics, articulation: Articulation | None
) -> Defect | None:
    """Return a defect for the largest new self-intersection of the proxy of `shape` at `mapped`, or None.

    Creases at the joints of `articulation` are excluded.
    """
    indices = shape.proxy_indices_and_faces[0]
    rest = Mesh(shape.mesh.vertices[indices], select_proxy_faces(shape, mapped, stretch.max_stretch))
    posed = mapped[indices]
    pairs = find_new_intersections(rest, posed)
    if articulation:
        first_vertices, second_vertices = indices[pairs[:, :, 0]].T
        pairs = pairs[~articulation.find_creases(first_vertices, second_vertices)]
    if not len(pairs):
        return None
    pair, depth = measure_penetration(rest, posed, pairs)
    faces = indices[pair]
    locations = tuple(Location.from_vertices(shape, mapped, corners) for corners in faces)
    names = [articulation.describe_part(corners[0]) if articulation else "the part" for corners in faces]
    description = f"The surface passes through itself by {depth:.2g}: {names[0]} enters {names[1]}"
    remedy = Remedy("Reduce the handles' motion, or add a handle that keeps the parts apart.")
    return Defect("intersecting", description, locations, remedy)


def find_defects(
    shape: Shape,
    constraints: Sequence[Constraint],
    mapped: Array,
    stretch: StretchStatistics,
    articulation: Articulation | None,
) -> list[Defect]:
    """Find the defects of a pose, in the order of `DEFECT_KINDS`.

    Args:
        shape: The shape at rest.
        constraints: The handles, bound to `shape`.
        mapped: (V, 3) the posed vertices.
        stretch: The statistics of the pose, from `measure_pose`.
        articulation: The solver's skeleton, if it has one. It names the parts and identifies creases.
    """
    defects = [
        _find_tear(shape, constraints, mapped, stretch, articulation),
        _find_separation(articulation),
        _find_crushed_face(shape, mapped, stretch, articulation),
        _find_intersection(shape, mapped, stretch, articulation),
    ]
    return [defect for defect in defects if defect is not None]

"""Loading and validating the inputs of a morph: two closed, outward-oriented boundaries, and landmarks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from iarap.errors import InputError
from iarap.formats.images import SILHOUETTE_SUFFIX, read_silhouette
from iarap.formats.text.points import read_points
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bbox_diagonal
from iarap.geometry.grids import sample_distance_grid
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.core import Mesh, remove_unreferenced_vertices, sample_surface
from iarap.geometry.mesh.mass_properties import (
    compute_mass_properties,
    compute_signed_volume,
    extract_closed_zero_set,
    join_loops,
)
from iarap.geometry.mesh.topology import is_closed, weld_vertices
from iarap.geometry.point_cloud.normals import fit_planes
from iarap.geometry.transforms.rigid import build_axis_rotation
from iarap.models.fields.base import DEFAULT_RESOLUTION
from iarap.models.fields.mesh import MeshField
from iarap.morphing.endpoints import MorphEndpoints, Placement, build_exact_sdf
from iarap.morphing.morph import Morph
from iarap.morphing.motions import Motion
from iarap.shapes.base import Shape
from iarap.shapes.loading import load_shape
from iarap.shapes.types import FieldShape

# A mesh is remeshed if more than this fraction of its surface does not separate inside from outside.
MAX_NON_BOUNDARY_FRACTION = 0.005
BOUNDARY_TEST_SAMPLE_COUNT = 4000
BOUNDARY_TEST_OFFSET = 1e-4  # along the normal, in normalized coordinates
MIN_RELATIVE_VOLUME = 2e-5  # volume / diagonal^D
MAX_LANDMARK_DISTANCE = 0.05  # from the surface, as a fraction of the diagonal

SCAN_POINT_COUNT = 20_000
NORMAL_NEIGHBOR_COUNT = 40


def _orient_faces_outward(mesh: Mesh) -> Mesh:
    return mesh if compute_signed_volume(mesh) >= 0 else Mesh(mesh.vertices, mesh.faces[:, ::-1])


def _is_valid_boundary(field: MeshField) -> bool:
    """Return whether `field.mesh` is closed, and is a consistently oriented boundary of its interior."""
    points, normals = sample_surface(field.mesh, BOUNDARY_TEST_SAMPLE_COUNT, np.random.default_rng(0))
    is_back_inside = field.contains_points(points - BOUNDARY_TEST_OFFSET * normals)
    is_front_inside = field.contains_points(points + BOUNDARY_TEST_OFFSET * normals)
    orientations = is_back_inside.astype(int) - is_front_inside  # 1: outward, -1: inward, 0: no boundary
    return is_closed(field.mesh) and bool(abs(orientations.mean()) > 1 - MAX_NON_BOUNDARY_FRACTION)


def _has_volume(mesh: Mesh) -> bool:
    if not len(mesh.faces):
        return False
    dimensions = mesh.vertices.shape[1]
    min_volume = MIN_RELATIVE_VOLUME * compute_bbox_diagonal(mesh.vertices) ** dimensions
    return compute_signed_volume(mesh) > min_volume


def _extract_boundary_mesh(shape: Shape, notes: list[str]) -> Mesh:
    """Return the boundary of a 3D `shape` in input coordinates, and append any repairs to `notes`."""
    if isinstance(shape, FieldShape):
        mesh = shape.field.extract(DEFAULT_RESOLUTION)
        if not is_closed(mesh):
            raise InputError(
                f"{shape.name}: the zero set extends beyond the bounds of the field, so it encloses no "
                "volume. Enlarge the bounds."
            )
        return _orient_faces_outward(mesh)

    field, normalization, _, repair_notes = shape.solid
    notes += repair_notes
    if isinstance(field, MeshField):
        if _is_valid_boundary(field):
            mesh = (
                field.mesh.transform_vertices(normalization.denormalize_points)
                if repair_notes
                else shape.mesh
            )
            return _orient_faces_outward(remove_unreferenced_vertices(weld_vertices(mesh))[0])
        notes.append(
            f"{shape.name} has holes, overlaps or flipped faces, so the morph uses its remeshed solid."
        )
    bounds = field.bounds()
    grid = RegularGrid.from_bounds(bounds, np.ptp(bounds, axis=0).max() / (DEFAULT_RESOLUTION - 1))
    mesh = extract_closed_zero_set(sample_distance_grid(grid, field.sample), grid.origin, grid.spacing)
    return mesh.transform_vertices(normalization.denormalize_points)


def _parse_polygons(source: Any) -> list[Array] | None:
    """Return the loops of `source` if it is an array (N, 2) or a sequence of them, and otherwise None."""
    if not isinstance(source, np.ndarray | list | tuple) or not len(source):
        return None
    try:
        is_single_loop = np.ndim(source[0]) == 1
        loops = [np.array(loop, np.float64) for loop in ([source] if is_single_loop else source)]
    except TypeError, ValueError:
        return None
    return loops if all(loop.shape[1:] == (2,) for loop in loops) else None


def _build_outline(loops: list[Array]) -> Mesh:
    """Build a 2D boundary from `loops` of any orientation. A loop inside an odd number of loops is a hole."""
    from skimage.measure import points_in_poly

    def remove_repeated_vertices(loop: Array) -> Array:
        return loop[(loop != np.roll(loop, 1, 0)).any(1)]

    def orient_loop(loop: Array) -> Array:
        enclosing_count = sum(points_in_poly(loop[:1], other)[0] for other in loops if other is not loop)
        is_hole = enclosing_count % 2 == 1
        is_clockwise = compute_signed_volume(join_loops([loop])) < 0
        return loop if is_clockwise == is_hole else loop[::-1]

    loops = [remove_repeated_vertices(loop) for loop in loops]
    for number, loop in enumerate(loops, 1):
        if len(loop) < 3 or not np.isfinite(loop).all():
            raise InputError(
                f"Loop {number} of the outline is not a polygon: expected at least 3 distinct vertices, "
                "all with finite coordinates."
            )
    return join_loops([orient_loop(loop) for loop in loops])


def load_boundary_mesh(source: Any, notes: list[str]) -> Mesh:
    """Load the closed, outward-oriented boundary of a solid, in input coordinates.

    Args:
        source: In 3D, any shape that `iarap.fit` accepts. In 2D, the path of a silhouette image, or one or
            more polygons (N, 2).
        notes: The list to which notes on repairs are appended.

    Returns:
        A triangle mesh in 3D, or a mesh whose faces are line segments in 2D.
    """
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == SILHOUETTE_SUFFIX:
        name = str(source)
        mesh = read_silhouette(Path(source))
    elif loops := _parse_polygons(source):
        name = "The outline"
        mesh = _build_outline(loops)
    else:
        shape = load_shape(source)
        name = shape.name
        mesh = _extract_boundary_mesh(shape, notes)
    if not _has_volume(mesh):
        raise InputError(
            f"{name}: too thin to morph: expected a volume above {MIN_RELATIVE_VOLUME:g} times the cube "
            "(in 2D, the square) of its bounding box diagonal. Thicken it."
        )
    return mesh


def load_morph_solids(source: Any, target: Any, notes: list[str]) -> list[Mesh]:
    """Load `source` and `target` with `load_boundary_mesh`, and check that their dimensions agree."""
    solids = [load_boundary_mesh(source, notes), load_boundary_mesh(target, notes)]
    source_dimensions = solids[0].vertices.shape[1]
    target_dimensions = solids[1].vertices.shape[1]
    if source_dimensions != target_dimensions:
        raise InputError(
            f"The first shape is {source_dimensions}D and the second is {target_dimensions}D. "
            "Give two shapes of the same dimension."
        )
    return solids


def _compute_invalid_landmark_mask(points: Array, solid: Mesh) -> Array:
    """Return a mask (L,) of the `points` (L, D) that are non-finite or off the surface of `solid`.

    The distance tolerance is `MAX_LANDMARK_DISTANCE` times the bounding box diagonal of `solid`.
    """
    max_distance = MAX_LANDMARK_DISTANCE * compute_bbox_diagonal(solid.vertices)
    is_finite = np.isfinite(points).all(1)
    distances = build_exact_sdf(solid)(np.where(is_finite[:, None], points, 0))
    return ~is_finite | (np.abs(distances) > max_distance)


def load_landmarks(landmarks: Any, solids: Sequence[Mesh]) -> Array:
    """Load pairs of corresponding points, and check that they lie on the surfaces of `solids`.

    Args:
        landmarks: None, a path or an array. Each row holds a point on the source and a point on the target.
        solids: The source and the target.

    Returns:
        The points (2, L, D) on the source and on the target, in input coordinates.
    """
    dimensions = solids[0].vertices.shape[1]
    column_count = 2 * dimensions
    if landmarks is None:
        return np.empty((2, 0, dimensions))
    if isinstance(landmarks, str | os.PathLike):
        name = str(landmarks)
        rows = read_points(Path(landmarks), column_count)
    else:
        name = "landmarks"
        try:
            rows = np.array(landmarks, np.float64).reshape(len(landmarks), column_count)
        except TypeError, ValueError:
            raise InputError(
                f"landmarks must be rows of {column_count} numbers. Give two {dimensions}D points per row."
            ) from None
    pairs = rows.reshape(-1, 2, dimensions).transpose(1, 0, 2).copy()
    for ordinal, solid, points in zip(("first", "second"), solids, pairs, strict=True):
        is_invalid = _compute_invalid_landmark_mask(points, solid)
        if is_invalid.any():
            index = is_invalid.argmax()
            raise InputError(
                f"{name}: landmark {index + 1} is not on the {ordinal} shape: expected a point within "
                f"{MAX_LANDMARK_DISTANCE:.0%} of the diagonal from its surface, "
                f"got {points[index].tolist()}. "
                "Give a point on the first shape and then one on the second, each in its shape's coordinates."
            )
    return pairs


class ShapePair:
    """The two solids of a morph, with their placement and their normalized endpoints.

    Args:
        solids: The source and the target, in input coordinates.
        landmarks: (2, L, D) corresponding points, in input coordinates.
        align: Whether to factor out the rotation between the principal axes.
        resolution: The number of grid samples along the longest axis, or None to derive it from the solids.
    """

    def __init__(self, solids: Sequence[Mesh], landmarks: Array, align: bool, resolution: int | None) -> None:
        self.solids = solids
        self.landmarks = landmarks
        self.resolution = resolution
        self.allow_rotation = bool(landmarks.size)  # the flow may rotate a solid to match its landmarks
        self.placement = Placement.from_solids(solids, align, landmarks)
        self.endpoints = MorphEndpoints.from_placement(
            solids, self.placement, resolution, self.allow_rotation
        )

    def morph(self, motion: Motion, detail: bool = True, correct: bool = True) -> Morph:
        """Build the morph of a `motion` trained on this pair. See `Morph` for `detail` and `correct`."""
        sizes = [[len(solid.vertices), len(solid.faces)] for solid in self.solids]
        placement = vars(self.placement)
        morph = Morph(motion, placement, sizes, self.resolution, self.allow_rotation, detail, correct)
        return morph.set_solids(self.solids, self.endpoints)


def rotate_solid(solid: Mesh, degrees: float) -> Mesh:
    """Rotate `solid` by `degrees` about its centroid: around the x axis in 3D, and in the plane in 2D."""
    dimensions = solid.vertices.shape[1]
    centroid = compute_mass_properties(solid).centroid
    axis = np.eye(3)[0 if dimensions == 3 else 2]
    rotation = build_axis_rotation(axis, np.radians(degrees))[:dimensions, :dimensions]
    return Mesh((solid.vertices - centroid) @ rotation.T + centroid, solid.faces)


def simulate_noisy_scan(solid: Mesh, noise_percent: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Sample a noisy point cloud from the surface of `solid` (section 3 of the supplement).

    Args:
        solid: A 3D mesh.
        noise_percent: The standard deviation of the Gaussian noise, in percent of the diagonal.
        rng: The source of random numbers.

    Returns:
        The points (N, 3), and normals (N, 3) estimated from them. The true normals only set the signs.
    """
    points, true_normals = sample_surface(solid, SCAN_POINT_COUNT, rng)
    noise_std = noise_percent / 100 * compute_bbox_diagonal(solid.vertices)
    points = points + rng.normal(0, noise_std, points.shape)
    _, neighbor_indices = KDTree(points).query(points, NORMAL_NEIGHBOR_COUNT)
    _, _, normals = fit_planes(points[neighbor_indices])
    signs = np.where(np.einsum("ni,ni->n", normals, true_normals) < 0, -1, 1)
    return points, normals * signs[:, None]

"""Box and sphere regions, and the clipping of triangles to a region."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from iarap.geometry.arrays import Array, compute_norms, iterate_chunks
from iarap.geometry.bounds import pad_bounds
from iarap.geometry.mesh.core import Mesh, compute_area_vectors

TARGET_TRIANGLE_COUNT = 16_384  # triangles near a region are split until there are about this many
MAX_SPLIT_ITERATIONS = 60
SPLIT_EDGE_RATIO = 0.4  # an iteration splits triangles with an edge above this fraction of the longest edge
BISECTION_COUNT = 28  # the iterations that locate a region's boundary on an edge

# points (N, 3) and the indices (N,) of the faces that they lie on -> mask (N,) of the selected points
SelectionPredicate = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Box:
    """An axis-aligned box."""

    bounds: Array  # (2, 3)

    def compute_signed_distances(self, points: Array) -> Array:
        """Return the Chebyshev distances (N,) of `points` (N, 3) from the boundary, negative inside."""
        axis_distances = np.maximum(self.bounds[0] - points, points - self.bounds[1])
        return np.maximum(np.maximum(axis_distances[:, 0], axis_distances[:, 1]), axis_distances[:, 2])


@dataclass(frozen=True)
class Sphere:
    """A solid sphere."""

    center: Array  # (3,)
    radius: float

    @property
    def bounds(self) -> Array:
        return pad_bounds(self.center, self.radius)

    def compute_signed_distances(self, points: Array) -> Array:
        """Return the Euclidean distances (N,) of `points` (N, 3) from the boundary, negative inside."""
        return compute_norms(points - self.center) - self.radius


Region = Box | Sphere


def is_in_region(region: Region, points: Array, tolerance: float) -> Array:
    """Return a mask (N,) of the `points` (N, 3) that lie in `region`, or within `tolerance` of it."""
    masks = [region.compute_signed_distances(chunk) <= tolerance for chunk in iterate_chunks(points)]
    return np.concatenate(masks) if masks else np.zeros(0, bool)


def find_faces_near_bounds(mesh: Mesh, bounds: Array) -> Array:
    """Return the indices of the faces that do not lie entirely outside one plane of `bounds` (2, 3)."""

    def compute_outcodes(vertices: Array) -> Array:
        """Return for each of `vertices` a bit mask of the six planes of `bounds` that it lies outside of."""
        is_outside = np.hstack([vertices < bounds[0], vertices > bounds[1]]).view(np.uint8)
        return sum(column << bit for bit, column in enumerate(is_outside.T))

    outcodes = np.concatenate([compute_outcodes(chunk) for chunk in iterate_chunks(mesh.vertices)])
    masks = [
        (outcodes[faces[:, 0]] & outcodes[faces[:, 1]] & outcodes[faces[:, 2]]) == 0
        for faces in iterate_chunks(mesh.faces)
    ]
    return np.flatnonzero(np.concatenate(masks))


def _roll_corners(triangles: Array, first_corners: Array) -> Array:
    """Return the corners (3, F, 3) of `triangles` (F, 3, 3) in cyclic order from `first_corners` (F,)."""
    return triangles[np.arange(len(first_corners)), (first_corners + np.arange(3)[:, None]) % 3]


def bisect_large_triangles(triangles: Array, face_indices: Array, bounds: Array) -> tuple[Array, Array]:
    """Split the largest `triangles` repeatedly, and keep those whose bounding boxes overlap `bounds` (2, 3).

    Args:
        triangles: (F, 3, 3) corner positions.
        face_indices: (F,) the mesh face that contains each triangle.

    Returns:
        The new `triangles` (M, 3, 3) and `face_indices` (M,).
    """
    for _ in range(MAX_SPLIT_ITERATIONS):
        lower = reduce(np.minimum, triangles.swapaxes(0, 1))
        upper = reduce(np.maximum, triangles.swapaxes(0, 1))
        is_overlapping = ((upper >= bounds[0]) & (lower <= bounds[1])).all(1)
        triangles = triangles[is_overlapping]
        face_indices = face_indices[is_overlapping]
        if not 0 < len(triangles) < TARGET_TRIANGLE_COUNT:
            break
        edge_lengths = compute_norms(np.roll(triangles, -1, 1) - triangles)
        is_large = reduce(np.maximum, edge_lengths.T) > SPLIT_EDGE_RATIO * edge_lengths.max()
        a, b, c = _roll_corners(triangles[is_large], edge_lengths[is_large].argmax(1))
        midpoints = (a + b) / 2
        halves = [np.stack([a, midpoints, c], 1), np.stack([midpoints, b, c], 1)]
        triangles = np.vstack([triangles[~is_large], *halves])
        split_indices = face_indices[is_large]
        face_indices = np.concatenate([face_indices[~is_large], split_indices, split_indices])
    return triangles, face_indices


def _bisect_segments(
    starts: Array, ends: Array, face_indices: Array, is_start_selected: Array, predicate: SelectionPredicate
) -> Array:
    """Return the points (N, 3) where `predicate` changes between `starts` and `ends` (N, 3)."""
    if not len(starts):
        return starts
    for _ in range(BISECTION_COUNT):
        midpoints = (starts + ends) / 2
        matches_start = (predicate(midpoints, face_indices) == is_start_selected)[:, None]
        starts = np.where(matches_start, midpoints, starts)
        ends = np.where(matches_start, ends, midpoints)
    return starts


def clip_triangles(
    triangles: Array, face_indices: Array, predicate: SelectionPredicate
) -> tuple[Array, Array]:
    """Clip `triangles` to the region that `predicate` selects. The result is exact for a planar boundary.

    Args:
        triangles: (F, 3, 3) corner positions.
        face_indices: (F,) the mesh face that contains each triangle.

    Returns:
        The new `triangles` (M, 3, 3) and `face_indices` (M,), without degenerate triangles.
    """
    is_selected = predicate(triangles.reshape(-1, 3), face_indices.repeat(3)).reshape(-1, 3)
    is_whole = is_selected.all(1)
    is_cut = is_selected.any(1) & ~is_whole
    cut_indices = face_indices[is_cut]

    # In a cut triangle, corner `a` is the one that is alone on its side of the boundary.
    is_a_selected = is_selected[is_cut].sum(1) == 1
    a, b, c = _roll_corners(triangles[is_cut], (is_selected[is_cut] == is_a_selected[:, None]).argmax(1))
    crossings = _bisect_segments(
        np.vstack([a, a]), np.vstack([b, c]), np.tile(cut_indices, 2), np.tile(is_a_selected, 2), predicate
    )
    ab, ac = np.split(crossings, 2)

    # The selected part is either the triangle at `a`, or the remaining quadrilateral as two triangles.
    clipped = np.vstack(
        [
            triangles[is_whole],
            np.stack([a, ab, ac], 1)[is_a_selected],
            np.stack([ab, b, c], 1)[~is_a_selected],
            np.stack([ab, c, ac], 1)[~is_a_selected],
        ]
    )
    quad_indices = cut_indices[~is_a_selected]
    clipped_indices = np.concatenate(
        [face_indices[is_whole], cut_indices[is_a_selected], quad_indices, quad_indices]
    )
    has_area = compute_norms(compute_area_vectors(clipped)) > 0
    return clipped[has_area], clipped_indices[has_area]

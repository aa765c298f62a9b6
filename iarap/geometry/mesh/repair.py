"""Separation of the faces that bound a solid from duplicate faces and from sheets.

A sheet is a surface with the exterior on both of its sides. All meshes here are welded and of about unit
size.
"""

import igl
import numpy as np

from iarap.geometry.arrays import Array, compute_norms, iterate_chunks, normalize_rows, segment_sum
from iarap.geometry.graphs import deduplicate_edges, label_components, list_half_edges
from iarap.geometry.mesh.core import Mesh, compute_area_vectors, sample_points_on_faces
from iarap.geometry.mesh.queries import RAY_COUNT, TriangleTree
from iarap.geometry.mesh.topology import hash_positions

NORMAL_OFFSET = 1e-4  # the distance from a face to the query points on its two sides
WINDING_SAMPLE_COUNT = 10_000
NEGLIGIBLE_AREA_FRACTION = 0.001  # defects in a smaller fraction of the area are not repaired
WINDING_TOLERANCE = 0.25  # winding numbers that differ by less count as equal
MIN_INTERIOR_WINDING = 0.6  # a point with a smaller absolute winding number is outside
MIN_SHEET_VISIBILITY_RATIO = 0.25  # of the visibility of a sheet's less visible side to that of the other
MIN_SHEET_FLATNESS = 0.3  # the ratio of the norm of a patch's summed area vectors to its area
MIN_SHEET_SAMPLE_FRACTION = 0.6  # of a patch's samples that must have an integer mean winding number


def orient_faces(mesh: Mesh) -> Mesh:
    """Flip faces of `mesh` so that each has the majority orientation of its connected component."""
    faces, components = igl.bfs_orient(mesh.faces)
    flip_counts = np.bincount(components, (faces != mesh.faces).any(1))
    is_mostly_flipped = flip_counts > np.bincount(components) / 2
    return Mesh(mesh.vertices, np.where(is_mostly_flipped[components, None], faces[:, ::-1], faces))


def remove_duplicate_faces(faces: Array) -> Array:
    """Return `faces` (F, 3) without those that repeat an earlier face with the same orientation."""
    canonical_faces = np.take_along_axis(faces, (faces.argmin(1)[:, None] + np.arange(3)) % 3, 1)
    first_indices = np.unique(hash_positions(canonical_faces), return_index=True)[1]
    return faces[np.sort(first_indices)]


class _FaceWindingNumbers:
    """The generalized winding numbers of a mesh directly in front of its faces and directly behind them.

    Attributes:
        normals: (F, 3) unit face normals.
        sample_faces: (N,) the face indices of uniform surface samples.
        sample_values: (2, N) the winding numbers in front of and behind those samples.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.normals = normalize_rows(compute_area_vectors(mesh.vertices[mesh.faces]))
        self._tree = igl.FastWindingNumberBVH()
        self._tree.init(*mesh)
        rng = np.random.default_rng(0)
        points, self.sample_faces = sample_points_on_faces(mesh, WINDING_SAMPLE_COUNT, rng)
        self.sample_values = self._evaluate_both_sides(points, self.normals[self.sample_faces])

    def _evaluate_both_sides(self, points: Array, normals: Array) -> Array:
        front_values = self._tree.winding_number(points + NORMAL_OFFSET * normals)
        back_values = self._tree.winding_number(points - NORMAL_OFFSET * normals)
        return np.stack([front_values, back_values])

    def evaluate_face_centroids(self) -> Array:
        """Return the winding numbers (2, F) in front of and behind the centroid of each face."""
        return self._evaluate_both_sides(self._mesh.vertices[self._mesh.faces].mean(1), self.normals)


def _mask_canceled_faces(winding_numbers: Array) -> Array:
    """Return a mask (N,) of the faces with equal `winding_numbers` (2, N) on both sides.

    Such a face is canceled by a coincident face of opposite orientation.
    """
    return np.abs(winding_numbers[0] - winding_numbers[1]) < WINDING_TOLERANCE


def classify_double_sided_faces(mesh: Mesh) -> tuple[Array, Array]:
    """Classify the coincident faces of `mesh` with opposite orientations, for any triangulation of each side.

    If one of two such faces points to the exterior, it bounds the solid. If both do, they form a sheet. If
    neither does, they lie between two solids that touch.

    Returns:
        A mask (F,) of the faces that bound the solid, including all single-sided faces, and a mask (F,) of
        the faces of sheets.
    """
    is_boundary = np.ones(len(mesh.faces), bool)
    is_sheet = np.zeros(len(mesh.faces), bool)
    windings = _FaceWindingNumbers(mesh)
    if _mask_canceled_faces(windings.sample_values).mean() <= NEGLIGIBLE_AREA_FRACTION:
        return is_boundary, is_sheet
    tree = TriangleTree(mesh)
    rng = np.random.default_rng(0)
    canceled_indices = np.flatnonzero(_mask_canceled_faces(windings.evaluate_face_centroids()))
    for indices in iterate_chunks(canceled_indices):
        points = rng.dirichlet([1, 1, 1], (len(indices), RAY_COUNT)) @ mesh.vertices[mesh.faces[indices]]
        normals = windings.normals[indices]
        offsets = NORMAL_OFFSET * normals[:, None]
        front_visibility = tree.estimate_visibility(points + offsets, normals, rng)
        back_visibility = tree.estimate_visibility(points - offsets, -normals, rng)
        min_visibility = np.minimum(front_visibility, back_visibility)
        max_visibility = np.maximum(front_visibility, back_visibility)
        is_sheet[indices] = min_visibility > MIN_SHEET_VISIBILITY_RATIO * max_visibility
        is_boundary[indices] = (front_visibility > back_visibility) & ~is_sheet[indices]
    return is_boundary, is_sheet


def _label_manifold_patches(faces: Array) -> Array:
    """Return the component labels (F,) of `faces` (F, 3), connected by edges with exactly two faces."""
    edge_indices = deduplicate_edges(list_half_edges(faces))[1]
    manifold_half_edges = np.flatnonzero(np.bincount(edge_indices)[edge_indices] == 2)
    face_pairs = manifold_half_edges[np.argsort(edge_indices[manifold_half_edges])].reshape(-1, 2) // 3
    return label_components(face_pairs, len(faces))


def mask_sheet_faces(mesh: Mesh) -> Array:
    """Return a mask (F,) of the faces of `mesh` in manifold patches that bound no volume.

    `mesh` must be consistently oriented. The mean of the winding numbers on the two sides of a face is an
    integer on a sheet, and a half-integer on the boundary of a solid.
    """
    labels = _label_manifold_patches(mesh.faces)
    area_vectors = compute_area_vectors(mesh.vertices[mesh.faces])
    patch_areas = np.bincount(labels, compute_norms(area_vectors))
    is_flat = compute_norms(segment_sum(labels, area_vectors)) > MIN_SHEET_FLATNESS * patch_areas
    if not is_flat.any():
        return is_flat[labels]
    windings = _FaceWindingNumbers(mesh)
    means = windings.sample_values.mean(0)
    is_integer = np.abs(means - means.round()) < WINDING_TOLERANCE
    votes = np.bincount(labels[windings.sample_faces], is_integer - MIN_SHEET_SAMPLE_FRACTION, len(is_flat))
    return (is_flat & (votes > 0))[labels]


def mask_dangling_faces(mesh: Mesh) -> Array:
    """Return a mask (F,) of the faces of a consistently oriented `mesh` with the interior on neither side."""
    windings = _FaceWindingNumbers(mesh)
    dangling_fraction = np.mean(np.abs(windings.sample_values).max(0) < MIN_INTERIOR_WINDING)
    if dangling_fraction <= 10 * NEGLIGIBLE_AREA_FRACTION:
        return np.zeros(len(mesh.faces), bool)
    return np.abs(windings.evaluate_face_centroids()).max(0) < MIN_INTERIOR_WINDING

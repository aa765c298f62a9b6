"""Differentiable rotations, and the interpolation of rigid motions."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import normalize

from iarap.geometry.arrays import Array, normalize_rows
from iarap.geometry.transforms.rigid import fit_rigid_motion

NEIGHBOR_COUNT = 8  # per point, in the graph along which rotation vectors are unwrapped


def _apply_givens_rotation(u: Tensor, v: Tensor, cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
    return cosine * u - sine * v, sine * u + cosine * v


def apply_euler_rotation(angles: Tensor, vectors: Tensor) -> Tensor:
    """Rotate `vectors` (3, ...) about the x, y and z axes in that order, by `angles` (3, ...) in radians."""
    cosines = angles.cos()
    sines = angles.sin()
    cos_x, cos_y, cos_z = cosines
    sin_x, sin_y, sin_z = sines
    x, y, z = vectors
    y, z = _apply_givens_rotation(y, z, cos_x, sin_x)
    z, x = _apply_givens_rotation(z, x, cos_y, sin_y)
    x, y = _apply_givens_rotation(x, y, cos_z, sin_z)
    return torch.stack([x, y, z])


def compute_rotation_displacements(rotation_vectors: Tensor, vectors: Tensor) -> Tensor:
    """Return R v - v (..., 3) for `rotation_vectors` and `vectors` v (..., 3), by Rodrigues' formula."""
    revolutions = rotation_vectors.norm(dim=-1, keepdim=True) / (2 * torch.pi)
    cross_products = cross(rotation_vectors, vectors)
    sine_term = (2 * revolutions).sinc() * cross_products
    cosine_term = revolutions.sinc().square() / 2 * cross(rotation_vectors, cross_products)
    return sine_term + cosine_term


def build_rotation_matrices(rotation_vectors: Tensor) -> Tensor:
    """Convert `rotation_vectors` (N, 3) to rotation matrices (N, 3, 3)."""
    identity = torch.eye(3, dtype=rotation_vectors.dtype, device=rotation_vectors.device)[None]
    return (identity + compute_rotation_displacements(rotation_vectors[:, None], identity)).mT


def fit_orthonormal_frames(first: Tensor, second: Tensor) -> Tensor:
    """Return the rotations (N, 3, 3) whose first two rows best match `first` and `second` (N, 3).

    Those rows are the polar factor of the 3 x 2 matrix of the two vectors, in closed form.
    """
    normals = normalize(cross(first, second), dim=-1, eps=1e-30)
    tangents = normalize(first + cross(second, normals), dim=-1, eps=1e-30)
    return torch.stack([tangents, cross(normals, tangents), normals], -2)


def build_tangent_frames(normals: Tensor, angles: Tensor) -> Tensor:
    """Return rotations (N, 3, 3) whose last rows are the unit `normals` (N, 3).

    `angles` (N,) rotates each pair of tangents about its normal, in radians from an arbitrary direction.
    """
    least_aligned_axes = torch.zeros_like(normals).scatter_(1, normals.abs().argmin(1, keepdim=True), 1.0)
    references = normalize(cross(normals, least_aligned_axes), dim=1)
    tangents = angles.cos()[:, None] * references + angles.sin()[:, None] * cross(normals, references)
    return torch.stack([tangents, cross(normals, tangents), normals], 1)


def compute_arc_parameters(sources: Array, targets: Array, rotation_vector: Array | None = None) -> Array:
    """Return the parameters that `interpolate_arcs` needs to move one handle rigidly.

    Args:
        sources: (N, 3) the handle's points at rest.
        targets: (N, 3) their target positions.
        rotation_vector: (3,) the handle's rotation. The default is the best fit, with an angle of at most pi.

    Returns:
        (N, 2, 3) the rotation vector and the offset from the handle's centroid, for each point.
    """
    if rotation_vector is None:
        rotation_vector = Rotation.from_matrix(fit_rigid_motion(sources, targets)[0]).as_rotvec()
    return np.stack([np.broadcast_to(rotation_vector, sources.shape), sources - sources.mean(0)], 1)


def interpolate_arcs(sources: Tensor, targets: Tensor, arcs: Tensor, fraction: float) -> Tensor:
    """Return the points (N, 3) at `fraction` of their paths from `sources` to `targets` (N, 3).

    Each handle rotates at a constant rate while its centroid moves in a straight line. `arcs` (N, 2, 3) is
    from `compute_arc_parameters`.
    """
    rotation_vectors, offsets = arcs.unbind(1)
    return (
        sources.lerp(targets, fraction)
        + compute_rotation_displacements(fraction * rotation_vectors, offsets)
        - fraction * compute_rotation_displacements(rotation_vectors, offsets)
    )


def interpolate_screw_motions(displacements: Tensor, rotation_vectors: Tensor, fractions: Tensor) -> Tensor:
    """Return the displacements (N, 3) of points after `fractions` (N, 1) of their screw motions.

    Along the screw axis, a point moves at constant speed. Perpendicular to it, the partial chord is the full
    chord, rotated and scaled.

    Args:
        displacements: (N, 3) the displacement at the end of each motion.
        rotation_vectors: (N, 3) the rotation of each motion, with an angle below 2 pi.
        fractions: (N, 1) from 0 at the start to 1 at the end.
    """
    angles = (rotation_vectors.square().sum(1, keepdim=True) + 1e-12).sqrt()
    axes = rotation_vectors / angles
    chord_angles = (fractions - 1) * angles / 2
    axial = axes * (axes * displacements).sum(1, keepdim=True)
    chords = chord_angles.cos() * (displacements - axial) + chord_angles.sin() * cross(axes, displacements)
    chord_scales = (fractions * angles / (2 * torch.pi)).sinc() / (angles / (2 * torch.pi)).sinc()
    return fractions * (axial + chord_scales * chords)


def unwrap_rotation_vectors(points: Array, rotations: Array) -> Array:
    """Convert `rotations` (N, 3, 3) at `points` (N, 3) to rotation vectors (N, 3) that are smooth beyond pi.

    Each quaternion takes the sign of its parent in a minimum spanning tree of the nearest-neighbor graph. The
    root is an extra node with the identity rotation, so the tree starts at the least rotated points.
    """
    root = len(points)
    quaternions = np.vstack([Rotation.from_matrix(rotations).as_quat(), [0, 0, 0, 1]])
    neighbors = KDTree(points).query(points, NEIGHBOR_COUNT + 1)[1][:, 1:]
    heads = np.c_[neighbors, np.full(len(points), root)].ravel()
    tails = np.repeat(np.arange(len(points)), NEIGHBOR_COUNT + 1)
    similarities = np.abs((quaternions[heads] * quaternions[tails]).sum(1))
    costs = 2 - similarities + (heads == root)  # an edge to the root costs more than any other
    tree = minimum_spanning_tree(coo_array((costs, (tails, heads)), shape=(root + 1, root + 1)))
    order, parents = breadth_first_order(tree, root, directed=False)
    for node in order[1:]:
        if quaternions[node] @ quaternions[parents[node]] < 0:
            quaternions[node] *= -1
    vector_parts = quaternions[:root, :3]
    scalar_parts = quaternions[:root, 3:]
    half_angles = np.arctan2(np.linalg.norm(vector_parts, axis=1, keepdims=True), scalar_parts)
    return normalize_rows(vector_parts) * 2 * half_angles

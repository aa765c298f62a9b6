"""Least-squares rotations and rigid motions, in NumPy."""

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.geometry.arrays import Array, compute_norms, normalize_rows


def fit_rotations(covariances: Array) -> Array:
    """Return the rotations R (..., 3, 3) that maximize trace(R^T C) for the `covariances` C (..., 3, 3).

    C is the sum of the outer products `target source^T`.
    """
    left, _, right = np.linalg.svd(covariances)
    left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]
    return left @ right


def fit_rigid_motion(sources: Array, targets: Array) -> tuple[Array, Array]:
    """Return the least-squares rotation (3, 3) and translation (3,) from `sources` to `targets` (N, 3).

    Collinear points leave the rotation about their line undetermined. The smallest rotation is then chosen.
    """
    source_centroid = sources.mean(0)
    target_centroid = targets.mean(0)
    covariance = np.einsum("ni,nj->ij", targets - target_centroid, sources - source_centroid) / len(sources)
    regularization = 1e-10 * np.abs(covariance).max() + 1e-24
    rotation = fit_rotations(covariance + regularization * np.eye(3))
    return rotation, target_centroid - rotation @ source_centroid


def build_axis_rotation(axis: Array, radians: float) -> Array:
    """Return the right-handed rotation (3, 3) by `radians` about `axis` (3,), which may have any length."""
    return Rotation.from_rotvec(radians * axis / np.linalg.norm(axis)).as_matrix()


def find_nearest_rotation_vector(rotation: Array, reference: Array) -> Array:
    """Return the rotation vector (3,) of `rotation` (3, 3) that is nearest to the vector `reference` (3,).

    The rotation vectors of one rotation differ by multiples of 2 pi along its axis.
    """
    rotation_vector = Rotation.from_matrix(rotation).as_rotvec()
    axis = normalize_rows(rotation_vector if compute_norms(rotation_vector) > 1e-9 else reference)
    revolution_count = np.rint((reference - rotation_vector) @ axis / (2 * np.pi))
    return rotation_vector + 2 * np.pi * axis * revolution_count

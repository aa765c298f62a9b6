"""Transformation of the covariances and spherical harmonics of Gaussian splats by a map's Jacobian."""

import math
from itertools import combinations

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.geometry.arrays import Array, compute_dot_products, compute_norms, normalize_rows

JACOBI_SWEEP_COUNT = 4  # few sweeps suffice, because Jacobi's method converges quadratically
MIN_LOG_SCALE_RATIO = -30  # the logarithm of the smallest ratio of a splat's axis to its longest axis


def _orthogonalize_columns(matrices: Array) -> Array:
    """Return M V for `matrices` M (N, R, K), where the rotation V makes M[:3] V have orthogonal columns.

    One-sided Jacobi keeps the columns in order, and computes small and large ones to the same relative error.
    """
    columns = list(np.ascontiguousarray(matrices.T))
    for _ in range(JACOBI_SWEEP_COUNT):
        for i, j in combinations(range(len(columns)), 2):
            first = columns[i]
            second = columns[j]
            # The rotation angle t has tan(2 t) = twice_dot / difference.
            twice_dot = 2 * (first[:3] * second[:3]).sum(0)
            difference = (second[:3] * second[:3] - first[:3] * first[:3]).sum(0)
            hypotenuse = np.sqrt(difference * difference + twice_dot * twice_dot)
            tangent = twice_dot / np.copysign(np.abs(difference) + hypotenuse + 1e-300, difference)
            cosine = 1 / np.sqrt(1 + tangent * tangent)
            columns[i] = cosine * (first - tangent * second)
            columns[j] = cosine * (second + tangent * first)
    return np.stack(columns).T


def _build_frames(axes: Array) -> Array:
    """Return the rotations (N, 3, 3) whose first two columns are parallel to those of `axes` (N, 3, K)."""
    first = normalize_rows(axes[..., 0])
    second = normalize_rows(axes[..., 1])
    return np.stack([first, second, np.cross(first, second)], 2)


def compute_polar_rotations(jacobians: Array) -> Array:
    """Return the rotations R (N, 3, 3) of the polar decompositions J = R S of `jacobians` (N, 3, 3)."""
    identities = np.broadcast_to(np.eye(3), jacobians.shape)
    # For the SVD J = U D V^T, orthogonalizing J stacked on I gives U D stacked on V. Then R = U V^T.
    factors = _orthogonalize_columns(np.concatenate([jacobians, identities], 1))
    return _build_frames(factors[:, :3]) @ factors[:, 3:].mT


def transform_covariances(quaternions: Array, log_scales: Array, jacobians: Array) -> tuple[Array, Array]:
    """Transform the covariance C of each splat to J C J^T.

    Args:
        quaternions: (N, 4) orientations, scalar first.
        log_scales: (N, K) logarithms of the standard deviations. K is 3, or 2 for flat splats.
        jacobians: (N, 3, 3) the matrices J.

    Returns:
        The new `quaternions` and `log_scales`. Each quaternion keeps its norm, and the axes keep their order.
    """
    axes = Rotation.from_quat(quaternions, scalar_first=True).as_matrix()[..., : log_scales.shape[1]]
    max_log_scales = log_scales.max(1, keepdims=True)
    relative_scales = np.exp(np.maximum(log_scales - max_log_scales, MIN_LOG_SCALE_RATIO))
    new_axes = _orthogonalize_columns(jacobians @ axes * relative_scales[:, None])
    unit_quaternions = Rotation.from_matrix(_build_frames(new_axes)).as_quat(scalar_first=True)
    alignments = compute_dot_products(unit_quaternions, quaternions)
    signed_norms = np.copysign(compute_norms(quaternions), alignments)
    new_log_scales = log_scales + np.log(compute_norms(new_axes.mT) / relative_scales)
    return unit_quaternions * signed_norms[:, None], new_log_scales


def evaluate_spherical_harmonics(directions: Array, degree: int) -> list[Array]:
    """Evaluate the real spherical harmonics at the unit `directions` (3, ...).

    Returns:
        One array (2 l + 1, ...) for each band l from 1 to `degree`. Its rows are m = -l to l, with the
        Condon-Shortley phase, as in 3D Gaussian splatting.
    """
    x, y, z = directions
    bands = [np.empty((2 * band + 1, *z.shape), z.dtype) for band in range(degree + 1)]
    # `cosine` and `sine` are the real and imaginary parts of (x + i y)^m.
    cosine = np.ones_like(z)
    sine = np.zeros_like(z)
    for m in range(degree + 1):
        # `legendre` is the associated Legendre polynomial divided by sin^m of the polar angle.
        previous_legendre = 0.0
        legendre = (-1) ** m * math.prod(range(1, 2 * m, 2))
        divisor = 2 if m == 0 else 1
        for band in range(m, degree + 1):
            scale = math.sqrt((2 * band + 1) / (2 * math.pi) / math.perm(band + m, 2 * m) / divisor)
            bands[band][band - m] = scale * legendre * sine
            bands[band][band + m] = scale * legendre * cosine
            next_legendre = ((2 * band + 1) * z * legendre - (band + m) * previous_legendre) / (band + 1 - m)
            previous_legendre = legendre
            legendre = next_legendre
        next_cosine = x * cosine - y * sine
        sine = x * sine + y * cosine
        cosine = next_cosine
    return bands[1:]


def rotate_spherical_harmonics(coefficients: Array, rotations: Array) -> Array:
    """Rotate view-dependent colors, so that the new color in direction R d is the old color in direction d.

    Each band rotates independently. It is sampled in a few directions, and refitted by least squares.

    Args:
        coefficients: (N, C, (L + 1)^2 - 1) for C color channels and the bands 1 to L.
        rotations: (N, 3, 3) the matrices R.

    Returns:
        The new `coefficients`, in float32.
    """
    degree = math.isqrt(coefficients.shape[2] + 1) - 1
    directions = normalize_rows(np.random.default_rng(0).normal(size=(2 * degree + 5, 3)))
    source_directions = (directions @ rotations.transpose(2, 1, 0)).astype(np.float32)  # R^T d, (3, P, N)
    band_starts = np.arange(2, degree + 1) ** 2 - 1
    bands = np.split(coefficients.T.astype(np.float32, order="C"), band_starts)
    target_bases = evaluate_spherical_harmonics(directions.T, degree)
    source_bases = evaluate_spherical_harmonics(source_directions, degree)
    rotated_bands = []
    for band, target_basis, source_basis in zip(bands, target_bases, source_bases, strict=True):
        pseudoinverse = np.linalg.pinv(target_basis).astype(np.float32)
        rotated_bands.append(np.einsum("kcn,kjn->jcn", band, pseudoinverse.T @ source_basis))
    return np.concatenate(rotated_bands).T

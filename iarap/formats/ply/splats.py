"""Detect the Gaussian splat properties of a PLY file, and transform them under a deformation."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iarap.formats.attributes import JacobianFunction
from iarap.formats.errors import FileFormatError
from iarap.formats.ply.layout import FLOAT_TYPE_CODES, PlyElement, PlyLayout, PlyProperty
from iarap.geometry.arrays import compute_dot_products

COMPRESSED_SPLAT_SUFFIXES = (".splat", ".ksplat", ".spz", ".sog")
DECOMPRESSION_HINT = "Convert it to a plain PLY, as with PlayCanvas's `splat-transform IN OUT.ply`"
MAX_SH_DEGREE = 8
SH_C0 = 0.5 / math.sqrt(math.pi)  # the value of the spherical harmonic (SH) of degree 0
SPLAT_CHUNK_SIZE = 8192
MIN_OPACITY_LOGIT = -2.5  # an opacity of 8%
IDENTITY_JACOBIAN_TOLERANCE = 1e-6  # a splat whose Jacobian is this close to the identity is not rewritten


class SplatProperties(NamedTuple):
    """The vertex properties of Gaussian splats that a deformation changes, other than the position."""

    quaternion: list[PlyProperty]
    log_scales: list[PlyProperty]  # two for flat splats, otherwise three
    sh_coefficients: list[PlyProperty]  # those above degree 0, which may be none


def _find_numbered_properties(vertex_element: PlyElement, prefix: str) -> list[PlyProperty]:
    """Return the properties `prefix`_0, `prefix`_1, ..., up to the first that is absent."""
    properties: list[PlyProperty] = []
    while found := vertex_element.find_properties(f"{prefix}_{len(properties)}"):
        properties += found
    return properties


def find_splat_properties(vertex_element: PlyElement) -> SplatProperties | None:
    """Return the splat properties of `vertex_element`, or None if its vertices are not Gaussian splats."""
    if vertex_element.find_properties("packed_position"):
        raise FileFormatError("holds compressed Gaussian splats", DECOMPRESSION_HINT)
    quaternion = _find_numbered_properties(vertex_element, "rot")
    log_scales = _find_numbered_properties(vertex_element, "scale")
    sh_coefficients = _find_numbered_properties(vertex_element, "f_rest")
    if len(quaternion) != 4 or len(log_scales) not in (2, 3):
        return None
    if any(prop.type_code not in FLOAT_TYPE_CODES for prop in quaternion + log_scales + sh_coefficients):
        raise FileFormatError("holds quantized Gaussian splats", "Export them with float properties")
    degree = math.isqrt(len(sh_coefficients) // 3 + 1) - 1
    if len(sh_coefficients) != 3 * degree * (degree + 2) or degree > MAX_SH_DEGREE:
        raise FileFormatError(
            f"its splats have {len(sh_coefficients)} f_rest values, "
            f"which match no degree of spherical harmonics up to {MAX_SH_DEGREE}",
            "Export them with 0, 9, 24, 45 or 72",
        )
    return SplatProperties(quaternion, log_scales, sh_coefficients)


def compute_opacity_mask(logits: np.ndarray) -> np.ndarray:
    """Return the mask (N,) `logits >= min(MIN_OPACITY_LOGIT, median(logits))` for the opacity `logits`."""
    logits = np.nan_to_num(logits, nan=-np.inf)
    median = np.quantile(logits, 0.5, method="lower")
    return logits >= min(MIN_OPACITY_LOGIT, median)


def _find_changed_splats(quaternions: np.ndarray, log_scales: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return a mask (N,) of the valid splats whose Jacobian in `matrices` (N, 3, 3) is not the identity."""
    determinants = compute_dot_products(np.cross(matrices[:, 0], matrices[:, 1]), matrices[:, 2])
    is_finite = np.isfinite(quaternions.sum(1) + log_scales.max(1) + determinants)
    is_valid = is_finite & quaternions.any(1) & (determinants != 0)
    return is_valid & (np.abs(matrices - np.eye(3)).max((1, 2)) > IDENTITY_JACOBIAN_TOLERANCE)


def deform_splats(
    layout: PlyLayout, properties: SplatProperties, centers: np.ndarray, jacobians: JacobianFunction
) -> Iterator[tuple[list[PlyProperty], np.ndarray]]:
    """Transform splat covariances by `jacobians`, and spherical harmonics by their polar rotations.

    Invalid splats, and those with a singular Jacobian, keep their values.

    Args:
        layout: The file to read the rest values from.
        properties: The result of `find_splat_properties`.
        centers: (N, 3) rest positions.
        jacobians: The deformation's Jacobians.

    Yields:
        Each nonempty group of `properties`, with its posed values (N, k).
    """
    from iarap.geometry.transforms.gaussians import (
        compute_polar_rotations,
        rotate_spherical_harmonics,
        transform_covariances,
    )
    from iarap.runtime.torch_threads import parallel_map

    all_quaternions = layout.read_scalar_properties(properties.quaternion)
    all_log_scales = layout.read_scalar_properties(properties.log_scales)
    all_coefficients = None
    if properties.sh_coefficients:
        all_coefficients = layout.read_scalar_properties(properties.sh_coefficients, np.float32)

    def deform_chunk(chunk: tuple[slice, np.ndarray]) -> None:
        rows, matrices = chunk
        quaternions = all_quaternions[rows]
        log_scales = all_log_scales[rows]
        is_changed = _find_changed_splats(quaternions, log_scales, matrices)
        if not is_changed.any():
            return
        matrices = matrices[is_changed]
        quaternions[is_changed], log_scales[is_changed] = transform_covariances(
            quaternions[is_changed], log_scales[is_changed], matrices
        )
        if all_coefficients is not None:
            coefficients = all_coefficients[rows]
            by_channel = coefficients[is_changed].reshape(len(matrices), 3, -1)
            rotated = rotate_spherical_harmonics(by_channel, compute_polar_rotations(matrices))
            coefficients[is_changed] = rotated.reshape(len(matrices), -1)

    chunks = (slice(start, start + SPLAT_CHUNK_SIZE) for start in range(0, len(centers), SPLAT_CHUNK_SIZE))
    parallel_map(deform_chunk, ((rows, jacobians(centers[rows])) for rows in chunks))
    yield properties.quaternion, all_quaternions
    yield properties.log_scales, all_log_scales
    if all_coefficients is not None:
        yield properties.sh_coefficients, all_coefficients

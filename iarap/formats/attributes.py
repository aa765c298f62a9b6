"""Transformations of vertex attributes: colors between color spaces, and directions under a deformation.

PLY, OBJ, OFF and XYZ store sRGB colors, and glTF stores linear ones. Normals are transformed by the cofactor
matrix of the deformation's Jacobian, and tangents by the Jacobian itself.
"""

from collections.abc import Callable

import numpy as np

from iarap.geometry.arrays import compute_norms, iterate_chunks, normalize_rows

DIRECTION_TOLERANCE = 1e-6
"""A direction that changes by less than this fraction of its length keeps its original value."""

_NORMAL_SPLIT_TOLERANCE = 10 * DIRECTION_TOLERANCE
"""A shared normal is duplicated if a component differs between its vertices by more than this."""

JacobianFunction = Callable[[np.ndarray], np.ndarray]
"""Maps rest points (N, 3) to a deformation's Jacobians (N, 3, 3). Row i holds the derivatives of output i."""


def quantize_colors(values: np.ndarray, max_value: float | None = None) -> np.ndarray:
    """Quantize `values` from [0, `max_value`] to uint8, clipping them and replacing NaN by 0.

    By default, `max_value` is 255 if any value is at least 2, and 1 otherwise.
    """
    if not max_value:
        max_value = 255 if (values >= 2).any() else 1
    return np.rint(np.clip(np.nan_to_num(values * (255 / max_value)), 0, 255)).astype(np.uint8)


def convert_srgb_to_linear(colors: np.ndarray) -> np.ndarray:
    """Convert uint8 sRGB `colors` (N, 3 or 4) to linear float32 in [0, 1]. Alpha is linear in both."""
    levels = np.arange(256) / 255
    linear_levels = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return np.hstack([linear_levels[colors[:, :3]], levels[colors[:, 3:]]]).astype("<f4")


def convert_linear_to_srgb(colors: np.ndarray) -> np.ndarray:
    """Convert linear `colors` (N, 3 or 4) in [0, 1] to uint8 sRGB. Alpha is linear in both."""
    linear = colors[:, :3].clip(0, 1)
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return quantize_colors(np.hstack([srgb, colors[:, 3:]]), max_value=1)


def compute_cofactor_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return det(M) M^-T for each M of `matrices` (..., 3, 3). It is also defined for a singular M."""
    entries = matrices.T
    cyclic_pairs = ((1, 2), (2, 0), (0, 1))
    cofactors = [
        [entries[c, a] * entries[d, b] - entries[d, a] * entries[c, b] for a, b in cyclic_pairs]
        for c, d in cyclic_pairs
    ]
    return np.array(cofactors).T


def transform_vectors(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply `vectors` (N, 3) by `matrices` (N, 3, 3), or by a single matrix (3, 3)."""
    return np.einsum("...ij,...j->...i", matrices, vectors)


def transform_directions(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply `vectors` (N, 3) by `matrices` (N, 3, 3) or (3, 3), preserving their lengths.

    A vector is returned unchanged if its change is below `DIRECTION_TOLERANCE`, or if it is mapped to zero.
    """
    lengths = compute_norms(vectors)
    transformed = normalize_rows(transform_vectors(matrices, vectors)) * lengths[:, None]
    is_changed = compute_norms(transformed - vectors) > DIRECTION_TOLERANCE * lengths
    is_changed &= compute_norms(transformed) > 0
    return np.where(is_changed[:, None], transformed, vectors)


def deform_normals(
    normals: np.ndarray,
    points: np.ndarray,
    jacobians: JacobianFunction,
    point_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Transform `normals` by the cofactor matrices of `jacobians`.

    Args:
        normals: (N, 3) rest normals.
        points: (V, 3) rest positions.
        jacobians: Evaluated in chunks, once for each distinct point of a chunk.
        point_indices: (N,) the row of `points` at which each normal is located. By default, normal i is
            located at point i.

    Returns:
        (N, 3) posed normals, with the lengths of `normals`.
    """
    if point_indices is None:
        point_indices = np.arange(len(normals))
    order = np.argsort(point_indices, kind="stable")
    posed_normals = np.empty(normals.shape)
    for rows in iterate_chunks(order):
        unique_indices, inverse = np.unique(point_indices[rows], return_inverse=True)
        cofactors = compute_cofactor_matrices(jacobians(points[unique_indices]))[inverse]
        posed_normals[rows] = transform_directions(cofactors, normals[rows])
    return posed_normals


def index_unique_pairs(keys: np.ndarray, values: np.ndarray, key_count: int) -> tuple[np.ndarray, ...]:
    """Assign an index to each distinct (key, value) pair in `keys` and `values`.

    For k < `key_count`, pair k is key k with its first value, or with -1 if the key does not occur. The
    remaining pairs follow, sorted by key.

    Args:
        keys: (C,) integers in [0, `key_count`).
        values: (C,) non-negative integers.
        key_count: The number of possible keys.

    Returns:
        The key (P,) and the value (P,) of each distinct pair, and the pair index (C,) of each input row.
    """
    first_values = np.full(key_count, -1, np.int64)
    first_values[keys[::-1]] = values[::-1]
    is_extra = first_values[keys] != values
    radix = int(values.max(initial=0)) + 1
    extra_codes, inverse = np.unique(
        keys[is_extra].astype(np.int64) * radix + values[is_extra], return_inverse=True
    )
    pair_indices = keys.astype(np.int64)
    pair_indices[is_extra] = key_count + inverse
    pair_keys = np.concatenate([np.arange(key_count), extra_codes // radix])
    pair_values = np.concatenate([first_values, extra_codes % radix])
    return pair_keys, pair_values, pair_indices


def deform_indexed_normals(
    normals: np.ndarray,
    normal_indices: np.ndarray,
    vertex_indices: np.ndarray,
    vertices: np.ndarray,
    jacobians: JacobianFunction,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Deform `normals`, which face corners reference through `normal_indices`.

    A normal that several vertices use is duplicated wherever their Jacobians transform it differently.

    Args:
        normals: (N, 3) rest normals.
        normal_indices: (C,) the row of `normals` at each corner.
        vertex_indices: (C,) the row of `vertices` at each corner.
        vertices: (V, 3) rest positions.
        jacobians: The deformation's Jacobians.

    Returns:
        The N posed normals followed by D duplicates (N + D, 3), the row of `normals` that each duplicate
        came from (D,), in ascending order, and the new `normal_indices` (C,).
    """
    normal_count = len(normals)
    source_indices, pair_vertices, pair_indices = index_unique_pairs(
        normal_indices, vertex_indices, normal_count
    )
    posed = normals[source_indices]
    is_used = pair_vertices >= 0
    posed[is_used] = deform_normals(posed[is_used], vertices, jacobians, pair_vertices[is_used])
    is_kept = (np.abs(posed - posed[source_indices]) > _NORMAL_SPLIT_TOLERANCE).any(axis=1)
    is_kept[:normal_count] = True
    new_indices = np.where(is_kept, np.cumsum(is_kept) - 1, source_indices)[pair_indices]
    return posed[is_kept], source_indices[is_kept][normal_count:], new_indices

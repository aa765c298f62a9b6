"""Deformations with known Jacobians, and helpers that apply them to shape files.

A deformation is a function from points (N, 3) to their posed positions (N, 3) and Jacobians (N, 3, 3).
"""

import numpy as np

from iarap.formats.shape_io import read_shape, write_posed_shape

ROTATION_Z_90 = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


def make_affine_map(matrix=None, translation=0.0):
    """Return the deformation x -> `matrix` x + `translation`, which is the identity by default."""
    if matrix is None:
        matrix = np.eye(3)

    def apply_affine_map(points):
        return points @ matrix.T + translation, np.tile(matrix, (len(points), 1, 1))

    return apply_affine_map


def apply_quadratic_bend(points):
    """Apply the deformation z += x^2 / 2, which gives the plane z = 0 the normal (-x, 0, 1)."""
    jacobians = np.tile(np.eye(3), (len(points), 1, 1))
    jacobians[:, 2, 0] = points[:, 0]
    return points + np.outer(points[:, 0] ** 2 / 2, [0, 0, 1]), jacobians


def compute_bent_normals(points):
    """Return the unit normals (N, 3) at `points` of the plane z = 0 after `apply_quadratic_bend`."""
    normals = np.column_stack([-points[:, 0], np.zeros(len(points)), np.ones(len(points))])
    return normals / np.linalg.norm(normals, axis=1, keepdims=True)


def write_file(path, content):
    """Write `content`, which is text or bytes, without newline translation, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def deform_file(source_path, deformation, output_path):
    """Apply `deformation` to the shape in `source_path`, and return the `WriteResult` of `output_path`."""
    shape = read_shape(source_path)
    posed, _ = deformation(shape.vertices)
    return write_posed_shape(shape, posed, lambda points: deformation(points)[1], output_path)


def write_and_deform_file(directory, suffix, content, deformation, output_suffix=None):
    """Write `content` to rest.SUFFIX in `directory`, deform it to posed.SUFFIX, and return that path."""
    source_path = write_file(directory / f"rest{suffix}", content)
    output_path = directory / f"posed{output_suffix or suffix}"
    return deform_file(source_path, deformation, output_path).paths[0]


def compute_signed_areas(shape):
    """Return the signed area (F,) of each triangle of `shape`, projected onto the xy plane."""
    a, b, c = shape.vertices[shape.faces].swapaxes(0, 1)
    return np.cross(b - a, c - a)[:, 2] / 2

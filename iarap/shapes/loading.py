"""Creation of a shape from a path, arrays, a trimesh object or a callable."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from iarap.errors import InputError
from iarap.formats.shape_io import read_shape
from iarap.formats.weights import is_field, is_grid_with_bounds, read_field
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import EMPTY_FACES, Mesh
from iarap.models.fields.base import Field
from iarap.models.fields.callable import CallableField
from iarap.models.fields.grid import GridField
from iarap.shapes.base import Shape
from iarap.shapes.types import DiscreteShape, FieldShape, MeshShape, PointCloudShape

# The names of shapes without a path, which begin error messages.
DEFAULT_SHAPE_NAME = "The shape"
DEFAULT_FIELD_NAME = "The field"


def _create_discrete_shape(name: str, geometry: Mesh, **source: Any) -> DiscreteShape:
    shape_class = MeshShape if len(geometry.faces) else PointCloudShape
    return shape_class(name, geometry, **source)


def _check_faces(faces: Array, vertex_count: int) -> None:
    requirement = f"The shape's faces must be integers within [0, {vertex_count - 1}]"
    if faces.dtype.kind not in "iu":
        raise InputError(f"{requirement}, got dtype {faces.dtype}.")
    if (faces < 0).any() or (faces >= vertex_count).any():
        raise InputError(f"{requirement}, got values from {faces.min()} to {faces.max()}.")


def _load_arrays(vertices: Any, faces_or_normals: Any, trimesh: Any = None) -> DiscreteShape:
    """Create a mesh or a point cloud from copies of array-like values.

    Args:
        vertices: (V, 3) positions. Points with normals may be non-finite, which marks them as missing.
        faces_or_normals: Integer faces (F, 3), floating-point normals (V, 3), or None for bare points.
        trimesh: The trimesh object that the values came from.
    """
    try:
        vertices = np.array(vertices, np.float64)
        second = EMPTY_FACES if faces_or_normals is None else np.array(faces_or_normals)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The shape must be a pair of numeric arrays, vertices (V, 3) and faces (F, 3) ({error})."
        ) from None
    if vertices.shape[1:] != (3,) or second.shape[1:] != (3,) or not len(vertices):
        raise InputError(
            "The shape must have vertices (V, 3) with V > 0 and faces (F, 3), "
            f"got arrays of shapes {vertices.shape} and {second.shape}."
        )
    is_finite = np.isfinite(vertices).all(1)
    has_normals = second.dtype.kind == "f" and second.shape == vertices.shape
    if has_normals and is_finite.any():
        points = Mesh(vertices[is_finite], EMPTY_FACES)
        return PointCloudShape(DEFAULT_SHAPE_NAME, points, normals=second[is_finite])
    if not is_finite.all():
        index = is_finite.argmin()
        raise InputError(
            f"The shape's vertices must be finite, got {vertices[index].tolist()} at index {index}. "
            "Correct or remove that vertex."
        )
    _check_faces(second, len(vertices))
    return _create_discrete_shape(
        DEFAULT_SHAPE_NAME, Mesh(vertices, second.astype(np.int64)), trimesh=trimesh
    )


def _load_field_shape(source: Any, path: Path | None) -> FieldShape:
    if path:
        source = read_field(path)
    elif is_grid_with_bounds(source):
        source = GridField.of(*source)
    field = source if isinstance(source, Field) else CallableField(source)
    try:
        return FieldShape(str(path or DEFAULT_FIELD_NAME), field, path)
    except InputError as error:
        raise InputError(f"{path}: {error}" if path else str(error)) from None


def load_shape(source: Any) -> Shape:
    """Convert `source` to a shape, or raise InputError.

    Args:
        source: A `Shape`, which is returned as it is; the path of a mesh, point cloud or field; a pair
            (vertices, faces), (points, normals) or (grid, bounds); an array of points (N, 3); an object with
            `vertices`, such as a Trimesh; or a signed distance function.
    """
    if isinstance(source, Shape):
        return source
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if is_field(source):
        return _load_field_shape(source, path)
    if path:
        file = read_shape(path)
        return _create_discrete_shape(str(path), Mesh(file.vertices, file.faces), file=file, path=path)
    if isinstance(source, tuple | list) and len(source) == 2:
        return _load_arrays(*source)
    if getattr(source, "ndim", 0) == 2:
        return _load_arrays(source, None)
    if hasattr(source, "vertices"):
        trimesh = source if hasattr(source, "visual") else None
        return _load_arrays(source.vertices, getattr(source, "faces", None), trimesh)
    raise InputError(
        f"The shape must be a path, a Trimesh, arrays or a callable, got {type(source).__name__}."
    )

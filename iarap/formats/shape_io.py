"""Read a shape from any supported format, and write it posed, converted or animated."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable, read_bytes
from iarap.formats.attributes import JacobianFunction
from iarap.formats.errors import (
    MAX_FILE_BYTES,
    FileFormatError,
    check_coordinates,
    check_indices,
    translate_format_errors,
)
from iarap.formats.gltf.asset import serialize_asset
from iarap.formats.gltf.builder import build_asset, encode_gltf
from iarap.formats.gltf.clip import AnimationClip, build_animated_asset
from iarap.formats.gltf.file import GltfFile
from iarap.formats.gltf.scene import GltfScene
from iarap.formats.obj import ObjFile, encode_obj
from iarap.formats.off import OffFile, encode_off
from iarap.formats.output_writer import OutputWriter, WriteResult
from iarap.formats.ply.file import PlyFile, encode_ply
from iarap.formats.ply.splats import COMPRESSED_SPLAT_SUFFIXES, DECOMPRESSION_HINT
from iarap.formats.polygon_mesh import PolygonMesh, Polygons, ShapeFile
from iarap.formats.stl import StlFile, encode_stl
from iarap.formats.text.edits import ByteChunk
from iarap.formats.xyz import XyzFile, encode_xyz


class _ShapeFormat(NamedTuple):
    """A format's reader and encoder, and the data that the encoder can store."""

    file_class: Callable[[Path, bytes], ShapeFile]
    encode: Callable[[PolygonMesh, OutputWriter], Iterable[ByteChunk]]
    supports_point_clouds: bool = True
    supports_normals: bool = True
    supports_face_colors: bool = False
    supports_materials: bool = False


_FORMATS = {
    ".obj": _ShapeFormat(ObjFile, encode_obj),
    ".ply": _ShapeFormat(PlyFile, encode_ply, supports_face_colors=True),
    ".stl": _ShapeFormat(StlFile, encode_stl, supports_point_clouds=False, supports_normals=False),
    ".off": _ShapeFormat(OffFile, encode_off, supports_normals=False),
    ".gltf": _ShapeFormat(GltfFile, encode_gltf, supports_materials=True),
    ".glb": _ShapeFormat(GltfFile, encode_gltf, supports_materials=True),
    ".xyz": _ShapeFormat(XyzFile, encode_xyz),
}
SHAPE_SUFFIXES = tuple(_FORMATS)


def _get_format(path: Path) -> _ShapeFormat:
    if path.suffix.lower() not in _FORMATS:
        cause = f"{path.suffix} is not a supported shape format" if path.suffix else "has no suffix"
        raise InputError(f"{path}: {cause}. Use one of {', '.join(SHAPE_SUFFIXES)}.")
    return _FORMATS[path.suffix.lower()]


def _check_output_path(path: Path, is_point_cloud: bool, input_paths: list[Path]) -> None:
    output_format = _get_format(path)
    if is_point_cloud and not output_format.supports_point_clouds:
        raise InputError(
            f"{path}: this format stores only triangles, and the shape has none. Use .ply or .xyz."
        )
    check_path_writable(path, input_paths)


def _record_conversion_losses(mesh: PolygonMesh, output_format: _ShapeFormat, writer: OutputWriter) -> None:
    if mesh.materials is not None and not output_format.supports_materials:
        writer.record_data_loss("materials and textures")
    for feature in mesh.omitted_features:
        writer.record_data_loss(feature)
    if mesh.face_colors is not None and not output_format.supports_face_colors:
        writer.record_data_loss("face colors")


def _check_faces_are_finite(shape: ShapeFile) -> None:
    if not len(shape.missing_indices):
        return
    referenced_indices = shape.missing_indices[np.isin(shape.missing_indices, shape.faces)]
    if len(referenced_indices):
        raise FileFormatError(
            f"vertex {referenced_indices[0]} (counting from 0) is not finite, and a face uses it",
            "Remove that face, or repair the vertex",
        )


def read_shape(path: Path) -> ShapeFile:
    """Read the mesh or point cloud at `path`, whose case-insensitive suffix selects the format."""
    if path.suffix.lower() in COMPRESSED_SPLAT_SUFFIXES:
        raise InputError(f"{path}: holds packed Gaussian splats. {DECOMPRESSION_HINT}.")
    input_format = _get_format(path)
    data = read_bytes(path, MAX_FILE_BYTES)
    with translate_format_errors(path):
        if not data:
            raise FileFormatError("is empty")
        if data.startswith(b"version https://git-lfs"):
            raise FileFormatError(
                "is a Git LFS pointer, not the model", "Fetch the model with `git lfs pull`"
            )
        shape = input_format.file_class(path, data)
        _check_faces_are_finite(shape)
        return shape


def check_shape_output(shape: ShapeFile | None, path: Path) -> None:
    """Raise `InputError` if `shape`, or a new mesh if it is None, could not be written to `path`.

    Jobs call this before their computation starts.
    """
    if shape is None:
        _check_output_path(path, is_point_cloud=False, input_paths=[])
        return
    _check_output_path(path, is_point_cloud=not len(shape.faces), input_paths=[shape.path])
    if _get_format(path).file_class is not type(shape):
        with translate_format_errors(shape.path):
            shape.to_polygon_mesh()  # a conversion parses more of the file than `read_shape` does


def write_posed_shape(
    shape: ShapeFile,
    posed: np.ndarray,
    jacobians: JacobianFunction,
    path: Path,
    copy_external_files: bool = False,
) -> WriteResult:
    """Write `shape` with the vertex positions `posed` to `path`.

    If `path` has the source format, the source content is rewritten. Otherwise, the shape is converted.

    Args:
        shape: The rest shape.
        posed: (V, 3) the new positions.
        jacobians: Called in chunks, and only for normals, tangents, morph targets and Gaussian splats.
        path: The output file, whose suffix selects the format.
        copy_external_files: Whether to also copy materials and images from outside the model's directory.
    """
    _check_output_path(path, is_point_cloud=not len(shape.faces), input_paths=[shape.path])
    posed = np.asarray(posed, np.float64)
    if posed.shape != shape.vertices.shape:
        raise ValueError(f"expected posed vertices of shape {shape.vertices.shape}, got {posed.shape}")
    with translate_format_errors(path):
        check_coordinates(posed)
    posed = shape.restore_missing_points(posed)
    output_format = _get_format(path)
    writer = OutputWriter(path, shape.path, copy_external_files)
    with translate_format_errors(shape.path):
        if output_format.file_class is type(shape):
            return writer.write_files(shape.rewrite_geometry(posed, jacobians, writer))
        mesh = shape.to_polygon_mesh()
        _record_conversion_losses(mesh, output_format, writer)
        if not output_format.supports_normals:
            writer.record_data_loss("vertex normals", mesh.normals is not None)
            mesh = replace(mesh, normals=None)
        mesh = mesh.apply_deformation(posed, jacobians)
        return writer.write_files(output_format.encode(mesh, writer))


def write_polygon_mesh(mesh: PolygonMesh, path: Path) -> WriteResult:
    """Write `mesh`, which has no source file, to `path`. A note in the result lists the omitted features."""
    _check_output_path(path, is_point_cloud=not len(mesh.polygons), input_paths=[])
    output_format = _get_format(path)
    writer = OutputWriter(path)
    _record_conversion_losses(mesh, output_format, writer)
    with translate_format_errors(path):
        check_coordinates(mesh.vertices)
        check_indices(mesh.polygons.corners, len(mesh.vertices))
        return writer.write_files(output_format.encode(mesh, writer))


def write_mesh(
    vertices: np.ndarray, faces: np.ndarray, path: Path, colors: np.ndarray | None = None
) -> WriteResult:
    """Write `vertices` (V, 3), triangles `faces` (F, 3) and optional uint8 `colors` (V, 3 or 4) to `path`."""
    vertices = np.asarray(vertices, np.float64)
    polygons = Polygons.from_triangles(np.asarray(faces).reshape(-1, 3))
    return write_polygon_mesh(PolygonMesh(vertices, polygons, vertex_colors=colors), path)


def check_clip_output(path: Path, input_paths: list[Path]) -> None:
    """Raise `InputError` unless `path` is a writable glTF file that is not among `input_paths`."""
    if path.suffix.lower() not in (".glb", ".gltf"):
        raise InputError(f"{path}: a clip is a glTF file. Use the suffix .glb or .gltf.")
    check_path_writable(path, input_paths)


def _build_scene(shape: ShapeFile | PolygonMesh, writer: OutputWriter) -> tuple[GltfScene, np.ndarray]:
    """Return `shape` as a glTF scene, and the index in `shape.vertices` of each of the scene's vertices."""
    if isinstance(shape, GltfFile):
        return shape.scene, np.arange(len(shape.vertices))
    if isinstance(shape, ShapeFile):
        mesh = shape.to_polygon_mesh()
        mesh = replace(mesh, vertices=shape.restore_missing_points(mesh.vertices))
    else:
        mesh = shape
    _record_conversion_losses(mesh, _get_format(writer.path), writer)
    asset, source_indices = build_asset(mesh, writer)
    return GltfScene(asset), source_indices


def write_clip(shape: ShapeFile | PolygonMesh, clip: AnimationClip, path: Path) -> WriteResult:
    """Write `shape` at rest to the glTF file `path`, with one animation that plays `clip`."""
    source_path = shape.path if isinstance(shape, ShapeFile) else None
    writer = OutputWriter(path, source_path)
    with translate_format_errors(source_path or path):
        scene, source_indices = _build_scene(shape, writer)
        asset = build_animated_asset(scene, source_indices, clip, writer)
        return writer.write_files(serialize_asset(asset, writer, is_conversion=True))

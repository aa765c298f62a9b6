"""The format-independent data model.

Every format implements `ShapeFile`, which retains the parsed file so that its geometry can be rewritten in
place. A conversion between formats goes through `PolygonMesh`: polygons, attributes and materials.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from iarap.formats.attributes import (
    JacobianFunction,
    deform_indexed_normals,
    deform_normals,
    index_unique_pairs,
)
from iarap.formats.errors import (
    MAX_FACES,
    check_coordinates,
    check_count,
    check_indices,
    translate_format_errors,
)
from iarap.formats.output_writer import OutputWriter
from iarap.formats.text.edits import ByteChunk
from iarap.geometry.mesh.core import EMPTY_FACES, Armature

MAX_EAR_CLIPPING_CORNERS = 2000
"""A concave polygon with more corners than this is triangulated as a fan."""

_MAX_EAR_TESTS_PER_CORNER = 50
"""Bounds the search for ears, because a self-intersecting polygon may have none."""

_INVERTED_AREA_TOLERANCE = 1e-9
"""A fan triangle is inverted if its signed area is below minus this fraction of its polygon's area."""

_SEAM_TOLERANCE = 1e-6
"""The attribute values at the corners of one vertex are equal if they differ by at most this."""


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray, step: int = 1) -> np.ndarray:
    """Concatenate the ranges `starts[i] + step * arange(lengths[i])` into one array."""
    output_offsets = np.cumsum(lengths, dtype=np.int64) - lengths
    total_length = int(lengths.sum())
    return np.repeat(starts - step * output_offsets, lengths) + np.arange(0, step * total_length, step)


def triangulate_strip(strip: np.ndarray) -> np.ndarray:
    """Return the nondegenerate triangles (F, 3) of `strip` (N,), which restarts after each negative index."""
    positions = np.arange(len(strip))
    positions_since_restart = positions - np.maximum.accumulate(np.where(strip < 0, positions, -1)) - 1
    is_reversed = positions_since_restart[:-2] % 2 == 1
    triangles = np.column_stack([strip[:-2], strip[1:-1], strip[2:]])
    triangles[is_reversed] = triangles[is_reversed][:, [0, 2, 1]]
    has_distinct_corners = (triangles != np.roll(triangles, 1, axis=1)).all(axis=1)
    return triangles[has_distinct_corners & (triangles >= 0).all(axis=1)]


def _is_ear(triangle: np.ndarray, points: np.ndarray) -> bool:
    """Return whether `triangle` (3,) is degenerate, or is counterclockwise and contains none of `points`.

    Points in the plane are complex numbers. Any of `points` (N,) at a corner of `triangle` is ignored.
    """
    edges = np.roll(triangle, -1) - triangle
    cross_product = (edges[0].conjugate() * edges[1]).imag
    if cross_product <= 0:
        return bool(cross_product == 0)
    offsets = points[:, None] - triangle
    is_left_of_edge = (edges.conjugate() * offsets).imag >= 0
    is_inside = (is_left_of_edge & (offsets != 0)).all(axis=1)
    return not is_inside.any()


def _clip_ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return a triangulation (N - 2, 3) of `outline` (N, 3), which is counterclockwise about `normal`."""
    axis = int(np.abs(normal).argmax())
    projected = outline[:, (axis + 1) % 3] + 1j * np.sign(normal[axis]) * outline[:, (axis + 2) % 3]
    remaining = list(range(len(projected)))
    triangles = []
    index = 0
    test_budget = _MAX_EAR_TESTS_PER_CORNER * len(projected)
    while len(remaining) >= 3:
        index %= len(remaining)
        test_budget -= 1
        corners = [remaining[index - 1], remaining[index], remaining[(index + 1) % len(remaining)]]
        if test_budget < 0 or _is_ear(projected[corners], projected[remaining]):
            triangles.append(corners)
            del remaining[index]
            index -= 1
        else:
            index += 1
    return np.array(triangles)


@dataclass(frozen=True)
class Polygons:
    """P faces with any number of corners, C in total.

    Attributes:
        corners: (C,) the vertex indices of all polygons, concatenated.
        corner_counts: (P,) the number of corners of each polygon.
    """

    corners: np.ndarray
    corner_counts: np.ndarray

    @staticmethod
    def from_triangles(faces: np.ndarray) -> Polygons:
        return Polygons(faces.reshape(-1), np.broadcast_to(np.int32(3), len(faces)))

    def __len__(self) -> int:
        return len(self.corner_counts)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(P,) the index in `corners` at which each polygon starts."""
        return np.cumsum(self.corner_counts, dtype=np.int64) - self.corner_counts

    @cached_property
    def has_only_triangles(self) -> bool:
        return bool((self.corner_counts == 3).all())

    def count_triangles(self) -> np.ndarray:
        """Return the number of triangles (P,) into which each polygon is divided."""
        return np.maximum(self.corner_counts - 2, 0)

    def triangulate_faces(self, vertices: np.ndarray, corner_values: np.ndarray | None = None) -> np.ndarray:
        """Triangulate the polygons in order: convex ones as fans, and concave ones by ear clipping.

        Args:
            vertices: (V, 3) the positions that `corners` index.
            corner_values: (C,) a value for each corner, such as a UV index. The default is `corners`.

        Returns:
            (F, 3) the entry of `corner_values` at each corner of each triangle.
        """
        check_indices(self.corners, len(vertices))
        if corner_values is None:
            corner_values = self.corners
        if self.has_only_triangles:
            check_count(len(self), MAX_FACES, "triangles")
            return corner_values.reshape(-1, 3)
        triangle_counts = self.count_triangles()
        check_count(int(triangle_counts.sum()), MAX_FACES, "triangles")
        second_corners = concatenate_ranges(self.offsets + 1, triangle_counts)
        fans = np.column_stack([np.repeat(self.offsets, triangle_counts), second_corners, second_corners + 1])
        if len(fans):
            self._replace_inverted_fans(fans, vertices)
        return corner_values[fans]

    def _replace_inverted_fans(self, fans: np.ndarray, vertices: np.ndarray) -> None:
        """Retriangulate, in place, each polygon that has an inverted triangle among `fans` (F, 3)."""
        polygon_indices = np.flatnonzero(self.corner_counts >= 3)
        corner_counts = self.corner_counts[polygon_indices]
        corner_offsets = self.offsets[polygon_indices]
        fan_offsets = np.cumsum(corner_counts - 2) - (corner_counts - 2)
        apexes = vertices[self.corners[fans[:, 0]]]
        area_vectors = np.cross(
            vertices[self.corners[fans[:, 1]]] - apexes, vertices[self.corners[fans[:, 2]]] - apexes
        )
        normals = np.add.reduceat(area_vectors, fan_offsets)
        signed_areas = np.einsum("ij,ij->i", area_vectors, np.repeat(normals, corner_counts - 2, axis=0))
        thresholds = -_INVERTED_AREA_TOLERANCE * np.einsum("ij,ij->i", normals, normals)
        is_inverted = np.minimum.reduceat(signed_areas, fan_offsets) < thresholds

        # A concave quad only needs its other diagonal.
        is_flipped = is_inverted & (corner_counts == 4)
        fans[fan_offsets[is_flipped]] = corner_offsets[is_flipped, None] + [1, 2, 3]
        fans[fan_offsets[is_flipped] + 1] = corner_offsets[is_flipped, None] + [1, 3, 0]

        is_clipped = is_inverted & (corner_counts > 4) & (corner_counts <= MAX_EAR_CLIPPING_CORNERS)
        for index in np.flatnonzero(is_clipped):
            first_corner = corner_offsets[index]
            outline = vertices[self.corners[first_corner : first_corner + corner_counts[index]]]
            triangles = first_corner + _clip_ears(outline, normals[index])
            fans[fan_offsets[index] : fan_offsets[index] + len(triangles)] = triangles


@dataclass(frozen=True)
class Material:
    """A metallic-roughness material, as conversions preserve it and the editor displays it.

    Attributes:
        base_color: Linear RGBA.
        emissive_color: Linear RGB.
        textures: A Pillow image, or a path relative to the model's directory, for any of "base_color",
            "normal" and "emissive".
        is_opaque: Whether the alpha channel of the base color texture is ignored.
    """

    name: str
    base_color: Sequence[float] = (1.0, 1.0, 1.0, 1.0)
    roughness: float = 1.0
    metalness: float = 0.0
    emissive_color: Sequence[float] = (0.0, 0.0, 0.0)
    textures: Mapping[str, Any] = field(default_factory=dict)
    is_opaque: bool = False


@dataclass(frozen=True)
class MaterialAssignment:
    """The material of each polygon. The materials are read lazily, as most outputs do not need them.

    Attributes:
        material_indices: (P,) a key of the mapping that `read_materials` returns. A polygon whose index is
            not among the keys has no material.
        read_materials: Reads the materials, and records the omitted features in its writer argument.
    """

    material_indices: np.ndarray
    read_materials: Callable[[OutputWriter], Mapping[int, Material]]


@dataclass(frozen=True)
class MeshAttribute:
    """An attribute of vertices or of polygon corners.

    Attributes:
        values: (N, k) the attribute values.
        corner_indices: (C,) the row of `values` at each polygon corner, or None if row i belongs to vertex i.
    """

    values: np.ndarray
    corner_indices: np.ndarray | None = None

    def to_vertex_values(self, mesh: PolygonMesh) -> np.ndarray | None:
        """Return the per-vertex values (V, k), or None if a vertex of `mesh` has more than one value.

        Multiple values occur on UV seams and hard edges.
        """
        if self.corner_indices is None:
            return self.values
        vertex_count = len(mesh.vertices)
        vertex_indices, rows, _ = index_unique_pairs(mesh.polygons.corners, self.corner_indices, vertex_count)
        values = np.where(rows[:, None] >= 0, self.values[rows], 0)
        if not np.allclose(values, values[vertex_indices], rtol=0, atol=_SEAM_TOLERANCE):
            return None
        return values[:vertex_count]


@dataclass(frozen=True)
class PolygonMesh:
    """The data that a conversion between formats preserves.

    Attributes:
        vertices: (V, 3) positions.
        polygons: The faces, of which a point cloud has none.
        vertex_colors: uint8 sRGB (V, 3 or 4).
        omitted_features: The names of the data in the source file that this class cannot represent.
        face_colors: uint8 (F, 4), only for a triangle mesh. `vertex_colors` then holds their averages.
    """

    vertices: np.ndarray
    polygons: Polygons
    normals: MeshAttribute | None = None
    uvs: MeshAttribute | None = None
    vertex_colors: np.ndarray | None = None
    omitted_features: list[str] = field(default_factory=list)
    face_colors: np.ndarray | None = None
    materials: MaterialAssignment | None = None

    def apply_deformation(self, posed: np.ndarray, jacobians: JacobianFunction) -> PolygonMesh:
        """Return a copy with the vertices `posed` (V, 3), and with normals transformed by `jacobians`."""
        normals = self.normals
        if normals is None:
            return replace(self, vertices=posed)
        if normals.corner_indices is None:
            values = deform_normals(normals.values, self.vertices, jacobians)
            return replace(self, vertices=posed, normals=MeshAttribute(values))
        values, _, corner_indices = deform_indexed_normals(
            normals.values, normals.corner_indices, self.polygons.corners, self.vertices, jacobians
        )
        return replace(self, vertices=posed, normals=MeshAttribute(values, corner_indices))

    def get_vertex_normals(self, writer: OutputWriter) -> np.ndarray | None:
        """Return the vertex normals (V, 3), or None if `normals` is None or a vertex has multiple normals.

        The second case, which hard edges cause, is recorded in `writer` as data loss.
        """
        if self.normals is None:
            return None
        normals = self.normals.to_vertex_values(self)
        writer.record_data_loss("normals with hard edges", normals is None)
        return normals


class ShapeFile(ABC):
    """A parsed mesh or point cloud file that can be written back with only its geometry changed.

    Attributes:
        path: The file that was read.
        vertices: float64 (V, 3), in file order and world space. All are finite.
        missing_indices: (M,) the points whose position in the file is not finite, as in a depth scan. Their
            rows of `vertices` are copies of the first finite point.
        faces: Integer (F, 3). Polygons are triangulated, and a point cloud has no faces.
    """

    path: Path
    vertices: np.ndarray
    missing_indices: np.ndarray = np.empty(0, np.int64)
    faces: np.ndarray = EMPTY_FACES

    def _set_vertices(self, vertices: np.ndarray) -> None:
        """Validate and store `vertices` (V, 3), after replacing the missing points in place."""
        if not np.isfinite(vertices.sum()):
            is_finite = np.isfinite(vertices).all(axis=1)
            if is_finite.any():
                self.missing_indices = np.flatnonzero(~is_finite)
                self._placeholder_index = int(is_finite.argmax())
                self._missing_values = vertices[self.missing_indices]
                vertices[self.missing_indices] = vertices[self._placeholder_index]
        check_coordinates(vertices)
        self.vertices = vertices

    def restore_missing_points(self, vertices: np.ndarray) -> np.ndarray:
        """Return `vertices` (V, 3) with the file's non-finite values in the rows of the missing points."""
        if not len(self.missing_indices):
            return vertices
        vertices = vertices.copy()
        vertices[self.missing_indices] = self._missing_values
        return vertices

    @cached_property
    def normals(self) -> np.ndarray | None:
        """The normals (V, 3) of a point cloud, or None for a mesh or a point cloud without normals."""
        if len(self.faces):
            return None
        with translate_format_errors(self.path):
            normals = self.to_polygon_mesh().normals
        if normals is None or normals.corner_indices is not None:
            return None
        if not len(self.missing_indices):
            return normals.values
        values = normals.values.copy()
        values[self.missing_indices] = values[self._placeholder_index]
        return values

    @property
    def armature(self) -> Armature | None:
        """The skeleton and skin weights, or None if the file has no skin."""
        return None

    @property
    def visible_vertices(self) -> np.ndarray:
        """The points (N, 3) that define a point cloud's surface. Nearly transparent splats are excluded."""
        return self.vertices

    @property
    def point_colors(self) -> np.ndarray | None:
        """The uint8 colors (V, 3 or 4) in which a point cloud is displayed."""
        return self.to_polygon_mesh().vertex_colors

    @property
    def groups(self) -> Mapping[str, np.ndarray]:
        """The indices into `faces` of each named part."""
        return {}

    @abstractmethod
    def to_polygon_mesh(self) -> PolygonMesh:
        """Return the rest shape, for conversion to another format."""

    @abstractmethod
    def rewrite_geometry(
        self, posed: np.ndarray, jacobians: JacobianFunction, writer: OutputWriter
    ) -> Iterable[ByteChunk]:
        """Return the content of this file with the vertex positions replaced by `posed`.

        Args:
            posed: (V, 3) the new positions.
            jacobians: The deformation's Jacobians, for normals and other directional data.
            writer: Collects sidecar files and notes.
        """

"""The three types of input shape: meshes, point clouds and fields."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from iarap.errors import InputError
from iarap.formats.attributes import JacobianFunction
from iarap.formats.gltf.clip import AnimationClip
from iarap.formats.output_writer import WriteResult
from iarap.formats.polygon_mesh import MeshAttribute, PolygonMesh, Polygons, ShapeFile
from iarap.formats.shape_io import write_clip, write_polygon_mesh, write_posed_shape
from iarap.formats.trimesh_objects import convert_trimesh
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import pad_bounds
from iarap.geometry.mesh.core import Armature, Mesh
from iarap.models.fields.base import Field
from iarap.models.fields.grid import GridField
from iarap.models.serialization import serialize_module
from iarap.shapes.base import Shape

if TYPE_CHECKING:
    from iarap.shapes.solids import RepairedSolid

SOLID_RESOLUTION = 320  # of the mesh from which a field's exact distances are computed
FOREGROUND_MARGIN = 0.15  # in diagonals, around the bounds of a point cloud's foreground


class DiscreteShape(Shape):
    """A shape with explicit vertices, which is written back with their posed positions.

    Attributes:
        geometry: The vertices that are written, with their faces. A point cloud has no faces.
        normals: (V, 3) normals of a point cloud that was given as arrays.
        trimesh: The trimesh object that the shape came from, with its visuals.
    """

    def __init__(
        self,
        name: str,
        geometry: Mesh,
        file: ShapeFile | None = None,
        *,
        path: Path | None = None,
        normals: Array | None = None,
        trimesh: Any = None,
    ) -> None:
        super().__init__(name, path)
        self.geometry = geometry
        self.file = file
        self.trimesh = trimesh
        self._given_normals = normals

    @property
    def normals(self) -> Array | None:
        return self.file.normals if self.file else self._given_normals

    @property
    def vertex_count(self) -> int:
        return len(self.geometry.vertices)

    @property
    def groups(self) -> Mapping[str, Array]:
        return self.file.groups if self.file else {}

    @property
    def fingerprint(self) -> list[Array]:
        normals = [] if self.normals is None else [self.normals]
        return [self.geometry.vertices, self.geometry.faces.astype(np.int32, copy=False), *normals]

    def to_discrete_shape(self, resolution: int) -> Self:
        return self

    def _build_polygon_mesh(self) -> PolygonMesh:
        vertices, faces = self.geometry
        if self.trimesh is not None:
            return convert_trimesh(self.trimesh, vertices)
        normals = None if self.normals is None else MeshAttribute(self.normals.astype(np.float64))
        return PolygonMesh(vertices, Polygons.from_triangles(faces), normals)

    def write_posed_file(self, posed_vertices: Array, jacobians: JacobianFunction, path: Path) -> WriteResult:
        """Write the posed shape with all of its attributes.

        Args:
            posed_vertices: (V, 3) the new positions of the vertices of `geometry`.
            jacobians: Evaluates the deformation's Jacobians, which transform normals and other directions.
            path: The output file, whose suffix selects the format.
        """
        if self.file:
            return write_posed_shape(self.file, posed_vertices, jacobians, path)
        posed_mesh = self._build_polygon_mesh().apply_deformation(posed_vertices, jacobians)
        return write_polygon_mesh(posed_mesh, path)

    def write_clip(self, clip: AnimationClip, path: Path) -> WriteResult:
        """Write the shape at rest to the glTF file `path`, with `clip` as its animation."""
        return write_clip(self.file or self._build_polygon_mesh(), clip, path)


class MeshShape(DiscreteShape):
    """A triangle mesh, whose vertices are solved for directly."""

    @property
    def mesh(self) -> Mesh:
        return self.geometry

    @property
    def armature(self) -> Armature | None:
        return self.file.armature if self.file else None

    @cached_property
    def solid(self) -> RepairedSolid:
        from iarap.shapes.solids import build_mesh_solid

        return build_mesh_solid(self.name, self.mesh, self.normalization)


class PointCloudShape(DiscreteShape):
    """Points or Gaussian splats, which are posed through a surface that is reconstructed around them."""

    @property
    def points(self) -> Array:
        return self.geometry.vertices

    @cached_property
    def mesh(self) -> Mesh:
        from iarap.geometry.point_cloud.outliers import MIN_POINTS, fit_foreground_surfels
        from iarap.geometry.point_cloud.reconstruction import reconstruct_surface

        visible_points = self.file.visible_vertices if self.file else self.points
        foreground = fit_foreground_surfels(visible_points)
        if not foreground:
            raise InputError(
                f"{self.name}: has too few points to reconstruct a surface. "
                f"Give at least {MIN_POINTS} distinct points."
            )
        return reconstruct_surface(*foreground)

    @property
    def deformation_bounds(self) -> Array:
        return pad_bounds(self.bounds, FOREGROUND_MARGIN * self.diagonal)

    @cached_property
    def solid(self) -> RepairedSolid:
        from iarap.shapes.solids import build_point_cloud_solid

        return build_point_cloud_solid(self.name, self.points, self.normals)


class FieldShape(Shape):
    """The zero set of a field. Its `mesh` is a triangulation of that set at a fixed resolution."""

    def __init__(self, name: str, field: Field, path: Path | None = None) -> None:
        super().__init__(name, path)
        self.field = field
        self._mesh = field.extract_coarse_mesh()

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def fingerprint(self) -> list[Array]:
        if not serialize_module(self.field):  # an arbitrary callable is identified by its zero set
            return self._build_mesh_shape(self.mesh).fingerprint
        arrays = [tensor.cpu().numpy() for tensor in self.field.state_dict().values()]
        if isinstance(self.field, GridField):
            arrays += [self.field.box, np.array(self.field.level)]
        return arrays

    @cached_property
    def solid(self) -> RepairedSolid:
        return self.to_discrete_shape(SOLID_RESOLUTION).solid

    def to_discrete_shape(self, resolution: int) -> MeshShape:
        return self._build_mesh_shape(self.field.extract(resolution))

    def _build_mesh_shape(self, mesh: Mesh) -> MeshShape:
        return MeshShape(self.name, mesh, path=self.path)

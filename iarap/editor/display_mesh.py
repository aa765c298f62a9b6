"""The geometry, colors and materials that the page displays for a shape, decimated if the shape is large."""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from iarap.errors import InputError
from iarap.formats.attributes import convert_linear_to_srgb
from iarap.formats.errors import FileFormatError
from iarap.formats.output_writer import OutputWriter, resolve_file_reference
from iarap.formats.polygon_mesh import ShapeFile
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import decimate_mesh_by_connectivity
from iarap.geometry.mesh.queries import find_nearest_faces, transfer_points
from iarap.geometry.mesh.remeshing import TrackedMesh
from iarap.geometry.spatial import build_kd_tree
from iarap.geometry.transforms.rigid import fit_rigid_motion
from iarap.models.fields.base import COARSE_MESH_RESOLUTION
from iarap.shapes.base import Shape
from iarap.shapes.types import FieldShape, PointCloudShape

MAX_TEXTURE_SIZE = 4096  # pixels along each axis
MAX_LOSSLESS_TEXTURE_SIZE = 1024  # larger opaque textures are sent as JPEG

MAX_DISPLAY_FACES = 300_000
MAX_CLOUD_POINTS = 200_000
MAX_TRANSFER_DISTANCE = 0.06  # of the diagonal: the search radius for the face nearest to a point

# A joint's ring consists of the vertices within this multiple of the distance to the nearest one.
JOINT_RING_DISTANCE_RATIO = 1.4
MIN_JOINT_RING_VERTICES = 9
MAX_JOINT_RING_VERTICES = 64


class DisplayMaterial(NamedTuple):
    """The properties of a material that the page renders."""

    color: list[float] | None = None  # sRGB in [0, 1], which multiplies the image
    image: bytes | None = None  # a PNG or JPEG file, whose transparent texels are discarded


class Appearance(NamedTuple):
    """The vertex colors, texture coordinates and materials of a mesh or a point cloud."""

    colors: Array | None = None  # uint8 (V, 3 or 4)
    uvs: Array | None = None  # (N, 2), with v = 0 at the bottom of an image
    face_uv_indices: Array | None = None  # (F, 3) indices into `uvs`
    materials: tuple[DisplayMaterial, ...] = (DisplayMaterial(),)
    face_material_indices: Array | None = None  # (F,) indices into `materials`; None means all zeros


def _encode_texture(source: Any, is_opaque: bool, writer: OutputWriter) -> bytes | None:
    """Encode the texture `source` in a format and size that browsers support.

    Args:
        source: A file reference or a PIL image, from a material's `textures`.
        is_opaque: Whether to drop the alpha channel.
        writer: Decides which referenced files may be read.

    Returns:
        A PNG or JPEG file, or None if the texture cannot be read.
    """
    path = None
    if isinstance(source, str):
        path = resolve_file_reference(source, writer.source_directory)
        if not path or not writer.is_copyable(path):
            return None
    with suppress(OSError, ValueError, NotImplementedError, Image.DecompressionBombError):
        with Image.open(path) if path else source.copy() as image:
            has_alpha = image.has_transparency_data and not is_opaque
            texture = image.convert("RGBA" if has_alpha else "RGB")
        texture.thumbnail((MAX_TEXTURE_SIZE, MAX_TEXTURE_SIZE))
        is_lossless = has_alpha or max(texture.size) <= MAX_LOSSLESS_TEXTURE_SIZE
        buffer = io.BytesIO()
        texture.save(buffer, "PNG" if is_lossless else "JPEG", compress_level=1, quality=92)
        return buffer.getvalue()
    return None


def _load_mesh_appearance(file: ShapeFile) -> Appearance:
    mesh = file.to_polygon_mesh()
    writer = OutputWriter(file.path, copy_external_files=True)
    if not mesh.materials:
        return Appearance(mesh.vertex_colors)
    uvs = None
    face_uv_indices = None
    if mesh.uvs:
        uvs = mesh.uvs.values
        face_uv_indices = mesh.polygons.triangulate_faces(mesh.vertices, mesh.uvs.corner_indices)

    used_indices, polygon_material_indices = np.unique(mesh.materials.material_indices, return_inverse=True)
    file_materials = mesh.materials.read_materials(writer)
    materials = []
    image_cache: dict[object, bytes | None] = {}
    for index in used_indices.tolist():
        material = file_materials.get(index)
        if not material:
            materials.append(DisplayMaterial())
            continue
        source = material.textures.get("base_color") if mesh.uvs else None
        cache_key = (source if isinstance(source, str) else id(source), material.is_opaque)
        if cache_key not in image_cache:
            image_cache[cache_key] = source and _encode_texture(source, material.is_opaque, writer)
        color = (convert_linear_to_srgb(np.array([material.base_color]))[0, :3] / 255).tolist()
        is_white = min(color) == 1
        materials.append(DisplayMaterial(None if is_white else color, image_cache[cache_key]))

    face_material_indices = polygon_material_indices.repeat(mesh.polygons.count_triangles())
    return Appearance(mesh.vertex_colors, uvs, face_uv_indices, tuple(materials), face_material_indices)


def load_appearance(file: ShapeFile | None) -> Appearance:
    """Read the appearance stored in `file`, omitting colors, materials and images that are unreadable."""
    if file:
        with suppress(InputError, FileFormatError):
            return _load_mesh_appearance(file) if len(file.faces) else Appearance(file.point_colors)
    return Appearance()


def _take_optional_rows(values: Array | None, indices: Array) -> Array | None:
    return None if values is None else values[indices]


def _transfer_appearance(appearance: Appearance, proxy: TrackedMesh) -> Appearance:
    """Return the `appearance` of a mesh, indexed by the vertices and faces of its `proxy`."""
    return appearance._replace(
        colors=_take_optional_rows(appearance.colors, proxy.source_vertices),
        face_uv_indices=_take_optional_rows(appearance.face_uv_indices, proxy.source_faces),
        face_material_indices=_take_optional_rows(appearance.face_material_indices, proxy.source_faces),
    )


def _select_cloud_points(point_count: int, colors: Array | None) -> Array:
    """Return at most MAX_CLOUD_POINTS indices below `point_count`.

    Points with an alpha of 0 in `colors` are omitted, unless every point has an alpha of 0.
    """
    is_transparent = np.zeros(point_count, bool) if colors is None else (colors[:, 3:] == 0).any(1)
    indices = np.flatnonzero(~is_transparent | is_transparent.all())
    if len(indices) > MAX_CLOUD_POINTS:
        return np.random.default_rng(0).permutation(indices)[:MAX_CLOUD_POINTS]
    return indices


@dataclass(frozen=True, eq=False)
class DisplayMesh:
    """The points and faces that the page displays for a shape, at rest and in input coordinates.

    For a point cloud, the page renders the cloud's points and only picks on the reconstructed surface.

    Attributes:
        shape: The full shape.
        level: The displayed level set of a field, and 0 for other shapes.
        points: (N, 3) the vertices of the surface, followed by the C displayed points of a cloud.
        faces: (F, 3) indices into `points`.
        source_vertices: (N,) the nearest vertex of the shape's mesh for each point.
        cloud_surface_indices: (C,) the nearest vertex of the surface for each point of a cloud.
        appearance: The colors and materials of `points` and `faces`.
    """

    shape: Shape
    level: float
    points: Array
    faces: Array
    source_vertices: Array
    cloud_surface_indices: Array
    appearance: Appearance

    @classmethod
    def from_shape(cls, shape: Shape, level: float = 0.0) -> DisplayMesh:
        """Build the display mesh of `shape`. For a field, `level` is the level set in input coordinates."""
        if level and isinstance(shape, FieldShape):
            mesh = shape.field.extract(COARSE_MESH_RESOLUTION, level)
        else:
            mesh = shape.mesh
        if len(mesh.faces) > MAX_DISPLAY_FACES:
            proxy = decimate_mesh_by_connectivity(mesh, MAX_DISPLAY_FACES // 3)[0]
        else:
            proxy = TrackedMesh.from_mesh(mesh)
        points, faces = proxy.mesh
        source_vertices = proxy.source_vertices
        if mesh is not shape.mesh:
            source_vertices = build_kd_tree(shape.mesh.vertices).query(points)[1]

        appearance = load_appearance(shape.file)
        if isinstance(shape, PointCloudShape):
            cloud_indices = _select_cloud_points(len(shape.points), appearance.colors)
            cloud_points = shape.points[cloud_indices]
            cloud_surface_indices = KDTree(points).query(cloud_points, eps=0.2)[1]
            colors = _take_optional_rows(appearance.colors, cloud_indices)
            if colors is not None:
                colors = np.pad(colors, ((len(points), 0), (0, 0)))
            appearance = Appearance(colors)
            points = np.vstack([points, cloud_points])
            source_vertices = np.append(source_vertices, source_vertices[cloud_surface_indices])
        else:
            appearance = _transfer_appearance(appearance, proxy)
            cloud_surface_indices = source_vertices[:0]
        return cls(shape, level, points, faces, source_vertices, cloud_surface_indices, appearance)

    @property
    def cloud_point_count(self) -> int:
        return len(self.cloud_surface_indices)

    @property
    def surface(self) -> Mesh:
        """The mesh without the points of a cloud."""
        return Mesh(self.points[: len(self.points) - self.cloud_point_count], self.faces)

    @property
    def is_vertex_subset(self) -> bool:
        """Whether each point coincides with its source vertex."""
        return not (self.level or self.cloud_point_count)

    @property
    def is_full_mesh(self) -> bool:
        """Whether the points and faces are exactly those of the shape's mesh."""
        return self.points is self.shape.mesh.vertices

    @cached_property
    def rest_points(self) -> Array:
        """The `points` (N, 3) in normalized coordinates, as float32."""
        return self.normalize_points(self.points)

    @cached_property
    def background_indices(self) -> Array:
        """The indices of a cloud's points that lie outside the deformation bounds, and so never move."""
        bounds = self.shape.deformation_bounds
        if bounds is None:
            return np.zeros(0, int)
        return np.flatnonzero((self.points != self.points.clip(*bounds)).any(1))

    def normalize_points(self, points: Array) -> Array:
        """Convert `points` (..., 3) from input coordinates to the page's normalized float32 coordinates.

        Without normalization, float32 would lose the detail of a shape that is far from the origin.
        """
        return self.shape.normalization.normalize_points(points).astype(np.float32)

    def transfer_points(self, points: Array, posed_points: Array) -> Array:
        """Displace `points` as the displayed surface is displaced in the pose `posed_points`.

        Args:
            points: (M, 3) rest positions near the surface, in input coordinates.
            posed_points: (N, 3) the pose of this mesh, in normalized coordinates.

        Returns:
            (M, 3) posed positions in input coordinates.
        """
        if posed_points is self.rest_points:
            return points
        search_radius = MAX_TRANSFER_DISTANCE * self.shape.diagonal
        nearest_faces = self.faces[find_nearest_faces(self.surface, points, search_radius)[0]]
        posed_triangles = self.shape.normalization.denormalize_points(
            posed_points[nearest_faces].astype(float)
        )
        return transfer_points(points, self.points[nearest_faces], posed_triangles)

    def find_ring_vertices(self, center: Array) -> Array:
        """Return the indices of the surface vertices that surround `center` (3,), a point inside a limb."""
        distances = compute_norms(self.surface.vertices - center)
        rank = min(MIN_JOINT_RING_VERTICES, len(distances)) - 1
        min_radius = np.partition(distances, rank)[rank]
        radius = max(JOINT_RING_DISTANCE_RATIO * distances.min(), min_radius)
        return subsample_rows(np.flatnonzero(distances <= radius), MAX_JOINT_RING_VERTICES)

    def fit_rigid_motion(self, vertex_indices: Array, posed_points: Array) -> tuple[Array, Array]:
        """Return the rotation (3, 3) and translation (3,) of `vertex_indices` (M,) in `posed_points` (N, 3).

        The pose and the translation are in normalized coordinates.
        """
        rest = self.rest_points[vertex_indices].astype(float)
        return fit_rigid_motion(rest, posed_points[vertex_indices].astype(float))

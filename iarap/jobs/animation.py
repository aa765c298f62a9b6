"""An animation from rest to a pose, which is evaluated at any time and saved as frames or a glTF clip."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from iarap.errors import InputError, check_time
from iarap.formats.atomic import check_path_writable
from iarap.formats.frames import (
    PREVIEW_GIF_FILENAME,
    build_frame_paths,
    find_existing_frames,
    remove_stale_frames,
)
from iarap.formats.gltf.clip import AnimationClip
from iarap.formats.images import write_looping_gif
from iarap.formats.output_manifest import OutputManifest
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_clip_output, check_shape_output
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.models.maps.deformation import Deformation
from iarap.models.maps.paths import InterpolatedMap, PathNetwork, compute_path_displacements
from iarap.rendering import rasterizer
from iarap.rendering.previews import Preview
from iarap.runtime.torch_threads import parallel_map
from iarap.shapes.base import Shape
from iarap.shapes.types import DiscreteShape

MAX_GIF_FRAMES = 60
MAX_RENDERED_FACES = 60_000


def check_frames_directory(
    shape: Shape, directory: Path, suffix: str, frame_count: int, input_paths: Iterable[Path] = ()
) -> None:
    """Raise InputError if the frames of `shape` cannot be written, or would replace a user's file.

    Args:
        shape: The animated shape. Its files must not be overwritten.
        directory: The output directory of the frames and the GIF.
        suffix: The file suffix of the frames, such as ".ply".
        frame_count: The number of frames.
        input_paths: Other files that must not be overwritten.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(
            f"{directory}: is a file, but the frames need a directory of that name. "
            "Move the file, or rename the output."
        )
    frame_paths = build_frame_paths(directory, suffix, frame_count)
    gif_path = directory / PREVIEW_GIF_FILENAME
    check_shape_output(shape.file, frame_paths[0])
    existing_paths = [path for path in frame_paths if os.path.lexists(path)]
    protected_paths = [*shape.paths, *input_paths]
    for path in {*existing_paths, *find_existing_frames(directory, suffix), gif_path}:
        check_path_writable(path, protected_paths)
    OutputManifest(directory).check_paths_replaceable([*frame_paths, gif_path])


@dataclass(repr=False)
class Animation:
    """The motion of a shape from rest at time 0 to its pose at time 1. Iterating yields each frame's mesh.

    Attributes:
        shape: The input of the deform job.
        rest_shape: The mesh or point cloud that is written, at rest.
        posed_vertices: (V, 3) The vertices of `rest_shape` at time 1.
        final_map: The deformation at time 1.
        paths: The trained network that gives each point's path between its rest and posed positions.
        frame_count: The number of evenly spaced frames, including both endpoints.
        pose_preview: The preview of the pose, which determines the camera of the GIF.
    """

    shape: Shape
    rest_shape: DiscreteShape
    posed_vertices: Array
    final_map: Deformation
    paths: PathNetwork
    frame_count: int
    pose_preview: Preview

    @property
    def rest_geometry(self) -> Mesh:
        return self.rest_shape.geometry

    @property
    def times(self) -> list[float]:
        return np.linspace(0, 1, self.frame_count).tolist()

    def map_at(self, time: float) -> Deformation:
        """Return the map from rest to `time`, which is from 0 to 1, in input coordinates."""
        check_time(time)
        if time == 1:
            return self.final_map
        normalization = self.final_map.normalization
        network = InterpolatedMap(self.paths, self.final_map, time)
        deformation = Deformation(
            network, normalization.centre, normalization.scale, scope=self.final_map.scope
        )
        return deformation.to(self.final_map.device)

    @cached_property
    def _path_coefficients(self) -> Array:
        """The output (V, K, 3) of the path network for each vertex, which is the same for every frame."""

        def compute_coefficients(endpoint_pairs: Tensor) -> Tensor:
            return self.paths(*endpoint_pairs.unbind(1))

        final_map = self.final_map
        endpoints = [
            final_map.normalization.normalize_points(vertices).astype(np.float32)
            for vertices in (self.rest_geometry.vertices, self.posed_vertices)
        ]
        is_in_scope = final_map.apply_function_in_chunks(final_map.is_in_scope, self.rest_geometry.vertices)
        return (
            final_map.apply_function_in_chunks(compute_coefficients, np.stack(endpoints, 1))
            * is_in_scope[:, None, None]
        )

    def vertices_at(self, time: float) -> Array:
        """Return the vertices (V, 3) of `rest_geometry` at `time`, which is from 0 to 1."""
        check_time(time)
        if time == 0:
            return self.rest_geometry.vertices
        if time == 1:
            return self.posed_vertices

        def compute_displacements(coefficients: Tensor) -> Tensor:
            return compute_path_displacements(coefficients, coefficients.new_full((1, 1), time))[0].double()

        scale = self.final_map.normalization.scale
        displacements = scale * self.final_map.apply_function_in_chunks(
            compute_displacements, self._path_coefficients
        )
        return self.rest_geometry.vertices + displacements

    def __iter__(self) -> Iterator[Mesh]:
        return (Mesh(self.vertices_at(time), self.rest_geometry.faces) for time in self.times)

    def save(self, directory: str | os.PathLike[str], suffix: str | None = None) -> WriteResult:
        """Write the frames and a GIF to `directory`, replacing those that iarap wrote there earlier.

        `suffix` selects the format of the frames. The default is the input file's suffix, or ".ply".
        """
        directory = Path(directory)
        if not suffix:
            suffix = self.shape.file.path.suffix if self.shape.file else ".ply"
        check_frames_directory(self.shape, directory, suffix, self.frame_count)
        manifest = OutputManifest(directory)
        # Earlier frames are removed first, so that an interruption cannot mix them with new frames.
        notes = remove_stale_frames(manifest, suffix)
        frame_paths = build_frame_paths(directory, suffix, self.frame_count)
        for time, path in zip(self.times, frame_paths, strict=True):
            output = self.rest_shape.write_posed_file(
                self.vertices_at(time), self.map_at(time).jacobians, path
            )
            manifest.record_digests(output.paths)
            if time == 1:  # Every frame has the same notes.
                notes += output.notes
        gif_path = directory / PREVIEW_GIF_FILENAME
        self._save_gif(gif_path)
        manifest.record_digests([gif_path])
        return WriteResult([directory, gif_path], notes)

    def save_clip(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the rest shape to the glTF file `path`, with one animation that ends in the pose."""
        check_clip_output(Path(path), self.shape.paths)
        clip = AnimationClip(self.vertices_at, lambda time: self.map_at(time).jacobians, self.frame_count)
        return self.rest_shape.write_clip(clip, Path(path))

    def _save_gif(self, path: Path) -> None:
        """Render a decimated proxy mesh with one camera for all frames, and write the GIF to `path`."""
        proxy = decimate_mesh(self.shape.proxy, MAX_RENDERED_FACES)
        times = np.linspace(0, 1, min(self.frame_count, MAX_GIF_FRAMES)).tolist()
        frame_vertices = [self.map_at(time).map_normalized_points(proxy.vertices) for time in times]
        frame_previews = [replace(self.pose_preview, posed=vertices) for vertices in frame_vertices]
        camera = self.pose_preview.build_camera(*frame_previews)

        def render_frame(vertices: Array) -> Image.Image:
            return rasterizer.render_mesh(Mesh(vertices, proxy.faces), camera)[0]

        write_looping_gif(parallel_map(render_frame, frame_vertices), path)

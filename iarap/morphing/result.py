"""The result of a morph job, and the files that it writes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable
from iarap.formats.attributes import JacobianFunction
from iarap.formats.frames import PREVIEW_GIF_FILENAME, build_frame_paths
from iarap.formats.gltf.clip import AnimationClip
from iarap.formats.images import OUTLINE_SUFFIX, write_looping_gif, write_png, write_svg_outline
from iarap.formats.output_manifest import OutputManifest, format_truncated_list, is_path_in_use
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_clip_output, check_shape_output, write_mesh
from iarap.formats.weights import MORPH_FILE, write_weights
from iarap.geometry.mesh.core import Mesh
from iarap.morphing.matched import fit_vertex_jacobians
from iarap.morphing.morph import MorphFrame
from iarap.rendering.cameras import AUTOMATIC_VIEW, Camera, View
from iarap.results import Result
from iarap.shapes.types import MeshShape

CLIP_UNSUPPORTED_MESSAGE = (
    "clip requires two meshes with the same faces and model=matched, because the frames of other models "
    "have no vertices in common. Omit clip."
)

FileWriter = Callable[[Path], WriteResult | None]  # returns None if it writes only the given path


def check_morph_output_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is writable, and either new or empty."""
    if is_path_in_use(directory):
        raise InputError(
            f"{directory}: already exists and is not an empty directory, and a morph never overwrites files. "
            "Choose a new or empty directory."
        )
    check_path_writable(directory / MORPH_FILE)


def check_frame_output(dimensions: int, path: Path) -> None:
    """Raise InputError if `path` is not a valid output for a frame with `dimensions` (2 or 3)."""
    if dimensions == 3:
        check_shape_output(None, path)
    elif path.suffix.lower() != OUTLINE_SUFFIX:
        raise InputError(f"{path}: the frames of a 2D morph are outlines. Use the suffix {OUTLINE_SUFFIX}.")


def write_frame(mesh: Mesh, path: Path) -> WriteResult:
    """Write a 3D `mesh` in the format of `path`, or a 2D outline as SVG."""
    if mesh.vertices.shape[1] == 3:
        return write_mesh(*mesh, path)
    write_svg_outline(mesh, path)
    return WriteResult([path], [])


@dataclass(kw_only=True, repr=False)
class MorphResult(Result):
    """The result of `iarap.morph`.

    Attributes:
        morph: A `Morph` or a `MatchedMorph`, which can be evaluated at any time.
        frames: The frames on which the metrics were measured.
        view: The camera settings for images.
    """

    morph: Any
    frames: list[MorphFrame]
    view: View = AUTOMATIC_VIEW

    @property
    def meshes(self) -> list[Mesh]:
        return [frame.mesh for frame in self.frames]

    @cached_property
    def frame_images(self) -> list[Image.Image]:
        """A rendering of each frame."""
        from iarap.morphing.plots import render_morph_frames

        return render_morph_frames(self.morph, self.frames, self.view)

    def write_frame(self, mesh: Mesh, path: Path) -> WriteResult:
        return write_frame(mesh, path)

    def save_clip(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the morph to `path` as a glTF animation of the source mesh. Requires `model=matched`."""
        raise InputError(CLIP_UNSUPPORTED_MESSAGE)

    def save(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the frames, the morph and its images into `path`, which must be a new or empty directory."""
        check_morph_output_directory(Path(path))
        return self.write_outputs(Path(path))

    def _build_image_writers(self, directory: Path) -> dict[Path, FileWriter]:
        """Render the images for this morph type, and map each output path in `directory` to its writer."""
        from iarap.morphing.plots import plot_fields, plot_volume

        writers: dict[Path, FileWriter] = {}
        writers[directory / PREVIEW_GIF_FILENAME] = partial(write_looping_gif, self.frame_images)
        if self.morph.interpolate_volume(0):
            writers[directory / "volume.png"] = partial(write_png, plot_volume(self.morph, self.frames))
        if self.morph.dimensions == 2:
            writers[directory / "field.png"] = partial(write_png, plot_fields(self.morph))
        return writers

    def write_outputs(self, directory: Path) -> WriteResult:
        """Write the same files as `save` into a `directory` that the caller has already validated.

        Frames and images that a user created or modified there are not replaced.

        Returns:
            The paths of the morph and the images, without those of the frames, and notes for the user.
        """
        write_weights(self.morph, directory / MORPH_FILE)
        suffix = OUTLINE_SUFFIX if self.morph.dimensions == 2 else ".ply"
        frame_paths = build_frame_paths(directory, suffix, len(self.frames))
        notes = []
        writers: dict[Path, FileWriter] = {}
        for index, (mesh, path) in enumerate(zip(self.meshes, frame_paths, strict=True)):
            if len(mesh.faces):
                writers[path] = partial(self.write_frame, mesh)
            else:
                notes.append(f"Frame {index} has no surface, so it was not written.")
        writers |= self._build_image_writers(directory)

        manifest = OutputManifest(directory)
        skipped_names = [path.name for path in writers if not manifest.is_replaceable(path)]
        if skipped_names:
            notes.append(
                f"Not overwritten: {format_truncated_list(skipped_names)}. iarap replaces only files that it "
                "wrote and that are unmodified. To regenerate a file, delete it and resume the run."
            )
        reported_paths = [directory / MORPH_FILE]
        for path, writer in writers.items():
            if path.name in skipped_names:
                continue
            output = writer(path) or WriteResult([path], [])
            manifest.record_digests(output.paths)
            if path not in frame_paths:
                reported_paths.append(path)
            elif path == frame_paths[0]:  # the other frames repeat its notes
                notes += output.notes
        return WriteResult(reported_paths, notes)


@dataclass(kw_only=True, repr=False)
class MatchedMorphResult(MorphResult):
    """The result of a `MatchedMorph`. Its frames are the source `shape` with new positions and normals."""

    shape: MeshShape

    @cached_property
    def frame_images(self) -> list[Image.Image]:
        """A rendering of each of `frames`, with the camera that `Camera.from_best_view` selects."""
        from iarap.morphing.plots import render_frame_meshes

        meshes = [
            frame.mesh.transform_vertices(self.morph.interpolate_normalization(frame.time).normalize_points)
            for frame in self.frames
        ]
        proxy_indices, _ = self.shape.proxy_indices_and_faces
        proxy_vertices = [mesh.vertices[proxy_indices] for mesh in meshes]
        displacements = proxy_vertices[-1] - proxy_vertices[0]
        camera = Camera.from_best_view(proxy_vertices, displacements, view=self.view)
        return render_frame_meshes(meshes, camera)

    @cached_property
    def _rest_vertex_tree(self) -> KDTree:
        return KDTree(self.shape.mesh.vertices, balanced_tree=False)

    def _build_jacobian_function(self, posed_vertices: np.ndarray) -> JacobianFunction:
        """Return a function from query points to the Jacobians of `posed_vertices` at the nearest vertices.

        The nearest vertices are searched in the rest pose. The Jacobians are fitted on the first call,
        because only files with normals require them.
        """
        vertex_jacobians: np.ndarray | None = None

        def get_jacobians(points: np.ndarray) -> np.ndarray:
            nonlocal vertex_jacobians
            if vertex_jacobians is None:
                vertex_jacobians = fit_vertex_jacobians(self.shape.mesh, posed_vertices)
            _, vertex_indices = self._rest_vertex_tree.query(points)
            return vertex_jacobians[vertex_indices]

        return get_jacobians

    def write_frame(self, mesh: Mesh, path: Path) -> WriteResult:
        return self.shape.write_posed_file(mesh.vertices, self._build_jacobian_function(mesh.vertices), path)

    def save_clip(self, path: str | os.PathLike[str]) -> WriteResult:
        """Write the source mesh to `path` as glTF, with the morph as its animation."""
        check_clip_output(Path(path), self.shape.paths)

        def compute_vertices(time: float) -> np.ndarray:
            return self.morph.extract(time).vertices

        def build_jacobian_function(time: float) -> JacobianFunction:
            return self._build_jacobian_function(compute_vertices(time))

        clip = AnimationClip(compute_vertices, build_jacobian_function, len(self.frames))
        return self.shape.write_clip(clip, Path(path))

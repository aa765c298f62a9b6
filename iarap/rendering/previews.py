"""The decimated rest and posed meshes of a result, and the summary image that is rendered from them."""

import io
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from iarap.errors import InputError
from iarap.formats.atomic import read_bytes, write_file_atomically
from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds
from iarap.geometry.mesh.core import Mesh
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import AUTOMATIC_VIEW, Axis, Camera, View

PINNED_HANDLE_COLOR = (30, 110, 220)
MOVING_HANDLE_COLOR = (0, 160, 90)
COLOR_SCALE_LABEL = "change of edge length, %"
PANEL_TITLES = ("Before (blue: pinned, green: moved)", "After", "Error map")
STORED_ARRAY_NAMES = ("rest", "posed", "faces", "sources", "targets")
MAX_FILE_BYTES = 1 << 28


def compute_vertex_strain(rest: Tensor, posed: Tensor, faces: Tensor) -> Tensor:
    """Return the strain (V,) in percent from the `rest` to the `posed` vertices (V, 3) of `faces` (F, 3).

    It is the total absolute change of length of the edges around a vertex, divided by their total length.
    """

    def measure_half_edges(vertices: Tensor) -> Tensor:
        return (vertices[faces] - vertices[faces.roll(1, 1)]).norm(dim=2)

    def sum_edge_values(edge_values: Tensor) -> Tensor:
        corner_values = edge_values + edge_values.roll(-1, 1)
        return rest.new_zeros(len(rest)).index_add_(0, faces.flatten(), corner_values.flatten())

    rest_lengths = measure_half_edges(rest)
    length_changes = (measure_half_edges(posed) - rest_lengths).abs()
    return 100 * sum_edge_values(length_changes) / sum_edge_values(rest_lengths).clamp(min=1e-30)


@dataclass(frozen=True)
class Preview:
    """A decimated proxy mesh at rest and posed, with a subsample of the handles, in normalized coordinates.

    Only the fields in `STORED_ARRAY_NAMES` are saved.
    """

    rest: Array  # (V, 3)
    posed: Array  # (V, 3)
    faces: Array  # (F, 3)
    sources: Array  # (N, 3)
    targets: Array  # (N, 3)
    annotations: Sequence[tuple[str, Array]] = ()  # captions with the posed points (3,) to circle
    view: View = AUTOMATIC_VIEW
    bones: Sequence[Array] = ()  # segments (B, 2, 3) at rest and posed

    def save(self, path: Path) -> None:
        """Write the preview to the NPZ file `path`, with 32-bit values."""
        arrays = {
            name: getattr(self, name).astype(np.int32 if name == "faces" else np.float32)
            for name in STORED_ARRAY_NAMES
        }
        with write_file_atomically(path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a preview that `save` wrote to `path`."""
        try:
            with np.load(io.BytesIO(read_bytes(path, MAX_FILE_BYTES))) as archive:
                arrays = {
                    name: archive[name].astype(int if name == "faces" else float)
                    for name in STORED_ARRAY_NAMES
                }
        except ValueError, KeyError, EOFError, zipfile.BadZipFile:
            raise InputError(
                f"{path}: cannot be read: expected an NPZ archive with the arrays "
                f"{', '.join(STORED_ARRAY_NAMES)}. Resume the run to write it again."
            ) from None
        return cls(**arrays)

    @cached_property
    def strain(self) -> Array:
        """The strain (V,) around each vertex, in percent."""
        faces = torch.from_numpy(self.faces.astype(np.int64))
        return compute_vertex_strain(torch.from_numpy(self.rest), torch.from_numpy(self.posed), faces).numpy()

    @property
    def color_scale_max(self) -> float:
        """The strain at the top of the color scale, in percent."""
        return max(layout.compute_color_scale_max(self.strain), 1.0)

    @cached_property
    def is_moving(self) -> Array:
        """The mask (N,) of the handle points that are not pinned."""
        return (self.sources != self.targets).any(1)

    def _infer_up_axis(self) -> Axis:
        """Return "y", or the z direction away from the pinned points if they are at one end of the z axis."""
        pinned_points = self.sources[~self.is_moving]
        if not len(pinned_points):
            return "y"
        lower, upper = compute_bounds(self.rest)
        extents = upper - lower
        _, y_fraction, z_fraction = (pinned_points.mean(0) - lower) / np.maximum(extents, 1e-9)
        is_pinned_at_z_end = abs(z_fraction - 0.5) > 0.3 and extents[2] > 0.3
        is_pinned_above_y_base = y_fraction > 0.2
        if is_pinned_at_z_end and is_pinned_above_y_base:
            return "z" if z_fraction < 0.5 else "-z"
        return "y"

    def build_camera(self, *others: Self) -> Camera:
        """Choose a camera that shows the rest shape, this pose and the poses of `others`."""
        point_sets = [self.rest, self.posed, *(other.posed for other in others)]
        view = self.view.apply_defaults(View(up=self._infer_up_axis()))
        front = self.sources[self.is_moving].mean(0) if self.is_moving.any() else None
        return Camera.from_best_view(point_sets, self.posed - self.rest, view, front)

    def build_markers(self, points: Array) -> rasterizer.Markers:
        """Return markers at handle `points` (N, 3), `sources` or `targets`, colored as pinned or moving."""
        return [(points[~self.is_moving], PINNED_HANDLE_COLOR), (points[self.is_moving], MOVING_HANDLE_COLOR)]

    def render_image(self) -> Image.Image:
        """Render three panels: the rest shape and the pose with their handles, and the strain of the pose."""
        camera = self.build_camera()
        max_strain = self.color_scale_max
        color_sets = [rasterizer.SURFACE_COLOR, layout.apply_colormap(self.strain, max_strain)]
        rest_mesh = Mesh(self.rest, self.faces)
        posed_mesh = Mesh(self.posed, self.faces)
        with ThreadPoolExecutor(1) as executor:
            rest_future = executor.submit(
                rasterizer.render_mesh, rest_mesh, camera, markers=self.build_markers(self.sources)
            )
            posed_panel, strain_panel = rasterizer.render_mesh(
                posed_mesh, camera, color_sets, self.build_markers(self.targets)
            )
        rasterizer.draw_annotations(strain_panel, camera, self.annotations)
        panels = [*rest_future.result(), posed_panel, strain_panel]
        for panel, segments in zip(panels, self.bones, strict=False):
            rasterizer.draw_bones(panel, camera, segments)
        titled_panels = list(zip(PANEL_TITLES, panels, strict=True))
        return layout.compose_panel_grid(titled_panels, len(panels), (COLOR_SCALE_LABEL, max_strain))

"""Images of a morph: its frames, its volume over time and, in 2D, its field and velocity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as MatplotlibPath
from PIL import Image

from iarap.geometry.arrays import Array
from iarap.geometry.bounds import compute_bounds
from iarap.geometry.isosurface import RegularGrid
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.decimation import decimate_mesh
from iarap.geometry.mesh.mass_properties import compute_signed_volume, split_loops
from iarap.morphing.equations import append_time_coordinate, compute_curl
from iarap.morphing.morph import Morph, MorphFrame, select_frame_indices
from iarap.morphing.motions import FlowMotion
from iarap.rendering import layout, rasterizer
from iarap.rendering.cameras import AUTOMATIC_VIEW, Camera, View
from iarap.runtime.torch_threads import parallel_map

MAX_RENDERED_FACES = 250_000  # a larger mesh is decimated
MAX_OVERVIEW_FRAMES = 8
MAX_OVERVIEW_COLUMNS = 4
FIELD_PLOT_TIMES = (0.0, 0.25, 0.5, 0.75, 1.0)
FIELD_PLOT_SPACING = 0.015  # in normalized coordinates
COLOR_LIMIT_QUANTILE = 0.99  # of the absolute values in a row of the field plot
ARROW_STRIDE = 8  # grid cells between arrows
DPI = 100


class _FieldPanel(NamedTuple):
    """The data of one panel of the field plot."""

    scalars: Array  # (X, Y), drawn as colors
    vectors: Array | None = None  # (2, X, Y), drawn as arrows


def _render_outline(outline: Mesh, bounds: Array) -> Image.Image:
    size_inches = rasterizer.PANEL_SIZE / DPI
    figure = Figure((size_inches, size_inches), DPI)
    axes = figure.add_axes((0.05, 0.05, 0.9, 0.9), xlim=bounds[:, 0], ylim=bounds[:, 1], aspect="equal")
    loops = [MatplotlibPath(np.vstack([loop, loop[:1]]), closed=True) for loop in split_loops(outline)]
    path = MatplotlibPath.make_compound_path(*loops)
    axes.add_patch(PathPatch(path, facecolor=tuple(rasterizer.SURFACE_COLOR), clip_on=False))
    axes.set_axis_off()
    return layout.render_figure(figure)


def render_frame_meshes(meshes: Sequence[Mesh], camera: Camera) -> list[Image.Image]:
    """Render each of `meshes` with `camera`. The image of a mesh without faces is blank."""
    blank_image = Image.new("RGB", (rasterizer.PANEL_SIZE, rasterizer.PANEL_SIZE), "white")

    def render_frame(mesh: Mesh) -> Image.Image:
        if not len(mesh.faces):
            return blank_image
        return rasterizer.render_mesh(decimate_mesh(mesh, MAX_RENDERED_FACES), camera)[0]

    return parallel_map(render_frame, meshes)


def render_morph_frames(
    morph: Morph, frames: Sequence[MorphFrame], view: View = AUTOMATIC_VIEW
) -> list[Image.Image]:
    """Render each of `frames` with a camera that follows the centroid and the scale of `morph`.

    The camera direction depends only on `view` and the two solids, so all morphs between them share it.
    """
    meshes = []
    for frame in frames:
        center, scale, _ = morph.placement.interpolate_transform(frame.time)
        meshes.append(Mesh((frame.mesh.vertices - center) / scale, frame.mesh.faces))
    visible_points = [mesh.vertices for mesh in meshes if len(mesh.faces)] or [morph.endpoints.bounds]
    if morph.dimensions == 2:
        bounds = compute_bounds(np.vstack(visible_points))
        return [_render_outline(mesh, bounds) for mesh in meshes]
    source, target = morph.endpoints.solids
    target_rotation = morph.placement.interpolate_transform(1).rotation
    endpoint_vertices = [source.vertices, target.vertices @ target_rotation.T]
    camera_axes = Camera.from_best_view(endpoint_vertices, view=view).axes
    return render_frame_meshes(meshes, Camera.from_axes(visible_points, camera_axes))


def compose_frame_overview(frames: Sequence[MorphFrame], images: Sequence[Image.Image]) -> Image.Image:
    """Arrange the `images` of evenly spaced `frames` in a grid, captioned with their times."""
    indices = select_frame_indices(len(frames), MAX_OVERVIEW_FRAMES)
    panels = [(f"t = {frames[index].time:.2f}", images[index]) for index in indices]
    return layout.compose_panel_grid(panels, min(len(panels), MAX_OVERVIEW_COLUMNS))


def plot_volume(morph: Any, frames: Sequence[MorphFrame]) -> Image.Image:
    """Plot the volume of `frames` and its drift, with and without the offset (the supplement's Figure 16).

    `morph` is a `Morph` or a `MatchedMorph`.
    """
    times = [frame.time for frame in frames]
    target_volumes = np.array([morph.interpolate_volume(time) for time in times])
    volumes_by_label = {"without the offset": [frame.raw_volume for frame in frames]}
    if morph.settings["correct"]:
        volumes_by_label["as written"] = [abs(compute_signed_volume(frame.mesh)) for frame in frames]
    figure = Figure((9, 3.4), DPI, layout="constrained")
    volume_axes, drift_axes = figure.subplots(1, 2)
    volume_axes.plot(times, target_volumes, "k--", label="due")
    for label, volumes in volumes_by_label.items():
        volume_axes.plot(times, volumes, marker=".", label=label)
        drift_axes.plot(times, 100 * (volumes / target_volumes - 1), marker=".")
    volume_axes.set(xlabel="t", ylabel="Volume" if morph.dimensions == 3 else "Area", ylim=(0, None))
    drift_axes.set(xlabel="t", ylabel="Drift (%)")
    volume_axes.legend()
    return layout.render_figure(figure)


def _sample_field_panels(morph: Morph, grid: RegularGrid, time: float) -> dict[str, _FieldPanel]:
    """Sample the panels at `time` on `grid`, by title. The scalars of the first panel are f."""
    points = torch.from_numpy(grid.compute_points()).to(morph.endpoints.domain_bounds)

    def reshape_samples_to_grid(samples: torch.Tensor) -> Array:
        return samples.detach().cpu().numpy().reshape(*samples.shape[:-1], *grid.shape)

    values = morph.motion.build_snapshot(time, morph.endpoints)(points)
    if not isinstance(morph.motion, FlowMotion):
        return {"f": _FieldPanel(reshape_samples_to_grid(values))}
    events = append_time_coordinate(points, time)
    potentials, jacobian = morph.motion.flow.evaluate_with_jacobian(events)
    stream_function = reshape_samples_to_grid(potentials[0] - potentials[0].mean())
    velocity = reshape_samples_to_grid(morph.motion.compute_velocity(events, values).T)
    curl = reshape_samples_to_grid(compute_curl(jacobian).T)
    adaptive_x, adaptive_y = velocity - curl
    divergence = np.gradient(adaptive_x, grid.spacing, axis=0) + np.gradient(adaptive_y, grid.spacing, axis=1)
    return {
        "f and V": _FieldPanel(reshape_samples_to_grid(values), velocity),
        "H and curl H": _FieldPanel(stream_function, curl),
        "div(beta(f) grad u)": _FieldPanel(divergence),
    }


def _draw_field_panel(
    axes: Any, coordinates: Array, panel: _FieldPanel, field_values: Array, color_limit: float
) -> Any:
    """Draw `panel` and the zero set of `field_values` at `coordinates` (2, X, Y). Return the color mesh."""
    x, y = coordinates
    color_mesh = axes.pcolormesh(x, y, panel.scalars, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit)
    if field_values.min() < 0 < field_values.max():
        axes.contour(x, y, field_values, [0], colors="k", linewidths=1)
    if panel.vectors is not None:
        arrows = [array[::ARROW_STRIDE, ::ARROW_STRIDE] for array in (x, y, *panel.vectors)]
        axes.quiver(*arrows, angles="xy", scale_units="xy", scale=4)
    return color_mesh


def plot_fields(morph: Morph) -> Image.Image:
    """Plot a 2D morph's normalized field and its velocity components (the supplement's Figures 1 and 2)."""
    bounds = morph.endpoints.bounds
    grid = RegularGrid.from_bounds(bounds, FIELD_PLOT_SPACING)
    coordinates = grid.compute_points().T.reshape(2, *grid.shape)
    columns = [_sample_field_panels(morph, grid, time) for time in FIELD_PLOT_TIMES]
    titles = list(columns[0])
    figure = Figure((3 * len(columns) + 1, 2.8 * len(titles)), DPI, layout="constrained")
    axes_grid: Any = figure.subplots(len(titles), len(columns), squeeze=False)
    for axes_row, title in zip(axes_grid, titles, strict=True):
        magnitudes = np.abs([column[title].scalars for column in columns])
        color_limit = max(np.quantile(magnitudes, COLOR_LIMIT_QUANTILE), 1e-6)
        for axes, column, time in zip(axes_row, columns, FIELD_PLOT_TIMES, strict=True):
            field_values = column[titles[0]].scalars
            color_mesh = _draw_field_panel(axes, coordinates, column[title], field_values, color_limit)
            axes.set(title=f"{title}, t = {time:g}", aspect="equal", xticks=[], yticks=[])
            axes.set(xlim=bounds[:, 0], ylim=bounds[:, 1])
        figure.colorbar(color_mesh, ax=axes_row, shrink=0.8)
    return layout.render_figure(figure)

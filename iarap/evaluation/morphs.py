"""Plots that compare morph runs, as in Figures 5 and 7 to 15 of the morphing paper's supplement."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from iarap.evaluation.groups import RecordGroup, group_items_by_key, paginate_task
from iarap.evaluation.labels import format_number
from iarap.evaluation.records import ResultRecord
from iarap.morphing.diagnostics import DIAGNOSTICS_FILE, GRADIENT_NORM_BIN_EDGES, MorphDiagnostics

MAX_SEEDS_PER_PLOT = 10  # the number of series colors
PANEL_WIDTH = 1.7  # inches
DPI = 130
METRIC_CAPTIONS = {"raw_volume_drift": "drift", "end_error": "end error", "landmark_error": "landmark error"}
GRADIENT_NORM_BIN_CENTERS = (GRADIENT_NORM_BIN_EDGES[1:] + GRADIENT_NORM_BIN_EDGES[:-1]) / 2
UNIT_GRADIENT_BIN_MASK = np.abs(GRADIENT_NORM_BIN_CENTERS - 1) < 0.1
MIN_PLOTTED_RESIDUAL = 1e-3


class MorphRun(NamedTuple):
    """A finished morph, with the label of its group."""

    label: str
    record: ResultRecord


class MorphRow(NamedTuple):
    """A `MorphRun` with its loaded diagnostics."""

    label: str
    record: ResultRecord
    diagnostics: MorphDiagnostics


def _create_time_grid(
    rows: list[MorphRow], captions: list[str], aspect_ratio: float = 1.0
) -> tuple[Figure, Any]:
    """Create a figure with a row of axes for each of `rows`, and a column for each time.

    Args:
        rows: The runs.
        captions: The text to the left of each row, which is broken at its commas.
        aspect_ratio: The height of a panel divided by its width.

    Returns:
        The figure, and its 2D array of axes.
    """
    column_count = max(len(row.diagnostics.times) for row in rows)
    width = PANEL_WIDTH * (column_count + 1.2)
    height = (PANEL_WIDTH * aspect_ratio + 0.25) * len(rows) + 0.1
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    axes_grid: Any = figure.subplots(len(rows), column_count, squeeze=False, subplot_kw={"frame_on": False})
    for axes_row, row, caption in zip(axes_grid, rows, captions, strict=True):
        for axes in axes_row:
            axes.set(xticks=[], yticks=[])
        if row is rows[0] or not np.array_equal(row.diagnostics.times, rows[0].diagnostics.times):
            for axes, time in zip(axes_row, row.diagnostics.times, strict=False):
                axes.set_title(f"t = {time:.2f}")
        axes_row[0].set_ylabel(caption.replace(", ", "\n"), rotation=0, ha="right", va="center")
    return figure, axes_grid


def _format_frames_caption(row: MorphRow) -> str:
    """Return the label of `row`, followed by its step count and its metrics."""
    record = row.record
    parts = [row.label]
    history = record.run_directory.read_history() if record.run_directory else []
    if history and "steps" not in row.label:
        parts.append(f"{history[-1]['step']} steps")
    for metric, caption in METRIC_CAPTIONS.items():
        if metric in record.metrics:
            parts.append(f"{caption} {format_number(record.metrics[metric])}%")
    return ", ".join(parts)


def _plot_frames(rows: list[MorphRow]) -> Figure:
    figure, axes_grid = _create_time_grid(rows, [_format_frames_caption(row) for row in rows])
    for axes_row, row in zip(axes_grid, rows, strict=True):
        for axes, thumbnail in zip(axes_row, row.diagnostics.thumbnails, strict=False):
            axes.imshow(thumbnail)
    return figure


def _plot_gradient_histograms(rows: list[MorphRow]) -> Figure:
    figure = Figure((7, 4), dpi=DPI, layout="constrained")
    axes = figure.add_subplot(
        xlabel="|grad f|", ylabel="Density over space and time", xlim=GRADIENT_NORM_BIN_EDGES[[0, -1]]
    )
    for row in rows:
        fractions = np.asarray(row.diagnostics.histogram)
        densities = fractions / np.diff(GRADIENT_NORM_BIN_EDGES)
        unit_fraction = fractions[UNIT_GRADIENT_BIN_MASK].sum()
        axes.stairs(densities, GRADIENT_NORM_BIN_EDGES, label=f"{row.label}: {unit_fraction:.0%}")
    axes.legend(title="The share from 0.9 to 1.1")
    return figure


def _draw_zero_set(axes: Any, values: Any, color: str) -> None:
    """Draw the zero contour of a slice of `values` (X, Y), if it has one."""
    if values.min() < 0 < values.max():
        axes.contour(values.T, [0], colors=color, linewidths=0.8)


def _plot_slices(rows: list[MorphRow], attribute: str, title: str, norm: Normalize, colormap: str) -> Figure:
    """Plot the magnitude of `attribute` on the slices, with the zero set of f and the mean as a caption.

    Args:
        rows: The runs.
        attribute: The field of `MorphDiagnostics` that holds the quantity.
        title: The label of the color bar.
        norm: The color scale of all panels.
        colormap: The name of a Matplotlib colormap.
    """
    row_magnitudes = [np.abs(getattr(row.diagnostics, attribute)) for row in rows]
    captions = [
        f"{row.label}, mean {magnitudes.mean():.2g}"
        for row, magnitudes in zip(rows, row_magnitudes, strict=True)
    ]
    _, width, height = row_magnitudes[0].shape
    figure, axes_grid = _create_time_grid(rows, captions, height / width)
    for axes_row, row, magnitudes in zip(axes_grid, rows, row_magnitudes, strict=True):
        field_slices = np.asarray(row.diagnostics.values)
        for axes, magnitude_slice, field_slice in zip(axes_row, magnitudes, field_slices, strict=False):
            image = axes.imshow(magnitude_slice.T.clip(norm.vmin), colormap, norm, origin="lower")
            _draw_zero_set(axes, field_slice, "k")
    figure.colorbar(image, ax=axes_grid, label=title, fraction=0.02, aspect=30)
    return figure


def _plot_seeds(seed_rows: list[MorphRow]) -> Figure:
    """Overlay the zero sets of `seed_rows`, which belong to one group, with a color for each seed."""
    _, width, height = np.asarray(seed_rows[0].diagnostics.values).shape
    figure, (axes_row,) = _create_time_grid(seed_rows[:1], [seed_rows[0].label], height / width + 0.5)
    handles = []
    for index, row in enumerate(seed_rows):
        color = f"C{index}"
        for axes, field_slice in zip(axes_row, np.asarray(row.diagnostics.values), strict=True):
            axes.set_aspect("equal")
            _draw_zero_set(axes, field_slice, color)
        handles.append(Line2D([], [], color=color, label=f"seed {row.record.seed}"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def _plot_page(rows_by_group: list[list[MorphRow]]) -> dict[str, Figure]:
    """Plot one page of `rows_by_group`, and return the figures by name.

    The seed plots show every seed of a group. All other figures show only its first seed.
    """
    rows = [seed_rows[0] for seed_rows in rows_by_group]
    figures = {"frames": _plot_frames(rows)}
    if field_rows := [row for row in rows if row.diagnostics.values is not None]:
        figures["gradient_histogram"] = _plot_gradient_histograms(field_rows)
        figures["gradient_slices"] = _plot_slices(field_rows, "slopes", "|grad f|", Normalize(0, 2), "RdBu_r")
    if residual_rows := [row for row in rows if row.diagnostics.residuals is not None]:
        norm = LogNorm(MIN_PLOTTED_RESIDUAL, 1)
        figures["residual_slices"] = _plot_slices(
            residual_rows, "residuals", "|level-set residual|", norm, "YlOrRd"
        )
    multi_seed_groups = [
        seed_rows
        for seed_rows in rows_by_group
        if len(seed_rows) > 1 and seed_rows[0].diagnostics.values is not None
    ]
    for index, seed_rows in enumerate(multi_seed_groups):
        figures[f"seeds{index or ''}"] = _plot_seeds(seed_rows)
    return figures


def _load_row(run: MorphRun) -> MorphRow:
    return MorphRow(run.label, run.record, MorphDiagnostics.from_npz(run.record.path / DIAGNOSTICS_FILE))


def plot_morphs(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot all applicable comparisons of the finished morphs in `groups`, for each pair of shapes."""
    runs = [
        MorphRun(group.format_label(), record)
        for group in groups
        for record in sorted(group.records, key=lambda record: record.seed or 0)
        if record.metrics and (record.path / DIAGNOSTICS_FILE).is_file()
    ]
    for task_runs in group_items_by_key(runs, lambda run: run.record.task):
        runs_by_group = group_items_by_key(task_runs, lambda run: run.label)
        for page_name, page in paginate_task(task_runs[0].record.task, runs_by_group):
            rows_by_group = [[_load_row(run) for run in seed_runs[:MAX_SEEDS_PER_PLOT]] for seed_runs in page]
            for name, figure in _plot_page(rows_by_group).items():
                yield f"morph_{name}_{page_name}", figure

"""Training curves: loss terms and errors as functions of the step."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from iarap.evaluation.figures import add_legend, create_subplot_grid, get_series_style, wrap_text
from iarap.evaluation.groups import RecordGroup, paginate_groups
from iarap.evaluation.labels import METRIC_LABELS, format_term_label
from iarap.evaluation.plots import has_wide_range
from iarap.geometry.arrays import Array
from iarap.metrics.history import ERROR_COLUMNS

MIN_LOG_AXIS_RATIO = 10  # maximum / minimum, from which an axis is logarithmic
# The range of a logarithmic y axis is limited, because the terms of an identity map start near zero.
MAX_LOG_DECADES = 7
MAX_MARKED_POINTS = 7  # a curve with more points has no markers

CurvesByColumn = dict[str, list[Array]]  # by history column, each seed's steps and absolute values (2, S)


class _CurveBand(NamedTuple):
    """The statistics over seeds of one history column, with one value for each of S steps."""

    steps: Array
    means: Array
    minima: Array
    maxima: Array


def _read_curves(group: RecordGroup) -> CurvesByColumn:
    """Read the finite values in the history of each run in `group`."""
    curves: CurvesByColumn = defaultdict(list)
    for record in group.records:
        if not record.run_directory:
            continue
        rows = record.run_directory.read_history()
        columns = dict.fromkeys(column for row in rows for column in row if column != "step")
        for column in columns:
            points = [(row["step"], abs(row[column])) for row in rows if np.isfinite(row.get(column, np.nan))]
            if points:
                curves[column].append(np.transpose(points))
    return curves


def _compute_band(seed_curves: list[Array]) -> _CurveBand:
    """Aggregate `seed_curves` over the union of their steps, padding short curves with their last value."""
    steps = np.unique(np.hstack(seed_curves)[0])
    values = np.array([np.interp(steps, *curve) for curve in seed_curves])
    return _CurveBand(steps, values.mean(0), values.min(0), values.max(0))


def _draw_bands(axes: Any, bands_by_series: dict[int, _CurveBand], allow_log_y: bool) -> None:
    """Draw `bands_by_series`, colored by series index, and set the scales of `axes`."""
    for series_index, band in bands_by_series.items():
        color = get_series_style(series_index)["color"]
        marker = "." if len(band.steps) <= MAX_MARKED_POINTS else ""
        axes.plot(band.steps, band.means, color=color, linewidth=1, marker=marker)
        axes.fill_between(band.steps, band.minima, band.maxima, fc=color, alpha=0.2)
    means = np.hstack([band.means for band in bands_by_series.values()])
    positive_means = means[means > 0]
    if allow_log_y and has_wide_range(positive_means, MIN_LOG_AXIS_RATIO):
        axes.set_yscale("log", nonpositive="mask")
        if has_wide_range(positive_means, 10**MAX_LOG_DECADES):
            axes.set_ylim(means.max() / 10**MAX_LOG_DECADES, 3 * means.max())
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    final_steps = np.array([band.steps[-1] for band in bands_by_series.values()])
    if has_wide_range(final_steps, MIN_LOG_AXIS_RATIO):
        axes.set_xscale("log")


def _plot_columns(
    groups: list[RecordGroup], group_curves: list[CurvesByColumn], labels_by_column: dict[str, str]
) -> Figure:
    """Plot a panel for each history column in `labels_by_column`, with a series for each group."""
    figure, panels = create_subplot_grid(len(labels_by_column))
    for axes, (column, label) in zip(panels, labels_by_column.items(), strict=True):
        bands = {
            index: _compute_band(curves[column])
            for index, curves in enumerate(group_curves)
            if column in curves
        }
        _draw_bands(axes, bands, allow_log_y=column != "lr")
        axes.set(xlabel="Step", ylabel=wrap_text(label, 22))
        axes.grid()
    if len(groups) > 1:
        handles = [
            Line2D([], [], color=get_series_style(index)["color"], label=group.format_label())
            for index, group in enumerate(groups)
            if group_curves[index].keys() & labels_by_column.keys()
        ]
        add_legend(figure, handles)
    return figure


def plot_training_curves(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot the losses and errors of `groups` for each task: the mean over seeds, with a min-max band."""
    error_labels = {column: METRIC_LABELS[metric] for metric, column in ERROR_COLUMNS.items()}
    for page_name, page_groups in paginate_groups(groups):
        group_curves = [_read_curves(group) for group in page_groups]
        columns = list(dict.fromkeys(column for curves in group_curves for column in curves))
        columns.sort(key=lambda column: (column != "loss", column == "lr"))  # total loss first, lr last
        loss_labels = {column: format_term_label(column) for column in columns if column not in error_labels}
        if loss_labels:
            yield f"losses_{page_name}", _plot_columns(page_groups, group_curves, loss_labels)

        # An error that was measured only once has no curve.
        curve_columns = {
            column for curves in group_curves for column in curves if curves[column][0].shape[1] > 1
        }
        curve_labels = {column: label for column, label in error_labels.items() if column in curve_columns}
        if curve_labels:
            yield f"errors_{page_name}", _plot_columns(page_groups, group_curves, curve_labels)

"""Plots of the groups' metrics: against one setting, over two settings, and against the run time."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox

from iarap.evaluation.figures import (
    FIGURE_WIDTH,
    add_legend,
    create_subplot_grid,
    format_significant_digits,
    freeze_layout,
    get_series_style,
    wrap_text,
)
from iarap.evaluation.groups import (
    MAX_STEM_PART_LENGTH,
    METHOD_KEYS,
    SHORT_KEY_NAMES,
    RecordGroup,
    group_items_by_key,
    is_number,
)
from iarap.evaluation.labels import (
    METRIC_LABELS,
    decapitalize_label,
    format_setting_label,
    format_value_label,
)
from iarap.evaluation.tables import FOOTNOTE_MARKER, select_table_metrics
from iarap.geometry.arrays import Array

UNSUCCESSFUL_RUN_LABEL = "A run missed its handles or failed"
ANNOTATION_FONT_SIZE = 6.5  # points

# Ratios of the maximum to the minimum value.
MIN_LOG_METRIC_RATIO = 50  # for a logarithmic y axis or color scale
MIN_LOG_X_RATIO = 4  # for a logarithmic x axis
MIN_SYMLOG_X_RATIO = 8  # among the nonzero magnitudes, for a symmetric logarithmic x axis
MIN_PLOTTED_MEMORY_RATIO = 1.5  # for a panel of a memory metric
MIN_COLOR_SCALE_RATIO = 1.5  # of a linear color scale, so that similar values get similar colors

MAX_SETTING_TICKS = 7  # up to this many distinct values, each gets a tick
BAR_CLUSTER_SPACING = 0.6  # added between the bars of different values, in units of the bar spacing

# The error-against-time plot shows the pose metrics if there are any, and otherwise the fallback metrics.
POSE_ERROR_METRICS = ("strain", "angle", "volume", "handle_mean")
FALLBACK_ERROR_METRICS = ("surface_mean", "raw_volume_drift", "end_error", "landmark_error")
BUDGET_KEYS = ("preset_name", "steps", "study.seconds")  # a line joins points that differ only in these
# The candidate positions of a point's label, in order of preference.
LABEL_DIRECTIONS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))
LABEL_DISTANCES = (3, 10)  # points
MARKER_RADIUS = 2.5  # points
POINTS_PER_INCH = 72


class _PointLabel(NamedTuple):
    text: str
    position: tuple[float, float]  # in data coordinates
    color: str


def has_wide_range(values: Array, min_ratio: float = MIN_LOG_METRIC_RATIO) -> bool:
    """Return whether the finite `values` are positive, and span at least a factor of `min_ratio`."""
    finite = values[np.isfinite(values)]
    return bool(len(finite) and finite.min() > 0 and finite.max() >= min_ratio * finite.min())


def _compute_statistics(groups: list[RecordGroup], metric: str) -> tuple[Array, Array]:
    """Compute the means (G,) of `metric`, NaN if missing, and its standard deviations (G,), 0 if missing."""
    means, stds = np.array([group.statistics(metric) for group in groups], float).T
    return means, np.nan_to_num(stds)


def _compute_means(groups: list[RecordGroup], metric: str) -> Array:
    return _compute_statistics(groups, metric)[0]


def _compute_lower_bounds(means: Array, stds: Array) -> Array:
    """Compute the error bar bounds `means` - `stds`, clamped to positive values for a logarithmic axis."""
    return np.maximum(means - stds, means / 20)


def _select_plotted_metrics(groups: list[RecordGroup]) -> list[str]:
    """Select the table metrics of `groups` to plot.

    A peak memory metric is omitted unless its means span a factor of `MIN_PLOTTED_MEMORY_RATIO`.
    """
    return [
        metric
        for metric in select_table_metrics(groups)
        if not metric.startswith("peak")
        or has_wide_range(_compute_means(groups, metric), MIN_PLOTTED_MEMORY_RATIO)
    ]


def _get_setting_values(groups: list[RecordGroup], key: str) -> list[Any]:
    return [group.settings[key] for group in groups]


def _partition_groups_into_series(groups: list[RecordGroup], key: str) -> list[list[RecordGroup]]:
    """Partition `groups` into series that differ only in the setting `key`, each sorted by that setting."""
    sorted_groups = sorted(groups, key=lambda group: group.settings[key])
    return group_items_by_key(sorted_groups, lambda group: group.format_label(key))


def _configure_y_axis(axes: Any, values: Array) -> None:
    """Set a logarithmic y scale if `has_wide_range` holds for `values`, and otherwise a lower limit of 0."""
    if has_wide_range(values):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.grid()


def _configure_setting_axis(axes: Any, key: str, values: list[float]) -> None:
    """Set the scale, ticks and label of the x axis for the `values` of the setting `key`."""
    ticks = sorted(set(values))
    has_few_values = len(ticks) <= MAX_SETTING_TICKS
    nonzero_magnitudes = np.abs([value for value in values if value])
    if has_wide_range(np.array(values), MIN_LOG_X_RATIO):
        axes.set_xscale("log")
    elif has_few_values and has_wide_range(nonzero_magnitudes, MIN_SYMLOG_X_RATIO):  # such as 0, 1, 10, 100
        axes.set_xscale("symlog", linthresh=nonzero_magnitudes.min(), linscale=0.6)
    if has_few_values:
        axes.set_xticks(ticks, [format_value_label(key, tick) for tick in ticks])
        axes.set_xticks([], minor=True)
    axes.set_xlabel(format_setting_label(key))


def _mark_unsuccessful_groups(
    axes: Any, groups: list[RecordGroup], x: Array, y: Array, style: dict[str, Any]
) -> None:
    """Draw a hollow marker at the point (`x`, `y`) of each group that has an unsuccessful run."""
    is_unsuccessful = [not group.is_successful for group in groups]
    axes.plot(
        x[is_unsuccessful], y[is_unsuccessful], linestyle="none", markerfacecolor="white", zorder=3, **style
    )


def _build_line_handles(labels: list[str], groups: list[RecordGroup], linestyle: Any = "-") -> list[Line2D]:
    """Build a legend handle for each of `labels`, if there is more than one label.

    Add a handle for the hollow marker if any of `groups` has an unsuccessful run.
    """
    handles = []
    if len(labels) > 1:
        for index, label in enumerate(labels):
            handles.append(Line2D([], [], label=label, linestyle=linestyle, **get_series_style(index)))
    if not all(group.is_successful for group in groups):
        hollow_style: dict[str, Any] = {"color": "0.3", "marker": "o", "markerfacecolor": "white"}
        handles.append(Line2D([], [], linestyle="none", label=UNSUCCESSFUL_RUN_LABEL, **hollow_style))
    return handles


def _build_footnote_handles(groups: list[RecordGroup]) -> list[Patch]:
    """Build a legend handle for `FOOTNOTE_MARKER`, if any of `groups` has an unsuccessful run."""
    if all(group.is_successful for group in groups):
        return []
    return [Patch(visible=False, label=f"{FOOTNOTE_MARKER} {UNSUCCESSFUL_RUN_LABEL}")]


def _plot_lines(key: str, groups: list[RecordGroup], metrics: list[str]) -> Figure:
    """Plot `metrics` against the numeric setting `key`, with a line per combination of other settings.

    A cross on the x axis marks a group without results.
    """
    figure, panels = create_subplot_grid(len(metrics))
    all_series = _partition_groups_into_series(groups, key)
    missing_x = [
        group.settings[key] for group in groups if not any(record.metrics for record in group.records)
    ]
    for axes, metric in zip(panels, metrics, strict=True):
        for index, series in enumerate(all_series):
            style = get_series_style(index)
            x = np.array(_get_setting_values(series, key))
            means, stds = _compute_statistics(series, metric)
            axes.plot(x, means, **style)
            axes.fill_between(
                x, _compute_lower_bounds(means, stds), means + stds, fc=style["color"], alpha=0.2
            )
            _mark_unsuccessful_groups(axes, series, x, means, style)
        if missing_x:
            axes.plot(
                missing_x, [0] * len(missing_x), "rx", transform=axes.get_xaxis_transform(), clip_on=False
            )
        _configure_setting_axis(axes, key, _get_setting_values(groups, key))
        _configure_y_axis(axes, _compute_means(groups, metric))
        axes.set_ylabel(wrap_text(METRIC_LABELS[metric], 22))
    handles = _build_line_handles([series[0].format_label(key) for series in all_series], groups)
    if missing_x:
        handles.append(Line2D([], [], color="r", marker="x", linestyle="none", label="No result"))
    add_legend(figure, handles)
    return figure


def _draw_bars(
    axes: Any, groups: list[RecordGroup], metric: str, positions: Array, colors: list[str]
) -> None:
    """Draw a horizontal bar of `metric` for each group, with its error bar and its value as text."""
    means, stds = _compute_statistics(groups, metric)
    upper_bounds = np.nan_to_num(means + stds)
    axes.barh(positions, np.nan_to_num(means), color=colors)
    axes.hlines(positions, _compute_lower_bounds(means, stds), means + stds, "k", linewidth=0.8)
    for group, mean, x, y in zip(groups, means, upper_bounds, positions, strict=True):
        text = format_significant_digits(mean)
        if not group.is_successful:
            text += f" {FOOTNOTE_MARKER}"
        axes.annotate(
            text, (x, y), (2, 0), textcoords="offset points", va="center", size=ANNOTATION_FONT_SIZE
        )
    x_limit = 1.55 * upper_bounds.max() or 1  # leaves space for the text
    axes.set(xlabel=METRIC_LABELS[metric], xlim=(0, x_limit), ylim=(positions[-1] + 0.7, -0.7))


def _plot_bars(key: str, groups: list[RecordGroup], metrics: list[str]) -> Figure:
    """Plot `metrics` with a cluster of bars for each value of the categorical setting `key`.

    A cluster has a bar for each combination of the other settings.
    """
    clusters = group_items_by_key(groups, lambda group: format_value_label(key, group.settings[key]))
    series_labels = list(dict.fromkeys(group.format_label(key) for group in groups))
    series_colors = {label: get_series_style(index)["color"] for index, label in enumerate(series_labels)}
    has_several_series = len(series_labels) > 1

    bar_groups = [group for cluster in clusters for group in cluster]
    bar_colors = [series_colors[group.format_label(key)] for group in bar_groups]
    cluster_indices = np.repeat(np.arange(len(clusters)), [len(cluster) for cluster in clusters])
    cluster_spacing = BAR_CLUSTER_SPACING if has_several_series else 0.0
    positions = np.arange(len(bar_groups)) + cluster_spacing * cluster_indices
    ticks = [positions[cluster_indices == index].mean() for index in range(len(clusters))]
    tick_labels = [wrap_text(format_value_label(key, cluster[0].settings[key]), 26) for cluster in clusters]

    panel_height = 0.6 + 0.17 * (positions[-1] + 1)
    figure, panels = create_subplot_grid(len(metrics), panel_height=panel_height, sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        _draw_bars(axes, bar_groups, metric, positions, bar_colors)
        axes.set_yticks(ticks, tick_labels)
        axes.locator_params("x", nbins=3)
        axes.tick_params("y", length=0)
    handles = []
    if has_several_series:
        handles = [Patch(color=color, label=label) for label, color in series_colors.items()]
    add_legend(figure, handles + _build_footnote_handles(groups))
    if key not in ("model.name", "mesh"):
        figure.supylabel(format_setting_label(key), size=8)
    return figure


def plot_metrics_by_setting(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot the metrics of `groups` against each varied setting: lines if numeric, bars if categorical."""
    metrics = _select_plotted_metrics(groups)
    if not metrics or len(groups) < 2:
        return
    for key in groups[0].settings:
        groups_with_value = [group for group in groups if group.settings[key] is not None]
        is_numeric = all(is_number(group.settings[key]) for group in groups_with_value)
        plot_function = _plot_lines if is_numeric else _plot_bars
        yield f"by_{SHORT_KEY_NAMES.get(key, key)}", plot_function(key, groups_with_value, metrics)


def plot_patch_errors(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot the errors of patches and of marching cubes against the resolution (Implicit-ARAP, Figure 10).

    Each line is the mean error, with a band up to the maximum error.
    """
    key = "data.resolution"
    groups = [
        group
        for group in groups
        if group.settings.get(key) and group.statistics("cubes_error_mean")[0] is not None
    ]
    resolutions = _get_setting_values(groups, key)
    if len(set(resolutions)) < 2:
        return
    patch_series = _partition_groups_into_series(groups, key)
    # The marching-cubes error does not depend on the patch settings, so one series represents it.
    curves = [("cubes", "Marching cubes", max(patch_series, key=len))]
    for series in patch_series:
        settings_label = series[0].format_label(key)
        curves.append(("patch", f"Patches: {settings_label}" if settings_label else "Patches", series))

    figure = Figure((FIGURE_WIDTH / 2, 2.4), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="Distance from the level set")
    for index, (metric_prefix, label, series) in enumerate(curves):
        style = get_series_style(index)
        x = _get_setting_values(series, key)
        mean_errors = _compute_means(series, f"{metric_prefix}_error_mean")
        max_errors = _compute_means(series, f"{metric_prefix}_error_max")
        axes.plot(x, mean_errors, label=label, **style)
        axes.plot(x, max_errors, ":", color=style["color"], linewidth=0.8)
        axes.fill_between(x, mean_errors, max_errors, fc=style["color"], alpha=0.18)
    _configure_setting_axis(axes, key, resolutions)
    axes.grid()
    add_legend(figure, axes.get_legend_handles_labels()[0], "Line: mean. Band: up to the largest.")
    yield "patch_error", figure


def _list_value_labels(groups: list[RecordGroup], key: str) -> list[str]:
    """List the labels of the distinct values of the setting `key`, sorted if all values are numbers."""
    values = _get_setting_values(groups, key)
    if all(map(is_number, values)):
        values.sort()
    return list(dict.fromkeys(format_value_label(key, value) for value in values))


def _build_color_norm(means: Array) -> Normalize:
    max_value = np.nanmax([*means, 0]) or 1
    min_value = np.nanmin([*means, max_value])
    if has_wide_range(means):
        return LogNorm(min_value, max_value)
    return Normalize(min_value, max(max_value, MIN_COLOR_SCALE_RATIO * min_value))


def _draw_heatmap(axes: Any, groups: list[RecordGroup], cells: list[tuple[int, int]], metric: str) -> None:
    """Draw the `metric` of each group in its cell (row, column), darker for larger values.

    Each cell shows its value as text, so there is no color bar.
    """
    means, stds = _compute_statistics(groups, metric)
    values = np.full(np.max(cells, 0) + 1, np.nan)
    values[tuple(np.transpose(cells))] = means
    norm = _build_color_norm(means)
    axes.pcolormesh(np.ma.masked_invalid(values), cmap="YlGnBu", norm=norm, edgecolors="white", linewidth=0.5)
    for group, (row, column), mean, std in zip(groups, cells, means, stds, strict=True):
        text = format_significant_digits(mean)
        if not group.is_successful:
            text += FOOTNOTE_MARKER
        if std:
            text += f"\n± {format_significant_digits(std, 2)}"
        color = "white" if mean > 0 and norm(mean) > 0.5 else "black"
        axes.text(
            column + 0.5, row + 0.5, text, color=color, ha="center", va="center", size=ANNOTATION_FONT_SIZE
        )
    axes.set(title=METRIC_LABELS[metric], frame_on=False)
    axes.tick_params(length=0)


def _plot_heatmap(groups: list[RecordGroup], metrics: list[str], row_key: str, column_key: str) -> Figure:
    """Plot a heatmap of each of `metrics` over the settings `row_key` and `column_key`."""
    row_labels = _list_value_labels(groups, row_key)
    column_labels = _list_value_labels(groups, column_key)
    cells = []
    for group in groups:
        row = row_labels.index(format_value_label(row_key, group.settings[row_key]))
        column = column_labels.index(format_value_label(column_key, group.settings[column_key]))
        cells.append((row, column))

    if len(column_labels) <= 3:
        panels_per_row = 3
    elif len(column_labels) <= 6:
        panels_per_row = 2
    else:
        panels_per_row = 1
    figure, panels = create_subplot_grid(
        len(metrics), panels_per_row, panel_height=0.7 + 0.3 * len(row_labels)
    )
    for axes, metric in zip(panels, metrics, strict=True):
        _draw_heatmap(axes, groups, cells, metric)
        is_leftmost = axes.get_subplotspec().is_first_col()
        x_tick_labels = [wrap_text(label, 12) for label in column_labels]
        y_tick_labels = [wrap_text(label, 18) if is_leftmost else "" for label in row_labels]
        axes.set_xticks(np.arange(len(column_labels)) + 0.5, x_tick_labels)
        axes.set_yticks(np.arange(len(row_labels)) + 0.5, y_tick_labels)
        axes.set(
            xlabel=format_setting_label(column_key),
            ylabel=format_setting_label(row_key) if is_leftmost else "",
            ylim=(len(row_labels), 0),
        )
    if title := groups[0].format_label(row_key, column_key):
        figure.suptitle(title, size=9)
    add_legend(figure, _build_footnote_handles(groups))
    return figure


def _select_heatmap_keys(groups: list[RecordGroup]) -> tuple[str, str] | None:
    """Select the pair of setting keys of `groups` that maximizes the heatmap's cell count.

    `METHOD_KEYS` are candidates only if `groups` has fewer than two other keys.
    """
    all_keys = list(groups[0].settings)
    non_method_keys = [key for key in all_keys if key not in METHOD_KEYS]
    candidate_keys = non_method_keys if len(non_method_keys) > 1 else all_keys
    value_counts = {key: len(_list_value_labels(groups, key)) for key in candidate_keys}
    key_pairs = combinations(candidate_keys, 2)
    return max(key_pairs, key=lambda pair: value_counts[pair[0]] * value_counts[pair[1]], default=None)


def plot_heatmaps(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot heatmaps of `groups` over the two settings with the most distinct values.

    Each combination of the remaining settings has its own figure.
    """
    keys = _select_heatmap_keys(groups)
    if not keys:
        return
    groups_with_values = [group for group in groups if all(group.settings[key] is not None for key in keys)]
    for subset in group_items_by_key(groups_with_values, lambda group: group.format_label(*keys)):
        shape = [len(_list_value_labels(subset, key)) for key in keys]
        varies_independently = min(shape) > 1 and len(subset) > max(shape)
        metrics = _select_plotted_metrics(subset)
        if not (varies_independently and metrics):
            continue
        stem_parts = ["heat", *(SHORT_KEY_NAMES.get(key, key) for key in keys)]
        subset_name = re.sub(r"[^\w.]+", "_", subset[0].format_label(*keys))
        stem_parts.append(subset_name[-MAX_STEM_PART_LENGTH:].strip("_"))
        yield "_".join(filter(None, stem_parts)), _plot_heatmap(subset, metrics, *keys)


def _compute_overlap_area(first: Bbox, second: Bbox) -> float:
    intersection = Bbox.intersection(first, second)
    return intersection.width * intersection.height if intersection else 0.0


def _annotate_points(axes: Any, labels: list[_PointLabel]) -> None:
    """Add `labels` greedily, each at the candidate position that overlaps least with markers and labels."""
    pixels_per_point = axes.figure.dpi / POINTS_PER_INCH
    axes_box = axes.get_window_extent()
    centers = [axes.transData.transform(label.position) for label in labels]
    marker_radius = MARKER_RADIUS * pixels_per_point
    occupied_boxes = [Bbox([center - marker_radius, center + marker_radius]) for center in centers]

    def compute_overlap_penalty(box: Bbox) -> int:
        area_outside_axes = box.width * box.height - _compute_overlap_area(box, axes_box)
        return round(area_outside_axes + sum(_compute_overlap_area(box, other) for other in occupied_boxes))

    for (text, position, color), center in zip(labels, centers, strict=True):
        annotation = axes.annotate(
            text, position, (0, 0), textcoords="offset points", size=ANNOTATION_FONT_SIZE, color=color
        )
        half_size = annotation.get_window_extent().size / 2
        offsets = [
            np.multiply(direction, distance * pixels_per_point + half_size)
            for distance in LABEL_DISTANCES
            for direction in LABEL_DIRECTIONS
        ]
        boxes = [Bbox([center + offset - half_size, center + offset + half_size]) for offset in offsets]
        best_index = int(np.argmin([compute_overlap_penalty(box) for box in boxes]))
        annotation.set(position=offsets[best_index] / pixels_per_point, ha="center", va="center")
        occupied_boxes.append(boxes[best_index])


def _format_point_label(group: RecordGroup, keys: list[str]) -> str:
    """Format the values of the settings `keys` of `group`, or its full label if `keys` is empty."""
    if not keys:
        return group.format_label()
    value_labels = [format_value_label(key, group.settings[key]) for key in keys]
    return ", ".join(filter(None, value_labels))


def _draw_error_vs_time(
    axes: Any, all_series: list[list[RecordGroup]], metric: str, label_keys: list[str], linestyle: str
) -> list[_PointLabel]:
    """Draw `metric` against the run time for each series, and return the labels of the points."""
    labels = []
    for index, series in enumerate(all_series):
        style = get_series_style(index)
        x, x_stds = _compute_statistics(series, "seconds")
        y, y_stds = _compute_statistics(series, metric)
        axes.plot(x, y, linestyle=linestyle, **style)
        x_errors = [x - _compute_lower_bounds(x, x_stds), x_stds]
        y_errors = [y - _compute_lower_bounds(y, y_stds), y_stds]
        axes.errorbar(
            x, y, xerr=x_errors, yerr=y_errors, fmt="none", ecolor=style["color"], elinewidth=0.7, alpha=0.6
        )
        _mark_unsuccessful_groups(axes, series, x, y, style)
        for group, seconds, error in zip(series, x, y, strict=True):
            if error >= 0:  # false for NaN
                labels.append(
                    _PointLabel(_format_point_label(group, label_keys), (seconds, error), style["color"])
                )
    return labels


def plot_error_vs_time(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot the errors of `groups` against the run time, with a series for each method.

    Error bars show the standard deviations. Each point is labeled with its non-method settings.
    """
    available_metrics = select_table_metrics(groups)
    metrics = [metric for metric in POSE_ERROR_METRICS if metric in available_metrics]
    if not metrics:
        metrics = [metric for metric in FALLBACK_ERROR_METRICS if metric in available_metrics]
    groups = [group for group in groups if group.statistics("seconds")[0]]
    if len(groups) < 2 or not metrics:
        return
    label_keys = [key for key in groups[0].settings if key != "model.name"]
    all_series = group_items_by_key(groups, lambda group: group.settings.get("model.name"))
    linestyle = "-" if label_keys and set(label_keys) <= set(BUDGET_KEYS) else "none"

    figure, panels = create_subplot_grid(len(metrics), max_columns=2, panel_height=2.3)
    labels_by_panel = []
    for axes, metric in zip(panels, metrics, strict=True):
        labels_by_panel.append(_draw_error_vs_time(axes, all_series, metric, label_keys, linestyle))
        if has_wide_range(_compute_means(groups, "seconds"), MIN_LOG_X_RATIO):
            axes.set_xscale("log")
        axes.margins(0.1)
        _configure_y_axis(axes, _compute_means(groups, metric))
        axes.set(xlabel=METRIC_LABELS["seconds"], ylabel=METRIC_LABELS[metric])

    setting_labels = [decapitalize_label(format_setting_label(key)) for key in label_keys]
    title = f"Points are labelled with: {', '.join(setting_labels)}"
    series_labels = [series[0].format_label(*label_keys) for series in all_series]
    handles = _build_line_handles(series_labels, groups, linestyle)
    if handles:
        add_legend(figure, handles, title if label_keys else None)
    else:
        figure.supxlabel(title, size=8)
    freeze_layout(figure)  # the label positions depend on the final size of the axes
    for axes, labels in zip(panels, labels_by_panel, strict=True):
        _annotate_points(axes, labels)
    yield "error_against_time", figure

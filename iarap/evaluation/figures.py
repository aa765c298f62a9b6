"""The style, layout and encoding that all figures of a report have in common."""

import io
import textwrap
from collections.abc import Sequence
from math import ceil, isfinite
from typing import Any

from matplotlib import cycler  # type: ignore[attr-defined]
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterSciNotation, LogLocator, ScalarFormatter

FIGURE_WIDTH = 7.0  # inches: the text width of a page with two columns
PNG_DPI = 200
PDF_DPI = 300  # of embedded raster images
# Estimated sizes in a legend, in inches.
LEGEND_CHARACTER_WIDTH = 0.065
LEGEND_HANDLE_WIDTH = 0.55
LEGEND_ROW_HEIGHT = 0.17
LEGEND_PADDING = 0.1
# The Okabe-Ito palette, which most color-blind readers can distinguish, and three additional colors.
SERIES_COLORS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#882255",
    "#999933",
    "#888888",
)
SERIES_MARKERS = "osD^vP<>Xp"
RC_PARAMS: Any = {
    "text.parse_math": False,  # labels may contain arbitrary user text
    "pdf.fonttype": 42,  # TrueType; publishers reject Type 3
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.prop_cycle": cycler(color=SERIES_COLORS),
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.frameon": False,
}
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of series `index`. The markers keep series distinct in grayscale."""
    # Each cycle through the colors offsets the markers by one, which gives new combinations.
    cycle_index, color_index = divmod(index, len(SERIES_COLORS))
    marker_index = (index + cycle_index) % len(SERIES_MARKERS)
    return {"color": SERIES_COLORS[color_index], "marker": SERIES_MARKERS[marker_index]}


def create_subplot_grid(
    panel_count: int, max_columns: int = 3, panel_height: float = 1.75, **subplot_options: Any
) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of panels.

    Args:
        panel_count: The number of panels. Four panels are always arranged 2 x 2.
        max_columns: The number of panels that fit in `FIGURE_WIDTH`.
        panel_height: The height of a panel, in inches.
        subplot_options: Keyword arguments for `Figure.subplots`.

    Returns:
        The figure, and its axes in row-major order.
    """
    panel_width = FIGURE_WIDTH / max_columns
    column_count = 2 if panel_count == 4 else min(panel_count, max_columns)
    row_count = ceil(panel_count / column_count)
    width = max(panel_width * column_count, FIGURE_WIDTH / 2)
    figure = Figure((width, panel_height * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, **subplot_options).ravel().tolist()
    for unused_axes in panels[panel_count:]:
        unused_axes.remove()
    return figure, panels[:panel_count]


def wrap_text(text: str, width: int = 28) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def add_legend(figure: Figure, handles: Sequence[Any], title: str | None = None) -> None:
    """Add a legend below the panels, and enlarge `figure` to fit it. Do nothing if `handles` is empty."""
    if not handles:
        return
    labels = [handle.get_label() for handle in handles]
    width, height = figure.get_size_inches()
    column_width = LEGEND_CHARACTER_WIDTH * max(map(len, labels)) + LEGEND_HANDLE_WIDTH
    column_count = max(1, min(len(labels), int(width / column_width)))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, title=title)
    row_count = ceil(len(labels) / column_count) + (1 if title else 0)
    figure.set_size_inches(width, height + LEGEND_ROW_HEIGHT * row_count + LEGEND_PADDING)


def _format_scientific(value: float, mantissa_format: str) -> str:
    """Format `value` in scientific notation, with `mantissa_format` and a Unicode superscript exponent."""
    mantissa, exponent = f"{value:.2e}".split("e")
    superscript = str(int(exponent)).translate(SUPERSCRIPTS)
    return f"{float(mantissa):{mantissa_format}}·10{superscript}"


def format_significant_digits(value: float, digit_count: int = 3) -> str:
    """Format `value` with at least `digit_count` significant digits, including trailing zeros."""
    if not isfinite(value):
        return "n/a"
    if value and not 1e-3 <= abs(value) < 1e6:
        return _format_scientific(value, f".{digit_count - 1}f")
    if abs(value) >= 10 ** (digit_count - 1) - 0.05:  # no decimal is significant
        return f"{value:.0f}"
    return f"{value:#.{digit_count}g}"


def _set_plain_text_ticks(axis: Any) -> None:
    """Format the ticks of `axis` without mathtext, which `RC_PARAMS` disables."""
    lower, upper = sorted(axis.get_view_interval())
    if isinstance(axis.get_major_formatter(), ScalarFormatter) and lower == 0 and upper < 1e-3:
        axis.set_major_formatter(lambda value, _: _format_scientific(value, "g") if value else "0")
    if isinstance(axis.get_major_formatter(), LogFormatterSciNotation):
        if upper < 100 * lower:  # too few powers of ten are in range
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if upper > 4 * lower else range(1, 10)))
        if lower > 2e-4 and upper < 1e5:
            axis.set_major_formatter(lambda value, _: f"{value:g}")
        else:
            axis.set_major_formatter(lambda value, _: _format_scientific(value, "g").removeprefix("1·"))
    if isinstance(axis.get_minor_formatter(), LogFormatterSciNotation):
        axis.set_minor_formatter("")


def freeze_layout(figure: Figure) -> None:
    """Run the layout engine of `figure` once and remove it, so that the axes positions are fixed."""
    layout_engine = figure.get_layout_engine()
    if not layout_engine:
        return
    for axes in figure.axes:
        _set_plain_text_ticks(axes.xaxis)
        _set_plain_text_ticks(axes.yaxis)
    layout_engine.execute(figure)
    figure.set_layout_engine("none")  # leaves a placeholder engine, which the next call removes
    figure.set_layout_engine(None)


def encode_png_and_pdf(figure: Figure) -> dict[str, bytes]:
    """Return reproducible PNG and PDF encodings of `figure`, by suffix. `RC_PARAMS` must be active."""
    freeze_layout(figure)
    png = io.BytesIO()
    pdf = io.BytesIO()
    figure.savefig(png, format="png", dpi=PNG_DPI, pil_kwargs={"compress_level": 3})
    figure.savefig(pdf, format="pdf", dpi=PDF_DPI, metadata={"CreationDate": None})
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}

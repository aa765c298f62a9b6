"""Grids of titled panels, and the color scale of error maps."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from iarap.geometry.arrays import Array
from iarap.rendering.rasterizer import PANEL_SIZE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Equally spaced RGB stops, from no error to the largest.
ERROR_COLORMAP = np.array([[0.86, 0.87, 0.88], [1.0, 0.85, 0.4], [0.96, 0.45, 0.15], [0.6, 0.05, 0.15]])
COLOR_SCALE_QUANTILE = 0.98  # a color scale covers at least this fraction of the values
TEXT_COLOR = (40, 40, 40)
MAX_TITLE_LENGTH = 56  # in characters

# Sizes in pixels.
FONT_SIZE = 17
TITLE_HEIGHT = 30
FOOTER_HEIGHT = 56
COLOR_BAR_HEIGHT = 14
COLOR_BAR_MARGIN = 90
TEXT_PADDING = 8


def apply_colormap(values: Array, max_value: float) -> Array:
    """Map `values` (N,) from 0 to `max_value` to RGB colors (N, 3) from 0 to 1."""
    stops = np.linspace(0, max_value, len(ERROR_COLORMAP))
    return np.stack([np.interp(values, stops, channel) for channel in ERROR_COLORMAP.T], 1)


def compute_color_scale_max(values: Array) -> float:
    """Round the `COLOR_SCALE_QUANTILE` quantile of `values` up to 1, 2 or 5 times a power of ten."""
    quantile = max(float(np.quantile(values, COLOR_SCALE_QUANTILE)), 1e-3)
    decade = 10 ** np.floor(np.log10(quantile))
    return float(next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= quantile))


def _draw_color_bar(image: Image.Image, label: str, max_value: float) -> None:
    """Draw a color bar from 0 to `max_value` in the footer of `image`, below the last column."""
    left = image.width - PANEL_SIZE + COLOR_BAR_MARGIN
    top = image.height - FOOTER_HEIGHT + 6
    width = PANEL_SIZE - 2 * COLOR_BAR_MARGIN
    colors = (255 * apply_colormap(np.arange(width), width - 1)).astype(np.uint8)
    image.paste(Image.fromarray(np.tile(colors, (COLOR_BAR_HEIGHT, 1, 1))), (left, top))

    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(FONT_SIZE)
    middle = top + COLOR_BAR_HEIGHT // 2
    draw.text((left - TEXT_PADDING, middle), "0", TEXT_COLOR, font, anchor="rm")
    draw.text((left + width + TEXT_PADDING, middle), f"{max_value:g}+", TEXT_COLOR, font, anchor="lm")
    draw.text((left + width / 2, top + COLOR_BAR_HEIGHT + 6), label, TEXT_COLOR, font, anchor="ma")


def compose_panel_grid(
    panels: Sequence[tuple[str, Image.Image]], column_count: int, color_scale: tuple[str, float] | None = None
) -> Image.Image:
    """Arrange `panels`, each a title and an image, in rows of `column_count`.

    `color_scale` is the label and the maximum value of an optional color bar.
    """
    row_height = PANEL_SIZE + TITLE_HEIGHT
    row_count = math.ceil(len(panels) / column_count)
    height = row_count * row_height + (FOOTER_HEIGHT if color_scale else 0)
    image = Image.new("RGB", (column_count * PANEL_SIZE, height), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(FONT_SIZE)
    for index, (title, panel) in enumerate(panels):
        row, column = divmod(index, column_count)
        left = column * PANEL_SIZE
        top = row * row_height
        image.paste(panel, (left, top + TITLE_HEIGHT))
        text = " ".join(title.split())[:MAX_TITLE_LENGTH]
        draw.text((left + PANEL_SIZE / 2, top + TEXT_PADDING), text, TEXT_COLOR, font, anchor="ma")
    if color_scale:
        _draw_color_bar(image, *color_scale)
    return image


def render_figure(figure: Figure) -> Image.Image:
    """Render a Matplotlib `figure` to an RGB image."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi="figure", pil_kwargs={"compress_level": 0})
    return Image.open(buffer).convert("RGB")

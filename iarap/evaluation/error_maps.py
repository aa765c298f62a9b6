"""Error maps: renderings of the results of one task, with their edge strain on a common color scale."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image

from iarap.evaluation.figures import FIGURE_WIDTH, wrap_text
from iarap.evaluation.groups import RecordGroup, paginate_groups
from iarap.evaluation.records import ResultRecord
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.rendering import layout, rasterizer

STATUS_LABELS = {"unmet": "handles missed"}
MAX_COLUMNS = 4
CAPTION_WIDTH = 27  # characters
IMAGE_WIDTH_FRACTION = 0.92  # of a panel
IMAGE_MARGIN_FRACTION = 0.04  # of a panel, on each side of its image
MAX_IMAGE_ASPECT_RATIO = 1.3  # height / width
# Lengths in inches.
MAX_PANEL_WIDTH = 2.2
CAPTION_LINE_HEIGHT = 0.13
COLORBAR_HEIGHT = 0.5
PADDING = 0.05


class _Panel(NamedTuple):
    title: str
    image: Image.Image | None  # None for a group without a result


def _select_record(group: RecordGroup) -> ResultRecord:
    """Select the record of `group` with the lowest seed, preferring records that have a preview."""
    return min(group.records, key=lambda record: (not record.has_preview, record.seed or 0))


def _crop_common_margin(panels: list[_Panel]) -> dict[int, Array]:
    """Return the images (H, W, 3) of `panels` by index, cropped to their common foreground bounding box."""
    images = {index: np.asarray(panel.image) for index, panel in enumerate(panels) if panel.image}
    is_foreground = np.any([(image < 255).any(2) for image in images.values()], 0)
    if not is_foreground.any():
        return images
    rows = np.flatnonzero(is_foreground.any(1))
    columns = np.flatnonzero(is_foreground.any(0))
    crop = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return {index: image[crop] for index, image in images.items()}


def _format_captions(titles: list[str]) -> list[str]:
    """Wrap `titles` to `CAPTION_WIDTH`. If any title exceeds it, also split every title at its commas."""
    if all(len(title) <= CAPTION_WIDTH for title in titles):
        return [wrap_text(title, CAPTION_WIDTH) for title in titles]
    return ["\n".join(wrap_text(part, CAPTION_WIDTH) for part in title.split(", ")) for title in titles]


def _add_colorbar(figure: Figure, figure_height: float, max_strain: float) -> None:
    colormap = LinearSegmentedColormap.from_list("heat", layout.ERROR_COLORMAP)
    mappable = ScalarMappable(Normalize(0, max_strain), colormap)
    axes = figure.add_axes((0.3, 0.36 / figure_height, 0.4, 0.07 / figure_height))
    figure.colorbar(mappable, axes, orientation="horizontal", extend="max", label="Change of edge length (%)")


def _compose_panels(panels: list[_Panel], max_strain: float) -> Figure:
    """Arrange `panels` in a grid above a color bar with the range [0, `max_strain`].

    The captions and the color bar are vector graphics.
    """
    images = _crop_common_margin(panels)
    captions = _format_captions([panel.title for panel in panels])
    row_count = ceil(len(panels) / MAX_COLUMNS)
    column_count = ceil(len(panels) / row_count)

    # Sizes in inches.
    pixel_height, pixel_width = next(iter(images.values())).shape[:2]
    aspect_ratio = min(pixel_height / pixel_width, MAX_IMAGE_ASPECT_RATIO)
    panel_width = min(FIGURE_WIDTH / column_count, MAX_PANEL_WIDTH)
    image_height = IMAGE_WIDTH_FRACTION * panel_width * aspect_ratio
    caption_height = CAPTION_LINE_HEIGHT * (2 + max(caption.count("\n") for caption in captions))
    height = row_count * (image_height + caption_height) + COLORBAR_HEIGHT + PADDING
    figure = Figure((panel_width * column_count, height))

    # Positions as fractions of the figure.
    row_fraction = (height - COLORBAR_HEIGHT - PADDING) / row_count / height
    caption_fraction = caption_height / height
    for index, caption in enumerate(captions):
        row, column = divmod(index, column_count)
        panel_left = column / column_count
        image_left = panel_left + IMAGE_MARGIN_FRACTION / column_count
        image_bottom = COLORBAR_HEIGHT / height + (row_count - 1 - row) * row_fraction + caption_fraction
        axes = figure.add_axes(
            (image_left, image_bottom, IMAGE_WIDTH_FRACTION / column_count, row_fraction - caption_fraction)
        )
        panel_center = panel_left + 0.5 / column_count
        figure.text(panel_center, image_bottom - PADDING / height, caption, ha="center", va="top")
        axes.set_axis_off()
        if index in images:
            axes.imshow(images[index], interpolation="hanning")
    _add_colorbar(figure, height, max_strain)
    return figure


def plot_error_maps(groups: list[RecordGroup]) -> Iterator[tuple[str, Figure]]:
    """Plot each task's rest pose and the error map of each of `groups`, or an empty panel if it has none."""
    for page_name, page_groups in paginate_groups(groups):
        records = [_select_record(group) for group in page_groups]
        previews = {index: record.preview for index, record in enumerate(records) if record.has_preview}
        if not previews:
            continue
        first_preview, *other_previews = previews.values()
        camera = first_preview.build_camera(*other_previews)
        max_strain = float(np.median([preview.color_scale_max for preview in previews.values()]))
        rest_mesh = Mesh(first_preview.rest, first_preview.faces)
        markers = first_preview.build_markers(first_preview.sources)
        panels = [_Panel("Rest pose", rasterizer.render_mesh(rest_mesh, camera, markers=markers)[0])]
        for index, (group, record) in enumerate(zip(page_groups, records, strict=True)):
            title = group.format_label()
            if record.status != "ok":
                title += f", {STATUS_LABELS.get(record.status, record.status)}"
            image = None
            if preview := previews.get(index):
                colors = layout.apply_colormap(preview.strain, max_strain)
                image = rasterizer.render_mesh(Mesh(preview.posed, preview.faces), camera, [colors])[0]
            panels.append(_Panel(title, image))
        yield f"error_maps_{page_name}", _compose_panels(panels, max_strain)

"""Image files: PNG and GIF output, and 2D shapes as PNG silhouettes and SVG outlines, with y pointing up."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from iarap.errors import InputError
from iarap.formats.atomic import read_bytes, write_bytes, write_file_atomically
from iarap.geometry.bounds import compute_bounds
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.mass_properties import extract_closed_zero_set, split_loops

PREVIEW_DURATION_MS = 1500  # from the first frame to the last
MIN_FRAME_DURATION_MS = 20  # GIF viewers lengthen shorter frames

SILHOUETTE_SUFFIX = ".png"
OUTLINE_SUFFIX = ".svg"
MAX_IMAGE_BYTES = 64 << 20

_PADDING_PIXELS = 2  # background added around a silhouette, so that its contours are closed


def write_looping_gif(frames: list[Image.Image], path: Path) -> None:
    """Write a GIF to `path` that plays `frames` forward and then backward, in an infinite loop."""
    first_frame, *other_frames = frames + frames[-2:0:-1]
    duration_ms = max(PREVIEW_DURATION_MS // len(frames), MIN_FRAME_DURATION_MS)
    with write_file_atomically(path) as temporary_path:
        first_frame.save(
            temporary_path, save_all=True, append_images=other_frames, duration=duration_ms, loop=0
        )


def encode_png(image: Image.Image) -> bytes:
    """Return `image` encoded as the bytes of a PNG file."""
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=3)
    return stream.getvalue()


def write_png(image: Image.Image, path: Path) -> None:
    write_bytes(path, encode_png(image))


def read_silhouette(path: Path) -> Mesh:
    """Return the outline of the foreground of the image at `path`, in pixels from the lower left corner.

    If the alpha channel varies, the foreground is the opaque region. Otherwise it is the darker or the
    lighter region, whichever covers less of the image boundary.
    """
    data = read_bytes(path, MAX_IMAGE_BYTES)
    try:
        with Image.open(io.BytesIO(data)) as image:
            alpha = np.asarray(image.convert("RGBA").getchannel("A"), np.float32)
            has_alpha_mask = bool(np.ptp(alpha))
            intensities = alpha if has_alpha_mask else np.asarray(image.convert("F"))
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        raise InputError(f"{path}: cannot be read as an image. Save the silhouette as a PNG.") from None
    intensity_range = np.ptp(intensities)
    if not intensity_range:
        raise InputError(
            f"{path}: all pixels have the same intensity, so there is no foreground. "
            "Draw the shape on a uniform background."
        )
    values = 0.5 - (intensities - intensities.min()) / intensity_range  # negative in the foreground
    boundary_values = np.r_[values[0], values[-1], values[:, 0], values[:, -1]]
    if not has_alpha_mask and np.median(boundary_values) < 0:
        values = -values
    padded_values = np.pad(values[::-1].T, _PADDING_PIXELS, constant_values=0.5)
    first_pixel_center = np.full(2, 0.5 - _PADDING_PIXELS)
    return extract_closed_zero_set(padded_values, first_pixel_center, 1.0)


def _format_svg_subpath(loop: np.ndarray) -> str:
    return "M" + " ".join(f"{x!r},{y!r}" for x, y in loop.tolist()) + "Z"


def write_svg_outline(outline: Mesh, path: Path) -> None:
    """Write the 2D `outline` to `path` as one filled SVG path, in the coordinates of `outline`."""
    bounds = compute_bounds(outline.vertices).tolist() if len(outline.faces) else ((0, 0), (1, 1))
    (left, bottom), (right, top) = bounds
    view_box = " ".join(map(repr, (left, -top, right - left, top - bottom)))
    path_data = " ".join(_format_svg_subpath(loop) for loop in split_loops(outline))
    text = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{view_box}">\n'
        f'<path transform="scale(1 -1)" d="{path_data}"/>\n</svg>\n'
    )
    write_bytes(path, text.encode())

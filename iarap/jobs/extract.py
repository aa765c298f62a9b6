"""Writing a level set of a stored field or morph to a file. This module never imports Lightning."""

from pathlib import Path

from iarap.errors import InputError
from iarap.formats.grids import check_grid_output, is_grid_path, write_grid
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_shape_output, write_mesh
from iarap.formats.weights import MORPH_FILE, list_model_paths, read_field, read_model
from iarap.models.fields.base import DEFAULT_RESOLUTION, Field
from iarap.runtime.devices import select_fastest_device


def write_level_set(
    field: Field,
    input_path: Path,
    output_path: Path,
    resolution: int = DEFAULT_RESOLUTION,
    level: float = 0.0,
) -> WriteResult:
    """Write a level set of `field` as a mesh, or its sampled values as a grid.

    Args:
        field: The signed distance field.
        input_path: The file or run directory that `field` was read from.
        output_path: The output file, whose suffix selects a mesh or a grid.
        resolution: The number of grid samples along the longest axis.
        level: The isovalue in input coordinates, which must be 0 for a grid.
    """
    if is_grid_path(output_path):
        check_grid_output(output_path, list_model_paths(input_path))
        if level:
            raise InputError(
                f"{output_path}: a grid holds every level, got --level {level:g}. "
                "Omit --level, or use a mesh suffix."
            )
        return write_grid(field.to(select_fastest_device()), output_path, resolution)
    check_shape_output(None, output_path)
    try:
        mesh = field.to(select_fastest_device()).extract(resolution, level)
    except InputError as error:
        raise InputError(f"{input_path}: {error}") from None
    return write_mesh(mesh.vertices, mesh.faces, output_path)


def _write_morph_frame(
    input_path: Path, output_path: Path, resolution: int, level: float, time: float
) -> WriteResult:
    from iarap.morphing.matched import MatchedMorph
    from iarap.morphing.morph import Morph
    from iarap.morphing.result import check_frame_output, write_frame

    morph = read_model(input_path, (MORPH_FILE,))
    if not isinstance(morph, Morph | MatchedMorph) or level:
        raise InputError(f"{input_path}: --time needs a morph, and excludes --level. Omit --time or --level.")
    check_frame_output(morph.dimensions, output_path)
    mesh = morph.to(select_fastest_device()).extract(time, resolution)
    if not len(mesh.faces):
        raise InputError(f"{input_path}: has no surface at time {time:g}. Increase the resolution.")
    return write_frame(mesh, output_path)


def extract_level_set(
    input_path: Path, output_path: Path, resolution: int, level: float, time: float | None
) -> WriteResult:
    """Write a level set of the field at `input_path` or, if `time` is given, a frame of the morph there."""
    if time is None:
        return write_level_set(read_field(input_path), input_path, output_path, resolution, level)
    return _write_morph_frame(input_path, output_path, resolution, level, time)

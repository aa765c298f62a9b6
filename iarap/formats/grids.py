"""Reading and writing fields as `.npy` grids. An optional `NAME.grid.json` stores bounds and level."""

from pathlib import Path

import numpy as np

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable, write_file_atomically
from iarap.formats.documents import read_document, write_json
from iarap.formats.output_writer import WriteResult
from iarap.geometry.arrays import Array
from iarap.models.fields.base import Field, check_resolution
from iarap.models.fields.deformed import DeformedField
from iarap.models.fields.grid import GridField, check_grid_shape

GRID_SUFFIX = ".npy"

_INDEX_TOLERANCE = 1e-6  # in cells: keeps rounding error from adding a layer of samples


def is_grid_path(path: Path) -> bool:
    return path.suffix.lower() == GRID_SUFFIX


def get_grid_metadata_path(path: Path) -> Path:
    return path.with_suffix(".grid.json")


def read_grid(path: Path) -> GridField:
    """Read the grid at `path`, with the bounds and level from its metadata file if that exists."""
    metadata_path = get_grid_metadata_path(path)
    metadata = read_document(metadata_path, resolve_scalars=True) if metadata_path.exists() else {}
    if not (isinstance(metadata, dict) and metadata.keys() <= {"bounds", "level"}):
        raise InputError(
            f"{metadata_path}: invalid grid metadata: "
            f'expected an object with only the keys "bounds" and "level", got {metadata!r:.80}.'
        )
    try:
        return GridField.of(np.lib.format.open_memmap(path, "r"), **metadata)
    except InputError as error:
        raise InputError(
            f"{path}: {error} The bounds and level are read from {metadata_path.name}."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Check the file name and the directory."
        ) from None
    except ValueError, EOFError:
        raise InputError(
            f"{path}: is truncated or is not a numeric array. Save one with numpy.save."
        ) from None


def _find_source_grid(field: Field) -> GridField | None:
    """Return `field` if it is a grid, the underlying grid if it is a deformed grid, and otherwise None."""
    while isinstance(field, DeformedField):
        field = field.source
    return field if isinstance(field, GridField) else None


def _compute_axis_coordinates(field: Field, source_grid: GridField | None, resolution: int) -> list[Array]:
    """Return the sample coordinates along x, y and z at which to write `field`.

    The coordinates of `source_grid` are extended to contain the deformed surface. If `source_grid` is None,
    the longest axis of the field's bounds has `resolution` samples.
    """
    lower, upper = field.bounds()
    if source_grid is None:
        check_resolution(resolution)
        origin = lower
        spacing = np.full(3, (upper - lower).max() / (resolution - 1))
        first_indices = np.zeros(3)
        last_indices = np.ceil((upper - lower) / spacing - _INDEX_TOLERANCE)
    else:
        if field is source_grid:
            lower, upper = source_grid.box
        origin = source_grid.box[0]
        spacing = source_grid.spacing
        source_last_indices = np.array(source_grid.values.shape) - 1
        first_indices = np.floor((lower - origin) / spacing).clip(max=0)
        last_indices = np.ceil((upper - origin) / spacing - _INDEX_TOLERANCE).clip(min=source_last_indices)
    check_grid_shape((last_indices - first_indices + 1).astype(int).tolist())
    return [
        start + step * np.arange(first, last + 1)
        for start, step, first, last in zip(origin, spacing, first_indices, last_indices, strict=True)
    ]


def _sample_field(field: Field, xs: Array, ys: Array, zs: Array) -> Array:
    """Return the float32 values (X, Y, Z) of `field` on the grid with axes `xs`, `ys` and `zs`.

    The field is evaluated one x slice at a time.
    """
    values = np.empty((len(xs), len(ys), len(zs)), np.float32)
    slice_points = np.empty((len(ys), len(zs), 3))
    slice_points[..., 1] = ys[:, None]
    slice_points[..., 2] = zs
    for x, slice_values in zip(xs, values, strict=True):
        slice_points[..., 0] = x
        slice_values[:] = field.sample(slice_points.reshape(-1, 3)).reshape(slice_values.shape)
    return values


def check_grid_output(path: Path, inputs: list[Path]) -> None:
    """Raise an error if `path` or its metadata file is not writable or is one of `inputs`."""
    check_path_writable(path, inputs)
    check_path_writable(get_grid_metadata_path(path), inputs)


def write_grid(field: Field, path: Path, resolution: int) -> WriteResult:
    """Sample `field` on a grid, and write the grid to `path` together with its metadata file.

    A field derived from a grid keeps that grid's spacing, sign convention and level. Any other field has
    `resolution` samples along its longest axis.
    """
    check_grid_output(path, [])
    metadata_path = get_grid_metadata_path(path)
    source_grid = _find_source_grid(field)
    axes = _compute_axis_coordinates(field, source_grid, resolution)
    values = _sample_field(field, *axes)
    bounds = [[float(axis[0]) for axis in axes], [float(axis[-1]) for axis in axes]]
    with write_file_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            np.save(file, source_grid.convert_values_to_grid(values) if source_grid else values)
        write_json(metadata_path, {"bounds": bounds, "level": source_grid.level if source_grid else 0.0})
    notes = []
    if source_grid is not None and values.shape != tuple(source_grid.values.shape):
        notes.append(
            f"The grid was extended to shape {values.shape} to contain the pose. "
            f"Its bounds are in {metadata_path.name}."
        )
    return WriteResult([path, metadata_path], notes)

"""Applying a stored deformation to a file. This module never imports Lightning."""

from functools import partial
from pathlib import Path

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable
from iarap.formats.output_writer import WriteResult
from iarap.formats.shape_io import check_shape_output, read_shape, write_posed_shape
from iarap.formats.weights import (
    is_field,
    is_weights_path,
    list_model_paths,
    read_deformation,
    read_field,
    write_model,
)
from iarap.jobs.extract import write_level_set
from iarap.models.fields.deformed import DeformedField
from iarap.runtime.devices import select_fastest_device


def apply_deformation(map_path: Path, input_path: Path, output_path: Path, inverse: bool) -> WriteResult:
    """Deform the shape at `input_path` with the map at `map_path`, and write it to `output_path`.

    Args:
        map_path: A run directory, its map, or a deformed field.
        input_path: A mesh, a point cloud or a field. A field needs an invertible map.
        output_path: The output file. For a field, its suffix selects weights, a grid or a mesh.
        inverse: Whether to map posed points back to rest.
    """
    deformation = read_deformation(map_path).to(select_fastest_device())
    check_path_writable(output_path, [*list_model_paths(map_path), *list_model_paths(input_path)])
    if (inverse or is_field(input_path)) and not deformation.invertible:
        raise InputError(f"{map_path}: the map has no inverse. Deform with model=invertible to get one.")

    if is_field(input_path):
        if inverse:
            raise InputError(
                f"{input_path}: --inverse expects a mesh or points, got a field. Extract its mesh first."
            )
        field = DeformedField(read_field(input_path).to(deformation.device), deformation)
        if is_weights_path(output_path):
            return write_model(field, output_path)
        return write_level_set(field, input_path, output_path)

    shape_file = read_shape(input_path)
    check_shape_output(shape_file, output_path)
    posed_vertices = deformation.apply_to(shape_file.vertices, inverse)
    compute_jacobians = partial(deformation.jacobians, inverse=inverse)
    return write_posed_shape(shape_file, posed_vertices, compute_jacobians, output_path)

"""Translation, rotation and resizing of one handle file entry, in input coordinates.

Results are rounded, so that a saved file reproduces them exactly with few digits.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.editor.handle_set import HandleSetItem
from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.geometry.transforms.rigid import find_nearest_rotation_vector
from iarap.handles.constraints import Constraint, Handle
from iarap.handles.hints import Hints, JointHint
from iarap.handles.selections import DifferenceSelection, GeodesicSelection, Selection
from iarap.handles.writing import HandleFileEntry

POSITION_DIGITS = 7  # significant digits of a coordinate as large as the shape's diagonal
LENGTH_DIGITS = 3  # significant digits
ANGLE_DECIMALS = 4  # of an angle in degrees
AXIS_DECIMALS = 6  # of a rotation axis whose largest component is 1


class SizeParameter(NamedTuple):
    """A length of an entry that the page shows as a slider."""

    label: str
    length: float


def round_coordinates(values: Array, diagonal: float) -> Array:
    """Round `values` to POSITION_DIGITS digits relative to the shape's `diagonal`."""
    decimals = POSITION_DIGITS - math.ceil(math.log10(diagonal))
    return np.round(values, decimals) + 0.0  # the addition converts -0.0 to 0.0


def round_length(length: float) -> float:
    return float(f"{length:.{LENGTH_DIGITS}g}")


def round_rotation_vector(rotation_vector: Array) -> Array:
    """Round the axis and angle of `rotation_vector` (3,), and recombine them exactly as the parser does."""
    degrees = round(float(np.degrees(compute_norms(rotation_vector))), ANGLE_DECIMALS)
    if not degrees:
        return np.zeros(3)
    axis = (rotation_vector / np.abs(rotation_vector).max()).round(AXIS_DECIMALS)
    return np.radians(degrees) * axis / np.linalg.norm(axis)


def is_pinned(handle: Handle) -> bool:
    return handle.targets is None and not handle.translation.any() and not handle.rotation_vector.any()


def compute_posed_pivot(constraint: Constraint) -> Array:
    """Return the posed point (3,) about which a drag rotates the handle of `constraint`."""
    handle = constraint.handle
    return constraint.pivot + handle.translation if handle.targets is None else handle.targets.mean(0)


def transform_handle(
    item: HandleSetItem,
    translation: Array,
    rotation_vector: Array,
    previous_rotation_vector: Array,
    diagonal: float,
) -> HandleSetItem:
    """Return a copy of the handle `item`, rotated about its posed pivot and then translated.

    Args:
        item: The handle at the start of the drag.
        translation: (3,) the translation since the start of the drag.
        rotation_vector: (3,) the rotation since the start of the drag.
        previous_rotation_vector: (3,) the handle's total rotation at the previous update. The result uses the
            nearest equivalent rotation vector, so a long drag can exceed 180 degrees.
        diagonal: The shape's diagonal, which sets the rounding.
    """
    handle = item.constraint.handle
    rotation = Rotation.from_rotvec(rotation_vector).as_matrix()
    if handle.targets is not None:
        pivot = compute_posed_pivot(item.constraint)
        targets = (handle.targets - pivot) @ rotation.T + pivot + translation
        return item.replace_entry_fields(targets=round_coordinates(targets, diagonal))
    total_rotation_vector = handle.rotation_vector
    if rotation_vector.any():
        unrounded = find_nearest_rotation_vector(rotation @ handle.rotation, previous_rotation_vector)
        total_rotation_vector = round_rotation_vector(unrounded)
    total_translation = round_coordinates(handle.translation + translation, diagonal)
    return item.replace_entry_fields(rotation_vector=total_rotation_vector, translation=total_translation)


def get_base_selection(entry: HandleFileEntry) -> Selection | None:
    """Return the selection of `entry` before any `minus` is subtracted, or None for a joint."""
    if isinstance(entry, JointHint):
        return None
    selection = entry.selection
    return selection.base if isinstance(selection, DifferenceSelection) else selection


def _replace_base_selection(entry: HandleFileEntry, base: Selection) -> HandleFileEntry:
    assert not isinstance(entry, JointHint)
    if isinstance(entry.selection, DifferenceSelection):
        return replace(entry, selection=replace(entry.selection, base=base))
    return replace(entry, selection=base)


def get_entry_center(entry: HandleFileEntry) -> Array | None:
    """Return the rest position (3,) of `entry`, or None if `translate_entry` cannot move it."""
    if isinstance(entry, JointHint):
        return entry.center
    match get_base_selection(entry):
        case Sphere(center) | GeodesicSelection(center):
            return center
        case Box(bounds):
            return bounds.mean(0)
    return None


def translate_entry(entry: HandleFileEntry, translation: Array, diagonal: float) -> HandleFileEntry:
    """Move a joint, or the selection of another `entry`, by `translation` (3,) on the rest shape."""
    if isinstance(entry, JointHint):
        return replace(entry, center=round_coordinates(entry.center + translation, diagonal))
    base: Selection
    match get_base_selection(entry):
        case Sphere(center, radius):
            base = Sphere(round_coordinates(center + translation, diagonal), radius)
        case GeodesicSelection(point, distance):
            base = GeodesicSelection(round_coordinates(point + translation, diagonal), distance)
        case Box(bounds):
            base = Box(round_coordinates(bounds + translation, diagonal))
        case _:
            return entry
    return _replace_base_selection(entry, base)


def get_size_parameters(item: HandleSetItem) -> list[SizeParameter]:
    """Return the adjustable lengths of `item`: one radius, the three extents of a box, or none."""
    if isinstance(item.binding, Hints) and len(item.binding.joint_radii):
        return [SizeParameter("Size", float(item.binding.joint_radii[0]))]
    match get_base_selection(item.entry):
        case Sphere(_, length) | GeodesicSelection(_, length):
            return [SizeParameter("Size", length)]
        case Box(bounds):
            extents = zip("xyz", bounds[1] - bounds[0], strict=True)
            return [SizeParameter(f"Size {axis}", float(extent)) for axis, extent in extents]
    return []


def resize_entry(entry: HandleFileEntry, index: int, length: float, diagonal: float) -> HandleFileEntry:
    """Return a copy of `entry` with `length` as its size parameter at `index`. See `get_size_parameters`."""
    if isinstance(entry, JointHint):
        return replace(entry, radius=round_length(length))
    base: Selection
    match get_base_selection(entry):
        case Sphere(center):
            base = Sphere(center, round_length(length))
        case GeodesicSelection(point):
            base = GeodesicSelection(point, round_length(length))
        case Box(bounds):
            interval = bounds[:, index].mean() + np.array([-length, length]) / 2
            resized_bounds = bounds.copy()
            resized_bounds[:, index] = round_coordinates(interval, diagonal)
            base = Box(resized_bounds)
        case _:
            return entry
    return _replace_base_selection(entry, base)

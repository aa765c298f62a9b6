"""Parsing of handle files, in the format of docs/handles.md and in that of the paper's reference code."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iarap.errors import InputError
from iarap.formats.documents import read_document
from iarap.formats.text.points import read_points
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.handles.constraints import Constraint, Handle, bind_handles
from iarap.handles.hints import Hints, JointHint, StiffnessHint, bind_hints, compute_hints_fingerprint
from iarap.handles.selections import (
    BoneSelection,
    ComponentSelection,
    DifferenceSelection,
    GeodesicSelection,
    GroupSelection,
    PointSelection,
    Selection,
    VertexSelection,
    list_named_selections,
)
from iarap.handles.validation import (
    ValidationError,
    format_value,
    parse_array,
    parse_mapping,
    parse_named_list,
    parse_number,
    parse_positive_number,
    parse_vector,
)
from iarap.shapes.base import Shape

MAX_HANDLES = 1000  # also the limit on joints, and on stiffness entries
MAX_DEGREES = 36_000
MAX_VERTEX_INDEX = 2**53  # float64 represents every integer up to this one
MODEL_NAMES = ("graph", "mlp", "invertible")  # the values of a file's `model` key
SELECTION_KEYS = ("box", "sphere", "points", "vertices", "group", "bone", "around", "piece")


class _PointReader:
    """Reads points that are listed inline or stored in a file, and records the files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files: list[tuple[str, Array]] = []

    def read_points(self, value: Any, label: str) -> Array:
        """Return the points (N, 3) that `value` lists, or those of the file that it names."""
        if not isinstance(value, str | Path):
            expected = "a file name or a list of points such as [[0, 0.3, -0.4], [1, 0, 0]]"
            return parse_array(value, label, (-1, 3), expected)
        name = str(value).replace("\\", "/")
        points = read_points(self.directory / name)
        self.files.append((name, points))
        return points


# Selections


def _parse_box(value: Any) -> Box:
    corners = parse_array(value, "box", (2, 3), "2 corners such as [[-1, -1, -1], [1, 0, 1]]")
    return Box(np.sort(corners, axis=0))


def _parse_sphere(value: Any) -> Sphere:
    fields = parse_mapping(value, "sphere", required=("center", "radius"))
    center = parse_vector(fields["center"], "center")
    return Sphere(center, parse_positive_number(fields["radius"], "radius"))


def _parse_geodesic_selection(value: Any) -> GeodesicSelection:
    fields = parse_mapping(value, "around", required=("point", "distance"))
    point = parse_vector(fields["point"], "point")
    return GeodesicSelection(point, parse_positive_number(fields["distance"], "distance"))


def _parse_component_selection(value: Any) -> ComponentSelection:
    if isinstance(value, dict):
        value = parse_mapping(value, "piece", required=("point",))["point"]
    return ComponentSelection(parse_vector(value, "piece"))


def _parse_vertex_selection(value: Any) -> VertexSelection:
    indices = parse_array(value, "vertices", (-1,), "a list of indices such as [0, 17, 42]")
    is_invalid = (indices < 0) | (indices % 1 != 0) | (indices > MAX_VERTEX_INDEX)
    if is_invalid.any():
        raise ValidationError(f"vertices must be zero-based integer indices, got {indices[is_invalid][0]:g}")
    return VertexSelection(indices.astype(np.int64))


def _parse_selection(value: Any, reader: _PointReader) -> Selection:
    fields = parse_mapping(value, "select", optional=(*SELECTION_KEYS, "minus"))
    if "minus" in fields:
        minus = fields.pop("minus")
        subtracted = minus if isinstance(minus, list | tuple) and minus else [minus]
        base = _parse_selection(fields, reader)
        return DifferenceSelection(base, tuple(_parse_selection(item, reader) for item in subtracted))
    if len(fields) != 1:
        raise ValidationError(
            f"select must have exactly one of the keys {', '.join(SELECTION_KEYS)}, got {list(fields)}"
        )
    key, argument = fields.popitem()
    match key:
        case "box":
            return _parse_box(argument)
        case "sphere":
            return _parse_sphere(argument)
        case "around":
            return _parse_geodesic_selection(argument)
        case "piece":
            return _parse_component_selection(argument)
        case "vertices":
            return _parse_vertex_selection(argument)
        case "bone":
            return BoneSelection(str(argument))
        case "group":
            return GroupSelection(str(argument))
        case _:
            return PointSelection(reader.read_points(argument, "points"))


# Entries of the sections `handles`, `joints` and `stiffness`


def _build_target_handle(name: str, selection: Selection, targets: Array) -> Handle:
    """Return a handle that moves each point or vertex of `selection` to its row of `targets` (N, 3)."""
    if not isinstance(selection, PointSelection | VertexSelection):
        raise ValidationError(
            "targets requires a selection of points or vertices. Move a region with translate and rotate"
        )
    point_count = len(selection.points if isinstance(selection, PointSelection) else selection.indices)
    if point_count != len(targets):
        raise ValidationError(
            f"{name!r} selects {point_count} points but has {len(targets)} targets. "
            "Give one target for each point"
        )
    return Handle(name, selection, targets=targets)


def _parse_rotation_vector(axis_value: Any, degrees_value: Any) -> Array:
    axis = parse_vector(axis_value, "axis")
    axis_length = np.linalg.norm(axis)
    if not axis_length:
        raise ValidationError(f"axis must be a nonzero direction such as [0, 1, 0], got {axis.tolist()}")
    degrees = parse_number(degrees_value, "degrees", "a number such as 40")
    if abs(degrees) > MAX_DEGREES:
        raise ValidationError(f"degrees must be within [-{MAX_DEGREES}, {MAX_DEGREES}], got {degrees:g}")
    return np.radians(degrees) * axis / axis_length


def _parse_handle(name: str, value: Any, reader: _PointReader) -> Handle:
    fields = parse_mapping(
        value, "the entry", required=("select",), optional=("name", "rotate", "translate", "targets", "about")
    )
    selection = _parse_selection(fields["select"], reader)
    if "targets" in fields:
        if "rotate" in fields or "translate" in fields:
            raise ValidationError("targets cannot be combined with rotate or translate. Remove one of them")
        return _build_target_handle(name, selection, reader.read_points(fields["targets"], "targets"))
    rotation_vector = np.zeros(3)
    about = fields.get("about")
    if "rotate" in fields:
        rotate = parse_mapping(fields["rotate"], "rotate", required=("axis", "degrees"), optional=("about",))
        rotation_vector = _parse_rotation_vector(rotate["axis"], rotate["degrees"])
        about = rotate.get("about", about)
    translation = parse_vector(fields.get("translate", (0, 0, 0)), "translate")
    pivot = None if about is None else parse_vector(about, "about")
    return Handle(name, selection, rotation_vector, pivot, translation)


def _parse_joint_hint(name: str, value: Any) -> JointHint:
    fields = parse_mapping(value, "the entry", required=("center",), optional=("radius", "bend", "name"))
    radius = parse_positive_number(fields["radius"], "radius") if "radius" in fields else None
    bend_direction = parse_vector(fields["bend"], "bend") if "bend" in fields else None
    if bend_direction is not None and not bend_direction.any():
        raise ValidationError("bend must be a nonzero direction such as [0, 0, 1], got [0, 0, 0]")
    return JointHint(parse_vector(fields["center"], "center"), radius, name, bend_direction)


def _parse_stiffness_hint(name: str, value: Any, reader: _PointReader) -> StiffnessHint:
    fields = parse_mapping(value, "the entry", required=("select", "times"), optional=("name",))
    if str(fields["times"]).lower() == "rigid":
        factor = np.inf
    else:
        factor = parse_positive_number(fields["times"], "times", "a factor such as 0.2, 5 or rigid")
    return StiffnessHint(_parse_selection(fields["select"], reader), factor, name)


# The format of the reference code


def _parse_file_stems(value: Any) -> list[str]:
    stems = value if isinstance(value, list) else [value]
    return [str(stem) for stem in stems if stem]


def _parse_reference_handles(value: dict[str, Any], reader: _PointReader) -> list[Handle]:
    """Parse the keys `static` and `moving` of `value`, which name point files in parts/ and transforms/."""
    if "select" in value:
        raise ValidationError("handles must be a list, got a single handle. Put '-' before each handle")
    fields = parse_mapping(value, "handles", optional=("static", "moving"))
    static = parse_mapping(fields.get("static") or {"positions": []}, "static", required=("positions",))
    moving = parse_mapping(
        fields.get("moving") or {"positions": [], "transform": []},
        "moving",
        required=("positions", "transform"),
    )
    moving_stems = _parse_file_stems(moving["positions"])
    target_stems = _parse_file_stems(moving["transform"])
    if len(moving_stems) != len(target_stems):
        raise ValidationError(
            f"moving has {len(moving_stems)} positions but {len(target_stems)} transforms. "
            "Give one transform for each position"
        )

    def read_selection(stem: str) -> PointSelection:
        return PointSelection(reader.read_points(f"parts/{stem}.txt", stem))

    handles = [Handle(stem, read_selection(stem)) for stem in _parse_file_stems(static["positions"])]
    for stem, target_stem in zip(moving_stems, target_stems, strict=True):
        selection = read_selection(stem)
        targets = reader.read_points(f"transforms/{target_stem}.txt", target_stem)
        handles.append(_build_target_handle(stem, selection, targets))
    return handles


# Whole files


def _parse_sections(document: Any, allow_empty: bool) -> dict[str, Any]:
    """Return the top-level keys of `document`. A top-level list is parsed as the section `handles`."""
    if isinstance(document, list | tuple):
        return {"handles": document}
    optional = ("joints", "stiffness", "model")
    if document is None or (isinstance(document, str) and not document):  # an empty file
        document = {}
    if allow_empty:
        return parse_mapping(document, "the file", optional=("handles", *optional))
    return parse_mapping(document, "the file", required=("handles",), optional=optional)


def _parse_model_name(value: Any) -> str | None:
    if not value:
        return None
    name = str(value).lower()
    if name not in MODEL_NAMES:
        raise ValidationError(f"model must be one of {', '.join(MODEL_NAMES)}, got {format_value(value)}")
    return name


def _parse_handles(value: Any, reader: _PointReader) -> list[Handle]:
    if isinstance(value, dict):
        return _parse_reference_handles(value, reader)
    return parse_named_list(value, "handle", partial(_parse_handle, reader=reader), MAX_HANDLES)


class BoundHandles(NamedTuple):
    """The content of a handle file, with its selections evaluated on a shape."""

    constraints: list[Constraint]
    hints: Hints


class HandleFile:
    """The validated content of a handle file, which does not depend on a shape.

    Attributes:
        source_name: The prefix of error messages, which is the path if there is one.
        model_name: The model that the file requests, or None.
        handles: The entries of the section `handles`.
        joints: The entries of the section `joints`.
        stiffness: The entries of the section `stiffness`.
        point_files: The name of each point file, with the same array object that its entry holds.
        paths: The files that were read.
    """

    def __init__(self, document: Any, source_name: str, directory: Path, allow_empty: bool = False) -> None:
        """Parse `document`, or raise InputError.

        Args:
            document: The nested dicts and lists of a handle file, or only the list of its handles.
            source_name: The prefix of error messages.
            directory: The directory that the names of point files are relative to.
            allow_empty: Whether a document without handles is valid, as it is in the editor.
        """
        self.source_name = source_name
        reader = _PointReader(directory)
        try:
            sections = _parse_sections(document, allow_empty)
            self.model_name = _parse_model_name(sections.get("model"))
            self.handles = _parse_handles(sections.get("handles"), reader)
            self.joints = parse_named_list(sections.get("joints"), "joint", _parse_joint_hint, MAX_HANDLES)
            self.stiffness = parse_named_list(
                sections.get("stiffness"),
                "stiffness",
                partial(_parse_stiffness_hint, reader=reader),
                MAX_HANDLES,
            )
            if not (self.handles or allow_empty):
                raise ValidationError("there are no handles. List at least one under 'handles:'")
        except ValidationError as error:
            period = "" if str(error).endswith("?") else "."
            raise InputError(f"{source_name}: {error}{period}") from None
        self.point_files = reader.files
        self.paths = [directory / name for name, _ in reader.files]

    def bind_entries(self, shape: Shape) -> BoundHandles:
        """Evaluate the handles and hints on `shape`. Raise InputError on an empty selection or a conflict."""
        constraints = bind_handles(self.handles, shape, self.source_name)
        return BoundHandles(constraints, bind_hints(self.joints, self.stiffness, shape, self.source_name))

    def compute_fingerprint(self, shape: Shape) -> list[Array]:
        """Return arrays that identify the entries, and the groups and bones of `shape` that they name."""
        selections = [handle.selection for handle in self.handles]
        selections += [hint.selection for hint in self.stiffness]
        named_selections = [named for selection in selections for named in list_named_selections(selection)]
        arrays = [array for handle in self.handles for array in handle.fingerprint]
        for selection in named_selections:
            if isinstance(selection, GroupSelection):
                arrays.append(shape.extract_group(selection.name).vertices)
        for selection in named_selections:
            if isinstance(selection, BoneSelection) and (armature := shape.armature):
                bones = np.flatnonzero(np.equal(armature.names, selection.name))
                arrays.append(armature.compute_subtree_weights(bones))
        return arrays + compute_hints_fingerprint(self.joints, self.stiffness)


def read_handles(path: Path) -> HandleFile:
    """Read the YAML or JSON handle file at `path`, and the point files that it names."""
    file = HandleFile(read_document(path), str(path), path.parent)
    file.paths.append(path)
    return file


def load_handles(handles: Any) -> HandleFile:
    """Parse `handles`, which is the path of a handle file, or its content as a dict or a list."""
    if isinstance(handles, str | os.PathLike):
        return read_handles(Path(handles))
    return HandleFile(handles, "The handles", Path())


def read_requested_model(handles: Any) -> str | None:
    """Return the `model` value of `handles`, a path or a file's content, or None if missing or invalid.

    `load_handles` reports the errors of an invalid file.
    """
    with suppress(InputError, ValidationError):
        document = read_document(Path(handles)) if isinstance(handles, str | os.PathLike) else handles
        if isinstance(document, dict):
            sections = {str(key).lower(): value for key, value in document.items()}
            return _parse_model_name(sections.get("model"))
    return None

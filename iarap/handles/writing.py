"""Formatting of handles and hints as a handle file, with the comments of their source file."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import yaml

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.handles.constraints import Handle
from iarap.handles.hints import JointHint, StiffnessHint
from iarap.handles.selections import (
    BoneSelection,
    ComponentSelection,
    DifferenceSelection,
    GeodesicSelection,
    GroupSelection,
    PointSelection,
    Selection,
    VertexSelection,
)

DOCUMENT_START = "top"
DOCUMENT_END = "end"
SECTION_ENTRY_TYPES = {"handles": Handle, "joints": JointHint, "stiffness": StiffnessHint}
# Enough decimals to reproduce a rotation, and too few to show its rounding errors.
AXIS_DECIMALS = 12
DEGREE_DECIMALS = 10
UNLIMITED_LINE_WIDTH = 1 << 30

# `DOCUMENT_START`, `DOCUMENT_END`, the key of a section, or that key and the index of an entry.
CommentAnchor = str | tuple[str, int]
# Converts points (N, 3) to a nested list, or to the name of the file that contains them.
PointSerializer = Callable[[Array], Any]
HandleFileEntry = Handle | JointHint | StiffnessHint


class CommentedEntry(Protocol):
    """An entry of a handle file, with the comments that precede it."""

    @property
    def entry(self) -> HandleFileEntry: ...

    @property
    def comments(self) -> Sequence[str]: ...


def _iterate_comments(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line index and text of each comment, from the spans between the tokens of the YAML `text`."""
    end_line = 0
    end_offset = 0
    tokens: Iterator[Any] = yaml.scan(text, yaml.CBaseLoader)
    for token in tokens:
        skipped_lines = text[end_offset : token.start_mark.index].split("\n")
        for line_index, line in enumerate(skipped_lines, end_line):
            if "#" in line:
                yield line_index, line[line.index("#") :].rstrip()
        if token.end_mark.index >= end_offset:
            end_line = token.end_mark.line
            end_offset = token.end_mark.index


def _iterate_anchors(root: Any) -> Iterator[tuple[int, CommentAnchor]]:
    """Yield the first line index and the anchor of each section and entry under the YAML node `root`."""
    sections = root.value if isinstance(root, yaml.MappingNode) else [(None, root)]
    for key_node, value_node in sections:
        section = key_node.value.lower() if key_node else "handles"
        if key_node:
            yield key_node.start_mark.line, section
        if isinstance(value_node, yaml.SequenceNode):
            for index, entry_node in enumerate(value_node.value):
                yield entry_node.start_mark.line, (section, index)


def _is_blank_or_comment(line: str) -> bool:
    return bool(re.match(r"\s*(#|$)", line))


def group_comments_by_anchor(text: str) -> dict[CommentAnchor, list[str]]:
    """Return the comments of the YAML `text`, grouped by the section or entry that they belong to.

    An inline comment belongs to the entry on its line, and a full-line comment to the next entry. The
    comments before the first section belong to `DOCUMENT_START`.
    """
    lines = text.split("\n")
    root = yaml.compose(text, yaml.CBaseLoader)
    anchor_lines = list(_iterate_anchors(root)) if root else []
    if anchor_lines:
        anchor_lines.append((len(lines), DOCUMENT_END))

    # Each anchor owns the lines from its block's start to the next block's start.
    block_starts = [0]
    anchors: list[CommentAnchor] = [DOCUMENT_START]
    for start, anchor in anchor_lines:
        if len(anchors) > 1:  # the first section leaves the lines above it to `DOCUMENT_START`
            while start > block_starts[-1] + 1 and _is_blank_or_comment(lines[start - 1]):
                start -= 1
        block_starts.append(start)
        anchors.append(anchor)

    groups = defaultdict(list)
    for line_index, comment in _iterate_comments(text):
        groups[anchors[bisect_right(block_starts, line_index) - 1]].append(comment)
    return dict(groups)


def _serialize_selection(selection: Selection, serialize_points: PointSerializer) -> dict[str, Any]:
    match selection:
        case Box(bounds):
            return {"box": bounds.tolist()}
        case Sphere(center, radius):
            return {"sphere": {"center": center.tolist(), "radius": float(radius)}}
        case PointSelection(points):
            return {"points": serialize_points(points)}
        case VertexSelection(indices):
            return {"vertices": indices.tolist()}
        case GroupSelection(name):
            return {"group": name}
        case BoneSelection(name):
            return {"bone": name}
        case GeodesicSelection(point, distance):
            return {"around": {"point": point.tolist(), "distance": float(distance)}}
        case ComponentSelection(point):
            return {"piece": point.tolist()}
        case DifferenceSelection(base, subtracted):
            fields = _serialize_selection(base, serialize_points)
            fields["minus"] = [_serialize_selection(item, serialize_points) for item in subtracted]
            return fields


def _serialize_rotation(rotation_vector: Array) -> dict[str, Any]:
    """Return the axis and the angle of a nonzero `rotation_vector` (3,)."""
    degree_vector = np.degrees(rotation_vector)
    axis = degree_vector / np.abs(degree_vector).max()
    axis = axis.round(AXIS_DECIMALS) + 0.0  # the addition replaces -0.0 with 0.0
    return {"axis": axis.tolist(), "degrees": round(float(np.linalg.norm(degree_vector)), DEGREE_DECIMALS)}


def _serialize_handle(handle: Handle, serialize_points: PointSerializer) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": handle.name,
        "select": _serialize_selection(handle.selection, serialize_points),
    }
    if handle.targets is not None:
        return fields | {"targets": serialize_points(handle.targets)}
    pivot_fields = {} if handle.pivot is None else {"about": handle.pivot.tolist()}
    if handle.rotation_vector.any():
        fields["rotate"] = _serialize_rotation(handle.rotation_vector) | pivot_fields
    else:
        fields |= pivot_fields
    if handle.translation.any():
        fields["translate"] = handle.translation.tolist()
    return fields


def _serialize_entry(entry: HandleFileEntry, serialize_points: PointSerializer) -> dict[str, Any]:
    if isinstance(entry, Handle):
        return _serialize_handle(entry, serialize_points)
    has_default_name = re.fullmatch(r"#\d+", entry.name)
    fields: dict[str, Any] = {} if has_default_name else {"name": entry.name}
    if isinstance(entry, JointHint):
        fields["center"] = entry.center.tolist()
        if entry.radius:
            fields["radius"] = entry.radius
        if entry.bend_direction is not None:
            fields["bend"] = entry.bend_direction.tolist()
    else:
        fields["select"] = _serialize_selection(entry.selection, serialize_points)
        fields["times"] = entry.factor if entry.factor < np.inf else "rigid"
    return fields


def _group_entries_by_section(items: Sequence[CommentedEntry]) -> dict[str, list[CommentedEntry]]:
    return {
        section: [item for item in items if isinstance(item.entry, entry_type)]
        for section, entry_type in SECTION_ENTRY_TYPES.items()
    }


def _format_flow_value(value: Any) -> str:
    """Return `value` as one line of YAML in flow style."""
    name = value.get("name") if isinstance(value, dict) else value
    needs_escapes = isinstance(name, str) and not name.isprintable()
    # Inside a list, a scalar gets the quotes that flow style needs, and no end-of-document marker.
    text = yaml.safe_dump(
        [value],
        default_flow_style=True,
        default_style='"' if needs_escapes else None,
        allow_unicode=True,
        width=UNLIMITED_LINE_WIDTH,
        sort_keys=False,
    )
    return text.strip()[1:-1]


def _format_yaml_entry(item: CommentedEntry, serialize_points: PointSerializer) -> list[str]:
    """Return the comment lines of `item`, then one line for a hint, or one line per key for a handle."""
    lines = [f"  {comment}" for comment in item.comments]
    fields = _serialize_entry(item.entry, serialize_points)
    if not isinstance(item.entry, Handle):
        return [*lines, f"  - {_format_flow_value(fields)}"]
    for index, (key, value) in enumerate(fields.items()):
        prefix = "    " if index else "  - "
        lines.append(f"{prefix}{key}: {_format_flow_value(value)}")
    return lines


def format_handles_yaml(
    items: Sequence[CommentedEntry],
    model: str | None,
    serialize_points: PointSerializer,
    comments: Mapping[CommentAnchor, list[str]],
) -> str:
    """Return the text of a YAML handle file.

    Args:
        items: The handles and hints, each with its comments.
        model: The value of the `model` key, or None to omit it.
        serialize_points: Converts the points and the targets of a handle.
        comments: The result of `group_comments_by_anchor`. Only those that belong to no entry are used.
    """
    lines = [*comments.get(DOCUMENT_START, ()), *comments.get("model", ())]
    if model:
        lines.append(f"model: {model}")
    for section, section_items in _group_entries_by_section(items).items():
        lines += comments.get(section, ())
        if section_items:
            lines.append(f"{section}:")
        elif section == "handles":
            lines.append("handles: []")
        for item in section_items:
            lines += _format_yaml_entry(item, serialize_points)
    lines += comments.get(DOCUMENT_END, ())
    return "\n".join(lines) + "\n"


def format_handles_json(
    items: Sequence[CommentedEntry], model: str | None, serialize_points: PointSerializer
) -> str:
    """Return the text of a JSON handle file, with one line for each of `items`.

    `items`, `model` and `serialize_points` are as for `format_handles_yaml`.
    """
    members = [f'"model": "{model}"'] if model else []
    for section, section_items in _group_entries_by_section(items).items():
        if section_items or section == "handles":
            entries = [json.dumps(_serialize_entry(item.entry, serialize_points)) for item in section_items]
            body = ",".join(f"\n  {entry}" for entry in entries)
            members.append(f'"{section}": [{body}\n]')
    return "{" + ", ".join(members) + "}\n"

"""Loading and saving a handle file through `HandleDocument`."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from support.shapes import make_bar

from iarap.editor.document import HandleDocument
from iarap.errors import InputError
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import read_handles
from iarap.shapes.types import MeshShape

ALL_ENTRY_TYPES_YAML = """\
# About the file, é.
handles:
  # About the box.
  - name: "box # no comment"
    select: {box: [[-2, -1, -1], [-0.9, 1, 1]], minus: [{sphere: {center: [-1, 0, 0], radius: 0.1}}]} # inline
  - select: {sphere: {centre: [1, 0, 0], radius: 2.5e-1}}
    rotate: {axis: [1, 2, 3], degrees: 200, about: [0.5, 0, 0]}
    translate: [1e-7, 0.1234567890123, 3e5]

  # About the points.
  - name: no
    select: {points: my points/a.xyz}
    targets: my points/b.xyz
  - {name: '010', select: {points: [[0.1, 0.2, 0.30000000000000004]]}, about: [1, 1, 1]}
  - {name: "two\\nlines, <b>", select: {group: "1e3"}, rotate: {axis: [0, 1, 0], degrees: 180}}
  - {select: {around: {point: [0.4, 0, 0.15], distance: 0.1}}}
  - {select: {vertices: [INDEX]}, targets: [[4, 5, 6]]}
joints:
  - {center: [0.2, 0, 0]}  # a joint
stiffness:
  - {name: all, select: {piece: [0, 0, 0.15]}, times: rigid}
# The end.
"""
# The format of the paper's authors.
AUTHORS_YAML = "handles:\n  static: {positions: [a]}  # fixed\n  moving: {positions: [b], transform: [c]}\n"
POINT_FILES = {
    "my points/a.xyz": "0 0 1\n",
    "my points/b.xyz": "0 0 1\n",
    "parts/a.txt": "0 0 0\n",
    "parts/b.txt": "1 0 0\n",
    "transforms/c.txt": "1 1 0\n",
}
MESH = make_bar()
FACE_CENTERS = MESH.vertices[MESH.faces].mean(1)
GROUP_FACE_INDICES = np.flatnonzero(abs(FACE_CENTERS[:, 0] + 0.5) < 0.1)
SHAPE = MeshShape("", MESH, SimpleNamespace(groups={"1e3": GROUP_FACE_INDICES}))


def write_handle_file(directory, name):
    """Write `POINT_FILES` and the handle file `name` to `directory`, and return the handle file's path.

    `name` selects the format: JSON for the suffix .json, `AUTHORS_YAML` for "authors.yaml", otherwise YAML.
    """
    for relative_path, content in POINT_FILES.items():
        (directory / relative_path).parent.mkdir(exist_ok=True)
        (directory / relative_path).write_text(content)
    center_vertex = np.abs(MESH.vertices[:, 0]).argmin()
    text = ALL_ENTRY_TYPES_YAML.replace("INDEX", str(center_vertex))
    if name == "authors.yaml":
        text = AUTHORS_YAML
    elif name.endswith(".json"):
        text = json.dumps(yaml.load(text, yaml.BaseLoader))
    path = directory / name
    path.write_text(text, encoding="utf-8")
    return path


def open_document(path):
    return HandleDocument(path, SHAPE, "graph")


def assert_file_matches(path, handle_set):
    loaded_constraints = bind_handles(read_handles(path).handles, SHAPE)
    for expected, loaded in zip(handle_set.constraints, loaded_constraints, strict=True):
        assert loaded.handle.name == expected.handle.name
        assert type(loaded.handle.selection) is type(expected.handle.selection)
        assert (loaded.sources == expected.sources).all()
        np.testing.assert_allclose(loaded.targets, expected.targets, rtol=1e-11, atol=1e-11)
    loaded_hints = open_document(path).saved_handle_set.hints
    assert np.array_equal(loaded_hints.joint_centers, handle_set.hints.joint_centers)
    assert np.array_equal(loaded_hints.joint_radii, handle_set.hints.joint_radii)
    expected_factors = [factor for _, factor in handle_set.hints.stiffness]
    assert [factor for _, factor in loaded_hints.stiffness] == expected_factors


@pytest.mark.parametrize("name", ["native.yaml", "native.json", "authors.yaml"])
def test_round_trip_preserves_entries_and_point_file_references(tmp_path, name):
    path = write_handle_file(tmp_path, name)
    original_content = path.read_bytes()
    input_paths = read_handles(path).paths
    document = open_document(path)
    document.save_handle_set(document.saved_handle_set)
    assert path.read_bytes() == original_content

    handle_set = replace(document.saved_handle_set)  # a copy counts as an edit
    document.save_handle_set(handle_set)
    assert path.read_bytes() != original_content
    assert read_handles(path).paths == input_paths
    assert_file_matches(path, handle_set)

    standalone_path = tmp_path / "parts" / name
    standalone_text = document.serialize_handle_set(handle_set, standalone=True)[0]
    standalone_path.write_text(standalone_text, encoding="utf-8")
    assert_file_matches(standalone_path, handle_set)


def test_modified_point_file_is_written_inline(tmp_path):
    document = open_document(write_handle_file(tmp_path, "native.yaml"))
    (tmp_path / "my points/b.xyz").write_text("5 5 5\n")
    assert document.save_handle_set(document.saved_handle_set) == ["my points/b.xyz"]
    assert_file_matches(document.path, document.saved_handle_set)


@pytest.mark.parametrize(
    "encoding, newline, space",
    [("utf-8", "\r", " "), ("utf-8", "\n", "\xa0"), ("utf-8-sig", "\r\n", " "), ("utf-16", "\r\n", " ")],
)
def test_reordering_entries_preserves_entry_comments_and_trailing_comment(tmp_path, encoding, newline, space):
    path = write_handle_file(tmp_path, "native.yaml")
    path.write_text(path.read_text("utf-8").replace(" ", space), encoding, newline=newline)
    document = open_document(path)
    handle_set = document.saved_handle_set
    assert_file_matches(path, handle_set)
    items = tuple(handle_set.items[index].replace_entry_fields(name=f"h{index}") for index in (2, 0, 7))
    document.save_handle_set(replace(handle_set, items=items))
    lines = [line.strip() for line in path.read_text("utf-8").splitlines()]
    assert [line for line in lines if line.startswith(("#", "- name"))] == [
        "# About the file, é.",
        "# About the points.",
        "- name: h2",
        "# About the box.",
        "# inline",
        "- name: h0",
        "# a joint",
        "# The end.",
    ]


@pytest.mark.parametrize(
    "name, text", [("a.yaml", ""), ("a.json", " \n"), ("a.yaml", "# Comment.\n"), ("a.yaml", "handles:\n")]
)
def test_empty_file_round_trips_without_handles(tmp_path, name, text):
    path = tmp_path / name
    path.write_text(text)
    document = open_document(path)
    document.save_handle_set(replace(document.saved_handle_set))
    assert open_document(path).saved_handle_set.items == ()
    assert ("Comment" in path.read_text()) == ("Comment" in text)


def test_new_file_is_created_only_on_save(tmp_path):
    handle_set = open_document(write_handle_file(tmp_path, "native.yaml")).saved_handle_set
    document = open_document(tmp_path / "new" / "handles.yml")
    assert not (tmp_path / "new").exists()
    document.save_handle_set(handle_set)
    assert_file_matches(document.path, handle_set)


def test_missing_file_with_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"posed\.ply: no such file"):
        open_document(tmp_path / "posed.ply")

"""Parsing of handle files, and the error messages for invalid ones."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shapes import make_plane

from iarap import InputError
from iarap.handles.constraints import bind_handles
from iarap.handles.parsing import load_handles, read_handles
from iarap.shapes.types import MeshShape

VALID_YAML = """\
handles:
  - name: left
    select: {box: [[-1, -1, -1], [-0.5, 1, 1]]}
  - name: right
    select: {sphere: {center: [0.5, 0, 0], radius: 0.25}}
    rotate: {axis: [0, 0, 1], degrees: 90}
    translate: [0, 0, 0.001]
"""
EXPONENTIAL_ALIASES_YAML = "a0: &a0 [1, 1, 1]\n" + "".join(
    f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]\n" for k in range(12)
)


def load_constraints(directory, content, file_name="handles.yaml"):
    """Write `content` (str or bytes) to `directory / file_name`, and return its handles bound to a plane."""
    path = directory / file_name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    file = read_handles(path)
    shape = MeshShape("plane", make_plane(), SimpleNamespace(groups={"first": [0]}))
    return bind_handles(file.handles, shape, file.source_name)


def test_region_rotates_about_its_centroid_then_translates(tmp_path):
    left, right = load_constraints(tmp_path, VALID_YAML)
    assert np.array_equal(left.sources, left.targets)
    assert left.sources[:, 0].max() == pytest.approx(-0.5, abs=0.01)
    x, y, _ = right.sources.T
    assert np.allclose(right.targets, np.c_[0.5 - y, x - 0.5, np.full_like(x, 0.001)], atol=5e-3)


@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.upper(),
        lambda text: text.replace(": ", ":\N{NO-BREAK SPACE}"),
        lambda text: text.replace("0.001", "1e-3").replace("90", "090").replace("center", "centre"),
        lambda text: text.replace("[[-1, -1, -1], [-0.5, 1, 1]]", "[[-0.5, -1, 1], [-1, 1, -1]]"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_equivalent_syntax_and_encodings_parse_to_the_same_targets(tmp_path, transform_text):
    expected_constraints = load_constraints(tmp_path, VALID_YAML)
    constraints = load_constraints(tmp_path, transform_text(VALID_YAML))
    for actual, expected in zip(constraints, expected_constraints, strict=True):
        assert np.array_equal(actual.targets, expected.targets)


def test_json_file_supports_target_files_and_vertex_and_group_selections(tmp_path):
    (tmp_path / "targets.csv").write_text("x,y,z\n9,8,7\n")
    handles = [
        {"select": {"points": [[0.123, 0.4, 0.5]]}, "targets": "targets.csv"},
        {"Select": {"vertices": [143]}, "rotate": {"axis": [0, 0, 1], "degrees": 180, "about": [0, 0, 0]}},
        {"select": {"group": "first"}},
    ]
    point, vertex, group = load_constraints(tmp_path, json.dumps({"handles": handles}, indent="\t"), "h.JSON")
    assert point.sources.tolist() == [[0.123, 0.4, 0.5]]
    assert point.targets.tolist() == [[9, 8, 7]]
    assert np.allclose(vertex.targets, [[-1, -1, 0]])
    assert group.sources[:, :2].max() < -0.8


def test_reference_format_reads_parts_and_transforms(tmp_path):
    point_files = {"parts/foot.txt": "0 0 0\n1 0 0", "parts/hand.txt": "0 1 0", "transforms/up.txt": "0 2 0"}
    for name, content in point_files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    text = "handles: {static: {positions: [foot]}, moving: {positions: [hand], transform: [up]}}"
    foot, hand = load_constraints(tmp_path, text)
    assert foot.targets.tolist() == [[0, 0, 0], [1, 0, 0]]
    assert hand.targets.tolist() == [[0, 2, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_YAML.replace("translate", "translte"), "'right'.*'translte'. Did you mean 'translate'"),
        (VALID_YAML.replace("[0.5, 0, 0]", "[5, 0, 0]"), "'right'.*selection is empty"),
        (VALID_YAML.replace("[0.5, 0, 0]", "[-0.5, 0, 0]"), "'left' and 'right' move the point"),
        (VALID_YAML.replace("0.001", ".nan"), "translate"),
        (VALID_YAML.replace("0.001", "0,001"), "translate must be 3 numbers"),
        (VALID_YAML.replace("[0, 0, 1]", "[0, 0, 0]"), "axis must be a nonzero direction"),
        (VALID_YAML.replace("  - name: right", "    name: right"), "duplicate key"),
        (VALID_YAML.replace("    rotate", "\trotate"), "line 6"),
        ("handles: [{select: {points: [[0, 0, 0]]}, targets: [[0, 0, 0], [1, 1, 1]]}]", "1 points but has 2"),
        ("handles: [{select: {vertices: [0, 0]}, targets: [[0, 0, 0], [1, 1, 1]]}]", "moves the point"),
        ("handles: [{select: {vertices: [144]}}]", r"within \[0, 143\], got 144"),
        ("handles: [{select: {vertices: [0, 1.5]}}]", "integer indices, got 1.5"),
        ("handles: [{select: {points: []}}]", "points must be a file name or a list of points"),
        ("handles: {select: {vertices: [0]}}", "Put '-' before each handle"),
        (VALID_YAML.replace("90", "40000"), "degrees must be within .*, got 40000"),
        (VALID_YAML + "model: arap", "model must be one of graph, mlp, invertible, got 'arap'"),
        ("handles: [{select: {group: frist}}]", "It has 'first'"),
        ("handles: [{select: {points: nowhere.txt}}]", "nowhere.txt: no such file"),
        ("handles: []", "no handles"),
        ("", "missing the required key 'handles'"),
        ("handles: !!python/object/apply:os.getcwd []", "no handles"),
        (EXPONENTIAL_ALIASES_YAML, "expands to more than"),
        ("handles: &a [*a]", "expands to more than"),
        ("[" * 100_000, "nest"),
    ],
    ids=range(24),
)
def test_invalid_file_raises_single_line_error_with_path_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as error:
        load_constraints(tmp_path, text)
    assert str(tmp_path) in str(error.value)
    assert "\n" not in str(error.value)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(VALID_YAML)), st.integers(0, 12), st.text("[]{}:,-&*?!#|'\" \n\t01ex", max_size=4))
def test_corrupted_file_is_parsed_or_raises_input_error(tmp_path_factory, start, length, replacement):
    path = tmp_path_factory.getbasetemp() / "corrupted.yaml"
    path.write_text(VALID_YAML[:start] + replacement + VALID_YAML[start + length :])
    try:
        handles = read_handles(path).handles
    except InputError as error:
        assert "corrupted.yaml" in str(error)
    else:
        assert all(np.isfinite(handle.translation).all() for handle in handles)


def test_array_in_place_of_handles_raises_input_error():
    with pytest.raises(InputError, match="The handles"):
        load_handles(np.zeros((2, 3)))

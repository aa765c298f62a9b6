"""Property-based tests of every format: round trips are lossless, and corrupt files raise `InputError`."""

import contextlib
import copy
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.gltf_builder import build_full_featured_model
from support.mesh_files import (
    ASCII_STL,
    MESH_SUFFIXES,
    OBJ_WITH_SEAM,
    SQUARE_VERTICES,
    build_binary_stl,
    build_irregular_ply,
)
from support.round_trips import apply_quadratic_bend, deform_file, make_affine_map, write_file

from iarap.errors import InputError
from iarap.formats.shape_io import SHAPE_SUFFIXES, read_shape, write_mesh

pytestmark = pytest.mark.filterwarnings("error")
DETERMINISTIC = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
SAMPLE_FILES = {
    "a.obj": ("mtllib a.mtl\ng part # note\n" + OBJ_WITH_SEAM + "f -1 -2 -3\n").encode(),
    "text.ply": build_irregular_ply("ascii", SQUARE_VERTICES, SQUARE_VERTICES),
    "binary.ply": build_irregular_ply("binary_big_endian", SQUARE_VERTICES, SQUARE_VERTICES),
    "text.stl": ASCII_STL.encode(),
    "binary.stl": build_binary_stl([0, -1, 0], [1, 0, 0]),
    "a.off": b"CNOFF\n3 1 0\n0 0 0 0 0 1 9 9 9 9\n1 0 0 0 0 1 9 9 9 9\n0 1 0 0 0 1 9 9 9 9\n3 0 1 2\n",
    "a.xyz": b"x,y,z,nx,ny,nz\n0.5,1,2,0,0,1\n3,4e-2,5,0,1,0\n",
    "a.gltf": build_full_featured_model().to_gltf().encode(),
    "a.glb": build_full_featured_model().to_glb(),
}
CORRUPTING_BYTES = [
    b"", b"-", b"0", b"9" * 12, b"\n", b" ", b"\xff", b"\0", b"/", b",", b"#", b"nan", b"inf", b"e99", b"\\"
]  # fmt: skip
CORRUPTING_JSON_VALUES = [None, -1, 0, 1, 2.5, 10**12, "x", [], {}, [0], True]


@st.composite
def generate_mesh(draw):
    """Draw random vertices (V, 3), faces (V, 3), and the standard deviation of the vertices."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    vertex_count = draw(st.integers(3, 30))
    scale = 10.0 ** draw(st.integers(-6, 6))
    offset = draw(st.sampled_from([0, 5, 1e6]))
    vertices = scale * (rng.normal(size=(vertex_count, 3)) + offset)
    permutations = rng.permuted(np.tile(np.arange(vertex_count), (vertex_count, 1)), axis=1)
    return vertices, permutations[:, :3], scale


@pytest.mark.parametrize("suffix", SHAPE_SUFFIXES)
@settings(DETERMINISTIC, max_examples=10)
@given(mesh=generate_mesh())
def test_identity_map_preserves_the_bytes_of_generated_files(tmp_path, suffix, mesh):
    vertices, faces, _ = mesh
    source = write_mesh(vertices, faces, tmp_path / f"a{suffix}").paths[0]
    output = deform_file(source, make_affine_map(), tmp_path / f"b{suffix}").paths[0]
    assert output.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("name", [name for name in SAMPLE_FILES if ".gl" not in name])
def test_identity_map_preserves_the_bytes_of_sample_files(tmp_path, name):
    source = write_file(tmp_path / name, SAMPLE_FILES[name])
    output = deform_file(source, make_affine_map(), tmp_path / "out" / name).paths[0]
    assert output.read_bytes() == SAMPLE_FILES[name]


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
@settings(DETERMINISTIC, max_examples=12)
@given(mesh=generate_mesh(), output_suffix=st.sampled_from(MESH_SUFFIXES))
def test_every_conversion_preserves_the_posed_triangles(tmp_path, suffix, output_suffix, mesh):
    vertices, faces, scale = mesh
    translation = scale / 3
    source = write_mesh(vertices, faces, tmp_path / f"a{suffix}").paths[0]
    result = deform_file(source, make_affine_map(translation=translation), tmp_path / f"b{output_suffix}")
    shape = read_shape(result.paths[0])
    assert np.abs(shape.vertices[shape.faces] - vertices[faces] - translation).max() < 1e-5 * scale


def assert_valid_or_rejected(source):
    """Assert that reading `source` returns a valid shape or raises an `InputError` that names the path.

    Writing the deformed shape must succeed or raise `InputError`.
    """
    try:
        shape = read_shape(source)
    except InputError as error:
        assert str(error).startswith(str(source))
        return
    assert np.isfinite(shape.vertices).all()
    assert np.isin(shape.faces, range(len(shape.vertices))).all()
    assert all(face_indices.max() < len(shape.faces) for face_indices in shape.groups.values())
    for suffix in {source.suffix, ".obj", ".ply", ".glb"}:
        with contextlib.suppress(InputError):
            deform_file(source, apply_quadratic_bend, source.parent / "out" / f"posed{suffix}")


@pytest.mark.parametrize("name", SAMPLE_FILES)
@settings(DETERMINISTIC, max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_file_with_corrupt_bytes_is_valid_or_rejected(tmp_path, name, seed):
    rng = np.random.default_rng(seed)
    data = bytearray(SAMPLE_FILES[name])
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(data))
        replacement = CORRUPTING_BYTES[rng.integers(len(CORRUPTING_BYTES))]
        replaced_length = rng.choice([0, len(replacement), len(replacement), 5])
        data[start : start + replaced_length] = replacement
    assert_valid_or_rejected(write_file(tmp_path / name, data))


def iterate_json_members(node):
    """Yield every (container, key) of the JSON value `node`, recursively."""
    if isinstance(node, dict | list):
        keys = node.keys() if isinstance(node, dict) else range(len(node))
        for key in keys:
            yield node, key
            yield from iterate_json_members(node[key])


@settings(DETERMINISTIC, max_examples=100)
@given(member_index=st.integers(0, 10**6), value=st.sampled_from(CORRUPTING_JSON_VALUES))
def test_gltf_with_corrupt_member_is_valid_or_rejected(tmp_path, member_index, value):
    document = json.loads(SAMPLE_FILES["a.gltf"])
    members = list(iterate_json_members(document))
    container, key = members[member_index % len(members)]
    container[key] = copy.copy(value)
    assert_valid_or_rejected(write_file(tmp_path / "a.gltf", json.dumps(document)))


@pytest.mark.parametrize("name", [name for name in SAMPLE_FILES if name not in ("a.obj", "a.xyz")])
def test_truncated_file_is_rejected(tmp_path, name):
    """Removing more than `undetectable_byte_count` trailing bytes of the file `name` raises `InputError`.

    Truncation within the last tokens of a text file is undetectable. OBJ and XYZ files are excluded
    because they declare no element count.
    """
    data = SAMPLE_FILES[name]
    undetectable_byte_count = {"text.ply": 5, "text.stl": 16, "a.off": 2}.get(name, 0)
    step = len(data) // 100 + 1
    for length in range(len(data) - undetectable_byte_count - 1, -1, -step):
        with pytest.raises(InputError, match=name):
            read_shape(write_file(tmp_path / name, data[:length]))

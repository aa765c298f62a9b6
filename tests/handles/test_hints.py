"""Joints and stiffness hints: their validation, and their effect on trained maps."""

import json

import numpy as np
import pytest
import trimesh
from support.shapes import FAST_OVERRIDES, make_icosphere, make_slab_handle, make_tube

import iarap
from iarap.editor.session import EditorSession
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.geometry.arrays import compute_norms
from iarap.handles.hints import bind_hints
from iarap.handles.parsing import load_handles
from iarap.shapes.loading import load_shape

SHORT_TRAINING_OVERRIDES = ("steps=250", "data.pool=3000")
REST_VERTICES = make_tube().vertices
ELBOW_HANDLES = [
    make_slab_handle(-1, 0.4),
    make_slab_handle(3.6, 5, rotate={"axis": [0, 0, 1], "degrees": 45, "about": [1.5, 0, 0]}),
]
HINTED_DOCUMENT = {
    "handles": ELBOW_HANDLES,
    "joints": [{"center": [1, 0, 0], "radius": 0.4}],
    "stiffness": [make_slab_handle(2, 5, times=5), make_slab_handle(3, 5, times="rigid", name="hand")],
}


def compute_rigidity_error(posed, min_x, max_x):
    """Return the maximum rigid-fit residual of the `posed` vertices with rest x in (`min_x`, `max_x`)."""
    mask = (REST_VERTICES[:, 0] > min_x) & (REST_VERTICES[:, 0] < max_x)
    fitted = trimesh.registration.procrustes(REST_VERTICES[mask], posed[mask], scale=False)[1]
    return compute_norms(fitted - posed[mask]).max()


def test_missing_joint_radius_is_estimated_from_the_shape():
    joints = [{"centre": [0, 0, 0]}, {"center": [1, 0, 0], "radius": 2}]
    file = load_handles({"handles": ELBOW_HANDLES, "joints": joints})
    hints = bind_hints(file.joints, file.stiffness, load_shape(make_icosphere(3, 7)), file.source_name)
    assert hints.joint_radii == pytest.approx([1.2 * 7, 2], rel=0.01)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"joints": {"center": [0, 0, 0]}}, "Put '-' before each joint"),
        ({"joints": [{"center": [0, 0, 0], "bend": [0, 0, 0]}]}, "bend must be a nonzero direction"),
        ({"joints": [{"radius": 1}]}, "joint '#1'.*missing the required key 'center'"),
        ({"joints": [{"center": [0, 0, 0], "radius": -1}]}, "radius must be positive, got -1"),
        ({"joints": [{"center": [0, 9, 0], "name": "knee"}]}, "'knee' lies outside"),
        ({"stiffness": [make_slab_handle(0, 1)]}, "missing the required key 'times'"),
        ({"stiffness": [make_slab_handle(0, 1, times=0)]}, "times must be positive, got 0"),
        ({"stiffness": [make_slab_handle(0, 1, times="hard")]}, "0.2, 5 or rigid, got 'hard'"),
        ({"stiffness": [make_slab_handle(7, 8, times=2)]}, "stiffness '#1'.*selection is empty"),
        ({"stiffness": [{"select": {"points": [[0, 0, 0]]}, "times": 2}]}, "no extent"),
    ],
)
def test_invalid_hints_are_rejected_before_any_output(hints, message, tmp_path):
    with pytest.raises(iarap.InputError, match=message):
        iarap.deform(make_tube(), {"handles": ELBOW_HANDLES, **hints}, run=tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("pool", [0, 600])
def test_data_module_weights_patches_and_later_stiffness_takes_precedence(pool):
    data_module = iarap.PatchDataModule(make_tube(), HINTED_DOCUMENT, pool=pool, near=0, far=0)
    patches = next(iter(data_module.train_dataloader())).patches
    x = data_module.sampler.handles.normalization.denormalize_points(patches.centres.numpy())[:, 0]
    for min_x, max_x, expected in [(0, 0.5, 1), (0.8, 1.2, 0.1), (2.1, 2.9, 5), (3.1, 4, 100)]:
        assert np.unique(patches.stiffness[(x > min_x) & (x < max_x)]) == pytest.approx([expected])


def test_unit_stiffness_has_no_effect():
    document = {"handles": ELBOW_HANDLES, "stiffness": [make_slab_handle(1, 2, times=1)]}
    expected = iarap.deform(make_tube(), ELBOW_HANDLES, *FAST_OVERRIDES, model="mlp")
    actual = iarap.deform(make_tube(), document, *FAST_OVERRIDES, model="mlp")
    assert np.array_equal(actual.vertices, expected.vertices)


@pytest.mark.slow
def test_joint_concentrates_the_bending():
    document = {"handles": ELBOW_HANDLES, "joints": [{"center": [1.5, 0, 0], "radius": 0.3}]}
    without_joint = iarap.deform(make_tube(), ELBOW_HANDLES, *SHORT_TRAINING_OVERRIDES, model="mlp").vertices
    with_joint = iarap.deform(make_tube(), document, *SHORT_TRAINING_OVERRIDES, model="mlp").vertices
    assert compute_rigidity_error(with_joint, 1.9, 5) < compute_rigidity_error(without_joint, 1.9, 5) / 3


@pytest.mark.parametrize("model", ["mlp", "invertible"])
@pytest.mark.slow
def test_rigid_region_moves_without_deforming(model):
    document = {"handles": ELBOW_HANDLES, "stiffness": [make_slab_handle(1.2, 2.8, times="rigid")]}
    posed = iarap.deform(make_tube(), document, *SHORT_TRAINING_OVERRIDES, model=model).vertices
    assert compute_rigidity_error(posed, 1.25, 2.75) < 0.01
    assert compute_norms(posed - REST_VERTICES)[REST_VERTICES[:, 0] == 2].min() > 0.2


def test_classical_solver_reports_ignored_hints():
    result = iarap.deform(make_tube(), HINTED_DOCUMENT, model="arap", steps=10)
    assert "ignores joints and stiffness" in result.notes[0]


@pytest.mark.parametrize("file_name", ["handles.yaml", "handles.json"])
def test_editor_solves_with_hints_and_saves_them(tmp_path, file_name):
    shape_path = tmp_path / "tube.ply"
    handles_path = tmp_path / file_name
    output_path = tmp_path / "posed.ply"
    write_mesh(*make_tube(), shape_path)
    handles_path.write_text(json.dumps(HINTED_DOCUMENT))
    session = EditorSession(shape_path, handles_path, output_path, [*FAST_OVERRIDES, "model=mlp"])
    session.undo_stack.select_item(session.undo_stack.handle_set.items[0].key)
    session.undo_stack.rename_item("shoulder")
    session.save_handles()
    session.export_shape()
    session.close()

    saved = load_handles(handles_path)
    assert saved.handles[0].name == "shoulder"
    assert saved.joints[0].radius == 0.4
    assert [(hint.name, hint.factor) for hint in saved.stiffness] == [("#1", 5), ("hand", np.inf)]
    expected = iarap.deform(shape_path, handles_path, *FAST_OVERRIDES, model="mlp").vertices
    assert np.allclose(read_shape(output_path).vertices, expected, atol=1e-4)

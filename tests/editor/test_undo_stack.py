"""Edits of a handle set, their validation, and undo and redo."""

import numpy as np
import pytest
from support.shapes import make_bar

from iarap.editor.edits import is_pinned
from iarap.editor.handle_set import HandleSet, HandleSetItem, bind_entry
from iarap.editor.undo_stack import UndoStack
from iarap.errors import InputError
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.geometry.transforms.rigid import build_axis_rotation
from iarap.handles.constraints import Handle
from iarap.handles.hints import JointHint
from iarap.handles.selections import PointSelection
from iarap.shapes.loading import load_shape

ZERO_VECTOR = np.zeros(3)
Y_AXIS = np.array([0.0, 1, 0])
# A rotation by 90 degrees about the z axis.
ROTATION_VECTOR = np.array([0, 0, np.pi / 2])
ROTATION_MATRIX = build_axis_rotation(np.array([0.0, 0, 1]), np.pi / 2)
TIP_REGION = Sphere(np.array([1.0, 0, 0]), 0.3)
ROOT_REGION = Box(np.array([[-2.0, -1, -1], [-0.8, 1, 1]]))


def create_undo_stack(*entries):
    """Return an `UndoStack` of `entries` bound to `make_bar()`, with the first entry selected."""
    shape = load_shape(make_bar())
    items = tuple(HandleSetItem(entry, bind_entry(entry, shape)) for entry in entries)
    undo_stack = UndoStack(shape, HandleSet(items, "graph"))
    if items:
        undo_stack.select_item(items[0].key)
    return undo_stack


def test_new_handle_is_pinned_at_rest_and_otherwise_matches_pose():
    undo_stack = create_undo_stack()
    undo_stack.add_entry(Handle("handle", ROOT_REGION), lambda points: points + 1e-5)
    undo_stack.add_entry(Handle("handle", TIP_REGION), lambda points: points @ ROTATION_MATRIX.T + 1)
    handles = [item.entry for item in undo_stack.handle_set.items]
    assert [handle.name for handle in handles] == ["handle 1", "handle 2"]
    assert [is_pinned(handle) for handle in handles] == [True, False]
    constraint = undo_stack.selected_item.constraint
    np.testing.assert_allclose(constraint.targets, constraint.sources @ ROTATION_MATRIX.T + 1, atol=1e-6)


@pytest.mark.parametrize("explicit_pivot", [None, np.array([0.5, 0, 0])])
def test_drag_rotates_about_pivot_and_pin_resets_motion(explicit_pivot):
    undo_stack = create_undo_stack(Handle("tip", TIP_REGION, pivot=explicit_pivot))
    pivot = undo_stack.selected_item.constraint.pivot
    sources = undo_stack.selected_item.constraint.sources
    undo_stack.drag_handle(Y_AXIS, ROTATION_VECTOR)
    expected = (sources - pivot) @ ROTATION_MATRIX.T + pivot + Y_AXIS
    np.testing.assert_allclose(undo_stack.selected_item.constraint.targets, expected, atol=1e-12)
    undo_stack.pin_handle()
    assert (undo_stack.selected_item.constraint.targets == sources).all()


def test_drag_accumulates_rotation_beyond_180_degrees():
    undo_stack = create_undo_stack(Handle("tip", TIP_REGION))
    for multiple in (1, 2, 3):
        undo_stack.drag_handle(ZERO_VECTOR, multiple * ROTATION_VECTOR, gesture=1)
    np.testing.assert_allclose(undo_stack.selected_item.entry.rotation_vector, 3 * ROTATION_VECTOR)


def test_drag_transforms_explicit_targets_relative_to_gesture_start():
    points = np.array([[0.0, 0, 0], [1, 0, 0]])
    undo_stack = create_undo_stack(Handle("pair", PointSelection(points), targets=points * 2))
    for _ in range(3):
        undo_stack.drag_handle(np.array([4.0, 0, 0]), ROTATION_VECTOR, gesture=1)
    targets = undo_stack.selected_item.constraint.targets
    np.testing.assert_allclose(targets, [[5, -1, 0], [5, 1, 0]], atol=1e-12)


def test_gesture_is_one_undo_step_and_new_edit_clears_redo():
    undo_stack = create_undo_stack(Handle("tip", TIP_REGION))
    for gesture, height in ((1, 0.1), (1, 0.2), (2, 0.1), (2, 0.2)):
        undo_stack.drag_handle(height * Y_AXIS, ZERO_VECTOR, gesture)
    undo_stack.delete_item()
    heights = []
    for operation in (
        undo_stack.undo_edit,
        undo_stack.undo_edit,
        undo_stack.undo_edit,
        undo_stack.undo_edit,
        undo_stack.redo_edit,
    ):
        operation()
        heights.append(undo_stack.selected_item.entry.translation[1])
    assert heights == pytest.approx([0.4, 0.2, 0, 0, 0.2])

    undo_stack.rename_item("end")
    undo_stack.redo_edit()
    assert undo_stack.selected_item.entry.name == "end"
    assert undo_stack.selected_item.entry.translation[1] == pytest.approx(0.2)


def test_resizing_rotated_region_preserves_targets():
    undo_stack = create_undo_stack(Handle("tip", TIP_REGION, ROTATION_VECTOR))
    original = undo_stack.selected_item.constraint
    undo_stack.resize_item(0, 0.8)
    resized = undo_stack.selected_item.constraint
    assert resized.sources[:, 0].min() < 0.3
    np.testing.assert_allclose(resized.transform_points(original.sources), original.targets, atol=1e-6)


def test_add_point_keeps_its_target_and_requires_point_handle():
    point_handle = Handle("point", PointSelection(np.zeros((1, 3))), translation=np.ones(3))
    undo_stack = create_undo_stack(point_handle, Handle("tip", TIP_REGION))
    undo_stack.add_point(np.full(3, 0.1), np.full(3, 2.0))
    assert undo_stack.selected_item.constraint.targets.tolist() == [[1, 1, 1], [2, 2, 2]]
    undo_stack.select_item(undo_stack.handle_set.items[1].key)
    with pytest.raises(InputError, match="handle of points"):
        undo_stack.add_point(ZERO_VECTOR, ZERO_VECTOR)


def test_overlap_error_names_larger_handle_and_leaves_state_unchanged():
    undo_stack = create_undo_stack(Handle("tip", TIP_REGION), Handle("half", Sphere(TIP_REGION.center, 1.0)))
    original = undo_stack.handle_set
    with pytest.raises(InputError, match=r"^“half” and “tip” overlap.* Select “half” and lower its Size"):
        undo_stack.drag_handle(Y_AXIS, ZERO_VECTOR)
    assert undo_stack.handle_set is original
    assert not undo_stack.undo_states


@pytest.mark.parametrize(
    "entry, expected_message",
    [
        (Handle("a", TIP_REGION), "would select nothing"),
        (JointHint(ZERO_VECTOR, 0.1, "a"), "would lie outside"),
    ],
)
def test_translating_item_outside_shape_is_rejected(entry, expected_message):
    undo_stack = create_undo_stack(entry)
    with pytest.raises(InputError, match=expected_message):
        undo_stack.translate_item(9 * Y_AXIS)
    assert not undo_stack.undo_states

"""Validated edits of a handle set, with undo and redo. Points and lengths are in input coordinates."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from iarap.editor.edits import (
    get_entry_center,
    is_pinned,
    resize_entry,
    round_coordinates,
    round_rotation_vector,
    transform_handle,
    translate_entry,
)
from iarap.editor.handle_set import HandleSet, HandleSetItem, bind_entry
from iarap.editor.messages import format_binding_error, format_overlap_error
from iarap.errors import InputError
from iarap.geometry.arrays import Array, compute_norms, subsample_rows
from iarap.geometry.bounds import compute_bounds, has_overlap, pad_bounds
from iarap.geometry.transforms.rigid import fit_rigid_motion
from iarap.handles.constraints import (
    COINCIDENCE_TOLERANCE,
    Constraint,
    Handle,
    HandleConflictError,
    check_handle_conflicts,
)
from iarap.handles.hints import Hints, StiffnessHint
from iarap.handles.parsing import MAX_HANDLES
from iarap.handles.selections import PointSelection
from iarap.handles.writing import HandleFileEntry
from iarap.shapes.base import Shape

PINNED_TOLERANCE = 0.002  # of the diagonal: a new handle is pinned if the current pose moves it less
MAX_MOTION_FIT_POINTS = 500  # of a new handle, to which its rigid motion is fitted


class _EditState(NamedTuple):
    handle_set: HandleSet
    selected_key: int | None


class UndoStack:
    """The current handle set and its history.

    An edit that `iarap deform` would reject raises InputError and changes nothing. Consecutive edits with the
    same `gesture` other than None, such as the updates of one drag, form one undo step. Each of them is
    relative to the state at the start of the gesture.

    Attributes:
        handle_set: The current handles.
        selected_key: The key of the item that edits apply to, if any.
    """

    def __init__(self, shape: Shape, handle_set: HandleSet) -> None:
        self.shape = shape
        self.diagonal = shape.diagonal
        self.handle_set = handle_set
        self.selected_key: int | None = None
        self.undo_states: list[_EditState] = []
        self.redo_states: list[_EditState] = []
        self._gesture: Hashable = None

    @property
    def selected_item(self) -> HandleSetItem:
        """The item with `selected_key`. Access raises InputError if no item is selected."""
        item = self.handle_set.find_item(self.selected_key)
        if item is None:
            raise InputError("Nothing is selected. Click a colored region, or a name in the list.")
        return item

    def get_gesture_start(self, gesture: Hashable) -> HandleSet:
        """Return the handle set at the start of `gesture`, which is the current one for a new gesture."""
        return self.undo_states[-1].handle_set if self._is_current_gesture(gesture) else self.handle_set

    def select_item(self, key: int | None) -> None:
        """Select the item with this `key`, or clear the selection if no item has it."""
        if key != self.selected_key:
            self.selected_key = key if self.handle_set.find_item(key) else None
            self._gesture = None

    def add_entry(self, entry: HandleFileEntry, apply_pose: Callable[[Array], Array]) -> None:
        """Add `entry` with a unique number appended to its name, and select it.

        `apply_pose` maps rest points (N, 3) to the current pose. A new handle gets the rigid motion that
        keeps its region in that pose.
        """
        if len(self.handle_set.items) >= MAX_HANDLES:
            raise InputError(f"The list already has the maximum of {MAX_HANDLES} entries. Delete one.")
        entry = replace(entry, name=self._generate_unique_name(entry.name))
        item = HandleSetItem(entry, self._bind_entry(entry))
        if isinstance(item.binding, Constraint):
            item = self._fit_handle_to_pose(item, apply_pose)
        self._check_conflicts(item)
        self._commit_state(replace(self.handle_set, items=(*self.handle_set.items, item)), item.key)

    def add_point(self, source: Array, target: Array) -> None:
        """Add the rest point `source` (3,), posed at `target` (3,), to the selected handle of points.

        If the handle's rigid motion does not map `source` to `target`, all its points get explicit targets.
        """
        item = self.handle_set.find_item(self.selected_key)
        handle = item.entry if item else None
        if not (isinstance(handle, Handle) and isinstance(handle.selection, PointSelection)):
            raise InputError("Shift-click adds to a handle of points. Select one, or add one with Point.")
        constraint = self.selected_item.constraint
        selection = PointSelection(np.vstack([handle.selection.points, source]))
        if handle.targets is None:
            distance = compute_norms(constraint.transform_points(source[None]) - target)[0]
            if distance < PINNED_TOLERANCE * self.diagonal:
                self._rebind_selected_item(replace(handle, selection=selection))
                return
        targets = np.vstack([constraint.targets, target])
        self._rebind_selected_item(Handle(handle.name, selection, targets=targets))

    def drag_handle(self, translation: Array, rotation_vector: Array, gesture: Hashable = None) -> None:
        """Rotate the selected handle by `rotation_vector` (3,), then translate it by `translation` (3,)."""
        previous_rotation_vector = self.selected_item.constraint.handle.rotation_vector
        start = self._get_start_item(gesture)
        item = transform_handle(start, translation, rotation_vector, previous_rotation_vector, self.diagonal)
        self._replace_item(item, gesture)

    def translate_item(self, translation: Array, gesture: Hashable = None) -> None:
        """Move the selected joint, or the selected item's region, by `translation` (3,) on the rest shape."""
        entry = self._get_start_item(gesture).entry
        if get_entry_center(entry) is None:
            raise InputError(
                f"The selection of “{entry.name}” cannot be translated. Disable Rest pose to pose the handle."
            )
        self._rebind_selected_item(translate_entry(entry, translation, self.diagonal), gesture)

    def resize_item(self, index: int, length: float, gesture: Hashable = None) -> None:
        """Set the size parameter at `index` of the selected item to `length`."""
        entry = self._get_start_item(gesture).entry
        self._rebind_selected_item(resize_entry(entry, index, length, self.diagonal), gesture)

    def set_stiffness(self, factor: float) -> None:
        """Set the `factor` of the selected item, if that is a stiffness entry."""
        entry = self.selected_item.entry
        if isinstance(entry, StiffnessHint) and factor != entry.factor:
            self._rebind_selected_item(replace(entry, factor=factor))

    def rename_item(self, name: str) -> None:
        """Rename the selected item, unless `name` is blank."""
        if name.strip() and name != self.selected_item.entry.name:
            self._replace_item(self.selected_item.replace_entry_fields(name=name))

    def pin_handle(self) -> None:
        """Reset the motion of the selected handle, so that it constrains its region to the rest pose."""
        item = self.selected_item
        if not is_pinned(item.constraint.handle):
            self._replace_item(
                item.replace_entry_fields(rotation_vector=np.zeros(3), translation=np.zeros(3), targets=None)
            )

    def delete_item(self) -> None:
        """Delete the selected item. Nothing is selected afterward, so a repeated request deletes nothing."""
        deleted_item = self.handle_set.find_item(self.selected_key)
        if deleted_item:
            items = tuple(item for item in self.handle_set.items if item is not deleted_item)
            self.push_handle_set(replace(self.handle_set, items=items))

    def push_handle_set(self, handle_set: HandleSet) -> None:
        """Make `handle_set` current as one undo step, without validating it."""
        selected_key = self.selected_key if handle_set.find_item(self.selected_key) else None
        self._commit_state(handle_set, selected_key)

    def undo_edit(self) -> None:
        self._restore_state(self.undo_states, self.redo_states)

    def redo_edit(self) -> None:
        self._restore_state(self.redo_states, self.undo_states)

    def _restore_state(self, source_stack: list[_EditState], opposite_stack: list[_EditState]) -> None:
        """Pop a state from `source_stack`, unless it is empty. Push the current one to `opposite_stack`."""
        if source_stack:
            opposite_stack.append(_EditState(self.handle_set, self.selected_key))
            self.handle_set, self.selected_key = source_stack.pop()
            self._gesture = None

    def _is_current_gesture(self, gesture: Hashable) -> bool:
        return gesture is not None and gesture == self._gesture

    def _get_start_item(self, gesture: Hashable) -> HandleSetItem:
        """Return the selected item as it was at the start of `gesture`."""
        return self.get_gesture_start(gesture).find_item(self.selected_key) or self.selected_item

    def _generate_unique_name(self, prefix: str) -> str:
        existing_names = {item.entry.name for item in self.handle_set.items}
        candidates = (f"{prefix} {number}" for number in count(1))
        return next(name for name in candidates if name not in existing_names)

    def _bind_entry(self, entry: HandleFileEntry) -> Constraint | Hints:
        try:
            return bind_entry(entry, self.shape)
        except InputError:
            raise InputError(format_binding_error(entry)) from None

    def _fit_handle_to_pose(self, item: HandleSetItem, apply_pose: Callable[[Array], Array]) -> HandleSetItem:
        """Assign the pinned handle `item` the rigid motion that best fits `apply_pose`, if that moves it."""
        sources = subsample_rows(item.constraint.sources, MAX_MOTION_FIT_POINTS)
        targets = apply_pose(sources)
        if compute_norms(targets - sources).max() > PINNED_TOLERANCE * self.diagonal:
            rotation, translation = fit_rigid_motion(sources, targets)
            pivot = item.constraint.pivot
            return item.replace_entry_fields(
                rotation_vector=round_rotation_vector(Rotation.from_matrix(rotation).as_rotvec()),
                translation=round_coordinates(rotation @ pivot + translation - pivot, self.diagonal),
            )
        return item

    def _rebind_selected_item(self, entry: HandleFileEntry, gesture: Hashable = None) -> None:
        """Bind `entry` to the shape, and replace the selected item with it. A handle keeps its motion."""
        start_item = self._get_start_item(gesture)
        item = replace(start_item, entry=entry, binding=self._bind_entry(entry))
        if isinstance(entry, Handle) and entry.pivot is None and entry.rotation_vector.any():
            # The default pivot is the region's centroid, so the translation must compensate for its change.
            pivot_offset = item.constraint.centroid - start_item.constraint.centroid
            translation = entry.translation + (entry.rotation - np.eye(3)) @ pivot_offset
            item = item.replace_entry_fields(translation=round_coordinates(translation, self.diagonal))
        self._replace_item(item, gesture)

    def _check_conflicts(self, item: HandleSetItem) -> None:
        """Raise InputError if `item` is a handle that conflicts with itself or with a nearby handle."""
        constraint = item.binding
        if not isinstance(constraint, Constraint):
            return
        bounds = pad_bounds(compute_bounds(constraint.sources), COINCIDENCE_TOLERANCE * self.diagonal)
        nearby_constraints = [
            other.constraint
            for other in self.handle_set.handles
            if other.key != item.key and has_overlap(bounds, compute_bounds(other.constraint.sources))
        ]
        if nearby_constraints or constraint.handle.targets is not None:
            try:
                check_handle_conflicts([constraint, *nearby_constraints], self.diagonal)
            except HandleConflictError as error:
                raise InputError(format_overlap_error(*error.constraint_pair)) from None

    def _replace_item(self, item: HandleSetItem, gesture: Hashable = None) -> None:
        """Validate `item`, and substitute it for the item with the same key."""
        self._check_conflicts(item)
        items = tuple(item if other.key == item.key else other for other in self.handle_set.items)
        self._commit_state(replace(self.handle_set, items=items), item.key, gesture)

    def _commit_state(
        self, handle_set: HandleSet, selected_key: int | None, gesture: Hashable = None
    ) -> None:
        if not self._is_current_gesture(gesture):
            self.undo_states.append(_EditState(self.handle_set, self.selected_key))
        self.handle_set = handle_set
        self.selected_key = selected_key
        self._gesture = gesture
        self.redo_states.clear()

"""The entries of a handle file, bound to a shape. They are immutable: each edit creates a new set."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np

from iarap.errors import InputError
from iarap.handles.constraints import Constraint, Handle, bind_handle
from iarap.handles.hints import Hints, JointHint, bind_hints
from iarap.handles.selections import SelectedRegion
from iarap.handles.writing import HandleFileEntry
from iarap.shapes.base import Shape


@dataclass(frozen=True, eq=False)
class HandleSetItem:
    """One entry of a handle file, bound to the shape.

    Attributes:
        entry: A handle, a joint or a stiffness entry.
        binding: The constraint of a handle, or hints that contain only this entry.
        comments: The entry's comments in the file.
        key: A unique identifier that edits of the item preserve.
    """

    entry: HandleFileEntry
    binding: Constraint | Hints
    comments: Sequence[str] = ()
    key: int = field(default_factory=count(1).__next__)

    @property
    def constraint(self) -> Constraint:
        """The binding of a handle. For another entry, it raises InputError."""
        if not isinstance(self.binding, Constraint):
            raise InputError(f"“{self.entry.name}” is not a handle. Select a handle.")
        return self.binding

    @property
    def selected_region(self) -> SelectedRegion | None:
        """The surface region of a handle or a stiffness entry, or None if it has no region."""
        if isinstance(self.binding, Constraint):
            return self.binding.region
        return self.binding.stiffness[0][0] if self.binding.stiffness else None

    @property
    def selection_token(self) -> object:
        """An object whose identity is unchanged as long as the item selects the same part of the shape."""
        return self.binding.sources if isinstance(self.binding, Constraint) else self.binding

    def replace_entry_fields(self, **changes: object) -> HandleSetItem:
        """Return a copy with `changes` to the entry's name or motion. The selection is not bound again."""
        entry = replace(self.entry, **changes)  # type: ignore[arg-type]
        binding = self.binding
        if isinstance(entry, Handle):
            binding = replace(self.constraint, handle=entry)
        return replace(self, entry=entry, binding=binding)


def bind_entry(entry: HandleFileEntry, shape: Shape) -> Constraint | Hints:
    """Return the `binding` of `entry` on `shape`, or raise InputError if it does not intersect `shape`."""
    if isinstance(entry, Handle):
        return bind_handle(entry, shape)
    if isinstance(entry, JointHint):
        return bind_hints([entry], [], shape, "")
    return bind_hints([], [entry], shape, "")


@dataclass(frozen=True, eq=False)
class HandleSet:
    """The items and the model name, which together determine the pose. Sets compare by identity."""

    items: tuple[HandleSetItem, ...]
    model: str

    @cached_property
    def handles(self) -> list[HandleSetItem]:
        return [item for item in self.items if isinstance(item.entry, Handle)]

    @cached_property
    def constraints(self) -> list[Constraint]:
        return [item.constraint for item in self.handles]

    @cached_property
    def hints(self) -> Hints:
        """The hints of all joints and stiffness entries, concatenated."""
        bindings = [Hints()]  # the empty hints keep the concatenation valid if there are no others
        bindings += [item.binding for item in self.items if isinstance(item.binding, Hints)]
        return Hints(
            joint_centers=np.vstack([binding.joint_centers for binding in bindings]),
            joint_radii=np.concatenate([binding.joint_radii for binding in bindings]),
            stiffness=[pair for binding in bindings for pair in binding.stiffness],
            bend_directions=np.vstack([binding.bend_directions for binding in bindings]),
        )

    @cached_property
    def selection_key(self) -> Hashable:
        """A key that is equal for two sets that differ only in names, motions and the model.

        It contains object ids, so it is only comparable while both sets are alive.
        """
        token_ids = tuple(id(item.selection_token) for item in self.items)
        has_targets = tuple(constraint.handle.targets is not None for constraint in self.constraints)
        return token_ids, has_targets

    def find_item(self, key: int | None) -> HandleSetItem | None:
        return next((item for item in self.items if item.key == key), None)

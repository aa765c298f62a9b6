"""Persistence of the editor's handles: the handle file, and recovery files for unsaved edits."""

import glob
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from iarap.editor.handle_set import HandleSet, HandleSetItem
from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable, read_bytes, write_bytes
from iarap.formats.documents import DOCUMENT_SUFFIXES, MAX_DOCUMENT_BYTES, decode_document, parse_document
from iarap.formats.text.points import read_points
from iarap.geometry.arrays import Array
from iarap.handles.hints import Hints
from iarap.handles.parsing import HandleFile
from iarap.handles.writing import (
    CommentAnchor,
    format_handles_json,
    format_handles_yaml,
    group_comments_by_anchor,
)
from iarap.shapes.base import Shape

type _Comments = dict[CommentAnchor, list[str]]


def _is_json_path(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _get_modification_time(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _bind_items(file: HandleFile, shape: Shape, comments: _Comments) -> tuple[HandleSetItem, ...]:
    """Return an item for each handle, joint and stiffness entry of `file`, in that order."""
    constraints, hints = file.bind_entries(shape)
    items = []
    for index, (handle, constraint) in enumerate(zip(file.handles, constraints, strict=True)):
        items.append(HandleSetItem(handle, constraint, comments.get(("handles", index), ())))
    for index, joint in enumerate(file.joints):
        binding = Hints(
            joint_centers=hints.joint_centers[[index]],
            joint_radii=hints.joint_radii[[index]],
            bend_directions=hints.bend_directions[[index]],
        )
        items.append(HandleSetItem(joint, binding, comments.get(("joints", index), ())))
    for index, entry in enumerate(file.stiffness):
        binding = Hints(stiffness=[hints.stiffness[index]])
        items.append(HandleSetItem(entry, binding, comments.get(("stiffness", index), ())))
    return tuple(items)


class HandleDocument:
    """The handle file that is being edited. Saving preserves its comments and its point file references.

    Attributes:
        path: The handle file, which need not exist yet, or None if the handles can only be downloaded.
        default_model: The model that `iarap deform` uses for `shape` if the file names none.
        name: The file name, also used for a download.
        input_paths: The handle file and the files that it references.
        saved_handle_set: The handle set that was last read or written.
        has_explicit_model: Whether a parsed file has a `model` key.
    """

    def __init__(self, path: Path | None, shape: Shape, default_model: str) -> None:
        self.path = path
        self.shape = shape
        self.default_model = default_model
        self.name = path.name if path else "handles.yaml"
        self.input_paths = [path] if path else []
        self.saved_handle_set = HandleSet((), default_model)
        self.has_explicit_model = False
        self._comments: _Comments = {}
        self._point_files: list[tuple[str, Array]] = []  # each reference with the points read from it
        self._saved_content = self._read_content()
        if path is None:
            return
        if self._saved_content is not None:
            self.saved_handle_set, self._comments = self.parse_handle_set(self._saved_content, path)
        elif path.suffix.lower() in DOCUMENT_SUFFIXES:
            check_path_writable(path)
        else:
            raise InputError(f"{path}: no such file. To create a handle file, use the suffix .yaml or .json.")

    def _read_content(self) -> bytes | None:
        """Return the current content of `path`, or None if the file does not exist."""
        return read_bytes(self.path, MAX_DOCUMENT_BYTES) if self.path and self.path.exists() else None

    def _is_point_file_unchanged(self, name: str, points: Array) -> bool:
        with suppress(InputError):
            return self.path is not None and np.array_equal(read_points(self.path.parent / name), points)
        return False

    def parse_handle_set(self, content: bytes, path: Path) -> tuple[HandleSet, _Comments]:
        """Return the handle set and the comments in `content`, and register the files that it references.

        `path` is the file that `content` came from, in the same directory as this document.
        """
        text = decode_document(content, path)
        file = HandleFile(parse_document(text, path), str(path), path.parent, allow_empty=True)
        comments = {} if _is_json_path(path) else group_comments_by_anchor(text)
        items = _bind_items(file, self.shape, comments)
        self.input_paths += file.paths
        self._point_files += file.point_files
        self.has_explicit_model |= bool(file.model_name)
        return HandleSet(items, file.model_name or self.default_model), comments

    def serialize_handle_set(self, handle_set: HandleSet, standalone: bool) -> tuple[str, list[str]]:
        """Format `handle_set` as a handle file.

        Args:
            handle_set: The entries and the model to write.
            standalone: Whether to write all points inline, instead of referencing their point files.

        Returns:
            The text, and the names of the point files that changed on disk. Their points are written inline.
        """
        file_names = {id(points): name for name, points in self._point_files}
        changed_files = []

        def serialize_points(points: Array) -> object:
            name = file_names.get(id(points))
            if name and not standalone:
                if self._is_point_file_unchanged(name, points):
                    return name
                changed_files.append(name)
            return points.tolist()

        needs_model = self.has_explicit_model or handle_set.model != self.default_model
        model = handle_set.model if needs_model else None
        if _is_json_path(Path(self.name)):
            text = format_handles_json(handle_set.items, model, serialize_points)
        else:
            text = format_handles_yaml(handle_set.items, model, serialize_points, self._comments)
        return text, changed_files

    def save_handle_set(self, handle_set: HandleSet) -> list[str]:
        """Write `handle_set` to `path` unless that is up to date, and return the changed point files' names.

        Raises:
            InputError: If `path` is not writable, or another program has modified it.
        """
        assert self.path is not None
        text, changed_files = self.serialize_handle_set(handle_set, standalone=False)
        disk_content = self._read_content()
        if disk_content not in (self._saved_content, None):
            raise InputError(f"{self.path}: was modified by another program, so it was not overwritten.")
        if disk_content is None or changed_files or handle_set is not self.saved_handle_set:
            content = text.encode()
            check_path_writable(self.path)
            write_bytes(self.path, content)
            self.saved_handle_set = handle_set
            self._saved_content = content
        return changed_files


class RecoveryStore:
    """Snapshots of unsaved handles, stored on disk so that they persist after the editor process ends.

    Attributes:
        path: The snapshot file of this editor process.
        recoverable_paths: The snapshot files of earlier processes, from oldest to newest.
        is_up_to_date: Whether `path` contains all unsaved edits.
    """

    def __init__(self, base_path: Path, suffix: str) -> None:
        """Store snapshots as hidden files with `suffix` in the directory of `base_path`, named after it."""
        prefix = f".{base_path.name}.unsaved-"
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        self.path = base_path.with_name(f"{prefix}{timestamp}-{os.urandom(2).hex()}{suffix}")
        existing_paths = base_path.parent.glob(f"{glob.escape(prefix)}*")
        self.recoverable_paths = sorted(existing_paths, key=_get_modification_time)
        self.is_up_to_date = False

    @property
    def latest_timestamp(self) -> str | None:
        """The formatted modification time of the newest of `recoverable_paths`, if one exists."""
        if not self.recoverable_paths:
            return None
        modification_time = _get_modification_time(self.recoverable_paths[-1])
        return time.strftime("%d %b, %H:%M", time.localtime(modification_time))

    def write_snapshot(self, text: str | None) -> None:
        """Write `text` to `path`, or delete `path` for None. A failure only clears `is_up_to_date`."""
        self.is_up_to_date = False
        with suppress(InputError, OSError):
            if text is None:
                self.path.unlink(missing_ok=True)
            else:
                write_bytes(self.path, text.encode())
            self.is_up_to_date = True

    def discard_latest_snapshot(self, delete_file: bool = True) -> None:
        """Remove the newest entry of `recoverable_paths` and, with `delete_file`, also its file."""
        with suppress(IndexError, OSError):
            path = self.recoverable_paths.pop()
            if delete_file:
                path.unlink()

"""The editor's state and operations, independent of the browser: the handles, the pose and the files."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from iarap.config.overrides import get_override_key
from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.document import HandleDocument, RecoveryStore
from iarap.editor.edits import round_coordinates
from iarap.editor.exports import Download, StatusMessage, export_posed_shape
from iarap.editor.handle_set import HandleSet
from iarap.editor.messages import format_error
from iarap.editor.pose_controller import PoseController, report_exception
from iarap.editor.solver_cache import SolverCache, build_editor_config
from iarap.editor.tools import EntryFactory
from iarap.editor.undo_stack import UndoStack
from iarap.editor.worker import BackgroundWorker
from iarap.errors import InputError
from iarap.formats.atomic import read_bytes
from iarap.formats.documents import MAX_DOCUMENT_BYTES
from iarap.geometry.arrays import Array
from iarap.handles.constraints import Handle
from iarap.handles.hints import JointHint
from iarap.jobs.deform_result import check_posed_output
from iarap.shapes.loading import load_shape
from iarap.shapes.types import FieldShape


class PendingDownload(NamedTuple):
    """A download that no page has acknowledged yet."""

    download: Download
    saved_handle_set: HandleSet | None = None  # which counts as saved after the acknowledgment


def _check_output_path(output_path: Path, document: HandleDocument) -> None:
    """Raise InputError if the posed shape could not be written to `output_path` with any model."""
    check_posed_output(document.shape, True, output_path, document.input_paths)
    if document.path and output_path.resolve() == document.path.resolve():
        raise InputError(f"{output_path}: the output would overwrite the handle file. Choose another path.")


class EditorSession:
    """One shape with its handles, open for editing.

    Only one thread may use a session. Other threads put callbacks in its `callback_queue`, and that thread
    runs them and then calls `update_state`. Points and lengths are in input coordinates.

    Args:
        shape_path: The shape to pose.
        handles_path: The handle file to load and save, which need not exist yet.
        output_path: The destination of `export_shape`.
        overrides: Settings of `iarap deform`, as KEY=VALUE strings.
    """

    def __init__(
        self,
        shape_path: Path,
        handles_path: Path | None,
        output_path: Path | None,
        overrides: Sequence[str] = (),
    ) -> None:
        self.shape = load_shape(shape_path)
        self.shape.require_surface()
        self.output_path = output_path
        self.overrides = overrides
        default_model = "invertible" if isinstance(self.shape, FieldShape) else "graph"
        self.document = HandleDocument(handles_path, self.shape, default_model)
        if output_path:
            _check_output_path(output_path, self.document)

        # A `model=` override takes precedence over the handle file's model.
        handle_set = self.document.saved_handle_set
        uses_file_model = self.document.has_explicit_model and "model" not in map(get_override_key, overrides)
        config = build_editor_config(
            overrides, self.shape.path, handle_set.model if uses_file_model else None
        )
        if config.model.name != handle_set.model:
            handle_set = replace(handle_set, model=config.model.name)

        self.undo_stack = UndoStack(self.shape, handle_set)
        self.entry_factory = EntryFactory(self.shape)
        self.display_mesh = DisplayMesh.from_shape(self.shape)
        self.recovery = RecoveryStore(handles_path or shape_path, Path(self.document.name).suffix or ".yaml")
        self.message = StatusMessage()
        self.is_dragging = False
        self.pending_exports: list[HandleSet] = []
        self.pending_downloads: list[PendingDownload] = []
        self._snapshot_handle_set: HandleSet | None = None  # the content of the recovery file
        self.callback_queue: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.solver_cache = SolverCache(self.shape, {handle_set.model: config})
        self.worker = BackgroundWorker(on_failure=self._post_error, on_idle=self._post_wakeup)
        self.pose_controller = PoseController(
            self.solver_cache, self.worker, self.callback_queue.put, self.display_mesh
        )

    @property
    def is_unsaved(self) -> bool:
        """Whether the current handle set is not the one that was last loaded or saved."""
        return self.undo_stack.handle_set is not self.document.saved_handle_set

    @property
    def has_unsaved_edits(self) -> bool:
        """Whether the session has unsaved edits, excluding a `model=` override."""
        return self.is_unsaved and bool(self.undo_stack.undo_states or self.undo_stack.redo_states)

    # Event processing

    def _post_error(self, error: Exception) -> None:
        self.callback_queue.put(partial(self.show_error, error))

    def _post_wakeup(self) -> None:
        """Unblock the thread that waits on `callback_queue`."""
        self.callback_queue.put(lambda: None)

    def show_error(self, error: Exception) -> None:
        self.message = StatusMessage(report_exception(error), is_success=False)

    def update_state(self) -> None:
        """Update the pose and the recovery file, directly or by submitting jobs to the worker."""
        self.pose_controller.synchronize_pose(
            self.undo_stack.handle_set, self.undo_stack.selected_key, self.display_mesh, self.is_dragging
        )
        if not self.is_dragging:
            self._update_recovery_file()

    def wait_until_idle(self) -> None:
        """Run queued callbacks until the worker has no jobs left."""
        self.update_state()
        while self.worker.is_busy or not self.callback_queue.empty():
            callback = self.callback_queue.get()
            callback()
            self.update_state()

    def close(self) -> None:
        """Update the recovery file, finish the pending exports, and stop the worker."""
        self._update_recovery_file()
        self.worker.close()

    # Editing

    def apply_tool(self, tool: str, point: Array) -> None:
        """Add the entry that `tool`, one of TOOL_NAMES, creates at a displayed `point` (3,), at rest."""
        level = self.display_mesh.level
        entry = self.entry_factory.create_entry(tool, point, level, self.undo_stack.handle_set)
        apply_pose = partial(self.display_mesh.transfer_points, posed_points=self.pose_controller.points)
        self.undo_stack.add_entry(entry, apply_pose)

    def add_point(self, point: Array) -> None:
        """Add a rest `point` (3,) of the display mesh to the selected handle, at its displayed position."""
        source = self.entry_factory.project_point_to_surface(point, self.display_mesh.level)
        target = self.display_mesh.transfer_points(source[None], self.pose_controller.points)[0]
        self.undo_stack.add_point(source, round_coordinates(target, self.shape.diagonal))

    def drag_selected_item(
        self, translation: Array, rotation_vector: Array | None, gesture: Hashable, is_rest_pose: bool = False
    ) -> None:
        """Apply the `translation` and `rotation_vector` of one drag update to the selected item.

        Args:
            translation: (3,) the translation since the start of the drag.
            rotation_vector: (3,) the rotation since the start of the drag. With None, a handle that has an
                explicit pivot, such as a hand, rotates with its limb.
            gesture: Identifies the drag, whose updates form one undo step.
            is_rest_pose: Whether to move the item's selection on the rest shape, instead of posing it.
        """
        item = self.undo_stack.selected_item
        entry = item.entry
        self.is_dragging = True
        if is_rest_pose:
            self.undo_stack.translate_item(translation, gesture)
            return
        if isinstance(entry, JointHint):
            # A joint is stored at rest, so the rotation of its limb is removed from the translation.
            ring = self.display_mesh.find_ring_vertices(entry.center)
            limb_rotation = self.display_mesh.fit_rigid_motion(ring, self.pose_controller.points)[0]
            self.undo_stack.translate_item(translation @ limb_rotation, gesture)
            return
        if rotation_vector is None and isinstance(entry, Handle) and entry.pivot is not None:
            rotation_vector = self.pose_controller.drag_preview.compute_swing_rotation(
                self.undo_stack.get_gesture_start(gesture), item.key, translation, self.display_mesh
            )
        if rotation_vector is None:
            rotation_vector = np.zeros(3)
        self.undo_stack.drag_handle(translation, rotation_vector, gesture)

    def _ensure_config(self, model: str) -> None:
        """Build the config for `model` on first use, or raise InputError if the overrides do not allow it."""
        if model in self.solver_cache.configs:
            return
        try:
            self.solver_cache.configs[model] = build_editor_config(self.overrides, self.shape.path, model)
        except InputError as error:
            cause = f"The Map “{model}” is incompatible with the command-line settings."
            raise InputError(f"{cause} {error}") from None

    def set_model(self, model: str) -> None:
        """Solve with `model`, one of MODEL_NAMES. The change can be undone."""
        self._ensure_config(model)
        if model != self.undo_stack.handle_set.model:
            self.undo_stack.push_handle_set(replace(self.undo_stack.handle_set, model=model))

    def show_level_set(self, level: float) -> None:
        """Display the level set of a field at `level`. This has no effect on other shapes."""
        if not isinstance(self.shape, FieldShape) or level == self.display_mesh.level:
            return
        try:
            self.display_mesh = DisplayMesh.from_shape(self.shape, level)
        except InputError:
            percent = 100 * level / self.shape.diagonal
            raise InputError(
                f"The field has no surface at Level {percent:.1f}%. Choose a Level closer to 0."
            ) from None
        self.update_state()

    # Saving, recovery and export

    def _update_recovery_file(self) -> None:
        handle_set = self.undo_stack.handle_set if self.has_unsaved_edits else None
        if handle_set is self._snapshot_handle_set:
            return
        self._snapshot_handle_set = handle_set
        text = self.document.serialize_handle_set(handle_set, standalone=False)[0] if handle_set else None
        self.recovery.write_snapshot(text)

    def save_handles(self) -> None:
        """Write the handle file. If `document.path` is None or not writable, queue a download instead."""
        document = self.document
        handle_set = self.undo_stack.handle_set
        write_error = ""
        if document.path:
            try:
                changed_files = document.save_handle_set(handle_set)
            except InputError as error:
                write_error = format_error(error)
            else:
                text = f"Saved {document.path}."
                if changed_files:
                    text += f" It contains the points of {', '.join(changed_files)}, which changed on disk."
                self.message = StatusMessage(text, is_success=not changed_files)
                return
        content = document.serialize_handle_set(handle_set, standalone=True)[0].encode()
        download = Download(document.name, content, write_error)
        self.pending_downloads.append(PendingDownload(download, None if write_error else handle_set))

    def restore_handles(self) -> None:
        """Load the newest recovery file of an earlier process. The change can be undone."""
        if not self.recovery.recoverable_paths:
            return
        path = self.recovery.recoverable_paths[-1]
        handle_set = self.document.parse_handle_set(read_bytes(path, MAX_DOCUMENT_BYTES), path)[0]
        self._ensure_config(handle_set.model)
        self.undo_stack.push_handle_set(handle_set)
        self._update_recovery_file()
        self.recovery.discard_latest_snapshot(delete_file=self.recovery.is_up_to_date)

    def export_shape(self) -> None:
        """Start exporting the full shape in the pose of the current handles. Later edits do not affect it."""
        handle_set = self.undo_stack.handle_set
        if not handle_set.handles:
            raise InputError("There is no pose to export. Click the shape to add handles, and drag one.")
        if handle_set not in self.pending_exports:
            self.pending_exports.append(handle_set)
            self.worker.submit_job(None, partial(self._run_export_job, handle_set))

    def _run_export_job(self, handle_set: HandleSet) -> None:
        """Solve and export `handle_set`, on the worker's thread."""
        try:
            result = self.solver_cache.compute_deformation_result(handle_set)
            outcome = export_posed_shape(result, self.output_path, self.document.input_paths)
        except Exception as error:
            outcome = StatusMessage(report_exception(error), is_success=False)
        self.callback_queue.put(partial(self._finish_export, handle_set, outcome))

    def _finish_export(self, handle_set: HandleSet, outcome: StatusMessage | Download) -> None:
        self.pending_exports.remove(handle_set)
        if isinstance(outcome, Download):
            self.pending_downloads.append(PendingDownload(outcome))
        else:
            self.message = outcome

    def acknowledge_download(self) -> None:
        """Record that the browser has received the first of `pending_downloads`."""
        download, saved_handle_set = self.pending_downloads.pop(0)
        self.message = download.message
        if saved_handle_set:
            self.document.saved_handle_set = saved_handle_set

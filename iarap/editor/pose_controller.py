"""The displayed pose: a fast preview while a handle is dragged, and otherwise the `iarap deform` result."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.handle_set import HandleSet
from iarap.editor.messages import format_defect, format_error
from iarap.editor.solver_cache import PreviewData, SolverCache
from iarap.editor.worker import BackgroundWorker
from iarap.errors import IarapError
from iarap.geometry.arrays import Array, compute_norms
from iarap.handles.constraints import Constraint
from iarap.jobs.deform_result import DeformationResult
from iarap.metrics.defects import DEFECT_KINDS
from iarap.rendering.previews import Preview
from iarap.solvers.graph.preview import HandleRotationEstimator, update_pose
from iarap.solvers.graph.solver import solve_skeleton

OFFSET_DECAY_DISTANCE = 0.15  # of the diagonal: the drag distance that divides a preview's offset by e
SOLVE_DEBOUNCE_SECONDS = 0.25  # how long a drag must pause before the full solve starts
POSE_CACHE_SIZE = 24  # solved poses that are kept for undo and redo
MIN_PROGRESS_INCREMENT = 0.02  # between two progress reports of a solve


def _compute_skeleton_pose(preview_data: PreviewData, handle_set: HandleSet) -> Array:
    """Return the skeleton's pose (B, 6) for `handle_set`, reusing that of `preview_data` if possible."""
    if preview_data.handle_set is handle_set:
        return preview_data.pose
    return solve_skeleton(preview_data.skinned_points.data, handle_set.constraints)


class PreviewPose:
    """The skinned points during one drag.

    Their initial offset from the displayed points decays with the drag distance, so the pose is continuous.
    """

    def __init__(self, preview_data: PreviewData, start_handle_set: HandleSet, start_points: Array) -> None:
        """Start from the normalized `start_points` (N, 3), which display the pose of `start_handle_set`."""
        self.preview_data = preview_data
        self.precomputation = preview_data.skinned_points.data
        self.pose = _compute_skeleton_pose(preview_data, start_handle_set)
        self.start_targets = self._compute_constraint_targets(start_handle_set.constraints)
        self.offsets = start_points - self._compute_skinned_points()

    def _compute_constraint_targets(self, constraints: Sequence[Constraint]) -> Array:
        return self.precomputation.points.compute_targets(constraints, self.precomputation.frame)

    def _compute_skinned_points(self) -> Array:
        display_mesh = self.preview_data.display_mesh
        displacements = self.preview_data.skinned_points.compute_displacements(self.pose)
        return display_mesh.rest_points + displacements / np.float32(display_mesh.shape.normalization.scale)

    def update_points(self, constraints: Sequence[Constraint]) -> Array:
        """Return the normalized points (N, 3) for `constraints`, warm-starting from the previous `pose`."""
        self.pose = update_pose(self.precomputation, self.pose, constraints)
        drag_distance = compute_norms(
            self._compute_constraint_targets(constraints) - self.start_targets
        ).max()
        offset_weight = np.float32(np.exp(-drag_distance / OFFSET_DECAY_DISTANCE))
        return self._compute_skinned_points() + offset_weight * self.offsets


class DragPreview:
    """Approximates the pose during a drag, once `preview_data` matches the handles' selections."""

    def __init__(self) -> None:
        self.preview_data: PreviewData | None = None
        self._preview_pose: PreviewPose | None = None
        self._preview_pose_key: Hashable = None
        self._rotation_estimator: HandleRotationEstimator | None = None
        self._rotation_estimator_key: Hashable = None

    def set_preview_data(self, preview_data: PreviewData) -> None:
        self.preview_data = preview_data

    def get_preview_data(self, handle_set: HandleSet, display_mesh: DisplayMesh) -> PreviewData | None:
        """Return `preview_data` if it is valid for the selections of `handle_set` and for `display_mesh`."""
        data = self.preview_data
        if data is None or data.display_mesh is not display_mesh:
            return None
        return data if data.handle_set.selection_key == handle_set.selection_key else None

    def reset_preview_pose(self) -> None:
        """Make the next preview start from the points that are displayed at that time."""
        self._preview_pose = None
        self._preview_pose_key = None

    def clear_caches(self) -> None:
        """Discard the state of the current drag."""
        self.reset_preview_pose()
        self._rotation_estimator = None
        self._rotation_estimator_key = None

    def compute_swing_rotation(
        self, start_handle_set: HandleSet, item_key: int, translation: Array, display_mesh: DisplayMesh
    ) -> Array:
        """Estimate the rotation of the dragged handle `item_key` that follows from its limb's rotation.

        Args:
            start_handle_set: The handles at the start of the drag.
            item_key: The key of the dragged handle.
            translation: (3,) the translation since the start of the drag, in input coordinates.
            display_mesh: The displayed mesh.

        Returns:
            The rotation vector (3,) since the start of the drag, or zero if it cannot be estimated.
        """
        cache_key = (start_handle_set, item_key)
        if self._rotation_estimator is None or self._rotation_estimator_key != cache_key:
            preview_data = self.get_preview_data(start_handle_set, display_mesh)
            if preview_data is None or len(start_handle_set.handles) < 2:
                return np.zeros(3)
            precomputation = preview_data.skinned_points.data
            index = [item.key for item in start_handle_set.handles].index(item_key)
            if index not in precomputation.kinematics.pins.handle_indices:
                return np.zeros(3)
            pose = _compute_skeleton_pose(preview_data, start_handle_set)
            constraints = start_handle_set.constraints
            self._rotation_estimator = HandleRotationEstimator(precomputation, constraints, index, pose)
            self._rotation_estimator_key = cache_key
        return self._rotation_estimator.update_rotation(translation)

    def compute_preview_points(
        self,
        handle_set: HandleSet,
        display_mesh: DisplayMesh,
        displayed_handle_set: HandleSet | None,
        displayed_points: Array,
    ) -> Array | None:
        """Approximate the pose of `handle_set` on `display_mesh`.

        The preview starts from the normalized `displayed_points` (N, 3), the pose of `displayed_handle_set`.

        Returns:
            Normalized points (N, 3), or None if no handle moves or the preview data is not ready.
        """
        preview_data = self.get_preview_data(handle_set, display_mesh)
        if preview_data is None or not any(constraint.is_moving for constraint in handle_set.constraints):
            return None
        cache_key = (handle_set.selection_key, display_mesh)
        if self._preview_pose is None or self._preview_pose_key != cache_key:
            start_handle_set = preview_data.handle_set
            if displayed_handle_set and displayed_handle_set.selection_key == handle_set.selection_key:
                start_handle_set = displayed_handle_set
            self._preview_pose = PreviewPose(preview_data, start_handle_set, displayed_points)
            self._preview_pose_key = cache_key
        points = self._preview_pose.update_points(handle_set.constraints)
        points[display_mesh.background_indices] = display_mesh.rest_points[display_mesh.background_indices]
        return points


class PoseReport(NamedTuple):
    """The warnings and the metrics of a solved pose."""

    warnings: list[str]
    metrics: dict[str, object]
    defect_positions: list[Array]  # normalized (3,), on the posed shape
    quantized_strain: Array | None = None  # uint8 (N,) at the displayed points
    strain_scale_max: float = 0.0  # the strain in percent that 255 represents


class _PoseKey(NamedTuple):
    """The inputs that determine the displayed pose."""

    handle_set: HandleSet
    display_mesh: DisplayMesh


class _SolvedPose(NamedTuple):
    points: Array  # normalized (N, 3)
    report: PoseReport | None  # None until the metrics are computed


def report_exception(error: Exception) -> str:
    """Return the page's message for `error`, and print the traceback of an unexpected one."""
    if isinstance(error, IarapError):
        return format_error(error)
    traceback.print_exception(error)
    return f"Unexpected error ({type(error).__name__}: {error}). See the terminal for the traceback."


def _build_rest_pose(display_mesh: DisplayMesh, warnings: Sequence[str] = ()) -> _SolvedPose:
    return _SolvedPose(display_mesh.rest_points, PoseReport(list(warnings), {}, []))


def _build_solved_pose(result: DeformationResult, display_mesh: DisplayMesh) -> _SolvedPose:
    """Evaluate `result` on `display_mesh`, and build its report."""
    if display_mesh.is_vertex_subset:
        points = display_mesh.normalize_points(result.mapped_vertices[display_mesh.source_vertices])
    else:
        points = display_mesh.normalize_points(result.map.apply_to(display_mesh.points))

    vertex_count = len(display_mesh.surface.vertices)
    rest_vertices = display_mesh.rest_points[:vertex_count]
    no_markers = points[:0]
    preview = Preview(rest_vertices, points[:vertex_count], display_mesh.faces, no_markers, no_markers)
    strain = np.append(preview.strain, preview.strain[display_mesh.cloud_surface_indices])
    quantized_strain = (255 * strain / preview.color_scale_max).clip(0, 255).astype(np.uint8)

    # The location of the maximum stretch only counts as a defect if that stretch is excessive.
    has_stretch_defect = result.metrics["torn"] or result.metrics["overstretched"]
    defect_positions = [
        display_mesh.normalize_points(location.posed_position)
        for name, location in result.locations.items()
        if name in DEFECT_KINDS or has_stretch_defect
    ]
    warnings = [format_defect(defect) for defect in result.defects]
    report = PoseReport(warnings, result.metrics, defect_positions, quantized_strain, preview.color_scale_max)
    return _SolvedPose(points, report)


class PoseController:
    """Keeps the displayed pose in sync with the handles, by scheduling previews and solves.

    Jobs on the `worker` thread never modify this object. They pass callbacks to `post_callback`, which runs
    them on the editor's thread.

    Attributes:
        points: (N, 3) the posed points of the display mesh, in normalized coordinates.
        report: The report for `points`, or None if it is not available yet.
        is_final: Whether `points` are the solved pose of the current handles.
        progress: The completed fraction of the running solve, if it is known.
    """

    def __init__(
        self,
        solver_cache: SolverCache,
        worker: BackgroundWorker,
        post_callback: Callable[[Callable[[], object]], None],
        display_mesh: DisplayMesh,
    ) -> None:
        self.solver_cache = solver_cache
        self.worker = worker
        self.post_callback = post_callback
        self.drag_preview = DragPreview()
        self.points = display_mesh.rest_points
        self.report: PoseReport | None = None
        self.is_final = False
        self.progress: float | None = None
        self._requested_key: _PoseKey | None = None
        self._preview_request: tuple[_PoseKey, int | None] | None = None  # with the selected item's key
        self._displayed_handle_set: HandleSet | None = None  # which `points` show, exactly or as a preview
        self._pose_cache: dict[_PoseKey, _SolvedPose] = {}

    def synchronize_pose(
        self, handle_set: HandleSet, selected_key: int | None, display_mesh: DisplayMesh, is_dragging: bool
    ) -> None:
        """Update the preview, and submit the jobs that `handle_set` and `display_mesh` require.

        Call this after every change to one of the arguments, and after every posted callback.
        """
        key = _PoseKey(handle_set, display_mesh)
        if self._requested_key is None or self._requested_key.display_mesh is not display_mesh:
            self.points = display_mesh.rest_points
            self._displayed_handle_set = None
        if is_dragging:
            self._update_preview(key)
        else:
            self.drag_preview.clear_caches()

        delay = SOLVE_DEBOUNCE_SECONDS if is_dragging else 0.0
        if handle_set.handles and self._preview_request != (key, selected_key):
            self._request_preview_data(key, selected_key, delay)
        if self._requested_key != key:
            self._request_pose(key, delay)
        if not is_dragging:
            self.worker.clear_delays()

    def _update_preview(self, key: _PoseKey) -> None:
        if self._displayed_handle_set is key.handle_set:
            return
        points = self.drag_preview.compute_preview_points(
            key.handle_set, key.display_mesh, self._displayed_handle_set, self.points
        )
        if points is not None:
            self.points = points
            self._displayed_handle_set = key.handle_set

    def _request_preview_data(self, key: _PoseKey, selected_key: int | None, delay: float) -> None:
        """Submit the job that prepares previews for `key`. `delay` is skipped if a drag awaits the result."""
        previous_key = self._requested_key
        has_selection_changed = (
            previous_key is not None and previous_key.handle_set.selection_key != key.handle_set.selection_key
        )
        has_preview_data = self.drag_preview.get_preview_data(key.handle_set, key.display_mesh) is not None
        if not (has_selection_changed or has_preview_data):
            delay = 0.0
        self._preview_request = (key, selected_key)
        self.worker.submit_job("preview", partial(self._run_preview_job, key, selected_key), delay)

    def _request_pose(self, key: _PoseKey, delay: float) -> None:
        """Cancel the running solve. Display the pose for `key` if it is cached, or solve after `delay`."""
        self._requested_key = key
        self.report = None
        self.is_final = False
        self.progress = None
        self.worker.cancel_job("solve")
        if not key.handle_set.handles:
            self._receive_pose(key, _build_rest_pose(key.display_mesh))
        elif key in self._pose_cache:
            self._receive_pose(key, self._pose_cache[key])
        else:
            self.worker.submit_job("solve", partial(self._run_solve_job, key), delay)

    def _receive_pose(self, key: _PoseKey, pose: _SolvedPose) -> None:
        """Cache `pose` if it has a report, and display it if `key` is still the requested one."""
        if pose.report:
            entries = [*self._pose_cache.items(), (key, pose)]
            self._pose_cache = dict(entries[-POSE_CACHE_SIZE:])
        if self._requested_key != key:
            return
        if not self.is_final:  # otherwise the points arrived before the report, and are not sent again
            self.points = pose.points
        self.report = pose.report
        self.is_final = True
        self.progress = None
        self._displayed_handle_set = key.handle_set
        self.drag_preview.reset_preview_pose()

    def _receive_error(self, key: _PoseKey, message: str) -> None:
        self._receive_pose(key, _build_rest_pose(key.display_mesh, [message]))

    def _receive_progress(self, handle_set: HandleSet, fraction: float) -> None:
        if self._requested_key and self._requested_key.handle_set is handle_set:
            self.progress = fraction

    # The following methods run on the worker's thread.

    def _run_preview_job(self, key: _PoseKey, selected_key: int | None) -> None:
        preview_data = self.solver_cache.prepare_preview(key.handle_set, selected_key, key.display_mesh)
        self.post_callback(partial(self.drag_preview.set_preview_data, preview_data))

    def _run_solve_job(self, key: _PoseKey) -> None:
        handle_set, display_mesh = key
        reported_fraction = -1.0

        def report_progress(fraction: float | None) -> None:
            nonlocal reported_fraction
            self.worker.raise_if_cancelled()
            if fraction is not None and fraction >= reported_fraction + MIN_PROGRESS_INCREMENT:
                reported_fraction = fraction
                self.post_callback(partial(self._receive_progress, handle_set, fraction))

        def report_vertices(vertices: Array) -> None:
            if display_mesh.is_vertex_subset:
                points = display_mesh.normalize_points(vertices[display_mesh.source_vertices])
                self.post_callback(partial(self._receive_pose, key, _SolvedPose(points, None)))

        try:
            result = self.solver_cache.compute_deformation_result(
                handle_set, report_progress, report_vertices
            )
            self.post_callback(partial(self._receive_pose, key, _build_solved_pose(result, display_mesh)))
        except Exception as error:
            self.post_callback(partial(self._receive_error, key, report_exception(error)))

"""The `state` message: the JSON data that the page's panel, markers and gizmo display."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from iarap.editor.display_mesh import DisplayMesh
from iarap.editor.edits import (
    compute_posed_pivot,
    get_base_selection,
    get_entry_center,
    get_size_parameters,
    is_pinned,
)
from iarap.editor.handle_set import HandleSetItem
from iarap.editor.layers import has_point_markers
from iarap.editor.pose_controller import PoseReport
from iarap.editor.session import EditorSession
from iarap.evaluation.labels import METRIC_LABELS
from iarap.geometry.arrays import Array
from iarap.geometry.mesh.regions import Box, Sphere
from iarap.handles.constraints import Constraint, Handle
from iarap.handles.hints import JointHint, StiffnessHint
from iarap.handles.parsing import MODEL_NAMES
from iarap.shapes.types import FieldShape


def _get_role_label(item: HandleSetItem) -> str:
    """Return the label of `item` in the page's list, which also determines its color."""
    entry = item.entry
    if isinstance(entry, Handle):
        return "pinned" if is_pinned(entry) else "moved"
    if isinstance(entry, JointHint):
        return "joint"
    if entry.factor == np.inf:
        return "rigid"
    return "stiff" if entry.factor > 1 else "soft"


def _get_stiffness_factor(item: HandleSetItem) -> float | str | None:
    """Return the stiffness factor of `item`, "rigid" if it is infinite, or None for another entry type."""
    if not isinstance(item.entry, StiffnessHint):
        return None
    return "rigid" if item.entry.factor == np.inf else item.entry.factor


def _format_metric_rows(report: PoseReport, diagonal: float) -> list[tuple[str, str]]:
    """Return the label and the formatted value of each metric of `report` in the page's table."""
    metrics: dict[str, Any] = report.metrics
    if not metrics:
        return []
    rows = [
        ("Handle error (% of size)", f"{100 * metrics['handle_max'] / diagonal:.2f}"),
        ("Worst stretch (times)", f"{metrics['stretch_max']:.2f}"),
    ]
    for name in ("volume", "area", "strain"):
        if metrics.get(name) is not None:  # an open surface has no volume
            rows.append((METRIC_LABELS[name], f"{metrics[name]:.2f}"))
    return rows


class PageStateBuilder:
    """Builds the `state` message of a session.

    Positions are in normalized coordinates. Each is given under the keys `rest` and `posed`, so that the page
    can switch between the two poses without a request.
    """

    def __init__(self, session: EditorSession) -> None:
        self.session = session
        self._joint_rings: dict[tuple[HandleSetItem, DisplayMesh], Array] = {}  # vertex indices

    def build_state(self) -> dict[str, Any]:
        """Return the content of the `state` message."""
        session = self.session
        shape = session.shape
        undo_stack = session.undo_stack
        handle_set = undo_stack.handle_set
        report = session.pose_controller.report
        selected_item = handle_set.find_item(undo_stack.selected_key)
        needs_recovery_file = session.has_unsaved_edits and not session.is_dragging
        level_percent = 100 * session.display_mesh.level / shape.diagonal
        self._update_joint_rings()
        return {
            "title": Path(shape.name).name,
            "items": [self._build_item_state(item) for item in handle_set.items],
            "selected": selected_item and self._build_selected_state(selected_item),
            "canUndo": bool(undo_stack.undo_states),
            "canRedo": bool(undo_stack.redo_states),
            "isUnsaved": session.is_unsaved,
            "hasRecoveryError": needs_recovery_file and not session.recovery.is_up_to_date,
            "recoveryTimestamp": session.recovery.latest_timestamp,
            "savePath": session.document.path and str(session.document.path),
            "exportPath": session.output_path and str(session.output_path),
            "isExporting": bool(session.pending_exports),
            "models": MODEL_NAMES,
            "model": handle_set.model,
            "levelPercent": level_percent if isinstance(shape, FieldShape) else None,
            "message": {"text": session.message.text, "isSuccess": session.message.is_success},
            "status": self._format_status(),
            "warnings": report.warnings if report else [],
            "defectPositions": [position.tolist() for position in report.defect_positions] if report else [],
            "metricRows": _format_metric_rows(report, shape.diagonal) if report else None,
        }

    def _update_joint_rings(self) -> None:
        """Find the surrounding vertices of each new or edited joint, and remove those of deleted joints."""
        display_mesh = self.session.display_mesh
        rings = {}
        for item in self.session.undo_stack.handle_set.items:
            if isinstance(item.entry, JointHint):
                ring = self._joint_rings.get((item, display_mesh))
                if ring is None:
                    ring = display_mesh.find_ring_vertices(item.entry.center)
                rings[item, display_mesh] = ring
        self._joint_rings = rings

    def _format_status(self) -> str:
        pose_controller = self.session.pose_controller
        if pose_controller.is_final:
            return "Settled" if pose_controller.report else "Checking"
        if self.session.is_dragging:
            return "Sketch"
        progress = pose_controller.progress
        return "Solving" if progress is None else f"Solving {progress:.0%}"

    def _serialize_positions(self, rest: Array | None, posed: Array | None) -> dict[str, Any]:
        """Convert `rest` and `posed` positions (..., 3) in input coordinates to normalized lists."""
        normalize_points = self.session.shape.normalization.normalize_points
        return {
            "rest": None if rest is None else normalize_points(rest).tolist(),
            "posed": None if posed is None else normalize_points(posed).tolist(),
        }

    def _compute_posed_joint_center(self, item: HandleSetItem) -> Array:
        """Return the center (1, 3) of the joint `item`, moved rigidly with the vertices around it."""
        assert isinstance(item.entry, JointHint)
        display_mesh = self.session.display_mesh
        normalization = self.session.shape.normalization
        ring = self._joint_rings[item, display_mesh]
        rotation, translation = display_mesh.fit_rigid_motion(ring, self.session.pose_controller.points)
        center = normalization.normalize_points(item.entry.center[None])
        return normalization.denormalize_points(center @ rotation.T + translation)

    def _build_markers(self, item: HandleSetItem) -> dict[str, Any] | None:
        """Return the marker positions of `item`: a joint's center, or a handle's points.

        The result is None unless `item` is a joint, or a handle for which `has_point_markers` is true.
        """
        if isinstance(item.entry, JointHint):
            return self._serialize_positions(item.entry.center[None], self._compute_posed_joint_center(item))
        if isinstance(item.binding, Constraint) and has_point_markers(item.binding):
            return self._serialize_positions(item.binding.sources, item.binding.targets)
        return None

    def _build_outline(self, item: HandleSetItem) -> dict[str, Any] | None:
        """Return the outline of `item`: a sphere's or joint's center and radius, a box's corners, or None."""
        scale = self.session.shape.normalization.scale
        if isinstance(item.entry, JointHint):
            markers = self._build_markers(item) or {}
            return markers | {"radius": get_size_parameters(item)[0].length / scale}
        selection = get_base_selection(item.entry)
        if isinstance(selection, Sphere):
            points = selection.center[None]
            radius = selection.radius / scale
        elif isinstance(selection, Box):
            points = np.array(list(product(*selection.bounds.T)))
            radius = None
        else:
            return None
        posed_points = item.binding.transform_points(points) if isinstance(item.binding, Constraint) else None
        return self._serialize_positions(points, posed_points) | {"radius": radius}

    def _build_item_state(self, item: HandleSetItem) -> dict[str, Any]:
        markers = self._build_markers(item)
        return {"key": item.key, "name": item.entry.name, "role": _get_role_label(item), "markers": markers}

    def _build_selected_state(self, item: HandleSetItem) -> dict[str, Any]:
        """Return the data for the controls, the gizmo and the outline of the selected `item`."""
        binding = item.binding
        posed_center = None
        can_rotate = False
        if isinstance(binding, Constraint):
            posed_center = compute_posed_pivot(binding)
            can_rotate = len(binding.sources) > 1 or binding.handle.pivot is not None
        elif isinstance(item.entry, JointHint):
            posed_center = self._compute_posed_joint_center(item)[0]
        sizes = [
            {"label": label, "percent": 100 * length / self.session.shape.diagonal}
            for label, length in get_size_parameters(item)
        ]
        return {
            "key": item.key,
            "sizes": sizes,
            "stiffnessFactor": _get_stiffness_factor(item),
            "gizmoCenter": self._serialize_positions(get_entry_center(item.entry), posed_center),
            "canRotate": can_rotate,
            "outline": self._build_outline(item),
        }

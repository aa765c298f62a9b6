"""The editor's event loop, which applies the pages' requests to the session and publishes the changes.

A request is a JSON object with an `action` and that action's arguments. Its optional `key` selects an item
first. Requests with the same `gestureId`, such as those of one drag, form one undo step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from iarap.editor.exports import StatusMessage
from iarap.editor.layers import build_selection_overlay, build_shape_layers
from iarap.editor.page_state import PageStateBuilder
from iarap.editor.server import EditorServer, PageConnection
from iarap.editor.session import EditorSession
from iarap.editor.tools import TOOL_NAMES
from iarap.errors import InputError
from iarap.geometry.arrays import Array
from iarap.handles.parsing import MODEL_NAMES

# Of consecutive queued requests with one of these actions and the same gesture, only the last is handled.
COALESCED_ACTIONS = ("drag", "resize", "setLevel")
# All other actions clear the status message.
MESSAGE_PRESERVING_ACTIONS = ("release", "acknowledgeDownload")

MAX_REQUEST_VALUE = 1e3  # the default limit on the magnitude of a number in a request
MAX_LEVEL_PERCENT = 5.0  # of the diagonal, in either direction
MIN_SIZE_PERCENT = 1e-3  # of the diagonal
MIN_STIFFNESS_FACTOR = 1e-4


@dataclass
class _RequestCallback:
    """An entry of the session's callback queue that passes one request of a page to `handler`."""

    handler: Callable[[dict[str, Any], PageConnection], None]
    request: dict[str, Any]
    page: PageConnection

    def __call__(self) -> None:
        self.handler(self.request, self.page)

    def can_supersede(self, previous: object) -> bool:
        """Return whether this request makes the `previous` callback in the queue redundant."""
        if not isinstance(previous, _RequestCallback) or self.request.get("action") not in COALESCED_ACTIONS:
            return False
        return all(previous.request.get(name) == self.request.get(name) for name in ("action", "gestureId"))


class _CachedOverlay(NamedTuple):
    selection_token: object
    arrays: dict[str, Array] | None


def _parse_numbers(request: dict[str, Any], name: str, count: int, limit: float = MAX_REQUEST_VALUE) -> Array:
    """Return `request[name]` as an array (count,), or raise InputError if a magnitude exceeds `limit`."""
    values = np.array(request[name], float).reshape(count)
    if not (np.abs(values) <= limit).all():
        raise InputError(
            f"{name} must be within [-{limit:g}, {limit:g}], got {request[name]}. Try a smaller change."
        )
    return values


def _parse_stiffness_factor(value: str | float) -> float:
    return math.inf if value == "rigid" else max(float(value), MIN_STIFFNESS_FACTOR)


class Editor:
    """Connects a session to the pages of a server.

    All state except the view is on the server, so a reloaded page or a second page shows the same content.
    """

    def __init__(self, server: EditorServer, session: EditorSession) -> None:
        self.server = server
        self.session = session
        self.state_builder = PageStateBuilder(session)
        self._published_sources: dict[str, object] = {}  # by message kind, what it was last built from
        self._overlays: dict[int, _CachedOverlay] = {}  # by item key
        self._download_requester: PageConnection | None = None  # the page that last saved or exported
        self._download_recipient: PageConnection | None = None  # the page that must acknowledge a download
        session.callback_queue.put(session.update_state)
        server.message_handler = self._enqueue_request
        self._publish_changes()

    def process_events(self) -> None:
        """Block until a callback is queued, run all queued callbacks, and publish the result."""
        callbacks = self._dequeue_callbacks()
        callbacks += [self.session.update_state, self._publish_changes, self._send_download]
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                self.session.show_error(error)

    def _enqueue_request(self, request: dict[str, Any], page: PageConnection) -> None:
        self.session.callback_queue.put(_RequestCallback(self._handle_request, request, page))

    def _dequeue_callbacks(self) -> list[Callable[[], object]]:
        """Wait for at least one callback, and return all queued ones except superseded requests."""
        queue = self.session.callback_queue
        callbacks = [queue.get()]
        while not queue.empty():
            callback = queue.get()
            if isinstance(callback, _RequestCallback) and callback.can_supersede(callbacks[-1]):
                callbacks.pop()
            callbacks.append(callback)
        return callbacks

    def _handle_request(self, request: dict[str, Any], page: PageConnection) -> None:
        session = self.session
        undo_stack = session.undo_stack
        action = request.get("action")
        gesture = (page, str(request.get("gestureId")))
        if action not in MESSAGE_PRESERVING_ACTIONS:
            session.message = StatusMessage()
        if "key" in request:
            undo_stack.select_item(request["key"])
        match action:
            case "applyTool" if request["tool"] in TOOL_NAMES:
                session.apply_tool(request["tool"], self._compute_clicked_point(request))
            case "addPoint":
                session.add_point(self._compute_clicked_point(request))
            case "drag":
                translation = _parse_numbers(request, "translation", 3) * session.shape.normalization.scale
                has_rotation = "rotationVector" in request
                rotation_vector = _parse_numbers(request, "rotationVector", 3) if has_rotation else None
                is_rest_pose = bool(request.get("isRestPose"))
                session.drag_selected_item(translation, rotation_vector, gesture, is_rest_pose)
            case "resize":
                percent = max(float(_parse_numbers(request, "percent", 1)[0]), MIN_SIZE_PERCENT)
                session.is_dragging = True
                undo_stack.resize_item(int(request["index"]), percent / 100 * undo_stack.diagonal, gesture)
            case "release":
                session.is_dragging = False
            case "setStiffness":
                undo_stack.set_stiffness(_parse_stiffness_factor(request["factor"]))
            case "rename":
                # JSON may contain lone surrogates, which cannot be saved as UTF-8.
                undo_stack.rename_item(str(request["name"]).encode(errors="replace").decode())
            case "undo":
                undo_stack.undo_edit()
            case "redo":
                undo_stack.redo_edit()
            case "pin":
                undo_stack.pin_handle()
            case "delete":
                undo_stack.delete_item()
            case "setModel" if request["name"] in MODEL_NAMES:
                session.set_model(request["name"])
            case "setLevel":
                percent = float(_parse_numbers(request, "percent", 1, MAX_LEVEL_PERCENT)[0])
                session.show_level_set(percent / 100 * undo_stack.diagonal)
            case "save":
                self._download_requester = page
                session.save_handles()
            case "export":
                self._download_requester = page
                session.export_shape()
            case "acknowledgeDownload" if page is self._download_recipient:
                self._download_recipient = None
                session.acknowledge_download()
            case "restore":
                session.restore_handles()
            case "discard":
                session.recovery.discard_latest_snapshot()

    def _compute_clicked_point(self, request: dict[str, Any]) -> Array:
        """Return the clicked rest position (3,) from the vertices and barycentric weights in `request`."""
        weights = _parse_numbers(request, "barycentricWeights", 3)
        vertex_indices = np.array(request["vertexIndices"], int)
        return weights @ self.session.display_mesh.points[vertex_indices]

    def _update_published_source(self, kind: str, source: object) -> bool:
        """Record that the message `kind` is built from `source`, and return whether that is a change."""
        has_changed = self._published_sources.get(kind) is not source
        self._published_sources[kind] = source
        return has_changed

    def _update_overlays(self) -> bool:
        """Rebuild the overlay of each item whose selection changed, and return whether any differs."""
        previous = self._overlays
        overlays = {}
        for item in self.session.undo_stack.handle_set.items:
            overlay = previous.get(item.key)
            if overlay is None or overlay.selection_token is not item.selection_token:
                arrays = build_selection_overlay(item, self.session.display_mesh)
                overlay = _CachedOverlay(item.selection_token, arrays)
            overlays[item.key] = overlay
        self._overlays = overlays
        return list(map(id, overlays.values())) != list(map(id, previous.values()))

    def _publish_changes(self) -> None:
        """Publish the page state, and each array message whose content has changed."""
        display_mesh = self.session.display_mesh
        pose_controller = self.session.pose_controller
        messages: dict[str, dict[str, Any]] = {}
        if self._update_published_source("shape", display_mesh):
            messages["shape"] = build_shape_layers(display_mesh)
            messages["strain"] = {}  # replaces the strain of the previous display mesh
            self._overlays = {}
        if self._update_overlays() or "shape" in messages:
            arrays_by_key = {key: overlay.arrays for key, overlay in self._overlays.items() if overlay.arrays}
            messages["overlays"] = {"overlays": arrays_by_key}
        if self._update_published_source("pose", pose_controller.points):
            messages["pose"] = {"points": pose_controller.points}
        report = pose_controller.report
        if report and self._update_published_source("strain", report):
            messages["strain"] = {"values": report.quantized_strain, "scaleMax": report.strain_scale_max}
        messages["state"] = self.state_builder.build_state()
        self.server.publish_messages(messages)

    def _send_download(self) -> None:
        """Send the oldest pending download, unless a connected page is already receiving it.

        It is sent to the page that requested it or, if that was closed or reloaded, to the newest page.
        """
        pages = self.server.pages
        if not self.session.pending_downloads or not pages or self._download_recipient in pages:
            return
        requester = self._download_requester
        self._download_recipient = requester if requester and requester in pages else pages[-1]
        download = self.session.pending_downloads[0].download
        content = np.frombuffer(download.content, np.uint8)
        self._download_recipient.send_message("download", {"name": download.name, "content": content})

// Pointer input on the viewport. A click selects or adds an item, and a drag moves an item or the camera.

import { getElement, isHandle } from "./elements.js";
import { RING_RADIUS, createMotionFunction } from "./gizmo.js";
import { computeDistance, subtract } from "./vectors.js";

const DRAG_THRESHOLD_PIXELS = 4;
/** Closer than this to the gizmo's center, a ring is foreshortened and may cross its handle. In pixels. */
const INNER_RING_RADIUS = 0.9 * RING_RADIUS;
// The logarithm of the zoom factor for each unit of a wheel event's delta.
const ZOOM_RATE_PER_PIXEL = 0.001;
const ZOOM_RATE_PER_LINE = 0.03;

/** Return whether `tool` creates items of the same type as `item`. Joints are only picked by their markers. */
function isItemOfTool(item, tool) {
  if (tool === "joint") return false;
  const isStiffnessTool = tool === "rigid" || tool === "soft";
  return isStiffnessTool ? !isHandle(item) : isHandle(item);
}

/**
 * Handle the pointer events of the viewport.
 * @param {import("./view.js").View} view
 * @param {(action: string, fields?: object) => void} sendRequest
 */
export function addPointerListeners(view, sendRequest) {
  const viewport = getElement("viewport");
  const { camera } = view;
  /** The state from `pointerdown` until the release. It gets `onDrag` when it exceeds the drag threshold. */
  let gesture = null;

  function getScreenPosition(event) {
    const { left, top } = viewport.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  /** Return the gizmo's part under the pointer, or null. A handle takes precedence over a ring that crosses it. */
  function findGizmoPart(event) {
    const part = event.target.closest("[data-part]")?.dataset.part;
    const center = view.gizmoCenter;
    if (!part || !center) return null;
    const position = getScreenPosition(event);
    const isOverHandle =
      part.startsWith("rotate") &&
      computeDistance(position, camera.projectPoint(center)) < INNER_RING_RADIUS &&
      view.shape.computeOverlayDistance(view.state.selected.key, camera.computeRay(position)) < Infinity;
    return isOverHandle ? "free" : part;
  }

  /** Return the `item` that a drag from `position` would move, and the 3D `center` of that drag. */
  function findDragTarget(gizmoPart, position) {
    if (gizmoPart) return { item: view.state.selected, center: view.gizmoCenter };
    const { marker, items, point } = view.pickAt(position);
    if (marker) return { item: marker.item, center: marker.point };
    return { item: view.options.showHandles ? items.findLast(isHandle) : null, center: point };
  }

  /** Start a drag, and return its handler, which takes the pointer's position and its offset since the last call. */
  function startDrag({ id, gizmoPart, startPosition, isPan }) {
    if (isPan) return (_, offset) => camera.pan(offset);
    const { item, center } = findDragTarget(gizmoPart, startPosition);
    if (!item || !center) return (_, offset) => camera.orbit(offset);
    view.draggedPart = gizmoPart ?? "free";
    const computeMotion = createMotionFunction(view.draggedPart, camera, center, startPosition);
    return (position) => {
      const isRestPose = view.options.showRestPose;
      sendRequest("drag", { key: item.key, gestureId: id, isRestPose, ...computeMotion(position) });
    };
  }

  /** Select the item at `position`, or apply the current tool there. The gizmo does not intercept clicks. */
  function handleClick(position, isShiftPressed) {
    const { marker, hit, items } = view.pickAt(position);
    const tool = document.querySelector("[name=tool]:checked").value;
    const clickedItem = marker?.item ?? items.findLast((item) => isItemOfTool(item, tool));
    const surfacePoint = hit && { vertexIndices: hit.vertexIndices, barycentricWeights: hit.barycentricWeights };
    if (isShiftPressed && hit) sendRequest("addPoint", surfacePoint);
    else if (clickedItem || !hit) sendRequest("select", { key: clickedItem?.key ?? null });
    else sendRequest("applyTool", { tool, ...surfacePoint });
  }

  function endGesture() {
    if (view.draggedPart) sendRequest("release");
    view.draggedPart = null;
    gesture = null;
    view.requestRedraw();
  }

  function handlePointerDown(event) {
    if (gesture || !view.state) return;
    const position = getScreenPosition(event);
    gesture = {
      id: event.timeStamp,
      gizmoPart: findGizmoPart(event),
      startPosition: position,
      lastPosition: position,
      isPan: event.button !== 0 || event.shiftKey,
    };
    viewport.setPointerCapture(event.pointerId);
    document.activeElement?.blur();
  }

  function updateHoveredPart(event) {
    const part = findGizmoPart(event);
    if (part === view.hoveredPart) return;
    view.hoveredPart = part;
    view.drawAnnotations();
  }

  function handlePointerMove(event) {
    if (!gesture) {
      if (view.state) updateHoveredPart(event);
      return;
    }
    const position = getScreenPosition(event);
    if (!gesture.onDrag && computeDistance(position, gesture.startPosition) < DRAG_THRESHOLD_PIXELS) return;
    gesture.onDrag ??= startDrag(gesture);
    gesture.onDrag(position, subtract(position, gesture.lastPosition));
    gesture.lastPosition = position;
    view.requestRedraw();
  }

  function handlePointerUp() {
    if (gesture?.onDrag) endGesture();
  }

  /** `mouseup` follows `pointerup`, and also has the click count, so a double click can be handled only once. */
  function handleMouseUp(event) {
    const isClick = gesture && !gesture.onDrag && event.button === 0 && event.detail < 2;
    if (isClick) handleClick(gesture.startPosition, event.shiftKey);
    endGesture();
  }

  function handleWheel(event) {
    event.preventDefault();
    const zoomRate = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? ZOOM_RATE_PER_PIXEL : ZOOM_RATE_PER_LINE;
    if (!view.draggedPart) camera.zoom(Math.exp(event.deltaY * zoomRate), getScreenPosition(event));
    view.requestRedraw();
  }

  viewport.addEventListener("pointerdown", handlePointerDown);
  viewport.addEventListener("pointermove", handlePointerMove);
  viewport.addEventListener("pointerup", handlePointerUp);
  viewport.addEventListener("mouseup", handleMouseUp);
  viewport.addEventListener("pointercancel", endGesture);
  viewport.addEventListener("contextmenu", (event) => event.preventDefault());
  viewport.addEventListener("wheel", handleWheel, { passive: false });
}

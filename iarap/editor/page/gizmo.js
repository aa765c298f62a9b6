// The transform gizmo of the selected item: translation arrows, rotation rings and a disc for free dragging.
//
// A part is named "free", or "translate" or "rotate" followed by an axis index. The indices 0 to 2 are x, y and
// z, and VIEW_AXIS_INDEX is the direction toward the camera.

import { createSvgElement } from "./elements.js";
import { AXES, add, cross, dot, normalize, scale, subtract } from "./vectors.js";

const VIEW_AXIS_INDEX = 3;
const AXIS_COLORS = ["#e5484d", "#2fa84f", "#2f6fe5", "#6b7280"];
const RING_SEGMENT_COUNT = 48;

// Lengths in CSS pixels.
export const RING_RADIUS = 52;
const VIEW_RING_RADIUS = 62;
const DISC_RADIUS = 7;
const ARROW_START = 70;
const ARROW_START_WITHOUT_RINGS = 14;
const ARROW_END = 98;
const ARROWHEAD_HALF_WIDTH = 6;

// Cosines of angles to the direction toward the camera.
const MIN_RING_POINT_COSINE = -0.1; // the far side of a ring is hidden
const MAX_ARROW_COSINE = 0.9; // an arrow along the view direction could not follow the pointer
const EDGE_ON_RING_COSINE = 0.5; // below this, a ring's axis is nearly parallel to the screen

const ZERO_VECTOR = [0, 0, 0];

const getAxisIndex = (part) => Number(part.at(-1));
const getAxis = (axisIndex, camera, center) => AXES[axisIndex] ?? camera.computeDirectionToCamera(center);

/** Return the screen position at `pixels` from `center` along the 3D `direction`, before foreshortening. */
function projectAlong(camera, center, direction, pixels) {
  return camera.projectPoint(add(center, direction, pixels * camera.computePixelSize(center)));
}

/** Return the SVG group of `part`: its visible line, a wider hit area, and `extraChildren`. */
function createPartElement(part, pathData, ...extraChildren) {
  return createSvgElement(
    "g",
    { "data-part": part, color: AXIS_COLORS[getAxisIndex(part)] },
    createSvgElement("path", { d: pathData, class: "line" }),
    createSvgElement("path", { d: pathData, class: "hit-area" }),
    ...extraChildren,
  );
}

function createRing(camera, center, axisIndex) {
  const axis = getAxis(axisIndex, camera, center);
  const toCamera = camera.computeDirectionToCamera(center);
  const radius = axisIndex === VIEW_AXIS_INDEX ? VIEW_RING_RADIUS : RING_RADIUS;
  const tangent = normalize(cross(axis, Math.abs(axis[0]) < 0.9 ? AXES[0] : AXES[1]));
  const bitangent = cross(axis, tangent);
  let pathData = "";
  let wasVisible = false;
  for (let index = 0; index <= RING_SEGMENT_COUNT; index++) {
    const angle = (2 * Math.PI * index) / RING_SEGMENT_COUNT;
    const direction = add(scale(tangent, Math.cos(angle)), bitangent, Math.sin(angle));
    const isVisible = dot(direction, toCamera) > MIN_RING_POINT_COSINE;
    if (isVisible) pathData += `${wasVisible ? "L" : "M"}${projectAlong(camera, center, direction, radius)}`;
    wasVisible = isVisible;
  }
  return createPartElement(`rotate${axisIndex}`, pathData);
}

function createArrow(camera, center, axisIndex, startPixels) {
  const start = projectAlong(camera, center, AXES[axisIndex], startPixels);
  const end = projectAlong(camera, center, AXES[axisIndex], ARROW_END);
  const [x, y] = scale(normalize(subtract(end, start)), ARROWHEAD_HALF_WIDTH);
  const headPathData = `M${add(end, [x, y], 2)}L${add(end, [y, -x])}L${add(end, [-y, x])}Z`;
  const head = createSvgElement("path", { d: headPathData, class: "arrowhead" });
  return createPartElement(`translate${axisIndex}`, `M${start}L${end}`, head);
}

/**
 * Create the SVG elements of the gizmo.
 * @param {import("./camera.js").Camera} camera
 * @param {number[]} center The gizmo's 3D position.
 * @param {object} options
 * @param {boolean} options.canRotate Whether to include the rings.
 * @param {?string} options.draggedPart If given, the other arrows and rings are omitted.
 * @param {?string} options.hoveredPart The part to highlight while none is dragged.
 * @returns {SVGElement[]}
 */
export function createGizmo(camera, center, { canRotate, draggedPart, hoveredPart }) {
  const toCamera = camera.computeDirectionToCamera(center);
  const elements = canRotate ? [0, 1, 2, VIEW_AXIS_INDEX].map((index) => createRing(camera, center, index)) : [];
  for (const [axisIndex, axis] of AXES.entries()) {
    if (Math.abs(dot(axis, toCamera)) > MAX_ARROW_COSINE) continue;
    elements.push(createArrow(camera, center, axisIndex, canRotate ? ARROW_START : ARROW_START_WITHOUT_RINGS));
  }
  for (const element of elements) {
    element.classList.toggle("active", element.dataset.part === (draggedPart ?? hoveredPart));
  }
  const [cx, cy] = camera.projectPoint(center);
  const disc = createSvgElement("circle", { "data-part": "free", class: "disc", cx, cy, r: DISC_RADIUS });
  return [...elements.filter((element) => !draggedPart || element.dataset.part === draggedPart), disc];
}

/**
 * Create the function that converts a pointer position to the motion since the start of a drag.
 * @param {string} part The dragged part.
 * @param {import("./camera.js").Camera} camera
 * @param {number[]} center The 3D position of the gizmo, or of the dragged point.
 * @param {number[]} startPosition The screen position at which the drag started.
 * @returns {(position: number[]) => {translation: number[], rotationVector?: number[]}} A free drag has no
 *   `rotationVector`, so that the server rotates the handle with its limb.
 */
export function createMotionFunction(part, camera, center, startPosition) {
  if (part === "free") {
    return (position) => ({ translation: camera.unprojectOffset(center, subtract(position, startPosition)) });
  }
  const axis = getAxis(getAxisIndex(part), camera, center);
  const screenCenter = camera.projectPoint(center);
  const pixelSize = camera.computePixelSize(center);

  /** Return how far the pointer has moved along the 3D `direction`, in units of `pixelSize`. */
  function measureDrag(direction, position) {
    const [x, y] = subtract(camera.projectPoint(add(center, direction, pixelSize)), screenCenter);
    const [offsetX, offsetY] = subtract(position, startPosition);
    return (offsetX * x + offsetY * y) / (x * x + y * y);
  }

  if (part.startsWith("translate")) {
    return (position) => ({
      translation: scale(axis, pixelSize * measureDrag(axis, position)),
      rotationVector: ZERO_VECTOR,
    });
  }
  const createRotation = (angle) => ({ translation: ZERO_VECTOR, rotationVector: scale(axis, angle) });
  const toCamera = camera.computeDirectionToCamera(center);
  const axisCosine = dot(axis, toCamera);
  if (Math.abs(axisCosine) < EDGE_ON_RING_COSINE) {
    // An edge-on ring rotates by the arc length that the pointer moves along its nearest tangent.
    const tangent = cross(axis, toCamera);
    return (position) => createRotation(measureDrag(tangent, position) / RING_RADIUS);
  }
  const computePolarAngle = ([x, y]) => Math.atan2(screenCenter[1] - y, x - screenCenter[0]);
  const startAngle = computePolarAngle(startPosition);
  return (position) => createRotation(Math.sign(axisCosine) * (computePolarAngle(position) - startAngle));
}

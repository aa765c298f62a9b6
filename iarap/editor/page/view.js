// The content of the viewport: the shape on a canvas, and SVG annotations over it (markers, outline and gizmo).

import { Camera } from "./camera.js";
import { createSvgElement, getElement, getItemColor, isHandle, toCssColor } from "./elements.js";
import { createGizmo } from "./gizmo.js";
import { Renderer } from "./renderer.js";
import { add, computeDistance, scale } from "./vectors.js";

// Lengths in CSS pixels.
const MARKER_RADIUS = 6;
const MARKER_PICK_RADIUS = 9;
const DEFECT_RADIUS = 16;

/** Pairs of corner indices. Each bit of an index selects the minimum or the maximum along one axis. */
const BOX_EDGES = [
  [0, 1], [0, 2], [0, 4], [1, 3], [1, 5], [2, 3], [2, 6], [3, 7], [4, 5], [4, 6], [5, 7], [6, 7],
];

/**
 * Map `values` to colors by linear interpolation.
 * @param {Uint8Array} values
 * @param {number[][]} colormap Evenly spaced RGB colors in [0, 1].
 * @returns {Uint8Array} RGB for each value.
 */
function applyColormap(values, colormap) {
  const lookupTable = Array.from({ length: 256 }, (_, value) => {
    const position = (value / 256) * (colormap.length - 1);
    const index = Math.floor(position);
    const fraction = position - index;
    return scale(add(scale(colormap[index], 1 - fraction), colormap[index + 1], fraction), 255);
  });
  const colors = new Uint8Array(3 * values.length);
  values.forEach((value, index) => colors.set(lookupTable[value], 3 * index));
  return colors;
}

export class View {
  /** @type {?import("./shape.js").Shape} */
  shape = null;
  /** The latest `state` message. See page_state.py. */
  state = null;
  /** The `strain` message of the last solved pose: quantized `values` for each point, and their `scaleMax`. */
  strain = null;
  /** The names of the gizmo's parts that are being dragged and that are under the pointer. */
  draggedPart = null;
  hoveredPart = null;
  /** The id of the pending animation frame. */
  frameRequestId = null;
  options = { showRestPose: false, showErrorMap: false, showHandles: true, showColors: true };
  camera = new Camera(getElement("viewport"));

  constructor() {
    const canvas = getElement("canvas");
    const createRenderer = () => new Renderer(canvas, () => this.requestRedraw());
    this.renderer = createRenderer();
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault()); // allows restoration
    canvas.addEventListener("webglcontextrestored", () => {
      this.renderer = createRenderer();
      this.requestRedraw();
    });
    new ResizeObserver(() => this.requestRedraw()).observe(getElement("viewport"));
  }

  /** The key under which `state` has the positions for the displayed pose. */
  get poseKey() {
    return this.options.showRestPose ? "rest" : "posed";
  }

  get visibleItems() {
    return this.options.showHandles ? this.state.items : [];
  }

  /** The 3D position of the gizmo, or null if it is not visible. */
  get gizmoCenter() {
    const center = this.options.showHandles && this.state.selected?.gizmoCenter[this.poseKey];
    return center && this.#isInFrontOfCamera(center) ? center : null;
  }

  /** The points of handles and the centers of joints that are in front of the camera, as `{item, point}`. */
  get visibleMarkers() {
    return this.visibleItems
      .flatMap((item) => (item.markers?.[this.poseKey] ?? []).map((point) => ({ item, point })))
      .filter(({ point }) => this.#isInFrontOfCamera(point));
  }

  /**
   * Find what is displayed at `screenPosition`.
   * @returns {{marker: ?object, hit: ?object, point: ?number[], items: object[]}} The topmost marker, the
   *   result of `Shape.intersectRay`, its 3D position, and the items whose overlays cover it.
   */
  pickAt(screenPosition) {
    const { camera } = this;
    const marker = this.visibleMarkers.findLast(
      ({ point }) => computeDistance(camera.projectPoint(point), screenPosition) < MARKER_PICK_RADIUS,
    );
    const ray = camera.computeRay(screenPosition);
    const hit = this.shape.intersectRay(ray);
    const point = hit && add(ray.origin, ray.direction, hit.distance);
    const items = this.state.items.filter((item) => hit?.itemKeys.includes(item.key));
    return { marker, hit, point, items };
  }

  /** Redraw in the next animation frame. Further calls before that frame have no effect. */
  requestRedraw() {
    if (this.shape) this.shape.isRestPose = this.options.showRestPose;
    this.frameRequestId ??= requestAnimationFrame(() => {
      this.frameRequestId = null;
      if (!this.shape || !this.state) return;
      this.#drawShape();
      this.drawAnnotations();
    });
  }

  /** Rebuild the SVG layer immediately. */
  drawAnnotations() {
    const { camera, state, gizmoCenter, draggedPart, hoveredPart } = this;
    const isPosed = !this.options.showRestPose;
    const elements = this.visibleMarkers.map(({ item, point }) => {
      const color = toCssColor(getItemColor(item, state.selected));
      return this.#createCircle(point, MARKER_RADIUS, { class: "marker", color });
    });
    const outline = this.#createOutline();
    if (outline) elements.push(outline);
    if (isPosed) {
      for (const position of state.defectPositions) {
        elements.push(this.#createCircle(position, DEFECT_RADIUS, { class: "defect" }));
      }
    }
    if (gizmoCenter) {
      const canRotate = state.selected.canRotate && isPosed;
      elements.push(...createGizmo(camera, gizmoCenter, { canRotate, draggedPart, hoveredPart }));
    }
    getElement("annotations").replaceChildren(...elements);
  }

  #isInFrontOfCamera(point) {
    return this.camera.computeDepth(point) > 0;
  }

  #drawShape() {
    const { shape, strain, state, options } = this;
    const showsStrain = options.showErrorMap && strain !== null;
    let colors = options.showColors ? shape.colors : null;
    if (showsStrain) {
      strain.colors ??= applyColormap(strain.values, shape.colorScale.colormap);
      colors = strain.colors;
    }
    const overlays = this.visibleItems
      .filter((item) => shape.overlays[item.key])
      .sort((a, b) => isHandle(a) - isHandle(b)) // handles are drawn over stiffness entries
      .map((item) => ({
        overlay: shape.overlays[item.key],
        color: scale(getItemColor(item, state.selected), 1 / 255),
      }));
    const useMaterials = options.showColors && !showsStrain;
    this.renderer.drawFrame(shape, this.camera, { colors, useMaterials, overlays });
  }

  /** Return an SVG circle around the 3D point `center`, with a `radius` in pixels. */
  #createCircle(center, radius, attributes) {
    const [cx, cy] = this.camera.projectPoint(center);
    return createSvgElement("circle", { cx, cy, r: radius, ...attributes });
  }

  /** Return the outline of the selected sphere, box or joint, or null if none is visible. */
  #createOutline() {
    const { camera } = this;
    const outline = this.options.showHandles ? this.state.selected?.outline : null;
    const points = outline?.[this.poseKey];
    if (!points?.every((point) => this.#isInFrontOfCamera(point))) return null;
    if (outline.radius) {
      const [center] = points;
      return this.#createCircle(center, outline.radius / camera.computePixelSize(center), { class: "outline" });
    }
    const corners = points.map((point) => camera.projectPoint(point));
    const pathData = BOX_EDGES.map(([start, end]) => `M${corners[start]}L${corners[end]}`).join("");
    return createSvgElement("path", { d: pathData, class: "outline" });
  }
}

// A perspective orbit camera without roll.
// Points are in the shape's normalized coordinates. Screen positions are [x, y] in CSS pixels.

import { add, clamp, cross, dot, normalize, scale, subtract } from "./vectors.js";

/** For each option of the Up control: that direction, and the direction toward the camera at zero yaw. */
export const ORIENTATIONS = {
  "+y": { up: [0, 1, 0], front: [0, 0, 1] },
  "-y": { up: [0, -1, 0], front: [0, 0, -1] },
  "+z": { up: [0, 0, 1], front: [0, -1, 0] },
  "-z": { up: [0, 0, -1], front: [0, 1, 0] },
  "+x": { up: [1, 0, 0], front: [0, 0, 1] },
  "-x": { up: [-1, 0, 0], front: [0, 0, 1] },
};
const VERTICAL_FOV_RADIANS = Math.PI / 6;
const ORBIT_RADIANS_PER_PIXEL = 0.008;
const MIN_DISTANCE = 0.02;
const MAX_DISTANCE = 100;
const FRAMING_MARGIN_FACTOR = 1.25;
const DEFAULT_YAW_RADIANS = 0.25;
const DEFAULT_PITCH_RADIANS = 0.12;

export class Camera {
  /** The complete state, which is serializable so that it survives a reload. */
  state = { upAxis: "+y", target: [0, 0, 0], distance: 4, yaw: 0, pitch: 0 };

  /** @param {HTMLElement} viewport The element whose size is that of the image. */
  constructor(viewport) {
    this.viewport = viewport;
  }

  /** The camera's unit vectors [right, up, backward]. */
  get axes() {
    const { upAxis, yaw, pitch } = this.state;
    const { up, front } = ORIENTATIONS[upAxis];
    const horizontalBackward = add(scale(front, Math.cos(yaw)), cross(up, front), Math.sin(yaw));
    const backward = add(scale(horizontalBackward, Math.cos(pitch)), up, Math.sin(pitch));
    const right = cross(up, horizontalBackward);
    return [right, cross(backward, right), backward];
  }

  get position() {
    return add(this.state.target, this.axes[2], this.state.distance);
  }

  /** [width, height] in CSS pixels. */
  get viewportSize() {
    return [this.viewport.clientWidth, this.viewport.clientHeight];
  }

  /** In CSS pixels. */
  get focalLength() {
    return this.viewport.clientHeight / 2 / Math.tan(VERTICAL_FOV_RADIANS / 2);
  }

  /** Return the distance of `point` along the view direction, which is negative behind the camera. */
  computeDepth(point) {
    return dot(subtract(this.position, point), this.axes[2]);
  }

  /** Return the length that one pixel covers at the depth of `point`. */
  computePixelSize(point) {
    return this.computeDepth(point) / this.focalLength;
  }

  /** Return the unit vector from `point` toward the camera. */
  computeDirectionToCamera(point) {
    return normalize(subtract(this.position, point));
  }

  /** Return the screen position of `point`. */
  projectPoint(point) {
    const [right, up] = this.axes;
    const [width, height] = this.viewportSize;
    const offset = subtract(point, this.position);
    const pixelSize = this.computePixelSize(point);
    return [width / 2 + dot(offset, right) / pixelSize, height / 2 - dot(offset, up) / pixelSize];
  }

  /**
   * Return the ray from the camera through a screen position.
   * @returns {{origin: number[], direction: number[]}} The direction has unit length.
   */
  computeRay([x, y]) {
    const [right, up, backward] = this.axes;
    const [width, height] = this.viewportSize;
    let direction = scale(backward, -this.focalLength);
    direction = add(direction, right, x - width / 2);
    direction = add(direction, up, height / 2 - y);
    return { origin: this.position, direction: normalize(direction) };
  }

  /** Return the translation that moves `point` by [x, y] pixels on the screen, at constant depth. */
  unprojectOffset(point, [x, y]) {
    const [right, up] = this.axes;
    return scale(add(scale(right, x), up, -y), this.computePixelSize(point));
  }

  /** Rotate about the target for a pointer movement of [x, y] pixels. */
  orbit([x, y]) {
    this.state.yaw -= ORBIT_RADIANS_PER_PIXEL * x;
    this.state.pitch = clamp(this.state.pitch + ORBIT_RADIANS_PER_PIXEL * y, -Math.PI / 2, Math.PI / 2);
  }

  /** Translate so that the image moves by `screenOffset` pixels. */
  pan(screenOffset) {
    this.state.target = subtract(this.state.target, this.unprojectOffset(this.state.target, screenOffset));
  }

  /** Multiply the distance to the target by `factor`, keeping the image fixed at `screenPosition`. */
  zoom(factor, screenPosition) {
    const distance = clamp(this.state.distance * factor, MIN_DISTANCE, MAX_DISTANCE);
    const offsetFromCenter = subtract(screenPosition, scale(this.viewportSize, 0.5));
    this.pan(scale(offsetFromCenter, distance / this.state.distance - 1));
    this.state.distance = distance;
  }

  /** Fit the box [min, max] into the viewport, keeping the view direction. */
  fitBounds([min, max]) {
    const extents = subtract(max, min);
    const [width, height] = this.viewportSize;
    const [boxWidth, boxHeight, boxDepth] = this.axes.map((axis) => dot(axis.map(Math.abs), extents));
    const pixelSize = Math.max(boxWidth / width, boxHeight / height);
    this.state.target = add(min, extents, 0.5);
    this.state.distance = FRAMING_MARGIN_FACTOR * this.focalLength * pixelSize + boxDepth / 4;
  }

  /** Set `upAxis`, a key of ORIENTATIONS, and fit the box `bounds` as seen from its wider side. */
  resetView(upAxis, bounds) {
    const { up, front } = ORIENTATIONS[upAxis];
    const extents = subtract(bounds[1], bounds[0]);
    const isFrontNarrow = Math.abs(dot(extents, cross(up, front))) < 0.5 * Math.abs(dot(extents, front));
    const yaw = DEFAULT_YAW_RADIANS + (isFrontNarrow ? Math.PI / 2 : 0);
    Object.assign(this.state, { upAxis, yaw, pitch: DEFAULT_PITCH_RADIANS });
    this.fitBounds(bounds);
  }
}

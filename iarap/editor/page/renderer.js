// WebGL 2 rendering of a Shape and its overlays.

import { FRAGMENT_SHADER, VERTEX_SHADER } from "./shaders.js";
import { gatherRows } from "./shape.js";

const DEFAULT_COLOR = [0.82, 0.78, 0.73];
const WHITE = [1, 1, 1];
const OVERLAY_OPACITY = 0.75;
const COLORED_CLOUD_SHADING_STRENGTH = 0.4;
const NEAR_PLANE_FRACTION = 0.02; // of the camera's distance to its target
const FAR_PLANE_OFFSET = 100; // beyond the camera's target

/** The inputs of VERTEX_SHADER. Those that are stored per point are gathered for each vertex before upload. */
const ATTRIBUTES = {
  positions: { location: 0, size: 3, isPerPoint: true },
  normals: { location: 1, size: 3, isPerPoint: true },
  colors: { location: 2, size: 3, isPerPoint: true, isByte: true },
  uvs: { location: 3, size: 2, isPerPoint: false },
};
const UNIFORM_NAMES = [
  "cameraPosition",
  "cameraAxes",
  "projectionScale",
  "clipDistances",
  "pointSize",
  "baseColor",
  "hasTexture",
  "shadingStrength",
];

function createProgram(gl) {
  const program = gl.createProgram();
  for (const [type, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  return program;
}

/** The vertex and index buffers of one mesh or point set. */
class BufferSet {
  #buffers = new Map();
  /** By buffer name, the array that was last uploaded. */
  #uploadedArrays = new Map();

  /**
   * @param {WebGL2RenderingContext} gl
   * @param {Uint32Array} [pointIndices] For `gatherRows`. Without them, the vertices are the shape's points.
   * @param {Float32Array} [weights] For `gatherRows`.
   */
  constructor(gl, pointIndices, weights) {
    this.gl = gl;
    this.pointIndices = pointIndices;
    this.weights = weights;
  }

  /** Bind the buffer `name` to `target`, and upload `array` unless the buffer already contains it. */
  #bindBuffer(name, target, array, isPerPoint = false) {
    const { gl, pointIndices, weights } = this;
    if (!this.#buffers.has(name)) this.#buffers.set(name, gl.createBuffer());
    gl.bindBuffer(target, this.#buffers.get(name));
    if (this.#uploadedArrays.get(name) === array) return;
    const data = isPerPoint && pointIndices ? gatherRows(array, pointIndices, weights) : array;
    gl.bufferData(target, data, gl.DYNAMIC_DRAW);
    this.#uploadedArrays.set(name, array);
  }

  /** Bind `arrays`, which has the keys of ATTRIBUTES. A missing attribute gets the constant value 1. */
  bindAttributes(arrays) {
    const { gl } = this;
    for (const [name, { location, size, isPerPoint, isByte = false }] of Object.entries(ATTRIBUTES)) {
      if (arrays[name]) {
        this.#bindBuffer(name, gl.ARRAY_BUFFER, arrays[name], isPerPoint);
        gl.enableVertexAttribArray(location);
        gl.vertexAttribPointer(location, size, isByte ? gl.UNSIGNED_BYTE : gl.FLOAT, isByte, 0, 0);
      } else {
        gl.disableVertexAttribArray(location);
        gl.vertexAttrib3f(location, 1, 1, 1);
      }
    }
  }

  /** Draw `count` of the `indices` from `start`, with the attributes that are bound, from any BufferSet. */
  drawIndexed(mode, indices, start = 0, count = indices.length) {
    const { gl } = this;
    this.#bindBuffer("indices", gl.ELEMENT_ARRAY_BUFFER, indices);
    gl.drawElements(mode, count, gl.UNSIGNED_INT, Uint32Array.BYTES_PER_ELEMENT * start);
  }

  deleteBuffers() {
    for (const buffer of this.#buffers.values()) this.gl.deleteBuffer(buffer);
  }
}

export class Renderer {
  /** By the bytes of an image file. The value is null until the image is decoded. */
  textures = new Map();
  /** By the object whose geometry they contain. Those that a frame does not use are deleted. */
  #bufferSets = new Map();
  #usedBufferKeys = new Set();
  /** The `positions` of the last frame, and their `normals`. */
  #pointAttributes = {};

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {() => void} onTextureLoad Called when a texture is ready, so that the caller can redraw.
   */
  constructor(canvas, onTextureLoad) {
    const gl = canvas.getContext("webgl2");
    if (!gl) throw new Error("WebGL 2 is not available. Enable it, or use another browser.");
    const program = createProgram(gl);
    gl.useProgram(program);
    gl.enable(gl.DEPTH_TEST);
    gl.depthFunc(gl.LEQUAL);
    gl.enable(gl.BLEND);
    gl.blendFuncSeparate(gl.SRC_ALPHA, gl.ONE_MINUS_SRC_ALPHA, gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
    gl.enable(gl.POLYGON_OFFSET_FILL);
    this.gl = gl;
    this.canvas = canvas;
    this.onTextureLoad = onTextureLoad;
    this.uniforms = Object.fromEntries(UNIFORM_NAMES.map((name) => [name, gl.getUniformLocation(program, name)]));
  }

  /**
   * Draw one frame.
   * @param {import("./shape.js").Shape} shape
   * @param {import("./camera.js").Camera} camera
   * @param {object} style
   * @param {?Uint8Array} style.colors RGB for each point.
   * @param {boolean} style.useMaterials Whether to apply the materials' colors and textures.
   * @param {{overlay: object, color: number[]}[]} style.overlays In drawing order, with RGB in [0, 1].
   */
  drawFrame(shape, camera, { colors, useMaterials, overlays }) {
    const { gl } = this;
    if (this.#pointAttributes.positions !== shape.points) {
      this.#pointAttributes = { positions: shape.points, normals: shape.computeNormals() };
    }
    this.#usedBufferKeys.clear();
    this.#applyCamera(camera, shape.cloud?.pointSize ?? 0);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.uniform1f(this.uniforms.shadingStrength, shape.cloud && colors ? COLORED_CLOUD_SHADING_STRENGTH : 1);

    gl.polygonOffset(1, 1); // so that overlays pass the depth test
    if (shape.cloud) this.#drawCloud(shape, colors);
    else this.#drawSurface(shape.surface, colors, useMaterials);
    gl.polygonOffset(0, 0);

    gl.depthMask(false); // prevents z-fighting between overlapping overlays
    for (const { overlay, color } of overlays) this.#drawOverlay(shape, overlay, color);
    gl.depthMask(true);
    this.#deleteUnusedBuffers();
  }

  /** Return the BufferSet for the object `key`, creating it from the other arguments on first use. */
  #getBufferSet(key, pointIndices, weights) {
    this.#usedBufferKeys.add(key);
    if (!this.#bufferSets.has(key)) this.#bufferSets.set(key, new BufferSet(this.gl, pointIndices, weights));
    return this.#bufferSets.get(key);
  }

  #deleteUnusedBuffers() {
    for (const [key, bufferSet] of this.#bufferSets) {
      if (this.#usedBufferKeys.has(key)) continue;
      bufferSet.deleteBuffers();
      this.#bufferSets.delete(key);
    }
  }

  /** Return the texture for the bytes of an `imageFile`, or null if there is none or it is still loading. */
  #getTexture(imageFile) {
    if (imageFile && !this.textures.has(imageFile)) {
      this.textures.set(imageFile, null);
      this.#loadTexture(imageFile).catch(console.warn);
    }
    return this.textures.get(imageFile) ?? null;
  }

  async #loadTexture(imageFile) {
    const { gl } = this;
    const bitmap = await createImageBitmap(new Blob([imageFile]), { premultiplyAlpha: "none" });
    const texture = gl.createTexture();
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, bitmap);
    gl.generateMipmap(gl.TEXTURE_2D);
    this.textures.set(imageFile, texture);
    this.onTextureLoad();
  }

  #setMaterial(color, { opacity = 1, texture = null } = {}) {
    const { gl, uniforms } = this;
    gl.uniform4f(uniforms.baseColor, ...color, opacity);
    gl.uniform1i(uniforms.hasTexture, Boolean(texture));
    gl.bindTexture(gl.TEXTURE_2D, texture);
  }

  /** Resize the canvas and set the projection. `pointSize` is a cloud's point diameter, or 0 for a surface. */
  #applyCamera(camera, pointSize) {
    const { gl, uniforms, canvas } = this;
    const { viewportSize, focalLength } = camera;
    const { distance } = camera.state;
    const [width, height] = viewportSize.map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.uniform3fv(uniforms.cameraPosition, camera.position);
    gl.uniformMatrix3fv(uniforms.cameraAxes, false, camera.axes.flat());
    gl.uniform2fv(uniforms.projectionScale, viewportSize.map((length) => (2 * focalLength) / length));
    gl.uniform2f(uniforms.clipDistances, NEAR_PLANE_FRACTION * distance, distance + FAR_PLANE_OFFSET);
    gl.uniform1f(uniforms.pointSize, pointSize * focalLength * devicePixelRatio);
  }

  #drawCloud(shape, colors) {
    const bufferSet = this.#getBufferSet(shape);
    this.#setMaterial(colors ? WHITE : DEFAULT_COLOR);
    bufferSet.bindAttributes({ ...this.#pointAttributes, colors });
    bufferSet.drawIndexed(this.gl.POINTS, shape.cloud.pointIndices);
  }

  #drawSurface(surface, colors, useMaterials) {
    const bufferSet = this.#getBufferSet(surface, surface.pointIndices);
    bufferSet.bindAttributes({ ...this.#pointAttributes, colors, uvs: surface.uvs });
    let firstFace = 0;
    for (const { faceCount, color, imageIndex } of surface.materialGroups) {
      const texture = useMaterials ? this.#getTexture(surface.images[imageIndex]) : null;
      const fallbackColor = texture || colors ? WHITE : DEFAULT_COLOR;
      this.#setMaterial(useMaterials && color ? color : fallbackColor, { texture });
      bufferSet.drawIndexed(this.gl.TRIANGLES, surface.faces, 3 * firstFace, 3 * faceCount);
      firstFace += faceCount;
    }
  }

  #drawOverlay(shape, overlay, color) {
    const { gl } = this;
    const { faces, pointIndices, clippedIndices, clippedWeights } = overlay;
    this.#setMaterial(color, { opacity: OVERLAY_OPACITY });
    this.#getBufferSet(shape).bindAttributes(this.#pointAttributes);
    this.#getBufferSet(overlay).drawIndexed(shape.cloud ? gl.POINTS : gl.TRIANGLES, pointIndices ?? faces);
    if (clippedIndices) {
      this.#getBufferSet(clippedIndices, clippedIndices, clippedWeights).bindAttributes(this.#pointAttributes);
      gl.drawArrays(gl.TRIANGLES, 0, clippedIndices.length / 3);
    }
  }
}

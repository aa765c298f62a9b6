// The displayed shape: its current points, their normals, and ray picking. layers.py builds its arrays.
// Arrays are flat, with three values for each point, face or color. The inner loops allocate nothing.

/**
 * @typedef {object} Surface The faces in drawing order, with their vertices duplicated along UV seams.
 * @property {Uint32Array} pointIndices For each vertex, the point of the shape that it displays.
 * @property {Uint32Array} faces Indices of those vertices, sorted by material.
 * @property {Float32Array} [uvs] Two values for each vertex.
 * @property {Uint8Array[]} images PNG or JPEG files.
 * @property {{faceCount: number, color: ?number[], imageIndex: ?number}[]} materialGroups Runs of `faces`.
 */

/**
 * @typedef {object} Overlay The part of the shape that an item selects.
 * @property {Uint32Array} faces Point indices of the fully selected faces.
 * @property {Uint32Array} [clippedIndices] For each corner of a triangle that covers part of a face, the three
 *   point indices of that face.
 * @property {Float32Array} [clippedWeights] The barycentric weights of those corners.
 * @property {Uint32Array} [pointIndices] The selected points of a cloud.
 */

/** How far behind the picked surface an overlay still counts as hit, in normalized coordinates. */
const OVERLAY_PICK_TOLERANCE = 1e-4;

/**
 * Select or interpolate rows of three values.
 * @param {Float32Array | Uint8Array} values
 * @param {ArrayLike<number>} indices The rows to read.
 * @param {Float32Array} [weights] One for each index. With them, an output row is a weighted sum of three rows.
 * @returns An array of the same type as `values`.
 */
export function gatherRows(values, indices, weights) {
  const indicesPerRow = weights ? 3 : 1;
  const rows = new values.constructor((3 * indices.length) / indicesPerRow);
  for (let k = 0; k < indices.length; k++) {
    const outputOffset = 3 * ((k / indicesPerRow) | 0);
    const inputOffset = 3 * indices[k];
    const weight = weights ? weights[k] : 1;
    rows[outputOffset] += weight * values[inputOffset];
    rows[outputOffset + 1] += weight * values[inputOffset + 1];
    rows[outputOffset + 2] += weight * values[inputOffset + 2];
  }
  return rows;
}

/**
 * Find the nearest intersection of a ray with triangles, by the Möller-Trumbore algorithm.
 * @param {Float32Array} points
 * @param {?ArrayLike<number>} faces With null, every three consecutive points form a triangle.
 * @param {{origin: number[], direction: number[]}} ray
 * @returns {?{distance: number, vertexIndices: number[], barycentricWeights: number[]}}
 */
function castRay(points, faces, { origin: [ox, oy, oz], direction: [dx, dy, dz] }) {
  let nearestHit = null;
  const cornerCount = faces ? faces.length : points.length / 3;
  for (let corner = 0; corner < cornerCount; corner += 3) {
    const a = 3 * (faces ? faces[corner] : corner);
    const b = 3 * (faces ? faces[corner + 1] : corner + 1);
    const c = 3 * (faces ? faces[corner + 2] : corner + 2);
    // The edges e1 = b - a and e2 = c - a, the offset s = origin - a, and p = direction x e2.
    const e1x = points[b] - points[a], e1y = points[b + 1] - points[a + 1], e1z = points[b + 2] - points[a + 2];
    const e2x = points[c] - points[a], e2y = points[c + 1] - points[a + 1], e2z = points[c + 2] - points[a + 2];
    const sx = ox - points[a], sy = oy - points[a + 1], sz = oz - points[a + 2];
    const px = dy * e2z - dz * e2y, py = dz * e2x - dx * e2z, pz = dx * e2y - dy * e2x;
    const inverseDeterminant = 1 / (e1x * px + e1y * py + e1z * pz);
    const u = inverseDeterminant * (sx * px + sy * py + sz * pz);
    if (!(u >= 0 && u <= 1)) continue; // also rejects NaN
    // q = s x e1.
    const qx = sy * e1z - sz * e1y, qy = sz * e1x - sx * e1z, qz = sx * e1y - sy * e1x;
    const v = inverseDeterminant * (dx * qx + dy * qy + dz * qz);
    const distance = inverseDeterminant * (e2x * qx + e2y * qy + e2z * qz);
    const isHit = v >= 0 && u + v <= 1 && distance > 0;
    if (isHit && (!nearestHit || distance < nearestHit.distance)) {
      nearestHit = { distance, vertexIndices: [a / 3, b / 3, c / 3], barycentricWeights: [1 - u - v, u, v] };
    }
  }
  return nearestHit;
}

export class Shape {
  /** @type {Record<number, Overlay>} By item key. */
  overlays = {};
  isRestPose = false;

  /**
   * @param {object} layers The `shape` message, whose fields become properties.
   * @param {Float32Array} layers.restPoints The vertices of the surface, followed by the points of a cloud.
   * @param {Uint32Array} layers.faces Point indices, for picking and for normals.
   * @param {Uint32Array} layers.normalIndices For each point, the point whose normal shades it.
   * @param {?Uint8Array} layers.colors RGB for each point.
   * @param {number[][]} layers.bounds [min, max] at rest.
   * @param {{colormap: number[][], label: string}} layers.colorScale Of the error map, with RGB in [0, 1].
   * @param {Surface} [layers.surface] Present unless the shape is a cloud.
   * @param {{pointIndices: Uint32Array, pointSize: number}} [layers.cloud] Present for a cloud.
   */
  constructor(layers) {
    Object.assign(this, layers);
    this.posedPoints = layers.restPoints;
  }

  get points() {
    return this.isRestPose ? this.restPoints : this.posedPoints;
  }

  /** Return the area-weighted normal of each point, without normalization. */
  computeNormals() {
    const { points, faces, normalIndices } = this;
    const sums = new Float32Array(points.length);
    for (let firstCorner = 0; firstCorner < faces.length; firstCorner += 3) {
      const a = 3 * faces[firstCorner], b = 3 * faces[firstCorner + 1], c = 3 * faces[firstCorner + 2];
      const e1x = points[b] - points[a], e1y = points[b + 1] - points[a + 1], e1z = points[b + 2] - points[a + 2];
      const e2x = points[c] - points[a], e2y = points[c + 1] - points[a + 1], e2z = points[c + 2] - points[a + 2];
      const nx = e1y * e2z - e1z * e2y, ny = e1z * e2x - e1x * e2z, nz = e1x * e2y - e1y * e2x;
      for (let corner = firstCorner; corner < firstCorner + 3; corner++) {
        const offset = 3 * normalIndices[faces[corner]];
        sums[offset] += nx;
        sums[offset + 1] += ny;
        sums[offset + 2] += nz;
      }
    }
    return gatherRows(sums, normalIndices);
  }

  /** Return the bounding box [min, max] of the faces in the current pose. */
  computeBounds() {
    const { points } = this;
    const min = Array(3).fill(Infinity);
    const max = Array(3).fill(-Infinity);
    for (const pointIndex of this.faces) {
      for (let axis = 0; axis < 3; axis++) {
        min[axis] = Math.min(min[axis], points[3 * pointIndex + axis]);
        max[axis] = Math.max(max[axis], points[3 * pointIndex + axis]);
      }
    }
    return [min, max];
  }

  /** Return the distance along `ray` to the overlay of the item `itemKey`, even if occluded, or Infinity. */
  computeOverlayDistance(itemKey, ray) {
    const { faces = [], clippedIndices = [], clippedWeights } = this.overlays[itemKey] ?? {};
    const faceHit = castRay(this.points, faces, ray);
    const clippedHit = castRay(gatherRows(this.points, clippedIndices, clippedWeights), null, ray);
    return Math.min(faceHit?.distance ?? Infinity, clippedHit?.distance ?? Infinity);
  }

  /** Return the result of `castRay` on the shape, with the `itemKeys` of the overlays at the hit, or null. */
  intersectRay(ray) {
    const hit = castRay(this.points, this.faces, ray);
    if (!hit) return null;
    const itemKeys = Object.keys(this.overlays)
      .map(Number)
      .filter((key) => this.computeOverlayDistance(key, ray) < hit.distance + OVERLAY_PICK_TOLERANCE);
    return { ...hit, itemKeys };
  }
}

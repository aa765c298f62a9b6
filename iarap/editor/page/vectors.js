// Arithmetic on vectors, which are plain arrays. `dot` and `cross` need three components.

export const AXES = [[1, 0, 0], [0, 1, 0], [0, 0, 1]];

export const scale = (vector, factor) => vector.map((value) => value * factor);
/** Return `a + factor * b`. */
export const add = (a, b, factor = 1) => a.map((value, index) => value + factor * b[index]);
export const subtract = (a, b) => add(a, b, -1);
export const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
export const cross = (a, b) => [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]];
export const normalize = (vector) => scale(vector, 1 / Math.hypot(...vector));
export const computeDistance = (a, b) => Math.hypot(...subtract(a, b));
export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

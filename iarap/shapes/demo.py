"""The input of `iarap demo`: a procedural humanoid with its arms at its sides, and handles that pose it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iarap.geometry.arrays import Array, compute_norms
from iarap.geometry.isosurface import extract_zero_set
from iarap.geometry.mesh.core import Mesh

SYMMETRY_SMOOTHING = 0.01  # rounds the crease that mirroring leaves in the plane x = 0
SMOOTH_UNION_WIDTH = 0.011
SHOULDER_HEIGHTS = (1.25, 1.35)  # the range of y over which the arms start to blend with the body
FIGURE_BOUNDS = np.array([[-0.35, -0.05, -0.2], [0.35, 1.85, 0.25]])


class Capsule(NamedTuple):
    """A segment with a linearly varying radius, together with its mirror image in the plane x = 0."""

    start: Sequence[float]
    end: Sequence[float]
    start_radius: float
    end_radius: float

    def compute_distance(self, points: Array) -> Array:
        """Return the approximate signed distance (N,) of `points` (N, 3)."""
        offsets = np.c_[np.hypot(points[:, 0], SYMMETRY_SMOOTHING), points[:, 1:]] - self.start
        axis = np.subtract(self.end, self.start)
        fractions = (np.einsum("ni,i->n", offsets, axis) / axis.dot(axis)).clip(0, 1)
        axis_distances = compute_norms(offsets - fractions[:, None] * axis)
        return axis_distances - self.start_radius - fractions * (self.end_radius - self.start_radius)


BODY_CAPSULES = {
    "head": Capsule((0.00, 1.60, 0.01), (0.00, 1.66, 0.00), 0.105, 0.115),
    "nose": Capsule((0.00, 1.62, 0.10), (0.00, 1.60, 0.14), 0.020, 0.014),
    "neck": Capsule((0.00, 1.40, 0.00), (0.00, 1.54, 0.00), 0.050, 0.045),
    "chest": Capsule((0.04, 1.29, 0.00), (0.03, 1.03, 0.00), 0.110, 0.085),
    "shoulder": Capsule((0.05, 1.37, 0.00), (0.19, 1.36, 0.00), 0.050, 0.045),
    "hips": Capsule((0.03, 1.03, 0.00), (0.06, 0.92, 0.00), 0.085, 0.100),
    "thigh": Capsule((0.095, 0.87, 0.00), (0.105, 0.50, 0.025), 0.078, 0.048),
    "shin": Capsule((0.105, 0.47, 0.02), (0.11, 0.09, -0.01), 0.049, 0.032),
    "foot": Capsule((0.11, 0.045, -0.02), (0.13, 0.035, 0.14), 0.042, 0.033),
}
ARM_CAPSULES = {
    "upper arm": Capsule((0.21, 1.35, 0.00), (0.235, 1.10, -0.025), 0.050, 0.036),
    "forearm": Capsule((0.235, 1.07, -0.025), (0.245, 0.84, 0.025), 0.037, 0.024),
    "hand": Capsule((0.247, 0.79, 0.035), (0.247, 0.73, 0.045), 0.034, 0.026),
    "thumb": Capsule((0.245, 0.81, 0.05), (0.24, 0.77, 0.10), 0.016, 0.012),
}

# `iarap demo` compares this text with existing files, so even its comments must not change.
HANDLES_YAML = """\
# A handle without a motion is pinned. Lengths are in the mesh's own units.
handles:
  - name: standing foot
    select: {box: [[-0.3, -0.1, -0.2], [0, 0.08, 0.3]]}
  - name: body
    select: {box: [[-0.1, 0.97, -0.2], [0.1, 1.3, 0.2]]}
  - name: waving hand
    select: {around: {point: [0.247, 0.7, 0.05], distance: 0.14}}  # along the surface, so not the thigh
    rotate: {axis: [0, 0, 1], degrees: 165, about: [0.245, 0.84, 0.025]}
    translate: [0.275, 0.685, 0]
  - name: lifted foot
    select: {box: [[0, -0.1, -0.2], [0.3, 0.08, 0.3]]}
    rotate: {axis: [1, 0, 0], degrees: 20, about: [0.11, 0.09, -0.01]}
    translate: [0, 0.19, 0.165]
# Optional: it bends here, and hardly elsewhere. Without them, it goes by the limbs' proportions.
joints:
  - {name: shoulder, center: [0.2, 1.35, 0], radius: 0.08}
  - {name: elbow, center: [0.235, 1.09, -0.025], radius: 0.07}
  - {name: hip, center: [0.095, 0.88, 0], radius: 0.11}
  - {name: knee, center: [0.105, 0.49, 0.022]}
"""


def compute_smooth_union(distances: Sequence[Array], width: float | Array = SMOOTH_UNION_WIDTH) -> Array:
    """Return the smooth minimum (N,) of several signed `distances` (N,), which blends them over `width`."""
    return -width * np.logaddexp.reduce(-np.array(distances) / width)


def compute_figure_distance(points: Array) -> Array:
    """Return the approximate signed distance (N,) of `points` (N, 3) from the humanoid."""
    body = compute_smooth_union([capsule.compute_distance(points) for capsule in BODY_CAPSULES.values()])
    arms = compute_smooth_union([capsule.compute_distance(points) for capsule in ARM_CAPSULES.values()])
    # The arms blend with the body only at the shoulders, so that the hands stay separate from the thighs.
    widths = np.interp(points[:, 1], SHOULDER_HEIGHTS, [0.1 * SMOOTH_UNION_WIDTH, SMOOTH_UNION_WIDTH])
    return compute_smooth_union([body, arms], widths)


def build_figure_mesh(resolution: int = 192) -> Mesh:
    """Extract the humanoid's surface on a grid of the given `resolution`."""
    return extract_zero_set(compute_figure_distance, FIGURE_BOUNDS, resolution)

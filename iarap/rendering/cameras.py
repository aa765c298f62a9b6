"""Orthographic cameras, and the automatic choice of a viewing direction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Literal, Self

import numpy as np

from iarap.geometry.arrays import Array, subsample_rows
from iarap.geometry.bounds import compute_bounds
from iarap.settings import Range

Axis = Literal["x", "y", "z", "-x", "-y", "-z"]

# For each up axis, the directions that point right, up and toward the viewer at zero azimuth and elevation.
BASES_BY_UP_AXIS = {
    "x": ((0, -1, 0), (1, 0, 0), (0, 0, 1)),
    "y": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "z": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-x": ((0, 1, 0), (-1, 0, 0), (0, 0, 1)),
    "-y": ((-1, 0, 0), (0, -1, 0), (0, 0, 1)),
    "-z": ((-1, 0, 0), (0, 0, -1), (0, -1, 0)),
}
CANDIDATE_AZIMUTHS = range(20, 380, 45)  # in degrees
CANDIDATE_ELEVATIONS = (12, 50)  # in degrees
SCORING_SAMPLE_COUNT = 4000  # the maximum number of points per set from which a view is scored
VIEW_MARGIN_FACTOR = 1.12  # the ratio of the view's width to the projected extent of the points


@dataclass(frozen=True)
class View:
    """The viewing direction of rendered images. A field that is None is chosen from the shape."""

    up: Annotated[Axis | None, "the axis that points up in images; null: inferred"] = None
    azimuth: Annotated[float | None, Range(-360, 360), "degrees around the up axis; null: automatic"] = None
    elevation: Annotated[float | None, Range(-90, 90), "degrees above the horizon; null: automatic"] = None

    def apply_defaults(self, defaults: Self) -> Self:
        """Return this view with each None replaced by the value in `defaults`."""
        return replace(defaults, **{name: value for name, value in vars(self).items() if value is not None})


AUTOMATIC_VIEW = View()


def _build_view_axes(azimuth: float, elevation: float, up_axis: str) -> Array:
    """Return the camera axes (3, 3) for an `azimuth` and an `elevation` in degrees."""
    yaw, pitch = np.radians([azimuth, elevation])
    backward = np.array([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])
    right = np.array([np.cos(yaw), 0, -np.sin(yaw)])
    return np.stack([right, np.cross(backward, right), backward]) @ np.array(BASES_BY_UP_AXIS[up_axis])


def _project_vectors(axes: Array, vectors: Array) -> Array:
    """Return the coordinates (N, K) of `vectors` (N, 3) along `axes` (K, 3)."""
    return np.einsum("ij,nj->ni", axes, vectors)


def _compute_screen_moments(vectors: Array, axes: Array) -> Array:
    """Return the second moments (2, 2) of `vectors` (N, 3) on the screen `axes`, per total squared norm."""
    projected = _project_vectors(axes[:2], vectors)
    return np.einsum("ni,nj->ij", projected, projected) / max(np.square(vectors).sum(), 1e-300)


@dataclass(frozen=True)
class Camera:
    """An orthographic camera with a square view."""

    axes: Array  # (3, 3) rows that point right, up and toward the viewer
    center: Array  # (3,) in coordinates along `axes`
    view_width: float

    @classmethod
    def from_best_view(
        cls,
        point_sets: Sequence[Array],
        displacements: Array | None = None,
        view: View = AUTOMATIC_VIEW,
        front: Array | None = None,
    ) -> Self:
        """Choose the camera that maximizes the projected area and the visible motion.

        Args:
            point_sets: Arrays (N, 3), all of which must be in view.
            displacements: (M, 3) motion vectors, which should be parallel to the screen.
            view: The angles and the up axis that are fixed.
            front: (3,) the direction that selects between two opposite views. If it is None, the view nearer
                to zero azimuth is selected.
        """
        points = np.vstack([subsample_rows(point_set, SCORING_SAMPLE_COUNT) for point_set in point_sets])
        offsets = points - points.mean(0)
        up_axis = view.up or "y"
        azimuths = CANDIDATE_AZIMUTHS if view.azimuth is None else [view.azimuth]
        elevations = CANDIDATE_ELEVATIONS if view.elevation is None else [view.elevation]

        def score_view(angles: tuple[float, float]) -> float:
            azimuth, elevation = angles
            axes = _build_view_axes(azimuth, elevation, up_axis)
            area = np.sqrt(max(np.linalg.det(_compute_screen_moments(offsets, axes)), 0))
            motion_factor = 1.0
            if displacements is not None:
                motion_factor = 0.5 + np.trace(_compute_screen_moments(displacements, axes))
            front_factor = 1 + 0.05 * np.cos(np.radians(azimuth))
            if front is not None:
                front_factor += 0.15 * axes[2] @ front
            elevation_factor = 0.75 if elevation > 30 else 1
            return float(area * motion_factor * front_factor * elevation_factor)

        azimuth, elevation = max(product(azimuths, elevations), key=score_view)
        return cls.from_axes(point_sets, _build_view_axes(azimuth, elevation, up_axis))

    @classmethod
    def from_axes(cls, point_sets: Sequence[Array], axes: Array) -> Self:
        """Build the camera with the given `axes` (3, 3) whose view contains all `point_sets`, each (N, 3)."""
        set_bounds = [compute_bounds(_project_vectors(axes, points)) for points in point_sets]
        bounds = compute_bounds(np.vstack(set_bounds))
        extent = float(np.ptp(bounds, axis=0)[:2].max())
        return cls(axes, bounds.mean(0), VIEW_MARGIN_FACTOR * extent)

    def project_points(self, points: Array, resolution: int) -> Array:
        """Project `points` (N, 3) to an image of `resolution` x `resolution` pixels.

        Returns:
            (N, 3) column, row and depth, all in pixels. Depth increases toward the viewer.
        """
        coordinates = (_project_vectors(self.axes, points) - self.center) * (resolution / self.view_width)
        return coordinates * [1, -1, 1] + [resolution / 2, resolution / 2, 0]

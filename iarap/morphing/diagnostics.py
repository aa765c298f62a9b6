"""The measurements that a morph run stores for comparison plots (the supplement's Figures 5, 7, 8 and 13)."""

import io
import zipfile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from iarap.errors import InputError
from iarap.formats.atomic import read_bytes, write_file_atomically
from iarap.geometry.arrays import Array
from iarap.morphing.endpoints import MorphEndpoints
from iarap.morphing.equations import append_time_coordinate, compute_spatial_gradient_norms
from iarap.morphing.losses import FieldSamples, ResidualLoss
from iarap.morphing.morph import select_frame_indices
from iarap.morphing.motions import NetworkMotion
from iarap.morphing.result import MorphResult

DIAGNOSTICS_FILE = "diagnostics.npz"
MAX_DIAGNOSTICS_BYTES = 1 << 28
GRADIENT_NORM_BIN_EDGES = np.linspace(0, 3, 61)  # the last bin also counts all larger values

MAX_DIAGNOSTIC_FRAMES = 5
THUMBNAIL_SIZE = 240  # pixels
SLICE_RESOLUTION = 96  # samples along the longest axis of the domain
HISTOGRAM_SAMPLE_COUNT = 16_000


class MorphDiagnostics(NamedTuple):
    """Thumbnails of T frames, and the learned field f at their times, in normalized coordinates.

    The field names are the keys in the stored file. A field is None if the model does not define its
    quantity.
    """

    times: Array  # (T,)
    thumbnails: Array  # (T, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8
    histogram: Array | None = None  # the fraction of spacetime in each bin of GRADIENT_NORM_BIN_EDGES
    values: Array | None = None  # (T, X, Y) f on a slice with square cells
    slopes: Array | None = None  # (T, X, Y) |grad f| on the slice
    residuals: Array | None = None  # (T, X, Y) level-set residual on the slice

    def save_npz(self, path: Path) -> None:
        """Write the arrays that are not None to `path`."""
        arrays = {name: array for name, array in self._asdict().items() if array is not None}
        with write_file_atomically(path) as temporary_path:
            np.savez_compressed(temporary_path, allow_pickle=False, **arrays)

    @classmethod
    def from_npz(cls, path: Path) -> Self:
        """Read the file at `path`, in the format of `save_npz`."""
        try:
            with np.load(io.BytesIO(read_bytes(path, MAX_DIAGNOSTICS_BYTES))) as arrays:
                return cls(**arrays)
        except ValueError, TypeError, EOFError, zipfile.BadZipFile:
            raise InputError(
                f"{path}: cannot be read as an NPZ archive of morph diagnostics. "
                "Delete it, or resume the run to write it again."
            ) from None


def build_slice_grid(endpoints: MorphEndpoints) -> Tensor:
    """Build a grid (X, Y, D) on the coordinate plane with the largest cross sections of both `endpoints`.

    The plane passes through the origin, which is the centroid of both solids.
    """
    spacing = float(np.ptp(endpoints.bounds, axis=0).max()) / (SLICE_RESOLUTION - 1)
    axis_coordinates = [np.arange(lower, upper + spacing / 2, spacing) for lower, upper in endpoints.bounds.T]

    def build_plane(normal_axis: int) -> Tensor:
        coordinates = [
            np.zeros(1) if axis == normal_axis else values for axis, values in enumerate(axis_coordinates)
        ]
        points = np.stack(np.meshgrid(*coordinates, indexing="ij"), -1).squeeze()
        return torch.from_numpy(points).to(endpoints.domain_bounds)

    def compute_cross_section_score(plane: Tensor) -> int:
        points = plane.flatten(0, 1)
        source_count = int((endpoints.interpolate_distances(0, points) < 0).sum())
        target_count = int((endpoints.interpolate_distances(1, points) < 0).sum())
        return (1 + source_count) * (1 + target_count)

    normal_axes = (2, 1, 0) if endpoints.dimensions == 3 else (2,)
    return max(map(build_plane, normal_axes), key=compute_cross_section_score)


def _evaluate_field_quantities(
    motion: NetworkMotion, endpoints: MorphEndpoints, loss: Any, events: Array
) -> Array:
    """Evaluate the field f of `motion` at `events` (N, D + 1).

    Returns:
        The columns (N, 2) f and |grad f|, with the residual as a third column if `loss` defines one.
    """

    def evaluate_chunk(chunk: Tensor) -> Tensor:
        with torch.enable_grad():
            values, gradients = motion.evaluate_with_gradient(chunk, endpoints)
        samples = FieldSamples(chunk, values.detach(), gradients.detach())
        columns = [samples.values, compute_spatial_gradient_norms(samples.gradients)]
        if isinstance(loss, ResidualLoss):
            columns.append(loss.compute_level_set_residual(motion, samples, endpoints))
        return torch.stack(columns, 1)

    return motion.apply_function_in_chunks(evaluate_chunk, events)


def _compute_gradient_norm_histogram(motion: NetworkMotion, endpoints: MorphEndpoints) -> Array:
    """Compute the fraction of uniform spacetime samples in each bin of `GRADIENT_NORM_BIN_EDGES`."""
    lower, upper = np.c_[endpoints.bounds, [0, 1]]
    events = np.random.default_rng(0).uniform(lower, upper, (HISTOGRAM_SAMPLE_COUNT, len(lower)))
    gradient_norms = _evaluate_field_quantities(motion, endpoints, None, events.astype(np.float32))[:, 1]
    counts, _ = np.histogram(gradient_norms.clip(max=GRADIENT_NORM_BIN_EDGES[-1]), GRADIENT_NORM_BIN_EDGES)
    return counts / HISTOGRAM_SAMPLE_COUNT


def compute_morph_diagnostics(result: MorphResult, loss: Any) -> MorphDiagnostics:
    """Compute the diagnostics of evenly spaced frames of `result`.

    `loss` defines the level-set residual, and may be None.
    """
    frame_indices = select_frame_indices(len(result.frames), MAX_DIAGNOSTIC_FRAMES)
    times = np.array([result.frames[index].time for index in frame_indices])
    images = [result.frame_images[index].resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for index in frame_indices]
    thumbnails = np.stack([np.asarray(image) for image in images])
    motion = getattr(result.morph, "motion", None)
    if not isinstance(motion, NetworkMotion):
        return MorphDiagnostics(times, thumbnails)

    endpoints = result.morph.endpoints
    slice_grid = build_slice_grid(endpoints)
    events = torch.cat([append_time_coordinate(slice_grid.flatten(0, 1), time) for time in times.tolist()])
    measurements = _evaluate_field_quantities(motion, endpoints, loss, events.cpu().numpy())
    slices = measurements.T.reshape(-1, len(times), *slice_grid.shape[:2])
    return MorphDiagnostics(times, thumbnails, _compute_gradient_norm_histogram(motion, endpoints), *slices)

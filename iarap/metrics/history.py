"""The error columns of a job's history, and the names under which loggers show its columns."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from iarap.geometry.arrays import Array
from iarap.geometry.mesh.core import Mesh
from iarap.metrics.distortion import compute_distortion

# Metric name -> history column. The suffix distinguishes an error from a loss term such as `area`.
ERROR_COLUMNS = {name: f"{name}_error" for name in ("volume", "area", "edge", "angle", "strain")}
ERROR_COLUMNS |= {name: name for name in ("handle_mean", "handle_max")}
# History column -> name in a logger.
LOGGED_NAMES = {column: f"error/{name}" for name, column in ERROR_COLUMNS.items()}
LOGGED_NAMES |= {name: f"train/{name}" for name in ("loss", "lr", "change")}
ERROR_PROXY_FACE_COUNT = 6000  # of the decimated mesh on which the errors of a history are measured
SOLVER_MEASUREMENT_COUNT = 14  # the maximum number of a solver's iterations that are measured


def get_logged_name(column: str) -> str:
    """Return the logger's name for a history `column`. A column not in `LOGGED_NAMES` is a loss term."""
    return LOGGED_NAMES.get(column, f"loss/{column}")


def build_error_columns(errors: Mapping[str, float | None]) -> dict[str, float]:
    """Return `errors` keyed by history column name, without the entries whose value is None."""
    return {
        column: value for name, column in ERROR_COLUMNS.items() if (value := errors.get(name)) is not None
    }


def _select_measured_rows(row_count: int) -> Iterable[int]:
    """Return at most `SOLVER_MEASUREMENT_COUNT` row indices below `row_count`, spaced quadratically."""
    if row_count <= SOLVER_MEASUREMENT_COUNT:
        return range(row_count)
    positions = np.linspace(1, np.sqrt(row_count), SOLVER_MEASUREMENT_COUNT) ** 2
    return {round(position) - 1 for position in positions}


def add_error_columns(rows: list[dict[str, float]], rest: Mesh, get_vertices: Callable[[int], Array]) -> None:
    """Add the distortion errors in place to a quadratically spaced subset of a solver's history `rows`.

    `get_vertices(index)` returns the posed vertices (V, 3) of the `rest` mesh at that row.
    """
    if not len(rest.faces):
        return
    for index in _select_measured_rows(len(rows)):
        rows[index] |= build_error_columns(compute_distortion(rest, get_vertices(index)))

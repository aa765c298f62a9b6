"""Printing the metrics, notes, paths and warnings of a finished command."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from iarap.evaluation.labels import METRIC_LABELS, format_number

if TYPE_CHECKING:
    from iarap.results import Result

DEFECT_EXIT_STATUS = 3
# If one of these metrics is true, the command exits with DEFECT_EXIT_STATUS.
FAILURE_METRIC_KEYS = ("unmet", "torn", "separated")
# These metrics are not printed for a pose.
HIDDEN_METRIC_KEYS = ("strain", "patch_error_mean", "patch_error_max", "off_level")
REDIRECTED_OUTPUT_WIDTH = 240  # in characters, if stdout is not a terminal


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` without interpreting Rich markup. A `header` of empty strings is omitted."""
    columns = [Column(Text(name)) for name in header]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else REDIRECTED_OUTPUT_WIDTH).print(table)


def print_written_paths(paths: Iterable[Path], notes: Iterable[str] = ()) -> None:
    """Print a line for each of `notes`, and then for each of `paths`."""
    for note in notes:
        print(f"Note: {note}")
    for path in paths:
        print(f"Wrote {path}")


def _format_metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the label and the formatted value of each of `metrics` that is printed."""
    is_pose = "angle" in metrics
    rows = []
    for key, label in METRIC_LABELS.items():
        if key not in metrics or (is_pose and key in HIDDEN_METRIC_KEYS):
            continue
        text = "none: the mesh is open" if metrics[key] is None else format_number(metrics[key])
        if key == "stretch_max" and text != "1":
            text += f" near {metrics['stretch_at']}"
        rows.append((label, text))
    return rows


def print_result(result: Result) -> None:
    """Print the metrics, paths and warnings of `result`, and exit if it has one of `FAILURE_METRIC_KEYS`."""
    print_table(("", ""), _format_metric_rows(result.metrics))
    print_written_paths(result.written_paths, result.notes)
    for warning in (result.warning or "").splitlines():
        print(f"iarap: {warning}", file=sys.stderr)
    if any(result.metrics.get(key) for key in FAILURE_METRIC_KEYS):
        raise SystemExit(DEFECT_EXIT_STATUS)

"""Run `iarap deform` on every task in a directory, sequentially, and print the errors and wall times."""

import argparse
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from common import IARAP_COMMAND, measure_command, print_header, print_row

from iarap.config.tasks import find_task_files, list_tasks
from iarap.evaluation.labels import METRIC_LABELS

METRICS = ("volume", "area", "edge", "angle", "strain", "handle_mean", "handle_max")


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of those `values` that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a directory with SHAPE/rest.ply and SHAPE/TASK.yaml")
    parser.add_argument("overrides", nargs="*", help="config overrides, such as preset=best")
    parser.add_argument("--shape", default="rest.ply", help="the file name in each SHAPE, such as field.pt")
    parser.add_argument("--runs", type=Path, help="a directory in which to keep the run directories")
    arguments = parser.parse_args()
    print_header("Task", *(METRIC_LABELS[name] for name in METRICS), "Wall time (s)")
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for task in list_tasks(arguments.tasks):
            run_directory = Path(arguments.runs or temporary_directory, task)
            input_paths = find_task_files(arguments.tasks, task, [arguments.shape])
            options = ("-o", Path(temporary_directory, "posed.ply"), "--run", run_directory)
            usage = measure_command(*IARAP_COMMAND, "deform", *input_paths, *options, *arguments.overrides)
            metrics = json.loads((run_directory / "metrics.json").read_text())
            row = [*(metrics[name] for name in METRICS), usage.seconds]
            print_row(f"{task} (unmet)" if metrics["unmet"] else task, *row)
            rows.append(row)
    print_row("Mean", *map(compute_mean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()

"""Utilities for the benchmarks: measuring subprocesses, printing tables and generating input meshes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
IARAP_COMMAND = (sys.executable, "-m", "iarap")
WORM_SCRIPT = Path(__file__).with_name("worm.py")
SUCCESS_EXIT_CODES = (0, 3)  # 3 means that the output was written, but with unmet handles


class ResourceUsage(NamedTuple):
    seconds: float
    peak_memory_gb: float


def measure_command(*command: object, working_directory: Path | None = None) -> ResourceUsage:
    """Run `command` in a new process, and return its wall time and peak memory.

    A child's peak memory includes that of its parent, so the calling script must use little memory.
    """
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=working_directory)
        _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) not in SUCCESS_EXIT_CODES:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()}")
    rss_units_per_gb = 1e9 if sys.platform == "darwin" else 1e6
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss / rss_units_per_gb)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(format_cell, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


def make_worm(directory: Path, vertex_count: int, suffix: str = ".ply") -> tuple[Path, Path]:
    """Write the mesh of `worm.py` and its handle file into `directory`, and return both paths."""
    mesh_path = directory / f"worm_{vertex_count}{suffix}"
    if not mesh_path.exists():
        measure_command(sys.executable, WORM_SCRIPT, vertex_count, mesh_path)
    return mesh_path, directory / "worm.yaml"

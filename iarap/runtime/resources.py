"""Measurement of a job's time and memory, and recognition of exhausted memory or disk space."""

import errno
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self

import psutil

from iarap.errors import DISK_FULL_ERRNOS, IarapError, OutOfMemoryError, build_write_error

if TYPE_CHECKING:
    import torch

POLL_INTERVAL_SECONDS = 0.05
# On the CPU, torch raises a plain RuntimeError, which only its message identifies.
CPU_ALLOCATION_ERROR_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc")
OUT_OF_MEMORY_REMEDY = "Close other programs, or lower a setting such as resolution, subdivide or data.pool."


class ResourceMonitor:
    """A context that measures the wall time and the peak memory of one job.

    Memory is polled, because the process's high-water mark would include the earlier jobs of a sweep.

    Args:
        device: On a CUDA device, its peak memory is measured too.
        include_children: Whether to count child processes that start later, such as DDP workers.
    """

    def __init__(self, device: torch.device, include_children: bool = False) -> None:
        self.device = device
        self.start_time = time.monotonic()
        self._process = psutil.Process()
        self._earlier_children = set(self._process.children()) if include_children else None
        self._peak_bytes = 0
        self._peak_gpu_bytes = 0
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        import torch

        if self.device.type == "cuda" and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)
        self._peak_bytes = self.measure_memory()
        threading.Thread(target=self._poll_memory, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def measure_memory(self) -> int:
        """Return the current resident set size in bytes, including that of the counted child processes."""
        byte_count = self._process.memory_info().rss
        if self._earlier_children is not None:
            for child in set(self._process.children()) - self._earlier_children:
                with suppress(psutil.Error):  # the child has just exited
                    byte_count += child.memory_info().rss
        return byte_count

    def _poll_memory(self) -> None:
        while not self._stopped.wait(POLL_INTERVAL_SECONDS):
            self._peak_bytes = max(self._peak_bytes, self.measure_memory())

    @contextmanager
    def exclude_elapsed_time(self) -> Iterator[None]:
        """Exclude the duration of the context from the measured wall time."""
        entry_time = time.monotonic()
        yield
        self.start_time += time.monotonic() - entry_time

    def add_previous_run_time(self, seconds: float) -> None:
        """Add `seconds`, the job's duration before it was resumed, to the measured wall time."""
        self.start_time -= seconds

    def add_gpu_peak(self, byte_count: int) -> None:
        """Update the peak GPU memory with `byte_count`, the peak of the job's other processes."""
        self._peak_gpu_bytes = max(self._peak_gpu_bytes, byte_count)

    def get_metrics(self) -> dict[str, float]:
        """Return `seconds`, `peak_gb` and, on a CUDA device, `peak_gpu_gb`."""
        import torch

        metrics = {"seconds": time.monotonic() - self.start_time, "peak_gb": self._peak_bytes / 1e9}
        if self.device.type == "cuda":
            peak_bytes = max(torch.cuda.max_memory_allocated(self.device), self._peak_gpu_bytes)
            metrics["peak_gpu_gb"] = peak_bytes / 1e9
        return metrics


def _classify_memory_error(error: BaseException) -> OutOfMemoryError | None:
    """Return the user-facing error if `error` is a failed memory allocation, and otherwise None."""
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    is_torch_cpu_error = isinstance(error, RuntimeError) and any(
        message in str(error) for message in CPU_ALLOCATION_ERROR_MESSAGES
    )
    if isinstance(error, MemoryError) or is_enomem or is_torch_cpu_error:
        return OutOfMemoryError(f"The machine ran out of memory. {OUT_OF_MEMORY_REMEDY}")
    if isinstance(error, RuntimeError):
        import torch

        if isinstance(error, torch.OutOfMemoryError):
            return OutOfMemoryError(f"The GPU ran out of memory. {OUT_OF_MEMORY_REMEDY} Or set trainer=cpu.")
    return None


def classify_error(error: BaseException) -> IarapError | None:
    """Return the user-facing error for `error`, or None if `error` is an internal error.

    The whole exception chain is searched, because exhausted memory or disk space can cause another error.
    """
    is_user_facing = isinstance(error, IarapError)
    cause: BaseException | None = error
    while cause:
        if memory_error := _classify_memory_error(cause):
            return memory_error
        if isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS and not is_user_facing:
            return build_write_error(cause.filename or "A file", cause)
        cause = cause.__context__
    return error if isinstance(error, IarapError) else None

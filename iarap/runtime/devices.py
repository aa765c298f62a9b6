"""Detection of usable GPUs, and their exclusive allocation to the jobs of one user."""

import getpass
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout

UNSUPPORTED_GPU_MESSAGE = (
    "This build of torch cannot use the GPU, because the driver or the GPU architecture is too old."
)
LOCK_POLL_INTERVAL_SECONDS = 0.2
_PROCESS_LIFETIME_LOCKS = ExitStack()  # never closed: its locks are released when the process exits


def _get_min_compute_capability() -> tuple[int, int] | None:
    """Return the lowest CUDA compute capability that torch has kernels for, or None if it lists none."""
    if not torch.version.cuda:
        return None
    versions = re.findall(r"_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # as in "sm_75"
    return min(((int(major), int(minor)) for major, minor in versions), default=None)


def count_usable_gpus() -> int:
    """Return the GPU count, or 0 if the driver version is unsupported or torch has kernels for no GPU.

    `torch.cuda.device_count` counts the GPUs in both of those cases too.
    """
    if not torch.cuda.is_available():
        return 0
    gpu_count = torch.cuda.device_count()
    min_capability = _get_min_compute_capability()
    if min_capability is None:
        return gpu_count
    is_supported = any(
        torch.cuda.get_device_capability(index) >= min_capability for index in range(gpu_count)
    )
    return gpu_count if is_supported else 0


def select_fastest_device() -> str:
    """Return the name of the fastest usable device, for jobs whose config has no `trainer` section."""
    return "cuda" if count_usable_gpus() else "cpu"


def _build_gpu_lock(gpu_index: int) -> BaseFileLock:
    uuid = torch.cuda.get_device_properties(gpu_index).uuid
    return FileLock(Path(tempfile.gettempdir(), f"iarap-{getpass.getuser()}-{uuid!s}.lock"))


@contextmanager
def acquire_gpu(gpu_count: int) -> Iterator[int]:
    """Wait for one of `gpu_count` GPUs that no job of this user has locked, lock it and yield its index.

    The operating system releases the lock if the process terminates.
    """
    locks = [_build_gpu_lock(index) for index in range(gpu_count)]
    while True:
        for index, lock in enumerate(locks):
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            try:
                yield index
            finally:
                lock.release()
            return
        time.sleep(LOCK_POLL_INTERVAL_SECONDS)


@cache
def acquire_process_gpu(gpu_count: int) -> int:
    """Lock one of `gpu_count` GPUs until this process exits, and return its index.

    A process uses only one GPU, because it retains a CUDA context on each GPU that it has used.
    """
    return _PROCESS_LIFETIME_LOCKS.enter_context(acquire_gpu(gpu_count))

"""Task-level parallelism within torch's thread count.

Each thread processes whole items with single-threaded operators. torch's intra-op threads synchronize after
every operator, which gains little on small tensors and stalls when another process occupies a core.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager

import torch

from iarap.runtime.parallel import map_items_on_threads

MAX_THREADS = 1024


@contextmanager
def set_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Set torch's thread count to `thread_count` within the context. None leaves it unchanged.

    The previous thread count is restored on exit.
    """
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], max_threads: int = MAX_THREADS
) -> list[R]:
    """Apply `function` to each of `items`, on `min(torch.get_num_threads(), max_threads)` threads."""
    thread_count = min(torch.get_num_threads(), max_threads)
    if isinstance(items, Sized):
        thread_count = min(thread_count, len(items))
    if thread_count <= 1:
        return list(map(function, items))
    with set_torch_threads(1):  # new threads inherit this setting
        return map_items_on_threads(function, items, thread_count)

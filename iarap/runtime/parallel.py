"""A thread pool map, for functions that release the GIL as NumPy and torch do."""

import os
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import ThreadPoolExecutor

MAX_NUMPY_THREADS = 8  # the default limit, because NumPy code holds the GIL between its calls


def map_items_on_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> list[R]:
    """Apply `function` to each of `items` on `thread_count` threads, and return the results in order.

    `thread_count` defaults to the core count, up to `MAX_NUMPY_THREADS`. An exception cancels the pending
    items.
    """
    if thread_count is None:
        thread_count = min(os.process_cpu_count() or 1, MAX_NUMPY_THREADS)
    if thread_count <= 1 or (isinstance(items, Sized) and len(items) <= 1):
        return list(map(function, items))
    executor = ThreadPoolExecutor(thread_count)
    try:
        return list(executor.map(function, items))
    finally:
        executor.shutdown(cancel_futures=True)

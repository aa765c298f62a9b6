"""The error type, size limits and range checks that all shape readers use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from iarap.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
MAX_VERTICES = 75_000_000
MAX_FACES = 150_000_000
MAX_COORDINATE = 1e30  # absolute value, in input coordinates


class FileFormatError(Exception):
    """Invalid or unsupported file content. `translate_format_errors` prefixes the path of the file.

    Args:
        cause: A description of the error, without a final period.
        remedy: The corrective action for the user, without a final period.
    """

    def __init__(self, cause: str, remedy: str = "Export or download the file again") -> None:
        super().__init__(f"{cause}. {remedy}.")


@contextmanager
def translate_format_errors(path: Path) -> Iterator[None]:
    """Re-raise a `FileFormatError` as an `InputError` that names `path`.

    NumPy's floating-point warnings are disabled in the block, because the readers check for NaN themselves.
    """
    try:
        with np.errstate(all="ignore"):
            yield
    except FileFormatError as error:
        raise InputError(f"{path}: {error}") from None


def check_count(count: int, limit: int, item_name: str) -> None:
    """Raise `FileFormatError` if `count` is outside [0, `limit`]. Call this before allocating memory.

    `item_name` is the plural noun for the counted items in the error message.
    """
    if not 0 <= count <= limit:
        raise FileFormatError(
            f"declares {count:,} {item_name}, and the limit is {limit:,}",
            "Simplify the model or, if it is not that large, export it again",
        )


def check_indices(indices: np.ndarray, count: int, item_name: str = "vertices") -> None:
    """Raise `FileFormatError` if any of the face `indices` is outside [0, `count`).

    `item_name` is the plural noun for the indexed items in the error message.
    """
    if indices.size and not (indices.min() >= 0 and indices.max() < count):
        raise FileFormatError(f"a face refers to {item_name} out of range: the file has {count:,}")


def check_coordinates(vertices: np.ndarray) -> None:
    """Reject `vertices` (V, 3) if V is 0 or exceeds its limit, or if a coordinate is NaN or out of range."""
    if not len(vertices):
        raise FileFormatError(
            "contains no vertices", "Check that it is the intended file, and that the export completed"
        )
    check_count(len(vertices), MAX_VERTICES, "vertices")
    if not (vertices.min() >= -MAX_COORDINATE and vertices.max() <= MAX_COORDINATE):
        is_valid = (np.abs(vertices) <= MAX_COORDINATE).all(axis=1)
        index = int(is_valid.argmin())
        raise FileFormatError(
            f"vertex {index} (counting from 0) is {vertices[index].tolist()}",
            f"Coordinates must be finite and within {MAX_COORDINATE:g}: remove or repair the vertex",
        )

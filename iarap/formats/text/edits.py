"""Write numbers at a sufficient precision: as new rows of text, or as edits to byte ranges of a file."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from iarap.formats.text.tokenizer import TokenSpans
from iarap.geometry.arrays import iterate_chunks
from iarap.geometry.bounds import compute_bbox_diagonal

RELATIVE_POSITION_RESOLUTION = 1e-5
"""A file's number format is kept for positions if it resolves this fraction of the bounding box diagonal."""

DIRECTION_RESOLUTION = 1e-4
"""A file's number format is kept for normals if it resolves this absolute difference."""

MAX_RELATIVE_ROUNDING_ERROR = 1e-4
"""A file's float type is kept if it changes no coordinate by more than this fraction of the diagonal."""

ROUND_TRIP_FORMAT = b"%a"
"""Formats a float as its `repr`, the shortest text that parses to the same float64."""

ROW_CHUNK_SIZE = 1 << 16

_CENTERED_FLOAT32_ERROR = 2e-7  # bounds the rounding error of a centered shape, relative to its diagonal
_NEW_FILE_DIGITS = 9  # significant digits, relative to the diagonal
_ROUND_TRIP_DIGITS = 16  # from this many significant digits, `ROUND_TRIP_FORMAT` is used
_GUARD_DIGITS = 2  # added when a file's precision has to be increased
_MAX_SAMPLE_TOKENS = 1000  # for inferring a file's number format
_NUMBER = re.compile(rb"[-+]?(?P<integer>\d*)\.?(?P<fraction>\d*)(?P<exponent>[eE])?")

type ByteChunk = bytes | bytearray | memoryview | np.ndarray


def _select_finite_rows(vertices: np.ndarray) -> np.ndarray:
    """Return the rows of `vertices` (V, 3) whose coordinates are all finite."""
    return vertices if np.isfinite(vertices.sum()) else vertices[np.isfinite(vertices).all(axis=1)]


def compute_position_resolution(vertices: np.ndarray) -> float:
    """Return the coarsest acceptable spacing between the formatted coordinates of `vertices` (V, 3)."""
    return RELATIVE_POSITION_RESOLUTION * compute_bbox_diagonal(_select_finite_rows(vertices))


def is_representable(
    vertices: np.ndarray, dtype: np.dtype | type, max_relative_error: float = MAX_RELATIVE_ROUNDING_ERROR
) -> bool:
    """Return whether `dtype` stores `vertices` (V, 3) to within `max_relative_error` of their diagonal."""
    vertices = _select_finite_rows(vertices)
    max_error = max_relative_error * compute_bbox_diagonal(vertices)
    return all(np.abs(chunk.astype(dtype) - chunk).max() <= max_error for chunk in iterate_chunks(vertices))


def is_float32_sufficient(vertices: np.ndarray) -> bool:
    """Return whether the relative float32 error of `vertices` (V, 3) is within `_CENTERED_FLOAT32_ERROR`."""
    return is_representable(vertices, np.float32, _CENTERED_FLOAT32_ERROR)


def select_coordinate_format(vertices: np.ndarray) -> bytes:
    """Return a `%` format for `vertices` (V, 3) in a new file, with nine digits relative to the diagonal."""
    vertices = _select_finite_rows(vertices)
    diagonal = compute_bbox_diagonal(vertices)
    if not diagonal:
        return ROUND_TRIP_FORMAT
    max_magnitude = max(vertices.max(), -vertices.min())
    digit_count = _NEW_FILE_DIGITS + math.ceil(math.log10(max(max_magnitude / diagonal, 1)))
    return ROUND_TRIP_FORMAT if digit_count >= _ROUND_TRIP_DIGITS else b"%%.%dg" % digit_count


def _sample_numbers(tokens: TokenSpans) -> list[re.Match[bytes]]:
    """Match `_NUMBER` against evenly spaced `tokens` (N,) and the longest one, preferring finite numbers."""
    step = len(tokens) // _MAX_SAMPLE_TOKENS + 1
    longest_index = int((tokens.ends - tokens.starts).argmax())
    indices = [*range(0, len(tokens), step), longest_index]
    numbers = [next(_NUMBER.finditer(tokens.get_text(index))) for index in indices]
    return [number for number in numbers if number["integer"] or number["fraction"]] or numbers


def _choose_digit_count(current_count: int, required_count: int) -> int:
    return current_count if current_count >= required_count else required_count + _GUARD_DIGITS


def infer_number_format(tokens: TokenSpans, values: np.ndarray, resolution: float) -> bytes:
    """Return a `%` format for `values` that matches the notation and precision of `tokens`.

    Args:
        tokens: (N,) the numbers in the file. If none has a fractional part, all digits are written.
        values: The numbers to be written, of any shape.
        resolution: The coarsest acceptable spacing, for which the precision is increased if necessary.
            With 0, all digits are written.
    """
    if not (len(values) and resolution > 0):
        return ROUND_TRIP_FORMAT
    numbers = _sample_numbers(tokens)
    decimal_counts = {len(number["fraction"]) for number in numbers}
    has_exponent = [number["exponent"] is not None for number in numbers]
    required_decimals = math.ceil(-math.log10(resolution))
    if decimal_counts == {0}:
        return ROUND_TRIP_FORMAT
    if len(decimal_counts) == 1 and not any(has_exponent):
        return b"%%.%df" % _choose_digit_count(decimal_counts.pop(), required_decimals)

    current_digits = max(len((number["integer"] + number["fraction"]).lstrip(b"0")) for number in numbers)
    max_magnitude = np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    required_digits = max(1, required_decimals + math.floor(math.log10(max_magnitude)) + 1)
    digit_count = _choose_digit_count(current_digits, required_digits)
    if digit_count >= _ROUND_TRIP_DIGITS:
        return ROUND_TRIP_FORMAT
    return b"%%.%de" % (digit_count - 1) if all(has_exponent) else b"%%.%dg" % digit_count


def format_rows(row_format: bytes, *tables: np.ndarray) -> Iterator[bytes]:
    """Yield, in chunks, `row_format % row` for each row of the column-stacked `tables` (N,) or (N, k)."""
    for start in range(0, len(tables[0]), ROW_CHUNK_SIZE):
        rows = np.column_stack([table[start : start + ROW_CHUNK_SIZE] for table in tables])
        yield (row_format * len(rows)) % tuple(rows.ravel().tolist())


def format_ragged_rows(
    build_row_format: Callable[[int], bytes], lengths: np.ndarray, values: np.ndarray
) -> Iterator[bytes]:
    """Yield rows in chunks. Row i is `build_row_format(lengths[i])` with the next `lengths[i]` `values`."""
    offset = 0
    for start in range(0, len(lengths), ROW_CHUNK_SIZE):
        chunk_lengths = lengths[start : start + ROW_CHUNK_SIZE].tolist()
        chunk_values = values[offset : offset + sum(chunk_lengths)]
        row_formats = {length: build_row_format(length) for length in set(chunk_lengths)}
        chunk_format = b"".join([row_formats[length] for length in chunk_lengths])
        yield chunk_format % tuple(chunk_values.ravel().tolist())
        offset += len(chunk_values)


@dataclass(frozen=True)
class ByteRangeEdit:
    """Replacements for N byte ranges of a file.

    Attributes:
        starts: (N,) the start offsets, in ascending order.
        ends: (N,) the end offsets. An empty range is an insertion.
        values: (N,) or (N, k) the value of each range.
        template: The `%` format of a value, or None to write its raw bytes.
    """

    starts: np.ndarray
    ends: np.ndarray
    values: np.ndarray
    template: bytes | None

    @staticmethod
    def from_text(start: int, end: int, text: bytes) -> ByteRangeEdit:
        """Create an edit that replaces the single range [`start`, `end`) by `text`."""
        return ByteRangeEdit(np.array([start]), np.array([end]), np.frombuffer(text, np.uint8)[None], None)

    def encode_rows(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated replacement bytes of the ranges `rows`, and the length of each range."""
        values = self.values[rows]
        if self.template is None:
            return np.frombuffer(values.tobytes(), np.uint8), np.full(len(values), values[:1].nbytes)
        # A NUL terminates each value, so that a single formatting call also gives their lengths.
        text = np.frombuffer(b"".join(format_rows(self.template + b"\0", values)), np.uint8)
        lengths = np.diff(np.flatnonzero(text == 0), prepend=-1) - 1
        return text[text != 0], lengths


def build_number_edit(
    tokens: TokenSpans, old_values: np.ndarray, new_values: np.ndarray, resolution: float
) -> ByteRangeEdit:
    """Return an edit that rewrites the `tokens` whose `new_values` differ from `old_values`.

    The number format is inferred from the file.

    Args:
        tokens: (N, k) the numbers in the file.
        old_values: (N, k) their values.
        new_values: (N, k) the values to write. A row that is not finite is left unchanged.
        resolution: See `infer_number_format`.
    """
    is_changed = (old_values != new_values) & np.isfinite(new_values).all(axis=-1, keepdims=True)
    changed_tokens = tokens[is_changed]
    values = new_values[is_changed]
    if (changed_tokens.starts[1:] < changed_tokens.starts[:-1]).any():
        order = np.argsort(changed_tokens.starts, kind="stable")
        changed_tokens = changed_tokens[order]
        values = values[order]
    template = infer_number_format(tokens.ravel(), values, resolution)
    return ByteRangeEdit(changed_tokens.starts, changed_tokens.ends, values, template)


class _EncodedEdit(NamedTuple):
    """The N ranges of one edit that start in one block, with offsets relative to the block."""

    starts: np.ndarray
    ends: np.ndarray
    replacement: np.ndarray  # the new bytes of all ranges, concatenated
    replacement_lengths: np.ndarray  # (N,)


def _splice_block(source: np.ndarray, edits: list[_EncodedEdit]) -> tuple[np.ndarray, int]:
    """Apply `edits` to the bytes `source`, up to the end of their last range.

    Returns:
        The edited bytes, and the number of bytes of `source` that they replace.
    """
    starts = np.concatenate([edit.starts for edit in edits])
    ends = np.concatenate([edit.ends for edit in edits])
    order = np.argsort(starts, kind="stable")
    boundaries = np.column_stack([starts, ends])[order].ravel()
    consumed_length = int(boundaries[-1])

    # Runs of bytes alternate between unchanged (label 0) and replaced (label 1 + the index of the edit).
    run_lengths = np.diff(boundaries, prepend=0)
    run_labels = np.zeros(len(run_lengths), np.min_scalar_type(len(edits)))
    run_labels[1::2] = np.repeat(np.arange(1, len(edits) + 1), [len(edit.starts) for edit in edits])[order]
    unchanged_bytes = source[:consumed_length][np.repeat(run_labels == 0, run_lengths)]

    run_lengths[1::2] = np.concatenate([edit.replacement_lengths for edit in edits])[order]
    byte_labels = np.repeat(run_labels, run_lengths)
    output = np.empty(len(byte_labels), np.uint8)
    output[byte_labels == 0] = unchanged_bytes
    for label, edit in enumerate(edits, start=1):
        output[byte_labels == label] = edit.replacement
    return output, consumed_length


def apply_edits(data: bytes | memoryview, edits: Iterable[ByteRangeEdit]) -> Iterator[ByteChunk]:
    """Yield `data` with `edits` applied, in blocks with a bounded range count. Ranges must not overlap."""
    edits = [edit for edit in edits if len(edit.starts)]
    block_boundaries = {0, len(data) + 1}  # + 1 includes an insertion at the end of the file
    for edit in edits:
        block_boundaries.update(edit.starts[::ROW_CHUNK_SIZE].tolist())
    source = np.frombuffer(data, np.uint8)
    for start, end in pairwise(sorted(block_boundaries)):
        block_edits = []
        for edit in edits:
            rows = slice(*np.searchsorted(edit.starts, np.array([start, end], edit.starts.dtype)))
            if rows.start < rows.stop:
                replacement, lengths = edit.encode_rows(rows)
                block_edits.append(
                    _EncodedEdit(edit.starts[rows] - start, edit.ends[rows] - start, replacement, lengths)
                )
        consumed_length = 0
        if block_edits:
            output, consumed_length = _splice_block(source[start:], block_edits)
            yield output
        yield source[start + consumed_length : end]

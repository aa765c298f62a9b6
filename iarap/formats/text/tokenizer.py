"""Tokenize text into arrays of byte ranges, so that numbers can be parsed in bulk and replaced in place."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from iarap.formats.errors import FileFormatError
from iarap.runtime.parallel import map_items_on_threads

# Old Windows programs print NaN as 1.#QNAN or -1.#IND, often in the normal of a degenerate face.
COMMENT_PATTERN = re.compile(rb"#(?<!1\.#)[^\r\n]*")
_WINDOWS_NAN = re.compile(rb"-?(1\.#[A-Z]|nan\()")
REST_OF_LINE_PATTERN = re.compile(rb"[^\r\n]*")
_LINE_ENDING = re.compile(rb"\r\n?|\n")
_LOWERCASE_BIT = 0x20
_MAX_NUMBER_LENGTH = 400
_MAX_INT32_DIGITS = 9  # every integer with this many digits fits in an int32
_TOLERATED_TRAILING_NUL_COUNT = 2
_BLOCK_BYTES = 1 << 20
_TOKEN_CHUNK_SIZE = 1 << 15


def detect_newline(data: bytes) -> bytes:
    """Return the first line ending in `data`, or a line feed if there is none."""
    match = _LINE_ENDING.search(data)
    return match[0] if match else b"\n"


def is_number(token: bytes) -> bool:
    """Return whether `float` accepts `token`."""
    try:
        float(token)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class TokenSpans:
    """An array of tokens `data[start:end]`. `starts` and `ends` have one shape, and are indexed together."""

    data: bytes
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> TokenSpans:
        return TokenSpans(self.data, self.starts[index], self.ends[index])

    def ravel(self) -> TokenSpans:
        return TokenSpans(self.data, self.starts.ravel(), self.ends.ravel())

    def gather_rows(self, start_indices: np.ndarray, column_count: int) -> TokenSpans:
        """Return the consecutive tokens (N, `column_count`) that begin at each of `start_indices` (N,)."""
        return self[start_indices[:, None] + np.arange(column_count, dtype=start_indices.dtype)]

    def get_text(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def get_rest_of_line(self, index: int) -> bytes:
        """Return the text that follows token `index` on its line, including any comment."""
        return next(REST_OF_LINE_PATTERN.finditer(self.data, int(self.ends[index])))[0]

    def get_byte_at_offset(self, offset: int | np.ndarray) -> np.ndarray:
        """Return the byte at `offset` from the start of each token. Positions are clipped to `data`."""
        return np.frombuffer(self.data, np.uint8).take(self.starts + offset, mode="clip")

    def match_keyword(self, keyword: bytes) -> np.ndarray:
        """Return a mask (N,) of the tokens that equal the lowercase `keyword`, ignoring case."""
        is_match = self.ends - self.starts == len(keyword)
        for offset, letter in enumerate(keyword):
            is_match &= (self.get_byte_at_offset(offset) | _LOWERCASE_BIT) == letter
        return is_match

    def build_error(
        self, index: int, cause: str, remedy: str = "Correct it, or export the file again"
    ) -> FileFormatError:
        """Return an error that prefixes `cause` with the line number of the token at the flat `index`."""
        start = int(self.starts.flat[index])
        line_number = self.data.count(detect_newline(self.data)[-1:], 0, start) + 1
        return FileFormatError(f"line {line_number}: {cause}", remedy)

    def check_tokens_valid(self, is_valid: np.ndarray, cause: str, *remedy: str) -> None:
        """Raise the error of `build_error` for the first token at which `is_valid` is false."""
        if not is_valid.all():
            raise self.build_error(int(is_valid.argmin()), cause, *remedy)

    def parse_floats(self) -> np.ndarray:
        """Parse the tokens, in parallel, into a float64 array of the same shape."""
        tokens = self.ravel()
        values = np.empty(len(tokens))

        def parse_chunk(start: int) -> None:
            chunk = slice(start, start + _TOKEN_CHUNK_SIZE)
            values[chunk] = tokens[chunk]._parse_numbers()

        map_items_on_threads(parse_chunk, range(0, len(tokens), _TOKEN_CHUNK_SIZE))
        return values.reshape(self.starts.shape)

    def parse_integers(self) -> np.ndarray:
        """Parse the tokens into an int32 array of the same shape."""
        values = self.parse_floats()
        integers = values.astype(np.int32)
        self.check_tokens_valid(integers == values, "expected an integer below 2,147,483,648")
        return integers

    def _parse_numbers(self) -> np.ndarray:
        """Parse the tokens (N,), N > 0, as int32 if all are short digit strings, and otherwise as float64."""
        lengths = self.ends - self.starts
        self.check_tokens_valid(
            lengths <= _MAX_NUMBER_LENGTH,
            f"expected a number, got a token of over {_MAX_NUMBER_LENGTH} bytes",
        )
        max_length = int(lengths.max())
        if max_length <= _MAX_INT32_DIGITS:
            integers = self._try_parse_digits(lengths, max_length)
            if integers is not None:
                return integers
        byte_columns = [self.get_byte_at_offset(offset) * (offset < lengths) for offset in range(max_length)]
        padded_strings = np.stack(byte_columns, axis=1).view(f"S{max_length}").ravel()
        try:
            return padded_strings.astype(np.float64)
        except ValueError:
            return np.array([self._parse_single_number(index) for index in range(len(self))])

    def _try_parse_digits(self, lengths: np.ndarray, max_length: int) -> np.ndarray | None:
        """Return the tokens as int32 (N,) if they consist only of decimal digits, and otherwise None."""
        values = np.zeros(len(self), np.int32)
        for offset in range(max_length):
            digits = self.get_byte_at_offset(offset) - np.uint8(ord("0"))
            is_in_token = offset < lengths
            if (is_in_token & (digits > 9)).any():
                return None
            values = np.where(is_in_token, values * 10 + digits, values)
        return values

    def _parse_single_number(self, index: int) -> float:
        token = self.get_text(index)
        if is_number(token):
            return float(token)
        if _WINDOWS_NAN.match(token):
            return np.nan
        remedy = "Write numbers like -1234.5 or 1e-3, with a decimal point and no units"
        raise self.build_error(index, f"{token[:40].decode(errors='replace')!r} is not a number", remedy)


@dataclass(frozen=True)
class TokenizedLines:
    """L nonempty lines of a text. Indexing selects lines, and keeps all `tokens`.

    Attributes:
        tokens: (T,) all tokens of the text.
        start_indices: (L,) the index in `tokens` of each line's first token.
        token_counts: (L,) the number of tokens on each line.
    """

    tokens: TokenSpans
    start_indices: np.ndarray
    token_counts: np.ndarray

    def __len__(self) -> int:
        return len(self.start_indices)

    def __getitem__(self, index: Any) -> TokenizedLines:
        return TokenizedLines(self.tokens, self.start_indices[index], self.token_counts[index])

    @property
    def first_tokens(self) -> TokenSpans:
        """(L,) the first token of each line."""
        return self.tokens[self.start_indices]

    def get_token_texts(self, line_index: int) -> list[bytes]:
        start = self.start_indices[line_index]
        return [self.tokens.get_text(start + column) for column in range(self.token_counts[line_index])]

    def select_columns(self, start: int, column_count: int) -> TokenSpans:
        """Return the tokens (L, `column_count`) from column `start`.

        Raise `FileFormatError` if a line has fewer than `start + column_count` tokens.
        """
        self.first_tokens.check_tokens_valid(
            self.token_counts >= start + column_count, f"too few values on the line: expected {column_count}"
        )
        return self.tokens.gather_rows(self.start_indices + start, column_count)


class _TextBlock(NamedTuple):
    """A byte range of complete lines, and the ranges within it that count as whitespace."""

    start: int
    end: int
    ignored_spans: list[tuple[int, int]]


def _iterate_blocks(data: bytes, start: int, ignore: re.Pattern[bytes] | None) -> Iterator[_TextBlock]:
    """Divide `data[start:]` into blocks of about `_BLOCK_BYTES`, at line endings outside `ignore` matches."""
    matches = ignore.finditer(data, start) if ignore else iter(())
    match = next(matches, None)
    while True:
        end = start + _BLOCK_BYTES
        ignored_spans: list[tuple[int, int]] = []
        while True:
            line_ending = _LINE_ENDING.search(data, end)
            end = line_ending.end() if line_ending else len(data)
            while match and match.start() < end:
                ignored_spans.append(match.span())
                match = next(matches, None)
            is_line_continued = bool(ignored_spans) and ignored_spans[-1][1] >= end
            if end == len(data) or not is_line_continued:
                break
        yield _TextBlock(start, end, ignored_spans)
        if end == len(data):
            return
        start = end


def tokenize_lines(
    data: bytes, *, start: int = 0, separators: bytes = b"", ignore: re.Pattern[bytes] | None = None
) -> TokenizedLines:
    """Split `data[start:]` into lines of tokens, in parallel.

    Args:
        data: The text. A UTF-8 byte order mark is skipped, and lines end in LF, CR or CRLF.
        start: The byte offset at which to begin.
        separators: Bytes that separate tokens, in addition to spaces and control characters.
        ignore: Matches text that counts as spaces, such as comments and escaped line endings.
    """
    translation = bytes.maketrans(separators + b"\r", b" " * len(separators) + b"\n")
    if data.startswith(BOM_UTF8):
        start = max(start, len(BOM_UTF8))
    offset_dtype = np.int32 if len(data) < 2**31 - _BLOCK_BYTES else np.int64

    def tokenize_block(block: _TextBlock) -> tuple[np.ndarray, ...]:
        """Return the start and end offsets of the tokens in `block`, and a mask of line-initial tokens."""
        text = bytearray(data[block.start : block.end].translate(translation))
        for span_start, span_end in block.ignored_spans:
            text[span_start - block.start : span_end - block.start] = b" " * (span_end - span_start)
        nul_search_end = max(len(data) - _TOLERATED_TRAILING_NUL_COUNT - block.start, 0)
        if text.find(b"\0", 0, nul_search_end) >= 0:
            raise FileFormatError(
                "is not plain text (it is UTF-16, binary or corrupt)", "Save it again as UTF-8 text"
            )
        codes = np.frombuffer(text, np.uint8)
        is_boundary = np.diff(codes > ord(" "), prepend=False, append=False)
        boundaries = np.flatnonzero(is_boundary).astype(offset_dtype)
        token_starts = boundaries[::2]
        token_ends = boundaries[1::2]
        newline_offsets = np.flatnonzero(codes == ord("\n")).astype(offset_dtype)
        is_line_start = np.zeros(len(token_starts) + 1, bool)
        is_line_start[0] = True
        is_line_start[np.searchsorted(token_starts, newline_offsets)] = True
        return token_starts + block.start, token_ends + block.start, is_line_start[:-1]

    blocks = list(_iterate_blocks(data, start, ignore))
    starts, ends, is_line_start = map(
        np.concatenate, zip(*map_items_on_threads(tokenize_block, blocks), strict=True)
    )
    start_indices = np.flatnonzero(is_line_start).astype(offset_dtype)
    token_counts = np.diff(start_indices, append=offset_dtype(len(starts)))
    return TokenizedLines(TokenSpans(data, starts, ends), start_indices, token_counts)

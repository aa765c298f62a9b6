"""Parse point files: text tables with one point on each line, typed by hand or exported by a spreadsheet.

The accepted grammar is::

    file      = [BOM] {preamble} row {row}
    preamble  = title | point count | header | row of units
    header    = name {delimiter name}
    delimiter = ";" | "|" | tab | ","          (the first of these in the header, or else spaces)
    row       = cell {separator cell}
    cell      = number | label | '"' text '"' | missing
    missing   = "nan" | "inf" | "NA" | "N/A" | "null" | "none" | empty

- The text is UTF-8, and lines end in LF, CR or CRLF. U+2212 is a minus sign, and U+00A0 a space.
- Blank lines are skipped, and so are comments. A comment starts with # or // at the start of a line, after a
  number, or before whitespace.
- A number is what `float` accepts. A comma that may be a decimal mark is an error, as is `(3)`.
- The header is the last preamble line that names x, y and z columns, and may be a comment. Names are
  case-insensitive, and their units and punctuation are ignored. It is parsed with the `csv` module.
- If the header has a delimiter and more than three names, x, y and z among them, that delimiter is the only
  separator. Otherwise, a separator is any run of whitespace, quotes, brackets and ``,;|``, and no cell may be
  empty.
- All rows have the same number of cells, and a quoted cell ends on its line. A last row that is labeled
  total, sum, mean or average is an error.
- A missing value is accepted only in a point cloud, and not by `read_points`.
"""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iarap.formats.atomic import read_bytes
from iarap.formats.errors import MAX_FILE_BYTES, FileFormatError, translate_format_errors
from iarap.formats.text.cells import (
    SEPARATORS,
    is_non_numeric,
    join_labels,
    mask_comments_and_labels,
    split_delimited_cells,
    split_uniform_rows,
)
from iarap.formats.text.tokenizer import TokenizedLines, TokenSpans, is_number, tokenize_lines

_MAX_LINE_BYTES = 1 << 16
_MAX_PREAMBLE_LINES = 100
_MAX_INDEX_SAMPLE_ROWS = 100
_HEADER_DELIMITERS = ";|\t,"  # in order of precedence
_ASCII_REPLACEMENTS = {"\N{MINUS SIGN}": b"-", "\N{NO-BREAK SPACE}": b" "}
_MISSING_VALUE_KEYWORDS = (b"na", b"n/a", b"null", b"none")
_NUMBER_LIKE = re.compile(rb"[-+.]*\d|#|[-+]?(nan|inf|n/?a|null)$", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(rb"(totals?|sum|mean|average):?", re.IGNORECASE)

# A leading comment marker with an optional "columns: " label, or a trailing comment.
_HEADER_COMMENT_SYNTAX = re.compile(r"^[#/%\s]*?(?:[#/%] *)+(?:\w+: +)?|\s(?:#|//)\s.*")
_UNIT_SUFFIX = re.compile(r"(?<=\w)\s*(\([^),;]*\)|\[[^],;]*\])")
_INDEX_COLUMN_NAMES = ("id", "index", "idx", "pointid")

# The stem of a column name is the name without its axis, such as "pos" for "posx".
_POSITION_STEM = re.compile(
    r"(p|pt|pos|position|points?|coord|coordinates?|loc|location|vertex)?(mm|cm|m|in)?"
)
_NORMAL_STEM = re.compile(r"n|nor|norm|normals?")
_OTHER_VECTOR_STEM = re.compile(r"(rot|vel|acc|dir|scale|size|err|std|sigma|force|disp|colou?r|rgb).*")
_STEMS_WITH_NUMBERED_AXES = ("points", "position", "normals", "normal")


class ColumnHeader(NamedTuple):
    """A parsed header line."""

    names: list[str]  # lowercase, without units or punctuation
    delimiter: str  # empty if spaces separate the names


class ColumnTriple(NamedTuple):
    """Three columns whose names differ only in the axis."""

    stem: str
    columns: list[int]  # of x, y and z


class _Preamble(NamedTuple):
    """The lines above the first point."""

    line_count: int
    header: ColumnHeader
    is_header_optional: bool = (
        False  # it may be an unrelated comment, so a mismatch with the rows is no error
    )


def parse_column_header(line: bytes) -> ColumnHeader:
    """Parse `line`, which may be a comment, as column names."""
    text = line[:_MAX_LINE_BYTES].decode("utf-8-sig", errors="replace").lower()
    text = _HEADER_COMMENT_SYNTAX.sub("", text)
    text = _UNIT_SUFFIX.sub("", text).rstrip(",;|\t ")
    unquoted_text = re.sub(r'"[^"]*"', "", text).replace(",\t", ",")
    delimiter = next((candidate for candidate in _HEADER_DELIMITERS if candidate in unquoted_text), "")
    if not delimiter:
        text = text.strip()
    cells = next(csv.reader([text], delimiter=delimiter or " ", skipinitialspace=True))
    return ColumnHeader([re.sub(r"[\W_]", "", cell) for cell in cells], delimiter)


def find_xyz_triples(names: list[str]) -> list[ColumnTriple]:
    """Find all triples of `names` that differ only in x, y and z.

    The names of positions and normals may end in 0, 1 and 2 instead.
    """
    triples = []
    for column, name in enumerate(names):
        for first_axis in re.finditer("x|0$", name):
            prefix = name[: first_axis.start()]
            suffix = name[first_axis.end() :]
            is_numbered = first_axis[0] == "0"
            if is_numbered and prefix not in _STEMS_WITH_NUMBERED_AXES:
                continue
            other_names = [prefix + axis + suffix for axis in ("12" if is_numbered else "yz")]
            if all(other_name in names for other_name in other_names):
                triples.append(ColumnTriple(prefix + suffix, [column, *map(names.index, other_names)]))
    return triples


def find_normal_columns(names: list[str]) -> list[int] | None:
    """Return the columns of the first triple of `names` whose stem matches `_NORMAL_STEM`, or None."""
    return next((columns for stem, columns in find_xyz_triples(names) if _NORMAL_STEM.fullmatch(stem)), None)


def find_position_columns(names: list[str]) -> list[int] | None:
    """Return the position columns among `names`, or None. Raise `FileFormatError` if they are ambiguous.

    Triples with an empty stem (x, y, z) take precedence, then stems that match `_POSITION_STEM`, then any
    stem that matches neither `_NORMAL_STEM` nor `_OTHER_VECTOR_STEM`.
    """
    candidates = [
        triple
        for triple in find_xyz_triples(names)
        if not (_NORMAL_STEM.fullmatch(triple.stem) or _OTHER_VECTOR_STEM.match(triple.stem))
    ]
    plain_triples = [triple for triple in candidates if not triple.stem]
    position_triples = [triple for triple in candidates if _POSITION_STEM.fullmatch(triple.stem)]
    candidates = plain_triples or position_triples or candidates
    if len(candidates) > 1:
        first_name = names[candidates[0].columns[0]]
        second_name = names[candidates[1].columns[0]]
        raise FileFormatError(
            f"its header has several positions, such as {first_name!r} and {second_name!r}",
            "Name only the position columns x, y and z",
        )
    return candidates[0].columns if candidates else None


def _get_line_text(data: bytes, offset: int) -> bytes:
    """Return the line of `data` that contains `offset`, limited to `_MAX_LINE_BYTES` on either side."""
    before = data[max(offset - _MAX_LINE_BYTES, 0) : offset]
    after = data[offset : offset + _MAX_LINE_BYTES]
    line_start = max(before.rfind(b"\n"), before.rfind(b"\r")) + 1
    return before[line_start:] + after.splitlines()[0]


def _is_point_row(tokens: list[bytes], last_row_length: int) -> bool:
    """Return whether `tokens` are a point row, possibly malformed, rather than a title.

    A point row has three consecutive numbers or a majority of number-like tokens, or it has `last_row_length`
    tokens, of which the first is a number or at least two are number-like.
    """
    is_numeric = [is_number(token) for token in tokens]
    number_like_count = sum(bool(_NUMBER_LIKE.match(token)) for token in tokens)
    has_three_consecutive_numbers = any(
        all(is_numeric[start : start + 3]) for start in range(len(tokens) - 2)
    )
    is_mostly_numeric = 2 * number_like_count > len(tokens)
    resembles_last_row = len(tokens) == last_row_length and (number_like_count >= 2 or is_numeric[0])
    return has_three_consecutive_numbers or is_mostly_numeric or resembles_last_row


def _parse_preamble(data: bytes, lines: TokenizedLines) -> _Preamble:
    """Find the first point among `lines`, which exclude comments, and the header above it in `data`.

    The header is the last preamble line that names x, y and z. If there is none, it is the title line with
    the most cells.
    """
    rows = [lines.get_token_texts(index) for index in range(min(len(lines), _MAX_PREAMBLE_LINES))]
    offsets = lines[: len(rows)].first_tokens.starts.tolist()

    # First, look for an uncommented line that names x, y and z.
    header = None
    line_count = len(rows)
    for index, tokens in enumerate(rows):
        is_point_count = tokens == [b"%d" % (len(lines) - index - 1)] and lines.token_counts[-1] > 1
        if is_point_count:
            rows[index] = []
            continue
        if len(tokens) > 2 and all(map(is_number, tokens)):
            line_count = index
            break
        candidate = parse_column_header(_get_line_text(data, offsets[index]))
        if find_xyz_triples(candidate.names):
            header = candidate
        elif header and any(map(_NUMBER_LIKE.match, tokens)):  # a row of units has no number
            line_count = index
            break
    if header:
        return _Preamble(line_count, header)

    # Next, search all lines above the first point, including comments, from the bottom up.
    point_indices = (
        index for index, tokens in enumerate(rows) if tokens and _is_point_row(tokens, lines.token_counts[-1])
    )
    line_count = next(point_indices, len(rows))
    if line_count < len(rows):
        preamble_lines = data[: offsets[line_count]].splitlines()[-_MAX_PREAMBLE_LINES:]
        for candidate in map(parse_column_header, reversed(preamble_lines)):
            has_index_column = len(candidate.names) > 3 and candidate.names[0] in _INDEX_COLUMN_NAMES
            if has_index_column or find_xyz_triples(candidate.names):
                return _Preamble(line_count, candidate, is_header_optional=not has_index_column)

    titles = [
        parse_column_header(_get_line_text(data, offsets[index]))
        for index in range(line_count)
        if rows[index]
    ]
    longest_title = max(titles, key=lambda title: len(title.names), default=ColumnHeader([], ""))
    return _Preamble(line_count, longest_title)


def _split_cells(lines: TokenizedLines, header: ColumnHeader) -> TokenSpans:
    """Split `lines` into cells (L, columns), at the delimiter of `header` if the first line matches it."""
    column_count = len(header.names)
    if header.delimiter and column_count > 3 and find_xyz_triples(header.names):
        delimiter = header.delimiter.encode()
        first_row = _get_line_text(lines.tokens.data, int(lines[:1].first_tokens.starts[0]))
        max_cell_count = first_row.count(delimiter) + 1
        min_cell_count = first_row.rstrip(delimiter + b" ").count(delimiter) + 1
        if min_cell_count <= column_count <= max_cell_count:
            return split_delimited_cells(lines, header.delimiter, column_count)
    if not (lines.token_counts == column_count).all():
        lines = join_labels(lines)
    return split_uniform_rows(lines)


def _is_integer_column(cells: TokenSpans) -> bool:
    """Return whether the first `_MAX_INDEX_SAMPLE_ROWS` of `cells` (N,) consist only of digits."""
    return all(cells.get_text(row).isdigit() for row in range(min(len(cells), _MAX_INDEX_SAMPLE_ROWS)))


def _is_index_column(cells: TokenSpans, next_cells: TokenSpans) -> bool:
    """Return whether `cells` (N,) are increasing integers, and `next_cells` (N,) are not all integers."""
    if len(cells) < 2 or not _is_integer_column(cells) or _is_integer_column(next_cells):
        return False
    return bool((np.diff(cells.parse_floats()) > 0).all())


class PointTable:
    """The cells of a point file.

    Attributes:
        cells: (N, `column_count`) the cells of the N points.
        column_names: The normalized name of each column, or an empty list if there is no matching header.
    """

    def __init__(self, data: bytes) -> None:
        for character, replacement in _ASCII_REPLACEMENTS.items():
            data = data.replace(character.encode(), replacement)
        lines = tokenize_lines(mask_comments_and_labels(data), separators=SEPARATORS)
        preamble = _parse_preamble(data, lines)
        header = preamble.header
        if header.delimiter and len(header.names) > 3 and b'"' in data:
            # A quoted cell may contain the delimiter, which was unknown in the first pass.
            masked_data = mask_comments_and_labels(data, header.delimiter.encode())
            lines = tokenize_lines(masked_data, separators=SEPARATORS)
        lines = lines[preamble.line_count :]
        if not len(lines):
            raise FileFormatError("holds no points", "Write one point per line, as in: 0.1 0.2 0.3")
        last_label = lines[-1:].first_tokens
        if _SUMMARY_LABEL.fullmatch(last_label.get_text(0)):
            raise last_label.build_error(0, "is a summary, not a point", "Remove it, or put # before it")
        masked_cells = _split_cells(lines, header)
        self.cells = TokenSpans(data, masked_cells.starts, masked_cells.ends)
        self.column_count = masked_cells.starts.shape[1]
        self.column_names = self._match_column_names(preamble)

    def _match_column_names(self, preamble: _Preamble) -> list[str]:
        """Return the header names in `preamble` if they match the columns, and otherwise an empty list.

        Raise `FileFormatError` if a non-optional header with x, y and z names conflicts with `column_count`.
        """
        names = preamble.header.names
        if len(names) != self.column_count:
            names = [name for name in names if name]
        triples = find_xyz_triples(names)
        if len(names) == self.column_count and (triples or not preamble.is_header_optional):
            return names
        if triples and not preamble.is_header_optional:
            # Three columns can only be the position, provided that the header lists its axes in order.
            columns = triples[0].columns
            if self.column_count != 3 or columns != sorted(columns):
                cause = f"has {self.column_count} values where the header names {len(names)}"
                raise self.cells.build_error(0, cause, "Name every column, and separate them all by commas")
        return []

    def find_columns(self, *alternatives: str) -> list[int] | None:
        """Return the columns of the first of `alternatives`, such as "r g b", whose names all exist."""
        for names in map(str.split, alternatives):
            if set(names) <= set(self.column_names):
                return [self.column_names.index(name) for name in names]
        return None

    def find_numeric_columns(self) -> list[int]:
        """Return all columns except those in which every cell is a label."""
        candidates = np.flatnonzero(is_non_numeric(self.cells[0]))
        label_columns = candidates[is_non_numeric(self.cells[:, candidates]).all(axis=0)]
        return [column for column in range(self.column_count) if column not in label_columns]

    def select_position_columns(self) -> list[int]:
        """Return the position columns in `column_names`, defaulting to the first three numeric columns."""
        if named_columns := find_position_columns(self.column_names):
            return named_columns
        columns = self.find_numeric_columns()
        if len(columns) < 3:
            return [0, 1, 2]  # parsing them raises an error that quotes the non-numeric cell
        if len(columns) > 3 and self.column_names:
            cause = f"its header names no x, y and z among {', '.join(self.column_names)[:200]}"
            raise FileFormatError(cause, "Rename the columns or, if that line is a title, put # before it")
        if len(columns) > 3 and _is_index_column(self.cells[:, columns[0]], self.cells[:, columns[1]]):
            raise self.cells.build_error(
                0,
                "the first column may be a point index or the x coordinate",
                "Name the columns x, y and z in a header",
            )
        return columns[:3]

    def parse_columns(self, columns: list[int], allow_missing: bool = False) -> np.ndarray:
        """Parse `columns` into float64 (N, len(columns)).

        With `allow_missing`, values may be non-finite, and empty cells and missing-value keywords are NaN.
        """
        cells = self.cells[:, columns]
        has_value = cells.ends > cells.starts
        if allow_missing:
            may_be_keyword = cells.get_byte_at_offset(0) > ord("9")
            candidates = cells[may_be_keyword]
            matches = [candidates.match_keyword(keyword) for keyword in _MISSING_VALUE_KEYWORDS]
            has_value[may_be_keyword] &= ~np.logical_or.reduce(matches)
        else:
            cells.check_tokens_valid(has_value, "a value is missing between two separators", "Fill it in")

        if has_value.all():
            values = cells.parse_floats()
        else:
            values = np.full(has_value.shape, np.nan)
            values[has_value] = cells[has_value].parse_floats()
        if not allow_missing:
            cells.check_tokens_valid(
                np.isfinite(values), "a value is not finite", "Correct or remove that point"
            )

        if b"(" in cells.data:  # accounting notation writes -3 as (3)
            is_parenthesized = cells.get_byte_at_offset(-1) == ord("(")
            is_parenthesized &= cells.get_byte_at_offset(cells.ends - cells.starts) == ord(")")
            cells.check_tokens_valid(
                ~is_parenthesized, "a number in parentheses may be negative", "Write it as 3 or as -3"
            )
        return values

    def build_column_count_error(self, expected_count: int) -> FileFormatError:
        cause = f"has {self.column_count} values where {expected_count} are expected"
        remedy = "Write one point per line with decimal points, or name the columns x, y and z in a header"
        return self.cells.build_error(0, cause, remedy)


def read_points(path: Path, column_count: int = 3) -> np.ndarray:
    """Read the point file `path` into finite float64 (N, `column_count`).

    If `column_count` is 3 and the header names position columns, those are selected. Otherwise, the file must
    have exactly `column_count` numeric columns.
    """
    with translate_format_errors(path):
        table = PointTable(read_bytes(path, MAX_FILE_BYTES))
        columns = find_position_columns(table.column_names) if column_count == 3 else None
        if columns is None:
            has_exact_count = table.column_count == column_count
            columns = list(range(column_count)) if has_exact_count else table.find_numeric_columns()
        if len(columns) != column_count:
            raise table.build_column_count_error(column_count)
        return table.parse_columns(columns)

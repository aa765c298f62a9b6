"""Split the rows of a point file into cells, as byte ranges. `points` states the grammar of the whole file.

There are two modes:

- `split_delimited_cells`: only the header's delimiter separates cells, so a cell may be empty or contain
  spaces.
- `split_uniform_rows`: any run of whitespace and `SEPARATORS` separates cells.

The standard `csv` module is not used for rows. It returns no byte offsets, without which a file cannot be
rewritten with only its numbers changed, and it accepts neither comments nor more than one separator.
"""

import re

import numpy as np

from iarap.formats.text.tokenizer import REST_OF_LINE_PATTERN, TokenizedLines, TokenSpans

SEPARATORS = b",;|\"'()[]{}"

_QUOTE_OR_COMMENT_MARKER = re.compile(rb'"(?:[^"\r\n]|"")*+"|"|#|//')
# A spreadsheet's error value, such as #N/A, is an invalid number and not a comment.
_SPREADSHEET_ERROR = re.compile(rb"#(N/A|(DIV/0|VALUE|REF|NAME|NUM|NULL|SPILL|CALC|ERROR)[!?])")
# The start of a line, or the end of a number or of a bracketed row.
_TEXT_BEFORE_COMMENT = re.compile(rb"(?:^|[\r\n]|\xef\xbb\xbf)[ \t\"]*\Z|[\d.)\]][,;]?[ \t]+\Z|[\d)\]]\Z")
_COMMENT_LOOKBEHIND_BYTES = 200
_NON_EXPONENT_LETTER = re.compile(rb"[A-DF-Za-df-z]")
_SEPARATORS_TO_UNDERSCORES = bytes.maketrans(b" \t" + SEPARATORS, b"_" * (2 + len(SEPARATORS)))
_IS_NUMBER_START = np.isin(np.arange(256), list(b"0123456789+-.#"))  # indexed by byte value
_NUMERIC_KEYWORDS = (b"nan", b"inf", b"na", b"null")


def _is_comment_marker(data: bytes, start: int, end: int) -> bool:
    """Return whether the # or // at `data[start:end]` starts a comment.

    It does if whitespace follows it or the preceding bytes match `_TEXT_BEFORE_COMMENT`, unless it is part of
    a Windows NaN or a spreadsheet error. A marker within a label (`pin #3`, `,#ff0000`) does not.
    """
    is_windows_nan = data[start - 2 : end] == b"1.#"
    if is_windows_nan or _SPREADSHEET_ERROR.match(data, start):
        return False
    if data[end : end + 1].isspace():
        return True
    return bool(_TEXT_BEFORE_COMMENT.search(data[max(start - _COMMENT_LOOKBEHIND_BYTES, 0) : start]))


def mask_comments_and_labels(data: bytes, delimiter: bytes = b"") -> bytes:
    """Return a copy of `data`, of equal length, in which comments are spaces and labels are single tokens.

    A label is a double-quoted cell that contains a letter or the `delimiter`. Its separators are replaced by
    underscores. A quoted cell that starts with "# " is a comment, as saved by a spreadsheet.
    """
    masked = bytearray(data)
    end = 0
    while match := _QUOTE_OR_COMMENT_MARKER.search(data, end):
        start, end = match.span()
        text = match[0]
        is_quoted = text.startswith(b'"')
        if text == b'"':
            if data[start - 1 : start] in b",;\t\n":
                quote = TokenSpans(data, np.array([start]), np.array([end]))
                raise quote.build_error(
                    0, "a quoted cell does not end on its line", "Put each point on one line"
                )
        elif is_quoted and not text.startswith(b'"# '):
            if _NON_EXPONENT_LETTER.search(text) or (delimiter and delimiter in text):
                masked[start + 1 : end - 1] = text[1:-1].translate(_SEPARATORS_TO_UNDERSCORES)
        elif is_quoted or _is_comment_marker(data, start, end):
            end = next(REST_OF_LINE_PATTERN.finditer(data, end)).end()
            masked[start:end] = b" " * (end - start)
    return bytes(masked)


def is_non_numeric(tokens: TokenSpans) -> np.ndarray:
    """Return a mask of the `tokens` whose first byte starts no number, excluding `_NUMERIC_KEYWORDS`."""
    mask = ~_IS_NUMBER_START[tokens.get_byte_at_offset(0)]
    candidates = tokens[mask]
    mask[mask] = ~np.logical_or.reduce([candidates.match_keyword(keyword) for keyword in _NUMERIC_KEYWORDS])
    return mask


def _is_preceded_by_single_byte(tokens: TokenSpans, separator: str) -> np.ndarray:
    """Return a mask (N,) of the `tokens` separated from the previous token by exactly one `separator`."""
    is_adjacent = tokens.starts == np.roll(tokens.ends, 1) + 1
    return is_adjacent & (tokens.get_byte_at_offset(-1) == ord(separator))


def join_labels(lines: TokenizedLines) -> TokenizedLines:
    """Return `lines` with each sequence of non-numeric tokens separated by single spaces merged into one."""
    tokens = lines.tokens
    is_label = is_non_numeric(tokens)
    if not is_label.any():
        return lines
    is_continuation = is_label & np.roll(is_label, 1) & _is_preceded_by_single_byte(tokens, " ")
    is_continued = np.roll(is_continuation, -1)
    cells = TokenSpans(tokens.data, tokens.starts[~is_continuation], tokens.ends[~is_continued])
    cell_indices = np.cumsum(~is_continuation) - 1
    first_cells = cell_indices[lines.start_indices]
    last_cells = cell_indices[lines.start_indices + lines.token_counts - 1]
    return TokenizedLines(cells, first_cells, last_cells - first_cells + 1)


def _find_line_spans(codes: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and end of the line around each of `offsets` (N,) in the bytes `codes`."""
    newline_offsets = np.r_[-1, np.flatnonzero((codes == ord("\n")) | (codes == ord("\r"))), len(codes)]
    next_newlines = np.searchsorted(newline_offsets, offsets)
    return newline_offsets[next_newlines - 1] + 1, newline_offsets[next_newlines]


def split_delimited_cells(lines: TokenizedLines, delimiter: str, column_count: int) -> TokenSpans:
    """Split `lines` at `delimiter` into cells (L, `column_count`), without surrounding spaces or quotes.

    A cell may be empty, and a line may have additional empty cells at its end.
    """
    tokens = lines.tokens
    codes = np.frombuffer(tokens.data, np.uint8)
    # The final entry is a sentinel that ends the last cell of the file.
    delimiter_offsets = np.append(np.flatnonzero(codes == ord(delimiter)), len(codes))
    line_starts, line_ends = _find_line_spans(codes, lines.first_tokens.starts)
    first_delimiters = np.searchsorted(delimiter_offsets, line_starts)
    cell_counts = np.searchsorted(delimiter_offsets, line_ends) - first_delimiters + 1
    last_token_starts = tokens.starts[lines.start_indices + lines.token_counts - 1]
    last_nonempty_columns = np.searchsorted(delimiter_offsets, last_token_starts) - first_delimiters
    is_invalid = (cell_counts < column_count) | (last_nonempty_columns >= column_count)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise lines.first_tokens.build_error(
            index,
            f"has {cell_counts[index]} values where the header names {column_count}",
            "Give every point the header's columns, with decimal points, or put # before it",
        )

    offset_dtype = tokens.starts.dtype
    starts = np.empty((len(lines), column_count), offset_dtype)
    ends = np.empty_like(starts)
    first_tokens = lines.start_indices
    for column in range(column_count):
        cell_ends = np.minimum(delimiter_offsets[first_delimiters + column], line_ends).astype(offset_dtype)
        next_tokens = np.searchsorted(tokens.starts, cell_ends)
        has_tokens = next_tokens > first_tokens
        starts[:, column] = np.where(has_tokens, tokens.starts.take(first_tokens, mode="clip"), cell_ends)
        ends[:, column] = np.where(has_tokens, tokens.ends[next_tokens - 1], cell_ends)
        first_tokens = next_tokens
    return TokenSpans(tokens.data, starts, ends)


def _check_separators(lines: TokenizedLines) -> None:
    """Raise `FileFormatError` if `lines` have an empty cell, or a comma that may be a decimal separator."""
    data = lines.tokens.data
    if b"," not in data and b";" not in data:
        return
    tokens = lines.tokens[lines.start_indices[0] :]
    line_starts = lines.start_indices - lines.start_indices[0]
    has_predecessor = np.ones(len(tokens), bool)  # on the same line
    has_predecessor[line_starts] = False

    # Count the commas and semicolons between each token and its predecessor.
    codes = np.frombuffer(data, np.uint8)
    delimiter_offsets = np.flatnonzero((codes == ord(",")) | (codes == ord(";")))
    delimiter_counts = np.searchsorted(delimiter_offsets, tokens.starts)
    delimiter_counts -= np.searchsorted(delimiter_offsets, np.roll(tokens.ends, 1))
    tokens.check_tokens_valid(
        ~has_predecessor | (delimiter_counts < 2),
        "a value is missing between two separators",
        "Fill it in, or name the columns in a header",
    )

    # A comma directly between a token and a digit may be a decimal mark. It is certainly a separator only if
    # all separators on its line are unquoted commas, and whitespace does not divide the line into x, y and z.
    may_be_fraction = has_predecessor & _is_preceded_by_single_byte(tokens, ",")
    may_be_fraction &= tokens.get_byte_at_offset(0) - np.uint8(ord("0")) < 10
    is_after_comma = codes[delimiter_offsets[np.searchsorted(delimiter_offsets, tokens.starts) - 1]] == ord(
        ","
    )
    is_after_comma &= delimiter_counts == 1
    is_after_comma &= tokens.get_byte_at_offset(-1) != ord('"')
    is_after_comma &= tokens.get_byte_at_offset(-2) != ord('"')
    is_after_whitespace = has_predecessor & (tokens.get_byte_at_offset(-1) <= ord(" "))

    has_possible_fraction = np.logical_or.reduceat(may_be_fraction, line_starts)
    has_other_separator = np.logical_or.reduceat(has_predecessor & ~is_after_comma, line_starts)
    whitespace_counts = np.add.reduceat(is_after_whitespace, line_starts, dtype=np.int32)
    has_three_groups = (whitespace_counts == 2) & (lines.token_counts <= 6)
    is_ambiguous = has_possible_fraction & (has_other_separator | has_three_groups)
    lines.first_tokens.check_tokens_valid(
        ~is_ambiguous,
        "a comma could be a decimal mark or a separator",
        "Write numbers with a decimal point (1.5), and use one kind of separator",
    )


def split_uniform_rows(lines: TokenizedLines) -> TokenSpans:
    """Return the tokens of `lines` as cells (L, columns). Raise `FileFormatError` if token counts differ."""
    _check_separators(lines)
    column_count = int(lines.token_counts[0])
    is_invalid = lines.token_counts != column_count
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise lines.first_tokens.build_error(
            index,
            f"has {lines.token_counts[index]} values where the first point has {column_count}",
            "Give every point the same columns, or put # before it",
        )
    return lines.select_columns(0, column_count)

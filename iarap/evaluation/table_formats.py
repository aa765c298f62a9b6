"""Formatting tables as CSV, Markdown and LaTeX.

CSV has the raw keys and full precision. LaTeX uses booktabs and siunitx. Every format escapes user text, so
that it is not interpreted as a formula or as markup.
"""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import batched
from math import ceil, floor, log10
from statistics import median
from typing import Any, NamedTuple, Self

from iarap.evaluation.groups import SHORT_KEY_NAMES, RecordGroup, flatten_records, get_metric_names
from iarap.evaluation.tables import (
    FOOTNOTE_MARKER,
    FOOTNOTE_TEXT,
    MetricTable,
    TableCell,
    convert_table_to_text_rows,
)

LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"{{{character}}}" for character in "[]*"}
)
LATEX_PREAMBLE = r"""% Needs \usepackage{booktabs,siunitx}.
% The least is in bold, and after a mean is its standard deviation over seeds.
\begingroup
\centering\footnotesize
\setlength{\tabcolsep}{4pt}
\sisetup{mode=text, reset-text-series=false, group-digits=none}"""
LATEX_FOOTNOTE_MARKER = r"$^\dagger$"
MAX_LATEX_TABLE_WIDTH = 115  # characters, or about 6.5 inches; a wider table is split
LATEX_HEADER_WIDTH = 13  # characters, at which a column header is wrapped


def _get_setting_headers(groups: list[RecordGroup]) -> list[str]:
    return [SHORT_KEY_NAMES.get(key, key) for key in groups[0].settings]


def _escape_csv_cell(cell: Any) -> Any:
    """Prefix `cell` with a single quote if it is a string that a spreadsheet would parse as a formula."""
    return "'" + cell if isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) else cell


def _format_csv(rows: Iterable[Sequence[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_csv_cell(cell) for cell in row] for row in rows)
    return buffer.getvalue()


def format_results_csv(groups: list[RecordGroup]) -> str:
    """Format a CSV table with a row for each record in `groups`."""
    metrics = get_metric_names(flatten_records(groups))
    header = ["run", "task", *_get_setting_headers(groups), "seed", "status", *metrics, "message", "source"]
    rows = []
    for group in groups:
        for record in group.records:
            identity = [str(record.path), record.task, *group.settings.values(), record.seed]
            values = [record.metrics.get(metric) for metric in metrics]
            rows.append([*identity, record.status, *values, record.message, record.source_digest])
    return _format_csv([header, *rows])


def format_summary_csv(groups: list[RecordGroup], by_task: bool = False) -> str:
    """Format a CSV table with a row for each of `groups` or, with `by_task`, for each task of each group."""
    metrics = get_metric_names(flatten_records(groups))
    header = [*_get_setting_headers(groups), "runs"]
    for metric in metrics:
        header += [metric, f"{metric}_spread", f"{metric}_median"]

    def build_row(group: RecordGroup) -> list[Any]:
        row = [*group.settings.values(), group.status_summary]
        for metric in metrics:
            row += [*group.statistics(metric), group.median(metric)]
        return row

    if by_task:
        rows = [
            [task, *build_row(group.filter_records_by_task(task))] for group in groups for task in group.tasks
        ]
        return _format_csv([["task", *header], *rows])
    return _format_csv([header, *map(build_row, groups)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _format_markdown_cell(cell: TableCell) -> str:
    if cell.is_best:
        return f"**{cell}**"
    return f"{cell} {FOOTNOTE_MARKER}" if cell.has_footnote else str(cell)


def _format_markdown_table(table: MetricTable) -> str:
    header, *text_rows = convert_table_to_text_rows(table)
    value_count = len(table.value_headers)
    label_count = len(header) - value_count
    alignments = ["---"] * label_count + ["---:"] * value_count
    lines = [[_escape_markdown(text) for text in header], alignments]
    for text_row, row in zip(text_rows, table.rows, strict=True):
        labels = [_escape_markdown(text) for text in text_row[:label_count]]
        lines.append([*labels, *map(_format_markdown_cell, row.cells)])
    heading = f"## {table.metric}\n\n" if table.metric else ""
    return heading + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_markdown(tables: list[MetricTable], warnings: list[str]) -> str:
    """Format `tables` as Markdown, followed by their footnote and the `warnings`."""
    blocks = [_format_markdown_table(table) for table in tables]
    if any(table.has_footnote for table in tables):
        blocks.append(f"{FOOTNOTE_MARKER} {FOOTNOTE_TEXT}\n")
    blocks += [f"{_escape_markdown(warning)}\n" for warning in warnings]
    return "\n".join(blocks)


class NumberFormat(NamedTuple):
    """A fixed-point format with `decimal_count` decimals, in units of 10 ** `exponent`."""

    exponent: int
    decimal_count: int

    @classmethod
    def from_cells(cls, cells: list[TableCell]) -> Self:
        """Choose a format with 3 significant digits for the median magnitude of `cells`.

        Up to 2 decimals are added, so that the minimum magnitude has 2 significant digits.
        """
        magnitudes = [abs(cell.value) for cell in cells if cell.value] or [1.0]
        exponent = 3 * floor(log10(max(magnitudes)) / 3) if max(magnitudes) < 0.1 else 0
        median_order = floor(log10(median(magnitudes))) - exponent
        min_order = floor(log10(min(magnitudes))) - exponent
        median_decimals = 2 - median_order
        min_decimals = min(1 - min_order, median_decimals + 2)
        return cls(exponent, max(0, median_decimals, min_decimals))

    def format_value(self, value: float | None) -> str:
        return "" if value is None else f"{value / 10**self.exponent:.{self.decimal_count}f}"

    def format_latex_scale(self) -> str:
        return rf"($\times 10^{{{self.exponent}}}$)"


class LatexColumn(NamedTuple):
    """A value column, as two LaTeX columns: the number, then its standard deviation and footnote marker."""

    column_spec: str
    header: str
    cells: list[str]
    width: int  # estimated, in characters


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def _format_latex_cell(cell: TableCell, number_format: NumberFormat, is_bold: bool) -> str:
    if cell.value is None:
        number = "{--}"
    elif is_bold:
        number = rf"\bfseries {number_format.format_value(cell.value)}"
    else:
        number = number_format.format_value(cell.value)
    std = "" if cell.std is None else rf"{{\scriptsize\,$\pm$\,{number_format.format_value(cell.std)}}}"
    marker = LATEX_FOOTNOTE_MARKER if cell.has_footnote else ""
    return f"{number} & {std}{marker}"


def _build_latex_column(title: str, cells: list[TableCell], table_format: NumberFormat | None) -> LatexColumn:
    """Format `cells` as a `LatexColumn`.

    Args:
        title: The header of the column.
        cells: Its cells, from top to bottom.
        table_format: The number format of a table whose columns all show one metric. If None, the cells are
            ranked within this column, which has its own number format and shows its scale in the header.
    """
    number_format = table_format or NumberFormat.from_cells(cells)
    numbers = [number_format.format_value(cell.value) for cell in cells]
    best_numbers = {number for number, cell in zip(numbers, cells, strict=True) if cell.is_best}
    latex_cells = []
    for number, cell in zip(numbers, cells, strict=True):
        is_tied_with_best = table_format is None and not cell.has_footnote and best_numbers == {number}
        latex_cells.append(_format_latex_cell(cell, number_format, cell.is_best or is_tied_with_best))

    phrases = re.split(r"(?<=,) | (?=\()", title)  # after a comma, and before a parenthesis
    title_lines = [
        line
        for phrase in phrases
        for line in textwrap.wrap(phrase, LATEX_HEADER_WIDTH, break_long_words=False)
    ]
    header_lines = [_escape_latex(line) for line in title_lines]
    if table_format is None and number_format.exponent:
        header_lines.append(number_format.format_latex_scale())
    header = r"\\".join(header_lines)

    integer_width = max(len(number.partition(".")[0]) for number in numbers) or 1
    std_widths = [len(number_format.format_value(cell.std)) + 2 for cell in cells if cell.std is not None]
    cell_width = integer_width + number_format.decimal_count + 2 + max(std_widths, default=0)
    return LatexColumn(
        column_spec=f"S[table-format={integer_width}.{number_format.decimal_count}]@{{}}l",
        header=rf"\multicolumn{{2}}{{c}}{{\begin{{tabular}}[b]{{@{{}}c@{{}}}}{header}\end{{tabular}}}}",
        cells=latex_cells,
        width=max([cell_width, *map(len, title_lines)]) + 2,
    )


def _split_columns(columns: list[LatexColumn], max_width: int) -> list[Sequence[LatexColumn]]:
    """Split `columns` into the fewest equal parts that each fit in `max_width` characters."""
    parts: list[Sequence[LatexColumn]] = [columns]
    for part_count in range(1, len(columns) + 1):
        parts = list(batched(columns, ceil(len(columns) / part_count), strict=False))
        if all(sum(column.width for column in part) <= max_width for part in parts):
            break
    return parts


def _format_latex_row(labels: list[str], latex_cells: list[str]) -> str:
    return " & ".join([*map(_escape_latex, labels), *latex_cells]) + r" \\"


def _format_tabular(table: MetricTable, columns: Sequence[LatexColumn], title: str) -> str:
    """Format a `tabular` environment with the labels of `table`, the value `columns` and a `title` row."""
    column_count = len(table.label_headers) + 2 * len(columns)
    label_spec = "l" * len(table.label_headers)
    value_spec = " ".join(column.column_spec for column in columns)
    lines = [rf"\begin{{tabular}}{{{label_spec} {value_spec}}}", r"\toprule"]
    if title:
        lines.append(
            rf" & \multicolumn{{{column_count - 1}}}{{c}}{{{title}}} \\ \cmidrule(l){{2-{column_count}}}"
        )
    lines.append(_format_latex_row(table.label_headers, [column.header for column in columns]))
    row_index = 0
    for section in table.sections:
        lines.append(r"\midrule")
        if section.title:
            lines.append(rf"\multicolumn{{{column_count}}}{{l}}{{\emph{{{section.title}}}}} \\")
        for row in section.rows:
            lines.append(_format_latex_row(row.labels, [column.cells[row_index] for column in columns]))
            row_index += 1
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _format_latex_table(table: MetricTable) -> list[str]:
    """Format `table` as one `tabular` environment, or as several if it is wider than a page."""
    table_format = None
    title = ""
    if table.metric:
        table_format = NumberFormat.from_cells([cell for row in table.rows for cell in row.cells])
        title = _escape_latex(table.metric)
        if table_format.exponent:
            title += f" {table_format.format_latex_scale()}"
    columns = [
        _build_latex_column(header, [row.cells[index] for row in table.rows], table_format)
        for index, header in enumerate(table.value_headers)
    ]
    label_columns = zip(table.label_headers, *(row.labels for row in table.rows), strict=True)
    label_width = sum(max(map(len, column)) + 1 for column in label_columns)
    parts = _split_columns(columns, MAX_LATEX_TABLE_WIDTH - label_width)
    return [_format_tabular(table, part, title) for part in parts]


def format_latex(tables: list[MetricTable], warnings: list[str]) -> str:
    """Format `tables` and their footnote as a LaTeX fragment, preceded by the `warnings` as comments."""
    blocks = [tabular for table in tables for tabular in _format_latex_table(table)]
    if any(table.has_footnote for table in tables):
        blocks.append(rf"{LATEX_FOOTNOTE_MARKER}\,{FOOTNOTE_TEXT}")
    body = "\n\\par\\medskip\n".join(blocks)
    comments = [f"% {' '.join(warning.split())}" for warning in warnings]
    return "\n".join([*comments, LATEX_PREAMBLE, body, r"\par\endgroup", ""])

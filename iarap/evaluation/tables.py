"""The content of the report's tables, independent of their file format."""

from typing import NamedTuple

from iarap.evaluation.groups import (
    RecordGroup,
    find_changed_modules,
    flatten_records,
    get_metric_names,
    get_task_names,
)
from iarap.evaluation.labels import METRIC_LABELS, format_number, format_setting_label, format_value_label

FOOTNOTE_MARKER = "†"
FOOTNOTE_TEXT = "A run missed its handles, failed or is missing, so this cannot count as the best."
# For deformations, these metrics appear only in the CSV files.
SECONDARY_METRICS = ("patch_error_mean", "patch_error_max", "off_level")

TextRows = list[list[str]]


class TableCell(NamedTuple):
    """A value with its standard deviation over seeds. `is_best` is never set on a cell with a footnote."""

    value: float | None
    std: float | None = None
    has_footnote: bool = False
    is_best: bool = False

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        text = format_number(self.value)
        return text if self.std is None else f"{text} ± {self.std:.2g}"


class TableRow(NamedTuple):
    labels: list[str]
    cells: list[TableCell]


class TableSection(NamedTuple):
    title: str  # may be empty
    rows: list[TableRow]


class MetricTable(NamedTuple):
    """A table with columns of labels, followed by columns of values."""

    label_headers: list[str]
    value_headers: list[str]
    sections: list[TableSection]
    metric: str = ""  # the label of the metric, if all value columns show the same one

    @property
    def rows(self) -> list[TableRow]:
        return [row for section in self.sections for row in section.rows]

    @property
    def has_footnote(self) -> bool:
        return any(cell.has_footnote for row in self.rows for cell in row.cells)


def _mark_best_cells(cells: list[TableCell]) -> list[TableCell]:
    """Set `is_best` on each of `cells` whose formatted value equals that of the minimum."""
    eligible_values = [cell.value for cell in cells if cell.value is not None and not cell.has_footnote]
    if len(cells) < 2 or not eligible_values:
        return cells
    best_text = format_number(min(eligible_values))

    def is_best(cell: TableCell) -> bool:
        return not cell.has_footnote and cell.value is not None and format_number(cell.value) == best_text

    return [cell._replace(is_best=is_best(cell)) for cell in cells]


def _build_cells(groups: list[RecordGroup], metric: str, use_median: bool = False) -> list[TableCell]:
    """Build a cell with the mean or the median of `metric` for each group, and mark the best.

    A group's cell has a footnote if a run was unsuccessful, or if the group lacks a task of another group.
    """
    all_tasks = get_task_names(groups)
    cells = []
    for group in groups:
        value, std = (group.median(metric), None) if use_median else group.statistics(metric)
        is_complete = group.is_successful and group.tasks == all_tasks
        cells.append(TableCell(value, std, has_footnote=bool(group.records) and not is_complete))
    return _mark_best_cells(cells)


def select_table_metrics(groups: list[RecordGroup]) -> list[str]:
    """Select the metrics of `groups` that the Markdown and LaTeX tables show."""
    metrics = get_metric_names(flatten_records(groups))
    has_deformations = "angle" in metrics
    return [name for name in metrics if not (has_deformations and name in SECONDARY_METRICS)]


def build_summary_table(groups: list[RecordGroup]) -> MetricTable:
    """Build a table of the means of `groups`, and of their medians if any group has multiple runs."""
    metrics = select_table_metrics(groups)
    keys = list(groups[0].settings)
    has_code_column = bool(find_changed_modules(groups)) and "code" not in keys

    def build_labels(group: RecordGroup) -> list[str]:
        labels = [format_value_label(key, value) for key, value in group.settings.items()]
        if has_code_column:
            labels.append(", ".join(sorted({record.source_digest for record in group.records})))
        return [*labels, group.status_summary]

    def build_section(title: str, use_median: bool = False) -> TableSection:
        columns = [_build_cells(groups, metric, use_median) for metric in metrics]
        rows = [
            TableRow(build_labels(group), [column[index] for column in columns])
            for index, group in enumerate(groups)
        ]
        return TableSection(title, rows)

    if any(len(group.records) > 1 for group in groups):
        sections = [build_section("Mean"), build_section("Median", use_median=True)]
    else:
        sections = [build_section("")]
    label_headers = [format_setting_label(key) for key in keys]
    if has_code_column:
        label_headers.append("Code")
    return MetricTable([*label_headers, "Runs"], [METRIC_LABELS[name] for name in metrics], sections)


def _build_task_sections(groups: list[RecordGroup], metrics: list[str]) -> list[TableSection]:
    """Build two sections of `metrics` for `groups`: a row per task, and the mean and median over tasks."""

    def build_row(label: str, row_groups: list[RecordGroup], use_median: bool = False) -> TableRow:
        cells = [cell for metric in metrics for cell in _build_cells(row_groups, metric, use_median)]
        return TableRow([label], cells)

    task_rows = [
        build_row(task, [group.filter_records_by_task(task) for group in groups])
        for task in get_task_names(groups)
    ]
    total_rows = [build_row("Mean", groups), build_row("Median", groups, use_median=True)]
    return [TableSection("", task_rows), TableSection("", total_rows)]


def build_task_tables(groups: list[RecordGroup]) -> list[MetricTable]:
    """Build the metric tables of `groups` that have a row for each task.

    For a single group, there is one table with a column for each metric. For multiple groups, there is a
    table for each metric, with a column for each group.
    """
    metrics = select_table_metrics(groups)
    if len(groups) == 1:
        metric_labels = [METRIC_LABELS[metric] for metric in metrics]
        return [MetricTable(["Task"], metric_labels, _build_task_sections(groups, metrics))]
    group_labels = [group.format_label() for group in groups]
    return [
        MetricTable(["Task"], group_labels, _build_task_sections(groups, [metric]), METRIC_LABELS[metric])
        for metric in metrics
    ]


def convert_table_to_text_rows(table: MetricTable) -> TextRows:
    """Convert `table` to a header and rows of text. Section titles become a column after the labels."""
    has_titles = any(section.title for section in table.sections)
    title_header = ["Statistic"] if has_titles else []
    text_rows = [[*table.label_headers, *title_header, *table.value_headers]]
    for section in table.sections:
        title = [section.title] if has_titles else []
        text_rows += [[*row.labels, *title, *map(str, row.cells)] for row in section.rows]
    return text_rows

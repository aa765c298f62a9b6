"""The evaluation report: collecting results, and writing their tables and figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from iarap.evaluation.groups import RecordGroup, build_version_warnings, get_task_names, group_records
from iarap.evaluation.records import ResultRecord, collect_records
from iarap.evaluation.table_formats import (
    format_latex,
    format_markdown,
    format_results_csv,
    format_summary_csv,
)
from iarap.evaluation.tables import (
    TextRows,
    build_summary_table,
    build_task_tables,
    convert_table_to_text_rows,
)
from iarap.formats.atomic import check_path_writable, write_bytes
from iarap.formats.output_manifest import OutputManifest
from iarap.rendering.cameras import AUTOMATIC_VIEW, View

RESULTS_FILENAME = "results.csv"


@dataclass
class EvaluationReport:
    """The result of `iarap.evaluate`.

    Attributes:
        records: A record of each run or posed mesh.
        groups: The records that are not replaced, grouped by their settings.
        table: The summary table as rows of text, starting with the header.
        written_paths: The output files.
        warnings: Messages that the results come from different code or package versions.
    """

    records: list[ResultRecord]
    groups: list[RecordGroup]
    table: TextRows
    written_paths: list[Path]
    warnings: list[str]


def _format_tables(groups: list[RecordGroup], warnings: list[str]) -> dict[str, str]:
    """Format the tables of `groups` and the `warnings`, and return the text of each file by name."""
    tables_by_stem = {"summary": [build_summary_table(groups)]}
    if len(get_task_names(groups)) > 1:
        tables_by_stem["tasks"] = build_task_tables(groups)
    texts = {RESULTS_FILENAME: format_results_csv(groups)}
    for stem, tables in tables_by_stem.items():
        texts[f"{stem}.csv"] = format_summary_csv(groups, by_task=stem == "tasks")
        texts[f"{stem}.md"] = format_markdown(tables, warnings)
        texts[f"{stem}.tex"] = format_latex(tables, warnings)
    return texts


def _encode_figures(groups: list[RecordGroup]) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and content of every figure that applies to `groups`, as PNG and as PDF."""
    import matplotlib

    from iarap.evaluation.curves import plot_training_curves
    from iarap.evaluation.error_maps import plot_error_maps
    from iarap.evaluation.figures import RC_PARAMS, encode_png_and_pdf
    from iarap.evaluation.morphs import plot_morphs
    from iarap.evaluation.plots import (
        plot_error_vs_time,
        plot_heatmaps,
        plot_metrics_by_setting,
        plot_patch_errors,
    )

    plot_functions = (
        plot_metrics_by_setting,
        plot_heatmaps,
        plot_patch_errors,
        plot_error_vs_time,
        plot_training_curves,
        plot_error_maps,
        plot_morphs,
    )
    with matplotlib.rc_context(RC_PARAMS):
        for plot_function in plot_functions:
            for stem, figure in plot_function(groups):
                for suffix, content in encode_png_and_pdf(figure).items():
                    yield stem + suffix, content


def _write_report_files(groups: list[RecordGroup], warnings: list[str], directory: Path) -> list[Path]:
    """Write the tables and figures of `groups` to `directory`.

    No file is written if any of them would overwrite a user's file.
    """
    contents = {directory / name: text.encode() for name, text in _format_tables(groups, warnings).items()}
    manifest = OutputManifest(directory)
    manifest.check_paths_replaceable(contents)  # fail early, because the figures are slow to draw
    contents |= {directory / name: content for name, content in _encode_figures(groups)}
    manifest.check_paths_replaceable(contents)
    for path, content in contents.items():
        write_bytes(path, content)
        manifest.record_digests([path])
    return list(contents)


def evaluate_paths(
    paths: list[Path], output_directory: Path | None, view: View = AUTOMATIC_VIEW
) -> EvaluationReport:
    """Compare the results at `paths`.

    Args:
        paths: Directories of runs or sweeps, or a rest mesh followed by its poses.
        output_directory: The directory for the tables and figures, or None to write nothing.
        view: The camera settings for error maps. A setting that is unset keeps the value of each run.
    """
    if output_directory:
        check_path_writable(output_directory / RESULTS_FILENAME)
    records = collect_records(paths)
    for record in records:
        record.view = view.apply_defaults(record.view)
    groups = group_records([record for record in records if record.status != "replaced"])
    table = convert_table_to_text_rows(build_summary_table(groups))
    warnings = build_version_warnings(groups)
    written_paths = _write_report_files(groups, warnings, output_directory) if output_directory else []
    return EvaluationReport(records, groups, table, written_paths, warnings)

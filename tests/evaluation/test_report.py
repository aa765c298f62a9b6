"""Tests of the report's tables and figures on synthetic records, and of the camera view of its images."""

import csv
import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from support.shapes import BEND_HANDLES, make_bar

import iarap
from iarap.evaluation.curves import plot_training_curves
from iarap.evaluation.figures import RC_PARAMS, encode_png_and_pdf
from iarap.evaluation.groups import group_records
from iarap.evaluation.plots import (
    plot_error_vs_time,
    plot_heatmaps,
    plot_metrics_by_setting,
    plot_patch_errors,
)
from iarap.evaluation.records import ResultRecord
from iarap.evaluation.table_formats import format_latex, format_markdown, format_summary_csv
from iarap.evaluation.tables import build_summary_table, build_task_tables
from iarap.rendering.cameras import Camera, View
from iarap.rendering.previews import Preview
from iarap.runs.directory import RunDirectory

SPECIAL_CHARACTERS = r"$\alpha_{x}$ & [50%] #1 *{"  # in LaTeX and in Matplotlib's mathtext


class RenderedFigure(NamedTuple):
    figure: Figure
    texts: set[str]
    pdf: bytes


def make_result_record(settings, task="a", seed=0, status="ok", **metrics):
    return ResultRecord(Path(), status, task, seed, {"model.name": "mlp"} | settings, metrics)


def render_figures(plot_function, groups):
    """Encode each figure that `plot_function` yields for `groups`, and return the results by file stem."""
    rendered_by_stem = {}
    with matplotlib.rc_context(RC_PARAMS):
        for stem, figure in plot_function(groups):
            pdf = encode_png_and_pdf(figure)[".pdf"]
            texts = {text.get_text() for text in figure.findobj(Text)}
            rendered_by_stem[stem] = RenderedFigure(figure, texts, pdf)
    return rendered_by_stem


@pytest.fixture
def method_groups():
    """Grouped records of 3 methods, 3 tasks and 2 seeds.

    NFGP has the lowest errors, but its status on task "c" is "unmet".
    """
    errors_by_model = {"mlp": (1, 2, 30), "arap": (4, 5, 6), "nfgp": (0.1, 0.2, 0.3)}
    records = []
    for model, errors in errors_by_model.items():
        for task, error in zip("abc", errors, strict=True):
            status = "unmet" if (model, task) == ("nfgp", "c") else "ok"
            for seed in (0, 1):
                records.append(
                    make_result_record({"model.name": model}, task, seed, status, angle=error + seed)
                )
    return group_records(records)


def test_summary_has_means_and_medians_and_excludes_unmet_from_best(method_groups):
    rows = {row["model"]: row for row in csv.DictReader(format_summary_csv(method_groups).splitlines())}
    assert rows["mlp"]["angle"] == "11.5"
    assert rows["mlp"]["angle_median"] == "2.5"
    markdown = format_markdown([build_summary_table(method_groups)], [])
    bold_rows = re.findall(r"\| ([^|]+) \| 6 \| (\w+) \| \*\*", markdown)
    assert bold_rows == [("ARAP", "Mean"), ("Implicit-ARAP (MLP)", "Median")]
    assert "| NFGP | 6: 2 unmet | Mean | 0.7 ± 0.71 † |" in markdown


def test_task_table_marks_best_method_in_each_row(method_groups):
    (table,) = build_task_tables(method_groups)
    best_methods = {}
    for row in table.rows:
        best_index = [cell.is_best for cell in row.cells].index(True)
        best_methods[row.labels[0]] = table.value_headers[best_index]
    expected = {"a": "NFGP", "b": "NFGP", "c": "ARAP", "Mean": "ARAP", "Median": "Implicit-ARAP (MLP)"}
    assert best_methods == expected


def test_method_with_missing_task_is_not_marked_best():
    records = [
        make_result_record({}, "a", angle=2),
        make_result_record({}, "b", angle=9),
        make_result_record({"model.name": "arap"}, "a", angle=3),
    ]
    mean_rows = build_summary_table(group_records(records)).sections[0].rows
    arap_cell, mlp_cell = [row.cells[0] for row in mean_rows]
    assert arap_cell.value == 3
    assert arap_cell.has_footnote
    assert not arap_cell.is_best
    assert mlp_cell.value == 5.5
    assert not mlp_cell.has_footnote
    assert mlp_cell.is_best


def test_latex_column_has_uniform_decimal_count():
    angles_by_steps = {1: 12.345, 2: 0.5, 3: 3}
    records = [
        make_result_record({"steps": steps}, angle=angle, handle_mean=angle * 1e-5)
        for steps, angle in angles_by_steps.items()
    ]
    latex = format_latex([build_summary_table(group_records(records))], [])
    assert "S[table-format=2.2]" in latex
    assert r"\times 10^{-6}" in latex
    assert r"\toprule" in latex
    assert re.findall(r"^\d & 1 & (.+?) &", latex, re.MULTILINE) == ["12.35", r"\bfseries 0.50", "3.00"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX, with booktabs and siunitx")
def test_latex_with_special_characters_compiles(tmp_path, method_groups):
    records = [
        make_result_record({"model.name": SPECIAL_CHARACTERS}, SPECIAL_CHARACTERS, angle=1, volume=None),
        make_result_record({}, "[b]", status="failed"),
    ]
    groups = [*group_records(records), *method_groups]
    tables = [build_summary_table(groups), *build_task_tables(groups)]
    body = format_latex(tables, [f"A warning\n{SPECIAL_CHARACTERS}"])
    preamble = r"\documentclass{article}\usepackage{booktabs,siunitx}\begin{document}"
    (tmp_path / "page.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "page"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert process.returncode == 0, process.stdout[-2000:]


def test_two_swept_settings_produce_labeled_heatmap_with_truetype_fonts():
    records = [
        make_result_record({"data.radius": radius, "data.density": density}, angle=radius * density)
        for radius in (0.1, 0.02)
        for density in (30, 4, 10)
    ]
    records[0].status = "failed"
    records[0].metrics = {}
    rendered_by_stem = render_figures(plot_heatmaps, group_records(records))
    assert list(rendered_by_stem) == ["heat_data.radius_data.density"]
    figure, texts, pdf = rendered_by_stem["heat_data.radius_data.density"]
    assert {"Patch radius", "Patch density", "n/a†"} < texts
    values = figure.axes[0].collections[0].get_array().filled(-1)
    assert values.ravel().tolist() == pytest.approx([0.08, 0.2, 0.6, 0.4, 1, -1])
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_error_vs_time_labels_points_without_parsing_mathtext():
    records = [
        make_result_record(
            {"model.name": model, "steps": steps},
            seed=seed,
            angle=1e3 / steps**2 + seed,
            seconds=steps + seed,
        )
        for model in ("sr_arap", SPECIAL_CHARACTERS)
        for steps in (5, 500)
        for seed in (0, 1)
    ]
    groups = group_records(records)
    figure, texts, _ = render_figures(plot_error_vs_time, groups)["error_against_time"]
    axes = figure.axes[0]
    assert [label.get_text() for label in axes.texts] == ["5", "500"] * 2
    assert {"SR-ARAP", SPECIAL_CHARACTERS} < texts
    assert not any("mathdefault" in text for text in texts)
    assert all(error_bars.has_xerr for error_bars in axes.containers)
    assert all(error_bars.has_yerr for error_bars in axes.containers)
    assert render_figures(plot_metrics_by_setting, groups).keys() == {"by_model", "by_steps"}


def test_tick_labels_do_not_overlap_when_setting_includes_zero():
    groups = group_records(
        [make_result_record({"loss.eikonal": weight}, angle=1) for weight in (0, 1, 10, 1000)]
    )
    (axes,) = render_figures(plot_metrics_by_setting, groups)["by_loss.eikonal"].figure.axes
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert len(boxes) == 4
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_patch_error_plot_has_mean_to_max_band_for_both_methods():
    records = [
        make_result_record(
            {"data.resolution": resolution},
            patch_error_mean=1 / resolution,
            patch_error_max=8 / resolution,
            cubes_error_mean=3 / resolution,
            cubes_error_max=24 / resolution,
        )
        for resolution in (16, 32)
    ]
    figure, texts, _ = render_figures(plot_patch_errors, group_records(records))["patch_error"]
    (axes,) = figure.axes
    band_ordinates = [band.get_paths()[0].vertices[:, 1] for band in axes.collections]
    assert [[y.min(), y.max()] for y in band_ordinates] == [[3 / 32, 1.5], [1 / 32, 0.5]]
    assert axes.get_yscale() == "log"
    assert {"Patches", "Marching cubes"} < texts


def test_training_curve_is_seed_mean_with_min_max_band(tmp_path):
    records = []
    for seed, losses in enumerate([[4, 2, 1], [8, 6]]):
        record = make_result_record({}, seed=seed, angle=1)
        record.run_directory = RunDirectory(tmp_path / str(seed))
        history = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
        record.run_directory.write_history(history)
        records.append(record)
    (axes,) = render_figures(plot_training_curves, group_records(records))["losses_a"].figure.axes
    assert axes.lines[0].get_ydata().tolist() == [6, 4, 3.5]
    assert axes.get_ylabel() == "Total loss"
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {1, 2, 4, 6, 8}


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_camera_is_right_handed_for_every_up_axis(up):
    sign = -1 if up.startswith("-") else 1
    up_direction = sign * np.eye(3)["xyz".index(up[-1])]
    point_sets = [make_bar().vertices]
    horizontal_axes = Camera.from_best_view(point_sets, view=View(up, azimuth=70, elevation=0)).axes
    elevated_axes = Camera.from_best_view(point_sets, view=View(up, azimuth=70, elevation=30)).axes
    assert np.allclose(horizontal_axes[1], up_direction)
    assert elevated_axes[2] @ up_direction == pytest.approx(0.5)
    assert np.linalg.det(elevated_axes) == pytest.approx(1)


def test_camera_shows_pinned_end_at_bottom():
    vertices = make_bar().vertices[:, ::-1]
    pinned_points = vertices[vertices[:, 2] > 0.8]
    camera = Preview(vertices, vertices, make_bar().faces, pinned_points, pinned_points).build_camera()
    up_direction = camera.axes[1]
    assert up_direction[2] < -0.6


def test_view_changes_images_but_not_job_identity(cli_runner, tmp_path):
    run_directory = tmp_path / "run"
    report_directory = tmp_path / "report"

    def render_run_image(*view_overrides):
        overrides = ("model=arap", "steps=10", *view_overrides)
        iarap.deform(make_bar(), BEND_HANDLES, *overrides, run=run_directory, resume=True)
        return (run_directory / "picture.png").read_bytes()

    def render_error_map(*options):
        status, _, _ = cli_runner("evaluate", run_directory, "-o", report_directory, *options)
        assert status == 0
        return next(report_directory.glob("error_maps*.png")).read_bytes()

    assert render_run_image() != render_run_image("view.up=-x", "view.azimuth=40")
    error_map = render_error_map()  # uses the view that the run stored
    assert error_map == render_error_map("--up", "-x", "--azimuth", "40")
    assert error_map != render_error_map("--elevation", "-30")

    png_stems = {path.stem for path in report_directory.glob("*.png")}
    pdf_stems = {path.stem for path in report_directory.glob("*.pdf")}
    assert png_stems == pdf_stems
    assert len(png_stems) == 2

    status, _, stderr = cli_runner("evaluate", run_directory, "-o", report_directory, "--up", "w")
    assert status == 2
    assert "view.up is 'w'" in stderr

"""A run records its code version, and results of different versions are never mixed silently."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.shapes import BEND_HANDLES, make_bar

import iarap
from iarap.config.compose import build_config
from iarap.formats.shape_io import write_mesh
from iarap.jobs.sweeps import run_sweep_job_in_process
from iarap.runs import provenance
from iarap.runs.directory import RunDirectory

REPOSITORY_ROOT = Path(__file__).parents[2]
ARAP_OVERRIDES = ("model=arap", "steps=10")
CUSTOM_SOLVER_SOURCE = """
import custom_constants
from iarap.solvers.classical import Arap

class Solver(Arap):
    pass
"""


def set_source_digest(monkeypatch, digest):
    monkeypatch.setattr(provenance, "compute_source_digest", lambda: digest)


def write_input_files(directory):
    write_mesh(*make_bar(), directory / "bar.ply")
    (directory / "bend.yaml").write_text(yaml.safe_dump(BEND_HANDLES))


def run_sweep_job(sweep_directory, *extra_overrides):
    """Run one ARAP job with `extra_overrides` in this process, as part of the sweep in `sweep_directory`."""
    input_directory = sweep_directory.parent
    input_overrides = [f"shape='{input_directory}/bar.ply'", f"handles='{input_directory}/bend.yaml'"]
    overrides = [*ARAP_OVERRIDES, *input_overrides, *extra_overrides]
    return run_sweep_job_in_process(build_config(overrides), sweep_directory, overrides)


def read_files(directory):
    """Return the content of each file directly in `directory`, by name."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def list_evaluated_digests(sweep_directory):
    """Return the source digests of the runs in `sweep_directory` that `evaluate` averages.

    Assert that the report has no warnings.
    """
    report = iarap.evaluate(sweep_directory)
    assert report.warnings == []
    return [record.source_digest for record in report.groups[0].records]


@pytest.fixture
def sweep_directory(tmp_path):
    """The directory of a sweep without jobs. Its parent directory contains bar.ply and bend.yaml."""
    write_input_files(tmp_path)
    directory = tmp_path / "sweep"
    directory.mkdir()
    (directory / "multirun.yaml").touch()
    return directory


def test_source_digest_covers_only_the_files_that_jobs_use(tmp_path, monkeypatch):
    ignore_function = shutil.ignore_patterns("conf", "datamodules", "__pycache__")
    for name in ("iarap", "conf", "datamodules"):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, ignore=ignore_function)
    original_digest = provenance.compute_source_digest()
    compute_uncached_digest = provenance.compute_source_digest.__wrapped__
    monkeypatch.setattr(provenance, "__file__", str(tmp_path / "iarap/runs/provenance.py"))
    monkeypatch.setattr(provenance, "files", lambda _: tmp_path / "conf")

    for name in ("conf/experiment/table1.yaml", "iarap/evaluation/plots.py"):
        (tmp_path / name).write_text("# changed")
    assert compute_uncached_digest() == original_digest

    digests = {original_digest}
    for name in ("iarap/training/losses/arap.py", "conf/model/mlp.yaml", "datamodules/base.py"):
        (tmp_path / name).write_text("# changed")
        digests.add(compute_uncached_digest())
    assert len(digests) == 4


@pytest.mark.slow
def test_sweep_reruns_when_a_module_imported_by_a_component_changes(tmp_path):
    write_input_files(tmp_path)
    (tmp_path / "custom_solver.py").write_text(CUSTOM_SOLVER_SOURCE)
    overrides = ["shape=bar.ply", "handles=bend.yaml", *ARAP_OVERRIDES, "model._target_=custom_solver.Solver"]
    arguments = [sys.executable, REPOSITORY_ROOT / "train.py", "-m", *overrides, "name=custom"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPOSITORY_ROOT}"}
    for gain in (1, 20):
        (tmp_path / "custom_constants.py").write_text(f"GAIN = {gain}")
        process = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Already" not in process.stdout
    assert "the code has changed: custom_solver (" in process.stdout, process.stderr

    second_run = RunDirectory(next(tmp_path.glob("runs/custom/*-2")))
    (version,) = second_run.read_versions()
    assert version.source.keys() == {"iarap", "custom_solver"}
    assert {"python", "torch", "lightning"} < version.packages.keys()


def test_sweep_keeps_results_of_other_code_version_and_reuses_them_only_on_request(
    sweep_directory, monkeypatch
):
    set_source_digest(monkeypatch, "old")
    old_job = run_sweep_job(sweep_directory)
    old_files = read_files(old_job.directory)
    assert old_job.status == "Done"
    repeated_job = run_sweep_job(sweep_directory)
    assert repeated_job.status == "Already done"
    assert repeated_job.directory == old_job.directory
    assert repeated_job.failure is None
    assert repeated_job.note == ""

    set_source_digest(monkeypatch, "new")
    reused_job = run_sweep_job(sweep_directory, "reuse=any_code")
    assert reused_job.status == "Already done"
    assert reused_job.directory == old_job.directory
    assert "iarap (old, new)" in reused_job.note

    new_job = run_sweep_job(sweep_directory)
    assert new_job.status == "Done"
    assert new_job.directory == f"{old_job.directory}-2"
    assert "reuse=any_code" in new_job.note
    assert read_files(old_job.directory) == old_files
    assert run_sweep_job(sweep_directory, "reuse=any_code").directory == new_job.directory
    assert list_evaluated_digests(sweep_directory) == ["new"]

    set_source_digest(monkeypatch, "old")
    reverted_job = run_sweep_job(sweep_directory)
    assert reverted_job.status == "Already done"
    assert reverted_job.directory == old_job.directory
    assert list_evaluated_digests(sweep_directory) == ["old"]
    groups = iarap.evaluate([old_job.directory, new_job.directory]).groups
    assert [group.format_label() for group in groups] == ["Code new", "Code old"]


def test_evaluate_warns_about_mixed_code_versions(sweep_directory, monkeypatch, cli_runner, tmp_path):
    for seed, digest in enumerate(("old", "new")):
        set_source_digest(monkeypatch, digest)
        run_sweep_job(sweep_directory, f"seed={seed}")
    status, stdout, stderr = cli_runner("evaluate", sweep_directory, "-o", tmp_path / "report")
    assert status == 0
    assert "new, old" in stdout
    assert "different code: iarap (old, new)" in stderr
    for filename in ("summary.md", "summary.tex"):
        assert "different code" in (tmp_path / "report" / filename).read_text()


def test_finished_run_is_backed_up_when_resumed_with_other_code_version(monkeypatch, tmp_path):
    set_source_digest(monkeypatch, "old")
    iarap.deform(make_bar(), BEND_HANDLES, *ARAP_OVERRIDES, run=tmp_path)
    expected_backup = read_files(tmp_path)
    expected_backup.pop(".lock", None)

    set_source_digest(monkeypatch, "new")
    notes = iarap.deform(make_bar(), BEND_HANDLES, run=tmp_path, resume=True).notes
    assert "iarap (old, new)" in notes[0]
    assert "earlier-1" in notes[1]
    assert read_files(tmp_path / "earlier-1") == expected_backup

    iarap.deform(make_bar(), BEND_HANDLES, run=tmp_path, resume=True)
    assert [record.source_digest for record in iarap.evaluate(tmp_path).records] == ["old then new"]
    assert not (tmp_path / "earlier-2").exists()


def test_malformed_versions_are_rejected_by_name(tmp_path):
    (tmp_path / "config.yaml").write_text("{format_version: 2, versions: [1]}")
    with pytest.raises(iarap.InputError, match="invalid 'versions'"):
        iarap.evaluate(tmp_path)

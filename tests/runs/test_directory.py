"""Allocating and locking a run directory, so that it holds only one job."""

import pytest
from support.shapes import make_bar

import iarap
from iarap.config.compose import build_config
from iarap.jobs.job import Job
from iarap.runs.directory import RunDirectory


def create_job(run_path, *overrides):
    return Job(build_config(["model=graph", f"run='{run_path}'", *overrides]))


def test_concurrent_allocations_get_distinct_directories(tmp_path):
    stem = tmp_path / "new/bar"
    with (
        RunDirectory.allocate_directory(stem, resume=False) as first_run,
        RunDirectory.allocate_directory(stem, resume=False) as second_run,
    ):
        assert first_run.path.name == "bar.run"
        assert second_run.path.name == "bar.run-2"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("resume", [False, True])
def test_only_one_of_two_concurrent_jobs_locks_the_directory(tmp_path, resume):
    first_job = create_job(tmp_path, f"resume={resume}", "name=first")
    second_job = create_job(tmp_path, f"resume={resume}", "name=second")
    with first_job, pytest.raises(iarap.InputError, match="in use by a job"), second_job:
        first_job.start_recording()
        second_job.start_recording()
    run = RunDirectory(tmp_path)
    assert run.read_config()["name"] == "first"
    assert not run.failure_path.exists()


def test_start_recording_rejects_a_directory_used_since_the_job_was_entered(tmp_path):
    with create_job(tmp_path) as job:
        iarap.deform(make_bar(), [{"select": {"vertices": [0]}, "translate": [0, 1, 0]}], run=tmp_path)
        with pytest.raises(iarap.InputError, match="in use"):
            job.start_recording()

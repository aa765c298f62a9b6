"""Jobs that run out of disk space or memory, and settings that are rejected."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support.shapes import BEND_HANDLES, FAST_OVERRIDES, make_bar

import iarap
from iarap.formats.shape_io import write_mesh

SUPPORT_DIRECTORY = Path(__file__).parents[1] / "support"
UNALLOCATABLE_BYTE_COUNT = 1 << 60
MAX_FILE_BYTES = 200_000  # less than a checkpoint

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX limits and signals")


def run_iarap_process(directory, *arguments, **options):
    """Write bar.ply and bend.yaml to `directory`, and run `iarap` there with `arguments` as a subprocess.

    The module `faulty` is importable in the subprocess. `options` are passed to `subprocess.run`.
    """
    write_mesh(*make_bar(), directory / "bar.ply")
    (directory / "bend.yaml").write_text(yaml.safe_dump(BEND_HANDLES))
    import_paths = filter(None, [str(SUPPORT_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    command = [sys.executable, "-m", "iarap", *arguments]
    return subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True, check=False, **options
    )


@requires_posix
@pytest.mark.parametrize("trainer", ["cpu", "ddp"])
@pytest.mark.slow
def test_checkpoint_write_failure_is_reported_without_traceback(tmp_path, trainer):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))

    arguments = ("deform", "bar.ply", "bend.yaml", "-o", "out.ply")
    overrides = ("steps=2", "data.pool=300", f"trainer={trainer}", "trainer.accelerator=cpu")
    process = run_iarap_process(tmp_path, *arguments, *overrides, preexec_fn=limit_file_size)
    assert process.returncode == 2, process.stderr
    assert "Traceback" not in process.stderr
    assert "checkpoint.ckpt: cannot be written" in process.stderr
    assert "Free disk space" in process.stderr
    assert not list(tmp_path.rglob(".partial*"))


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device", "events.log")


def raise_gpu_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def fail_numpy_allocation():
    np.empty(UNALLOCATABLE_BYTE_COUNT, np.uint8)


def fail_torch_allocation():
    torch.empty(UNALLOCATABLE_BYTE_COUNT, dtype=torch.uint8)


def wrap_allocation_failure_in_input_error():
    try:
        fail_torch_allocation()
    except RuntimeError:
        raise iarap.InputError("The file is corrupt.") from None


@pytest.mark.parametrize(
    ("raise_error", "expected_status", "expected_message"),
    [
        (raise_disk_full, 2, "events.log: cannot be written (No space left on device). Free disk space"),
        (fail_numpy_allocation, 4, "machine ran out of memory"),
        (fail_torch_allocation, 4, "machine ran out of memory"),
        (wrap_allocation_failure_in_input_error, 4, "machine ran out of memory"),
        (raise_gpu_out_of_memory, 4, "GPU ran out of memory"),
    ],
)
def test_resource_exhaustion_prints_one_error_and_sets_exit_status(
    cli_runner, bar_task_paths, tmp_path, monkeypatch, raise_error, expected_status, expected_message
):
    monkeypatch.setattr("iarap.jobs.deform.build_problem", lambda *_, **__: raise_error())
    status, _, stderr = cli_runner("deform", *bar_task_paths, "-o", tmp_path / "out.ply")
    assert status == expected_status
    assert expected_message in stderr
    assert stderr.count("\n") == 1
    failure = json.loads((tmp_path / "out.run/failure.json").read_text())
    assert expected_message in failure["error"]
    assert failure["traceback"] is None


def test_unexpected_exception_propagates(cli_runner, bar_task_paths, tmp_path, monkeypatch):
    monkeypatch.setattr("iarap.jobs.deform.build_problem", lambda *_, **__: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match"):
        cli_runner("deform", *bar_task_paths, "-o", tmp_path / "out.ply")


@requires_posix
@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.slow
def test_sweep_continues_after_a_job_is_killed(tmp_path, worker_count):
    arguments = ("train", "-m", "shape=bar.ply", "handles=bend.yaml", "name=kill", "seed=0,1,2")
    overrides = ("model=graph", "model._target_=faulty.SelfKillingSolver")
    process = run_iarap_process(tmp_path, *arguments, *overrides, f"hydra.launcher.n_jobs={worker_count}")
    assert process.returncode == 4, process.stderr
    assert "Traceback" not in process.stderr
    records = sorted(iarap.evaluate(tmp_path / "runs/kill").records, key=lambda record: record.seed)
    assert [(record.seed, bool(record.metrics)) for record in records] == [(0, True), (1, False), (2, True)]
    assert "was killed" in records[1].message


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["out=other.ply"], "out is given as an argument"),
        (["shape=other.ply"], "shape is given as an argument"),
        (["++handles=other.yaml"], "handles is given as an argument"),
        (["run=other"], "run is given as an argument"),
        (["--frames", 3, "animation.frames=5"], "animation.frames is given as an argument"),
        (["animation.steps=5"], "needs --frames"),
        (["target=other.ply"], "target is not an input"),
        (["tasks=directory", "task=a/b"], "for `iarap train`"),
        (["sweep=slurm"], "for `iarap train`"),
        (["hydra.run.dir=other"], "for `iarap train`"),
        (["fit.steps=5"], "fit.steps needs fit_first=true"),
        (["model=mlp", "fit.model.width=8"], "fit.model.width needs fit_first=true"),
    ],
)
def test_deform_rejects_unused_overrides(cli_runner, bar_task_paths, tmp_path, overrides, expected_message):
    paths_before = sorted(tmp_path.iterdir())
    status, _, stderr = cli_runner("deform", *bar_task_paths, "-o", tmp_path / "out.ply", *overrides)
    assert status == 2
    assert expected_message in stderr
    assert sorted(tmp_path.iterdir()) == paths_before


@pytest.mark.slow
def test_other_commands_reject_unused_overrides(cli_runner, bar_task_paths, tmp_path):
    shape_path, _ = bar_task_paths
    output_path = tmp_path / "out.safetensors"
    morph_arguments = ("morph", shape_path, shape_path, "-o", output_path)
    train_arguments = ("train", "shape=a.ply", "handles=h.yaml")
    for arguments, expected_message in [
        (("fit", shape_path, "-o", output_path, "handles=h.yaml"), "handles is not an input"),
        ((*morph_arguments, "--frames", 3, "frames=5"), "frames is given as an argument"),
        ((*morph_arguments, "fit.steps=5"), "needs study.noise"),
        ((*train_arguments, "landmarks=l.txt"), "landmarks is not an input"),
        ((*train_arguments, "task=a/b"), "needs both"),
    ]:
        status, _, stderr = cli_runner(*arguments)
        assert status == 2
        assert expected_message in stderr


def test_stored_config_restores_only_builtin_loggers_and_callbacks(tmp_path):
    overrides = (
        "logger=tensorboard",
        "callbacks=[early_stopping,learning_rate]",
        "callbacks.early_stopping.patience=7",
    )
    iarap.deform(make_bar(), BEND_HANDLES, *FAST_OVERRIDES, *overrides, run=tmp_path)
    config_path = tmp_path / "config.yaml"
    config = yaml.safe_load(config_path.read_text())
    iarap.deform(make_bar(), BEND_HANDLES, run=tmp_path, resume=True)
    assert yaml.safe_load(config_path.read_text()) == config | {"resume": True}

    external_component = {"_target_": "this.s"}  # Nothing else imports the standard module `this`.
    early_stopping = config["callbacks"]["early_stopping"]
    for changed_sections in (
        {"logger": external_component},
        {"logger": config["logger"] | {"name": external_component}},
        {"logger": config["logger"] | {"save_dir": "other_directory"}},
        {"callbacks": {"early_stopping": external_component}},
        {"callbacks": {"early_stopping": early_stopping | {"monitor": [external_component]}}},
        {"model": config["model"] | early_stopping},
    ):
        config_path.write_text(yaml.safe_dump(config | changed_sections))
        with pytest.raises(iarap.InputError, match="imports no code"):
            iarap.deform(make_bar(), BEND_HANDLES, run=tmp_path, resume=True)
    assert "this" not in sys.modules

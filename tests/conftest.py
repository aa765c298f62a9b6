"""Fixtures and process settings for all tests."""

import os
import socket
import sys

import pytest
import torch
import yaml
from support.shapes import BEND_HANDLES, make_bar

from iarap.formats.shape_io import write_mesh

# Tests run in parallel, and a resumed run only equals an uninterrupted one at the same thread count.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _torch_seed():
    torch.manual_seed(0)


@pytest.fixture
def bar_task_paths(tmp_path):
    """The paths of a bar mesh and of a `BEND_HANDLES` file. The mesh path is invalid in Hydra's grammar."""
    shape_path = tmp_path / "My Scan (2), é.ply"
    handles_path = tmp_path / "handles.yaml"
    write_mesh(*make_bar(), shape_path)
    handles_path.write_text(yaml.safe_dump(BEND_HANDLES))
    return shape_path, handles_path


@pytest.fixture
def cli_runner(capsys, monkeypatch):
    """A function that runs `iarap` in this process, and returns its exit status, stdout and stderr."""
    from iarap.cli.app import app
    from iarap.cli.process import execute_command

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["iarap"])
        string_arguments = [str(argument) for argument in arguments]
        status = execute_command(lambda: app(string_arguments, prog_name="iarap"))
        stdout, stderr = capsys.readouterr()
        return status, stdout, stderr

    return run_command


@pytest.fixture
def private_wandb(tmp_path, monkeypatch):
    """An isolated W&B environment without a login or system monitoring, which opens no connection offline."""
    import wandb

    inherited_names = [name for name in os.environ if name.startswith("WANDB_")]
    for name in inherited_names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    # The server's address is a port that is bound here and does not listen, so any connection fails.
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        host, port = reserved_socket.getsockname()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{host}:{port}")
        yield
        wandb.teardown()  # W&B caches the environment until it is torn down.

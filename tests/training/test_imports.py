"""The package's public names, and which modules an import loads."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import iarap

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_script(script, directory):
    """Run the Python source `script` in a new process in `directory`, and assert that it succeeds."""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=directory, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_checkout_has_no_duplicate_classes_or_unintended_submodules():
    script = """
import importlib.util

import iarap
import datamodules.shapes

assert datamodules.PatchDataModule is iarap.PatchDataModule
assert datamodules.shapes.PatchDataModule is iarap.PatchDataModule
assert not importlib.util.find_spec("iarap.evaluate")
assert not importlib.util.find_spec("iarap.tests")
assert callable(iarap.evaluate)
assert all(getattr(iarap, name) for name in iarap.__all__)
"""
    run_script(script, REPOSITORY_ROOT)


@pytest.mark.slow
def test_patch_sampler_and_classical_solver_do_not_import_lightning():
    script = """
import sys

import iarap
import iarap.training.samplers.patches
from support.shapes import BEND_HANDLES, make_bar

iarap.deform(make_bar(), BEND_HANDLES, model="arap", steps=10)
assert "lightning" not in sys.modules
assert "torchmetrics" not in sys.modules
"""
    run_script(script, REPOSITORY_ROOT / "tests")


def test_every_public_callable_has_inspectable_signature():
    callables = []
    for name in iarap.__all__:
        exported = getattr(iarap, name)
        is_class = isinstance(exported, type)
        if is_class:
            callables += [member for member in vars(exported).values() if inspect.isfunction(member)]
        if not (is_class and issubclass(exported, Exception)):
            callables.append(exported)
    signatures = [inspect.signature(function) for function in callables]
    assert len(signatures) > 50

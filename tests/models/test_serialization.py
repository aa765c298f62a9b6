"""The registry of kinds, and the safety of loading stored models."""

import ast
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import iarap
from iarap.models.serialization import BUILTIN_KINDS

PACKAGE_DIRECTORY = Path(iarap.__file__).parent


def find_defined_kinds():
    """Yield (kind, module name) for each class statement of the package that has a `kind` keyword."""
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                for keyword in node.keywords:
                    if keyword.arg == "kind":
                        yield ast.literal_eval(keyword.value), module_name


def test_builtin_kinds_lists_each_defined_kind_with_its_module():
    assert sorted(BUILTIN_KINDS.items()) == sorted(find_defined_kinds())


class FileCreatingPickle:
    """An object whose unpickling creates the file at `marker_path`."""

    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def test_load_executes_no_pickled_code(tmp_path):
    marker_path = tmp_path / "executed"
    torch.save({"weights": FileCreatingPickle(marker_path)}, tmp_path / "field.pt")
    with pytest.raises(iarap.InputError, match="more than plain tensors"):
        iarap.load(tmp_path / "field.pt")
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("format_version", "width", "message"), [(1, 10**9, "width is 1000000000"), (2, 8, "newer iarap")]
)
def test_load_rejects_oversized_network_and_newer_format(format_version, width, message, tmp_path):
    description = {"kind": "neural_field", "settings": {"architecture": "fast", "width": width, "depth": 2}}
    header = json.dumps({"format_version": format_version, "architecture": description})
    safetensors.torch.save_file({}, tmp_path / "field.safetensors", {"iarap": header})
    with pytest.raises(iarap.InputError, match=message):
        iarap.load(tmp_path / "field.safetensors")

"""Reading and writing stored models: fields, maps and morphs.

iarap writes safetensors files whose metadata describes the architecture. It also reads the `.pt` state dicts
of the SDF networks that the paper's authors released, `.npy` grids, and the models in a run directory.
"""

import io
import json
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable, read_bytes, write_bytes
from iarap.formats.grids import GRID_SUFFIX, get_grid_metadata_path, is_grid_path, read_grid
from iarap.formats.output_writer import WriteResult
from iarap.models.fields.base import Field
from iarap.models.fields.neural import NeuralField
from iarap.models.maps.deformation import Deformation
from iarap.models.serialization import Storable, deserialize_module, serialize_module
from iarap.runtime.determinism import reserve_generator

FORMAT_VERSION = 1  # of the safetensors metadata
MAX_WEIGHTS_BYTES = 2 << 30
MAX_TORCH_FILE_BYTES = 256 << 20
PAPER_LAYER_COUNT = 8  # linear layers in the authors' SDF network

WEIGHTS_SUFFIX = ".safetensors"
FIELD_SUFFIXES = (WEIGHTS_SUFFIX, ".pt", ".pth", GRID_SUFFIX)

# File names in a run directory.
MAP_FILE = f"map{WEIGHTS_SUFFIX}"
FIELD_FILE = f"field{WEIGHTS_SUFFIX}"
MORPH_FILE = f"morph{WEIGHTS_SUFFIX}"


def is_weights_path(path: Path) -> bool:
    return path.suffix.lower() == WEIGHTS_SUFFIX


def is_grid_with_bounds(shape: Any) -> bool:
    """Return whether `shape` is a pair of a 3D array and its bounds."""
    return isinstance(shape, tuple | list) and len(shape) == 2 and getattr(shape[0], "ndim", 0) == 3


def is_field(shape: Any) -> bool:
    """Return whether `shape` is a field: a field file, a run directory, a callable or a grid with bounds."""
    if isinstance(shape, str | os.PathLike):
        return Path(shape).suffix.lower() in FIELD_SUFFIXES or Path(shape).is_dir()
    return callable(shape) or is_grid_with_bounds(shape)


def list_model_paths(path: Path) -> list[Path]:
    """Return the paths that belong to the model at `path`, which an output must not overwrite.

    They are `path` itself, and the metadata file of a grid or the weight files in a run directory.
    """
    if is_grid_path(path):
        return [path, get_grid_metadata_path(path)]
    if path.is_dir():
        return [path, *sorted(path.glob(f"*{WEIGHTS_SUFFIX}"))]
    return [path]


def read_tensors(path: Path, remedy: str) -> Any:
    """Load the `torch.save` file at `path` on the CPU. Pickled code is rejected, never executed.

    `remedy` is the last sentence of the error message if the file cannot be loaded.
    """
    stream = io.BytesIO(read_bytes(path, MAX_TORCH_FILE_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path}: contains more than plain tensors, so it is not loaded. {remedy}") from None
    except Exception:  # PyTorch raises many exception types for a corrupt archive.
        raise InputError(f"{path}: is corrupt, or is not a PyTorch file. {remedy}") from None


def _convert_paper_state_dict(paper_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert the weight-normalized layers in `paper_state` to the parameters of `NeuralField.network`."""
    state = {}
    for layer in range(PAPER_LAYER_COUNT):
        prefix = f"network.layers.{layer}"
        gain = paper_state[f"{prefix}.parametrizations.weight.original0"]
        direction = paper_state[f"{prefix}.parametrizations.weight.original1"]
        bias = paper_state[f"{prefix}.bias"]
        state[f"gains.{layer}"] = gain
        state[f"matrices.{layer}"] = torch.cat([direction, bias[:, None]], 1)
    return state


def read_paper_sdf(path: Path) -> NeuralField:
    """Read a state dict of the authors' SDF network from `path`, and return it as a frozen field."""
    remedy = (
        "Pass a state dict of the Implicit-ARAP authors' SDF, or pass your network to the API as a callable."
    )
    paper_state = read_tensors(path, remedy)
    with reserve_generator():
        field = NeuralField(architecture="paper", width=256, depth=PAPER_LAYER_COUNT - 1, octaves=6, waves=0)
    try:
        field.network.load_state_dict(_convert_paper_state_dict(paper_state))
    except KeyError, TypeError, IndexError, AttributeError, RuntimeError:
        raise InputError(f"{path}: does not contain the expected layers. {remedy}") from None
    return field.eval().requires_grad_(False)


def _read_header(path: Path) -> Any:
    """Return iarap's metadata in the safetensors file at `path`. Raise `ValueError` if it is unsupported."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if "iarap" not in metadata:
        raise ValueError("it has no 'iarap' metadata; pass a custom network to the API as a callable")
    header = json.loads(metadata["iarap"])
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {header['format_version']}, which needs a newer iarap")
    return header


def read_weights(path: Path) -> Storable:
    """Read the safetensors file at `path`, and return its model, frozen and on the CPU."""
    data = read_bytes(path, MAX_WEIGHTS_BYTES)
    try:
        tensors = safetensors.torch.load(data)
        model = deserialize_module(_read_header(path)["architecture"])
        model.load_state_dict(tensors)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("some of its weights are not finite")
    except (
        safetensors.SafetensorError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"{path}: cannot be loaded ({cause}). Pass a complete field or map file that iarap saved."
        ) from None
    return model.eval().requires_grad_(False)


def _find_model_file(directory: Path, filenames: tuple[str, ...]) -> Path:
    for filename in filenames:
        if (directory / filename).exists():
            return directory / filename
    raise InputError(
        f"{directory}: is a directory without {' or '.join(filenames)}. Pass the directory of a finished run."
    )


def read_model(path: Path, filenames: tuple[str, ...] = (MAP_FILE, FIELD_FILE, MORPH_FILE)) -> Storable:
    """Read the model file at `path` or, if `path` is a run directory, the first of `filenames` in it."""
    if path.is_dir():
        path = _find_model_file(path, filenames)
    if path.exists() and path.suffix.lower() not in FIELD_SUFFIXES:
        raise InputError(
            f"{path}: is not a stored field or map. Pass a run directory or a {WEIGHTS_SUFFIX} file."
        )
    if is_grid_path(path):
        return read_grid(path)
    return read_weights(path) if is_weights_path(path) else read_paper_sdf(path)


def read_field(path: Path) -> Field:
    """Read the field in the file or run directory at `path`."""
    model = read_model(path, (FIELD_FILE, MORPH_FILE))
    if hasattr(model, "motion"):
        raise InputError(f"{path}: is a morph, not a field. Extract one shape with `iarap extract --time T`.")
    if not isinstance(model, Field):
        raise InputError(f"{path}: contains no field. Pass the result of fitting or deforming a field.")
    return model


def read_deformation(path: Path) -> Deformation:
    """Read the deformation at `path`: a map file, a deformed field or a run directory."""
    model = read_model(path, (MAP_FILE,))
    deformation = getattr(model, "deformation", model)
    if not isinstance(deformation, Deformation):
        raise InputError(f"{path}: contains no deformation. Pass the run directory of `iarap deform`.")
    return deformation


def check_model_storable(model: Storable) -> None:
    """Raise `InputError` if `model` contains a component that cannot be serialized."""
    if serialize_module(model) is None:
        raise InputError(
            "Model files contain no code, so a custom function or a class without a `kind` cannot be stored. "
            "Save the map and call iarap.DeformedField(your_field, map) later, or save iarap.fit(field)."
        )


def check_field_output(path: Path, inputs: list[Path]) -> None:
    """Raise an error unless `path` is a writable safetensors path that is not one of `inputs`."""
    if not is_weights_path(path):
        raise InputError(f"{path}: a field is stored as {WEIGHTS_SUFFIX}. Use that suffix for the output.")
    check_path_writable(path, inputs)


def write_weights(model: Storable, path: Path) -> None:
    """Write the state dict and architecture of `model` to `path` as a safetensors file."""
    check_model_storable(model)
    header = {"format_version": FORMAT_VERSION, "architecture": serialize_module(model)}
    tensors = {
        name: tensor.detach().cpu().contiguous().clone() for name, tensor in model.state_dict().items()
    }
    write_bytes(path, safetensors.torch.save(tensors, {"iarap": json.dumps(header)}))


def write_model(model: Storable, path: Path) -> WriteResult:
    """Validate the output `path`, and write `model` to it."""
    check_field_output(path, [])
    write_weights(model, path)
    return WriteResult([path], [])

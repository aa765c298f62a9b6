"""The base class of fields, maps, morphs and losses, and their conversion to and from JSON descriptions.

A description is `{"kind": ..., "settings": {...}}`. It holds no code, and names no Python module.
"""

import inspect
import json
from collections.abc import Callable
from importlib import import_module, metadata
from itertools import chain
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from iarap.errors import InputError
from iarap.runtime.determinism import reserve_generator
from iarap.runtime.torch_threads import MAX_THREADS, parallel_map
from iarap.settings import check_settings, get_parameters

# Points per evaluation: few enough for the activations to fit a CPU's cache, or enough to saturate a GPU.
CHUNK_SIZE_BY_DEVICE = {"cpu": 8192, "cuda": 1 << 18}
ENTRY_POINT_GROUP = "iarap.models"  # under which other packages declare their kinds
# The module that defines each `kind` string. It is imported when a stored file first needs that kind.
BUILTIN_KINDS = {
    "arap_loss": "iarap.training.losses.arap",
    "deformation": "iarap.models.maps.deformation",
    "deformed_field": "iarap.models.fields.deformed",
    "eisenberger_motion": "iarap.morphing.baselines.eisenberger",
    "explicit_flow_motion": "iarap.morphing.baselines.neural",
    "flow_motion": "iarap.morphing.motions",
    "free_flow_motion": "iarap.morphing.motions",
    "graph_map": "iarap.models.maps.graph",
    "grid_field": "iarap.models.fields.grid",
    "insd_loss": "iarap.morphing.baselines.neural",
    "interpolation_loss": "iarap.training.interpolation",
    "invertible_map": "iarap.models.maps.invertible",
    "level_set_loss": "iarap.morphing.losses",
    "lipschitz_loss": "iarap.morphing.baselines.neural",
    "lipschitz_motion": "iarap.morphing.baselines.neural",
    "matched_morph": "iarap.morphing.matched",
    "mlp_map": "iarap.models.maps.mlp",
    "morph": "iarap.morphing.morph",
    "morph_loss": "iarap.morphing.losses",
    "network_motion": "iarap.morphing.motions",
    "neural_field": "iarap.models.fields.neural",
    "nfgp_loss": "iarap.training.losses.nfgp",
    "nise_loss": "iarap.morphing.baselines.neural",
    "paths": "iarap.models.maps.paths",
    "residual_map": "iarap.models.maps.residual",
    "sdf_loss": "iarap.training.losses.sdf",
    "transport_motion": "iarap.morphing.baselines.transport",
    "vertex_map": "iarap.models.maps.vertices",
}
_CLASS_BY_KIND: dict[str, type[Storable]] = {}


def promote_integer_points(points: Tensor) -> Tensor:
    """Convert integer `points` to float64, and return floating-point ones unchanged."""
    return points if points.is_floating_point() else points.double()


def _is_thread_safe(module: nn.Module) -> bool:
    """Return whether threads may call `module` concurrently. It is false for a user-defined class."""
    is_builtin = type(module).__module__.startswith(("iarap.", "torch."))
    return is_builtin and getattr(module, "is_reentrant", True)


def _bind_settings(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the call `cls(*args, **kwargs)` by name, including the defaults."""
    parameters = get_parameters(cls)
    bound = inspect.Signature(parameters).bind_partial(*args, **kwargs)
    bound.apply_defaults()
    positional_names = [
        parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    return dict(zip(positional_names, bound.args, strict=False)) | bound.kwargs


class Storable(nn.Module):
    """A module that validates its constructor's arguments, and keeps them as `settings`.

    `class Shift(Storable, kind="shift")` registers a class under the `kind` that identifies it in files. A
    file holds the kind, the settings and the `state_dict`. So renaming a constructor parameter, a buffer, a
    parameter or a submodule of such a class makes existing files unreadable.
    """

    kind: ClassVar[str | None] = None
    settings: dict[str, Any]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind
        if not kind:
            return
        registered_class = _CLASS_BY_KIND.get(kind, cls)
        if registered_class.__qualname__ != cls.__qualname__:
            raise InputError(
                f"The kind {kind!r} is already registered for {registered_class.__name__}. "
                f"Choose another kind for {cls.__name__}."
            )
        _CLASS_BY_KIND[kind] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        settings = _bind_settings(cls, args, kwargs)
        check_settings(cls, settings)
        self = super().__new__(cls)
        nn.Module.__init__(self)  # a dataclass's constructor does not call it
        self.settings = settings
        return self

    @property
    def device(self) -> torch.device:
        """The device of the first parameter or buffer, or the CPU if there is none."""
        first_tensor = next(chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if first_tensor is None else first_tensor.device

    def get_max_threads(self) -> int:
        """Return the number of threads that may evaluate this module concurrently."""
        if self.device.type == "cpu" and all(map(_is_thread_safe, self.modules())):
            return MAX_THREADS
        return 1

    def apply_function_in_chunks(self, function: Callable[[Tensor], Tensor], points: Any) -> Any:
        """Evaluate `function` on chunks of `points` on this module's device, without gradients.

        Args:
            function: Maps a tensor (M, D) to a tensor (M, ...).
            points: (N, D) a NumPy array of any length.

        Returns:
            A NumPy array (N, ...).
        """
        if not points.flags.writeable or min(points.strides) < 0:
            points = points.copy()  # `torch.from_numpy` supports neither
        device = self.device
        chunk_size = CHUNK_SIZE_BY_DEVICE[device.type]
        result: Any = None  # the first finished chunk determines its shape and dtype
        allocation_lock = Lock()

        @torch.no_grad()
        def evaluate_chunk(start: int) -> None:
            nonlocal result
            rows = slice(start, start + chunk_size)
            chunk = promote_integer_points(torch.from_numpy(points[rows])).to(device)
            outputs = function(chunk).cpu().numpy()
            with allocation_lock:
                if result is None:
                    result = np.empty((len(points), *outputs.shape[1:]), outputs.dtype)
            result[rows] = outputs

        chunk_starts = range(0, max(len(points), 1), chunk_size)  # an empty array is one empty chunk
        parallel_map(evaluate_chunk, chunk_starts, self.get_max_threads())
        return result


def _serialize_value(value: Any) -> Any:
    """Return `value`, a `Storable` with a kind or a NumPy value, as JSON values, or raise AttributeError."""
    if isinstance(value, Storable) and value.kind:
        return {"kind": value.kind, "settings": value.settings}
    return value.tolist()


def serialize_module(module: Any) -> Any:
    """Return the description of `module` as JSON values, or None if any part of it is not serializable."""
    try:
        return json.loads(json.dumps(module, default=_serialize_value))
    except AttributeError:
        return None


def _list_defining_modules(kind: str) -> list[str]:
    """Return the modules that may register `kind`. Module names are never read from a stored file."""
    if kind in BUILTIN_KINDS:
        return [BUILTIN_KINDS[kind]]
    return [entry.module for entry in metadata.entry_points(group=ENTRY_POINT_GROUP, name=kind)]


def _load_class(kind: str) -> type[Storable]:
    """Return the class that is registered as `kind`, importing its module if necessary."""
    for module_name in _list_defining_modules(kind):
        if kind not in _CLASS_BY_KIND:
            import_module(module_name)
    if kind not in _CLASS_BY_KIND:
        raise InputError(f"no class is registered as {kind!r}; install or import the package that defines it")
    return _CLASS_BY_KIND[kind]


def deserialize_module(description: Any) -> Any:
    """Build a newly initialized module from a `description` that `serialize_module` returned.

    A value that is not a description is returned unchanged.
    """
    if not (isinstance(description, dict) and "kind" in description):
        return description
    module_class = _load_class(description["kind"])
    with reserve_generator():
        settings = {name: deserialize_module(value) for name, value in description["settings"].items()}
        return module_class(**settings)

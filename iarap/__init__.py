"""Re-pose meshes and neural SDFs as rigidly as possible, and morph shapes at constant volume."""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so `iarap --help` needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _CheckoutFinder:
    """An import finder for conf/ and datamodules/, which a source checkout has at the repository root.

    A wheel has both inside the package, and needs no finder.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name not in ("iarap.conf", "iarap.datamodules"):
            return None
        repository_root = Path(__file__).parent.parent
        return PathFinder.find_spec(name, [str(repository_root)])


if not Path(__file__).with_name("conf").is_dir():
    sys.meta_path.insert(0, _CheckoutFinder)

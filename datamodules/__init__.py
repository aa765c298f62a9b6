"""The LightningDataModules, each of which wraps a sampler. The installed package is `iarap.datamodules`."""

import sys
from importlib import import_module

# In a checkout, this package can also be imported as `datamodules`. Alias its submodules under that name, so
# that both names refer to the same classes.
if __name__ == "datamodules":
    for submodule_name in ("base", "shapes"):
        submodule = import_module(f"iarap.datamodules.{submodule_name}")
        sys.modules[f"datamodules.{submodule_name}"] = submodule
        globals()[submodule_name] = submodule

from .base import SamplerDataModule
from .shapes import PatchDataModule, SdfDataModule, SpacetimeDataModule

__all__ = ["PatchDataModule", "SamplerDataModule", "SdfDataModule", "SpacetimeDataModule"]

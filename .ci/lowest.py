"""Print pip requirements that pin each dependency except torch to its lowest declared version."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in map(Requirement, project["dependencies"]):
    (lowest_version,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    if requirement.name != "torch":
        print(f"{requirement.name}=={lowest_version}")

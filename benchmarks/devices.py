"""Measure the time of network deformations after a warm-up, on a GPU if there is one."""

import argparse

import numpy as np
import yaml
from common import print_header, print_row
from worm import WORM_HANDLES_YAML, build_worm_mesh

import iarap


def build_extreme_point_handles(vertices: np.ndarray) -> list[dict]:
    """Return a handle that pins the lowest of `vertices` (V, 3), and translates the highest along x."""
    lowest, highest = vertices[vertices[:, 1].argsort()[[0, -1]]]
    return [{"select": {"points": [lowest, highest]}, "targets": [lowest, np.add(highest, [0.2, 0, 0])]}]


def measure_job(name: str, shape: object, handles: object, *overrides: str, steps: int | None = None) -> None:
    """Print the time of one deformation, after a warm-up of one step. `steps` overrides the default."""
    iarap.deform(shape, handles, *overrides, steps=1)
    if steps is not None:
        overrides = (*overrides, f"steps={steps}")
    result = iarap.deform(shape, handles, *overrides)
    print_row(name, result.history[-1]["step"], result.metrics["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paper-field", help="one of the authors' field.pt files, to also time preset=paper")
    parser.add_argument(
        "--paper-steps", type=int, default=1000, help="steps of preset=paper; use fewer on a CPU"
    )
    arguments = parser.parse_args()
    mesh = build_worm_mesh(100_000)
    handles = yaml.safe_load(WORM_HANDLES_YAML)
    field = iarap.fit(mesh).field
    paper_field = iarap.load(arguments.paper_field) if arguments.paper_field else None

    print_header("Job", "Steps", "Seconds")
    measure_job("MLP", mesh, handles, "model=mlp")
    measure_job("Field", field, handles)
    if paper_field is not None:
        handles = build_extreme_point_handles(paper_field.extract_coarse_mesh().vertices)
        measure_job(
            "preset=paper", paper_field, handles, "preset=paper", "model=mlp", steps=arguments.paper_steps
        )


if __name__ == "__main__":
    main()

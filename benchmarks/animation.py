"""Compare the strain of the demo figure's animation frames with that of linear interpolation.

python benchmarks/animation.py
"""

import yaml

import iarap
from iarap.metrics.distortion import compute_distortion
from iarap.shapes import demo

FRAME_COUNT = 5


def main() -> None:
    rest = demo.build_figure_mesh()
    result = iarap.deform(rest, yaml.safe_load(demo.HANDLES_YAML), frames=FRAME_COUNT)
    print("| Time | Strain (%) | Of a linear blend (%) |\n|---|---|---|")
    for time, frame in zip(result.animation.times, result.animation, strict=True):
        interpolated = (1 - time) * rest.vertices + time * result.vertices
        strain = compute_distortion(rest, frame.vertices)["strain"]
        linear_strain = compute_distortion(rest, interpolated)["strain"]
        print(f"| {time:g} | {strain:.2f} | {linear_strain:.2f} |")


if __name__ == "__main__":
    main()

"""Compare the throughput of a training step and of `apply` with that of a large matrix product."""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from common import print_header, print_row
from torch.utils.flop_counter import FlopCounterMode
from worm import WORM_HANDLES_YAML, build_worm_mesh
from yaml import safe_load

import iarap
from iarap.runtime.devices import select_fastest_device
from iarap.runtime.torch_threads import set_torch_threads

STEP_COUNT = 750  # the loss is evaluated as in the last step of a training of this length


class Throughput(NamedTuple):
    milliseconds: float  # for one call
    gflops: float  # GFLOP/s, counting only matrix products


def measure_throughput(function: Callable[[], object], repeats: int) -> Throughput:
    """Count the operations of `function` in two warm-up calls, and then time `repeats` calls."""
    for _ in range(2):
        # The counter sees only the operations of the current thread.
        with set_torch_threads(1), FlopCounterMode(display=False) as counter:
            function()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    seconds = (time.perf_counter() - start) / repeats
    return Throughput(1e3 * seconds, counter.get_total_flops() / seconds / 1e9)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device(select_fastest_device())
    module = iarap.DeformModule().to(device)
    datamodule = iarap.PatchDataModule(build_worm_mesh(20_000), safe_load(WORM_HANDLES_YAML))
    batches = datamodule.sampler.iterate_batches(device)
    optimizer = module.schedule.build_optimizer(module.parameters())

    def run_training_step() -> None:
        optimizer.zero_grad()
        module.loss(module.network, next(batches), STEP_COUNT - 1, STEP_COUNT)["loss"].backward()
        optimizer.step()

    matrix = torch.randn(2048, 2048, device=device)
    points = np.random.default_rng(0).normal(size=(10**6, 3))
    deformation = module.map
    peak = measure_throughput(lambda: matrix @ matrix, 10)
    with set_torch_threads(None if module.uses_intra_op_threads else 1):
        training = measure_throughput(run_training_step, 200)
    mapping = measure_throughput(lambda: deformation.apply_to(points), 3)

    print_header("Work", "Milliseconds", "GFLOP/s", "Share of the machine's rate")
    rows = {
        "A 2048 x 2048 product": peak,
        "A default training step, on its one thread": training,
        "Mapping 1,000,000 points": mapping,
    }
    for name, throughput in rows.items():
        print_row(name, *throughput, f"{throughput.gflops / peak.gflops:.0%}")


if __name__ == "__main__":
    main()

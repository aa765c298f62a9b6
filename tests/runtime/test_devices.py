"""Tests of device selection and of the GPU code path.

Only `test_cuda_result_matches_cpu_result` requires a GPU.
"""

import subprocess
import sys
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.operators import SYNCHRONIZING_OPS, OperatorRecorder
from support.shapes import BEND_HANDLES, make_bar, make_icosphere
from torch.utils._python_dispatch import TorchDispatchMode

import iarap
from iarap.cli.train import build_sweep_arguments
from iarap.config.compose import build_config
from iarap.geometry.patches.meshing import Patches
from iarap.runtime.determinism import enforce_determinism
from iarap.runtime.devices import acquire_gpu, acquire_process_gpu, count_usable_gpus
from iarap.runtime.resources import ResourceMonitor
from iarap.training.samplers.patches import PatchBatch


def build_training_components(model):
    """Return the config, the network, the loss and an iterator of batches for `model`."""
    config = build_config([f"model={model}", "data.pool=500"])
    sampler = iarap.PatchDataModule(make_bar(), BEND_HANDLES, **vars(config.data)).sampler
    return config, config.model(), config.loss(), sampler.iterate_batches(torch.device("cpu"))


@pytest.mark.parametrize("model", ["mlp", "invertible", "nfgp"])
def test_training_step_stays_on_the_network_device(model):
    _, network, loss, batches = build_training_components(model)
    patches, counts, interior, handles, generator = next(batches)
    patches = Patches(*(tensor.to("meta") for tensor in patches))
    batch = PatchBatch(patches, counts, interior.to("meta"), handles.to("meta"), generator)
    loss.to("meta")(network.to("meta"), batch, 0, 30)["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters())


@pytest.mark.parametrize("model", ["mlp", "invertible", "nfgp"])
def test_training_step_has_no_synchronizing_operators(model):
    config, network, loss, batches = build_training_components(model)
    optimizer = config.optimizer.build_optimizer(network.parameters())

    def run_step(step):
        loss(network, next(batches), step, 30)["loss"].backward()
        optimizer.step()

    run_step(0)
    with OperatorRecorder() as recorder:
        for step in range(1, 27):
            run_step(step)
    assert "addmm" in recorder.operator_names
    assert not recorder.operator_names & set(SYNCHRONIZING_OPS)


def mock_gpus(monkeypatch, gpu_count, is_available):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)


def test_outdated_driver_falls_back_to_the_cpu_with_a_note(monkeypatch):
    mock_gpus(monkeypatch, 2, is_available=False)
    result = iarap.deform(make_bar(), BEND_HANDLES, "steps=2", "data.pool=300")
    assert "Jobs run on the CPU" in result.notes[0]
    assert build_config(["trainer=cpu"]).trainer.notes == []
    with pytest.raises(iarap.InputError, match="cannot use the GPU"):
        iarap.deform(make_bar(), BEND_HANDLES, trainer="gpu")


@pytest.mark.parametrize(("capability", "expected_count"), [((7, 0), 0), ((7, 5), 2), ((12, 1), 2)])
def test_gpu_below_the_minimum_compute_capability_is_unusable(monkeypatch, capability, expected_count):
    mock_gpus(monkeypatch, 2, is_available=True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert count_usable_gpus() == expected_count


@pytest.mark.parametrize(("trainer", "worker_count"), [("default", 2), ("cpu", 5)])
def test_sweep_has_one_worker_per_gpu_or_core(monkeypatch, trainer, worker_count):
    monkeypatch.setattr("iarap.training.settings.count_usable_gpus", lambda: 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 5)
    options = Namespace(multirun=True, config_dir=None, name="train")
    assert f"hydra.launcher.n_jobs={worker_count}" in build_sweep_arguments(
        [f"trainer={trainer}", "seed=range(9)"], options
    )


def test_process_gpu_is_cached_and_remains_locked(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    with acquire_gpu(3):
        assert acquire_process_gpu(3) == 1
    assert acquire_process_gpu(3) == 1
    with acquire_gpu(3) as first, acquire_gpu(3) as second:
        assert (first, second) == (0, 2)
    acquire_process_gpu.cache_clear()


@pytest.mark.parametrize(
    "reduce_precision",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_job_overrides_and_restores_the_callers_tf32_setting(reduce_precision):
    job_precisions = set()

    def get_backend_precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    def record_precisions(*_):
        job_precisions.add((*get_backend_precisions(), torch.get_float32_matmul_precision()))

    with enforce_determinism(torch.device("cpu")):  # reverts `reduce_precision` on exit
        reduce_precision()
        caller_precisions = get_backend_precisions()
        with torch.nn.modules.module.register_module_forward_pre_hook(record_precisions):
            iarap.deform(make_bar(), BEND_HANDLES, "model=nfgp", "steps=1", "data.pool=300")
        assert job_precisions == {("ieee", "ieee", "highest")}
        assert get_backend_precisions() == caller_precisions
        assert caller_precisions[0] == "tf32"


def test_cuda_job_enables_deterministic_algorithms():
    with enforce_determinism(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_handle_sampling_uses_only_an_integer_cumsum():
    cumsum_dtypes = []

    class CumsumRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket.__name__ == "cumsum":
                cumsum_dtypes.append(args[0].dtype)
            return function(*args, **kwargs or {})

    handles = iarap.PatchDataModule(make_icosphere(5), BEND_HANDLES).sampler.handles
    with CumsumRecorder():
        batch = handles.sample_batch(torch.Generator(), 0, 1)
    assert cumsum_dtypes == [torch.int64]
    assert float(batch.weights.sum()) == pytest.approx(1, abs=1e-6)


def test_resource_monitor_counts_only_child_processes_that_start_later():
    device = torch.device("cpu")
    earlier_monitor = ResourceMonitor(device, include_children=True)
    command = [sys.executable, "-c", "buffer = b'x' * 200_000_000; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        parent_bytes = ResourceMonitor(device).measure_memory()
        assert earlier_monitor.measure_memory() - parent_bytes > 200e6
        later_monitor = ResourceMonitor(device, include_children=True)
        assert later_monitor.measure_memory() - parent_bytes < 20e6
        child.communicate(b"\n")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", ["mlp", "invertible", "nfgp"])
def test_cuda_result_matches_cpu_result(model):
    gpu_vertices = iarap.deform(make_bar(), BEND_HANDLES, model=model, trainer="gpu").vertices
    cpu_vertices = iarap.deform(make_bar(), BEND_HANDLES, model=model, trainer="cpu").vertices
    assert np.abs(gpu_vertices - cpu_vertices).max() < 0.05

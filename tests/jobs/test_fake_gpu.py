"""Every job, end to end, on an emulated CUDA device."""

import numpy as np
import pytest
import torch
from support import fake_gpu
from support.shapes import BEND_HANDLES, compute_capsule_sdf, make_bar, make_icosphere

import iarap
from iarap.config.compose import build_config
from iarap.formats.shape_io import read_shape, write_mesh
from iarap.jobs.job import run_job

TRAINING_OVERRIDES = ("steps=2", "data.pool=300")
ANIMATION_OVERRIDES = ("animation.frames=2", "animation.steps=2")
FIT_OVERRIDES = ("steps=40", "data.pool=3000", "model.width=16", "model.octaves=2")
MORPH_OVERRIDES = ("steps=2", "morph.resolution=24", "frames=3")
SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])

pytestmark = pytest.mark.slow


@pytest.fixture
def emulated_gpu(monkeypatch):
    monkeypatch.setattr("iarap.runtime.devices.count_usable_gpus", lambda: 1)
    monkeypatch.setattr("iarap.training.settings.count_usable_gpus", lambda: 1)
    monkeypatch.setattr("iarap.training.trainer.Trainer", fake_gpu.build_fake_gpu_trainer)
    monkeypatch.setattr("iarap.jobs.animate.PATCH_POOL_SIZE", 300)
    monkeypatch.setattr("iarap.jobs.fit.IMAGE_MESH_RESOLUTION", 32)
    monkeypatch.setattr(torch, "Generator", fake_gpu.FakeGpuGenerator)
    # Moving a parameter to the fake GPU changes its class, which an in-place conversion cannot do.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    with fake_gpu.FakeGpu() as device:
        yield device
    torch.__future__.set_overwrite_module_params_on_conversion(False)


def is_on_cpu(module):
    tensors = [*module.parameters(), *module.buffers()]
    return not any(fake_gpu.is_on_gpu(tensor) for tensor in tensors)


def test_fake_gpu_enforces_cuda_device_rules(emulated_gpu):
    gpu_tensor = torch.ones(3, device="cuda")
    cpu_tensor = torch.ones(3)
    combined = gpu_tensor * cpu_tensor[0] + cpu_tensor.to(gpu_tensor)
    assert combined[cpu_tensor.long()].device.type == "cuda"
    for mix_devices in (
        lambda: gpu_tensor + cpu_tensor,
        lambda: torch.cat([gpu_tensor, cpu_tensor]),
        lambda: cpu_tensor[gpu_tensor.long()],
        lambda: gpu_tensor.index_select(0, cpu_tensor.long()),
        lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        gpu_tensor.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mix_devices()


@pytest.mark.parametrize("model", ["graph", "arap", "mlp", "invertible", "nfgp"])
def test_mesh_is_deformed_animated_and_applied(emulated_gpu, model, tmp_path):
    overrides = [f"model={model}", *ANIMATION_OVERRIDES]
    if model not in ("graph", "arap"):
        overrides += TRAINING_OVERRIDES
    rest_path = tmp_path / "rest.ply"
    run_path = tmp_path / "run"
    write_mesh(*make_bar(), rest_path)
    result = iarap.deform(rest_path, BEND_HANDLES, *overrides, out=tmp_path / "posed.ply", run=run_path)
    assert "addmm" in emulated_gpu.function_names
    assert "peak_gpu_gb" in result.metrics
    assert is_on_cpu(result.map)
    assert is_on_cpu(result.animation.paths)
    assert np.isfinite(result.animation.vertices_at(0.5)).all()

    iarap.apply(run_path, rest_path, tmp_path / "applied.ply")
    applied_vertices = read_shape(tmp_path / "applied.ply").vertices
    np.testing.assert_allclose(applied_vertices, result.map.apply_to(make_bar().vertices), atol=1e-5)


def test_default_model_matches_the_cpu_result(emulated_gpu):
    gpu_animation = iarap.deform(make_bar(), BEND_HANDLES, *ANIMATION_OVERRIDES, trainer="default").animation
    cpu_animation = iarap.deform(make_bar(), BEND_HANDLES, *ANIMATION_OVERRIDES, trainer="cpu").animation
    assert "embedding_bag" in emulated_gpu.function_names
    for time in (0.5, 1):
        np.testing.assert_allclose(
            gpu_animation.vertices_at(time), cpu_animation.vertices_at(time), atol=1e-5
        )


def test_field_is_fitted_deformed_and_extracted(emulated_gpu, tmp_path):
    field = iarap.fit(make_bar(), *FIT_OVERRIDES, run=tmp_path / "fit").field
    run_path = tmp_path / "posed"
    overrides = (*TRAINING_OVERRIDES, *ANIMATION_OVERRIDES)
    result = iarap.deform(field, BEND_HANDLES, *overrides, resolution=24, run=run_path)
    assert is_on_cpu(field)
    assert is_on_cpu(result.field)
    assert len(result.faces) > 0
    iarap.extract(run_path, tmp_path / "posed.ply", resolution=24)
    iarap.apply(run_path, tmp_path / "fit/field.safetensors", tmp_path / "applied.safetensors")


def test_callable_sdf_is_deformed(emulated_gpu):
    result = iarap.deform(compute_capsule_sdf, BEND_HANDLES, *TRAINING_OVERRIDES, resolution=24)
    assert len(result.faces) > 0


def test_mesh_is_deformed_with_fit_first(emulated_gpu):
    fit_overrides = [f"fit.{override}" for override in FIT_OVERRIDES]
    iarap.deform(make_bar(), BEND_HANDLES, *TRAINING_OVERRIDES, "fit_first=true", *fit_overrides)


def test_patch_study_runs_on_gpu(emulated_gpu):
    run_job(build_config(["model=patches", "data.resolution=16"]), show_progress=False, shape=make_bar())


@pytest.mark.parametrize(
    "model", ["morph", "no_level_set", "explicit_flow", "nise", "insd", "lipmlp", "transport", "eisenberger"]
)
def test_polygons_are_morphed(emulated_gpu, model, tmp_path):
    result = iarap.morph(SQUARE, SQUARE * [2, 0.5], *MORPH_OVERRIDES, model=model, run=tmp_path)
    assert is_on_cpu(result.morph)
    assert len(result.morph.extract(0.3).faces) > 0


def test_morph_frame_is_extracted_and_deformed(emulated_gpu, tmp_path):
    morph = iarap.morph(make_icosphere(2), make_bar(), *MORPH_OVERRIDES, run=tmp_path / "run").morph
    iarap.extract(tmp_path / "run", tmp_path / "midpoint.ply", resolution=24, time=0.5)
    handles = [
        {"select": {"box": [[0.2, -9, -9], [9, 9, 9]]}, "translate": [0, 0.1, 0]},
        {"select": {"box": [[-9, -9, -9], [-0.2, 9, 9]]}},
    ]
    result = iarap.deform(morph.at(0.5), handles, *TRAINING_OVERRIDES, resolution=24)
    assert len(result.faces) > 0
    assert is_on_cpu(morph)
    assert len(morph.extract(0.3).faces) > 0

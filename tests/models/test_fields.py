"""Fitting, evaluating and deforming fields."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.shapes import (
    BEND_HANDLES,
    FAST_OVERRIDES,
    compute_capsule_sdf,
    compute_sphere_sdf,
    compute_trimesh_volume,
    concatenate_meshes,
    make_bar,
    make_icosphere,
    make_plane,
    translate_mesh,
)

import iarap
from iarap.formats.shape_io import read_shape
from iarap.geometry.arrays import compute_norms
from iarap.geometry.mesh.core import Mesh
from iarap.geometry.mesh.topology import is_closed
from iarap.metrics.distortion import compute_field_errors
from iarap.models.fields.mesh import MeshField

SMALL_FIT_OVERRIDES = (
    "steps=400",
    "data.pool=20000",
    "model.width=32",
    "model.octaves=3",
    "model.waves=16",
    "data.near=512",
)
SMALL_PAPER_OVERRIDES = ("preset=paper", "model.width=16", "data.surface=40", "data.far=40")
SPHERE_CENTER = np.array([1e6, -20, 3])
SPHERE_RADIUS = 50
AUTHORS_TASK_DIRECTORY = Path(__file__).parents[3] / "shared/tasks/dino"


@pytest.fixture(scope="module")
def sphere_fit():
    """The `FitResult` of a sphere with inward normals at `SPHERE_CENTER`, far from the origin."""
    vertices, faces = make_icosphere(4, SPHERE_RADIUS)
    return iarap.fit((vertices + SPHERE_CENTER, faces[:, ::-1]), *SMALL_FIT_OVERRIDES)


def test_fitted_field_uses_input_coordinates(sphere_fit, tmp_path):
    sphere_fit.save(tmp_path / "sphere.safetensors")
    field = iarap.load(tmp_path / "sphere.safetensors")
    points = SPHERE_CENTER + np.outer([45, 50, 55], [0.6, 0, 0.8])
    assert np.allclose(field(torch.tensor(points)), [-5, 0, 5], atol=0.35)
    assert field.sample(SPHERE_CENTER[None] + 500) > 500
    assert sphere_fit.metrics["surface_mean"] < 0.1
    assert sphere_fit.metrics["wrong_side"] < 1
    for level in (-5, 0, 5):
        radii = compute_norms(field.extract(32, level).vertices - SPHERE_CENTER)
        assert np.allclose(radii, SPHERE_RADIUS + level, atol=0.7)


def test_fit_reconstructs_oriented_point_cloud():
    points = make_icosphere(4).vertices
    normals = points
    field = iarap.fit((points, normals), *SMALL_FIT_OVERRIDES).field
    assert np.allclose(compute_norms(field.extract(32).vertices), 1, atol=0.02)


def test_fit_rejects_shape_without_interior():
    plane = make_plane()
    with pytest.raises(iarap.InputError, match="no inside"):
        iarap.fit(plane)
    with pytest.raises(iarap.InputError, match="no inside"):
        iarap.fit((plane.vertices, np.zeros((0, 3), int)))


def test_mesh_field_closes_holes_and_ignores_internal_faces():
    sphere = make_icosphere()
    sphere_with_hole = Mesh(sphere.vertices, sphere.faces[3:])
    overlapping_spheres = concatenate_meshes(sphere_with_hole, translate_mesh(sphere, [1, 0, 0]))
    values = MeshField(overlapping_spheres).sample(np.array([[3, 0, 0], [-0.7, 0, 0], [0.01, 0, 0]]))
    assert np.allclose(values, [1, -0.3, -1], atol=0.02)


def make_pole_handles(translation):
    """Return handles that move the sphere's +y pole by `translation`, and pin its -y and +x poles."""
    points = SPHERE_CENTER + SPHERE_RADIUS * np.array([[0, 1, 0], [0, -1, 0], [1, 0, 0]])
    return [{"select": {"points": points}, "targets": points + np.outer([1, 0, 0], translation)}]


@pytest.mark.slow
def test_deformed_field_can_be_stored_deformed_again_and_extracted(sphere_fit, tmp_path):
    first_path = tmp_path / "first.safetensors"
    second_path = tmp_path / "second.safetensors"
    first_handles = make_pole_handles([0, 20, 0])
    first = iarap.deform(sphere_fit.field, first_handles, "steps=60", "data.pool=600", out=first_path)
    second = iarap.deform(first_path, make_pole_handles([0, 0, 9]), *FAST_OVERRIDES)
    second.save(second_path)
    field = iarap.load(second_path)

    rest_points = sphere_fit.field.extract(16).vertices
    mapped_points = torch.tensor(second.map.apply_to(first.map.apply_to(rest_points)), requires_grad=True)
    values = field(mapped_points)
    assert np.allclose(values.detach(), sphere_fit.field.sample(rest_points), atol=0.01)
    (gradients,) = torch.autograd.grad(values.sum(), mapped_points)
    assert gradients.norm(dim=1).median() == pytest.approx(1, abs=0.2)

    surface = first.field.extract(64)
    assert is_closed(surface)
    assert surface.vertices[:, 1].max() > SPHERE_CENTER[1] + 65
    volume = compute_trimesh_volume(translate_mesh(surface, -SPHERE_CENTER))
    assert volume == pytest.approx(4 / 3 * np.pi * SPHERE_RADIUS**3, rel=0.01)


def compute_numpy_capsule_values(points):
    """Return -30 times the capsule's SDF at `points`, as a tensor (N, 1) without an autograd graph."""
    distances = compute_capsule_sdf(torch.from_numpy(points.numpy())).numpy()
    return torch.from_numpy(-30 * distances)[:, None]


@pytest.mark.parametrize(
    "shape",
    [compute_capsule_sdf, iarap.CallableField(compute_numpy_capsule_values, [[-5, -4, -3], [5, 4, 3]])],
    ids=["exact_sdf", "scaled_numpy_function"],
)
def test_callable_can_be_deformed_but_not_stored(shape, tmp_path):
    result = iarap.deform(shape, BEND_HANDLES, steps=100, resolution=64, data={"pool": 1000})
    assert result.metrics["volume"] < 0.1
    assert not result.metrics["unmet"]
    capsule_volume = np.pi * 0.2**2 * (1.5 + 4 / 3 * 0.2)
    assert result.mesh.volume == pytest.approx(capsule_volume, rel=0.03)
    with pytest.raises(iarap.InputError, match="cannot be stored"):
        result.save(tmp_path / "field.safetensors")


def test_callable_field_without_gradient_uses_finite_differences():
    field = iarap.CallableField(lambda points: compute_sphere_sdf(points.detach()), scale=2)
    points = torch.tensor([[0.3, 0.4, 0.0]], requires_grad=True)
    (gradients,) = torch.autograd.grad(field(points).sum(), points)
    assert torch.allclose(gradients, 4 * points, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda points: points.norm(dim=1) + 1, "no surface"),
        (lambda points: points[:, 0] * 0 + 1, "no surface"),
        (lambda points: points[:, 0].sqrt(), "not finite"),
        (lambda points: points, "one value for each"),
    ],
    ids=["positive", "constant", "nan", "vector_valued"],
)
def test_deform_rejects_invalid_field(function, message):
    with pytest.raises(iarap.InputError, match=message):
        iarap.deform(function, BEND_HANDLES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": [[1, 1, 1], [0, 0, 0]]}, r"bounds must be .* got \[\[1, 1, 1\], \[0, 0, 0\]\]"),
        ({"inside": "left"}, "inside must be .* got 'left'"),
        ({"scale": 0}, "scale must be .* got 0"),
    ],
)
def test_callable_field_error_names_argument_and_value(arguments, message):
    with pytest.raises(iarap.InputError, match=message):
        iarap.CallableField(compute_sphere_sdf, **arguments)


@pytest.mark.skipif(not AUTHORS_TASK_DIRECTORY.exists(), reason="needs the authors' data")
def test_reference_implementation_field_is_zero_on_its_mesh():
    field = iarap.load(AUTHORS_TASK_DIRECTORY / "field.pt")
    vertices = read_shape(AUTHORS_TASK_DIRECTORY / "rest.ply").vertices
    assert np.abs(field.sample(vertices[::20])).mean() < 2e-4


# The identity map has a handle error of 0.23. The invertible map's ARAP weight is 100 times the MLP's, so it
# has a larger handle error and less strain.
@pytest.mark.parametrize(
    ("model", "max_handle_error", "max_strain"), [("mlp", 0.012, 6), ("invertible", 0.035, 1)]
)
@pytest.mark.slow
def test_paper_preset_trains_map(model, max_handle_error, max_strain):
    overrides = (*SMALL_PAPER_OVERRIDES, "optimizer.lr=0.004")
    result = iarap.deform(compute_capsule_sdf, BEND_HANDLES, *overrides, model=model, steps=100)
    assert result.metrics["handle_mean"] < max_handle_error
    assert result.metrics["strain"] < max_strain


def test_paper_preset_fits_field_with_eikonal_loss():
    overrides = (*SMALL_PAPER_OVERRIDES, "data.pool=2000", "optimizer.lr=0.003")
    history = iarap.fit(make_bar(), *overrides, steps=100).history
    assert history[-1]["zero"] < 0.5 * history[0]["zero"]
    assert {"eikonal", "normals", "penalty"} < history[0].keys()


def test_field_accepts_integer_points_and_negative_strides(sphere_fit):
    integer_points = (SPHERE_CENTER + np.array([51, 0, 0])).astype(int)[None]
    value = sphere_fit.field.sample(integer_points)
    assert value == sphere_fit.field.sample(integer_points.astype(float)[::-1])
    assert value != 0


def test_callable_field_has_second_derivatives():
    field = iarap.CallableField(compute_sphere_sdf)
    hessian = torch.autograd.functional.hessian(
        lambda point: field(point[None])[0], torch.tensor([0.5, 0, 0])
    )
    assert torch.allclose(hessian, torch.diag(torch.tensor([0.0, 2, 2])))


def test_deform_does_not_overwrite_field_of_input_run(sphere_fit, tmp_path):
    sphere_fit.save(tmp_path / "field.safetensors")
    with pytest.raises(iarap.InputError, match="overwrite an input"):
        iarap.deform(tmp_path, BEND_HANDLES, out=tmp_path / "field.safetensors")


def test_field_errors_measure_volume_and_area_of_scaled_sphere():
    source = iarap.CallableField(compute_sphere_sdf)
    scaled = iarap.CallableField(lambda points: compute_sphere_sdf(points / 1.1))
    errors = compute_field_errors(source.extract_coarse_mesh(), scaled)
    assert errors == pytest.approx({"field_volume": 33.1, "field_area": 21.0}, abs=0.05)


def test_field_errors_are_none_for_open_zero_set():
    half_space = iarap.CallableField(lambda points: points[:, 0])
    errors = compute_field_errors(half_space.extract_coarse_mesh(), half_space)
    assert errors == {"field_volume": None, "field_area": None}


def test_deform_reports_field_errors():
    metrics = iarap.deform(iarap.CallableField(compute_capsule_sdf), BEND_HANDLES, *FAST_OVERRIDES).metrics
    assert metrics["field_volume"] < 0.05
    assert metrics["field_area"] == pytest.approx(metrics["area"], abs=0.1)

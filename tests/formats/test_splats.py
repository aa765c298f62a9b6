"""Reading and deforming Gaussian splats in PLY files."""

import numpy as np
import pytest
from scipy.linalg import polar
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y
from support.round_trips import (
    ROTATION_Z_90,
    apply_quadratic_bend,
    make_affine_map,
    write_and_deform_file,
    write_file,
)
from support.shapes import BEND_HANDLES, make_bar
from support.splats import decode_splats, encode_splats, make_splats

import iarap
from iarap.errors import InputError
from iarap.formats.shape_io import read_shape
from iarap.geometry.mesh.core import sample_surface
from iarap.geometry.transforms.gaussians import evaluate_spherical_harmonics

VIEW_DIRECTION = np.array([0.36, -0.48, 0.8])


def compute_covariances(splats):
    axis_count = splats["scale"].shape[1]
    axes = Rotation.from_quat(splats["rot"], scalar_first=True).as_matrix()[..., :axis_count]
    scaled_axes = axes * np.exp(splats["scale"].astype(float))[:, None]
    return scaled_axes @ scaled_axes.mT


def compute_relative_errors(matrices, expected):
    return np.linalg.norm(matrices - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))


def compute_view_dependent_colors(splats, view_directions, degree):
    basis = np.concatenate(evaluate_spherical_harmonics(view_directions.T, degree)).T
    return np.einsum("nck,nk->nc", splats["f_rest"].reshape(len(view_directions), 3, -1), basis)


def test_spherical_harmonics_match_scipy_in_gaussian_splatting_order():
    x, y, z = VIEW_DIRECTION
    for degree, band in enumerate(evaluate_spherical_harmonics(VIEW_DIRECTION, 5), start=1):
        values = sph_harm_y(degree, np.arange(degree + 1), np.arccos(z), np.arctan2(y, x))
        expected = np.r_[2**0.5 * values.imag[:0:-1], values.real[0], 2**0.5 * values.real[1:]]
        assert np.allclose(band, expected)
    first_band = evaluate_spherical_harmonics(VIEW_DIRECTION, 1)[0]
    assert np.allclose(first_band, 0.4886025 * np.array([-y, z, -x]))


@pytest.mark.parametrize(
    ("degree", "axis_count", "encoding"),
    [
        (3, 3, "binary_little_endian"),
        (0, 3, "binary_big_endian"),
        (1, 2, "ascii"),
        (4, 3, "binary_little_endian"),
    ],
)
@pytest.mark.parametrize(
    "deformation",
    [apply_quadratic_bend, make_affine_map(ROTATION_Z_90 * [3, 0.2, 1])],
    ids=["bend", "stretch"],
)
def test_jacobian_transforms_covariances_and_rotates_harmonics(
    tmp_path, degree, axis_count, encoding, deformation
):
    rest = make_splats(degree, axis_count)
    output = write_and_deform_file(tmp_path, ".ply", encode_splats(rest, encoding), deformation)
    posed = decode_splats(output, rest, encoding)
    expected_centers, jacobians = deformation(rest["xyz"].astype(float))
    assert np.allclose(posed["xyz"], expected_centers, atol=1e-5)

    expected_covariances = jacobians @ compute_covariances(rest) @ jacobians.mT
    assert (compute_relative_errors(compute_covariances(posed), expected_covariances) < 1e-4).all()
    if axis_count == 3:  # unlike the norm, the volume is sensitive to the shortest axis
        log_volume_ratios = (posed["scale"] - rest["scale"]).sum(1)
        assert np.allclose(log_volume_ratios, np.log(np.linalg.det(jacobians)), atol=1e-4)

    if degree:
        rest_views = np.tile(VIEW_DIRECTION, (len(jacobians), 1))
        posed_views = np.array([polar(jacobian)[0] @ VIEW_DIRECTION for jacobian in jacobians])
        expected_colors = compute_view_dependent_colors(rest, rest_views, degree)
        assert np.allclose(
            compute_view_dependent_colors(posed, posed_views, degree), expected_colors, atol=1e-4
        )
    assert np.array_equal(posed["f_dc"].astype(np.float32), rest["f_dc"])
    assert np.array_equal(posed["opacity"].astype(np.float32), rest["opacity"])


def test_values_of_undeformed_and_invalid_splats_are_preserved(tmp_path):
    rest = make_splats()
    rest["rot"][0] = 0
    rest["scale"][1, 0] = np.nan
    rest["scale"][2, 2] = -np.inf  # a flat splat, which is valid
    content = encode_splats(rest)
    assert write_and_deform_file(tmp_path, ".ply", content, make_affine_map()).read_bytes() == content

    output = write_and_deform_file(tmp_path, ".ply", content, make_affine_map(ROTATION_Z_90))
    posed = decode_splats(output, rest)
    assert np.array_equal(posed["rot"][:2], rest["rot"][:2])
    assert np.array_equal(posed["scale"][:2], rest["scale"][:2], equal_nan=True)
    assert posed["scale"][2, 2] == -np.inf
    assert not np.allclose(posed["rot"][2], rest["rot"][2])
    assert np.allclose(posed["scale"][3:], rest["scale"][3:], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("scene.SPZ", b"\x1f\x8b", "packed Gaussian splats.*splat-transform"),
        ("scene.splat", bytes(32), "packed Gaussian splats"),
        (
            "scene.ply",
            "ply\nformat ascii 1.0\nelement vertex 1\nproperty uint packed_position\nend_header\n7\n",
            "compressed Gaussian splats.*splat-transform",
        ),
        ("scene.ply", encode_splats(make_splats(), type_name="int"), "quantized Gaussian splats"),
        ("scene.ply", encode_splats(make_splats() | {"f_rest": np.zeros((60, 10))}), "10 f_rest values"),
    ],
    ids=["spz", "splat", "compressed", "quantized", "harmonics"],
)
def test_unsupported_splat_encoding_is_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_shape(write_file(tmp_path / name, content))


def test_pose_ignores_transparent_splats_and_preserves_the_background(tmp_path):
    rng = np.random.default_rng(1)
    rest = make_splats(count=30_000)
    foreground = slice(16_000)
    transparent = slice(16_000, 28_000)
    background = slice(28_000, None)
    rest["xyz"][foreground] = sample_surface(make_bar(), 16_000, rng)[0]
    rest["xyz"][transparent] = rng.uniform([-1, 0.15, -0.15], [1, 0.4, 0.15], (12_000, 3))
    rest["xyz"][background] *= 40 / np.linalg.norm(rest["xyz"][background], axis=1, keepdims=True)
    rest["opacity"][:] = 2
    rest["opacity"][transparent] = -5
    source = write_file(tmp_path / "scene.ply", encode_splats(rest).replace(b"opacity_0", b"opacity"))

    iarap.deform(source, BEND_HANDLES, out=tmp_path / "posed.ply")
    posed = decode_splats(tmp_path / "posed.ply", rest)
    mesh_map = iarap.deform(make_bar(), BEND_HANDLES).map
    expected_centers = mesh_map.apply_to(rest["xyz"][foreground])
    assert np.linalg.norm(posed["xyz"][foreground] - expected_centers, axis=1).max() < 0.03
    for name in rest:
        assert np.array_equal(posed[name][background], rest[name][background])

    tip_indices = np.flatnonzero(rest["xyz"][foreground, 0] > 0.9)
    jacobians = mesh_map.jacobians(rest["xyz"][tip_indices])
    rest_covariances = compute_covariances(rest)[tip_indices]
    differences = compute_covariances(posed)[tip_indices] - jacobians @ rest_covariances @ jacobians.mT
    errors = np.linalg.norm(differences, axis=(1, 2)) / np.linalg.norm(rest_covariances, axis=(1, 2))
    assert np.median(errors) < 0.02

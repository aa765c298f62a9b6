"""iarap replaces only the output that the user names, and the files that it wrote itself."""

import numpy as np
import pytest
import trimesh
from support.shapes import BEND_HANDLES, make_bar

import iarap
from iarap.formats.output_manifest import MANIFEST_FILENAME
from iarap.formats.shape_io import write_mesh

TRANSLATION_HANDLES = [{"select": {"vertices": [0]}, "translate": [0, 1, 0]}]
SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
USER_CONTENT = "# written by the user"


def read_files(directory):
    """Return the content of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def animation():
    return iarap.deform(make_bar(), BEND_HANDLES, "animation.steps=1", frames=3).animation


def test_user_frame_beyond_the_frame_count_is_kept_with_a_note(animation, tmp_path):
    user_frame_path = tmp_path / "frame_057.obj"
    user_frame_path.write_text(USER_CONTENT)
    for _ in range(2):
        assert "frame_057.obj" in animation.save(tmp_path, ".obj").notes[0]
    assert user_frame_path.read_text() == USER_CONTENT


@pytest.mark.parametrize("filename", ["frame_001.obj", "preview.gif"])
@pytest.mark.parametrize("has_earlier_frames", [False, True])
def test_user_file_at_a_frame_path_is_rejected_before_the_job(
    animation, tmp_path, filename, has_earlier_frames
):
    frame_directory = tmp_path / "walk.frames"
    if has_earlier_frames:
        animation.save(frame_directory, ".obj")
    else:
        frame_directory.mkdir()
    (frame_directory / filename).write_text(USER_CONTENT)
    files_before = read_files(tmp_path)
    with pytest.raises(iarap.InputError, match=f"{filename} would be lost"):
        iarap.deform(
            make_bar(), TRANSLATION_HANDLES, frames=3, out=tmp_path / "walk.obj", run=tmp_path / "run"
        )
    assert read_files(tmp_path) == files_before


def test_edited_gltf_frame_keeps_its_buffer(tmp_path):
    shape_path = tmp_path / "bar.gltf"
    trimesh.Trimesh(*make_bar()).export(shape_path, merge_buffers=True)
    animation = iarap.deform(shape_path, TRANSLATION_HANDLES, "animation.steps=1", frames=3).animation
    animation.save(tmp_path, ".gltf")
    with (tmp_path / "frame_002.gltf").open("a") as file:
        file.write("\n")
    edited_frame_files = {path: path.read_bytes() for path in tmp_path.glob("frame_002.*")}
    animation.frame_count = 2
    animation.save(tmp_path, ".gltf")
    assert len(edited_frame_files) == 2
    assert edited_frame_files.items() <= read_files(tmp_path).items()


@pytest.mark.parametrize("manifest_text", [None, "{", "[]"])
def test_frames_without_a_valid_manifest_are_not_replaced(animation, tmp_path, manifest_text):
    animation.save(tmp_path)
    manifest_path = tmp_path / MANIFEST_FILENAME
    if manifest_text is None:
        manifest_path.unlink()
    else:
        manifest_path.write_text(manifest_text)
    with pytest.raises(iarap.InputError, match=r"frame_002\.ply and 1 more would be lost.*Move or delete"):
        animation.save(tmp_path)


@pytest.mark.parametrize("pattern", ["summary.md", "*.png"])
def test_report_replaces_only_unmodified_report_files(tmp_path, pattern):
    vertices, faces = make_bar()
    rest_path = tmp_path / "rest.ply"
    posed_path = tmp_path / "posed.ply"
    report_directory = tmp_path / "report"
    write_mesh(vertices, faces, rest_path)
    for scale in (1.1, 1.2):
        write_mesh(scale * vertices, faces, posed_path)
        iarap.evaluate([rest_path, posed_path], report_directory)
    assert "72.8" in (report_directory / "summary.md").read_text()  # the volume error at scale 1.2

    next(report_directory.glob(pattern)).write_text(USER_CONTENT)
    write_mesh(vertices, faces, posed_path)
    files_before = read_files(report_directory)
    with pytest.raises(iarap.InputError, match="would be lost"):
        iarap.evaluate([rest_path, posed_path], report_directory)
    assert read_files(report_directory) == files_before


@pytest.mark.slow
def test_resumed_morph_keeps_an_edited_frame(tmp_path):
    rectangle = SQUARE * [2, 0.5]
    iarap.morph(SQUARE, rectangle, "steps=2", "morph.resolution=24", "frames=3", run=tmp_path)
    edited_path = tmp_path / "frame_001.svg"
    deleted_path = tmp_path / "frame_002.svg"
    edited_path.write_text(USER_CONTENT)
    deleted_path.unlink()
    notes = iarap.morph(SQUARE, rectangle, run=tmp_path, resume=True).notes
    assert edited_path.read_text() == USER_CONTENT
    assert deleted_path.exists()
    assert any("Not overwritten: frame_001.svg." in note for note in notes)


def test_demo_keeps_a_user_file_at_its_output_path(cli_runner, tmp_path):
    posed_path = tmp_path / "posed.ply"
    posed_path.write_text(USER_CONTENT)
    status, _, _ = cli_runner("demo", "-o", tmp_path)
    assert status == 2
    assert read_files(tmp_path) == {posed_path: USER_CONTENT.encode()}

"""Atomic writes, the writability check and size-limited reads."""

import os

import pytest

from iarap.errors import InputError
from iarap.formats.atomic import check_path_writable, read_bytes, write_bytes, write_file_atomically


def test_write_creates_parent_directories_and_uses_default_permissions(tmp_path):
    path = tmp_path / "a" / "b" / "c.ply"
    reference_path = tmp_path / "reference"
    write_bytes(path, b"new")
    reference_path.touch()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode == reference_path.stat().st_mode
    assert list(path.parent.iterdir()) == [path]


def test_interrupted_write_preserves_existing_file(tmp_path):
    path = tmp_path / "a.ply"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_file_atomically(path) as temporary_path:
        assert temporary_path.parent == tmp_path
        assert temporary_path.suffix == ".ply"
        temporary_path.write_bytes(b"partial")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_overwrite_preserves_permissions_and_symlink(tmp_path):
    path = tmp_path / "private"
    link_path = tmp_path / "link"
    path.touch(0o600)
    link_path.symlink_to(path)
    write_bytes(link_path, b"new")
    assert link_path.is_symlink()
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_output_linked_to_input_is_rejected(tmp_path, create_link):
    source = tmp_path / "in.obj"
    source.touch()
    create_link(source, tmp_path / "out.obj")
    with pytest.raises(InputError, match="overwrite an input"):
        check_path_writable(tmp_path / "out.obj", [source])


@pytest.mark.parametrize("name", ["subdirectory", "pipe", "file/child.obj", "new/" + "x" * 300])
def test_unwritable_output_is_rejected(tmp_path, name):
    (tmp_path / "subdirectory").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=name):
        check_path_writable(tmp_path / name)
    with pytest.raises(InputError, match=name):
        write_bytes(tmp_path / name, b"")


def test_check_writable_creates_no_files(tmp_path):
    check_path_writable(tmp_path / "a" / "b.obj")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "no such file"), (".", "is a directory"), ("large", "too large")]
)
def test_unreadable_input_is_rejected(tmp_path, name, message):
    (tmp_path / "large").write_bytes(b"12345")
    with pytest.raises(InputError, match=message):
        read_bytes(tmp_path / name, 4)

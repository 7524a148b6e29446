"""`open_atomic` replaces a file completely or not at all."""

import os
import stat

import pytest

from featurestream.atomic_file import open_atomic


@pytest.fixture
def path(tmp_path):
    """An existing file, alone in its directory."""
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_file_is_replaced_only_when_the_block_exits(path):
    with open_atomic(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["file", "absent"])
def test_exception_leaves_the_directory_unchanged(path, name, error_type):
    def write_partially():
        with open_atomic(path.with_name(name)) as file:
            file.write(b"partial")
            raise error_type

    with pytest.raises(error_type):
        write_partially()
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444], ids=oct)
def test_existing_file_keeps_its_mode(path, mode):
    path.chmod(mode)
    with open_atomic(path) as file:
        # The content must never be more widely readable than the file that it replaces.
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert (path.read_bytes(), get_mode(path)) == (b"new", mode)


def test_new_file_gets_the_default_mode(path):
    new_path = path.with_name("new")
    with open_atomic(new_path) as file:
        file.write(b"new")
    assert (new_path.read_bytes(), get_mode(new_path)) == (b"new", get_mode(path))


def test_symbolic_link_is_kept_and_its_target_replaced(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with open_atomic(link) as file:
        file.write(b"new")
    assert (link.readlink(), path.read_bytes()) == (path, b"new")


def test_name_of_maximum_length_can_be_written(tmp_path):
    path = tmp_path / ("n" * os.pathconf(tmp_path, "PC_NAME_MAX"))
    with open_atomic(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"


def test_missing_parent_directory_raises(tmp_path):
    with pytest.raises(FileNotFoundError), open_atomic(tmp_path / "absent" / "file"):
        pass


def test_directory_as_destination_raises_and_leaves_no_temporary_file(tmp_path):
    directory = tmp_path / "directory"
    directory.mkdir()
    with pytest.raises(IsADirectoryError), open_atomic(directory):
        pass
    assert list(tmp_path.iterdir()) == [directory]

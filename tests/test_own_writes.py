"""A process sees what it has written itself, whatever was read ahead or cached. These also run on NFS."""

import contextlib
import errno
import mmap
import os
import subprocess
from pathlib import Path

import pytest

import steadyfs

from .support import KB, MB, disk_use, finish, start, until, write


def read_ahead(*paths):
    """Returns once they have been fetched."""
    expected = steadyfs.stats()["bytes_from_source"] + sum(map(os.path.getsize, paths))
    steadyfs.prefetch(paths)
    until(lambda: steadyfs.stats()["bytes_from_source"] >= expected)


def by_python(path):
    path.write_bytes(b"new")


def by_a_descriptor_that_stays_open(path):
    file = path.open("r+b", buffering=0)
    file.write(b"new")
    return file


def by_another_program(path):
    subprocess.run(["sh", "-c", 'printf new >"$0"', path], check=True)


def by_renaming_a_draft(path):
    write(path.parent.parent / "draft", b"new").replace(path)


def by_renaming_a_folder_above(path):
    top = path.parent.parent
    top.rename(top.with_name("before"))
    write(path, b"new")


def by_a_mapping_that_stays(path):
    with path.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    mapping[:] = b"new"
    return mapping


def by_a_mapping_that_ends(path):
    by_a_mapping_that_stays(path).close()


WRITES = [by_python, by_a_descriptor_that_stays_open, by_another_program, by_renaming_a_draft]
WRITES += [by_renaming_a_folder_above, by_a_mapping_that_stays, by_a_mapping_that_ends]


@pytest.mark.parametrize("change", WRITES)
def test_a_write_after_the_read_ahead(writable, change):
    path = write(writable / "set/class/a", b"old")
    read_ahead(path)
    with change(path) or contextlib.nullcontext():
        assert steadyfs.read_bytes(path) == b"new"


@pytest.mark.parametrize("cached_before", [False, True])
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_write_under_another_name(writable, link, cached_before):
    real, path, other = write(writable / "store/a", b"old"), writable / "a", write(writable / "b", b"b")
    link(real, path)
    if cached_before:
        steadyfs.read_bytes(path)
        steadyfs.prefetch(path)
        read_ahead(other)
    else:
        read_ahead(path)
    by_python(real)
    assert steadyfs.read_bytes(path) == b"new"


@pytest.mark.parametrize("linked", ["file", "folder"])
@pytest.mark.parametrize("change", [by_renaming_a_draft, by_renaming_a_folder_above])
def test_a_change_on_the_way_that_a_symlink_takes(writable, linked, change):
    real = write(writable / "store/x/a", b"old")
    (writable / "current").symlink_to("store/x")
    (writable / "a").symlink_to("current/a")
    path = writable / ("a" if linked == "file" else "current/a")
    read_ahead(path)
    change(real)
    assert steadyfs.read_bytes(path) == b"new"


def test_no_watch_is_kept_once_nothing_is_read_ahead(writable):
    def has_instance():
        for fd in Path(f"/proc/{child.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # closed meanwhile
                if "inotify" in os.readlink(fd):
                    return True
        return False

    script = "steadyfs.prefetch(sys.argv[1]), input(), steadyfs.read_bytes(sys.argv[1]), sys.stdin.read()"
    child = start(script, write(writable / "a", b"old"), stdin=-1)
    until(has_instance, 30)
    print(file=child.stdin, flush=True)
    until(lambda: not has_instance())
    finish(child)


def test_a_file_that_is_removed_or_made_after_the_read_ahead(writable):
    steadyfs.prefetch(writable / "made")
    read_ahead(write(writable / "removed", b"old"))
    (writable / "removed").rename(writable / "made")
    assert steadyfs.read_bytes(writable / "made") == b"old"
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(writable / "removed")


def test_writes_to_other_files_cost_no_read_ahead(writable):
    paths = [write(writable / f"{number}", b"old") for number in range(20)]
    read_ahead(*paths)
    for path in paths:
        write(writable / "log", path.name.encode())
        assert steadyfs.read_bytes(path) == b"old"
    assert steadyfs.stats()["read_ahead"] == 20 and steadyfs.stats()["bytes_from_source"] == 60


def test_without_a_watch_the_file_is_checked_again(writable, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "The user's limit on watches was reached")

    monkeypatch.setattr("steadyfs._source.writes._add_watch", refuse)
    changed, same = (write(writable / name, b"old") for name in "ab")
    read_ahead(changed, same)
    by_python(changed)
    assert [steadyfs.read_bytes(path) for path in (changed, same)] == [b"new", b"old"]
    assert steadyfs.stats()["read_ahead"] == 1


def test_a_write_whose_event_is_lost_in_a_flood(writable):
    path = write(writable / "a", b"old")
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        room = int(limit.read())
    read_ahead(path)
    with open(writable / "x", "wb", 0) as one, open(writable / "y", "wb", 0) as other:
        for _ in range(room // 2 + 1):  # in turn, or the kernel would merge the events
            one.write(b"."), other.write(b".")
    by_python(path)
    assert steadyfs.read_bytes(path) == b"new"


@pytest.mark.parametrize("revalidate", ["always", "never"])
@pytest.mark.parametrize("size", [4 * KB, 34 * MB], ids=["small", "large"])
def test_a_mapping_that_is_never_flushed(writable, size, revalidate):
    steadyfs.configure(revalidate=revalidate)
    path = write(writable / "a", bytes(size))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for value in (1, 2, 3):
            mapping[-1] = value
            with steadyfs.open(path) as ours:
                ours.seek(-1, os.SEEK_END)
                assert ours.read() == bytes([value])


def test_reading_a_mapped_file_again_and_again_does_not_fill_the_cache(writable, cache):
    path = write(writable / "a", b"old")
    os.truncate(path, MB)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        steadyfs.read_bytes(path)
        before = disk_use(cache)
        assert len({steadyfs.read_bytes(path) for _ in range(10)}) == 1
    assert disk_use(cache) - before < 2 * MB


@pytest.mark.parametrize("other", ["the same file", "a local file"])
def test_a_mapping_that_takes_the_place_of_another_of_its_size(writable, tmp_path, other):
    paths = [write(writable / name, b"old") for name in "abc"]
    for path in paths:
        steadyfs.read_bytes(path)
    for path in paths:
        before = path if other == "the same file" else write(tmp_path / "local", b"old")
        with before.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
            assert steadyfs.read_bytes(path) == b"old"
        with by_a_mapping_that_stays(path):
            assert steadyfs.read_bytes(path) == b"new"


@pytest.mark.torch
def test_a_sample_that_writes_its_file_and_then_reads_it(writable):
    pytest.importorskip("torch")

    class Rewriting:
        def __init__(self):
            self.paths = [str(write(writable / f"{number}.bin", b"old")) for number in range(64)]

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            with open(self.paths[index], "wb") as file:
                file.write(b"new")
            return steadyfs.read_bytes(self.paths[index])

    assert list(steadyfs.torch.DataLoader(Rewriting(), batch_size=None)) == [b"new"] * 64

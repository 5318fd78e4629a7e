"""Drive letters, shares, winerror and files that are in use. `make test-windows` runs these."""

import _winapi
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import steadyfs
from steadyfs._base.options import Policy
from steadyfs._source import faults
from steadyfs._source.mount import descriptors

from .support import make_files, report, rewrite_keeping_size_and_mtime, write


@pytest.fixture(params=["WINDOWS_RIG_DRIVE", "WINDOWS_RIG_UNC"])
def share(request):
    if request.param not in os.environ:
        pytest.skip(f"set {request.param} to a writable network drive or share")
    with tempfile.TemporaryDirectory(dir=os.environ[request.param] + "\\") as folder:
        yield Path(folder)


def test_a_share_is_cached_however_its_path_is_spelled(share, monkeypatch):
    path = write(share / "Set" / "a.bin", b"line\r\n\x1a\x00")
    for spelling in (path, str(path).replace("\\", "/"), share / "Set" / ".." / "Set" / "a.bin", os.fsencode(path)):
        assert steadyfs.read_bytes(spelling) == b"line\r\n\x1a\x00"
    assert (steadyfs.stats()["misses"], steadyfs.stats()["hits"]) == (1, 3)
    write(path, b"changed")
    assert steadyfs.read_bytes(path) == b"changed"
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(share / "missing")
    assert report("doctor", share)["mount"]["remote"]


def test_a_rewrite_that_keeps_size_and_modification_time_is_seen(share):
    path = write(share / "a", b"v0")
    for data in (b"v1", b"v2", b"v3"):
        rewrite_keeping_size_and_mtime(path, data)
        assert [steadyfs.read_bytes(path) for _ in range(2)] == [data] * 2
    assert steadyfs.stats()["hits"] == 3


def test_a_local_drive_is_simply_read(source):
    path = write(source / "a", b"data")
    assert {steadyfs.read_bytes(spelling) for spelling in (path, path.as_uri(), f"\\\\?\\{path}")} == {b"data"}
    assert steadyfs.stats()["misses"] == 0


def test_settings_match_in_any_letter_case(share):
    steadyfs.configure(mounts={str(share).upper(): {"use_cache": False}})
    for _ in range(2):
        steadyfs.read_bytes(write(share / "a", b"data"))
    assert steadyfs.stats()["hits"] == 0


def test_listing_prewarm_and_install(share):
    files = make_files(share, 5, prefix="set/")
    assert len(steadyfs.filesystem().glob(f"{share}/**/*.bin")) == 5
    assert steadyfs.prewarm(share).fetched == 5
    steadyfs.install(share)
    assert {f"set/{name}": (share / "set" / name).read_bytes() for name in os.listdir(share / "set")} == files
    assert steadyfs.stats()["hits"] == 5


def test_a_sharing_violation_is_waited_out(share):
    path = write(share / "a", b"data")
    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_WRITE, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    threading.Timer(0.3, _winapi.CloseHandle, [handle]).start()
    assert steadyfs.read_bytes(path) == b"data"
    assert steadyfs.stats()["retries"] > 0


def test_errors_are_told_apart_by_winerror():
    passing = [faults.is_transient(OSError(0, "", None, code), Policy()) for code in (53, 64, 121, 2, 5)]
    assert passing == [True, True, True, False, False]


def test_a_file_that_is_being_read_can_be_deleted(share):
    fd = descriptors.acquire(str(write(share / "a", b"old")))
    try:
        (share / "a").unlink()
    finally:
        descriptors.release(fd)
    assert not (share / "a").exists()


def test_packs_that_another_process_has_open_are_emptied(cached, cache):
    files = make_files(cached, 20)
    steadyfs.prewarm(cached)
    subprocess.run([sys.executable, "-m", "steadyfs", "clear"], check=True)
    assert sum(path.stat().st_size for path in cache.rglob("pack-*")) == 0
    assert {name: steadyfs.read_bytes(cached / name) for name in files} == files

"""The export behind a real automounter, as most clusters have it."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyfs
from steadyfs._read.routing import REMEMBER

from ..support import assert_nothing_left, make_files, until, write
from .test_nfs import outage


@pytest.fixture(params=["indirect/data", "direct"])
def point(request):
    point = Path(os.environ["NFS_MOUNTS"], request.param)
    expire(point)
    return point


def expire(point):
    def is_gone():
        if f" {point} nfs" in Path("/proc/mounts").read_text():
            return not subprocess.run(["umount", point], capture_output=True).returncode
        return True

    until(is_gone, 30)


@pytest.mark.parametrize("pause", [0, REMEMBER + 0.1])
def test_a_mount_that_comes_and_goes_keeps_its_cache(export, point, pause):
    Path("data").symlink_to(point / export.name)
    for data, hits in [(b"old", 1), (b"old", 3), (b"new", 4)]:
        if hits != 3:
            write(export / "a", data)
        assert [steadyfs.read_bytes(path) for path in ("data/a", point / export.name / "a")] == [data] * 2
        assert steadyfs.stats()["hits"] == hits
        expire(point)
        time.sleep(pause)
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes("data/missing")
    assert_nothing_left()


def test_asking_and_prewarming_mount_it(export, point):
    files, fs = make_files(export, 3), steadyfs.filesystem()
    for _ in ("new", "expired"):
        assert fs.isdir(point)
        expire(point)
    assert str(point / export.name) in fs.ls(point)
    expire(point)
    assert steadyfs.prewarm(point / export.name).fetched == 3
    expire(point)
    assert {name: steadyfs.read_bytes(point / export.name / name) for name in files} == files
    assert steadyfs.stats()["hits"] == 3 and not steadyfs.stats()["retries"]


def test_a_name_that_the_map_lacks_is_not_found():
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(Path(os.environ["NFS_MOUNTS"], "indirect/other/a"))


@pytest.mark.parametrize("pause", [0, REMEMBER + 0.1])
def test_an_outage_after_it_has_expired(export, point, warned, pause):
    """The automounter says "not found" when it cannot mount."""
    (known, known_data), (other, other_data) = make_files(export, 2).items()
    steadyfs.configure(timeout=1)
    steadyfs.read_bytes(point / export.name / known)
    expire(point)
    time.sleep(pause)
    outage("on")
    with ThreadPoolExecutor(2) as pool:
        try:
            waiting = pool.submit(steadyfs.read_bytes, point / export.name / other)
            assert pool.submit(steadyfs.read_bytes, point / export.name / known).result(10) == known_data
            time.sleep(5)
            assert not waiting.done() and str(point) in until(warned)[0]
        finally:
            outage("off")
        assert waiting.result(60) == other_data


def test_an_outage_before_the_first_touch(export, point):
    path = point / export.name / write(export / "a", b"data").name
    outage("on")
    with subprocess.Popen("sleep 5; nfs-outage off", shell=True):
        assert steadyfs.read_bytes(path) == b"data"
    assert steadyfs.stats()["retries"]


def test_a_first_use_just_after_another_process_failed_to_mount_it(export, point):
    """The automounter then says "not found" at once, without trying."""
    path = point / export.name / write(export / "a", b"data").name
    steadyfs.configure(), steadyfs.stats()
    outage("on")
    assert not os.path.exists(path)
    outage("off")
    assert steadyfs.read_bytes(path) == b"data"

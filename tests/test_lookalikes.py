"""Another file at the same path, with the same size and the same second, is never taken for the cached one."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs

from .rigs import daemons
from .rigs.servers import HttpServer, S3Server, SftpServer
from .support import KB, MB, command, new_job, until, write

THEN = 1_600_000_000


def make_folds(folder, size=KB):
    folds = [b"0" * size, b"1" * size]
    for number, data in enumerate(folds):
        os.utime(write(folder / f"fold{number}/labels", data), (THEN, THEN))
    return folds


def started(kind, folder):
    if reason := kind.unavailable():
        pytest.skip(reason)
    return kind(folder)


@pytest.mark.parametrize("revalidate", ["always", "never"])
@pytest.mark.parametrize("same_job", [False, True])
def test_two_images_mounted_in_turn(source, tmp_path, revalidate, same_job):
    steadyfs.configure(revalidate=revalidate)
    for number, data in enumerate(make_folds(source)):
        if not same_job:
            new_job()
            steadyfs.configure(revalidate=revalidate)
        with daemons.squashfuse(source / f"fold{number}", tmp_path / "data") as point:
            assert [steadyfs.read_bytes(point / "labels") for _ in range(2)] == [data] * 2
    assert steadyfs.stats()["hits"] == 1 + same_job


def test_two_images_behind_a_link_from_another_mount(mount, source, tmp_path):
    (source / "data").symlink_to(tmp_path / "data")
    for last in (b"0", b"1"):
        os.utime(write(tmp_path / "fold/labels", bytes(20 * KB) + last), (THEN, THEN))
        with daemons.squashfuse(tmp_path / "fold", tmp_path / "data"):
            assert steadyfs.read_bytes(mount.path / "data/labels")[-1:] == last


def test_two_images_on_one_loop_device(source, tmp_path):
    daemons.require("mke2fs")
    point, image = tmp_path / "data", tmp_path / "image"
    point.mkdir()
    for number, data in enumerate(make_folds(source)):
        new_job()
        steadyfs.configure(use_cache=True, revalidate="never")
        subprocess.run(["mke2fs", "-qF", "-t", "ext4", "-d", source / f"fold{number}", image, "2M"], check=True)
        if subprocess.run(["mount", "-o", "loop,ro", image, point]).returncode:
            pytest.skip("a loop device needs root")
        try:
            assert [steadyfs.read_bytes(point / "labels") for _ in range(2)] == [data] * 2
            assert steadyfs.stats()["hits"] == 1
        finally:
            subprocess.run(["umount", point], check=True)


def test_two_buckets_mounted_in_turn(tmp_path):
    with started(S3Server, tmp_path / "server") as server:
        for bucket in ("first", "other"):
            server.put_in(bucket, "labels", bucket.encode())
            new_job()
            steadyfs.configure(revalidate="1h")
            with daemons.s3fs(server, bucket, tmp_path / "data") as point:
                assert [steadyfs.read_bytes(point / "labels") for _ in range(2)] == [bucket.encode()] * 2
            assert steadyfs.stats()["hits"] == 1


def test_a_read_that_waits_through_a_remount(make_mount, source):
    """Beyond the bytes that are compared, nothing but the mounting tells these two apart."""
    path = write(source / "labels", bytes(20 * KB) + b"0")
    mount = make_mount(source, name="daemon")
    steadyfs.read_bytes(mount.path / "labels")
    mount.drop()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(steadyfs.read_bytes, mount.path / "labels")
        until(lambda: steadyfs.stats()["retries"])
        mount.remount()
        assert waiting.result() == path.read_bytes()
    assert steadyfs.stats()["hits"] == 0


@pytest.mark.parametrize("size", [KB, 34 * MB], ids=["small", "large"])
@pytest.mark.parametrize("way", ["sshfs", "sftp", "http"])
def test_two_folders_renamed_in_turn(tmp_path, way, size):
    with started(HttpServer if way == "http" else SftpServer, tmp_path / "server") as server:
        folds = make_folds(server.root, size)
        for number in (0, 1, 1):
            new_job()
            steadyfs.configure(storage_options=server.storage_options)
            os.rename(server.root / f"fold{number}", server.root / "current")
            if way == "sshfs":
                with daemons.sshfs(server, tmp_path / "data") as point:
                    is_right = steadyfs.read_bytes(point / "current/labels") == folds[number]
            else:
                is_right = steadyfs.read_bytes(server.url("current/labels")) == folds[number]
            assert is_right
            os.rename(server.root / "current", server.root / f"fold{number}")
        assert steadyfs.stats()["hits"] and not steadyfs.stats()["misses"]


def test_the_first_check_compares_also_in_the_job_that_fetched_and_later_ones_do_not(tmp_path):
    with started(SftpServer, tmp_path / "server") as server, daemons.sshfs(server, tmp_path / "data") as point:
        folds = make_folds(server.root, 5 * KB)
        for number, data in enumerate(folds):
            (server.root / "current").mkdir(exist_ok=True)
            os.rename(server.root / f"fold{number}/labels", server.root / "current/labels")
            assert steadyfs.read_bytes(point / "current/labels") == data
        moved = []
        for _ in range(2):
            server.proxy.reset_counters()
            assert steadyfs.read_bytes(point / "current/labels") == folds[1]
            moved.append(server.proxy.counters()["bytes_down"])
        assert moved[0] > 5 * KB > moved[1] and steadyfs.stats()["hits"] == 2


@pytest.mark.parametrize("program", ["blobfuse2", "mountpoint-s3", "unheard-of"])
def test_source_keeps_the_hits_of_a_daemon_that_numbers_its_inodes_anew(make_mount, source, program):
    write(source / "a", b"data")
    mount = make_mount(source, kind="", name=program)
    assert 'source = "' in command("doctor", mount.path).stdout
    write(source.parent / "work/steadyfs.toml", f'[mounts."{mount.path}"]\nsource = "set-v1"'.encode())
    assert 'source = "' not in command("doctor", mount.path).stdout
    for mounting, (name, hits) in enumerate([("set-v1", 0), ("set-v1", 1), ("set-v2", 0)]):
        mount.set(inode_shift=mounting)
        mount.remount()
        new_job()
        steadyfs.configure(mounts={mount.path: {"source": name}})
        assert steadyfs.read_bytes(mount.path / "a") == b"data"
        assert steadyfs.stats()["hits"] == hits


def test_without_source_the_cache_lasts_from_job_to_job_within_one_mounting(make_mount, source):
    write(source / "a", b"data")
    mount = make_mount(source, kind="", name="blobfuse2")
    command("prewarm", mount.path)
    mount.set(inode_shift=1)
    assert steadyfs.read_bytes(mount.path / "a") == b"data"
    assert steadyfs.stats()["hits"] == 1


def test_a_mount_that_names_its_source_keeps_its_cache_through_a_remount(mount, source):
    write(source / "a", b"data")
    for _ in range(2):
        mount.remount()
        assert steadyfs.read_bytes(mount.path / "a") == b"data"
    assert steadyfs.stats()["hits"] == 1


@pytest.mark.parametrize("size", [20 * KB, 34 * MB], ids=["small", "large"])
@pytest.mark.parametrize("swap", ["copy", "rename"])
def test_folds_that_this_process_swaps_on_sshfs(tmp_path, swap, size):
    with started(SftpServer, tmp_path / "server") as server, daemons.sshfs(server, tmp_path / "data") as point:
        (point / "current").mkdir()
        for last in (b"0", b"1"):
            os.utime(fold := write(server.root / "fold/labels", bytes(size) + last), (THEN, THEN))
            if swap == "copy":
                shutil.copy2(fold, point / "current/labels")
            else:
                (point / "current").rename(point / f"before {last}")
                (point / "fold").rename(point / "current")
            hits = []
            for _ in range(3):
                assert steadyfs.read_bytes(point / "current/labels")[-1:] == last
                hits.append(steadyfs.stats()["hits"])
            assert hits[0] < hits[1] < hits[2]


def test_a_write_to_a_bucket_that_is_not_uploaded_yet(tmp_path):
    with started(S3Server, tmp_path / "server") as server, daemons.s3fs(server, "bucket", tmp_path / "data") as point:
        os.utime(write(point / "a", b"old"), (THEN, THEN))
        until(lambda: steadyfs.read_bytes(point / "a") and steadyfs.stats()["hits"] > 1)
        with open(point / "a", "r+b", buffering=0) as file:
            file.write(b"new")
            assert steadyfs.read_bytes(point / "a") == b"new"

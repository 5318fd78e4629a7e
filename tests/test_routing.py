"""The mount table decides what a path gets."""

import dataclasses
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import steadyfs
from steadyfs._base import mounts
from steadyfs._base.options import CacheSettings
from steadyfs._cache import location
from steadyfs._cli.doctor import doctor
from steadyfs._runtime import current_runtime
from steadyfs._source import urls

from .support import files_in, until, write


def test_a_local_file_is_simply_read(source, cache):
    assert steadyfs.read_bytes(write(source / "a", b"data")) == b"data"
    assert not cache.exists()
    assert steadyfs.stats()["misses"] == 0


def test_every_spelling_through_symlinks_shares_one_entry(mount, source, tmp_path):
    write(source / "set" / "a", b"data")
    work = tmp_path / "work"
    (work / "data").symlink_to(mount.path / "set")
    (work / "again").symlink_to("data")
    (work / "one").symlink_to("../work/again/a")
    for path in (mount.path / "set/a", "data/a", work / "again/a", "one", "../work/./data//a"):
        assert steadyfs.read_bytes(path) == b"data"
    assert (steadyfs.stats()["misses"], steadyfs.stats()["hits"]) == (1, 4)


def test_a_route_does_not_depend_on_which_folders_were_routed_before(mount, source, tmp_path):
    (tmp_path / "link").symlink_to(mount.path / "a")
    prefixes = [mount.path / "a", mount.path / "b/a", tmp_path / "link/b/b", mount.path / "a/b/c"]
    steadyfs.configure(mounts={str(prefix): {"timeout": 20 + number} for number, prefix in enumerate(prefixes)})
    rng, router = random.Random(0), current_runtime().router
    for _ in range(2000):
        names = rng.choices(["a", "b", "c", "", ".", ".."], [4, 4, 2, 1, 1, 1], k=rng.randrange(6))
        folder = "/".join([str(rng.choice([mount.path, tmp_path / "link"])), *names])
        found, afresh = router.locate(f"{folder}/file").route, router._route(f"{folder}/")
        assert dataclasses.replace(found, expires=0) == dataclasses.replace(afresh, expires=0), folder
    assert router.locate(mount.path / ("deep/" * 1500) / "file").route.cached


def test_dot_dot_after_a_symlink_means_what_it_does_to_open(mount, source, tmp_path):
    write(source / "set" / "x", b"")
    write(source / "a", b"on the mount")
    write(tmp_path / "work" / "a", b"local")
    os.symlink(mount.path / "set", "data")
    assert steadyfs.read_bytes("data/../a") == b"on the mount"


@pytest.mark.parametrize("revalidate", ["always", "never"])
def test_a_retargeted_symlink_is_seen_at_once(mount, source, revalidate):
    steadyfs.configure(revalidate=revalidate)
    for version in ("v1", "v2", "v1"):
        write(source / version / "a", version.encode())
        os.symlink(mount.path / version, "next")
        os.replace("next", "data")
        assert steadyfs.read_bytes("data/a") == version.encode()


def test_a_symlink_on_the_mount_that_is_retargeted_is_seen(mount, source):
    for version in ("v1", "v2"):
        write(source / version, version.encode())
    for version in ("v1", "v2"):
        os.symlink(version, source / "next")
        os.replace(source / "next", source / "latest")
        assert steadyfs.read_bytes(mount.path / "latest") == version.encode()


def test_settings_follow_a_symlink_either_way(mount, source, tmp_path):
    os.symlink(mount.path, "data")
    steadyfs.configure(mounts={"data/a": {"timeout": 1}, mount.path / "b": {"timeout": 2}})
    locate = current_runtime().router.locate
    assert [locate(path).route.policy.timeout for path in (mount.path / "a/x", "data/b/x")] == [1, 2]


def test_a_mount_that_appears_later_is_used(mount, source):
    write(source / "a", b"data")
    mount.unmount()
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(mount.path / "a")
    mount.remount()
    mount.set(error_ppm=100_000)
    until(lambda: steadyfs.read_bytes(mount.path / "a") == b"data" and steadyfs.stats()["hits"])


def test_a_former_mount_point_can_be_used_as_a_local_folder(mount, source):
    steadyfs.read_bytes(mount.path / write(source / "a", b"remote").name)
    mount.unmount()
    local = write(mount.path / "a", b"local")
    try:
        steadyfs.configure()
        assert steadyfs.read_bytes(local) == b"local"
        with pytest.raises(FileNotFoundError):
            steadyfs.read_bytes(mount.path / "missing")
    finally:
        local.unlink()


def test_two_exports_bound_to_one_path_do_not_share_entries(mount, source, tmp_path):
    steadyfs.configure(revalidate="never")
    point = tmp_path / "my data"
    point.mkdir()
    for name in ("one", "two"):
        write(source / name / "a", name.encode())
        if subprocess.run(["mount", "--bind", mount.path / name, point]).returncode:
            pytest.skip("a bind mount needs root")
        try:
            steadyfs.configure()
            assert [steadyfs.read_bytes(point / "a") for _ in range(2)] == [name.encode()] * 2
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)
    assert steadyfs.stats()["hits"] == 2


def test_one_file_that_is_bound_from_a_mount(mount, source, tmp_path):
    point = write(tmp_path / "labels.csv", b"")
    if subprocess.run(["mount", "--bind", mount.path / write(source / "a", b"data").name, point]).returncode:
        pytest.skip("a bind mount needs root")
    try:
        assert steadyfs.filesystem().size(point) == 4 and steadyfs.prewarm(point).fetched == 1
        assert steadyfs.read_bytes(point) == b"data" and steadyfs.stats()["hits"] == 1
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def test_use_cache_false_keeps_retries_and_stores_nothing(mount, source, cache):
    steadyfs.configure(mounts={mount.path: {"use_cache": False}})
    write(source / "a", b"data")
    mount.set(error_ppm=300_000)
    assert {steadyfs.read_bytes(mount.path / "a") for _ in range(20)} == {b"data"}
    assert not files_in(cache)


@pytest.mark.parametrize(
    ("kind", "remote"),
    [(kind, True) for kind in ("nfs4", "cifs", "lustre", "fuse.s3fs", "fuse", "macfuse", "smbfs", "9p")]
    + [(kind, True) for kind in ("fakeowner", "gfs2", "ocfs2", "cvfs", "auristorfs")]
    + [(kind, False) for kind in ("ext4", "overlay", "fuseblk", "fuse.fuse-overlayfs", "fusectl", "apfs", "NTFS")],
)
def test_which_file_systems_are_remote(kind, remote):
    assert mounts.Mount("/x", kind, "source").remote == remote


def test_the_default_cache_folder_is_on_a_local_disk(mount, tmp_path, monkeypatch):
    def chosen():
        return os.path.dirname(location.choose(CacheSettings(), mounts.MountTable()).folder)

    for name in (*location.JOB_SCRATCH, "TEMP"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(mount.path / "home"))
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    mount.set(hang=1)
    assert chosen() == "/var/tmp"
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/tmp/not-made-yet")
    assert chosen() == "/var/tmp/not-made-yet"
    monkeypatch.setenv("SLURM_TMPDIR", "/var/tmp/.")
    assert chosen() == "/var/tmp/."


def test_without_a_local_disk_it_runs_uncached_and_warns(mount, source, monkeypatch, warned):
    monkeypatch.delenv("STEADYFS_CACHE_DIR")
    monkeypatch.setattr(location, "_candidates", lambda: [str(mount.path), "/dev/shm"])
    write(source / "a", b"data")
    assert [steadyfs.read_bytes(mount.path / "a") for _ in range(2)] == [b"data"] * 2
    assert len(warned()) == 1 and "no local disk" in warned()[0]
    with steadyfs.local_path(mount.path / "a") as copy:
        assert Path(copy).read_bytes() == b"data"
    assert "NOT SUITABLE: found no local disk" in CliRunner().invoke(doctor, [str(mount.path)]).output


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_kernels_own_files_are_never_cached(cached):
    assert steadyfs.read_bytes("/proc/version").startswith(b"Linux")


@pytest.mark.parametrize(
    ("url", "variable"),
    [("hf://a/b", "HF_ENDPOINT"), ("gs://a/b", "STORAGE_EMULATOR_HOST"), ("az://a/b", "AZURE_STORAGE_ACCOUNT_NAME")],
)
def test_a_server_that_the_environment_chooses_is_part_of_the_name(monkeypatch, url, variable):
    names = set()
    for server in ("one", "another"):
        monkeypatch.setenv(variable, server)
        names.add(urls.endpoint(url, {}))
    assert len(names) == 2

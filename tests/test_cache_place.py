"""The cache goes where it can neither hang the job nor get it killed."""

import os
import shutil

import pytest

import steadyfs
from steadyfs._base import mounts, settings
from steadyfs._cache import location

from .support import KB, MB, ROOT, disk_use, files_in, finish, make_files, posix_only, report, start, until, write


@pytest.fixture
def home(cached, tmp_path, monkeypatch):
    """The only folder that the cache would go to by default."""
    for name in (*location.JOB_SCRATCH, "STEADYFS_CACHE_DIR", "TMPDIR", "TEMP"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "home").mkdir()
    monkeypatch.setattr(location, "_candidates", lambda: [str(tmp_path / "home")])
    return tmp_path / "home"


def read_all(folder):
    files = make_files(folder, 40, 100 * KB)
    assert {name: steadyfs.read_bytes(folder / name) for name in files} == files


def test_a_cache_folder_on_a_mount_is_passed_over(home, cached, mount, warned):
    steadyfs.configure(cache_dir=mount.path / "cache")
    mount.set(hang=1)
    read_all(cached)
    (message,) = warned()
    assert f"{mount.path}/cache is on a network mount" in message and str(home) in message
    assert disk_use(home) > 4 * MB and mount.counters()["trips"] == 0


def test_shared_state_is_not_kept_on_a_mount(cached, writable, monkeypatch):
    monkeypatch.setenv("STEADYFS_RUNTIME_DIR", str(writable / "run"))
    finish(start("steadyfs.read_bytes(sys.argv[1])", write(cached / "a", b"data")))
    assert not (writable / "run").exists()


def test_a_cache_whose_disk_hangs_stops_no_other_thread(mount, source):
    """The call that reads the cache is given a file on the mount, as if the disk had begun to hang."""
    write(source / "index", bytes(8 * MB))
    script = """
        import threading
        from steadyfs._cache.disk import Disk
        index = os.open(f"{sys.argv[1]}/index", os.O_RDONLY)
        print(flush=True), sys.stdin.readline()
        threading.Thread(target=Disk().pread, args=[index, 4096, 4096], daemon=True).start()
        sys.stdin.readline()
        print("alive", flush=True)
    """
    child = start(script, mount.path, stdin=-1)
    child.stdout.readline()
    mount.set(hang=1)
    print(file=child.stdin, flush=True)
    until(lambda: mount.counters()["waiting"])
    assert finish(child, 20) == "alive\n"


@pytest.mark.parametrize(
    "environment",
    [
        {"PBS_NCI_JOBFS": "2000000b"},
        {"PBS_NCI_JOBFS": "4mb", "PBS_NNODES": "2"},
        {"PBS_NCI_JOBFS": "2mb", "STEADYFS_CACHE_MAX_SIZE": "1GB"},
    ],
)
def test_it_stays_under_a_quota_that_pbs_states(home, cached, monkeypatch, warned, environment):
    for name, value in {"PBS_JOBFS": str(home), **environment}.items():
        monkeypatch.setenv(name, value)
    read_all(cached)
    assert 700 * KB < disk_use(home) < 2 * MB and not warned()


def test_it_stays_under_the_disk_that_htcondor_gave(home, cached, monkeypatch, tmp_path):
    description = write(tmp_path / ".job.ad", b"RequestDisk = DiskUsage\nDiskProvisioned = 2000\nDiskUsage = 3\n")
    monkeypatch.setenv("_CONDOR_JOB_AD", str(description))
    monkeypatch.setenv("_CONDOR_SCRATCH_DIR", str(home.parent))
    read_all(cached)
    assert 700 * KB < disk_use(home) < 2 * MB


@pytest.mark.parametrize("setting", [None, "cache_dir", "cache_max_size"])
@pytest.mark.parametrize(
    "variable", ["PBS_JOBFS", "_CONDOR_SCRATCH_DIR", pytest.param("KUBERNETES_SERVICE_HOST", marks=posix_only)]
)
def test_under_a_quota_that_is_not_stated_it_caches_only_if_told_to(
    home, cached, monkeypatch, warned, variable, setting
):
    monkeypatch.setenv(variable, str(home))
    monkeypatch.setattr(mounts, "_read_table", lambda _: [mounts.Mount("/", "overlay", "overlay")])
    if setting:
        steadyfs.configure(**{setting: home if setting == "cache_dir" else "1GB"})
    read_all(cached)
    if setting:
        assert disk_use(home) > 4 * MB and not warned()
    else:
        (message,) = warned()
        assert not files_in(home) and "max_size" in message and "quota" in message


@pytest.mark.parametrize(
    ("root", "is_used"), [("/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/cache", False), ("/ssd", True)]
)
def test_a_volume_in_kubernetes_is_used_unless_it_is_ephemeral(home, cached, monkeypatch, root, is_used):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    table = [mounts.Mount("/", "overlay", "overlay"), mounts.Mount(str(home), "ext4", "/dev/sdb", root)]
    monkeypatch.setattr(mounts, "_read_table", lambda _: table)
    read_all(cached)
    assert bool(files_in(home)) == is_used


@pytest.mark.parametrize("name", sorted(os.listdir(ROOT / "config")))
def test_each_ready_config_loads_outside_a_job(name, monkeypatch):
    monkeypatch.delenv("SLURM_TMPDIR", raising=False)
    assert settings.parse_file((ROOT / "config" / name).read_bytes(), name).mounts


def test_the_slurm_config_caches_in_the_jobs_scratch_folder(tmp_path, monkeypatch):
    shutil.copy(ROOT / "config/nfs-slurm.toml", "steadyfs.toml")
    monkeypatch.delenv("STEADYFS_CACHE_DIR")
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    assert report("status")["cache"]["folder"].startswith(str(tmp_path))

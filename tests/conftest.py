import contextlib
import multiprocessing
import os

import pytest

import steadyfs
from steadyfs._source.mount.fuse import FuseBackend

from .rigs import daemons, fuse_mount
from .support import ROOT, flush, new_job

collect_ignore = ["stacks", "stores"]
collect_ignore += ["nfs"] * ("NFS_MOUNTS" not in os.environ) + ["test_windows.py"] * (os.name != "nt")
TORCH_MODULES = (
    "test_demo.py",
    "test_distributed.py",
    "test_loader.py",
    "test_look_ups.py",
    "test_native_readers.py",
    "test_path_rules.py",
    "test_samplers.py",
    "test_torch_changes.py",
    "test_trainers.py",
)


def pytest_configure():
    """Workers that are started in any other way take seconds to import torch. The tests of those ways name them."""
    if os.name == "posix":
        multiprocessing.set_start_method("fork", force=True)


def pytest_ignore_collect(collection_path, config):
    """Collecting these would import torch."""
    return (collection_path.name in TORCH_MODULES and config.getoption("markexpr") == "not torch") or None


def pytest_itemcollected(item):
    if item.path.name in TORCH_MODULES:
        item.add_marker("torch")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped for a missing rig")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _unskipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _unskipped((yield), collector.config)


def _unskipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped, which --no-skips forbids: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test is a new job, with a cache of its own and none of the user's settings."""
    for name in [name for name in os.environ if name.startswith("STEADYFS_")]:
        monkeypatch.delenv(name)
    for name in ("KUBERNETES_SERVICE_HOST", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user-config"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site-config"))
    monkeypatch.setenv("STEADYFS_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("STEADYFS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("STEADYFS_CACHE_MIN_FREE", "0")
    new_job()
    yield
    steadyfs.uninstall()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    """The folder behind `mount`."""
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def make_mount():
    if reason := fuse_mount.unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as mounts:
        yield lambda folder, **knobs: mounts.enter_context(fuse_mount.FaultyMount(folder, **knobs))


@pytest.fixture
def mount(make_mount, source):
    return make_mount(source)


@pytest.fixture
def writable(source, tmp_path):
    """A mount that can be written to."""
    with daemons.bindfs(source, tmp_path / "writable") as point:
        yield point


@pytest.fixture(params=["changed lately", "taken to be at rest"])
def both_ways_of_reading(request, monkeypatch):
    """Small files at rest are read in one request. That must be right even if a server's clock makes all seem so."""
    if request.param == "taken to be at rest":
        monkeypatch.setattr(FuseBackend, "is_at_rest", lambda self, found: True)


@pytest.fixture
def cached(source, monkeypatch):
    """A local folder that goes through the cache, for tests that need no mount and so also run on Windows."""
    monkeypatch.setenv("STEADYFS_USE_CACHE", "true")
    return source


@pytest.fixture
def warned(caplog):
    def warnings():
        flush()
        return [r.getMessage() for r in caplog.records if r.name == "steadyfs" and r.levelname == "WARNING"]

    return warnings

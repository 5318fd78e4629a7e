"""Real training stacks, unedited, under `steadyfs run`."""

import shutil

import pytest

from . import data
from .driver import running
from .programs import EPOCHS, PROGRAMS

#: In the others, each sample is a file.
FEW_FILES = {"load_from_disk", "webdataset", "h5py", "lmdb", "parquet", "safetensors", "memmap"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("stacks")
    data.make_all(root)
    return root


def batches(accounts):
    return [(account["digest"], account["batches"]) for account in accounts]


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_trains_as_from_the_local_disk(name, files, make_mount, tmp_path):
    local = shutil.copytree(files, tmp_path / "local") if name == "ultralytics" else files  # which writes there
    with running(name, local, tmp_path / "plain", 8, under_run=False) as plain:
        _, *expected = [batches(plain.stage()) for _ in range(1 + EPOCHS)]
        plain.finish()
    assert all(count >= 16 for epoch in expected for _, count in epoch)

    mount = make_mount(files, error_ppm=50_000, short_ppm=50_000)
    with running(name, mount.path, tmp_path / "ours", 8, under_run=True, STEADYFS_TIMEOUT="2") as ours:
        ours.stage()
        assert batches(ours.stage()) == expected[0]
        mount.reset_counters()
        assert batches(ours.stage()) == expected[1]
        assert mount.counters()["bytes_read"] == 0
        counters = ours.counters()
        mount.set(hang=1)
        assert batches(ours.stage()) == expected[2]
        mount.set(hang=0)
        ours.finish()
        assert "straight from" not in ours.output()
    share = counters["read_ahead"] / (counters["hits"] + counters["misses"])
    print(f"{share:.1%} of the reads were ahead")
    assert name in FEW_FILES or share >= 0.9

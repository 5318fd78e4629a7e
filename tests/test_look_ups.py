"""Look-ups inside a loader's samples are read ahead, and repeated in an outage."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import steadyfs
from steadyfs._read.questions import Questions

from .support import make_files, posix_only, write

data = pytest.importorskip("torch.utils.data")
pytestmark = posix_only


class WithSidecars(data.Dataset):
    def __init__(self, folder, count):
        self.paths = [Path(folder, f"{number:04d}.bin") for number in range(count)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return index, path.with_suffix(".npy").exists(), path.stat().st_size, len(path.read_bytes())


def epoch(dataset, workers):
    return sorted(data.DataLoader(dataset, None, shuffle=True, num_workers=workers))


def test_they_are_read_ahead(mount, source, monkeypatch):
    waits, ask = [], Questions._from_source
    monkeypatch.setattr(Questions, "_from_source", lambda *args: waits.append(args[1]) or ask(*args))
    make_files(source, 200, 10), write(source / "0007.npy", b"")
    steadyfs.install(mount.path)
    assert epoch(WithSidecars(mount.path, 200), 0) == epoch(WithSidecars(source, 200), 0)
    assert len(waits) < 20 and steadyfs.stats()["read_ahead"] > 190


@pytest.mark.parametrize("workers", [0, 2])
def test_in_an_outage_only_a_sample_gets_the_last_answer(mount, source, workers):
    make_files(source, 40, 10), write(source / "0007.npy", b"")
    steadyfs.configure(timeout=0.3, give_up_after=1)
    steadyfs.install(mount.path)
    expected = epoch(WithSidecars(mount.path, 40), workers)
    mount.set(hang=1)
    assert epoch(WithSidecars(mount.path, 40), workers) == expected
    with pytest.raises(steadyfs.SourceUnavailableError):
        os.path.exists(mount.path / "0001.npy")
    mount.set(hang=0)


@contextlib.contextmanager
def outage_of(point):
    (daemon,) = (one for one in psutil.Process().children() if str(point) in one.cmdline())
    daemon.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("workers", [0, 1])
def test_not_for_a_name_that_this_machine_has_written_since(writable, source, workers):
    make_files(source, 8, 10)
    steadyfs.configure(timeout=0.3, give_up_after=1)
    steadyfs.install(writable)
    expected = epoch(WithSidecars(writable, 8), workers)
    time.sleep(0.3)
    subprocess.check_call(["touch", writable / "0007.npy"])
    time.sleep(0.3)
    with outage_of(writable):
        assert epoch(WithSidecars(writable, 7), 0) == expected[:7]
        with pytest.raises(steadyfs.SourceUnavailableError):
            epoch(WithSidecars(writable, 8), 0)

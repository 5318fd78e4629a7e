"""Open files under `install`, on NFS."""

import os
import random
import time

import pytest

import steadyfs

from .. import differential
from ..support import MB, write
from ..test_open_files import CHANGES, fcntl, read_on
from .test_nfs import seen_through

both_versions = pytest.mark.parametrize("kind", ["v3-hard", "v4.2-hard"])


@both_versions
def test_random_operations_give_what_they_give_plainly(export, kind):
    differential.compare(seen_through(kind, export), range(4))


def test_a_lock_reaches_the_server(export):
    folder = seen_through("v4.2-hard", export)
    steadyfs.install(folder)
    path = write(folder / "a", b"a")
    with open(path) as reader, open(path, "r+") as writer:
        fcntl.flock(reader, fcntl.LOCK_SH)
        with pytest.raises(BlockingIOError):
            fcntl.flock(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)


@both_versions
def test_a_large_file_with_writes_that_are_not_sent_yet(export, kind):
    path = write(seen_through(kind, export) / "large", b"")
    os.truncate(path, 40 * MB)
    with path.open("r+b", buffering=0) as output:
        time.sleep(0.05)
        output.write(b"new")
        with steadyfs.open(path) as file:
            assert file.read(3) == b"new"


@both_versions
@pytest.mark.parametrize("change", CHANGES)
def test_an_open_file_reads_on(export, kind, change):
    folder = seen_through(kind, export)
    steadyfs.install(folder)
    read_on(folder / "large", random.Random(0).randbytes(3 * MB), change, open)

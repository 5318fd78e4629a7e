"""Open files under `install`, on NFS."""

import random

import pytest

import steadyfs

from .. import differential
from ..support import MB
from ..test_open_files import CHANGES, count_under_a_lock, read_on
from .test_nfs import seen_through

both_versions = pytest.mark.parametrize("kind", ["v3-hard", "v4.2-hard"])


@both_versions
def test_random_operations_give_what_they_give_plainly(export, kind):
    differential.compare(seen_through(kind, export), range(4))


def test_a_counter_under_a_lock(export):
    """NFS refuses an exclusive lock on a file that is open only for reading, unless locks are local."""
    count_under_a_lock(seen_through("v4.2-hard", export))


@both_versions
@pytest.mark.parametrize("change", CHANGES)
def test_an_open_file_reads_on(export, kind, change):
    folder = seen_through(kind, export)
    steadyfs.install(folder)
    read_on(folder / "large", random.Random(0).randbytes(3 * MB), change, open)

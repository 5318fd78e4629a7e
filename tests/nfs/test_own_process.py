"""A process's own writes, its exit and its signal handlers, by the tests that also run on FUSE."""

import pytest

from ..test_exit import *  # noqa: F403
from ..test_own_writes import *  # noqa: F403
from .test_nfs import seen_through


@pytest.fixture(params=["v4.2-hard"])
def writable(request, export):
    return seen_through(request.param, export)

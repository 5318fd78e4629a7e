import contextlib
import os
import sys

import pytest

import steadyfs

from ..rigs.proxy import HOST
from .table import STORES

# Clients read some of these when they are imported.
for name in list(os.environ):
    if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_")) or name.upper().endswith("_PROXY"):
        del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")

strays = []


def keep_to_loopback(event, arguments):
    """Stops a look-up or a connection before it is made. Forked workers inherit this."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (HOST, HOST.encode()):
        strays.append(host)
        raise RuntimeError(f"a client tried to reach {host}")


sys.addaudithook(keep_to_loopback)


@pytest.fixture(autouse=True)
def no_client_strays():
    """A client may swallow the error above."""
    yield
    tried = strays.copy()
    strays.clear()
    assert tried == []


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    def get(kind):
        if reason := kind.unavailable():
            pytest.skip(reason)
        if kind not in started:
            started[kind] = stack.enter_context(kind(tmp_path_factory.mktemp(kind.__name__)))
        return started[kind]

    started = {}
    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture(params=STORES)
def store(request):
    return STORES[request.param]


@pytest.fixture
def server(store, running):
    server = running(store.server)
    server.proxy.reset_counters()
    steadyfs.configure(storage_options=server.storage_options)
    yield server
    server.proxy.heal()

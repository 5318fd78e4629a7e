"""The guard that keeps the clients on loopback."""

import sys

import pytest

from .conftest import strays


@pytest.mark.parametrize(
    ("event", "arguments"),
    [("socket.getaddrinfo", ("store.invalid", 443)), ("socket.connect", (None, ("store.invalid", 443)))],
)
def test_it_stops_and_notes_another_host(event, arguments):
    with pytest.raises(RuntimeError, match="tried to reach"):
        sys.audit(event, *arguments)  # only the event: no socket is made
    assert strays.pop() == "store.invalid"

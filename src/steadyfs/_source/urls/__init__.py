"""Backends for URLs. Any fsspec protocol works; the common ones are tuned to fetch in one request."""

import importlib
import os
import re
from collections.abc import Mapping
from typing import Any

from ..._base.text import redact
from ..backend import Backend, ServerClock, Spool, token

_TUNED = {"http": "web", "https": "web", "s3": "s3", "s3a": "s3", "sftp": "sftp", "ssh": "sftp"}
_EXTRAS = {"web": "http", "s3": "s3", "sftp": "sftp"}


def is_tuned(url: str) -> bool:
    return url.partition("://")[0] in _TUNED


def is_chain(url: str) -> bool:
    """`zip://a.jpg::s3://b/c.zip` is one. An object's name or an IPv6 address may hold `::` too."""
    return "::" in url and not is_tuned(url)


def root_of(url: str) -> str:
    """The server or bucket; for a chain, that of its last link."""
    found = re.match(r"[^:/]+://[^/?#]*", redact(url.rpartition("::")[2] if is_chain(url) else url))
    return found[0] if found else "file://"


def endpoint(url: str, options: Mapping[str, Any]) -> str:
    """What else, beside the URL, decides which bytes it names. Options that we do not know are only hashed."""
    if _TUNED.get(url.partition("://")[0]) != "s3":
        return f"{token(sorted(options.items())):x}" if options else ""
    from fsspec.config import conf

    options = {**conf.get("s3", {}), **options}
    given = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")
    ambient = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return redact(given or ambient or options.get("profile") or os.environ.get("AWS_PROFILE", ""))


def backend(url: str, options: Mapping[str, Any], clock: ServerClock, spool: Spool) -> Backend:
    module = _TUNED.get(url.partition("://")[0], "generic")
    try:
        made: Backend = importlib.import_module(f"{__name__}.{module}").Store(url, options, clock, spool)
    except ImportError as error:
        extra = f": install steadyfs with its [{_EXTRAS[module]}] extra" if module in _EXTRAS else ""
        raise ImportError(f"Cannot read {root_of(url)} ({error}){extra}") from None
    return made

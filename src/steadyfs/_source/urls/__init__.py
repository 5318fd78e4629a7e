"""Backends for URLs. The tested stores each have their own; any other protocol gets the generic one."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._base.text import redact
from ..backend import Backend, MakeTempFile, ServerClock, tag_of
from . import naming


class _Kind(NamedTuple):
    module: str  # in this package; it is imported on first use
    backend: str  # the class in it
    extra: str = ""  # of steadyfs, that installs what it needs
    variables: tuple[str, ...] = ()  # of the environment, that choose its server


_ANY = _Kind("generic", "FsspecBackend")
_WEB, _S3, _SFTP = (
    _Kind("web", "WebBackend", "http"),
    _Kind("s3", "S3Backend", "s3"),
    _Kind("sftp", "SftpBackend", "sftp"),
)
_GCS = _Kind("gcs", "GcsBackend", "gcs", ("STORAGE_EMULATOR_HOST",))
_AZURE = _Kind("azure", "AzureBackend", "azure", ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"))
_TUNED = {
    "http": _WEB,
    "https": _WEB,
    "s3": _S3,
    "s3a": _S3,
    "sftp": _SFTP,
    "ssh": _SFTP,
    "ftp": _Kind("ftp", "FtpBackend"),
    "webdav": _Kind("webdav", "WebDavBackend"),
    "hf": _Kind("hub", "HubBackend", "hf", ("HF_ENDPOINT",)),
    "gs": _GCS,
    "gcs": _GCS,
    "smb": _Kind("smb", "SmbBackend"),
    "az": _AZURE,
    "abfs": _AZURE,
    "abfss": _AZURE,
}


def is_tuned(url: str) -> bool:
    return url.partition("://")[0] in _TUNED


def is_chain(url: str) -> bool:
    """`zip://a.jpg::s3://b/c.zip` is one. An object's name or an IPv6 address may hold `::` too."""
    return "::" in url and not is_tuned(url)


def root_of(url: str) -> str:
    """The server or bucket; for a chain, that of its last link."""
    if url.startswith("webdav://"):  # all of it is a path, below the option `base_url`
        return "webdav://"
    found = re.match(r"[^:/]+://[^/?#]*", redact(url.rpartition("::")[2] if is_chain(url) else url))
    return found[0] if found else "file://"


def endpoint(url: str, options: Mapping[str, Any]) -> str:
    """What else, beside the URL, decides which bytes it names. Options that we do not know are only hashed."""
    protocol = url.partition(":")[0]
    ambient = {name: os.environ[name] for name in _TUNED.get(protocol, _ANY).variables if name in os.environ}
    return endpoint_with_all(url, {**naming.content_options(protocol, options), **ambient})


def endpoint_with_all(url: str, options: Mapping[str, Any]) -> str:
    """With no option left out, as in the names that 0.3.0 wrote."""
    if _TUNED.get(url.partition("://")[0]) is not _S3:
        return f"{tag_of(sorted(options.items())):x}" if options else ""
    from fsspec.config import conf

    options = {**conf.get("s3", {}), **options}
    given = options.get("endpoint_url") or options.get("client_kwargs", {}).get("endpoint_url")
    ambient = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return redact(given or ambient or options.get("profile") or os.environ.get("AWS_PROFILE", ""))


def backend(url: str, options: Mapping[str, Any], clock: ServerClock, make_temp_file: MakeTempFile) -> Backend:
    kind = _TUNED.get(url.partition("://")[0], _ANY)
    try:
        module = importlib.import_module(f"{__name__}.{kind.module}")
        made: Backend = getattr(module, kind.backend)(url, options, clock, make_temp_file)
    except ImportError as error:
        extra = f": install steadyfs with its [{kind.extra}] extra" if kind.extra else ""
        raise ImportError(f"Cannot read {root_of(url)} ({error}){extra}") from None
    return made


def abandon_event_loop() -> object:
    """Make fsspec start a new one, after the program has closed the old one's descriptors. Returns the old one."""
    if (module := sys.modules.get("fsspec.asyn")) is None:
        return None
    loop = module.loop[0]
    module.reset_lock()
    return loop

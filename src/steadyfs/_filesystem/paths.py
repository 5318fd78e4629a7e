"""From a path as fsspec's callers spell it to its target."""

import os
from typing import Any

import fsspec
from fsspec.implementations.chained import ChainedFileSystem

from .._base.text import is_url
from .._read.metadata import Metadata
from .._read.routing import Target, spelled_in_full, unwrap
from .._runtime import current_runtime


class PathMethods(ChainedFileSystem):  # type: ignore[misc]
    def __init__(
        self,
        target_protocol: str | None = None,
        target_options: dict[str, Any] | None = None,
        fo: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._options = {**(target_options or {}), **options}
        self._inner_protocol = None if target_protocol in (None, "file", "local") else target_protocol
        self._url_prefix = f"{self._inner_protocol}://"
        if self._inner_protocol and "host" in self._options:  # fsspec has taken it out of the paths
            self._url_prefix += _authority(self._options.pop("host"), self._options.pop("port", None))
        # fsspec calls this on the class and on instances, and only an instance knows the inner protocol.
        self._strip_protocol = self._normalize  # type: ignore[method-assign]

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        path = unwrap(os.fsdecode(path))
        return path if is_url(path) else _without_final_slash(path)

    def _normalize(self, path: Any) -> Any:
        """A path, or a list of them, as this file system spells it in its results."""
        if isinstance(path, list):
            return [self._normalize(one) for one in path]
        path = type(self)._strip_protocol(path)
        if self._inner_protocol:
            path = fsspec.get_filesystem_class(self._inner_protocol)._strip_protocol(path)
        elif not is_url(path):
            return spelled_in_full(os.path.expanduser(path) or ".")
        has_query = "?" in path
        return path if has_query else _without_final_slash(path)

    def _locate(self, path: str) -> Target:
        if self._inner_protocol and not is_url(path):
            path = self._url_prefix + path
        return current_runtime().router.locate(path, self._options or None)

    def _metadata(self) -> Metadata:
        return Metadata(current_runtime().reader, self._locate)


def _authority(host: str, port: int | None) -> str:
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}" if port else host


def _without_final_slash(path: str) -> str:
    return path.rstrip("/") or path[:1]

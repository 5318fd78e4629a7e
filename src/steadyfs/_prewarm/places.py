"""Where a list's names lead, as far as the source can tell."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from .._base.text import is_url
from .._read.metadata import Info, Metadata, join, or_missing
from .._read.routing import spelled_in_full
from .._runtime import current_runtime
from .cells import ListError, excerpt
from .select import in_root

_LONGEST_NAME = 16_384


class _Detour(NamedTuple):
    """Another reading of the names that begin with `prefix`: that the rest of each is in `folder`."""

    prefix: str
    folder: str
    remedy: str | None  # for when both readings name files; with None, the plain one holds

    def path(self, name: str) -> str:
        return join(self.folder, name.removeprefix(self.prefix))


class Places:
    def __init__(self, list_name: str, root: str | None, suffix: str) -> None:
        self._root = root
        self._suffix = suffix
        self._detours = _detours(list_name, root)
        self._infos: dict[str, Info | None] = {}

    def settle(self, first_names: list[str]) -> None:
        """Choose the reading by which these exist. Until then, a name exists if it does by any."""
        names = list(map(self._with_suffix, first_names))
        self.existing(first_names)
        self._detours = [detour for detour in self._detours if self._is_meant(detour, names)]

    def path(self, name: str) -> str:
        """The name as `prewarm` takes it, along with the root."""
        if len(name) > _LONGEST_NAME:
            raise ListError(f"has a name of over {_LONGEST_NAME:,} characters; is it a list of paths?")
        name = self._with_suffix(name)
        for detour in self._detours:
            if name.startswith(detour.prefix):
                return detour.path(name)
        return name

    def count(self, names: Iterable[str]) -> int:
        return len(self.existing(names))

    def existing(self, names: Iterable[str]) -> list[str]:
        possible = [name for name in names if name and "\0" not in name and len(name) <= _LONGEST_NAME]
        self._look_up(path for name in possible for path in self._readings(name))
        return [name for name in possible if any(map(self._infos.get, self._readings(name)))]

    def _with_suffix(self, name: str) -> str:
        if not self._suffix or name.lower().endswith(self._suffix.lower()):
            return name
        return name + self._suffix

    def _readings(self, name: str) -> list[str]:
        name = self._with_suffix(name)
        others = [detour.path(name) for detour in self._detours if name.startswith(detour.prefix)]
        return [in_root(name, self._root), *others]

    def _is_meant(self, detour: _Detour, names: list[str]) -> bool:
        names = [name for name in names if name.startswith(detour.prefix)]
        plain = [self._infos.get(in_root(name, self._root)) for name in names]
        other = [self._infos.get(detour.path(name)) for name in names]
        if not any(plain):
            return any(other)
        for name, plain_info, other_info in zip(names, plain, other, strict=True):
            if detour.remedy and other_info and not _is_same_file(plain_info, other_info):
                where = f"both as they stand and in {excerpt(detour.folder, 200)}"
                raise ListError(f"has names like {excerpt(name)}, which lead to files {where}; {detour.remedy}")
        return False

    def _look_up(self, paths: Iterable[str]) -> None:
        new = dict.fromkeys(path for path in paths if path not in self._infos)
        asked = Metadata(current_runtime().reader).infos(new)
        for path, (_, task) in zip(new, asked, strict=True):
            try:
                self._infos[path] = or_missing(task)
            except PermissionError:
                self._infos[path] = {"type": "denied"}


def _detours(list_name: str, root: str | None) -> list[_Detour]:
    detours = []
    if root:  # as in Places365
        detours.append(_Detour("/", spelled_in_full(root), "remove the leading slashes, or leave out --root"))
    if list_name != "-":  # as in YOLO
        full_name = spelled_in_full(list_name)
        folder = full_name.partition("?")[0].rpartition("/")[0] if is_url(full_name) else os.path.dirname(full_name)
        detours.append(_Detour("./", folder, None if root else "give the folder that is meant as --root"))
    return detours


def _is_same_file(first: Info | None, second: Info) -> bool:
    if first and "stat" in first and "stat" in second:
        return os.path.samestat(first["stat"], second["stat"])
    return first == second

"""Routing: from a path to its source, its settings and its name in the cache. Remembered for each folder."""

import contextlib
import enum
import errno
import hashlib
import itertools
import logging
import math
import os
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from .._base import settings
from .._base.errors import ConfigError
from .._base.job import Job, log
from .._base.mounts import Mount, MountTable, link_target
from .._base.options import LeftBehind, Policy
from .._base.settings import Settings, Table
from .._base.text import is_url, printable, redact
from .._base.threads import new_lock
from .._cache import names
from .._cache.cache import Cache
from .._source import urls
from .._source.attempt import Attempt
from .._source.backend import MakeTempFile, tag_of
from .._source.mount import automount
from .._source.mount.backend import MountBackend
from .._source.mount.fuse import FuseBackend
from .._source.source import Source, Sources
from .._source.task import Task
from .._source.urls.naming import without_signature

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]
PATH_TYPES = (str, bytes, os.PathLike)

REMEMBER = 2.0  # seconds until a mount on a local folder, or a folder that became a symlink, is noticed
_MOST_ROUTES = 1 << 15
_DEEPEST = 64  # folders, for recursion
_NO_FILES = frozenset(["", ".", ".."])
_WINDOWS = sys.platform == "win32"
_ENCODING = sys.getfilesystemencoding()
_ENCODING_ERRORS = sys.getfilesystemencodeerrors()


@dataclass(slots=True)
class Route:
    base: str  # the folder with its local symlinks resolved, or the URL's folder
    source: Source | None  # None: a local disk, which is simply read
    policy: Policy
    cached: bool
    prefix: str  # of the names of its files in the cache
    mount: Mount | None = None
    links: tuple[tuple[str, str], ...] = ()
    #: Names in the folder that are mount points, or have settings of their own.
    special_names: frozenset[str] = frozenset()
    expires: float = math.inf
    #: The mounts that it was worked out from. Any mount on the machine gives a new table, and mostly the same route.
    table: dict[str, Mount] | None = field(default=None, repr=False, compare=False)
    options: Mapping[str, Any] | None = field(default=None, repr=False)
    former_prefix: str = ""  # of a URL: the one that 0.3.0 gave it

    @property
    def keeps_pixels(self) -> bool:
        return self.policy.keep_pixels and self.cached and self.source is not None


class Question(enum.StrEnum):
    """What is asked about a path. Each is what it adds to the path's name in the cache."""

    OPEN = ""
    STAT = "\0stat"
    LSTAT = "\0lstat"
    LIST = "\0list"


LOOK_UPS = frozenset([Question.STAT, Question.LSTAT, Question.LIST])


@dataclass(slots=True)
class Target:
    """A file or a folder, with all that is needed to reach it."""

    route: Route
    path: str  # for the source
    cache_name: bytes
    display: str  # as the caller spelled it, without credentials
    question: str = Question.OPEN  # or that of a scaled image
    #: Another node keeps it, so it is not worth room in this one's cache.
    is_passing: bool = False

    def asking(self, question: str) -> Target:
        return Target(self.route, self.path, self.cache_name + question.encode(), self.display, question)

    def of_file(self) -> Target:
        """Without the question."""
        return Target(self.route, self.path, self.cache_name.removesuffix(self.question.encode()), self.display)

    def __repr__(self) -> str:
        return f"<{self.display!r}>"  # `path` may hold credentials


class _Layout(NamedTuple):
    """What routing any folder needs, so that each one's cost does not grow with the number of mounts."""

    mounts: dict[str, Mount]
    prefixes: Mapping[str, tuple[str, ...]]  # each configured folder, as written and resolved, shortest first
    special_names: dict[str, set[str]]  # by folder
    expires: float

    def special_names_in(self, resolved: str, spelled: str) -> frozenset[str]:
        return _NO_FILES.union(self.special_names.get(resolved, ()), self.special_names.get(spelled, ()))


def one_or_many(paths: AnyPath | Iterable[AnyPath]) -> Iterable[AnyPath]:
    return [paths] if isinstance(paths, PATH_TYPES) else paths


def absolute(path: str) -> str:
    """Unlike abspath, this keeps the `..` that follows a name, which may be a symlink's."""
    if _WINDOWS:
        return os.path.abspath(path)
    if path.startswith("/"):
        return path
    folder = os.getcwd()
    while path.startswith(("./", "../")):
        first, _, path = path.partition("/")
        folder = os.path.dirname(folder) if first == ".." else folder
    return f"{folder.rstrip('/')}/{path}"


def unwrap(url: str) -> str:
    """Take off the protocols that only mean "through steadyfs" or "a path"."""
    url = url.removeprefix("steady::").removeprefix("steady://")
    if url.startswith(("file://", "local://")):
        url = url.partition("://")[2]
        return url.removeprefix("/") if _WINDOWS and url[2:3] == ":" else url
    return url


def spelled_in_full(name: str) -> str:
    """A URL as it is, and a path from the root, with forward slashes."""
    name = unwrap(name)
    return name if is_url(name) or not name else absolute(name).replace(os.sep, "/").removesuffix("/.") or "/"


def is_below(path: str, folder: str) -> bool:
    """By whole components."""
    if is_url(folder):
        return path == folder or path.startswith(folder + "/")
    path, folder = os.path.normcase(path), os.path.normcase(folder)
    return path == folder or path.startswith(os.path.join(folder, ""))


class Router:
    def __init__(
        self,
        config: Settings,
        table: MountTable,
        job: Job,
        sources: Sources,
        cache: Cache,
        make_temp_file: MakeTempFile,
    ) -> None:
        self._settings = config
        self._table = table
        self._job = job
        self.sources = sources
        self._cache = cache
        self._now = sources.clock.monotonic
        self._make_temp_file = make_temp_file
        self._url_prefixes = {redact(prefix) for prefix in config.mounts if is_url(prefix)}
        self._lock = new_lock(self)
        self._known_layout: _Layout | None = None
        self._mount_prefixes: dict[str, str] = {}  # for each remote mount, the folder by which paths last led into it
        self._routes: OrderedDict[str, Route] = OrderedDict()  # by folder, the oldest first

    def locate(self, path: AnyPath, options: Mapping[str, Any] | None = None) -> Target:
        """`options` are added to a URL's storage options."""
        display = full = path if type(path) is str else os.fsdecode(path)
        if _WINDOWS or not display.startswith("/"):
            if is_url(display):
                display = unwrap(display)
                if is_url(display):
                    return self._locate_url(display, options)
            if not display:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), full)
            full = absolute(display)
        if "\0" in full:
            raise ValueError("embedded null byte")
        folder, _, name = full.rpartition(os.sep)
        route = self._routes.get(folder)
        if route is None or self._is_outdated(route):
            route = self._renew(folder)
        if name in route.special_names or (route.mount and route.source is None and link_target(full)):
            route = self._route(full)
            path = route.base if name in _NO_FILES else os.path.dirname(route.base)  # "file/." must not be found
            return Target(route, path, os.fsencode(route.prefix.removesuffix(os.sep)), display)
        return Target(route, route.base + name, (route.prefix + name).encode(_ENCODING, _ENCODING_ERRORS), display)

    def locate_all(self, paths: Iterable[AnyPath]) -> list[Target]:
        """For hints, which may end with a question. A path that is no good is left to fail when it is read."""
        targets = []
        for path in paths:
            try:
                if type(path) is str and "\0" in path:
                    name, _, question = path.partition("\0")
                    targets.append(self.locate(name).asking(f"\0{question}"))
                else:
                    targets.append(self.locate(path))
            except OSError, ValueError, ImportError:
                pass
        return targets

    def relocate(self, target: Target) -> Target:
        """The same file, for a target that another process's router made."""
        return replace(self.locate(target.path, target.route.options), display=target.display)

    def locate_anew(self, target: Target) -> Target:
        """Without what is remembered of its folder."""
        with self._lock:
            self._routes.pop(absolute(target.display).rpartition(os.sep)[0], None)
        return self.locate(target.display)

    def table_for(self, *spellings: str) -> Table:
        """The settings in force for a path, each with its origin."""
        prefixes = self._layout().prefixes.items()
        return self._settings.table(
            prefix for prefix, places in prefixes if any(is_below(path, at) for path in spellings for at in places)
        )

    def _layout(self) -> _Layout:
        layout = self._known_layout
        mounts = self._table.current()
        if layout is None or layout.mounts is not mounts or layout.expires < self._now():
            prefixes = {
                prefix: (redact(prefix),) if is_url(prefix) else (prefix, self._table.resolve(prefix).path)
                for prefix in self._settings.mounts
            }
            special_names: dict[str, set[str]] = {}
            for place in itertools.chain((m.point for m in mounts.values()), [*self._table.used], *prefixes.values()):
                special_names.setdefault(os.path.dirname(place), set()).add(os.path.basename(place))
            prefixes = dict(sorted(prefixes.items(), key=lambda item: len(item[1][-1])))
            layout = self._known_layout = _Layout(mounts, prefixes, special_names, self._now() + REMEMBER)
        return layout

    def _remember(self, folder: str, route: Route) -> Route:
        with self._lock:
            self._routes[folder] = route
            if len(self._routes) > _MOST_ROUTES:
                self._routes.popitem(last=False)
        return route

    def _renew(self, folder: str) -> Route:
        return self._remember(folder, self._from_parent(folder) or self._route(folder + os.sep))

    def _from_parent(self, folder: str) -> Route | None:
        """Within a remote mount there is nothing to resolve, so a folder's route is its parent's, one name longer."""
        if (
            not folder.startswith(tuple(self._mount_prefixes.values()))
            or "/.." in folder
            or folder.count("/") > _DEEPEST
        ):
            return None
        above, _, name = folder.rpartition("/")
        layout = self._layout()
        parent = self._routes.get(above)
        if parent is None or parent.expires != layout.expires or self._is_outdated(parent):
            parent = self._renew(above)
        mount = parent.mount
        if name in parent.special_names or not (mount and mount.remote) or mount.kind == "autofs":
            return None
        base = f"{parent.base}{name}/"
        special_names = layout.special_names_in(base[:-1], folder)
        return replace(parent, base=base, prefix=f"{parent.prefix}{name}/", special_names=special_names)

    def _route(self, path: str) -> Route:
        layout = self._layout()  # first, so that a mount that comes meanwhile outdates the route
        resolved, mount, links = self._table.resolve(path)
        if mount.kind == "autofs":
            self._trigger_automount(mount, resolved, path)
            layout = self._layout()
            resolved, mount, links = self._table.resolve(path)
        spellings = [resolved] if ".." in path.split(os.sep) else [resolved, path]
        policy = settings.policy(self.table_for(*map(os.path.normpath, spellings)))
        by_default = mount.remote and not mount.decrypts
        cached = by_default if policy.use_cache is None else policy.use_cache and not mount.is_virtual
        base = os.path.join(resolved, "")
        special_names = layout.special_names_in(resolved, path.rstrip(os.sep))
        prefix = names.join(f"{mount.kind} {policy.source or self._what_is_mounted(mount)} {mount.root}", base)
        source = self._source_of(automount.key_of(mount, resolved)) if mount.remote or cached else None
        if mount.remote and not _WINDOWS:
            self._mount_prefixes[mount.point] = (links[0][0] if links else mount.point) + "/"
        route = Route(base, source, policy, cached, prefix, mount, links, special_names, layout.expires, layout.mounts)
        _log_route(path, route)
        return route

    def _trigger_automount(self, mount: Mount, resolved: str, spelled: str) -> None:
        """Touching the folder mounts the real file system, or hangs."""
        source = self._source_of(automount.key_of(mount, resolved))
        attempt = Attempt(resolved + os.sep, spelled, settings.policy(self.table_for(resolved)), source.clock)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            Task(source, partial(source.info, follow=True), attempt).result()

    def _what_is_mounted(self, mount: Mount) -> str:
        if mount.anonymous:
            return f"{redact(mount.source)} ({mount.mounting or self._job.name})"
        return redact(mount.source)

    def _is_outdated(self, route: Route) -> bool:
        if route.expires < self._now() or (route.source and route.table is not self._table.current()):
            return True
        return bool(route.links) and any(link_target(at) != to for at, to in route.links)

    def _source_of(self, mount: Mount) -> Source:
        if mount.remote and mount.kind != "autofs":
            self._table.used[os.path.normcase(mount.point)] = mount
        # An export mounted twice is one server. FUSE daemons give themselves any name.
        is_key = automount.is_key(mount)
        identity = f"{mount.kind} {mount.source} {mount.point if mount.fuse or is_key else ''}"
        label = f"{mount.point} ({mount.kind}, {mount.source})"
        backend = automount.Automount if is_key else FuseBackend if mount.fuse else MountBackend
        return self.sources.get(identity, tag_of(mount.point), label, partial(backend, mount, self._table))

    def _locate_url(self, url: str, extra: Mapping[str, Any] | None) -> Target:
        plain = redact(url)
        login = url.partition("://")[2].partition("/")[0].rpartition("@")[0]
        inner = plain.rpartition("::")[2] if urls.is_chain(url) else plain
        # A file or a bucket may have settings of its own.
        place = inner if inner in self._url_prefixes or inner.count("/") < 3 else inner.rpartition("/")[0]
        memo = f"{url.partition(':')[0]} {urls.is_chain(url)} {place} {tag_of(login, extra) if login or extra else ''}"
        route = self._routes.get(memo) or self._remember(memo, self._route_url(url, place, login, extra or {}))
        return Target(route, url, self._name_in_cache(route, url, plain), plain)

    def _name_in_cache(self, route: Route, url: str, plain: str) -> bytes:
        """0.3.0 named an entry by its signature and all its options too. Such a name holds while its entry lasts."""
        unsigned = without_signature(url)
        if route.cached and (unsigned != url or route.former_prefix != route.prefix):
            former = _url_name(route.former_prefix, url, plain)
            if self._cache.find(names.key_of(former)):
                return former
        return _url_name(route.prefix, unsigned, plain)

    def _route_url(self, url: str, place: str, login: str, extra: Mapping[str, Any]) -> Route:
        policy = settings.policy(self.table_for(place))
        options = {**policy.storage_options, **extra}
        if left := [name for name, value in options.items() if isinstance(value, LeftBehind)]:
            advice = "Call steadyfs.configure in the worker, or start workers with fork."
            raise ConfigError(f"The storage option {left[0]} cannot be pickled, so this worker lacks it. {advice}")
        root, endpoint = urls.root_of(url), urls.endpoint(url, options)
        label = f"{root} at {endpoint}" if "://" in endpoint else root
        variant = tag_of(url.partition(":")[0], urls.is_chain(url), login, options)
        backend = partial(urls.backend, url, options, make_temp_file=self._make_temp_file)
        source = self.sources.get(label, variant, label, backend)
        route = Route("", source, policy, policy.use_cache is not False, names.join(endpoint, ""), options=extra)
        route.former_prefix = names.join(urls.endpoint_with_all(url, options), "")
        _log_route(place, route)
        return route


def _url_name(prefix: str, url: str, plain: str) -> bytes:
    """What redaction removes may name another file, so a one-way hash of it stays in the name."""
    name = plain if plain == url else names.join(plain, hashlib.sha256(os.fsencode(url)).hexdigest()[:32])
    return os.fsencode(prefix + name)


def _log_route(folder: str, route: Route) -> None:
    if log.isEnabledFor(logging.DEBUG):
        where = route.source.label if route.source else "the local disk"
        log.debug("route %s to %s, %s", printable(folder), where, "cached" if route.cached else "not cached")

"""Replacing functions in other modules, and putting them back."""

import builtins
import contextlib
import functools
import glob
import importlib
import io
import os
import pathlib
import stat as modes
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .._base import system
from .._runtime import current_runtime
from . import descriptors, in_place
from .imports import ImportWatcher
from .native import HOOKS, Hook, decoders, hdf5, named_hook
from .originals import home_for
from .outages import answering, iterating, walking
from .roots import Roots
from .stand_ins import StandIns

_LOADER_MODULE = "torch.utils.data.dataloader"


class _PathTest(NamedTuple):
    follow: bool
    kind: int | None


_TESTS = {
    "exists": _PathTest(follow=True, kind=None),
    "lexists": _PathTest(follow=False, kind=None),
    "isfile": _PathTest(follow=True, kind=modes.S_IFREG),
    "isdir": _PathTest(follow=True, kind=modes.S_IFDIR),
    "islink": _PathTest(follow=False, kind=modes.S_IFLNK),
}
# These methods of a Path, or of its `info`, answer False after any OSError.
_PATH_TESTS = ("is_dir", "is_file", "is_block_device", "is_char_device", "is_fifo", "is_socket")
_INFO_TESTS = ("exists", "is_dir", "is_file", "is_symlink")
# Imports and steadyfs itself need the real functions.
_LEFT_ALONE = ("posix", "nt", "_io", "steadyfs")
# shutil looks functions up in these to learn what they support.
_CAPABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids)

#: What each hook stands in for, by its id. A module may still have one that an earlier install has made.
_hooked: dict[int, Any] = {}


class _StandIn(functools.partial[Any]):
    """Like a built-in, it does not bind as a method, and is pickled by name."""

    home: tuple[str, str]

    def __get__(self, *_: object) -> _StandIn:
        return self

    def __reduce__(self) -> Any:
        return _look_up, self.home


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _Replaced(NamedTuple):
    """An attribute of a module, a class or a function."""

    owner: Any
    name: str
    original: Any
    stand_in: Any


class _Rebound(NamedTuple):
    """A name that another module had given to a replaced function."""

    namespace: dict[Any, Any]
    name: Any
    original: Any
    stand_in: Any


class Patches:
    def __init__(self, roots: list[str], readers: list[str]) -> None:
        self._replaced: list[_Replaced] = []
        self._rebound: list[_Rebound] = []
        self._imports = ImportWatcher()
        #: For each function that other modules may have taken by name, its stand-in. By the function's id.
        self._stand_ins: dict[int, Any] = {}
        self._roots = Roots(roots)
        stand_ins = StandIns(self._roots)
        self._patch_open(stand_ins)
        self._patch_os(stand_ins)
        self._patch_descriptor_calls()
        self._patch_walks_and_globs()
        self._patch_path_tests()
        self._rebind_globber()
        self._when_imported(_LOADER_MODULE, self._patch_loader)
        self._patch_readers(readers)
        self._when_imported("torchdata.stateful_dataloader.stateful_dataloader", self._patch_stateful_loader)
        self._rebind()

    def undo(self) -> None:
        self._imports.close()
        self._roots.clear()
        for owner, name, original, stand_in in reversed(self._replaced):
            if getattr(owner, name) is stand_in:  # or somebody has wrapped it since, and it now only passes calls on
                setattr(owner, name, original)
            if type(stand_in) is _StandIn:
                for capability in _CAPABILITIES:
                    capability.discard(stand_in)
        for namespace, name, original, stand_in in self._rebound:
            if namespace.get(name) is stand_in:
                namespace[name] = original

    def _when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Other modules may have taken names from it, unless it is only just being imported by itself."""

        def patch_and_rebind(module: Any) -> None:
            before = len(self._stand_ins)
            patch(module)
            if is_later and len(self._stand_ins) > before:
                self._rebind(name.partition(".")[0])

        is_later = name not in sys.modules
        self._imports.when_imported(name, patch_and_rebind)

    def _patch_open(self, stand_ins: StandIns) -> None:
        is_wrapped = builtins.open is not io.open
        self._replace(builtins, "open", stand_ins.open)
        if is_wrapped:  # the wrapper calls the real one, whose stand-in must not lead back to the wrapper
            self._replace(io, "open", stand_ins.open)
        else:
            self._set(io, "open", builtins.open)
        self._when_imported("PIL.Image", functools.partial(self._patch_pillow, stand_ins))

    def _patch_pillow(self, stand_ins: StandIns, module: Any) -> None:
        system.replaced.setdefault("PIL.Image.open", module.open)
        self._replace(module, "open", stand_ins.open_image)

    def _patch_os(self, stand_ins: StandIns) -> None:
        for name in ("stat", "lstat", "access", "listdir", "scandir"):
            self._replace(os, name, getattr(stand_ins, name))
        for name, (follow, kind) in _TESTS.items():
            original = getattr(os.path, name)
            # The stand-in is the faster way. The wrapper is for references that it cannot take the place of.
            plain = self._wrap_in_place(original, answering) if in_place.is_possible(original) else original
            self._replace(os.path, name, functools.partial(stand_ins.test, follow, kind), plain)
        self._wrap(os.path, ["ismount"], answering)

    def _patch_descriptor_calls(self) -> None:
        self._replace(os, "fstat", descriptors.fstat)
        self._wrap(os, descriptors.OTHERS, descriptors.on_real_file)
        self._wrap(os, ["link"], descriptors.linking)
        self._wrap(os, descriptors.REMOVALS, descriptors.removing)
        for module, names in descriptors.LOCKS.items():
            with contextlib.suppress(ImportError):  # Windows
                self._wrap(importlib.import_module(module), names, descriptors.locking)

    def _patch_walks_and_globs(self) -> None:
        self._wrap(os, ["walk", "fwalk"], walking)
        self._wrap(glob, ["iglob"], iterating)
        self._wrap(glob, ["glob0", "glob1"], answering)
        self._wrap(pathlib.Path, ["walk"], walking)
        self._wrap(pathlib.Path, ["glob", "rglob"], iterating)

    def _patch_path_tests(self) -> None:
        path: Any = pathlib.Path()
        self._wrap(pathlib.Path, _PATH_TESTS, answering)
        self._wrap(type(path.info), _INFO_TESTS, answering)
        self._wrap(getattr(pathlib, "DirEntryInfo", object), _INFO_TESTS, answering)  # only in 3.14

    def _patch_readers(self, readers: list[str]) -> None:
        for hook in HOOKS:
            self._when_imported(hook.module, functools.partial(self._hook, hook))
        for module in decoders.BUFFER_DECODERS:
            self._when_imported(module, self._patch_decoders)
        self._when_imported("h5py", self._patch_hdf5_names)
        for name in set(readers) - {hook.full_name for hook in HOOKS}:
            self._hook_below(name, name.partition(".")[0])

    def _patch_decoders(self, module: Any) -> None:
        names = [name for name in decoders.BUFFER_DECODERS[module.__name__] if hasattr(module, name)]
        for name in names:
            self._replace(module, name, functools.partial(decoders.decoding, module.__name__.partition(".")[0]))

    def _patch_hdf5_names(self, h5py: Any) -> None:
        if isinstance(original := getattr(getattr(h5py, "File", None), "filename", None), property):
            self._set(h5py.File, "filename", hdf5.file_name(original))

    def _hook_below(self, name: str, module_name: str) -> None:
        """It takes an import to tell which part of a reader's name is a module."""

        def hook_or_go_on(module: Any) -> None:
            following, *rest = name.removeprefix(f"{module_name}.").split(".")
            if rest and not hasattr(module, following) and hasattr(module, "__path__"):
                self._hook_below(name, f"{module_name}.{following}")
            else:
                self._hook(named_hook(name, module_name), module)

        self._when_imported(module_name, hook_or_go_on)

    def _hook(self, hook: Hook, module: Any) -> None:
        try:
            owner, name, original = hook.find(module)
            stand_in = hook.stand_in(owner, name, original, self._roots.target)
            self._set(owner, name, stand_in)
        except Exception as error:
            if not hook.is_optional:
                problem = f"{hook.full_name} is not as expected ({error}), so it reads straight from the mount."
                current_runtime().job.warn(f"hook {hook.module}", f"{problem} Give it a cached_path.")
            return
        if not isinstance(owner, type):
            self._stand_ins[id(original)] = stand_in
            _hooked[id(stand_in)] = original
            weakref.finalize(stand_in, _hooked.pop, id(stand_in)).atexit = False

    def _rebind(self, package: str = "") -> None:
        """Modules keep these functions under names of their own, as tarfile, bz2 and `from os import stat` do."""
        for namespace in _namespaces(package):
            for name, value in list(namespace.items()):
                original = vars(value)["__wrapped__"] if type(value) is _StandIn else _hooked.get(id(value), value)
                stand_in = self._stand_ins.get(id(original), value)
                if stand_in is not value:
                    self._rebound.append(_Rebound(namespace, name, original, stand_in))
                    namespace[name] = stand_in

    def _rebind_globber(self) -> None:
        """Path.glob works through a class that took some functions when it was imported.

        A name alone proves nothing: its `scandir` may be `os.scandir`, or another function that calls it.
        """
        globber = getattr(glob, "_StringGlobber", object)
        native = sys.modules[os.name]  # has the real function even if somebody had wrapped the one in `os`
        for module, name in ((os, "scandir"), (os, "lstat"), (os.path, "lexists")):
            stand_in = getattr(module, name)
            held = getattr(globber, name, None)
            if held is not None and held in (stand_in.__wrapped__, getattr(native, name, None)):
                self._set(globber, name, stand_in)

    def _wrap(self, owner: Any, names: Iterable[str], wrapper: Callable[..., Any]) -> None:
        """Runs those of these functions or methods that this Python has through `wrapper`."""
        for name in names:
            original: Any = getattr(owner, name, None)
            if in_place.is_possible(original):
                self._wrap_in_place(original, wrapper)
            elif isinstance(owner, type) and isinstance(original, FunctionType):
                self._set(owner, name, _as_method(original, wrapper))
            elif isinstance(owner, ModuleType) and original is not None:
                self._replace(owner, name, wrapper)

    def _wrap_in_place(self, function: FunctionType, wrapper: Callable[..., Any]) -> FunctionType:
        """Returns a copy of the function as it was."""
        plain = in_place.copy(function)
        for name, value in in_place.forwarding_attributes(plain, wrapper).items():
            self._set(function, name, value)
        return plain

    def _replace(self, module: Any, name: str, replacement: Callable[..., Any], plain: Any = None) -> None:
        """`replacement` takes the function that it replaces first, or `plain` in its place."""
        original = getattr(module, name)
        stand_in = functools.update_wrapper(_StandIn(replacement, plain or original), original)
        vars(stand_in)["home"] = module.__name__, name
        for capability in _CAPABILITIES:
            if original in capability:
                capability.add(stand_in)
        self._set(module, name, stand_in)
        self._stand_ins[id(original)] = stand_in
        if home := home_for(original, module, name):
            self._replaced.append(_Replaced(original, "__module__", original.__module__, home))
            original.__module__ = home

    def _set(self, owner: Any, name: str, stand_in: Any) -> None:
        original = vars(owner).get(name, getattr(owner, name))
        self._replaced.append(_Replaced(owner, name, original, stand_in))
        setattr(owner, name, stand_in)

    def _patch_loader(self, module: Any) -> None:
        # torch may be only half imported, so it is checked later, when a loader is iterated. If it has no
        # _get_iterator, that check still has to run for its warning.
        name = "_get_iterator" if hasattr(module.DataLoader, "_get_iterator") else "__iter__"
        original = getattr(module.DataLoader, name)

        @functools.wraps(original)
        def get_iterator(loader: Any, *args: Any, **kwargs: Any) -> Any:
            from ..torch._compat import is_supported
            from ..torch.loader import new_iterator

            return new_iterator(loader) if is_supported() else original(loader, *args, **kwargs)

        self._set(module.DataLoader, name, get_iterator)

    def _patch_stateful_loader(self, module: Any) -> None:
        from ..torch._stateful import hooks_for

        for hook in hooks_for(module):
            self._set(hook.owner, hook.name, hook.method)


def _namespaces(package: str) -> Iterator[dict[Any, Any]]:
    """Those of one package, or else of all."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if issubclass(type(module), ModuleType) and top not in _LEFT_ALONE and package in ("", top):
            yield object.__getattribute__(module, "__dict__")  # vars() would make a lazy module load
    with contextlib.suppress(KeyError, AttributeError):  # what loadtxt and genfromtxt open files with
        yield sys.modules["numpy.lib._datasource"]._file_openers._file_openers


def _as_method(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

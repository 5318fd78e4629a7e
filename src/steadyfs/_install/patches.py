"""Replacing functions in other modules, and putting them back."""

import builtins
import contextlib
import functools
import glob
import importlib.abc
import importlib.util
import io
import os
import pathlib
import stat as modes
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from PIL import Image

from .calls import Calls, answering, reraising
from .originals import home_for
from .roots import Roots

_LOADER_MODULE = "torch.utils.data.dataloader"
_TESTS = {
    "exists": (True, None),
    "lexists": (False, None),
    "isfile": (True, modes.S_IFREG),
    "isdir": (True, modes.S_IFDIR),
    "islink": (False, modes.S_IFLNK),
}
# From Python 3.14 on, these methods of a Path, or of its `info`, answer False after any OSError.
_PATH_TESTS = ("is_dir", "is_file", "is_block_device", "is_char_device", "is_fifo", "is_socket")
_INFO_TESTS = ("exists", "is_dir", "is_file", "is_symlink")
# Imports and steadyfs itself need the real functions.
_LEFT_ALONE = ("posix", "nt", "_io", "steadyfs")
# shutil looks functions up in these to learn what they support.
_CAPABILITIES = (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids)


class _StandIn(functools.partial[Any]):
    """Like a built-in, it does not bind as a method, and is pickled by name."""

    home: tuple[str, str]

    def __get__(self, *_: object) -> "_StandIn":
        return self

    def __reduce__(self) -> Any:
        return _look_up, self.home


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class Patches:
    def __init__(self, roots: list[str]) -> None:
        self._replaced: list[tuple[Any, str, Any, Any]] = []
        self._rebound: list[tuple[dict[Any, Any], Any, Any, Any]] = []
        self._roots = Roots(roots)
        calls = Calls(self._roots)
        is_wrapped = builtins.open is not io.open
        self._function(builtins, "open", calls.open)
        if is_wrapped:  # the wrapper calls the real one, whose stand-in must not lead back to the wrapper
            self._function(io, "open", calls.open)
        else:
            self._set(io, "open", builtins.open)
        self._function(Image, "open", calls.open_image)
        for name in ("stat", "lstat", "access", "listdir", "scandir"):
            self._function(os, name, getattr(calls, name))
        for name, (follow, kind) in _TESTS.items():
            self._function(os.path, name, functools.partial(calls.test, follow, kind))
        self._function(os.path, "ismount", answering)
        for name in ("walk", "fwalk"):
            if hasattr(os, name):
                self._function(os, name, reraising)
        self._function(glob, "iglob", reraising)
        self._methods(pathlib.Path, ("glob", "rglob", "walk"), reraising)
        if sys.version_info >= (3, 14):
            self._methods(pathlib.Path, _PATH_TESTS, answering)
            self._methods(type(pathlib.Path().info), _INFO_TESTS, answering)
            self._methods(getattr(pathlib, "DirEntryInfo", object), _INFO_TESTS, answering)  # only in 3.14
        self._rebind_globber()
        self._rebind()
        self._finder = _WhenImported(_LOADER_MODULE, self._patch_loader)
        if _LOADER_MODULE in sys.modules:
            self._patch_loader(sys.modules[_LOADER_MODULE])
        else:
            sys.meta_path.insert(0, self._finder)

    def undo(self) -> None:
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        self._roots.clear()
        for owner, name, original, stand_in in reversed(self._replaced):
            if getattr(owner, name) is stand_in:  # or somebody has wrapped it since, and it now only passes calls on
                setattr(owner, name, original)
            for capability in _CAPABILITIES:
                capability.discard(stand_in)
        for names, name, original, stand_in in self._rebound:
            if names.get(name) is stand_in:
                names[name] = original

    def _rebind(self) -> None:
        """Modules keep these functions under names of their own, as tarfile, bz2 and `from os import stat` do."""
        stand_ins = {id(old): new for _, _, old, new in self._replaced if type(new) is _StandIn}
        for names in _namespaces():
            for name, value in list(names.items()):
                original = vars(value)["__wrapped__"] if type(value) is _StandIn else value  # an earlier install's
                if (stand_in := stand_ins.get(id(original), value)) is not value:
                    self._rebound.append((names, name, original, stand_in))
                    names[name] = stand_in

    def _rebind_globber(self) -> None:
        """From Python 3.13 on, Path.glob works through a class that took some functions when it was imported.

        A name alone proves nothing: 3.13's `scandir` is `os.scandir`, but 3.14's is another function that calls it.
        """
        globber = getattr(glob, "_StringGlobber", object)
        system = sys.modules[os.name]  # has the real function even if somebody had wrapped the one in `os`
        for module, name in ((os, "scandir"), (os, "lstat"), (os.path, "lexists")):
            stand_in = getattr(module, name)
            held = getattr(globber, name, None)
            if held is not None and held in (stand_in.__wrapped__, getattr(system, name, None)):
                self._set(globber, name, stand_in)

    def _methods(self, owner: type, names: tuple[str, ...], through: Callable[..., Any]) -> None:
        for name in names:
            original = getattr(owner, name, None)
            if isinstance(original, FunctionType):
                self._set(owner, name, _as_method(original, through))
                # Where pickle now finds a method that was stored before `install`.
                self._set(original, "__qualname__", f"{original.__qualname__}.__wrapped__")

    def _function(self, module: Any, name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(module, name)
        stand_in = functools.update_wrapper(_StandIn(replacement, original), original)
        vars(stand_in)["home"] = module.__name__, name
        for capability in _CAPABILITIES:
            if original in capability:
                capability.add(stand_in)
        self._set(module, name, stand_in)
        if home := home_for(original, module, name):
            self._replaced.append((original, "__module__", original.__module__, home))
            original.__module__ = home

    def _set(self, owner: Any, name: str, stand_in: Any) -> None:
        self._replaced.append((owner, name, vars(owner).get(name, getattr(owner, name)), stand_in))
        setattr(owner, name, stand_in)

    def _patch_loader(self, module: Any) -> None:
        def get_iterator(loader: Any) -> Any:
            from ..torch._iterators import iterate

            return iterate(loader)

        self._set(module.DataLoader, "_get_iterator", get_iterator)


def _namespaces() -> Iterator[dict[Any, Any]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _LEFT_ALONE:
            yield object.__getattribute__(module, "__dict__")  # vars() would make a lazy module load
    with contextlib.suppress(KeyError, AttributeError):  # what loadtxt and genfromtxt open files with
        yield sys.modules["numpy.lib._datasource"]._file_openers._file_openers


def _as_method(original: Callable[..., Any], through: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: through(original, *args, **kwargs))


class _WhenImported(importlib.abc.MetaPathFinder):
    """Runs `action` on a module once it has been imported. Importing torch ourselves would take seconds."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec

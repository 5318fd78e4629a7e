"""What a hook is, and the stand-in that it puts in place of a library's function or class."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._base.errors import ConfigError
from ..._base.text import printable
from ..._read.routing import PATH_TYPES, Target
from .calls import Call

FindTarget = Callable[[Any], Target | None]


@dataclass(frozen=True)
class Hook:
    module: str
    #: Within the module, as `imread` or `File.__init__`.
    name: str
    #: The leading ones, with `self`. The first other one is the path. If there are none, any argument may be.
    parameters: str
    serve: Callable[[Call], Any] = Call.on_copy
    #: For a method with no path among its arguments: what follows `Get` and `Set` in those that keep it.
    stored_as: str = ""
    is_optional: bool = False  # older releases lack it

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name.removesuffix('.__init__')}"

    def find(self, module: Any) -> tuple[Any, str, Any]:
        """What has the function, under which name, and the function. It raises if that is not as expected."""
        *above, name = self.name.split(".")
        owner = functools.reduce(getattr, above, module)
        original = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        if isinstance(original, type) and inspect.isfunction(original.__init__):  # type: ignore[misc]
            return original, "__init__", original.__init__  # type: ignore[misc]
        if not (callable(original) or isinstance(original, classmethod)):
            raise TypeError("it is no function")
        if inspect.isfunction(original):
            found = inspect.signature(original).parameters
            expected = self.parameters.split()
            hides_them = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in found.values())
            if not hides_them and list(found)[: len(expected)] != expected:
                raise TypeError("its parameters have changed")
        return owner, name, original

    def stand_in(self, owner: Any, name: str, original: Any, find_target: FindTarget) -> Any:
        if isinstance(original, classmethod | staticmethod):
            return type(original)(self.stand_in(owner, name, original.__func__, find_target))
        names = self.parameters.split()

        def call(*args: Any, **kwargs: Any) -> Any:
            found = self._recognise(original, names, args, kwargs, find_target)
            return original(*args, **kwargs) if found is None else self.serve(found)

        if isinstance(original, type):
            return _class_like(original, call)
        functools.update_wrapper(call, original)
        if inspect.ismodule(owner):  # so that it is pickled by name
            call.__module__, call.__qualname__ = owner.__name__, name
        return call

    def _recognise(
        self, original: Any, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], find_target: FindTarget
    ) -> Call | None:
        """None unless it has a path below a root."""
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if self.stored_as:
            given = getattr(args[0], f"Get{self.stored_as}")()
            targets = _targets_of(given, find_target)
            read = functools.partial(_with_stored, original, args[0], self.stored_as, given)
            return Call(self.full_name, given, targets, arguments, (*args, *kwargs.values()), read) if targets else None
        for place in _places(names, args, kwargs):
            given = args[place] if isinstance(place, int) else kwargs[place]
            if targets := _targets_of(given, find_target):
                read = functools.partial(_with_argument, original, args, kwargs, place)
                return Call(self.full_name, given, targets, arguments, (*args, *kwargs.values()), read)
        return None


def named_hook(name: str, module: str) -> Hook:
    """For one of the user's `readers`, once that part of its name has turned out to be a module."""
    return Hook(module, name.removeprefix(f"{module}."), "", Call.on_copy_unless_it_writes)


def check_name(name: object) -> str:
    if not (isinstance(name, str) and "." in name and all(part.isidentifier() for part in name.split("."))):
        raise ConfigError(f"A reader is named in full, as 'package.module.function', not {printable(repr(name))}.")
    return name


def _places(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | str]:
    """The positions and keywords at which the path may be."""
    if not names:
        return [*range(len(args)), *kwargs]
    position = int(names[0] == "self")
    if position < len(args):
        return [position]
    return [names[position]] if names[position] in kwargs else []


def _targets_of(given: Any, find_target: FindTarget) -> list[Target]:
    """Empty unless it is a path below a root, or a list of nothing else."""
    targets = []
    for path in given if type(given) in (list, tuple) else [given]:
        target = find_target(path) if isinstance(path, PATH_TYPES) else None
        if target is None:
            return []
        targets.append(target)
    return targets


def _with_argument(original: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: int | str, value: Any) -> Any:
    if isinstance(place, str):
        return original(*args, **{**kwargs, place: value})
    return original(*args[:place], value, *args[place + 1 :], **kwargs)


def _with_stored(original: Any, reader: Any, stored_as: str, given: Any, value: Any) -> Any:
    store = getattr(reader, f"Set{stored_as}")
    store(value)
    try:
        return original(reader)
    finally:
        store(given)


def _class_like(original: type, call: Callable[..., Any]) -> type:
    """For a native class that opens its file when it is made, and that cannot be changed or subclassed."""

    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Like(original.__name__, (), {"__doc__": original.__doc__, "__module__": original.__module__})

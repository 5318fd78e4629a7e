"""Getting an outage through the standard library's `except OSError`, as in `os.walk`, `glob` and `os.path.ismount`.

Such a function runs inside a wrapper. There, the stand-ins raise an outage as `_Outage`, which is no OSError, and the
wrapper turns it back. To let the function catch the error and raise it afterwards would not do: `Path.info` would
remember the file as missing.
"""

import gc
import glob
import inspect
import os
import pathlib
import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from types import FunctionType, GeneratorType
from typing import Any

from .._base.errors import SourceUnavailableError

_END = object()
_HANDLER_POSITION = 2  # in os.walk, os.fwalk and Path.walk alike
_HANDLER_NAMES = ("onerror", "on_error")


#: True only while a wrapped function's own code runs, and not in its caller's loop or error handler.
_is_wrapped = ContextVar("steadyfs_is_wrapped", default=False)


class _Outage(BaseException):
    """Carries a SourceUnavailableError from a stand-in to the wrapper, past any `except Exception` between them."""

    def __init__(self, error: SourceUnavailableError) -> None:
        self.error = error


class OutageGuard:
    """The stand-ins ask their questions through this."""

    def __init__(self) -> None:
        self._unwrapped_walks = weakref.WeakSet(_walks_under_way())

    def ask[T](self, question: Callable[[], T]) -> T:
        try:
            return question()
        except SourceUnavailableError as error:
            if _is_wrapped.get():
                raise _Outage(error) from None
            if any(walk.gi_running for walk in self._unwrapped_walks):
                # A generator that exists cannot be wrapped, and after any OSError it would leave a folder out.
                raise RuntimeError(*error.args[-1:]) from error
            raise


def _walks_under_way() -> list[GeneratorType[Any, Any, Any]]:
    """The generators of `os`, `glob` and `pathlib` that exist now. Each refers to its function, and that to its module.

    `gc.get_objects` would also hold tuples that other threads are still building, which makes them fail.
    """
    namespaces = [vars(os), vars(glob), vars(pathlib), vars(sys.modules.get("pathlib._local", pathlib))]
    functions = [found for found in gc.get_referrers(*namespaces) if type(found) is FunctionType]
    generator_functions = filter(inspect.isgeneratorfunction, functions)
    return [found for found in gc.get_referrers(*generator_functions) if type(found) is GeneratorType]


def answering[T](original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Wraps a function that returns its answer."""
    if _is_wrapped.get():  # the outer wrapper's function would catch what this one raised
        return original(*args, **kwargs)
    token = _is_wrapped.set(True)
    try:
        return original(*args, **kwargs)
    except _Outage as outage:
        error = outage.error
    finally:
        _is_wrapped.reset(token)
    raise error  # outside the `except`, so that _Outage is not its context


def iterating[T](original: Callable[..., Iterator[T]], /, *args: Any, **kwargs: Any) -> Iterator[T]:
    """Wraps a function that returns an iterator."""
    return _steps(answering(original, *args, **kwargs))  # iglob looks for its first result at once


def walking[T](original: Callable[..., Iterator[T]], /, *args: Any, **kwargs: Any) -> Iterator[T]:
    """Wraps a function that returns an iterator, and takes an error handler."""
    arguments = list(args)
    if len(arguments) > _HANDLER_POSITION:
        arguments[_HANDLER_POSITION] = _outside_the_walk(arguments[_HANDLER_POSITION])
    for name in kwargs.keys() & _HANDLER_NAMES:
        kwargs[name] = _outside_the_walk(kwargs[name])
    return iterating(original, *arguments, **kwargs)


def _steps(results: Iterator[Any]) -> Iterator[Any]:
    try:
        while (result := answering(next, results, _END)) is not _END:
            yield result
    finally:
        if isinstance(results, Generator):  # fwalk holds descriptors
            results.close()


def _outside_the_walk(handler: Callable[[OSError], object] | None) -> Callable[[OSError], object] | None:
    """The handler is the program's own code, so an outage that it meets is an ordinary error."""
    if handler is None:
        return None

    def handle(error: OSError) -> object:
        token = _is_wrapped.set(False)
        try:
            return handler(error)
        finally:
            _is_wrapped.reset(token)

    return handle

"""Wrapping a Python function by changing its code, which also reaches the references that a program already holds."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeGuard


def is_possible(function: object) -> TypeGuard[FunctionType]:
    return type(function) is FunctionType and function.__closure__ is None


def copy(function: FunctionType) -> FunctionType:
    duplicate = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    vars(duplicate).update(vars(function))
    return duplicate


def forwarding_attributes(plain: FunctionType, wrapper: Callable[..., Any]) -> dict[str, Any]:
    """What makes the function that `plain` is a copy of call `wrapper(plain, ...)`.

    Set them in this order, so that another thread may call it at any moment.
    """
    # Python deprecates giving a generator function the code of an ordinary one.
    forward = _forward_generator if inspect.isgeneratorfunction(plain) else _forward
    return {
        "__dict__": {**vars(plain), "__wrapped__": plain},
        "__kwdefaults__": {**(plain.__kwdefaults__ or {}), "_steadyfs_call": functools.partial(wrapper, plain)},
        "__code__": forward.__code__,
    }


# These run with the globals of the function that they become, so all they need comes as a default argument.


def _forward(*args: Any, _steadyfs_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _steadyfs_call(*args, **kwargs)


def _forward_generator(*args: Any, _steadyfs_call: Callable[..., Any], **kwargs: Any) -> Iterator[Any]:
    yield from _steadyfs_call(*args, **kwargs)

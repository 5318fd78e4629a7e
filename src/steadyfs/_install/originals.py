"""Where pickle finds a function that was stored before `install`, since its own module then holds a stand-in."""

import functools
import importlib
import os
from types import BuiltinFunctionType, FunctionType
from typing import Any

_MODULES = ("PIL.Image", os.path.__name__, "os", "glob")


def home_for(function: Any, module: Any, name: str) -> str | None:
    """The `__module__` that `function` needs while it is replaced, if it needs another."""
    if isinstance(function, BuiltinFunctionType):
        return "_io" if name == "open" else None
    return (
        __name__
        if isinstance(function, FunctionType) and function.__qualname__ == name and module.__name__ in _MODULES
        else None
    )


def __getattr__(name: str) -> Any:
    for module in _MODULES if not name.startswith("_") else ():
        if function := getattr(importlib.import_module(module), name, None):
            return vars(function)["__wrapped__"] if isinstance(function, functools.partial) else function
    raise AttributeError(name)

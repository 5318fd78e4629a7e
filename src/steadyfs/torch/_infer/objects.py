"""Reading an object without running its code, through the built-in or library class that it derives from.

Nearly anything done to an object can reach a method of the user's. `isinstance` asks it for `__class__`, and to hash
a class, compare it or get its attributes asks its metaclass. So does `issubclass`, but only with an abstract base.
"""

import array
import contextlib
import itertools
import operator
import os
import pathlib
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

#: From one value to another: an attribute, an item, a part of a text.
Step = Callable[[Any], Any]

_KEYS_CHECKED = 64  # to check them all would take seconds for a large table

_bases: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
_members: Callable[[type], dict[str, Any]] = vars(type)["__dict__"].__get__


def is_a(value: Any, *kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def loaded_class(module: str, name: str) -> Any:
    """A class of an optional library. Until that is imported, nothing is an instance of it."""
    return getattr(sys.modules.get(module), name, ())


def _method(value: Any, name: str) -> Any:
    return next(_members(kind)[name] for kind in _bases(type(value)) if name in _members(kind))


def has_attribute(value: Any, name: str) -> bool:
    """Whether the object or its class defines it. One that `__getattr__` would give does not count."""
    return any(name in _members(kind) for kind in _bases(type(value))) or name in dict.keys(own_dict(value))


def _is_built_in(value: Any, method: str) -> bool:
    return type(_method(value, method)) is types.WrapperDescriptorType


def own_dict(value: Any) -> Any:
    for kind in _bases(type(value)):
        reader = _members(kind).get("__dict__")
        if type(reader) is types.GetSetDescriptorType or type(reader) is types.MemberDescriptorType:
            return reader.__get__(value)
    return {}


def attribute_steps(value: Any) -> list[Step]:
    """A way to read each attribute that is stored, in this object and in others like it."""
    if is_a(value, type, types.ModuleType, types.FunctionType, torch.nn.Module):
        return []
    steps: list[Step] = [partial(_stored, name) for name in dict.keys(own_dict(value)) if type(name) is str]
    for members in map(_members, _bases(type(value))):
        if "__slots__" in members:
            steps += [slot.__get__ for slot in members.values() if type(slot) is types.MemberDescriptorType]
    return steps


def _stored(name: str, value: Any) -> Any:
    return dict.get(own_dict(value), name)


def attribute_values(value: Any) -> Iterator[Any]:
    for step in attribute_steps(value):
        with contextlib.suppress(AttributeError):  # an empty slot
            yield step(value)


def as_scalar(value: Any) -> Any:
    """The plain `str` or `int` that a value stands for. Raises TypeError if there is none."""
    kind = type(value)
    if kind is str or kind is int:
        return value
    if kind is pathlib.PosixPath or kind is pathlib.WindowsPath or _is_dir_entry(kind):
        return os.fsdecode(value)
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, int):
        return int.__int__(value)
    if issubclass(kind, bytes):
        return os.fsdecode(bytes.__bytes__(value))
    if issubclass(kind, loaded_class("numpy", "integer")) and type(kind) is type:  # numpy hashes the class
        return loaded_class("numpy", "generic").__int__(value)
    if issubclass(kind, torch.Tensor):
        tensor = _plain_tensor(value)
        if not tensor.ndim:
            return int(tensor.item())
    if issubclass(kind, pathlib.PurePath) and _is_built_in(value, "__getattribute__"):
        return str(pathlib.PurePath(value))
    raise TypeError("neither a text nor a whole number")


def _is_dir_entry(kind: type) -> bool:
    return kind is os.DirEntry or kind is loaded_class("steadyfs._install.stand_ins", "_Entry")


def as_key(index: Any) -> Any:
    if issubclass(type(index), tuple):
        return tuple(map(as_scalar, tuple.__iter__(index)))
    return as_scalar(index)


def _plain_tensor(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value
    dispatches = _method(value, "__torch_dispatch__") is not torch.Tensor.__torch_dispatch__
    if dispatches or not _is_built_in(value, "__getattribute__"):
        raise TypeError("only its own code can read this tensor")
    return torch.Tensor.as_subclass(value, torch.Tensor)


def is_from_pandas(kind: type) -> bool:
    module = _members(kind).get("__module__")
    return type(module) is str and module.partition(".")[0] == "pandas"


def plain_pandas(value: Any) -> Any:
    """The same data under pandas' own class."""
    kind = next(filter(is_from_pandas, _bases(type(value))))
    if kind is type(value):
        return value
    plain: Any = object.__new__(kind)
    vars(plain).update(dict.items(own_dict(value)))
    return plain


class _Items:
    """A sequence as its built-in base class sees it."""

    def __init__(self, base: Any, value: Any) -> None:
        self._base = base
        self._value = value

    def __len__(self) -> Any:
        return self._base.__len__(self._value)

    def __getitem__(self, at: int) -> Any:
        return self._base.__getitem__(self._value, at)


def as_sequence(value: Any) -> Any:
    """The same items in something that is safe to index and measure, or None."""
    kind = type(value)
    if kind is list or kind is tuple or kind is range:
        return value
    ndarray = loaded_class("numpy", "ndarray")
    if issubclass(kind, ndarray):
        plain = value if kind is ndarray else ndarray.view(value, type=ndarray)
        return plain if plain.ndim else None
    for base in (tuple, list, deque, array.array):
        if issubclass(kind, base):
            return _Items(base, value)
    if issubclass(kind, torch.Tensor):
        plain = _plain_tensor(value)
        return plain if plain.ndim and plain.is_cpu else None
    if issubclass(kind, loaded_class("pandas", "Index")):
        return plain_pandas(value)
    return None


def _have_built_in(keys: Iterable[Any], method: str) -> bool:
    return all(_is_built_in(key, method) for key in itertools.islice(keys, _KEYS_CHECKED))


def indexer_of(value: Any) -> Step | None:
    """A look-up by a plain key. It compares that with the stored keys, and pandas also hashes those."""
    items = as_sequence(value)
    if items is not None:
        return lambda key: items[operator.index(key)]
    if is_a(value, dict) and _have_built_in(dict.keys(value), "__eq__"):
        return partial(dict.get, value)  # adds nothing to a defaultdict
    if is_a(value, loaded_class("pandas", "Series")):
        column = plain_pandas(value)
        labels = column.index
        if labels.dtype != object or (_have_built_in(labels, "__eq__") and _have_built_in(labels, "__hash__")):
            return partial(operator.getitem, column.at)
    return None

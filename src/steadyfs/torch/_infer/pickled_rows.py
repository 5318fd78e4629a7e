"""The rows of an mmengine data set, which keeps their pickles end to end in one array."""

import io
import operator
import pathlib
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

from .objects import Step, is_a, loaded_class, own_dict

_HARMLESS = {(kind.__module__, kind.__name__): kind for kind in (OrderedDict, pathlib.PosixPath, pathlib.WindowsPath)}


def tables_of(value: Any) -> Iterator[Step]:
    own = own_dict(value)
    pickles = dict.get(own, "data_bytes")
    ends = dict.get(own, "data_address")
    ndarray = loaded_class("numpy", "ndarray")
    if is_a(pickles, ndarray) and is_a(ends, ndarray):
        yield partial(_row, ndarray.view(pickles, type=ndarray), ndarray.view(ends, type=ndarray))


def _row(pickles: Any, ends: Any, key: Any) -> Any:
    at = operator.index(key) % len(ends)  # a RepeatDataset goes round
    start = ends[at - 1] if at else 0
    return _Unpickler(io.BytesIO(pickles[start : ends[at]])).load()


class _Unpickler(pickle.Unpickler):
    """Runs no code that a row names."""

    def find_class(self, module: str, name: str) -> Any:
        return _HARMLESS.get((module, name), _Opaque)


class _Opaque:
    """Takes whatever a pickle would put into an object."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__

"""Errors from torch that leave out what the user needs to know."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._base.errors import CorruptImageError
from .._base.text import printable
from .._read.routing import LOOK_UPS, Target

_MISMATCH = re.compile(r"Sizes of tensors must match|equal size|resize storage|same number of dimensions|same shape")
_MOST_NAMED = 5
_MAIN_GUARD = (
    "A worker died while starting. Under the spawn and forkserver start methods each worker imports the main script "
    'again, so the code that starts training must be under `if __name__ == "__main__":`, and the data set\'s class '
    "must be importable: not defined under that guard or in a notebook. The worker's own error is printed above."
)


def died_while_starting(error: Exception) -> RuntimeError:
    return RuntimeError(f"{error}. {_MAIN_GUARD}")


def too_many_corrupt(allowed: int, last: str) -> CorruptImageError:
    return CorruptImageError(f"More samples are corrupt than skip_corrupt={allowed} can replace in an epoch: {last}")


def collate(
    function: Callable[[Any], Any],
    samples: Any,
    indices: list[Any] | None = None,
    files: list[list[Target]] | None = None,
) -> Any:
    try:
        return function(samples)
    except (RuntimeError, ValueError) as error:
        if not _MISMATCH.search(str(error)) or not isinstance(samples, list):
            raise
        odd = _odd_shapes(samples, _sample_names(len(samples), indices, files))
        if not odd:
            raise
        advice = "Resize, crop or convert them to one shape in the transform, or pass a collate_fn that pads."
        kind = RuntimeError if isinstance(error, RuntimeError) else ValueError
        raise kind("\n".join([str(error), *odd, advice])) from error


def _sample_names(count: int, indices: list[Any] | None, files: list[list[Target]] | None) -> list[str]:
    if indices is None or len(indices) != count:
        return [f"item {at} of the batch" for at in range(count)]
    names = [f"sample {index}" for index in indices]
    for at, targets in enumerate(files or ()):
        paths = dict.fromkeys(printable(target.display) for target in targets if target.question not in LOOK_UPS)
        if paths:
            names[at] += f" ({', '.join(paths)})"
    return names


def _odd_shapes(samples: list[Any], names: list[str]) -> list[str]:
    """A line for each place in a sample where its shape is not the usual one."""
    shapes = [dict(_shapes(sample, "")) for sample in samples]
    places = dict.fromkeys(place for sample in shapes for place in sample)
    lines = []
    for place in places:
        found = [sample.get(place, "nothing") for sample in shapes]
        usual, count = Counter(found).most_common(1)[0]
        others = f"{names[found.index(usual)]} has" if count == 1 else f"{count} others have"
        where = f" in {place}" if place else ""
        for name, shape in zip(names, found, strict=True):
            if shape != usual:
                lines.append(f"  {name} has {shape}{where}, where {others} {usual}")
    if len(lines) > _MOST_NAMED:
        return [*lines[:_MOST_NAMED], f"  and {len(lines) - _MOST_NAMED} more"]
    return lines


def _shapes(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if hasattr(value, "shape"):
        yield place, f"shape {list(value.shape)}"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _shapes(item, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple):
        yield place, f"length {len(value)}"
        for at, item in enumerate(value):
            yield from _shapes(item, f"{place}[{at}]")


def unpicklable(parts: dict[str, Any]) -> str:
    """Which part of a loader cannot be sent to a worker, as deep as it can be named. Empty if all can."""
    culprit = None
    seen: set[int] = set()
    while True:
        failing = (name for name, value in parts.items() if id(value) not in seen and not _can_pickle(value))
        name = next(failing, None)
        if name is None:
            break
        value = parts[name]
        seen.add(id(value))
        culprit = f"{name} ({getattr(value, '__qualname__', type(value).__name__)})"
        parts = _parts_of(name, value)
    if culprit is None:
        return ""
    return (
        f"Cannot start a worker, because {printable(culprit)} cannot be pickled. Under the spawn and forkserver start "
        "methods, use a module-level function or class for a lambda or a local one, and open files inside the worker."
    )


def _parts_of(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {f"{name}[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"{name}[{at}]": item for at, item in enumerate(value)}
    return {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}


def _can_pickle(value: Any) -> bool:
    try:
        ForkingPickler(io.BytesIO()).dump(value)
    except Exception as error:
        return "through inheritance" in str(error)  # locks and queues can be, but only while a worker starts
    return True

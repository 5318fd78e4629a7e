"""Errors from torch that leave out what the user needs to know."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .._base.errors import CorruptImageError
from .._base.text import printable
from .._read.routes import Target

_MISMATCH = re.compile(r"Sizes of tensors must match|equal size|resize storage|same number of dimensions|same shape")
_MOST_NAMED = 5
MAIN_GUARD = (
    "A worker died while starting. Under the spawn and forkserver start methods each worker imports the main script "
    'again, so the code that starts training must be under `if __name__ == "__main__":`, and the data set\'s class '
    "must be importable: not defined under that guard or in a notebook. The worker's own error is printed above."
)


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
        if not (_MISMATCH.search(str(error)) and isinstance(samples, list) and (odd := _odd(samples, indices, files))):
            raise
        advice = "Resize, crop or convert them to one shape in the transform, or pass a collate_fn that pads."
        kind = RuntimeError if isinstance(error, RuntimeError) else ValueError
        raise kind("\n".join([str(error), *odd, advice])) from error


def _odd(samples: list[Any], indices: list[Any] | None, files: list[list[Target]] | None) -> list[str]:
    def name(at: int) -> str:
        known = indices is not None and len(indices) == len(samples)
        read = ", ".join(dict.fromkeys(printable(target.shown) for target in files[at])) if known and files else ""
        return (f"sample {indices[at]}" if indices and known else f"item {at} of the batch") + (read and f" ({read})")

    shapes, lines = [dict(_shapes(sample, "")) for sample in samples], []
    for place in dict.fromkeys(place for sample in shapes for place in sample):
        found = [sample.get(place, "nothing") for sample in shapes]
        usual, count = Counter(found).most_common(1)[0]
        others = f"{name(found.index(usual))} has" if count == 1 else f"{count} others have"
        where = place and f" in {place}"
        lines += [f"  {name(at)} has {it}{where}, where {others} {usual}" for at, it in enumerate(found) if it != usual]
    more = len(lines) - _MOST_NAMED
    return lines[:_MOST_NAMED] + [f"  and {more} more"] * (more > 0)


def _shapes(value: Any, place: str) -> Iterator[tuple[str, str]]:
    if hasattr(value, "shape"):
        yield place, f"shape {list(value.shape)}"
    elif isinstance(value, Mapping | list | tuple):
        if not isinstance(value, Mapping):
            yield place, f"length {len(value)}"
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _shapes(item, f"{place}[{key!r}]")


def unpicklable(parts: dict[str, Any]) -> str | None:
    """Which part of a loader cannot be sent to a worker, as deep as it can be named."""
    culprit, seen = None, set()
    while found := next(((n, v) for n, v in parts.items() if id(v) not in seen and not _can_pickle(v)), None):
        name, value = found
        seen.add(id(value))
        culprit = f"{name} ({getattr(value, '__qualname__', type(value).__name__)})"
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parts = {f"{name}[{key!r}]": item for key, item in items}
        else:
            parts = {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    return culprit and (
        f"Cannot start a worker, because {printable(culprit)} cannot be pickled. Under the spawn and forkserver start "
        "methods, use a module-level function or class for a lambda or a local one, and open files inside the worker."
    )


def _can_pickle(value: Any) -> bool:
    try:
        ForkingPickler(io.BytesIO()).dump(value)
    except Exception as error:
        return "through inheritance" in str(error)  # locks and queues can be, but only while a worker starts
    return True

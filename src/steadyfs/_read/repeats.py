"""Libraries often open or look up one name two or three times in a row. What was read ahead serves those too."""

import time
from dataclasses import dataclass
from typing import Any

from .items import Result

#: Few and brief, so that a program that polls soon gets its answers afresh.
_MOST_REPEATS, _WITHIN = 3, 0.04
_MOST_KEPT = 4


@dataclass(slots=True)
class _Kept:
    result: Result[Any]
    until: float
    repeats_left: int = _MOST_REPEATS


class Repeats:
    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept] = {}  # replaced, and never changed, so that it needs no lock

    def allow(self, name: bytes, result: Result[Any]) -> None:
        latest = list(self._kept.items())[1 - _MOST_KEPT :]
        self._kept = dict([*latest, (name, _Kept(result, time.monotonic() + _WITHIN))])

    def take(self, name: bytes) -> Result[Any] | None:
        kept = self._kept.get(name)
        if kept is None or kept.repeats_left <= 0 or time.monotonic() > kept.until:
            return None
        kept.repeats_left -= 1
        result = kept.result
        if result.watch and not result.watch.is_quiet():
            return None
        return Result(result.value, result.version, is_hit=True, tag=result.tag, watch=result.watch)

    def clear(self) -> None:
        self._kept = {}

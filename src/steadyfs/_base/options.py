"""Each setting's name, default and spelling."""

import contextlib
import difflib
import errno
import json
import math
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import humanfriendly

MOST_OPEN = 4096


@dataclass(frozen=True)
class Policy:
    """How one folder is read. Times are in seconds."""

    timeout: float = 10
    give_up_after: float = 900
    max_open: int = 128
    revalidate: float = 0  # how long a check holds: 0 is "always", infinity is "never"
    retry_also: frozenset[int] = frozenset()
    use_cache: bool | None = None  # None: for all but local disks and mounts that decrypt
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    source: str | None = None  # what is mounted, in place of the mount table's word
    keep_pixels: bool = False


@dataclass(frozen=True)
class CacheSettings:
    dir: str | None = None
    max_size: int | None = None
    min_free: int | float = 0.15  # an int is bytes, a float is a share of the disk

    def min_free_of(self, disk_size: int) -> int:
        return self.min_free if isinstance(self.min_free, int) else int(disk_size * self.min_free)

    def doubt(self) -> str | None:
        """A bare number is bytes, which for a small one is hardly what was meant."""
        if self.max_size and self.max_size < 1000:
            return f'max_size is {self.max_size} bytes; give it a unit, as in "{self.max_size}GB"'
        if isinstance(self.min_free, int) and 0 < self.min_free < 1000:
            return f'min_free is {self.min_free} bytes; give it a unit, as in "15%" or "20GB"'
        return None


class LeftBehind:
    """Stands, in a worker, for a storage option that could not be sent to it."""


class StorageOptions(dict[str, Any]):
    """Every worker gets the settings, also those that read no URL. So one that cannot be pickled must not stop it."""

    def __reduce__(self) -> tuple[object, ...]:
        return StorageOptions, ({key: value if can_pickle(value) else LeftBehind() for key, value in self.items()},)


def can_pickle(value: object) -> bool:
    try:
        pickle.dumps(value)
    except Exception:  # each class has its own way to refuse
        return False
    return True


def nearest(name: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]


def _duration(value: object, **words: float) -> float:
    text = str(value).strip().lower()
    if text in words:
        return words[text]
    with contextlib.suppress(humanfriendly.InvalidTimespan):
        if not text.startswith("-") and (seconds := float(humanfriendly.parse_timespan(text))) > 0:
            return seconds
    hint = "".join(f'; did you mean "{word}"?' for word in difflib.get_close_matches(text, list(words), n=1))
    raise ValueError('expected a duration such as "10s" or "15m"' + "".join(f', or "{word}"' for word in words) + hint)


def size(value: object) -> int:
    with contextlib.suppress(humanfriendly.InvalidSize):
        text = str(int(value)) if isinstance(value, float) and math.isfinite(value) else str(value).strip()
        # humanfriendly reads any unit by its first letter, so "1.5.2" or "2 trees" would pass.
        if re.fullmatch(r"\d+(\.\d+)?\s*([kmgtp]i?b?|b|bytes)?", text, re.IGNORECASE):
            return int(humanfriendly.parse_size(text))
    raise ValueError('expected a size such as "200GB" or "512MiB"')


def _size_or_share(value: object) -> int | float:
    if found := re.fullmatch(r"\s*(\d\d?(\.\d+)?)\s*%\s*", str(value)):
        return float(found[1]) / 100
    with contextlib.suppress(ValueError):
        if not re.fullmatch(r"0\.\d*[1-9]\d*", str(value)):  # more likely a share than less than a byte
            return size(value)
    raise ValueError('expected a share below 100% such as "15%", or a size such as "20GB"')


def _count(value: object) -> int:
    if not re.fullmatch(r"\s*\d{1,9}\s*", str(value)) or not 1 <= int(str(value)) <= MOST_OPEN:
        raise ValueError(f"expected a whole number from 1 to {MOST_OPEN}")
    return int(str(value))


def _switch(value: object) -> bool:
    if str(value).strip():
        with contextlib.suppress(ValueError):
            return bool(humanfriendly.coerce_boolean(str(value)))
    raise ValueError("expected true or false")


def _errnos(value: object) -> frozenset[int]:
    names = re.findall(r"[^\s,;'\"\[\](){}]+", " ".join(map(str, value)) if isinstance(value, list) else str(value))
    known = {name: getattr(errno, name) for name in dir(errno) if name.startswith("E")}
    for name in names:
        if not name.isdecimal() and name.upper() not in known:
            raise ValueError(f'expected errno names or numbers; did you mean "{nearest(name.upper(), known)}"?')
    return frozenset(int(name) if name.isdecimal() else known[name.upper()] for name in names)


def _table(value: object) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise ValueError("expected a table (in the environment, a JSON object)")
    return StorageOptions(value)


def _label(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip() or "\0" in str(value):
        raise ValueError('expected a name for what is mounted, such as "imagenet-v1"')
    return str(value).strip()


def folder(value: object) -> str:
    """Expand `~`, `$NAME` and `${NAME}`. An unset variable is an error: left as it is, it would name a real folder."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise ValueError("expected the name of a folder")

    def expand(found: re.Match[str]) -> str:
        name = found[1] or found[2] or found[3]
        if not os.environ.get(name):
            raise ValueError(f"the variable {name} is not set")
        return os.environ[name]

    path = os.path.expanduser(re.sub(r"\$(\w+)|\$\{([^}]+)\}|%([A-Za-z_]\w+)%", expand, os.fspath(value)))
    if path.startswith("~"):
        raise ValueError("there is no such home folder")
    return path


Parsers = Mapping[str, Callable[[object], object]]
POLICY: Parsers = {
    "timeout": _duration,
    "give_up_after": lambda value: _duration(value, never=math.inf),
    "max_open": _count,
    "revalidate": lambda value: _duration(value, always=0, never=math.inf),
    "retry_also": _errnos,
    "use_cache": _switch,
    "keep_pixels": _switch,
    "source": _label,
    "storage_options": _table,
}
CACHE: Parsers = {"dir": folder, "max_size": size, "min_free": _size_or_share}

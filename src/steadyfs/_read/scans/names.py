"""The sequences of names that a loop may go through."""

import bisect
import enum
import itertools
import os
from abc import ABC, abstractmethod
from array import array
from functools import cached_property
from typing import NamedTuple

from ..._source.backend import Listing

#: A listing of more characters is sorted, and searched all through, only when that seems worth it.
_LONG = 1 << 17


class Names(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def at(self, position: int) -> str:
        """Empty if there is none there."""


class PackedNames(Names):
    """In one string, as a million names in a list would take 80 MB."""

    def __init__(self, text: str) -> None:
        self.text = text  # each name follows a slash, and one more ends it

    @cached_property
    def _slashes(self) -> array[int]:
        slashes = array("I", [0])
        while (following := self.text.find("/", slashes[-1] + 1)) > 0:
            slashes.append(following)
        return slashes

    def __len__(self) -> int:
        return len(self._slashes) - 1

    def at(self, position: int) -> str:
        slashes = self._slashes
        return self.text[slashes[position] + 1 : slashes[position + 1]]

    def position(self, name: str, everywhere: bool) -> int | None:
        found = self.text.find(f"/{name}/", 0, len(self.text) if everywhere else _LONG)
        return None if found < 0 else bisect.bisect_left(self._slashes, found)

    def arranged(self, way: Way) -> PackedNames:
        names = self.text.split("/")[1:-1]
        return PackedNames("/".join(["", *(sorted(names) if way is Way.SORTED else reversed(names)), ""]))


class Way(enum.Enum):
    LISTED = enum.auto()
    SORTED = enum.auto()
    REVERSED = enum.auto()  # as a walk takes folders from its stack


class Order(NamedTuple):
    """Which of a listing's names a loop takes, and how."""

    of_folders: bool
    way: Way


_ORDERS = [Order(True, way) for way in Way] + [Order(False, Way.LISTED), Order(False, Way.SORTED)]


class Listed:
    """What is remembered of a listing: no answer, only the names."""

    def __init__(self, listing: Listing) -> None:
        texts: dict[bool, list[str]] = {True: [], False: []}
        for children in listing.chunks():
            usual = (child for child in children if child.kind != "other")  # to open a pipe would take its data
            for is_folder, group in itertools.groupby(usual, lambda child: child.kind == "directory"):
                texts[is_folder].append("/".join([child.name for child in group]))
        self._names = {
            Order(kind, Way.LISTED): PackedNames("/".join(["", *parts, ""])) for kind, parts in texts.items()
        }
        self.size = 2 * sum(len(names.text) for names in self._names.values()) + 1000
        self._last_asked = ""
        self._ascents = 0  # in a row
        self._searches = 0

    def names(self, order: Order) -> PackedNames:
        if order not in self._names:
            self._names[order] = self._names[order._replace(way=Way.LISTED)].arranged(order.way)
        return self._names[order]

    def find(self, name: str) -> list[tuple[Order, int]]:
        """The name's position in each order that a loop may be following."""
        self._ascents = self._ascents + 1 if name > self._last_asked else 0
        self._last_asked = name
        self._searches += 1
        is_short = self.size < _LONG
        seems_sorted = self._ascents in (8, 9)
        everywhere = is_short or seems_sorted or self._searches.bit_count() == 1
        likely = (order for order in _ORDERS if is_short or seems_sorted or order != Order(False, Way.SORTED))
        found = ((order, self.names(order).position(name, everywhere)) for order in likely)
        return [(order, position) for order, position in found if position is not None]


def stem_of(name: str) -> str:
    name = name.rpartition(os.sep)[2]
    return name.removesuffix(kind_of(name))


def kind_of(name: str) -> str:
    """Its extension, unless that is only the end of a number, as in DICOM's names."""
    _, dot, extension = name.rpartition(".")
    return dot + extension if dot and len(extension) <= 12 and extension.isalnum() and not extension.isdigit() else ""

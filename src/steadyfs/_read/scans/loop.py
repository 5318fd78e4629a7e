"""One question that a loop asks about each name in turn."""

from collections.abc import Iterator
from typing import NamedTuple

from ..._cache.entry import SMALL
from ..._source.backend import WHOLE_LIMIT
from ..content import Content
from ..routing import Question
from .names import Names, Order, kind_of, stem_of

_MOST_AHEAD = 128
#: Large files stay open until they are read, and take memory.
_MOST_LARGE_AHEAD, _MOST_BYTES_AHEAD = 32, 64 << 20
#: Threads take names a little out of order, and a loop may skip some or take every Nth.
_MOST_BACK, _MOST_SKIPPED = 16, 64
#: Names in order before it counts as a loop.
_PROOF = 3


class Template(NamedTuple):
    """How a name makes a path."""

    question: str
    prefix: str
    suffix: str
    by_stem: bool = False

    def key(self, name: str) -> str:
        return stem_of(name) if self.by_stem else name

    def path(self, name: str) -> str:
        return self.prefix + self.key(name) + self.suffix

    def key_in(self, path: str) -> str | None:
        fits = path.startswith(self.prefix) and path.endswith(self.suffix)
        return path[len(self.prefix) : len(path) - len(self.suffix)] if fits else None


class Loop:
    def __init__(self, names: Names, template: Template, position: int, order: Order | None = None) -> None:
        self.names = names
        self.template = template
        self.order = order  # None unless it is over a listing
        self.position = position
        #: The extensions of the names that it has taken.
        self.kinds: set[str] = set()
        #: What has been hinted and not yet asked for, by position.
        self.pending: dict[int, bytes] = {}
        self.misses = 0  # in a row
        self.is_new = True
        self.progress_at = 0.0
        self.has_met_pipe = False
        self._streak = 1
        self._stride = self._last_step = 1
        self._hinted_to = position
        self._opened: Content | None = None  # the last file
        if position >= 0:
            self.kinds.add(kind_of(names.at(position)))

    @property
    def is_proven(self) -> bool:
        return self._streak >= _PROOF

    @property
    def head(self) -> int:
        """How much of a large file it reads. A file that is read to its end is fetched whole, if it can be."""
        file = self._opened
        if file is None or file.size <= SMALL:
            return 0
        return WHOLE_LIMIT if file.read_so_far >= file.size * 0.9 else min(file.read_so_far, WHOLE_LIMIT)

    def note_opened(self, content: Content) -> None:
        self._opened = content

    def trust(self, kinds: set[str]) -> None:
        """As the program has gone through another listing in this way."""
        self.kinds |= kinds
        self._streak = _MOST_AHEAD

    def find(self, key: str) -> int | None:
        """Near where it is."""
        ahead = range(self.position + 1, min(self.position + _MOST_SKIPPED + 1, len(self.names)))
        behind = range(self.position, max(self.position - _MOST_BACK, -1), -1)
        at, key_of = self.names.at, self.template.key
        return next((position for position in (*ahead, *behind) if key_of(at(position)) == key), None)

    def advance(self, position: int) -> list[bytes]:
        """Returns the hints that it has left behind."""
        self.misses = 0
        self.kinds.add(kind_of(self.names.at(position)))
        step = position - self.position
        if step <= 0:
            return []
        stride = step if step == self._last_step or self._streak == 1 else 1
        if self._stride % stride:
            self._stride = stride
        elif stride != self._stride:
            self._stride, self._hinted_to = stride, position  # there are gaps in what is hinted
        self._last_step = step
        self._streak += 1
        self.position = position
        passed = []
        while self.pending and (first := next(iter(self.pending))) < position - _MOST_BACK * self._stride:
            passed.append(self.pending.pop(first))
        return passed

    def pause(self) -> list[bytes]:
        """Returns the hints to discard. A slow loop over files still gets its next one into the cache."""
        self._streak = min(self._streak, _PROOF - 1) if self.template.question is Question.OPEN else 0
        self._hinted_to = self.position
        pending, self.pending = self.pending, {}
        return list(pending.values())

    def coming(self) -> Iterator[tuple[int, str]]:
        """The positions and paths that are due to be hinted."""
        depth = self._depth()
        if len(self.pending) > depth * 3 // 4 or len(self.pending) >= depth:
            return
        start = max(self._hinted_to, self.position) + self._stride
        end = min(self.position + 4 * depth * self._stride + 1, len(self.names))
        takes_all = self.order is None or self.order.of_folders
        for position in range(start, end, self._stride):
            if len(self.pending) >= depth:
                return
            self._hinted_to = position
            name = self.names.at(position)
            if name and position not in self.pending and (takes_all or kind_of(name) in self.kinds):
                yield position, self.template.path(name)

    def _depth(self) -> int:
        if not self.is_proven or self.has_met_pipe:
            return 0
        depth = 2 << min(self._streak - _PROOF, 6)
        head = min(self.head, self._opened.size) if self._opened else 0
        return min(depth, _MOST_LARGE_AHEAD, _MOST_BYTES_AHEAD // head) if head else depth

"""Telling which loop each question belongs to, and hinting what that asks next."""

import contextlib
import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from cachetools import LRUCache

from ..._base.clock import Clock, Timer
from ..._base.job import log
from ..._base.threads import new_lock
from ..._source.backend import Listing
from ..._source.faults import NotAFileError
from ..content import Content
from ..read_ahead import ReadAhead
from ..routing import Question, Router, Target
from . import lists
from .loop import Loop, Template
from .names import Listed, Names, Order, kind_of, stem_of

#: Seconds without progress that end a scan, and discard what it has got ahead.
PAUSE = 0.25
_MOST_LOOPS = 48
_MOST_MISSES = 4
_MOST_RECENT = 32
_LISTINGS_SIZE = 64 << 20
_MOST_LEVELS = 3  # from a listed name down to what is asked about
_ROWS_A_MISS = 2048  # of a program's list, to search


class _Place(NamedTuple):
    loop: Loop
    position: int


class _Habit(NamedTuple):
    """How the program has gone through a listing in this scan."""

    question: str
    suffix: str
    order: Order


class Step:
    """A context round the program's wait for an answer, which is no pause. It gives whether that was hinted."""

    __slots__ = ("_scans", "is_hinted", "loops")

    def __init__(self, scans: Scans) -> None:
        self._scans = scans
        self.loops: list[Loop] = []
        self.is_hinted = False

    def __enter__(self) -> bool:
        return self.is_hinted

    def __exit__(self, kind: object, *_: object) -> None:
        for loop in self.loops:
            self._scans.note_progress(loop)
            loop.has_met_pipe |= kind is NotAFileError

    def note_opened(self, content: Content) -> None:
        for loop in self.loops:
            loop.note_opened(content)


class Scans:
    def __init__(self, router: Router, read_ahead: ReadAhead, clock: Clock, timer: Timer) -> None:
        self._router = router
        self._read_ahead = read_ahead
        self._now = clock.monotonic
        self._lock = new_lock(self)
        self._listings: LRUCache[str, Listed] = LRUCache(_LISTINGS_SIZE, lambda one: min(one.size, _LISTINGS_SIZE))
        self._loops: OrderedDict[tuple[Names, Template], Loop] = OrderedDict()  # the last to advance is last
        self._hinted: dict[bytes, _Place] = {}
        self._recent: OrderedDict[str, _Place] = OrderedDict()  # by the stem of the name
        self._habits: dict[_Habit, set[str]] = {}  # with the kinds of name
        self._progress_at = 0.0
        self._sweeper = timer.every(1, self._let_go_of_lists)
        self._unexplained = 0  # files that were opened in no loop

    def step(self, target: Target, may_search: bool = False) -> Step:
        """Before each question. With `may_search`, the program's own lists are looked at now and then."""
        step = Step(self)
        with self._lock, _no_failure():
            if self._now() - self._progress_at > PAUSE:
                self._end_scan()
            place = self._hinted.pop(target.cache_name, None)
            if place and not target.question and self._now() - place.loop.progress_at > PAUSE:  # another has gone on
                self._drop(place.loop.pause())
            elif place:
                place.loop.pending.pop(place.position, None)
                step.is_hinted = True
            elif self._read_ahead.has(target):  # a loader knows better
                return step
            for loop, position in [place] if place else self._places_of(target, may_search):
                if self._advance(loop, position):
                    step.loops.append(loop)
        return step

    def note_progress(self, loop: Loop) -> None:
        self._progress_at = loop.progress_at = self._now()

    def note_listing(self, target: Target, listing: Listing) -> None:
        folder = target.path.rstrip(os.sep)
        with self._lock, _no_failure():
            listed = self._listings[folder] = Listed(listing)
            for habit in [habit for habit in self._habits if habit.order.of_folders]:  # a walk goes on down
                if len(names := listed.names(habit.order)):
                    template = Template(habit.question, folder + os.sep, habit.suffix)
                    self._hint(self._begin(names, template, -1, habit.order))

    def _let_go_of_lists(self) -> bool:
        """Those that nothing but our own columns refers to. Their rows may hold anything."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            columns = {id(names): names for names, _ in self._loops if isinstance(names, lists.Column)}.values()
            ours = Counter(id(column.rows) for column in columns)
            dropped = {column for column in columns if sys.getrefcount(column.rows) <= ours[id(column.rows)] + 1}
            self._recent.clear()
            for key in [key for key in self._loops if key[0] in dropped]:
                self._drop(self._loops.pop(key).pause())
            return len(dropped) < len(columns)
        finally:
            self._lock.release()

    def _end_scan(self) -> None:
        if self._hinted or self._habits:
            self._habits = {}
            for loop in self._loops.values():
                self._drop(loop.pause())
        for key in [key for key, loop in self._loops.items() if loop.template.question is not Question.OPEN]:
            del self._loops[key]

    def _advance(self, loop: Loop, position: int) -> bool:
        """False if it asks about the same name again, as one that polls does."""
        if position == loop.position and not loop.is_new:
            return False
        loop.is_new = False
        self.note_progress(loop)
        self._drop(loop.advance(position))
        with contextlib.suppress(KeyError):
            self._loops.move_to_end((loop.names, loop.template))
        self._recent[stem_of(loop.names.at(position))] = _Place(loop, position)
        if len(self._recent) > _MOST_RECENT:
            self._recent.popitem(last=False)
        if loop.is_proven:
            self._unexplained = 0
            if loop.order and not loop.template.by_stem:
                self._habits[_Habit(loop.template.question, loop.template.suffix, loop.order)] = loop.kinds
            self._hint(loop)
        return True

    def _hint(self, loop: Loop) -> None:
        targets = []
        for position, path in loop.coming():
            for located in self._router.locate_all([path]):
                target = located.asking(loop.template.question)
                if target.route.mount and target.route.source and target.cache_name not in self._hinted:
                    loop.pending[position] = target.cache_name
                    self._hinted[target.cache_name] = _Place(loop, position)
                    targets.append(target)
        if targets:
            self._read_ahead.hint(targets, head=loop.head, is_guess=True)

    def _drop(self, names: list[bytes]) -> None:
        for name in names:
            self._hinted.pop(name, None)
        self._read_ahead.drop(names)

    # Finding the loops of a question that was not hinted

    def _places_of(self, target: Target, may_search: bool) -> list[_Place]:
        path = target.path.rstrip(os.sep)
        places = list(self._in_known_loops(target.question, {path, target.display}))
        if any(loop.is_proven and position >= loop.position for loop, position in places):
            return places
        known = {place.loop for place in places}
        new = [*self._in_listings(target.question, path), *self._beside_recent(target.question, path)]
        if may_search:
            self._unexplained += 1
            if self._unexplained.bit_count() == 1:
                new += self._in_lists(target.display)
        for names, template, position, order in new:
            if self._loops.get((names, template)) not in known:
                places.append(_Place(self._begin(names, template, position, order), position))
        return places

    def _in_known_loops(self, question: str, spellings: set[str]) -> Iterator[_Place]:
        for identity, loop in list(self._loops.items()):
            if loop.template.question is not question:
                continue
            keys = [key for path in spellings if (key := loop.template.key_in(path))]
            keys = [key for key in keys if loop.order is None or os.sep not in key]
            found = [position for key in keys if (position := loop.find(key)) is not None]
            if found:
                yield _Place(loop, found[0])
            elif keys:
                loop.misses += 1
                if loop.misses > _MOST_MISSES:
                    self._drop(self._loops.pop(identity).pause())

    def _in_listings(self, question: str, path: str) -> Iterator[_Start]:
        folder = path
        for _ in range(_MOST_LEVELS):
            below, (folder, _, name) = path[len(folder) :], folder.rpartition(os.sep)
            if listed := self._listings.get(folder):
                for order, position in listed.find(name):
                    yield _Start(listed.names(order), Template(question, folder + os.sep, below), position, order)
                return

    def _beside_recent(self, question: str, path: str) -> Iterator[_Start]:
        """A label that is named like its image."""
        if place := self._recent.get(stem_of(path)):
            loop = place.loop
            template = Template(question, os.path.dirname(path) + os.sep, kind_of(path), by_stem=True)
            is_same = loop.template.question is question and loop.template.path(loop.names.at(place.position)) == path
            if not is_same:
                yield _Start(loop.names, template, place.position, loop.order)

    def _in_lists(self, path: str) -> Iterator[_Start]:
        for column, position in lists.find(path, _ROWS_A_MISS * self._unexplained):
            prefix, _, suffix = path.rpartition(column.at(position))
            yield _Start(column, Template(Question.OPEN, prefix, suffix), position, None)

    def _begin(self, names: Names, template: Template, position: int, order: Order | None) -> Loop:
        if replaced := self._loops.pop((names, template), None):
            self._drop(replaced.pause())
        loop = self._loops[names, template] = Loop(names, template, position, order)
        if order is None:
            self._sweeper.start()
        kinds = self._habits.get(_Habit(template.question, template.suffix, order)) if order else None
        if kinds and position <= 0 and not template.by_stem:
            loop.trust(kinds)
        if len(self._loops) > _MOST_LOOPS:
            idle = next((key for key, other in self._loops.items() if not other.pending), next(iter(self._loops)))
            self._drop(self._loops.pop(idle).pause())
        return loop


class _Start(NamedTuple):
    """Where a loop may have begun."""

    names: Names
    template: Template
    position: int
    order: Order | None


@contextlib.contextmanager
def _no_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("a guess at a loop has failed", exc_info=True)

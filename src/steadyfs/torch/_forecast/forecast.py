"""When a child is forked, how long it is waited for, and whether it guesses right."""

import pickle
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..._base.job import log
from ..._runtime import current_runtime
from .._requests import Dealing, Guess, indices_in, settled
from .pickling import pickled

if sys.platform == "linux":
    from .child import Child
else:
    Child = Any

_MOST_WAIT = 0.1  # seconds, for all of an iterator's children together
_FREE_FORKS = 4
#: After those, a child has a successor only if it was right so often, and forking takes at most this share of the time.
_USEFUL_GUESSES = 16
_SHARE = 0.02


class Forecast:
    """A preview of any iterator. Whatever goes wrong, there are only no more guesses."""

    def __init__(self, draws: Iterator[Any], dealing: Dealing) -> None:
        self._draw = partial(_draw, draws, dealing.batched)
        self._child: Child | None = None
        self._is_closed = sys.platform != "linux"
        self._last_drawn = -1
        self._next_guessed = 0
        self._unconfirmed: dict[int, bytes] = {}  # by number
        self._right = 0  # of the latest child's guesses
        self._forks = 0
        self._seconds_forking = 0.0
        self._wait_left = _MOST_WAIT
        self._began = time.monotonic()
        # Workers are processes already. A loader without any is left alone until it has read from a source.
        self._reads_at_start = None if dealing.workers else _reads_so_far()

    def confirm(self, number: int, indices: list[Any]) -> bool:
        self._last_drawn = number
        try:
            holds = self._compare(number, indices)
            if self._child is None and self._may_fork():
                self._fork()
        except Exception as error:
            self._give_up(error)
            return False
        return holds

    def next_guess(self) -> Guess | None:
        try:
            while message := self._receive():
                number = self._next_guessed
                self._next_guessed += 1
                if number > self._last_drawn:
                    self._unconfirmed[number] = message
                    return Guess(number, pickle.loads(message))
        except Exception as error:
            self._give_up(error)
        return None

    def close(self) -> None:
        self._is_closed = True
        self._end_child()

    def _compare(self, number: int, indices: list[Any]) -> bool:
        """A child is ended if it was wrong, or has stopped short of this draw."""
        guessed = self._unconfirmed.pop(number, None)
        if guessed is None:
            if self._child and self._child.has_ended:
                self._end_child()
            return True
        if guessed == pickled(indices):
            self._right += 1
            return True
        log.debug("the sampler's draw %d was guessed wrong", number)
        self._end_child()
        return False

    def _may_fork(self) -> bool:
        if self._is_closed:
            return False
        if not self._forks:
            return self._reads_at_start is None or _reads_so_far() > self._reads_at_start
        if self._forks < _FREE_FORKS:
            return True
        return self._right >= _USEFUL_GUESSES and self._seconds_forking <= _SHARE * (time.monotonic() - self._began)

    def _fork(self) -> None:
        began = time.monotonic()
        self._child = Child(self._draw)
        self._seconds_forking += time.monotonic() - began
        self._forks += 1
        self._right = 0
        self._next_guessed = self._last_drawn + 1

    def _receive(self) -> bytes | None:
        if self._child is None:
            return None
        if message := self._child.receive(0):
            return message
        began = time.monotonic()
        message = self._child.receive(self._wait_left)
        self._wait_left -= time.monotonic() - began
        return message

    def _end_child(self) -> None:
        self._unconfirmed.clear()
        if self._child:
            self._child.end()
        self._child = None

    def _give_up(self, error: Exception) -> None:
        log.debug("cannot see ahead in the sampler: %s", repr(error))
        self.close()


def _draw(draws: Iterator[Any], batched: bool) -> bytes:
    return pickled(indices_in(settled(next(draws)), batched))


def _reads_so_far() -> float:
    """By this process."""
    return sum(source.counters.hits + source.counters.misses for source in current_runtime().sources.all())

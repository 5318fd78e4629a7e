"""Many items under way at once, bounded in number and in bytes. Nothing else keeps more than one task going."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._base import cores
from .._base.clock import Clock
from .._base.threads import new_lock
from .._source.attempt import Attempt, Cancelled
from .._source.task import Task
from .items import Item, Result

_SUPERVISE_EVERY = 0.1
#: Waking for each task that ends would cost as much as the task, so a full window is looked at less often.
_PAUSE_FOR_EACH = 0.0002
_LONGEST_PAUSE = 0.004


@dataclass(slots=True)
class Started:
    item: Item[Any]
    task: Task[Result[Any]]
    at: float


class _Budget:
    """Memory for items whose size is known only once they are open."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._lock = new_lock(self)
        self._held: dict[Attempt, int] = {}  # for each task in the window; 0 until its size is known
        self._sized = 0
        self.typical = 1 << 20
        self.total = 0
        self.refused: set[Attempt] = set()

    def has_room(self) -> bool:
        """Whether one more task is likely to fit."""
        unsized = len(self._held) - self._sized
        return not self._held or self.total + (unsized + 1) * self.typical <= self._limit

    def admit(self, attempt: Attempt) -> None:
        self._held[attempt] = 0
        attempt.draw_on(self._reserve)

    def release(self, attempt: Attempt) -> None:
        with self._lock:
            size = self._held.pop(attempt, 0)
            self.total -= size
            self._sized -= size > 0
            self.refused.discard(attempt)

    def _reserve(self, attempt: Attempt, size: int) -> None:
        size = max(size, 1)
        with self._lock:
            before = self._held.get(attempt)
            if before is None:  # a reader has taken it
                return
            self.typical = max(size, self.typical * 3 // 4)
            total = self.total - before + size
            if total > self._limit and total > size:
                self.refused.add(attempt)
                raise Cancelled
            self._held[attempt] = size
            self._sized += not before
            self.total = total


class Window[K]:
    """Items start in the order in which they were added, as there is room. It serves one thread at a time.

    An item for which `skip` is true when its turn comes is left out.
    """

    def __init__(
        self,
        make_task: Callable[[Item[Any]], Task[Result[Any]]],
        clock: Clock,
        max_items: int,
        max_bytes: float,
        skip: Callable[[Item[Any]], bool] | None,
    ) -> None:
        self._make_task = make_task
        self._clock = clock
        self._max_items = max_items
        self._budget = _Budget(max_bytes) if max_bytes < math.inf else None
        self._skip = skip
        self._waiting: OrderedDict[K, Item[Any]] = OrderedDict()
        self._started: dict[K, Started] = {}
        self._supervised_at = 0.0

    def __len__(self) -> int:
        return len(self._started) + len(self._waiting)

    def __enter__(self) -> Window[K]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def started(self) -> int:
        return len(self._started)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def bytes_held(self) -> int:
        return self._budget.total if self._budget else 0

    def get(self, key: K) -> Item[Any] | None:
        started = self._started.get(key)
        return started.item if started else self._waiting.get(key)

    def items(self) -> Iterator[tuple[K, Item[Any]]]:
        """The earliest first."""
        for key, started in self._started.items():
            yield key, started.item
        yield from self._waiting.items()

    def started_before(self, moment: float) -> list[K]:
        return [key for key, started in self._started.items() if started.at < moment]

    def add(self, pairs: Iterable[tuple[K, Item[Any]]]) -> None:
        """A key that is there already keeps its item."""
        for key, item in pairs:
            if key not in self._started:
                self._waiting.setdefault(key, item)
        self._start_more()

    def take(self, key: K) -> Started | None:
        """Hand its task over to the caller. None if it had not started, and then it never will."""
        started = self._remove(key)
        if self._waiting or self._budget:
            self._start_more()
        return started

    def discard(self, keys: Iterable[K]) -> None:
        for key in keys:
            if started := self._remove(key):
                started.task.cancel()

    def in_order[L](self, pairs: Iterable[tuple[L, Item[Any]]]) -> Iterator[tuple[L, Task[Result[Any]]]]:
        """Each label with its item's task, while the next ones are under way."""
        coming: deque[tuple[L, Any]] = deque()
        with self:
            for number, (label, item) in enumerate(pairs):
                key: Any = number
                coming.append((label, key))
                self.add([(key, item)])
                if len(coming) >= self._max_items:
                    yield self._next_in_order(coming)
            while coming:
                yield self._next_in_order(coming)

    def as_completed(self) -> Iterator[tuple[K, Started]]:
        """Take those that have ended, after a moment's wait. The others' deadlines are kept meanwhile."""
        self._clock.sleep(min(_PAUSE_FOR_EACH * (len(self._started) or 20), _LONGEST_PAUSE))
        if self._clock.monotonic() - self._supervised_at > _SUPERVISE_EVERY:
            for key in self.started_before(self._supervised_at):
                self._started[key].task.supervise()
            self._supervised_at = self._clock.monotonic()
        ended = [(key, started) for key, started in self._started.items() if started.task.attempt.is_over]
        self._requeue_refused()
        for key, started in ended:
            if key in self._started:
                self._remove(key)
                yield key, started
        self._start_more()

    def close(self) -> None:
        """Cancel everything. It takes no lock, so a finaliser may call it."""
        started, self._started = self._started, {}
        self._waiting = OrderedDict()
        for one in started.values():
            one.task.cancel()

    def _next_in_order[L](self, coming: deque[tuple[L, Any]]) -> tuple[L, Task[Result[Any]]]:
        label, key = coming.popleft()
        started = self._remove(key)
        assert started
        return label, started.task

    def _remove(self, key: K) -> Started | None:
        started = self._started.pop(key, None)
        if started is None:
            self._waiting.pop(key, None)
        elif self._budget:
            self._budget.release(started.task.attempt)
        return started

    def _requeue_refused(self) -> None:
        """Items that were larger than expected get back in line."""
        if not (self._budget and self._budget.refused):
            return
        for key, started in reversed(list(self._started.items())):
            if started.task.attempt in self._budget.refused:
                self.discard([key])
                self._waiting[key] = started.item
                self._waiting.move_to_end(key, last=False)

    def _start_more(self) -> None:
        budget = self._budget
        self._requeue_refused()
        if not self._waiting:
            return
        core = cores.lead(budget.typical) if budget else None
        while self._waiting and len(self._started) < self._max_items and (budget is None or budget.has_room()):
            key, item = self._waiting.popitem(last=False)
            if self._skip and self._skip(item):
                continue
            task = self._make_task(item)
            if budget:
                budget.admit(task.attempt)
            if item.target.route.mount and not item.is_heavy:  # a URL's client has threads of its own
                task.attempt.run_on(core)
            self._started[key] = Started(item, task, self._clock.monotonic())
            task.start()

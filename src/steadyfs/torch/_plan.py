"""In each worker: which files to fetch for the coming samples, and whether that turns out right."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._read import process
from .._read.reader import Seen
from .._read.routes import Target
from ._infer import PathFinder
from ._orders import Notice

_UNPROVEN = 64  # samples to read ahead on a rule that has not yet been right
_CHECK_EVERY = 8  # samples between looks at whether a rule also predicts files that are never read
_BLIND_AFTER = 8  # batches
_NO_RULE = (
    "the loader cannot tell which files {}'s samples will read, so it waits for each in turn. "
    "Tell it: steadyfs.torch.DataLoader(dataset, paths=lambda index: ...)."
)
_NO_PREVIEW = (
    "the loader cannot see past the current batch, so it waits for each batch's files. Drawing early from this sampler "
    "could change a seeded run. Let its __iter__ end with `return iter(list(...))`, in place of `yield`."
)


class Plan:
    """The batches that this worker has heard of in one epoch, and the files that it expects them to read."""

    def __init__(self, epoch: int, finder: PathFinder) -> None:
        self.epoch = epoch
        self.finder = finder
        self._owner = process.current()
        self._batches: dict[int, Notice] = {}
        self._hinted: dict[int, list[Target]] = {}
        self._unread: set[bytes] = set()
        self._number = self._done = 0  # the current batch, and how many of its samples have been read
        self._given = False
        self._knows_nothing = not finder.has_rules
        self._began, self._waited = time.monotonic(), self._owner.reader.waited
        self._blind = 0  # batches in a row with none known to follow

    def __del__(self) -> None:
        self._owner.reader.ahead.withheld.pop(id(self), None)
        self._owner.reader.ahead.drop(self._unread)

    @contextlib.contextmanager
    def batch(self, number: int, notices: list[Notice]) -> Iterator[None]:
        self._owner.reader.ahead.withheld.pop(id(self), None)
        self._owner = process.current()
        try:
            self._begin(number, notices)
            yield
        finally:
            self._owner.reader.ahead.withheld[id(self)] = self._unread

    def _begin(self, number: int, notices: list[Notice]) -> None:
        self._number, self._done = number, 0
        for past in [past for past in self._batches if past < number]:
            del self._batches[past]
            self._drop(self._hinted.pop(past, []))
        for notice in notices:
            self._batches[notice[0]] = notice
            self._given = notice[2] is not None
        self._blind = self._blind + 1 if len(self._batches) < 2 else 0
        if self._given or self.finder.has_rules:
            self._hint()
            if self._blind > _BLIND_AFTER:
                self._advise("no preview", _NO_PREVIEW)

    def coming(self) -> Iterator[Any]:
        return (index for _, indices, _ in self._batches.values() for index in indices)

    def watch(self, get: Callable[[Any], Any], key: Any, indices: list[Any]) -> tuple[Any, list[list[Target]]]:
        """Call the data set, and see which files each of `indices` read on this thread."""
        observers, thread, seen = self._owner.reader.observers, threading.get_ident(), Seen()
        if early := self._knows_nothing and len(indices) == 1:
            self._knows_nothing, seen = False, _Announcing(partial(self._learn_early, indices[0]))
        observers[thread] = seen
        try:
            result = get(key)
        finally:
            observers.pop(thread, None)
            self._done += len(indices)
        if len(seen) == 1 == len(indices) and (early or self._is_routine(seen[0])):
            return result, [seen.own]
        self._learn(indices, _shared_out(seen, len(indices)), [target.name for target in seen if target.route.source])
        return result, _shared_out(seen.own, len(indices))

    def _is_routine(self, target: Target) -> bool:
        """Whether a sample's one file has nothing to teach, as is so for nearly every sample."""
        if target.name in self._unread and self._done % _CHECK_EVERY and self.finder.is_proven:
            self._unread.remove(target.name)
            return True
        return not target.route.source and not self.finder.has_rules

    def _learn(self, indices: list[Any], files: list[list[Target]], remote: list[bytes]) -> None:
        if not self._unread.issuperset(remote) and self.finder.is_lost:
            self._advise("no rule", _NO_RULE.format(type(self.finder.dataset).__name__))
        self._unread.difference_update(remote)
        if (remote or self.finder.has_rules) and not self._given:
            changed = [self.finder.observe(index, _spellings(read)) for index, read in zip(indices, files, strict=True)]
            if any(changed):
                self._replan()

    def _learn_early(self, index: Any, target: Target) -> None:
        """From the first file as it is asked for, so that the next ones are fetched while it is."""
        if not self._given and self.finder.observe(index, _spellings([target])):
            self._done += 1
            self._replan()
            self._done -= 1

    def _replan(self) -> None:
        before, self._hinted = self._hinted, {}
        self._hint()
        still = {target.name for targets in self._hinted.values() for target in targets}
        self._drop([target for targets in before.values() for target in targets if target.name not in still])

    def _hint(self) -> None:
        allowed = None if self._given or self.finder.is_proven else _UNPROVEN
        for number in sorted(self._batches.keys() - self._hinted.keys()):
            _, indices, given = self._batches[number]
            first = self._done if number == self._number else 0
            samples = given[first:] if given else [self.finder.predict(index) for index in indices[first:][:allowed]]
            targets = self._hinted[number] = self._owner.router.locate_all(itertools.chain.from_iterable(samples))
            self._unread.update(target.name for target in targets if target.route.source)
            self._owner.reader.ahead.hint(targets)
            if allowed is not None and (allowed := allowed - len(samples)) <= 0:
                break

    def _drop(self, targets: list[Target]) -> None:
        if unread := self._unread.intersection(target.name for target in targets):
            self._unread -= unread
            self._owner.reader.ahead.drop(unread)

    def _advise(self, topic: str, message: str) -> None:
        """Once a job, and only if waiting takes a good part of its time."""
        if self._owner.reader.waited - self._waited > max(0.5, (time.monotonic() - self._began) / 4):
            self._owner.job.warn(topic, message)


class _Announcing(Seen):
    """Tells of its first item as that is added."""

    def __init__(self, announce: Callable[[Target], None]) -> None:
        super().__init__()
        self._announce = announce

    def append(self, target: Target) -> None:
        super().append(target)
        if self[0] is target and target.route.source:
            self._announce(target)


def _shared_out(read: list[Target], samples: int) -> list[list[Target]]:
    """Each sample's files, if all read as many."""
    each, odd = divmod(len(read), samples or 1)
    return [[] if odd else read[at * each : (at + 1) * each] for at in range(samples)]


def _spellings(targets: list[Target]) -> list[str]:
    """What would find these files again. A file system's own storage options would not."""
    return [t.shown if t.route.mount else t.path for t in targets if t.route.source and not t.route.options]

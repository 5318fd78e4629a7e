"""In each worker: builds a batch as torch would, while the files of the coming samples are fetched."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from PIL import UnidentifiedImageError
from torch.utils import data

from .._base.text import printable
from .._read import process
from .._read.routes import Target
from . import _explain
from ._orders import Notice, Order, members
from ._paths import PathFinder

_UNPROVEN = 64  # samples to read ahead on a rule that has not yet been right
_CHECK_EVERY = 8  # samples between looks at whether a rule also predicts files that are never read
_NO_RULE = (
    "the loader cannot tell which files {}'s samples will read, so it waits for each in turn. "
    "Tell it: steadyfs.torch.DataLoader(dataset, paths=lambda index: ...)."
)


class Feeder:
    """Stands in for the data set inside torch's iterator, which hands it orders for indices."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool, skips: int, spans: bool) -> None:
        self.dataset = dataset
        self._collate = collate
        self._batched = batched
        self._skips = skips
        self._spans = spans  # whether the sampler covers the data set, so that any index may stand in for another
        self._plan: _Plan | None = None
        self._good: deque[Any] = deque(maxlen=16)

    def __getitem__(self, order: Order) -> Any:
        epoch, number, drawn, notices = order
        if self._plan is None or self._plan.epoch != epoch:
            self._plan = _Plan(epoch, self._plan.finder if self._plan else PathFinder(self.dataset))
        plan, indices = self._plan, members(drawn, self._batched)
        plan.begin(number, notices)
        skipped: list[str] = []
        if not self._batched or _reads_in_batches(self.dataset):
            samples, files = self._at_once(plan, drawn, indices, skipped)
        else:
            samples, files = [], []
            for position, index in enumerate(indices):
                try:
                    sample, read = plan.watch(self.dataset.__getitem__, index, [index])
                except UnidentifiedImageError as error:
                    indices[position], sample, read = self._replace(index, error, indices, skipped)
                samples.append(sample)
                files.append(read[0])
        if self._skips:
            self._good.extend(indices)
        batch = _explain.collate(self._collate, samples, indices if self._batched else None, files)
        return (batch, skipped) if self._skips else batch

    def _at_once(
        self, plan: "_Plan", drawn: Any, indices: list[Any], skipped: list[str]
    ) -> tuple[Any, list[list[Target]]]:
        get = self.dataset.__getitems__ if self._batched else self.dataset.__getitem__
        try:
            return plan.watch(get, drawn, indices)
        except UnidentifiedImageError as error:
            if not self._skips:
                raise
            if not self._batched and not isinstance(drawn, list):
                return self._replace(drawn, error, indices, skipped)[1:]
        # Only now, when the epoch would otherwise end, are samples read an extra time, to find the corrupt ones.
        for position, index in enumerate(indices):
            try:
                self._one(index)
            except UnidentifiedImageError as error:
                indices[position] = self._replace(index, error, indices, skipped)[0]
        return plan.watch(get, indices, indices)

    def _one(self, index: Any) -> Any:
        return (
            self.dataset.__getitems__([index])
            if self._batched and _reads_in_batches(self.dataset)
            else self.dataset[index]
        )

    def _replace(
        self, index: Any, error: Exception, batch: list[Any], skipped: list[str]
    ) -> tuple[Any, Any, list[list[Target]]]:
        """Another sample that the sampler could have drawn, chosen without using any random number."""
        assert self._plan is not None
        if len(skipped) < self._skips:
            tried = [index]
            for other in itertools.islice(self._stand_ins(index, batch), self._skips + 64):
                if other not in tried:
                    tried.append(other)
                    try:
                        sample, read = self._plan.watch(self._one, other, [other])
                    except UnidentifiedImageError:
                        continue
                    skipped.append(f"sample {index} is replaced by sample {other}: {printable(error)}")
                    return other, sample, read
        raise _explain.too_many_corrupt(self._skips, str(error)) if self._skips else error

    def _stand_ins(self, index: Any, batch: list[Any]) -> Iterator[Any]:
        assert self._plan is not None
        while self._good:
            yield self._good.popleft()
        yield from batch
        yield from self._plan.coming()
        if self._spans:
            yield from ((index + step) % len(self.dataset) for step in range(1, len(self.dataset)))


def _reads_in_batches(dataset: Any) -> bool:
    """Subset's __getitems__ only loops, unless the data set within has one of its own."""
    while getattr(type(dataset), "__getitems__", None) is data.Subset.__getitems__:
        if type(dataset).__getitem__ is not data.Subset.__getitem__:
            break
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class _Plan:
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
        self._began, self._waited = time.monotonic(), 0.0

    def __del__(self) -> None:
        self._owner.reader.ahead.drop(self._unread)

    def begin(self, number: int, notices: list[Notice]) -> None:
        self._owner = process.current()
        self._number, self._done = number, 0
        for past in [past for past in self._batches if past < number]:
            del self._batches[past]
            self._drop(self._hinted.pop(past, []))
        for notice in notices:
            self._batches[notice[0]] = notice
            self._given = notice[2] is not None
        if self._given or self.finder.has_rules:
            self._hint()

    def coming(self) -> Iterator[Any]:
        return (index for _, indices, _ in self._batches.values() for index in indices)

    def watch(self, get: Callable[[Any], Any], key: Any, indices: list[Any]) -> tuple[Any, list[list[Target]]]:
        """Call the data set, and see which files each of `indices` read."""
        reader = self._owner.reader
        seen: list[Target] = []
        if early := self._knows_nothing and len(indices) == 1:
            self._knows_nothing = False
            seen = _Announcing(lambda target: self._learn_early(indices[0], target))
        reader.seen, waited = seen, reader.waited
        try:
            result = get(key)
        finally:
            reader.seen = None
            self._done += len(indices)
        if len(seen) == 1 == len(indices):  # nearly every sample, so it is kept short
            files, (target,) = [seen], seen
            if early or (not target.route.source and not self.finder.has_rules):
                return result, files
            if target.name in self._unread and self._done % _CHECK_EVERY and self.finder.is_proven:
                self._unread.remove(target.name)
                return result, files
        else:
            each, odd = divmod(len(seen), len(indices) or 1)
            files = [[] if odd else seen[at * each : (at + 1) * each] for at in range(len(indices))]
        remote = [target.name for target in seen if target.route.source]
        if not self._unread.issuperset(remote):
            self._note_surprise(reader.waited - waited)
        self._unread.difference_update(remote)
        if (remote or self.finder.has_rules) and not self._given:
            changed = [self.finder.observe(index, _spellings(read)) for index, read in zip(indices, files, strict=True)]
            if any(changed):
                self._replan()
        return result, files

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

    def _note_surprise(self, waited: float) -> None:
        self._waited += waited
        if self._waited > max(0.5, (time.monotonic() - self._began) / 4) and self.finder.is_lost:
            self._owner.job.warn("no rule", _NO_RULE.format(type(self.finder.dataset).__name__))
            self._waited = 0


class _Announcing(list[Target]):
    """Tells of its first item as that is added."""

    def __init__(self, announce: Callable[[Target], None]) -> None:
        self._announce = announce

    def append(self, target: Target) -> None:
        super().append(target)
        if self[0] is target and target.route.source:
            self._announce(target)


def _spellings(targets: list[Target]) -> list[str]:
    """What would find these files again. A file system's own storage options would not."""
    return [t.shown if t.route.mount else t.path for t in targets if t.route.source and not t.route.options]

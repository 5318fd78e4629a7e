"""In each worker: which files to fetch for the coming samples, and whether that turns out right."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._read.routing import Target
from .._runtime import current_runtime
from ._bypass import BypassCheck
from ._infer import PathFinder
from ._requests import BatchRequest, UpcomingBatch

_UNPROVEN = 64  # samples to read ahead on a rule that has not yet been right
_CHECK_EVERY = 8  # samples between looks at whether a rule also predicts files that are never read
_MOST_WITHOUT_PREVIEW = 8  # batches
_NO_RULE = (
    "the loader cannot tell which files {}'s samples will read, so it waits for each in turn. "
    "Tell it: steadyfs.torch.DataLoader(dataset, paths=lambda index: ...)."
)
_NO_PREVIEW = (
    "the loader cannot see past the current batch, so it waits for each batch's files. This sampler's draws cannot "
    "be foreseen. Let its __iter__ end with `return iter(list(...))`, in place of `yield`."
)


class EpochReadAhead:
    """The batches that this worker has been told of in one epoch, and the files that it expects them to read."""

    def __init__(self, epoch: int, finder: PathFinder) -> None:
        self.epoch = epoch
        self.finder = finder
        self._runtime = current_runtime()
        self._batches: dict[int, UpcomingBatch] = {}  # by number
        self._hinted: dict[int, list[Target]] = {}  # likewise
        self._unread: set[bytes] = set()  # hinted files, by their names in the cache
        self._bypass_check = BypassCheck(finder)
        self._revision = 0
        self._current_batch = 0
        self._samples_done = 0  # of the current batch
        self._paths_are_given = False
        self._needs_first_rule = not finder.has_rules
        self._batches_without_preview = 0  # in a row
        self._began = time.monotonic()
        self._waited_before = self._runtime.reader.waited

    def __del__(self) -> None:
        self._runtime.files.read_ahead.offer(self)
        self._runtime.files.read_ahead.drop(self._unread)

    @contextlib.contextmanager
    def batch(self, request: BatchRequest) -> Iterator[None]:
        """What was read ahead is served only inside this block. Other reads must see a file as it is by then."""
        self._runtime.files.read_ahead.offer(self)
        self._runtime = current_runtime()
        try:
            self._begin(request)
            yield
        finally:
            self._runtime.files.read_ahead.withhold(self, self._unread)

    def _begin(self, request: BatchRequest) -> None:
        self._current_batch = request.number
        self._samples_done = 0
        is_revised = request.revision != self._revision
        self._revision = request.revision
        outdated = [number for number in self._batches if is_revised or number < request.number]
        for number in outdated:
            del self._batches[number]
            self._drop(self._hinted.pop(number, []))
        for batch in request.upcoming:
            self._batches[batch.number] = batch
            self._paths_are_given = batch.paths is not None
        if len(self._batches) > 1:
            self._batches_without_preview = 0
        else:
            self._batches_without_preview += 1
        if self._paths_are_given or self.finder.has_rules:
            self._hint()
            if self._batches_without_preview > _MOST_WITHOUT_PREVIEW:
                self._advise("no preview", _NO_PREVIEW)

    def upcoming_indices(self) -> Iterator[Any]:
        return (index for batch in self._batches.values() for index in batch.indices)

    def watch(self, get: Callable[[Any], Any], key: Any, indices: list[Any]) -> tuple[Any, list[list[Target]]]:
        """The result of `get(key)`, and the files that each of `indices` read on this thread."""
        learns_early = self._needs_first_rule and len(indices) == 1
        if learns_early:
            self._needs_first_rule = False
        try:
            with self._runtime.files.observe(partial(self._learn_early, indices[0]) if learns_early else None) as seen:
                result = get(key)
        finally:
            self._samples_done += len(indices)
        self._bypass_check.note(indices, seen.files)
        if len(seen.files) == 1 == len(indices) and (learns_early or self._is_routine(seen.files[0])):
            return result, [seen.own_files]
        self._learn(indices, seen.files)
        return result, _per_sample(seen.own_files, len(indices))

    def _is_routine(self, target: Target) -> bool:
        """Whether a sample's one file has nothing to teach, as is so for nearly every sample."""
        if target.cache_name in self._unread and self._samples_done % _CHECK_EVERY and self.finder.is_proven:
            self._unread.remove(target.cache_name)
            return True
        return not target.route.source and not self.finder.has_rules

    def _learn(self, indices: list[Any], seen: list[Target]) -> None:
        remote = [target.cache_name for target in seen if target.route.source]
        if not self._unread.issuperset(remote) and self.finder.is_lost:
            self._advise("no rule", _NO_RULE.format(type(self.finder.dataset).__name__))
        self._unread.difference_update(remote)
        if self._paths_are_given or not (remote or self.finder.has_rules):
            return
        changed = False
        for index, files in zip(indices, _per_sample(seen, len(indices)), strict=True):
            changed |= self.finder.observe(index, _paths_of(files))
        if changed:
            self._hint_again()

    def _learn_early(self, index: Any, target: Target) -> None:
        """From the first file as it is asked for, so that the next ones are fetched while it is."""
        if target.route.source and not self._paths_are_given and self.finder.observe(index, _paths_of([target])):
            self._samples_done += 1
            self._hint_again()
            self._samples_done -= 1

    def _hint_again(self) -> None:
        """After the rules have changed."""
        before = self._hinted
        self._hinted = {}
        self._hint()
        wanted = {target.cache_name for targets in self._hinted.values() for target in targets}
        self._drop([target for targets in before.values() for target in targets if target.cache_name not in wanted])

    def _hint(self) -> None:
        """Start to fetch the files of the batches that are not yet hinted."""
        most = None if self._paths_are_given or self.finder.is_proven else _UNPROVEN
        for number in sorted(self._batches.keys() - self._hinted.keys()):
            samples = self._expected_paths(self._batches[number], most)
            targets = self._runtime.router.locate_all(itertools.chain.from_iterable(samples))
            self._mark_passing(self._batches[number], targets)
            self._hinted[number] = targets
            self._unread.update(target.cache_name for target in targets if target.route.source)
            self._runtime.files.read_ahead.hint(targets)
            if most is not None:
                most -= len(samples)
                if most <= 0:
                    break

    def _mark_passing(self, batch: UpcomingBatch, targets: list[Target]) -> None:
        if not batch.passing:
            return
        positions = [at for at, index in enumerate(batch.indices) if index in batch.passing]
        samples = [batch.paths[at] if batch.paths else self.finder.predict(batch.indices[at]) for at in positions]
        passing = self._runtime.router.locate_all(itertools.chain.from_iterable(samples))
        names = {target.cache_name for target in passing}
        for target in targets:
            target.is_passing = target.cache_name in names

    def _expected_paths(self, batch: UpcomingBatch, most: int | None) -> list[list[str]]:
        """For each of a batch's samples that is still to be read."""
        first = self._samples_done if batch.number == self._current_batch else 0
        if batch.paths:
            return batch.paths[first:]
        return [self.finder.predict(index) for index in batch.indices[first:][:most]]

    def _drop(self, targets: list[Target]) -> None:
        unread = self._unread.intersection(target.cache_name for target in targets)
        if unread:
            self._unread -= unread
            self._runtime.files.read_ahead.drop(unread)

    def _advise(self, topic: str, message: str) -> None:
        """Once a job, and only if waiting takes a good part of its time."""
        waited = self._runtime.reader.waited - self._waited_before
        elapsed = time.monotonic() - self._began
        if waited > max(0.5, elapsed / 4):
            self._runtime.job.warn(topic, message)


def _per_sample(files: list[Target], samples: int) -> list[list[Target]]:
    """Each sample's files, if all read as many."""
    each, left_over = divmod(len(files), samples or 1)
    if left_over:
        return [[] for _ in range(samples)]
    return [files[at * each : (at + 1) * each] for at in range(samples)]


def _paths_of(targets: list[Target]) -> list[str]:
    """What would find these files, or ask these questions, again. A file system's own storage options would not."""
    return [
        (target.display if target.route.mount else target.path) + target.question
        for target in targets
        if target.route.source and not target.route.options
    ]

"""In the main process: each batch's indices, together with those that the same worker gets next."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from .._runtime import current_runtime
from ._given import given_paths

#: Samples that each worker knows of beyond its current batch.
DEPTH = 128


class UpcomingBatch(NamedTuple):
    """A batch that a worker is told of, so that it can fetch the files."""

    number: int
    indices: list[Any]
    paths: list[list[str]] | None  # each sample's, only if the user gave paths=
    passing: frozenset[int]  # the indices that another node owns


class BatchRequest(NamedTuple):
    """What torch carries to a worker in place of a batch's indices."""

    epoch: int
    number: int
    drawn: Any  # what the user's sampler gave
    upcoming: list[UpcomingBatch]  # only those that this worker has not yet been told of
    revision: int  # when it changes, all that the worker was told before is outdated


class Guess(NamedTuple):
    """What a sampler is expected to draw."""

    number: int
    indices: list[Any]


class Preview(Protocol):
    """A way to see a sampler's coming draws."""

    def confirm(self, number: int, indices: list[Any]) -> bool:
        """Take note of a real draw. False if the guesses that were given so far no longer hold."""

    def next_guess(self) -> Guess | None:
        """None if there is none for now."""

    def close(self) -> None: ...


class Dealing(NamedTuple):
    """How a loader deals out what it draws."""

    batched: bool
    workers: int
    in_order: bool
    paths: Callable[[Any], Any] | None = None
    #: Gives those of some indices whose files are not to be cached.
    passing: Callable[[list[Any]], frozenset[int]] | None = None


def indices_in(drawn: Any, batched: bool) -> list[Any]:
    """Without automatic batching, a sampler may still give a list of indices."""
    return list(drawn) if batched or isinstance(drawn, list) else [drawn]


def settled(drawn: Any) -> Any:
    """A draw that can be looked at more than once."""
    return list(drawn) if isinstance(drawn, Iterator) else drawn


class Requests:
    """Makes one epoch's draws into requests."""

    def __init__(self, epoch: int, dealing: Dealing, preview: Preview) -> None:
        self._epoch = epoch
        self._dealing = dealing
        self._workers = max(dealing.workers, 1)
        self._preview = preview
        self._numbers = itertools.count()
        self._revision = 0
        self._sizes: dict[int, int] = {}  # of the batches that are guessed, and not yet drawn
        self._samples_ahead = 0
        self._unsent: dict[int, list[UpcomingBatch]] = {}  # by worker

    def make(self, drawn: Any) -> BatchRequest:
        if self._dealing.workers:
            current_runtime().files.written.listen()
        drawn = settled(drawn)
        indices = indices_in(drawn, self._dealing.batched)
        number = next(self._numbers)
        if not self._preview.confirm(number, indices):
            self._revise()
        self._look_ahead((len(indices) + DEPTH) * self._workers)
        upcoming = self._unsent.pop(self._worker_of(number), [])
        guessed_size = self._sizes.pop(number, 0)
        self._samples_ahead -= guessed_size
        if guessed_size != len(indices) or not self._dealing.in_order:
            upcoming.insert(0, self._upcoming(number, indices))
        return BatchRequest(self._epoch, number, drawn, upcoming, self._revision)

    def close(self) -> None:
        self._preview.close()

    def _revise(self) -> None:
        self._revision += 1
        self._sizes.clear()
        self._samples_ahead = 0
        self._unsent.clear()

    def _look_ahead(self, samples: int) -> None:
        while self._samples_ahead < samples and len(self._sizes) < samples:  # batches may be empty
            guess = self._preview.next_guess()
            if guess is None:
                return
            self._sizes[guess.number] = len(guess.indices)
            self._samples_ahead += len(guess.indices)
            unsent = self._unsent.setdefault(self._worker_of(guess.number), [])
            unsent.append(self._upcoming(guess.number, guess.indices))

    def _worker_of(self, number: int) -> int:
        return number % self._workers  # torch deals batches to the workers in turn

    def _upcoming(self, number: int, indices: list[Any]) -> UpcomingBatch:
        paths_of = self._dealing.paths
        paths = None if paths_of is None else [given_paths(paths_of, index, "paths=") for index in indices]
        passing = self._dealing.passing(indices) if self._dealing.passing else frozenset()
        return UpcomingBatch(number, indices, paths, passing)

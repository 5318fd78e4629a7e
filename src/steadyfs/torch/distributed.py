"""torch's global batches, dealt to the node that owns each sample (Yang and Cong, arXiv 1910.01196)."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch.utils import data

from .._base.owners import owners_of
from . import _layout

Indices = NDArray[numpy.int64]

_AT_ONCE = 1 << 16  # samples, so that they stay in the processor's cache
_NEAR = 6  # calls between a batch sampler and this one


class DistributedSampler(data.DistributedSampler[int]):
    """Each step has the samples of torch's sampler, but each goes to a rank on the node that owns it, if there is room.

    It takes the arguments of torch's, and the loader's `batch_size`.
    """

    def __init__(self, dataset: data.Dataset[Any], *args: Any, batch_size: int, **kwargs: Any) -> None:
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size is the loader's, for each rank, and not {batch_size!r}")
        super().__init__(dataset, *args, **kwargs)
        self.batch_size = batch_size
        #: This epoch's samples that another node owns. The loader keeps them out of the cache.
        self.overflow: set[int] = set()

    def __iter__(self) -> Iterator[int]:
        self._check_batching()
        if len(self._ranks) == 1:
            torchs: Iterator[int] = super().__iter__()
            return torchs
        order = self._order()
        step = self.batch_size * self.num_replicas
        full = len(order) - len(order) % step
        at_once = max(_AT_ONCE // step, 1) * step
        pieces = [order[start : min(start + at_once, full)].reshape(-1, step) for start in range(0, full, at_once)]
        if full < len(order):
            pieces.append(order[full:].reshape(1, -1))
        mine = numpy.concatenate([order[:0], *map(self._deal, pieces)])
        self.overflow = set(mine[self._owners(mine) != self._node].tolist())
        indices: list[int] = mine.tolist()
        return iter(indices)

    def own_indices(self) -> list[int]:
        """Those that this node owns, as for prewarming them."""
        indices = numpy.arange(len(self.dataset))  # type: ignore[arg-type]
        own: list[int] = indices[self._owners(indices) == self._node].tolist()
        return own

    @functools.cached_property
    def _ranks(self) -> list[int]:
        """On each node."""
        return _layout.ranks_by_node(self.rank, self.num_replicas)

    @property
    def _node(self) -> int:
        return sum(end <= self.rank for end in itertools.accumulate(self._ranks))

    def _owners(self, indices: Indices) -> Indices:
        ranks = self._ranks
        if min(ranks) == max(ranks):  # so that prewarm needs only the number of nodes
            return owners_of(indices, len(ranks))
        return numpy.repeat(numpy.arange(len(ranks)), ranks)[owners_of(indices, self.num_replicas)]

    def _order(self) -> Indices:
        """All ranks' samples, as torch's sampler has them before it takes every Nth."""
        size = len(self.dataset)  # type: ignore[arg-type]
        if self.shuffle:
            order = torch.randperm(size, generator=torch.Generator().manual_seed(self.seed + self.epoch)).numpy()
        else:
            order = numpy.arange(size)
        return order[: self.total_size] if self.total_size <= size else numpy.resize(order, self.total_size)

    def _deal(self, steps: Indices) -> Indices:
        """This rank's samples in each of these rows. What a node has no room for fills the others' gaps, in order."""
        rows, width = steps.shape
        room = numpy.array(self._ranks) * (width // self.num_replicas)
        first_seat = numpy.cumsum(room) - room
        owners = self._owners(steps.ravel()).reshape(rows, width).astype(numpy.min_scalar_type(len(room)))
        by_owner = numpy.argsort(owners, axis=1, kind="stable")
        samples = numpy.take_along_axis(steps, by_owner, axis=1)
        counted = numpy.bincount((owners + len(room) * numpy.arange(rows)[:, None]).ravel(), minlength=rows * len(room))
        counts = counted.reshape(rows, len(room))
        seated = numpy.minimum(counts, room)
        is_seated = _runs(seated, counts - seated)
        is_taken = _runs(seated, room - seated)
        seats = numpy.empty(steps.size, steps.dtype)
        seats[is_taken] = samples.ravel()[is_seated]
        seats[~is_taken] = samples.ravel()[~is_seated]
        node = self._node
        of_node = seats.reshape(rows, width)[:, first_seat[node] : first_seat[node] + room[node]]
        return of_node[:, self.rank - sum(self._ranks[:node]) :: self._ranks[node]].flatten()

    def _check_batching(self) -> None:
        """Any loader may be drawing, so this looks at who calls."""
        for frame in itertools.islice(_layout.callers(), 2, 2 + _NEAR):
            caller = frame.f_locals.get("self")
            if type(caller).__name__ == "BatchSamplerShard" and getattr(caller, "num_processes", 1) > 1:
                raise ValueError(
                    "Accelerate would split this rank's samples among the ranks again, and lose most of them. Leave "
                    "a loader with steadyfs.torch.DistributedSampler out of accelerator.prepare."
                )
            is_batching = frame.f_code is data.BatchSampler.__iter__.__code__ or "Batch" in type(caller).__name__
            if is_batching and (theirs := getattr(caller, "batch_size", None)) not in (None, self.batch_size):
                raise ValueError(f"The loader's batch_size is {theirs}, but its sampler was given {self.batch_size}.")


def _runs(trues: Indices, falses: Indices) -> NDArray[numpy.bool]:
    """So many of the one and then of the other, for each pair of counts in turn."""
    counts = numpy.stack([trues, falses], axis=-1).ravel()
    return numpy.repeat(numpy.resize([True, False], len(counts)), counts)

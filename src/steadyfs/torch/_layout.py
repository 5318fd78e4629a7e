"""How many ranks each node has, as the launcher says in the environment."""

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")


def ranks_by_node(rank: int, world_size: int) -> list[int]:
    """Each node has a run of ranks. It raises ValueError unless this rank is where that puts it."""
    if world_size == 1:
        return [1]
    if "LOCAL_WORLD_SIZE" in os.environ:
        return _of_torchrun(rank, world_size)
    if _number("SLURM_NTASKS") == world_size and "SLURM_PROCID" in os.environ:
        return _of_slurm(rank, world_size)
    for trainer in _lightnings_trainers():
        if trainer.world_size == world_size and trainer.global_rank == rank:
            return [world_size // trainer.num_nodes] * trainer.num_nodes
    if os.environ.get("MASTER_ADDR", "") in _LOOPBACK and _number("SLURM_NNODES") in (None, 1):
        return [world_size]
    raise _unplaced("the launcher does not say which ranks share a node. Set LOCAL_WORLD_SIZE to the number on each")


def _of_torchrun(rank: int, world_size: int) -> list[int]:
    on_each = _number("LOCAL_WORLD_SIZE") or 0
    if _number("WORLD_SIZE") not in (None, world_size) or _number("RANK") not in (None, rank):
        if _number("WORLD_SIZE") == on_each:
            return [world_size]
        raise _unplaced(f"it is told rank {rank} of {world_size}, which are not the launcher's RANK and WORLD_SIZE")
    if on_each < 1 or world_size % on_each or _number("GROUP_WORLD_SIZE") not in (None, world_size // on_each):
        raise _unplaced(f"not every node has {on_each} of the {world_size} ranks")
    if _number("LOCAL_RANK") not in (None, rank % on_each):
        raise _unplaced("the ranks of a node are not consecutive")
    return [on_each] * (world_size // on_each)


def _of_slurm(rank: int, world_size: int) -> list[int]:
    stated = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", stated)
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    if sum(counts) != world_size:
        raise _unplaced(f"Slurm's tasks on each node, '{stated}', do not add up to {world_size}")
    if _number("SLURM_PROCID") != rank or not sum(counts[:node]) <= rank < sum(counts[: node + 1]):
        raise _unplaced("the ranks of a node are not consecutive. Give srun --distribution=block")
    return counts


def _lightnings_trainers() -> Iterator[Any]:
    """Its own launcher states no layout."""
    for frame in callers():
        for value in list(frame.f_locals.values()):
            if any(kind.__name__ == "Trainer" and "lightning" in kind.__module__ for kind in type(value).__mro__):
                yield value


def callers() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _unplaced(why: str) -> ValueError:
    return ValueError(f"steadyfs.torch.DistributedSampler cannot place the ranks on their nodes: {why}.")

"""The rows of a list that this node owns under `steadyfs.torch.DistributedSampler`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_AT_ONCE = 4096


class Share(NamedTuple):
    node: int
    nodes: int

    @staticmethod
    def parse(text: str) -> Share:
        """`slurm`, or `NODE/NODES`."""
        if text == "slurm":
            nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES")
            if not (nodes and "SLURM_NODEID" in os.environ):
                raise ValueError("--share slurm works only under srun; elsewhere, give NODE/NODES, such as 0/4")
            text = f"{os.environ['SLURM_NODEID']}/{nodes}"
        node, _, nodes = text.partition("/")
        if not (node.isdecimal() and nodes.isdecimal() and int(node) < int(nodes) <= 1 << 16):
            raise ValueError("--share takes slurm, or this node's number from 0 and the count of nodes, such as 0/4")
        return Share(int(node), int(nodes))

    def of(self, rows: Iterable[str]) -> Iterator[str]:
        """They must be in the data set's order."""
        import numpy

        from .._base.owners import owners_of

        for number, batch in enumerate(itertools.batched(rows, _AT_ONCE, strict=False)):
            indices = numpy.arange(len(batch)) + number * _AT_ONCE
            yield from itertools.compress(batch, owners_of(indices, self.nodes) == self.node)

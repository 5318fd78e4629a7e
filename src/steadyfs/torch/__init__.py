"""torch's DataLoader, reading ahead."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch.utils.data

from .._read.routes import AnyPath
from ._iterators import iterate

__all__ = ["DataLoader"]

T_co = TypeVar("T_co", covariant=True)
_Files = AnyPath | Iterable[AnyPath] | None


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Takes the arguments of torch's DataLoader and gives the same batches, while it fetches the coming samples' files.

    Args:
        paths: A function from an index to that sample's path or paths, or a sequence of them. Needed only where
            the loader says that it found no rule by itself. It is used in the main process.
        skip_corrupt: How many corrupt samples an epoch may replace with other samples. Each is logged.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        *args: Any,
        paths: Callable[[Any], _Files] | Sequence[_Files] | None = None,
        skip_corrupt: int = 0,
        **kwargs: Any,
    ) -> None:
        if isinstance(paths, str | bytes) or not (paths is None or callable(paths) or hasattr(paths, "__getitem__")):
            raise TypeError("paths must be a function from an index to that sample's paths, or a sequence of them")
        if isinstance(skip_corrupt, bool) or not isinstance(skip_corrupt, int) or skip_corrupt < 0:
            raise ValueError(f"skip_corrupt is the number of samples that an epoch may replace, not {skip_corrupt!r}")
        if isinstance(dataset, torch.utils.data.IterableDataset) and (paths is not None or skip_corrupt):
            raise ValueError("paths and skip_corrupt need indices; in an iterable data set, use steadyfs.prefetch")
        super().__init__(dataset, *args, **kwargs)
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.paths = paths
        self.skip_corrupt = skip_corrupt

    def _get_iterator(self) -> Any:
        return iterate(self, self.paths, self.skip_corrupt)

"""Pickles of indices that are equal if the indices are, and need no shared memory."""

import io
import pickle
from typing import Any

import torch


def pickled(indices: list[Any]) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(indices)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:  # its own pickle holds an address, and all of the tensor that it is a view of
            return _tensor, (value.tolist(), value.dtype)
        return NotImplemented


def _tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")

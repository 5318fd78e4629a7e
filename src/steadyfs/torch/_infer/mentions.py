"""The files that a data set seems to name for a sample, judged by its rows alone."""

import contextlib
import operator
import os
from collections.abc import Iterator
from typing import Any

from ..._base.text import is_url
from .fields import Field, Keys, find_tables, look_up
from .objects import as_key, as_scalar, attribute_values

_MOST_NAMES = 16
_MOST_FOLDERS = 16
_LONGEST = 1024


def mentioned_paths(layers: list[Any], keys: Keys) -> list[str]:
    """Each text in the sample's rows, alone and below each text among the attributes. The likeliest come first."""
    index = Field(operator.itemgetter(-1), [keys[-1]]).then(as_key)
    fields = look_up([index], find_tables(layers)) if index else []
    texts = dict.fromkeys(field.values[0] for field in fields)
    names = sorted(filter(_may_be_path, texts), key=_lacks_extension)[:_MOST_NAMES]
    folders = list(filter(_may_be_path, _attribute_texts(layers)))[:_MOST_FOLDERS]
    paths = [os.path.join(folder, name) for name in names for folder in ["", *folders]]
    return list(dict.fromkeys(paths))


def _attribute_texts(layers: list[Any]) -> Iterator[Any]:
    for layer in reversed(layers):
        for value in attribute_values(layer):
            with contextlib.suppress(TypeError):
                yield as_scalar(value)


def _may_be_path(text: Any) -> bool:
    """A URL in a row mostly says where a sample once came from, and must not be asked for."""
    return isinstance(text, str) and 0 < len(text) < _LONGEST and text.isprintable() and not is_url(text)


def _lacks_extension(name: str) -> bool:
    return not os.path.splitext(name)[1][1:].isalnum()

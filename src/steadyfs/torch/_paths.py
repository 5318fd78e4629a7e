"""Finding each index's files without calling the data set.

A rule is a template of fixed text and fields. A field is a value that an index leads to inside the data set, such
as `samples[i][0]` or `images[ids[i]]["file_name"]`. Rules are fitted to the paths that samples were seen to read,
and fitted again when they turn out wrong. Only plain containers are looked into, so no code of the user's runs.
"""

import bisect
import contextlib
import itertools
import numbers
import operator
import os
import re
import sys
import time
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import data

#: An index as each layer of a wrapped data set sees it.
Keys = tuple[Any, ...]
Getter = Callable[[Keys], Any]

_MOST_FILES = 32  # of one sample, and so also the items of a row
_MOST_OBJECTS = 500
_MOST_FIELDS = 4000
_EXAMPLES = 6
_EAGER_FITS = 8  # after these, each further one waits for twice as many wrong guesses
#: Searching may take this many seconds, and this share of the time after them.
_FIRST_SECONDS, _SHARE = 1.0, 0.02


class PathFinder:
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.has_rules = False
        self.is_proven = False
        self._rules: dict[int, dict[int, _Rule]] = defaultdict(dict)  # by innermost data set, and by order of reading
        self._inner: dict[int, Any] = {}
        self._surprises = 0
        self._began, self._searched = time.monotonic(), 0.0

    @property
    def is_lost(self) -> bool:
        return self._surprises > 2 * _EAGER_FITS

    def predict(self, index: Any) -> list[str]:
        layers, keys = self._unwrap(index)
        return [path for rule in self._rules[id(layers[-1])].values() if (path := rule.path(keys))]

    def observe(self, index: Any, paths: list[str]) -> bool:
        """Check the rules against what a sample read. True if the predictions should be made again."""
        layers, keys = self._unwrap(index)
        rules, changed, expected = self._rules[id(layers[-1])], False, set()
        for rule in rules.values():
            if path := rule.path(keys):
                expected.add(path)
                changed |= rule.score(path in paths)
        for position, path in enumerate(paths[:_MOST_FILES]):
            if path not in expected:
                expected.add(path)
                self._surprises += 1
                now = time.monotonic()
                if self._searched < _FIRST_SECONDS + _SHARE * (now - self._began):
                    changed |= rules.setdefault(position, _Rule()).learn(layers, keys, path)
                    self._searched += time.monotonic() - now
        if changed:
            live = [rule for group in self._rules.values() for rule in group.values() if rule.parts]
            self.has_rules, self.is_proven = bool(live), any(rule.right for rule in live)
        return changed

    def _unwrap(self, index: Any) -> tuple[list[Any], Keys]:
        dataset: Any = self.dataset
        layers: list[Any] = []
        keys = []
        try:
            while dataset is not None and len(layers) < 16:
                index = index if type(index) is int else _plain(index)
                layers.append(dataset)
                keys.append(index)
                if isinstance(dataset, data.Subset):
                    index = dataset.indices[index]
                    dataset = dataset.dataset
                elif isinstance(dataset, data.ConcatDataset):
                    part = bisect.bisect_right(dataset.cumulative_sizes, index)
                    index -= part and dataset.cumulative_sizes[part - 1]
                    dataset = dataset.datasets[part]
                else:
                    dataset = self._wrapped(dataset)
        except (LookupError, TypeError):  # for the data set to report
            pass
        return layers, tuple(keys)

    def _wrapped(self, dataset: Any) -> Any:
        """The one data set inside a wrapper, which most likely gets the same index."""
        if id(dataset) not in self._inner:
            inner = {id(value): value for value in _attributes(dataset) if isinstance(value, data.Dataset)}
            self._inner[id(dataset)] = inner.popitem()[1] if len(inner) == 1 else None
        return self._inner[id(dataset)]


class _Rule:
    def __init__(self) -> None:
        self.parts: list[str | Getter] = []
        self.right = self._wrong = self._surprises = 0
        self._examples: deque[tuple[Keys, str]] = deque(maxlen=_EXAMPLES)

    def path(self, keys: Keys) -> str | None:
        try:
            return "".join([part if isinstance(part, str) else part(keys) for part in self.parts])
        except Exception:  # this sample's row has another shape; a guess must never fail a run
            return None

    def score(self, right: bool) -> bool:
        """True when the rule is first proven, or dropped for being mostly wrong."""
        self.right += right
        self._wrong += not right
        if self._wrong > 4 + self.right:
            self.parts = []
        return not self.parts or (right and self.right == 1)

    def learn(self, layers: list[Any], keys: Keys, path: str) -> bool:
        self._examples.append((keys, path))
        self._surprises += 1
        if self._surprises > _EAGER_FITS and self._surprises.bit_count() > 1:
            return False
        examples = list(self._examples)
        # The oldest examples may be from before the data set changed. A rule that serves well needs them all beaten.
        for sample in (
            [examples] if len(examples) <= 3 or self.right > 4 * self._wrong + 4 else [examples, examples[-3:]]
        ):
            if parts := _fit(layers, sample):
                self.parts, self.right, self._wrong = parts, 0, 0
                return True
        return False


class _Field(NamedTuple):
    get: Getter
    values: list[Any]  # one for each example

    def then(self, step: Callable[[Any], Any]) -> "_Field | None":
        get = self.get
        try:
            return _Field(lambda keys: step(get(keys)), [step(value) for value in self.values])
        except Exception:
            return None


def _fit(layers: list[Any], examples: list[tuple[Keys, str]]) -> list[str | Getter] | None:
    paths = [path for _, path in examples]
    tables = _tables(layers)
    direct: list[_Field] = []
    for layer in reversed(range(min(len(keys) for keys, _ in examples))):
        index = _Field(operator.itemgetter(layer), [keys[layer] for keys, _ in examples])
        direct += [*_look_up([index], tables), *_scalars(index)]
    # One look-up explains most data sets. Others keep a list of ids, and look each up in a table.
    return _template(direct, paths) or _template([*direct, *_look_up(direct, tables)], paths)


# What an index leads to


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, type | types.ModuleType | types.FunctionType | torch.nn.Module):
        return []
    with contextlib.suppress(AttributeError):
        return list(object.__getattribute__(value, "__dict__").values())
    slots = [getattr(type(value), name, None) for name in getattr(type(value), "__slots__", ())]
    return [getattr(value, slot.__name__, None) for slot in slots if isinstance(slot, types.MemberDescriptorType)]


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _indexer(value: Any) -> Callable[[Any], Any] | None:
    if isinstance(value, dict):
        return partial(dict.get, value)  # adds nothing to a defaultdict
    for kind in (list, tuple, range):
        if isinstance(value, kind):
            return partial(kind.__getitem__, value)
    if (_is_a(value, "numpy", "ndarray") or isinstance(value, torch.Tensor)) and value.ndim:
        return None if getattr(value, "is_cuda", False) else lambda key: value[operator.index(key)]
    return None


def _tables(layers: list[Any]) -> list[Callable[[Any], Any]]:
    """A look-up for each sequence, column and dict that lies within three steps of the data set."""
    tables: list[Callable[..., Any]] = []
    lists: list[list[Any]] = []
    seen: set[int] = set()
    todo = deque((layer, 0) for layer in reversed(layers))
    while todo and len(seen) < _MOST_OBJECTS:
        value, depth = todo.popleft()
        if id(value) in seen or value is None or isinstance(value, str | bytes | int | float | os.PathLike):
            continue
        seen.add(id(value))
        inside = []
        if _is_a(value, "pandas", "DataFrame") or _is_a(value, "pandas", "Series"):
            for column in [value] if value.ndim == 1 else [column for _, column in itertools.islice(value.items(), 64)]:
                tables.append(lambda key, cells=column.array: cells[operator.index(key)])
                if not _is_a(column.index, "pandas", "RangeIndex") or column.index.start:
                    tables.append(column.at.__getitem__)
            tables.append(lambda key, labels=value.index: labels[operator.index(key)])
        elif _is_a(value, "pandas", "Index"):
            tables.append(lambda key, labels=value: labels[operator.index(key)])
        elif indexer := _indexer(value):
            tables.append(indexer)
            if type(value) is list and value:
                lists.append(value)
            elif isinstance(value, dict):  # as JSON gives numbers back
                tables.append(lambda key, rows=value: dict.get(rows, str(key)))
            if isinstance(value, dict | list | tuple) and len(value) <= _MOST_FILES:
                inside = list(value.values() if isinstance(value, dict) else value)
        else:
            inside = _attributes(value)
        todo += [(item, depth + 1) for item in inside if depth < 3]
    # A data set may repeat its files: all over again, or each in a row, as for an image with five captions.
    longest = max(map(len, lists), default=0)
    for items in lists:
        tables.append(lambda key, items=items: items[key % len(items)])
        if _MOST_FILES < len(items) < longest and not longest % len(items):
            tables.append(lambda key, items=items: items[key // (longest // len(items))])
    return tables


def _look_up(keys: list[_Field], tables: list[Callable[[Any], Any]]) -> list[_Field]:
    rows = (key.then(table) for key in keys[:64] for table in tables)
    return list(itertools.islice((field for row in rows for field in _scalars(row)), _MOST_FIELDS))


def _plain(value: Any) -> Any:
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, numbers.Integral) or (isinstance(value, torch.Tensor) and not value.ndim):
        return int(value)
    return value


def _scalars(field: _Field | None, depth: int = 0) -> Iterator[_Field]:
    """The texts and whole numbers inside a row."""
    if field is None or (field := field.then(_plain)) is None:
        return
    row = field.values[-1]
    steps: list[Callable[[Any], Any]] = []
    if isinstance(row, str | int):
        if all(isinstance(value, type(row)) for value in field.values):
            yield field
    elif isinstance(row, dict):
        steps = [lambda row, key=key: dict.get(row, key) for key in itertools.islice(row, 2 * _MOST_FILES)]  # type: ignore[misc]
    elif names := getattr(getattr(row, "dtype", None), "names", None):
        steps = [operator.itemgetter(name) for name in names]
    elif _indexer(row):
        steps = (
            [operator.itemgetter(at) for at in range(min(len(row), _MOST_FILES))]
            if getattr(row, "ndim", 1) == 1
            else []
        )
    elif not isinstance(row, data.Dataset):
        steps = [lambda row, at=at: _attributes(row)[at] for at in range(len(_attributes(row)))]  # type: ignore[misc]
    for step in steps if depth < 3 else []:
        yield from _scalars(field.then(step), depth + 1)


# How values turn into a path


def _texts(field: _Field, paths: list[str]) -> Iterator[_Field | None]:
    """The ways in which a value may appear in a path."""
    if isinstance(field.values[0], int):
        runs = re.findall(r"\d{1,18}", paths[-1])
        # Numbering may start anywhere, and folders may hold a round number of files. One example would fit any such.
        several = len(set(field.values)) > 1
        sums = [(plus, 1) for plus in (0, 1, *(int(run) - field.values[-1] for run in runs * several))]
        sums += [(0, 10**power) for power in (2, 3, 4) * several]
        for (plus, per), width in itertools.product(sums, [*sorted(set(map(len, runs)), reverse=True), 1]):
            yield field.then(partial(_number, plus, per, width))
        return
    name = field.then(os.path.basename)
    for text in filter(None, (field, name)):
        yield text
        yield text.then(lambda value: os.path.splitext(value)[0])
        if len(set(text.values)) > 1:  # a mask's name is often the image's with another beginning or end
            head, tail = _shared_start(text.values), _shared_start([value[::-1] for value in text.values])
            yield text.then(lambda value, head=head, tail=tail: value[head : len(value) - tail])  # type: ignore[misc]
    yield field.then(str.strip)
    for up in (2, 3):
        yield field.then(lambda value, up=up: value.replace("\\", "/").split("/")[-up])  # type: ignore[misc]
    for at in range(3):
        # A line of a list, as in "path label"; a folder named after the start of the name, as in ImageNet or by hash.
        yield field.then(lambda value, at=at: value.split()[at])  # type: ignore[misc]
        yield field.then(lambda value, at=at: value.split("_")[at])  # type: ignore[misc]
        yield field.then(lambda value, at=at: value[at] if len(value) > 8 else "")  # type: ignore[misc]
        yield field.then(lambda value, at=at: value[2 * at :][:2] if len(value) > 8 else "")  # type: ignore[misc]


def _number(plus: int, per: int, width: int, value: int) -> str:
    return f"{(value + plus) // per:0{width}d}"


def _shared_start(values: list[str]) -> int:
    """How many characters all begin with, up to the end of a word."""
    same = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*values, strict=False))
    return len(re.sub(r"[^\W_]*$", "", "".join(column[0] for column in same)))


def _template(fields: list[_Field], paths: list[str]) -> list[str | Getter] | None:
    """Read all the paths from left to right, taking the longest field that fits each, or a shared character."""
    fitting: dict[tuple[str, ...], _Field] = {}
    for field in fields:
        for text in filter(None, _texts(field, paths)):
            if all(value and value in path for value, path in zip(text.values, paths, strict=True)):
                fitting.setdefault(tuple(text.values), text)
    candidates = sorted(fitting.values(), key=lambda text: sum(map(len, text.values)))
    ends = tuple(map(len, paths))
    stack: list[tuple[tuple[int, ...], tuple[str | Getter, ...]]] = [((0,) * len(paths), ())]
    tried = set()
    while stack:
        at, parts = stack.pop()
        if at == ends:
            groups = itertools.groupby(parts, callable)
            merged = [part for is_field, group in groups for part in (group if is_field else ["".join(group)])]  # type: ignore[arg-type]
            return merged if any(map(callable, merged)) or len(paths) > 1 else None
        if at in tried:
            continue
        tried.add(at)
        following = {path[i : i + 1] for path, i in zip(paths, at, strict=True)}
        if len(following) == 1:
            stack.append((tuple(i + 1 for i in at), (*parts, following.pop())))
        for text in candidates:
            if all(map(str.startswith, paths, text.values, at)) and _is_plausible(text, paths[0], at[0]):
                stack.append((tuple(map(operator.add, at, map(len, text.values))), (*parts, text.get)))
    return None


def _is_plausible(text: _Field, path: str, at: int) -> bool:
    """A short value that is the same in every example may be in the path by chance."""
    value = text.values[0]
    if len(set(text.values)) > 1:
        return True
    edges = path[at - 1 : at] + path[at + len(value) :][:1]
    whole = not any(c.isdigit() if value.isdigit() else c.isalnum() for c in edges)
    return whole and (len(value) > 5 or path.replace("\\", "/").count("/", at) <= 1)

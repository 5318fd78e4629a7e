"""Finding each index's files without calling the data set.

A rule is a template of fixed text and fields. A field is a value that an index leads to inside the data set, such
as `samples[i][0]` or `images[ids[i]]["file_name"]`. Rules are fitted to the paths that samples were seen to read,
and fitted again when they turn out wrong. Objects are read through the built-in or library class that they
derive from, so no code of the user's runs.
"""

import array
import bisect
import contextlib
import itertools
import operator
import os
import pathlib
import re
import sys
import time
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import data

#: An index as each layer of a wrapped data set sees it.
Keys = tuple[Any, ...]
Getter = Callable[[Keys], Any]
Step = Callable[[Any], Any]

_MOST_FILES = 32  # of one sample, and so also the items of a row
_MOST_OBJECTS = 500
_MOST_FIELDS = 4000
_KEYS_CHECKED = 64  # to check them all would take seconds for a large table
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
        self._orders: dict[int, _Order] = {}  # by Subset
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
                    with contextlib.suppress(Exception):  # a guess must never fail a run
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
                layers.append(dataset)
                keys.append(index)
                dataset, index = self._inside(dataset, index)
        except Exception:  # for the data set to report
            pass
        return layers, tuple(keys)

    def _inside(self, dataset: Any, index: Any) -> tuple[Any, Any]:
        """The next layer, and the index as it sees it."""
        if issubclass(type(dataset), data.Subset):
            own = _own_dict(dataset)
            indices, order = dict.get(own, "indices"), self._orders.get(id(dataset))
            if order is None or order.indices is not indices:
                order = self._orders[id(dataset)] = _Order(indices, _indexer(indices))
            if order.look_up:
                return dict.get(own, "dataset"), order.look_up(_scalar(index))
        elif issubclass(type(dataset), data.ConcatDataset):
            own, index = _own_dict(dataset), _scalar(index)
            ends = _sequence(dict.get(own, "cumulative_sizes"))
            part = bisect.bisect_right(ends, index, key=_scalar)
            start = _scalar(ends[part - 1]) if part else 0
            return _sequence(dict.get(own, "datasets"))[part], index - start
        return self._wrapped(dataset), index

    def _wrapped(self, dataset: Any) -> Any:
        """The one data set inside a wrapper, which most likely gets the same index."""
        if id(dataset) not in self._inner:
            inner = {id(value): value for value in _attributes(dataset) if _is_a(value, data.Dataset)}
            self._inner[id(dataset)] = inner.popitem()[1] if len(inner) == 1 else None
        return self._inner[id(dataset)]


class _Order(NamedTuple):
    indices: Any
    look_up: Step | None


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

    def then(self, step: Step) -> "_Field | None":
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
        if key := index.then(_key):
            direct += _look_up([key], tables)
        direct += _scalars(index)
    # One look-up explains most data sets. Others keep a list of ids, and look each up in a table.
    return _template(direct, paths) or _template([*direct, *_look_up(direct, tables)], paths)


# Reading an object without running its code
#
# Nearly anything done to an object can reach a method of the user's. `isinstance` asks it for `__class__`, and to hash
# a class, compare it or get its attributes asks its metaclass. So does `issubclass`, but only with an abstract base.

_bases: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
_members: Callable[[type], dict[str, Any]] = vars(type)["__dict__"].__get__


def _is_a(value: Any, *kinds: Any) -> bool:
    return issubclass(type(value), kinds)


def _loaded(module: str, name: str) -> Any:
    """A class of an optional library. Until that is imported, nothing is an instance of it."""
    return getattr(sys.modules.get(module), name, ())


def _method(value: Any, name: str) -> Any:
    return next(_members(kind)[name] for kind in _bases(type(value)) if name in _members(kind))


def _is_built_in(value: Any, method: str) -> bool:
    return type(_method(value, method)) is types.WrapperDescriptorType


def _own_dict(value: Any) -> Any:
    for kind in _bases(type(value)):
        reader = _members(kind).get("__dict__")
        if type(reader) is types.GetSetDescriptorType or type(reader) is types.MemberDescriptorType:
            return reader.__get__(value)
    return {}


def _attribute_steps(value: Any) -> list[Step]:
    """A way to read each attribute that is stored, in this object and in others like it."""
    if _is_a(value, type, types.ModuleType, types.FunctionType, torch.nn.Module):
        return []
    steps: list[Step] = [partial(_stored, name) for name in dict.keys(_own_dict(value)) if type(name) is str]
    for members in map(_members, _bases(type(value))):
        if "__slots__" in members:
            steps += [slot.__get__ for slot in members.values() if type(slot) is types.MemberDescriptorType]
    return steps


def _stored(name: str, value: Any) -> Any:
    return dict.get(_own_dict(value), name)


def _attributes(value: Any) -> Iterator[Any]:
    for step in _attribute_steps(value):
        with contextlib.suppress(AttributeError):  # an empty slot
            yield step(value)


def _scalar(value: Any) -> Any:
    """The plain `str` or `int` that a value stands for. Raises TypeError if there is none."""
    kind = type(value)
    if kind is str or kind is int:
        return value
    if kind is pathlib.PosixPath or kind is pathlib.WindowsPath or kind is os.DirEntry:
        return os.fsdecode(value)
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, int):
        return int.__int__(value)
    if issubclass(kind, bytes):
        return os.fsdecode(bytes.__bytes__(value))
    if issubclass(kind, _loaded("numpy", "integer")) and type(kind) is type:  # numpy hashes the class
        return _loaded("numpy", "generic").__int__(value)
    if issubclass(kind, torch.Tensor) and not (tensor := _plain_tensor(value)).ndim:
        return int(tensor.item())
    if issubclass(kind, pathlib.PurePath) and _is_built_in(value, "__getattribute__"):
        return str(pathlib.PurePath(value))
    raise TypeError("neither a text nor a whole number")


def _key(index: Any) -> Any:
    return tuple(map(_scalar, tuple.__iter__(index))) if issubclass(type(index), tuple) else _scalar(index)


def _plain_tensor(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return value
    dispatches = _method(value, "__torch_dispatch__") is not torch.Tensor.__torch_dispatch__
    if dispatches or not _is_built_in(value, "__getattribute__"):
        raise TypeError("only its own code can read this tensor")
    return torch.Tensor.as_subclass(value, torch.Tensor)


def _is_from_pandas(kind: type) -> bool:
    module = _members(kind).get("__module__")
    return type(module) is str and module.partition(".")[0] == "pandas"


def _plain_pandas(value: Any) -> Any:
    """The same data under pandas' own class."""
    kind = next(filter(_is_from_pandas, _bases(type(value))))
    if kind is type(value):
        return value
    twin: Any = object.__new__(kind)
    vars(twin).update(dict.items(_own_dict(value)))
    return twin


class _Items:
    """A sequence as its built-in base class sees it."""

    def __init__(self, base: Any, value: Any) -> None:
        self._base, self._value = base, value

    def __len__(self) -> Any:
        return self._base.__len__(self._value)

    def __getitem__(self, at: int) -> Any:
        return self._base.__getitem__(self._value, at)


def _sequence(value: Any) -> Any:
    """The same items in something that is safe to index and measure, or None."""
    kind = type(value)
    if kind is list or kind is tuple or kind is range:
        return value
    if issubclass(kind, ndarray := _loaded("numpy", "ndarray")):
        plain = value if kind is ndarray else ndarray.view(value, type=ndarray)
        return plain if plain.ndim else None
    for base in (tuple, list, deque, array.array):
        if issubclass(kind, base):
            return _Items(base, value)
    if issubclass(kind, torch.Tensor):
        plain = _plain_tensor(value)
        return plain if plain.ndim and plain.is_cpu else None
    return _plain_pandas(value) if issubclass(kind, _loaded("pandas", "Index")) else None


def _have_built_in(keys: Iterable[Any], method: str) -> bool:
    return all(_is_built_in(key, method) for key in itertools.islice(keys, _KEYS_CHECKED))


def _indexer(value: Any) -> Step | None:
    """A look-up by a plain key. It compares that with the stored keys, and pandas also hashes those."""
    if (items := _sequence(value)) is not None:
        return lambda key: items[operator.index(key)]
    if _is_a(value, dict) and _have_built_in(dict.keys(value), "__eq__"):
        return partial(dict.get, value)  # adds nothing to a defaultdict
    if _is_a(value, _loaded("pandas", "Series")):
        column = _plain_pandas(value)
        labels = column.index
        if labels.dtype != object or (_have_built_in(labels, "__eq__") and _have_built_in(labels, "__hash__")):
            return partial(operator.getitem, column.at)
    return None


# What an index leads to


def _tables(layers: list[Any]) -> list[Step]:
    """A look-up for each sequence, column and dict that lies within three steps of the data set."""
    tables: list[Callable[..., Any]] = []
    lists: list[list[Any]] = []
    seen: set[int] = set()
    todo = deque((layer, 0) for layer in reversed(layers))
    while todo and len(seen) < _MOST_OBJECTS:
        value, depth = todo.popleft()
        if id(value) in seen or _is_a(value, types.NoneType, str, bytes, int, float, pathlib.PurePath):
            continue
        seen.add(id(value))
        if type(value) is list and value:
            lists.append(value)
        with contextlib.suppress(Exception):  # one odd object must not hide the others
            tables += _tables_of(value)
            todo += [(item, depth + 1) for item in _contents(value) if depth < 3]
    # A data set may repeat its files: all over again, or each in a row, as for an image with five captions.
    longest = max(map(len, lists), default=0)
    for items in lists:
        tables.append(lambda key, items=items: items[operator.index(key) % len(items)])
        if _MOST_FILES < len(items) < longest and not longest % len(items):
            tables.append(lambda key, items=items: items[key // (longest // len(items))])
    return tables


def _tables_of(value: Any) -> Iterator[Callable[..., Any]]:
    if _is_a(value, _loaded("pandas", "DataFrame"), _loaded("pandas", "Series")):
        # A new frame has no `attrs`, which pandas would copy for each column.
        frame = _loaded("pandas", "DataFrame")(_plain_pandas(value), copy=False)
        is_numbered = _is_a(frame.index, _loaded("pandas", "RangeIndex")) and not frame.index.start
        for _, column in itertools.islice(frame.items(), 64):
            if _is_from_pandas(type(column.array)):
                yield lambda key, cells=column.array: cells[operator.index(key)]
                if not is_numbered and (by_label := _indexer(column)):
                    yield by_label
        value = frame.index
    if indexer := _indexer(value):
        yield indexer
        if _is_a(value, dict):  # as JSON gives numbers back
            yield lambda key: indexer(str(key))


def _contents(value: Any) -> Iterable[Any]:
    """What may be a table, or lead to one. The items of a long container are rows."""
    if _is_a(value, dict):
        return dict.values(value) if dict.__len__(value) <= _MOST_FILES else ()
    if _is_a(value, list, tuple):
        items = _sequence(value)
        return items if len(items) <= _MOST_FILES else ()
    if _sequence(value) is not None or _is_a(value, _loaded("pandas", "DataFrame"), _loaded("pandas", "Series")):
        return ()
    return _attributes(value)


def _look_up(keys: list[_Field], tables: list[Step]) -> list[_Field]:
    rows = (key.then(table) for key in keys[:64] for table in tables)
    return list(itertools.islice((field for row in rows for field in _scalars(row)), _MOST_FIELDS))


def _scalars(field: _Field | None, depth: int = 0) -> Iterator[_Field]:
    """The texts and whole numbers inside a row."""
    if field is None:
        return
    if scalar := field.then(_scalar):
        if len(set(map(type, scalar.values))) == 1:
            yield scalar
    elif depth < 3:
        with contextlib.suppress(Exception):  # one odd row must not hide the others
            for step in _steps_into(field.values[-1]):
                yield from _scalars(field.then(step), depth + 1)


def _steps_into(row: Any) -> list[Step]:
    """A way to each part of a row. They are taken on other rows too, which may be anything."""
    if _is_a(row, dict):
        keys = list(itertools.islice(dict.keys(row), 2 * _MOST_FILES))
        if all(type(key) is str or type(key) is int for key in keys):
            return [partial(_by_key, key) for key in keys]
        return [partial(_nth_value, at) for at in range(len(keys))]
    if _is_a(row, record := _loaded("numpy", "void")):
        return [partial(_by_name, record, name) for name in record.dtype.__get__(row).names or ()]
    if (items := _sequence(row)) is not None:
        count = min(len(items), _MOST_FILES) if getattr(items, "ndim", 1) == 1 else 0
        return [partial(_nth_item, at) for at in range(count)]
    return [] if _is_a(row, data.Dataset) else _attribute_steps(row)


def _by_key(key: str | int, row: Any) -> Any:
    return dict.get(row, key)


def _by_name(record: Any, name: str, row: Any) -> Any:
    return record.__getitem__(row, name)


def _nth_value(at: int, row: Any) -> Any:
    return list(dict.values(row))[at]


def _nth_item(at: int, row: Any) -> Any:
    return _sequence(row)[at]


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

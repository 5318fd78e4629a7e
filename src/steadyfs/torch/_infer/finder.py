"""The rules from an index to its files, and when they are fitted, trusted and dropped."""

import bisect
import contextlib
import operator
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

from torch.utils import data

from .fields import MOST_FILES, Field, Keys, find_tables, look_up, scalars_in
from .objects import Step, as_key, as_scalar, as_sequence, attribute_values, indexer_of, is_a, own_dict
from .templates import Part, fit_template

_MOST_LAYERS = 16
_EXAMPLES = 6
_RECENT_EXAMPLES = 3
_EAGER_FITS = 8  # after these, each further one waits for twice as many wrong guesses
#: Searching may take this many seconds, and this share of the time after them.
_FIRST_SECONDS = 1.0
_SHARE = 0.02


class _Example(NamedTuple):
    keys: Keys
    path: str


class _SubsetIndices(NamedTuple):
    indices: Any
    look_up: Step | None


class PathFinder:
    """Learns from the files that samples read to predict those of other samples.

    A layer is the data set or one that it wraps, as a Subset does. Rules belong to the innermost layer.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.has_rules = False
        #: Whether some rule has predicted a file that was then read.
        self.is_proven = False
        self._rules: dict[int, dict[int, _Rule]] = defaultdict(dict)  # by innermost layer, and by order of reading
        self._inner: dict[int, Any] = {}  # by wrapper
        self._subsets: dict[int, _SubsetIndices] = {}
        self._unpredicted = 0
        self._began = time.monotonic()
        self._seconds_searched = 0.0

    @property
    def is_lost(self) -> bool:
        """Whether so many files went unpredicted that a rule is unlikely to turn up."""
        return self._unpredicted > 2 * _EAGER_FITS

    def predict(self, index: Any) -> list[str]:
        layers, keys = self._unwrap(index)
        rules = self._rules[id(layers[-1])]
        return [path for rule in rules.values() if (path := rule.path(keys))]

    def observe(self, index: Any, paths: list[str]) -> bool:
        """Check the rules against what a sample read. True if the predictions should be made again."""
        layers, keys = self._unwrap(index)
        rules = self._rules[id(layers[-1])]
        changed = False
        expected = set()
        for rule in rules.values():
            predicted = rule.path(keys)
            if predicted:
                expected.add(predicted)
                changed |= rule.score(predicted in paths)
        for position, path in enumerate(paths[:MOST_FILES]):
            if path not in expected:
                expected.add(path)
                self._unpredicted += 1
                changed |= self._search(rules, position, layers, _Example(keys, path))
        if changed:
            fitted = [rule for group in self._rules.values() for rule in group.values() if rule.parts]
            self.has_rules = bool(fitted)
            self.is_proven = any(rule.right for rule in fitted)
        return changed

    def _search(self, rules: dict[int, _Rule], position: int, layers: list[Any], example: _Example) -> bool:
        """True if there was time to look for a rule, and one was found."""
        now = time.monotonic()
        if self._seconds_searched >= _FIRST_SECONDS + _SHARE * (now - self._began):
            return False
        found = False
        with contextlib.suppress(Exception):  # a guess must never fail a run
            found = rules.setdefault(position, _Rule()).learn(layers, example)
        self._seconds_searched += time.monotonic() - now
        return found

    def _unwrap(self, index: Any) -> tuple[list[Any], Keys]:
        dataset: Any = self.dataset
        layers: list[Any] = []
        keys = []
        try:
            while dataset is not None and len(layers) < _MOST_LAYERS:
                layers.append(dataset)
                keys.append(index)
                dataset, index = self._inside(dataset, index)
        except Exception:  # for the data set to report
            pass
        return layers, tuple(keys)

    def _inside(self, dataset: Any, index: Any) -> tuple[Any, Any]:
        """The next layer, and the index as it sees it."""
        if issubclass(type(dataset), data.Subset):
            own = own_dict(dataset)
            indices = dict.get(own, "indices")
            subset = self._subsets.get(id(dataset))
            if subset is None or subset.indices is not indices:
                subset = _SubsetIndices(indices, indexer_of(indices))
                self._subsets[id(dataset)] = subset
            if subset.look_up:
                return dict.get(own, "dataset"), subset.look_up(as_scalar(index))
        elif issubclass(type(dataset), data.ConcatDataset):
            own = own_dict(dataset)
            index = as_scalar(index)
            ends = as_sequence(dict.get(own, "cumulative_sizes"))
            part = bisect.bisect_right(ends, index, key=as_scalar)
            start = as_scalar(ends[part - 1]) if part else 0
            return as_sequence(dict.get(own, "datasets"))[part], index - start
        return self._wrapped(dataset), index

    def _wrapped(self, dataset: Any) -> Any:
        """The one data set inside a wrapper, which most likely gets the same index."""
        if id(dataset) not in self._inner:
            inner = {id(value): value for value in attribute_values(dataset) if is_a(value, data.Dataset)}
            self._inner[id(dataset)] = inner.popitem()[1] if len(inner) == 1 else None
        return self._inner[id(dataset)]


class _Rule:
    """The template for one of a sample's files, and how often it has been right."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.right = 0
        self._wrong = 0
        self._unpredicted = 0
        self._examples: deque[_Example] = deque(maxlen=_EXAMPLES)

    def path(self, keys: Keys) -> str | None:
        try:
            return "".join([part if isinstance(part, str) else part(keys) for part in self.parts])
        except Exception:  # this sample's row has another shape; a guess must never fail a run
            return None

    def score(self, right: bool) -> bool:
        """True when the rule is first proven, or dropped for being mostly wrong."""
        if right:
            self.right += 1
        else:
            self._wrong += 1
        if self._wrong > 4 + self.right:
            self.parts = []
        return not self.parts or (right and self.right == 1)

    def learn(self, layers: list[Any], example: _Example) -> bool:
        """Take in a file that was not predicted. True if that gives a new template."""
        self._examples.append(example)
        self._unpredicted += 1
        is_power_of_two = self._unpredicted.bit_count() == 1
        if self._unpredicted > _EAGER_FITS and not is_power_of_two:
            return False
        examples = list(self._examples)
        parts = _fit(layers, examples)
        # The oldest examples may be from before the data set changed. A rule that serves well needs them all beaten.
        serves_well = self.right > 4 * self._wrong + 4
        if not parts and not serves_well and len(examples) > _RECENT_EXAMPLES:
            parts = _fit(layers, examples[-_RECENT_EXAMPLES:])
        if not parts:
            return False
        self.parts = parts
        self.right = 0
        self._wrong = 0
        return True


def _fit(layers: list[Any], examples: list[_Example]) -> list[Part] | None:
    paths = [example.path for example in examples]
    tables = find_tables(layers)
    shared_layers = min(len(example.keys) for example in examples)
    direct: list[Field] = []
    for layer in reversed(range(shared_layers)):
        index = Field(operator.itemgetter(layer), [example.keys[layer] for example in examples])
        key = index.then(as_key)
        if key:
            direct += look_up([key], tables)
        direct += scalars_in(index)
    # One look-up explains most data sets. Others keep a list of ids, and look each up in a table.
    return fit_template(direct, paths) or fit_template([*direct, *look_up(direct, tables)], paths)

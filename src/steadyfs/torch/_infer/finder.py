"""The rules from an index to its files, and when they are fitted, trusted and dropped."""

import contextlib
import operator
import os
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

from .._given import given_paths
from .fields import MOST_FILES, Field, Keys, find_tables, look_up, scalars_in
from .layers import Layers, gives_paths
from .objects import as_key
from .templates import Part, fit_template

_EXAMPLES = 6
_RECENT_EXAMPLES = 3
_WRONG_ALLOWED = 4  # guesses, beyond as many as were right
_EAGER_FITS = 8  # after these, each further one waits for twice as many wrong guesses
#: Searching may take this many seconds, and this share of the time after them.
_FIRST_SECONDS = 1.0
_SHARE = 0.02


class _Example(NamedTuple):
    keys: Keys
    path: str


class PathFinder:
    """Learns from the files that samples read to predict those of other samples.

    Rules belong to the innermost layer. They are sought only for files that no `steadyfs_paths` names.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.layers = Layers(dataset)
        self._given = {id(layer): _GivenRule(layer) for layer in self.layers.all() if gives_paths(layer)}
        self.has_rules = bool(self._given)
        #: Whether some rule has predicted a file that was then read.
        self.is_proven = bool(self._given)
        self._rules: dict[int, dict[int, _Rule]] = defaultdict(dict)  # by innermost layer, and by order of reading
        self._unpredicted = 0
        self._began = time.monotonic()
        self._seconds_searched = 0.0

    @property
    def is_lost(self) -> bool:
        """Whether so many files went unpredicted that a rule is unlikely to turn up."""
        return self._unpredicted > 2 * _EAGER_FITS

    def predict(self, index: Any) -> list[str]:
        layers, keys = self.layers.unwrap(index)
        rules = self._rules[id(layers[-1])]
        paths = [path for rule in rules.values() if (path := rule.path(keys))]
        given, key = self._given_rule(layers, keys)
        return list(dict.fromkeys(given.paths(key) + paths)) if given else paths

    def observe(self, index: Any, paths: list[str]) -> bool:
        """Check the rules against what a sample read. True if the predictions should be made again."""
        layers, keys = self.layers.unwrap(index)
        rules = self._rules[id(layers[-1])]
        changed = False
        expected: set[str] = set()
        given, key = self._given_rule(layers, keys)
        if given and paths:
            expected.update(given.paths(key))
            changed |= given.score(expected, paths)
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
            self.has_rules = bool(fitted or self._given)
            self.is_proven = bool(self._given) or any(rule.right for rule in fitted)
        return changed

    def _given_rule(self, layers: list[Any], keys: Keys) -> tuple[_GivenRule | None, Any]:
        """That of the outermost layer that has one, and the index as that layer sees it."""
        if self._given:
            for layer, key in zip(layers, keys, strict=True):
                if rule := self._given.get(id(layer)):
                    return rule, key
        return None, None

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


class _GivenRule:
    """A data set's `steadyfs_paths`. It is mostly wrong if a wrapper changes the index, and is then dropped."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._credit = _WRONG_ALLOWED

    def paths(self, key: Any) -> list[str]:
        if self._credit < 0:
            return []
        return given_paths(lambda index: self._dataset.steadyfs_paths(index), key, "steadyfs_paths")

    def score(self, given: set[str], read: list[str]) -> bool:
        """True when it is dropped. Only names are compared, since a folder can be spelled in many ways."""
        if not given:
            return False
        names = set(map(os.path.basename, given))
        self._credit += -1 if names.isdisjoint(map(os.path.basename, read)) else 1
        return self._credit < 0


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
        if self._wrong > _WRONG_ALLOWED + self.right:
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

"""The loader finds each index's files by itself."""

import collections
import dataclasses
import enum
import os
import random
import time
import types
from pathlib import Path

import pytest

pytest.importorskip("torch")
pandas = pytest.importorskip("pandas")

import numpy
import torch
from torch.utils import data

import steadyfs
from steadyfs.torch import DataLoader
from steadyfs.torch._infer import PathFinder

from .datasets import Shaped
from .support import write

N = 120
RNG = random.Random(0)
IDS = RNG.sample(range(1, 3000), N)
CLASSES = [f"n{RNG.randrange(5):02d}" for _ in range(N)]
STEMS = [f"img_{RNG.getrandbits(32):08x}" for _ in range(N)]
NAMES = [f"{label}/{stem}.jpg" for label, stem in zip(CLASSES, STEMS, strict=True)]
Row = collections.namedtuple("Row", "label path")


@dataclasses.dataclass(slots=True)
class Record:
    label: int
    file: Path


class Fields:
    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


class Wrapper(data.Dataset):
    def __init__(self, inner, order=None):
        self.inner, self.order = inner, order

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index if self.order is None else self.order[index]]


def shapes(root):
    full = [f"{root}/{name}" for name in NAMES]
    frame = pandas.DataFrame({"label": CLASSES, "id": IDS, "stem": STEMS})
    shuffled = frame.sample(frac=1, random_state=0)

    def listed(paths=full):
        return Shaped(len(paths), lambda s, i: s.paths[i], paths=paths)

    def shape(files, **attributes):
        return Shaped(N, files, root=root, **attributes)

    return {
        "paths": listed(),
        "Path objects": listed([Path(path) for path in full]),
        "tuples": shape(lambda s, i: s.samples[i][0], samples=list(zip(full, range(N), strict=True)), targets=IDS),
        "named tuples": shape(lambda s, i: s.rows[i].path, rows=[Row(0, path) for path in full]),
        "dicts": shape(lambda s, i: s.rows[i]["image"]["file"], rows=[{"id": 1, "image": {"file": p}} for p in full]),
        "records": shape(lambda s, i: s.rows[i].file, rows=[Record(0, Path(path)) for path in full]),
        "records with __getattr__": shape(lambda s, i: s.rows[i].file, rows=[Fields(file=path) for path in full]),
        "root and name": shape(lambda s, i: os.path.join(s.root, s.names[i]), names=NAMES),
        "lines of a list": shape(lambda s, i: f"{s.root}/{s.lines[i].split()[0]}", lines=[f"{n} 3\n" for n in NAMES]),
        "padded id": shape(lambda s, i: f"{s.root}/2017/{s.ids[i]:012d}.jpg", ids=IDS),
        "plain id": shape(lambda s, i: f"{s.root}/{s.ids[i]}.jpg", ids=torch.tensor(IDS)),
        "the index itself": shape(lambda s, i: f"{s.root}/frame{i + 1:05d}.png"),
        "an offset": shape(lambda s, i: f"{s.root}/{i + 5000:06d}.png"),
        "a hundred to a folder": shape(lambda s, i: f"{s.root}/{s.ids[i] // 100:03d}/{s.ids[i]}.jpg", ids=IDS),
        "folders from a hash": shape(
            lambda s, i: f"{s.root}/{s.keys[i][:2]}/{s.keys[i][2:4]}/{s.keys[i]}.jpg", keys=[s[4:] * 2 for s in STEMS]
        ),
        "keys from JSON": shape(lambda s, i: s.rows[str(i)], rows={str(n): path for n, path in enumerate(full)}),
        "pandas": shape(lambda s, i: f"{s.root}/{s.frame.iloc[i].label}/{s.frame.iloc[i].stem}.jpg", frame=shuffled),
        "pandas by label": shape(lambda s, i: f"{s.root}/{s.frame.loc[i, 'id']}.jpg", frame=shuffled),
        "pandas index": shape(lambda s, i: f"{s.root}/{s.frame.index[i]}.jpg", frame=frame.set_index("stem")),
        "folder from the name": shape(
            lambda s, i: f"{s.root}/{s.names[i][:3]}/{s.names[i]}", names=[n.replace("/", "_") for n in NAMES]
        ),
        "repeated": shape(lambda s, i: s.paths[i % 117], paths=full[:117]),
        "beside odd columns": shape(lambda s, i: s.paths[i], weights=torch.full([N], torch.inf), paths=full),
        "numpy": shape(lambda s, i: s.paths[i], paths=numpy.array(full)),
        "numpy bytes": shape(
            lambda s, i: f"{s.root}/{s.table[i, 1].decode()}", table=numpy.array([CLASSES, NAMES], "S").T
        ),
        "numpy records": shape(lambda s, i: f"{s.root}/{s.rows[i]['stem']}.jpg", rows=frame.to_records()),
        "one object down": shape(lambda s, i: s.parser.files[i], parser=types.SimpleNamespace(files=full)),
        "dict of lists": shape(lambda s, i: s.split["train"][i], split={"val": full[::-1], "train": full}),
        "ids and a table": shape(
            lambda s, i: f"{s.root}/{s.coco.images[s.ids[i]]['file_name']}",
            ids=IDS,
            coco=types.SimpleNamespace(images={key: {"file_name": name} for key, name in zip(IDS, NAMES, strict=True)}),
        ),
        "image and mask": shape(
            lambda s, i: [s.paths[i], s.paths[i].replace("/n0", "/masks/n0")[:-4] + ".png"], paths=full
        ),
        "another ending": shape(
            lambda s, i: [s.paths[i], s.paths[i].replace("_left.png", "_labels.png")],
            paths=[f"{root}/{stem}_left.png" for stem in STEMS],
        ),
        "frames": shape(
            lambda s, i: s.clips[i], clips=[[f"{p}.{k}" for k in range(2 + n % 2)] for n, p in enumerate(full)]
        ),
        "subset": data.random_split(listed(), [100, 20], torch.Generator().manual_seed(0))[0],
        "concatenation": data.ConcatDataset([listed(full[:50]), data.Subset(listed(), range(50, N))]),
        "wrapper": Wrapper(data.ConcatDataset([listed(full[:50]), listed(full[50:])])),
        "wrapper with an order": Wrapper(listed(), random.Random(1).sample(range(N), N)),
    }


@pytest.mark.parametrize("shape", shapes(""))
def test_nearly_every_file_is_read_ahead(cached, monkeypatch, shape):
    dataset, asked = shapes(cached.as_posix())[shape], []
    with monkeypatch.context() as patch:
        patch.setattr(steadyfs, "read_bytes", lambda path: asked.append(path) or os.fsencode(path))
        expected = [dataset[index] for index in range(len(dataset))]
    for path in asked:
        write(Path(path), os.fsencode(path))
    loader = DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0), collate_fn=list)
    assert sorted(sample for batch in loader for sample in batch) == sorted(expected)
    assert steadyfs.stats()["read_ahead"] >= 0.93 * len(asked)


def test_a_rule_that_goes_wrong_costs_only_fetches_and_is_replaced(cached):
    first, second = ([write(cached / f"{stem}{end}", end.encode()) for stem in STEMS] for end in ("", ".b"))
    dataset = Shaped(N, lambda s, i: (s.first if i < 40 else s.second)[i], first=first, second=second[::-1])
    assert list(DataLoader(dataset, None)) == [b""] * 40 + [b".b"] * 80
    assert steadyfs.stats()["read_ahead"] >= N - 20


def test_a_random_partner_does_not_spoil_the_rule_for_the_sample_itself(cached):
    paths = [write(cached / stem, b"x") for stem in STEMS]
    partners = [write(cached / f"other{number}", b"y") for number in range(N)]
    rng = random.Random(0)
    dataset = Shaped(N, lambda s, i: [s.paths[i], rng.choice(partners)], paths=paths)
    assert list(DataLoader(dataset, None)) == [b"xy"] * N
    assert steadyfs.stats()["read_ahead"] >= N - 5


HOOKS = """
    __getattr__ __getattribute__ __getitem__ __len__ __iter__ __contains__ __bool__ __hash__ __eq__ __lt__
    __gt__ __index__ __int__ __add__ __rsub__ __mod__ __str__ __format__ __fspath__ __missing__ __array_finalize__
    __deepcopy__ items keys values get decode split
"""


class Spy:
    """Makes subclasses that work as their bases do, and record each call of their code."""

    def __init__(self):
        self.calls = []

    def hook(self, base, name):
        def hook(*args, **options):
            self.calls.append(f"{base.__name__}.{name}")
            if not hasattr(base, name):
                raise (KeyError if name == "__missing__" else AttributeError)(name)
            return getattr(base, name)(*args, **options)

        return hook

    def on(self, base, *properties, **members):
        metaclass = type(base)
        hooks = {name: self.hook(metaclass, name) for name in ("__getattribute__", "__hash__", "__eq__")}
        for name in HOOKS.split():
            if hasattr(base, name) or name in ("__getattr__", "__missing__", "__fspath__", "__index__"):
                members.setdefault(name, self.hook(base, name))
        for name in properties:
            members[name] = property(lambda _, name=name: self.calls.append(name))
        members["__class__"] = property(lambda it: self.calls.append("__class__") or type(it))
        return type("Meta", (metaclass,), hooks)("Spied", (base,), members)

    def holder(self, **attributes):
        return self.on(types.SimpleNamespace)(**attributes)

    def slotted(self, paths):
        kind = self.on(Record, __slots__=("empty",))
        return [kind(0, path) for path in paths]

    def tensor_class(self, **members):
        def torch_function(kind, function, kinds, args=(), options=None):
            self.calls.append("__torch_function__")
            return torch.Tensor.__torch_function__(function, (), args, options)

        return self.on(torch.Tensor, __torch_function__=classmethod(torch_function), **members)

    def tensors(self, *values):
        kind = self.tensor_class(__getattribute__=object.__getattribute__)
        return [torch.tensor(value).as_subclass(kind) for value in values]

    def dispatching_tensor(self):
        dispatch = classmethod(lambda *args: self.calls.append("__torch_dispatch__"))
        kind = self.tensor_class(__getattribute__=object.__getattribute__, __torch_dispatch__=dispatch)
        return torch.Tensor._make_wrapper_subclass(kind, [N])

    def frame(self, **columns):
        frame = self.on(pandas.DataFrame)(columns)
        frame.attrs["note"] = self.on(object, __deepcopy__=self.hook(object, "__deepcopy__"))()
        return frame


NUMBERS = random.Random(0).sample(range(1000, 9999), N)
PATHS = [f"/data/{number}.jpg" for number in NUMBERS]
FILES = Shaped(N, None, paths=PATHS)
Column = enum.Enum("Column", "PATH")
#: Each gives the attribute that leads from an index to its path.
SPIED = {
    "list": lambda spy: spy.on(list)(PATHS),
    "tuple": lambda spy: spy.on(tuple)(PATHS),
    "dict": lambda spy: spy.on(dict)(enumerate(PATHS)),
    "short list": lambda spy: spy.on(list)([PATHS]),
    "short dict": lambda spy: spy.on(dict)(train=PATHS),
    "object": lambda spy: spy.holder(paths=PATHS),
    "list rows": lambda spy: list(map(spy.on(list), zip(PATHS))),
    "named tuple rows": lambda spy: list(map(spy.on(Row), NUMBERS, PATHS, strict=False)),
    "dict rows": lambda spy: list(map(spy.on(dict), ({"path": path} for path in PATHS))),
    "rows with the user's keys": lambda spy: [{key: path} for key in [spy.on(str)("path")] for path in PATHS],
    "rows with enum keys": lambda spy: [{Column.PATH: path} for path in PATHS],
    "object rows": lambda spy: [kind(path=path) for kind in [spy.on(types.SimpleNamespace)] for path in PATHS],
    "slots": lambda spy: spy.slotted(PATHS),
    "str": lambda spy: list(map(spy.on(str), PATHS)),
    "bytes": lambda spy: list(map(spy.on(bytes), map(os.fsencode, PATHS))),
    "int": lambda spy: list(map(spy.on(int), NUMBERS)),
    "Path": lambda spy: list(map(spy.on(type(Path()), __getattribute__=object.__getattribute__), map(str, NUMBERS))),
    "ndarray": lambda spy: numpy.array([PATHS, PATHS]).T.view(spy.on(numpy.ndarray)),
    "Tensor": lambda spy: spy.tensors(NUMBERS)[0],
    "Tensor rows": lambda spy: spy.tensors(*NUMBERS),
    "DataFrame": lambda spy: spy.frame(path=PATHS),
    "Series": lambda spy: spy.on(pandas.Series)(PATHS),
}
#: These can be read only by their own code.
CLOSED = {
    "__dict__": lambda spy: [spy.on(object, "__dict__")()] * N,
    "Path": lambda spy: list(map(spy.on(type(Path())), PATHS)),
    "numpy int": lambda spy: list(map(spy.on(numpy.int64), NUMBERS)),
    "Tensor": lambda spy: torch.tensor(NUMBERS).as_subclass(spy.tensor_class()),
    "__torch_dispatch__": Spy.dispatching_tensor,
    "keys": lambda spy: dict.fromkeys(map(spy.on(int), range(N))),
    "labels": lambda spy: pandas.Series(0, pandas.Index(list(map(spy.on(int), range(N))), dtype=object)),
    "factory": lambda spy: collections.defaultdict(spy.hook(int, "__call__")),
}


def guesses(spy, dataset, indices=range(N)):
    """The paths foretold for all samples, after seeing what the first few read."""
    spy.calls.clear()
    finder = PathFinder(dataset)
    for index, path in zip(indices, PATHS[:6], strict=False):
        finder.observe(index, [path])
    found = [path for index in indices for path in finder.predict(index)]
    assert spy.calls == []
    return found


@pytest.mark.parametrize("kind", SPIED)
def test_the_search_runs_no_code_of_the_users_and_changes_nothing(kind):
    spy, counts = Spy(), collections.defaultdict(int)
    assert guesses(spy, spy.on(Shaped)(N, None, counts=counts, table=SPIED[kind](spy))) == PATHS
    assert not counts


@pytest.mark.parametrize("kind", CLOSED)
def test_what_only_the_users_code_can_read_is_passed_over(kind):
    spy = Spy()
    assert guesses(spy, Shaped(N, None, closed=CLOSED[kind](spy), paths=PATHS)) == PATHS


@pytest.mark.parametrize(
    "row", [lambda path: path, lambda path: (path,), lambda path: {"path": path}, lambda path: Record(0, path)]
)
def test_a_rule_runs_no_code_of_a_later_row_of_another_kind(row):
    spy = Spy()
    rows = [row(f"old/{number}.png") for number in NUMBERS[:-2]] + [spy.on(object)(), row(spy.on(object)())]
    assert guesses(spy, Shaped(N, None, rows=rows)) == PATHS[:-2]


ORDER = random.Random(1).sample(range(N), N)
ORDERS = {
    "list": lambda spy: spy.on(list)(ORDER),
    "items": lambda spy: list(map(spy.on(int), ORDER)),
    "UserList": lambda spy: spy.on(collections.UserList)(ORDER),
    "Tensor": lambda spy: spy.tensors(ORDER)[0],
    "Index": lambda spy: pandas.Index(ORDER),
    "Series": lambda spy: spy.on(pandas.Series)(ORDER),
}


@pytest.mark.parametrize("kind", ORDERS)
def test_a_subset_is_seen_through_without_its_code(kind):
    spy = Spy()
    inner = Shaped(N, None, paths=[PATHS[ORDER.index(at)] for at in range(N)])
    subset = spy.on(data.Subset, __getitems__=spy.hook(data.Subset, "__getitems__"))
    assert guesses(spy, subset(inner, ORDERS[kind](spy))) == PATHS


def test_a_subsets_indices_may_be_replaced():
    subset = data.Subset(FILES, list(range(N)))
    finder = PathFinder(subset)
    finder.observe(0, PATHS[:1])
    subset.indices = ORDER
    assert finder.predict(0) == [PATHS[ORDER[0]]]


def test_a_concatenation_is_seen_through_without_its_code():
    spy = Spy()
    both = spy.on(data.ConcatDataset)([FILES, FILES])
    both.datasets = spy.on(list)(both.datasets)
    both.cumulative_sizes = spy.on(list)(map(spy.on(int), both.cumulative_sizes))
    assert guesses(spy, both, range(N, 2 * N)) == PATHS


@pytest.mark.parametrize("dataset", [FILES, data.Subset(FILES, range(N)), data.ConcatDataset([FILES])])
def test_an_index_runs_no_code_and_raises_nothing(dataset):
    spy = Spy()
    odd = [spy.on(object)(), (spy.on(object)(),), torch.tensor(torch.inf), None]
    assert guesses(spy, dataset, [*map(spy.on(int), range(N)), *odd]) == PATHS
    assert guesses(spy, dataset, odd) == []


def test_a_search_that_fails_ends_no_run(cached, monkeypatch):
    paths = [write(cached / stem, b"x") for stem in STEMS[:4]]
    monkeypatch.setattr("steadyfs.torch._infer.finder._fit", lambda *args: 1 / 0)
    assert list(DataLoader(Shaped(4, lambda s, i: paths[i]), None)) == [b"x"] * 4


def test_an_image_with_several_captions(cached):
    paths = [write(cached / stem, b"x") for stem in STEMS]
    dataset = Shaped(5 * N, lambda s, i: s.paths[i // 5], paths=paths, captions=["text"] * 5 * N)
    assert list(DataLoader(dataset, None, sampler=random.Random(0).sample(range(0, 5 * N, 5), N))) == [b"x"] * N
    assert steadyfs.stats()["read_ahead"] >= N - 5


def test_a_search_that_finds_nothing_stops_when_its_time_is_up(cached, monkeypatch):
    paths, fits = [write(cached / stem, b"x") for stem in STEMS], []
    monkeypatch.setattr("steadyfs.torch._infer.finder._fit", lambda *args: fits.append(time.sleep(0.6)))
    assert list(DataLoader(Shaped(N, lambda s, i: paths[i]), None)) == [b"x"] * N
    assert len(fits) == 2


@pytest.mark.parametrize("writes", [False, True])
def test_a_sampler_that_cannot_be_seen_ahead_is_named_as_the_cause_of_waiting(mount, source, warned, writes):
    class Sampler:
        def __iter__(self):
            for index in range(40):
                if writes:
                    Path("progress").write_text(str(index))
                yield index

    paths = [mount.path / write(source / stem, b"x").name for stem in STEMS]
    mount.set(latency_us=15_000)
    assert len(list(DataLoader(Shaped(N, lambda s, i: s.paths[i], paths=paths), 2, sampler=Sampler()))) == 20
    assert ["iter(list(" in message for message in warned()] == [True] * writes

"""The loader finds each index's files by itself."""

import collections
import dataclasses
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


def test_the_search_runs_no_code_of_the_users_and_changes_nothing(cached):
    class Loud(list):
        def __getitem__(self, index):
            raise AssertionError("looked into")

        def __getattr__(self, name):
            raise AssertionError("looked into")

    paths = [write(cached / stem, b"x") for stem in STEMS]
    dataset = Shaped(N, lambda s, i: paths[i], loud=Loud(range(N)), counts=collections.defaultdict(int))
    assert list(DataLoader(dataset, None)) == [b"x"] * N
    assert not dataset.counts


def test_an_image_with_several_captions(cached):
    paths = [write(cached / stem, b"x") for stem in STEMS]
    dataset = Shaped(5 * N, lambda s, i: s.paths[i // 5], paths=paths, captions=["text"] * 5 * N)
    assert list(DataLoader(dataset, None, sampler=random.Random(0).sample(range(0, 5 * N, 5), N))) == [b"x"] * N
    assert steadyfs.stats()["read_ahead"] >= N - 5


def test_a_search_that_finds_nothing_stops_when_its_time_is_up(cached, monkeypatch):
    paths, fits = [write(cached / stem, b"x") for stem in STEMS], []
    monkeypatch.setattr("steadyfs.torch._paths._fit", lambda *args: fits.append(time.sleep(0.6)))
    assert list(DataLoader(Shaped(N, lambda s, i: paths[i]), None)) == [b"x"] * N
    assert len(fits) == 2


@pytest.mark.parametrize("generator", [False, True])
def test_a_sampler_that_cannot_be_seen_ahead_is_named_as_the_cause_of_waiting(mount, source, warned, generator):
    class Sampler:
        def __iter__(self):
            return (index for index in range(40)) if generator else iter(range(40))

    paths = [mount.path / write(source / stem, b"x").name for stem in STEMS]
    mount.set(latency_us=15_000)
    assert len(list(DataLoader(Shaped(N, lambda s, i: s.paths[i], paths=paths), 2, sampler=Sampler()))) == 20
    assert ["iter(list(" in message for message in warned()] == [True] * generator

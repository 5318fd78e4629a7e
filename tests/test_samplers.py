"""Read-ahead across batches for any sampler and for StatefulDataLoader, with the run unchanged."""

import contextlib
import copy
import importlib
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import numpy
import psutil
from torch.distributed import all_reduce
from torch.utils import data

import steadyfs
from steadyfs._runtime import current_runtime
from steadyfs.torch import DataLoader
from steadyfs.torch._infer import PathFinder

from .datasets import Noisy, Shaped
from .support import flush, until, write

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux sees ahead in any sampler"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated"),
]
COUNT = 160
NAMES = [f"{random.Random(number).getrandbits(40):010x}.bin" for number in range(COUNT)]


@pytest.fixture
def paths(mount, source):
    for name in NAMES:
        write(source / name, name.encode())
    mount.set(latency_us=1000)
    return [str(mount.path / name) for name in NAMES]


@pytest.fixture
def local(paths, source):
    return [str(source / name) for name in NAMES]


@pytest.fixture
def forks(monkeypatch):
    """The processes that are forked to see ahead."""
    pids = []
    child = importlib.import_module("steadyfs.torch._forecast.child")
    fork = child._fork

    def counted(*args):
        pids.append(fork(*args))
        return pids[-1]

    monkeypatch.setattr(child, "_fork", counted)
    return pids


def seed():
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)


def random_states():
    return pickle.dumps((torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()))


def seeded_run(loader, batches=None):
    seed()
    return list(itertools.islice(loader, batches)), random_states()


def assert_gone(pids):
    assert pids
    until(lambda: not any(map(psutil.pid_exists, pids)))


class Drawn:
    """A sampler whose iterator is a generator."""

    def __init__(self, draws):
        self.draws = draws

    def __iter__(self):
        yield from self.draws()


class Rewinding:
    """It is its own iterator, and shuffles whenever it is asked for one."""

    def __iter__(self):
        self.left = random.sample(range(COUNT), COUNT)
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return [self.left.pop(), self.left.pop()]


def shuffled():
    return random.sample(range(COUNT), COUNT)


def as_it_goes(randrange):
    left = list(range(COUNT))
    while left:
        yield left.pop(int(randrange(len(left))))


def endless():
    order = shuffled()
    while True:
        yield from map(list, itertools.batched(order, 2, strict=True))


def sharded():
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    return shard(data.BatchSampler(data.RandomSampler(range(COUNT)), 4, False), 2, 1, split_batches=True)


def in_pairs(draws):
    return {"batch_size": 2, "sampler": Drawn(draws)}


SAMPLING = {
    "shuffles first": lambda: in_pairs(shuffled),
    "tensors": lambda: in_pairs(lambda: torch.randperm(COUNT)),
    "numpy's own generator": lambda: in_pairs(lambda: as_it_goes(numpy.random.default_rng(1).integers)),
    "endless": lambda: {"batch_sampler": Drawn(endless)},
    "its own iterator": lambda: {"batch_sampler": Rewinding()},
    "Accelerate's shard": lambda: {"batch_sampler": sharded()},
}


@pytest.mark.parametrize(
    ("sampling", "workers"), [*((name, 0) for name in SAMPLING), ("endless", 2), ("Accelerate's shard", 2)]
)
def test_any_sampler_is_read_ahead_with_the_run_unchanged(paths, local, forks, sampling, workers):
    def run(kind, files):
        loader = kind(Noisy(files), num_workers=workers, collate_fn=list, **SAMPLING[sampling]())
        return seeded_run(loader, COUNT // 2)

    batches, states = run(DataLoader, paths)
    assert (batches, states) == run(data.DataLoader, local)
    assert steadyfs.stats()["read_ahead"] >= 0.9 * 2 * len(batches)
    assert len(forks) == 1
    assert_gone(forks)


@pytest.mark.parametrize("randrange", [random.randrange, numpy.random.randint, lambda end: torch.randint(end, ())])
def test_a_sampler_that_alone_uses_a_global_generator_is_guessed_right(paths, forks, randrange):
    list(DataLoader(Shaped(COUNT, lambda s, i: s.paths[i], paths=paths), **in_pairs(lambda: as_it_goes(randrange))))
    assert steadyfs.stats()["read_ahead"] >= 0.9 * COUNT
    assert len(forks) == 1


def test_a_sampler_that_is_always_guessed_wrong_costs_only_a_few_forks(paths, local, forks):
    def run(kind, files):
        return seeded_run(kind(Noisy(files), collate_fn=list, **in_pairs(lambda: as_it_goes(random.randrange))))

    assert run(DataLoader, paths) == run(data.DataLoader, local)
    assert 1 < len(forks) <= 4
    assert_gone(forks)


def test_a_wrong_guess_is_replaced_and_its_hints_are_dropped(paths, forks):
    order = list(range(100))
    loader = DataLoader(Noisy(paths), collate_fn=list, **in_pairs(lambda: order))
    batches = iter(loader)
    until(lambda: next(batches) and steadyfs.stats()["bytes_from_source"] >= 100 * len(NAMES[0]))
    order[:] = [*range(100, 160)]
    ahead_before = steadyfs.stats()["read_ahead"]
    next(batches)
    until(lambda: current_runtime().files.read_ahead.bytes_held < 60 * len(NAMES[0]))
    rest = list(batches)
    assert steadyfs.stats()["read_ahead"] - ahead_before >= 0.9 * 2 * len(rest) > 0
    assert len(forks) == 2


def with_effect(effect):
    """A sampler that has the effect once, half way."""

    def draws():
        for index in range(40):
            if index == 20:
                effect()
            yield index

    return in_pairs(draws)


def append_to(path):
    with open(path, "a") as file:
        file.write("x")


@pytest.mark.parametrize("kind", ["opened", "open", "printed", "program", "signal"])
def test_a_sampler_writes_as_often_as_plainly(paths, forks, capfd, request, kind):
    log = Path("log")
    previous = signal.signal(signal.SIGUSR1, lambda *_: append_to(log))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous))
    me = os.getpid()
    with open(log, "ab", buffering=0) as file:
        effects = {
            "opened": lambda: append_to(log),
            "open": lambda: file.write(b"x"),
            "printed": lambda: os.write(1, b"x"),
            "program": lambda: subprocess.run(["sh", "-c", "printf x >> log"], check=True),
            "signal": lambda: os.kill(me, signal.SIGUSR1),
        }
        assert len(list(DataLoader(Noisy(paths), **with_effect(effects[kind])))) == 20
    assert_gone(forks)
    assert log.read_text() + capfd.readouterr().out == "x"


@pytest.mark.parametrize(
    "effect",
    [lambda: os.remove("old"), lambda: os.rename("old", "new"), lambda: os.mkdir("new"), lambda: os.mkfifo("new")],
)
def test_a_sampler_changes_names_only_once(paths, forks, effect):
    Path("old").touch()
    assert len(list(DataLoader(Noisy(paths), **with_effect(effect)))) == 20
    assert_gone(forks)


@pytest.mark.parametrize("kind", ["value", "tensor"])
def test_a_sampler_counts_in_shared_memory_as_often_as_plainly(paths, forks, kind):
    value = multiprocessing.Value("i", 0)
    tensor = torch.zeros(()).share_memory_()

    def count():
        with value.get_lock():
            value.value += 1

    list(DataLoader(Noisy(paths), **with_effect(count if kind == "value" else lambda: tensor.add_(1))))
    assert_gone(forks)
    assert value.value + tensor.item() == 1
    assert steadyfs.stats()["read_ahead"] >= 36


def test_a_sampler_calls_a_collective_as_often_as_plainly(paths, forks, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        batches = iter(DataLoader(Noisy(paths), **with_effect(lambda: all_reduce(torch.ones(1)))))
        list(itertools.islice(batches, 2))
        until(lambda: psutil.Process(forks[0]).status() == psutil.STATUS_ZOMBIE)  # and not waiting for an answer
        assert len(list(batches)) == 18
        assert torch.distributed.group.WORLD._get_sequence_number_for_group() == 1
    finally:
        torch.distributed.destroy_process_group()


def test_another_threads_random_numbers_are_untouched(paths, forks):
    def numbers():
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    def draw_until_done():
        while not done.wait(0.0005):
            drawn.append(numbers())

    drawn = []
    done = threading.Event()
    own = random.Random(1)
    loader = DataLoader(
        Shaped(COUNT, lambda s, i: s.paths[i], paths=paths),
        generator=torch.Generator(),
        **in_pairs(lambda: as_it_goes(own.randrange)),
    )
    seed()
    thread = threading.Thread(target=draw_until_done)
    thread.start()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        list(loader)
    done.set()
    thread.join()
    seed()
    assert drawn == [numbers() for _ in drawn] != []
    assert forks and not shown


def test_a_child_that_hangs_is_not_waited_for_and_ends_with_its_iterator(paths, forks):
    me = os.getpid()
    batches = iter(DataLoader(Noisy(paths), **with_effect(lambda: os.getpid() == me or time.sleep(1000))))
    assert len(list(itertools.islice(batches, 20))) == 20
    assert psutil.pid_exists(forks[0])
    assert list(batches) == []
    assert_gone(forks)


def test_a_child_ends_with_its_parent(paths):
    def parent(pipe):
        me = os.getpid()
        batches = iter(DataLoader(Noisy(paths), **with_effect(lambda: os.getpid() == me or time.sleep(1000))))
        list(itertools.islice(batches, 2))
        pipe.send([child.pid for child in psutil.Process().children()])
        os._exit(0)

    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=parent, args=(theirs,)).start()
    assert ours.poll(10)
    (pid,) = ours.recv()
    until(lambda: not is_running(pid))


def test_nothing_is_forked_for_local_files_or_a_known_sampler(paths, local, forks):
    list(DataLoader(Noisy(local), **in_pairs(shuffled)))
    list(DataLoader(Noisy(paths), 2, shuffle=True))
    assert forks == []


def test_a_fork_that_fails_ends_no_run(paths, monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr("posix.fork", refuse)
    assert len(list(DataLoader(Noisy(paths), **with_effect(int)))) == 20
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == set()


def test_a_samplers_error_comes_at_its_own_draw(paths):
    batches = iter(DataLoader(Noisy(paths), **with_effect(lambda: 1 / 0)))
    assert len(list(itertools.islice(batches, 10))) == 10
    with pytest.raises(ZeroDivisionError):
        next(batches)


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader.stateful_dataloader")


def comparable(state):
    if isinstance(state, dict):
        return {key: comparable(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, torch.Tensor) else copy.deepcopy(state)


def interrupted_run(module, files, **options):
    """Each batch and the state after it, of an epoch that is resumed in a new loader, and of the next one's start."""

    def new_loader():
        return module.StatefulDataLoader(Noisy(files), 2, collate_fn=list, **options)

    def steps(loader, count):
        return [(batch, comparable(loader.state_dict())) for batch in itertools.islice(loader, count)]

    seed()
    first = new_loader()
    seen = steps(first, 15)
    state = first.state_dict()
    del first
    second = new_loader()
    second.load_state_dict(state)
    return seen + steps(second, None) + steps(second, 15), random_states()


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"sampler": Drawn(lambda: range(COUNT)), "num_workers": 2, "persistent_workers": True},
    ],
    ids=["in process", "workers", "generator"],
)
def test_a_stateful_loader_reads_ahead_and_keeps_its_state_exact(mount, paths, local, stateful, forks, options):
    expected = interrupted_run(stateful, local, **options)
    steadyfs.install(mount.path)
    assert interrupted_run(stateful, paths, **options) == expected
    stats = steadyfs.stats()
    assert stats["read_ahead"] >= 0.9 * (stats["hits"] + stats["misses"])
    assert_gone(forks)


def test_a_stateful_loader_resumes_in_a_forkservers_worker(mount, paths, local, stateful):
    def new_loader(files, method):
        seed()
        options = {"shuffle": True, "num_workers": 1, "multiprocessing_context": method}
        return stateful.StatefulDataLoader(Noisy(files), 2, collate_fn=list, **options)

    def resumed(files, method):
        loader = new_loader(files, method)
        loader.load_state_dict(copy.deepcopy(state))
        return [(batch, comparable(loader.state_dict())) for batch in loader]

    first = new_loader(local, "fork")
    next(iter(first))
    state = first.state_dict()
    expected = resumed(local, "fork")
    steadyfs.install(mount.path)
    assert resumed(paths, "forkserver") == expected
    assert steadyfs.stats()["read_ahead"] >= 0.9 * COUNT


def test_a_stateful_loader_goes_on_across_install_and_uninstall(mount, paths, stateful):
    batches = iter(stateful.StatefulDataLoader(Noisy(paths), 2, num_workers=1, collate_fn=list))
    seen = list(itertools.islice(batches, 5))
    steadyfs.install(mount.path)
    seen += itertools.islice(batches, 5)
    steadyfs.uninstall()
    seen += batches
    assert [name.decode() for batch in seen for name, _ in batch] == NAMES


def test_a_changed_torchdata_is_left_alone_with_one_warning(mount, paths, stateful, warned, monkeypatch):
    base = stateful._StatefulBaseDataLoaderIter
    next_index = base._next_index
    monkeypatch.setattr(base, "_next_index", lambda self, new=1: next_index(self))
    steadyfs.install(mount.path)
    assert warned() == []
    for _ in range(2):
        assert len(list(stateful.StatefulDataLoader(Noisy(paths[:6]), 2))) == 3
    (message,) = warned()
    assert "StatefulDataLoader reads nothing ahead" in message


class Telling(data.Dataset):
    """No attribute holds its paths."""

    def __init__(self, paths):
        self.path_of = lambda index: paths[index]
        self.count = len(paths)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return steadyfs.read_bytes(self.path_of(index))

    def steadyfs_paths(self, index):
        return self.path_of(index)


WRAPPINGS = {
    "alone": lambda paths: Telling(paths),
    "subset": lambda paths: data.Subset(Telling(paths), shuffled()),
    "concatenation": lambda paths: Telling(paths[:70]) + data.Subset(Telling(paths), range(70, COUNT)),
    "wrapper": lambda paths: Shaped(COUNT, lambda s, i: s.inner.path_of(i), inner=Telling(paths)),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_data_set_can_give_its_paths(paths, wrapping):
    list(DataLoader(WRAPPINGS[wrapping](paths), 2, shuffle=True))
    assert steadyfs.stats()["read_ahead"] == COUNT


def test_given_paths_that_fail_cost_one_warning(paths, warned):
    dataset = Shaped(COUNT, lambda s, i: s.paths[i], paths=paths, steadyfs_paths=lambda index: 1 / 0)
    assert len(list(DataLoader(dataset, 2))) == COUNT // 2
    (message,) = warned()
    assert "steadyfs_paths" in message and "ZeroDivisionError" in message
    assert steadyfs.stats()["read_ahead"] >= 0.9 * COUNT


def foretold(dataset, paths):
    finder = PathFinder(dataset)
    for index, path in enumerate(paths[:8]):
        finder.observe(index, [path])
    return [path for index in range(len(paths)) for path in finder.predict(index)]


def test_given_paths_are_dropped_where_a_wrapper_changes_the_index():
    paths = [f"/data/{name}" for name in NAMES]
    assert foretold(Shaped(COUNT, None, inner=Telling(paths[::-1]), paths=paths), paths) == paths


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a row's code was run",)


def test_rows_that_are_pickled_into_an_array():
    paths = [f"/data/{name}" for name in NAMES]
    rows = [pickle.dumps({"boxes": numpy.ones(4), "odd": Explosive(), "img_path": Path(path)}) for path in paths]
    pickles = numpy.frombuffer(b"".join(rows), numpy.uint8)
    ends = numpy.cumsum(list(map(len, rows)))
    assert foretold(Shaped(COUNT, None, data_bytes=pickles, data_address=ends), paths) == paths


def test_rows_that_are_a_listings_entries(mount, paths):
    steadyfs.install(mount.path)
    entries = list(os.scandir(mount.path))
    deep = [[[[entry]]] for entry in entries]  # too deep to get at its attributes
    listed = list(map(os.fspath, entries))
    assert foretold(Shaped(COUNT, None, rows=deep), listed) == listed


class Bypassing(Shaped):
    def __getitem__(self, index):
        return os.stat(self.files(self, index)).st_size


@pytest.mark.parametrize("shape", ["paths", "names and a folder"])
def test_files_that_are_opened_past_steadyfs_get_one_warning(mount, paths, warned, shape):
    rows = [{"caption": "a cat", "file": name} for name in NAMES]
    attributes = {"paths": paths} if shape == "paths" else {"split": "train", "rows": rows, "root": mount.path}
    for _ in range(2):
        list(DataLoader(Bypassing(8, lambda s, i: paths[i], **attributes), 2))
    (message,) = until(warned)
    assert paths[3] in message and "--reader MODULE.FUNCTION" in message and "cached_path" in message


@pytest.mark.parametrize("case", ["local", "missing", "folders", "read earlier", "read now"])
def test_no_such_warning_where_nothing_is_bypassed(mount, paths, local, warned, case):
    named = {"local": local, "missing": [f"{path}.old" for path in paths], "folders": [mount.path] * 8}.get(case, paths)
    if case == "read earlier":
        list(map(steadyfs.read_bytes, paths[:8]))
        flush()
    list(
        DataLoader(Shaped(8, lambda s, i: steadyfs.cached_path(paths[i]) if case == "read now" else [], rows=named), 2)
    )
    assert warned() == []

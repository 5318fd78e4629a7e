"""steadyfs.torch.DataLoader gives torch's batches, and reads ahead."""

import io
import itertools
import multiprocessing
import pickle
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import numpy
from PIL import Image
from torch.utils import data

import steadyfs
from steadyfs._runtime import current_runtime
from steadyfs.torch import DataLoader

from . import datasets
from .support import assert_nothing_left, encoded, picture, until, write

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Got pickle error")
COUNT = 60


@pytest.fixture
def images(source):
    for number in range(COUNT):
        write(source / f"{number:04d}.png", encoded(picture(number, (8, 6))))
    return source


class Counting(data.Dataset):
    """Larger than a pipe, with a counter that can be pickled only while a worker starts."""

    def __init__(self, reads):
        self.reads, self.first, self.padding = reads, 0, bytes(1_000_000)

    def start(self, worker):
        self.first = 10

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads.value += 1
        return self.first + index


def seeded_run(loader_class, dataset, options, epochs=3):
    """The batches of several epochs, of which one is cut short, and the random state that they leave."""
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    loader = loader_class(dataset, **options(dataset))
    batches = []
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches += [(batch, torch.rand(1)) for batch in itertools.islice(loader, 3 if epoch == 1 else None)]
    return batches, random.random()


def exhaust(loader):
    """A worker's error leaves torch's iterator in a cycle, and collecting that waits 5 s for each worker."""
    batches = iter(loader)
    try:
        list(batches)
    finally:
        if loader.num_workers:
            batches._shutdown_workers()


def generator():
    return torch.Generator().manual_seed(1)


SAMPLING = {
    "in order": lambda ds: {"batch_size": 7},
    "shuffled": lambda ds: {"batch_size": 2, "shuffle": True},
    "own generator": lambda ds: {"batch_size": 7, "shuffle": True, "generator": generator(), "drop_last": True},
    "global generator": lambda ds: {"batch_size": 7, "shuffle": True, "generator": torch.default_generator},
    "replacement": lambda ds: {"batch_size": 4, "sampler": data.RandomSampler(ds, True, 90, torch.default_generator)},
    "oversampled": lambda ds: {"batch_size": 4, "sampler": data.RandomSampler(ds, False, 130, torch.default_generator)},
    "weighted": lambda ds: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(1, COUNT + 1), 50)},
    "subset": lambda ds: {"batch_size": 4, "sampler": data.SubsetRandomSampler(numpy.arange(0, COUNT, 2))},
    "distributed": lambda ds: {"batch_size": 4, "sampler": data.DistributedSampler(ds, 2, 1)},
    "custom batch sampler": lambda ds: {"batch_sampler": datasets.Grouped(COUNT)},
    "numpy order": lambda ds: {"batch_size": 4, "sampler": numpy.random.default_rng(0).permutation(COUNT)},
    "keys of a dict": lambda ds: {"batch_size": 4, "sampler": dict.fromkeys(range(COUNT)).keys()},
    "list of batches": lambda ds: {"batch_sampler": [[5, 1], [2], [9, 9, 3], [4], [7]]},
    "unbatched": lambda ds: {"batch_size": None, "shuffle": True},
    "unbatched lists": lambda ds: {"batch_size": None, "sampler": data.BatchSampler(data.RandomSampler(ds), 8, False)},
}


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("sampling", SAMPLING)
def test_batches_equal_torchs_also_through_faults(mount, images, sampling, workers):
    def options(dataset):
        return SAMPLING[sampling](dataset) | workers

    expected = seeded_run(data.DataLoader, datasets.Augmented(images, COUNT), options)
    mount.set(error_ppm=100_000)
    torch.testing.assert_close(
        seeded_run(DataLoader, datasets.Augmented(mount.path, COUNT), options), expected, rtol=0, atol=0
    )
    assert steadyfs.stats()["read_ahead"] > 0


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(mount, images, method):
    def options(dataset):
        workers = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
        return SAMPLING["shuffled"](dataset) | workers

    def forked(dataset):  # which seeds workers alike, and starts them at once
        return options(dataset) | {"multiprocessing_context": "fork"}

    expected = seeded_run(data.DataLoader, datasets.Augmented(images, COUNT), forked)
    mount.set(error_ppm=100_000)
    torch.testing.assert_close(
        seeded_run(DataLoader, datasets.Augmented(mount.path, COUNT), options), expected, rtol=0, atol=0
    )
    assert steadyfs.stats()["read_ahead"] > COUNT


def test_torchs_own_loader_finishes_where_image_open_fails(mount, images):
    from PIL import Image
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    for path in list(images.iterdir()):
        write(images / "set" / path.stem[-1] / path.name, path.read_bytes())
    plain = ImageFolder(mount.path / "set", ToTensor(), loader=Image.open)
    steady = ImageFolder(mount.path / "set", ToTensor(), loader=steadyfs.load_image)
    expected = list(data.DataLoader(plain, 8))
    steady[0]
    mount.set(error_ppm=200_000)
    with pytest.raises(OSError, match="Errno 121"):
        exhaust(data.DataLoader(plain, 8, num_workers=2))
    for _ in range(2):
        torch.testing.assert_close(list(data.DataLoader(steady, 8, num_workers=2)), expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [datasets.InBatches, datasets.Streamed])
def test_data_sets_that_batch_or_stream_by_themselves(mount, images, kind, workers):
    def options(dataset):
        return {"batch_size": 5, "num_workers": workers}

    expected = seeded_run(data.DataLoader, kind(images, COUNT), options)
    torch.testing.assert_close(seeded_run(DataLoader, kind(mount.path, COUNT), options), expected, rtol=0, atol=0)
    assert steadyfs.stats()["read_ahead"] > COUNT


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "in_order": False}], ids=str)
def test_read_ahead_reaches_across_batches_and_needs_no_room_in_the_cache(mount, images, options):
    steadyfs.configure(cache_max_size=0)
    mount.set(latency_us=1000)
    loader = DataLoader(datasets.Augmented(mount.path, COUNT), 1, shuffle=True, **options)
    assert sorted(int(batch["index"]) for batch in loader) == list(range(COUNT))
    if "in_order" not in options:
        assert steadyfs.stats()["read_ahead"] >= COUNT - 6
        assert mount.counters()["opens"] <= COUNT + 2


def test_the_data_set_is_the_users_own_object_everywhere(mount, images):
    dataset = datasets.Augmented(mount.path, COUNT)
    loader = DataLoader(dataset, 4, num_workers=1, worker_init_fn=datasets.mark_worker)
    assert loader.dataset is dataset and isinstance(loader, data.DataLoader)
    assert len(loader) == len(iter(loader)) == 15
    assert all(torch.equal(image, datasets.pixels(dataset.paths[0])) for batch in loader for image in batch["image"])


def test_bytes_read_ahead_do_not_outlive_their_epoch(mount, images):
    loader = DataLoader(datasets.Augmented(mount.path, COUNT), 2)
    batches = iter(loader)
    next(batches)
    until(lambda: steadyfs.stats()["bytes_from_source"] == sum(path.stat().st_size for path in images.iterdir()))
    del batches
    write(images / "0030.png", b"rewritten")
    assert steadyfs.read_bytes(mount.path / "0030.png") == b"rewritten"
    assert not current_runtime().files.read_ahead.is_active
    assert_nothing_left()


@pytest.mark.parametrize("given", ["function", "list"])
def test_paths_override_the_search_and_need_not_pickle(mount, source, given):
    names = [f"{random.Random(number).random()}" for number in range(40)]
    for name in names:
        write(source / name, name.encode())
    paths = [mount.path / name for name in names]
    dataset = datasets.Shaped(40, lambda self, index: paths[index])
    loader = DataLoader(dataset, None, num_workers=1, paths=paths if given == "list" else lambda index: [paths[index]])
    assert list(loader) == [name.encode() for name in names]
    assert steadyfs.stats()["read_ahead"] == 40


def test_a_loader_that_finds_no_rule_says_so_once(mount, source, warned):
    for number in range(70):
        write(source / f"{number * 7919 % 1009}", b"data")
    mount.set(latency_us=4000)
    loader = DataLoader(datasets.Shaped(70, lambda self, i: mount.path / f"{i * 7919 % 1009}"), 4, collate_fn=list)
    for _ in range(2):
        list(loader)
    (message,) = warned()
    assert "Shaped" in message and "paths=" in message


@pytest.mark.parametrize(
    ("options", "error"),
    [({"paths": "/data"}, TypeError), ({"skip_corrupt": True}, ValueError), ({"skip_corrupt": -1}, ValueError)],
)
def test_wrong_arguments(options, error):
    with pytest.raises(error, match=next(iter(options))):
        DataLoader([1], **options)
    with pytest.raises(ValueError, match="iterable"):
        DataLoader(datasets.Streamed("", 1), skip_corrupt=1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("local", [False, True])
def test_mismatched_shapes_name_the_odd_sample(mount, images, workers, local):
    write(images / "0013.png", encoded(picture(size=(9, 6))))
    root = images if local else mount.path
    with pytest.raises(RuntimeError) as raised:
        exhaust(DataLoader(datasets.Augmented(root, COUNT), 8, num_workers=workers))
    assert f"sample 13 ({root}/0013.png) has shape [6, 9, 3] in ['image'], where 7 others have shape [6, 8, 3]" in str(
        raised.value
    )


def test_mismatched_shapes_name_no_file_that_another_thread_read_meanwhile(mount, images):
    class Logged(datasets.Augmented):
        def __getitem__(self, index):
            with ThreadPoolExecutor(1) as other:
                other.submit(steadyfs.read_bytes, mount.path / "notes").result()
            return super().__getitem__(index)

    write(images / "0003.png", encoded(picture(size=(9, 6)))), write(images / "notes", b"")
    with pytest.raises(RuntimeError) as raised:
        list(DataLoader(Logged(mount.path, COUNT), 8))
    assert f"sample 3 ({mount.path}/0003.png) has" in str(raised.value)


def test_mismatched_shapes_inside_tuples_with_a_collate_function_of_the_users():
    samples = [(0, {"mask": torch.zeros(1, 3 if at == 2 else 2)}) for at in range(4)]
    with pytest.raises(
        RuntimeError, match=r"Sizes of tensors must match(.|\n)*sample 2 has shape \[1, 3\] in \[1\]\['mask'\]"
    ):
        list(DataLoader(samples, 4, collate_fn=lambda batch: torch.cat([sample[1]["mask"] for sample in batch])))
    with pytest.raises(RuntimeError, match=r"^unrelated$"):
        list(DataLoader(samples, 4, collate_fn=lambda batch: exec("raise RuntimeError('unrelated')")))


@pytest.mark.parametrize("size", [4, 1_000_000], ids=["exited unexpectedly", "broken pipe"])
def test_a_missing_main_guard_is_explained(tmp_path, size):
    script = (
        f"from steadyfs.torch import *\nlist(DataLoader([0] * {size}, num_workers=1, multiprocessing_context='spawn'))"
    )
    done = subprocess.run(
        [sys.executable, write(tmp_path / "train.py", script.encode())], capture_output=True, text=True, timeout=100
    )
    assert 'under `if __name__ == "__main__":`' in done.stderr.splitlines()[-1]


def test_a_worker_that_cannot_import_a_large_data_set_is_explained_after_its_own_error(tmp_path):
    script = """
        from steadyfs.torch import DataLoader

        if __name__ == "__main__":
            class Guarded(list):
                pass

            list(DataLoader(Guarded([0] * 1_000_000), num_workers=1, multiprocessing_context="spawn"))
    """
    train = write(tmp_path / "train.py", textwrap.dedent(script).encode())
    done = subprocess.run([sys.executable, train], capture_output=True, text=True, timeout=100)
    *earlier, last = done.stderr.splitlines()
    assert "must be importable" in last
    assert any(line.startswith("AttributeError") and "Guarded" in line for line in earlier)


def test_a_spawned_worker_gets_one_copy_of_a_large_data_set_with_its_shared_memory():
    dataset = Counting(multiprocessing.get_context("spawn").Value("i", 0))
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn", worker_init_fn=dataset.start)
    assert [batch.tolist() for batch in loader] == [[10, 11], [12, 13]]
    assert dataset.reads.value == 4


@pytest.mark.parametrize("culprit", [lambda image: image, (step for step in ())], ids=["lambda", "generator"])
def test_what_cannot_be_pickled_is_named(culprit):
    dataset = datasets.Augmented("", 4)
    dataset.transform = {"steps": [len, culprit]}
    with pytest.raises(pickle.PicklingError, match=r"dataset\.transform\['steps'\]\[1\] .* cannot be pickled"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


SKIPPING = [
    (datasets.Augmented, {"batch_size": 4}),
    (datasets.Augmented, {"batch_size": 4, "num_workers": 2, "persistent_workers": True}),
    (datasets.Augmented, {"batch_size": None}),
    (datasets.InBatches, {"batch_size": 4}),
]


@pytest.mark.parametrize(("kind", "options"), SKIPPING)
def test_skip_corrupt_replaces_whole_samples_up_to_its_limit_each_epoch(mount, images, warned, kind, options):
    for number in (0, 21, 42):
        write(images / f"{number:04d}.png", b"not a picture")
    dataset = kind(mount.path, COUNT)
    loader = DataLoader(dataset, skip_corrupt=3, **options)
    for epoch in (1, 2):
        batches = [batch if options["batch_size"] else data.default_collate([batch]) for batch in loader]
        samples = [pair for batch in batches for pair in zip(batch["index"], batch["image"], strict=True)]
        assert len(samples) == COUNT
        assert all(torch.equal(image, datasets.pixels(dataset.paths[index])) for index, image in samples)
        assert len(warned()) == 3 * epoch and "0042.png" in warned()[-1]
    with pytest.raises(steadyfs.CorruptImageError, match=r"skip_corrupt=2.*0042\.png"):
        exhaust(DataLoader(dataset, skip_corrupt=2, **options))
    with pytest.raises(steadyfs.CorruptImageError, match=r"0000\.png"):
        exhaust(DataLoader(dataset, **options))


def test_skip_corrupt_at_the_very_start_and_where_nothing_can_stand_in(mount, images):
    for number in range(3):
        write(images / f"{number:04d}.png", b"")
    dataset = datasets.Augmented(mount.path, COUNT)
    assert next(iter(DataLoader(dataset, 2, skip_corrupt=3)))["index"].tolist() == [3, 3]
    for sampler in ([0, 1], iter([0, 1])):
        with pytest.raises(steadyfs.CorruptImageError, match="skip_corrupt=5"):
            list(DataLoader(dataset, 2, sampler=sampler, skip_corrupt=5))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_skip_corrupt_where_the_data_set_calls_pillow_itself(images, batch_size):
    class Plain(datasets.Augmented):
        def __getitem__(self, index):
            with Image.open(self.paths[index]) as image:
                image.convert("RGB" if index < 8 else "RGBA").save(io.BytesIO(), "JPEG")
            return index

    for number, kind in enumerate(["PNG", "JPEG", "WEBP", "BMP", "PPM"]):
        whole = encoded(picture(), kind)
        write(images / "0000.png", whole[: len(whole) // 2])
        write(images / "0001.png", whole[: 5 * number + 10])
        assert len(list(DataLoader(Plain(images, 8), batch_size, skip_corrupt=2))) == 8 // (batch_size or 1)
    with pytest.raises(OSError, match="cannot write mode RGBA"):
        list(DataLoader(Plain(images, 9), batch_size, skip_corrupt=5))
    (images / "0002.png").unlink()
    with pytest.raises(FileNotFoundError):
        list(DataLoader(Plain(images, 8), batch_size, skip_corrupt=5))


def test_a_read_between_batches_is_not_given_what_the_loader_read_ahead(mount, images):
    batches = iter(DataLoader(datasets.Augmented(mount.path, COUNT), 2))
    next(batches)
    until(lambda: steadyfs.stats()["bytes_from_source"] == sum(path.stat().st_size for path in images.iterdir()))
    write(images / "0030.png", b"rewritten")
    assert steadyfs.read_bytes(mount.path / "0030.png") == b"rewritten"


@pytest.mark.parametrize(
    ("shape", "warnings"),
    [
        (lambda paths: [(path, 3, None) for path in paths], 0),
        (lambda paths: [float("nan"), *paths[1:]], 1),
        (lambda paths: paths[:-2], 1),
    ],
)
def test_paths_with_labels_or_gaps_end_no_run(mount, images, warned, shape, warnings):
    dataset = datasets.Augmented(mount.path, COUNT)
    assert len(list(DataLoader(dataset, 4, paths=shape(dataset.paths)))) == COUNT // 4
    assert steadyfs.stats()["read_ahead"] >= COUNT - 2
    assert ["paths= gives no path for index" in text for text in warned()] == [True] * warnings


def test_a_batch_sampler_may_yield_iterators(mount, images):
    loader = DataLoader(datasets.Augmented(mount.path, COUNT), batch_sampler=[iter([0, 1]), iter([2])])
    assert [batch["index"].tolist() for batch in loader] == [[0, 1], [2]]


def test_a_replacement_comes_from_the_samplers_own_indices(mount, images):
    write(images / "0010.png", b"")
    loader = DataLoader(datasets.Augmented(mount.path, COUNT), 1, sampler=[10, 20, 30], skip_corrupt=1)
    assert [int(batch["index"]) for batch in loader] == [20, 20, 30]


def test_an_outage_is_not_skipped_and_keeps_its_type_and_errno(mount, images):
    steadyfs.configure(timeout=0.2, give_up_after=0.5)
    mount.set(error_ppm=1_000_000)
    with pytest.raises(steadyfs.SourceUnavailableError) as raised:
        exhaust(DataLoader(datasets.Augmented(mount.path, COUNT), 4, num_workers=2, skip_corrupt=COUNT))
    assert raised.value.errno == 121


def test_a_warm_epoch_in_new_workers_goes_on_through_an_outage(mount, images):
    steadyfs.configure(timeout=0.3, give_up_after=1)
    loader = DataLoader(datasets.Augmented(mount.path, COUNT), 4, num_workers=2)
    expected = [batch["image"] for batch in loader]
    mount.set(hang=1)
    for _ in range(2):
        torch.testing.assert_close([batch["image"] for batch in loader], expected)
    assert steadyfs.stats()["outage_hits"] == 2 * COUNT
    assert steadyfs.stats()["wait_seconds"] < 2 * 1.5

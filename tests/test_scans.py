"""Under `install`, loops over listings and lists are run ahead of, and get the answers that they get plainly."""

import gc
import glob
import os
import random
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyfs
from steadyfs._read.questions import Questions

from .support import KB, MB, assert_nothing_left, make_files, until, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs FUSE")


@pytest.fixture
def waits(monkeypatch):
    """The look-ups that were not answered ahead."""
    asked, ask = [], Questions._from_source
    monkeypatch.setattr(Questions, "_from_source", lambda *args: asked.append(args[1]) or ask(*args))
    monkeypatch.setattr("steadyfs._read.scans.scans.PAUSE", 2)  # a busy machine may pause a test
    return asked


def like_image_folder(root):
    classes = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    return [sorted(os.walk(f"{root}/{name}")) for name in classes if os.path.isdir(f"{root}/{name}")]


def with_sizes(root):
    return [(entry.name, entry.stat().st_size) for name in os.listdir(root) for entry in os.scandir(f"{root}/{name}")]


SCANS = {
    "ImageFolder": like_image_folder,
    "walk": lambda root: list(os.walk(root)),
    "glob": lambda root: glob.glob(f"{root}/**/*.bin", recursive=True),
    "glob, two levels": lambda root: glob.glob(f"{root}/*/0001.bin"),
    "rglob": lambda root: list(Path(root).rglob("*.bin")),
    "Path.walk": lambda root: list(Path(root).walk()),
    "sizes": with_sizes,
}


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("is_writable", [False, True])
def test_a_scan_of_folders(request, source, waits, scan, is_writable):
    for number in range(150):
        make_files(source / f"class {number}", 12 if scan == "sizes" else 2, 1)
    root = request.getfixturevalue("writable") if is_writable else request.getfixturevalue("mount").path
    expected = SCANS[scan](root)
    steadyfs.install(root)
    assert SCANS[scan](root) == expected
    assert len(waits) < (200 if scan == "sizes" else 20)
    assert_nothing_left()


def test_a_deep_tree_through_faults(mount, source, waits):
    for number in range(216):
        write(source / f"{number // 36}/{number // 6 % 6}/{number % 6}/a", b"")
    expected = list(os.walk(mount.path))
    mount.set(error_ppm=50_000)
    steadyfs.install(mount.path)
    assert list(os.walk(mount.path)) == expected and len(waits) < 30


@pytest.mark.parametrize("threads", [1, 4])
def test_images_and_their_labels(mount, source, waits, threads):
    def verify(image):
        label = image.replace("/images/", "/labels/").replace(".bin", ".txt")
        return Path(image).read_bytes(), os.path.isfile(label) and Path(label).read_text()

    for number, name in enumerate(make_files(source / "images", 300, KB)):
        if number % 50:
            write(source / "labels" / name.replace(".bin", ".txt"), name.encode())
    expected = list(map(verify, sorted(glob.glob(f"{source}/images/*"))))
    steadyfs.install(mount.path)
    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(verify, sorted(glob.glob(f"{mount.path}/images/*")))) == expected
    assert steadyfs.stats()["read_ahead"] > 0.9 * 594 and len(waits) < 30


def from_generators(root, names):
    def urls():
        shuffled = [{"url": f"{root}/{name}"} for name in names]
        yield from shuffled

    def opened(rows):
        for row in rows:
            yield Path(row["url"]).read_bytes()

    return list(opened(row for row in urls()))


class Rows:
    def __init__(self, root, names):
        self.root, self.rows = root, [(number, name.removesuffix(".bin")) for number, name in enumerate(names)]

    def __iter__(self):
        for _, stem in self.rows[1::3]:
            yield (self.root / f"{stem}.bin").read_bytes()


@pytest.mark.parametrize(
    "loop",
    [
        lambda root, names: [(root / name).read_bytes() for name in names],
        lambda root, names: [path.read_bytes() for paths in [[root / name for name in names]] for path in paths],
        lambda root, names: list(Rows(root, names)),
        from_generators,
    ],
)
def test_a_loop_over_a_shuffled_list(mount, source, waits, loop):
    names = list(make_files(source, 150, KB, prefix="a/") | make_files(source, 150, KB, 1, "b/"))
    random.Random(0).shuffle(names)
    expected = loop(source, names)
    steadyfs.install(mount.path)
    assert loop(mount.path, names) == expected
    assert steadyfs.stats()["read_ahead"] > 0.9 * len(expected)
    assert steadyfs.stats()["bytes_from_source"] < 1.1 * KB * len(expected)


def test_random_reads_fetch_nothing_else(mount, source):
    names = list(make_files(source, 2000, KB))
    steadyfs.install(mount.path)
    os.listdir(mount.path)
    for index in random.Random(0).sample(range(2000), 100):
        (mount.path / names[index]).read_bytes()
    assert steadyfs.stats()["bytes_from_source"] < 110 * KB


@pytest.mark.parametrize(("wanted", "most_bytes"), [(20 * KB, 2 * MB), (-1, 62 * MB)])
def test_it_fetches_as_much_of_each_file_as_of_the_earlier_ones(mount, source, waits, wanted, most_bytes):
    files = make_files(source, 30, 2 * MB)
    steadyfs.install(mount.path)
    for name in sorted(os.listdir(mount.path)):
        with open(mount.path / name, "rb") as file:
            assert file.read(wanted) == (files[name] if wanted < 0 else files[name][:wanted])
    assert steadyfs.stats()["read_ahead"] > 20 and mount.counters()["bytes_read"] < most_bytes
    assert_nothing_left()


def test_a_slow_loop_gets_its_next_file_into_the_cache(mount, source):
    shards = [mount.path / name for name in make_files(source, 6, 2 * MB)]
    steadyfs.install(mount.path)
    for number, shard in enumerate(shards[:4], 1):
        with open(shard, "rb") as file:
            file.read()
        time.sleep(0.3)
        assert number < 3 or until(lambda n=number: steadyfs.stats()["bytes_from_source"] > 2 * MB * n)


@pytest.fixture
def scanning(source):
    """Starts a scan, and gives the name that it asks about next."""

    def start(root):
        make_files(source / "set", 40, 1)
        steadyfs.install(root)
        names = sorted(os.listdir(root / "set"))
        for name in names[:10]:
            os.stat(root / "set" / name), (root / "set" / name).read_bytes()
        time.sleep(0.05)
        return f"set/{names[10]}"

    return start


def test_a_pause_discards_the_answers(mount, source, scanning):
    name = scanning(mount.path)
    write(source / name, b"longer")
    time.sleep(0.3)
    assert os.stat(mount.path / name).st_size == 6 and (mount.path / name).read_bytes() == b"longer"


def test_polling_does_not_keep_a_scan_alive_and_sees_a_file_at_once(mount, source, scanning):
    name = scanning(mount.path)
    for _ in range(6):
        assert not os.path.exists(mount.path / "set/done")
        time.sleep(0.05)
    write(source / name, b"longer"), write(source / "set/done", b"")
    assert os.path.exists(mount.path / "set/done") and os.stat(mount.path / name).st_size == 6


def test_own_writes_are_seen_at_once(writable, scanning):
    name = scanning(writable)
    write(writable / name, b"longer")
    assert os.stat(writable / name).st_size == 6 and (writable / name).read_bytes() == b"longer"
    os.remove(writable / name)
    assert not os.path.exists(writable / name)


def test_a_walk_sees_what_it_writes_further_on(writable, source):
    for number in range(30):
        (source / f"{number:02d}").mkdir()
    steadyfs.install(writable)
    for number, name in enumerate(sorted(os.listdir(writable))[:-1]):
        assert os.listdir(writable / name) == ["new"] * bool(number)
        write(writable / f"{number + 1:02d}/new", b"")


def test_an_abandoned_loop_ends_beside_one_that_goes_on(mount, source, scanning):
    others = [mount.path / name for name in make_files(source, 40, 1, prefix="other/")]
    name = scanning(mount.path)
    write(source / name, b"longer")
    for path in others:
        path.read_bytes(), time.sleep(0.01)
    assert steadyfs.read_bytes(mount.path / name) == b"longer"


def test_a_write_through_a_new_hard_link_is_seen(writable, scanning):
    name = scanning(writable)
    os.link(writable / name, writable / "link")
    write(writable / "link", b"longer")
    assert (writable / name).read_bytes() == b"longer"


def test_no_guess_opens_a_pipe(writable, source):
    make_files(source, 20, 1)
    os.mkfifo(source / "0010a.bin")
    with subprocess.Popen(["sh", "-c", f"echo message > {writable}/0010a.bin"]):
        steadyfs.install(writable)
        for name in sorted(os.listdir(writable))[:10]:
            (writable / name).read_bytes()
        time.sleep(0.3)
        (writable / "0000.bin").read_bytes()  # which discards the guesses
        gc.collect()
        pipe = os.open(writable / "0010a.bin", os.O_RDONLY | os.O_NONBLOCK)
        time.sleep(0.2)
        assert os.read(pipe, 99) == b"message\n"
        os.close(pipe)


def test_a_list_that_the_program_has_dropped_is_freed(mount, source):
    def loop():
        rows = [(str(mount.path / name), Payload()) for name in make_files(source, 8, 1)]
        for path, _ in rows:
            Path(path).read_bytes()
        return weakref.ref(rows[0][1])

    class Payload:
        pass

    steadyfs.install(mount.path)
    payload = loop()
    assert steadyfs.stats()["read_ahead"]
    until(lambda: payload() is None)

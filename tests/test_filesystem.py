"""The fsspec file system, and `open` and `local_path`."""

import errno
import io
import mmap
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.tests import abstract

import steadyfs
from steadyfs._source.mount.folders import listing

from .support import KB, assert_nothing_left, make_files, posix_only, python, report, until, write

TREE = {"a.txt": b"A", "x[1].jpg": b"bracket", "x1.jpg": b"one", "sub/b.txt": b"BB", "sub/deep/c.jpg": b"CCC"}


class WithWrites:
    """fsspec's suite sets its scene through the file system that it tests. Here those writes go to the server."""

    def __init__(self, mount):
        self._mount = mount

    def __getattr__(self, name):
        if name not in ("mkdir", "makedirs", "touch", "pipe", "rm"):
            return getattr(steadyfs.filesystem(), name)
        return lambda path, *args, **options: getattr(LocalFileSystem(auto_mkdir=True), name)(
            path.replace(str(self._mount.path), str(self._mount.source)), *args, **options
        )


class TestFsspecSuite(abstract.AbstractGetTests, abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, mount):
        mount.set(error_ppm=50_000)
        return WithWrites(mount)

    @pytest.fixture
    def fs_path(self, mount):
        return str(mount.path)


@pytest.fixture
def tree(mount, source):
    for name, data in TREE.items():
        write(source / name, data)
    (source / "empty").mkdir()
    mount.set(error_ppm=150_000)
    return str(mount.path)


@pytest.mark.parametrize(
    "ask",
    [
        lambda fs, root: sorted(fs.ls(root)),
        lambda fs, root: fs.ls(f"{root}/a.txt"),
        lambda fs, root: sorted((i["name"], i["type"], i["size"]) for i in fs.ls(f"{root}/sub/", detail=True)),
        lambda fs, root: [fs.find(root), fs.find(root, 1), fs.find(root, withdirs=True), fs.find(f"{root}/a.txt")],
        lambda fs, root: [fs.find(f"{root}/none"), list(fs.walk(f"{root}/none")), fs.glob(f"{root}/none/*")],
        lambda fs, root: {name: info["size"] for name, info in fs.find(root, detail=True).items()},
        lambda fs, root: [fs.glob(f"{root}/{pattern}") for pattern in ("*", "**/*.jpg", "s*/", "sub/?.txt", "a.txt")],
        lambda fs, root: sorted((top, sorted(a), sorted(b)) for top, a, b in fs.walk(root)),
        lambda fs, root: [top for top, _, _ in fs.walk(f"{root}/sub", topdown=False)],
        lambda fs, root: [
            (fs.exists(p), fs.isdir(p), fs.isfile(p)) for p in (root, f"{root}/a.txt", f"{root}/a.txt/b")
        ],
        lambda fs, root: [fs.du(root), fs.sizes([f"{root}/a.txt", f"{root}/x1.jpg"]), fs.modified(f"{root}/a.txt")],
        lambda fs, root: [
            fs.cat(f"{root}/a.txt"),
            fs.cat(f"{root}/*.txt"),
            fs.cat([f"{root}/a.txt", f"{root}/x1.jpg"]),
        ],
        lambda fs, root: [fs.cat_file(f"{root}/x1.jpg", *span) for span in ((1, 2), (-2, None), (None, -1), (5, 9))],
        lambda fs, root: fs.cat_ranges([f"{root}/x1.jpg", f"{root}/a.txt", f"{root}/x1.jpg"], [1, 0, 0], [3, 1, 1]),
        lambda fs, root: [fs.read_text(f"{root}/a.txt"), fs.head(f"{root}/x1.jpg", 2), fs.tail(f"{root}/x1.jpg", 2)],
    ],
)
def test_answers_equal_the_local_file_systems(tree, source, ask):
    expected = repr(ask(LocalFileSystem(), str(source)))
    assert repr(ask(steadyfs.filesystem(), tree)).replace(tree, str(source)) == expected
    assert repr(ask(steadyfs.filesystem(), str(source))) == expected


def test_brackets_are_part_of_a_name(tree, source):
    fs = steadyfs.filesystem()
    assert fs.cat(f"{tree}/x[1].jpg") == b"bracket"
    fs.get(f"{tree}/x[1].jpg", "copy.jpg")
    assert Path("copy.jpg").read_bytes() == b"bracket"
    (source / "x[1].jpg").unlink()
    with pytest.raises(FileNotFoundError):
        fs.cat(f"{tree}/x[1].jpg")


def test_cat_of_many_files_overlaps_and_reports_each_error(mount, source):
    files = {str(mount.path / name): data for name, data in make_files(source, 700, 100, prefix="a/b/").items()}
    fs, missing = steadyfs.filesystem(), str(mount.path / "missing")
    assert fs.cat(str(mount.path / "a"), recursive=True) == files
    assert steadyfs.stats()["read_ahead"] >= 690
    assert fs.cat([missing, *files], on_error="omit") == files
    assert isinstance(fs.cat([missing], on_error="return")[missing], FileNotFoundError)
    assert isinstance(fs.cat_ranges([missing], 0, 1)[0], FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        fs.cat([missing, *files])
    with pytest.raises(IsADirectoryError):
        fs.cat([str(mount.path / "a"), *files])
    assert_nothing_left()


def test_a_long_listing_gets_to_its_end_through_faults(mount, source):
    names = sorted(make_files(source, 6000, 0, prefix="a-rather-long-name-" * 6))
    mount.set(error_ppm=300_000)
    assert [os.path.basename(path) for path in steadyfs.filesystem().ls(mount.path)] == names


def test_links_are_followed_but_not_in_circles(tree, source):
    (source / "sub" / "up").symlink_to("..")
    (source / "alias").symlink_to("sub/deep")
    (source / "dangling").symlink_to("nowhere")
    fs = steadyfs.filesystem()
    assert fs.glob(f"{tree}/**/c.jpg") == [f"{tree}/alias/c.jpg", f"{tree}/sub/deep/c.jpg"]
    assert len(list(fs.walk(tree))) == 5


def test_a_link_inside_a_linked_folder_is_followed_under_both_names(tree, source):
    (source / "alias").symlink_to("empty")
    (source / "empty" / "inner").symlink_to("../sub/deep")
    assert len(steadyfs.filesystem().glob(f"{tree}/*/inner/c.jpg")) == 2


def test_walk_can_be_pruned(tree):
    tops = []
    for top, folders, _ in steadyfs.filesystem().walk(tree):
        tops.append(top)
        folders[:] = [name for name in folders if name == "empty"]
    assert tops == [tree, f"{tree}/empty"]


def test_a_walk_with_details_can_be_pruned(tree):
    sizes = {}
    for _, folders, files in steadyfs.filesystem().walk(tree, detail=True):
        folders.pop("deep", None)
        sizes |= {name: info["size"] for name, info in files.items()}
    assert sizes == {"a.txt": 1, "x[1].jpg": 7, "x1.jpg": 3, "b.txt": 2}


def test_get_counts_each_file_and_makes_empty_folders(tree):
    progress = fsspec.Callback()
    steadyfs.filesystem().get(tree, "copy", recursive=True, callback=progress)
    assert progress.value == progress.size == len(TREE)
    assert {name: Path("copy", name).read_bytes() for name in TREE} == TREE
    assert os.listdir("copy/empty") == []


def test_a_file_that_an_earlier_release_pickled_is_reopened(source):
    path = write(source / "a", b"data").as_posix().encode("raw_unicode_escape")
    file_system = b"cfsspec.spec\nmake_instance\n(csteadyfs._filesystem\nSteadyFileSystem\n(t(dtR"
    with pickle.loads(b"csteadyfs._filesystem\n_reopened\n(" + file_system + b"V" + path + b"\nI2\ntR.") as file:
        assert file.read() == b"ta"


@pytest.mark.parametrize("knobs", [{"hang": 1}, {"error_ppm": 1_000_000}])
def test_an_outage_raises_and_is_never_false_or_empty(tree, mount, tmp_path, knobs):
    steadyfs.configure(timeout=0.2, give_up_after=0.4)
    fs, file = steadyfs.filesystem(), f"{tree}/a.txt"
    mount.set(**knobs)
    calls = [(name, file) for name in ("exists", "lexists", "isfile", "isdir", "info", "glob", "cat", "size")]
    calls += [(name, tree) for name in ("ls", "find", "du")] + [("glob", f"{tree}/*"), ("get", file, str(tmp_path))]
    for name, *arguments in [*calls, ("cat", [file], False, "omit"), ("cat_ranges", [file], 0, 1)]:
        with pytest.raises(steadyfs.SourceUnavailableError):
            getattr(fs, name)(*arguments)
    with pytest.raises(steadyfs.SourceUnavailableError):
        list(fs.walk(tree, on_error="omit"))


def test_writes_are_refused(source):
    fs, path = steadyfs.filesystem(), str(write(source / "a", b"kept"))
    calls = [
        ("open", path, "wb"),
        ("open", path, "a"),
        ("pipe", path, b""),
        ("put", path, path + "2"),
        ("cp", path, "b"),
    ]
    for name, *arguments in [
        *calls,
        ("mv", path, "b"),
        *((name, path) for name in ("rm", "touch", "mkdirs", "rm_file")),
    ]:
        with pytest.raises(OSError, match="only reads") as raised:
            getattr(fs, name)(*arguments)
        assert raised.value.errno == errno.EROFS
    with pytest.raises(ValueError, match="only reads"):
        steadyfs.open(path, "r+b")
    assert Path(path).read_bytes() == b"kept"


def test_the_protocol_is_registered_and_pickles(tree, source):
    with zipfile.ZipFile(source / "a.zip", "w") as archive:
        archive.writestr("a.jpg", "zipped")
    urls = [f"steady://{tree}/a.txt", f"steady::{tree}/a.txt", f"steady::file://{tree}/a.txt"]
    script = """
        import fsspec, pickle
        for url in sys.argv[1:]:
            with pickle.loads(pickle.dumps(fsspec.open(url))) as file:
                print(file.read())
    """
    assert python(script, *urls, f"zip://a.jpg::steady://{tree}/a.zip").split() == ["b'A'"] * 3 + ["b'zipped'"]
    assert pickle.loads(pickle.dumps(steadyfs.filesystem())).cat(f"{tree}/a.txt") == b"A"
    with steadyfs.filesystem().open(f"{tree}/x[1].jpg") as file:
        assert (file.read(3), pickle.loads(pickle.dumps(file)).read()) == (b"bra", b"cket")
    with fsspec.open_files(f"steady://{tree}/**/*.txt", "rt") as files:
        assert [file.read() for file in files] == ["A", "BB"]


def test_other_libraries_read_through_it(tree, source):
    numpy, pandas, h5py = map(pytest.importorskip, ("numpy", "pandas", "h5py"))
    array = numpy.random.default_rng(0).random((300, 100))
    numpy.save(source / "a.npy", array)
    numpy.savez(source / "a.npz", array=array)
    pandas.DataFrame({"n": range(5000)}).to_csv(source / "a.csv.gz", index=False)
    with h5py.File(source / "a.h5", "w") as file:
        file["array"] = array
    with tarfile.open(source / "a.tar.gz", "w:gz") as archive:
        archive.add(source / "a.txt", "a.txt")
    assert pandas.read_csv(f"steady://{tree}/a.csv.gz")["n"].tolist() == list(range(5000))
    for opener in (steadyfs.open, steadyfs.filesystem().open):
        assert (numpy.load(opener(f"{tree}/a.npy")) == array).all()
        assert (numpy.load(opener(f"{tree}/a.npz"))["array"] == array).all()
        assert (h5py.File(opener(f"{tree}/a.h5"))["array"][100:120] == array[100:120]).all()
        assert zipfile.ZipFile(opener(f"{tree}/a.npz")).testzip() is None
        with tarfile.open(fileobj=opener(f"{tree}/a.tar.gz")) as archive:
            assert archive.extractfile("a.txt").read() == b"A"
    with steadyfs.local_path(f"{tree}/a.h5") as path, h5py.File(path) as file:
        assert (file["array"][:] == array).all()


def test_open_behaves_like_the_built_in(cached):
    path = write(cached / "a.txt", "één\r\ntwee\n".encode() + bytes(20 * KB))

    def exercise(opener):
        with opener(path, "r", encoding="utf-8") as text, opener(path, "rb") as file:
            seen = [text.readline(), text.mode, text.name, file.mode, file.read(3), file.seek(-2, 2), file.read()]
            seen += [file.read(), file.seek(10**6), file.read(1), file.seek(1), os.fstat(file.fileno()).st_size]
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                seen += [mapped[:5], file.read(12 * KB), file.tell(), len(file.read()), file.writable()]
            with pytest.raises(OSError):
                file.seek(-1)
            with pytest.raises(io.UnsupportedOperation):
                file.write(b"")
        for misuse in (file.read, file.raw.tell, lambda: opener(path, "rb", encoding="utf-8")):
            with pytest.raises(ValueError):
                misuse()
        with pytest.raises(LookupError):
            opener(path, "r", encoding="no such")
        return [str(item) for item in seen]

    assert exercise(steadyfs.open) == exercise(open)


def test_local_path_is_a_private_copy_with_the_same_name(cached):
    original = write(cached / "clip one.tar.gz", b"data")
    with steadyfs.local_path(original) as path:
        assert os.path.basename(path) == "clip one.tar.gz"
        report("clear"), report("verify")
        assert Path(path).read_bytes() == b"data"
        Path(path).write_bytes(b"scribbled")
        assert steadyfs.read_bytes(original) == b"data"
    assert not os.path.exists(path)
    assert_nothing_left()


def test_local_path_of_a_local_file_is_that_file(source):
    with steadyfs.local_path(write(source / "a", b"")) as path:
        assert path == str(source / "a")
    with pytest.raises(FileNotFoundError), steadyfs.local_path(source / "missing"):
        pass


def test_copies_that_a_killed_job_left_are_removed(cached):
    script = "loan = steadyfs.local_path(sys.argv[1]); print(loan.__enter__(), flush=True); os._exit(0)"
    left = python(script, write(cached / "a", b"data")).strip()
    assert os.path.exists(left)
    with steadyfs.local_path(cached / "a"):
        until(lambda: not os.path.exists(left))


def test_get_file_makes_folders_fills_file_objects_and_leaves_nothing_after_a_failure(tree):
    fs, buffer = steadyfs.filesystem(), io.BytesIO()
    fs.get_file(f"{tree}/a.txt", buffer)
    assert buffer.getvalue() == b"A"
    fs.get_file(f"{tree}/sub", "made")
    with pytest.raises(FileNotFoundError):
        fs.get_file(f"{tree}/missing", "copy")
    with pytest.raises(IsADirectoryError):
        fs.get_file(f"{tree}/a.txt", "made")
    assert os.listdir() == ["made"]


def test_a_folder_that_cannot_be_listed_is_handled_as_on_error_says(tree):
    fs, errors, missing = steadyfs.filesystem(), [], f"{tree}/missing"
    assert list(fs.walk(missing)) == list(fs.walk(missing, on_error=errors.append)) == []
    assert [type(error) for error in errors] == [FileNotFoundError]
    with pytest.raises(FileNotFoundError):
        list(fs.walk(missing, on_error="raise"))
    with pytest.raises(FileNotFoundError):
        fs.cat(f"{tree}/*.none")
    with pytest.raises(ValueError, match="maxdepth"):
        fs.find(tree, maxdepth=0)


def test_a_folder_that_is_denied_is_not_taken_for_an_empty_one(mount):
    mount.set(error_ppm=1_000_000, error_errno=errno.EACCES)
    with pytest.raises(PermissionError):
        steadyfs.filesystem().find(mount.path)
    assert list(steadyfs.filesystem().walk(mount.path, on_error="omit")) == []


def test_an_error_of_the_source_is_not_blamed_on_the_disk_for_copies(mount, source, warned, monkeypatch):
    monkeypatch.setattr("steadyfs._read.items.Item.whole_limit", 10)
    with steadyfs.open(mount.path / write(source / "a", bytes(100)).name) as file:
        (source / "a").unlink()
        with pytest.raises(OSError, match="changed while"):
            file.fileno()
    assert warned() == []


def test_misuse_of_a_file_fails_as_the_built_in_does(cached):
    path = write(cached / "a", b"data")
    steadyfs.install(cached)
    with pytest.raises(ValueError, match="unbuffered text"):
        open(path, buffering=0)  # noqa: SIM115
    with open(path, "rb", buffering=0) as file, pytest.raises(OSError, match="Invalid argument"):
        file.seek(-5, os.SEEK_END)


def test_a_long_listing_with_sizes_leaves_out_what_is_deleted_meanwhile(cached, monkeypatch):
    def list_and_delete(call):
        items = listing(call)
        (cached / "0007.bin").unlink()
        return items

    files = make_files(cached, 200, 3)
    monkeypatch.setattr("steadyfs._source.mount.folders.listing", list_and_delete)
    found = {Path(info["name"]).name: info["size"] for info in steadyfs.filesystem().ls(cached, detail=True)}
    assert found == dict.fromkeys(files.keys() - {"0007.bin"}, 3)


@pytest.mark.parametrize("where", ["local", "memory"])
def test_listing_a_file_gives_the_file(tmp_path, where):
    url = f"memory://{tmp_path.name}/a" if where == "memory" else (tmp_path / "a").as_posix()
    with fsspec.open(url, "wb") as file:
        file.write(b"data")
    assert steadyfs.filesystem().ls(url) == [url]


@posix_only
def test_a_forked_child_that_leaves_local_path_does_not_take_the_copy(cached):
    script = """
        with steadyfs.local_path(sys.argv[1]) as copy:
            if child := os.fork():
                os.waitpid(child, 0)
                assert os.path.exists(copy)
        assert not child or not os.path.exists(copy)
    """
    python(script, write(cached / "a", b"data"))

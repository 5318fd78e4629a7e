"""Libraries that open files in native code read through steadyfs under `install`, and give their own results."""

import errno
import importlib
import os
import pickle
import sys
import types
from pathlib import Path

import pytest

import steadyfs

from .support import MB, assert_nothing_left, command, encoded, new_job, picture, python, write

LIBRARIES = "torch torchvision.io numpy cv2 av soundfile h5py lmdb SimpleITK pandas pyarrow safetensors.torch"
torch, tvio, numpy, cv2, av, soundfile, h5py, lmdb, sitk, pandas, pyarrow, safetensors = map(
    pytest.importorskip, LIBRARIES.split()
)
from pyarrow import feather, parquet
from safetensors import safe_open

pytestmark = pytest.mark.filterwarnings("ignore")


def write_video(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=48, height=32)
        for number in range(12):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(number))))
        container.mux(stream.encode())


def write_hdf5(folder, numbers):
    with h5py.File(folder / "part.h5", "w") as file:
        file["numbers"] = numbers
    with h5py.File(folder / "links.h5", "w") as file:
        file["external"] = h5py.ExternalLink("part.h5", "numbers")
        layout = h5py.VirtualLayout(numbers.shape, numbers.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "numbers", numbers.shape)
        file.create_virtual_dataset("virtual", layout)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    numbers = numpy.random.default_rng(0).integers(1, 30_000, 2 * MB // 2, dtype="int16")
    photo = encoded(picture(0, (300, 200)), "JPEG")
    for name, data in {"a.jpg": photo, "cut.jpg": photo[: len(photo) // 2], "broken": b"nonsense" * 99}.items():
        write(folder / name, data)
    write(folder / "large.png", encoded(picture(1, (900, 700))))
    write(folder / "pages.tif", encoded(picture(0), "TIFF", save_all=True, append_images=[picture(1)]))
    for number in range(3):
        write(folder / f"frames/{number:02d}.png", encoded(picture(number)))
    write_video(folder / "a.mp4")
    soundfile.write(folder / "a.flac", numbers[:9000], 8000)
    write_hdf5(folder, numbers)
    numpy.save(folder / "a.npy", numbers)
    with lmdb.open(str(folder / "db")) as database, database.begin(write=True) as transaction:
        transaction.put(b"key", numbers.tobytes())
    for name in ("a.nii.gz", "a.mhd", "a.nhdr", "b.hdr"):
        sitk.WriteImage(sitk.GetImageFromArray(numbers[:1000].reshape(10, 10, 10)), folder / name)
    table = pyarrow.table({"number": numbers[:1000], "odd": numbers[:1000] % 2})
    parquet.write_table(table, folder / "a.parquet"), feather.write_feather(table, folder / "a.arrow")
    parquet.write_to_dataset(table, folder / "parts", ["odd"])
    tensors = {"weights": torch.from_numpy(numbers)}
    safetensors.save_file(tensors, folder / "a.safetensors"), torch.save(tensors, folder / "a.pt")
    return folder


def frames(capture):
    found = []
    while capture.grab():
        found.append(capture.retrieve()[1])
    return found


def opened_later(path):
    capture = cv2.VideoCapture()
    return capture.open(path), frames(capture)


def with_av(path):
    with av.open(path) as container:
        return container.name == path, [frame.to_ndarray() for frame in container.decode(video=0)]


def with_soundfile(path):
    with soundfile.SoundFile(file=Path(path)) as file:
        return file.name == path, file.read()


def with_h5py(path):
    with h5py.File(path) as file:
        return file.filename == path, {name: file[name][:] for name in file}


def with_lmdb(path):
    with lmdb.open(path, readonly=True, lock=False) as database, database.begin() as transaction:
        return isinstance(database, lmdb.Environment), transaction.get(b"key")


def with_safe_open(path):
    with safe_open(filename=path, framework="pt") as file:
        return file.get_tensor("weights")


def with_itk(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


READS = {
    "imread": ("a.jpg", lambda path: cv2.imread(path)),
    "imread, by keyword": ("large.png", lambda path: cv2.imread(filename=path, flags=cv2.IMREAD_GRAYSCALE)),
    "imread, truncated": ("cut.jpg", lambda path: cv2.imread(Path(path))),
    "imreadmulti": ("pages.tif", lambda path: cv2.imreadmulti(path)),
    "VideoCapture": ("a.mp4", lambda path: frames(cv2.VideoCapture(path))),
    "VideoCapture.open": ("a.mp4", opened_later),
    "read_file": ("large.png", lambda path: tvio.read_file(path)),
    "read_image": ("a.jpg", lambda path: tvio.read_image(path)),
    "decode_image": ("a.jpg", lambda path: tvio.decode_image(input=Path(path))),
    "fromfile": ("a.jpg", lambda path: numpy.fromfile(path, "uint8")),
    "numpy.load": ("a.npy", lambda path: numpy.load(path)),
    "av": ("a.mp4", with_av),
    "soundfile": ("a.flac", with_soundfile),
    "h5py": ("part.h5", with_h5py),
    "lmdb": ("db", with_lmdb),
    **{f"SimpleITK, {name}": (name, with_itk) for name in ("a.nii.gz", "a.mhd", "a.nhdr", "b.hdr")},
    "SimpleITK, a series": ("frames/00.png", lambda path: with_itk([path, path.replace("00.png", "01.png")])),
    "read_table": ("a.parquet", lambda path: parquet.read_table(path).to_pydict()),
    "ParquetFile": ("a.parquet", lambda path: parquet.ParquetFile(path).read().to_pydict()),
    "read_schema": ("a.parquet", lambda path: parquet.read_schema(path).names),
    "feather": ("a.arrow", lambda path: feather.read_table(path, memory_map=True).to_pydict()),
    "memory_map": ("large.png", lambda path: pyarrow.memory_map(path).read()),
    "safe_open": ("a.safetensors", with_safe_open),
    "load_file": ("a.safetensors", lambda path: safetensors.load_file(path)),
    "torch.load": ("a.pt", lambda path: torch.load(path, mmap=True)),
}
#: These also look at the mount.
FROM_FOLDERS = {
    "read_table, one column": ("a.parquet", lambda path: parquet.read_table(path, columns=["odd"]).to_pydict()),
    "read_table, a folder": ("parts", lambda path: parquet.read_table(path).to_pydict()),
    "read_parquet": ("a.parquet", lambda path: pandas.read_parquet(path).to_dict()),
    "read_parquet, a folder": ("parts", lambda path: pandas.read_parquet(path).to_dict()),
}


def outcome(read, path):
    try:
        return read(str(path))
    except Exception as error:
        return type(error), str(error).split("time = ")[0]


@pytest.mark.parametrize("way", READS | FROM_FOLDERS)
def test_it_gives_its_own_result_through_faults_and_then_from_the_cache(make_mount, files, way, warned):
    name, read = (READS | FROM_FOLDERS)[way]
    expected = read(str(files / name))
    mount = make_mount(files, error_ppm=200_000, short_ppm=200_000)
    steadyfs.install(mount.path)
    for _ in range(4):
        numpy.testing.assert_equal(comparable(read(str(mount.path / name))), comparable(expected))
    assert steadyfs.stats()["hits"] and warned() == []
    steadyfs.configure(timeout=0.3, give_up_after=5)  # only now, or a busy machine would seem to be an outage
    mount.set(error_ppm=0, short_ppm=0, hang=way in READS)
    fetched = steadyfs.stats()["bytes_from_source"]
    numpy.testing.assert_equal(comparable(read(str(mount.path / name))), comparable(expected))
    assert steadyfs.stats()["bytes_from_source"] == fetched
    mount.set(hang=0)


def comparable(result):
    if isinstance(result, dict):
        return {key: comparable(value) for key, value in result.items()}
    return result.numpy() if isinstance(result, torch.Tensor) else result


@pytest.mark.parametrize("name", ["missing.bin", "broken", "frames"])
def test_its_answer_for_a_bad_file_is_its_own(make_mount, files, name):
    path = make_mount(files).path / name
    expected = {way: outcome(read, path) for way, (_, read) in READS.items()}
    steadyfs.install(path.parent)
    for way, (_, read) in READS.items():
        numpy.testing.assert_equal(comparable(outcome(read, path)), comparable(expected[way]), way)


def test_an_outage_raises(make_mount, files):
    mount = make_mount(files)
    steadyfs.configure(timeout=0.1, give_up_after=0.2)
    steadyfs.install(mount.path)
    os.stat(mount.path)
    mount.set(hang=1)
    for name, read in READS.values():
        with pytest.raises(steadyfs.SourceUnavailableError):
            read(str(mount.path / name))
    mount.set(hang=0)
    assert_nothing_left()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("links.h5", with_h5py),
        ("frames/%02d.png", lambda path: frames(cv2.VideoCapture(path))),
        ("frames/00.png", lambda path: frames(cv2.VideoCapture(path, cv2.CAP_IMAGES))),
        ("frames/%02d.png", with_av),
    ],
)
def test_a_file_that_names_its_neighbours(make_mount, files, name, read):
    mount = make_mount(files)
    steadyfs.install(mount.path)
    numpy.testing.assert_equal(read(str(mount.path / name)), read(str(files / name)))


def test_writers_and_their_followers_pass_through(writable, source, warned):
    steadyfs.install(writable)
    soundfile.write(writable / "a.wav", numpy.zeros(9), 8000), write_video(writable / "a.mp4")
    with soundfile.SoundFile(writable / "a.wav", "r+") as sound:
        sound.write(numpy.zeros(20))
    assert len(soundfile.read(source / "a.wav")[0]) == 20 and (source / "a.mp4").stat().st_size
    with h5py.File(writable / "a.h5", "w", libver="latest") as file:
        file["not flushed"] = [1]
        with h5py.File(writable / "a.h5") as reader:
            assert list(reader) == ["not flushed"]
    h5py.File(writable / "a.h5", swmr=True).close()
    lmdb.open(str(writable / "db")).close()
    for _ in range(2):
        lmdb.open(str(writable / "db"), readonly=True).close()
    assert steadyfs.stats()["misses"] == 0
    assert ["swmr=True" in warning or "lock=False" in warning for warning in warned()] == [True, True]


def test_a_call_holds_nothing_afterwards(make_mount, files, cache):
    mount = make_mount(files)
    steadyfs.install(mount.path)
    for _ in range(2):
        with_h5py(str(mount.path / "part.h5")), with_lmdb(str(mount.path / "db"))
    store = steadyfs._runtime.current_runtime().cache.store()
    assert [store.copies.is_held(id) for id in store.copies.ids()] == [False, False]
    assert_nothing_left()


def test_stand_ins_can_be_pickled_and_are_undone(cached):
    before = cv2.imread, h5py.File.__init__, lmdb.open, torch.load
    steadyfs.install(cached)
    for function in (cv2.imread, tvio.read_file, torch.load, parquet.read_table, av.open):
        assert pickle.loads(pickle.dumps(function)) is function
    steadyfs.uninstall()
    assert (cv2.imread, h5py.File.__init__, lmdb.open, torch.load) == before


def test_libraries_that_are_imported_later(make_mount, files):
    script = """
        import importlib.util
        steadyfs.install(sys.argv[1])
        assert not {"cv2", "PIL.Image", "numpy"} & sys.modules.keys() and importlib.util.find_spec("cv2")
        from cv2 import imread
        from lmdb import open as open_lmdb
        from pyarrow.parquet import read_table
        from safetensors.numpy import load_file
        os.chdir(sys.argv[1])
        imread("a.jpg"), open_lmdb("db", readonly=True, lock=False), read_table("a.parquet"), load_file("a.safetensors")
        print(steadyfs.stats()["misses"])
    """
    assert python(script, make_mount(files).path) == "4\n"


OWN_LIBRARY = b"""
import os

def size(unit, path):
    return os.fstat(os.open(path, os.O_RDONLY)).st_size // unit

class Folder:
    def __init__(self, path):
        self.names = os.listdir(os.open(path, os.O_RDONLY))

    @classmethod
    def size(cls, path):
        return os.fstat(os.open(path, os.O_RDONLY)).st_size
"""


def test_readers_that_the_user_names(mount, source):
    write(Path("mine/__init__.py"), b""), write(Path("mine/io.py"), OWN_LIBRARY), write(source / "set/a", b"abc")
    script = """if True:
        import sys, steadyfs
        from mine.io import size, Folder
        file = sys.argv[1] + "/set/a"
        print(size(1, file), size(path=file, unit=3), Folder(sys.argv[1] + "/set").names, Folder.size(file))
        print(steadyfs.stats()["hits"] + steadyfs.stats()["misses"])
    """
    readers = [f"--reader=mine.io.{name}" for name in ("size", "Folder", "Folder.size", "misspelt")]
    done = command("run", "--root", mount.path, *readers, sys.executable, "-c", script, mount.path)
    assert done.stdout.splitlines() == ["3 1 ['a'] 3", "4"]
    assert "mine.io.misspelt is not as expected" in done.stderr
    with pytest.raises(steadyfs.ConfigError, match="named in full"):
        steadyfs.install(mount.path, readers=["size"])


def test_a_hook_whose_library_has_changed_steps_aside(cached, monkeypatch, warned):
    changed = types.ModuleType("pyarrow.feather")
    changed.read_table = original = lambda columns, source: source
    monkeypatch.setitem(sys.modules, "pyarrow.feather", changed)
    new_job()
    steadyfs.install(cached)
    assert importlib.import_module("pyarrow.feather").read_table is original
    (warning,) = warned()
    assert "parameters have changed" in warning


def test_a_second_install_keeps_names_that_were_imported(cached):
    script = """
        steadyfs.install(sys.argv[1])
        from cv2 import imread
        steadyfs.install(sys.argv[1])
        imread(sys.argv[1] + "/a.png")
        print(steadyfs.stats()["misses"])
    """
    assert python(script, write(cached / "a.png", encoded(picture())).parent) == "1\n"


def test_a_named_reader_that_writes_loses_nothing(cached, monkeypatch):
    def convert(output):
        os.write(os.open(output, os.O_WRONLY), b"new")

    library = types.ModuleType("library")
    library.convert, library.open = convert, lambda path, mode: os.fdopen(os.open(path, os.O_WRONLY), mode)
    monkeypatch.setitem(sys.modules, "library", library)
    steadyfs.install(cached, readers=["library.convert", "library.open"])
    library.convert(write(cached / "a", b"old"))
    with library.open(write(cached / "b", b"old"), "w") as file:
        file.write("new")
    assert (cached / "a").read_bytes() == (cached / "b").read_bytes() == b"new"


def test_a_playlist_of_an_unknown_kind_and_a_column_of_file_names(make_mount, files):
    def observe():
        names = parquet.read_table(path / "a.parquet", columns=["__filename"])
        return len(frames(cv2.VideoCapture(str(path / "list.ffcat")))), names[0][0].as_py()

    write(files / "list.ffcat", b"ffconcat version 1.0\nfile a.mp4\n")
    path = make_mount(files).path
    expected = observe()
    steadyfs.install(path)
    assert observe() == expected and expected[0]


def test_a_call_for_which_no_copy_can_be_made_says_so(cached, monkeypatch, warned):
    def fail(data):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("steadyfs._paths.memory_file", fail)
    path = write(cached / "a.png", encoded(picture()))
    steadyfs.install(cached)
    assert cv2.imread(cached / "missing.png") is None and warned() == []
    assert cv2.imread(path).shape == (32, 48, 3)
    (warning,) = warned()
    assert "straight from its mount" in warning and "Too many open files" in warning

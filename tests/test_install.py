"""install() and `steadyfs run`: code that cannot be edited."""

import builtins
import bz2
import functools
import glob
import inspect
import io
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from os import walk as walk_imported_early
from pathlib import Path

import pytest
from PIL import Image

import steadyfs
from steadyfs._read.ranges import InRanges

from .support import MB, SkippingClock, command, encoded, free_port, new_job, picture, posix_only, python, until, write


@pytest.fixture
def tree(source):
    for name in ("a.txt", "sub/b.txt", "sub/deep/c.txt"):
        write(source / name, name.encode())
    write(source / "a.png", encoded(picture()))
    (source / "link").symlink_to("sub")
    (source / "dangling").symlink_to("nowhere")
    return source


@pytest.fixture
def root(mount, tree):
    steadyfs.install(mount.path)
    return mount.path


def entry_facts(entry):
    kinds = [test(follow_symlinks=follow) for test in (entry.is_dir, entry.is_file) for follow in (True, False)]
    return (
        entry.name,
        entry.path,
        os.fspath(entry),
        kinds,
        entry.is_symlink(),
        entry.stat(follow_symlinks=False).st_size,
        entry.inode(),
    )


def closing(file):
    with file:
        return file.read()


def kinds(path):
    """Of a Path, or of its `info`."""
    return path.exists(), path.is_dir(), path.is_file(), path.is_symlink()


def kinds_without_following(path):
    return [test(follow_symlinks=False) for test in (path.exists, path.is_dir, path.is_file)]


def copied(folder, **options):
    """What Path.copy makes of it."""
    copy = folder.copy(tempfile.mkdtemp(dir=".") + "/copy", **options)
    paths = sorted(copy.rglob("*"))
    return [(path.relative_to(copy), path.is_symlink(), path.is_file() and path.read_bytes()) for path in paths]


NAMES = ("", "a.txt", "link", "dangling", "none", "a.txt/x")
PATTERNS = ("*", "*/", "**", "**/*.txt", "*/b.txt", "*/none", "sub/../*.txt", "sub/deep/c.txt", "dangling", "none/*")
QUESTIONS = [
    lambda root: [closing(open(root / "a.txt", mode)) for mode in ("r", "rb")],  # noqa: SIM115
    lambda root: closing(io.open(file=os.fsencode(root / "a.txt"), mode="rb", buffering=0)),  # noqa: UP020, SIM115
    lambda root: [(root / "a.txt").read_text("utf-8"), (root / "link/b.txt").read_bytes()],
    lambda root: [sorted(os.listdir(root)), sorted(os.listdir(os.fsencode(root))), sorted(root.iterdir())],
    lambda root: sorted(map(entry_facts, os.scandir(root))),
    lambda root: sorted((top, sorted(a), sorted(b)) for top, a, b in os.walk(root)),
    lambda root: sorted(top for top, _, _ in os.walk(root, followlinks=True)),
    lambda root: [
        sorted(glob.glob(f"{root}/**/*.txt", recursive=True)),
        sorted(root.glob("sub/*")),
        sorted(root.rglob("c*")),
    ],
    lambda root: [
        [test(root / name) for name in NAMES]
        for test in (os.path.exists, os.path.lexists, os.path.isfile, os.path.isdir, os.path.islink, Path.exists)
    ],
    lambda root: [os.stat(root / "link").st_mode, os.lstat(root / "link").st_mode, os.path.getsize(root / "a.txt")],
    lambda root: [os.access(root / name, mode) for name in ("a.txt", "none") for mode in (os.F_OK, os.R_OK)],
    lambda root: [Image.open(root / "a.png").tobytes(), Image.open(root / "a.png").filename],
    lambda root: [sorted(root.glob(pattern)) for pattern in PATTERNS],
    lambda root: [sorted(root.rglob(pattern)) for pattern in ("*", "*/", "b.txt", "deep/*")],
    lambda root: [sorted(glob.glob(pattern, root_dir=root, recursive=True)) for pattern in PATTERNS],
    lambda root: [kinds(root / name) for name in NAMES],
    # These names reach the mount through no listing, so each is a chance for a fault.
    lambda root: [list(root.glob("sub/deep/c.txt")) for _ in range(20)],
]
QUESTIONS += [
    lambda root: sorted((top, sorted(a), sorted(b)) for top, a, b in root.walk()),
    lambda root: sorted(top for top, _, _ in root.walk(top_down=False, follow_symlinks=True)),
    lambda root: sorted(root.glob("SUB/*.TXT", case_sensitive=False)),
]
QUESTIONS += [
    lambda root: sorted(root.rglob("*.txt", recurse_symlinks=True)),
    lambda root: [kinds_without_following(root / name) for name in NAMES],
]
QUESTIONS += [
    lambda root: [(kinds(path.info), kinds_without_following(path.info)) for path in map(root.joinpath, NAMES)],
    lambda root: [(kinds(path.info), kinds_without_following(path.info)) for path in sorted(root.iterdir())],
    lambda root: [copied(root / "link"), copied(root / "sub", follow_symlinks=False)],
]


@pytest.mark.parametrize("ask", QUESTIONS)
def test_answers_outside_a_root_and_through_faults_inside_it_equal_plain_pythons(tree, mount, ask):
    expected = repr(ask(tree))
    steadyfs.install(mount.path)
    assert repr(ask(tree)) == expected
    mount.set(error_ppm=200_000)
    for _ in range(3):
        assert repr(ask(mount.path)).replace(str(mount.path), str(tree)) == expected


def test_a_function_of_the_globber_is_not_replaced_for_its_name_alone(cached, monkeypatch):
    class Globber:
        scandir = lstat = lexists = staticmethod(lambda path: "its own")

    monkeypatch.setattr(glob, "_StringGlobber", Globber, raising=False)
    steadyfs.install(cached)
    assert [Globber.scandir("."), Globber.lstat("."), Globber.lexists(".")] == ["its own"] * 3


def test_globbing_survives_faults_after_an_earlier_wrapper_of_scandir(tree, mount):
    script = """
        import pathlib
        real = os.scandir
        os.scandir = lambda path: real(path)
        steadyfs.install(sys.argv[1])
        assert all(len(list(pathlib.Path(sys.argv[1]).rglob("*.txt"))) == 3 for _ in range(20))
    """
    mount.set(error_ppm=200_000)
    python(script, mount.path)


def test_numpy_gets_a_real_descriptor(root, mount, source):
    numpy = pytest.importorskip("numpy")
    array = numpy.arange(50_000)
    numpy.save(source / "a.npy", array)
    array.tofile(source / "a.raw")
    mount.set(error_ppm=200_000)
    assert (numpy.load(root / "a.npy") == array).all()
    assert (numpy.load(root / "a.npy", mmap_mode="r") == array).all()
    with open(root / "a.raw", "rb") as file:
        file.read(80)
        assert (numpy.fromfile(file, array.dtype, 10) == array[10:20]).all()
        assert file.read(8) == array[20].tobytes()


def test_modules_that_took_open_for_themselves_beforehand(source, mount):
    numpy, root = pytest.importorskip("numpy"), mount.path
    write(source / "a.bz2", bz2.compress(b"1 2"))
    with tarfile.open(source / "a.tar", "w") as archive:
        archive.add(write(source / "numbers", b"1 2"), "numbers")
    steadyfs.install(root)
    mount.set(error_ppm=300_000)
    for _ in range(15):
        with tarfile.open(root / "a.tar") as archive, bz2.open(root / "a.bz2") as file:
            assert archive.extractfile("numbers").read() == file.read() == b"1 2"
        assert numpy.loadtxt(root / "numbers").tolist() == numpy.genfromtxt(root / "numbers").tolist() == [1, 2]
    steadyfs.uninstall()
    assert tarfile.bltn_open is open and walk_imported_early is os.walk


def test_a_second_install_reaches_what_was_imported_after_the_first(cached, tmp_path):
    script = """
        steadyfs.install(sys.argv[1])
        from os.path import isfile
        from builtins import open as opener
        steadyfs.install(sys.argv[2])
        opener(os.path.join(sys.argv[2], "a")).close()
        assert steadyfs.stats()["misses"] == 1 and isfile is os.path.isfile
    """
    python(script, tmp_path / "other", write(cached / "a", b"data").parent)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_new_memmap_for_each_batch_does_not_copy_the_file_each_time(root, source, monkeypatch):
    def batch(at):
        return numpy.memmap(root / "tokens", "u4", "r")[at]

    steadyfs.configure(cache_max_size="10MB")  # so there is no shared copy
    numpy, copies, copy = pytest.importorskip("numpy"), [], InRanges.chunks
    monkeypatch.setattr(InRanges, "chunks", lambda self: copies.append(self) or copy(self))
    for first in (0, 7):
        numpy.arange(first, first + 9_000_000, dtype="u4").tofile(source / "tokens")
        assert [batch(at) for at in range(10)] == list(range(first, first + 10))
    with open(root / "tokens", "rb") as one, open(root / "tokens", "rb") as other:
        assert [numpy.fromfile(file, "u4", 1)[0] for file in (one, one, other)] == [7, 8, 7]
    assert len(copies) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_copy_that_is_no_longer_asked_for_is_let_go(cached, cache):
    def copies():
        links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        return [link for link in links if link.startswith(str(cache)) and link.endswith("(deleted)")]

    clock = new_job(SkippingClock())
    steadyfs.configure(cache_max_size="10MB")
    path, held = write(cached / "large", bytes(34 * MB)), []
    for _ in range(2):
        with steadyfs.open(path) as file:
            file.fileno()
        held.append(len(copies()))
    assert held == [0, 1]
    if not (child := os.fork()):
        os._exit(len(copies()))
    assert os.waitpid(child, 0)[1] == 0
    clock.skip(61)
    until(lambda: not copies())


def test_copying_out_of_a_root(root, mount, tmp_path):
    shutil.copytree(root / "sub", tmp_path / "copy")
    assert (tmp_path / "copy/deep/c.txt").read_text() == "sub/deep/c.txt"


def test_relative_paths_and_symlinks_into_a_root(root, mount, monkeypatch):
    os.symlink(root / "sub", "data")
    assert Path("data/b.txt").read_text() == "sub/b.txt"
    assert os.path.islink("data")
    mount.set(error_ppm=300_000)
    assert all(sorted(os.listdir("data")) == ["b.txt", "deep"] for _ in range(20))
    mount.set(error_ppm=0)
    monkeypatch.chdir(root / "sub")
    assert Path("../a.txt").read_text() == "a.txt"
    assert sorted(os.listdir()) == ["b.txt", "deep"]
    assert steadyfs.stats()["misses"] == 2


def test_an_image_handed_over_as_a_file_is_read_again_if_it_does_not_decode(root, mount):
    mount.set(zero_opens=1)
    with open(root / "a.png", "rb") as file:
        assert Image.open(file).convert("RGB").tobytes() == picture().tobytes()


@pytest.mark.parametrize("knobs", [{"hang": 1}, {"error_ppm": 1_000_000}])
def test_an_outage_is_an_error_and_never_false_or_fewer_files(root, mount, knobs):
    steadyfs.configure(timeout=0.2, give_up_after=0.4)
    walking = os.walk(root)
    next(walking)
    mount.set(**knobs)
    file = root / "a.txt"
    for ask in (
        lambda: list(walking),
        lambda: glob.glob(f"{root}/*/*"),
        lambda: glob.glob(str(file)),
        lambda: list(root.rglob("*")),
        *(
            lambda test=test: test(file)
            for test in (os.path.exists, os.path.isdir, Path.exists, Path.is_file, Path.stat)
        ),
        lambda: os.access(file, os.F_OK),
        lambda: os.listdir(root),
        lambda: os.path.ismount(file),
        lambda: list(os.fwalk(file)),
    ):
        with pytest.raises(steadyfs.SourceUnavailableError):
            ask()
    with pytest.raises(steadyfs.SourceUnavailableError):
        list(walk_imported_early(root))


def begin_outage(mount):
    steadyfs.configure(timeout=0.2, give_up_after=0.4)
    mount.set(error_ppm=1_000_000)


def walks_with_handlers():
    return [os.walk, Path.walk] if sys.version_info >= (3, 12) else [os.walk]


def test_functions_that_were_stored_before_install_do_not_hide_an_outage(tree, mount):
    root = mount.path
    stored = [functools.partial(walk, root) for walk in walks_with_handlers()]
    stored += [functools.partial(find, "*") for find in (root.glob, root.rglob)]
    stored += [functools.partial(find, f"{root}/*") for find in (glob.glob, glob.iglob)]
    tests = [os.path.exists, os.path.lexists, os.path.isfile, os.path.isdir, os.path.islink, os.path.ismount]
    steadyfs.install(root)
    begin_outage(mount)
    for find in stored:
        with pytest.raises(steadyfs.SourceUnavailableError):
            list(find())
    for test in tests:
        with pytest.raises(steadyfs.SourceUnavailableError):
            test(root / "a.txt")


def test_a_walk_that_began_before_install_does_not_hide_an_outage(tree, mount):
    root = mount.path
    begun = [walk(root) for walk in walks_with_handlers()]
    begun += [root.rglob("*.txt"), glob.iglob(f"{root}/**/*.txt", recursive=True)]
    for walk in begun:
        next(walk)
    steadyfs.install(root)
    begin_outage(mount)
    with pytest.raises(steadyfs.SourceUnavailableError):
        os.listdir(root)
    for walk in begun:
        with pytest.raises((steadyfs.SourceUnavailableError, RuntimeError), match=r"has been down|kept failing"):
            list(walk)


@pytest.mark.parametrize("walk", range(len(walks_with_handlers())))
def test_an_outage_ends_a_walk_whatever_its_error_handler_does(root, mount, walk):
    errors = []
    begin_outage(mount)
    with pytest.raises(steadyfs.SourceUnavailableError):
        list(walks_with_handlers()[walk](root, True, errors.append))
    assert errors == []


def test_a_handler_and_a_loops_body_may_catch_an_outage_of_their_own(root, mount, tree, tmp_path):
    def ask(_):
        for question in (os.stat, os.listdir, os.path.exists):
            with pytest.raises(steadyfs.SourceUnavailableError):
                question(root / "sub")
        asked.append(True)

    asked = []
    begin_outage(mount)
    assert list(os.walk(tmp_path / "missing", onerror=ask)) == []
    for walk in walks_with_handlers():
        assert list(walk(tmp_path / "missing", True, ask)) == []
    for found in itertools.chain(os.walk(tree / "sub"), tree.glob("*.png"), glob.iglob(f"{tree}/*.png")):
        ask(found)
    assert len(asked) == 1 + len(walks_with_handlers()) + 4


def test_walks_keep_their_signatures_and_get_their_code_back(cached):
    def describe():
        return [(inspect.signature(function), inspect.isgeneratorfunction(function)) for function in functions]

    def insides():
        return [(function.__code__, function.__kwdefaults__, dict(vars(function))) for function in functions]

    functions = [os.walk, glob.iglob, Path.glob]
    described, before = describe(), insides()
    steadyfs.install(cached)
    assert describe() == described
    steadyfs.uninstall()
    assert insides() == before


def test_walks_that_somebody_had_wrapped_do_not_hide_an_outage(tree, mount, monkeypatch):
    def wrapped(function):
        return lambda *args, **options: function(*args, **options)

    monkeypatch.setattr(os, "walk", wrapped(os.walk))
    monkeypatch.setattr(Path, "glob", wrapped(Path.glob))
    steadyfs.install(mount.path)
    begin_outage(mount)
    try:
        for find in (os.walk, lambda root: root.glob("*")):
            with pytest.raises(steadyfs.SourceUnavailableError):
                list(find(mount.path))
    finally:
        steadyfs.uninstall()


@pytest.mark.parametrize("options", [{}, {"follow_symlinks": False}, {"effective_ids": True}])
def test_access_never_waits_for_the_mount_on_the_callers_thread(root, mount, options):
    steadyfs.configure(timeout=0.2, give_up_after=0.6)
    file = root / "a.txt"
    assert os.access(file, os.R_OK, **options) and not os.access(file, os.W_OK, **options)
    mount.reset_counters()
    mount.set(stall_trip=1 if options else 2, stall_ms=8000)  # without options, the first trip only asks if it exists
    assert os.access(file, os.R_OK, **options)
    assert mount.counters()["waiting"] == 1  # a second attempt has overtaken it


def test_no_glob_and_no_method_of_a_path_hides_an_outage(root, mount):
    file = root / "a.txt"
    questions = {
        "glob": lambda: list(root.glob("*")),
        "glob for a name": lambda: list(root.glob("a.txt")),
        "rglob": lambda: list(root.rglob("*")),
        "iterdir": lambda: list(root.iterdir()),
        "glob.glob from **": lambda: glob.glob("**/*.txt", root_dir=root, recursive=True),
    }
    for name in ("exists", "is_dir", "is_file", "is_symlink", "is_fifo", "is_socket", "is_block_device"):
        questions[name] = getattr(file, name)
    questions["walk"] = lambda: list(root.walk())
    for name in ("exists", "is_dir", "is_file"):
        questions[f"{name} without following"] = functools.partial(getattr(file, name), follow_symlinks=False)
    for name in ("exists", "is_dir", "is_file", "is_symlink"):
        questions[f"info.{name}"] = getattr(file.info, name)
    questions["info.exists of a listed path"] = next(path for path in root.iterdir() if path == file).info.exists
    questions["copy"] = lambda: (root / "sub").copy("copy")
    steadyfs.configure(timeout=0.2, give_up_after=0.4)
    mount.set(error_ppm=1_000_000)
    wrong = {}
    for name, ask in questions.items():
        try:
            wrong[name] = ask()
        except steadyfs.SourceUnavailableError:
            pass
        except RuntimeError as error:
            wrong[name] = error
    assert wrong == {}


def test_writes_and_other_paths_are_untouched(cached, tmp_path):
    steadyfs.install(cached)
    outside = write(tmp_path / "source2" / "a", b"")
    for path, mode in [(cached / "new", "wb"), (cached / "new", "r+b"), (cached / "new", "ab"), (outside, "rb")]:
        with open(path, mode) as file:
            assert type(file.raw) is io.FileIO
    with open(os.open(cached / "new", os.O_RDONLY), "rb") as file:
        assert type(file.raw) is io.FileIO
    for mistake, error in [
        ("", FileNotFoundError),
        ("s3://bucket/key", OSError),
        (None, TypeError),
        ("a\0", ValueError),
    ]:
        with pytest.raises(error):
            open(mistake)  # noqa: SIM115
    (cached / "new").write_text("written")
    assert (cached / "new").read_text() == "written"
    assert steadyfs.stats()["misses"] == 1


def test_uninstall_restores_everything(source):
    def snapshot():
        globber, info = getattr(glob, "_StringGlobber", object), type(getattr(Path(), "info", None))
        owners = (builtins, io, os, os.path, glob, globber, Path, info, Image)
        return [dict(vars(owner)) for owner in owners], set(os.supports_fd), list(sys.meta_path)

    steadyfs.install(source), steadyfs.uninstall()  # imports what it needs
    before = snapshot()
    steadyfs.install(source)
    steadyfs.install(source / "another")
    assert snapshot() != before
    assert pickle.loads(pickle.dumps(open)) is open and type("Holder", (), {"opener": open})().opener is open
    steadyfs.uninstall()
    assert snapshot() == before


def test_roots_come_from_the_config_and_having_none_is_an_error(cached):
    for roots in ([], ["s3://bucket"]):
        with pytest.raises(steadyfs.ConfigError, match="root"):
            steadyfs.install(*roots)
    assert "no roots" in command("run", "--", "true", expect=2).stderr
    steadyfs.configure(mounts={cached: {}})
    steadyfs.install()
    steadyfs.configure(timeout=5)
    assert write(cached / "a", b"data").read_bytes() == b"data"
    assert steadyfs.stats()["misses"] == 1


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_it_reaches_workers(cached, method):
    steadyfs.install(cached)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(Path.read_bytes, write(cached / "a", b"data")).result() == b"data"
    assert steadyfs.stats()["misses"] == 1


def run(root, *argv, **options):
    return command("run", "--root", root, "--", sys.executable, *argv, **options)


def test_run_keeps_the_users_sitecustomize_and_the_exit_status(cached, tmp_path, monkeypatch):
    write(tmp_path / "site" / "sitecustomize.py", b"MINE = 'still here'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    inner = f"print(open({str(write(cached / 'a', b'data'))!r}, 'rb').raw)"
    script = f"""if True:
        import subprocess, sys, sitecustomize
        print(sitecustomize.MINE, flush=True)
        subprocess.run([sys.executable, "-c", {inner!r}])
        sys.exit(7)
    """
    out = run(cached, "-c", script, expect=7).stdout
    assert "still here" in out and "<steadyfs file" in out
    assert "cannot run" in command("run", "--root", cached, "--", "no-such-program", expect=127).stderr


def test_run_keeps_its_config_for_a_program_that_changes_folder(cached, tmp_path):
    write(Path("steadyfs.toml"), b"[defaults]\nuse_cache = true")
    environment = {name: value for name, value in os.environ.items() if name != "STEADYFS_USE_CACHE"}
    inner = f"import steadyfs; open({str(write(cached / 'a', b'data'))!r}).close(); print(steadyfs.stats()['misses'])"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], cwd='..')"
    assert command("run", "--root", cached, sys.executable, "-c", outer, env=environment).stdout.strip() == "1"


def test_uninstall_leaves_a_later_wrapper_and_no_import_hook(cached):
    script = """
        import builtins
        hooks = list(sys.meta_path)
        steadyfs.install(sys.argv[1])
        ours = builtins.open
        builtins.open = theirs = lambda *args: ours(*args)
        steadyfs.uninstall()
        assert builtins.open is theirs and sys.meta_path == hooks
        assert open(os.path.join(sys.argv[1], "a")).read() == "data" and not steadyfs.stats()["misses"]
    """
    python(script, write(cached / "a", b"data").parent)


def test_an_earlier_wrapper_of_open_goes_on_working(cached, tmp_path):
    script = """
        import builtins, io
        real, seen = open, []
        builtins.open = lambda path, *args, **options: seen.append(path) or real(path, *args, **options)
        steadyfs.install(os.path.dirname(sys.argv[1]))
        assert [opener(path).read() for opener in (open, io.open) for path in sys.argv[1:]] == ["in", "out"] * 2
        assert sys.argv[2] in seen and steadyfs.stats()["hits"] == 1
    """
    python(script, write(cached / "a", b"in"), write(tmp_path / "b", b"out"))


def test_functions_that_were_stored_beforehand_can_be_pickled(cached):
    stored = [open, Image.open, os.path.isfile, os.path.lexists, os.walk, os.stat, glob.iglob]
    before = pickle.dumps(stored)
    steadyfs.install(cached)
    meanwhile = pickle.dumps(stored)
    assert pickle.loads(meanwhile) == stored
    steadyfs.uninstall()
    assert pickle.loads(meanwhile) == stored and pickle.dumps(stored) == before


def test_methods_of_path_can_be_pickled_whenever_they_were_stored(cached):
    stored = [Path.glob, Path.is_file]
    before = pickle.dumps(stored)
    steadyfs.install(cached)
    both = [*stored, Path.glob, Path.is_file]
    assert pickle.loads(pickle.dumps(both)) == both
    steadyfs.uninstall()
    assert pickle.dumps(stored) == before


def test_an_entry_asks_for_its_attributes_once(root, mount):
    entry = next(entry for entry in os.scandir(root) if entry.name == "a.txt")
    first = entry.stat()
    mount.reset_counters()
    assert entry.stat() == first and not mount.counters()["trips"]


@posix_only
def test_run_passes_on_signals(cached):
    script = """if True:
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: exit(9))
        print(flush=True)
        for _ in range(600):  # a signal that comes just before a sleep is handled only after it
            time.sleep(0.1)
    """
    argv = [sys.executable, "-m", "steadyfs", "run", "--root", cached, sys.executable, "-c", script]
    for sent, status in [(signal.SIGUSR1, 9), (signal.SIGTERM, -signal.SIGTERM)]:
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            child.send_signal(sent)
            assert child.wait(20) == status


UNMODIFIED = """
    import hashlib, sys, torch
    from torchvision import datasets, transforms

    root = sys.argv[1]
    augment = transforms.Compose([transforms.RandomCrop(24), transforms.PILToTensor()])
    for dataset in [
        datasets.ImageFolder(f"{root}/folder", augment),
        datasets.CocoDetection(f"{root}/coco", f"{root}/coco.json", augment, lambda notes: notes[0]["id"]),
        datasets.VOCSegmentation(root, transform=augment, target_transform=augment),
    ]:
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=2, multiprocessing_context="fork")
        batches = [part.numpy().tobytes() for _ in range(2) for batch in loader for part in batch]
        print("batches", len(dataset), hashlib.sha256(b"".join(batches)).hexdigest())
        if "steadyfs" in sys.modules:
            print("ahead", sys.modules["steadyfs"].stats()["read_ahead"])
"""


@pytest.mark.torch
def test_an_unmodified_torchvision_script(mount, source, tmp_path):
    pytest.importorskip("torchvision"), pytest.importorskip("pycocotools")
    ids, voc = range(7, 700, 7), source / "VOCdevkit" / "VOC2012"
    for number in ids:
        photo = encoded(picture(number), "JPEG")
        for path in (
            f"folder/c{number % 10}/{number}.jpg",
            f"coco/photo-{number**2:x}.jpg",
            voc / f"JPEGImages/{number}.jpg",
        ):
            write(source / path, photo)
        write(voc / f"SegmentationClass/{number}.png", encoded(picture(-number, mode="P")))
    write(voc / "ImageSets/Segmentation/train.txt", "\n".join(map(str, ids)).encode())
    images = [{"id": number, "file_name": f"photo-{number**2:x}.jpg"} for number in ids]
    notes = [{"id": number + 1, "image_id": number} for number in ids]
    write(source / "coco.json", json.dumps({"images": images, "annotations": notes}).encode())
    script = write(tmp_path / "train.py", textwrap.dedent(UNMODIFIED).encode())
    expected = subprocess.check_output([sys.executable, script, source], text=True).splitlines()[-3:]
    mount.set(error_ppm=50_000)
    lines = run(mount.path, script, mount.path).stdout.splitlines()[-6:]
    assert lines[::2] == expected and all(line.split()[1] == "99" for line in expected)
    so_far = [0, *(int(line.split()[1]) for line in lines[1::2])]
    for before, after, files_a_sample in zip(so_far, so_far[1:], [1, 1, 2], strict=False):
        assert after - before > 0.85 * 2 * 99 * files_a_sample
    assert mount.counters()["faults"] > 30


@pytest.mark.torch
def test_run_reaches_the_ranks_of_torchrun(cached, tmp_path):
    pytest.importorskip("torch")

    script = write(tmp_path / "train.py", b"import sys; print(open(sys.argv[1], 'rb').raw)")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    assert run(cached, *launcher, script, write(cached / "a", b"")).stdout.count("<steadyfs file") == 2


def test_run_says_when_a_root_does_not_exist(cached):
    done = command("run", "--root", cached, "--root", cached / "typo", "--", sys.executable, "-c", "print(1)")
    assert done.stdout == "1\n" and done.stderr.count("does not exist") == 1 and "typo" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
def test_a_pipe_below_a_root_is_left_to_the_built_in(cached):
    os.mkfifo(cached / "pipe")
    steadyfs.install(cached)
    with subprocess.Popen(["sh", "-c", "echo one > pipe"], cwd=cached), open(cached / "pipe") as pipe:
        assert pipe.read() == "one\n"


def test_run_starts_the_program_while_the_mount_hangs(mount):
    mount.set(hang=1)
    assert command("run", "--root", mount.path / "data", "--", sys.executable, "-c", "print(1)").stdout == "1\n"

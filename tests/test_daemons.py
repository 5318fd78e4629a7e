"""Programs that close their descriptors, change their user or have no home, and mounts that decrypt."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

import steadyfs

from .rigs import daemons
from .rigs.servers import HttpServer
from .support import KB, MB, command, files_in, finish, make_files, python, start, until, write

NOBODY = 54321  # in no passwd file


@pytest.fixture
def public(monkeypatch):
    """A folder that another user can enter, with the cache and the shared state in it."""
    if os.name != "posix" or os.geteuid():
        pytest.skip("changing the user needs root")
    folder = Path(tempfile.mkdtemp())
    for name, variable in [(".", ""), ("cache", "STEADYFS_CACHE_DIR"), ("run", "STEADYFS_RUNTIME_DIR"), ("data", "")]:
        (folder / name).mkdir(exist_ok=True)
        (folder / name).chmod(0o777)
        if variable:
            monkeypatch.setenv(variable, str(folder / name))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("fork", ["", "os.fork() and os._exit(os.wait()[1])"], ids=["in place", "after a fork"])
def test_files_opened_after_closerange_are_the_programs_own(mount, source, fork):
    make_files(source, 200, 5 * KB)
    script = f"""
        import gc
        paths = [f"{{sys.argv[1]}}/{{name}}" for name in sorted(os.listdir(sys.argv[1]))]
        steadyfs.read_bytes(paths[0])
        steadyfs.prefetch(paths[:100])
        {fork}
        os.closerange(3, 4096)
        logs = [open(f"log{{number}}", "w+") for number in range(100)]
        for _ in range(2):
            hits = steadyfs.stats()["hits"]
            assert all(steadyfs.read_bytes(path) == open(path, "rb").read() for path in paths)
        assert steadyfs.stats()["hits"] - hits == len(paths)
        steadyfs.configure()
        steadyfs.read_bytes(paths[0]), gc.collect()
        for log in logs:
            log.write("a line")
            log.close()
    """
    mount.set(latency_us=500)
    python(script, mount.path)
    assert [path.read_bytes()[:99] for path in Path().glob("log*")] == [b"a line"] * 100


def test_a_read_under_way_at_closerange_changes_no_file_of_the_programs(mount, source):
    """A file of whole pages takes one more round trip between its opening and its reading."""
    write(source / "first", b"x"), write(source / "a", bytes(4096))
    script = """
        import fcntl
        steadyfs.read_bytes(f"{sys.argv[1]}/first")
        print(flush=True), sys.stdin.readline()
        steadyfs.prefetch(f"{sys.argv[1]}/a")
        sys.stdin.readline()
        os.closerange(3, 4096)
        logs = [open(f"log{number}", "a") for number in range(20)]
        print(flush=True), sys.stdin.readline()
        print({fcntl.fcntl(log, fcntl.F_GETFL) & (os.O_APPEND | os.O_DIRECT) for log in logs} == {os.O_APPEND})
    """
    child = start(script, mount.path, stdin=-1)
    child.stdout.readline()
    mount.reset_counters()
    mount.set(stall_trip=3, stall_ms=1000)
    print(file=child.stdin, flush=True)
    until(lambda: mount.counters()["waiting"])
    print(file=child.stdin, flush=True)
    child.stdout.readline()
    until(lambda: mount.counters()["opens"] > 1 or not mount.counters()["handles"])
    assert finish(child) == "True\n"


def test_urls_can_be_read_after_closerange(tmp_path):
    if reason := HttpServer.unavailable():
        pytest.skip(reason)
    script = """
        steadyfs.configure(timeout=5, give_up_after=10)
        for _ in range(2):
            print(steadyfs.read_bytes(sys.argv[1]))
            os.closerange(3, 4096)
    """
    with HttpServer(tmp_path / "server") as server:
        server.put("a", b"data")
        assert python(script, server.url("a")).split() == ["b'data'"] * 2


@pytest.mark.parametrize("revalidate", ["always", "never"])
@pytest.mark.parametrize("change", ["setuid", "seteuid"])
def test_another_user_is_denied_what_open_denies(public, change, revalidate, monkeypatch):
    monkeypatch.setenv("STEADYFS_REVALIDATE", revalidate)
    write(public / "data/secret", b"secret").chmod(0o600)
    write(public / "data/open", b"open").chmod(0o644)
    script = f"""
        os.chdir(sys.argv[1])
        steadyfs.read_bytes("secret"), steadyfs.prefetch("secret")
        os.{change}({NOBODY})
        for name in ("secret", "open", "open"):
            try:
                print(steadyfs.read_bytes(name))
            except PermissionError:
                print("denied")
    """
    with daemons.bindfs(public / "data", public / "mount") as point:
        assert python(script, point).split() == ["denied", "b'open'", "b'open'"]
    assert [folder.stat().st_uid for folder in sorted((public / "cache").iterdir())] == [0, NOBODY]


def test_a_user_with_no_home_and_no_passwd_entry(public, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_CACHE_HOME", "STEADYFS_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(public / "cache"))
    write(public / "data/a", b"data")
    script = f"""
        import encodings.ascii, platformdirs.unix, pwd  # Python itself may lie where this user cannot read
        os.setuid({NOBODY})
        print(steadyfs.read_bytes(sys.argv[1]), steadyfs.read_bytes(sys.argv[1]), steadyfs.stats()["hits"])
    """
    with daemons.bindfs(public / "data", public / "mount") as point:
        assert python(script, point / "a", cwd=public) == "b'data' b'data' 1\n"


@pytest.mark.parametrize("daemon", [daemons.gocryptfs, daemons.encfs])
def test_what_a_mount_decrypts_reaches_no_disk(daemon, source, tmp_path, cache):
    def is_on_disk():
        return any(b"plain text" in path.read_bytes() for path in files_in(cache))

    with daemon(source, tmp_path / "plain") as point:
        path = write(point / "a", b"plain text")
        assert steadyfs.prewarm(point).fetched == 0
        with steadyfs.open(path) as file, steadyfs.local_path(path) as copy:
            assert file.read() == os.pread(file.fileno(), 99, 0) == Path(copy).read_bytes() == b"plain text"
            assert os.fstat(file.fileno()).st_dev != tmp_path.stat().st_dev and copy.startswith("/dev/shm/")
        assert not is_on_disk() and "This mount decrypts" in command("doctor", point).stdout
        steadyfs.configure(mounts={point: {"use_cache": True}})
        assert steadyfs.read_bytes(path) == b"plain text" and is_on_disk()


def test_nor_does_it_through_a_link_from_another_mount(mount, source, tmp_path, cache):
    (tmp_path / "cipher").mkdir()
    with daemons.gocryptfs(tmp_path / "cipher", tmp_path / "plain") as point:
        (source / "link").symlink_to(write(point / "a", b"plain text"))
        with steadyfs.open(mount.path / "link") as file, steadyfs.local_path(mount.path / "link") as copy:
            assert file.read() == b"plain text" and copy.startswith("/dev/shm/")
            assert os.fstat(file.fileno()).st_dev != tmp_path.stat().st_dev
    assert not any(b"plain text" in path.read_bytes() for path in files_in(cache))


def test_the_descriptor_of_a_decrypted_file_is_never_another_files(source, tmp_path):
    with daemons.gocryptfs(source, tmp_path / "plain") as point:
        with steadyfs.open(write(point / "small", b"old")) as file:
            write(point / "draft", b"new").replace(point / "small")
            assert os.pread(file.fileno(), 9, 0) == b"old"
        write(point / "large", bytes(34 * MB))
        with steadyfs.open(point / "large") as file, steadyfs.open(point / "large") as other:
            assert os.pread(other.fileno(), 1, 0) == b"\0"
            write(point / "draft", b"n" * 34 * MB).replace(point / "large")
            with pytest.raises(OSError, match="changed"):
                file.fileno()

"""Against a real Linux NFS client and server. `make test-nfs` runs these inside the guest that has them."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import steadyfs

from ..support import KB, MB, assert_nothing_left, encoded, finish, make_files, picture, start, until, write
from ..test_freshness import replace, rewrite_keeping_size_and_mtime

KINDS = ["v3-hard", "v3-soft", "v4.2-hard", "v4.2-soft"]
each_mount = pytest.mark.parametrize("kind", KINDS)


def seen_through(kind, export):
    folder = Path(os.environ["NFS_MOUNTS"], kind, export.name)
    until(lambda: os.path.isdir(folder), 60)  # after an outage, a soft mount fails until TCP tries again
    return folder


def outage(state):
    subprocess.run(["nfs-outage", state], check=True)


@each_mount
@pytest.mark.parametrize("change", [rewrite_keeping_size_and_mtime, replace])
def test_a_change_is_seen_at_once(export, kind, change):
    path = seen_through(kind, export) / write(export / "a", b"v000").name
    for number in range(1, 25):
        change(export / "a", b"v%03d" % number)
        assert [steadyfs.read_bytes(path) for _ in range(2)] == [b"v%03d" % number] * 2
    assert steadyfs.stats()["hits"] == 24
    (export / "a").unlink()
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(path)
    assert_nothing_left()


@each_mount
def test_a_stale_handle_is_cleared_while_somebody_holds_the_old_file(export, kind):
    path = seen_through(kind, export) / write(export / "a", b"old").name
    for cached_before in (False, True):
        with path.open("rb") as held:
            held.read()
            replace(export / "a", b"new %d" % cached_before)
            assert steadyfs.read_bytes(path) == b"new %d" % cached_before
    assert steadyfs.stats()["wait_seconds"] < 5


@each_mount
def test_a_rewrite_in_mid_read_gives_one_version(export, kind):
    path = seen_through(kind, export) / write(export / "a", b"o" * 2 * MB).name
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "netem", "delay", "20ms"], check=True)
    try:
        for delay, new in zip((0.05, 0.12, 0.2, 0.3), (b"1", b"2", b"3", b"4"), strict=True):
            with ThreadPoolExecutor(1) as pool:
                read = pool.submit(steadyfs.read_bytes, path)
                time.sleep(delay)
                rewrite_keeping_size_and_mtime(export / "a", new * 2 * MB)
                assert len(set(read.result())) == 1
            assert steadyfs.read_bytes(path) == new * 2 * MB
            rewrite_keeping_size_and_mtime(export / "a", b"o" * 2 * MB)
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


@pytest.mark.parametrize("trouble", ["outage", "restart"])
def test_four_seconds_without_a_server_cause_no_error(export, trouble):
    files = make_files(export, 6, 100 * KB)
    paths = {seen_through(kind, export) / name: data for kind in KINDS for name, data in files.items()}
    for path in list(paths)[::2]:
        steadyfs.read_bytes(path)
    with ThreadPoolExecutor(len(paths) + 4) as pool:
        if trouble == "outage":
            outage("on")
        else:
            restart = subprocess.Popen(["nfs-restart", "4"])
            until(lambda: Path("/proc/fs/nfsd/threads").read_text().strip() == "0")
        reads = [pool.submit(steadyfs.read_bytes, path) for path in paths]
        asked = [pool.submit(steadyfs.filesystem().exists, path) for path in list(paths)[1::6]]
        if trouble == "outage":
            time.sleep(4)
            outage("off")
        else:
            restart.wait()
        assert [read.result() for read in reads] == list(paths.values())
        assert all(answer.result() for answer in asked)
    assert_nothing_left()


def test_in_an_outage_the_cache_is_served_and_a_process_gives_up_and_exits(export):
    make_files(export, 2)
    with (export / "large").open("wb") as file:
        file.truncate(5000 * MB)
    script = """
        import threading
        steadyfs.configure(timeout=1, give_up_after=3, cache_max_size='20MB')
        folder = sys.argv[1]
        known = steadyfs.read_bytes(f"{folder}/0000.bin")
        file = steadyfs.open(f"{folder}/large")
        file.read(9_000_000)
        # This holds descriptors when the server goes. On NFS 4, closing them at exit would hang past SIGKILL.
        threading.Thread(target=lambda: all(iter(lambda: file.read(4_000_000), b"")), daemon=True).start()
        print(flush=True)
        sys.stdin.readline()
        assert steadyfs.read_bytes(f"{folder}/0000.bin") == known
        try:
            steadyfs.read_bytes(f"{folder}/0001.bin")
        except steadyfs.SourceUnavailableError:
            print("gave up")
    """
    for kinds in (KINDS[:2], KINDS[2:3], KINDS[3:]):
        children = [start(script, seen_through(kind, export), stdin=-1) for kind in kinds]
        for child in children:
            child.stdout.readline()
        outage("on")
        assert [finish(child, 20) for child in children] == ["gave up\n"] * len(kinds)
        outage("off")


@pytest.mark.torch
def test_a_loader_epoch_across_an_outage(export, warned):
    torch = pytest.importorskip("torch")
    from ..datasets import Augmented

    for number in range(120):
        write(export / f"{number:04d}.png", encoded(picture(number, (8, 8))))
    steadyfs.configure(timeout=1, max_open=1)
    parts = [Augmented(seen_through(kind, export), 120) for kind in ("v4.2-hard", "v3-soft")]
    expected = [sample["image"] for sample in map(Augmented(export, 120).__getitem__, range(120))] * 2
    images = []
    for batch in steadyfs.torch.DataLoader(torch.utils.data.ConcatDataset(parts), 4, num_workers=2):
        if not images:
            ending = subprocess.Popen("nfs-outage on; sleep 5; nfs-outage off", shell=True)
            time.sleep(0.5)
        images += batch["image"]
    ending.wait()
    torch.testing.assert_close(images, expected)
    assert steadyfs.stats()["timeouts"] > 0

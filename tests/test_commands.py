"""status, doctor, verify and clear."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import steadyfs

from .support import KB, MB, command, disk_use, files_in, finish, make_files, posix_only, report, start, until, write


@pytest.mark.parametrize("name", ["", "prewarm", "status", "doctor", "verify", "clear", "run"])
def test_help_has_examples(name):
    assert "\n    steadyfs " in command(*filter(None, [name, "--help"])).stdout


def test_a_wrong_setting_is_one_line(monkeypatch):
    monkeypatch.setenv("STEADYFS_TIMEOUT", "soon")
    for name in ("status", "doctor", "verify", "clear", "nonsense"):
        assert len(command(name, expect=2).stderr.splitlines()) == 1


def test_with_no_cache_yet_nothing_is_created(cache):
    empty = {"folder": report("verify")["cache_folder"], "size": 0}
    assert report("status") == {"cache": empty, "mounts": [], "finished_jobs": [], "paths": []}
    assert "empty" in command("status").stdout and "Removed 0" in command("clear").stdout
    assert not cache.exists()


def test_status_is_live_across_processes(mount, source, cache):
    names = list(make_files(source, 11))
    script = """
        steadyfs.configure(timeout=0.3)
        list(map(steadyfs.read_bytes, sys.argv[2:] * 2))
        print(flush=True)
        sys.stdin.readline()
        steadyfs.read_bytes(sys.argv[1])
    """
    mount.set(error_ppm=200_000)
    child = start(script, *(mount.path / name for name in names), stdin=-1)
    child.stdout.readline()
    steadyfs.read_bytes(mount.path / names[1])
    found = report("status")
    (row,) = found["mounts"]
    assert (row["health"], row["jobs"], row["hits"], row["misses"], row["open_files"]) == ("up", 2, 11, 10, 0)
    assert row["retries"] > 0 and row["wait_seconds"] > 0
    assert found["cache"]["size"] == sum(path.stat().st_size for path in files_in(cache))
    mount.set(hang=1)
    child.stdin.write("\n"), child.stdin.flush()
    until(lambda: "DOWN for" in command("status").stdout)
    assert report("status")["mounts"][0]["open_files"] >= 1
    mount.set(hang=0)
    finish(child)
    assert report("status")["mounts"][0]["jobs"] == 1


def test_watch_repeats():
    with subprocess.Popen([sys.executable, "-m", "steadyfs", "status", "--watch", "--json"], stdout=-1) as child:
        lines = [json.loads(child.stdout.readline()) for _ in range(2)]
        child.kill()
    assert lines[0] == lines[1]
    with subprocess.Popen([sys.executable, "-m", "steadyfs", "status", "--watch"], stdout=-1) as child:
        assert child.stdout.readline().startswith(b"--- ")
        child.kill()


def test_with_no_command_it_shows_its_help():
    assert "prewarm" in command().stdout


def test_doctor_measures_and_says_where_each_setting_came_from(mount, source, tmp_path, monkeypatch):
    make_files(source, 30, 100 * KB, prefix="deep/er/")
    write(tmp_path / "work/steadyfs.toml", f'[mounts."{mount.path}"]\nmax_open = 7\nretry_also = [13]'.encode())
    monkeypatch.setenv("STEADYFS_TIMEOUT", "3s")
    mount.set(latency_us=10_000)
    found = report("doctor", mount.path)
    assert found["mount"]["type"].startswith("fuse.") and "ro" in found["mount"]["options"].split(",")
    assert found["settings"]["timeout"] == {"value": "3s", "from": "$STEADYFS_TIMEOUT"}
    assert found["settings"]["give_up_after"] == {"value": "15m", "from": "default"}
    assert "steadyfs.toml [mounts." in found["settings"]["max_open"]["from"]
    assert 10 <= found["source"]["latency_ms"] < 100
    assert 0 < found["source"]["bytes_per_second"] < 100 * KB / 0.03
    text = command("doctor", mount.path).stdout
    assert all(words in text for words in ("latency", "throughput", "EACCES", "descriptors", "torch.DataLoader"))


def test_doctor_reports_faults_a_dead_mount_and_settings_that_miss(mount, source, tmp_path, monkeypatch):
    make_files(source, 30)
    write(tmp_path / "work/steadyfs.toml", f'[cache]\nmax_size = 200\n[mounts."{mount.path}/*"]\nmax_open = 7'.encode())
    mount.set(error_ppm=200_000)
    text = command("doctor", mount.path).stdout
    assert all(words in text for words in ("FAULTS", "Errno 121", "None of the folders", '"200GB"'))
    mount.drop()
    assert "mount it again" in command("doctor", mount.path / "data", expect=1).stdout
    mount.unmount()
    assert "see that the share is mounted" in command("doctor", mount.path).stdout


def test_doctor_finishes_on_a_hung_mount(mount, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_DIR", str(mount.path / "cache"))
    mount.set(hang=1)
    text = command("doctor", mount.path / "data", expect=1).stdout
    assert "not answering" in text and "on a network mount" in text


def test_doctor_on_a_local_folder_and_an_unsuitable_cache(source, monkeypatch):
    write(source / "a", b"data")
    assert "local disk" in command("doctor", source).stdout
    assert "PROBLEM" in command("doctor", source / "missing", expect=1).stdout
    monkeypatch.setenv("STEADYFS_CACHE_MIN_FREE", "99.9%")
    assert "min_free" in report("doctor", source)["cache"]["problem"]


@posix_only
def test_doctor_advises_on_a_cache_that_ends_with_the_job_and_on_few_descriptors(source, tmp_path, monkeypatch):
    import resource

    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    text = command("doctor", source, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))).stdout
    assert "each job starts cold" in text and "Only 256 descriptors" in text


def test_a_temporary_folder_ends_with_the_job_only_under_a_scheduler(source, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert not report("doctor", source)["cache"]["ends_with_job"]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert report("doctor", source)["cache"]["ends_with_job"]


def test_doctor_measures_a_slow_mount_on_a_sample(mount, source):
    make_files(source, 100)
    mount.set(latency_us=40_000)
    assert 0 < report("doctor", mount.path)["source"]["files_read"] < 20


@posix_only
def test_watch_as_text_in_a_log():
    with subprocess.Popen([sys.executable, "-m", "steadyfs", "status", "--watch"], stdout=-1, text=True) as watching:
        lines = [watching.stdout.readline() for _ in range(8)]
        watching.kill()
    assert [line[:4] for line in lines[::4]] == ["--- "] * 2


def test_verify_drops_damage_and_leftovers(cached, cache):
    files = make_files(cached, 20)
    steadyfs.prewarm(cached)
    assert "Sound: 20 entries" in command("verify").stdout
    (pack,) = cache.rglob("pack-*")
    with pack.open("r+b") as file:
        file.write(b"damage")
    orphan = write(pack.with_name("pack-0000beef"), b"left by a killed process")
    write(pack.parent / "loan-999999999-1-abc" / "copy", b"")
    os.utime(orphan, (time.time() - 60,) * 2)
    found = report("verify", expect=1)
    assert (found["entries"], found["damaged"], found["leftovers"]) == (19, 1, 2)
    assert [path.name for path in files_in(cache)] == ["index", "loans", pack.name]
    assert report("verify")["damaged"] == 0
    assert {name: steadyfs.read_bytes(cached / name) for name in files} == files


def test_one_of_a_thing_is_named_in_the_singular(cached, cache):
    steadyfs.prewarm(write(cached / "a", b"first"))
    (pack,) = cache.rglob("pack-*")
    pack.write_bytes(bytes(pack.stat().st_size))
    write(pack.parent / "loan-999999999-1-abc" / "copy", b"")
    steadyfs.prewarm(write(cached / "b", b"second"))
    text = command("verify", expect=1).stdout
    assert "Sound: 1 entry (" in text and "Dropped: 1 damaged entry, 1 leftover\n" in text
    assert "Removed 1 entry (" in command("clear").stdout


def test_clear_part_and_all(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "100MB")
    (
        make_files(cached, 50, prefix="set/"),
        make_files(cached, 50, prefix="set2/"),
        make_files(cached, 1, 40 * MB, prefix="set/big"),
    )
    steadyfs.prewarm(cached)
    assert report("clear", cached / "set")["bytes"] >= 41 * MB
    assert disk_use(cache) < 2 * MB
    assert [steadyfs.prewarm(cached / name, dry_run=True).already_cached for name in ("set", "set2")] == [0, 50]
    assert report("clear", cached / "set2" / "0001.bin")["entries"] == 1
    command("clear", "", expect=2)
    assert report("clear", cached / "s*2" / "000?.bin")["entries"] == 9
    assert report("clear")["entries"] == 40
    assert disk_use(cache) < MB
    assert steadyfs.prewarm(cached / "set2").fetched == 50


def test_clear_takes_globs_as_prewarm_does(cached):
    for name in ("a.jpg", "sub/b.jpg", "sub/deep/c.jpg"):
        write(cached / name, b"data")
    steadyfs.prewarm(cached)
    assert [report("clear", cached / pattern)["entries"] for pattern in ("*.jpg", "**/*.jpg")] == [1, 2]


@pytest.mark.parametrize("cleared", ["data", "code/../data", "d*"])
def test_clear_finds_files_however_they_were_spelled(mount, source, cleared):
    steadyfs.configure(revalidate="never")
    (source / "code").mkdir()
    for data in (b"old", b"new"):
        write(source / "data/a", data)
        assert [steadyfs.read_bytes(mount.path / name) for name in ("data/a", "code/../data/a")] == [data] * 2
        command("clear", mount.path / cleared)


def test_clear_and_verify_beside_a_running_job(cached, warned):
    files = make_files(cached, 200, prefix="a/") | make_files(cached, 20, 400 * KB, prefix="b/")
    steadyfs.configure(revalidate="never")
    with ThreadPoolExecutor(1) as pool:
        commands = pool.submit(
            lambda: [command(*argv) for argv in [["clear"], ["verify"], ["clear", cached / "a"]] * 2]
        )
        while not commands.done():
            assert {name: steadyfs.read_bytes(cached / name) for name in files} == files
        commands.result()
    assert steadyfs.stats()["misses"] > 3 * 200
    assert warned() == []


def test_the_users_own_files_in_the_cache_folder_are_left_alone(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "1MB")
    make_files(cached, 45, prefix="a/"), make_files(cached, 45, prefix="b/")
    command("prewarm", cached / "a")
    (own,) = cache.iterdir()
    names = [
        cache / "index",
        cache / "pack-00000001",
        cache / "loan-1-1-a" / "x",
        own / "notes.txt",
        own / "pack-notes",
    ]
    theirs = [write(name, b"mine") for name in names]
    for argv in (["prewarm", cached / "b"], ["verify"], ["clear", cached], ["clear"]):
        command(*argv)
    assert [path.read_bytes() for path in theirs] == [b"mine"] * 5

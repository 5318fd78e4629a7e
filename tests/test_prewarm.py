"""Filling the cache."""

import errno
import itertools
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

import steadyfs
from steadyfs._source.mount import folders

from .support import (
    KB,
    MB,
    assert_nothing_left,
    command,
    disk_use,
    encoded,
    finish,
    free_port,
    make_files,
    picture,
    posix_only,
    report,
    start,
    until,
    write,
)


def transferred_by_an_epoch(mount, files):
    mount.set(error_ppm=0)
    mount.reset_counters()
    steadyfs.prefetch(mount.path / name for name in files)
    assert {name: steadyfs.read_bytes(mount.path / name) for name in files} == files
    return mount.counters()["bytes_read"]


def test_through_faults_and_in_several_processes(mount, source):
    files = make_files(source, 2500, 2 * KB, prefix="a/") | make_files(source, 20, 700 * KB, prefix="b/c/")
    files |= make_files(source, 1, 40 * MB, prefix="large")
    mount.set(error_ppm=100_000, latency_us=500)
    done = report("prewarm", mount.path)
    assert (done["fetched"], done["failed"], done["complete"]) == (len(files), 0, True)
    assert done["fetched_bytes"] == sum(map(len, files.values()))
    assert transferred_by_an_epoch(mount, files) == 0
    assert "Already there: 2,521" in command("prewarm", mount.path).stdout


def test_after_a_kill_only_the_rest_is_transferred(mount, source):
    files = make_files(source, 3000, 2 * KB)
    mount.set(latency_us=10_000)
    child = start("steadyfs.prewarm(sys.argv[1])", mount.path)
    until(lambda: mount.counters()["reads"] > 1500, 30)
    helpers = psutil.Process(child.pid).children()
    child.kill()
    child.communicate(timeout=10)  # returns once the helpers, which share its stderr, have ended too
    assert helpers or len(os.sched_getaffinity(0)) == 1
    mount.set(latency_us=0)
    assert steadyfs.prewarm(mount.path).done == 3000
    assert mount.counters()["reads"] < 3000 + 300  # at most those that were under way
    assert transferred_by_an_epoch(mount, files) == 0


def test_two_at_once_share_the_work_and_max_open(mount, source, monkeypatch):
    make_files(source, 400)
    monkeypatch.setenv("STEADYFS_MAX_OPEN", "6")
    mount.set(latency_us=3000)
    for child in [start("assert steadyfs.prewarm(sys.argv[1]).complete", mount.path) for _ in range(2)]:
        finish(child)
    assert mount.counters()["bytes_read"] <= 1.05 * 400 * 20 * KB
    assert mount.counters()["peak_handles"] <= 6 + 3


@pytest.mark.parametrize(
    ("paths", "options", "expected"),
    [
        (["."], {}, 6),
        (["train", "x[1].jpg"], {}, 4),
        (["*/a"], {}, 2),
        (["**/*.jpg"], {}, 4),
        (["tr?in/[ab]/*.png"], {}, 1),
        (["."], {"include": "*.jpg"}, 5),
        (["."], {"include": ["*.jpg", "*.png"], "exclude": "train/a/"}, 4),
        (["."], {"exclude": ["x1.jpg", "val/*"]}, 4),
        (["train"], {"exclude": "*source*"}, 3),
        (["train/a", "train/b"], {"exclude": "train/a/*"}, 1),
        ([], {"files": ["", "a\0b", "nope://x/y", "val", "val/b"], "include": "*.jpg"}, 1),
        (["train"], {"include": "train/a/*"}, 2),
        (["*/b"], {"include": "*.jpg", "exclude": "*what_is*"}, 2),
        ([], {"files": ["train", "x1.jpg", "train/a/2.png", "gone.png"], "include": "*.jpg"}, 3),
        ([], {"files": ["a/1.jpg", "b/3.JPG"], "root": "train", "exclude": ["*source*", "b/"]}, 1),
    ],
)
def test_what_is_selected(cached, monkeypatch, paths, options, expected):
    for name in ("train/a/1.jpg", "train/a/2.png", "train/b/3.JPG", "val/b/4.jpg", "x[1].jpg", "x1.jpg"):
        write(cached / name, b"data")
    monkeypatch.chdir(cached)
    done = steadyfs.prewarm(paths, **options)
    assert (done.matched, done.fetched) == (expected, expected)


def test_a_pattern_may_be_a_whole_path(cached):
    write(cached / "a/1", b"data"), write(cached / "b/1", b"data")
    assert steadyfs.prewarm(cached, exclude=f"{cached.as_posix()}/a/").fetched == 1


def test_symlinks_are_followed_without_looping(mount, source):
    write(source / "set/a/file", b"1"), write(source / "elsewhere/file", b"2")
    for link, target in [
        ("set/a/up", ".."),
        ("set/out", "../elsewhere"),
        ("elsewhere/back", "../set"),
        ("set/f", "a/file"),
    ]:
        (source / link).symlink_to(target)
    (source / "set/dangling").symlink_to("nowhere")
    os.mkfifo(source / "set/pipe")
    done = steadyfs.prewarm(mount.path / "set")
    assert (done.fetched, list(done.failures)) == (3, [f"{mount.path}/set/dangling"])
    assert steadyfs.prewarm(mount.path / "set", exclude="dangling").complete
    mount.reset_counters()
    assert steadyfs.prewarm(mount.path, exclude=["set/", "back/"]).matched == 1
    assert mount.counters()["listings"] == 2


def test_it_evicts_the_oldest_unused_entries_and_never_its_own(cached, cache, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "5MB")
    for name, count in [("oldest", 100), ("older", 100), ("new", 100), ("huge", 600)]:
        make_files(cached, count, prefix=f"{name}/")
    for name in ("oldest", "older", "new"):
        assert report("prewarm", cached / name)["fetched"] == 100
    assert [report("prewarm", cached / name, "--dry-run")["already_cached"] for name in ("older", "new")] == [100, 100]
    first = report("prewarm", cached / "huge", expect=1)
    assert first["fetched"] + first["did_not_fit"] == 600 and first["fetched"] > 225
    assert first["fetched_bytes"] == first["fetched"] * 20 * KB
    assert report("prewarm", cached / "huge", "--dry-run")["already_cached"] == first["fetched"]
    assert disk_use(cache) <= 5.25 * MB


def test_a_running_jobs_entries_are_not_evicted(cached, monkeypatch):
    monkeypatch.setenv("STEADYFS_CACHE_MAX_SIZE", "2500kB")
    mine = make_files(cached, 100, prefix="mine/")
    make_files(cached, 100, prefix="other/")
    steadyfs.prewarm(cached / "mine")
    assert report("prewarm", cached / "other", expect=1)["did_not_fit"] > 70
    assert steadyfs.prewarm(cached / "mine").already_cached == len(mine)


def test_dry_run_rate_and_jobs(mount, source):
    make_files(source, 60)
    assert "Would fetch: 60 files (1.2 MB)" in command("prewarm", mount.path, "--dry-run").stdout
    assert mount.counters()["opens"] == 0
    mount.set(latency_us=3000)
    began = time.monotonic()
    assert steadyfs.prewarm(mount.path, rate="2MB/s", jobs=2).fetched == 60
    assert time.monotonic() - began > 0.55
    assert mount.counters()["peak_handles"] <= 3


@pytest.mark.parametrize("local", [False, True])
def test_check_images_lists_the_corrupt_ones(mount, source, local):
    write(source / "good.png", encoded(picture())), write(source / "notes.txt", b"text")
    write(source / "cut.png", encoded(picture())[:900]), write(source / "empty.JPG", b"")
    out = command("prewarm", source if local else mount.path, "--check-images", expect=1).stdout
    assert "Failed: 2 (2 corrupt)" in out and "cut.png" in out and "empty.JPG" in out and "good.png" not in out
    assert ("Not cached: 2" if local else "Fetched: 2") in out


def test_exit_status_and_one_line_for_each_mistake(cached):
    write(cached / "a", b"data")
    (cached / "empty").mkdir()
    done = command("prewarm", cached / "a", cached / "missing", expect=1)
    assert "Fetched: 1 file (" in done.stdout and "missing: " in done.stdout and "Cache: " in done.stdout
    mistakes = [[], [cached / "missing"], [cached / "empty"], [cached / "*.none"], [cached, "--include", "*.x"], [""]]
    mistakes += [
        [cached, "--rate", "fast"],
        [cached, "--rate", "0"],
        [cached, "--jobs", "0"],
        [cached, "--root", "x"],
        ["--bogus"],
    ]
    for arguments in [*mistakes, ["--from-file", "missing.txt"], ["--from-file", cached], ["nosuch://a"]]:
        assert len(command("prewarm", *arguments, expect=2).stderr.splitlines()) == 1


def test_an_outage_fails_the_files_and_ends(mount, source):
    steadyfs.configure(timeout=0.2, give_up_after=0.5)
    names = make_files(source, 300)
    mount.set(hang=1)
    done = steadyfs.prewarm(files=[mount.path / name for name in names])
    assert done.failed == 300 and "down for" in done.failures[str(mount.path / "0299.bin")]


def test_it_says_when_the_cache_ends_with_the_job(cached, tmp_path, monkeypatch):
    write(cached / "a", b"data")
    assert "ends with the job" not in command("prewarm", cached).stdout
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    assert "ends with the job" in command("prewarm", cached).stdout


def test_odd_names_work_and_never_reach_the_terminal_raw(mount, source):
    names = ["two words", "x[1]", "a::b", "line\nbreak", "é", os.fsdecode(b"\xff"), "\x1b[31mred", "[bold]"]
    files = {name: write(source / name, os.fsencode(name)).read_bytes() for name in names}
    listed = "\0".join([*names, "gone\x1b]0;title\x07\udcfe"])
    done = command("prewarm", "--from-file", "-", "--root", mount.path, input=listed, expect=1)
    assert f"Fetched: {len(names)}" in done.stdout and "gone\\x1b]0;title\\x07\\udcfe" in done.stdout
    assert all(character.isprintable() for character in done.stdout.replace("\n", ""))
    assert transferred_by_an_epoch(mount, files) == 0
    assert report("prewarm", mount.path)["already_cached"] == len(names)


def test_a_bar_on_a_terminal_and_ctrl_c(mount, source):
    import pty
    import signal

    make_files(source, 600, 100)
    mount.set(latency_us=20_000)
    ours, theirs = pty.openpty()
    argv = [sys.executable, "-m", "steadyfs", "prewarm", mount.path, "--jobs", "4"]
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(argv, stderr=theirs, env={**os.environ, "TERM": "xterm"}, **interruptible) as child:
        shown = b""
        while b"files/s" not in shown or b"0:00:" not in shown:
            shown += os.read(ours, 4096)
        child.send_signal(signal.SIGINT)
        assert child.wait(10) == 130
    assert b"/600" in shown
    os.close(ours), os.close(theirs)


def test_plain_lines_in_a_batch_log(capsys):
    from steadyfs._cli.prewarm import _log
    from steadyfs._prewarm.report import Report

    log = _log()
    for seconds in (1, 6, 7, 40):
        log(Report(matched=100, fetched=seconds, seconds=seconds, listed=seconds > 10))
    assert capsys.readouterr().err.splitlines() == [
        "6 of 100 files, 1 file/s, 0 bytes/s, still listing",
        "40 of 100 files, 1 file/s, 0 bytes/s, 60s left",
    ]
    _log()(Report(matched=1, seconds=6))
    assert capsys.readouterr().err.startswith("0 of 1 file, 0 files/s")


@pytest.mark.torch
def test_the_torchrun_recipe_warms_each_of_two_nodes_once(mount, source, tmp_path):
    pytest.importorskip("torch")
    from .test_docs import example

    make_files(source, 50)
    recipe = example("recipes.md", "LOCAL_RANK").replace("/data/imagenet", str(mount.path)).replace('"nccl"', '"gloo"')
    ending = f"""
import glob, json
for path in glob.glob("{mount.path}/*"):
    steadyfs.read_bytes(path)
json.dump(steadyfs.stats(), open(f"rank{{os.environ['RANK']}}.json", "w"))
"""
    script, nodes = write(tmp_path / "train.py", (recipe + ending).encode()), []
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    for node in range(2):
        own = {f"STEADYFS_{kind}_DIR": str(tmp_path / f"{kind}{node}") for kind in ("CACHE", "RUNTIME")}
        environment = {**os.environ, **own, "GLOO_SOCKET_IFNAME": "lo"}
        nodes.append(
            subprocess.Popen([*launch, f"--node-rank={node}", script], env=environment, stderr=subprocess.PIPE)
        )
    for node in nodes:
        finish(node)
    assert mount.counters()["opens"] == 2 * 50  # not bytes: these two nodes share one kernel, and its page cache
    assert [json.loads((tmp_path / f"work/rank{rank}.json").read_text())["hits"] for rank in range(4)] == [50] * 4


def test_it_stops_transferring_what_cannot_be_kept(cached):
    steadyfs.configure(cache_max_size="1MB")
    make_files(cached, 900, 10 * KB)
    assert steadyfs.prewarm(cached).did_not_fit > 800
    assert steadyfs.stats()["bytes_from_source"] < 4.5 * MB


@posix_only
def test_a_pipe_fails_at_once(cached):
    os.mkfifo(cached / "pipe")
    assert steadyfs.prewarm(cached / "pipe").failures == {str(cached / "pipe"): "Not a file or a folder"}


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("victim", ["helper", "command"])
def test_when_one_process_of_the_command_is_killed_the_others_end(mount, source, victim):
    make_files(source, 3000, 100)
    mount.set(latency_us=20_000)
    child = subprocess.Popen([sys.executable, "-m", "steadyfs", "prewarm", mount.path], stderr=-1, text=True)
    until(lambda: mount.counters()["reads"] > 300, 30)
    (psutil.Process(child.pid).children()[0] if victim == "helper" else child).kill()
    errors = child.communicate(timeout=20)[1]  # returns once all that share its stderr have ended
    assert (child.returncode, "Run it again" in errors) == ((1, True) if victim == "helper" else (-9, False))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_progress_is_called_on_all_cores_and_with_the_end(mount, source):
    make_files(source, 300, 100)
    mount.set(latency_us=20_000)
    seen = []
    steadyfs.prewarm(mount.path, progress=lambda report: seen.append((os.sched_getaffinity(0), report.done)))
    assert len(seen) > 2 and seen[-1][1] == 300
    assert all(cores == os.sched_getaffinity(0) for cores, _ in seen)


def test_one_name_needs_no_list(cached):
    make_files(cached, 3)
    assert steadyfs.prewarm(files="0001.bin", root=cached).matched == 1


def test_several_lists_and_several_columns(cached, tmp_path):
    a, b, c, d = make_files(cached, 4)
    lists = [write(tmp_path / one, f"image,mask\n{one},{other}".encode()) for one, other in [(a, b), (c, d)]]
    both = ["--root", cached, "--column", "image", "--column", "mask"]
    assert report("prewarm", "--from-file", lists[0], "--from-file", lists[1], *both)["fetched"] == 4
    assert "only once" in command("prewarm", "--from-file", "-", *both, expect=2).stderr
    assert "one --root" in command("prewarm", "--from-file", lists[0], "--root", tmp_path, *both, expect=2).stderr


def test_a_list_may_name_a_local_folder(source):
    make_files(source, 3)
    found = steadyfs.prewarm(files=[source])
    assert (found.matched, found.not_cacheable) == (3, 3)


def test_many_failures_are_counted_and_the_first_are_named(cached, tmp_path):
    names = [write(cached / "a", b"data").name, *(f"missing-{number}.jpg" for number in range(10_050))]
    listing = write(tmp_path / "list", "\n".join(names).encode())
    text = command("prewarm", "--from-file", listing, "--root", cached, expect=1).stdout
    assert "Failed: 10,050" in text and "and 10,030 more" in text
    assert len(steadyfs.prewarm(files=names, root=cached).failures) == 10_000


def test_a_folder_that_a_pattern_cannot_list_is_a_failure(mount, source, monkeypatch):
    def listing(attempt):
        if attempt.path.endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(attempt)

    real = folders.listing
    monkeypatch.setattr(folders, "listing", listing)
    for name in ("open/a.jpg", "locked/b.jpg"):
        write(source / name, b"data")
    found = steadyfs.prewarm(f"{mount.path}/*/*.jpg")
    assert (found.fetched, list(found.failures)) == (1, [f"{mount.path}/locked"])


def test_listing_waits_for_fetching_and_an_error_stops_both(mount, source, monkeypatch):
    def names():
        for number in itertools.count():
            listed.append(number)
            yield mount.path / f"{number}.bin"

    def progress(report):
        if report.seconds > 1:
            raise ZeroDivisionError

    listed = []
    monkeypatch.setattr("steadyfs._prewarm.run._MOST_BATCHES", 2)
    mount.set(hang=1)
    with pytest.raises(ZeroDivisionError):
        steadyfs.prewarm(files=names(), jobs=4, progress=progress)
    mount.set(hang=0)
    assert len(listed) < 2000
    assert_nothing_left()


def test_files_that_are_decoded_are_transferred_although_they_do_not_fit(cached):
    steadyfs.configure(cache_max_size="200kB")
    for number in range(8):
        write(cached / f"{number}.png", encoded(picture(number, (160, 120)))[: -9000 if number == 7 else None])
    found = steadyfs.prewarm(cached, check_images=True)
    assert found.did_not_fit >= 4 and found.corrupt == 1 and found.done == 8


def test_an_error_in_progress_stops_it(cached):
    make_files(cached, 10)
    with pytest.raises(ZeroDivisionError):
        steadyfs.prewarm(cached, progress=lambda report: 1 / 0)


def test_files_on_two_mounts_and_listed_folders_within_each_other(mount, source, make_mount, tmp_path):
    other = make_mount(write(tmp_path / "other/top/inner/a", b"data").parents[2])
    names = [mount.path / name for name in make_files(source, 20)]
    files = [*names[:10], other.path / "top/inner", other.path / "top", *names[10:]]
    assert steadyfs.prewarm(files=files, dry_run=True).fetched == 21
    assert steadyfs.prewarm(files=files).fetched == 21

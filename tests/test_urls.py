"""S3, HTTP and SFTP on real servers, behind a proxy that cuts, stalls and refuses."""

import base64
import contextlib
import errno
import gzip
import json
import logging
import multiprocessing
import random
import socket
import ssl
import subprocess
import threading
import time
import traceback
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import fsspec
import pytest

import steadyfs

from .rigs.proxy import FaultyProxy
from .rigs.scripted import ScriptedServer, relay_to
from .rigs.servers import HttpServer, S3Server, SftpServer
from .support import KB, MB, assert_nothing_left, command, encoded, files_in, picture, until

SERVERS = {"s3": S3Server, "http": HttpServer, "sftp": SftpServer}
OLD = 100_000  # seconds: long enough ago for a time in whole seconds to vouch for a file
SECRET = "s3cr3t-Tok3n"
pytestmark = pytest.mark.xdist_group("servers")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    servers = {}

    def get(kind):
        if reason := SERVERS[kind].unavailable():
            pytest.skip(reason)
        if kind not in servers:
            servers[kind] = SERVERS[kind](tmp_path_factory.mktemp(kind)).__enter__()
        return servers[kind]

    yield get
    for server in servers.values():
        server.__exit__(None, None, None)


@pytest.fixture(params=SERVERS)
def server(request, running):
    server = running(request.param)
    server.proxy.heal()
    server.proxy.reset_counters()
    steadyfs.configure(storage_options=server.storage_options)
    yield server
    server.proxy.heal()


def only(*kinds):
    return pytest.mark.parametrize("server", kinds, indirect=True)


def put(server, folder, count, size):
    rng, files = random.Random(size), {}
    for number in range(count):
        files[server.url(f"{folder}/{number}.bin")] = data = rng.randbytes(size)
        server.put(f"{folder}/{number}.bin", data, OLD)
    return files


def read_all(urls):
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(urls, pool.map(steadyfs.read_bytes, urls), strict=True))


def test_a_hit_is_checked_and_a_change_is_seen(server):
    url = server.url("changing")
    for age, data in [(OLD, b"one"), (OLD - 10, b"two"), (OLD - 20, b""), (OLD - 30, bytes(100 * KB))]:
        server.put("changing", data, age)
        assert [steadyfs.read_bytes(url) for _ in range(2)] == [data] * 2
    assert steadyfs.stats()["hits"] >= 3
    server.delete("changing")
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(url)
    assert steadyfs.stats()["retries"] == 0


def test_changes_within_one_second_are_seen(server):
    for number in range(8):
        server.put("quick", b"%d" % number)
        assert steadyfs.read_bytes(server.url("quick")) == b"%d" % number


@pytest.mark.parametrize("fault", ["cut_ppm", "stall_ppm"])
def test_connections_that_are_cut_or_stall(server, fault):
    files = put(server, "faults", 24, 60 * KB) | put(server, "faults/larger", 1, 3 * MB)
    steadyfs.configure(timeout=0.4)
    steadyfs.read_bytes(next(iter(files)))
    server.proxy.set(**{fault: 15_000 if isinstance(server, SftpServer) else 60_000, fault.replace("ppm", "next"): 2})
    assert read_all(files) == files
    assert read_all(files) == files
    assert server.proxy.counters()["faults"] >= 2


@only("s3", "http")
@pytest.mark.parametrize("status", [503, 500, 429])
def test_a_busy_server(server, status):
    files = put(server, "busy", 15, KB)
    server.proxy.set(busy_ppm=250_000, busy_status=status)
    assert read_all(files) == files
    assert len(steadyfs.filesystem().find(server.url("busy"))) == 15
    assert steadyfs.stats()["retries"] > 0
    assert_nothing_left()


@only("s3", "http")
def test_a_download_resumes_where_it_was_cut(server):
    files = put(server, "resumed", 1, 20 * MB)
    server.proxy.set(cut_ppm=60_000)
    assert read_all(files) == files
    assert server.proxy.counters()["faults"] >= 2
    assert server.proxy.counters()["bytes_down"] < 50 * MB


@only("s3", "http")
def test_forbidden_fails_at_once(server):
    server.proxy.set(busy_ppm=1_000_000, busy_status=403)
    with pytest.raises(PermissionError):
        steadyfs.read_bytes(server.url("anything"))
    assert steadyfs.stats()["retries"] == 0


@only("sftp")
def test_a_refused_login_fails_at_once(server):
    steadyfs.configure(storage_options={"password": SECRET, "look_for_keys": False, "allow_agent": False})
    with pytest.raises(PermissionError):
        steadyfs.read_bytes(server.url("anything"))
    assert steadyfs.stats()["retries"] == 0


def test_a_host_that_never_answered_fails_within_the_timeout(server):
    steadyfs.configure(timeout=6)
    server.proxy.set(refuse=1)
    for _ in range(2):  # on a busy machine, the first takes seconds to build its client
        before = steadyfs.stats()["wait_seconds"]
        with pytest.raises(steadyfs.SourceUnavailableError, match="never answered") as raised:
            steadyfs.read_bytes(server.url("anything"))
        assert raised.value.errno == errno.ECONNREFUSED
    assert steadyfs.stats()["wait_seconds"] - before < 6


@pytest.mark.parametrize("outage", ["refuse", "hang"])
def test_an_outage_serves_the_cache_and_other_reads_wait(server, outage):
    (known, data), (cold, cold_data) = put(server, "outage", 2, KB).items()
    steadyfs.read_bytes(known)
    steadyfs.configure(timeout=0.5)
    server.proxy.set(**{outage: 1})
    assert steadyfs.read_bytes(known) == data
    with ThreadPoolExecutor(2) as pool:
        read, exists = pool.submit(steadyfs.read_bytes, cold), pool.submit(steadyfs.filesystem().exists, cold)
        time.sleep(0.6)
        assert not read.done() and not exists.done()
        server.proxy.heal()
        assert (read.result(5), exists.result(5)) == (cold_data, True)


def test_forked_workers_after_the_parent_has_read(server):
    files = put(server, "forked", 6, KB)
    assert steadyfs.read_bytes(next(iter(files)))
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(steadyfs.read_bytes, files)) == list(files.values())
    assert read_all(files) == files
    assert steadyfs.stats()["retries"] == 0


def test_every_way_in(server, tmp_path):
    server.put("ways/a b.png", encoded(picture()), OLD)
    server.put("ways/sub/notes.txt", b"one\r\ntwo\n", OLD)
    fs, image, notes = steadyfs.filesystem(), server.url("ways/a b.png"), server.url("ways/sub/notes.txt")
    assert steadyfs.load_image(image).tobytes() == picture().tobytes()
    with steadyfs.open(notes, "r") as file:
        assert list(file) == ["one\n", "two\n"]
    with steadyfs.local_path(image) as path:
        assert path.endswith("/a b.png")
    assert [entry["type"] for entry in fs.ls(server.url("ways"), detail=True)] == ["file", "directory"]
    assert fs.ls(notes) == fs.glob(server.url("ways/**/*.txt")) == [notes]
    assert (fs.size(notes), fs.isdir(server.url("ways/sub")), fs.exists(notes + "x")) == (9, True, False)
    assert fs.cat_file(notes, 1, -1) == b"ne\r\ntwo"
    fs.get(server.url("ways/sub"), str(tmp_path / "copy"), recursive=True)
    assert (tmp_path / "copy" / "notes.txt").read_bytes() == b"one\r\ntwo\n"
    assert steadyfs.prewarm(server.url("ways")).done == 2
    with pytest.raises(FileNotFoundError):
        fs.ls(server.url("no/such/folder"))


def test_chains(server, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.txt", "zipped")
    server.put("a.zip", (tmp_path / "a.zip").read_bytes(), OLD)
    url = server.url("a.zip")
    options = {url.partition(":")[0]: server.storage_options}
    steadyfs.configure(storage_options={})
    with fsspec.open(f"steady::{url}", **options) as file:
        assert file.read() == (tmp_path / "a.zip").read_bytes()
    with fsspec.open(f"zip://in/a.txt::steady::{url}", **options) as file:
        assert file.read() == b"zipped"
    assert steadyfs.stats()["hits"] == 1


def test_a_large_file_by_range(server):
    ((url, data),) = put(server, "large", 1, 40 * MB).items()
    with steadyfs.open(url) as file:
        file.seek(30 * MB)
        assert file.read(100) == data[30 * MB :][:100]
        assert steadyfs.stats()["bytes_from_source"] < 5 * MB
        server.put("large/0.bin", data[: 35 * MB], OLD - 10)
        for offset in (10 * MB, 39 * MB):
            with pytest.raises(OSError, match="changed while"):
                file.seek(offset)
                file.read(100)
    server.proxy.set(cut_next=3)
    assert steadyfs.read_bytes(url) == data[: 35 * MB]


@only("http")
@pytest.mark.parametrize("size", [KB, 40 * MB])
def test_a_source_without_versions_or_ranges_is_never_passed_off_as_checked(server, size):
    for seed in range(2):
        server.put("unmarked", data := random.Random(seed).randbytes(size), OLD)
        server.proxy.set(cut_next=1)
        assert steadyfs.read_bytes(server.url("bare/unmarked")) == data
    assert steadyfs.stats()["hits"] == 0


@only("s3")
def test_a_listing_of_several_pages_goes_on_after_a_fault_and_keys_are_literal(server, monkeypatch):
    from steadyfs._source.urls.s3 import S3Backend

    def ask_or_fail(store, call, method, **query):
        if method == "list_objects_v2":
            later_pages.append("ContinuationToken" in query)
            if len(later_pages) == 2:
                raise ConnectionResetError
        return ask(store, call, method, **query)

    ask, later_pages = S3Backend._ask, []
    monkeypatch.setattr(S3Backend, "_ask", ask_or_fail)
    names = [f"many/{number}" for number in range(1003)] + ["many/a::b[1]?x"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: server.put(name, name.encode()), names))
    assert steadyfs.filesystem().ls(server.url("many")) == sorted(map(server.url, names))
    assert later_pages == [False, True, True]
    assert steadyfs.read_bytes(server.url(names[-1])) == names[-1].encode()


def test_any_other_protocol(tmp_path):
    memory = fsspec.filesystem("memory")
    for data in (b"one", b"two", bytes(3 * MB)):
        memory.pipe("/steady/a", data)
        assert steadyfs.read_bytes("memory://steady/a") == data
    assert steadyfs.filesystem().find("memory://steady") == ["memory://steady/a"]
    with pytest.raises(IsADirectoryError):
        steadyfs.read_bytes("memory://steady")
    with pytest.raises(ValueError, match="nosuch"):
        steadyfs.read_bytes("nosuch://a")
    for text in ("old", "new"):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr("a.txt", text)
        assert steadyfs.read_bytes(f"zip://a.txt::file://{tmp_path}/a.zip") == text.encode()


@only("http")
def test_queries_name_different_files(server):
    steadyfs.configure(revalidate="never")
    for query in ("a", "b"):
        server.put("queried", query.encode(), OLD)
        assert steadyfs.read_bytes(server.url(f"queried?id={query}")) == query.encode()


def test_no_secret_is_shown_or_stored(server, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "steadyfs")
    server.put("good.png", encoded(picture()), OLD)
    server.put("bad.png", b"no picture", OLD)
    secrets, options, spell = [SECRET], dict(server.storage_options), server.url
    if isinstance(server, HttpServer):
        secrets.append(server.password)

        def spell(name):
            return server.url(f"private/{name}?name=a''b c&sig={SECRET}").replace(
                "://", f"://{server.user}:{server.password}@"
            )

    elif isinstance(server, S3Server):
        options["secret"] = SECRET
    else:
        options["passphrase"] = SECRET
    steadyfs.configure(storage_options=options)
    monkeypatch.setenv("STEADYFS_STORAGE_OPTIONS", json.dumps(options))
    image = steadyfs.open_image(spell("good.png"))
    with steadyfs.open(spell("good.png")) as file, steadyfs.local_path(spell("good.png")) as path:
        shown = [image.filename, repr(image), repr(vars(image)), repr(file), repr(file.raw), file.name, path]
    shown += [
        repr(steadyfs._runtime.current_runtime().settings),
        repr(steadyfs.prewarm([spell("good.png"), spell("x")])),
    ]
    for arguments, expect in [(["doctor", spell("good.png")], 0), (["status"], 0), (["prewarm", spell("x")], 2)]:
        shown += [
            repr(command(*arguments, *flag, expect=expect))[-4000:].partition("returncode")[2]
            for flag in ([], ["--json"])
        ]

    def fail(name):
        with pytest.raises(OSError) as raised:
            steadyfs.load_image(spell(name))
        shown.extend([repr(raised.value), *traceback.format_exception(raised.value)])

    fail("missing.png"), fail("bad.png")
    steadyfs.configure(timeout=0.2, give_up_after=0.5)
    server.proxy.set(refuse=1)
    fail("cold.png")
    until(lambda: caplog.text)
    stored = [path.read_bytes().decode("latin-1") for name in ("cache", "run") for path in files_in(tmp_path / name)]
    assert [text[:300] for text in [*shown, caplog.text, *stored] for secret in secrets if secret in text] == []


@only("http")
def test_a_copy_that_cannot_be_checked_is_stored_once_and_serves_in_an_outage(server, cache):
    server.put("unchecked", bytes(100 * KB), OLD)
    steadyfs.configure(timeout=0.5, give_up_after=2)
    for _ in range(5):
        steadyfs.read_bytes(server.url("bare/unchecked"))
    assert sum(path.stat().st_size for path in cache.rglob("pack-*")) < 101 * KB
    server.proxy.set(refuse=1)
    assert steadyfs.read_bytes(server.url("bare/unchecked")) == bytes(100 * KB)


@only("http")
def test_a_full_cache_disk_does_not_fail_a_download_that_must_be_spooled(server, monkeypatch):
    monkeypatch.setattr("steadyfs._cache.temp_files.TempFiles.unnamed", lambda self: open("/dev/full", "r+b", 0))  # noqa: SIM115
    steadyfs.configure()
    server.put("spooled", bytes(40 * MB), OLD)
    assert steadyfs.read_bytes(server.url("bare/spooled")) == bytes(40 * MB)


@only("http")
@pytest.mark.parametrize("max_open", [8, 128])
def test_fetches_and_checks_from_a_distant_server_overlap_up_to_max_open(server, max_open):
    files = put(server, f"distant-{max_open}", 6 * max_open, 100)
    steadyfs.configure(max_open=max_open)
    server.proxy.set(latency_us=100_000)
    for _ in ("fetched", "checked"):
        assert steadyfs.filesystem().cat(list(files)) == files
    assert steadyfs.filesystem().sizes(files) == [100] * len(files)
    assert max_open * 0.8 < server.proxy.counters()["connections"] <= max_open + 2  # and probes


def test_an_empty_file(server):
    server.put("empty", b"", OLD)
    assert [steadyfs.read_bytes(server.url("empty")) for _ in range(2)] == [b"", b""]
    assert steadyfs.filesystem().size(server.url("empty")) == 0
    assert steadyfs.stats()["hits"] == 1


@only("http")
@pytest.mark.parametrize("view", ["chunked", "packed"])
@pytest.mark.parametrize("size", [300 * KB, 40 * MB])
def test_a_reply_that_does_not_say_how_long_the_file_is(server, view, size):
    url = server.url(f"{view}/unsized")
    for seed in range(2):
        data = random.Random(seed).randbytes(size // 2).hex().encode()
        server.put("unsized", data, OLD - seed)
        server.put("unsized.gz", gzip.compress(data, 1), OLD - seed)
        server.proxy.set(cut_next=1)
        assert [steadyfs.read_bytes(url) == data for _ in range(2)] == [True, True]
    assert steadyfs.filesystem().info(url)["size"] is None


@only("s3", "http")
@pytest.mark.parametrize("new_size", [10, 3 * MB])
def test_a_download_starts_over_if_the_file_is_replaced_while_it_is_cut(server, new_size):
    ((url, _),) = put(server, "replaced", 1, 2 * MB).items()
    new = random.Random(1).randbytes(new_size)
    steadyfs.configure(timeout=2)
    server.proxy.set(stall_next=1)
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(steadyfs.read_bytes, url)
        until(lambda: server.proxy.counters()["faults"])
        server.put("replaced/0.bin", new, OLD - 10)
        assert read.result() == new


@only("s3")
def test_a_bucket_and_a_marker_for_a_folder_are_folders(server):
    for name in ("marked/", "marked/a", "hollow/"):
        server.put(name, b"")
    fs = steadyfs.filesystem()
    assert (fs.ls(server.url("marked")), fs.ls(server.url("hollow"))) == ([server.url("marked/a")], [])
    with pytest.raises(IsADirectoryError):
        steadyfs.read_bytes(server.url())


@only("s3", "http")
def test_info_tells_one_version_from_another(server):
    fs, url, sums = steadyfs.filesystem(), server.url("described"), set()
    for age, data in [(OLD, b"one"), (0, b"two")]:
        server.put("described", data, age)
        sums.add(fs.checksum(url))
    assert len(sums) == 2 and abs(fs.modified(url).timestamp() - time.time()) < 60


@only("s3", "sftp")
@pytest.mark.parametrize("name", ["what?.txt", "what?x=1", "what#1", "wh\tat", "what::x"])
def test_names_are_literal_also_in_a_first_request(server, name):
    server.put("literal/what", b"another file", OLD)
    server.put(f"literal/{name}", name.encode(), OLD)
    assert [steadyfs.read_bytes(server.url(f"literal/{name}")) for _ in range(2)] == [name.encode()] * 2
    assert steadyfs.filesystem().size(server.url(f"literal/{name}")) == len(name)
    assert steadyfs.read_bytes(server.url("literal/what")) == b"another file"


@only("s3")
def test_a_version_id_is_obeyed_whatever_was_read_first(server):
    client = server._client
    client.create_bucket(Bucket="versions")
    client.put_bucket_versioning(Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    old, _ = (client.put_object(Bucket="versions", Key="a", Body=data)["VersionId"] for data in (b"old", b"newer"))
    urls = ["s3://versions/a", f"s3://versions/a?versionId={old}"]
    assert list(map(steadyfs.read_bytes, urls * 2)) == [b"newer", b"old"] * 2
    assert steadyfs.filesystem().sizes(urls) == [5, 3]


@only("s3")
def test_keys_with_several_slashes_in_a_row_are_found(server, tmp_path):
    names = ["/top.jpg", "a///c.jpg", "a//b.jpg", "a//sub/d.jpg", "a/b.jpg"]
    for name in names:
        server.put_in("slashes", name, name.encode())
    fs = steadyfs.filesystem()
    files = {f"s3://slashes/{name}": name.encode() for name in names}
    assert fs.find("s3://slashes") == list(files)
    assert steadyfs.prewarm("s3://slashes/a/").done == 4
    assert fs.cat(list(files)) == files
    with pytest.raises(OSError, match="No local file can have this name"):
        steadyfs.cached_path("s3://slashes/a")


@only("s3", "http")
def test_a_small_cold_file_and_a_check_each_cost_one_request(server):
    ((url, data),) = put(server, "counted", 1, 20 * KB).items()
    with ScriptedServer() as counter:
        counter.answer = relay_to(server.port)
        if isinstance(server, S3Server):
            steadyfs.configure(storage_options={**server.storage_options, "endpoint_url": counter.origin})
        else:
            url = f"{counter.origin}/counted/0.bin"
        for reads in (1, 2, 3):  # a job's first check differs from its later ones
            assert steadyfs.read_bytes(url) == data
            assert len(counter.requests) == reads
    assert steadyfs.stats()["hits"] == 2


@only("sftp")
def test_links_are_followed_without_looping(server):
    server.put("linked/real/a", b"data", OLD)
    (server.root / "linked/real/up").symlink_to("..")
    top = server.url("linked")
    assert steadyfs.filesystem().find(top) == [f"{top}/real/a", f"{top}/real/up/real/a"]


@only("http")
def test_https_to_a_plain_port_fails_within_the_timeout(server):
    steadyfs.configure(timeout=1)
    with pytest.raises(steadyfs.SourceUnavailableError, match="check the address"):
        steadyfs.read_bytes(server.url("a").replace("http", "https"))


@only("http")
def test_a_certificate_that_nobody_vouches_for_fails_at_once(server, tmp_path):
    pem, context = tmp_path / "own.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    making = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=a", "-keyout", pem, "-out", pem]
    subprocess.run(making, check=True, capture_output=True)
    context.load_cert_chain(pem)

    def shake_hands():
        with contextlib.suppress(OSError):
            listener.accept()

    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as listener:
        threading.Thread(target=shake_hands, daemon=True).start()
        with pytest.raises(PermissionError, match="certificate"):
            steadyfs.read_bytes(f"https://127.0.0.1:{listener.getsockname()[1]}/a")
    assert not steadyfs.stats()["retries"]


@only("http")
def test_a_host_that_does_not_resolve_fails_within_the_timeout(server, monkeypatch):
    def unknown(*args, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    steadyfs.configure(timeout=1)
    with pytest.raises(steadyfs.SourceUnavailableError, match=r"not known.*check the address"):
        steadyfs.read_bytes("http://host.invalid/a")


@only("http")
def test_a_job_that_reads_from_many_hosts_keeps_few_shared_pages(server, tmp_path):
    server.put("everywhere", b"data", OLD)
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(FaultyProxy(server.port)).port for _ in range(3)]
        stack.enter_context(pytest.MonkeyPatch.context()).setattr("steadyfs._base.job.MOST_MOUNTS", 2)
        assert [steadyfs.read_bytes(f"http://127.0.0.1:{port}/everywhere") for port in ports] == [b"data"] * 3
    assert steadyfs.stats()["misses"] == 3
    until(lambda: command("status") and len(list(tmp_path.glob("run/*/slots.*"))) == 2, 30)


@only("http")
def test_prewarm_of_a_large_file_that_cannot_be_read_by_range(server):
    server.put("whole", bytes(40 * MB), OLD)
    assert steadyfs.prewarm(files=[server.url("bare/whole")]).did_not_fit == 1
    assert_nothing_left()


def test_any_other_protocol_reads_large_files_by_range_and_one_version_of_each(monkeypatch):
    memory, data = fsspec.filesystem("memory"), random.Random(0).randbytes(40 * MB)
    describe, read, edits = type(memory).info, type(memory).cat_file, [b"new"]

    def with_a_mark(self, path, **options):
        return {**describe(self, path), "ETag": hash(read(self, path)[:100]) | 1}

    def read_and_replace(self, path, *span):
        old = read(self, path, *span)
        if edits and path.endswith("small"):
            self.pipe(path, edits.pop())
        return old

    monkeypatch.setattr(type(memory), "info", with_a_mark)
    monkeypatch.setattr(type(memory), "cat_file", read_and_replace)
    memory.pipe({"/ranged/large": data, "/ranged/small": b"old"})
    assert steadyfs.filesystem().cat_file("memory://ranged/large", 30 * MB, 30 * MB + 9) == data[30 * MB :][:9]
    assert steadyfs.stats()["bytes_from_source"] < 5 * MB
    assert steadyfs.read_bytes("memory://ranged/small") == b"new"
    monkeypatch.undo()
    memory.rm("/ranged", recursive=True)


@only("http")
def test_a_login_that_has_expired_costs_no_cached_file(server):
    files = put(server, "kept", 20, KB)
    urls = [url.replace("/kept/", "/private/kept/") for url in files]
    login = base64.b64encode(f"{server.user}:{server.password}".encode()).decode()
    steadyfs.configure(storage_options={"headers": {"Authorization": f"Basic {login}"}})
    read_all(urls)
    logins = server.folder / "htpasswd"
    valid = logins.read_text()
    logins.write_text("")
    try:
        steadyfs.prefetch(urls)
        for url in urls:
            with pytest.raises(PermissionError):
                steadyfs.read_bytes(url)
    finally:
        logins.write_text(valid)
    assert list(read_all(urls).values()) == list(files.values())
    assert steadyfs.stats()["hits"] == 20

"""What is particular to one store."""

import pytest

import steadyfs

from ..rigs.proxy import HOST
from .test_contract import counted, put


def only(*names):
    return pytest.mark.parametrize("store", names, indirect=True)


@only("ftp")
@pytest.mark.parametrize("reply", ["425 Cannot open data connection.", "530 Too many connections."])
def test_a_passing_refusal_of_a_transfer_is_retried(server, reply):
    url, data = put(server, "refused")
    server.fail_next_transfer(reply)
    assert steadyfs.read_bytes(url) == data
    assert counted("retries") == 1


@only("ftp")
def test_an_unreadable_file_is_not_taken_for_a_missing_one(server):
    url, _ = put(server, "unreadable")
    server.fail_next_transfer("550 Permission denied.")
    with pytest.raises(PermissionError):
        steadyfs.read_bytes(url)


@only("ftp", "old-ftp", "webdav")
def test_a_folder_is_not_read_as_a_file(server):
    put(server, "folder/a")
    with pytest.raises(IsADirectoryError):
        steadyfs.read_bytes(server.url("folder"))


@only("hf")
def test_a_renamed_repository_is_followed(server):
    url, data = put(server, "moved")
    url = url.replace("owner/data", "owner/old-name")
    assert [steadyfs.read_bytes(url) for _ in range(2)] == [data, data]
    assert counted("hits") == 1


@only("gs")
def test_a_url_may_name_a_generation(server):
    url, data = put(server, "versioned")
    generation = (server.root / "versioned").stat().st_ctime_ns
    assert steadyfs.read_bytes(f"{url}?generation={generation}") == data
    with pytest.raises(FileNotFoundError):
        steadyfs.read_bytes(f"{url}?generation=1")


@only("az", "gs", "hf", "webdav")
def test_a_large_file_takes_few_requests(store, server):
    url, _ = put(server, "forty", 40 << 20)
    before = server.requests()
    steadyfs.read_bytes(url)
    assert server.requests() - before <= 11 * store.cold  # one for its size, and one for each 4 MiB


@only("smb")
def test_a_file_that_another_client_has_open(server):
    import smbclient

    url, data = put(server, "held")
    login = {**server.storage_options, "port": server.port, "connection_cache": {}}
    with smbclient.open_file(rf"\\{HOST}\share\held", "rb", share_access="r", **login):
        assert steadyfs.read_bytes(url) == data
    smbclient.reset_connection_cache(connection_cache=login["connection_cache"])
    assert counted("retries") == 0

"""What the contract suite needs to know about each store."""

import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import steadyfs

from ..rigs import servers, stores


def wrong_password(server):
    steadyfs.configure(storage_options={**server.storage_options, "password": "wrong", "key_filename": None})


def wrong_auth(server):
    steadyfs.configure(storage_options={**server.storage_options, "auth": (stores.USER, "wrong")})


def wrong_token(server):
    steadyfs.configure(storage_options={**server.storage_options, "token": "wrong"})


def answer_403(server):
    server.proxy.set(busy_ppm=1_000_000, busy_status=403)


def cut_in_the_proxy(server):
    server.proxy.set(cut_next=1)


def cut_ftp_transfer(server):
    server.fail_next_transfer("cut")


def count_in_the_proxy(server, monkeypatch):
    return lambda: server.proxy.counters()["requests"]


def count_in_the_server(server, monkeypatch):
    return server.requests


def count_calls_of(name):
    """For a protocol that the proxy cannot read: `name` is the client's method that sends a request."""

    def count(server, monkeypatch):
        def counting(*arguments, **options):
            calls.append(name)
            return send(*arguments, **options)

        calls = []
        send = pkgutil.resolve_name(name)
        monkeypatch.setattr(name, counting)
        return lambda: len(calls)

    return count


class Store(NamedTuple):
    server: type
    cold: int  # requests for a small file that is not cached
    check: int  # and for one that is
    first_check: int | None = None  # if that takes more, as it compares the first bytes too
    count: Callable = count_in_the_server
    deny: Callable = answer_403
    cut: Callable = cut_in_the_proxy
    speaks_http: bool = True


SFTP = Store(
    servers.SftpServer,
    cold=5,
    check=1,
    first_check=4,
    count=count_calls_of("paramiko.SFTPClient._async_request"),
    deny=wrong_password,
    speaks_http=False,
)
FTP = Store(
    stores.FtpServer,
    cold=5,
    check=1,
    first_check=4,
    deny=wrong_password,
    cut=cut_ftp_transfer,
    speaks_http=False,
)
SMB = Store(
    stores.SmbServer,
    cold=5,
    check=1,
    count=count_calls_of("smbprotocol.transport.Tcp.send"),
    deny=wrong_password,
    speaks_http=False,
)
STORES = {
    "http": Store(servers.HttpServer, cold=1, check=1, count=count_in_the_proxy),
    "s3": Store(servers.S3Server, cold=1, check=1, count=count_in_the_proxy),
    "sftp": SFTP,
    "ftp": FTP,
    "old-ftp": FTP._replace(server=stores.OldFtpServer, cold=11, check=4, first_check=7),
    "webdav": Store(stores.WebDavServer, cold=1, check=1, deny=wrong_auth),
    "webdav-without-etags": Store(stores.WebDavServerWithoutETags, cold=1, check=1, deny=wrong_auth),
    "hf": Store(stores.HubMock, cold=2, check=1),
    "gs": Store(stores.GcsMock, cold=1, check=1, deny=wrong_token),
    "smb": SMB,
    "az": Store(stores.AzureMock, cold=2, check=1),
}

"""More remote stores on loopback, used like those in `servers`. Their programs are in `store_servers`."""

import os
import sys

from tests.rigs.proxy import HOST
from tests.rigs.servers import _FileServer, _missing

USER = "reader"
PASSWORD = "open-sesame"


class _PythonServer(_FileServer):
    """Runs a module of `store_servers`, which writes a line to `requests.log` for each request."""

    program: str
    arguments: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()

    @classmethod
    def unavailable(cls) -> str | None:
        return _missing(modules=cls.needs)

    @property
    def address(self) -> str:
        return f"http://{HOST}:{self.proxy.port}"

    def requests(self) -> int:
        return len((self.folder / "requests.log").read_text().splitlines())

    def _configure(self) -> list[str]:
        (self.folder / "requests.log").touch()
        module = f"tests.rigs.store_servers.{self.program}"
        return [sys.executable, "-m", module, str(self.folder), str(self.port), *self.arguments]


class FtpServer(_PythonServer):
    program = "ftp"
    needs = ("pyftpdlib",)

    @property
    def storage_options(self) -> dict:
        return {"username": USER, "password": PASSWORD}

    def url(self, name: str = "") -> str:
        return f"ftp://{HOST}:{self.proxy.port}/{name}"

    def fail_next_transfer(self, fault: str) -> None:
        """`fault` is "cut", or the reply to give."""
        (self.folder / "fault").write_text(fault)


class OldFtpServer(FtpServer):
    """Without the commands of RFC 3659 that vsftpd lacks."""

    arguments = ("MLST", "MLSD")


class WebDavServer(_PythonServer):
    program = "webdav"
    needs = ("wsgidav", "cheroot", "webdav4")

    @property
    def storage_options(self) -> dict:
        return {"base_url": f"{self.address}/dav", "auth": (USER, PASSWORD)}

    def url(self, name: str = "") -> str:
        return f"webdav://{name}"


class WebDavServerWithoutETags(WebDavServer):
    arguments = ("ETag",)


class HubMock(_PythonServer):
    program = "hub"
    needs = ("huggingface_hub",)

    @property
    def storage_options(self) -> dict:
        return {"endpoint": self.address, "token": PASSWORD}

    def url(self, name: str = "") -> str:
        return f"hf://datasets/owner/data/{name}"


class GcsMock(_PythonServer):
    program = "gcs"
    needs = ("gcsfs",)

    @property
    def storage_options(self) -> dict:
        # Never restored. Without it, gcsfs asks Google when the token expires.
        os.environ["FETCH_RAW_TOKEN_EXPIRY"] = "0"
        return {"endpoint_url": self.address, "token": PASSWORD, "project": "project"}

    def url(self, name: str = "") -> str:
        return f"gs://bucket/{name}"

"""More remote stores on loopback, used like those in `servers`. Their programs are in `store_servers`."""

import base64
import getpass
import os
import subprocess
import sys

from tests.rigs.proxy import HOST
from tests.rigs.servers import _FileServer, _missing, _which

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


class SmbServer(_FileServer):
    """Samba's smbd, with one share for the current user."""

    @staticmethod
    def unavailable() -> str | None:
        return _missing(programs=("smbd", "pdbedit"), modules=("smbclient",))

    @property
    def storage_options(self) -> dict:
        return {"username": getpass.getuser(), "password": PASSWORD}

    def url(self, name: str = "") -> str:
        return f"smb://{HOST}:{self.proxy.port}/share/{name}"

    def _configure(self) -> list[str]:
        state = self.folder / "state"
        state.mkdir()
        config = self.folder / "smb.conf"
        config.write_text(f"""
            [global]
            server role = standalone server
            interfaces = {HOST}
            bind interfaces only = yes
            smb ports = {self.port}
            disable netbios = yes
            load printers = no
            disable spoolss = yes
            private dir = {state}
            lock directory = {state}
            state directory = {state}
            cache directory = {state}
            pid directory = {state}
            ncalrpc dir = {state}/rpc
            log file = {state}/log
            [share]
            path = {self.root}
            mangled names = no
        """)
        add_user = [_which("pdbedit"), "--configfile", config, "--create", "--password-from-stdin", getpass.getuser()]
        subprocess.run(add_user, input=f"{PASSWORD}\n" * 2, text=True, check=True, capture_output=True)
        return [_which("smbd"), "--foreground", "--debug-stdout", "--configfile", str(config)]


class AzureMock(_PythonServer):
    program = "azure"
    needs = ("adlfs",)

    @property
    def storage_options(self) -> dict:
        key = base64.b64encode(PASSWORD.encode()).decode()
        return {"connection_string": f"AccountName=account;AccountKey={key};BlobEndpoint={self.address}/account"}

    def url(self, name: str = "") -> str:
        return f"az://container/{name}"

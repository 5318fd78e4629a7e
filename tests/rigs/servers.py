"""Real S3, HTTP and SFTP servers on loopback, each behind a FaultyProxy.

`url()` and `storage_options` lead through the proxy; `put()` and `delete()` bypass it.
"""

from __future__ import annotations

import contextlib
import getpass
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

from tests.rigs.proxy import HOST, FaultyProxy


def _which(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path="/usr/sbin")


def _missing(programs: tuple[str, ...] = (), modules: tuple[str, ...] = ()) -> str | None:
    if os.name != "posix":
        return "the server rigs need a POSIX system"
    absent = [name for name in programs if not _which(name)]
    absent += [name for name in modules if not importlib.util.find_spec(name)]
    return f"not installed: {', '.join(absent)}" if absent else None


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class _Server:
    def __init__(self, folder: str | os.PathLike):
        self.folder = Path(folder).resolve()

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = _free_port()
        log_path = self.folder / "server.log"
        with contextlib.ExitStack() as stack, log_path.open("wb") as log:
            process = subprocess.Popen(self._configure(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            deadline = time.monotonic() + 60
            while not self._answers():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{log_path.read_text()}")
                time.sleep(0.02)
            self._prepare(stack)
            self.proxy = stack.enter_context(FaultyProxy(self.port))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _configure(self) -> list[str]:
        """Write the server's configuration and return its command line."""
        raise NotImplementedError

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """Finish setting up the running server."""


class S3Server(_Server):
    """moto's S3 server with one bucket. $MOTO_PYTHON may name another environment's Python to run it."""

    bucket = "bucket"
    key = secret = "testing"
    region = "us-east-1"

    @staticmethod
    def unavailable() -> str | None:
        return _missing(modules=("s3fs",) if "MOTO_PYTHON" in os.environ else ("s3fs", "moto", "flask", "flask_cors"))

    @property
    def storage_options(self) -> dict:
        return {
            "key": self.key,
            "secret": self.secret,
            "endpoint_url": f"http://{HOST}:{self.proxy.port}",
            "client_kwargs": {"region_name": self.region},
        }

    def url(self, name: str = "") -> str:
        return f"s3://{self.bucket}/{name}"

    def put(self, name: str, data: bytes, age: float = 0) -> None:
        """Create or replace an object. S3 sets the time itself, so `age` has no effect."""
        self._client.put_object(Bucket=self.bucket, Key=name, Body=data)

    def put_in(self, bucket: str, name: str, data: bytes) -> None:
        self._client.create_bucket(Bucket=bucket)
        self._client.put_object(Bucket=bucket, Key=name, Body=data)

    def delete(self, name: str) -> None:
        self._client.delete_object(Bucket=self.bucket, Key=name)

    def _configure(self) -> list[str]:
        # Never restored: clients and their worker processes can outlive the server.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        python = os.environ.get("MOTO_PYTHON", sys.executable)
        return [python, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        from botocore.session import Session

        session = Session()
        session.set_credentials(self.key, self.secret)
        self._client = session.create_client("s3", self.region, endpoint_url=f"http://{HOST}:{self.port}")
        stack.callback(self._client.close)
        self._client.create_bucket(Bucket=self.bucket)


class _FileServer(_Server):
    def __init__(self, folder: str | os.PathLike):
        super().__init__(folder)
        self.root = self.folder / "files"
        self.root.mkdir(parents=True, exist_ok=True)

    def put(self, name: str, data: bytes, age: float = 0) -> None:
        """Atomically create or replace a file that was last modified `age` seconds ago."""
        draft = self.folder / uuid.uuid4().hex
        draft.write_bytes(data)
        modified = time.time() - age
        os.utime(draft, (modified, modified))
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self.root / name)

    def delete(self, name: str) -> None:
        (self.root / name).unlink()


class HttpServer(_FileServer):
    """nginx with directory listings and ranges, and five more views of the same files.

    private/    needs basic auth with `user` and `password`
    forbidden/  always answers 403
    bare/       sends neither ETag nor Last-Modified, and ignores Range
    chunked/    sends no length either
    packed/     sends NAME.gz for NAME, as Content-Encoding, whatever the client accepts
    """

    user = "reader"
    password = "open-sesame"

    @staticmethod
    def unavailable() -> str | None:
        return _missing(programs=("nginx",), modules=("aiohttp",))

    @property
    def storage_options(self) -> dict:
        return {}

    def url(self, name: str = "") -> str:
        return f"http://{HOST}:{self.proxy.port}/{name}"

    def _configure(self) -> list[str]:
        (self.folder / "htpasswd").write_text(f"{self.user}:{{PLAIN}}{self.password}\n")
        config = self.folder / "nginx.conf"
        config.write_text(f"""
            daemon off;
            # Workers of a root master would run as nobody, who cannot read a private temp folder.
            master_process off;
            pid nginx.pid;
            events {{ worker_connections 1024; }}
            http {{
                access_log off;
                client_body_temp_path temp;
                fastcgi_temp_path temp;
                proxy_temp_path temp;
                scgi_temp_path temp;
                uwsgi_temp_path temp;
                default_type application/octet-stream;
                # An absolute redirect would name this port and lead clients around the proxy.
                absolute_redirect off;
                autoindex on;
                server {{
                    listen {HOST}:{self.port};
                    root files;
                    location /private/ {{
                        alias files/;
                        auth_basic private;
                        auth_basic_user_file htpasswd;
                    }}
                    location /forbidden/ {{ return 403; }}
                    location /chunked/ {{ alias files/; ssi on; ssi_types *; }}
                    location /packed/ {{ alias files/; gzip_static always; }}
                    location /bare/ {{
                        alias files/;
                        etag off;
                        add_header Last-Modified "";
                        if_modified_since off;
                        max_ranges 0;
                    }}
                }}
            }}
        """)
        return [_which("nginx"), "-e", "stderr", "-p", str(self.folder), "-c", str(config)]


class SftpServer(_FileServer):
    """OpenSSH's sshd, which lets the current user in for SFTP with a generated key."""

    @staticmethod
    def unavailable() -> str | None:
        return _missing(programs=("sshd", "ssh-keygen"), modules=("paramiko",))

    @property
    def storage_options(self) -> dict:
        return {
            "username": getpass.getuser(),
            "key_filename": str(self.folder / "client_key"),
            "allow_agent": False,
            "look_for_keys": False,
        }

    def url(self, name: str = "") -> str:
        return f"sftp://{HOST}:{self.proxy.port}{self.root}/{name}"

    def _configure(self) -> list[str]:
        for key in (self.folder / "host_key", self.folder / "client_key"):
            if not key.exists():
                subprocess.run([_which("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        if os.geteuid() == 0:
            # As root, sshd insists on this compiled-in folder, which only its system service creates.
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        config = self.folder / "sshd_config"
        config.write_text(f"""
            ListenAddress {HOST}:{self.port}
            HostKey "{self.folder}/host_key"
            AuthorizedKeysFile "{self.folder}/client_key.pub"
            AuthenticationMethods publickey
            PidFile none
            # The key lies below a world-writable temp folder.
            StrictModes no
            # By default, logins are dropped at random once ten are under way.
            MaxStartups 200
            DisableForwarding yes
            Subsystem sftp internal-sftp
            ForceCommand internal-sftp
        """)
        return [_which("sshd"), "-D", "-e", "-f", str(config)]

"""FUSE daemons that people use, from Debian's packages."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.rigs import fuse_mount, fuse_server
from tests.rigs.proxy import HOST

PASSPHRASE = "echo test"


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if reason := fuse_mount.unavailable() or (missing and f"not installed: {', '.join(missing)}"):
        pytest.skip(reason)


@contextlib.contextmanager
def mounted(point, *command, **options):
    """Run a daemon in the foreground for the length of the block."""
    require(command[0])
    point.mkdir(exist_ok=True)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options) as daemon:
        try:
            deadline = time.monotonic() + 60
            while f" {point} " not in Path("/proc/mounts").read_text():
                assert daemon.poll() is None and time.monotonic() < deadline, f"{command[0]} did not mount"
                time.sleep(0.005)
            point.stat()  # waits until the daemon answers
            try:
                yield point
            finally:
                fuse_server.unmount(point)
        finally:
            daemon.kill()


def bindfs(folder, point):
    """A mirror that can be written to."""
    return mounted(point, "bindfs", "-f", folder, point)


def squashfuse(folder, point):
    """An image of the folder as it is now."""
    require("mksquashfs")
    image = point.with_suffix(".squashfs")
    subprocess.run(["mksquashfs", folder, image, "-noappend"], check=True, capture_output=True)
    return mounted(point, "squashfuse", "-f", image, point)


def sshfs(server, point):
    login = server.storage_options
    options = f"reconnect,IdentityFile={login['key_filename']},StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null"
    remote = f"{login['username']}@{HOST}:{server.root}"
    return mounted(point, "sshfs", "-f", "-p", str(server.proxy.port), "-o", options, remote, point)


def s3fs(server, bucket, point):
    keys = {"AWSACCESSKEYID": server.key, "AWSSECRETACCESSKEY": server.secret}
    options = f"url=http://{HOST}:{server.port},use_path_request_style"
    return mounted(point, "s3fs", bucket, point, "-f", "-o", options, env=os.environ | keys)


def gocryptfs(folder, point):
    require("gocryptfs")
    subprocess.run(["gocryptfs", "-q", "-init", "-scryptn", "10", "-extpass", PASSPHRASE, folder], check=True)
    return mounted(point, "gocryptfs", "-q", "-fg", "-extpass", PASSPHRASE, folder, point)


def encfs(folder, point):
    return mounted(point, "encfs", "-f", "--standard", f"--extpass={PASSPHRASE}", folder, point)

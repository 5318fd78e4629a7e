"""Credentials that run out and bodies that are damaged, on a mock of S3, as moto judges neither."""

import base64
import json
import os
import shlex
import zlib

import pytest

import steadyfs

from .rigs.scripted import Reply, ScriptedServer
from .support import posix_only

pytest.importorskip("s3fs")

URL = "s3://bucket/a"
EXPIRED = Reply(400, b"<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with ScriptedServer() as server:
        steadyfs.configure(storage_options={"endpoint_url": server.origin}, give_up_after=10)
        yield server


def log_in(folder, token):
    keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
    (folder / "credentials").write_text(f"[default]\n{keys}\naws_session_token = {token}\n")


def accepting(token):
    return lambda request: Reply() if request.headers["X-Amz-Security-Token"] == token else EXPIRED


@pytest.mark.parametrize("way", ["check", "fetch", "info"])
def test_an_expired_token_is_named_and_a_renewed_one_is_picked_up(s3, tmp_path, way):
    def ask():
        if way == "info":
            return steadyfs.filesystem().size(URL)
        return len(steadyfs.read_bytes(URL if way == "check" else f"{URL}-cold"))

    log_in(tmp_path, "first")
    steadyfs.read_bytes(URL)
    s3.answer = accepting("second")
    with pytest.raises(PermissionError, match="token has expired"):
        ask()
    log_in(tmp_path, "second")
    assert ask() == 4


def use_credential_process(folder, script):
    (folder / "process").write_text(script)
    (folder / "config").write_text(f"[default]\ncredential_process = sh {shlex.quote(str(folder / 'process'))}\n")


@posix_only
def test_a_credential_process_that_fails_once_is_run_again(s3, tmp_path):
    keys = json.dumps({"Version": 1, "AccessKeyId": "dummy", "SecretAccessKey": "dummy"})
    use_credential_process(tmp_path, f"test -e failed || {{ touch failed; exit 1; }}; echo '{keys}'")
    assert steadyfs.read_bytes(URL) == b"data"


@posix_only
def test_a_credential_process_that_keeps_failing_is_no_outage(s3, tmp_path):
    use_credential_process(tmp_path, "echo log in first >&2; exit 1")
    with pytest.raises(PermissionError, match="log in first"):
        steadyfs.read_bytes(URL)


def test_a_body_that_fails_its_checksum_is_fetched_again_from_its_start(s3, tmp_path):
    log_in(tmp_path, "dummy")
    headers = {"ETag": '"1"', "x-amz-checksum-crc32": base64.b64encode(zlib.crc32(b"data").to_bytes(4)).decode()}
    bodies = [b"data", b"dXta"]
    s3.answer = lambda request: Reply(200, bodies.pop(), headers)
    assert steadyfs.read_bytes(URL) == b"data"
    assert [request.headers["Range"] for request in s3.requests] == [None, None]


def test_a_bucket_is_left_alone_for_as_long_as_it_asks(s3, tmp_path):
    log_in(tmp_path, "dummy")
    replies = [Reply(503, b"", {"Retry-After": "1"})]
    s3.answer = lambda request: replies.pop() if replies else Reply()
    assert steadyfs.read_bytes(URL) == b"data"
    refused, served = (request.at for request in s3.requests if request.target == "/bucket/a")
    assert served - refused >= 1

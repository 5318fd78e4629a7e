"""The examples in the docs run, and what the docs quote and link to exists."""

import os
import re
import shlex
import sys
import zipfile

import pytest

import steadyfs
from steadyfs._base import settings

from .rigs.servers import S3Server
from .support import ROOT, command, encoded, picture, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: By test_prewarm.py, and by stacks/test_engines.py.
RUN_ELSEWHERE = re.compile("LOCAL_RANK|import ray|import dask")


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)):
            yield pytest.param(code, id=f"{page.name}-{number}")


def example(page, holding):
    return next(b.values[0] for b in blocks("python") if b.id.startswith(page) and holding in b.values[0])


@pytest.fixture
def data(mount, source):
    """Stands for /data."""
    photo = encoded(picture(), "JPEG")
    for name in ["a.jpg", *(f"imagenet/train/{label}/{number}.jpg" for label in "ab" for number in range(10))]:
        write(source / name, photo)
    write(source / "notes.txt", b"notes"), write(source / "train.csv", b"path,label\na/1.jpg,0\n")
    with zipfile.ZipFile(source / "archive.zip", "w") as archive:
        archive.writestr("a.jpg", photo)
    return lambda text: re.sub(r"(?<![\w.])/data\b", str(mount.path), text)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", [block for block in blocks("python") if not RUN_ELSEWHERE.search(block.values[0])])
def test_python(code, data, mount, source, tmp_path, request):
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.M):
        pytest.importorskip(module)
    if "h5py" in code:
        with sys.modules["h5py"].File(source / "features.h5", "w") as file:
            file["features"] = [1, 2, 3]
    if "s3://" in code:
        if reason := S3Server.unavailable():
            pytest.skip(reason)
        (tmp_path / "s3").mkdir()
        server = S3Server(tmp_path / "s3").__enter__()
        request.addfinalizer(lambda: server.__exit__(None, None, None))
        server.put("train/a.jpg", (source / "a.jpg").read_bytes())
        steadyfs.configure(storage_options=server.storage_options)
    mount.set(error_ppm=50_000 * ("recipes" in request.node.name))
    exec(data(code), {})
    assert steadyfs.stats()["bytes_from_source"] > 0 or code.rstrip().splitlines()[-1].startswith("steadyfs.configure")


@pytest.mark.parametrize("script", [block for block in blocks("sh") if "steadyfs " in block.values[0]])
def test_commands(script, data, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_NODEID", "0"), monkeypatch.setenv("SLURM_NNODES", "1")
    write(tmp_path / "work" / "train.py", data("assert 'steadyfs' in repr(open('/data/a.jpg', 'rb').raw)").encode())
    for line in re.findall(r"^(?:srun .*)?steadyfs (.*)", data(script), re.M):
        command(*(sys.executable if word == "python" else word for word in shlex.split(line)))


@pytest.mark.parametrize("text", list(blocks("toml")))
def test_config(text):
    assert settings.parse_file(text.encode(), os.path.abspath("steadyfs.toml")).mounts


def test_the_messages_under_troubleshooting_are_the_products():
    code = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    code = re.sub(r'"\s*\n\s*f?"', "", code)
    quoted = re.findall(r"^\| `([^`\[]+)` \|", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.M)
    assert len(quoted) > 15
    assert [message for message in quoted if message not in code] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text("utf-8"))):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in [*steadyfs.__all__, *steadyfs.stats()] if not re.search(rf"[`.]{name}\b", text)] == []

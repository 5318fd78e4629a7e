"""`make demo`."""

import subprocess
import sys

import pytest

from .support import ROOT, encoded, picture, write

pytest.importorskip("torchvision")


def demo(*arguments):
    return subprocess.run([sys.executable, ROOT / "examples/demo.py", *arguments], capture_output=True, text=True)


def test_the_plain_reader_dies_and_steadyfs_finishes():
    plain, steady = demo().stdout.split("With steadyfs.open_image")
    assert "died: [Errno 121]" in plain
    assert "epoch 2: 900 images" in steady and "retries: 0" not in steady


def test_on_the_users_own_images(source):
    assert "no images" in demo(source).stderr
    for number in range(20):
        write(source / f"my class {number % 2}" / f"{number}#[1].PNG", encoded(picture(number, (20 + number, 30), "L")))
    write(source / "broken.jpg", b"no picture")
    done = demo(source)
    assert "epoch 2: 21 images" in done.stdout and "broken.jpg" in done.stderr

"""When torch's private API changes, loaders fall back to torch's own iterator and say so once."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("torch")

from . import changed_torch
from .changed_torch import CHANGES, HARMLESS, WAYS
from .support import isolated_environment, posix_only

pytestmark = [posix_only, pytest.mark.xdist_group("changed torch")]
BATCHES = [[0, 1], [2, 3], [4]]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed-torch")
    environment = isolated_environment(folder)
    (folder / "work").mkdir()
    command = [sys.executable, "-P", changed_torch.__file__]
    done = subprocess.run(command, cwd=folder / "work", env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    outcomes = {(line["change"], line["way"]): line for line in map(json.loads, done.stdout.splitlines())}

    def look_up(change, way):
        found = outcomes[change, way]
        assert "error" not in found, found["error"]
        return found

    return look_up


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", HARMLESS)
def test_this_torch_is_supported(outcome, change, way):
    assert outcome(change, way)["epochs"] == [["steadyfs.torch._compat", BATCHES]] * 4
    assert outcome(change, way)["warnings"] == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_torch_gives_the_right_batches_and_one_warning(outcome, change, way):
    assert outcome(change, way)["epochs"] == [["torch.utils.data.dataloader", BATCHES]] * 4
    (warning,) = outcome(change, way)["warnings"]
    assert change.split()[0] in warning
    assert "skip_corrupt= have no effect" in warning

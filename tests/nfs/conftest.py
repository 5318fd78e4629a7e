import os
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def export():
    """A new folder on the server."""
    yield Path(tempfile.mkdtemp(dir=os.environ["NFS_EXPORT"]))
    subprocess.run(["nfs-outage", "off"], capture_output=True)

"""Where the cache goes."""

import os
import sys

import platformdirs

from .._base.mounts import MountTable
from .._base.options import CacheSettings
from .._base.system import USER

FORMAT = 1
#: Folders that a scheduler makes for one job, and removes after it.
JOB_SCRATCH = ("SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR", "LOCAL_SCRATCH", "LSCRATCH")


def cache_folder(settings: CacheSettings, table: MountTable) -> str | None:
    """A folder of our own inside the chosen one, which may be shared with other users and hold their files."""
    parent = settings.dir or next((folder for folder in _candidates() if _is_suitable(folder, table)), None)
    return parent and os.path.join(parent, f"steadyfs-v{FORMAT}-{USER}")


def ends_with_job(folder: str) -> bool:
    scratch = [os.environ.get(name) for name in JOB_SCRATCH]
    if any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")):
        scratch.append(os.environ.get("TMPDIR"))
    return any(parent and folder.startswith(os.path.join(parent, "")) for parent in scratch)


def _candidates() -> list[str]:
    temporary = [os.environ.get(name) for name in ("TMPDIR", "TEMP")]
    system = [] if sys.platform == "win32" else ["/var/tmp", "/tmp"]
    folders = [*map(os.environ.get, JOB_SCRATCH), platformdirs.user_cache_dir(), *temporary, *system]
    return [folder for folder in folders if folder and os.path.isabs(folder)]


def _is_suitable(folder: str, table: MountTable) -> bool:
    path, mount, _ = table.resolve(folder)
    if mount.remote or mount.in_memory:
        return False
    if not os.access(path, os.F_OK) and folder == platformdirs.user_cache_dir():
        path = os.path.dirname(path)
    return os.access(path, os.W_OK | os.X_OK)

"""Where the cache goes."""

import contextlib
import dataclasses
import errno
import math
import os
import sys
from typing import NamedTuple

import platformdirs

from .._base.mounts import MountTable
from .._base.options import CacheSettings
from .._base.settings import NO_HOME
from .._base.system import access, user
from .._base.text import printable
from .quotas import Quota, quota_on

FORMAT = 2
#: Folders that a scheduler makes for one job, and removes after it.
JOB_SCRATCH = ("SLURM_TMPDIR", "PBS_JOBFS", "_CONDOR_SCRATCH_DIR", "LOCAL_SCRATCH", "LSCRATCH")


class Location(NamedTuple):
    #: A folder of our own inside the chosen one, which may be shared with other users and hold their files.
    folder: str | None
    settings: CacheSettings  # with max_size below any quota
    #: Why it is not where the user would expect, or nowhere, and what to do about that.
    problem: str | None


def choose(settings: CacheSettings, table: MountTable) -> Location:
    passed_over = None
    if settings.dir:
        mount = table.resolve(settings.dir).mount
        if not mount.remote:
            return _place(settings.dir, settings, quota_on(settings.dir, table), None)
        passed_over = f"{printable(settings.dir)} is on a network mount ({mount.kind}), which could hang"
    advice = "Set dir under [cache] to a folder on a local disk."
    for folder in _candidates():
        if not _is_suitable(folder, table):
            continue
        quota = quota_on(folder, table)
        if quota is None or quota.size is not None or settings.max_size is not None:
            problem = passed_over and f"{passed_over}, so the cache is in {printable(folder)}. {advice}"
            return _place(folder, settings, quota, problem)
        if passed_over is None:
            passed_over = f"{quota.keeper} ends a job that puts more than its quota in {printable(folder)}"
            advice = "To cache there, set max_size under [cache], or $STEADYFS_CACHE_MAX_SIZE, below the quota."
    reason = passed_over or "found no local disk for the cache"
    return Location(None, settings, f"{reason}, so nothing is cached. {advice}")


def _place(parent: str, settings: CacheSettings, quota: Quota | None, problem: str | None) -> Location:
    if quota and quota.size is not None:
        # By default, half is left to the job's own files. A tenth always is, as eviction can go a little over.
        most = quota.size // 2 if settings.max_size is None else min(settings.max_size, quota.size * 9 // 10)
        settings = dataclasses.replace(settings, max_size=most)
    return Location(os.path.join(parent, f"steadyfs-v{FORMAT}-{user()}"), settings, problem)


def most_for_temp_file(location: Location, table: MountTable, folder: str, is_vital: bool) -> float:
    """The size that a private copy may have there, whatever the disk says is free."""
    quota = quota_on(folder, table)
    if quota and quota.size is not None:
        return quota.size * 9 // 10 - (location.settings.max_size or 0)
    mount = table.resolve(folder).mount
    is_risky = folder != location.folder and (quota is not None or mount.in_memory or mount.remote)
    return 0 if is_risky and not is_vital else math.inf


def memory_folder(table: MountTable) -> str:
    """For copies that must not reach a disk."""
    if not table.resolve("/dev/shm").mount.in_memory:
        raise OSError(errno.ENOTSUP, "A copy would lie on a disk decrypted. To allow that, set use_cache = true for it")
    return f"/dev/shm/steadyfs-copies-{user()}"


def ends_with_job(folder: str) -> bool:
    scratch = [os.environ.get(name) for name in JOB_SCRATCH]
    if any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")):
        scratch.append(os.environ.get("TMPDIR"))
    return any(parent and folder.startswith(os.path.join(parent, "")) for parent in scratch)


def _candidates() -> list[str]:
    temporary = [os.environ.get(name) for name in ("TMPDIR", "TEMP")]
    system = [] if sys.platform == "win32" else ["/var/tmp", "/tmp"]
    folders = [*map(os.environ.get, JOB_SCRATCH), _user_cache(), *temporary, *system]
    return [folder for folder in folders if folder and os.path.isabs(folder)]


def _user_cache() -> str | None:
    with contextlib.suppress(*NO_HOME):
        return platformdirs.user_cache_dir()
    return None


def _is_suitable(folder: str, table: MountTable) -> bool:
    path, mount, _ = table.resolve(folder)
    if mount.remote or mount.in_memory:
        return False
    if not access(path, os.F_OK) and folder == _user_cache():
        path = os.path.dirname(path)
    return access(path, os.W_OK | os.X_OK)

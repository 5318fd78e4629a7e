"""Disk quotas that `statvfs` does not show, and that a scheduler enforces by ending the job."""

import contextlib
import os
import re
from typing import NamedTuple

from .._base.mounts import Mount, MountTable
from .._base.system import real_open


class Quota(NamedTuple):
    keeper: str
    size: int | None  # in bytes on this node; None if the environment does not say


def quota_on(folder: str, table: MountTable) -> Quota | None:
    path, mount, _ = table.resolve(folder)

    def is_in(variable: str) -> bool:
        scratch = os.environ.get(variable)
        return bool(scratch and (path + os.sep).startswith(os.path.join(table.resolve(scratch).path, "")))

    if is_in("PBS_JOBFS"):
        return Quota("PBS", _jobfs())
    if is_in("_CONDOR_SCRATCH_DIR"):
        return Quota("HTCondor", _condor_disk())
    if "KUBERNETES_SERVICE_HOST" in os.environ and _is_ephemeral_storage(mount):
        return Quota("Kubernetes", None)
    return None


def _jobfs() -> int | None:
    """PBS states the whole job's request, as in `104857600b` or `400gb`, and splits it evenly between the nodes."""
    request = re.fullmatch(r"(\d+)([kmgtp]?)b?", os.environ.get("PBS_NCI_JOBFS", "").lower())
    nodes = os.environ.get("PBS_NNODES", "1")
    if request is None or not nodes.isdecimal():
        return None
    unit: int = 1024 ** " kmgtp".index(request[2] or " ")
    return int(request[1]) * unit // max(int(nodes), 1)


def _condor_disk() -> int | None:
    """The job's description gives KiB, unless it holds an expression."""
    with contextlib.suppress(KeyError, OSError), real_open(os.environ["_CONDOR_JOB_AD"], "rb") as description:
        sizes = re.findall(rb"^(?:RequestDisk|DiskProvisioned) = (\d+)\s*$", description.read(), re.MULTILINE)
        return min((int(size) * 1024 for size in sizes), default=None)
    return None


def _is_ephemeral_storage(mount: Mount) -> bool:
    """A container's own layer, or an emptyDir volume."""
    return mount.point == "/" or "/kubernetes.io~empty-dir/" in mount.root

"""Telling a job that it spends its time waiting for checks."""

import os

from .._base.clock import Clock
from .._base.job import Job
from .._base.text import printable
from .routing import Target

_JUDGE_AFTER = 5.0  # seconds
_MESSAGE = """\
{share:.0%} of this job's time goes to checking that cached files are unchanged. Either use \
steadyfs.torch.DataLoader, which checks ahead, or, if the files never change, put this in steadyfs.toml:
    [mounts."{folder}"]
    revalidate = "never"\
"""


class SlowChecks:
    def __init__(self, job: Job, clock: Clock) -> None:
        self._clock = clock
        self._job = job
        self._began = self._waited = 0.0
        self._common = ""

    def note(self, target: Target, waited: float) -> None:
        folder = target.route.base or target.display.rpartition("/")[0] + "/"
        now = self._clock.monotonic()
        if not self._waited:
            self._began = now - waited
            self._common = folder
        while not folder.startswith(self._common):
            self._common = self._common[:-1]
        self._waited += waited
        if now - self._began > _JUDGE_AFTER:
            share = self._waited / (now - self._began)
            self._waited = 0
            if share > 0.5:
                folder = self._common.replace(os.sep, "/").rpartition("/")[0] or folder
                self._job.warn("checks", _MESSAGE.format(share=share, folder=printable(folder)))

"""A run is one command under `steadyfs run`, with all the jobs that it leads to."""

import os


class Run:
    def __init__(self, pid: int, started_ns: int, watcher: int) -> None:
        self.pid = pid
        self.started_ns = started_ns
        #: The process that sums it up if the command does not; 0 if there is none.
        self.watcher = watcher
        self.name = f"{pid}-{started_ns}-{watcher}"

    @staticmethod
    def named(name: str) -> Run | None:
        try:
            return Run(*map(int, name.split("-")))
        except TypeError, ValueError:
            return None

    @staticmethod
    def current() -> Run | None:
        return Run.named(os.environ.get("STEADYFS_RUN", ""))

"""Random reads, outside edits, eviction, damage, outages and restarts, against a model of what may be returned."""

import itertools
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import steadyfs
from steadyfs._cache import upkeep
from steadyfs._read.items import FileItem
from steadyfs._runtime import current_runtime
from steadyfs._source.backend import Version
from steadyfs._source.mount.backend import MountBackend

from .support import assert_nothing_left, files_in, flush, new_job, open_store, until, write

names = st.sampled_from("abcd")
sizes = st.sampled_from([0, 100, 100, 4096, 70_000, 300_000])
seeds = st.integers(0, 2**16)


def by_open(path):
    with steadyfs.open(path) as file:
        return file.read()


def by_local_path(path):
    with steadyfs.local_path(path) as copy:
        return Path(copy).read_bytes()


def after_prefetch(path):
    steadyfs.prefetch([path])
    return steadyfs.read_bytes(path)


def by_fsspec(path):
    return steadyfs.filesystem().cat_file(path, 0)


def model(mount, cache):  # noqa: C901 (it counts all the rules of the class as one function)
    versions = itertools.count()

    class Model(RuleBasedStateMachine):
        @initialize()
        def begin(self):
            self.end_outage_on_the_mount()
            flush()
            shutil.rmtree(cache, ignore_errors=True)
            self.files, self.out = {}, False
            for name in "abcd":
                self.edit(name, 100, False)
            self.restart()

        def end_outage_on_the_mount(self):
            mount.set(hang=0, error_ppm=0, short_ppm=0)

        @rule()
        def restart(self):
            new_job()
            steadyfs.configure(
                cache_max_size="400kB", timeout=0.05 if self.out else 10, give_up_after=0.1 if self.out else 60
            )
            self.seen = {}  # what this job may be served while the mount is down

        @rule(name=names, size=sizes, by_renaming=st.booleans())
        def edit(self, name, size, by_renaming):
            self.files[name] = random.Random(next(versions)).randbytes(size)
            written = write(mount.source / (name + "~" * by_renaming), self.files[name])
            written.replace(mount.source / name)

        @rule(name=names, by_renaming=st.booleans())
        def edit_keeping_the_size_between_two_reads(self, name, by_renaming):
            self.read([name], steadyfs.read_bytes)
            self.edit(name, len(self.files.get(name, b"")), by_renaming)
            self.read([name], steadyfs.read_bytes)

        @rule(name=names)
        def delete(self, name):
            (mount.source / name).unlink(missing_ok=True)
            self.files.pop(name, None)

        @rule(
            some=st.lists(names, min_size=1, max_size=4),
            how=st.sampled_from([steadyfs.read_bytes, by_open, by_local_path, after_prefetch, by_fsspec]),
        )
        def read(self, some, how):
            for name in some:
                try:
                    data = how(mount.path / name)
                except steadyfs.SourceUnavailableError:
                    assert self.out
                except FileNotFoundError:
                    assert name not in self.files and not self.out
                    self.seen.pop(name, None)
                else:
                    assert data == (self.seen if self.out else self.files).get(name), "wrong bytes"
                    self.seen[name] = data
            if not self.out:
                assert_nothing_left()

        @rule(seed=seeds, cut=st.booleans())
        def damage(self, seed, cut):
            rng = random.Random(seed)
            for path in files_in(cache)[:: rng.choice([1, -1])][:1]:
                at = rng.randrange(min(path.stat().st_size, 4500) + 1)
                with path.open("r+b") as file:
                    file.seek(at)
                    file.truncate() if cut else file.write(rng.randbytes(3))

        @rule(what=st.sampled_from([upkeep.verify, upkeep.clear, None]))
        def upkeep(self, what):
            flush()
            what(open_store()) if what else shutil.rmtree(cache, ignore_errors=True)

        @precondition(lambda self: not self.out)
        @rule(ppm=st.sampled_from([0, 100_000]))
        def flake(self, ppm):
            mount.set(error_ppm=ppm, short_ppm=ppm)

        @rule(knobs=st.sampled_from([{"hang": 1}, {"error_ppm": 1_000_000}]))
        def begin_or_end_an_outage(self, knobs):
            self.out = not self.out
            if self.out:
                steadyfs.configure(timeout=0.05, give_up_after=0.1)
                mount.set(**knobs)
            else:
                self.end_outage_on_the_mount()
                reader = current_runtime().reader
                target = reader.router.locate(mount.path / "a")
                until(lambda: not target.route.source.health.down_for(reader.task(FileItem(target)).attempt))
                assert_nothing_left()
                steadyfs.configure(timeout=10, give_up_after=60)

    return Model


def explore(mount, cache):
    options = {"max_examples": 25, "stateful_step_count": 30, "deadline": None, "derandomize": True, "database": None}
    quick = settings(**options, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(model(mount, cache), settings=quick)


def test_the_model(mount, cache, both_ways_of_reading):
    explore(mount, cache)


def test_the_model_catches_a_check_that_looks_only_at_the_size(mount, cache, monkeypatch):
    monkeypatch.setattr(MountBackend, "version", lambda self, found, attempt: Version(found.size + 1, found.size))
    with pytest.raises(BaseException) as raised:
        explore(mount, cache)
    assert "wrong bytes" in str(raised.getrepr(chain=True)) + repr(raised.value)

"""One mount or remote store. Each request goes through retry, then the limiter, then the backend."""

import errno
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from cachetools import LRUCache

from .._base.clock import Clock, Timer
from .._base.job import Job, log
from .._base.system import descriptor_limit
from .._base.text import is_url, printable, redact, span
from .._base.threads import new_lock
from . import faults, limiter, retry
from .attempt import Attempt, Cancelled
from .backend import Backend, Checked, Fetched, Listing, ServerClock, Span, tag_of
from .handle import Handle
from .health import Health
from .limiter import OpenLimiter
from .mount.backend import MountBackend
from .mount.open_files import OpenFiles
from .pool import Pool
from .retry import GiveUp, Retry, RetryPolicy, StayAway
from .supervisor import Supervisor, unavailable

MakeBackend = Callable[[ServerClock], Backend]

_HEARTBEAT_EVERY = 0.05
_LIMITER_LINGER = 2.0


class Source:
    def __init__(self, identity: str, label: str, backend: MakeBackend, job: Job, clock: Clock, timer: Timer) -> None:
        self.label = printable(label)
        self.clock = clock
        self._identity = identity
        self._job = job
        stats, self.counters = job.join(identity, self.label)
        self.written_at = stats.written_at
        self.backend = backend(ServerClock(stats.health))
        self.health = Health(stats, clock, timer, self._probe, self.backend.mounting, self._on_return)
        self.pool = Pool(max(1, min(self.backend.width, descriptor_limit() // 4)), clock)
        self._limiter: OpenLimiter | None = None
        self._opening_limiter = new_lock(self)
        self._heartbeat = timer.every(_HEARTBEAT_EVERY, self._beat)
        self._has_lost_files = False
        self._jitter = random.Random()  # the global one belongs to the user's seeded run

    @property
    def limiter(self) -> OpenLimiter:
        """It is kept only while the source is in use, as a job may read from thousands of hosts."""
        opened = self._limiter or self._open_limiter()
        self._heartbeat.start()  # only now, as it ends when it finds none
        return opened

    def warn(self, topic: str, message: str, every: float) -> None:
        self._job.warn(f"{topic} {self._identity}", message, every)

    # Requests, on the pool's threads

    def check(self, attempt: Attempt, sample: Span | None = None) -> Checked:
        began = self.clock.monotonic()
        checked = self._run(attempt, self.backend.check, sample, opens=True, needs_slot=self.backend.check_opens)
        self.pool.note_duration(self.clock.monotonic() - began)
        self.health.answer()
        return checked

    def fetch(self, attempt: Attempt, span: Span | None = None) -> Fetched:
        began = self.clock.monotonic()
        fetched = self._run(attempt, self.backend.fetch, span, opens=True, needs_slot=True)
        self.pool.note_duration(self.clock.monotonic() - began)
        self.health.answer()
        self.counters.bytes_from_source += fetched.bytes_transferred
        return fetched

    def info(self, attempt: Attempt, follow: bool) -> dict[str, Any]:
        began = self.clock.monotonic()
        info = self._run(attempt, self.backend.info, follow, opens=False, needs_slot=self.backend.check_opens)
        if attempt.is_background:
            self.pool.note_duration(self.clock.monotonic() - began)
        return info

    def listing(self, attempt: Attempt) -> Listing:
        return self._run(attempt, lambda attempt, _: self.backend.listing(attempt), None, opens=True, needs_slot=True)

    def access(self, attempt: Attempt, allows: Callable[[str], bool]) -> bool:
        return self._run(attempt, _ask_again_if_refused, allows, opens=False, needs_slot=False)

    def on_open_file[T](self, attempt: Attempt, action: Callable[[OpenFiles, Attempt, Handle], T]) -> T:
        """For a mount, and an attempt with a handle."""
        assert isinstance(self.backend, MountBackend)
        value = self._run(
            attempt, partial(action, self.backend.open_files), attempt.handle, opens=True, needs_slot=True
        )
        self.health.answer()
        return value

    def probe(self, attempt: Attempt) -> None:
        self._run(attempt, lambda attempt, _: self.backend.probe(attempt), None, opens=False, needs_slot=False)

    def _run[T](
        self, attempt: Attempt, action: Callable[[Attempt, Any], T], argument: Any, *, opens: bool, needs_slot: bool
    ) -> T:
        """The one retry loop. `opens` is false where a file is only asked about."""
        was_missing = False
        supervisor = Supervisor(self, attempt) if attempt.is_alone else None
        while not attempt.is_over:
            try:
                value = self._try(attempt, action, argument, needs_slot)
            except Cancelled:
                raise
            except Exception as raised:
                error = self._translate(raised, attempt)
            else:
                attempt.succeed()
                if was_missing:  # a second look counts only if it finds the file
                    self._has_lost_files = True
                    self.counters.retries += 1
                return value
            was_missing = self._pause_or_raise(attempt, error, opens)
            if supervisor:
                supervisor.look()
                supervisor.during_outage(None)
        raise Cancelled

    def _try[T](self, attempt: Attempt, action: Callable[[Attempt, Any], T], argument: Any, needs_slot: bool) -> T:
        if attempt.is_alone:
            attempt.begin_try()
            return action(attempt, argument)
        limiter = self.limiter if needs_slot else None
        permit, slot = self._wait_for_turn(attempt, limiter)
        under_way = self.health.under_way
        under_way.append(attempt)
        attempt.begin_try()
        failed = False
        try:
            return action(attempt, argument)
        except Exception as raised:
            error = self._translate(raised, attempt)
            failed = isinstance(error, OSError) and faults.is_transient(error, attempt.policy)
            raise
        finally:
            under_way.remove(attempt)
            if limiter:
                limiter.release(slot, failed)
            if permit:
                self.health.give_back(permit)

    def _wait_for_turn(self, attempt: Attempt, limiter: OpenLimiter | None) -> tuple[int | None, int]:
        """A permit if the mount is down, and a slot if there is a limiter."""
        while True:
            permit = self.health.wait_for_permit(attempt) if self.health.is_down else None
            if limiter is None:
                return permit, 0
            try:
                slot = limiter.acquire(attempt)
            except BaseException:
                if permit:
                    self.health.give_back(permit)
                raise
            if permit or not self.health.is_down:
                return permit, slot
            limiter.release(slot, failed=False)  # the mount went down during the wait for it

    def _pause_or_raise(self, attempt: Attempt, error: Exception, opens: bool) -> bool:
        """Returns whether the next try is a second look for a file that was not found."""
        if not isinstance(error, OSError) or error.errno is None:
            raise error
        if isinstance(error, faults.NotAFileError | faults.FileChangedError):
            raise error
        is_transient = faults.is_transient(error, attempt.policy)
        health = self.health.snapshot()
        transient = faults.failure(error.errno, error.strerror or "") if is_transient else None
        attempt.fail(attempt.history.after_failure(health), transient)
        if is_transient:
            self.health.fail(error.errno)
        policy = RetryPolicy(attempt.policy, is_url(attempt.path), self._looks(opens))
        match policy.decide(error, attempt.history, health):
            case Retry(after=seconds):
                attempt.debug("retry", f"after try {attempt.tries}: {error.strerror}")
                self.counters.retries += is_transient
                if seconds:
                    self.clock.sleep(seconds * self._jitter.uniform(0.5, 1))
                return not is_transient
            case StayAway(seconds=seconds):
                attempt.debug("retry", f"in {span(seconds)}, as the server asks: {error.strerror}")
                self.counters.retries += 1
                self._stay_away(attempt, seconds * self._jitter.uniform(1, 1.1))
                return False
            case GiveUp.NEVER_ANSWERED:
                raise unavailable(self, attempt, "the host has never answered this job", "and check the address")
            case GiveUp.KEEPS_FAILING:
                failing_for = span(health.now - attempt.history.failing_since)
                raise unavailable(self, attempt, f"it failed for {failing_for}, although the mount answers")
            case GiveUp.LASTING:
                raise self._as_open_raises(attempt, error)

    def _stay_away(self, attempt: Attempt, seconds: float) -> None:
        until = self.clock.monotonic() + seconds
        while (left := until - self.clock.monotonic()) > 0:
            attempt.progress()  # or a hedge would ask in its place
            self.clock.sleep(min(left, 0.05))

    def _looks(self, opens: bool) -> int:
        if not (self.backend.loses_files if opens else self.backend.loses_names):
            return 1
        return retry.MORE_LOOKS if opens and self._has_lost_files else retry.LOOKS

    def _as_open_raises(self, attempt: Attempt, error: OSError) -> OSError:
        words = error.strerror
        if is_url(attempt.path):
            self.health.answer()  # a mount's kernel may have answered from its cache
        elif error.errno == errno.EACCES:
            words = f"{words} (on {self.label}; {faults.advice(error.errno)})"
        return OSError(error.errno, words, redact(attempt.display), getattr(error, "winerror", None))

    def _translate(self, error: Exception, attempt: Attempt) -> Exception:
        try:
            return self.backend.translate(error, attempt)
        except Exception as failure:
            if not is_url(attempt.path):
                return error
            # Neither message is shown, as they may hold credentials.
            kinds = f"{type(error).__name__}, and {type(failure).__name__} in describing it"
            return RuntimeError(f"Cannot read {printable(attempt.display)} ({kinds})")

    # For the health check and the timer

    def _probe(self, about: Attempt) -> int | None:
        """The errno of a mount that is not answering, or None."""
        attempt = Attempt(about.path, about.display, about.policy, self.clock)
        try:
            self.backend.probe(attempt)
        except Exception as raised:
            error = self._translate(raised, attempt)
            if isinstance(error, OSError) and error.errno != errno.ENOENT and faults.is_transient(error, about.policy):
                return error.errno
        return None

    def _on_return(self) -> None:
        self._job.forget(f"down {self._identity}")
        log.info("steadyfs: %s answers again", self.label)

    def _open_limiter(self) -> OpenLimiter:
        with self._opening_limiter:
            opened = self._limiter or OpenLimiter(self._job.limiter_file(self._identity, limiter.SIZE), self.clock)
            self._limiter = opened
            return opened

    def _beat(self) -> bool:
        if self._limiter and not self._limiter.beat(idle_after=_LIMITER_LINGER):
            self._limiter = None
        return self._limiter is not None


def _ask_again_if_refused(attempt: Attempt, allows: Callable[[str], bool]) -> bool:
    """access(2) gives no errno to tell a fault from a refusal."""
    return any(allows(attempt.path) for _ in range(8))


class Sources:
    """Those that this process has used lately."""

    def __init__(self, job: Job, clock: Clock, timer: Timer) -> None:
        self._job = job
        self.clock = clock
        self._timer = timer
        self._lock = new_lock(self)
        self._known: LRUCache[tuple[str, int], Source] = LRUCache(256)

    def get(self, identity: str, variant: int, label: str, backend: MakeBackend) -> Source:
        """Sources of one identity share their health and `max_open`. Each variant has a backend of its own."""
        with self._lock:
            if (identity, variant) not in self._known:
                name = f"{tag_of(identity):016x}"
                self._known[identity, variant] = Source(name, label, backend, self._job, self.clock, self._timer)
            return self._known[identity, variant]

    def all(self) -> list[Source]:
        with self._lock:
            return list(self._known.values())

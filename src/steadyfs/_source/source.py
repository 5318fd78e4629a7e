"""One mount or remote store: runs calls on its own threads, retries them, and watches over their deadlines."""

import errno
import random
import sys
import time
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from .._base.board import BYTES_FROM_SOURCE, RETRIES, TIMEOUTS
from .._base.errors import SourceUnavailableError
from .._base.job import Job, log
from .._base.system import descriptor_limit
from .._base.text import is_url, printable, redact, span
from .._base.threads import new_lock
from . import faults
from .backend import Backend, Checked, Fetched, Listing, ServerClock, Span
from .call import Call, Cancelled
from .health import ANSWERED, CLOCK, DOWN_SINCE, Health
from .pool import Pool
from .slots import SIZE, Slots

T = TypeVar("T")

#: Seconds that a file may keep failing while its mount answers.
FILE_PATIENCE = 28.0
_LONGEST_PAUSE = 1.0
_MOST_RUNNERS = 3
_REMIND_EVERY = 300
#: Attempts before "not found" is final where it may be false, and where it has been; and the seconds for them.
_LOOKS, _MORE_LOOKS, _LOOK_FOR = 4, 10, 0.4


class Source:
    def __init__(self, job: Job, identity: str, label: str, backend: Callable[[ServerClock], Backend]) -> None:
        self.label = printable(label)
        self._job = job
        self._topic = f"outage {identity}"
        self._identity = identity
        board, self.counters = job.join(identity, self.label)
        self.backend = backend(ServerClock(board.state[CLOCK:]))
        self._slots: Slots | None = None
        self._joining = new_lock(self)
        self._has_lost_files = False
        self.health = Health(
            board.page, board.state, self._probe, self.backend.mounting, self._beat, self._rest, self._on_return
        )
        self.pool = Pool(self._run, max(1, min(self.backend.width, descriptor_limit() // 4)))
        self._jitter = random.Random()  # the global one belongs to the user's seeded run

    @property
    def slots(self) -> Slots:
        """Held only while the source is in use, as a job may read from thousands of hosts."""
        return self._slots or self._join_slots()

    def _join_slots(self) -> Slots:
        with self._joining:
            self._slots = self._slots or Slots(self._job.slots(self._identity, SIZE))
            return self._slots

    # On the caller's thread

    @property
    def down(self) -> bool:
        return self.health.state[DOWN_SINCE] != 0

    def run(self, call: Call[T], instead: Callable[[], T | None] | None = None) -> T:
        """Make a call and wait for it. In an outage `instead` may supply the result."""
        if self.down and (result := self._in_outage(call, instead)) is not None:
            return result
        self.pool.submit(call)
        return self.wait(call, instead)

    def wait(self, call: Call[T], instead: Callable[[], T | None] | None = None) -> T:
        try:
            if not call.over:
                if not call.urgent:
                    self.pool.promote(call)
                if self.down and (result := self._in_outage(call, instead)) is not None:
                    return result
                if not self.pool.has_threads:
                    self._run_alone(call)
                while not call.done.acquire(timeout=min(0.1, call.policy.timeout / 8)):
                    if (result := self.supervise(call, instead)) is not None:
                        return result
        finally:
            call.cancel()  # Ctrl-C, or given up
        error, call.error = call.error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # the traceback would keep this frame, and so the error, alive
        return call.result

    def _run_alone(self, call: Call[Any]) -> None:
        """It is still retried, but nothing can cut a stuck attempt short."""
        if sys.is_finalizing() and is_url(call.path):  # its client's own threads have ended too
            raise RuntimeError(f"Cannot read {printable(call.shown)} while Python shuts down; use an atexit handler")
        call.alone = True
        self._run(call)

    def supervise(self, call: Call[T], instead: Callable[[], T | None] | None = None) -> T | None:
        """Look after an unfinished call. Whoever waits for one does this several times a second."""
        now, policy = monotonic(), call.policy
        if now - call.supervised > 2:  # nobody was watching, or this process was suspended: no sign of an outage
            call.heard = now
            call.failing_since = call.failing_since and now
        call.supervised = now
        since = call.failing_since or call.heard
        if call.queued:
            since = max(since, self.slots.turnover, self.pool.last_taken)
        if now - since >= min(1, policy.timeout / 4):
            self.health.doubt(call, since)
            if not call.attempts:
                self.pool.wake_another()
        if now - since >= policy.timeout and not call.late:
            call.late = True
            self.counters[TIMEOUTS] += 1
        if self.down:
            return self._in_outage(call, instead)
        if now - since >= policy.give_up_after and self.health.state[ANSWERED] > since:
            raise self._unavailable(call, f"got nowhere for {span(now - since)}, although the mount answers")
        if now - since >= policy.timeout:
            self._overtake(call, now)
        return None

    def _overtake(self, call: Call[Any], now: float) -> None:
        """The mount answers, but not this call. Let a second attempt race the first."""
        timeout = call.policy.timeout
        state = "is waiting for one of max_open slots" if call.queued else "has got nowhere"
        message = f"{printable(call.shown)} {state} after {span(timeout)}, although {self.label} answers. Still trying."
        self._job.warn(self._topic, message, every=60)
        stalled = now - max(call.heard, call.overtaken) >= timeout * 2 ** (call.runners - 1)
        if stalled and not call.queued and call.runners < _MOST_RUNNERS:
            call.runners += 1
            call.overtaken = now
            self.pool.submit(call)

    def _in_outage(self, call: Call[T], instead: Callable[[], T | None] | None) -> T | None:
        down_for, patience = self.health.down_for(call), call.policy.give_up_after
        if not down_for:
            return None
        message = (
            f"{self.label} has not answered for {span(down_for)} (reading {printable(call.shown)}). Files that this "
            f"job has read are served from the cache; other reads wait (give_up_after = {span(patience)})."
        )
        self._job.warn(self._topic + " down", message, every=_REMIND_EVERY)
        result = instead() if instead else None
        if result is None and down_for >= patience:
            raise self._unavailable(call, f"the mount has been down for {span(down_for)}", "or raise give_up_after")
        return result

    def _unavailable(self, call: Call[Any], what: str, *more_advice: str) -> SourceUnavailableError:
        last = call.failure or faults.failure(self.health.last_errno if self.down else errno.ETIMEDOUT)
        attempts = f"{call.attempts} attempt{'s' * (call.attempts != 1)}"
        advice = ", ".join([faults.advice(last.errno), *more_advice])
        where = f"'{printable(call.shown)}' on {self.label}"
        return SourceUnavailableError(last.errno, f"{last.strerror}: {where}: {what} ({attempts}). {advice}.")

    # On the pool's threads

    def check(self, call: Call[Any], sample: Span | None = None) -> Checked:
        began, call.opens = monotonic(), True
        checked = self._attempt(call, self.backend.check_opens, self.backend.check, sample)
        self.pool.note_duration(monotonic() - began)
        self.health.answer()
        return checked

    def fetch(self, call: Call[Any], span: Span | None = None) -> Fetched:
        began, call.opens = monotonic(), True
        fetched = self._attempt(call, True, self.backend.fetch, span)
        self.pool.note_duration(monotonic() - began)
        self.health.answer()
        if fetched.data is not None:
            data = fetched.data
            self.counters[BYTES_FROM_SOURCE] += len(data) if isinstance(data, bytes) else fetched.version.size
        return fetched

    def info(self, call: Call[Any], follow: bool) -> dict[str, Any]:
        return self._attempt(call, self.backend.check_opens, self.backend.info, follow)

    def access(self, call: Call[Any], allows: Callable[[str], bool]) -> bool:
        """access(2) gives no errno to tell a fault from a refusal, so a refusal is asked for again."""
        return self._attempt(call, False, lambda call: any(allows(call.path) for _ in range(8)))

    def listing(self, call: Call[Any]) -> Listing:
        call.opens = True
        return self._attempt(call, True, self.backend.listing)

    def passes(self, error: Exception, call: Call[Any]) -> bool:
        translated = self._translate(error, call)
        return isinstance(translated, OSError) and faults.passes(translated, call.policy)

    def _attempt(self, call: Call[Any], needs_slot: bool, action: Callable[..., T], *args: object) -> T:
        """Every call to the backend but a probe is made here."""
        if call.alone:
            return action(call, *args)
        health = self.health
        permit = slot = None
        failed = False
        try:
            while True:
                if self.down:
                    permit = health.wait_for_permit(call)
                if needs_slot:
                    health.watch()
                    slots = self.slots
                    slot = slots.acquire(call)
                if permit or not self.down:
                    break
                if slot is not None:  # the mount went down during the wait for it
                    slots.release(slot, failed=False)
                    slot = None
            under_way = health.under_way
            under_way.append(None)
            try:
                return action(call, *args)
            except Exception as error:
                failed = self.passes(error, call)
                raise
            finally:
                under_way.pop()
        finally:
            if slot is not None:
                slots.release(slot, failed)
            if permit:
                health.give_back(permit)

    def _run(self, call: Call[Any]) -> None:
        was_missing = False
        while not call.over:
            call.attempts += 1
            call.queued, call.heard = False, monotonic()
            try:
                call.finish(call.work(call))
                if was_missing:
                    self._has_lost_files = True
                    self.counters[RETRIES] += 1
            except Cancelled as cancelled:
                call.finish(error=cancelled.with_traceback(None))
            except Exception as raised:
                error = self._translate(raised, call)
                was_missing = faults.is_missing(error) and errno.ENOENT not in call.policy.retry_also
                if (final := self._verdict(call, error)) is not None:
                    call.finish(error=final)
            if not call.over:
                self._before_retry(call, was_missing)

    def _before_retry(self, call: Call[Any], was_missing: bool) -> None:
        self.counters[RETRIES] += not was_missing  # a second look counts only if it finds the file
        if call.alone:
            self.supervise(call)
        if call.failures > (_LOOKS if was_missing else 1):
            steps = call.failures - _LOOKS if was_missing else call.failures
            pause = min(_LONGEST_PAUSE, call.policy.timeout / 4, 0.001 * 1.6 ** min(steps, 20))
            time.sleep(pause * self._jitter.uniform(0.5, 1))

    def _translate(self, error: Exception, call: Call[Any]) -> Exception:
        """It must not raise, or the thread would be lost and the caller left waiting."""
        try:
            return self.backend.translate(error, call)
        except Exception as failure:
            if not is_url(call.path):
                return error
            # Neither message is shown, as they may hold credentials.
            kinds = f"{type(error).__name__}, and {type(failure).__name__} in describing it"
            return RuntimeError(f"Cannot read {printable(call.shown)} ({kinds})")

    def _may_be_there(self, call: Call[Any]) -> bool:
        """Whether to look again for a file that was not found. A typo must still fail quickly."""
        if not (self.backend.loses_files if call.opens else self.backend.loses_names):
            return False
        in_time = call.failures == 1 or monotonic() - call.failing_since < _LOOK_FOR
        return in_time and call.failures < (_MORE_LOOKS if self._has_lost_files and call.opens else _LOOKS)

    def _verdict(self, call: Call[Any], error: Exception) -> Exception | None:
        """The error for the caller, or None to try again."""
        if not isinstance(error, OSError) or error.errno is None or isinstance(error, faults.NotAFileError):
            return error
        now, answered = monotonic(), self.health.state[ANSWERED]
        call.failures = call.failures + 1 if call.failing_since else 1
        call.failing_since = call.failing_since or now
        if not faults.passes(error, call.policy):
            if error.errno == errno.ENOENT and self._may_be_there(call):
                return None
            if is_url(call.path):
                self.health.answer()
            return self._as_open_raises(call, error)
        call.failure = faults.failure(error.errno, error.strerror or "")
        self.health.fail(error.errno)
        failing_for = now - call.failing_since
        if not answered and is_url(call.path) and error.errno in faults.UNREACHABLE:
            if failing_for >= call.policy.timeout / 2:
                return self._unavailable(call, "the host has never answered this job", "and check the address")
        elif self.down or now - answered > 3:
            call.blamed_since = 0  # only time during which the mount answers counts against the file
        elif not call.blamed_since or call.failures == 1:
            call.blamed_since = now
        elif now - call.blamed_since >= FILE_PATIENCE:
            return self._unavailable(call, f"it failed for {span(failing_for)}, although the mount answers")
        return None

    def _as_open_raises(self, call: Call[Any], error: OSError) -> OSError:
        words = error.strerror
        if error.errno == errno.EACCES and not is_url(call.path):
            words = f"{words} (on {self.label}; {faults.advice(error.errno)})"
        return OSError(error.errno, words, redact(call.shown), getattr(error, "winerror", None))

    def _probe(self, about: Call[Any]) -> int | None:
        """The errno of a mount that is not answering, or None."""
        call: Call[None] = Call(self.backend.probe, about.path, about.shown, about.policy, urgent=True)
        try:
            call.work(call)
        except Exception as raised:
            error = self._translate(raised, call)
            if isinstance(error, OSError) and error.errno != errno.ENOENT and faults.passes(error, call.policy):
                return error.errno
        return None

    def _beat(self) -> bool:
        if (slots := self._slots) is None:
            return False
        slots.beat()
        return slots.in_use

    def _rest(self) -> None:
        self._slots = None

    def _on_return(self) -> None:
        self._job.forget(self._topic + " down")
        log.info("steadyfs: %s answers again", self.label)

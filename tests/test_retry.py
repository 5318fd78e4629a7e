"""The decision to try again, as a table."""

import errno

import pytest

from steadyfs._base.options import Policy
from steadyfs._source.retry import LOOKS, MORE_LOOKS, GiveUp, HealthSnapshot, History, Retry, RetryPolicy

NOW = 1000.0
MOUNT, URL = RetryPolicy(Policy(timeout=10)), RetryPolicy(Policy(timeout=10), is_url=True)
ANSWERS, NEVER_ANSWERED = HealthSnapshot(NOW, NOW - 1, False), HealthSnapshot(NOW, 0, False)
DOWN = HealthSnapshot(NOW, NOW - 500, True)


def failed(times, over=0.0, blamed=True):
    return History(times, NOW - over, NOW - over if blamed else 0)


@pytest.mark.parametrize(
    ("policy", "code", "history", "health", "decision"),
    [
        (MOUNT, errno.EIO, failed(1), ANSWERS, Retry(0)),
        (MOUNT, errno.EIO, failed(2), ANSWERS, Retry(0.001 * 1.6**2)),
        (MOUNT, errno.EIO, failed(40, over=27), ANSWERS, Retry(1)),
        (RetryPolicy(Policy(timeout=1)), errno.EIO, failed(40, over=27), ANSWERS, Retry(0.25)),
        (MOUNT, errno.EIO, failed(40, over=28), ANSWERS, GiveUp.KEEPS_FAILING),
        (MOUNT, errno.EIO, failed(400, over=400, blamed=False), DOWN, Retry(1)),
        (MOUNT, errno.EACCES, failed(1), ANSWERS, GiveUp.LASTING),
        (RetryPolicy(Policy(retry_also=frozenset([errno.EACCES]))), errno.EACCES, failed(1), ANSWERS, Retry(0)),
        (MOUNT, errno.ENOENT, failed(1), ANSWERS, GiveUp.LASTING),
        (MOUNT._replace(looks=LOOKS), errno.ENOENT, failed(3), ANSWERS, Retry(0)),
        (MOUNT._replace(looks=LOOKS), errno.ENOENT, failed(4), ANSWERS, GiveUp.LASTING),
        (MOUNT._replace(looks=LOOKS), errno.ENOENT, failed(2, over=0.5), ANSWERS, GiveUp.LASTING),
        (MOUNT._replace(looks=LOOKS), errno.ENOTDIR, failed(1), ANSWERS, GiveUp.LASTING),
        (MOUNT._replace(looks=MORE_LOOKS), errno.ENOENT, failed(5), ANSWERS, Retry(0.0016)),
        (URL, errno.ECONNREFUSED, failed(40, over=4, blamed=False), NEVER_ANSWERED, Retry(1)),
        (URL, errno.ECONNREFUSED, failed(40, over=5, blamed=False), NEVER_ANSWERED, GiveUp.NEVER_ANSWERED),
        (URL, errno.ECONNREFUSED, failed(40, over=400, blamed=False), DOWN, Retry(1)),
        (MOUNT, errno.ECONNREFUSED, failed(40, over=5, blamed=False), NEVER_ANSWERED, Retry(1)),
    ],
)
def test_the_decision(policy, code, history, health, decision):
    assert policy.decide(OSError(code, ""), history, health) == decision


@pytest.mark.parametrize(
    ("before", "health", "after"),
    [
        (History(), ANSWERS, History(1, NOW, NOW)),
        (History(3, 900, 950), ANSWERS, History(4, 900, 950)),
        (History(3, 900, 950), DOWN, History(4, 900, 0)),
        (History(3, 900, 950), HealthSnapshot(NOW, NOW - 4, False), History(4, 900, 0)),
        (History(3, 900, 0), ANSWERS, History(4, 900, NOW)),
    ],
)
def test_only_time_in_which_the_mount_answers_counts_against_a_file(before, health, after):
    assert before.after_failure(health) == after

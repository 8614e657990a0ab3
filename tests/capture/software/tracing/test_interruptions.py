"""Calls that only tracing wakes go on with what remains, or the session says that they did not."""

import pytest

import ptcap
from ptcap.capture.target import procfs
from tests.capture.software.helpers import behaviour, record, record_as_native, running
from tests.support import wait_until

CASES = [
    *("timeouts", "socket_timeouts", "writes", "reads", "among_threads"),
    *("ended_by_a_handler", "ended_by_job_control"),
    *(
        "reader_goes_away",
        "socket_is_shut_down",
        "file_into_its_own_pipe",
        "descriptors_end_a_read",
    ),
]
EPOLL_WAIT = b"232 "


@pytest.mark.parametrize("case", CASES)
def test_ignored_signals_change_no_call(case):
    assert record_as_native([behaviour("waits.c"), case]).stdout == b"ok\n"


@pytest.mark.soak
@pytest.mark.parametrize("case", ["timeouts", "socket_timeouts"])
def test_nor_when_single_stepping(case):
    argv = [behaviour("waits.c", "-static"), case]
    assert record_as_native(argv, engine="step", env={}).stdout == b"ok\n"


def test_a_timeout_that_starts_afresh_is_a_problem_but_no_loss():
    with running([behaviour("waits.c"), "long_wait"]) as process:
        wait_until(lambda: procfs.read(process.pid, "syscall").startswith(EPOLL_WAIT))
        session = ptcap.attach(process.pid, backend="software", duration="10ms")
        assert process.poll() is None
    assert [problem.kind for problem in session.problems] == ["disturbed"] * 2
    assert [problem.message.split()[-1] for problem in session.problems] == ["started", "ended"]
    assert session.complete


def test_so_is_a_call_that_cannot_be_continued():
    session = record([behaviour("waits.c"), "several_messages"])
    assert session.stdout == b"1\nok\n"
    assert [problem.kind for problem in session.problems] == ["disturbed"]

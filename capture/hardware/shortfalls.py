"""What a hardware recording lacks that its perf.data does not show, and why one fails."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from dataclasses import dataclass, field

from ptcap.capture.backend import Job
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.host.diagnosis import explain_open_failure
from ptcap.errors import NoTraceError, PtcapError, RecordingError
from ptcap.reader.problems import Problem
from ptcap.text import plural


@dataclass
class Facts:
    """What was seen while recording."""

    threads: int = 1  # at the start
    started: int = 0  # threads and processes since
    triggered: bool = False
    has_clock: bool = True
    escaped: set[int] = field(default_factory=set)  # processes that outlived their events
    unfiltered: set[int] = field(default_factory=set)  # threads whose filter missed its code
    stayed_unfiltered: bool = False  # for longer than it took to set the filter again
    swapped: bool = False  # whether the kernel may have swapped two tasks' events
    traded: bool = False  # and with them their filters
    lost_news: bool = False


def problems(job: Job, plan: Plan, facts: Facts, failure: Problem | None) -> Iterator[Problem]:
    options = plan.options
    started = 0 if job.target.mode == "region" else facts.started
    if failure:
        yield failure
    for pid in sorted(facts.escaped):
        yield Problem(
            "unfinished",
            f"the kernel stopped recording process {pid}, which ran a set-uid or unreadable file",
            remedy="start that program with `sudo ptcap run`, so that it gains no privilege",
        )
    if plan.trigger and not facts.triggered:
        yield Problem(
            "trigger-missed",
            f"{options.trigger} was never reached, so the snapshot is of the end",
            remedy="check that it is called, and has not been inlined",
        )
    if options.per_thread and started:
        yield Problem(
            "missed-threads",
            f"the target started {plural(started, 'thread')} or more that --per-thread cannot "
            "follow, in its own process or in new ones",
            remedy="leave out --per-thread",
        )
    if plan.filters:
        yield from _filter_gaps(facts)
    if plan.has_rare_times and facts.swapped:
        yield Problem(
            "mixed-threads",
            "this kernel switches between related threads with no timestamp in the trace, so "
            "some of what one ran may be credited to another",
            remedy="add --pt mtc=1 if the CPU has it, or use Linux 6.12 or later",
        )
    timed = plan.config.terms.get("tsc")
    if not options.per_thread and facts.threads + started > 1 and not (timed and facts.has_clock):
        cause = (
            "the kernel gives no way to read its timestamps" if timed else "it has no timestamps"
        )
        yield Problem(
            "mixed-threads",
            f"{facts.threads + started:,} threads ran, and each CPU's trace cannot be split "
            f"between them, as {cause}",
            remedy="use a host whose TSC is stable" if timed else "add --pt tsc=1",
        )


def _filter_gaps(facts: Facts) -> Iterator[Problem]:
    remedy = "run the filtered program itself, leave out --filter, or pass --backend software"
    if tids := sorted(facts.unfiltered):
        who = f"{plural(len(tids), 'thread')} ({', '.join(map(str, tids[:8]))})"
        if facts.stayed_unfiltered:
            how = "so what they ran of the filtered code may be missing"
        else:
            how = "until ptcap did, so their first moments in the filtered code may be missing"
        message = f"the kernel did not pass the filter on to {who}, {how}"
        yield Problem("filter-gap", message, remedy=remedy)
    elif facts.lost_news:
        message = "the target started or mapped too much at once to tell that the filter kept up"
        yield Problem("filter-gap", message, remedy=remedy)
    if facts.traded:
        message = "this kernel lets related processes trade filters, so trace may be missing"
        yield Problem("filter-gap", message, remedy=f"use Linux 6.12 or later; or {remedy}")


def explain_no_trace(job: Job, plan: Plan, failure: Problem | None) -> PtcapError:
    """The error to give if the recording turns out to be empty."""
    if failure:
        return RecordingError(f"nothing was recorded: {failure.message}", remedy=failure.remedy)
    causes = []
    if plan.sampling:
        causes.append(f"it ended before the first sample of {plan.sampling.name}")
    if plan.filters:
        causes.append("it never ran the filtered code (which cannot be found on overlayfs)")
    if job.target.mode != "run":
        causes.append("it was asleep all the time")
    causes.append("a hypervisor is running on a CPU that cannot trace beside one")
    return NoTraceError(
        "the CPU wrote no trace of the target",
        remedy=f"see whether {'; or '.join(causes)}",
    )


def explain_refusal(error: OSError, job: Job) -> PtcapError:
    """Why the kernel would not open an event on the target."""
    if error.errno == errno.ESRCH or (error.errno == errno.ENOENT and error.filename):
        return RecordingError(f"process {job.target.pid} ended before it could be recorded")
    return with_way_out(
        explain_open_failure(error.errno or 0, kernel=job.options.kernel, pid=job.target.pid)
    )


def missed_threads(tids: set[int]) -> Problem:
    return Problem(
        "missed-threads",
        f"{plural(len(tids), 'thread')} started while ptcap was attaching, and may be missing "
        f"({', '.join(map(str, sorted(tids)[:8]))})",
        remedy="attach again; --backend direct attaches much faster than perf",
    )

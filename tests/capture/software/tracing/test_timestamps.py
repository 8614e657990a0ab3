"""A long stretch has its own time, and does not pass it on to the next system call."""

from collections import defaultdict

from ptcap import decode
from tests.capture.software.helpers import behaviour, passes
from tests.judges import perf


def test_stretches_between_system_calls_are_placed():
    session = passes([behaviour("stretches.c", "-static"), "between_calls"])
    times = defaultdict(list)
    for event in decode.calls(session):
        times[event.function.name.removeprefix("__")].append(event.time)
    took = {name: times[name][1] - times[name][0] for name in ("branching", "copying", "getuid")}
    assert took["branching"] > 0 and took["copying"] > took["getuid"]
    assert perf.errors(session.path / "perf.data") == []


def test_an_untimed_trace_has_none():
    session = passes([behaviour("stretches.c", "-static"), "between_calls"], preset="coverage")
    assert not any(packet.kind == "TSC" for packet in decode.packets(session))

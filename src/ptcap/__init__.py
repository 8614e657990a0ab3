"""Record every branch a program takes, as Intel Processor Trace.

session = ptcap.run(["./target", "arg"], output="out")
for stream in session.streams:
    print(stream.cpu, stream.tid, len(stream.data))
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ptcap.errors import (
    FormatError,
    LaunchError,
    NoTraceError,
    OutputError,
    PtcapError,
    RecordingError,
    SessionError,
    UnavailableError,
    UsageError,
)

__version__ = "0.1.0"

# Everything else is imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "Mapping": "ptcap.reader",
    "Problem": "ptcap.reader",
    "Segment": "ptcap.reader",
    "Session": "ptcap.reader",
    "Stream": "ptcap.reader",
    "extract": "ptcap.reader",
    "load": "ptcap.reader",
    "Capabilities": "ptcap.capture.host",
    "capabilities": "ptcap.capture.host",
    "LiveRecording": "ptcap.capture.request",
    "Recorder": "ptcap.recorder",
    "attach": "ptcap.recorder",
    "run": "ptcap.recorder",
    "Tracer": "ptcap.region",
    "trace": "ptcap.region",
}

__all__ = [
    "Capabilities",
    "FormatError",
    "LaunchError",
    "LiveRecording",
    "Mapping",
    "NoTraceError",
    "OutputError",
    "Problem",
    "PtcapError",
    "Recorder",
    "RecordingError",
    "Segment",
    "Session",
    "SessionError",
    "Stream",
    "Tracer",
    "UnavailableError",
    "UsageError",
    "attach",
    "capabilities",
    "extract",
    "load",
    "run",
    "trace",
]

if TYPE_CHECKING:
    from ptcap.capture.host import Capabilities, capabilities
    from ptcap.capture.request import LiveRecording
    from ptcap.reader import Mapping, Problem, Segment, Session, Stream, extract, load
    from ptcap.recorder import Recorder, attach, run
    from ptcap.region import Tracer, trace
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ptcap' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__

"""Record every branch a program takes, as Intel Processor Trace.

session = ptcap.run(["./target", "arg"], output="out")
for stream in session.streams:
    print(stream.cpu, stream.tid, len(stream.data))
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy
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

_NAMES = {
    "capture.host": "Capabilities capabilities",
    "capture.caller.request": "LiveRecording",
    "fork_server.server": "ForkServer Outcome",
    "reader": "Mapping Problem Segment Session Stream load",
    "intake": "extract",
    "recorder": "Recorder attach run",
    "region": "Tracer trace",
}

__all__ = [
    "Capabilities",
    "ForkServer",
    "FormatError",
    "LaunchError",
    "LiveRecording",
    "Mapping",
    "NoTraceError",
    "Outcome",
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
    from ptcap import decode as decode
    from ptcap import export as export
    from ptcap import reader as reader
    from ptcap.capture.caller.request import LiveRecording
    from ptcap.capture.host import Capabilities, capabilities
    from ptcap.fork_server.server import ForkServer, Outcome
    from ptcap.intake import extract
    from ptcap.reader import Mapping, Problem, Segment, Session, Stream, load
    from ptcap.recorder import Recorder, attach, run
    from ptcap.region import Tracer, trace
else:
    lazy.export(__name__, _NAMES, subpackages="decode export reader")

"""Recording stretches of the calling thread."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar, Unpack

from ptcap.capture.caller import python_frames
from ptcap.capture.caller.client import Client
from ptcap.capture.caller.request import Output, absolute, open_session
from ptcap.capture.options import RecordingOptions, parse_options
from ptcap.capture.supervisor.channel import Control, Live, Record, Rescued, Saved
from ptcap.errors import PtcapError, UsageError

if TYPE_CHECKING:
    from ptcap.reader.session.directory import Session

_P = ParamSpec("_P")
_T = TypeVar("_T")

_PR_SET_PTRACER = 0x59616D61

_recording: dict[int, Tracer] = {}  # the tracer that is started, by process
_guard = threading.Lock()


class Tracer:
    """Records the calling thread between `start` and `stop`, as often as they are called.

    All the stretches go into one session, which is finished by reading `session`, by `close`, or
    by leaving a `with` block. A `start` after that begins a new session.

    It takes the recording options, except `wait_all` and `repeatable`. With `cpu`, the thread is
    pinned while it is recorded, and `duration` counts only that time. An exception that leaves the
    `with` block still finishes the session.
    """

    def __init__(
        self, *, output: Output = None, force: bool = False, **options: Unpack[RecordingOptions]
    ) -> None:
        self.bytes_recorded = 0
        """The size of the recording, as of the last `stop`."""
        self._request = Record("region", parse_options(options, "region"), absolute(output), force)
        self._client: Client | None = None
        self._session: Session | None = None
        self._pid = 0
        self._end_python_frames: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The region's own exception matters more than a failure to save it.
        with contextlib.suppress(*([PtcapError] if kind else [])):
            self.close()

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        """As a decorator, record every call of a function."""

        @functools.wraps(function)
        def recorded(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            is_recursion = self._is_started() and self._request.tid == threading.get_native_id()
            return (
                function(*args, **kwargs) if is_recursion else self.call(function, *args, **kwargs)
            )

        return recorded

    def call(self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Record one call, and return its result."""
        self.start()
        try:
            return function(*args, **kwargs)
        finally:
            if self._is_started():
                self.stop()

    def start(self) -> None:
        """Begin or go on recording the calling thread."""
        tid = threading.get_native_id()
        if self._pid != os.getpid():  # a fork has its own supervisor to start
            self._pid, self._client = os.getpid(), None
        if self._client and self._request.tid != tid:
            raise UsageError(
                "this tracer is recording another thread", remedy="make one for each thread"
            )
        with _guard:
            if self._pid in _recording:
                raise UsageError(
                    "a region of this process is being recorded already, and regions do not nest",
                    remedy="stop that one first",
                )
            _recording[self._pid] = self
        try:
            if self._request.options.python and not self._end_python_frames:
                self._end_python_frames = python_frames.activate()
            message = Control("resume") if self._client else self._request._replace(tid=tid)
            if isinstance(message, Record):
                self._client, self._request, self._session = Client(), message, None
            assert self._client
            # Under Yama, nobody but an ancestor may trace us unless we name them.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._client.pid), 0, 0, 0)
            self._ask(message)
        except BaseException:
            _recording.pop(self._pid, None)
            self._restore_python()
            raise

    def stop(self) -> None:
        """Stop recording, and let the thread run at full speed."""
        if not self._is_started():
            raise UsageError("this tracer is not recording", remedy="call start() first")
        try:
            if self._client:
                self._ask(Control("pause"))
        finally:
            del _recording[self._pid]

    def snapshot(self) -> None:
        """Have the flight recorder of `last` write out what it holds."""
        if self._client:
            self._client.send(Control("snapshot"))

    def close(self) -> None:
        """Stop if need be, and finish the session."""
        if self._is_started():
            self.stop()
        self._restore_python()
        if self._client and self._pid == os.getpid():
            self._ask(Control("stop"))

    @property
    def session(self) -> Session:
        """What has been recorded. Reading this finishes the session."""
        if self._is_started():
            raise UsageError("the region is still being recorded", remedy="call stop() first")
        self.close()
        if not self._session:
            raise UsageError("this tracer has recorded nothing", remedy="call start() first")
        return self._session

    def _restore_python(self) -> None:
        """Once a session, since CPython can switch its stubs on only so many times."""
        if end := self._end_python_frames:
            self._end_python_frames = None
            end()

    def _is_started(self) -> bool:
        return _recording.get(os.getpid()) is self

    def _ask(self, message: Record | Control) -> None:
        assert self._client
        try:
            self._client.send(message)
            while isinstance(answer := self._client.receive(), Rescued):
                pass
        except BaseException:
            client, self._client = self._client, None
            client.close()
            raise
        if isinstance(answer, Live):
            self.bytes_recorded = answer.size
        elif isinstance(answer, Saved):  # as asked, or sooner after a failure
            client, self._client = self._client, None
            with contextlib.closing(client):
                self._session = open_session(self._request, answer)


def trace(
    *, output: Output = None, force: bool = False, **options: Unpack[RecordingOptions]
) -> Tracer:
    """A tracer for the calling thread: a context manager, a decorator, or to start and stop.

    with ptcap.trace(output="region") as tracer:
        work()
    tracer.session
    """
    return Tracer(output=output, force=force, **options)

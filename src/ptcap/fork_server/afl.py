"""The target's side of AFL's fork-server protocol.

The greeting is that of AFL++ before 4.20, which later versions still take. The older ones would
learn neither the bitmap's size nor where to put the input from the newer greeting.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
import stat
import sys
import threading

from ptcap.capture.caller.fork import ForkedSupervisor
from ptcap.capture.forking import memory
from ptcap.capture.forking.connection import Connection
from ptcap.capture.forking.messages import Serve
from ptcap.errors import UsageError
from ptcap.fork_server.input_file import unread
from ptcap.fork_server.loss_marks import LossMarks
from ptcap.fork_server.runs import Runs

ORDERS, REPORTS = 198, 199  # FORKSRV_FD, and the next
BITMAP_ID, INPUT_ID = "__AFL_SHM_ID", "__AFL_SHM_FUZZ_ID"

_ENABLED, _MAP_SIZE, _SHARED_INPUT = 0x8000_0001, 0x4000_0000, 0x0100_0000  # FS_OPT_
_SET_PARENT_DEATH_SIGNAL = 1


def serve(request: Serve) -> int:
    """Until AFL goes. Where it has asked for only one run, end as that does."""
    env = {name: text for name, text in request.command.env.items() if b"__AFL_" not in name}
    if preloaded := env.get(b"AFL_PRELOAD"):
        env[b"LD_PRELOAD"] = preloaded  # which launcher.c has kept from Python
    streams = {n: n for n in request.command.descriptors if n not in (ORDERS, REPORTS)}
    request = request._replace(
        command=request.command._replace(env=env, descriptors=streams),
        bitmap_id=_segment(BITMAP_ID),
        is_for_afl=True,
    )
    if not _is_pipe(REPORTS):
        return _run_once(request)
    if request.persistent:
        request = request._replace(input_id=_segment(INPUT_ID))
    with contextlib.suppress(BrokenPipeError):
        if request.is_native:
            _relay(request)
        else:
            _hand_over(request)
    return 0


def _hand_over(request: Serve) -> None:
    """AFL and the server talk to each other directly."""
    bitmap = _attach(request.bitmap_id, memory.BITMAP_SIZE)
    request = request._replace(asks_for_marks=True)
    with contextlib.ExitStack() as stack:
        with unread(0, request):
            connection = Connection(request, ORDERS, REPORTS, ForkedSupervisor)
            stack.callback(connection.client.close)
        marks = _loss_marks(request, connection)
        _greet(request)
        os.close(REPORTS)
        connection.release()
        for status in connection.losses():
            marks.mark(bitmap, status)


def _relay(request: Serve) -> None:
    """The hardware's trace has to be decoded before AFL hears that a run is over."""
    bitmap = _attach(request.bitmap_id, memory.BITMAP_SIZE)
    with contextlib.ExitStack() as stack:
        with unread(0, request):
            runs = stack.enter_context(contextlib.closing(Runs(request, ForkedSupervisor)))
        marks = _loss_marks(request, runs.connection)
        _greet(request)
        while os.read(ORDERS, 4):
            runs.order()
            _tell(_next_report(runs))
            status = _next_report(runs)
            if not runs.finish(bitmap):
                marks.mark(bitmap, status)
            _tell(status)


def _run_once(request: Serve) -> int:
    """afl-showmap does this for a single input."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)
    bitmap = _attach(request.bitmap_id, memory.BITMAP_SIZE)
    with contextlib.closing(Runs(request, ForkedSupervisor)) as runs:
        if request.persistent:
            runs.connection.put_input(_single_input(request.command.argv))
        runs.order()
        _next_report(runs)
        status = _next_report(runs)
        if not runs.finish(bitmap):
            runs.connection.touched[:] = bitmap
            _loss_marks(request, runs.connection).mark(bitmap, status)
    if (returncode := os.waitstatus_to_exitcode(status)) < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no other disposition
            signal.signal(-returncode, signal.SIG_DFL)
        signal.raise_signal(-returncode)
    return returncode


def _loss_marks(request: Serve, connection: Connection) -> LossMarks:
    shared = memoryview(connection.input if request.persistent else b"")
    if request.input_id is not None:
        shared = _attach(request.input_id, memory.INPUT_SIZE)
    return LossMarks(connection.touched, request.command.argv[1:], shared)


def _next_report(runs: Runs) -> int:
    runs.wait(None)
    return runs.report()


def _single_input(argv: list[str]) -> bytes:
    """AFL has put a file's name in the place of any `@@`, and does not say where."""
    if len(argv) > 1 and os.path.isfile(argv[-1]):
        with open(argv[-1], "rb") as file:
            return file.read(memory.LARGEST_INPUT)
    return sys.stdin.buffer.read(memory.LARGEST_INPUT)


def _end_with_afl() -> None:
    """If it is killed during a hang, nothing else would end that. The supervisor follows us."""
    poll = select.poll()
    poll.register(ORDERS, select.POLLHUP)
    poll.poll()
    os._exit(0)


def _greet(request: Serve) -> None:
    threading.Thread(target=_end_with_afl, daemon=True).start()
    is_shared = request.input_id is not None
    _tell(_ENABLED | _MAP_SIZE | (memory.BITMAP_SIZE - 1) << 1 | _SHARED_INPUT * is_shared)
    if is_shared:
        os.read(ORDERS, 4)  # AFL agrees, or else it has stopped


def _tell(word: int) -> None:
    os.write(REPORTS, word.to_bytes(4, "little"))


def _is_pipe(descriptor: int) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    except OSError:
        return False


def _segment(variable: str) -> int:
    if (text := os.environ.get(variable)) is None:
        raise UsageError(
            "this tool cannot pass inputs in memory, which --persistent needs",
            remedy="leave out --persistent",
        )
    if not (text.isascii() and text.isdigit()):
        raise UsageError(
            f"{variable} is {text!r}, which is no System V segment",
            remedy="use an AFL++ that was built without USEMMAP",
        )
    return int(text)


def _attach(segment: int | None, size: int) -> memoryview:
    attach = ctypes.CDLL(None, use_errno=True).shmat
    attach.restype = ctypes.c_long
    if (address := attach(segment, None, 0)) == -1:
        raise UsageError(f"cannot attach AFL's memory: {os.strerror(ctypes.get_errno())}")
    return memoryview((ctypes.c_uint8 * size).from_address(address)).cast("B")

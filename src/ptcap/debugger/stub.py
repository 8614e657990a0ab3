"""Answers the packets of gdb's remote protocol."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from ptcap.debugger.pipes import InterruptError, Json, Pipes, refusal
from ptcap.errors import PtcapError
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.debugger.replay import Event, Replay
    from ptcap.debugger.requests import Requests

_FEATURES = (
    "PacketSize=4000;QStartNoAckMode+;multiprocess+;swbreak+;hwbreak+;ReverseStep+;"
    "ReverseContinue+;qXfer:auxv:read+;qXfer:exec-file:read+"
)
_GENERAL = "rax rbx rcx rdx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip"
# gdb's own layout for x86-64 Linux, since a gdb without XML can be given no other.
_REGISTERS = [
    *((name, 8) for name in _GENERAL.split()),
    *((name, 4) for name in ("eflags", "cs", "ss", "ds", "es", "fs", "gs")),
    *((f"st{number}", 10) for number in range(8)),
    *[("x87's control", 4)] * 8,
    *((f"xmm{number}", 16) for number in range(16)),
    *(("mxcsr", 4), ("orig_rax", 8), ("fs_base", 8), ("gs_base", 8)),
]
_GDB_SIGNALS = {int(signal.SIGBUS): 10, int(signal.SIGSYS): 12}  # the other crashes' are Linux's
_REASONS = {
    "step": "",
    "breakpoint": "swbreak:;",
    "library": "library:;",
    "begin": "replaylog:begin;",
    "end": "replaylog:end;",
}
_FIXED = {"qAttached": "1", "vCont?": "vCont;c;C;s;S;r", "qSymbol": "OK", "qsThreadInfo": "l"}
_FIXED |= {"qSupported": _FEATURES, "QStartNoAckMode": "OK", "D": "OK", "vKill": "OK", "T": "OK"}
_NAME = re.compile(r"[qQv][A-Za-z]+\??|.?", re.S)
_REFUSED = "E01"
_LONGEST_READ = 0x2000


class Stub:
    def __init__(self, pipe: Pipes, replay: Replay, requests: Requests, tid: int) -> None:
        self._pipe, self._replay, self._requests = pipe, replay, requests
        self._current = self._read_from = tid
        self._resumed: int | None = None
        self._handlers: dict[str, Callable[[str], str]] = {
            "?": lambda _: f"T05thread:{self._id(tid)};",
            "qC": lambda _: f"QC{self._id(self._current)}",
            "qfThreadInfo": lambda _: "m" + ",".join(map(self._id, replay.tids)),
            "qThreadExtraInfo": self._describe,
            "qGetTLSAddr": self._thread_local,
            "H": self._select,
            "g": self._registers,
            "m": self._memory,
            "Z": lambda text: self._breakpoint(text, replay.travel.inserted.add),
            "z": lambda text: self._breakpoint(text, replay.travel.inserted.discard),
            "b": lambda text: self._resume(text, self._resumed, False),
            "vCont": self._continue,
            "qXfer": self._transfer,
            **dict.fromkeys("GMPX", lambda _: _REFUSED),  # the past cannot be changed
        }

    def serve(self) -> None:
        for packet in self._pipe.packets(self._request):
            name = _NAME.findall(packet)[0]
            try:
                handler = self._handlers.get(name)
                reply = handler(packet[len(name) :]) if handler else _FIXED.get(name, "")
            except PtcapError:
                if self._pipe.is_running:
                    raise
                reply = _REFUSED
            self._pipe.send(reply)

    def _id(self, tid: int) -> str:
        return f"p{_positive(self._replay.program.pid):x}.{_positive(tid):x}"

    def _tid(self, text: str) -> int | None:
        """None for any thread, and for all."""
        number = int(text.rpartition(".")[2] or "0", 16) if "." in text else 0
        return self._known_tid(number) if number > 0 else None

    def _known_tid(self, number: int) -> int:
        return next((tid for tid in self._replay.tids if _positive(tid) == number), number)

    def _select(self, text: str) -> str:
        if text.startswith("g"):
            self._read_from = self._tid(text) or self._read_from
        else:
            self._resumed = self._tid(text)
        return "OK"

    def _describe(self, text: str) -> str:
        words = self._replay.describe(self._tid(text) or self._current, self._current)
        return printable(words).encode().hex()

    def _registers(self, _: str) -> str:
        known = self._replay.registers(self._read_from)
        return "".join(
            (known[name] % (1 << 8 * size)).to_bytes(size, "little").hex()
            if name in known
            else "xx" * size
            for name, size in _REGISTERS
        )

    def _memory(self, text: str) -> str:
        address, size = (int(number, 16) for number in text.split(","))
        data = self._replay.read(self._read_from, address, min(size, _LONGEST_READ))
        return data.hex() or _REFUSED

    def _thread_local(self, text: str) -> str:
        thread, offset, link = text.split(",")
        start = self._replay.thread_locals(self._tid(thread) or self._current, int(link, 16))
        return _REFUSED if start is None else f"{start + int(offset, 16):x}"

    def _breakpoint(self, text: str, change: Callable[[int], None]) -> str:
        kind, address, _ = text.split(",", 2)
        if kind not in ("0", "1"):  # the trace does not say what memory was touched
            return _REFUSED
        change(int(address, 16))
        return "OK"

    def _continue(self, text: str) -> str:
        """Where one thread is to step and the others to run, that one steps at once."""
        action, _, thread = text.split(";")[1].partition(":")
        tid = self._tid(thread)
        if action.startswith("r"):
            low, high = (int(number, 16) for number in action[1:].split(","))
            return self._resume("s", tid, True, range(low, high))
        is_alone = action[0] in "sS" or text.count(";") == 1
        return self._resume(action[0].lower(), tid if is_alone else None, True)

    def _resume(self, how: str, tid: int | None, forward: bool, within: range = range(0)) -> str:
        self._pipe.is_running = True
        try:
            self._pipe.pause()
            if how == "s":
                event = self._replay.step(tid or self._current, forward, within)
            else:
                event = self._replay.run(forward, tid)
        except InterruptError:
            self._pipe.is_running, self._read_from = False, tid or self._current
            return f"T02thread:{self._id(self._read_from)};"
        self._pipe.is_running = False
        return self._stop_reply(event)

    def _stop_reply(self, event: Event) -> str:
        self._current = self._read_from = event.tid
        if event.note:
            self._pipe.send("O" + f"{printable(event.note)}\n".encode().hex())
        number = 5 if event.kind in _REASONS else _GDB_SIGNALS.get(event.signal, event.signal)
        return f"T{number:02x}thread:{self._id(event.tid)};{_REASONS.get(event.kind, '')}"

    def _transfer(self, text: str) -> str:
        _, what, _, _, window = text.split(":")
        libraries = self._replay.libraries
        data = libraries.auxv() if what == "auxv" else bytes(libraries.program_path)
        offset, size = (int(number, 16) for number in window.split(","))
        is_last = offset + size >= len(data)
        return "ml"[is_last] + data[offset : offset + size].decode("latin-1")

    def _request(self, name: str, arguments: Json) -> Json:
        if name == "command":
            self._current, self._pipe.is_interrupted = arguments["tid"], False
        try:
            reply: Json = getattr(self._requests, name)(**arguments)
        except PtcapError as error:
            reply = refusal(error)
        return reply


def _positive(number: int) -> int:
    """A trace need not say whose it is, and gdb has other uses for 0 and -1."""
    return max(number, 1)

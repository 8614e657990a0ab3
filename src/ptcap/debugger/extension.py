"""Runs within gdb, on whatever Python that has from 3.8 on. It imports nothing of ptcap's.

It starts the stub, gives gdb the frames of the trace, and adds the `ptcap` commands. No text from
the session is ever part of a command that it gives to gdb.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import gdb  # type: ignore[import-untyped]
import gdb.unwinder  # type: ignore[import-untyped]

MOST_CORE_FRAMES = 2000  # of each thread, whose variables are read from the core

_SETTINGS = (
    "set sysroot",
    "set remotetimeout 1000000",  # the stub decodes the trace before it answers
    "set displaced-stepping off",
    "set may-call-functions off",
    "set non-stop off",
    "handle all nopass",
)
_DISCONNECTED = "ptcap: gdb is no longer connected to the session"
_KEPT = ("rip", "rsp", "rbp", "rbx", "r12", "r13", "r14", "r15")  # across a call
_SCRATCH = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11")
_OWN_BREAKPOINT = re.compile(r"^0 +(finish|until|step resume) +\w+ +y +(0x[0-9a-f]+)", re.M)
_WORDS = ("INT", "PTR", "BOOL", "CHAR", "ENUM", "REF")  # the kinds of type that rax returns


def quietly(command: str) -> str:
    return str(gdb.execute(command, to_string=True))


@contextlib.contextmanager
def setting(name: str, value: str) -> Iterator[None]:
    """For one that is on or off."""
    before = "on" if gdb.parameter(name) else "off"
    gdb.execute(f"set {name} {value}")
    try:
        yield
    finally:
        gdb.execute(f"set {name} {before}")


def selected_tid() -> int:
    if not gdb.selected_thread():
        raise gdb.GdbError(_DISCONNECTED)
    return int(gdb.selected_thread().ptid[1])


class Channel:
    """A folder for the stub's files, with two FIFOs in it: see pipes.py."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="ptcap-gdb-")
        self.folder = self._temporary.name
        self._asked = 0
        os.mkfifo(f"{self.folder}/requests")
        os.mkfifo(f"{self.folder}/replies")
        self._requests = os.fdopen(os.open(f"{self.folder}/requests", os.O_RDWR), "wb")
        self._replies = os.open(f"{self.folder}/replies", os.O_RDONLY | os.O_NONBLOCK)
        self._received = b""

    def ask(self, request: str, arguments: dict[str, object]) -> Any:
        self._asked += 1
        self._requests.write(json.dumps([self._asked, request, arguments]).encode() + b"\n")
        self._requests.flush()
        return self.reply()

    def reply(self) -> Any:
        """Those to requests that the user interrupted are passed over."""
        while True:
            line, is_whole, rest = self._received.partition(b"\n")
            if not is_whole:
                self._receive()
                continue
            self._received, (number, reply) = rest, json.loads(line)
            if number in (0, self._asked) and "error" in reply:
                raise gdb.GdbError("ptcap: " + reply["error"])
            if number == self._asked:
                return reply

    def _receive(self) -> None:
        if self._asked:  # unlike a read, this ends at Ctrl-C
            select.select([self._replies], [], [])
        data = os.read(self._replies, 1 << 20)
        if not data:
            raise gdb.GdbError("ptcap: the stub has failed")
        self._received += data

    def close(self) -> None:
        self._requests.close()
        os.close(self._replies)
        self._temporary.cleanup()


class Target:
    """The connection to the stub."""

    def __init__(self) -> None:
        self._settings = json.loads(os.environ["PTCAP_GDB"])
        self._debug_folders = gdb.parameter("debug-file-directory")
        self._connection: Any = None
        self._channel: Channel | None = None
        self._breakpoints: object = None
        self._jump: int | None = None  # where the next step is to go
        self._doubt = ""  # about the call stack, as it was last told
        self._arguments = gdb.parameter("print frame-arguments")  # as the user wants them
        self._unwinder = Unwinder(self)
        gdb.unwinder.register_unwinder(None, self._unwinder, replace=True)
        gdb.events.cont.connect(self._on_resume)
        gdb.events.stop.connect(self._on_stop)
        gdb.events.breakpoint_created.connect(_on_breakpoint)
        gdb.events.breakpoint_modified.connect(self._on_breakpoint_change)

    @property
    def is_connected(self) -> bool:
        return (
            self._connection is not None and gdb.selected_inferior().connection is self._connection
        )

    def ask(self, request: str, **arguments: object) -> Any:
        if not (self.is_connected and self._channel):
            raise gdb.GdbError(_DISCONNECTED)
        return self._channel.ask(request, arguments)

    def connect(self, start: dict[str, int] | None = None) -> None:
        enabled = [breakpoint for breakpoint in gdb.breakpoints() if breakpoint.enabled]
        with setting("confirm", "off"):
            if self.is_connected:
                quietly("disconnect")
                quietly("file")
            for command in _SETTINGS:
                quietly(command)
        if self._channel:
            self._channel.close()
        self._channel = Channel()
        folder, self._connection, self._breakpoints = self._channel.folder, None, None
        gdb.set_parameter("debug-file-directory", f"{folder}/debug:{self._debug_folders}")
        settings = {**self._settings, "folder": folder, **({"start": start} if start else {})}
        self._unwinder.enabled = False
        try:
            self._start_stub(settings)
        except gdb.error:
            if gdb.selected_inferior().connection is None:
                self._channel.reply()  # the stub has gone, and has left the reason
            raise
        self._connection = gdb.selected_inferior().connection
        gdb.execute("set scheduler-locking step")
        for breakpoint in enabled:  # gdb disabled those that it lost with the last program
            breakpoint.enabled = True
        welcome = self.ask("welcome")
        self._unwind_core(welcome["in_core"])
        self._unwinder.enabled = True
        gdb.invalidate_cached_frames()
        if not start:
            gdb.write("\n".join(welcome["lines"]) + "\n")
            self._on_stop(None)
            gdb.execute("frame")

    def go(self, request: str, **arguments: object) -> None:
        """To a place that the stub finds. gdb takes the move for one step, and so looks afresh."""
        route = self.ask(request, **arguments)
        if not route.pop("is_here"):
            self.connect(route)
        self._switch_to(route["tid"])
        self._jump = route["position"]
        try:
            with setting("suppress-cli-notifications", "on"):
                gdb.execute("stepi")
        finally:
            self._jump = None
        gdb.execute("frame")
        self._tell_of_call()

    def depth(self) -> int:
        """Of the selected frame, in the trace's stack."""
        return self._unwinder.depth_at(gdb.selected_frame().level())

    def _start_stub(self, settings: dict[str, Any]) -> None:
        """Its paths pass through the environment, so no shell ever reads them."""
        before = dict(os.environ)
        os.environ.update(
            SHELL="/bin/sh", PTCAP_GDB=json.dumps(settings), PTCAP_PYTHON=settings["python"]
        )
        try:
            with setting("suppress-cli-notifications", "on"):
                gdb.execute('target remote | exec "$PTCAP_PYTHON" -P -m ptcap.debugger')
        finally:
            os.environ.clear()
            os.environ.update(before)

    def _switch_to(self, tid: int) -> None:
        next(t for t in gdb.selected_inferior().threads() if t.ptid[1] == tid).switch()

    def _unwind_core(self, tids: list[int]) -> None:
        """gdb's own unwinders find where each frame's variables lie."""
        selected = gdb.selected_thread()
        for tid in tids:
            self._switch_to(tid)
            with setting("backtrace past-main", "on"), setting("backtrace past-entry", "on"):
                self.ask("unwound", tid=tid, frames=[*_real_frames()])
        selected.switch()

    def _on_resume(self, _: object) -> None:
        if not self.is_connected:
            return
        own = _OWN_BREAKPOINT.findall(quietly("maintenance info breakpoints"))
        finish = next((int(address, 16) for kind, address in own if kind == "finish"), None)
        result = finish and _result_of(gdb.selected_frame().function())
        self._send_breakpoints()
        self.ask(
            "command",
            tid=selected_tid(),
            depth=self.depth() if own else -1,
            goals=[int(address, 16) for _, address in own],
            forward=gdb.parameter("exec-direction") == "forward",
            finish=[finish, result] if result else None,
            jump=self._jump,
        )
        self._jump = None
        self._show_arguments(False)

    def _on_stop(self, event: object) -> None:
        if self.is_connected:
            gdb.invalidate_cached_frames()  # those of a moving thread lack some
            facts = self.ask("stopped", tid=selected_tid())
            self._show_arguments(facts["has_memory"])
            if facts["doubt"] not in ("", self._doubt):
                gdb.write(facts["doubt"] + "\n")
            self._doubt = facts["doubt"]
            if isinstance(event, gdb.BreakpointEvent):
                self._tell_of_call()

    def _tell_of_call(self) -> None:
        call = self.ask("stopped", tid=selected_tid())["call"]
        gdb.write(call and call + "\n")

    def _show_arguments(self, has_memory: bool) -> None:
        """Without memory, each would be a long error. A setting that the user changes stays."""
        now = gdb.parameter("print frame-arguments")
        if now not in (self._arguments, "none"):
            self._arguments = None
        elif self._arguments and now != (wanted := self._arguments if has_memory else "none"):
            gdb.set_parameter("print frame-arguments", wanted)

    def _on_breakpoint_change(self, _: object) -> None:
        """One may move on the way, with its library."""
        thread = gdb.selected_thread()
        if self.is_connected and thread and thread.is_running():
            self._send_breakpoints()

    def _send_breakpoints(self) -> None:
        """The stub stops other threads only at these, and not at those of gdb's own."""
        tids = {thread.global_num: thread.ptid[1] for thread in gdb.selected_inferior().threads()}
        enabled = [breakpoint for breakpoint in gdb.breakpoints() if breakpoint.enabled]
        users = [
            (address, tids.get(breakpoint.thread, 0))
            for breakpoint in enabled
            for address in _addresses_of(breakpoint)
        ]
        if (users, bool(enabled)) != self._breakpoints:
            self._breakpoints = users, bool(enabled)
            self.ask("breakpoints", users=users, has_any=bool(enabled))


def _on_breakpoint(breakpoint: Any) -> None:
    if breakpoint.expression:
        gdb.write("ptcap: a watchpoint cannot work, since the trace has no memory accesses\n")


def _addresses_of(breakpoint: Any) -> list[int]:
    if hasattr(breakpoint, "locations"):
        return [location.address for location in breakpoint.locations if location.enabled]
    listed = quietly(f"info breakpoints {breakpoint.number}")  # gdb 12
    return [int(address, 16) for address in re.findall(r" y +(0x[0-9a-f]+)", listed)]


def _result_of(function: Any) -> str | None:
    """What `finish` would print: nothing, a `word` that is in rax, or some `other` value."""
    kind = function.type.target().strip_typedefs() if function else None
    if kind is None or kind.code == gdb.TYPE_CODE_VOID:
        return None
    is_word = kind.code in (getattr(gdb, f"TYPE_CODE_{name}") for name in _WORDS)
    return "word" if is_word and kind.sizeof <= 8 else "other"


def _real_frames() -> Iterator[dict[str, int]]:
    """The registers that each has for sure."""
    names: tuple[str, ...] = _KEPT
    with contextlib.suppress(gdb.error):
        frame = gdb.newest_frame()
        for _ in range(MOST_CORE_FRAMES):
            if frame.type() not in (gdb.INLINE_FRAME, gdb.TAILCALL_FRAME):
                values = ((name, frame.read_register(name)) for name in names)
                yield {name: int(v) % (1 << 64) for name, v in values if not v.is_optimized_out}
                names = _KEPT + _SCRATCH * (frame.type() == gdb.SIGTRAMP_FRAME)
            frame = frame.older()
            if frame is None:
                return


class FrameId:
    def __init__(self, *words: int) -> None:
        self.sp, self.pc, self.special = (gdb.Value(word) for word in words)


class Unwinder(gdb.unwinder.Unwinder):  # type: ignore[misc]
    """gdb calls it for each frame that is not inlined, from the innermost out."""

    def __init__(self, target: Target) -> None:
        super().__init__("ptcap")
        self._target = target
        self._frames: list[Any] = []
        self._indexes: dict[int, int] = {}  # by gdb's level

    def __call__(self, pending: Any) -> Any:
        if not self._target.is_connected:
            return None
        if not pending.read_register("mxcsr").is_optimized_out:  # as it is in every outer frame
            self._frames, self._indexes = [], {}
        index = self._indexes.setdefault(pending.level(), len(self._indexes))
        if index + 2 > len(self._frames):
            self._frames += self._target.ask(
                "frames",
                tid=selected_tid(),
                is_moving=gdb.selected_thread().is_running(),
                skip=len(self._frames),
                count=max(len(self._frames), 4),
            )["frames"]
        if index + 2 > len(self._frames) or not self._frames[index][1]:
            return None
        info = pending.create_unwind_info(FrameId(*self._frames[index][1]))
        word = pending.architecture().integer_type(64, False)
        for name, value in self._frames[index + 1][0].items():
            if name in _KEPT or name in _SCRATCH:
                info.add_saved_register(name, gdb.Value(value).cast(word))
        return info

    def depth_at(self, level: int) -> int:
        """An inlined frame has that of its function. One that is no call of the trace's has -1."""
        index = min((index for at, index in self._indexes.items() if at >= level), default=None)
        depth = self._frames[index][2] if index is not None and index < len(self._frames) else None
        return -1 if depth is None else int(depth)


def command(name: str, complete: int = gdb.COMPLETE_NONE) -> Callable[[Callable[..., None]], None]:
    """Makes a command of a function, which is given its words."""

    def register(run: Callable[..., None]) -> None:
        def invoke(self: Any, text: str, _: bool) -> None:
            self.dont_repeat()
            try:
                run(text.strip())
            except ValueError:
                usage = (run.__doc__ or "").splitlines()[1].strip()
                raise gdb.GdbError(usage) from None

        text = re.sub(r"(?m)^ +", "", run.__doc__ or "").strip()
        kind = type("Command", (gdb.Command,), {"__doc__": text, "invoke": invoke})
        kind(name, gdb.COMMAND_RUNNING, complete, name == "ptcap")

    return register


def add_commands(target: Target) -> None:
    @command("ptcap")
    def _(text: str) -> None:
        """Move about in a ptcap session.
        Usage: ptcap call|goto|position|process ...

        Registers and variables are known at a crash, and where --values recorded them. Elsewhere
        they are unavailable, or memory that cannot be accessed. $ptcap_argument(N) and
        $ptcap_result() give the recorded values of the selected frame's call.
        """
        if text:
            raise ValueError
        gdb.execute("help ptcap")

    @command("ptcap call", gdb.COMPLETE_SYMBOL)
    def _(text: str) -> None:
        """Go to the start of a call, by its number in `ptcap calls`.
        Usage: ptcap call [--inline] [--tid TID] FUNCTION NUMBER
        """
        found = re.fullmatch(r"((?:--inline +|--tid +\d+ +)*)(.+?) +([\d,]+)", text)
        if not found:
            raise ValueError
        options, name, number = found.groups()
        tid = next((int(digits) for digits in re.findall(r"\d+", options)), None)
        choice = {"inline": "--inline" in options, "tid": tid}
        target.go(
            "find_call", function=name.strip("'\""), number=int(number.replace(",", "")), **choice
        )

    @command("ptcap goto")
    def _(text: str) -> None:
        """Go to the crash, or to a place in this thread.
        Usage: ptcap goto crash|start|end|INSTRUCTIONS
        """
        if not text:
            raise ValueError
        target.go("find_position", tid=selected_tid(), where=text)

    @command("ptcap position")
    def _(text: str) -> None:
        """Say how many instructions this thread has run, for `ptcap goto`.
        Usage: ptcap position
        """
        gdb.write(target.ask("position", tid=selected_tid())["lines"][0] + "\n")

    @command("ptcap process")
    def _(text: str) -> None:
        """List the processes, or go to the end of one, or of one of the programs that it ran.
        Usage: ptcap process [PID [PROGRAM]]
        """
        if not text:
            gdb.write("\n".join(target.ask("processes")["lines"]) + "\n")
            return
        pid, number = [*map(int, text.split()), None][:2]
        target.go("find_process", pid=pid, number=number)


def add_functions(target: Target) -> None:
    def recorded(index: int) -> Any:
        gdb.selected_frame().older()  # so that the unwinder has seen it
        values = target.ask("values", tid=selected_tid(), depth=target.depth())["values"]
        value, kind = values[index] if -1 <= index < len(values) - 1 else (None, None)
        if value is None:
            raise gdb.GdbError("ptcap: that value was not recorded")
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogateescape") + b"\0"
            return gdb.Value(data, gdb.lookup_type("char").array(len(data) - 1))
        if kind in ("ptr", "str"):
            return gdb.Value(value).cast(gdb.lookup_type("void").pointer())
        return gdb.Value(value)

    class Argument(gdb.Function):  # type: ignore[misc]
        """$ptcap_argument(N) is the recorded argument N, from 1, of the selected frame's call."""

        def invoke(self, number: Any) -> Any:
            return recorded(int(number) - 1 if int(number) > 0 else -2)

    class Result(gdb.Function):  # type: ignore[misc]
        """$ptcap_result() is the recorded result of the selected frame's call."""

        def invoke(self) -> Any:
            return recorded(-1)

    Argument("ptcap_argument")
    Result("ptcap_result")


def main() -> None:
    target = Target()
    add_commands(target)
    add_functions(target)
    try:
        quietly("show user hook-quit")
    except gdb.error:  # there is no process to lose, so nothing to ask about
        gdb.execute("define hook-quit\nset confirm off\nend")
    try:
        target.connect()
    except (gdb.GdbError, gdb.error) as error:
        gdb.write(f"{error}\n", gdb.STDERR)
        with setting("confirm", "off"):
            gdb.execute("quit 1")


main()

"""Puts the agent and its memory into the held program, and starts it."""

from __future__ import annotations

import contextlib
import fcntl
import importlib.util
import mmap
import os
import resource
import stat
from collections.abc import Mapping, Sequence

from ptcap.capture.forking import memory
from ptcap.capture.forking.holding import Call, Holder
from ptcap.capture.forking.memory import HOME, Control
from ptcap.capture.forking.messages import MEMORY, ORDERS, REPORTS, Serve
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Place
from ptcap.elf import Elf
from ptcap.errors import RecordingError

_OPEN, _CLOSE, _MMAP, _SHMAT, _FCNTL = 2, 3, 9, 30, 72
_WRITABLE, _EXECUTABLE = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ | mmap.PROT_EXEC
_OUT_OF_THE_WAY = 198  # the first of the descriptors that a persistent child keeps
_GLIBC_TID, _MUSL_TIDS = 0x2D0, (0x30, 0x38)  # from the thread pointer


def install(
    holder: Holder,
    request: Serve,
    ours: Mapping[int, int],
    control: Control,
    covered: Sequence[Place],
    function: int,
) -> None:
    """`ours` are the descriptors of ORDERS, REPORTS and MEMORY."""
    setup = control.setup
    setup.entry, setup.function, setup.calls = holder.regs.rip, function, request.calls_per_child
    setup.is_native, setup.is_for_afl = request.is_native, request.is_for_afl
    setup.asks_for_marks, setup.caller = request.asks_for_marks, os.getppid()
    _find_tid(holder, control)
    _list_files(holder.pid, control, covered)
    resource.prlimit(holder.pid, resource.RLIMIT_CORE, (0, 0))
    try:
        with holder.system_calls() as call:
            _map(call, memory.PRIVATE, memory.PRIVATE_SIZE, _WRITABLE)
            setup.orders = _open(holder, call, ours[ORDERS], os.O_RDONLY)
            setup.reports = _open(holder, call, ours[REPORTS], os.O_WRONLY)
            setup.memory = _open(holder, call, ours[MEMORY], os.O_RDWR)
            _map_shared(call, request, setup.memory)
            if not function:
                call(_CLOSE, setup.memory)
    except OSError as error:
        raise RecordingError(
            f"{request.command.argv[0]} cannot be given a fork server: {error.strerror}",
            remedy="it needs 200 MiB of addresses, three descriptors, and ptcap's user and /proc",
        ) from None
    holder.regs.rip = HOME + memory.AGENT + _copy_agent(ours[MEMORY])
    holder.regs.gs_base = HOME + memory.PRIVATE + memory.AREA_STACK
    holder.let_go()


def _copy_agent(descriptor: int) -> int:
    """Returns the offset of its start."""
    spec = importlib.util.find_spec("ptcap.capture.forking._agent")
    assert spec
    assert spec.origin
    agent = Elf.open(spec.origin)
    for segment in agent.segments:
        code = agent.data[segment.offset : segment.offset + segment.filesz]
        os.pwrite(descriptor, code, memory.AGENT + segment.vaddr)
    return agent.entry


def _map(call: Call, offset: int, size: int, prot: int, shared: int | None = None) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if shared is None else mmap.MAP_SHARED
    if call(_MMAP, HOME + offset, size, prot, flags, shared or 0, offset) != HOME + offset:
        raise FileExistsError(0, "its addresses are taken")


def _map_shared(call: Call, request: Serve, shared: int) -> None:
    _map(call, memory.CONTROL, memory.CONTROL_SIZE, _WRITABLE, shared)
    _map(call, memory.AGENT, memory.UNIT + memory.UNIT_SIZE - memory.AGENT, _EXECUTABLE, shared)
    if request.bitmap_id is None:
        _map(call, memory.BITMAP, memory.BITMAP_SIZE, _WRITABLE, shared)
    else:
        _attach_bitmap(call, request.bitmap_id)
    if request.asks_for_marks:
        _map(call, memory.TOUCHED, memory.BITMAP_SIZE, _WRITABLE, shared)
    if request.persistent:
        _map(call, memory.COPY_END - memory.LARGEST_INPUT, memory.LARGEST_INPUT, _WRITABLE)
        if request.input_id is None:
            _map(call, memory.INPUT, memory.INPUT_SIZE, mmap.PROT_READ, shared)
        else:
            call(_SHMAT, request.input_id, HOME + memory.INPUT, 0)


def _attach_bitmap(call: Call, segment: int) -> None:
    """AFL's segment may be far larger than the part that we use."""
    mremap, shmdt, may_move_to = 25, 67, 3
    address = call(_SHMAT, segment, 0, 0)
    call(mremap, address, memory.BITMAP_SIZE, memory.BITMAP_SIZE, may_move_to, HOME + memory.BITMAP)
    with contextlib.suppress(OSError):  # nothing may be left
        call(shmdt, address)


def _open(holder: Holder, call: Call, ours: int, flags: int) -> int:
    holder.write(HOME + memory.PRIVATE, b"/proc/%d/fd/%d\0" % (os.getpid(), ours))
    first = call(_OPEN, HOME + memory.PRIVATE, flags)
    limit = resource.prlimit(holder.pid, resource.RLIMIT_NOFILE)[0]
    moved = call(_FCNTL, first, fcntl.F_DUPFD_CLOEXEC, min(_OUT_OF_THE_WAY, limit // 2))
    call(_CLOSE, first)
    return moved


def _find_tid(holder: Holder, control: Control) -> None:
    """With its parent's id there, a child's `raise` would signal the parent."""
    for offset in (_GLIBC_TID, *_MUSL_TIDS):
        with contextlib.suppress(OSError):
            if holder.word(holder.regs.fs_base + offset, 4) == holder.pid:
                control.setup.tid_address = holder.regs.fs_base + offset
                control.setup.clears_tid = offset == _GLIBC_TID
                return


def _list_files(pid: int, control: Control, covered: Sequence[Place]) -> None:
    """Children share the offsets of the files that are open, so each run puts those back."""
    rewound = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        if int(name) > 2 and stat.S_ISREG(os.stat(f"/proc/{pid}/fd/{name}").st_mode):
            fields = procfs.parse_fields(procfs.read(pid, f"fdinfo/{name}").decode())
            rewound.append((int(name), int(fields["pos"])))
    files = [(file.st_dev, file.st_ino) for file in map(os.stat, {p.path for p in covered})]
    if max(len(rewound), len(files)) > memory.MOST_FILES:
        raise RecordingError(
            f"a fork server can have {memory.MOST_FILES} files open, and cover as many",
            remedy="choose an earlier --fork-at, or less to --filter",
        )
    control.rewound[: len(rewound)], control.setup.rewound_count = rewound, len(rewound)
    control.covered[: len(files)], control.setup.covered_count = files, len(files)
